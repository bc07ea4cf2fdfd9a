"""What stands beside the training loop: it logs, saves, previews and stops."""

import filecmp
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace

import torch
from torch import Tensor

from data import Batches
from model import Batch
from nanovicis.checkpoint import Checkpoint, Progress, save
from nanovicis.meter import Meter
from nanovicis.outputs import is_our_json, rename, save_json, whole_file
from nanovicis.prepare import Data, table_name
from nanovicis.run import Run
from nanovicis.runtime import RANK, WORLD, gather, on_first_rank, prefetched, progress, say
from nanovicis.signals import deferred_signals
from nanovicis.watch import Watch

LOG_EVERY = 50
DISK_RATE = 500e6  # bytes a second, until a save has been timed
KEPT_OPTIONS = "use_gpu", "threads", "micro_sets", "recompute"  # of Machine, which a resume need not repeat


class Chore:
    """Work that is due whenever it would take no more than a share of the time."""

    def __init__(self, share: float, expected_seconds: float):
        self.share = share
        self.rest(expected_seconds)

    def rest(self, seconds_taken: float) -> None:
        self.due_at = time.monotonic() + max(1, seconds_taken / self.share)

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def do(self, work: Callable[[], object]) -> None:
        start = time.monotonic()
        try:
            on_first_rank(work)
        finally:
            self.rest(time.monotonic() - start)


