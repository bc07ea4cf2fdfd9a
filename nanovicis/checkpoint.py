"""Checkpoints: tensors and plain values, which cannot run code. docs/reference.md lists what their files hold."""

import errno
import math
import os
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovicis import presets, released
from nanovicis.frozen import ROLES, Kept
from nanovicis.networks import Weights, restore
from nanovicis.old_networks import light_networks
from nanovicis.outputs import whole_file
from nanovicis.presets import RELEASED_NAME, Config
from nanovicis.pretrained import fetch
from nanovicis.runtime import RANK, is_out_of_memory
from nanovicis.setting import among, names
from nanovicis.splits import Digests, Seen
from nanovicis.upgrades import Contents, from_format_1, from_format_2

FORMAT = 3


@dataclass(frozen=True)
class Progress:
    """What only a resume needs. An older format has None for what it did not keep."""

    optimizers: list[dict[str, Any]]
    losses: Tensor  # of each step so far
    log: list[str]  # the lines of log.csv
    machine: dict[str, Any]  # the options that it ran with
    precision: str | None
    origin: dict[str, str] | None  # what it knows of the checkpoint of its --init; empty if it had none
    others: Digests | None  # the photos of its folder that it does not train on


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: str  # the model's class
    preset: str
    config: Config
    weights: Weights  # `make_model` takes them out, so that each is freed as it loads
    frozen: dict[str, Kept]  # by role
    dataset: str
    table: str | None  # the file of --table
    concepts: dict[str, list[str]]
    seen: Seen
    progress: Progress | None = None


def as_tensors(photos: Digests) -> Weights:
    return {label: torch.from_numpy(digests) for label, digests in photos.items()}


def as_arrays(photos: Weights) -> Digests:
    """Copies, or a run would keep the old file mapped."""
    return {label: digests.numpy().copy() for label, digests in photos.items()}


def save(checkpoint: Checkpoint) -> None:
    frozen, seen, progress = checkpoint.frozen, checkpoint.seen, checkpoint.progress
    contents = {
        "format": FORMAT,
        "kind": checkpoint.kind,
        "preset": checkpoint.preset,
        "config": asdict(checkpoint.config),
        "weights": checkpoint.weights,
        "fitted": {f"{role}.{name}": x for role, kept in frozen.items() for name, x in kept.weights.items()},
        "networks": {role: {"layout": kept.layout, "digest": kept.digest} for role, kept in frozen.items()},
        "dataset": checkpoint.dataset,
        "data": seen.folder,
        "table": checkpoint.table,
        "tree": checkpoint.concepts,
        "photos": as_tensors(seen.photos),
        "learned": torch.from_numpy(seen.digests),
        "looks": torch.from_numpy(np.ascontiguousarray(seen.looks)),
        "unrecorded": seen.unrecorded,
        "fingerprint": seen.fingerprint,
    }
    if progress:  # last, so that `verify` can stop before it
        contents["training"] = vars(progress) | {"others": progress.others and as_tensors(progress.others)}
    with whole_file(checkpoint.path) as file:
        torch.save(contents, file)


def from_contents(contents: Contents, path: Path, config: Config) -> Checkpoint:
    frozen = {}
    for role in ROLES:
        its = [name for name in contents["fitted"] if name.startswith(f"{role}.")]
        weights = {name.removeprefix(f"{role}."): contents["fitted"].pop(name) for name in its}
        frozen[role] = Kept(getattr(config, role), weights, **contents["networks"].get(role, {}))
    tree = contents["tree"]
    seen = Seen(
        photos=as_arrays(contents["photos"]),
        digests=contents["learned"].numpy().copy(),
        looks=contents["looks"].numpy().copy(),
        unrecorded=contents["unrecorded"],
        fingerprint=contents.get("fingerprint"),
        folder=contents["data"],
        classes=frozenset(child for children in tree.values() for child in children if child not in tree),
    )
    progress = Progress(**contents["training"]) if "training" in contents else None
    if progress and progress.others:
        progress = replace(progress, others=as_arrays(contents["training"]["others"]))
    about = {key: contents[key] for key in ("kind", "preset", "weights", "dataset", "table")}
    return Checkpoint(path, config=config, frozen=frozen, concepts=tree, seen=seen, progress=progress, **about)


