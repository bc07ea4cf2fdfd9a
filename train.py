"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset folder --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet
"""

import argparse
import math
import os
import random
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # before torch loads; threads that spin crawl on a busy laptop
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import DATASETS, Batches, Frozen, Images, open_dataset
from eval import score
from model import VICIS, Batch, Config
from nanovicis import splits
from nanovicis.checkpoint import Stored, describe, make_model, make_room, save
from nanovicis.flags import (
    check_sizes,
    default_scoring,
    settings,
    should_compile,
    starting_point,
    training_flags,
)
from nanovicis.folders import Files
from nanovicis.hierarchy import Tree
from nanovicis.images import read_readable
from nanovicis.meter import Meter
from nanovicis.optim import Muon, descend, schedule
from nanovicis.outputs import owning, save_picture
from nanovicis.runtime import (
    WORLD,
    autocast,
    deferred_signals,
    gather,
    on_first_rank,
    pick_device,
    prefetched,
    progress,
    run,
    say,
)
from sample import Gallery, Sampler

LOG_EVERY = 50
HELD_OUT_BATCHES = 4
MEMORY_ADVICE = "add --resume with a lower --micro-sets or with --recompute, neither of which changes the result"


def make_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    hidden = {name: p for name, p in model.named_parameters() if config.muon_lr and p.ndim == 2 and min(p.shape) >= 32}
    rest = [p for name, p in model.named_parameters() if name not in hidden]
    adam = torch.optim.Adam(rest, config.lr, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(list(hidden.values()), config.muon_lr, config.weight_decay)] if hidden else [adam]


class Objective(nn.Module):
    """The whole forward pass as one module, which is what torch.compile and DistributedDataParallel take."""

    def __init__(self, model: Any, frozen: Frozen):
        super().__init__()
        self.model, self.frozen = model, frozen

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss({**batch, "context": self.frozen.set_tokens(batch["context"])})


def make_objective(model: nn.Module, frozen: Frozen, compiled: bool, recompute: bool) -> nn.Module:
    for block in model.modules():
        if hasattr(block, "recompute"):
            block.recompute = recompute  # type: ignore[assignment]
    objective = Objective(model, frozen)
    if compiled:
        torch._dynamo.config.cache_size_limit = 4 * frozen.config.max_set_size  # a graph for each shape of batch
        objective.compile(dynamic=False)
    if WORLD == 1:
        return objective
    return DistributedDataParallel(objective, broadcast_buffers=False, gradient_as_bucket_view=True)


def pieces(batch: Batch, config: Config, device: torch.device) -> list[tuple[float, Batch]]:
    """A rank's batch on its device, in pieces of at most `micro_sets`, each with its share of the global batch."""
    if device.type == "cuda":  # only pinned memory is safe to copy in the background
        batch = {name: x.pin_memory().to(device, non_blocking=True) for name, x in batch.items()}
    count = math.ceil(len(batch["t"]) / (config.micro_sets or config.sets))
    parts = {name: x.to(device).tensor_split(count) for name, x in batch.items()}
    return [(len(parts["t"][i]) / config.sets, {name: parts[name][i] for name in parts}) for i in range(count)]


def train_step(objective: Any, optimizers: list[Any], work: list[tuple[float, Batch]], rate: float) -> Tensor:
    """One optimiser step on this rank's `pieces`. Returns the global loss, or NaN if the gradient is not finite."""
    losses = []
    for i, (share, piece) in enumerate(work, 1):
        # Ranks exchange gradients once, with the last piece. They average them, and we want their sum.
        with objective.no_sync() if WORLD > 1 and i < len(work) else nullcontext():
            with autocast(piece["t"].device):
                loss = share * objective(piece)
            (WORLD * loss).backward()
        losses.append(loss.detach())
    total, norm = torch.stack(losses).sum(), descend(objective, optimizers, rate)
    if WORLD > 1:
        torch.distributed.all_reduce(total)
    return torch.where(norm.isfinite(), total, torch.nan)


@torch.no_grad()
def held_out_loss(objective: Objective, batches: list[Batch]) -> float:
    """The loss on the same held-out episodes each time, with the same noise and times."""
    config, device = objective.frozen.config, objective.frozen.device
    with autocast(device):
        total = sum(share * objective(piece) for batch in batches for share, piece in pieces(batch, config, device))
    return sum(gather(float(total))) / len(batches) if batches else math.nan