class Journal:
    """Within `with Journal(...)`, whatever ends the run saves it first, if its weights are sound."""

    def __init__(self, run: Run, data: Data, optimizers: list[torch.optim.Optimizer], watch: Watch):
        self.run = run
        self.data = data
        self.optimizers = optimizers
        self.watch = watch
        self.model = watch.sampler.model
        self.path = run.plan.out / "ckpt.pt"
        self.losses = torch.zeros(run.config.steps, device=run.frozen.device)  # there, a step need not wait for one
        self.done = 0  # steps
        if run.progress:
            self.done = len(run.progress.losses)
            self.losses[: self.done] = run.progress.losses
            for optimizer in optimizers:
                optimizer.load_state_dict(run.progress.optimizers.pop(0))
        self.first = self.saved = self.done
        self.is_updating = False
        optimizers[0].register_step_pre_hook(self.note_update)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.size = 12 * parameters  # bytes of the weights and of Adam's two moments
        self.saving = Chore(0.02, self.size / DISK_RATE)
        self.previewing = Chore(0.01, parameters / 1e7)
        on_first_rank(self.make_room)
        self.meter = Meter(self.model, run.frozen, run.plan.out / "log.csv", run.progress.log if run.progress else [])
        precision = str(run.frozen.compute.dtype(run.config.width)).removeprefix("torch.")
        say(f"Training {parameters / 1e6:.1f}M parameters on {WORLD} x {run.frozen.device.type}, in {precision}.")

    def note_update(self, *_: object) -> None:
        self.is_updating = True

    def make_room(self) -> None:
        """See that the disk can take a checkpoint, keep a finished one, and write the settings down.

        Training on raises the rate again, and so at first makes a finished model worse.
        """
        run, out = self.run, self.run.plan.out
        if run.start and run.progress and self.done == run.start.config.steps < run.config.steps:
            kept = out / f"ckpt-{self.done}.pt"
            if kept.exists() and not filecmp.cmp(self.path, kept, shallow=False):
                raise ValueError(f"The finished model would be kept as {kept}, which holds another: move that away.")
            with open(self.path, "rb") as original, whole_file(kept) as file:
                shutil.copyfileobj(original, file)
            say(f"Keeping the finished model as {kept}")
        if self.done < run.config.steps and is_our_json(out / "scores.json"):  # it is no longer this run's score
            rename(out / "scores.json", out / f"scores-{self.done}.json")
        needed = self.size * (1 if self.path.exists() else 2)  # a new checkpoint is written beside the old
        if shutil.disk_usage(out).free < needed:
            raise OSError(f"Saving {self.path} takes {needed / 1e9:.2g} GB: free some space, or choose another --out.")
        about = {"preset": run.preset, "kind": type(self.model).__name__, "dataset": run.dataset.source.dataset}
        about |= {"data": self.data.dataset.seen.folder, "precision": run.frozen.compute.precision}
        if is_our_json(out / "config.json") or not (out / "config.json").exists():
            save_json(about | {"settings": asdict(run.config)}, out / "config.json")

    def __enter__(self) -> "Journal":
        self.held = ExitStack()
        self.signals = self.held.enter_context(deferred_signals())
        if self.first:
            say(f"Resuming at step {self.first}.")
        self.bar = self.held.enter_context(progress(None, initial=self.first, total=len(self.losses), desc="training"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.held:
            if isinstance(error, Exception) and RANK == 0:  # the other ranks may be gone
                self.rescue()
        if not error and self.first == self.done:
            say(f"{self.path} had already finished its {self.done} steps: to train on, raise --steps.")
        elif not error:
            say(f"Saved {self.path}.{self.meter.verdict()}")

    def steps(self, batches: Batches) -> Iterator[tuple[int, Batch]]:
        """Each step that is left, with its batch."""
        steps = range(self.first, self.run.config.steps)
        usual_workers = 4 if self.run.frozen.device.type == "cuda" else 0
        workers = usual_workers if self.run.machine.workers is None else self.run.machine.workers
        stream = prefetched(batches.__getitem__, steps, workers)
        for step in steps:
            self.batch = self.meter.take(stream)
            yield step, self.batch

    def record(self, step: int, loss: Tensor) -> None:
        self.losses[step] = loss
        self.done = step + 1
        self.is_updating = False
        self.bar.update()
        is_last = self.done == self.run.config.steps
        if self.done % LOG_EVERY == 0 or is_last:
            self.log()
        stop, save_now, preview_now = self.agree()
        if self.run.plan.save_every:
            save_now = preview_now = self.done % self.run.plan.save_every == 0
        if stop or is_last or save_now:
            self.save(must_succeed=stop or is_last)
        if stop and not is_last:
            say(f"Stopped and saved {self.path} at step {self.done}: add --resume to go on.")
            sys.exit(1)
        if self.run.plan.preview and (preview_now or is_last):
            self.previewing.do(lambda: self.watch.preview(self.run.plan.out / "samples.png", self.run.plan.preview))

    def agree(self) -> tuple[bool, bool, bool]:
        """Whether any rank was told to stop, and whether by rank 0's clock it is time to save, and to preview."""
        if WORLD > 1 and self.done % 5:  # asking the ranks stalls a GPU
            return False, False, False
        answers = gather((bool(self.signals), self.saving.is_due(), self.previewing.is_due()))
        return any(stop for stop, _, _ in answers), answers[0][1], answers[0][2]

    def refuse_nan(self, finite: bool) -> None:
        if not finite:
            rates = "--lr and --muon-lr" if self.run.config.muon_lr else "--lr"
            raise ValueError(f"The loss is not finite by step {self.done}: lower {rates}, and add --resume.")

    def log(self) -> None:
        self.refuse_nan(bool(self.losses.isfinite().all()))
        loss = self.losses[(self.done - 1) // LOG_EVERY * LOG_EVERY : self.done].mean().item()
        rate = self.optimizers[0].param_groups[0]["lr"]
        self.bar.set_postfix_str(self.meter.log(step=self.done, loss=loss, lr=rate, **self.watch.figures()), False)

    def is_sound(self) -> bool:
        return not self.is_updating and bool(self.losses.isfinite().all()) and self.watch.is_finite(self.batch)

    def save(self, must_succeed: bool) -> None:
        def checked() -> None:
            self.refuse_nan(self.is_sound())
            self.write()

        try:
            self.saving.do(checked)
        except OSError as error:
            if must_succeed:
                raise
            self.saving.rest(1)
            say(f"Going on, to try again. {error}")

    def rescue(self) -> None:
        """Save on the way out of a fault. That may have broken the model's code, so only the numbers are checked."""
        with suppress(Exception):
            numbers = [self.losses, *self.model.parameters()]
            if self.done > self.saved and not self.is_updating and all(x.abs().max() < 1e12 for x in numbers):
                self.write()
                say(f"Saved {self.path} at step {self.done}: add --resume to go on.")

    def write(self) -> None:
        run, dataset = self.run, self.data.dataset
        checkpoint = Checkpoint(
            path=self.path,
            kind=type(self.model).__name__,
            preset=run.preset,
            config=run.config,
            weights=self.model.state_dict(),
            frozen=run.frozen.kept(),
            dataset=dataset.source.dataset,
            table=table_name(dataset),
            concepts=dataset.known,
            seen=dataset.seen,
        )
        progress = Progress(
            optimizers=[optimizer.state_dict() for optimizer in self.optimizers],
            losses=self.losses[: self.done].clone(),
            log=self.meter.lines,
            machine={name: getattr(run.machine, name) for name in KEPT_OPTIONS},
            precision=run.frozen.compute.precision,
            origin=run.origin,
            others=self.data.others,
        )
        save(replace(checkpoint, progress=progress))
        self.saved = self.done
