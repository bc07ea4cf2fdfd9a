"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset photos --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet

From Python, `train(dataset="toy", steps=300)` takes the same flags and returns a Sampler.
Read `train_step` first, then `prepare` for the stages before the model, and "The loop" in `run_training`.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batches, Dataset, for_training, micro_batches, read, trainable
from eval import Scoring, evaluate
from model import VICIS, Batch
from nanovicis.checkpoint import FORMAT, Checkpoint, make_model
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.attributes import as_children
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.images import save_picture
from nanovicis.datasets.sources import Source, open_source
from nanovicis.distributed import RANK, WORLD_SIZE, all_gather, on_rank0, prefetch, print0, progress
from nanovicis.evaluation.report import Report, publish
from nanovicis.files import UserError, atomic_write, write_json
from nanovicis.fitting import fit_autoencoder, fit_statistics
from nanovicis.hardware import Compute, limit_threads, pick_compute, should_compile, wrap_blocks
from nanovicis.muon import Muon
from nanovicis.naming import known_concepts
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import FOR_GUESSES, FOR_TABLES, PRESETS, RELEASED, Config, suitable_steps
from nanovicis.run import (
    Chores,
    Run,
    attempt,
    beginning,
    clear_outputs,
    frozen_networks,
    insist,
    open_run,
    refuse_a_full_disk,
    refuse_divergence,
    resume,
    settings,
    stop_signals,
    training_compute,
)
from nanovicis.training_log import Log
from sample import Prompt, Sampler
from toy.judge import STEPS_FACTOR, check_autoencoder

DEFAULT_PRESETS = {"toy": "toy", "animals": "animals", "imagenet": "L"}  # by dataset; any other's is `retrieval`
COMMON_FLAGS = ["dataset", "data", "table", "attributes", "model", "out", "resume", "init", "steps", "seed", "device"]
COMMON_FLAGS += ["micro_sets"]
NEAR_THE_NOISE = 0.1  # the time at which `set_gain` is measured
MEMORY_ADVICE = "add --resume with a lower --micro-sets or with --recompute, neither of which changes the result"


@dataclass(frozen=True)
class Parts:
    """What an experiment may replace."""

    model: type = VICIS
    read: Callable[..., Dataset] = read
    episodes: Callable[..., Any] = Dataset.episodes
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
    """Each check has the same ten batches. `set_gain` is the share by which their loss rises under the sets of other
    concepts. It is taken near the noise, where the noisy target does not yet give its own class away."""
    model, frozen = sampler.model, sampler.frozen
    config = validation_config(held_out.config)
    source = replace(held_out, config=config)
    batches = [source[step] for step in range(10)]
    noisy = [x | {"t": torch.full_like(x["t"], NEAR_THE_NOISE), "keep": torch.ones_like(x["keep"])} for x in batches]
    others = [source.wrong_contexts(step) for step in range(10)]
    swapped = [batch | {"context": x} for batch, x in zip(noisy, others, strict=True) if x is not None]
    has_wrong_contexts = all(all_gather(len(swapped) == len(batches)))

    def flow_loss(batch: Batch) -> float:
        parts = micro_batches(batch, config, frozen.device)
        return float(sum(share * losses_of(model, frozen, part)["loss"] for share, part in parts))

    def flow_losses(batches: list[Batch]) -> np.ndarray:
        return np.sum(all_gather(list(map(flow_loss, batches))), axis=0)  # each rank has a part of each batch

    @torch.no_grad()
    def validate() -> dict[str, float]:
        model.eval()
        figures = {"held_out_loss": flow_losses(batches).mean()}
        if has_wrong_contexts:
            gains = flow_losses(swapped) / flow_losses(noisy) - 1
            figures["set_gain"] = gains.mean()
            figures["set_gain_ci"] = 2.26 * gains.std(ddof=1) / 10**0.5  # half a 95% interval, by Student's t
        if isinstance(model, VICIS):
            directions = sampler.span(frozen.context_tokens(batches[0]["context"][:4]))
            figures["directions"] = float(distinct_directions(directions).mean())
        return figures

    return validate


