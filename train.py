"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset folder --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet

A step: `Batches` in data.py draws episodes, `VICIS.loss` in model.py scores them, and `train_step` moves the weights.
Under torchrun each of WORLD processes, a rank, takes a part of the batch. Otherwise WORLD is 1.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # before torch loads; threads that spin crawl on a busy laptop
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from data import DATASETS, Batches, Episodes, make_episodes, pieces
from eval import score
from model import VICIS, Batch
from nanovicis.checkpoint import make_model
from nanovicis.journal import Journal
from nanovicis.optim import Muon
from nanovicis.parallel import exchanging, make_objective
from nanovicis.prepare import Data, prepare
from nanovicis.presets import Config
from nanovicis.report import Report
from nanovicis.run import Run, resolved, training_flags
from nanovicis.runtime import WORLD, on_first_rank, run_script, say
from nanovicis.trials import Scoring
from nanovicis.watch import Watch
from sample import Sampler

MEMORY_ADVICE = "add --resume with a lower --micro-sets or with --recompute, neither of which changes the result"


def make_optimizers(model: nn.Module, config: Config) -> list[Optimizer]:
    """Adam. Departure: with a `muon_lr`, the matrices go to Muon, which steps equally far along all their axes."""
    # A matrix with a short side is an input, an output or a list of tokens, and stays with Adam.
    matrices = [p for p in model.parameters() if config.muon_lr and p.ndim == 2 and min(p.shape) >= 32]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    adam = torch.optim.Adam(rest, config.lr, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(matrices, config.muon_lr, config.weight_decay)] if matrices else [adam]


def schedule(step: int, config: Config) -> float:
    """The share of the full learning rate: it rises, holds, and over the last `lr_decay` of the steps falls."""
    rising = (step + 1) / max(config.warmup, 1)
    falling = (config.steps - step) / max(config.lr_decay * config.steps, 1)
    return min(rising, 1, falling)


def set_rate(optimizer: Optimizer, share: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = share * optimizer.defaults["lr"]


def backward(objective: nn.Module, work: list[tuple[float, Batch]]) -> Tensor:
    """Add up the gradient of the step's loss, over the pieces of this rank's batch and over the WORLD of ranks."""
    losses = []
    for i, (share, piece) in enumerate(work, 1):
        with exchanging(objective, now=i == len(work)):  # ranks exchange gradients once, with the last piece
            loss = share * objective(piece)  # `VICIS.loss`, after the encoder if the context is not cached
            (WORLD * loss).backward()  # the exchange divides by WORLD, and `share` has done so already
        losses.append(loss.detach())
    total = torch.stack(losses).sum()
    if WORLD > 1:
        torch.distributed.all_reduce(total)
    return total


def train_step(
    objective: nn.Module, optimizers: list[Optimizer], work: list[tuple[float, Batch]], rate: float
) -> Tensor:
    loss = backward(objective, work)
    nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
    for optimizer in optimizers:
        set_rate(optimizer, rate)
        optimizer.step()
        optimizer.zero_grad()
    return loss


@dataclass(frozen=True)
class Parts:
    """What an experiment may replace."""

    model: type[Any] = VICIS
    episodes: Callable[..., Episodes] = make_episodes
    batches: type[Batches] = Batches
    score: Callable[..., Report] = score


def train(run: Run, parts: Parts) -> None:
    config = run.config
    device = run.frozen.device
    data = prepare(run)  # splits the images, and runs the frozen networks on each once
    episodes = parts.episodes(data.dataset, data.images.files, config.hold_out)
    batches = parts.batches(config, episodes, data.images)

    torch.manual_seed(config.seed)
    model = make_model(parts.model, config, run.start).to(device)  # new, or with a checkpoint's weights
    objective = make_objective(model, run.frozen, run.machine)  # `model.loss`, in the machine's precision
    optimizers = make_optimizers(model, config)

    sampler = Sampler(model, run.frozen, data.dataset.cache)
    watch = Watch(sampler, batches, held_out_batches(run, data, parts), run.machine.micro_sets)
    with Journal(run, data, optimizers, watch) as journal:
        for step, batch in journal.steps(batches):  # `batches[step]`, from where the run stopped
            work = pieces(batch, config.sets, run.machine.micro_sets, device)
            loss = train_step(objective, optimizers, work, schedule(step, config))
            journal.record(step, loss)  # logs, saves, previews, stops

    if config.final_score and data.held_out:
        try:
            report = parts.score(sampler, data.dataset, data.held_out, Scoring(effort=run.length))
            say(str(report))
            on_first_rank(lambda: report.save(run.plan.out / "scores.json"))
        except (ValueError, OSError) as error:
            say(f"The model is saved, but has no score. {error}")


def held_out_batches(run: Run, data: Data, parts: Parts) -> Batches | None:
    if data.held_out:
        try:
            episodes = parts.episodes(data.dataset, data.held_out.files, run.config.hold_out)
            return parts.batches(run.config, episodes, data.held_out)
        except ValueError as error:
            say(f"This run cannot tell how well it does on new images. {error}")
    return None


def main() -> None:
    flags = vars(training_flags(__doc__).parse_args())
    with resolved(flags, "VICIS", DATASETS) as run:  # flags, preset and checkpoint, as one record
        train(run, Parts())


if __name__ == "__main__":
    run_script(main, MEMORY_ADVICE)
