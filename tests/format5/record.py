"""How the files of this folder were made. It runs only at commit 301efaf.

cd EMPTY_FOLDER && PYTHONPATH=CLONE:CLONE/tests python record.py OUT

Each checkpoint comes with what that commit computed from it: samples, scores, and the losses of three more steps.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from helpers import CLASSES, losses, scores, script, write_goods, write_networks, write_pairs, write_photos

from experiments.transformations import Transformations
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from sample import Inference, Sampler

SMALL = "--width 8 --depth 1 --set-width 8 --set-depth 1 --head-dim 4 --adapter-width 8 --direction-dim 8"
SMALL += " --sets 4 --pairs 2 --steps 40 --warmup 2 --flow-steps 4 --lr 0.02 --no-final-score"
PHOTOS = f"{SMALL} --dataset folder --data photos --encoder dino --encoder-size 28"
TINY = f"{PHOTOS} --model tiny --image-size 8 --patch 4"
RETRIEVAL = f"{PHOTOS} --latent-channels 8 --image-size 32 --directions 8"
RUNS = {
    "toy": (VICIS, "train.py", f"{SMALL} --fit-steps 300"),
    "retrieval": (VICIS, "train.py", RETRIEVAL),
    "tiny": (VICIS, "train.py", TINY),
    "prompting": (VisualPrompting, "experiments/visual_prompting.py train", TINY),
    "transformations": (Transformations, "experiments/transformations.py", f"{TINY} --data edits"),
    "goods": (VICIS, "train.py", f"{RETRIEVAL} --dataset table --data goods --table goods/goods.csv"),
    "guessed": (VICIS, "train.py", f"{RETRIEVAL} --dataset photos --data flat"),
    "albums": (VICIS, "train.py", f"{RETRIEVAL} --data albums"),
    "paper": (
        VICIS,
        "train.py",
        f"{PHOTOS} --model L --device cpu --autoencoder vae --image-size 32 --adapter-width 0",
    ),
    "tuned": (VICIS, "train.py", f"{RETRIEVAL} --init retrieval/ckpt.pt --hierarchy tree.json"),
}

out = Path(sys.argv[1])
write_networks(Path())
write_photos(Path("photos"), count=20, suffix="bmp")
Path("flat").mkdir()
for n, path in enumerate(sorted(Path("photos").rglob("*.bmp"))):
    Path(f"flat/{n}.bmp").write_bytes(path.read_bytes())
for name in CLASSES:
    shutil.copytree(f"photos/{name}", f"albums/{Path(name).name}")
Path("tree.json").write_text(json.dumps({"all": ["odd", "even"], "odd": CLASSES[1::2], "even": CLASSES[::2]}))
write_goods(Path("goods"))
write_pairs(Path("edits"))
script("toy/make_shapes.py")
for name, (kind, command, flags) in RUNS.items():
    script(*command.split(), *flags.split(), "--out", name)
    ckpt = f"{name}/ckpt.pt"
    stored = torch.load(ckpt) | {"data": "elsewhere"}
    stored["training"]["init"] = stored["training"]["init"] and "elsewhere.pt"
    torch.save(stored, out / f"{name}.pt")
    sampler = Sampler.of(load_checkpoint(ckpt, None), Inference("cpu", "fp32"), kind)
    retrieves = sampler.frozen.retrieves
    *context, query = sorted(Path("data/toy" if retrieves or name == "toy" else "photos").rglob("*.*"))[:100:20]
    record = {"samples": np.stack(sampler.with_gallery("photos" if retrieves else None).generate(context, query, 3))}
    if name in ("retrieval", "tuned"):
        record["per_concept"] = scores(ckpt, "--data", "photos", "--episodes", 20, "--keep-bursts")["per_concept"]
    if name == "goods":
        record["accuracy"] = scores(ckpt, "--episodes", 5)["accuracy"]
    script(*command.split(), *flags.split(), "--out", name, "--resume", "--steps", 43)
    record["losses"] = losses(name)[40:]
    np.savez_compressed(out / f"{name}.npz", **record)