def validation_config(config: Config) -> Config:
    """Many sets of few pairs, since sets differ most. For `L`, a check is 160 sets and 2% of the arithmetic."""
    sets = max(6, config.sets // 5, WORLD_SIZE)
    return replace(config, seed=0, sets=sets, pairs=min(config.pairs, 10), feature_noise=0, outliers=0)


def distinct_directions(directions: Tensor) -> Tensor:
    """How many of each set's unit directions (B, K, D) are in effect distinct: K if orthogonal, 1 if all alike."""
    return directions.shape[1] ** 2 / (directions @ directions.mT).square().sum((1, 2))


def preview(sampler: Sampler, batches: Batches, samples: int, caveat: str, out: Path) -> None:
    """The same few episodes each time, as context | query | samples."""
    images, rows = batches.images, []
    for seed, (title, context, query) in enumerate(batches.episodes.showcase(random.Random(0), 4)):
        prompt = Prompt(images.tokens([context]), images.features([query]), [[*context, query]])
        results = list(sampler.stream([prompt], samples, seed=seed))
        rows.append((title + caveat, [images.files[row] for row in context], images.files[query], results))
    save_picture(sampler.grid(rows), out / "samples.png", "run")


# The run.


def train(*, parts: Parts | None = None, **flags: Any) -> Sampler:
    """It takes the flags of the command line, with _ for -."""
    if unknown := set(flags) - {one.name for one in (*fields(Source), *fields(Run), *fields(Config))}:
        raise TypeError(f"train() has no flag {min(unknown)}")
    run, parts = from_flags(Run, flags), parts or Parts()
    pick_compute(run)  # under torchrun, this calls init_process_group: from here on the ranks can talk
    with open_run(run, flags.get("dataset", ""), parts.model.__name__) as (run, start):
        return run_training(run, start, flags, parts)


def prepare(run: Run, start: Checkpoint, flags: dict[str, Any], parts: Parts) -> tuple[str, Dataset, Images]:
    """All that comes before the model. It gives the preset, the split dataset, and its images with their networks."""
    resumed, cache = start.get("training", {}), Cache(run.cache)

    # List the data. A hopeless run is refused here, before anything slow.
    source, past = open_source(from_flags(Source, flags), start, cache, "resume" if resumed else "fine-tune")
    dataset = on_rank0(lambda: parts.read(source, past))
    needs_labels = False
    if (source.is_folder or source.dataset == "photos") and not resumed:
        from nanovicis.extras import labels

        needs_labels = labels.lacks_concepts(dataset)
    preset = run.model or start.get("preset") or DEFAULT_PRESETS.get(source.dataset, "retrieval")
    config = settings(flags, preset, defaults(preset, source.dataset, needs_labels), start)
    compute = training_compute(run, preset, config, resumed.get("precision", "auto"))
    usable = dataset if resumed or needs_labels else trainable(dataset, config.hold_out)
    config = replace(config, steps=config.steps or suitable_steps(len(usable.train.rows())))
    if isinstance(usable.concepts, Tree) and not (resumed or needs_labels):
        print0(usable.concepts.outline())

    # Load the frozen networks, and run them on each photo once. The toy's must first be fitted.
    frozen = frozen_networks(flags, config, compute, start)
    must_fit = not start and hasattr(frozen.autoencoder, "fit")
    outputs = [] if must_fit and not frozen.retrieves else cache.outputs(frozen, latents=True)
    if needs_labels:
        dataset = labels.with_labels(dataset, frozen, cache, outputs, run.out / "metadata.csv")
    dataset = for_training(dataset, past, cache, outputs, config.hold_out)

    # Fit what has to be, on the training images alone.
    if config.layers > 1 and not start:
        fit_statistics(frozen, dataset.train, cache)
    if must_fit:
        fit_autoencoder(frozen, dataset.train, cache)
    images = Images(dataset.files, frozen, cache, latents=True)
    if len(images.rows) < len(dataset.files.rows()):
        raise UserError("This run trains on those files: run it again once they can be read, or without them.")
    return preset, dataset, images


def defaults(preset: str, dataset: str, needs_labels: bool = False) -> Config:
    """The preset, as it suits a dataset."""
    variants = FOR_GUESSES if needs_labels else FOR_TABLES if dataset == "table" else {}
    config = (PRESETS | variants).get(preset, RELEASED)
    factor = STEPS_FACTOR if dataset == "toy" else 1
    return replace(config, steps=round(factor * config.steps), fit_steps=round(factor * config.fit_steps))


def run_training(run: Run, start: Checkpoint, flags: dict[str, Any], parts: Parts) -> Sampler:
    """`start` is the checkpoint to resume or to fine-tune, or else empty."""
    preset, dataset, images = prepare(run, start, flags, parts)
    frozen, config, device = images.frozen, images.frozen.config, images.frozen.device

    # The batches.
    def batches_of(files: Any) -> Batches:
        return parts.batches(config, parts.episodes(dataset, files, config.hold_out), images.only(files))

    batches, held_out = batches_of(dataset.train), None
    print0(f"{len(batches.images.rows)} images train and {len(dataset.held_out.rows())} are held out.")
    try:
        held_out = batches_of(dataset.held_out) if dataset.held_out.classes else None
    except UserError as error:
        print0(f"This run has no validation set. {error}")

    # The model.
    torch.manual_seed(config.seed)
    model = make_model(parts.model, config, start).to(device)
    compiles = should_compile(run.compile, config.width, device)
    wrap_blocks([*model.modules(), *frozen.encoder.modules()], compiles, config.recompute)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else model
    optimizers = make_optimizers(model, config, frozen.compute)
    sampler = Sampler(model, frozen, images.cache)
    sampler = sampler.finding_in((held_out or batches).images)  # retrieval shows real photos
    validate = validator(sampler, held_out) if held_out else lambda: {}

    # All that changes as it trains. Whatever is in `state` is saved, and restored by a resume.
    state = {"model": model, **optimizers}
    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros(config.steps, device=device))  # of each step, by name
    resumed = start.get("training", {})
    done = resume(start, state, losses, config.steps) if resumed else 0
    steps = range(done, config.steps)
    sampler.known = {} if steps else deepcopy(start.get("concepts", {}))
    on_rank0(lambda: refuse_a_full_disk(run.out, model))
    on_rank0(lambda: clear_outputs(run.out, done, trains_on=bool(steps)))
    log = Log(run.out / "log.csv", resumed.get("log", []), model, frozen)

    # What a checkpoint holds.
    about = {"kind": parts.model.__name__, "preset": preset, **dataset.source.state_dict()}
    began = beginning(run, resumed, None if dataset.is_toy else dataset.train, dataset.files)
    del resumed
    start.clear()  # with it goes the map of the old file, which would hold on to its disk space

    def save() -> None:
        checkpoint = about | {
            "format": FORMAT,
            "config": asdict(config),
            "weights": sampler.model.state_dict(),  # those that sample; shared with `state`, they are stored once
            "frozen": frozen.state_dict(),
            "tree": dataset.concepts.children if isinstance(dataset.concepts, Tree) else as_children(dataset.concepts),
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
        if run.preview:
            preview(sampler, held_out or batches, run.preview, "" if held_out else " (trained on)", run.out)

    summary = about | {"precision": frozen.compute.precision, "settings": asdict(config)}
    on_rank0(lambda: write_json(run.out / "config.json", summary, "run"))
    if dataset.is_toy and config.autoencoder == "toy":
        attempt(lambda: print0(check_autoencoder(frozen, run.out / "restored.png")), "restored.png")
    print0(f"Training {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters for {len(steps)} steps.")

    # The loop.
    workers = (4 if device.type == "cuda" else 0) if run.workers is None else run.workers
    loader = log.timed(prefetch(batches.__getitem__, steps, workers, ahead=workers))
    threads = limit_threads(config.step_threads)
    with stop_signals() as stop, progress(steps, "training", initial=done, total=config.steps) as bar:
        chores = Chores(config.steps, run.save_every, stop)
        for step, batch in zip(bar, loader, strict=True):
            for name, loss in train_step(ddp, frozen, optimizers, batch, step).items():
                losses[name][step] = loss  # it stays on the device, so the next step need not wait for it
            done = step + 1
            if due := chores.due(done):
                refuse_divergence([*losses.values(), *model.parameters()], done)
            if "log" in due:
                gist = log.add(done, losses, lr=optimizers["adam"].param_groups[0]["lr"], **validate())
                bar.set_postfix_str(gist, refresh=False)
            if "stop" in due:
                insist(save)
                print0(f"Stopped and saved {run.out / 'ckpt.pt'} at step {done}: add --resume to go on.")
                raise KeyboardInterrupt
            if "save" in due:
                chores.do("save", save)
            if "preview" in due:
                chores.do("preview", draw)

        # The end: record the concepts by which a set is named, save, draw, and score.
        must_name = not sampler.known and isinstance(model, VICIS) and hasattr(batches.episodes, "title")
        if must_name:
            sampler.known = known_concepts(sampler, batches, held_out)
        if steps or must_name:
            insist(save)
            print0(f"Saved {run.out / 'ckpt.pt'}.")
    torch.set_num_threads(threads)
    chores.do("preview", draw)
    if config.final_score and held_out:
        usual = defaults(preset, dataset.source.dataset).steps or suitable_steps(len(batches.images.rows))
        try:
            report = parts.evaluate(sampler, dataset, Scoring(effort=min(1, config.steps / usual)))
            publish(report, run.out / "scores.json", briefly=dataset.is_toy)
        except UserError as error:
            print0(f"The model is saved, but has no score. {error}")
    return sampler


def training_flags(description: str | None) -> dict[str, Any]:
    return parse_flags(description, Source, Run, Config, common=COMMON_FLAGS, presets=PRESETS)


if __name__ == "__main__":
    run_script(lambda: train(**training_flags(__doc__)), MEMORY_ADVICE)
