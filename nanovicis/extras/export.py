"""What export.py keeps of a checkpoint."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from model import setting
from nanovicis.checkpoint import FORMAT, load_checkpoint
from nanovicis.cli import from_flags
from nanovicis.files import UserError, atomic_write
from nanovicis.hardware import Compute
from nanovicis.networks.frozen import ROLES, Frozen


@dataclass(frozen=True)
class Export:
    ckpt: Path = setting(None, "a checkpoint of train.py")
    out: Path = setting(None, "the file to write")
    encoder: str = setting("", "a folder that has the checkpoint's encoder, which the copy then holds")
    autoencoder: str = setting("", "the same for its autoencoder")


def write_export(flags: dict[str, Any]) -> None:
    export = from_flags(Export, flags)
    if not export.out or export.out.exists() or export.out.suffix == ".safetensors":
        raise UserError("Give --out the name of a .pt file that does not exist yet.")
    checkpoint = load_checkpoint(export.ckpt, kind=None)
    config = replace(checkpoint.config, **{role: flags[role] for role in ROLES if role in flags})
    frozen = Frozen(config, Compute(torch.device("cpu")), checkpoint).state_dict()
    held: dict[str, Any]
    held = {role: "(in the checkpoint)" for role in ROLES if frozen[role]["layout"] and frozen[role]["weights"]}
    prototypes = checkpoint.concept_prototypes
    contents = {
        "format": FORMAT,
        "kind": checkpoint.kind,
        "preset": checkpoint.preset,
        "config": asdict(replace(config, **held)),
        "weights": checkpoint.weights,
        "frozen": frozen,
        "dataset": checkpoint.dataset,
        "data": f"data/{checkpoint.dataset}",
        "tables": [Path(table).name if Path(table).is_absolute() else table for table in checkpoint.tables],
        "tree": checkpoint.tree,
        "concepts": {key: x for key, x in prototypes.items() if key != "examples"},  # those tell some labels
        "seen": replace(checkpoint.seen, thumbnails=0 * checkpoint.seen.thumbnails).state_dict(),
        "fingerprint": checkpoint.fingerprint,
    }
    with atomic_write(export.out) as file:
        torch.save(contents, file)
    print(f"Wrote {export.out} ({export.out.stat().st_size / 1e6:.1f} MB)")
    print("It holds the names of the concepts: those of your folders, or of your table's columns and values.")
    if config.autoencoder == "linear":
        print("It holds the principal components of its training photos, and those can show the photos.")
