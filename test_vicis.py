"""Statements about the method, each with an answer known in advance. tests/ checks files, runs and experiments.

python -m pytest
"""

import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from data import TreeEpisodes
from eval import photo_scores
from model import PRESETS, VICIS, flow_loss, flow_sample, project
from nanovicis.hierarchy import Tree, tasks
from nanovicis.report import with_intervals
from toy.episodes import ONE, TWO, ToyEpisodes
from toy.judge import judge
from toy.make_shapes import LABELS, draw, filename
from toy.score import toy_episode_scores, toy_scores
from train import orthogonalise, schedule

SMALL = replace(PRESETS["tiny"], feature_dim=8, width=32, depth=1, set_width=32, set_depth=1, flow_steps=2)
TREE = Tree({"animal": ["dog", "cat", "eel"], "dog": ["pug", "husky"], "cat": ["lion", "lynx"], "car": ["van", "cab"]})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def woken(config=SMALL):
    """A model whose zero-initialised layers no longer hide its inputs."""
    model = VICIS(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def random_batch(config=SMALL, sets=3, pairs=4):
    latents = (sets, pairs, *config.latent_shape)
    return {
        "context": torch.randn(sets, 5, 1, config.feature_dim),
        "query": torch.randn(sets, pairs, config.feature_dim),
        "target": torch.randn(latents),
        "noise": torch.randn(latents),
        "t": torch.rand(sets, pairs),
        "keep": torch.ones(sets, pairs, dtype=torch.bool),
    }


@pytest.mark.parametrize("patch_tokens", [False, True])
def test_directions_are_unit_vectors_that_ignore_the_order_of_the_context(patch_tokens):
    learner, context = woken(replace(SMALL, patch_tokens=patch_tokens)).directions, torch.randn(2, 5, 3, 8)
    directions = learner(context)
    torch.testing.assert_close(directions.norm(dim=-1), torch.ones(2, SMALL.directions))
    torch.testing.assert_close(learner(context[:, [3, 0, 4, 2, 1]]), directions)
    assert not torch.allclose(directions[0], directions[1], atol=1e-2)


def test_the_projection_keeps_only_what_lies_along_the_directions():
    assert project(torch.tensor([[1.0, 2, 3]]), torch.tensor([[1.0, 0, 0], [0, 0, 1]])).tolist() == [[1, 0, 3]]
    directions, query = F.normalize(torch.randn(4, 16), dim=1), torch.randn(5, 16)
    orthogonal = torch.linalg.svd(directions).Vh[4:].sum(0)
    torch.testing.assert_close(project(query + orthogonal, directions), project(query, directions))


def test_pairs_that_share_a_set_give_the_loss_of_each_pair_alone():
    model, batch = woken(), random_batch()
    alone = [{k: x if k == "context" else x[:, [p]] for k, x in batch.items()} for p in range(4)]
    torch.testing.assert_close(model.loss(batch), torch.stack([model.loss(pair) for pair in alone]).mean())


def test_a_dropped_condition_hides_context_and_query():
    model, batch = woken(), random_batch()
    other = {**batch, "context": -batch["context"], "query": -batch["query"]}
    assert model.loss(batch) != model.loss(other)
    dropped = {"keep": ~batch["keep"]}
    assert model.loss(batch | dropped) == model.loss(other | dropped)


@pytest.mark.parametrize("latent_size", [1, 8])
def test_the_flow_loss_alone_reaches_every_parameter(latent_size):
    model = woken(config := replace(SMALL, latent_size=latent_size))
    model.loss(random_batch(config)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_the_straight_path_has_no_loss():
    target, noise = torch.randn(2, 6, 4, 2, 2)

    def exact(x, t, _):
        return (target - x) / (1 - t[:, None, None, None])

    assert flow_loss(exact, target, noise, 0.9 * torch.rand(6), None) < 1e-10


@pytest.mark.parametrize("guidance", [1, 3])
def test_the_sampler_recovers_a_gaussian_from_its_exact_velocity(guidance):
    def velocity(x, t, mean):  # of the flow from N(0, 1) to N(mean, 0.25)
        t = t[:, None]
        return mean + (0.25 * t - (1 - t)) / (0.25 * t**2 + (1 - t) ** 2) * (x - t * mean)

    x = flow_sample(velocity, torch.randn(20_000, 1), torch.full((20_000, 1), 2.0), guidance, steps=200)
    assert x.mean() == pytest.approx(2 * guidance, abs=0.02)
    assert x.std() == pytest.approx(0.5, abs=0.02)


def test_the_paper_preset_has_the_papers_size():
    with torch.device("meta"):
        assert sum(p.numel() for p in VICIS(PRESETS["L"]).parameters()) == pytest.approx(765e6, rel=0.01)


def test_muon_evens_out_singular_values_and_the_schedule_rises_holds_and_falls():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(3, 16, 64) * torch.logspace(0, 1, 16)[:, None]))
    assert values.min() > 0.6 and values.max() < 1.25
    config = replace(SMALL, steps=100, warmup=10, decay=0.5)
    assert [schedule(step, config) for step in (0, 9, 50, 75, 99)] == pytest.approx([0.1, 1, 1, 0.5, 0.02])
    assert schedule(73_999, PRESETS["L"]) == 1


