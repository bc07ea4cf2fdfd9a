"""Reading checkpoints: tensors and plain values, which cannot run code. `save` in train.py shows what one holds."""

import os
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanovicis.cli import is_out_of_memory
from nanovicis.datasets.duplicates import Seen
from nanovicis.distributed import RANK
from nanovicis.files import UserError, file_errors
from nanovicis.networks.base import restore
from nanovicis.networks.hub import fetch
from nanovicis.presets import RELEASED_NAME, Config

FORMAT = 5
KEYS = {"kind", "preset", "config", "weights", "frozen", "dataset", "data", "tables", "tree", "seen"}

Checkpoint = dict[str, Any]  # in memory, "config" is a Config, "seen" is a Seen, and "path" is its file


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
    return checkpoint | {"path": path, "config": Config(**checkpoint["config"]), "seen": Seen(**seen)}


def make_model(
    model_class: Any, config: Config, checkpoint: Checkpoint | None = None, matrices: torch.dtype = torch.float32
) -> Any:
    """With a checkpoint's weights, or else new."""

    def make() -> Any:
        if config.networks == "paper":
            return model_class(config)
        from nanovicis.extras.authors_model import released_networks
        from nanovicis.extras.legacy import light_networks

        return model_class(config, (light_networks if config.networks == "light" else released_networks)(config))

    return restore(make, checkpoint["weights"], checkpoint["path"], matrices) if checkpoint else make()
