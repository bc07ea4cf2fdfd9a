"""Copy a checkpoint without its optimiser state and data path, for sharing. It samples, scores and fine-tunes.

python export.py --ckpt runs/toy/ckpt.pt --out toy.pt
"""

import argparse
from pathlib import Path

from nanovicis.checkpoint import load, save
from nanovicis.flags import HelpFormatter
from nanovicis.runtime import run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--ckpt", type=Path, required=True, help="a checkpoint of train.py")
    parser.add_argument("--out", type=Path, required=True, help="the file to write")
    args = parser.parse_args()
    if args.out.exists():
        raise ValueError(f"{args.out} exists: choose another --out.")
    stored = load(args.ckpt, kind=None)
    save(args.out, {**stored, "data": f"data/{stored['dataset']}"})
    print(f"Wrote {args.out} ({args.out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    run(main)
