"""How the files of this folder were made. It runs only at commit 1061c73, with today's helpers.py copied into tests/.

cd EMPTY_FOLDER && PYTHONPATH=CLONE:CLONE/tests python record.py OUT

Each checkpoint comes with what that commit computed from it: samples, scores, and the losses of three more steps.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from helpers import script, write_networks, write_pairs, write_photos

from experiments.transformations import Transformations
from experiments.visual_prompting import VisualPrompting
from model import VICIS, load
from sample import Sampler

SMALL = "--width 8 --depth 1 --set-width 8 --set-depth 1 --head-dim 4 --adapter-width 8 --direction-dim 8"
SMALL += " --sets 4 --pairs 2 --steps 40 --warmup 2 --flow-steps 2 --lr 0.02"
PHOTOS = f"{SMALL} --dataset folder --data photos --encoder dino --encoder-size 28 --feature-dim 16"
DRAWN = f"{PHOTOS} --autoencoder vae --image-size 32 --latent-size 4"
RUNS = {
    "toy": (VICIS, "train.py", f"{SMALL} --fit-steps 300"),
    "retrieval": (VICIS, "train.py", f"{PHOTOS} --latent-channels 8 --width 32 --image-size 32"),
    "tiny": (VICIS, "train.py", f"{DRAWN} --model tiny"),
    "paper": (VICIS, "train.py", f"{DRAWN} --model L --adapter-width 0"),
    "prompting": (VisualPrompting, "experiments/visual_prompting.py train", f"{DRAWN} --model tiny"),
    "transformations": (Transformations, "experiments/transformations.py", f"{DRAWN} --model tiny --data edits"),
}

out = Path(sys.argv[1])
write_networks(Path())
write_photos(Path("photos"), count=20, suffix="bmp")
write_pairs(Path("edits"))
script("toy/make_shapes.py")
for name, (kind, command, flags) in RUNS.items():
    script(*command.split(), *flags.split(), "--out", name)
    ckpt = shutil.copy(f"{name}/ckpt.pt", out / f"{name}.pt")
    sampler = Sampler.of(load(ckpt, None), kind, torch.device("cpu"))
    if name == "retrieval":
        sampler = Sampler.load(ckpt, "photos")
    # Retrieval is asked from outside its gallery, whose photos the stand-in encoder cannot tell from copies.
    *context, query = sorted(Path("data/toy" if name in ("toy", "retrieval") else "photos").rglob("*.*"))[:100:20]
    record = {"samples": np.stack(sampler.generate(context, query, samples=3))}
    if name == "retrieval":
        script("eval.py", "--ckpt", ckpt, "--json", "scores.json")
        record["per_concept"] = json.loads(Path("scores.json").read_text())["per_concept"]
    script(*command.split(), *flags.split(), "--out", name, "--resume", "--steps", 43)
    record["losses"] = load(f"{name}/ckpt.pt", None)["training"]["losses"][40:]
    np.savez_compressed(out / f"{name}.npz", **record)
