"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset folder --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet

From Python, `train(dataset="toy", steps=300)` takes the same flags and returns a Sampler.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import DATASETS, Batches, Dataset, Source, Table, Toy, load_data, micro_batches, open_dataset
from eval import Scoring, evaluate, publish
from model import VICIS, Batch
from nanovicis.checkpoint import FORMAT, load_checkpoint, make_model
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets import clusters
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.images import save_picture
from nanovicis.distributed import RANK, WORLD_SIZE, all_gather, on_rank0, prefetch, print0, progress
from nanovicis.evaluation.report import Report
from nanovicis.evaluation.retrieval import Gallery
from nanovicis.files import UserError, atomic_write, lock_folder, write_json
from nanovicis.hardware import Compute, pick_compute, should_compile, wrap_blocks
from nanovicis.muon import Muon
from nanovicis.naming import known_concepts
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import PRESETS, Config, suitable_steps
from nanovicis.run import (
    Run,
    attempt,
    frozen_networks,
    refuse_a_full_disk,
    rest_after,
    resume,
    settings,
    starting_point,
    stop_signals,
    training_compute,
)
from nanovicis.training_log import Log
from sample import Sampler
from toy.judge import check_autoencoder

LOG_EVERY = 50
COMMON_FLAGS = ["dataset", "data", "table", "attributes", "model", "out", "resume", "init", "steps", "seed", "device"]
COMMON_FLAGS += ["micro_sets"]
MEMORY_ADVICE = "add --resume with a lower --micro-sets or with --recompute, neither of which changes the result"


@dataclass(frozen=True)
class Parts:
    """What an experiment may replace."""

    model: type = VICIS
    datasets: Mapping[str, type[Dataset]] = field(default_factory=lambda: DATASETS)
    batches: type[Batches] = Batches
    evaluate: Callable[..., Report] = evaluate


# A step. Under torchrun each of WORLD_SIZE processes, a rank, takes a part of the batch.


def make_optimizers(model: nn.Module, config: Config, compute: Compute) -> dict[str, Any]:
    """Adam. Departure: with a `muon_lr`, the matrices go to Muon, which steps equally far along all their axes."""
    # A matrix with a short side is an input, an output or a list of tokens: it stays with Adam, and does not decay.
    matrices = [p for p in model.parameters() if p.ndim == 2 and min(p.shape) >= 32]
    matrices = matrices if config.muon_lr or config.weight_decay else []
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    adam = torch.optim.AdamW(rest, config.lr, betas=(0.9, 0.99), weight_decay=0, fused=True)
    if matrices and config.muon_lr:
        return {"adam": adam, "muon": Muon(matrices, config.muon_lr, config.weight_decay, compute.dtype(config.width))}
    if matrices:
        adam.add_param_group({"params": matrices, "weight_decay": config.weight_decay})
    return {"adam": adam}


def schedule(step: int, config: Config) -> float:
    """The share of the full learning rate: warmup, constant, and linear decay over the last `lr_decay` of steps."""
    warmup = (step + 1) / max(config.warmup, 1)
    decay = (config.steps - step) / max(config.lr_decay * config.steps, 1)
    return min(warmup, 1, decay)


def losses_of(model: nn.Module, frozen: Frozen, batch: Batch) -> dict[str, Tensor]:
    context = frozen.context_tokens(batch["context"])  # the encoder runs here if its tokens are too many to cache
    with frozen.compute.autocast(frozen.config.width):
        return model(batch | {"context": context})


def train_step(ddp: Any, frozen: Frozen, optimizers: dict[str, Any], batch: Batch, step: int) -> dict[str, Tensor]:
    """Returns each loss, as its mean over the global batch."""
    config = frozen.config
    ddp.train()
    torch.manual_seed(hash((config.seed, step, RANK)))  # so that a model with dropout, too, resumes exactly
    totals: dict[str, Any] = defaultdict(float)
    parts = micro_batches(batch, config, frozen.device)
    for i, (share, micro_batch) in enumerate(parts, 1):  # gradient accumulation
        with ddp.no_sync() if WORLD_SIZE > 1 and i < len(parts) else nullcontext():  # one all-reduce, with the last
            losses = losses_of(ddp, frozen, micro_batch)
            loss = share * torch.stack(list(losses.values())).sum()
            (WORLD_SIZE * loss).backward()  # DDP averages over the ranks, and `share` has done so already
        for name in losses:
            totals[name] += share * losses[name].detach()
    if WORLD_SIZE > 1:
        for total in totals.values():
            torch.distributed.all_reduce(total)

    nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] = schedule(step, config) * optimizer.defaults["lr"]
        optimizer.step()
        optimizer.zero_grad(set_to_none=WORLD_SIZE == 1)  # under DDP, gradients are views of its buckets
    return totals


