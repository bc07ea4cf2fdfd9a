"""Features of several layers, the pull towards the query, and the name of a set."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASSES, script, seeded_by_name, stored, write_photos
from PIL import Image
from safetensors.torch import save_file

from model import ViT
from nanovicis.datasets.concept_tree import TOP
from sample import Sampler


def test_several_layers_end_with_the_last_one():
    one, three = (ViT(28, 14, 16, 6, 2, 4, 1e-6, layers) for layers in (1, 3))
    for vit in one, three:
        vit.load_state_dict(seeded_by_name(vit.state_dict()))
    pixels = torch.randn(2, 3, 28, 28)
    assert three.read_after == {2, 4, 6} and three(pixels)[..., 32:].equal(one(pixels))
    one.blocks, one.read_after = one.blocks[:2], {2}
    assert three(pixels)[..., :16].equal(one(pixels))


def test_layers_are_standardised_over_the_training_photos_alone(home, tiny):
    dino = shutil.copytree(home / "dino", Path("dino"))
    save_file(seeded_by_name(ViT(28, 14, 16, 2, 2, 4, 1e-6).state_dict()), dino / "model.safetensors")
    script("train.py", *tiny, "--encoder", dino, "--layers", 2, "--contrastive", "--out", "run")
    sampler = Sampler.load("run/ckpt.pt")
    features = sampler.features(sorted((home / "my photos/train").rglob("*.png"))).cpu()
    assert features.shape == (30, 32) and features.mean(0).abs().max() < 0.05
    np.testing.assert_allclose(features.std(0), 1, atol=0.05)
    assert stored("run").training.losses["contrastive"].all()


def test_the_pull_finds_a_class_that_training_never_saw(home, retrieval_run):
    gallery = write_photos(Path("gallery"), [*CLASSES, "new"], count=9, seed=5)
    context = [gallery / name / "1.png" for name in ("animal/cat", "vehicle/bus")]

    def found(pull):
        pictures = Sampler.load(retrieval_run / "ckpt.pt", gallery, pull=pull).generate(context, gallery / "new/0.png")
        return sum(Path(picture.info["path"]).parent.name == "new" for picture in pictures)

    assert found(30) >= 7 and found(0) <= 3


def test_a_set_is_named_by_its_concept(home, retrieval_run, capsys):
    photos, sampler = home / "my photos/val", Sampler.load(retrieval_run / "ckpt.pt")
    for concept, names in {"animal/dog": CLASSES[1:3], "vehicle": CLASSES[3:], TOP: CLASSES[::3]}.items():
        context = [photos / name / f"{n}.png" for name in names for n in (0, 1)]
        naming = sampler.concept(context)
        assert naming.concepts[0][0] == concept and len(naming.concepts) == 4
    script(
        "sample.py", "--ckpt", retrieval_run / "ckpt.pt", "--context", *context, "--query", context[0], "--rank", photos
    )
    assert f"varies over the kinds of {TOP}; the runner-up" in capsys.readouterr().out
    sampler.concept_prototypes["thresholds"][:] = naming.concepts[0][1] + 0.001
    assert str(sampler.concept(context)).startswith("The set is like no training concept")


def test_rank_takes_a_list_and_coordinates_a_folder(home, retrieval_run):
    sampler, folder = Sampler.load(retrieval_run / "ckpt.pt"), home / "my photos/val/animal/dog"
    files = sorted(folder.rglob("*.png"))
    by_path = dict(sampler.rank(folder / "pug", files[0], folder))
    pictures = list(map(Image.open, files))
    for picture, score in sampler.rank(folder / "pug", files[0], pictures):
        assert score == pytest.approx(by_path[Path(picture.filename)], abs=0.02)  # a folder's are cached in fp16
    assert (sampler.coordinates(folder / "pug", folder) == sampler.coordinates(folder / "pug", files)).all()


def test_a_terminal_gets_only_the_best_of_a_ranking(home, retrieval_run, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    photos = home / "my photos/val"
    flags = ["--context", photos / "vehicle", "--query", photos / "vehicle/bus/0.png", "--rank", photos]
    script("sample.py", "--ckpt", retrieval_run / "ckpt.pt", *flags)
    output = capsys.readouterr().out
    assert output.count(str(photos)) == 8 and "and 52 more" in output
