"""Writing files without harm: whole or not at all, never over a user's own, and one run to a folder.

Each output folder has a manifest, with a line for each file that we wrote there. A file that was renamed or edited no
longer matches its line, and so is the user's.
"""

import glob
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

MANIFEST = ".nanovicis-outputs"


class UserError(ValueError):
    """A fault of the input or the machine, in one sentence that names the way on. Any other keeps its traceback."""


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {action} {path} ({error.strerror or error}): check the path and its disk.") from error


def expanded(path: Path) -> list[Path]:
    """The files that a pattern such as *.jpg matches, which Windows' shells leave to the program. Or else the path."""
    matches = [] if os.path.exists(path) else glob.glob(str(path).replace("[", "[[]"))
    return sorted(map(Path, matches)) or [path]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """An old file stays as it is until the new one is wholly on the disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with file_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(temporary, "wb") as file:
                try:
                    yield file
                except RuntimeError as error:  # torch.save buries a full disk under an error of its own
                    raise error.__context__ or error from None
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def manifest_line(name: str, contents: bytes, kind: str) -> str:
    return f"{kind} {hashlib.sha256(contents).hexdigest()[:16]} {name!a}\n"


def is_ours(path: Path, kind: str = "") -> bool:
    """Whether we wrote this very file, as an output of this kind or else of any."""
    with suppress(OSError):
        manifest = path.with_name(MANIFEST).read_text("ascii", "replace")
        return ascii(path.name) in manifest and manifest_line(path.name, path.read_bytes(), kind) in manifest
    return False


def refuse_overwriting(path: Path | None, kind: str) -> None:
    """An output may replace an earlier one of its kind ("run", "score", "sample" or "figure"), and nothing else."""
    if path and path.exists() and not is_ours(path, kind):
        raise UserError(f"The output would overwrite {path}, which is yours: move it, or write elsewhere.")


def write_output(path: Path, contents: bytes, kind: str) -> None:
    refuse_overwriting(path, kind)
    with atomic_write(path) as file, open(path.with_name(MANIFEST), "a") as manifest:  # the line lands first
        file.write(contents)
        manifest.write(manifest_line(path.name, contents, kind))


def write_json(path: Path, contents: Any, kind: str) -> None:
    write_output(path, json.dumps(contents, indent=2, allow_nan=False).encode() + b"\n", kind)


def free_name(path: Path, step: int) -> Path:
    """For log.csv, log-<step>.csv; or if that is taken, log-<step>-2.csv, and so on."""
    names = (path.with_stem(f"{path.stem}-{step}-{n}" if n > 1 else f"{path.stem}-{step}") for n in count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out, until the block ends or its process dies. A disk without locks keeps none out."""
    with file_errors("write in", folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".nanovicis-lock", fallback_to_soft=False)  # a soft lock would outlive kill -9
    with suppress(OSError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Cannot claim {folder} (another run is using it): choose another --out.") from None
    for leftover in folder.glob(".ckpt*.tmp"):  # of a run that was killed as it saved
        leftover.unlink()
    try:
        yield
    finally:
        lock.release()
