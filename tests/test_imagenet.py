"""All of ImageNet takes the authors' hierarchy, and the rule of docs/imagenet.md tells whether a run uses its set."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    column,
    copy_of_the_code,
    finish,
    local_server,
    refusal,
    script,
    start,
    steps_done,
    stored,
    torchrun,
    write_pixels,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from experiments.ladder import with_random_sets
from model import VICIS, SetLearner
from nanovicis import distributed
from nanovicis.datasets import concept_tree, hierarchy
from nanovicis.datasets.concept_tree import Tree, from_paths, imagenet_classes
from nanovicis.files import UserError
from nanovicis.presets import PRESETS
from nanovicis.run import LOG_EVERY
from train import Parts, distinct_directions, train, validation_config

NAMES, WNIDS = map(list, zip(*imagenet_classes().items(), strict=True))
TREE = {"animal.n.01": ["fish", "bird"], "fish": NAMES[:3], "bird": NAMES[7:9], "other": NAMES[-2:]}
THEIRS = json.dumps({"direct": TREE}).encode()  # it stands in for the authors' file
CASES = os.environ.get("NANOVICIS_CASES")


@pytest.fixture(scope="module")
def imagenet(home):
    """Three training photos and two for validation, in each of the 1,000 classes."""
    rng = np.random.RandomState(0)
    for wnid in WNIDS:
        for split, count in ("train", 3), ("val", 2):
            (folder := home / "imagenet" / split / wnid).mkdir(parents=True)
            for n in range(count):
                write_pixels(folder / f"{n}.png", rng.randint(256, size=(4, 4, 3)))
    return home / "imagenet"


@pytest.fixture
def flags(paper, imagenet, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").resolve()))
    monkeypatch.setattr(hierarchy, "SHA256", hashlib.sha256(THEIRS).hexdigest())
    return [*paper, "--dataset", "imagenet", "--data", imagenet, "--steps", 2, "--preview", 0]


def halves(classes):
    """In place of WordNet, which needs a download."""
    return from_paths(["all", f"half {WNIDS.index(wnid) % 2}", wnid] for wnid in classes)


def test_it_is_downloaded_once_and_only_its_classes_are_read(flags, monkeypatch, capsys):
    with local_server(THEIRS) as (url, requests):
        monkeypatch.setattr(hierarchy, "URL", url)
        script("train.py", *flags, "--out", "first", "--cache", "cold")
        script("train.py", *flags, "--out", "second")
        assert len(requests) == 1
        Path("torch/hub/nanovicis/extended_v1.json").write_text("damaged")
        script("train.py", *flags, "--out", "third")
    output = capsys.readouterr().out
    assert len(requests) == 2 and output.count("Taking the paper's hierarchy") == 3
    assert "4 concepts over 7 classes" in output and output.count("Leaving out 993 class(es)") == 3
    assert stored("first").tree["fish"] == WNIDS[:3] and stored("third").tree == stored("first").tree
    assert sum(path.stat().st_size for path in Path("cold/stamps").iterdir()) < 200 * 7 * 5


@pytest.mark.parametrize(("contents", "cause"), [(THEIRS + b" ", "other bytes"), (None, "timed out")])
def test_other_bytes_or_no_answer_name_the_way_on_and_that_works(flags, monkeypatch, contents, cause):
    monkeypatch.setattr("nanovicis.download.TIMEOUT", 1)
    with local_server(contents) as (url, _):
        monkeypatch.setattr(hierarchy, "URL", url)
        message = refusal("train.py", *flags)
    assert cause in message and "--hierarchy FILE" in message and not Path("torch").exists()
    Path("mine.json").write_bytes(THEIRS)
    script("train.py", *flags, "--hierarchy", "mine.json")
    assert len(stored("runs/imagenet").tree) == 4


def test_a_subset_and_the_flag_take_wordnet_and_such_a_run_keeps_it(flags, monkeypatch):
    monkeypatch.setattr(hierarchy, "from_wordnet", halves)
    monkeypatch.setattr(hierarchy, "download", lambda *_: pytest.fail("it asked for the authors' tree"))
    assert hierarchy.imagenet_tree(WNIDS[1:]).children == halves(WNIDS[1:]).children
    script("train.py", *flags, "--hierarchy", "wordnet", "--out", "run")
    script("train.py", *flags, "--out", "run", "--resume", "--steps", 3)  # as a run from before this default does
    script("train.py", *flags, "--out", "run", "--resume", "--steps", 4, "--hierarchy", "wordnet")
    script("train.py", *flags, "--init", "run/ckpt.pt", "--out", "tuned")
    assert steps_done("run") == 4 and stored("run").tree == stored("tuned").tree == halves(WNIDS).children


def test_a_model_with_no_tree_as_the_authors_is_scored_on_theirs(home, flags, imagenet, tiny_run, monkeypatch, capsys):
    torch.save(torch.load(tiny_run / "ckpt.pt") | {"dataset": "imagenet", "tree": {}}, "treeless.pt")
    with local_server(THEIRS) as (url, _):
        monkeypatch.setattr(hierarchy, "URL", url)
        script("eval.py", "--ckpt", "treeless.pt", "--data", imagenet, "--judge", home / "judge", "--episodes", 2)
    assert "3 concepts, 10 tasks" in capsys.readouterr().out


def without_extras(url, contents):
    clone = copy_of_the_code(Path("clone"))
    shutil.rmtree(clone / "nanovicis/extras")
    with open(clone / "nanovicis/datasets/hierarchy.py", "a") as file:
        file.write(f"URL = {url!r}\n" + f"SHA256 = {hierarchy.SHA256!r}\n" * (contents == THEIRS))
    return clone


def test_under_two_ranks_one_downloads_it_and_both_hear_of_a_fault(flags):
    with local_server(THEIRS) as (url, requests):
        words = [*torchrun("--nproc_per_node=2"), without_extras(url, THEIRS) / "train.py", *flags]
        finish(start(*words))
    assert len(requests) == 1 and len(stored("runs/imagenet").tree) == 4
    shutil.rmtree("torch")
    process = start(*words, "--out", "offline")  # the server is gone
    assert "--hierarchy FILE" in process.communicate(timeout=120)[0] and process.returncode


@pytest.mark.slow
@pytest.mark.skipif(not CASES, reason="NANOVICIS_CASES is not set")
def test_the_plain_command_trains_and_scores_the_papers_task(home, flags):
    contents = Path(CASES, "hierarchy.json").read_bytes()
    with local_server(contents) as (url, _):
        clone = without_extras(url, contents)
        assert "68 concepts over 647 classes" in finish(start(clone / "train.py", *flags))
    tree = Tree(stored("runs/imagenet").tree)
    assert (len(tree.children), len(tree.classes), len(tree.children["dog.n.01"])) == (68, 647, 118)
    words = [clone / "eval.py", "--ckpt", "runs/imagenet/ckpt.pt", "--judge", home / "judge", "--episodes", 2]
    assert "16 concepts, 622 tasks" in finish(start(*words))


@pytest.mark.slow
def test_wordnet_gives_its_own_tree_for_all_classes():
    tree = hierarchy.given_hierarchy(Path("wordnet"), set(WNIDS), Tree({}), resumes=False)
    assert tree.children == concept_tree.from_wordnet(WNIDS).restrict(WNIDS).children and len(tree.children) == 375


def test_a_resume_refuses_another_tree(monkeypatch):
    monkeypatch.setattr(hierarchy, "from_wordnet", halves)
    with pytest.raises(UserError, match="differs from the resumed run's"):
        hierarchy.given_hierarchy(Path("wordnet"), set(WNIDS[:4]), Tree({"all": WNIDS[:4]}), resumes=True)


def test_nccl_is_told_the_device_of_its_barrier(monkeypatch):
    monkeypatch.setattr(distributed, "WORLD_SIZE", 2)
    monkeypatch.setattr(distributed, "dist", dist := mock.Mock(**{"is_initialized.return_value": False}))
    monkeypatch.setattr(distributed, "all_gather", lambda _: None)
    distributed.init_process_group(torch.device("cuda", 3))
    dist.init_process_group.assert_called_once_with("nccl")
    dist.barrier.assert_called_once_with(device_ids=[3])


@pytest.mark.parametrize("depth", [4, pytest.param(24, marks=pytest.mark.slow)])
def test_the_untrained_set_learner_of_the_paper_has_distinct_directions(depth):
    torch.manual_seed(0)
    with torch.no_grad():
        vectors = SetLearner(replace(PRESETS["L"], set_depth=depth))(torch.randn(2, 2, 256, 1024))
    print(counts := distinct_directions(torch.nn.functional.normalize(vectors, dim=-1)))
    assert counts.min() >= 1.5


def test_validation_takes_under_three_percent_of_the_arithmetic_of_the_papers_run():
    def flops(config):
        """Of a batch's forward pass; the encoder's are taken to be the set learner's, which is of its size."""
        with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model, pairs = VICIS(config), config.sets * config.pairs
            model.set_learner(torch.empty(config.sets, 4, 256, 1024))
            encoder = counter.get_total_flops()
            model.generator(torch.empty(pairs, *config.latent_shape), torch.empty(pairs), torch.empty(pairs, 256))
        return encoder, counter.get_total_flops()

    encoder, forward = flops(PRESETS["L"])
    print(share := 3 * 10 * sum(flops(validation_config(PRESETS["L"]))) / (LOG_EVERY * (encoder + 3 * forward)))
    assert share < 0.03


def uses_its_set(run):
    """The rule of docs/imagenet.md, at each line of the log."""
    return [gain - ci > 0.001 for gain, ci in zip(column(run, "set_gain"), column(run, "set_gain_ci"), strict=True)]


def test_the_rule_passes_a_toy_that_learns_and_fails_one_that_trained_on_random_sets(home, toy_run):
    flags = {"data": home / "toy", "cache": home / "cache", "fit_steps": 300, "steps": 300, "max_set_size": 6}
    flags |= {"sets": 16, "final_score": False, "preview": 0}
    train(**flags, out="true")
    train(**flags, out="random", parts=Parts(episodes=with_random_sets))
    train(**flags | {"steps": 50, "lr": 1e-5, "muon_lr": 1e-5}, out="hardly trained")
    assert all(uses_its_set("true")[2:]) and not any(uses_its_set("random") + uses_its_set("hardly trained"))
