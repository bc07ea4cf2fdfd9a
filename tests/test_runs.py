"""The scripts from end to end, on small networks: nothing is lost, and ranks and breaks leave the result alone."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    POSIX,
    ROOT,
    column,
    finish,
    free_port,
    losses,
    refusal,
    script,
    start,
    steps_done,
    torchrun,
    training,
    weights,
    with_the_exercise,
    write_photos,
)
from PIL import Image

from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from nanovicis.distributed import prefetch
from nanovicis.files import UserError
from nanovicis.hardware import should_compile
from nanovicis.presets import PRESETS
from sample import Sampler
from train import train

TRAIN = ROOT / "train.py"
LONG = ["--steps", 60, "--save-every", 1, "--preview", 0]


@pytest.fixture(scope="module")
def unbroken(home, tiny):
    finish(start(TRAIN, *tiny, *LONG, "--out", home / "unbroken"))
    return home / "unbroken"


def await_step(process, run, step):
    while steps_done(run) < step:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def assert_same_run(run, other):
    """Equal but for the order in which floats were added."""
    torch.testing.assert_close(*(losses(r) for r in (run, other)), atol=1e-4, rtol=0)
    one, two = (
        torch.cat([s["exp_avg"].flatten() for s in training(r).state["adam"]["state"].values()]) for r in (run, other)
    )
    assert (one - two).norm() < 0.02 * one.norm()  # Adam's mean of the latest gradients


@POSIX
def test_a_run_that_is_killed_and_then_stopped_resumes_exactly(tiny, unbroken):
    for number in signal.SIGKILL, signal.SIGINT:
        process = start(TRAIN, *tiny, *LONG, "--out", "run", "--resume")
        await_step(process, "run", steps_done("run") + 3)
        process.send_signal(number)
        output = process.communicate()[0]
    assert f"Stopped and saved run/ckpt.pt at step {steps_done('run')}" in output
    finish(start(TRAIN, *tiny, *LONG, "--out", "run", "--resume"))
    torch.testing.assert_close(weights("run"), weights(unbroken), atol=0, rtol=0)
    logs = [
        [(*line.split(",")[:3], *line.split(",")[6:]) for line in Path(r, "log.csv").read_text().splitlines()]
        for r in ("run", unbroken)
    ]
    assert logs[0] == logs[1] and len(logs[0]) == 3


def test_two_nodes_with_accumulation_and_a_cold_cache_train_as_one_process(tiny, tiny_run):
    port, flags = free_port(), [TRAIN, *tiny, "--out", "run", "--cache", "cold", "--micro-sets", 2]
    for node in [start(*torchrun("--nnodes=2", f"--node_rank={rank}", port=port), *flags) for rank in (0, 1)]:
        finish(node)
    assert_same_run("run", tiny_run)


def test_two_ranks_and_micro_batches_give_the_gradient_of_one_process(tiny, tiny_run):
    """It is taken before clipping and Adam, which would both hide a wrong scale."""
    Path("spy.py").write_text(f"""
import os, runpy, sys, torch
sys.path.insert(0, {str(ROOT)!r})
def spy(parameters, *limits, clip=torch.nn.utils.clip_grad_norm_):
    parameters = list(parameters)
    name = "{{}} of {{}}.pt".format(os.environ.get("RANK", 0), os.environ.get("WORLD_SIZE", 1))
    torch.save(torch.cat([parameter.grad.flatten() for parameter in parameters]), name)
    return clip(parameters, *limits)
