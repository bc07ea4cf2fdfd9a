"""No fault loses a run, and a run never does other than it was asked to."""

import errno
import io
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    POSIX,
    ROOT,
    at_step,
    column,
    losses,
    refusal,
    script,
    start,
    steps_done,
    training,
    weights,
    write_photos,
)
from PIL import Image

from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from nanovicis.files import UserError, atomic_write
from nanovicis.run import PeriodicTasks


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def run(tiny):
    return "train.py", *tiny, "--out", "run"


def test_a_run_is_saved_by_the_clock_and_so_outlives_a_kill(tiny):
    process = start(ROOT / "train.py", *tiny, "--out", "run", "--steps", 10**6)
    while not Path("run/ckpt.pt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    process.kill()
    process.wait()
    assert steps_done("run") > 0


def test_saving_takes_a_fiftieth_of_the_time(monkeypatch):
    now, saves = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tasks = PeriodicTasks(10**6, None, threading.Event())
    while now[0] < 10_000:
        now[0] += 1
        if "save" in tasks.due(1):
            tasks.do("save", lambda: saves.append(now.append(now.pop() + 3)))
    assert 3 * len(saves) / now[0] == pytest.approx(0.02, rel=0.05)


def test_the_first_preview_comes_after_a_second(run, monkeypatch):
    at_step(monkeypatch, 1, lambda: time.sleep(1))
    at_step(monkeypatch, 2, lambda: seen.append(Path("run/samples.png").exists()))
    seen = []
    script(*run)
    assert seen == [True]


@POSIX
def test_closing_the_terminal_saves_the_run(tiny):
    ours, theirs = os.openpty()
    command = [sys.executable, ROOT / "train.py", *map(str, tiny), "--out", "run", "--steps", "99999"]
    process = subprocess.Popen(
        [*command, "--save-every", "99999"], stdout=theirs, stderr=theirs, preexec_fn=heed_hang_up
    )
    os.close(theirs)
    while not Path("run/log.csv").exists() or Path("run/log.csv").read_text().count("\n") < 2:
        assert process.poll() is None
        if select.select([ours], [], [], 0.05)[0]:
            os.read(ours, 10_000)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 1 and steps_done("run") > 0


def heed_hang_up():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@POSIX
def test_under_nohup_a_closed_terminal_stops_nothing(run, monkeypatch):
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        script(*run)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert steps_done("run") == 6


def test_a_background_job_which_starts_deaf_to_sigint_still_stops_and_saves(run, monkeypatch):
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit, match="Interrupted"):
            script(*run)
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps_done("run") == 3


