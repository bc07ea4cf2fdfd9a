"""Checkpoints: tensors and plain values, which cannot run code. docs/reference.md lists what they hold."""

import argparse
import filecmp
import math
import os
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from model import Config
from nanovicis import released
from nanovicis.folders import Files
from nanovicis.format1 import upgrade
from nanovicis.networks import restore
from nanovicis.outputs import whole_file
from nanovicis.pretrained import fetch
from nanovicis.runtime import RANK, say
from nanovicis.splits import learned, record

FORMAT = 2
KEYS = ["kind", "preset", "config", "weights", "fitted", "dataset", "data", "tree", "photos", "earlier"]

Stored = dict[str, Any]  # a checkpoint's contents, and under "path" its file


def save(path: Path, contents: Stored) -> None:
    """The state of training comes last, so that `verify` can stop before it."""
    kept = {key: contents[key] for key in [*KEYS, "fingerprint", "training"] if key in contents}
    with whole_file(path) as file:
        torch.save({**kept, "format": FORMAT, "config": asdict(contents["config"])}, file)


def describe(args: argparse.Namespace, stored: Stored, files: Files) -> Stored:
    """What a run's checkpoints say of its data. It starts from `stored`, and trains on `files`."""
    earlier = stored["earlier"] if "training" in stored else [torch.from_numpy(learned(stored))]
    data = {"dataset": args.dataset, "data": str(args.data.resolve()), "photos": record(files), "earlier": earlier}
    return data | {"path": args.out / "ckpt.pt"}


def make_room(path: Path, model: nn.Module, stored: Stored, steps: int) -> None:
    """Before a run's first step: see that the disk can take its checkpoint, and keep a finished one.

    Training on raises the rate again, and so at first makes a finished model worse.
    """
    if "training" in stored and (done := len(stored["training"]["losses"])) == stored["config"].steps < steps:
        kept = path.with_name(f"ckpt-{done}.pt")
        if kept.exists() and not filecmp.cmp(path, kept, shallow=False):
            raise ValueError(f"The finished model would be kept as {kept}, which holds another: move that away.")
        with open(path, "rb") as original, whole_file(kept) as file:
            shutil.copyfileobj(original, file)
        say(f"Keeping the finished model as {kept}")
    # Weights and Adam's two moments take 12 bytes a parameter, and a new checkpoint is written beside the old.
    needed = 12 * sum(parameter.numel() for parameter in model.parameters()) * (1 if path.exists() else 2)
    if shutil.disk_usage(path.parent).free < needed:
        raise OSError(f"Saving {path} takes {needed / 1e9:.2g} GB: free some disk space, or choose another --out.")


def verify(path: Path, tensors: float = math.inf) -> None:
    """Check the zip checksums, which torch does not, of all but the tensors after the first `tensors`."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            number = member.filename.rpartition("/")[2]
            if not number.isdigit() or int(number) < tensors:
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass


def read(path: Path, training: bool) -> Stored:
    # Mapped, so that ranks share one copy and unused tensors stay on the disk. Windows cannot replace a mapped file.
    contents = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name == "posix")
    ours = "format" in contents
    if RANK == 0:
        needed = sum(len(contents.get(key) or ()) for key in ("weights", "fitted", "photos", "earlier"))
        verify(path, needed if ours and not training else math.inf)
    if not ours:  # the authors': unmapped, each tensor is freed as soon as it has been converted to fp32
        contents = torch.load(path, map_location="cpu", weights_only=True)
        contents = contents.get("model", contents)
    return contents


def load(source: str | Path, kind: str | None = "VICIS", training: bool = False) -> Stored:
    """Read a checkpoint of this `kind` of model, or the authors' model. Only a resume needs the state of `training`."""
    path = Path(source)
    if path.as_posix() == released.NAME:
        path = fetch(released.NAME, "model.pt", size="about 2 GB")
    if not path.is_file():
        raise ValueError(f"{path} is not a file: give the ckpt.pt that train.py wrote, or {released.NAME}.")
    try:
        stored = read(path, training)
        theirs = any(name.startswith(("unet.", "set_learner.sequence_encoder.")) for name in stored)
        version = FORMAT if theirs else int(stored["format"])
        if not theirs and version <= FORMAT:
            stored = upgrade(stored) if version == 1 else stored
            stored |= {key: stored[key] for key in KEYS} | {"config": Config(**stored["config"])}
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a foreign or damaged file fails in many ways
        raise ValueError(f"{path} is damaged or no nanoVICIS checkpoint: get it again, or give another.") from error
    if version > FORMAT:
        raise ValueError(f"{path} has checkpoint format {version}: update nanoVICIS, which reads up to {FORMAT}.")
    stored = released.as_checkpoint(stored, path) if theirs else stored
    if kind and stored["kind"] != kind:
        raise ValueError(f"{source} holds a {stored['kind']} model: open it with the script that trained it.")
    if not training:
        stored.pop("training", None)
    stored["earlier"] = [digests.clone() for digests in stored["earlier"]]  # or a run would keep the old file mapped
    return {**stored, "path": source}


def make_model(kind: Any, config: Config, stored: Stored) -> Any:
    """A model of the class `kind`: with a checkpoint's weights, which it takes out of `stored`, or else new."""

    def make() -> Any:
        return kind(config, released.released_networks(config)) if config.encoder == "released" else kind(config)

    return restore(make, stored["weights"], stored["path"]) if stored else make()
