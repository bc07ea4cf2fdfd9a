"""Each experiment against an answer known in advance, and from its command line."""

import json
import math
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CLASSES, CPU, nearest_class, read_image, refusal, script, weights, write_pairs, write_photos
from PIL import Image

from experiments import bench, concept_space, few_shot, fisher, generalise, interpolate, ranking, two_objects
from experiments.study import Study, principal_axes
from experiments.transformations import PairFiles, Transformations, toy_edits
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets.concept_tree import TOP
from nanovicis.datasets.feature_cache import Images
from nanovicis.presets import PRESETS
from sample import Sampler
from test_vicis import SMALL, TREE, random_batch
from toy.judge import HELD_OUT, clean_pictures
from toy.make_shapes import LABELS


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
    write_photos(Path("sketches"), ["pug", "husky", "eel", "van"], count=1)
    found = generalise.sketches_by_child(TREE, "animal", Path("sketches"))
    assert {child: [path.parent.name for path in found[child]] for child in found} == {
        "dog": ["husky", "pug"],
        "eel": ["eel"],
    }


def test_average_precision_is_taken_at_the_places_of_the_relevant_photos():
    points, labels = torch.tensor([[0.0], [1], [2], [3], [0.5]]), torch.tensor([0, 0, 1, 0, 1])
    others = torch.tensor([False, True, True, True, False])
    assert ranking.average_precision(ranking.hits(points, labels, 0, others)) == pytest.approx(100 * (1 + 2 / 3) / 2)


def test_two_object_outcomes_and_queries():
    cases = [("pug", 0.01), ("van", 0.5), ("lion", 0.5), (None, 0.5), ("husky", 0.5)]
    verdicts = [two_objects.outcome(TREE, found, distance, "dog", "van") for found, distance in cases]
    assert verdicts == ["copied query", "wrong concept", "unrelated", "unrelated", "correct"]
    query = read_image(two_objects.side_by_side([Image.new("RGB", (9, 5), c) for c in ("red", "blue")]), 16)
    assert query[:, 8, [2, 13]].T.tolist() == [[255, 0, 0], [0, 0, 255]]


def study(name, run, *flags):
    script(f"experiments/{name}.py", "--ckpt", run / "ckpt.pt", *flags)
    table = run / f"{'interpolation' if name == 'interpolate' else name}.json"
    return json.loads(table.read_text())["rows"] if table.exists() else None


@pytest.fixture
def grids(monkeypatch):
    """The rows of each sheet that a script lays out."""
    seen, original = [], Sampler.grid
    monkeypatch.setattr(Sampler, "grid", lambda self, rows: seen.append(rows) or original(self, rows))
    return seen


def test_the_studies_of_the_toy_find_the_one_attribute_that_a_model_keeps(home, toy_run, monkeypatch, grids):
    def positions(self, rows):
        """A stand-in for a model that has learned position alone."""
        found = torch.tensor(LABELS)[np.asarray(rows), 2]
        return F.one_hot(found, 64) + 0.01 * torch.randn(*found.shape, 64)

    monkeypatch.setattr(Study, "embed", positions)
    monkeypatch.setattr(Study, "directions", lambda *_: torch.eye(64)[:9])
    flags = ["--cache", home / "cache"]
    for row in study("concept_space", toy_run, *flags).values():
        assert row["position"] > 95 > 40 > max(row["shape"], row["size"], row["colour"])
    few_shot = study("few_shot", toy_run, *flags, "--episodes", 200)
    assert few_shot["VICIS"]["accuracy"] == pytest.approx(100 / 4 + 20 * 3 / 4, abs=8)
    ranked = study("ranking", toy_run, *flags, "--episodes", 20)
    assert ranked["position"]["mean_average_precision"] > 95 > 40 > ranked["colour"]["mean_average_precision"]
    assert ranked["colour, colour histogram"]["best_8"] > 2 * ranked["position, colour histogram"]["best_8"]
    study("generalise", toy_run, *flags)
    names = {title: [Path(str(path)).stem.split("-") for path in context] for title, context, _, _ in grids[0]}
    assert [len(set(values)) == 1 for values in zip(*names["narrow: shape + colour"], strict=True)] == [1, 0, 0, 1]


