"""Checks that need a download, much memory or minutes.

python -m pytest -m slow

Each of these may name a folder; a test that needs one is skipped without it.
NANOVICIS_PHOTOS    real photos, for the comparisons with transformers and diffusers
NANOVICIS_CASES     the authors' hierarchy.json, and metric_cases/ that their code has scored
NANOVICIS_RELEASED  a model.pt of stand-in weights, and case/ with what the authors' code computes from them
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, finish, losses, script, start, torchrun, write_photos
from PIL import Image

from experiments.bench import random_batch, random_frozen
from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets import concept_tree
from nanovicis.datasets.folders import list_images
from nanovicis.datasets.images import read_images
from nanovicis.decoder import Prompt
from nanovicis.extras.hierarchies import place
from nanovicis.hardware import wrap_blocks
from nanovicis.networks.dinov2 import Classifier, DINOv2
from nanovicis.networks.sd_vae import VAE
from nanovicis.presets import PRESETS
from sample import Sampler
from train import make_optimizers, train_step

pytestmark = pytest.mark.slow
CASES, RELEASED = os.environ.get("NANOVICIS_CASES"), os.environ.get("NANOVICIS_RELEASED")


def photos(size):
    folder = Path(os.environ.get("NANOVICIS_PHOTOS") or write_photos(Path("photos")))
    return read_images([list_images(folder)[row] for row in (0, 1)], size)


def assert_agree(ours, theirs):
    print(f"largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "size"), [("small", 112), ("small", 224), ("large", 224)])
def test_dinov2_agrees_with_transformers(name, size):
    from transformers import AutoModel

    ours, pictures = DINOv2.load(source := f"facebook/dinov2-with-registers-{name}", size), photos(size)
    with torch.no_grad():
        tokens = AutoModel.from_pretrained(source)((pictures - ours.mean) / ours.std).last_hidden_state
    assert_agree(ours(pictures), torch.cat([tokens[:, :1], tokens[:, 5:]], dim=1))


def test_the_vae_agrees_with_diffusers():
    from diffusers import AutoencoderKL

    source, pictures = PRESETS["L"].autoencoder, photos(128)
    ours, theirs = VAE.load(source, 128), AutoencoderKL.from_pretrained(source).requires_grad_(False)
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
    DINOv2.load(source := PRESETS["tiny"].encoder, 112)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was asked"))
    assert DINOv2.load(source, 112)(photos(112)).shape == (2, 65, 384)


def test_wordnet_gives_the_tree_and_places_unseen_classes():
    names = concept_tree.imagenet_classes()
    classes = [names[name] for name in ("pug.n.01", "collie.n.01", "lion.n.01", "tiger.n.02", "ambulance.n.01")]
    tree = concept_tree.from_wordnet(classes).restrict(classes)
    assert tree.children["carnivore.n.01"] == ["big_cat.n.01", "dog.n.01"]
    assert place(tree, "n02084732") == "dog.n.01"  # pooch, which is not in ImageNet-1k


def test_imagenet_trains_is_scored_and_answers_two_objects(home, tiny):
    names = ["pug.n.01", "collie.n.01", "ambulance.n.01", "convertible.n.01"]
    data = write_photos(Path("imagenet"), [concept_tree.imagenet_classes()[name] for name in names], 20)
    script("train.py", *tiny, "--dataset", "imagenet", "--data", data, "--out", "run")
    assert {"dog.n.01", "car.n.01"} < set(load_checkpoint("run/ckpt.pt").tree)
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
    assert (
        sum(x for x in json.loads(Path("run/two_objects.json").read_text())["rows"]["all"].values() if type(x) is int)
        == 4
    )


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
    wrap_blocks(model.modules(), compile=False, recompute=True)
    loss = train_step(model, random_frozen(config, CPU), make_optimizers(model, config, CPU), batch, 0)["loss"]
    assert loss.item() == pytest.approx(2, rel=0.1) and model.generator.out.weight.any()


@pytest.mark.compiles
@pytest.mark.parametrize("recompute", [False, True])
def test_the_blocks_of_a_network_share_one_graph_for_each_shape(monkeypatch, recompute):
    small = {"encoder_size": 28, "feature_dim": 64, "width": 64, "depth": 3, "set_width": 64, "set_depth": 3}
    config, graphs = replace(PRESETS["L"], **small, image_size=32, latent_size=4, pairs=2), []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: original(*a, **k, backend=backend, fullgraph=True))
    model, frozen = VICIS(config), random_frozen(config, CPU)
    wrap_blocks([*model.modules(), *frozen.encoder.modules()], compile=True, recompute=recompute)
    optimizers = make_optimizers(model, config, CPU)
    for step, size in enumerate([2, 3, 4, 5, 6] * 2):
        train_step(model, frozen, optimizers, random_batch(config, 2, size, cached=True), step)
    assert len(graphs) == 5 + 5 + 1  # the encoder's and the set learner's for each set size, and the generator's


@pytest.mark.skipif(not RELEASED, reason="NANOVICIS_RELEASED is not set")
def test_the_published_networks_compute_what_the_authors_code_does():
    ckpt, case = Path(RELEASED, "model.pt"), Path(RELEASED, "case")
    context, query, expected = sorted(case.glob("context_*.png")), case / "query.png", np.load(case / "expected.npz")
    sampler, pixels = Sampler.load(ckpt, device="cpu", precision="fp32", flow_steps=2), read_images([query], 256)
    seen, tokens, noise = sampler.frozen.encoder(pixels)[0], sampler.tokens(context), sampler.noise(1, 0)
    condition = sampler.conditions(Prompt(tokens, seen[:1]), 1)
    ours = {
        "query_cls": seen[0],
        "query_patches_first_row": seen[1:17],
        "query_latent": sampler.frozen.autoencoder.encode(pixels)[0],
        "directions": sampler.model.directions(tokens)[0],
        "coordinates": sampler.coordinates_from_features(sampler.directions_from_tokens(tokens), seen[:1])[0, 0],
        "noise": noise[0],
        "first_velocity": -sampler.model.generator(noise, torch.zeros(1), condition)[0],
        "latent": sampler.flow([condition], noise, 3)[0],
    }
    del sampler
    ours["directions_commonality"] = Sampler.load(
        ckpt, device="cpu", precision="fp32", commonality=True
    ).model.directions(tokens)[0]
    for name in expected:
        assert_agree(ours[name], torch.from_numpy(expected[name]))
    flags = ["--ckpt", ckpt, "--context", *context, "--query", query, "--device", "cpu", "--precision", "fp32"]
    script("sample.py", *flags, "--flow-steps", 2, "--guidance", 3, "--seed", 0, "--samples", 1)
    np.testing.assert_allclose(
        *(np.asarray(Image.open(p), int) for p in ("samples/0.png", case / "sample.png")), atol=2
    )


@pytest.mark.compiles
@pytest.mark.parametrize("ranks", [1, 2])
def test_inductor_follows_eager_mode_and_its_checkpoint_samples_without_it(home, paper, ranks):
    flags = [*paper, "--max-set-size", 2, "--sets", 4, "--steps", 20, "--lr", 1e-3]
    script("train.py", *flags, "--out", "eager")
    launch = torchrun(f"--nproc_per_node={ranks}") if ranks > 1 else []
    finish(start(*launch, ROOT / "train.py", *flags, "--compile", "--out", "compiled"))
    assert_agree(losses("compiled"), losses("eager"))
    inputs = home / "my photos/train/animal/cat", home / "my photos/val/vehicle/bus/0.png"
    ours, eager = (np.stack(Sampler.load(f"{run}/ckpt.pt").generate(*inputs)) for run in ("compiled", "eager"))
    np.testing.assert_allclose(ours.astype(int), eager, atol=2)


@pytest.mark.compiles
def test_compiled_blocks_under_two_ranks_and_several_buckets_have_eager_gradients():
    Path("compare.py").write_text(f"""
