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

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batches, Episodes, Frozen, Images, TreeEpisodes, open_split, trainable
from model import VICIS, Batch, Block, Config
from nanovicis import hierarchy
from nanovicis.checkpoint import save
from nanovicis.flags import settle, training_flags
from nanovicis.folders import FEWEST, Files
from nanovicis.hierarchy import Tree
from nanovicis.images import read_readable, to_pil
from nanovicis.meter import peak_flops, step_flops
from nanovicis.runtime import WORLD, autocast, deferred_signals, gather, on_first_rank, prefetched, progress, run, say
from sample import Gallery, Sampler
from toy.episodes import ToyEpisodes
from toy.score import score_toy

LOG_EVERY = 50
MEMORY_ADVICE = "lower --micro-sets or add --recompute, neither of which changes the result"


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of a stack of wide matrices close to 1, by Newton-Schulz steps."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Momentum whose step moves a matrix equally far along all its singular directions (Jordan et al., 2024).

    torch.optim.Muon works in bf16, which most CPUs only emulate. This one takes a group of same-shaped matrices
    in one fp32 product.
    """

    MOMENTUM = 0.9

    def __init__(self, matrices: list[nn.Parameter], lr: float):
        shapes = sorted({matrix.shape for matrix in matrices})
        super().__init__([{"params": [m for m in matrices if m.shape == shape]} for shape in shapes], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            grads = torch.stack([matrix.grad for matrix in group["params"]])
            state = self.state[group["params"][0]]
            state["momentum"] = grads + self.MOMENTUM * state.get("momentum", 0)
            ahead = grads + self.MOMENTUM * state["momentum"]  # Nesterov
            _, rows, columns = ahead.shape
            steps = orthogonalise(ahead.mT).mT if rows > columns else orthogonalise(ahead)
            for matrix, step in zip(group["params"], steps, strict=True):
                matrix.sub_(step, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def make_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    hidden = {name: p for name, p in model.named_parameters() if config.muon_lr and p.ndim == 2 and min(p.shape) >= 32}
    rest = [p for name, p in model.named_parameters() if name not in hidden]
    adam = torch.optim.Adam(rest, config.lr, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(list(hidden.values()), config.muon_lr)] if hidden else [adam]


def schedule(step: int, config: Config) -> float:
    """The share of the full learning rate: it rises, holds, and over the last `decay` of the run falls."""
    return min((step + 1) / max(config.warmup, 1), 1, (config.steps - step) / max(config.decay * config.steps, 1))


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
    peak, steps, costs = WORLD * peak_flops(device), range(start, config.steps), {}
    bar = progress(steps, initial=start, total=config.steps, desc="training")
    with deferred_signals() as signals, prefetched(batches, steps, args.workers, device) as stream:
        since, clock, waited, flops = start, time.perf_counter(), 0.0, 0.0
        for step in bar:
            asked = time.perf_counter()
            pieces = next(stream)
            waited += time.perf_counter() - asked
            if (size := batches.set_size(step)) not in costs:
                costs[size] = step_flops(model, frozen, pieces[0])
            flops += costs[size]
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


def concept_tree(args: argparse.Namespace, classes: list[str], stored: dict[str, Any]) -> Tree:
    if args.hierarchy:
        return hierarchy.from_json(args.hierarchy, classes)
    if "training" in stored:
        return Tree(stored["tree"])
    return hierarchy.from_wordnet(classes) if args.dataset == "imagenet" else hierarchy.from_folders(classes)


def some_rows(images: Images) -> np.ndarray:
    """Plenty for a PCA and for the gallery of a preview, however large the dataset."""
    return np.random.default_rng(0).permutation(images.rows)[:20_000]


def encode(
    args: argparse.Namespace, config: Config, stored: dict[str, Any], files: Files, rows: list[int]
) -> tuple[Frozen, Images]:
    """Cache the features. A new run first fits an autoencoder of our own, on rank 0 and on `rows` alone."""

    def fit_toy() -> dict[str, Tensor]:
        pictures, complaints = read_readable(files, random.Random(0).sample(rows, min(len(rows), 4096)), 36)
        pictures = pictures[[i not in complaints for i in range(len(pictures))]]
        frozen.autoencoder.cpu().requires_grad_().fit(pictures, config.fit_steps)
        return frozen.fitted()

    def fit_pca() -> dict[str, Tensor]:
        frozen.autoencoder.fit(images.features[some_rows(images)])
        return frozen.fitted()

    if "training" in stored and stored["fingerprint"] != files.fingerprint:
        raise ValueError(f"The images in {args.data} are not the resumed run's: restore them, or use --init.")
    torch.manual_seed(config.seed)
    frozen = Frozen(config, args.device, stored.get("fitted"))
    if config.autoencoder == "toy" and not stored:
        frozen.autoencoder.load_state_dict(on_first_rank(fit_toy))
        frozen.autoencoder.requires_grad_(False).to(frozen.device)
    images = Images(files, frozen, args.cache)
    if frozen.retrieves and not stored:
        frozen.autoencoder.load_state_dict(on_first_rank(fit_pca))
    return frozen, images


def prepare(args: argparse.Namespace, config: Config, stored: dict[str, Any]) -> tuple[Frozen, Images, Any, Tree]:
    """The frozen networks, the images, the source of episodes and its tree. `stored` is a checkpoint, or empty."""
    files = open_split({"dataset": args.dataset}, args.data, "train")
    if args.dataset == "toy":
        toy = ToyEpisodes(args.data, files)
        frozen, images = encode(args, config, stored, files, toy.training)
        if images.features.complaints:
            raise ValueError(f"The toy needs every picture in {args.data}: draw it again with toy/make_shapes.py.")
        return frozen, images, toy, Tree({})

    tree = on_first_rank(lambda: concept_tree(args, list(files.classes), stored))
    trainable(tree, files.classes, files)  # refuses a hopeless folder now, and not after the cache is built
    frozen, images = encode(args, config, stored, files, list(range(len(files))))
    tree = trainable(tree, images.classes, files)
    if "training" in stored and stored["tree"] != tree.children:
        raise ValueError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
    say(f"{len(tree.children)} concepts over {len(tree.classes)} classes.")
    if unused := sorted(set(files.classes) - set(tree.classes)):
        say(f"Leaving out {len(unused)} class(es), not in the tree or under {FEWEST} images: {', '.join(unused)}")
    return frozen, images, TreeEpisodes(tree, images.classes), tree


def describe(args: argparse.Namespace, images: Images, tree: Tree) -> dict[str, Any]:
    """What a checkpoint records of its run, for a resume and for eval.py."""
    data = {"dataset": args.dataset, "data": str(args.data.resolve()), "fingerprint": images.files.fingerprint}
    return {"preset": args.model, "tree": tree.children, **data}


def new_model(kind: Any, frozen: Frozen, stored: dict[str, Any]) -> nn.Module:
    torch.manual_seed(frozen.config.seed)
    model = kind(frozen.config).to(frozen.device)
    if stored:
        model.load_state_dict(stored.pop("weights"))
    return model


def main(
    args: argparse.Namespace,
    kind: Any = VICIS,
    source: type[Batches] = Batches,
    data: Any = prepare,
    score: Any = score_toy,
) -> None:
    config, stored = settle(args, kind.__name__)
    frozen, images, episodes, tree = data(args, config, stored)
    batches = source(config, episodes, images, frozen.latents(images, args.cache), args.micro_sets)
    model = new_model(kind, frozen, stored)
    sampler = Sampler(model, frozen, Gallery(images, frozen, some_rows(images)) if frozen.retrieves else None)
    preview = partial(draw_preview, sampler, images, episodes, args.preview, args.out / "samples.png")
    train(model, frozen, batches, args, describe(args, images, tree), stored.pop("training", None), preview)
    if args.dataset == "toy" and not frozen.retrieves:
        say(str(score(sampler, images, episodes)))


if __name__ == "__main__":
    run(lambda: main(training_flags(__doc__).parse_args()), MEMORY_ADVICE)
