"""eval.py: its episodes, its judges, and which photos count as held out."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, finish, refusal, scores, script, start, torchrun, training, write_photos

from eval import Trials, open_model
from nanovicis.checkpoint import load
from nanovicis.flags import eval_flags
from nanovicis.folders import list_images, list_split
from nanovicis.judges import LinearJudge


def test_the_context_steers_retrieval_and_two_ranks_score_as_one(home, retrieval_run):
    flags = ["--ckpt", retrieval_run / "ckpt.pt", "--cache", home / "cache", "--episodes", 30, "--device", "cpu"]
    script("eval.py", *flags, "--json", "one.json")
    finish(start(*torchrun("--nproc_per_node=2"), ROOT / "eval.py", *flags, "--json", "two.json"))
    one, two = (json.loads(Path(name).read_text())["rows"] for name in ("one.json", "two.json"))
    assert one == two
    assert one["VICIS, retrieval"]["per_concept"] > one["random query"]["per_concept"] + 30
    assert one["VICIS, retrieval"]["per_concept"] > one["wrong context"]["per_concept"] + 15


def test_the_smallest_classes_leave_retrieval_a_right_answer(home, retrieval_run):
    write_photos(Path("few/val"), count=2, seed=3)
    script("eval.py", "--ckpt", retrieval_run / "ckpt.pt", "--data", "few", "--json", "out.json")
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert rows["raw DINOv2 neighbours"]["per_concept"] == 100  # the stand-in classes lie far apart


def test_predictions_are_scored_from_the_command_line():
    Path("tree.json").write_text('{"animal": ["cat", "dog"]}')
    Path("p.csv").write_text("concept,query,predicted\nanimal,cat,cat\nanimal,dog,dog\nanimal,dog,\n")
    script("eval.py", "--predictions", "p.csv", "--hierarchy", "tree.json", "--json", "out.json")
    assert json.loads(Path("out.json").read_text())["per_concept"] == 75


def test_a_drawing_model_beats_its_control_under_the_linear_judge(learned_run):
    table = scores(learned_run / "ckpt.pt")
    assert table["per_concept"] > 85 > 60 > table["rows"]["wrong context"]["per_concept"]
    assert "fitted on the training photos" in table["title"] and "100.0% of the real queries" in table["notes"][0]
    assert table["notes"][1].endswith("so it does use the set.")


def test_no_photo_votes_for_itself_when_the_judge_has_no_others():
    features = torch.randn(40, 300, generator=torch.Generator().manual_seed(0))  # nothing to learn, room to memorise
    frozen = SimpleNamespace(features=lambda _: features, encoder=SimpleNamespace(size=1))
    images = SimpleNamespace(classes={"a": np.arange(20), "b": np.arange(20, 40)}, features=features.__getitem__)
    images.files = SimpleNamespace(digests=np.arange(40))
    judge, pictures, truth = LinearJudge(frozen, images, ""), torch.zeros(40, 3, 1, 1).byte(), np.repeat(["a", "b"], 20)
    assert (judge(pictures) == truth).mean() > 0.85 > 0.65 > (judge(pictures, range(40)) == truth).mean()


def test_every_option_of_the_papers_tables_reaches_the_episodes(tiny_run):
    def trials(*flags):
        args = eval_flags("").parse_args(map(str, ["--ckpt", tiny_run / "ckpt.pt", "--episodes", 20, *flags]))
        return Trials(*open_model(args)[1:], args)

    clean, noisy = trials("--set-size", 3).draw(), trials("--set-size", 3, "--noise", 2).draw()
    changed = [
        sum(a != b for a, b in zip(x.context, y.context, strict=True)) for x, y in zip(clean, noisy, strict=True)
    ]
    assert max(changed) == 2 and np.mean(changed) > 1.9 and {len(trial.context) for trial in noisy} == {3}
    assert [trial.query for trial in clean] == [trial.query for trial in noisy]
    other = write_photos(Path("sketches"), count=2, seed=2)
    elsewhere = trials("--subtree", "animal", "--context-data", other, "--query-data", other)
    assert {trial.task[0] for trial in elsewhere.draw()} == {"animal", "animal/dog"}
    assert elsewhere.context.files.root == elsewhere.queries.files.root == other


@pytest.fixture
def train(common):
    return partial(script, "train.py", *common, "--latent-channels", 8, "--data", "photos", "--out", "run")


def held_out(*flags):
    return int(scores("run/ckpt.pt", *flags)["title"].split()[0])


@pytest.mark.parametrize(("count", "fifth"), [(16, 3), (30, 6)])
def test_a_real_fifth_of_each_class_is_held_out_and_the_run_ends_with_its_score(train, capsys, count, fifth):
    write_photos(Path("photos"), count=count)
    train("--final-score")
    output = capsys.readouterr().out
    assert f"{5 * (count - fifth)} images train and {5 * fifth} are held out" in output and "wrong context" in output
    assert {len(digests) for digests in load("run/ckpt.pt")["photos"].values()} == {count - fifth}
    assert ("too few to tell" in output) == (fifth < 5)


def test_a_photo_that_was_trained_on_is_never_held_out_whatever_it_is_called(train):
    for path in list(write_photos(Path("photos"), count=10).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    train()
    assert held_out() == 10
    for number, path in enumerate(list(Path("photos").rglob("*.png"))):
        path.rename(path.with_stem(f"renamed {number}"))
    assert held_out() == 10
    assert held_out("--data", write_photos(Path("new"), count=7, seed=5)) == 35
    train("--init", shutil.move("run/ckpt.pt", "first.pt"), "--data", "new")
    assert held_out("--data", "photos") == 10  # a fine-tuned model remembers the first run's photos too


def test_without_its_val_folder_a_model_is_not_scored_on_training_photos(home, train):
    shutil.copytree(home / "my photos", "photos")
    shutil.copy("photos/train/animal/cat/0.png", "photos/val/animal/cat/leak.png")
    train()
    assert held_out() == 60
    shutil.rmtree("photos/val")
    assert "trained on every photo in" in refusal("eval.py", "--ckpt", "run/ckpt.pt")


def test_a_class_outside_the_tree_is_named_and_neither_counted_nor_retrieved(home, train, capsys):
    shutil.copytree(home / "my photos", "photos")
    Path("photos/val/animal/cat").rename("photos/val/animal/Katze")
    write_photos(Path("photos/train"), ["vehicle/van"], count=2, seed=7)
    train()
    output = capsys.readouterr().out
    assert "not in the tree: animal/Katze" in output and "30 images train and 48 are held out" in output
    assert held_out() == 48


def test_our_outputs_inside_the_data_folder_are_no_data(train):
    before = list(list_images(write_photos(Path("photos"), count=10)))
    train("--out", "photos/runs/one", "--cache", "photos/cache")
    flags = ["--ckpt", "photos/runs/one/ckpt.pt", "--context", *before[:2], "--query", before[2], "--gallery", "photos"]
    for out in "photos/results", "photos/animal/cat/results":
        script("sample.py", *flags, "--out", out)
    script("eval.py", *flags[:2], "--json", "photos/scores/one.json")
    assert list(list_images(Path("photos"))) == before == list(list_split(Path("photos"), "train", True))


def test_a_table_replaces_only_a_table(tiny_run):
    Path("tree.json").write_text('{"a": ["b", "c"]}')
    for path in Path(shutil.copy(tiny_run / "ckpt.pt", "best.pt")), Path("tree.json"):
        before = path.read_bytes()
        assert f"would overwrite {path}" in refusal("eval.py", "--ckpt", tiny_run / "ckpt.pt", "--json", path)
        assert path.read_bytes() == before


def test_a_val_folder_that_cannot_be_used_does_not_stop_training(train, capsys):
    write_photos(Path("photos/train"))
    write_photos(Path("photos"), ["val"], seed=1)
    train("--final-score")
    assert "cannot tell how well it does" in capsys.readouterr().out and len(training("run")["losses"]) == 6