import copy, sys; sys.path.insert(0, {str(ROOT)!r})
import torch, train
from dataclasses import replace
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from experiments.bench import random_batch, random_frozen
from nanovicis import cli, distributed, hardware
from test_vicis import SMALL, woken
config = replace(SMALL, width=512, depth=4, set_width=512, set_depth=2, feature_dim=64, pairs=2, orthogonal=False)
config = replace(config, sets=4, micro_sets=1)
distributed.init_process_group(torch.device("cpu"))
frozen = random_frozen(config, hardware.pick_compute(hardware.Hardware("cpu", "fp32")))
torch.manual_seed(0)
eager = woken(config := frozen.config)
compiled, buckets = copy.deepcopy(eager), set()
hardware.wrap_blocks(compiled.modules(), compile=True, recompute=False)
objective = train.DistributedDataParallel(compiled, gradient_as_bucket_view=True)
torch.nn.utils.clip_grad_norm_ = lambda *_: None
objective.register_comm_hook(None, lambda state, bucket: buckets.add(bucket.index()) or allreduce_hook(state, bucket))
def main():
    for step in range(3):  # DDP sorts its buckets after the first
        batch = random_batch(config, 4, 2, cached=True)
        train.train_step(objective, frozen, {{}}, {{name: x[distributed.RANK :: 2] for name, x in batch.items()}}, step)
        eager(batch)["loss"].backward()
        torch.manual_seed(step)
        for (name, ours), theirs in zip(compiled.named_parameters(), eager.parameters()):
            assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm(), name
        compiled.zero_grad(), eager.zero_grad()
    assert len(buckets) >= 4 and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2, buckets  # one a network
cli.run_script(main)
""")
    assert "broadcast_buffers" not in finish(start(*torchrun("--nproc_per_node=2"), "compare.py"))
