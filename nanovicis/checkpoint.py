"""Checkpoints: plain tensors and values, written whole or not at all."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from model import Config
from nanovicis.runtime import whole_file

FORMAT = 1  # of checkpoints; docs/reference.md lists what they hold


def save(path: Path, contents: dict[str, Any]) -> None:
    with whole_file(path) as file:
        torch.save({**contents, "format": FORMAT, "config": asdict(contents["config"])}, file)


def load(path: str | Path, kind: str | None = "VICIS") -> dict[str, Any]:
    """Read a checkpoint of this `kind` of model. Only tensors and plain values load, so it cannot run code."""
    if not Path(path).is_file():
        raise ValueError(f"{path} is not a file: give the ckpt.pt that train.py wrote.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version, stored_kind = int(contents["format"]), contents["kind"]
    except Exception as error:  # a foreign or damaged file fails in many ways
        raise ValueError(f"{path} is damaged or no nanoVICIS checkpoint: give one that train.py wrote.") from error
    if version > FORMAT:
        raise ValueError(f"{path} has checkpoint format {version}: update nanoVICIS, which reads up to {FORMAT}.")
    if kind and stored_kind != kind:
        raise ValueError(f"{path} holds a {stored_kind} model: open it with the script that trained it.")
    return {**contents, "config": Config(**contents["config"])}
