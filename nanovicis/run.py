"""What stands around the training loop: where a run starts, with which settings, and how it stops."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from model import setting
from nanovicis.checkpoint import Checkpoint, load_checkpoint
from nanovicis.cli import flag, pick
from nanovicis.datasets.listing import Files
from nanovicis.distributed import WORLD_SIZE, all_gather, on_rank0, print0
from nanovicis.files import UserError, atomic_write, free_name, is_ours, lock_folder, refuse_overwriting, write_json
from nanovicis.hardware import Compute, Hardware, has_bf16, limit_threads, pick_compute
from nanovicis.networks.frozen import ROLES, Frozen
from nanovicis.presets import PRESETS, RELEASED_NAME, Architecture, Config, Recipe

OUTPUTS = {"config.json": "run", "log.csv": "run", "samples.png": "run", "restored.png": "run", "scores.json": "score"}
LOG_EVERY = 50


@dataclass(frozen=True)
class Run(Hardware):
    """The flags that a checkpoint does not keep. The others are `Config` and `Source`."""

    model: str | None = setting(None, "the preset; by default the dataset's", choices=list(PRESETS))
    out: Path = setting(None, "folder for ckpt.pt, log.csv and the rest; by default runs/<dataset>")
    resume: bool = setting(False, "go on with the run in --out, if there is one")
    init: Path | None = setting(None, f"fine-tune this checkpoint, or {RELEASED_NAME}")
    save_every: int | None = setting(None, "steps between checkpoints; by default as many as 2% of the time", least=1)
    preview: int = setting(6, "samples a row in samples.png; 0 draws none", least=0)
    compile: bool | None = setting(None, "use torch.compile; by default for wide networks on CUDA, if it works there")
    workers: int | None = setting(None, "data loader threads a rank; by default 4 on CUDA, and else 0", least=0)


@contextmanager
def open_run(run: Run, dataset: str, kind: str) -> Iterator[tuple[Run, Checkpoint | None]]:
    """The run with its folder, which no other can use meanwhile, and the checkpoint that it starts from."""
    init = load_checkpoint(run.init, kind) if run.init and not (run.out or dataset) else None
    run = replace(run, out=run.out or Path("runs", dataset or (init.dataset if init else "toy")))
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())  # a notebook gets its own number back
        on_rank0(lambda: cleanup.enter_context(lock_folder(run.out)))
        yield run, starting_point(run, kind, init)


def starting_point(run: Run, kind: str, init: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint to resume, or else that of --init, if any. Only the first has its `training`."""
    path = run.out / "ckpt.pt"
    if not on_rank0(path.exists):
        for name, output in OUTPUTS.items():
            refuse_overwriting(run.out / name, output)
        if init := init or (load_checkpoint(run.init, kind) if run.init else None):
            init.training = None
        return init
    if not run.resume:
        raise UserError(f"{path} exists: choose another --out, or add --resume to go on with that run.")
    start = load_checkpoint(path, kind)
    if not start.training:
        raise UserError(f"{path} holds weights only and cannot be resumed: use --init with another --out.")
    if run.init and start.training.init not in (None, str(run.init.resolve())):
        raise UserError(f"{path} did not begin from {run.init}: choose another --out, or leave out --init to go on.")
    return start


def settings(flags: dict[str, Any], preset: str, defaults: Config, start: Checkpoint | None) -> Config:
    """The flags, over the checkpoint's settings or the preset's. Some cannot change once there are weights."""
    if not start:
        config = replace(defaults, **pick(Config, flags))
        if {config.encoder, config.autoencoder} & {"released", "toy-1"}:
            raise UserError("These frozen networks come only with a checkpoint: pass --init.")
        return config
    old, resumed = start.config, start.training
    if not resumed:  # these belonged to the earlier data
        old = replace(old, hold_out="", steps=old.steps if defaults.steps else 0)
    config = replace(old, **pick(Config, flags))
    fixed = [one.name for one in fields(Recipe if resumed else Architecture) if one.name not in ROLES]  # see `reopen`
    pairs = {name: (getattr(old, name), getattr(config, name)) for name in fixed} | {"model": (start.preset, preset)}
    if resumed:
        same = {"photos", "folder", "table"} if start.dataset in ("photos", "table") else set()  # labels were guessed
        if flags.get("dataset") and flags["dataset"] not in same:
            pairs["dataset"] = start.dataset, flags["dataset"]
        pairs |= {"muon_lr": (old.muon_lr, config.muon_lr)} if bool(old.muon_lr) != bool(config.muon_lr) else {}
    if changes := [f"{flag(name)} {was} (not {new})" for name, (was, new) in pairs.items() if was != new]:
        raise UserError(f"{start.path} was trained with {', '.join(changes)}: keep that, or start a new run.")
    if not resumed:
        return config
    config = replace(config, steps=config.steps or old.steps)
    if config.steps < resumed.step:
        raise UserError(f"{start.path} is already at step {resumed.step}: raise --steps.")
    if config.steps == old.steps == resumed.step:  # nothing trains, so no other setting is true of its weights
        return replace(old, encoder=config.encoder, autoencoder=config.autoencoder)
    return config