# Between the steps: the model on held-out images.


def validator(sampler: Sampler, held_out: Batches) -> Callable[[], dict[str, float]]:
    """Each check has the same episodes, noise and times, and costs as many FLOPs as one training step."""
    model, frozen = sampler.model, sampler.frozen
    config = replace(held_out.config, seed=0, sets=max(WORLD_SIZE, held_out.config.sets // 2), feature_noise=0)
    source = replace(held_out, config=config)
    batches = [source[step] for step in range(3)]
    others = [source.wrong_contexts(step) for step in range(3)]
    swapped = [batch | {"context": x} for batch, x in zip(batches, others, strict=True) if x is not None]
    has_wrong_contexts = all(all_gather(len(swapped) == len(batches)))

    def flow_loss(batches: list[Batch]) -> float:
        parts = (part for batch in batches for part in micro_batches(batch, config, frozen.device))
        total = sum(share * losses_of(model, frozen, batch)["loss"] for share, batch in parts)
        return sum(all_gather(float(total))) / len(batches)

    @torch.no_grad()
    def validate() -> dict[str, float]:
        model.eval()
        figures = {"held_out_loss": flow_loss(batches)}
        if has_wrong_contexts:  # the share by which the loss rises under sets of other concepts
            figures["set_gain"] = flow_loss(swapped) / figures["held_out_loss"] - 1
        if isinstance(model, VICIS):
            directions = sampler.span(frozen.context_tokens(batches[0]["context"][:4]))
            figures["directions"] = float(distinct_directions(directions).mean())
        return figures

    return validate


def distinct_directions(directions: Tensor) -> Tensor:
    """How many of each set's unit directions (B, K, D) are in effect distinct: K if orthogonal, 1 if all alike."""
    return directions.shape[1] ** 2 / (directions @ directions.mT).square().sum((1, 2))


def preview(sampler: Sampler, batches: Batches, samples: int, caveat: str, path: Path) -> None:
    """The same few episodes each time, as context | query | samples."""
    images, rows = batches.images, []
    for seed, (title, context, query) in enumerate(batches.episodes.showcase(random.Random(0), 4)):
        tokens, features = images.tokens([context]), images.features([query])
        latents = sampler.latents(tokens, features, samples, None, seed)
        results = sampler.pictures(latents, [*context, query], sampler.pull(tokens, features, sampler.gallery))
        rows.append((title + caveat, [images.files[row] for row in context], images.files[query], results))
    save_picture(sampler.grid(rows), path, "run")


def show_groups(dataset: Dataset, frozen: Frozen, folder: Path) -> None:
    splits = [dataset.classified(files, frozen) for files in dataset.listings.values() if files]
    clusters.write_groups(Tree(dataset.known), splits, folder)
    print0(f"{folder} has a sheet of each group, a set from each in sets.txt, and each photo's group in photos.csv.")


# The run.


def train(*, parts: Parts | None = None, **flags: Any) -> Sampler:
    """It takes the flags of the command line, with _ for -."""
    if unknown := set(flags) - {one.name for one in (*fields(Source), *fields(Run), *fields(Config))}:
        raise TypeError(f"train() has no flag {min(unknown)}")
    run, source = from_flags(Run, flags), from_flags(Source, flags)
    pick_compute(run)  # under torchrun, this calls init_process_group: from here on the ranks can talk
    if not run.out:
        dataset = source.dataset or (load_checkpoint(run.init, None)["dataset"] if run.init else "toy")
        run = replace(run, out=Path("runs", dataset))
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())  # a notebook gets its own number back
        on_rank0(lambda: cleanup.enter_context(lock_folder(run.out)))
        return train_in_folder(run, source, flags, parts or Parts())


def planned_steps(dataset: Dataset, config: Config, preset: str, resumes: bool) -> int:
    """The preset's steps for this dataset. Counting its photos refuses a hopeless one before anything is cached."""
    photos = len(dataset.seen.digests)
    if not resumes:
        usable = dataset.trainable(dataset.listed("train") or dataset.read("train"), config.hold_out)
        photos = len(usable.rows())
        if not dataset.lacks_concepts(usable) and isinstance(concepts := dataset.concepts(usable), Tree):
            print0(concepts.outline())
    return round(dataset.steps_factor * (PRESETS.get(preset, config).steps or suitable_steps(photos)))


def train_in_folder(run: Run, source: Source, flags: dict[str, Any], parts: Parts) -> Sampler:
    # The settings, and the device.
    start = starting_point(run, parts.model.__name__)  # the checkpoint to resume or to fine-tune, if any
    resumed = start.get("training", {}) if start else {}
    dataset = open_dataset(source, Cache(run.cache), start, not resumed, parts.datasets)
    preset = run.model or (start["preset"] if start else dataset.preset)
    config = settings(flags, preset, isinstance(dataset, Table), start)
    compute = training_compute(run, preset, config, resumed.get("precision", "auto"))
    device = compute.device

    # The data.
    usual_steps = planned_steps(dataset, config, preset, bool(resumed))
    if config.steps == 0 or (start is None and "steps" not in flags):
        config = replace(config, steps=usual_steps)
    if start is None and "fit_steps" not in flags:
        config = replace(config, fit_steps=round(dataset.steps_factor * config.fit_steps))
    frozen = frozen_networks(flags, config, compute, start)
    config = frozen.config  # with the sizes that those networks state
    batches, held_out = load_data(dataset, frozen, start, parts.batches)

    # The model.
    torch.manual_seed(config.seed)
    model = make_model(parts.model, config, start).to(device)
    compiles = should_compile(run.compile, config.width, device)
    wrap_blocks([*model.modules(), *frozen.encoder.modules()], compiles, config.recompute)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else model
    optimizers = make_optimizers(model, config, compute)
    sampler = Sampler(model, frozen, dataset.cache)

    # All that changes as it trains. Whatever is in `state` is saved, and restored by a resume.
    state = {"model": model, **optimizers}
    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros(config.steps, device=device))  # of each step, by name
    first_step = resume(start, state, losses, config.steps) if start and resumed else 0
    on_rank0(lambda: refuse_a_full_disk(run.out, model))
    log = Log(run.out / "log.csv", resumed.get("log", []), model, frozen)

    # What a checkpoint holds.
    root = dataset.root.resolve()
    tables = [table.resolve() for table in dataset.source.table]
    about = {"kind": parts.model.__name__, "preset": preset, "dataset": dataset.source.dataset, "data": str(root)}
    began = {
        "precision": compute.precision,
        "init": resumed.get("init", str(run.init.resolve()) if run.init else ""),
        "photos": batches.images.files.record(),  # the digests of those that train, by class
        "listed": deepcopy(resumed.get("listed", torch.from_numpy(dataset.read("train").digests))),  # and of all
    }
    del start, resumed  # with them goes the map of the old file, which would hold on to its disk space

    def save() -> None:
        checkpoint = about | {
            "format": FORMAT,
            "config": asdict(config),
            "weights": sampler.model.state_dict(),  # those that sample; shared with `state`, they are stored once
            "frozen": frozen.state_dict(),
            "tables": [(path.relative_to(root) if path.is_relative_to(root) else path).as_posix() for path in tables],
            "tree": dataset.known,
            "concepts": sampler.known,
            "seen": dataset.seen.state_dict(),  # so that no photo that it has learned from is ever scored
        }
        training = {  # only a resume needs this, and export.py drops it
            "state": {name: part.state_dict() for name, part in state.items()},
            "losses": {name: history[:done].clone() for name, history in losses.items()},
            "log": log.rows,
        }
        with atomic_write(run.out / "ckpt.pt") as file:
            torch.save(checkpoint | {"training": training | began}, file)

    def draw() -> None:
        preview(sampler, held_out or batches, run.preview, "" if held_out else " (trained on)", run.out / "samples.png")

    summary = about | {"precision": compute.precision, "settings": asdict(config)}
    on_rank0(lambda: write_json(run.out / "config.json", summary, "run"))
    validate = validator(sampler, held_out) if held_out else lambda: {}
    sampler.gallery = Gallery((held_out or batches).images) if frozen.retrieves else None
    if isinstance(dataset, Toy) and config.autoencoder == "toy":
        attempt(lambda: print0(check_autoencoder(frozen, run.out / "restored.png")), "restored.png")
    if not first_step and clusters.has_groups(Tree(dataset.known)):
        attempt(lambda: show_groups(dataset, frozen, run.out / "groups"), "folder of groups")
    print0(f"Training {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters for {config.steps} steps.")

    # The loop.
    steps = range(first_step, config.steps)
    workers = (4 if device.type == "cuda" else 0) if run.workers is None else run.workers
    loader = log.timed(prefetch(batches.__getitem__, steps, workers, ahead=workers))  # it counts FLOPs on one set
    next_save = next_preview = time.monotonic() + 1
    with stop_signals() as stop, progress(steps, "training", initial=first_step, total=config.steps) as bar:
        for step, batch in zip(bar, loader, strict=True):
            for name, loss in train_step(ddp, frozen, optimizers, batch, step).items():
                losses[name][step] = loss  # it stays on the device, so the next step need not wait for it
            done = step + 1
            is_last = done == config.steps

            # Rank 0's clock decides. Asking the other ranks stalls a GPU, so they are asked at every fifth step.
            must_stop = save_now = preview_now = False
            if WORLD_SIZE == 1 or done % 5 == 0:
                answers = all_gather((stop.is_set(), time.monotonic() > next_save, time.monotonic() > next_preview))
                must_stop = any(answer[0] for answer in answers)
                _, save_now, preview_now = answers[0]
            if run.save_every:
                save_now = preview_now = done % run.save_every == 0
            log_now = done % LOG_EVERY == 0 or is_last

            if log_now or save_now or must_stop:
                numbers = [*losses.values(), *model.parameters()]
                if not nn.utils.get_total_norm(numbers, torch.inf) < 1e12:
                    raise UserError(
                        f"Training is not finite by step {done}: lower --lr and --muon-lr, or check an edit."
                    )
            if log_now:
                means = {name: x[step // LOG_EVERY * LOG_EVERY : done].mean().item() for name, x in losses.items()}
                gist = log.add(done, **means, lr=optimizers["adam"].param_groups[0]["lr"], **validate())
                bar.set_postfix_str(gist, refresh=False)
            if (is_last or must_stop) and not attempt(save, "checkpoint"):
                time.sleep(2)  # one more try: a virus scanner may have had the old file open
                on_rank0(save)
            if save_now and not (is_last or must_stop):
                next_save = rest_after(lambda: attempt(save, "checkpoint"), 50)  # so saving takes 2% of the time
            if must_stop and not is_last:
                print0(f"Stopped and saved {run.out / 'ckpt.pt'} at step {done}: add --resume to go on.")
                raise KeyboardInterrupt
            if run.preview and (preview_now or is_last):
                next_preview = rest_after(lambda: attempt(draw, "samples.png"), 100)
    if isinstance(model, VICIS) and hasattr(batches.episodes, "title"):
        sampler.known = known_concepts(sampler, batches, held_out)
        if steps:
            attempt(save, "checkpoint, with which samples would name their concept")
    print0(f"Saved {run.out / 'ckpt.pt'}." if steps else "It had already finished: raise --steps.")

    if config.final_score and held_out:
        try:
            scoring = Scoring(effort=min(1, config.steps / usual_steps))
            publish(
                parts.evaluate(sampler, dataset, scoring), run.out / "scores.json", briefly=isinstance(dataset, Toy)
            )
        except UserError as error:
            print0(f"The model is saved, but has no score. {error}")
    return sampler


def training_flags(description: str | None) -> dict[str, Any]:
    return parse_flags(description, Source, Run, Config, common=COMMON_FLAGS, presets=PRESETS)


if __name__ == "__main__":
    run_script(lambda: train(**training_flags(__doc__)), MEMORY_ADVICE)
