"""Checkpoints of formats 1 and 2, as today's. What they did not keep of their photos is found again in the files."""

import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nanovicis.cache import LOOK, Cache, hashed
from nanovicis.folders import Files, identity
from nanovicis.looks import CELLS
from nanovicis.runtime import say
from nanovicis.splits import Seen

Contents = dict[str, Any]  # of a checkpoint's file


def from_format_1(old: Contents) -> Contents:
    """Settings that it lacks get the values that it ran with."""
    config = old["config"]
    full = config["patch_tokens"]
    config = config | {
        "patch": 2,
        "time_shift": 0.7,
        "eval_episodes": 100 if full else 20 if config["autoencoder"] == "pca" else 2,
        "final_score": old["dataset"] == "toy" and config["autoencoder"] != "pca",
        "micro_sets": 5 if full else 0,
    }
    if config["autoencoder"] == "toy":
        config |= {"encoder": "toy-1", "autoencoder": "toy-1", "threads": 1, "use_gpu": False}
    weights = old["weights"]
    if old["kind"] == "VisualPrompting":
        weights = {re.sub(r"^sit\.", "generator.", name): tensor for name, tensor in weights.items()}
    fitted = {f"autoencoder.{name}": tensor for name, tensor in old["fitted"].items()}
    return old | {"config": config, "weights": weights, "fitted": fitted, "photos": None, "earlier": None}


def from_format_2(old: Contents) -> Contents:
    config = dict(old["config"])
    machine = {name: config.pop(name) for name in ("micro_sets", "threads", "use_gpu") if name in config}
    config.pop("compile", None)
    config["lr_decay"] = config.pop("decay")
    if config["encoder"] == "released":
        config["networks"] = "released"
    elif not config["patch_tokens"] and old["kind"] != "VisualPrompting":
        config["networks"] = "light"
    earlier = torch.cat([torch.zeros(0, dtype=torch.int64), *(old["earlier"] or ())]).unique()
    learned = torch.cat([earlier, *(old["photos"] or {}).values()]).unique()
    new = old | {
        "config": config,
        "networks": {},
        "table": None,
        "photos": old["photos"] or {},
        "learned": learned,
        "looks": torch.zeros(len(learned), CELLS, dtype=torch.uint8),
        "unrecorded": old["preset"] == "released",
    }
    if "training" in old:
        origin = None if old["earlier"] is None else {"learned": hashed(earlier.numpy().tobytes())}
        new["training"] = old["training"] | {"machine": machine, "precision": None, "origin": origin, "others": None}
    return new


def by_name(files: Files, has_val: bool) -> tuple[Files, str]:
    """The part of a folder that format 1 trained on, and its fingerprint. File names decided the split."""
    kept = []
    fingerprint = hashlib.sha256()
    for _, group in itertools.groupby(range(len(files)), lambda row: files.names[row].rpartition(b"/")[0]):
        rows = list(group)
        training = [row for row in rows if zlib.crc32(files.names[row].rpartition(b"/")[2]) % 5]
        rows = rows if has_val or len(training) < 3 else training
        for start in range(0, len(rows), 512):
            paths = [os.fsdecode(files.names[row]) for row in rows[start : start + 512]]
            fingerprint.update(ascii([paths, [identity(f"{files.root}/{path}")[:1] for path in paths]]).encode())
        kept += rows
    return files.keeping(np.array(kept)), fingerprint.hexdigest()


def held_out_by_name(seen: Seen, listed: Callable[[str], Files | None]) -> bool:
    """Whether format 1 held a fifth of this very folder out, as it did even beside a test folder."""
    files = listed("train") if seen.fingerprint else None
    return files is not None and by_name(files, True)[1] != seen.fingerprint == by_name(files, False)[1]


def completed(seen: Seen, cache: Cache, folders: Sequence[Callable[[str], Files]]) -> Seen:
    """With the digests that format 1 lacks and the looks that format 2 lacks, as far as the `folders` have them."""
    if not seen.fingerprint and seen.looks.any(1).all():
        return seen
    readable = []
    for read in folders:
        with suppress(OSError, ValueError):
            readable.append(files := read("train"))
            for has_val in (True, False) if seen.fingerprint else ():
                trained, fingerprint = by_name(files, has_val)
                if fingerprint == seen.fingerprint:
                    return replace(seen.adding(trained), fingerprint=None)
            if not seen.fingerprint and np.isin(seen.digests, files.digests).all():
                break
    if seen.fingerprint:  # its rule by name is all that is left
        say(f"The checkpoint knows its photos only as they were in {seen.folder}: it takes them to have those names.")
        for files in readable:
            seen = seen.adding(by_name(files, has_val=False)[0])
        return replace(seen, photos={}, fingerprint=None, unrecorded=True)
    found = cache.looks.table.load(seen.digests).view(LOOK)["cells"][:, 0]
    return replace(seen, looks=np.where(seen.looks.any(1, keepdims=True), seen.looks, found))
