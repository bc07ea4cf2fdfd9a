"""The root is the paper; rank 0 keeps nobody waiting; and a run's outputs are true to its checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    copy_of_the_code,
    finish,
    script,
    start,
    steps_done,
    stored,
    torchrun,
    weights,
    write_goods,
    write_photos,
)

from nanovicis import run
from nanovicis.datasets.concept_tree import imagenet_classes
from nanovicis.distributed import all_gather, on_rank0
from nanovicis.networks.frozen import Frozen

WNIDS = list(imagenet_classes().values())[:4]
# In place of WordNet, which needs a download: two classes under each of two concepts.
WORDNET = f"""
def from_wordnet(classes):
    return from_paths(["all", f"half {{{WNIDS}.index(wnid) // 2}}", wnid] for wnid in classes)
"""


def with_a_small_wordnet():
    clone = copy_of_the_code(Path("clone"))
    with open(clone / "nanovicis/datasets/concept_tree.py", "a") as file:
        file.write(WORDNET)
    write_photos(Path("imagenet/train"), WNIDS), write_photos(Path("imagenet/val"), WNIDS, seed=1)
    return clone


@pytest.mark.parametrize("dataset", ["toy", "imagenet"])
def test_without_extras_both_commands_train_resume_sample_and_score(home, toy, paper, dataset):
    clone = with_a_small_wordnet()
    shutil.rmtree(clone / "nanovicis/extras")
    flags = toy if dataset == "toy" else [*paper, "--dataset", "imagenet", "--data", "imagenet"]
    *context, query = sorted(Path(home / "toy" if dataset == "toy" else "imagenet").rglob("*.png"))[:3]
    commands = [
        ["train.py", *flags, "--out", "run", "--steps", 2],
        ["train.py", *flags, "--out", "run", "--resume"],
        ["sample.py", "--ckpt", "run/ckpt.pt", "--context", *context, "--query", query],
        ["eval.py", "--ckpt", "run/ckpt.pt", "--episodes", 2, "--queries", 4, "--judge", home / "judge"],
    ]
    outputs = [finish(start(clone / name, *words)) for name, *words in commands]
    assert steps_done("run") == 6 and Path("samples/grid.png").exists() and "wrong context" in outputs[-1]


@pytest.mark.parametrize("dataset", ["toy", "imagenet", "folder", "table", "flat"])
def test_each_kind_of_dataset_trains_and_scores_under_two_ranks(toy, tiny, common, dataset):
    clone = with_a_small_wordnet()
    write_goods(Path("goods"))
    retrieval = [*common, "--latent-channels", 4, "--layers", 1]
    flags = {
        "toy": [*toy, "--device", "cpu"],
        "imagenet": [*retrieval, "--dataset", "imagenet", "--data", "imagenet", "--model", "retrieval"],
        "folder": tiny,
        "table": [*retrieval, "--dataset", "table", "--data", "goods", "--table", "goods/goods.csv"],
        "flat": [*retrieval, "--data", "goods"],
    }[dataset]
    words = [clone / "train.py", *flags, "--final-score", "--cache", "cold", "--out", "run"]
    finish(start(*torchrun("--nproc_per_node=2"), *words))
    assert stored("run").concept_prototypes
    assert Path("run/metadata.csv" if dataset == "flat" else "run/scores.json").exists()


def test_even_one_rank_notices_what_would_hang_with_two():
    for talk in lambda: all_gather(1), lambda: on_rank0(int):
        with pytest.raises(AssertionError, match="must not talk"):
            on_rank0(talk)
    assert all_gather(1) == [1]


def test_a_run_saves_once_at_its_end_and_loads_its_start_once(tiny_run, home, monkeypatch):
    calls = []
    for module, name in (torch, "save"), (run, "load_checkpoint"):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, name=name, original=original: calls.append(name) or original(*x))
    script("train.py", "--init", tiny_run / "ckpt.pt", "--cache", home / "cache", "--save-every", 6)
    assert calls == ["load_checkpoint", "save"] and stored("runs/folder").concept_prototypes["names"]


def test_the_command_encodes_its_set_once(home, tiny_run, monkeypatch, capsys):
    counts, original = [], Frozen.encode
    monkeypatch.setattr(Frozen, "encode", lambda self, x: counts.append(len(x)) or original(self, x))
    cats = home / "my photos/train/animal/cat"
    script("sample.py", "--ckpt", tiny_run / "ckpt.pt", "--context", cats, "--query", cats / "0.png")
    assert counts == [6, 1] and "The set is" in capsys.readouterr().out


def test_a_run_that_dies_after_its_last_step_still_gets_its_names(tiny, tiny_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("nanovicis.naming.concept_prototypes", lambda *_: 1 / 0)
        script("train.py", *tiny, "--out", "run", "--save-every", 1)
    script("train.py", *tiny, "--out", "run", "--resume")
    torch.testing.assert_close(weights("run"), weights(tiny_run), atol=0, rtol=0)
    assert stored("run").concept_prototypes["projectors"].equal(stored(tiny_run).concept_prototypes["projectors"])


def test_a_finished_run_without_names_gets_them_from_a_resume(tiny, tiny_run):
    Path("run").mkdir()
    torch.save(torch.load(tiny_run / "ckpt.pt") | {"concepts": {}}, "run/ckpt.pt")
    script("train.py", *tiny, "--out", "run", "--resume")
    assert stored("run").concept_prototypes["projectors"].equal(stored(tiny_run).concept_prototypes["projectors"])


def test_a_new_run_keeps_no_output_of_the_one_before(tiny):
    script("train.py", *tiny, "--out", "run", "--final-score")
    score = Path("run/scores.json").read_text()
    Path("run/ckpt.pt").unlink()
    script("train.py", *tiny, "--out", "run", "--preview", 0, "--seed", 1)
    assert not Path("run/scores.json").exists() and not Path("run/samples.png").exists()
    assert Path("run/scores-0.json").read_text() == score


def test_a_resume_that_trains_nothing_changes_no_setting_and_no_score(common, capsys):
    flags = ["train.py", *common, "--latent-channels", 8, "--out", "run", "--final-score"]
    script(*flags)
    before = {name: Path("run", name).read_bytes() for name in ("ckpt.pt", "config.json", "scores.json", "samples.png")}
    Path("run/scores.json").unlink()
    script(*flags, "--resume", "--pull", 0, "--lr", 0.5)
    assert before == {name: Path("run", name).read_bytes() for name in before}
    assert json.loads(before["config.json"])["settings"]["pull"] and "keeps its settings" in capsys.readouterr().out
