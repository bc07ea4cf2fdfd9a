"""The default runs learn what the docs say. Each takes minutes.

python -m pytest -m slow tests/test_learning.py
python tests/test_learning.py FASHION CKPT...    # the figures of docs/results.md, for any checkpoints

NANOVICIS_FASHION names the folder FASHION, which holds the four files of Fashion-MNIST.
"""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from helpers import ROOT, finish, script, start, toy_with_backgrounds

from eval import Scoring, TreeBenchmark, answer, held_out_images, open_model, photo_scores
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets.concept_tree import TOP
from nanovicis.datasets.images import read_images
from nanovicis.evaluation.report import with_intervals
from toy.make_fashion import FOLDERS, read_split

pytestmark = pytest.mark.slow
FASHION = os.environ.get("NANOVICIS_FASHION")


def toy_table(root):
    finish(start(root / "toy/make_shapes.py"))
    print(finish(start(root / "train.py", "--dataset", "toy")))
    rows = {name.strip(): row for name, row in json.loads(Path("runs/toy/scores.json").read_text())["rows"].items()}
    return ({name: row.get(key) for name, row in rows.items()} for key in ("accuracy", "entropy"))


def last_set_gain(run):
    with open(f"{run}/log.csv") as file:
        return float(list(csv.DictReader(file))[-1]["set_gain"])


def test_the_default_toy_run_learns_every_attribute():
    accuracy, entropy = toy_table(ROOT)
    assert accuracy["one concept"] >= 99 and accuracy["two concepts"] >= 98 and accuracy["three concepts"] >= 90
    assert min(entropy["one concept"], entropy["two concepts"]) >= 1.93
    assert accuracy["one concept, query off the grid"] >= 90 and accuracy["one concept, wrong context"] < 25
    assert last_set_gain("runs/toy") > 0.1


def test_the_toy_learns_a_background_that_is_added_to_its_table():
    accuracy, _ = toy_table(toy_with_backgrounds())
    assert (
        accuracy["background"] >= 95 and min(accuracy[name] for name in ("shape", "size", "position", "colour")) >= 80
    )
    assert "one concept, the paper" not in accuracy


def greys(pictures):
    return pictures.float().mean(1, keepdim=True) / 255


def fashion_judge(source):
    """A small CNN, fitted on real training photos that no run of make_fashion.py's defaults sees."""
    pictures, labels = (part[-45_000:] for part in read_split("train", Path(source)))
    pictures, labels = greys(read_images(map(Image.fromarray, pictures), 32)), torch.tensor(labels).long()
    torch.manual_seed(0)
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 16), (16, 32)]]
    cnn = nn.Sequential(*chain(*stages), nn.Flatten(), nn.Linear(32 * 64, 128), nn.ReLU(), nn.Linear(128, 10))
    adam = torch.optim.Adam(cnn.parameters(), 4e-3)
    for step in range(2000):
        batch = torch.randint(len(labels), (64,))
        F.cross_entropy(cnn(pictures[batch]), labels[batch]).backward()
        nn.utils.clip_grad_norm_(cnn.parameters(), 1.0)
        adam.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 50, 1, (2000 - step) / 1000)
        adam.step()
        adam.zero_grad()
    return lambda pictures: [FOLDERS[i] for i in cnn(greys(pictures)).argmax(1)]


def fashion_figures(judge, ckpt, episodes=100, **settings):
    """On eval.py's episodes, 100 a task. The `settings` replace those of the checkpoint's sampling."""
    kind = VICIS if load_checkpoint(ckpt, None)["kind"] == "VICIS" else VisualPrompting
    sampler, dataset = open_model({"ckpt": ckpt}, kind)
    photos = held_out_images(sampler, dataset)
    sampler.config = replace(sampler.config, **settings)
    trials, drawn = TreeBenchmark(dataset, photos, Scoring(episodes=episodes)), []

    def label(some):
        tokens, features = photos.tokens([x.context for x in some]), photos.features([x.query for x in some])
        latents = sampler.latents(tokens, features, 1, sampler.config.eval_guidance, some[0].seed)
        drawn.append(sampler.frozen.decode(latents))
        return [[name] for name in judge(drawn[-1])]

    results = answer(trials, episodes := list(trials.draw()), label, "scoring")
    figures = with_intervals(partial(photo_scores, trials.tree), results)
    figures = {key: figures[key] for key in ("per_concept", "per_concept_ci", "diversity")}
    for concept in "shoes", TOP:
        kept = [found == shoe for shoe in trials.tree.leaves["shoes"] for found in results[concept, shoe]]
        figures[f"kept under {concept}"] = 100 * np.mean(kept)
    real = photos.pictures([episode.query for episode in episodes], 32)
    for name, pixels in ("drawn", greys(torch.cat(drawn))), ("real", greys(real)):
        goods = pixels[pixels > 0.1]
        figures[f"{name} brightness"], figures[f"{name} white"] = (
            255 * goods.mean(),
            100 * (goods > 0.94).float().mean(),
        )
        figures[f"{name} texture"] = 255 * pixels.diff().abs().mean()
    figures["judge on real"] = 100 * np.mean(
        np.array(judge(photos.pictures(photos.rows, 32))) == photos.files.labels()[photos.rows]
    )
    return {name: round(float(value), 2) for name, value in figures.items()}


@pytest.mark.skipif(not FASHION, reason="NANOVICIS_FASHION is not set")
def test_tiny_draws_fashion_and_the_set_decides():
    script("toy/make_fashion.py", "--source", FASHION)
    flags = ["--dataset", "folder", "--data", "data/fashion", "--model", "tiny"]
    subprocess.run([sys.executable, ROOT / "train.py", *flags], check=True)
    print(figures := fashion_figures(fashion_judge(FASHION), "runs/folder/ckpt.pt"))
    assert figures["per_concept"] >= 83 and figures["kept under shoes"] >= 85 and figures[f"kept under {TOP}"] <= 45
    assert figures["drawn brightness"] == pytest.approx(figures["real brightness"], rel=0.1)
    assert figures["drawn texture"] == pytest.approx(figures["real texture"], rel=0.25)
    assert figures["drawn white"] < 2 * figures["real white"]


if __name__ == "__main__":
    judge = fashion_judge(sys.argv[1])
    for ckpt in sys.argv[2:]:
        print(ckpt, fashion_figures(judge, ckpt))
