"""What stands around the training loop: where a run starts, with which settings, and how it stops."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from model import setting
from nanovicis.checkpoint import Checkpoint, load_checkpoint
from nanovicis.cli import flag, pick
from nanovicis.distributed import WORLD_SIZE, on_rank0, print0
from nanovicis.files import UserError, atomic_write, free_name, is_ours, refuse_overwriting
from nanovicis.hardware import Compute, Hardware, limit_threads, pick_compute
from nanovicis.networks.frozen import ROLES, Frozen
from nanovicis.presets import FOR_TABLES, PRESETS, RELEASED_NAME, Architecture, Config, Recipe

OUTPUTS = {"config.json": "run", "log.csv": "run", "samples.png": "run", "restored.png": "run", "scores.json": "score"}


@dataclass(frozen=True)
class Run(Hardware):
    """The flags that a checkpoint does not keep. The others are `Config`, in presets.py, and `Source`, in data.py."""

    model: str | None = setting(None, "the preset; by default the dataset's", choices=list(PRESETS))
    out: Path = setting(None, "folder for ckpt.pt, log.csv and the rest; by default runs/<dataset>")
    resume: bool = setting(False, "go on with the run in --out, if there is one")
    init: Path | None = setting(None, f"fine-tune this checkpoint, or {RELEASED_NAME}")
    save_every: int | None = setting(None, "steps between checkpoints; by default as many as 2% of the time", least=1)
    preview: int = setting(6, "samples a row in samples.png; 0 draws none", least=0)
    compile: bool | None = setting(None, "use torch.compile; by default for wide networks on CUDA, if it works there")
    workers: int | None = setting(None, "data loader threads a rank; by default 4 on CUDA, and else 0", least=0)


def starting_point(run: Run, kind: str) -> Checkpoint | None:
    """The checkpoint to resume, or else that of --init. Only the first has "training"."""
    path = run.out / "ckpt.pt"
    if not on_rank0(path.exists):
        for name, output in OUTPUTS.items():
            refuse_overwriting(run.out / name, output)
        start = load_checkpoint(run.init, kind) if run.init else None
        return start and {key: x for key, x in start.items() if key != "training"}
    if not run.resume:
        raise UserError(f"{path} exists: choose another --out, or add --resume to go on with that run.")
    start = load_checkpoint(path, kind)
    if "training" not in start:
        raise UserError(f"{path} holds weights only and cannot be resumed: use --init with another --out.")
    if run.init and start["training"]["init"] not in (None, str(run.init.resolve())):
        raise UserError(f"{path} did not begin from {run.init}: choose another --out, or leave out --init to go on.")
    return start


def settings(flags: dict[str, Any], preset: str, is_table: bool, start: Checkpoint | None) -> Config:
    """The flags, over the checkpoint's settings or the preset's. Some cannot change once there are weights."""
    if not start:
        config = replace((PRESETS | FOR_TABLES if is_table else PRESETS)[preset], **pick(Config, flags))
        if {config.encoder, config.autoencoder} & {"released", "toy-1"}:
            raise UserError("These frozen networks come only with a checkpoint: pass --init.")
        return config
    old: Config = start["config"]
    resumes = "training" in start
    if not resumes:  # these belonged to the earlier data
        old = replace(old, hold_out="", steps=old.steps if PRESETS.get(preset, old).steps else 0)
    config = replace(old, **pick(Config, flags))
    fixed = [one.name for one in fields(Recipe if resumes else Architecture) if one.name not in ROLES]  # see `reopen`
    pairs = {name: (getattr(old, name), getattr(config, name)) for name in fixed} | {"model": (start["preset"], preset)}
    if resumes:
        pairs["dataset"] = start["dataset"], flags.get("dataset") or start["dataset"]
        pairs |= {"muon_lr": (old.muon_lr, config.muon_lr)} if bool(old.muon_lr) != bool(config.muon_lr) else {}
    if changes := [f"{flag(name)} {was} (not {new})" for name, (was, new) in pairs.items() if was != new]:
        raise UserError(f"{start['path']} was trained with {', '.join(changes)}: keep that, or start a new run.")
    if resumes and 0 < config.steps < (step := len(start["training"]["losses"]["loss"])):
        raise UserError(f"{start['path']} is already at step {step}: raise --steps.")
    return replace(config, steps=config.steps or old.steps) if resumes else config


def training_compute(run: Run, preset: str, config: Config, precision: str) -> Compute:
    """Said before anything slow begins. A resumed run keeps its `precision`, unless it is told another."""
    compute = pick_compute(run, config.use_gpu)
    if run.precision == "auto" and precision != "auto":
        compute = replace(compute, precision=precision)
    kind = compute.device.type
    print0(f"Preset {preset} on {WORLD_SIZE} x {kind}, in {str(compute.dtype(config.width)).removeprefix('torch.')}.")
    if preset in ("B", "L") and kind == "cpu" and run.device == "auto" and config.use_gpu:
        raise UserError(f"Preset {preset} needs a GPU, and torch sees none: check the driver, or pass --device cpu.")
    if config.sets < WORLD_SIZE:
        raise UserError(f"--sets must be at least the number of ranks, {WORLD_SIZE}.")
    limit_threads(config.threads)
    return compute


def frozen_networks(flags: dict[str, Any], config: Config, compute: Compute, start: Checkpoint | None) -> Frozen:
    torch.manual_seed(0)  # a network that is fitted first is the same for every --seed, as a published one is
    frozen = Frozen(config, compute, start)
    for name in "encoder_size", "latent_channels":
        if flags.get(name, size := getattr(frozen.config, name)) != size:
            raise UserError(f"These frozen networks need {flag(name)} {size}: leave the flag out.")
    return frozen


def resume(checkpoint: Checkpoint, state: dict[str, Any], losses: dict[str, Tensor], steps: int) -> int:
    """Fill the run's `state` and `losses` in. Returns the step at which it goes on."""
    training = checkpoint["training"]
    for name in state.keys() & training["state"].keys():
        state[name].load_state_dict(deepcopy(training["state"][name]))  # a copy, since the file is mapped
    step = len(training["losses"]["loss"])
    for name, history in training["losses"].items():
        losses[name][:step] = history
    on_rank0(lambda: make_room(checkpoint["path"].parent, step, step == checkpoint["config"].steps, step < steps))
    print0(f"Resuming at step {step} of {steps}.")
    return step