torch.nn.utils.clip_grad_norm_ = spy
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
""")
    flags = ["spy.py", *tiny, "--init", tiny_run / "ckpt.pt", "--steps", 1]
    finish(start(*flags, "--out", "one"))
    finish(start(*torchrun("--nproc_per_node=2"), *flags, "--out", "two", "--micro-sets", 2))
    alone = torch.load("0 of 1.pt")
    for rank in 0, 1:
        assert (torch.load(f"{rank} of 2.pt") - alone).norm() < 1e-4 * alone.norm()


@POSIX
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


def test_there_is_one_all_reduce_a_step_and_the_group_ends_before_python():
    Path("count.py").write_text(f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import torch, train, types, weakref
from dataclasses import replace
from nanovicis import cli, distributed, hardware
from test_vicis import SMALL, random_batch, woken
compute, calls = hardware.pick_compute(hardware.Hardware("cpu")), []
distributed.init_process_group(compute.device)
config = replace(SMALL, micro_sets=1)
frozen = types.SimpleNamespace(context_tokens=lambda x: x, compute=compute, device=compute.device, config=config)
ddp = train.DistributedDataParallel(model := woken(), gradient_as_bucket_view=True)
def count(_, bucket):
    calls.append(bucket.is_last())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
ddp.register_comm_hook(None, count)
group = weakref.ref(distributed.patient_group())
cli.run_script(lambda: train.train_step(ddp, frozen, train.make_optimizers(model, config, compute), random_batch(), 0))
assert all(p.grad is not None and not p.grad.any() for p in model.parameters()), "the buckets' views are dropped"
assert sum(calls) == 1, calls
assert group() is None, "its threads can abort the exit"
""")
    finish(start(*torchrun("--nproc_per_node=2"), "count.py"))


def test_workers_micro_batches_recomputation_and_cached_patches_leave_the_result_alone(paper):
    script("train.py", *paper, "--out", "plain")
    script("train.py", *paper, "--out", "run", "--workers", 2, "--micro-sets", 1, "--recompute", "--cache-patches")
    assert_same_run("run", "plain")


def test_the_toy_resumes_exactly_with_its_fitted_autoencoder_and_muon(toy, monkeypatch):
    script("train.py", *toy, "--out", "unbroken")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        descend = torch.nn.utils.clip_grad_norm_

        def interrupted(*inputs):
            if Path("run/log.csv").exists():  # the fit is over
                signal.raise_signal(signal.SIGTERM)
            return descend(*inputs)

        patch.setattr(torch.nn.utils, "clip_grad_norm_", interrupted)
        script("train.py", *toy, "--out", "run")
    assert steps_done("run") == 1 and set(training("run").state) == {"model", "adam", "muon"}
    script("train.py", *toy, "--out", "run", "--resume")
    torch.testing.assert_close(weights("run"), weights("unbroken"), atol=0, rtol=0)


@POSIX
def test_one_run_owns_a_folder_and_a_second_ctrl_c_ends_a_stuck_one(tiny):
    stuck = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import model, runpy, time; sys.argv.pop(0)\n"
    stuck += "model.VICIS.train = lambda self, on=True: on and (print('stuck', flush=True) or time.sleep(99)) or self\n"
    process = start("-c", stuck + "runpy.run_path(sys.argv[0], run_name='__main__')", TRAIN, *tiny, "--out", "run")
    assert any("stuck" in line for line in process.stdout)
    assert "another run is using it" in refusal("train.py", *tiny, "--out", "run")
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
    assert process.returncode == -signal.SIGINT
    script("train.py", *tiny, "--out", "run")  # no lock and no checkpoint of step 0 stands in the way
    assert steps_done("run") == 6


def test_the_loader_keeps_its_order_and_passes_faults_on():
    assert list(prefetch(str, range(3, 8), 2, ahead=2)) == list("34567")
    with pytest.raises(ZeroDivisionError):
        list(prefetch(lambda step: 1 / (step - 2), range(9), 2, ahead=2))


def test_training_on_keeps_the_finished_model(tiny, tiny_run):
    shutil.copytree(tiny_run, "run")
    script("train.py", *tiny, "--out", "run", "--resume", "--steps", 8)
    assert Path("run/ckpt-6.pt").read_bytes() == (tiny_run / "ckpt.pt").read_bytes() and steps_done("run") == 8


def test_the_advice_to_lower_the_rate_can_be_followed(tiny, tiny_run):
    shutil.copytree(tiny_run, "run")
    flags = [*tiny, "--out", "run", "--resume", "--steps", 12]
    assert "lower --lr" in refusal("train.py", *flags, "--lr", 1e30)
    script("train.py", *flags, "--lr", 1e-9, "--muon-lr", 1e-9)
    torch.testing.assert_close(weights("run"), weights(tiny_run))


def test_a_resume_outlives_renamed_added_and_deleted_files_that_it_does_not_need(home, tiny, tiny_run):
    root = shutil.copytree(home / "my photos", Path("photos"))
    (root / "train/animal/cat/broken.jpg").write_text("<html>")
    script("train.py", *tiny, "--data", root, "--out", "run", "--steps", 3, "--lr-decay", 0)
    (root / "train/animal/cat/broken.jpg").unlink()
    (root / "train/animal/cat/0.png").rename(root / "train/animal/cat/z.png")
    Image.new("RGB", (9, 9)).save(root / "train/animal/cat/new.png")
    script("train.py", *tiny, "--data", root, "--out", "run", "--resume")
    script("train.py", *tiny, "--out", "unbroken", "--lr-decay", 0)
    assert_same_run("run", "unbroken")


