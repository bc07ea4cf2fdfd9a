"""Each experiment against an answer known in advance, and from its command line."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import refusal, script, write_photos
from PIL import Image

from experiments import concept_space, edits, few_shot, fisher, generalise, interpolate, two_objects
from experiments.study import principal_axes
from experiments.transformations import Transformations
from experiments.validation_loss import losses
from experiments.visual_prompting import VisualPrompting
from model import PRESETS, VICIS
from nanovicis import hierarchy
from nanovicis.checkpoint import load
from nanovicis.images import read_image
from test_vicis import SMALL, TREE, random_batch, woken
from toy.episodes import ToyEpisodes, is_held_out
from toy.make_shapes import LABELS, filename


@pytest.fixture
def gaussians():
    """Two classes 6 apart along the first axis, with variances 1 and 25."""
    torch.manual_seed(0)
    labels = torch.arange(4000) % 2
    return torch.randn(4000, 2) * torch.tensor([1, 5]) + labels[:, None] * torch.tensor([6, 0]), labels


def test_the_fisher_ratio_of_gaussians(gaussians):
    points, labels = gaussians
    assert fisher.trace_ratio(points, labels) == pytest.approx(9 / 26, rel=0.05)
    assert fisher.trace_ratio(points @ fisher.discriminant_axes(points, labels, 4).T, labels) == pytest.approx(9, 0.05)
    assert fisher.trace_ratio(points @ principal_axes(points, 1).T, labels) < 0.01


def test_nearest_neighbour_measures():
    points = torch.tensor([[0.0, 1, 9], [10, 11, 12]])[..., None]
    assert few_shot.one_shot_accuracy(points) == 75
    assert concept_space.neighbour_agreement(points.flatten(0, 1) ** 2, torch.tensor([0, 0, 1, 1, 1, 1])) == 100
    assert concept_space.neighbour_agreement(points.flatten(0, 1) ** 2, torch.tensor([0, 1, 0, 1, 0, 1])) == 0


def test_interpolation_walks_between_two_means():
    assert interpolate.walk(torch.tensor([[0.0], [2]]), torch.tensor([[7.0]]), 4).tolist() == [[1], [3], [5], [7]]


def test_sketches_are_sorted_under_the_children_of_a_concept():
    found = generalise.sketches_by_child(TREE, "animal", {"pug": [1], "husky": [2], "eel": [3], "van": [4]})
    assert found == {"dog": [1, 2], "eel": [3]}


def test_two_object_outcomes_and_queries():
    cases = [("pug", 0.01), ("van", 0.5), ("lion", 0.5), (None, 0.5), ("husky", 0.5)]
    verdicts = [two_objects.outcome(TREE, found, distance, "dog", "van") for found, distance in cases]
    assert verdicts == ["copied query", "wrong concept", "unrelated", "unrelated", "correct"]
    query = read_image(two_objects.side_by_side([Image.new("RGB", (9, 5), c) for c in ("red", "blue")]), 16)
    assert query[:, 8, [2, 13]].T.tolist() == [[255, 0, 0], [0, 0, 255]]


def test_an_untrained_models_validation_loss_is_that_of_guessing_zero():
    batch = random_batch()
    assert losses(VICIS(SMALL), [batch], 0.3) == pytest.approx(
        [float((batch["target"] - batch["noise"]).pow(2).mean())]
    )


@pytest.mark.parametrize(
    "name", ["fisher", "few_shot", "interpolate", "generalise", "concept_space", "validation_loss"]
)
def test_the_studies_run_on_the_toy(home, toy_run, name):
    few = ["--episodes", 2] * (name in ("fisher", "few_shot"))
    out = Path("out.json" if name in ("few_shot", "validation_loss") else "out.png")
    script(f"experiments/{name}.py", "--ckpt", toy_run / "ckpt.pt", "--cache", home / "cache", "--out", out, *few)
    assert json.loads(out.read_text())["rows"] if out.suffix == ".json" else Image.open(out).width > 300


def test_the_studies_run_on_photos(retrieval_run, capsys):
    flags = ["--ckpt", retrieval_run / "ckpt.pt"]
    levels = ["--broad", hierarchy.TOP, "--narrow", "vehicle", "--outside", "animal"]
    for seed in range(5):
        script("experiments/generalise.py", *flags, *levels, "--seed", seed)
    commonest = re.findall(r"^vehicle: 100 retrieved photos of \d classes: (\w+)", capsys.readouterr().out, re.M)
    assert len(commonest) == 5 and commonest.count("vehicle") >= 3
    script("experiments/few_shot.py", *flags, "--classes", write_photos(Path("birds"), "abcde", 12), "--episodes", 9)
    assert json.loads((retrieval_run / "few_shot.json").read_text())["rows"]["the whole feature"]["accuracy"] > 90
    assert "is no concept" in refusal("experiments/interpolate.py", *flags)


def test_visual_prompting_builds_at_the_papers_size_and_reads_every_cell():
    with torch.device("meta"):
        model = VisualPrompting(PRESETS["L"])
        assert model.grid(torch.zeros(1, 4, 256, 1024), torch.zeros(1, 2, 1024)).shape == (2, 1025, 1024)
    model, batch = VisualPrompting(SMALL), random_batch()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    batch["context"].requires_grad_()
    model.loss(batch).backward()
    assert batch["context"].grad.abs().sum((0, 2, 3)).bool().tolist() == [True] * 4 + [False]
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_visual_prompting_uses_the_same_loop_and_evaluation(tiny, capsys):
    script("experiments/visual_prompting.py", "train", *tiny)
    script("experiments/visual_prompting.py", "eval", "--ckpt", "runs/prompting/ckpt.pt", "--set-size", 4)
    assert "VisualPrompting" in capsys.readouterr().out
    assert "holds a VisualPrompting model" in refusal("eval.py", "--ckpt", "runs/prompting/ckpt.pt")


def test_drawn_edits_do_what_they_say_and_keep_held_out_pictures_out():
    after = edits.edited((0, 5, 3, 0))
    assert (after["move up"], after["shrink"], after["recolour green"]) == ((0, 5, 0, 0), (0, 3, 3, 0), (0, 5, 3, 3))
    assert not {"move left", "grow", "recolour red"} & set(after)
    toy = ToyEpisodes(Path(), [Path(filename(*label)) for label in LABELS])
    drawn = edits.drawn_edits(toy)
    assert not any(is_held_out(LABELS[row]) for pairs in drawn.pairs.values() for pair in pairs for row in pair)
    context, queries, targets = drawn.draw_for("grow", random.Random(0), 3, 4)
    pairs = zip(context[::2] + queries, context[1::2] + targets, strict=True)
    assert [LABELS[b][1] - LABELS[a][1] for a, b in pairs] == [2] * 7


def test_the_pair_embedding_tells_before_from_after():
    learner, context = Transformations(SMALL).directions, torch.randn(1, 4, 1, 8)
    assert not torch.allclose(learner(context), learner(context[:, [1, 0, 3, 2]]), atol=1e-4)


def test_both_layouts_of_pairs_give_the_same_pictures_and_train(tiny):
    joined = Image.new("RGB", (20, 10), "red")
    joined.paste("blue", (10, 0, 20, 10))
    for folder in "edits/apart", "edits/task/group":
        Path(folder).mkdir(parents=True)
    Path("edits/task/group/labels.json").write_text("[]")
    for n in range(3):
        joined.save(f"edits/task/group/{n}.png")
        joined.crop((0, 0, 10, 10)).save(f"edits/apart/{n}_before.png")
        joined.crop((10, 0, 20, 10)).save(f"edits/apart/{n}_AFTER.png")
    colours = [read_image(picture, 8)[:, 4, 4].tolist() for picture in edits.PairFiles(Path("edits"))]
    assert colours == [[255, 0, 0], [0, 0, 255]] * 6
    script("experiments/transformations.py", *tiny, "--data", "edits")
    assert load("runs/transformations/ckpt.pt", "Transformations")["training"]["losses"].all()
    Path("edits/apart/0_before.png").unlink()
    assert "0_AFTER.png has no partner" in refusal(
        "experiments/transformations.py", *tiny, "--data", "edits", "--out", "b"
    )


def test_exported_episodes_score_as_eval_does_and_missing_outputs_count(tiny_run, capsys):
    def figures(name, *flags):
        script(name, *flags, "--ckpt", tiny_run / "ckpt.pt", "--json", "out.json")
        return {key: x for key, x in json.loads(Path("out.json").read_text()).items() if isinstance(x, float)}

    ours, other = figures("eval.py"), "experiments/other_systems.py"
    assert figures(other, "export") and figures(other, "answer")
    assert figures(other, "score") == ours and ours["per_concept"] > 0
    for folder in Path("episodes").glob("0*"):
        shutil.copy(folder / "query.png", f"episodes/outputs/{folder.name}.png")
    assert figures(other, "score")["per_instantiation"] == 100
    Path("episodes/outputs/000003.png").unlink()
    assert figures(other, "score")["per_instantiation"] == pytest.approx(100 * 23 / 24)
    assert "1 of 24 outputs are missing" in capsys.readouterr().out


def test_bf16_follows_the_fp32_loss():
    model, batch = woken(), random_batch()
    with torch.autocast("cpu", torch.bfloat16):
        low = model.loss(batch)
    assert low.dtype == torch.float32 and low.item() == pytest.approx(model.loss(batch).item(), rel=0.01)