def refuse_a_full_disk(out: Path, model: nn.Module) -> None:
    """A new checkpoint is written beside the old one. It has the weights and Adam's two moments, in fp32."""
    needed = 12 * sum(parameter.numel() for parameter in model.parameters()) * (1 if (out / "ckpt.pt").exists() else 2)
    if shutil.disk_usage(out).free < needed:
        raise UserError(f"Saving in {out} takes {needed / 1e9:.2g} GB: free some space, or choose another --out.")


def make_room(out: Path, step: int, finished: bool, trains_on: bool) -> None:
    """Before a resume, move aside what it would replace: the user's own files, and a finished model with its score."""
    for name, output in OUTPUTS.items():
        if (path := out / name).exists() and (not is_ours(path, output) or (output == "score" and trains_on)):
            print0(f"Keeping {path} as {path.rename(free_name(path, step))}")
    if finished and trains_on:  # the learning rate rises again, which at first makes it worse
        with open(out / "ckpt.pt", "rb") as original, atomic_write(kept := free_name(out / "ckpt.pt", step)) as file:
            shutil.copyfileobj(original, file)
        print0(f"Keeping the finished model as {kept}")


def attempt(work: Callable[[], object], what: str) -> bool:
    """A save or a preview that fails ends no run."""
    try:
        on_rank0(work)
    except UserError as error:
        print0(f"Going on without a new {what}. {error}")
        return False
    return True


def rest_after(work: Callable[[], object], times: int) -> float:
    """Do the work. It is next due when it has rested so many times as long as it took."""
    began = time.monotonic()
    work()
    return time.monotonic() + max(1, times * (time.monotonic() - began))


@contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """Ctrl-C, a scheduler's SIGTERM or a closed terminal only sets a flag, so that the step can end and be saved."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C kills

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not Windows, nor under nohup
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, handle) for n in numbers if threading.current_thread() is threading.main_thread()}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