def test_a_preview_shows_held_out_photos_and_its_fault_ends_nothing(tiny, monkeypatch, capsys):
    def grid(_, rows):
        shown.extend(path for _, context, query, _ in rows for path in [*context, query])
        raise UserError("A photo is gone.")

    shown = []
    monkeypatch.setattr(Sampler, "grid", grid)
    script("train.py", *tiny, "--out", "run", "--save-every", 3)
    assert shown and all("val" in path.parts for path in shown)
    assert steps_done("run") == 6 and capsys.readouterr().out.count("Going on without a new samples.png") == 2


def test_the_held_out_loss_has_fixed_noise_and_falls_as_the_model_learns(tiny, learned_run):
    script("train.py", *tiny, "--out", "still", "--steps", 51, "--lr", 1e-12, "--muon-lr", 0)
    assert column("still", "held_out_loss")[0] == column("still", "held_out_loss")[1]
    assert column(learned_run, "held_out_loss")[-1] < 0.8 * column(learned_run, "held_out_loss")[0]


def test_without_a_compiler_the_default_goes_on_and_the_flag_is_refused(tiny, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda *_: lambda _: 1 / 0)
    assert "torch.compile does not work here" in refusal("train.py", *tiny, "--compile")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    card = torch.device("cuda")
    assert not should_compile(None, 1024, card) and "eager mode" in capsys.readouterr().out
    monkeypatch.setattr(torch, "compile", lambda *_: lambda _: None)
    assert [name for name, config in PRESETS.items() if should_compile(None, config.width, card)] == ["small", "B", "L"]


def test_a_dataset_is_added_as_the_docs_say(common):
    clone = with_the_exercise("A dataset", "data.py")
    Path("pets").mkdir()
    for path in write_photos(Path("photos"), ["cat_tabby", "cat_manx", "dog_pug", "dog_husky"], 10).glob("*/*"):
        path.rename(f"pets/{path.parent.name}_{path.name}")
    finish(start(clone / "train.py", *common, "--dataset", "pets", "--data", "pets", "--latent-channels", 8))
    assert "8 held-out photos, 3 concepts" in finish(start(clone / "eval.py", "--ckpt", "runs/pets/ckpt.pt"))


@pytest.mark.parametrize("fault", ["disk", "loss", "memory"])
def test_a_failing_run_says_why_and_keeps_its_checkpoint(tiny, tiny_run, monkeypatch, fault):
    def fail(error):
        def raising(*_):
            raise error

        return raising

    shutil.copytree(tiny_run, "run")
    forward = VICIS.forward
    target, name, broken, cause = {
        "disk": (os, "fsync", fail(OSError(errno.ENOSPC, "No space left")), "No space left"),
        "loss": (VICIS, "forward", lambda *x: {"loss": forward(*x)["loss"] * torch.nan}, "not finite"),
        "memory": (VICIS, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8), "--micro-sets"),
    }[fault]
    monkeypatch.setattr(target, name, broken)
    assert cause in refusal("train.py", *tiny, "--out", "run", "--resume", "--steps", 8)
    assert Path("run/ckpt.pt").read_bytes() == (tiny_run / "ckpt.pt").read_bytes()
    assert not list(Path("run").glob(".*.tmp"))


def test_a_run_is_not_overwritten_or_resumed_with_other_settings(tiny, tiny_run):
    assert "--resume" in refusal("train.py", *tiny, "--out", tiny_run)
    assert "--pairs 2 (not 3)" in refusal("train.py", *tiny, "--out", tiny_run, "--resume", "--pairs", 3)
    assert "--width 32 (not 64)" in refusal("train.py", *tiny, "--init", tiny_run / "ckpt.pt", "--width", 64)
    other = write_photos(Path("other"), count=5)
    assert "of the photos that the resumed run trains on" in refusal(
        "train.py", *tiny, "--out", tiny_run, "--resume", "--data", other
    )


