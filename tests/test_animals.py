"""toy/make_animals.py and preset `animals`, on made-up faces; and Fig. 1, which every run on a tree draws."""

import json
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    list_split,
    local_server,
    losses,
    made_up_face,
    read_image,
    refusal,
    scores,
    script,
    stored,
    write_faces,
)

from data import TreeEpisodes
from nanovicis.datasets.concept_tree import Tree
from nanovicis.extras.pca import LinearAutoencoder
from nanovicis.files import UserError
from nanovicis.presets import PRESETS
from sample import Sampler
from toy import make_animals
from toy.align import congeal, faces_the_other_way

SHORT = ["--encoder-size", 28, "--latent-channels", 16, "--image-size", 16, "--width", 32, "--steps", 5]


@pytest.fixture(autouse=True, scope="module")
def few_steps():
    with mock.patch("toy.align.STEPS", 2):
        yield


@pytest.fixture(scope="module")
def faces(home):
    """Their zip, which lies beside their folder."""
    return Path(shutil.make_archive(home / "faces", "zip", write_faces(home / "faces")))


@pytest.fixture(scope="module")
def animals(home, faces, few_steps):
    script("toy/make_animals.py", "--source", faces, "--encoder", home / "dino", "--out", home / "animals")
    return home / "animals"


def pictures_of(root):
    return {path.relative_to(root): read_image(path, 16).tolist() for path in root.rglob("*.jpg")}


def downloading(url, *flags):
    with mock.patch.object(make_animals, "URL", url), mock.patch.object(sys, "argv", ["make", *map(str, flags)]):
        make_animals.main()


def test_the_alignment_undoes_known_shifts(monkeypatch):
    monkeypatch.setattr("toy.align.STEPS", 80)
    face, moves = made_up_face(0, 96), [(y, x) for y in (-5, 0, 5) for x in (-4, 0, 4)]
    ramps = torch.stack(torch.meshgrid(*[torch.arange(96.0)] * 2, indexing="ij"))  # each pixel's place in the face
    photos, places = (
        torch.stack([x[:, 8 + dy : 88 + dy, 8 + dx : 88 + dx] for dy, dx in moves]) for x in (face, ramps)
    )
    monkeypatch.setattr("toy.align.edges", lambda _, edges=sys.modules["toy.align"].edges: edges(photos))
    middles = congeal(places, F.avg_pool2d(photos, 8) - 0.5)[..., 20:60, 20:60].mean((2, 3))
    assert (middles - 47.5).abs().max() < 1  # pixels, of the five by which they were off


def test_heads_in_profile_are_parted_by_the_way_that_they_face():
    generator = torch.Generator().manual_seed(0)
    ways, is_left = torch.randn(2, 9, 8, generator=generator), torch.arange(20) % 3 == 0
    tokens, mirrored = (ways[x.long()] + torch.randn(20, 9, 8, generator=generator) for x in (is_left, ~is_left))
    assert len((faces_the_other_way(tokens, mirrored) ^ is_left).unique()) == 1


def test_it_writes_the_tree_with_each_mirrored_copy_beside_its_original_and_no_people(animals):
    train, val = (list_split(animals, split) for split in ("train", "val"))
    assert len(train.classes) == 14 and {len(rows) for rows in val.classes.values()} == {2}
    assert [len(train.classes[name]) for name in ("cats/tiger", "birds/duck")] == [28, 14]
    copies = list(animals.rglob("*-mirrored.jpg"))
    assert len(copies) == 10 * 14 and len(list(animals.rglob("*.*"))) == 14 * 16 + len(copies)
    for copy in copies:
        original = read_image(copy.with_name(copy.name.replace("-mirrored", "")), 16)
        assert (read_image(copy, 16).flip(2).float() - original).abs().mean() < 2


def test_the_download_the_zip_and_its_folder_give_the_same_pictures(home, faces, animals):
    with local_server(faces.read_bytes()) as (url, requests):
        downloading(url, "--encoder", home / "dino")
    script("toy/make_animals.py", "--source", home / "faces", "--encoder", home / "dino", "--out", "unpacked")
    assert len(requests) == 1 and pictures_of(Path("data/animals")) == pictures_of(Path("unpacked"))
    assert pictures_of(Path("unpacked")) == pictures_of(animals)


@pytest.mark.parametrize(
    ("contents", "promised", "cause"),
    [(b"<html>Moved</html>", None, "is no zip file"), (b"PK", 99, "Cannot download"), (None, None, "timed out")],
)
def test_a_download_that_fails_gets_a_sentence(monkeypatch, contents, promised, cause):
    monkeypatch.setattr("nanovicis.download.TIMEOUT", 1)
    with local_server(contents, promised) as (url, _), pytest.raises(UserError, match=cause):
        downloading(url)
    assert not Path("data").exists()


