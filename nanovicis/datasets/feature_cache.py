"""What is computed once for each photo, and kept on the disk.

    a file's path, size and times -> the digest of its bytes, and its thumbnail
    that digest and a network's   -> its features, or its latent

So a photo is encoded once, whatever it is called and wherever it lies. One reading of a file serves all that it lacks.
"""

import copy
import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.datasets.images import CELLS, LARGE, SHRUNK, image_bytes, open_image, read_images, square, thumbnail
from nanovicis.datasets.listing import Files
from nanovicis.datasets.shards import Shards
from nanovicis.distributed import RANK, WORLD_SIZE, all_gather, on_rank0, prefetch, print0, progress
from nanovicis.files import UserError, atomic_write
from nanovicis.networks.base import Weights
from nanovicis.networks.frozen import BATCH, Frozen

SHARD = 512  # photos that are decoded together, and whose rows share a file
RESIDENT_BYTES = 512e6  # fewer rows than this are kept in memory; more are read as they are asked for
FILE = np.dtype([("digest", "<i8"), ("thumbnail", "u1", CELLS)])


def hashed(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def file_digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def stamp(path: str) -> int:
    """It changes when a file does; the ctime catches an edit that keeps the mtime. A bucket's inodes do not last."""
    with suppress(OSError):  # a broken link, which is reported with the other unreadable files
        stat = os.stat(path)
        path += f" {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return int.from_bytes(hashlib.blake2b(os.fsencode(path), digest_size=8).digest(), "little", signed=True)


class Output:
    """What the cache keeps of one frozen network: the encoder's tokens, or the autoencoder's latents, in float16."""

    def __init__(self, frozen: Frozen, role: str, cache: Path):
        self.frozen = frozen
        self.role = role
        self.network = network = getattr(frozen, role)
        name = hashed(network.digest(), role, network.size, frozen.compute.dtype(network.width), LARGE, SHRUNK)
        # The weights do not tell whether the code was edited, but its answer to a probe picture does. That is in fp32
        # whatever the precision, since bf16's rounding could hide an edit.
        blocks = np.random.RandomState(0).randint(256, size=(6, 8, 3), dtype=np.uint8)
        probe = self.prepare(Image.fromarray(blocks).resize((400, 300), Image.Resampling.NEAREST))
        answer = self.run(probe[None])[0].numpy()

        def folder() -> Path:
            for known in sorted(cache.glob(f"{role}-{name}-*/probe")):
                old = np.fromfile(known, np.float32)
                if old.size == answer.size and np.linalg.norm(old - answer.ravel()) <= 1e-3 * np.linalg.norm(answer):
                    return known.parent
            new = cache / f"{role}-{name}-{hashed(answer.tobytes())}"
            with atomic_write(new / "probe") as file:
                file.write(answer.tobytes())
            return new

        self.shards = Shards(on_rank0(folder), "f2", answer.shape)

    def prepare(self, picture: Image.Image) -> Tensor:
        return square(picture, self.network.size, self.network.resample)

    def run(self, pictures: Tensor) -> Tensor:
        config, pictures = self.frozen.config, pictures.to(self.frozen.device)
        if self.role == "autoencoder":
            return self.network.encode(pictures).float().cpu()
        tokens = self.network(pictures).float()
        return (tokens if config.patch_tokens and config.cache_patches else tokens[:, :1]).cpu()

    def add(self, keys: Sequence[int], pictures: Sequence[Tensor]) -> None:
        with self.frozen.compute.autocast(self.network.width):
            values = torch.cat([self.run(part) for part in torch.stack(list(pictures)).split(BATCH)])
        self.shards.add(np.array(keys), values.numpy())


class Cache:
    def __init__(self, folder: Path):
        self.folder = folder
        self.files = Shards(folder / "stamps", FILE)

    def outputs(self, frozen: Frozen, latents: bool) -> list[Output]:
        """The encoder's and, if `latents` are asked for, the autoencoder's. Retrieval's follow from the features."""
        roles = ["encoder", "autoencoder"] if latents and not frozen.retrieves else ["encoder"]
        for role in roles:
            if role not in frozen.outputs:
                frozen.outputs[role] = Output(frozen, role, self.folder)
        return [frozen.outputs[role] for role in roles]

    def remembered(self, name: str, compute: Callable[[], Weights]) -> Weights:
        """The tensors that `compute` gives, on rank 0 and only the first time. `name` must tell all its inputs."""
        path = self.folder / f"{name}.pt"

        def recall() -> Weights:
            with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                if not archive.testzip():
                    return torch.load(path, weights_only=True)
            tensors = compute()
            with atomic_write(path) as file:
                torch.save(tensors, file)
            return tensors

        return on_rank0(recall)

    def identify(self, files: Files) -> None:
        """Fill in the digests and thumbnails of the files that were read before."""
        rows, root = files.rows(), files.root.resolve()
        rows = rows[files.digests[rows] == 0]
        new = rows[files.stamps[rows] == 0]
        paths = (f"{root}/{os.fsdecode(name)}" for name in files.names[new])
        files.stamps[new] = on_rank0(lambda: list(map(stamp, progress(paths, "looking for changes", total=len(new)))))
        self.files.refresh()
        rows = rows[self.files.has(files.stamps[rows])]
        records = self.files.read(files.stamps[rows])
        files.digests[rows] = records["digest"]
        files.thumbnails[rows] = records["thumbnail"]

    def read(self, files: Files, outputs: Sequence[Any] = ()) -> Files:
        """The readable files, with their digests and thumbnails, and with a row in each of the `outputs`."""
        self.identify(files)
        rows = files.rows()
        done = [files.digests[rows] != 0, *(output.shards.has(files.keys[rows]) for output in outputs)]
        todo = on_rank0(lambda: rows[~np.all(done, axis=0)])
        complaints: dict[int, str] = {}
        if len(todo):
            for some in all_gather(self.fill(files, np.array_split(todo, WORLD_SIZE)[RANK].tolist(), outputs)):
                complaints |= some
            self.identify(files)
        for output in outputs:
            output.shards.refresh()
        if complaints:
            print0("\n  ".join([f"Going on without {len(complaints)} unreadable file(s):", *complaints.values()]))
        files = files.keeping(np.setdiff1d(rows, list(complaints)))
        if complaints and not files.classes:
            raise UserError(f"{files.root} holds no readable image: save them as JPEG or PNG.")
        return files

    def fill(self, files: Files, rows: list[int], outputs: Sequence[Output]) -> dict[int, str]:
        """Threads decode the next photos while the networks encode these. Returns why some could not be read."""
        complaints = {}

        def read_one(row: int) -> tuple[int, int, np.ndarray, dict[Output, Tensor]] | None:
            try:
                contents = image_bytes(path := files.path(row))
                digest = file_digest(contents)
                if files.digests[row] not in (0, digest):
                    raise UserError(f"{path} has changed since it was listed.")
                picture = files.crop(row, open_image(path, contents))
            except UserError as error:
                complaints[row] = str(error)
                return None
            lacking = [output for output in outputs if not output.shards.has(digest + files.parts[row])]
            return row, digest, thumbnail(picture), {output: output.prepare(picture) for output in lacking}

        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        readings = prefetch(read_one, rows, workers=min(8, max(1, cores)), ahead=SHARD)
        readable = filter(None, progress(readings, "caching", total=len(rows), unit="image"))
        while shard := list(islice(readable, SHARD)):
            for output in outputs:
                new = {digest + files.parts[row]: made[output] for row, digest, _, made in shard if output in made}
                if new:
                    output.add(list(new), list(new.values()))
            if new := {files.stamps[row]: (digest, small) for row, digest, small, _ in shard if not files.digests[row]}:
                self.files.add(np.array(list(new)), np.array(list(new.values()), FILE))
        return dict(sorted(complaints.items()))


class Images:
    """Files as the model meets them: it turns their rows into features, tokens and latents."""

    def __init__(self, files: Files, frozen: Frozen, cache: Cache, latents: bool = False):
        """Only with `latents` can they be targets."""
        outputs = cache.outputs(frozen, latents)
        self.frozen = frozen
        self.cache = cache
        self.files = cache.read(files, outputs)
        self.classes = self.files.classes
        self.rows = self.files.rows()
        self.keys = self.files.keys
        self.stores = [output.shards for output in outputs]
        self.resident_keys = np.unique(self.keys[self.rows])
        self.places = self.resident_keys.searchsorted(self.keys)  # of each row among them
        self.resident = {
            store: store.read(self.resident_keys)
            for store in self.stores
            if len(self.resident_keys) * store.record.itemsize < RESIDENT_BYTES
        }

    def only(self, files: Files) -> "Images":
        """A part of them. It still knows the others, by their rows."""
        part = copy.copy(self)
        part.files, part.classes, part.rows = files, files.classes, files.rows()
        return part

    def cached(self, store: Shards, rows: Any) -> Tensor:
        rows = np.asarray(rows)
        if store in self.resident:
            return torch.from_numpy(self.resident[store][self.places[rows]])
        return torch.from_numpy(store.read(self.keys[rows.ravel()])).unflatten(0, rows.shape)

    def pictures(self, rows: Iterable[int], size: int) -> Tensor:
        return read_images((self.files[row] for row in rows), size)

    def features(self, rows: Any) -> Tensor:
        """CLS tokens (..., D)."""
        return self.frozen.standardised(self.cached(self.stores[0], rows)[..., 0, :].float())

    def last_layer(self, rows: Any) -> Tensor:
        return self.frozen.last_layer(self.features(rows))

    def latents(self, rows: Any) -> Tensor:
        if self.frozen.retrieves:
            return self.frozen.autoencoder.encode(self.features(rows))
        return self.cached(self.stores[1], rows).float()

    def contexts(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Cached tokens (B, N, T, D), or pictures where those are too large to cache (0.5 MB an image in `L`)."""
        if not self.frozen.config.context_is_cached:
            return torch.stack([self.context_pictures(context) for context in rows])
        if self.frozen.config.patch_tokens:
            return self.cached(self.stores[0], rows)[:, :, 1:].float()
        return self.features(rows)[:, :, None]

    def context_pictures(self, rows: Sequence[int]) -> Tensor:
        """A photo is never worth a run: if it cannot be read, another of its set shows twice."""
        pictures: list[Tensor] = []
        for row in rows:
            try:
                pictures += self.frozen.encoder.read([self.files[row]])
            except UserError as error:
                print0(f"Going on without a context photo. {error}", any_rank=True)
        if not pictures:
            raise UserError(f"The photos in {self.files.root} can no longer be read: check the disk, then --resume.")
        return torch.stack([pictures[i % len(pictures)] for i in range(len(rows))])

    def tokens(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return self.frozen.context_tokens(self.contexts(rows))

    @cached_property
    def deviation(self) -> float:
        """Of a feature over the photos, on average."""
        return float(self.features(self.rows[:: 1 + len(self.rows) // 4000]).std(0).mean())
