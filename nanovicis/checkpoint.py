"""Reading checkpoints: tensors and plain values, which cannot run code. `save` in train.py shows what one holds."""

import os
import zipfile
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanovicis.cli import is_out_of_memory
from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.distributed import RANK
from nanovicis.files import UserError, file_errors
from nanovicis.networks.base import Weights, restore
from nanovicis.networks.hub import fetch
from nanovicis.presets import RELEASED_NAME, Config

FORMAT = 5
KEYS = {"kind", "preset", "config", "weights", "frozen", "dataset", "data", "tables", "tree", "seen"}


@dataclass
class Training:
    """What only a resume needs."""

    state: dict[str, Any]  # of the model and the optimisers
    losses: dict[str, Tensor]  # of each step so far, by name
    log: list[dict[str, str]]
    precision: str  # as it was asked for
    init: str | None  # the checkpoint that the run began from; None if that is unknown
    photos: dict[str, Tensor] | None  # the digests of those that it trains on, by class
    listed: Tensor | None  # and of all that its folder held

    @property
    def step(self) -> int:
        return len(self.losses["loss"])


@dataclass
class Checkpoint:
    path: Path
    kind: str  # the model's class
    preset: str
    config: Config
    weights: Weights
    frozen: dict[str, Any]  # see `Frozen.state_dict`
    dataset: str
    data: str
    tables: list[str]
    tree: dict[str, list[str]]  # each concept with its instantiations
    seen: TrainedOn
    concept_prototypes: dict[str, Any]  # see naming.py; it has them once the run has finished
    training: Training | None  # an export has none, nor has the start of a fine-tune
    fingerprint: str | None  # all that format 1 kept of its photos

    def release(self) -> None:
        """Let go of the tensors, and so of the file's map, which holds on to its disk space when it is replaced."""
        self.weights, self.frozen, self.training = {}, {}, None


def read(path: Path) -> dict[str, Any]:
    with file_errors("read", path), open(path, "rb") as file:
        try:
            if RANK == 0 and zipfile.ZipFile(file).testzip():  # torch does not check the checksums
                raise zipfile.BadZipFile
            # Mapped, ranks share one copy. Windows cannot replace a mapped file.
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name == "posix")
            return contents.get("model", contents)
        except Exception as error:  # a foreign or damaged file fails in many ways; none of our code runs in here
            if is_out_of_memory(error):
                raise MemoryError from error
            raise UserError(f"{path} is damaged or no nanoVICIS checkpoint: get it again, or give another.") from error


def load_checkpoint(source: str | Path | None, kind: str | None = "VICIS") -> Checkpoint:
    """A checkpoint of any format that holds this `kind` of model, or the authors' model."""
    path = Path(source or "--ckpt").expanduser()
    if path.as_posix() == RELEASED_NAME:
        path = fetch(RELEASED_NAME, "model.pt")
    if not path.is_file():
        raise UserError(f"{path} is not a file: give the ckpt.pt that train.py wrote, or {RELEASED_NAME}.")
    checkpoint = read(path)
    if any(name.startswith(("unet.", "set_learner.sequence_encoder.")) for name in checkpoint):
        from nanovicis.extras.authors_model import as_checkpoint

        checkpoint = as_checkpoint(checkpoint, path)
    version = checkpoint.get("format", FORMAT)
    if version > FORMAT:
        raise UserError(f"{path} has checkpoint format {version}: update nanoVICIS, which reads up to {FORMAT}.")
    if version < FORMAT:
        from nanovicis.extras.legacy import UPGRADES

        for upgrade in UPGRADES[version - 1 :]:
            checkpoint = upgrade(checkpoint)
    if KEYS - set(checkpoint):
        raise UserError(f"{path} is damaged or no nanoVICIS checkpoint: get it again, or give another.")
    if kind and checkpoint["kind"] != kind:
        raise UserError(f"{path} holds a {checkpoint['kind']} model: open it with the script that trained it.")
    if unknown := ", ".join(sorted(set(checkpoint["config"]) - {field.name for field in fields(Config)})):
        raise UserError(f"{path} has a setting that this code lacks ({unknown}): open it with the code that made it.")
    seen: Any = {name: x.numpy().copy() if isinstance(x, Tensor) else x for name, x in checkpoint["seen"].items()}
    training = checkpoint.get("training")
    return Checkpoint(
        path=path,
        config=Config(**checkpoint["config"]),
        seen=TrainedOn(**seen),
        concept_prototypes=deepcopy(checkpoint.get("concepts", {})),
        training=training and Training(**{one.name: training[one.name] for one in fields(Training)}),
        fingerprint=checkpoint.get("fingerprint"),
        **{key: checkpoint[key] for key in KEYS - {"config", "seen"}},
    )


def make_model(
    model_class: Any, config: Config, checkpoint: Checkpoint | None = None, matrices: torch.dtype = torch.float32
) -> Any:
    """With a checkpoint's weights, or else new."""

    def make() -> Any:
        if config.networks == "paper":
            return model_class(config)
        from nanovicis.extras.authors_model import released_networks
        from nanovicis.extras.legacy_networks import light_networks

        return model_class(config, (light_networks if config.networks == "light" else released_networks)(config))

    return restore(make, checkpoint.weights, checkpoint.path, matrices) if checkpoint else make()
