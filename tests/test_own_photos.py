"""Photos without labels, features of several layers, the pull towards the query, and the name of a set."""

import csv
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASSES, losses, nearest_class, refusal, scores, script, seeded_by_name, stored, write_photos
from PIL import Image
from safetensors.torch import save_file

from model import ViT
from nanovicis.datasets import clusters
from nanovicis.datasets.concept_tree import TOP, Tree
from sample import Sampler


def flat(root, count, seed=0):
    """The photos of `write_photos` in one folder."""
    root.mkdir(parents=True)
    for n, path in enumerate(sorted(write_photos(Path(f"sorted {seed}"), count=count, seed=seed).rglob("*.png"))):
        path.rename(root / f"{n}.png")
    return root


def groups_of(run):
    with open(Path(run, "groups/photos.csv"), encoding="utf-8-sig") as file:
        return {Path(row["file"]): row["group"] for row in csv.DictReader(file)}


def test_k_means_finds_blobs_and_ward_joins_the_nearest():
    centres = torch.tensor([[0.0, 0], [1, 0], [10, 0], [10, 1.5]])
    points = centres.repeat(50, 1) + 0.02 * torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    assert torch.cdist(centres, clusters.k_means(points, 4)).amin(1).max() < 0.02
    assert len(clusters.k_means(torch.ones(9, 2), 4)) == 1
    assert clusters.ward(centres, 3) == [[0, 1], [2], [3]] and clusters.ward(centres, 2) == [[0, 1], [2, 3]]


def test_a_flat_folder_is_clustered_listed_drawn_and_scored_against_its_clusters(common, capsys):
    data = flat(Path("it's flat"), 30)
    script("train.py", *common, "--latent-channels", 8, "--data", data, "--final-score", "--out", "run")
    output, tree = capsys.readouterr().out, Tree(stored("run")["tree"])
    assert "were clustered into" in output and "against the run's own clusters" in output
    groups = groups_of("run")
    assert set(groups) == set(data.resolve().iterdir()) and set(groups.values()) == set(tree.classes)
    assert len({(group, nearest_class(Image.open(path))) for path, group in groups.items()}) == len(tree.classes)
    assert len(list(Path("run/groups").glob("*.png"))) == len(tree.children) > 1
    for line in Path("run/groups/sets.txt").read_text("utf-8").splitlines():
        sheet, _, *context = shlex.split(line)
        assert Path("run/groups", sheet[:-1]).exists() and len({groups[Path(x)] for x in context}) == len(context) > 1
    closing = json.loads(Path("run/scores.json").read_text())
    assert scores("run/ckpt.pt")["title"].partition(" x ")[0] == closing["title"].partition(" x ")[0]


def test_a_flat_folder_resumes_exactly_and_its_splits_stay(common):
    flat(Path("flat/train"), 12), flat(Path("flat/val"), 7, seed=1)
    flags = [*common, "--latent-channels", 8, "--data", "flat", "--lr-decay", 0]
    script("train.py", *flags, "--out", "unbroken")
    script("train.py", *flags, "--out", "run", "--steps", 3)
    script("train.py", *flags, "--out", "run", "--resume")
    assert losses("run").equal(losses("unbroken")) and len(stored("run")["seen"].digests) == 60


def test_subfolders_stay_the_leaves_and_are_grouped_by_their_looks(common, monkeypatch):
    monkeypatch.setattr("helpers.COLOURS", [(210, 50, 50), (50, 50, 210), (210, 80, 50), (50, 80, 210)])
    data = write_photos(Path("fruit"), ["cherry", "plum", "tomato", "violet"])
    script("train.py", *common, "--latent-channels", 8, "--data", data, "--out", "run")
    tree = stored("run")["tree"]
    assert [tree[group] for group in tree[TOP]] == [["cherry", "tomato"], ["plum", "violet"]]
    script(
        "train.py", *common, "--latent-channels", 8, "--data", data, "--hierarchy", "run/groups/tree.json", "--out", "b"
    )
    assert stored("b")["tree"] == tree


def test_two_subfolders_are_one_concept_so_their_photos_are_clustered(common, capsys):
    flags = [*common, "--latent-channels", 8, "--data", write_photos(Path("two"), ["cats", "dogs"], 30), "--out", "run"]
    script("train.py", *flags, "--final-score")
    script("train.py", *flags, "--resume")
    output = capsys.readouterr().out
    assert len(set(groups_of("run").values())) > 2 and "own clusters" in output and "has changed" not in output


def test_too_few_photos_to_cluster_are_refused(common):
    for data in flat(Path("flat"), 4), write_photos(Path("two"), ["a", "b"]):
        assert "too small to find concepts in" in refusal("train.py", *common, "--data", data)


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
    assert stored("run")["training"]["losses"]["contrastive"].all()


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
    assert f"varies over the kinds of {TOP} (nearness" in capsys.readouterr().out
    sampler.known["thresholds"][:] = naming.concepts[0][1] + 0.001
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
