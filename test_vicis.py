"""Statements about the method, each with an answer known in advance. tests/ checks files, runs and experiments.

python -m pytest
"""

import math
import random
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from data import AttributeEpisodes, Batches, TreeEpisodes
from eval import episode_scores, photo_scores
from model import VICIS, Block, contrastive_loss, flow_loss, flow_sample, guided, project
from nanovicis.datasets.attributes import Attributes
from nanovicis.datasets.concept_tree import Tree, tasks
from nanovicis.evaluation.report import mean_scores, verdict, with_intervals
from nanovicis.fields import adams_bashforth, guided_keeping_brightness
from nanovicis.hardware import Compute
from nanovicis.muon import Muon, orthogonalise
from nanovicis.presets import PRESETS, Config
from sample import Sampler
from toy.judge import HELD_OUT, VALUES, clean_pictures, judge
from toy.make_shapes import LABELS
from train import distinct_directions, make_optimizers, schedule

SMALL = replace(PRESETS["tiny"], feature_dim=8, latent_size=16, width=32, depth=1, set_width=32, set_depth=1)
CPU = Compute(torch.device("cpu"))
TREE = Tree({"animal": ["dog", "cat", "eel"], "dog": ["pug", "husky"], "cat": ["lion", "lynx"], "car": ["van", "cab"]})


def toy_table(queries):
    return Attributes(VALUES, np.array(LABELS), np.flatnonzero(~HELD_OUT), queries)


def blank(*shape):
    return lambda rows: torch.zeros(*np.shape(rows), *shape)


BLANK = SimpleNamespace(contexts=blank(1, 8), features=blank(8), latents=blank(3, 1, 1), deviation=3)  # for `Images`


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


def test_the_contrastive_loss_is_low_only_if_each_query_is_nearest_to_its_own_target():
    points = 10 * torch.eye(4)[None]
    assert contrastive_loss(points, points, 1) == 0 and contrastive_loss(points, points.roll(1, 1), 1) > 50
    assert contrastive_loss(0 * points, points, 1, weight=1) == pytest.approx(math.log(4))


