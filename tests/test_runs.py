"""The scripts from end to end, on small networks: nothing is lost, and ranks and breaks leave the result alone."""

import errno
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, finish, free_port, refusal, script, start, torchrun, weights, write_photos
from PIL import Image

import train
from model import VICIS
from nanovicis.checkpoint import load
from sample import Gallery

TRAIN = ROOT / "train.py"
LONG = ["--steps", 60, "--save-every", 1, "--preview", 0]


@pytest.fixture(scope="module")
def unbroken(home, tiny):
    finish(start(TRAIN, *tiny, *LONG, "--out", home / "unbroken"))
    return home / "unbroken"


def steps_done(run):
    return len(load(f"{run}/ckpt.pt")["training"]["losses"]) if Path(run, "ckpt.pt").exists() else 0


def await_step(process, run, step):
    while steps_done(run) < step:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def assert_same_run(run, other):
    """Equal but for the order in which floats were added."""
    torch.testing.assert_close(*(load(f"{r}/ckpt.pt")["training"]["losses"] for r in (run, other)), atol=1e-4, rtol=0)
    torch.testing.assert_close(weights(run), weights(other), atol=3e-3, rtol=0)


def test_a_run_that_is_killed_and_then_stopped_resumes_exactly(tiny, unbroken):
    for number in signal.SIGKILL, signal.SIGINT:
        process = start(TRAIN, *tiny, *LONG, "--out", "run", "--resume")
        await_step(process, "run", steps_done("run") + 3)
        process.send_signal(number)
        output = process.communicate()[0]
    assert f"Stopped and saved run/ckpt.pt at step {steps_done('run')}" in output
    finish(start(TRAIN, *tiny, *LONG, "--out", "run", "--resume"))
    torch.testing.assert_close(weights("run"), weights(unbroken), atol=0, rtol=0)
    logs = [[line.split(",")[:3] for line in Path(r, "log.csv").read_text().splitlines()] for r in ("run", unbroken)]
    assert logs[0] == logs[1] and len(logs[0]) == 3


def test_two_nodes_with_accumulation_and_a_cold_cache_train_as_one_process(tiny, tiny_run):
    port, flags = free_port(), [TRAIN, *tiny, "--out", "run", "--cache", "cold", "--micro-sets", 2]
    for node in [start(*torchrun("--nnodes=2", f"--node_rank={rank}", port=port), *flags) for rank in (0, 1)]:
        finish(node)
    assert_same_run("run", tiny_run)


def test_after_a_rank_dies_one_process_continues_the_same_run(tiny, unbroken):
    Path("rank.sh").write_text('echo $$ > pid$RANK; exec "$@"')
    launch = [*torchrun("--nproc_per_node=2", "--no-python"), "sh", "rank.sh", sys.executable]
    process = start(*launch, TRAIN, *tiny, *LONG, "--out", "run")
    await_step(process, "run", 3)
    os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
    process.communicate(timeout=120)
    assert process.returncode and steps_done("run") < 60
    script("train.py", *tiny, *LONG, "--out", "run", "--resume")
    assert_same_run("run", unbroken)


