"""Checkpoints of formats 1 to 4, converted as they load; the networks that only they have; and the photos of one
that keeps too little of them.
"""

import csv
import hashlib
import itertools
import os
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Adapter, SetLearner, SiT, Sizes, mlp
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.folders import list_classes, list_images, walk
from nanovicis.datasets.images import CELLS
from nanovicis.datasets.listing import Entry, Files
from nanovicis.distributed import on_rank0
from nanovicis.extras.hierarchies import splits_of
from nanovicis.files import UserError
from nanovicis.networks.base import Network, to_bytes
from nanovicis.presets import PRESETS, RELEASED

Contents = dict[str, Any]  # of a checkpoint's file


def from_format_1(old: Contents) -> Contents:
    """Settings that it lacks get the values that it ran with."""
    config = old["config"]
    full = config["patch_tokens"]
    config |= {"patch": 2, "time_shift": 0.7, "micro_sets": 5 if full else 0}
    config["eval_episodes"] = 100 if full else 20 if config["autoencoder"] == "pca" else 2
    config["final_score"] = old["dataset"] == "toy" and config["autoencoder"] != "pca"
    if config["autoencoder"] == "toy":
        config |= {"encoder": "toy-1", "autoencoder": "toy-1", "threads": 1, "use_gpu": False}
    weights = {re.sub(r"^sit\.", "generator.", name): tensor for name, tensor in old["weights"].items()}
    fitted = {f"autoencoder.{name}": tensor for name, tensor in old["fitted"].items()}
    return old | {"weights": weights, "fitted": fitted, "photos": None, "earlier": None}


def from_format_2(old: Contents) -> Contents:
    config = old["config"]
    config.pop("compile", None)
    config["lr_decay"] = config.pop("decay")
    if config["encoder"] == "released":
        config["networks"] = "released"
    elif not config["patch_tokens"] and old["kind"] != "VisualPrompting":
        config["networks"] = "light"
    photos = old["photos"] or {}
    earlier = torch.cat([torch.zeros(0, dtype=torch.int64), *(old["earlier"] or ())])
    learned = torch.cat([earlier, *photos.values()]).unique()
    if "training" in old:
        from_scratch = old["earlier"] is not None and not len(earlier) and old["preset"] != "released"
        old["training"] |= {"machine": {}, "precision": None, "origin": {} if from_scratch else None, "others": None}
    new = {"networks": {}, "table": None, "photos": photos, "learned": learned}
    return old | new | {"looks": torch.zeros(len(learned), CELLS).byte(), "unrecorded": old["preset"] == "released"}


def from_format_3(old: Contents) -> Contents:
    preset, training = PRESETS.get(old["preset"], RELEASED), old.get("training", {})
    config = {name: getattr(preset, name) for name in ("micro_sets", "threads", "use_gpu")}
    config |= old["config"] | training.get("machine", {}) | {"sample_past_clamp": True}
    if not config["muon_lr"]:  # it had no effect then
        config["weight_decay"] = 0.0
    frozen = {}
    for role in "encoder", "autoencoder":
        weights = {name.partition(".")[2]: x for name, x in old["fitted"].items() if name.startswith(f"{role}.")}
        frozen[role] = {"weights": weights, "layout": None, "digest": None} | old["networks"].get(role, {})
    origin = training.get("origin")
    seen = {"digests": old["learned"], "thumbnails": old["looks"], "incomplete": old["unrecorded"]}
    new = {key: old[key] for key in ("kind", "preset", "weights", "dataset", "data", "tree")}
    new |= {"config": config, "frozen": frozen, "tables": [old["table"]] if old["table"] else []}
    new["seen"] = seen | {"hold_out": "" if origin else config.get("hold_out", "")}
    new["fingerprint"] = old.get("fingerprint") if old["dataset"] != "toy" else None
    if training:
        others = training["others"]
        new["training"] = {
            "state": dict(zip(["adam", "muon"], training["optimizers"], strict=False)),
            "losses": {"loss": training["losses"]},
            "log": list(csv.DictReader(training["log"])),
            "precision": training["precision"] or ("auto" if config["width"] >= 256 else "fp32"),
            "init": ""
            if origin == {}
            else (origin or {}).get("path")
            if preset is not RELEASED
            else None,  # or unknown
            "photos": old["photos"],
            "listed": None if others is None else torch.cat([*old["photos"].values(), *others.values()]),
        }
    return new