def test_attention_by_hand_in_bf16_is_torchs():
    block, x = Block(32, 2), torch.randn(2, 9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        by_hand = block.attend(x)
    torch.testing.assert_close(by_hand.float(), block.attend(x), atol=0.01, rtol=0)


def test_directions_are_unit_vectors_that_ignore_the_order_of_the_context():
    learner, context = woken().directions, torch.randn(2, 5, 3, 8)
    directions = learner(context)
    torch.testing.assert_close(directions.norm(dim=-1), torch.ones(2, SMALL.directions))
    torch.testing.assert_close(learner(context[:, [3, 0, 4, 2, 1]]), directions)
    assert not torch.allclose(directions[0], directions[1], atol=1e-2)


def test_the_projection_keeps_only_what_lies_along_the_directions():
    assert project(torch.tensor([[1.0, 2, 3]]), torch.tensor([[1.0, 0, 0], [0, 0, 1]])).tolist() == [[1, 0, 3]]
    directions, query = F.normalize(torch.randn(4, 16), dim=1), torch.randn(5, 16)
    orthogonal = torch.linalg.svd(directions).Vh[4:].sum(0)
    torch.testing.assert_close(project(query + orthogonal, directions), project(query, directions))


def test_orthogonal_directions_span_the_set_learners_vectors():
    model, context = woken(), torch.randn(2, 5, 3, 8)
    directions, vectors = model.directions(context), model.set_learner(context)
    torch.testing.assert_close(directions @ directions.mT, torch.eye(SMALL.directions).expand(2, -1, -1))
    torch.testing.assert_close(project(vectors, directions), vectors)


def test_pairs_that_share_a_set_give_the_loss_of_each_pair_alone():
    model, batch = woken(), random_batch()
    alone = [{k: x if k == "context" else x[:, [p]] for k, x in batch.items()} for p in range(4)]
    torch.testing.assert_close(model(batch)["loss"], torch.stack([model(pair)["loss"] for pair in alone]).mean())


def test_a_dropped_condition_hides_context_and_query():
    model, batch = woken(), random_batch()
    other = {**batch, "context": -batch["context"], "query": -batch["query"]}
    assert model(batch)["loss"] != model(other)["loss"]
    dropped = {"keep": ~batch["keep"]}
    assert model(batch | dropped)["loss"] == model(other | dropped)["loss"]


@pytest.mark.parametrize("latent_size", [1, 16])
def test_the_flow_loss_alone_reaches_every_parameter(latent_size):
    model = woken(config := replace(SMALL, latent_size=latent_size))
    model(random_batch(config))["loss"].backward()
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

    x = flow_sample(guided(velocity, [torch.full((20_000, 1), 2.0)], guidance), torch.randn(20_000, 1), 200)
    assert x.mean() == pytest.approx(2 * guidance, abs=0.02)
    assert x.std() == pytest.approx(0.5, abs=0.02)


def test_two_steps_are_nearer_the_true_path_than_twice_as_many_of_eulers():
    def error(steps, rule):  # dx/dt = x leads from 1 to e
        return abs(flow_sample(rule(lambda x, t: x), torch.ones(1), steps).item() - math.e)

    assert error(8, adams_bashforth) < error(16, lambda field: field) < error(8, lambda field: field)


def test_two_steps_follow_a_velocity_that_changes_evenly_through_a_long_last_step():
    def arrives(predict_target):  # the velocity is the time
        config = replace(SMALL, two_step=True, keep_brightness=False, flow_steps=50, predict_target=predict_target)
        model = SimpleNamespace(eval=lambda: SimpleNamespace(generator=lambda x, t, _: t[:, None]))
        sampler = Sampler(model, SimpleNamespace(config=config, compute=CPU), None)
        return sampler.flow([torch.ones(1, 1)], torch.zeros(1, 1), 1).item()

    assert [arrives(True), arrives(False)] == pytest.approx([0.5 - 0.5 / 50**2] * 2, abs=1e-6)  # the first is Euler's


def test_the_guidance_terms_of_two_queries_add_up():
    conditions = [torch.tensor([[1.0, 0], [2, 0]]), torch.tensor([[0.0, 10], [0, 20]])]  # each for two samples
    field = guided(lambda _, __, condition: condition + 0.5, conditions, 3)
    assert field(torch.zeros(2, 2), 0).tolist() == [[3.5, 30.5], [6.5, 60.5]]


def test_a_centred_set_learner_ignores_the_order_and_what_the_whole_set_shares():
    learner = woken(replace(SMALL, centre=True, adapter_width=0)).directions
    context = torch.randn(2, 4, 1, 8)
    torch.testing.assert_close(learner(context[:, [2, 0, 3, 1]] + torch.randn(8)), learner(context), atol=1e-4, rtol=0)
    assert not torch.allclose(learner(context.flip(0)), learner(context), atol=1e-2)


def test_wrong_examples_replace_up_to_a_third_of_a_share_of_the_sets_and_nothing_else():
    episodes, images = AttributeEpisodes(toy_table(np.arange(100))), SimpleNamespace(rows=np.array([-1]))
    clean, noisy = (Batches(replace(SMALL, sets=200, max_set_size=7, outliers=x), episodes, images) for x in (0, 0.4))
    for step in range(12):
        counts = [episode.context.count(-1) for episode, _ in noisy.draw(step)]
        size = noisy.set_size(step)
        assert max(counts) == (size // 3 if size > 3 else 0)
        assert np.mean(np.sign(counts)) == pytest.approx(0.4 * (size > 3), abs=0.1)
    assert [(x[2:], seed) for x, seed in noisy.draw(0)] == [(x[2:], seed) for x, seed in clean.draw(0)]


def test_guidance_that_keeps_the_brightness_changes_only_the_pattern():
    def velocity(x, t, condition):  # towards a dark grey picture, or with the condition a middle grey one
        return torch.where(condition.view(-1, 1, 1, 1) > 0, 0, torch.tensor([-0.6, -0.4])) - x

    x = flow_sample(guided_keeping_brightness(velocity, [torch.ones(1, 1)], 3), torch.randn(1, 1, 1, 2), 1)
    assert x.flatten().tolist() == pytest.approx([0.2, -0.2], abs=1e-6)


@pytest.mark.parametrize("steps", [1, 10, 15, 20, 50])
def test_a_generator_that_predicts_the_target_arrives_there(steps):
    model = VICIS(SMALL)
    model.generator.out.bias.data.fill_(0.25)  # its weights are zero, so it always predicts this
    frozen = SimpleNamespace(config=replace(SMALL, flow_steps=steps), compute=CPU)
    x = Sampler(model, frozen, None).flow([torch.randn(2, SMALL.direction_dim)], torch.randn(2, *SMALL.latent_shape), 3)
    torch.testing.assert_close(x, torch.full_like(x, 0.25))


def test_without_muon_weight_decay_shrinks_the_matrices_that_it_would_take():
    model = woken(config := replace(SMALL, muon_lr=0, lr=0.1, weight_decay=0.5))
    before = deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    make_optimizers(model, config, CPU)["adam"].step()
    shares = {"generator.blocks.0.fc1.weight": 0.95, "generator.blocks.0.fc1.bias": 1, "set_learner.slots": 1}
    for name, share in shares.items():
        torch.testing.assert_close(model.state_dict()[name], share * before[name])


def test_directions_count_as_distinct_as_far_as_they_differ():
    assert distinct_directions(torch.eye(4)[torch.tensor([[0, 1, 2, 3], [0, 0, 1, 1], [2, 2, 2, 2]])]).tolist() == [
        4,
        2,
        1,
    ]


def test_the_projection_is_exact_under_bf16():
    model, batch = woken(), random_batch()
    with torch.autocast("cpu", torch.bfloat16):
        directions, low = model.directions(batch["context"]), model.instantiate(batch["context"], batch["query"])
        loss = model(batch)["loss"]
    torch.testing.assert_close(low, project(model.query_map(batch["query"]), directions))
    torch.testing.assert_close(directions @ directions.mT, torch.eye(SMALL.directions).expand(3, -1, -1))
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(model(batch)["loss"].item(), rel=0.01)


def test_muon_steps_along_the_orthogonalised_nesterov_momentum():
    matrix, (first, second) = nn.Parameter(torch.zeros(8, 2)), torch.randn(2, 8, 2)
    muon, steps = Muon([matrix], lr=0.1), []
    for gradient in first, second:
        matrix.grad, before = gradient, matrix.detach().clone()
        muon.step()
        steps.append(before - matrix.detach())
    for step, ahead in zip(steps, [first, second + 0.9 * (second + 0.9 * first)], strict=True):
        left, _, right = torch.linalg.svd(ahead, full_matrices=False)
        lengths = left.T @ step @ right.T / (0.1 * 2)  # the rate, times the root of rows over columns
        torch.testing.assert_close(lengths, lengths.diag().diag(), atol=1e-4, rtol=0)
        assert lengths.diag().min() > 0.65 and lengths.diag().max() < 1.25
    matrix.grad, before = torch.zeros(8, 2), matrix.detach().clone()
    Muon([matrix], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(matrix.detach(), 0.95 * before)


@pytest.mark.parametrize("noisy", [False, True])
def test_batches_drop_a_tenth_of_the_conditions_and_spread_their_times(noisy):
    config = replace(SMALL, sets=100, pairs=100, latent_size=1, noisy_times=noisy, time_shift=1.5)
    batches = Batches(config, AttributeEpisodes(toy_table(np.arange(100))), BLANK)
    batch, levels = batches[0], torch.tensor([0.16, 0.5, 0.84])
    assert 1 - batch["keep"].float().mean() == pytest.approx(0.1, abs=0.01)
    expected = torch.sigmoid(torch.tensor([-2.5, -1.5, -0.5])) if noisy else levels
    torch.testing.assert_close(batch["t"].quantile(levels), expected, atol=0.015, rtol=0)
    assert batch["t"][~batch["keep"]].mean() == pytest.approx(batch["t"].mean().item(), abs=0.03)
    assert batch["noise"].std() == pytest.approx(1, abs=0.02) and not batch["noise"].equal(batches[1]["noise"])
    assert {batches.set_size(step) for step in range(99)} == set(range(2, config.max_set_size + 1))


def test_feature_noise_reaches_context_and_query_but_no_target():
    batch = Batches(replace(SMALL, sets=100, feature_noise=0.5), AttributeEpisodes(toy_table(np.arange(100))), BLANK)[0]
    assert [batch[name].std() for name in ("context", "query", "target")] == pytest.approx([1.5, 1.5, 0], abs=0.06)


def test_the_paper_preset_has_the_papers_size():
    with torch.device("meta"):
        assert sum(p.numel() for p in VICIS(PRESETS["L"]).parameters()) == pytest.approx(765e6, rel=0.01)


def test_muon_evens_out_singular_values_and_the_schedule_rises_holds_and_falls():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(3, 16, 64) * torch.logspace(0, 1, 16)[:, None]))
    assert values.min() > 0.6 and values.max() < 1.25
    config = Config(steps=100, warmup=10, lr_decay=0.5)
    assert [schedule(step, config) for step in (0, 9, 50, 75, 99)] == pytest.approx([0.1, 1, 1, 0.5, 0.02])
    assert schedule(73_999, PRESETS["L"]) == 1


@pytest.mark.parametrize("images", [3, 10])
def test_a_photo_set_varies_over_a_concept_and_each_pair_shares_one_of_its_children(images):
    classes = {leaf: np.arange(images) + images * i for i, leaf in enumerate(TREE.classes)}
    episodes, rng = TreeEpisodes(TREE, classes), random.Random(0)
    for size in [2, 5, 7] * 100:
        _, context, queries, targets = episodes.draw(rng, size, 6)
        paths = [TREE.path(TREE.classes[row // images]) for row in context]
        concept = [nodes[0] for nodes in zip(*paths, strict=False) if len(set(nodes)) == 1][-1]

        def child(row, concept=concept):
            return TREE.instantiation(concept, TREE.classes[row // images])

        assert len(context) == size and len(set(map(child, context))) == min(size, len(TREE.children[concept]))
        assert list(map(child, queries)) == list(map(child, targets))
        assert all(q != t for q, t in zip(queries, targets, strict=True))
        assert not {*context} & {*queries, *targets}


@pytest.mark.parametrize(("hold_out", "concepts"), [("", 4 + 6 + 4), ("colour + shape", 4 + 5 + 4)])
def test_a_toy_set_agrees_on_its_concept_alone_and_never_shows_a_held_out_picture(hold_out, concepts):
    toy, rng, seen = AttributeEpisodes(toy_table(np.flatnonzero(~HELD_OUT)), hold_out), random.Random(0), set()
    assert HELD_OUT.sum() == len(LABELS) // 10
    for size in [2, 5, 7] * 200:
        concept, context, queries, targets = toy.draw(rng, size, 6)
        labels = np.array([LABELS[row] for row in context])
        assert concept == tuple(np.flatnonzero((labels == labels[0]).all(0)))
        assert all(LABELS[q][a] == LABELS[t][a] for q, t in zip(queries, targets, strict=True) for a in concept)
        assert len(context) == size and not HELD_OUT[[*context, *queries, *targets]].any()
        assert not {*context} & {*queries, *targets}
        seen.add(concept)
    assert len(seen) == concepts and ((0, 3) in seen) != bool(hold_out)


@pytest.fixture(scope="module")
def clean():
    return clean_pictures()


def test_the_judge_reads_clean_and_noisy_pictures(clean):
    assert (judge(clean) == LABELS).all()
    noisy = (clean + 0.1 * 255 * torch.randn(clean.shape)).clamp(0, 255).byte()
    assert (judge(noisy) == LABELS).all(1).mean() >= 0.98


def test_the_judge_refuses_blanks_smears_specks_shadows_and_two_objects(clean):
    faint_noise = torch.randint(40, clean.shape, dtype=torch.uint8)
    smeared = F.avg_pool2d(clean.float(), 5, 1, 2).byte()
    two = torch.maximum(clean, clean[torch.arange(3150).roll(630 + 90)].roll(12, -1))
    specked = clean.clone()
    specked[..., ::12, ::12] = 255
    for pictures in 0 * clean, faint_noise, smeared, two, specked, clean // 4:
        assert (judge(pictures) == -1).all()


def test_toy_accuracy_is_strict_and_entropy_covers_the_free_attributes():
    samples = np.array([[0, 1, 2, 3], [0, 1, 5, 3], [0, 4, 2, 3], [0, 4, 5, 3], [-1] * 4])
    assert episode_scores((0,), (0, 1, 2, 3), samples) == pytest.approx(
        {"accuracy": 80, "entropy": 2 * math.log(2) / 3}
    )
    assert episode_scores((0, 1), (0, 1, 2, 3), samples)["accuracy"] == pytest.approx(40)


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
    assert with_intervals(mean_scores, results)["accuracy_ci"] == pytest.approx(1.96 * 50 / 20, rel=0.15)


def test_a_task_of_under_ten_episodes_gets_no_interval():
    episodes = [{"accuracy": 100.0}, {"accuracy": 0.0}] * 5
    assert "accuracy_ci" in with_intervals(mean_scores, {"a": episodes, "b": episodes})
    assert with_intervals(mean_scores, {"a": episodes[:8], "b": episodes[:8]}) == {"accuracy": 50}


def test_the_sentence_under_a_table_says_who_wins():
    def sentence(held_out=20, **controls):
        shares = {"VICIS": 0.8} | {name.replace("_", " "): share for name, share in controls.items()}
        played = {n: {("dog", "pug"): ["pug"] * int(100 * s) + ["van"] * int(100 - 100 * s)} for n, s in shares.items()}
        return verdict(partial(photo_scores, TREE), played, held_out)

    assert "80 per concept against 10" in sentence(wrong_context=0.1) and "does use" in sentence(wrong_context=0.1)
    assert "nothing shows that it uses the set" in sentence(wrong_context=0.75)
    assert "plain feature search" in sentence(wrong_context=0.1, raw_DINOv2_neighbours=0.9)
    assert "too few" in sentence(3, wrong_context=0.1) and "no wrong context" in sentence()