def test_the_studies_of_a_model_that_has_learned(learned_run, monkeypatch, grids):
    ratios = study("fisher", learned_run, "--episodes", 10)["sets of 5"]
    assert ratios["VICIS"] > 10
    study("generalise", learned_run, "--broad", TOP, "--narrow", "animal/dog", "--outside", "vehicle")
    _, _, query, narrow = grids[0][1]
    assert sum(nearest_class(picture) == nearest_class(Image.open(query)) for picture in narrow) >= 7
    study("interpolate", learned_run, "--concept", "vehicle")
    sheet = Image.open(learned_run / "interpolation.png")
    ends = [sheet.crop((left, 28, left + 72, 100)) for left in (16, 16 + 6 * 76)]
    assert list(map(nearest_class, ends)) == ["vehicle/bus", "vehicle/café car"]
    assert "is no concept" in refusal("experiments/interpolate.py", "--ckpt", learned_run / "ckpt.pt", "--concept", "x")
    for seed in range(5):  # with no names given
        study("generalise", learned_run, "--seed", seed, "--flow-steps", 1)
        assert [title for title, *_ in grids[-1]] == [TOP, "animal/dog", "animal/dog, query outside"]
        assert not any(query in context for _, context, query, _ in grids[-1])


def test_the_ends_of_an_interpolation_name_their_concept(home, toy_run):
    study("interpolate", toy_run, "--cache", home / "cache", "--ends", "red", "blue")
    assert json.loads((toy_run / "interpolation.json").read_text())["title"] == "colour, from red to blue"
    values = {"shoes": {"shoes/boot": [], "shoes/clog": []}, "size": {"0": [], "1": [], "2": []}}
    assert interpolate.find_ends(values, "", ["clog", "boot"]) == ["shoes", "shoes/clog", "shoes/boot"]
    assert interpolate.find_ends(values, "", []) == ["size", "0", "2"]


def test_runs_are_compared_over_their_seeds(tiny, capsys):
    for name, flags in ("a-0", []), ("a-1", ["--seed", 1]), ("$b$-0", ["--lr", 0.02]):
        script("train.py", *tiny, *flags, "--final-score", "--out", f"runs/{name}")
    low, high = sorted(json.loads(Path(f"runs/a-{n}/scores.json").read_text())["per_concept"] for n in (0, 1))
    script("experiments/compare.py", "runs/a-*", "runs/$b$-0")
    output = capsys.readouterr().out
    assert re.search(r"^ +a +\$b\$ lr=0.02\nruns +2 +1$", output, re.M) and Path("runs/compare.png").exists()
    assert f"{(low + high) / 2:.1f} ({low:.1f} to {high:.1f})" in output


def test_the_machine_and_a_setting_that_an_older_run_lacks_split_no_idea(tiny, capsys):
    script("train.py", *tiny, "--out", "a-0")
    script("train.py", *tiny, "--out", "a-1", "--micro-sets", 2, "--recompute", "--no-use-gpu", "--threads", 1)
    about = json.loads(Path("a-0/config.json").read_text())
    del about["settings"]["sample_past_clamp"]
    Path("a-0/config.json").write_text(json.dumps(about))
    script("experiments/compare.py", "a-0", "a-1")
    assert re.search(r"^ +a\nruns +2$", capsys.readouterr().out, re.M)
    assert "Cannot read the run a-2" in refusal("experiments/compare.py", "a-0", "a-2")


def test_generalise_counts_what_retrieval_finds(retrieval_run, capsys):
    study("generalise", retrieval_run, "--broad", TOP, "--narrow", "vehicle", "--outside", "animal")
    line = re.search(r"^vehicle: 100 retrieved photos of \d classes: (.*)", capsys.readouterr().out, re.M)[1]
    counts = {name: int(count) for name, count in re.findall(r"(\w[^,]*) (\d+)", line)}
    assert (
        sum(counts.values()) == 100 and max(counts.values()) >= 95 and max(counts, key=counts.get).startswith("vehicle")
    )


def test_two_held_out_photos_a_class_give_no_infinite_ratio(learned_run):
    flags = ["--data", write_photos(Path("few"), count=2, seed=4)]
    rows = study("fisher", learned_run, *flags, "--episodes", 20)
    assert rows["sets of 2"] and all(0 < value < math.inf for row in rows.values() for value in row.values())
    flags = ["--ckpt", learned_run / "ckpt.pt", "--data", write_photos(Path("fewer"), CLASSES[1:3], 2, seed=4)]
    assert "too few held-out photos" in refusal("experiments/fisher.py", *flags)


