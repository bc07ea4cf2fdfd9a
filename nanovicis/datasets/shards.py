"""An array on the disk whose rows are found by 64-bit keys. It only grows, by whole files that appear by a rename.

So it needs no locks, and several runs can share it. A shard holds its keys, then their rows, each with a checksum.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from nanovicis.files import UserError, atomic_write, file_errors


def checksums(values: np.ndarray) -> np.ndarray:
    """One more than the sum of each row's bytes, so that a row of zeros fails."""
    return 1 + np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8).sum(1, dtype=np.uint32)


def shard_name(keys: np.ndarray) -> str:
    return f"{hashlib.sha256(keys.tobytes()).hexdigest()[:32]}.shard"


class Shards:
    def __init__(self, folder: Path, dtype: Any, shape: tuple[int, ...] = ()):
        self.folder = folder
        self.record = np.dtype([("values", dtype, shape), ("checksum", "u4")])
        self.refresh()

    def refresh(self) -> None:
        """Index the shards that are there now. One whose size or keys are wrong counts as missing."""
        shards = {}
        for path in sorted(self.folder.glob("*.shard")):
            keys = np.fromfile(path, np.int64, path.stat().st_size // (8 + self.record.itemsize))
            if shard_name(keys) == path.name:
                shards[path] = keys
        self.paths = list(shards)
        self.starts = np.cumsum([0, *map(len, shards.values())])
        keys = np.concatenate([*shards.values(), [np.iinfo(np.int64).max]])  # so that every search ends on a key
        self.order = keys.argsort(kind="stable")
        self.keys = keys[self.order]

    def has(self, keys: Any) -> np.ndarray:
        return self.keys[self.keys.searchsorted(keys)] == keys

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        records = np.zeros(len(keys), self.record)
        records["values"] = values
        records["checksum"] = checksums(records["values"])
        with atomic_write(self.folder / shard_name(keys)) as file:
            file.write(keys.tobytes() + records.tobytes())

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The rows of these keys (N,). Plain reads let other threads run, which the page faults of a map do not."""
        if not self.has(keys).all():
            raise UserError(f"{self.folder} lacks rows: put --cache on a disk that every node shares, and run again.")
        places = self.order[self.keys.searchsorted(keys)]
        order = places.argsort()
        size = self.record.itemsize
        records = np.zeros(len(keys), self.record)
        buffer = records.view(np.uint8).data
        for shard, some in enumerate(np.split(order, places[order].searchsorted(self.starts[1:]))):
            if len(some):
                path, start, end = self.paths[shard], *self.starts[shard : shard + 2]
                offsets = 8 * (end - start) + size * (places[some] - start)
                with file_errors("read", path), open(path, "rb") as file:
                    for i, offset in zip(some.tolist(), offsets.tolist(), strict=True):
                        file.seek(offset)
                        file.readinto(buffer[i * size : (i + 1) * size])
                if (records["checksum"][some] != checksums(records["values"][some])).any():
                    raise UserError(f"{path} is damaged: delete it and run again, with --resume if you were training.")
        return np.ascontiguousarray(records["values"])
