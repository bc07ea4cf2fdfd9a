"""Published weights. Each network is named by its repository on huggingface.co, or by a folder with the same files."""

import json
import re
from pathlib import Path
from typing import Any

from nanovicis.distributed import print0
from nanovicis.files import UserError, file_errors
from nanovicis.networks.base import Weights


def hub_name(source: str) -> str | None:
    return None if Path(source).expanduser().is_dir() else source


def fetch(source: str, filename: str) -> Path:
    """A published file, and not the hub's link to it. Once it is on the disk the network is never asked again."""
    if not hub_name(source):
        return Path(source, filename).expanduser()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # the toy runs without it

    try:
        if not isinstance(stored := try_to_load_from_cache(source, filename), str):
            print0(f"Downloading {filename} of {source} from huggingface.co. This happens once.")
            stored = hf_hub_download(source, filename)
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot download {filename} of {source} ({cause}): check the name, the connection and the room "
            "in HF_HOME, or give the path of a copy."
        ) from error
    return Path(stored).resolve()


def renamed(weights: Weights, renames: dict[str, str]) -> Weights:
    for theirs, ours in renames.items():
        weights = {re.sub(theirs, ours, name): tensor for name, tensor in weights.items()}
    return weights


def read_settings(source: str) -> dict[str, Any]:
    path = fetch(source, "config.json")
    with file_errors("read", path):
        contents = path.read_bytes()
    try:
        return dict(json.loads(contents))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: delete it and get it again.") from error


def read_weights(source: str, filename: str, renames: dict[str, str]) -> Weights:
    """The tensors under our names."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = fetch(source, filename)
    try:
        with file_errors("read", path):
            return renamed(load_file(path), renames)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: delete it and get it again.") from error