@pytest.mark.parametrize("images", [3, 10])
def test_a_photo_set_varies_over_a_concept_and_each_pair_shares_one_of_its_children(images):
    classes = {leaf: np.arange(images) + images * i for i, leaf in enumerate(TREE.classes)}
    episodes, rng = TreeEpisodes(TREE, classes), random.Random(0)
    for size in [2, 5, 7] * 100:
        context, queries, targets = episodes.draw(rng, size, 6)
        paths = [TREE.path(TREE.classes[row // images]) for row in context]
        concept = [nodes[0] for nodes in zip(*paths, strict=False) if len(set(nodes)) == 1][-1]

        def child(row, concept=concept):
            return TREE.instantiation(concept, TREE.classes[row // images])

        assert len(context) == size and len(set(map(child, context))) == min(size, len(TREE.children[concept]))
        assert list(map(child, queries)) == list(map(child, targets))
        assert all(q != t for q, t in zip(queries, targets, strict=True))
        assert not {*context} & {*queries, *targets}


def test_a_toy_set_agrees_on_its_concept_alone_and_never_shows_a_held_out_picture():
    toy, rng, seen = ToyEpisodes(Path(), [Path(filename(*label)) for label in LABELS]), random.Random(0), set()
    assert len(toy.held_out) == 315
    for size in [2, 5, 7] * 100:
        context, queries, targets = toy.draw(rng, size, 6)
        labels = np.array([toy.labels[row] for row in context])
        seen.add(concept := tuple(np.flatnonzero((labels == labels[0]).all(0))))
        assert all(toy.labels[q][a] == toy.labels[t][a] for q, t in zip(queries, targets, strict=True) for a in concept)
        assert not {*context, *queries, *targets} & {*toy.held_out}
    assert seen == {*ONE, *TWO}


@pytest.fixture(scope="module")
def clean():
    return torch.from_numpy(np.stack([draw(*label) for label in LABELS])).permute(0, 3, 1, 2)


def test_the_judge_reads_clean_and_noisy_pictures(clean):
    assert (judge(clean) == LABELS).all()
    noisy = (clean + 0.1 * 255 * torch.randn(clean.shape)).clamp(0, 255).byte()
    assert (judge(noisy) == LABELS).all(1).mean() >= 0.98


def test_the_judge_refuses_blanks_smears_and_two_objects(clean):
    faint_noise = torch.randint(40, clean.shape, dtype=torch.uint8)
    smeared = F.avg_pool2d(clean.float(), 5, 1, 2).byte()
    two = torch.maximum(clean, clean[torch.arange(3150).roll(630 + 90)].roll(12, -1))
    for pictures in 0 * clean, faint_noise, smeared, two:
        assert (judge(pictures) == -1).all()


def test_toy_accuracy_is_strict_and_entropy_covers_the_free_attributes():
    samples = np.array([[0, 1, 2, 3], [0, 1, 5, 3], [0, 4, 2, 3], [0, 4, 5, 3], [-1] * 4])
    assert toy_episode_scores((0,), (0, 1, 2, 3), samples) == pytest.approx(
        {"accuracy": 80, "entropy": 2 * math.log(2) / 3}
    )
    assert toy_episode_scores((0, 1), (0, 1, 2, 3), samples)["accuracy"] == pytest.approx(40)


def test_photo_scores_on_a_case_worked_by_hand():
    results = {
        ("animal", "pug"): ["pug", "husky", "van", "lion"],  # half right, over two classes
        ("animal", "eel"): ["eel"],
        ("dog", "pug"): ["pug", "husky", "husky", "husky"],  # a quarter right
    }
    scores = photo_scores(TREE, results)
    assert scores["per_concept"] == pytest.approx((75 + 25) / 2)
    assert scores["per_instantiation"] == pytest.approx((50 + 100 + 25) / 3)
    assert scores["diversity"] == pytest.approx(0.5 * math.log(4) / (1 + 0.25 * math.log(4) + 0.75 * math.log(4 / 3)))


def test_copying_the_query_is_accurate_and_not_diverse():
    scores = photo_scores(TREE, {task: [task[1]] * 3 for task in tasks(TREE, "animal")})
    assert (scores["per_concept"], scores["per_instantiation"], scores["diversity"]) == (100, 100, 0)


def test_the_interval_is_that_of_a_binomial_share():
    results = {"task": [{"accuracy": 100.0}, {"accuracy": 0.0}] * 200}
    assert with_intervals(toy_scores, results)["accuracy_ci"] == pytest.approx(1.96 * 50 / 20, rel=0.15)