def test_hopeless_data_is_explained(tiny):
    assert "missing is not a folder" in refusal("train.py", *tiny, "--data", "missing")
    assert "make_shapes" in refusal("train.py", "--dataset", "toy")
    assert "--dataset photos" in refusal("train.py", "--data", write_photos(Path("mine")))
    assert "--sets is 0: make it at least 1" in refusal("train.py", *tiny, "--sets", 0)
    assert "Cannot download" in refusal("train.py", *tiny, "--encoder", "not a name")


def test_unreadable_files_and_small_classes_are_reported_once_and_left_out(home, tiny, capsys):
    root = shutil.copytree(home / "my photos", Path("photos"))
    (root / "train/animal/cat/broken.jpg").write_text("<html>")
    write_photos(root / "train", ["animal/yeti"], count=1)
    script("train.py", *tiny, "--data", root, "--out", "run")
    output = capsys.readouterr().out
    assert output.count("broken.jpg") == 1 and output.count("animal/yeti") == 1 and steps_done("run") == 6


def test_an_export_is_small_private_and_fine_tunes(home, tiny_run, capsys):
    script("export.py", "--ckpt", tiny_run / "ckpt.pt", "--out", "small.pt")
    assert b"animal/dog/pug" in Path("small.pt").read_bytes() and "those of your folders" in capsys.readouterr().out
    assert Path("small.pt").stat().st_size < 0.6 * (tiny_run / "ckpt.pt").stat().st_size
    assert "my photos" not in load_checkpoint("small.pt").data
    assert "pass --data" in refusal("eval.py", "--ckpt", "small.pt")
    data = write_photos(Path("other"), ["a/w", "a/x", "b/y", "b/z"])
    still = ["--lr", 1e-9, "--muon-lr", 0, "--steps", 1]
    script("train.py", "--dataset", "folder", "--data", data, "--init", "small.pt", "--out", "run", *still)
    torch.testing.assert_close(weights("run"), weights(tiny_run))
    assert "a" in load_checkpoint("run/ckpt.pt").tree


def test_a_fine_tune_on_its_own_folder_keeps_a_hierarchy_and_follows_folders(home, common):
    photos = shutil.copytree(home / "my photos/train", Path("photos"))
    given = {"all": ["odd", "even"], "odd": CLASSES[1::2], "even": CLASSES[::2]}
    Path("tree.json").write_text(json.dumps(given))
    flags = [*common, "--data", photos, "--latent-channels", 4, "--steps", 1]
    script("train.py", *flags, "--hierarchy", "tree.json", "--out", "given")
    script("train.py", *flags, "--out", "own")
    write_photos(photos, ["vehicle/van"], seed=2)
    for name in "given", "own":
        script("train.py", "--init", f"{name}/ckpt.pt", "--out", f"{name} tuned", "--cache", home / "cache")
    assert load_checkpoint("given tuned/ckpt.pt").tree == {name: sorted(children) for name, children in given.items()}
    assert "vehicle/van" in load_checkpoint("own tuned/ckpt.pt").tree["vehicle"]


def test_from_python_it_takes_the_flags_and_gives_a_sampler(home, toy_run):
    torch.set_num_threads(3)
    sampler = train(init=toy_run / "ckpt.pt", cache=home / "cache", steps=np.int64(2), out="run", preview=0)
    assert torch.get_num_threads() == 3  # the toy trains on two
    *context, query = sorted((home / "toy").glob("*.png"))[:3]
    assert steps_done("run") == 2 and sampler.generate(context, query) == Sampler.load("run/ckpt.pt").generate(
        context, query
    )
    with pytest.raises(TypeError, match="no flag stpes"):
        train(stpes=2)


def test_the_large_presets_refuse_a_cpu_that_was_not_asked_for(paper, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for preset in "B", "L":
        assert "torch sees none" in refusal(
            "train.py", *paper, "--model", preset, "--device", "auto", "--cache", "cold"
        )
        assert f"Preset {preset} on 1 x cpu" in capsys.readouterr().out and not Path("cold").exists()


def test_a_build_without_torch_distributed_trains_and_scores(tiny, monkeypatch):
    for name in "is_initialized", "init_process_group", "all_gather_object", "broadcast_object_list", "all_reduce":
        monkeypatch.delattr(torch.distributed, name)
    script("train.py", *tiny, "--out", "run", "--final-score")
    assert Path("run/scores.json").exists()
