"""Copy a checkpoint for sharing, without its optimiser's state and your paths. It samples, scores and fine-tunes.

python export.py --ckpt runs/toy/ckpt.pt --out toy.pt
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanovicis.checkpoint import load, save
from nanovicis.flags import flags, path
from nanovicis.frozen import ROLES, Frozen
from nanovicis.machine import Compute
from nanovicis.runtime import run_script


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--ckpt", type=path, required=True, help="a checkpoint of train.py")
    parser.add_argument("--out", type=path, required=True, help="the file to write")
    for role in ROLES:
        parser.add_argument(f"--{role}", help=f"a folder that has the checkpoint's {role}, which the copy then holds")
    args = parser.parse_args()
    if args.out.exists():
        raise ValueError(f"{args.out} exists: choose another --out.")
    if args.out.suffix == ".safetensors":
        raise ValueError(f"A checkpoint is no safetensors file: call it {args.out.with_suffix('.pt')}.")
    checkpoint = load(args.ckpt, kind=None)
    config = replace(checkpoint.config, **{role: getattr(args, role) for role in ROLES if getattr(args, role)})
    kept = Frozen(config, Compute(torch.device("cpu")), checkpoint.frozen, checkpoint.path).kept()
    unnamed: dict[str, Any] = {role: "(in the checkpoint)" for role in kept if kept[role].layout}
    config = replace(config, **unnamed)
    seen = replace(checkpoint.seen, folder=f"data/{checkpoint.dataset}")
    table = checkpoint.table
    if table and Path(table).is_absolute():
        table = Path(table).name
    save(replace(checkpoint, path=args.out, config=config, frozen=kept, seen=seen, table=table))
    print(f"Wrote {args.out} ({args.out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    run_script(main)
