"""What is computed once for each image, on the disk: the digest of its bytes, and the frozen networks' outputs.

A shard holds up to 512 images of one folder, and appears by a rename. A shard of digests is named by its files'
paths, sizes and times; a network's shard is named by those digests. So different photos never share a row, a moved
folder is not encoded again, and a new photo costs only its own folder's shards. Each row carries a checksum.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovicis.folders import Files
from nanovicis.images import read_readable
from nanovicis.outputs import whole_file
from nanovicis.runtime import RANK, WORLD, gather, on_first_rank, progress

VERSION = 2  # raise it when read_image or a frozen network computes something else
RESIDENT_BYTES = 256e6  # a smaller table is read into memory; a larger one is mapped as rows are asked for
UNREADABLE = 2**32 - 1  # in place of a checksum

Complaints = dict[int, str]  # row -> why its file could not be read


def checksums(values: np.ndarray) -> np.ndarray:
    """One more than the sum of each row's bytes, so that a row of zeros fails."""
    return 1 + np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8).sum(1, dtype=np.uint32)


def intact(records: np.ndarray) -> bool:
    return bool(((records["check"] == checksums(records["values"])) | (records["check"] == UNREADABLE)).all())


class Table:
    """`table[rows]` gives those rows, for an index of any shape."""

    def __init__(self, paths: list[Path], shards: list[range], record: np.dtype, complaints: Complaints):
        self.paths, self.starts, self.record = paths, np.array([shard.start for shard in shards]), record
        self.complaints = complaints
        small = shards[-1].stop * record.itemsize < RESIDENT_BYTES
        self.resident = np.concatenate([np.fromfile(path, record)["values"] for path in paths]) if small else None

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(index)
        if self.resident is not None:
            return self.resident[rows]
        records, shards = np.empty(rows.shape, self.record), np.searchsorted(self.starts, rows, side="right") - 1
        for shard in np.unique(shards):
            here, path = shards == shard, self.paths[shard]
            records[here] = np.memmap(path, self.record, "r")[rows[here] - self.starts[shard]]
            if not intact(records[here]):
                raise OSError(f"{path} is damaged: delete it and run again, with --resume if you were training.")
        return np.ascontiguousarray(records["values"])


def cached(
    folder: Path,
    shards: list[tuple[range, str]],
    row_type: tuple[str, tuple[int, ...]],
    compute: Callable[[Sequence[int]], tuple[np.ndarray, Complaints]],
    title: str,
) -> Table:
    """A table with a shard for each (rows, name). The ranks share out those that are missing or damaged.

    A shard is <name>.rows, or <name>.gaps if a file was unreadable. Those files are tried again at each start.
    """
    record = np.dtype([("values", *row_type), ("check", "u4")])
    small = shards[-1][0].stop * record.itemsize < RESIDENT_BYTES

    def inspect(rows: range, name: str) -> Complaints | None:
        """A shard's unreadable rows, or None if it must be built."""
        for path in folder / f"{name}.rows", folder / f"{name}.gaps":
            if not path.exists() or path.stat().st_size != len(rows) * record.itemsize:
                continue
            if path.suffix == ".rows" and not small:
                return {}
            if intact(records := np.fromfile(path, record)):
                gaps = [rows[i] for i in np.flatnonzero(records["check"] == UNREADABLE)]
                complaints = compute(gaps)[1] if gaps else {}
                return complaints if len(complaints) == len(gaps) else None
        return None

    def build(rows: range, name: str) -> Complaints:
        records = np.zeros(len(rows), record)
        records["values"], complaints = compute(rows)
        records["check"] = checksums(records["values"])
        records["check"][[row - rows.start for row in complaints]] = UNREADABLE
        with whole_file(folder / f"{name}.{'gaps' if complaints else 'rows'}") as file:
            file.write(records.tobytes())
        return complaints

    found = on_first_rank(lambda: [inspect(*shard) for shard in shards])
    missing, built = [i for i, complaints in enumerate(found) if complaints is None], {}
    if mine := missing[RANK::WORLD]:
        with progress(None, total=sum(len(shards[i][0]) for i in mine), desc=title, unit="image", delay=1) as bar:
            for i in mine:
                built[i] = build(*shards[i])
                bar.update(len(shards[i][0]))
    for part in gather(built):
        for i in part:
            found[i] = part[i]
    paths = [folder / f"{name}.{'gaps' if gaps else 'rows'}" for (_, name), gaps in zip(shards, found, strict=True)]
    if not all(path.exists() for path in paths):
        raise OSError(f"Rank {RANK} cannot see all of {folder}: put --cache on a disk that every node shares.")
    complaints = {row: text for gaps in found for row, text in sorted((gaps or {}).items())}
    return Table(paths, [rows for rows, _ in shards], record, complaints)


def identified(files: Files, cache: str | Path) -> Files:
    """The files, with their digests. A warm start hashes none of them."""

    def compute(rows: Sequence[int]) -> tuple[np.ndarray, Complaints]:
        digests, complaints = np.zeros(len(rows), np.int64), {}
        for i, row in enumerate(rows):
            try:
                if contents := files.path(row).read_bytes():
                    digests[i] = int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)
            except OSError as error:
                complaints[row] = str(error)
        return digests, complaints

    shards = [(rows, stamp[:32]) for rows, stamp in files.shards]
    files.digests = cached(Path(cache, "digests"), shards, ("i8", ()), compute, "reading files")[range(len(files))]
    return files


def encoded(
    files: Files,
    cache: str | Path,
    network: Any,
    encode: Callable[[Tensor], Tensor],
    shape: tuple[int, ...],
) -> Table:
    """`encode` of every picture, as `network` reads it, in float16."""

    def compute(rows: Sequence[int]) -> tuple[np.ndarray, Complaints]:
        pictures, complaints = read_readable(files, rows, network.size)
        complaints = {row: f"Cannot read {files.path(row)}." for row in rows if not files.digests[row]} | complaints
        return torch.cat([encode(part).cpu() for part in pictures.split(32)]).half().numpy(), complaints

    def name(contents: bytes) -> str:
        return hashlib.sha256(contents).hexdigest()[:32]

    kind, settings = type(network).__name__, [VERSION, type(files).__name__, network.size, shape]
    folder = Path(cache, f"{kind}-{on_first_rank(lambda: name(ascii([*settings, network.stamp]).encode()))}")
    shards = [(rows, name(files.digests[rows.start : rows.stop].tobytes())) for rows, _ in files.shards]
    return cached(folder, shards, ("f2", shape), compute, f"caching {kind}")
