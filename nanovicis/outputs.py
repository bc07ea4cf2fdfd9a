"""Writing files without harm: whole or not at all, never over a user's own, and one run to a folder."""

import json
import os
import sqlite3
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nanovicis.runtime import on_first_rank

LOCK = ".nanovicis-lock"
MARK = b"tEXtSoftware\0nanoVICIS"  # near the start of every PNG that we write


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: an old one stays until the new one is on the disk."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = getattr(error, "strerror", None) or "the disk may be full"
        raise OSError(f"Cannot write {path} ({cause}): free some disk space, or write elsewhere.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. SQLite is the standard library's one lock that works on every system, and
    the system drops it when its process dies."""

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = held.enter_context(closing(sqlite3.connect(folder / LOCK, timeout=0)))
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            cause = "another run is using it" if "locked" in str(error) else error
            raise OSError(f"Cannot claim {folder} ({cause}): choose another --out.") from error
        for leftover in folder.glob(f"ckpt*.pt.{'?' * 32}.tmp"):  # of a run that was killed while it saved
            leftover.unlink()

    with ExitStack() as held:
        on_first_rank(claim)
        yield


def is_our_picture(path: str | Path) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return MARK in file.read(128)
    except OSError:
        return False


def seal(picture: Image.Image, path: Path) -> str:
    return f"{zlib.crc32(os.fsencode(path.name) + picture.tobytes()):08x}"


def save_picture(picture: Image.Image, path: Path) -> None:
    """Save a PNG that no later listing takes for data."""
    marks = PngInfo()
    marks.add_text("Software", "nanoVICIS")
    marks.add_text("Seal", seal(picture, path))
    with whole_file(path) as file:
        picture.save(file, "PNG", pnginfo=marks, icc_profile=None)


def is_untouched(path: Path, unsealed: bool = False) -> bool:
    """Whether a picture of ours still has the name and the pixels that we gave it. Otherwise it is the user's.

    `unsealed` is the answer for the samples of version 0.1, which have no seal.
    """
    if not is_our_picture(path):
        return False
    with Image.open(path) as picture:
        return picture.info["Seal"] == seal(picture, path) if "Seal" in picture.info else unsealed


def is_our_report(path: Path) -> bool:
    try:
        keys = set(json.loads(path.read_bytes())) if path.stat().st_size < 1e7 else set()
    except (ValueError, TypeError, OSError):
        return False
    return {"title", "rows", "notes"} <= keys or {"model", "device", "gflop_a_step"} <= keys


def refuse_overwriting(*paths: Path | None) -> None:
    """An output may replace an earlier output, and nothing else."""
    for path in paths:
        if (
            path
            and path.exists()
            and not (is_untouched(path, unsealed=True) if path.suffix == ".png" else is_our_report(path))
        ):
            raise ValueError(f"The output would overwrite {path}, which is yours: move it, or write elsewhere.")


def save_json(contents: Any, path: Path) -> None:
    with whole_file(path) as file:
        file.write(json.dumps(contents, indent=2, allow_nan=False).encode() + b"\n")


def earlier_samples(folder: Path, outputs: list[Path], inputs: Sequence[Any]) -> list[Path]:
    """What an earlier call of sample.py left in a folder, and a new one with these `outputs` may remove."""
    needed = {Path(path).resolve() for path in inputs}
    if clashes := [path for path in outputs if path.resolve() in needed]:
        raise ValueError(f"The output would overwrite the input {clashes[0]}: choose another --out.")
    refuse_overwriting(*outputs)
    numbered = (path for path in folder.glob("*.png") if path.stem.isdigit() and path.resolve() not in needed)
    return [path for path in numbered if is_untouched(path)]