def train(
    sampler: Sampler, batches: Batches, unseen: Batches | None, args: argparse.Namespace, about: Stored, past: Stored
) -> None:
    """Train any model with a `loss(batch)`. `about` is the rest of its checkpoint; `past` is the state to resume."""
    model, frozen, config, device = sampler.model, sampler.frozen, sampler.config, sampler.frozen.device
    ckpt = args.out / "ckpt.pt"
    say(f"Training {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters on {WORLD} x {device.type}.")
    objective = make_objective(model, frozen, args.compile, args.recompute)
    optimizers, meter = make_optimizers(model, config), Meter(model, frozen, args.out / "log.csv", past.get("log"))
    losses, start = torch.zeros(config.steps, device=device), 0  # on the device, so a step need not wait to read one
    if past:
        start = len(past["losses"])
        losses[:start] = past.pop("losses")
        for optimizer in optimizers:
            optimizer.load_state_dict(past["optimizers"].pop(0))
        say(f"Resuming at step {start}.")

    def checkpoint(done: int) -> None:
        weights = {"weights": model.state_dict(), "fitted": frozen.unpublished.state_dict()}
        state = {"optimizers": [o.state_dict() for o in optimizers], "losses": losses[:done].clone()}
        on_first_rank(lambda: save(ckpt, about | weights | {"training": state | {"log": meter.lines}}))

    fixed = [unseen[step] for step in range(HELD_OUT_BATCHES)] if unseen else []
    steps, save_every = range(start, config.steps), args.save_every or max(500, config.steps // 50)
    usual_workers = 4 if device.type == "cuda" else 0
    stream = prefetched(batches.__getitem__, steps, usual_workers if args.workers is None else args.workers)
    with deferred_signals() as signals, progress(steps, initial=start, total=config.steps, desc="training") as bar:
        for step in bar:
            rate = schedule(step, config.steps, config.warmup, config.decay)
            losses[step] = train_step(objective, optimizers, pieces(meter.take(stream), config, device), rate)

            done = step + 1
            stopping = (WORLD == 1 or done % 5 == 0) and any(gather(bool(signals)))  # asking the ranks stalls a GPU
            logging = done % LOG_EVERY == 0 or done == config.steps
            saving = done % save_every == 0 or done == config.steps or stopping
            if (logging or saving) and not losses.isfinite().all():
                rates = "--lr and --muon-lr" if config.muon_lr else "--lr"
                raise ValueError(f"The loss is not finite by step {done}: lower {rates}, and add --resume.")
            if logging:
                loss = losses[step - step % LOG_EVERY : done].mean().item()
                gist = meter.log(done, loss, rate * config.lr, held_out_loss(Objective(model, frozen), fixed))
                bar.set_postfix_str(gist, refresh=False)
            if saving:
                checkpoint(done)
                if stopping:
                    say(f"Stopped and saved {ckpt} at step {done}: add --resume to go on.")
                    sys.exit(1)
            if saving and args.preview:
                on_first_rank(lambda: draw_preview(sampler, unseen or batches, "" if unseen else " (trained on)", args))
    say(f"Saved {ckpt}.{meter.verdict()}")


def draw_preview(sampler: Sampler, source: Batches, caveat: str, args: argparse.Namespace) -> None:
    """The same few episodes each time, as context | query | samples."""
    images, rows, path = source.images, list[Any](), args.out / "samples.png"
    try:
        for title, context, query in source.episodes.showcase(random.Random(0), 4):
            latents = sampler.latents(images.tokens([context]), images.features([query]), args.preview, None, len(rows))
            results = sampler.pictures(latents, barred=[*context, query])
            rows.append((title + caveat, [images.files[row] for row in context], images.files[query], results))
        save_picture(sampler.grid(rows), path)
    except Exception as error:  # whatever it is, the run is worth more than its preview
        say(f"Going on without a new {path}: {error}")


def fit_autoencoder(frozen: Frozen, files: Files, cache: str) -> None:
    """Rank 0 fits an autoencoder of our own, on training images alone, and all ranks get its weights."""
    images = Images(files, frozen, cache) if frozen.retrieves else None  # a PCA reads features
    rows = np.random.default_rng(0).permutation(images.rows if images else files.rows())[:20_000].tolist()

    def fit() -> dict[str, Tensor]:
        network, device = frozen.autoencoder, next(frozen.autoencoder.parameters()).device
        if images:
            network.fit(images.features(rows))
        else:
            pictures, complaints = read_readable(files, rows, network.size)
            network.fit(pictures[[row not in complaints for row in rows]].to(device))
        return {name: x.cpu() for name, x in network.state_dict().items()}

    frozen.autoencoder.load_state_dict(on_first_rank(fit))


def prepare(args: argparse.Namespace, config: Config, stored: Stored, dataset: Any) -> tuple[Images, Tree]:
    """The training images, with their frozen networks fitted and cached, and the concept tree."""
    files = dataset.files("train")
    dataset.trainable(files)  # refuses a hopeless folder now, and not after the cache is built
    torch.manual_seed(config.seed)
    frozen = Frozen(config, pick_device(args.device, config.use_gpu), stored)
    check_sizes(args, frozen.config)
    args.compile = should_compile(args, config, frozen.device)
    if hasattr(frozen.autoencoder, "fit") and not stored:
        fit_autoencoder(frozen, files, args.cache)
    images = Images(files, frozen, args.cache)
    tree = dataset.trainable(images.files)
    if unused := ", ".join(sorted(set(files.classes) - set(tree.classes))):
        say(f"Leaving out classes that are not in the tree, or have under {splits.FEWEST} images: {unused}")
        images.rows = images.files.only({label: images.classes[label] for label in tree.classes}).rows()
    if stored.get("tree") and stored["tree"] != tree.children:
        raise ValueError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
    say(f"{len(tree.children)} concepts, with {len(tree.parent)} instantiations.")
    return images, tree


def main(args: argparse.Namespace, kind: Any = VICIS, source: Any = Batches, datasets: Any = DATASETS) -> None:
    """An experiment brings its own `kind` of model, `source` of batches or table of `datasets`."""
    pick_device(args.device)  # joins the other ranks
    args.out = args.out or Path("runs", args.dataset)
    with owning(args.out):
        stored, resuming = starting_point(args, kind.__name__)
        preset, config = settings(args, stored, resuming, datasets[args.dataset].preset)
        torch.set_num_threads(config.threads or torch.get_num_threads())
        args.data = args.data or Path(stored["data"] if resuming else f"data/{args.dataset}")
        dataset = open_dataset(args, stored, datasets)
        images, tree = prepare(args, config, stored, dataset)
        frozen, config = images.frozen, images.frozen.config
        torch.manual_seed(config.seed)
        sampler = Sampler(make_model(kind, config, stored).to(frozen.device), frozen)
        on_first_rank(lambda: make_room(args.out / "ckpt.pt", sampler.model, stored, config.steps))

        about = describe(args, stored, images.files) | {"kind": kind.__name__, "preset": preset, "config": config}
        about["tree"] = tree.children
        dataset.stored, dataset.tree_file = about, None  # from here on, it serves the model that is being trained
        batches, unseen = source(config, dataset.episodes(images), images), None
        try:
            held_out = Images(dataset.files("val"), frozen, args.cache)
            unseen = source(replace(config, seed=0), dataset.episodes(held_out), held_out)
            on_first_rank(lambda: dataset.report_fit(held_out, args.out))
            say(f"{len(images.rows)} images train and {len(held_out.rows)} are held out.")
        except ValueError as error:
            say(f"This run cannot tell how well it does on new images. {error}")
        sampler.gallery = Gallery((unseen or batches).images) if frozen.retrieves else None

        train(sampler, batches, unseen, args, about, past=stored.get("training", {}))
        try:
            if config.final_score and unseen:
                say(str(score(sampler, dataset, held_out, default_scoring(args.cache))))
        except (ValueError, OSError) as error:
            say(f"The model is saved, but has no score. {error}")


if __name__ == "__main__":
    run(lambda: main(training_flags(__doc__, DATASETS).parse_args()), MEMORY_ADVICE)
