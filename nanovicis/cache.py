"""The frozen networks' outputs on the disk, one row an image.

A shard holds up to 512 images of one folder. Its name is a hash of the network and of those files' names, sizes
and times, and it appears by a rename. So it is never stale or half written, an interrupted build goes on where
it stopped, and a new photo costs only its own folder's shards.
"""

import copy
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovicis.runtime import RANK, WORLD, gather, on_first_rank, progress, whole_file

VERSION = 1  # raise it when read_image or a frozen network computes something else
RESIDENT_BYTES = 64e6  # a smaller table is read into memory; a larger one is mapped as rows are asked for


class Table:
    """`table[rows]` gives float32 rows, for an index of any shape."""

    def __init__(self, paths: list[Path], rows: list[range]):
        self.paths, self.starts = paths, np.array([shard.start for shard in rows])
        self.shape = np.load(paths[0], mmap_mode="r").shape[1:]
        small = 2 * rows[-1].stop * np.prod(self.shape) < RESIDENT_BYTES
        self.resident = np.concatenate([np.load(path) for path in paths]) if small else None
        self.finish: Callable[[Tensor], Tensor] = torch.nn.Identity()
        self.complaints: dict[int, str] = {}  # row -> why its file could not be read
        for path, shard in zip(paths, rows, strict=True):
            if (notes := path.with_suffix(".json")).exists():
                self.complaints |= {shard[i]: text for i, text in json.loads(notes.read_bytes())}

    def __getitem__(self, index: Any) -> Tensor:
        rows = np.asarray(index)
        if self.resident is not None:
            values = self.resident[rows]
        else:
            values = np.empty(rows.shape + self.shape, np.float16)
            shards = np.searchsorted(self.starts, rows, side="right") - 1
            for shard in np.unique(shards):
                here = shards == shard
                values[here] = np.load(self.paths[shard], mmap_mode="r")[rows[here] - self.starts[shard]]
        return self.finish(torch.from_numpy(values).float())

    def through(self, finish: Callable[[Tensor], Tensor]) -> "Table":
        """The same rows, passed through a function as they are read."""
        table = copy.copy(self)
        table.finish = finish
        return table


def cached(
    shards: list[tuple[range, str]],
    cache: Path,
    network: Any,
    encode: Callable[[range], tuple[Tensor, dict[int, str]]],
) -> Table:
    """The table of a network's outputs. The ranks share out the missing shards, and `encode` their rows."""
    name, stamp = type(network).__name__, ascii([VERSION, f"{network.stamp} {network.size}"])
    folder = cache / f"{name}-{on_first_rank(lambda: hashlib.sha256(stamp.encode()).hexdigest()[:16])}"
    paths = [folder / f"{files[:32]}.npy" for _, files in shards]
    missing = on_first_rank(lambda: [i for i, path in enumerate(paths) if not path.exists()])
    if mine := missing[RANK::WORLD]:
        with progress(None, total=sum(len(shards[i][0]) for i in mine), desc=f"caching {name}", unit="image") as bar:
            for i in mine:
                values, complaints = encode(shards[i][0])
                if complaints:
                    with whole_file(paths[i].with_suffix(".json")) as file:
                        file.write(json.dumps(sorted(complaints.items())).encode())
                with whole_file(paths[i]) as file:
                    np.save(file, values.half().numpy())
                bar.update(len(values))
    gather(None)  # wait for the other ranks
    if not all(path.exists() for path in paths):
        raise OSError(f"Rank {RANK} cannot see all of {cache}: put --cache on a disk that every node shares.")
    return Table(paths, [rows for rows, _ in shards])
