"""The default runs learn what the docs say. Each takes minutes.

python -m pytest -m slow tests/test_learning.py

NANOVICIS_FASHION names the folder that holds the four files of Fashion-MNIST.
"""

import csv
import itertools
import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, finish, script, start, toy_with_backgrounds

from data import AttributeEpisodes
from eval import Scoring, TreeBenchmark, held_out_images, make_judge, open_model, photo_scores, run_trials
from nanovicis.datasets.attributes import Attributes
from nanovicis.datasets.concept_tree import TOP
from nanovicis.datasets.images import read_images, to_pil
from sample import Sampler
from toy.judge import HELD_OUT, VALUES, clean_pictures, judge
from toy.make_shapes import LABELS

pytestmark = pytest.mark.slow
GROUPS = "one concept", "two concepts", "three concepts"
FASHION = os.environ.get("NANOVICIS_FASHION")


def toy_table(root):
    finish(start(root / "toy/make_shapes.py"))
    print(finish(start(root / "train.py", "--dataset", "toy")))
    rows = {name.strip(): row for name, row in json.loads(Path("runs/toy/scores.json").read_text())["rows"].items()}
    return ({name: row.get(key) for name, row in rows.items()} for key in ("accuracy", "entropy"))


def last_set_gain(run):
    with open(f"{run}/log.csv") as file:
        return float(list(csv.DictReader(file))[-1]["set_gain"])


def kept_by_two_queries(sampler, episodes=50):
    """For each pair of attributes, the share of samples that keep one of each query."""
    labels, pictures, rng = np.array(LABELS), to_pil(clean_pictures()), random.Random(0)
    sets = AttributeEpisodes(Attributes(VALUES, labels, np.flatnonzero(~HELD_OUT), np.flatnonzero(HELD_OUT)))
    kept = defaultdict(list)
    for pair, seed in itertools.product(itertools.combinations(range(len(VALUES)), 2), range(episodes)):
        contexts = [[pictures[row] for row in sets.context(rng, (a,), 5)] for a in pair]
        rows = [sets.pair(rng, (a,), [])[0] for a in pair]
        found = judge(read_images(sampler.generate(contexts, [pictures[row] for row in rows], seed=seed), 36))
        kept[sets.title(pair)] += (found[:, pair] == labels[rows, pair]).all(1).tolist()
    return {name: 100 * np.mean(right) for name, right in kept.items()}


def floor(lowest, highest, least_margin=2):
    """From the spread over seeds: the lowest figure, less the spread's width. The margin is at least what two misread
    sets of the 100 cost, since the fitted autoencoder differs with the CPU."""
    return lowest - max(highest - lowest, least_margin)


def test_the_default_toy_run_learns_every_attribute():
    accuracy, entropy = toy_table(ROOT)
    spreads = {  # over seeds 0 to 6, on two kinds of CPU
        "one concept": (99.1, 99.4),
        "two concepts": (99.0, 99.4),
        "three concepts": (97.6, 99.0),
        "one concept, one of five wrong": (97.0, 98.5),
        "two concepts, one of five wrong": (90.0, 95.6),
        "three concepts, one of five wrong": (85.8, 91.2),
        "one concept, query off the grid": (95.8, 97.1),
    }
    assert not [name for name, spread in spreads.items() if accuracy[name] < floor(*spread)]
    assert entropy["one concept"] >= max(floor(1.908, 1.928, 0.04), 1.88)  # and never under the paper's
    assert entropy["two concepts"] >= floor(1.934, 1.949, 0.04)
    assert accuracy["one concept, wrong context"] < 25  # 15.8 to 18.4, each ± 3
    assert last_set_gain("runs/toy") > floor(1.09, 1.13, least_margin=0.44)  # seeds 0 to 2; twice its interval
    print(shares := kept_by_two_queries(Sampler.load("runs/toy/ckpt.pt")))
    assert min(shares.values()) >= floor(90.0, 95.0)


def test_the_toy_learns_a_background_that_is_added_to_its_table():
    accuracy, _ = toy_table(toy_with_backgrounds())
    assert min(accuracy[name] for name in ("background", "shape", "size", "position", "colour")) >= 95
    assert "one concept, the paper" not in accuracy


def looks(pictures):
    """The brightness of the goods, their share of white, and the mean step between neighbouring pixels."""
    pixels = pictures.float().mean(1) / 255
    goods = pixels[pixels > 0.1]
    return goods.mean().item(), (goods > 0.94).float().mean().item(), pixels.diff().abs().mean().item()


@pytest.mark.skipif(not FASHION, reason="NANOVICIS_FASHION is not set")
def test_tiny_draws_fashion_and_the_set_decides():
    script("toy/make_fashion.py", "--source", FASHION)
    flags = ["--dataset", "folder", "--data", "data/fashion", "--model", "tiny", "--no-final-score"]
    subprocess.run([sys.executable, ROOT / "train.py", *flags], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    sampler, dataset = open_model({"ckpt": "runs/folder/ckpt.pt"})
    photos, scoring, drawn = held_out_images(sampler, dataset), Scoring(episodes=100), []
    fitted, benchmark = make_judge(dataset, photos, scoring), TreeBenchmark(dataset, photos, scoring)
    watching = fitted._replace(label=lambda x: drawn.append(x) or fitted.label(x), has_seen_queries=True)
    results = run_trials(sampler, benchmark, watching)["model"]
    shoes = benchmark.tree.leaves["shoes"]
    kept = [np.mean([found == shoe for shoe in shoes for found in results[above, shoe]]) for above in ("shoes", TOP)]
    print(accuracy := photo_scores(benchmark.tree, results)["per_concept"], kept)
    assert accuracy >= max(floor(84.4, 86.9), 83)  # over seeds 0 to 3, on one thread or two
    assert kept[0] >= floor(0.863, 0.893, least_margin=0.04)  # over seeds 0 to 2; a share of 300 samples is ± 0.04
    assert kept[1] <= 0.43  # 0.337 to 0.377 over seeds 0 to 2; this is three deviations above their mean

    real = photos.pictures([trial.query for trial in benchmark.trials()], 32)
    print(ours := looks(torch.cat(drawn)[: len(real)]), theirs := looks(real))
    assert ours[0] == pytest.approx(theirs[0], rel=0.1) and ours[2] == pytest.approx(theirs[2], rel=0.25)
    assert ours[1] < 2 * theirs[1]
