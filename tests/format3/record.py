"""How the files of this folder were made. It runs only at commit 98b097a, with today's `write_goods` in helpers.py.

cd EMPTY_FOLDER && PYTHONPATH=CLONE:CLONE/tests python record.py OUT

Each checkpoint comes with what that commit computed from it: samples, scores, and the losses of three more steps.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from helpers import scores, script, training, write_goods, write_networks, write_pairs, write_photos

from experiments.transformations import Transformations
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load
from sample import Opening, Sampler

SMALL = "--width 8 --depth 1 --set-width 8 --set-depth 1 --head-dim 4 --adapter-width 8 --direction-dim 8"
SMALL += " --sets 4 --pairs 2 --steps 40 --warmup 2 --flow-steps 4 --lr 0.02 --no-final-score"
PHOTOS = f"{SMALL} --dataset folder --data photos --encoder dino --encoder-size 28"
TINY = f"{PHOTOS} --model tiny --image-size 8 --patch 4"
RETRIEVAL = f"{PHOTOS} --latent-channels 8 --image-size 32"
RUNS = {
    "toy": (VICIS, "train.py", f"{SMALL} --fit-steps 300"),
    "retrieval": (VICIS, "train.py", RETRIEVAL),
    "tiny": (VICIS, "train.py", f"{TINY} --width 32 --flow-steps 20"),  # wide enough for Muon, and past t = 0.9
    "paper": (VICIS, "train.py", f"{PHOTOS} --image-size 8 --autoencoder pixels --model L --weight-decay 0.5"),
    "prompting": (VisualPrompting, "experiments/visual_prompting.py train", TINY),
    "transformations": (Transformations, "experiments/transformations.py", f"{TINY} --data edits"),
    "goods": (VICIS, "train.py", f"{RETRIEVAL} --dataset table --data goods --table goods/goods.csv"),
}

out = Path(sys.argv[1])
write_networks(Path())
write_photos(Path("photos"), count=20, suffix="bmp")
write_goods(Path("goods"))
write_pairs(Path("edits"))
script("toy/make_shapes.py")
for name, (kind, command, flags) in RUNS.items():
    script(*command.split(), *flags.split(), "--out", name)
    ckpt = f"{name}/ckpt.pt"
    torch.save(torch.load(ckpt) | {"data": "elsewhere"}, out / f"{name}.pt")
    retrieves = name in ("retrieval", "goods")
    sampler = Sampler.of(load(ckpt, None), Opening("cpu", "fp32"), kind).finding_in("photos" if retrieves else None)
    *context, query = sorted(Path("data/toy" if retrieves or name == "toy" else "photos").rglob("*.*"))[:100:20]
    record = {"samples": np.stack(sampler.generate(context, query, samples=3))}
    if name in ("retrieval", "tiny", "paper"):
        record["per_concept"] = scores(ckpt, "--episodes", 20)["per_concept"]
    if name in ("toy", "goods"):
        record["accuracy"] = scores(ckpt, "--episodes", 5)["accuracy"]
    script(*command.split(), *flags.split(), "--out", name, "--resume", "--steps", 43)
    record["losses"] = training(name).losses[40:]
    np.savez_compressed(out / f"{name}.npz", **record)
