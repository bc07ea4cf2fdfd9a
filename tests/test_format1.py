"""Checkpoints of format 1 sample, score and resume as they did at the commit that wrote them (format1/record.py)."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, script, write_networks, write_pairs, write_photos

from experiments.transformations import Transformations
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load
from sample import Sampler

STORED = ROOT / "tests/format1"
KINDS = {"prompting": VisualPrompting, "transformations": Transformations}
TRAINERS = {"prompting": "experiments/visual_prompting.py train", "transformations": "experiments/transformations.py"}
NAMES = ["toy", "retrieval", "tiny", "paper", "prompting", "transformations"]


@pytest.fixture(autouse=True)
def their_files(elsewhere):
    write_networks(Path())
    write_photos(Path("photos"), count=20, suffix="bmp")
    write_pairs(Path("edits"))


@pytest.mark.parametrize("name", NAMES)
def test_it_samples_the_same(home, toy, name):
    sampler = Sampler.of(load(STORED / f"{name}.pt", None), KINDS.get(name, VICIS), torch.device("cpu"))
    if name == "retrieval":
        sampler = Sampler.load(STORED / "retrieval.pt", "photos")
    *context, query = sorted((home / "toy" if name == "toy" else Path("photos")).rglob("*.*"))[:100:20]
    samples = np.stack(sampler.generate(context, query, samples=3))
    np.testing.assert_allclose(samples, np.load(STORED / f"{name}.npz")["samples"], atol=1)


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_the_same(home, toy, name):
    Path("run").mkdir()
    shutil.copy(STORED / f"{name}.pt", "run/ckpt.pt")
    data = {"toy": home / "toy", "transformations": "edits"}.get(name, "photos")
    flags = ["--dataset", "toy" if name == "toy" else "folder", "--data", data, "--out", "run", "--resume"]
    script(*TRAINERS.get(name, "train.py").split(), *flags, "--steps", 43)
    losses = load("run/ckpt.pt", None)["training"]["losses"]
    np.testing.assert_allclose(losses[40:], np.load(STORED / f"{name}.npz")["losses"], rtol=2e-3)


def test_it_scores_the_same_on_the_split_that_it_was_trained_with():
    script("eval.py", "--ckpt", STORED / "retrieval.pt", "--data", "photos", "--json", "out.json")
    ours = json.loads(Path("out.json").read_text())["per_concept"]
    assert ours == pytest.approx(np.load(STORED / "retrieval.npz")["per_concept"])
