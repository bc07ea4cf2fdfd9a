"""Checks that need a download, much memory or minutes.

python -m pytest -m slow

NANOVICIS_PHOTOS may name a folder of real photos for the comparisons with transformers and diffusers, and
NANOVICIS_CASES a folder with the authors' hierarchy.json and with metric_cases/ that their code has scored.
"""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, finish, script, start, write_photos

from experiments.bench import RandomFrozen, random_batch
from model import PRESETS, VICIS
from nanovicis import hierarchy
from nanovicis.checkpoint import load
from nanovicis.folders import list_images
from nanovicis.images import read_images
from nanovicis.pretrained import VAE, Classifier, DINOv2
from train import make_objective, make_optimizers, train_step

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
CASES = os.environ.get("NANOVICIS_CASES")


def photos(size):
    folder = Path(os.environ.get("NANOVICIS_PHOTOS") or write_photos(Path("photos")))
    return read_images(list(list_images(folder))[:2], size)


def assert_agree(ours, theirs):
    print(f"largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "size"), [("small", 112), ("small", 224), ("large", 224)])
def test_dinov2_agrees_with_transformers(name, size):
    from transformers import AutoModel

    ours, pictures = DINOv2(source := f"facebook/dinov2-with-registers-{name}", size), photos(size)
    with torch.no_grad():
        tokens = AutoModel.from_pretrained(source)((pictures - ours.mean) / ours.std).last_hidden_state
    assert_agree(ours(pictures), torch.cat([tokens[:, :1], tokens[:, 5:]], dim=1))


def test_the_vae_agrees_with_diffusers():
    from diffusers import AutoencoderKL

    source, pictures = PRESETS["L"].autoencoder, photos(128)
    ours, theirs = VAE(source, 128), AutoencoderKL.from_pretrained(source).requires_grad_(False)
    latents = theirs.encode(pictures / 127.5 - 1).latent_dist.mean
    assert_agree(ours.encode(pictures), theirs.config.scaling_factor * latents)
    assert_agree(ours.decoder(latents), theirs.decode(latents).sample)


def test_the_classifier_agrees_with_transformers():
    from transformers import AutoModelForImageClassification

    source, pictures = "google/vit-base-patch16-224", photos(256)
    with torch.no_grad():
        logits = AutoModelForImageClassification.from_pretrained(source)(pictures[..., 16:240, 16:240] / 127.5 - 1)
    assert_agree(Classifier(source)(pictures), logits.logits)


def test_downloaded_weights_load_offline(monkeypatch):
    DINOv2(source := PRESETS["tiny"].encoder, 112)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was asked"))
    assert DINOv2(source, 112).encode(photos(112)).shape == (2, 384)


def test_wordnet_gives_the_tree_and_places_unseen_classes():
    names = hierarchy.imagenet_classes()
    classes = [names[name] for name in ("pug.n.01", "collie.n.01", "lion.n.01", "tiger.n.02", "ambulance.n.01")]
    tree = hierarchy.from_wordnet(classes).restrict(classes)
    assert tree.children["carnivore.n.01"] == ["big_cat.n.01", "dog.n.01"]
    assert hierarchy.place(tree, "n02084732") == "dog.n.01"  # pooch, which is not in ImageNet-1k


def test_imagenet_trains_is_scored_and_answers_two_objects(home, tiny):
    names = ["pug.n.01", "collie.n.01", "ambulance.n.01", "convertible.n.01"]
    data = write_photos(Path("imagenet"), [hierarchy.imagenet_classes()[name] for name in names], 20)
    script("train.py", *tiny, "--dataset", "imagenet", "--data", data, "--out", "run")
    assert {"dog.n.01", "car.n.01"} < set(load("run/ckpt.pt")["tree"])
    flags = ["--ckpt", "run/ckpt.pt", "--judge", home / "judge"]
    script("eval.py", *flags, "--json", "out.json")
    assert "copy the query" in json.loads(Path("out.json").read_text())["rows"]
    script(
        "experiments/two_objects.py",
        *flags,
        "--concepts",
        "dog.n.01",
        "car.n.01",
        "--episodes",
        4,
        "--data",
        write_photos(data, [p.name for p in data.iterdir()], 40),
    )
    assert sum(json.loads(Path("run/two_objects.json").read_text())["rows"]["all"].values()) == 4


@pytest.mark.skipif(not CASES, reason="NANOVICIS_CASES is not set")
@pytest.mark.parametrize("case", ["copy", "ideal", "random", "blind", "noisy"])
def test_predictions_score_as_the_authors_code_does(case):
    flags = ["--predictions", f"{CASES}/metric_cases/{case}.csv.gz", "--hierarchy", f"{CASES}/hierarchy.json"]
    script("eval.py", *flags, "--json", "out.json")
    ours, theirs = (json.loads(Path(p).read_text()) for p in ("out.json", f"{CASES}/metric_cases/expected.json"))
    for key in "per_concept", "per_instantiation", "diversity":
        assert ours[key] == pytest.approx(theirs[case][key], abs=1e-5)


def test_the_papers_preset_completes_a_step():
    config = replace(PRESETS["L"], sets=1, pairs=2)
    model, batch = VICIS(config), random_batch(config, 1, 2, cached=True)
    objective = make_objective(model, RandomFrozen(config, CPU), False, True)
    loss = train_step(objective, make_optimizers(model, config), [batch], 1, CPU)
    assert loss.item() == pytest.approx(2, rel=0.1) and model.generator.out.weight.any()


@pytest.mark.parametrize("recompute", [False, True])
def test_the_step_compiles_to_one_graph_for_each_set_size(monkeypatch, recompute):
    small = {"encoder_size": 28, "feature_dim": 64, "width": 64, "depth": 1, "set_width": 64, "set_depth": 1}
    config, graphs = replace(PRESETS["L"], **small, latent_size=4, pairs=2), []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: original(*a, **k, backend=backend, fullgraph=True))
    objective = make_objective(model := VICIS(config), RandomFrozen(config, CPU), True, recompute)
    optimizers = make_optimizers(model, config)
    for size in [2, 3, 4, 5, 6] * 2:
        train_step(objective, optimizers, [random_batch(config, 2, size, cached=True)], 2, CPU)
    assert len(graphs) == 5


def test_the_benchmark_reports_its_gains_apart():
    script("experiments/bench.py", "--model", "toy", "--seconds", 1, "--json", "out.json")
    figures = json.loads(Path("out.json").read_text())
    assert figures["speedup"] == pytest.approx(figures["gain_from_caching"] * figures["gain_from_tuning"])


def test_the_default_toy_run_learns_all_four_attributes():
    script("toy/make_shapes.py")
    output = finish(start(ROOT / "train.py", "--dataset", "toy"))
    for name in "shape", "size", "position", "colour":
        assert float(re.search(rf"^  {name} +([\d.]+)", output, re.M)[1]) >= 95
    assert float(re.search(r"one concept, wrong context +([\d.]+)", output)[1]) < 25
