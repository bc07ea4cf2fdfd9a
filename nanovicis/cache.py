"""What is computed once for each photo, and kept on the disk.

    a file's path, size and times -> the digest of its bytes -> its look, its features, its latent

So a photo is encoded once, whatever it is called and wherever it lies. One reading of a file serves all that it lacks.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.folders import Files
from nanovicis.images import image_bytes, open_image
from nanovicis.looks import CELLS, look
from nanovicis.networks import Weights
from nanovicis.outputs import is_whole_archive, whole_file
from nanovicis.packs import Packs
from nanovicis.runtime import RANK, WORLD, gather, on_first_rank, progress, say

PACK = 512  # photos that are decoded together, and whose rows share a file
BATCH = 32  # pictures that a network takes at once
LOOK = np.dtype([("cells", "u1", CELLS), ("pixels", "<u4")])


@dataclass(frozen=True)
class Output:
    """One thing that is kept of each photo."""

    table: Packs
    prepare: Callable[[Image.Image], Tensor]
    compute: Callable[[Tensor], Tensor]  # of several prepared pictures


@dataclass(frozen=True)
class Reading:
    row: int
    digest: int
    inputs: dict[int, Tensor]  # prepared for each output that lacks it, by the output's place


def hashed(*parts: str | bytes | np.ndarray) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else bytes(part)).digest())
    return digest.hexdigest()[:32]


def look_and_size(picture: Image.Image) -> Tensor:
    record = np.array([(look(picture), picture.width * picture.height)], LOOK)
    return torch.from_numpy(record.view(np.uint8))


def probe_picture() -> Image.Image:
    """Blocks of all colours, in a picture that is not square."""
    blocks = np.random.RandomState(0).randint(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((400, 300), Image.Resampling.NEAREST)


class Cache:
    def __init__(self, folder: str | Path):
        self.folder = Path(folder).expanduser()
        self.digests = Packs(self.folder / "files", "i8")
        self.looks = Output(Packs(self.folder / "looks", "u1", (LOOK.itemsize,)), look_and_size, lambda rows: rows)

    def output(
        self, name: str, prepare: Callable[[Image.Image], Tensor], compute: Callable[[Tensor], Tensor], exact: bool
    ) -> Output:
        """A network's table, in float16. `name` tells its weights, and a probe picture whether its code has changed.

        Machines round differently, and more so unless the arithmetic is `exact` fp32.
        """
        answer = compute(prepare(probe_picture())[None])[0].float().cpu().numpy()

        def folder() -> Path:
            for probe in sorted(self.folder.glob(f"{name}-*/probe.npy")):
                with suppress(ValueError, EOFError):  # it is damaged, or has another shape
                    error = np.linalg.norm(np.load(probe).reshape(answer.shape) - answer)
                    if error <= (1e-3 if exact else 0.1) * np.linalg.norm(answer):
                        return probe.parent
            new = self.folder / f"{name}-{hashed(answer.tobytes())[:8]}"
            with whole_file(new / "probe.npy") as file:
                np.save(file, answer)
            return new

        return Output(Packs(on_first_rank(folder), "f2", answer.shape), prepare, compute)

    def remembered(self, name: str, compute: Callable[[], Weights]) -> Weights:
        """The tensors that `compute` gives, on rank 0 and only the first time. `name` must tell all its inputs."""
        path = self.folder / "results" / f"{name}.pt"

        def recall() -> Weights:
            if path.exists() and is_whole_archive(path):
                return torch.load(path, weights_only=True)
            tensors = compute()
            with suppress(OSError), whole_file(path) as file:
                torch.save(tensors, file)
            return tensors

        return on_first_rank(recall)

    def read(self, files: Files, outputs: Sequence[Output] = ()) -> Files:
        """The readable files, with their digests and looks, and with a row in each of the `outputs`."""
        outputs = [self.looks, *outputs]
        rows = files.needed()
        todo = on_first_rank(lambda: self.lacking(files, rows, outputs))
        complaints: dict[int, str] = {}
        if len(todo):
            for some in gather(self.fill(files, todo, outputs)):
                complaints |= some
        if complaints:
            texts = dict.fromkeys(complaints[row] for row in sorted(complaints))
            say("\n  ".join([f"Going on without {len(texts)} unreadable file(s):", *texts]))
        for table in self.digests, *(output.table for output in outputs):
            table.refresh()
        files = files.keeping(np.setdiff1d(rows, list(complaints)))
        if not files.classes:
            raise ValueError(f"{files.root} holds no readable image: save them as JPEG or PNG.")
        if not len(files.digests):
            files.digests = self.digests.load(files.stamps)
            records = self.looks.table.load(files.keys()).view(LOOK)[:, 0]
            files.looks = records["cells"]
            files.pixels = records["pixels"]
        return files

    def lacking(self, files: Files, rows: np.ndarray, outputs: Sequence[Output]) -> np.ndarray:
        self.digests.drop_damaged(files.stamps[rows])
        digests = files.digests[rows] if len(files.digests) else self.digests.load(files.stamps[rows])
        keys = np.where(digests, digests + files.parts[rows], 0)
        for output in outputs:
            output.table.drop_damaged(keys)
        return rows[~np.all([output.table.has(keys) for output in outputs], axis=0)]

    def fill(self, files: Files, todo: np.ndarray, outputs: Sequence[Output]) -> dict[int, str]:
        """This rank's share of the rows `todo`. Returns why those that it could not read failed."""
        complaints = {}

        def read_one(row: int) -> Reading | None:
            try:
                contents = image_bytes(path := files.path(row))
                digest = int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)
                if len(files.digests) and digest != files.digests[row]:
                    raise ValueError(f"{path} has changed since it was listed.")
                lacking = [i for i, output in enumerate(outputs) if not output.table.has(digest + files.parts[row])]
                if not lacking:  # it was moved or touched
                    return Reading(row, digest, {})
                picture = files.cut(row, open_image(path, contents))
                return Reading(row, digest, {i: outputs[i].prepare(picture) for i in lacking})
            except ValueError as error:
                complaints[row] = str(error)
                return None

        mine = np.array_split(todo, WORLD)[RANK].tolist()
        chunks = [mine[start : start + PACK] for start in range(0, len(mine), PACK)]
        title = "caching" if len(outputs) > 1 else "reading files"
        with progress(None, total=len(mine), desc=title, unit="image", delay=1) as bar:
            for chunk in one_ahead(read_one, chunks):
                self.store(files, [reading for reading in chunk if reading], outputs)
                bar.update(len(chunk))
        return complaints

    def store(self, files: Files, readings: list[Reading], outputs: Sequence[Output]) -> None:
        for i, output in enumerate(outputs):
            if some := [reading for reading in readings if i in reading.inputs]:
                inputs = torch.stack([reading.inputs[i] for reading in some])
                values = torch.cat([output.compute(part).cpu() for part in inputs.split(BATCH)])
                output.table.add(np.array([one.digest + files.parts[one.row] for one in some]), values.numpy())
        if some := [reading for reading in readings if not self.digests.has(files.stamps[reading.row])]:
            self.digests.add(files.stamps[[one.row for one in some]], np.array([one.digest for one in some]))


def one_ahead(work: Callable[[int], Any], chunks: list[list[int]]) -> Iterator[list[Any]]:
    """The results of each chunk. Threads work on the next one while the caller, and its GPU, use this one."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = ThreadPoolExecutor(min(8, max(1, cores)))
    try:
        pending = None
        for chunk in chunks:
            following = threads.map(work, chunk)
            if pending:
                yield list(pending)
            pending = following
        if pending:
            yield list(pending)
    finally:
        threads.shutdown(cancel_futures=True)
