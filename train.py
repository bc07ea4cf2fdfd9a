"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset folder --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batches, Episodes, Frozen, Images
from eval import score_toy
from flops import peak_flops, step_flops
from images import to_pil
from model import VICIS, Batch, Block, save
from optim import make_optimizers, schedule
from prepare import describe, prepare, some_rows
from runtime import WORLD, autocast, deferred_signals, gather, on_first_rank, prefetched, progress, run, say
from sample import Gallery, Sampler
from settings import settle, training_flags

LOG_EVERY = 50
MEMORY_ADVICE = "lower --micro-sets or add --recompute, neither of which changes the result"


class Objective(nn.Module):
    """The whole forward pass as one module, which is what torch.compile and DistributedDataParallel take."""

    def __init__(self, model: Any, frozen: Frozen):
        super().__init__()
        self.model, self.frozen = model, frozen

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss({**batch, "context": self.frozen.context(batch["context"])})


def make_objective(model: nn.Module, frozen: Frozen, compiled: bool, recompute: bool) -> nn.Module:
    for module in model.modules():
        if isinstance(module, Block):
            module.recompute = recompute
    objective = Objective(model, frozen)
    if compiled:
        torch._dynamo.config.recompile_limit = 4 * frozen.config.max_set_size  # a graph for each shape of batch
        objective.compile(dynamic=False)
    return DistributedDataParallel(objective, gradient_as_bucket_view=True) if WORLD > 1 else objective


def train_step(objective: Any, optimizers: list[Any], pieces: list[Batch], sets: int, device: torch.device) -> Tensor:
    """One optimiser step on this rank's pieces of a batch of `sets`. Returns its loss, averaged over the ranks."""
    total = torch.zeros((), device=device)
    for piece in pieces:
        share = len(piece["query"]) / sets
        # Ranks exchange gradients once, with the last piece. They average them, and we want their sum.
        with objective.no_sync() if WORLD > 1 and piece is not pieces[-1] else nullcontext():
            with autocast(device):
                loss = share * objective({name: x.to(device, non_blocking=True) for name, x in piece.items()})
            (WORLD * loss).backward()
        total += loss.detach()
    norm = nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if WORLD > 1:
        torch.distributed.all_reduce(total)
    return total + 0 * norm  # so that a gradient that is not finite shows in the loss


def train(
    model: nn.Module,
    frozen: Frozen,
    batches: Any,
    args: argparse.Namespace,
    about: dict[str, Any],
    past: dict[str, Any] | None,
    preview: Callable[[], None],
) -> None:
    """Train any model with a `loss(batch)` on `batches[step]`.

    The checkpoint keeps `about` beside the weights. `past` is the "training" entry of a checkpoint to resume.
    """
    config, device, ckpt = frozen.config, frozen.device, args.out / "ckpt.pt"
    say(f"Training {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters on {WORLD} x {device.type}.")
    objective = make_objective(model, frozen, args.compile, args.recompute)
    optimizers = make_optimizers(model, config)
    losses, start = torch.zeros(config.steps, device=device), 0  # on the device, so a step need not wait to read one
    log = ["step,loss,lr,seconds_per_step,utilisation,data_wait"]
    if past:
        start, log = len(past["losses"]), past["log"]
        losses[:start] = past["losses"]
        for optimizer in optimizers:
            optimizer.load_state_dict(past["optimizers"].pop(0))
        say(f"Resuming at step {start}.")

    def checkpoint(done: int) -> None:
        training = {"optimizers": [o.state_dict() for o in optimizers], "losses": losses[:done].clone(), "log": log}
        weights = {"kind": type(model).__name__, "weights": model.state_dict(), "fitted": frozen.fitted()}
        on_first_rank(lambda: save(ckpt, {**about, **weights, "config": config, "training": training}))

    def write_log() -> None:
        on_first_rank(lambda: (args.out / "log.csv").write_text("\n".join(log) + "\n"))

    write_log()
    if not past:
        checkpoint(0)  # a disk without room for it shows now, not hours in
    peak, steps = WORLD * peak_flops(device), range(start, config.steps)
    bar = progress(steps, initial=start, total=config.steps, desc="training")
    with deferred_signals() as signals, prefetched(batches, steps, args.workers, device) as stream:
        since, clock, waited, flops = start, time.perf_counter(), 0.0, 0.0
        for step in bar:
            asked = time.perf_counter()
            pieces = next(stream)
            waited += time.perf_counter() - asked
            flops += step_flops(config, pieces[0]["context"].shape[1]) if type(model) is VICIS else torch.nan
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = optimizer.defaults["lr"] * schedule(step, config)
            losses[step] = train_step(objective, optimizers, pieces, config.sets, device)

            done, stopping = step + 1, any(gather(bool(signals)))
            logging = done % LOG_EVERY == 0 or done == config.steps
            saving = done % args.save_every == 0 or done == config.steps or stopping
            if (logging or saving) and not losses.isfinite().all():
                raise ValueError(f"The loss is not finite by step {done}, so {ckpt} stays as it was: lower --lr.")
            if logging:
                loss, seconds = losses[step - step % LOG_EVERY : done].mean().item(), time.perf_counter() - clock
                speed = f"{seconds / (done - since):.4f},{flops / seconds / peak:.3f},{waited / seconds:.3f}"
                log.append(f"{done},{loss:.5f},{config.lr * schedule(step, config):.3g},{speed}")
                write_log()
                bar.set_postfix(loss=f"{loss:.4f}", utilisation=f"{flops / seconds / peak:.0%}", refresh=False)
                since, clock, waited, flops = done, time.perf_counter(), 0.0, 0.0
            if saving:
                checkpoint(done)
                if stopping:
                    bar.close()
                    say(f"Stopped and saved {ckpt} at step {done}: add --resume to go on.")
                    sys.exit(1)
                on_first_rank(preview)
    say(f"Saved {ckpt}")


def draw_preview(sampler: Sampler, images: Images, episodes: Episodes, samples: int, path: Path) -> None:
    """The same few episodes each time, as context | query | samples."""
    rows = []
    for seed, (title, context, query) in enumerate(episodes.showcase(random.Random(0), 4) if samples else []):
        latents = sampler.latents(images.context([context]), images.features[[query]], samples, None, seed)
        results = to_pil(sampler.decode(latents, [*context, query]))
        rows.append((title, [images.files[row] for row in context], images.files[query], results))
    if rows:
        sampler.grid(rows).save(path)


def new_model(kind: Any, frozen: Frozen, stored: dict[str, Any]) -> nn.Module:
    torch.manual_seed(frozen.config.seed)
    model = kind(frozen.config).to(frozen.device)
    if stored:
        model.load_state_dict(stored.pop("weights"))
    return model


def main(args: argparse.Namespace, kind: Any = VICIS, source: type[Batches] = Batches) -> None:
    config, stored = settle(args, kind.__name__)
    frozen, images, episodes, tree = prepare(args, config, stored)
    batches = source(config, episodes, images, frozen.latents(images, args.cache), args.micro_sets)
    model = new_model(kind, frozen, stored)
    sampler = Sampler(model, frozen, Gallery(images, frozen, some_rows(images)) if frozen.retrieves else None)
    preview = partial(draw_preview, sampler, images, episodes, args.preview, args.out / "samples.png")
    train(model, frozen, batches, args, describe(args, images, tree), stored.pop("training", None), preview)
    if args.dataset == "toy" and not frozen.retrieves:
        say(str(score_toy(sampler, images, episodes)))


if __name__ == "__main__":
    run(lambda: main(training_flags(__doc__).parse_args()), MEMORY_ADVICE)