def from_the_authors(weights: Weights, path: Path) -> Checkpoint:
    config = presets.RELEASED
    trained, *theirs = released.under_our_names(weights, config, path)
    frozen = {role: Kept("released", some) for role, some in zip(ROLES, theirs, strict=True)}
    seen = Seen(unrecorded=True, folder="data/imagenet")
    return Checkpoint(path, "VICIS", "released", config, trained, frozen, "imagenet", None, {}, seen)


def count_tensors(contents: object) -> int:
    if isinstance(contents, dict):
        contents = list(contents.values())
    return sum(map(count_tensors, contents)) if isinstance(contents, list) else isinstance(contents, Tensor)


def verify(path: Path, tensors: float) -> None:
    """Check the zip checksums, which torch does not, of all but the tensors after the first `tensors`."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            number = member.filename.rpartition("/")[2]
            if member.CRC and (not number.isdigit() or int(number) < tensors):  # torch can save without checksums
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass


def read(path: Path, training: bool) -> Contents:
    def unmapped() -> Contents:
        with open(path, "rb") as file:  # given a path, torch would go by its suffix
            return torch.load(file, map_location="cpu", weights_only=True)

    if not zipfile.is_zipfile(path):  # torch's older layout
        return unmapped()
    # Mapped, ranks share one copy and unused tensors stay on the disk. Windows cannot replace a mapped file.
    mapped = os.name == "posix" and path.suffix != ".safetensors"
    contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True) if mapped else unmapped()
    ours = "format" in contents
    if RANK == 0:
        needed = count_tensors({key: value for key, value in contents.items() if key != "training"})
        verify(path, needed if ours and not training else math.inf)
    return unmapped() if mapped and not ours else contents  # so that each of the authors' tensors can be freed


def find(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.as_posix() == RELEASED_NAME:
        return fetch(RELEASED_NAME, "model.pt", size="about 2 GB")
    if not path.is_file():
        raise ValueError(f"{path} is not a file: give the ckpt.pt that train.py wrote, or {RELEASED_NAME}.")
    return path


def load(source: str | Path, kind: str | None = "VICIS", training: bool = False) -> Checkpoint:
    """Read a checkpoint of this `kind` of model, or the authors' model. Only a resume needs the state of `training`."""
    path = find(source)
    try:
        contents = read(path, training)
        contents = contents.get("model", contents)
        version = 0 if released.is_theirs(contents) else int(contents["format"])
        if version == 1:
            contents = from_format_1(contents)
        if version in (1, 2):
            contents = from_format_2(contents)
        if 0 < version <= FORMAT:
            unknown = set(contents["config"]) - set(names(Config))
            config = Config(**among(contents["config"], Config))
            checkpoint = from_contents(contents, path, config)
    except Exception as error:  # a foreign or damaged file fails in many ways
        if is_out_of_memory(error):
            raise OSError(f"There is too little memory to read {path}: close other programs.") from error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise OSError(f"Cannot read {path} ({error.strerror}): check the disk and your rights.") from error
        raise ValueError(f"{path} is damaged or no nanoVICIS checkpoint: get it again, or give another.") from error
    if version > FORMAT:
        raise ValueError(f"{path} has checkpoint format {version}: update nanoVICIS, which reads up to {FORMAT}.")
    if not version:
        checkpoint = from_the_authors(contents, path)
    elif unknown:
        listed = ", ".join(sorted(unknown))
        raise ValueError(f"{path} has a setting that this code lacks ({listed}): open it with the code that made it.")
    if kind and checkpoint.kind != kind:
        raise ValueError(f"{path} holds a {checkpoint.kind} model: open it with the script that trained it.")
    return checkpoint if training else replace(checkpoint, progress=None)


def make_model(
    kind: Any, config: Config, start: Checkpoint | None = None, matrices: torch.dtype = torch.float32
) -> Any:
    """A model of the class `kind`, with a checkpoint's weights or else new."""
    others = {"released": released.released_networks, "light": light_networks}.get(config.networks)

    def make() -> Any:
        return kind(config, others(config)) if others else kind(config)

    return restore(make, start.weights, start.path, matrices) if start else make()