def from_format_4(old: Contents) -> Contents:
    """A run on clusters keeps its tree and its photos' classes, which are all that it needs to go on."""
    old["frozen"].get("fitted", {}).pop("centres", None)
    if training := old.get("training"):
        training["precision"] = training["precision"].replace("mixed", "auto")
        training["photos"] = None if old["dataset"] == "toy" else training["photos"]
    return old


UPGRADES = [from_format_1, from_format_2, from_format_3, from_format_4]


def trained_by_name(files: Files, has_val: bool) -> tuple[Files, str]:
    """The part of a folder that format 1 trained on, and its fingerprint. File names decided the split."""
    kept = []
    fingerprint = hashlib.sha256()
    base = splits_of(files).get("train", "")
    for _, group in itertools.groupby(files.rows().tolist(), lambda row: files.names[row].rpartition(b"/")[0]):
        rows = list(group)
        training = [row for row in rows if zlib.crc32(files.names[row].rpartition(b"/")[2]) % 5]
        rows = rows if has_val or len(training) < 3 else training
        for start in range(0, len(rows), 512):
            paths = [os.fsdecode(files.names[row]) for row in rows[start : start + 512]]
            sizes = [(path.stat().st_size,) if path.exists() else () for path in map(files.root.joinpath, paths)]
            fingerprint.update(ascii([[path.removeprefix(base) for path in paths], sizes]).encode())
        kept += rows
    return files.keeping(np.array(kept, int)), fingerprint.hexdigest()


def find_seen_photos(checkpoint: Contents, folders: list[Path], cache: Cache) -> None:
    """An export keeps no thumbnails of its photos, so they are made again from those files that are still there."""

    def training_split(folder: Path) -> Files:
        if checkpoint["kind"] == "Transformations" and checkpoint.get("fingerprint"):  # each before, then its after
            pairs: dict[str, list[str]] = {}
            for path in walk(folder):
                pairs.setdefault(re.sub(r"(?i)_(before|after)\.\w+$", "", path), []).append(path)
            return Files(folder, [Entry(pair[side]) for pair in pairs.values() for side in (-1, 0)])
        if checkpoint["dataset"] not in ("folder", "animals", "imagenet"):
            return list_images(folder)
        files = Files(folder, list_classes(folder, nested=checkpoint["dataset"] != "imagenet")).of_split("train")
        return files.of_classes(filter(None, files.classes)) if checkpoint.get("fingerprint") else files

    listings = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        with suppress(UserError):
            listings.append(cache.read(on_rank0(partial(training_split, folder))))
    match_fingerprint(checkpoint, listings)
    for files in listings:
        checkpoint["seen"] = checkpoint["seen"].adding(
            files.keeping(np.isin(files.digests, checkpoint["seen"].digests))
        )


def match_fingerprint(checkpoint: Contents, listings: list[Files]) -> None:
    """Format 1 kept only a fingerprint of its photos' names and sizes. Give it those of the listing that has it."""
    if not (fingerprint := checkpoint.pop("fingerprint", None)):
        return
    for files, has_val in itertools.product(listings, [True, False]):
        trained, found = trained_by_name(files, has_val)
        if found == fingerprint:
            checkpoint["seen"] = checkpoint["seen"].adding(trained)
            checkpoint.get("training", {})["photos"] = trained.record()
            return
    checkpoint["seen"] = replace(checkpoint["seen"], incomplete=True)
    for files in listings:  # its rule by name is all that is left
        checkpoint["seen"] = checkpoint["seen"].adding(trained_by_name(files, has_val=False)[0])


class LightSetLearner(SetLearner):
    """It has one token an image, and reads that in the space that the directions lie in."""

    def __init__(self, sizes: Sizes, query_map: nn.Module):
        super().__init__(replace(sizes, feature_dim=sizes.direction_dim))
        self.query_map = query_map.forward  # as a method, so that its weights stay VICIS's alone

    def forward(self, context: Tensor) -> Tensor:
        mapped = self.query_map(context.flatten(1, 2)).detach()  # only queries train it
        relative, absolute = self.embed(F.layer_norm(mapped, mapped.shape[-1:])).chunk(2, dim=-1)
        relative = relative - relative.mean(1, keepdim=True)  # how each differs from its set
        tokens = torch.cat([relative, absolute], dim=-1)
        x = self.blocks(torch.cat([self.slots.expand(len(tokens), -1, -1), tokens], dim=1))
        return self.out(x[:, : len(self.slots)])


def light_networks(sizes: Sizes) -> tuple[nn.Module, nn.Module, nn.Module]:
    query_map = Adapter(sizes.feature_dim, sizes.adapter_width, sizes.direction_dim)
    return query_map, LightSetLearner(sizes, query_map), SiT(sizes)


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