def test_gradients_are_exchanged_once_a_step():
    Path("count.py").write_text(f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import torch, train
from nanovicis import runtime
from test_vicis import SMALL, random_batch, woken
from experiments.bench import RandomFrozen
device, calls = runtime.pick_device("cpu"), []
objective = train.make_objective(woken(), RandomFrozen(SMALL.__class__(encoder="toy"), device), False, False)
def count(_, bucket):
    calls.append(bucket.is_last())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
objective.register_comm_hook(None, count)
train.train_step(objective, [], [random_batch() for _ in range(3)], 18, device)
assert sum(calls) == 1, calls
torch.distributed.destroy_process_group()
""")
    finish(start(*torchrun("--nproc_per_node=2"), "count.py"))


def test_spawned_workers_and_recomputation_leave_the_result_alone(tiny, tiny_run):
    spawn = "import multiprocessing as m, runpy, sys; m.set_start_method('spawn'); sys.argv.pop(0); "
    spawn += f"sys.path.insert(0, {str(ROOT)!r}); runpy.run_path(sys.argv[0], run_name='__main__')"
    finish(start("-c", spawn, TRAIN, *tiny, "--out", "run", "--workers", 1, "--recompute"))
    assert_same_run("run", tiny_run)


def test_patch_tokens_train_and_sample(tiny):
    script("train.py", *tiny, "--patch-tokens", "--out", "run")
    assert steps_done("run") == 6 and Path("run/samples.png").exists()


@pytest.mark.parametrize("fault", ["disk", "loss", "memory"])
def test_a_failing_run_says_why_and_keeps_its_checkpoint(tiny, tiny_run, monkeypatch, fault):
    def fail(error):
        def raising(*_):
            raise error

        return raising

    shutil.copytree(tiny_run, "run")
    loss = VICIS.loss
    target, name, broken, cause = {
        "disk": (os, "fsync", fail(OSError(errno.ENOSPC, "No space left")), "free some disk space"),
        "loss": (VICIS, "loss", lambda *inputs: loss(*inputs) * torch.nan, "not finite"),
        "memory": (VICIS, "loss", lambda *_: torch.empty(2**60, dtype=torch.uint8), "--micro-sets"),
    }[fault]
    monkeypatch.setattr(target, name, broken)
    assert cause in refusal("train.py", *tiny, "--out", "run", "--resume", "--steps", 8)
    assert Path("run/ckpt.pt").read_bytes() == (tiny_run / "ckpt.pt").read_bytes()
    assert not list(Path("run").glob("*.tmp"))


def test_a_run_is_not_overwritten_or_resumed_with_other_settings(tiny, tiny_run):
    assert "--resume" in refusal("train.py", *tiny, "--out", tiny_run)
    assert "--lr 0.003 (not 0.1)" in refusal("train.py", *tiny, "--out", tiny_run, "--resume", "--lr", 0.1)
    other = write_photos(Path("other"), count=7)
    assert "not the resumed run's" in refusal("train.py", *tiny, "--out", tiny_run, "--resume", "--data", other)


def test_hopeless_data_is_explained(tiny):
    assert "missing is not a folder" in refusal("train.py", *tiny, "--data", "missing")
    assert "make_shapes" in refusal("train.py", "--dataset", "toy")
    assert "--dataset folder" in refusal("train.py", "--data", write_photos(Path("mine")))
    assert "animal/cat" in refusal("train.py", *tiny, "--data", write_photos(Path("flat"), ["a", "b", "c"]))
    (write_photos(Path("photos")) / "animal/fox").mkdir()
    assert "animal/fox is empty" in refusal("train.py", *tiny, "--data", "photos")
    assert "make it above zero" in refusal("train.py", *tiny, "--sets", 0)
    assert "Cannot download" in refusal("train.py", *tiny, "--encoder", "not a name")


def test_unreadable_files_and_small_classes_are_reported_once_and_left_out(home, tiny, capsys):
    root = shutil.copytree(home / "my photos", Path("photos"))
    (root / "train/animal/cat/broken.jpg").write_text("<html>")
    write_photos(root / "train", ["animal/yeti"], count=1)
    script("train.py", *tiny, "--data", root, "--out", "run")
    output = capsys.readouterr().out
    assert output.count("broken.jpg") == 1 and output.count("animal/yeti") == 1 and steps_done("run") == 6


def test_a_checkpoint_cannot_run_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"format": 1, "kind": "VICIS", "config": Trap()}, "trap.pt")
    assert "trap.pt is damaged" in refusal("eval.py", "--ckpt", "trap.pt") and not Path("ran").exists()


def test_an_export_is_small_private_and_fine_tunes(home, tiny_run):
    script("export.py", "--ckpt", tiny_run / "ckpt.pt", "--out", "small.pt")
    assert Path("small.pt").stat().st_size < 0.6 * (tiny_run / "ckpt.pt").stat().st_size
    assert "my photos" not in load("small.pt")["data"]
    assert "pass --data" in refusal("eval.py", "--ckpt", "small.pt")
    data = write_photos(Path("other"), ["a/x", "a/y", "b/x", "b/y"])
    still = ["--lr", 1e-9, "--muon-lr", 0, "--steps", 1]
    script("train.py", "--dataset", "folder", "--data", data, "--init", "small.pt", "--out", "run", *still)
    torch.testing.assert_close(weights("run"), weights(tiny_run))
    assert "a" in load("run/ckpt.pt")["tree"]


@pytest.mark.parametrize("run", ["toy_run", "tiny_run"])
def test_sampling_is_seeded_takes_any_size_and_spares_other_files(home, request, run):
    photos = home / "my photos/val/animal"
    flags = ["--ckpt", request.getfixturevalue(run) / "ckpt.pt", "--context", photos / "dog", "--samples", 2]
    flags += ["--query", photos / "cat/0.png"]
    for out, seed in ("a", 0), ("b", 1), ("b", 0), ("c", 1):
        script("sample.py", *flags, "--out", out, "--seed", seed)
    assert Path("a/1.png").read_bytes() == Path("b/1.png").read_bytes() != Path("c/1.png").read_bytes()
    script("sample.py", *flags, "--out", "a", "--samples", 1)
    assert sorted(os.listdir("a")) == ["0.png", "grid.png"]
    assert "would overwrite" in refusal("sample.py", *flags, "--out", write_photos(Path(), ["mine"]) / "mine")


def test_retrieval_returns_photos_of_the_gallery_but_never_an_input(home, retrieval_run):
    photos = home / "my photos/val"
    flags = [
        "--ckpt",
        retrieval_run / "ckpt.pt",
        "--context",
        photos / "animal/dog",
        "--query",
        photos / "animal/cat/0.png",
    ]
    assert "--gallery" in refusal("sample.py", *flags)
    Path("gallery").mkdir()
    shutil.copy(photos / "animal/cat/0.png", "gallery/copy of the query.png")
    Image.new("RGB", (9, 9), "red").save("gallery/red.png")
    script("sample.py", *flags, "--gallery", "gallery")
    assert {Image.open(f"samples/{i}.png").getpixel((4, 4)) for i in range(8)} == {(255, 0, 0)}


def test_retrieval_prefers_a_close_second_to_a_repeat_but_not_a_far_one():
    features = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]])
    images = SimpleNamespace(rows=np.arange(3), features=features)
    gallery = Gallery(images, SimpleNamespace(autoencoder=torch.nn.Identity()))
    assert gallery.nearest(features[[0] * 4], [[]] * 4) == [0, 0, 0, 0]
    assert gallery.nearest(features[[0] * 4], [[]] * 4, repeat_cost=0.2) == [0, 1, 0, 1]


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


def test_every_option_of_the_papers_tables_reaches_the_episodes(home, tiny_run, capsys):
    other = write_photos(Path("sketches"), count=2, seed=2)
    flags = ["--ckpt", tiny_run / "ckpt.pt", "--set-size", 3, "--noise", 1, "--subtree", "animal"]
    script("eval.py", *flags, "--context-data", other, "--query-data", other)
    output = capsys.readouterr().out
    assert "2 concepts, 5 tasks x 2 episodes, sets of 3 with 1 random" in output
    assert "names the class of 100.0% of the real queries" in output


def test_predictions_are_scored_from_the_command_line():
    Path("tree.json").write_text('{"animal": ["cat", "dog"]}')
    Path("p.csv").write_text("concept,query,predicted\nanimal,cat,cat\nanimal,dog,dog\nanimal,dog,\n")
    script("eval.py", "--predictions", "p.csv", "--hierarchy", "tree.json", "--json", "out.json")
    assert json.loads(Path("out.json").read_text())["per_concept"] == 75


def test_the_notebook_lines_of_the_readme(home, toy_run):
    Path("runs").mkdir()
    Path("runs/toy").symlink_to(toy_run)
    Path("data").mkdir()
    Path("data/toy").symlink_to(home / "toy")
    lines, names = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1], {}
    exec(lines, names)
    assert [picture.size for picture in names["pictures"]] == [(36, 36)] * 8
    assert names["coordinates"].shape == (1, 8)
    assert (names["vicis"].coordinates(names["context"], names["query"]) == names["coordinates"]).all()


def test_help_explains_every_flag_with_its_default():
    for action in train.training_flags("")._actions[1:]:
        assert action.default is not None or "(" in action.help, action.dest
