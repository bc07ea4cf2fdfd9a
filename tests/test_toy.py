"""One table defines the toy, and the scripts that make datasets."""

import gzip
import hashlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import finish, list_split, refusal, script, start, toy_with_backgrounds
from PIL import Image

from eval import Scoring, evaluate, open_model
from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets import concept_tree
from nanovicis.datasets.feature_cache import Images
from toy import make_fashion
from toy.judge import clean_pictures


def test_an_attribute_added_to_the_table_reaches_training_the_judge_and_the_score():
    clone = toy_with_backgrounds()
    check = (
        "from toy.judge import *; assert (judge(clean_pictures()[::7]) == LABELS[::7]).all() and len(LABELS[0]) == 5"
    )
    finish(start("-c", f"import sys; sys.path.insert(0, 'clone'); {check}"))
    assert "Drew 9450 pictures" in finish(start(clone / "toy/make_shapes.py"))
    finish(start(clone / "train.py", "--steps", 1, "--fit-steps", 1, "--no-final-score"))
    assert len(load_checkpoint("runs/toy/ckpt.pt").tree["background"]) == 3
    steps = "import sys; sys.path.insert(0, 'clone'); from toy.judge import STEPS_FACTOR; print(STEPS_FACTOR)"
    assert finish(start("-c", steps)).strip() == "3.5"
    assert "not trained on the attributes" in refusal("eval.py", "--ckpt", "runs/toy/ckpt.pt")


def test_pictures_of_an_earlier_table_are_refused(home, toy):
    stale = shutil.copytree(home / "toy", Path("stale"))
    for path in stale.glob("*-teal.png"):
        Image.open(path).rotate(90).save(path)
    assert "is not what toy/make_shapes.py draws now" in refusal("train.py", *toy, "--data", stale)


def test_a_damaged_picture_of_the_toy_is_not_scored_as_another(home, toy_run):
    (shutil.copytree(home / "toy", Path("damaged")) / "circle-0-0-orange.png").write_text("")
    assert "needs every picture" in refusal("eval.py", "--ckpt", toy_run / "ckpt.pt", "--data", "damaged")


def test_the_score_of_a_model_that_copies_its_query(home, toy, monkeypatch):
    script("train.py", *toy, "--hold-out", "shape+colour", "--out", "run", "--steps", 1)
    sampler, dataset = open_model({"ckpt": "run/ckpt.pt", "cache": home / "cache"})
    monkeypatch.setattr(Images, "features", lambda _, rows: 1.0 * clean_pictures()[np.asarray(rows)].flatten(1))
    sampler.frozen.features = lambda x: x.flatten(1)
    sampler.draw = lambda prompt, samples, *_: prompt.features.repeat_interleave(samples, 0).view(-1, 3, 36, 36)
    table = evaluate(sampler, dataset, Scoring(episodes=5, queries=20)).rows
    assert table["held out: shape + colour"]["accuracy"] == 100 and "  shape + colour" not in table
    assert table["held out: shape + colour, chance"]["accuracy"] == 2
    assert (table["three concepts"]["accuracy"], table["three concepts"]["entropy"]) == (100, 0)
    assert table["one concept, query off the grid"]["accuracy"] < 25  # a copy of a moved picture is no clean one
    assert table["one concept, chance"]["accuracy"] == pytest.approx(13.85, abs=0.01)
    assert table["two concepts, chance"]["accuracy"] == pytest.approx((6 * 1.87 - 2) / 5, abs=0.01)
    assert "one concept, the paper" in table


def test_fashion_is_downloaded_checked_and_sorted_into_its_tree(monkeypatch):
    labels, sums = np.arange(30, dtype=np.uint8) % 10, {}
    Path("source").mkdir()
    for name in make_fashion.MD5:
        contents = (
            bytes(16) + np.repeat(20 * labels, 784).tobytes() if "images" in name else bytes(8) + labels.tobytes()
        )
        Path("source", name).write_bytes(gzip.compress(contents))
        sums[name] = hashlib.md5(contents).hexdigest()
    assert "is not the published file" in refusal("toy/make_fashion.py", "--source", "source")
    monkeypatch.setattr(make_fashion, "MD5", sums)
    files = {f"{make_fashion.URL}/{path.name}": path.read_bytes() for path in Path("source").iterdir()}
    monkeypatch.setattr(make_fashion, "download", lambda url, way_on: files[url])
    monkeypatch.setattr(sys, "argv", ["make_fashion.py", "--train", "2", "--val", "1"])
    make_fashion.main()
    files = list_split(Path("data/fashion"), "train", True)
    assert len(files.rows()) == 20 and len(list_split(Path("data/fashion"), "val").rows()) == 10
    assert Image.open(files[files.classes["shoes/sneaker"][0]]).getpixel((3, 3)) == 20 * 7
    assert len(concept_tree.from_folders(files.classes).children) == 4
