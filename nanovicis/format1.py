"""All that checkpoints of format 1 need, and nothing else does: their upgrade, their split, their toy autoencoder."""

import hashlib
import itertools
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import mlp
from nanovicis.folders import Files, identity
from nanovicis.networks import Network, to_bytes
from nanovicis.runtime import say
from nanovicis.splits import record


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1 as one of format 2. Settings that it lacks get the values that it ran with."""
    config, full = stored["config"], stored["config"]["patch_tokens"]
    config = config | {
        "patch": 2,
        "time_shift": 0.7,
        "eval_episodes": 100 if full else 20 if config["autoencoder"] == "pca" else 2,
        "final_score": stored["dataset"] == "toy" and config["autoencoder"] != "pca",
        "micro_sets": 5 if full else 0,
        "compile": full,
    }
    if config["autoencoder"] == "toy":
        config |= {"encoder": "toy-1", "autoencoder": "toy-1", "threads": 1, "use_gpu": False}
    if "training" in stored:
        header, *rows = stored["training"]["log"]
        stored["training"]["log"] = [f"{header},held_out_loss", *(f"{row}," for row in rows)]
    weights = stored["weights"]
    if stored["kind"] == "VisualPrompting":
        weights = {re.sub(r"^sit\.", "generator.", name): tensor for name, tensor in weights.items()}
    fitted = {f"autoencoder.{name}": tensor for name, tensor in stored["fitted"].items()}
    # It has no digests. Its "fingerprint" stays until `recover_photos` has met the folder.
    return stored | {"format": 2, "config": config, "weights": weights, "fitted": fitted, "photos": None, "earlier": []}


def training_photos(files: Files, has_val: bool) -> tuple[Files, str]:
    """The part of a folder that format 1 trained on, and its fingerprint. File names decided the split."""
    kept, fingerprint = [], hashlib.sha256()
    for _, group in itertools.groupby(range(len(files)), lambda row: files.names[row].rpartition(b"/")[0]):
        rows = list(group)
        training = [row for row in rows if zlib.crc32(files.names[row].rpartition(b"/")[2]) % 5]
        rows = rows if has_val or len(training) < 3 else training
        for start in range(0, len(rows), 512):
            paths = [os.fsdecode(files.names[row]) for row in rows[start : start + 512]]
            fingerprint.update(ascii([paths, [identity(f"{files.root}/{path}")[:1] for path in paths]]).encode())
        kept += rows
    trained = np.isin(np.arange(len(files)), kept)
    return files.only({label: rows[trained[rows]] for label, rows in files.classes.items()}), fingerprint.hexdigest()


class CellAutoencoder(Network):
    """It reads and draws a toy picture as the product of a cell, a tint and an outline."""

    PARTS = (9, 3, 144)

    def __init__(self, channels: int):
        super().__init__(size=36, shape=(channels, 1, 1))
        self.encoder = nn.Sequential(nn.Linear(sum(self.PARTS), 128), nn.GELU(), mlp(128, 128, 2 * channels))
        self.decoder = nn.Sequential(nn.Linear(channels, 128), nn.GELU(), mlp(128, 128, sum(self.PARTS)))

    def forward(self, images: Tensor) -> Tensor:
        cells = F.pixel_unshuffle(images / 255, 12).flatten(2).mT.unflatten(2, (3, -1))
        where = F.normalize(cells.sum((2, 3)), dim=1)
        outline = F.normalize(cells.sum((1, 2)), p=torch.inf, dim=1)
        return self.encoder(torch.cat([4 * where, 4 * cells.amax((1, 3)), outline], dim=1))[:, None, : self.shape[0]]

    def encode(self, images: Tensor) -> Tensor:
        return self(images).view(-1, *self.shape)

    def decode(self, latents: Tensor) -> Tensor:
        where, tint, outline = self.decoder(latents.flatten(1)).split(self.PARTS, dim=1)
        cells = torch.einsum("bw,bc,bp->bcpw", where.softmax(1), tint + 0.5, outline.sigmoid())
        return to_bytes(F.pixel_shuffle(cells.flatten(1, 2).unflatten(2, (3, 3)), 12))


def recover_photos(dataset: Any) -> None:
    """Give a dataset's upgraded checkpoint the digests of its photos, from this folder or the one that it names."""
    stored, original = dataset.stored, Path(dataset.stored["data"])
    expected = stored.pop("fingerprint")

    def found_in(candidate: Any) -> bool:
        files = candidate.listed("train")
        for has_val in (True, False) if files else ():
            trained, fingerprint = training_photos(files, has_val)
            if fingerprint == expected:
                stored["photos"] = record(trained)
                candidate.has_val &= has_val  # it held a fifth out even beside a test folder
                return True
        return False

    if found_in(dataset):
        return
    with suppress(OSError, ValueError):
        if found_in(type(dataset)(original, dataset.cache, {})):
            return
    if "training" in stored:
        raise ValueError(f"The images in {dataset.root} are not the resumed run's: restore them, or use --init.")
    say(f"{stored['path']} knows its photos only as they were in {original}: others may be the same ones, renamed.")
    if stored["tree"] and (files := dataset.listed("train")):  # for a score, its rule by name is all that is left
        stored["photos"] = record(training_photos(files, dataset.has_val)[0])