def training_compute(run: Run, preset: str, config: Config, start: Checkpoint | None) -> Compute:
    """Said before anything slow begins. A resumed run keeps a --precision that it was given, if this machine has it."""
    compute = pick_compute(run, config.use_gpu)
    asked_before = start.training.precision if start and start.training else "auto"
    if run.precision == "auto" and (asked_before == "fp32" or (asked_before == "bf16" and has_bf16(compute.device))):
        compute = replace(compute, precision=asked_before)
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


def resume(start: Checkpoint | None, state: dict[str, Any], losses: dict[str, Tensor], steps: int) -> int:
    """Fill a resumed run's `state` and `losses` in. Returns the number of steps that are done."""
    if not (start and start.training):
        return 0
    training, step = start.training, start.training.step
    for name in state.keys() & training.state.keys():
        state[name].load_state_dict(deepcopy(training.state[name]))  # a copy, since the file is mapped
    for name, history in training.losses.items():
        losses[name][:step] = history
    if step == start.config.steps < steps:  # the learning rate rises again, which at first makes it worse
        on_rank0(lambda: keep_a_copy(start.path, step))
    done = "It had already finished, and keeps its settings: raise --steps."
    print0(f"Resuming at step {step} of {steps}." if step < steps else done)
    return step


def provenance(run: Run, start: Checkpoint | None, train: Files | None, listed: Files) -> dict[str, Any]:
    """What a checkpoint keeps of how its run began: its flags, and the photos that it had. See `Training`."""
    record = {
        "precision": run.precision,
        "init": str(run.init.resolve()) if run.init else "",
        "photos": train and train.record(),
        "listed": torch.from_numpy(listed.digests[listed.of_split("train").rows()]),
    }
    if start and (resumed := start.training):
        precision = resumed.precision if run.precision == "auto" else run.precision
        record |= {"precision": precision, "init": resumed.init, "listed": deepcopy(resumed.listed)}
    return record


def ready_folder(out: Path, model: nn.Module, done: int, trains_on: bool, summary: dict[str, Any]) -> None:
    """Before the first step. The `summary` goes to config.json."""
    refuse_a_full_disk(out, model)
    clear_outputs(out, done, trains_on)
    write_json(out / "config.json", summary, "run")


def refuse_a_full_disk(out: Path, model: nn.Module) -> None:
    """A new checkpoint is written beside the old one. It has the weights and Adam's two moments, in fp32."""
    needed = 12 * sum(parameter.numel() for parameter in model.parameters()) * (1 if (out / "ckpt.pt").exists() else 2)
    if shutil.disk_usage(out).free < needed:
        raise UserError(f"Saving in {out} takes {needed / 1e9:.2g} GB: free some space, or choose another --out.")


def keep_a_copy(path: Path, step: int) -> None:
    with open(path, "rb") as original, atomic_write(kept := free_name(path, step)) as file:
        shutil.copyfileobj(original, file)
    print0(f"Keeping the finished model as {kept}")


def clear_outputs(out: Path, step: int, trains_on: bool) -> None:
    """A run's outputs are true to its ckpt.pt. The user's own files and an outdated score are moved aside."""
    for name, output in OUTPUTS.items():
        if (path := out / name).exists() and (not is_ours(path, output) or (output == "score" and trains_on)):
            print0(f"Keeping {path} as {path.rename(free_name(path, step))}")
        elif trains_on and path.suffix == ".png":
            path.unlink(missing_ok=True)


def refuse_divergence(numbers: list[Tensor], step: int) -> None:
    if not nn.utils.get_total_norm(numbers, torch.inf) < 1e12:
        raise UserError(f"Training is not finite by step {step}: lower --lr and --muon-lr, or check an edit.")


def warn_on_error(work: Callable[[], object], what: str) -> bool:
    """A save or a preview that fails ends no run."""
    try:
        on_rank0(work)
    except UserError as error:
        print0(f"Going on without a new {what}. {error}")
        return False
    return True


def save_with_retry(save: Callable[[], object]) -> None:
    """The last save gets one more try: a virus scanner may have had the old file open."""
    if not warn_on_error(save, "checkpoint"):
        time.sleep(2)
        on_rank0(save)


class PeriodicTasks:
    """What is due between the steps: "log", "save", "preview" or "stop". Rank 0's clock decides."""

    def __init__(self, steps: int, save_every: int | None, stop: threading.Event):
        self.steps = steps
        self.save_every = save_every
        self.stop = stop
        self.times = dict.fromkeys(["save", "preview"], time.monotonic() + 1)

    def due(self, done: int) -> set[str]:
        if done == self.steps:  # the end of a run has its own save and preview
            return {"log"}
        due = {"log"} if done % LOG_EVERY == 0 else set()
        if self.save_every and done % self.save_every == 0:
            due.update(self.times)
        if WORLD_SIZE == 1 or done % 5 == 0:  # asking the other ranks stalls a GPU
            timely = [name for name, due_at in self.times.items() if time.monotonic() > due_at and not self.save_every]
            stops, timelies = zip(*all_gather((self.stop.is_set(), timely)), strict=True)
            due.update(["stop"] if any(stops) else timelies[0])
        return due

    def do(self, name: str, work: Callable[[], object]) -> None:
        """It is next due when it has taken 2% of the time, for a save, or 1%."""
        what, rest = ("checkpoint", 50) if name == "save" else ("samples.png", 100)
        began = time.monotonic()
        warn_on_error(work, what)
        self.times[name] = time.monotonic() + max(1, rest * (time.monotonic() - began))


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
