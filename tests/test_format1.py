"""Checkpoints of format 1 sample, score and resume as they did at the commit that wrote them (format1/record.py)."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, scores, script, training, write_networks, write_pairs, write_photos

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
    sampler = Sampler.of(load(STORED / f"{name}.pt", None), KINDS.get(name, VICIS), "cpu", "cache")
    if name == "retrieval":
        sampler = Sampler.load(STORED / "retrieval.pt", "photos")
    *context, query = sorted((home / "toy" if name in ("toy", "retrieval") else Path("photos")).rglob("*.*"))[:100:20]
    samples = np.stack(sampler.generate(context, query, samples=3))
    np.testing.assert_allclose(samples, np.load(STORED / f"{name}.npz")["samples"], atol=1)


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_the_same(home, toy, name):
    Path("run").mkdir()
    shutil.copy(STORED / f"{name}.pt", "run/ckpt.pt")
    data = {"toy": home / "toy", "transformations": "edits"}.get(name, "photos")
    flags = ["--dataset", "toy" if name == "toy" else "folder", "--data", data, "--out", "run", "--resume"]
    script(*TRAINERS.get(name, "train.py").split(), *flags, "--steps", 43, "--no-final-score")
    losses = training("run")["losses"]
    assert losses[:40].equal(torch.load(STORED / f"{name}.pt")["training"]["losses"])
    assert {int(state["step"]) for state in training("run")["optimizers"][0]["state"].values()} == {43}
    if name != "toy":  # which goes on with other episodes: their sets share up to three attributes
        np.testing.assert_allclose(losses[40:], np.load(STORED / f"{name}.npz")["losses"], rtol=2e-3)
    assert len({line.count(",") for line in Path("run/log.csv").read_text().splitlines()}) == 1


def test_it_scores_the_same_on_the_split_that_it_was_trained_with():
    script("eval.py", "--ckpt", STORED / "retrieval.pt", "--data", "photos", "--json", "out.json")
    ours = json.loads(Path("out.json").read_text())["per_concept"]
    assert ours == pytest.approx(np.load(STORED / "retrieval.npz")["per_concept"])


@pytest.mark.parametrize("name", ["tiny", "paper"])
def test_those_that_draw_are_scored_on_that_split_too(name):
    held_out = 5 * sum(zlib.crc32(f"{n}.bmp".encode()) % 5 == 0 for n in range(20))
    assert scores(STORED / f"{name}.pt", "--data", "photos", "--episodes", 2)["title"].startswith(
        f"{held_out} held-out"
    )


def test_the_toy_is_scored(home, toy, monkeypatch):
    monkeypatch.setattr("toy.score.QUERIES", 10)
    rows = scores(STORED / "toy.pt", "--data", home / "toy", "--flow-steps", 1)["rows"]
    assert rows["one concept"]["accuracy"] < 20 and rows["one concept, sets of 7"]  # it had 40 steps


def test_an_export_and_a_fine_tuned_model_keep_the_split():
    title = scores(STORED / "retrieval.pt", "--data", "photos")["title"]
    script("export.py", "--ckpt", STORED / "retrieval.pt", "--out", "small.pt")
    assert scores("small.pt", "--data", "photos")["title"] == title
    script("train.py", "--dataset", "folder", "--data", "photos", "--init", "small.pt", "--steps", 1, "--out", "run")
    assert scores("run/ckpt.pt")["title"] == title


def test_it_finds_its_photos_beside_a_test_folder_and_from_another_folder():
    title = scores(STORED / "retrieval.pt", "--data", "photos")["title"]
    shutil.copytree("photos", "split/train")
    write_photos(Path("split/test"), seed=3)
    assert scores(STORED / "retrieval.pt", "--data", "split")["title"] == title
    torch.save(torch.load(STORED / "retrieval.pt") | {"data": "photos"}, "old.pt")
    assert scores("old.pt", "--data", "split/test")["title"].startswith("30 held-out")
    script("train.py", "--dataset", "folder", "--data", "split/test", "--init", "old.pt", "--steps", 1, "--out", "run")
    assert scores("run/ckpt.pt", "--data", "photos")["title"] == title