def test_flops_are_counted_as_by_hand():
    config, tokens = replace(PRESETS["L"], sets=1, pairs=1, depth=2, set_depth=2), 2 * 256 + 4

    def blocks(tokens, depth):
        return depth * tokens * (24 * 1024**2 + 4 * tokens * 1024)

    expected = 2 * blocks(261, 24) + 3 * (blocks(tokens, 2) + blocks(256, 2))
    assert 1e9 * bench.count(config, 2)["gflop_a_step"] == pytest.approx(expected, rel=0.02)


def test_the_benchmark_gives_each_variant_its_own_time(monkeypatch):
    def seconds(work, _):
        """In place of a clock: how many pictures the frozen networks read, plus one."""
        with mock.patch.object(frozen.encoder, "posterior", wraps=frozen.encoder.posterior) as spy:
            work()
        return 0, 1 + sum(len(call.args[0]) for call in spy.call_args_list)

    monkeypatch.setattr(bench, "seconds", seconds)
    frozen = bench.random_frozen(replace(PRESETS["toy"], sets=2, pairs=3), CPU)
    figures = bench.time_training(VICIS(frozen.config), frozen, bench.Options(set_size=4), flops=1)
    assert (figures["seconds_ours"], figures["seconds_plain"]) == (1, 1 + 2 * (4 + 3 + 3))


def test_the_benchmark_runs_only_what_is_asked_for():
    def figures(*flags):
        script("experiments/bench.py", "--model", "toy", "--sets", 2, "--seconds", 0.01, "--json", "out.json", *flags)
        return {key for key, x in json.loads(Path("out.json").read_text()).items() if isinstance(x, float) and x > 0}

    counted = figures("--count-only")
    assert counted == {"million_parameters", "gflop_a_step", "estimated_gpu_gb"}
    assert figures("--sampling-only") - counted == {"seconds_to_sample_a_latent"}
    assert figures() > {f"{x}_{way}" for x in ("seconds", "utilisation", "peak_memory_gb") for way in ("ours", "plain")}


def test_visual_prompting_builds_at_the_papers_size_and_reads_every_cell():
    with torch.device("meta"):
        model = VisualPrompting(PRESETS["L"])
        assert model.instantiate(torch.zeros(1, 4, 256, 1024), torch.zeros(1, 2, 1024)).shape == (1, 2, 1025, 1024)
    model, batch = VisualPrompting(SMALL), random_batch()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    batch["context"].requires_grad_()
    model(batch)["loss"].backward()
    assert batch["context"].grad.abs().sum((0, 2, 3)).bool().tolist() == [True] * 4 + [False]
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_visual_prompting_uses_the_same_loop_and_evaluation(tiny, capsys):
    script("experiments/visual_prompting.py", "train", *tiny)
    script("experiments/visual_prompting.py", "eval", "--ckpt", "runs/prompting/ckpt.pt", "--set-size", 4)
    assert "VisualPrompting" in capsys.readouterr().out
    assert "holds a VisualPrompting model" in refusal("eval.py", "--ckpt", "runs/prompting/ckpt.pt")


def test_drawn_edits_do_what_they_say_and_keep_held_out_pictures_out():
    drawn = toy_edits(SimpleNamespace(rows=lambda: np.flatnonzero(HELD_OUT)))
    row = LABELS.index((0, 5, 3, 0))
    after = {edit: LABELS[b] for edit in drawn.pairs for a, b in drawn.pairs[edit] + drawn.asked[edit] if a == row}
    assert (after["move up"], after["shrink"], after["recolour green"]) == ((0, 5, 0, 0), (0, 3, 3, 0), (0, 5, 3, 3))
    assert not {"move left", "grow", "recolour red"} & set(after)
    assert not any(HELD_OUT[row] for pairs in drawn.pairs.values() for pair in pairs for row in pair)
    _, context, queries, targets = drawn.episode(random.Random(0), "grow", 3, 4)
    pairs = [*zip(context[::2], context[1::2], strict=True), *zip(queries, targets, strict=True)]
    assert [LABELS[b][1] - LABELS[a][1] for a, b in pairs] == [2] * 7
    assert HELD_OUT[queries].all()


