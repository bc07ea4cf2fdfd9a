"""A table on the disk from 64-bit keys to rows of numbers. It only grows, by whole files that appear by a rename.

A pack holds its keys, then their rows. It is named by a hash of the keys, and each row carries a checksum.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nanovicis.outputs import whole_file

RESIDENT_BYTES = 256e6  # fewer rows than this are read into memory; more are read as they are asked for


def checksums(values: np.ndarray) -> np.ndarray:
    """One more than the sum of each row's bytes, so that a row of zeros fails."""
    return 1 + np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8).sum(1, dtype=np.uint32)


def intact(records: np.ndarray) -> bool:
    return bool((records["check"] == checksums(records["values"])).all())


def name_of(keys: np.ndarray) -> str:
    return f"{hashlib.sha256(keys.tobytes()).hexdigest()[:32]}.pack"


def groups(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each number that occurs, with the places at which it does."""
    order = numbers.argsort(kind="stable")
    values, starts = np.unique(numbers[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=False)


class Packs:
    def __init__(self, folder: Path, dtype: str, shape: tuple[int, ...] = ()):
        self.folder = folder
        self.record = np.dtype([("values", dtype, shape), ("check", "u4")])
        self.keys_of: dict[Path, np.ndarray] = {}  # pack -> its keys
        self.checked: set[Path] = set()
        self.index()
        self.refresh()

    def refresh(self) -> None:
        """See the packs that other processes have added or removed."""
        paths = sorted(self.folder.glob("*.pack"))
        if paths != list(self.keys_of):
            self.keys_of = {path: self.keys_of[path] if path in self.keys_of else self.head(path) for path in paths}
            self.index()

    def head(self, path: Path) -> np.ndarray:
        """A pack's keys; none, if it is damaged."""
        with suppress(FileNotFoundError):
            count, rest = divmod(path.stat().st_size, 8 + self.record.itemsize)
            keys = np.fromfile(path, np.int64, count)
            if not rest and name_of(keys) == path.name:
                return keys
            path.unlink()
        return np.zeros(0, np.int64)

    def index(self) -> None:
        self.paths = list(self.keys_of)
        self.starts = np.cumsum([0, *map(len, self.keys_of.values())])
        keys = np.concatenate([*self.keys_of.values(), np.zeros(1, np.int64)])  # the key 0 stands for no key
        self.order = keys.argsort(kind="stable")
        self.keys = keys[self.order]

    def has(self, keys: Any) -> np.ndarray:
        return (self.keys[self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)] == keys) & (keys != 0)

    def locate(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pack of each key, and its place there."""
        if not self.has(keys).all():
            raise OSError(f"{self.folder} lacks rows: put --cache on a disk that every node shares, and run again.")
        places = self.order[self.keys.searchsorted(keys)]
        packs = self.starts.searchsorted(places, side="right") - 1
        return packs, places - self.starts[packs]

    def records(self, path: Path) -> np.ndarray:
        return np.fromfile(path, self.record, offset=8 * len(self.keys_of[path]))

    def are_few(self, keys: np.ndarray) -> bool:
        return len(keys) * self.record.itemsize < RESIDENT_BYTES

    def drop_damaged(self, keys: np.ndarray) -> None:
        """Remove the damaged packs among those of these keys, if they are few enough to check at the start."""
        self.refresh()
        if self.are_few(keys):
            for path in {self.paths[pack] for pack in np.unique(self.locate(keys[self.has(keys)])[0])} - self.checked:
                if intact(self.records(path)):
                    self.checked.add(path)
                else:
                    path.unlink()
            self.refresh()

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        records = np.zeros(len(keys), self.record)
        records["values"] = values
        records["check"] = checksums(records["values"])
        with whole_file(self.folder / name_of(keys)) as file:
            file.write(keys.tobytes() + records.tobytes())

    def load(self, keys: np.ndarray) -> np.ndarray:
        """The rows of these keys, from whole packs; zeros for a key that is not here."""
        values = np.zeros(len(keys), self.record["values"])
        here = np.flatnonzero(self.has(keys))
        packs, places = self.locate(keys[here])
        for pack, some in groups(packs):
            values[here[some]] = self.records(self.paths[pack])["values"][places[some]]
        return values


class Rows:
    """`rows[index]` gives the rows of some of the `keys`, for an index of any shape."""

    def __init__(self, table: Packs, keys: np.ndarray):
        self.record = table.record
        self.paths = table.paths
        self.packs, places = table.locate(keys)
        self.offsets = 8 * np.diff(table.starts)[self.packs] + places * self.record.itemsize
        self.resident = table.load(keys) if table.are_few(keys) else None

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        if self.resident is not None:
            return self.resident[index]
        flat = index.ravel()
        records = np.zeros(len(flat), self.record)
        for pack, some in groups(self.packs[flat]):
            path = self.paths[pack]
            with open(path, "rb", buffering=0) as file:  # plain reads let other threads run, and page faults do not
                for place in some:
                    file.seek(self.offsets[flat[place]])
                    file.readinto(records[place : place + 1].view(np.uint8).data)
            if not intact(records[some]):
                raise OSError(f"{path} is damaged: delete it and run again, with --resume if you were training.")
        return np.ascontiguousarray(records["values"]).reshape(*index.shape, *self.record["values"].shape)