def test_a_crash_keeps_its_traceback_and_the_run_resumes_exactly_from_its_last_save(run, tiny_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too many values"):
        at_step(patch, 5, lambda: patch.setattr(VICIS, "forward", slip))
        script(*run, "--save-every", 2)
    assert steps_done("run") == 4
    script(*run, "--resume")
    torch.testing.assert_close(weights("run"), weights(tiny_run), atol=0, rtol=0)


def slip(_, batch):
    _, _ = batch["query"].shape


def test_weights_that_are_half_updated_are_not_saved(run, monkeypatch):
    at_step(monkeypatch, 3, lambda: monkeypatch.setattr("nanovicis.muon.orthogonalise", lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        script(*run, "--save-every", 2)
    assert steps_done("run") == 2


def test_a_log_that_cannot_be_written_ends_nothing(run, monkeypatch, capsys):
    def replace(old, new, original=os.replace):
        return (failing(errno.EACCES) if Path(new).name == "log.csv" else original)(old, new)

    monkeypatch.setattr(os, "replace", replace)
    script(*run)
    assert steps_done("run") == 6 and "Cannot write run/log.csv" in capsys.readouterr().out


def test_a_save_that_fails_on_the_way_is_tried_again(run, monkeypatch, capsys):
    at_step(monkeypatch, 1, lambda: monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC)))
    at_step(monkeypatch, 3, lambda fsync=os.fsync: monkeypatch.setattr(os, "fsync", fsync))
    script(*run, "--save-every", 2, "--preview", 0)
    assert steps_done("run") == 6 and "new checkpoint. Cannot write run/ckpt.pt" in capsys.readouterr().out


def test_a_context_photo_that_cannot_be_read_ends_nothing(home, paper, monkeypatch, capsys):
    photos = shutil.copytree(home / "my photos", Path("photos"))
    with monkeypatch.context() as patch:
        at_step(patch, 1, (photos / "train/vehicle/bus/0.png").unlink)
        script("train.py", *paper, "--data", photos, "--out", "run", "--steps", 12)
    assert steps_done("run") == 12 and "bus/0.png" in capsys.readouterr().out
    at_step(monkeypatch, 2, lambda: shutil.rmtree(photos))
    assert "can no longer be read" in refusal("train.py", *paper, "--data", photos, "--out", "gone", "--save-every", 2)
    assert steps_done("gone") == 2


def test_the_last_save_is_tried_twice_and_leaves_no_waste(run, monkeypatch):
    def replace(old, new, original=os.replace):
        is_refused = Path(new).name == "ckpt.pt" and not next(tries)
        return (failing(errno.EACCES) if is_refused else original)(old, new)

    tries = iter(range(9))
    Path("run").mkdir()
    Path(f"run/.ckpt.pt.{'0' * 32}.tmp").write_text("of a run that was killed")
    monkeypatch.setattr(os, "replace", replace)
    script(*run, "--save-every", 99)
    assert steps_done("run") == 6 and not list(Path("run").glob(".*.tmp"))


def test_a_disk_that_fills_in_the_middle_of_a_save_is_named(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            return failing(errno.ENOSPC)() if self.tell() > 999 else super().write(data)

    monkeypatch.setattr("nanovicis.files.open", lambda *_: Full(), raising=False)
    with pytest.raises(UserError, match=r"Cannot write ckpt.pt .No space"), atomic_write(Path("ckpt.pt")) as file:
        torch.save([torch.ones(10_000), torch.ones(10_000)], file)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_resumed_run_lets_go_of_its_old_checkpoint(run, monkeypatch):
    script(*run, "--steps", 2)
    maps = []
    at_step(monkeypatch, 1, lambda: maps.append(Path("/proc/self/maps").read_text()))
    script(*run, "--resume")
    assert maps and str(Path("run/ckpt.pt").resolve()) not in maps[0]


@POSIX
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_trains(run, monkeypatch, number):
    monkeypatch.setattr("fcntl.flock", failing(number))
    script(*run)
    assert steps_done("run") == 6


def test_a_tilde_is_the_home_folder(tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    script("train.py", *tiny, "--out=~/runs/mine", "--cache=~/cache", "--steps", 1)
    script("export.py", "--ckpt=~/runs/mine/ckpt.pt", "--out=~/small.pt")
    assert os.listdir() == ["home"] and load_checkpoint("~/small.pt").weights


def test_a_file_of_the_users_is_not_replaced_by_the_runs_settings(run):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"mine": 1}')
    assert "would overwrite run/config.json" in refusal(*run)


def test_a_resume_replaces_no_file_of_the_users_and_a_score_no_settings(run):
    script(*run, "--steps", 2, "--final-score")
    score = Path("run/scores.json").read_bytes()
    for name in "scores-2.json", "ckpt-2.pt", "log.csv":
        Path("run", name).write_text("mine")
    script(*run, "--resume")
    assert [Path("run", name).read_text() for name in ("scores-2.json", "ckpt-2.pt", "log-2.csv")] == ["mine"] * 3
    assert Path("run/scores-2-2.json").read_bytes() == score and column("run", "step") == [2, 6]
    assert "would overwrite run/config.json" in refusal("eval.py", "--ckpt", "run/ckpt.pt", "--json", "run/config.json")


def test_init_goes_on_only_with_the_run_that_it_began(run, tiny_run, capsys):
    shutil.copy(tiny_run / "ckpt.pt", "first.pt")
    script(*run, "--steps", 1)
    assert "did not begin from first.pt" in refusal(*run, "--init", "first.pt", "--resume")
    tune = [*run, "--out", "tuned", "--resume", "--init"]
    script(*tune, "first.pt", "--steps", 1)
    assert "did not begin from" in refusal(*tune, "run/ckpt.pt")
    Path("first.pt").rename("moved.pt")
    script(*tune, "first.pt", "--steps", 2)
    script(*tune[:-1], "--steps", 3)
    capsys.readouterr()
    script(*tune[:-1], "--steps", 3)
    output = capsys.readouterr().out
    assert steps_done("tuned") == 3 and "had already finished" in output and "Saved" not in output


def test_a_resume_says_how_its_folder_has_changed_and_a_fine_tune_trains_on_that(run, capsys):
    photos = write_photos(Path("my $photos"), count=10)
    flags = [*run, "--data", photos, "--lr-decay", 0]
    script(*flags, "--out", "unbroken")
    script(*flags, "--steps", 2)
    script(*flags, "--steps", 3, "--resume")
    assert "has changed" not in capsys.readouterr().out
    Image.new("RGB", (9, 9)).save(photos / "animal/cat/new.png")
    write_photos(photos, ["vehicle/van"], count=5, seed=9)
    for n in 0, 1:
        (photos / f"animal/dog/pug/{n}.png").rename(photos / f"animal/dog/husky/moved {n}.png")
    script(*flags, "--resume")
    output = capsys.readouterr().out
    assert "by 6 new photo(s) and 2 moved to another class" in output and "--init" in output
    assert losses("run").equal(losses("unbroken"))
    script("train.py", "--init", "run/ckpt.pt", "--out", "run-2")
    counts = {label: len(digests) for label, digests in training("run-2").photos.items()}
    assert counts["vehicle/van"] == 4 and counts["animal/dog/husky"] > counts["animal/dog/pug"]


def test_a_disk_with_room_for_one_checkpoint_alone_is_refused_at_the_start(run, tiny_run, monkeypatch):
    size = 12 * sum(tensor.numel() for tensor in weights(tiny_run).values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * size))
    assert "free some space" in refusal(*run) and not steps_done("run")
