"""No fault loses a run, and a run never does other than it was asked to."""

import errno
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, refusal, script, start, steps_done, training, weights, write_photos
from PIL import Image

from model import VICIS
from nanovicis import journal
from nanovicis.checkpoint import load


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def at_step(monkeypatch, step, action):
    """Do something once the loop has recorded this many steps."""

    def record(self, *inputs, original=journal.Journal.record):
        original(self, *inputs)
        if self.done == step:
            action()

    monkeypatch.setattr(journal.Journal, "record", record)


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
    chore = journal.Chore(0.02, expected_seconds=1)
    while now[0] < 10_000:
        now[0] += 1
        if chore.is_due():
            chore.do(lambda: saves.append(now.append(now.pop() + 3)))
    assert 3 * len(saves) / now[0] == pytest.approx(0.02, rel=0.05)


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


def test_under_nohup_a_closed_terminal_stops_nothing(run, monkeypatch):
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        script(*run)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert steps_done("run") == 6


def test_any_fault_between_updates_saves_first_and_the_run_resumes_exactly(run, tiny_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 4, lambda: patch.setattr(VICIS, "loss", lambda *_: 1 / 0))
        script(*run)
    assert steps_done("run") == 4
    script(*run, "--resume")
    torch.testing.assert_close(weights("run"), weights(tiny_run), atol=0, rtol=0)


def test_weights_that_are_half_updated_are_not_saved(run, monkeypatch):
    at_step(monkeypatch, 3, lambda: monkeypatch.setattr("nanovicis.optim.orthogonalise", lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        script(*run, "--save-every", 2)
    assert steps_done("run") == 2


def test_a_log_that_cannot_be_written_ends_nothing_and_blocks_no_rerun(run, monkeypatch, capsys):
    Path("run").mkdir()
    Path("run/log.csv").touch()  # as a full disk leaves it
    monkeypatch.setattr(Path, "write_text", failing(errno.EIO))
    script(*run)
    assert steps_done("run") == 6 and capsys.readouterr().out.count("run/log.csv cannot be written") == 1


def test_a_save_that_fails_on_the_way_is_tried_again(run, monkeypatch, capsys):
    at_step(monkeypatch, 1, lambda: monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC)))
    at_step(monkeypatch, 3, lambda fsync=os.fsync: monkeypatch.setattr(os, "fsync", fsync))
    script(*run, "--save-every", 2, "--preview", 0)
    assert steps_done("run") == 6 and "Going on, to try again. Cannot write run/ckpt.pt" in capsys.readouterr().out


def test_a_context_photo_that_cannot_be_read_ends_nothing(home, paper, monkeypatch, capsys):
    photos = shutil.copytree(home / "my photos", Path("photos"))
    with monkeypatch.context() as patch:
        at_step(patch, 1, (photos / "train/vehicle/bus/0.png").unlink)
        script("train.py", *paper, "--data", photos, "--out", "run", "--steps", 12)
    assert steps_done("run") == 12 and capsys.readouterr().out.count("bus/0.png") == 1
    at_step(monkeypatch, 2, lambda: shutil.rmtree(photos))
    assert "can no longer be read" in refusal("train.py", *paper, "--data", photos, "--out", "gone")
    assert steps_done("gone") == 2


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_refused_rename_loses_no_checkpoint(run, monkeypatch, refusals):
    def replace(old, new, original=Path.replace):
        if new.name == "ckpt.pt" and next(tries) < refusals:
            raise PermissionError(errno.EACCES, "in use by another process")
        return original(old, new)

    tries = iter(range(999))
    monkeypatch.setattr("nanovicis.outputs.PAUSES", [0, 0, 0])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        if refusals == 99:
            assert "its new contents are kept as run/ckpt.pt." in refusal(*run)
        else:
            script(*run)
    Path(f"run/ckpt.pt.{'0' * 32}.tmp").write_text("cut short")
    assert "add --resume" in refusal(*run) and steps_done("run") == 6 and not list(Path("run").glob("*.tmp"))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_trains(run, monkeypatch, number):
    monkeypatch.setattr("fcntl.flock", failing(number))
    script(*run)
    assert steps_done("run") == 6


def test_a_tilde_is_the_home_folder(tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    script("train.py", *tiny, "--out=~/runs/mine", "--cache=~/cache", "--steps", 1)
    script("export.py", "--ckpt=~/runs/mine/ckpt.pt", "--out=~/small.pt")
    assert os.listdir() == ["home"] and load("~/small.pt").weights


def test_a_file_of_the_users_is_not_replaced_by_the_runs_settings(run):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"mine": 1}')
    assert "would overwrite run/config.json" in refusal(*run)


def test_init_goes_on_only_with_the_run_that_it_began(run, tiny_run, capsys):
    shutil.copy(tiny_run / "ckpt.pt", "first.pt")
    script(*run, "--steps", 1)
    for flags in [], ["--resume"]:
        assert "run holds a run that did not begin from first.pt" in refusal(*run, "--init", "first.pt", *flags)
    tune = [*run, "--out", "tuned", "--resume", "--init"]
    script(*tune, "first.pt", "--steps", 1)
    assert "did not begin from" in refusal(*tune, "run/ckpt.pt")
    Path("first.pt").rename("moved.pt")
    script(*tune, "first.pt", "--steps", 2)
    script(*tune, "moved.pt", "--steps", 3)
    capsys.readouterr()
    script(*tune, "moved.pt", "--steps", 3)
    output = capsys.readouterr().out
    assert steps_done("tuned") == 3 and "had already finished" in output and "Saved" not in output


def test_a_resume_says_how_its_folder_has_changed_and_its_command_trains_on_that(run, capsys):
    photos = write_photos(Path("my $photos"), count=10)
    flags = [*run, "--data", photos, "--decay", 0]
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
    assert "6 new photo(s) in vehicle/van (a new class), animal/cat; 2 photo(s) moved to animal/dog/husky." in output
    assert training("run").losses.equal(training("unbroken").losses)
    script(*shlex.split(output.partition("as it now is:\n")[2].splitlines()[0])[1:])
    counts = {label: len(digests) for label, digests in load("run-2/ckpt.pt").seen.photos.items()}
    assert counts["vehicle/van"] == 4 and counts["animal/dog/husky"] > counts["animal/dog/pug"]


def test_the_command_for_a_changed_folder_keeps_a_concept_held_out(run, capsys):
    flags = [*run, "--data", photos := write_photos(Path("photos"), count=10), "--hold-out", "animal/dog/pug"]
    script(*flags, "--steps", 1)
    Image.new("RGB", (9, 9)).save(photos / "animal/cat/new.png")
    script(*flags, "--steps", 2, "--resume")
    script(*shlex.split(capsys.readouterr().out.partition("as it now is:\n")[2].splitlines()[0])[1:])
    assert "animal/dog/pug" not in load("run-2/ckpt.pt").seen.photos
