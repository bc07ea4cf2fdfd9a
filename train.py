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
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import hierarchy
from data import Batches, Episodes, Frozen, Images, TreeEpisodes, read_readable
from eval import score_toy
from flops import peak_flops, step_flops
from layouts import FEWEST, Files, list_images
from model import VICIS, Batch, Block, Config, save
from optim import make_optimizers, schedule
from runtime import WORLD, autocast, deferred_signals, gather, on_first_rank, pick_device, prefetched, progress, run, say
from sample import Gallery, Sampler, to_pil
from settings import settle, training_flags
from toy.episodes import ToyEpisodes

LOG_EVERY = 50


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
    model: nn.Module, frozen: Frozen, batches: Any, args: argparse.Namespace, run: dict[str, Any], preview: Callable[[], None]
) -> None:
    """Train any model with a `loss(batch)` on `batches[step]`. `run` is kept in the checkpoint, or comes from one."""
    config, device, ckpt = frozen.config, frozen.device, args.out / "ckpt.pt"
    objective = make_objective(model, frozen, device.type == "cuda" if args.compile is None else args.compile, args.recompute)
    optimizers = make_optimizers(model, config)
    losses, start = torch.zeros(config.steps, device=device), 0  # on the device, so a step need not wait to read one
    log = ["step,loss,lr,seconds_per_step,utilisation,data_wait"]
    if past := run.pop("training", None):
        start, log = len(past["losses"]), past["log"]
        losses[:start] = past["losses"]
        for optimizer in optimizers:
            optimizer.load_state_dict(past["optimizers"].pop(0))
        say(f"Resuming at step {start}.")

    def checkpoint(done: int) -> None:
        training = {"optimizers": [o.state_dict() for o in optimizers], "losses": losses[:done].clone(), "log": log}
        weights = {"kind": type(model).__name__, "weights": model.state_dict(), "fitted": frozen.fitted()}
        on_first_rank(lambda: save(ckpt, {**run, **weights, "config": config, "training": training}))

    def write_log() -> None:
        on_first_rank(lambda: (args.out / "log.csv").write_text("\n".join(log) + "\n"))

    write_log()
    if not past:
        checkpoint(0)  # a disk without room for it shows now, not hours in
    save_every = args.save_every or max(500, config.steps // 50)
    workers = (8 if device.type == "cuda" else 0) if args.workers is None else args.workers
    peak, steps = WORLD * peak_flops(device), range(start, config.steps)
    bar = progress(steps, initial=start, total=config.steps, desc="training")
    with deferred_signals() as signals, prefetched(batches, steps, workers, device) as stream:
        since, clock, waited, flops = start, time.perf_counter(), 0.0, 0.0
        for step in bar:
            asked = time.perf_counter()
            pieces = next(stream)
            waited += time.perf_counter() - asked
            flops += step_flops(config, pieces[0]["context"].shape[1])
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = optimizer.defaults["lr"] * schedule(step, config)
            losses[step] = train_step(objective, optimizers, pieces, config.sets, device)

            done, stopping = step + 1, any(gather(bool(signals)))
            logging = done % LOG_EVERY == 0 or done == config.steps
            saving = done % save_every == 0 or done == config.steps or stopping
            if (logging or saving) and not losses.isfinite().all():
                raise ValueError(f"The loss is not finite by step {done}; {ckpt} is from before that: train with a lower --lr.")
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


def concept_tree(args: argparse.Namespace, classes: list[str], stored: dict[str, Any]) -> hierarchy.Tree:
    """The tree over the classes that are present."""
    if args.hierarchy:
        tree = hierarchy.from_json(args.hierarchy, classes)
    elif "training" in stored:
        tree = hierarchy.Tree(stored["tree"])
    else:
        tree = hierarchy.from_wordnet(classes) if args.dataset == "imagenet" else hierarchy.from_folders(classes)
    return tree


def trainable(tree: hierarchy.Tree, classes: dict[str, np.ndarray], data: Path) -> hierarchy.Tree:
    """The part of the tree whose classes have enough images."""
    tree = tree.restrict({label for label, rows in classes.items() if len(rows) >= FEWEST})
    if len(tree.children) < 2:
        raise ValueError(
            f"{data} gives {len(tree.children)} concept(s), so a context would have nothing to say: group classes of "
            f"{FEWEST} or more images under two or more, as in animal/cat, animal/dog, vehicle/bus, vehicle/car."
        )
    return tree


def fit_toy_autoencoder(frozen: Frozen, files: Files, rows: list[int]) -> None:
    def fit() -> dict[str, Tensor]:
        chosen = random.Random(0).sample(rows, min(len(rows), 4096))
        images, complaints = read_readable(files, chosen, frozen.autoencoder.size)
        frozen.autoencoder.cpu().requires_grad_().fit(images[[i not in complaints for i in range(len(images))]], frozen.config.fit_steps)
        return frozen.fitted()

    frozen.autoencoder.load_state_dict(on_first_rank(fit))
    frozen.autoencoder.requires_grad_(False).to(frozen.device)


def draw_preview(sampler: Sampler, images: Images, episodes: Episodes, samples: int, path: Path) -> None:
    """The same few episodes each time, as context | query | samples."""
    rows = []
    for seed, (title, context, query) in enumerate(episodes.showcase(random.Random(0), 4) if samples else []):
        latents = sampler.latents(images.context([context]), images.features[[query]], samples, sampler.config.guidance, seed)
        *examples, shown = sampler.show([images.files[row] for row in [*context, query]])
        rows.append((title, examples, shown, [to_pil(picture) for picture in sampler.decode(latents, [query])]))
    if rows:
        sampler.grid(rows).save(path)


def main(kind: Callable[[Config], nn.Module] = VICIS) -> None:
    args = training_flags(__doc__).parse_args()
    device = pick_device(args.device)
    config, stored = settle(args, kind)
    toy = args.dataset == "toy"
    if toy and not args.data.is_dir():
        raise ValueError(f"{args.data} is not a folder: draw the toy first, with toy/make_shapes.py.")
    files = on_first_rank(lambda: list_images(args.data, None if toy else "train", nested=args.dataset == "folder"))
    episodes: Any
    if toy:
        episodes, tree = ToyEpisodes(args.data, files), hierarchy.Tree({})
    else:
        tree = trainable(on_first_rank(lambda: concept_tree(args, list(files.classes), stored)), files.classes, args.data)
    if "training" in stored and stored["fingerprint"] != files.fingerprint:
        raise ValueError(f"The images in {args.data} are not those of the run to resume: restore them, or use --init.")

    torch.manual_seed(config.seed)
    frozen = Frozen(config, device, stored.get("fitted"))
    if config.autoencoder == "toy" and not stored:
        fit_toy_autoencoder(frozen, files, episodes.training if toy else list(range(len(files))))
    images = Images(files, frozen, args.cache)
    rows = np.random.default_rng(0).permutation(images.rows)[:20_000]  # plenty for a PCA and for a preview's gallery
    if frozen.retrieves and not stored:
        frozen.autoencoder.load_state_dict(on_first_rank(lambda: frozen.autoencoder.fit(images.features[rows]) or frozen.fitted()))
    if toy and images.features.complaints:
        raise ValueError(f"The toy needs every picture in {args.data}: draw it again with toy/make_shapes.py.")
    if not toy:
        tree = trainable(tree, images.classes, args.data)
        episodes = TreeEpisodes(tree, images.classes)
        say(f"{len(tree.children)} concepts over {len(tree.classes)} classes.")
        if unused := sorted(set(files.classes) - set(tree.classes)):
            say(f"Not training on {len(unused)} class(es), outside the tree or under {FEWEST} images: {', '.join(unused)}")
    if "training" in stored and stored["tree"] != tree.children:
        raise ValueError("--hierarchy differs from the run to resume: leave it out, or use --init.")
    batches = Batches(config, episodes, images, frozen.latents(images, args.cache), args.micro_sets)

    torch.manual_seed(config.seed)
    model = kind(config).to(device)
    if stored:
        model.load_state_dict(stored.pop("weights"))
    say(f"Preset {args.model}: {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters on {WORLD} x {device.type}.")
    sampler = Sampler(model, frozen, Gallery(images, frozen, rows) if frozen.retrieves else None)
    run = {
        "preset": args.model,
        "dataset": args.dataset,
        "data": str(args.data.resolve()),
        "fingerprint": files.fingerprint,
        "tree": tree.children,
        "training": stored.pop("training", None),
    }
    train(model, frozen, batches, args, run, lambda: draw_preview(sampler, images, episodes, args.preview, args.out / "samples.png"))
    if toy and not frozen.retrieves:
        say(str(score_toy(sampler, images, episodes)))


if __name__ == "__main__":
    run(main, "lower --micro-sets or add --recompute, neither of which changes the result")