def test_a_bad_or_partial_source_gets_a_sentence(home, faces):
    whole = faces.read_bytes()
    Path("half.zip").write_bytes(whole[: len(whole) // 2])
    Path("holed.zip").write_bytes(whole[:9000] + bytes(len(whole) // 2) + whole[9000 + len(whole) // 2 :])
    shutil.make_archive("other", "zip", home / "dino")
    shutil.rmtree(shutil.copytree(home / "faces", Path("partial")) / "Image/WolfHead")
    causes = {"half.zip": "only a part", "holed.zip": "only a part", "other.zip": "no folder such as"}
    for source, cause in (causes | {"partial": "0 photos in WolfHead", "missing.zip": "No such file"}).items():
        message = refusal("toy/make_animals.py", "--source", source)
        assert source in message and cause in message
    assert not Path("data").exists()


def test_a_folder_with_other_files_is_left_alone(faces):
    Path("mine").mkdir()
    Path("mine/cat.png").write_text("mine")
    assert "mine holds other files" in refusal("toy/make_animals.py", "--source", faces, "--out", "mine")
    assert list(Path("mine").iterdir()) == [Path("mine/cat.png")]


def test_the_dataset_is_its_folder_with_its_preset_and_serves_every_script(home, animals, capsys):
    shutil.copytree(animals, "data/animals")
    flags = [*SHORT, "--encoder", home / "dino"]
    script("train.py", "--dataset", "animals", *flags)
    script("train.py", "--dataset", "folder", "--data", "data/animals", "--model", "animals", *flags)
    assert stored("runs/animals").preset == "animals" and losses("runs/animals").equal(losses("runs/folder"))
    for name in "scores.json", "samples.png":
        assert Path("runs/animals", name).read_bytes() == Path("runs/folder", name).read_bytes()
    assert "wrong context" in json.loads(Path("runs/animals/scores.json").read_text())["rows"]

    script("train.py", "--dataset", "animals", "--resume", "--steps", 6, "--no-final-score")
    script("export.py", "--ckpt", "runs/animals/ckpt.pt", "--out", "shared.pt")
    assert "those can show the photos" in capsys.readouterr().out
    assert scores("shared.pt", "--episodes", 2)["rows"] == scores("runs/animals/ckpt.pt", "--episodes", 2)["rows"]
    inputs = animals / "val/cats", home / "faces/Image/CatHead/face, 00.png"
    assert Sampler.load("shared.pt").generate(*inputs) == Sampler.load("runs/animals/ckpt.pt").generate(*inputs)


@pytest.mark.parametrize("size", [8, 40])  # the second takes the randomised SVD
def test_the_linear_autoencoder_restores_a_mixture_of_few_pictures_from_latents_of_unit_variance(size):
    torch.manual_seed(0)
    mixtures = torch.randn(60, 5).softmax(1) @ torch.stack([made_up_face(n, size) for n in range(5)]).flatten(1)
    images, network = (255 * mixtures).round().byte().unflatten(1, (3, size, size)), LinearAutoencoder(size, 4)
    network.fit(images[:50])
    assert network.encode(images[:50]).var(0).mean() == pytest.approx(1, abs=0.01)
    assert (network.decode(network.encode(images[50:])).int() - images[50:]).abs().max() <= 1


def test_on_a_small_folder_the_linear_autoencoder_says_why_not_and_its_advice_works(common):
    message = refusal("train.py", *common, "--model", "animals")
    assert "and has 30" in message
    script("train.py", *common, "--model", "animals", *message.rstrip(".").split()[-2:])
    assert Path("runs/folder/samples.png").exists()


def test_the_ladder_leads_from_the_papers_recipe_to_the_preset(home, animals, monkeypatch):
    monkeypatch.setitem(PRESETS, "animals", replace(PRESETS["animals"], encoder_size=28, latent_channels=8, width=32))
    flags = ["--data", animals, "--encoder", home / "dino", "--steps", 1, "--long-steps", 2]
    script("experiments/ladder.py", *flags)
    runs = sorted(Path("runs/ladder").glob("rung-*"))
    first, *_, last, long, control = configs = [stored(run).config for run in runs]
    assert last == replace(PRESETS["animals"], encoder=str(home / "dino"), feature_dim=16, steps=1, seed=3)
    for name in "orthogonal", "directions", "adapter_width", "noisy_times", "muon_lr", "lr_decay", "feature_noise":
        assert getattr(first, name) == getattr(PRESETS["L"], name)
    assert len(set(configs)) == 8 and long == control and not losses(runs[-1]).equal(losses(runs[-2]))
    table = Path("runs/ladder/ladder.json").read_bytes()
    monkeypatch.delattr("train.run_training")
    script("experiments/ladder.py", *flags)  # a second call trains nothing
    assert Path("runs/ladder/ladder.json").read_bytes() == table and len(json.loads(table)["rows"]) == 9


def test_a_tree_shows_each_query_under_a_broad_set_and_then_a_narrow_one():
    tree = Tree({"animal": ["dog", "cat", "eel"], "dog": ["pug", "husky"], "cat": ["lion", "lynx"]})
    episodes = TreeEpisodes(tree, {leaf: np.arange(9) + 9 * i for i, leaf in enumerate(tree.classes)})
    rows = episodes.preview_episodes(random.Random(0), 4)
    assert len(rows) == 4
    for (broad, of_animals, query), (narrow, of_kinds, same_query) in zip(rows[::2], rows[1::2], strict=True):
        family = tree.parent[tree.classes[query // 9]]
        assert (broad, narrow, query) == ("broad set: animal", f"narrow set: {family}", same_query)
        assert {tree.instantiation("animal", tree.classes[row // 9]) for row in of_animals} == {"dog", "cat", "eel"}
        assert {tree.classes[row // 9] for row in of_kinds} == set(tree.children[family])
        assert query not in of_animals + of_kinds
