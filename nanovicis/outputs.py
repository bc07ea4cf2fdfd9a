"""Writing files without harm: whole or not at all, never over a user's own, and one run to a folder."""

import errno
import json
import os
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nanovicis.runtime import on_first_rank, say

LOCK = ".nanovicis-lock"
MARK = b"tEXtSoftware\0nanoVICIS"  # near the start of every PNG that we write
PAUSES = [0.1, 0.4, 1.5]  # seconds between tries at a rename, which a virus scanner may refuse for a while
PROCESS = uuid.uuid4().hex
OUR_JSON = [{"title", "rows", "notes"}, {"model", "device", "gflop_a_step"}, {"preset", "dataset", "settings"}]


def rename(old: Path, new: Path) -> None:
    for pause in PAUSES:
        with suppress(OSError):
            old.replace(new)
            return
        time.sleep(pause)
    try:
        old.replace(new)
    except OSError as error:
        raise OSError(f"Cannot replace {new} ({error.strerror}): its new contents are kept as {old}.") from error


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: an old one stays until the new one is on the disk."""
    temporary = path.with_name(f"{path.name}.{PROCESS}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if not isinstance(error, OSError | RuntimeError):  # torch reports a failed write as a RuntimeError
            raise
        cause = getattr(error, "strerror", None) or "the disk may be full"
        raise OSError(f"Cannot write {path} ({cause}): free some disk space, or write elsewhere.") from error
    rename(temporary, path)


def is_taken(file: BinaryIO) -> bool:
    """Try to lock a file until it is closed, or its process dies. On a disk without locks, nothing is ever taken."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False


def recover(ckpt: Path) -> None:
    """A run may have ended while it saved. What it wrote whole is its latest checkpoint, and the rest is waste."""
    for leftover in ckpt.parent.glob(f"ckpt*.pt.{'?' * 32}.tmp"):
        is_newer = not ckpt.exists() or leftover.stat().st_mtime_ns >= ckpt.stat().st_mtime_ns
        if leftover.name.startswith(ckpt.name) and is_newer and is_whole_archive(leftover):
            rename(leftover, ckpt)
            say(f"Took {leftover} as {ckpt}.")
        else:
            leftover.unlink()


def is_whole_archive(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder."""

    def claim() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(folder / LOCK, "ab"))  # noqa: SIM115
        except OSError as error:
            raise OSError(f"Cannot write in {folder} ({error.strerror}): choose another --out.") from error
        if is_taken(lock):
            raise OSError(f"Cannot claim {folder} (another run is using it): choose another --out.")
        recover(folder / "ckpt.pt")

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


def is_untouched(path: Path) -> bool:
    """Whether a picture of ours still has the name and the pixels that we gave it. Otherwise it is the user's."""
    if not is_our_picture(path):
        return False
    with Image.open(path) as picture:
        return picture.info.get("Seal") == seal(picture, path)


def is_our_json(path: Path) -> bool:
    try:
        keys = set(json.loads(path.read_bytes())) if path.stat().st_size < 1e7 else set()
    except (ValueError, TypeError, OSError):
        return False
    return any(ours <= keys for ours in OUR_JSON)


def refuse_overwriting(*paths: Path | None) -> None:
    """An output may replace an earlier output, and nothing else."""
    for path in paths:
        if path and path.exists() and not (is_untouched(path) if path.suffix == ".png" else is_our_json(path)):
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