def test_the_score_of_edits_counts_those_that_a_model_makes(toy, monkeypatch):
    def draw(_, prompt, samples):
        """In place of a model: it makes the edit of the set's first pair, if that is one of colour."""
        before, after = (np.array(LABELS)[prompt.tokens[:, i, 0, 0].long()] for i in (0, 1))
        labels = np.array(LABELS)[prompt.features[:, 0].long()]
        labels[:, 3] = np.where(before[:, 3] != after[:, 3], after[:, 3], labels[:, 3])
        return clean_pictures()[np.ravel_multi_index(labels.T, [5, 7, 9, 10]).repeat(samples)]

    monkeypatch.setattr(Images, "features", lambda _, rows: torch.tensor(rows)[..., None] * torch.eye(16)[0])
    monkeypatch.setattr(Sampler, "draw", draw)
    script("experiments/transformations.py", *toy, "--preview", 0, "--final-score", "--steps", 1)
    table = json.loads(Path("runs/transformations/scores.json").read_text())["rows"]
    rows = {name.strip(): row["accuracy"] for name, row in table.items()}
    assert rows.pop("recolour") == 100 and rows.pop("all edits") == pytest.approx(100 * 10 / 21)  # ten of the edits
    assert rows == dict.fromkeys(["wrong context", "reshape", "move", "grow", "shrink"], 0)


def test_the_pair_embedding_tells_before_from_after():
    learner, context = Transformations(replace(SMALL, patch_tokens=False)).directions, torch.randn(1, 4, 1, 8)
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
    colours = [read_image(picture, 8)[:, 4, 4].tolist() for picture in PairFiles(Path("edits"))]
    assert colours == [[255, 0, 0], [0, 0, 255]] * 6
    script("experiments/transformations.py", *tiny, "--data", "edits")
    assert load_checkpoint("runs/transformations/ckpt.pt", None).tree == {"edit": ["edit apart", "edit task/group"]}
    Path("edits/apart/0_before.png").unlink()
    assert "0_AFTER.png has no partner" in refusal(
        "experiments/transformations.py", *tiny, "--data", "edits", "--out", "b"
    )


def test_edits_may_share_their_pictures_and_resume_on_the_pairs_that_they_began_with(tiny, capsys):
    rng = np.random.RandomState(0)
    befores = rng.randint(256, size=(12, 8, 8, 3), dtype=np.uint8)
    for folder in "edits/apart", "edits/flipped", "edits/joined":
        Path(folder).mkdir(parents=True)
    Path("edits/joined/labels.json").write_text("[]")
    for n, before in enumerate(befores):
        Image.fromarray(np.hstack([before, before // 2])).save(f"edits/joined/{n}.png")
        for edit, after in ("apart", 255 - before), ("flipped", before[::-1]):
            Image.fromarray(before).save(f"edits/{edit}/{n}_before.png")
            Image.fromarray(after).save(f"edits/{edit}/{n}_after.png")
    command = ["experiments/transformations.py", *tiny, "--data", "edits", "--lr-decay", 0]
    script(*command, "--out", "whole")
    script(*command, "--out", "parts", "--steps", 3)
    script(*command, "--out", "parts", "--steps", 4, "--resume")
    assert not re.search("has changed|same bytes|Leaving out", capsys.readouterr().out)
    write_pairs(Path("edits"))
    script(*command, "--out", "parts", "--resume")
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


def test_exported_episodes_score_as_eval_does_and_missing_outputs_count(learned_run, capsys):
    def figures(name, *flags):
        Path("out.json").unlink(missing_ok=True)
        script(name, *flags, *common, "--json", "out.json")
        return {key: x for key, x in json.loads(Path("out.json").read_text()).items() if isinstance(x, float)}

    common = ["--ckpt", learned_run / "ckpt.pt", "--episodes", 2]
    ours, other = figures("eval.py"), "experiments/other_systems.py"
    script(other, "export", *common)
    episodes = json.loads(Path("episodes/manifest.json").read_text())
    assert len(episodes) == 24 and not any(Path("episodes/outputs").iterdir())
    for episode in episodes:
        folder = Path("episodes", episode["id"])
        assert {path.stem for path in folder.glob("*.png")} == {"query", *(f"context_{i}" for i in range(5))}
        assert nearest_class(Image.open(folder / "query.png")) == episode["class"]
    script(other, "answer", *common)
    assert {path.stem for path in Path("episodes/outputs").glob("*.png")} == {episode["id"] for episode in episodes}
    assert "lists other episodes" in refusal(other, "score", *common, "--seed", 1)
    assert figures(other, "score") == ours and ours["per_concept"] > 80
    for folder in Path("episodes").glob("0*"):
        shutil.copy(folder / "query.png", f"episodes/outputs/{folder.name}.png")
    assert figures(other, "score")["per_instantiation"] == 100
    Path("episodes/outputs/000003.png").unlink()
    assert figures(other, "score")["per_instantiation"] == pytest.approx(100 * 23 / 24)
    assert "1 of 24 outputs are missing" in capsys.readouterr().out
