"""Train VICIS: one loop for every dataset, on one device or under torchrun.

python train.py --dataset toy
python train.py --dataset photos --data my_photos
torchrun --nproc_per_node=8 train.py --dataset imagenet

From Python, `train(dataset="toy", steps=300)` takes the same flags and returns a Sampler.
`run_training` is the whole run: data, model, loop, finish. What it calls follows, beginning with `train_step`.

A preset (nanovicis/presets.py) chooses the sizes and the frozen networks, and docs/method.md lists its departures from
the paper. `retrieval`, the default for your own photos, trains the same networks, but draws nothing: its autoencoder is
a PCA of the photos' features, and the real photo that best matches a generated latent is shown.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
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
from nanovicis.datasets.listing import Files
from nanovicis.datasets.sources import CheckpointData, Source, open_source
from nanovicis.decoder import Prompt
from nanovicis.distributed import RANK, WORLD_SIZE, all_gather, init_process_group, on_rank0, prefetch, print0, progress
from nanovicis.evaluation.report import Report, print_and_save
from nanovicis.files import UserError, atomic_write
from nanovicis.fitting import fit_autoencoder, fit_statistics
from nanovicis.hardware import Compute, limit_threads, pick_device, should_compile, wrap_blocks
from nanovicis.muon import Muon
from nanovicis.naming import concept_prototypes
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import FOR_TABLES, PRESETS, RELEASED, Config, suitable_steps
from nanovicis.run import (
    PeriodicTasks,
    Run,
    frozen_networks,
    open_run,
    provenance,
    ready_folder,
    refuse_divergence,
    resume,
    save_with_retry,
    settings,
    stop_signals,
    training_compute,
    warn_on_error,
)
from nanovicis.training_log import Log
from sample import Sampler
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


# The run. Under torchrun each of WORLD_SIZE processes, a rank, goes through all of it, with a part of each batch.


def train(*, parts: Parts | None = None, **flags: Any) -> Sampler:
    """It takes the flags of the command line, with _ for -."""
    if unknown := set(flags) - {one.name for one in (*fields(Source), *fields(Run), *fields(Config))}:
        raise TypeError(f"train() has no flag {min(unknown)}")
    run, parts = from_flags(Run, flags), parts or Parts()
    init_process_group(pick_device(run))  # from here on the ranks can talk
    with open_run(run, flags.get("dataset", ""), parts.model.__name__) as (run, start):
        return run_training(run, start, flags, parts)


def run_training(run: Run, start: Checkpoint | None, flags: dict[str, Any], parts: Parts) -> Sampler:
    """`start` is the checkpoint to resume or to fine-tune, if there is one. Only a resume has `start.training`."""
    # The data.
    preset, dataset, images = prepare(run, start, flags, parts)
    frozen, config, device = images.frozen, images.frozen.config, images.frozen.device
    batches, held_out = make_batches(dataset, images, parts)

    # The model.
    torch.manual_seed(config.seed)
    model = make_model(parts.model, config, start).to(device)
    compiles = should_compile(run.compile, config.width, device)
    wrap_blocks([*model.modules(), *frozen.encoder.modules()], compiles, config.recompute)  # for speed, and for memory
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if WORLD_SIZE > 1 else model
    optimizers = make_optimizers(model, config, frozen.compute)
    sampler = Sampler(model, frozen, images.cache)
    sampler = sampler.with_gallery_images((held_out or batches).images)  # the photos that `retrieval` chooses from
    validate = validator(sampler, held_out) if held_out else lambda: {}
    save_preview = partial(preview, sampler, batches, held_out, run)

    # What is saved. A resume restores whatever is in `state`.
    state = {"model": model, **optimizers}
    losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros(config.steps, device=device))  # of each step, by name
    done = resume(start, state, losses, config.steps)
    steps = range(done, config.steps)
    description = {"kind": parts.model.__name__, "preset": preset, **dataset.source.state_dict()}
    trained_on = None if dataset.is_toy else dataset.train  # the toy's split is fixed, so a resume needs no list of it
    began_with = provenance(run, start, trained_on, dataset.files)  # lets a resume find its photos, and count new ones
    config_json = description | {"precision": frozen.compute.precision, "settings": asdict(config)}
    # Check the disk's room for the model, set aside any score that more steps will outdate, and write config.json.
    on_rank0(lambda: ready_folder(run.out, model, done, bool(steps), config_json))
    log = Log(run.out / "log.csv", start.training.log if start and start.training else [], model, frozen)
    if start:
        sampler.concept_prototypes = {} if steps else start.concept_prototypes  # more steps would outdate them
        start.release()  # frees its tensors, which are copied by now

    def save() -> None:
        checkpoint = description | {
            "format": FORMAT,
            "config": asdict(config),
            "weights": sampler.model.state_dict(),  # torch.save stores them once, though `state` has them too
            "frozen": frozen.state_dict(),
            # The concepts, each with its values. They come back as `past.concepts`.
            "tree": dataset.concepts.children if isinstance(dataset.concepts, Tree) else as_children(dataset.concepts),
            "concepts": sampler.concept_prototypes,  # see `name_concepts`
            "seen": dataset.seen.state_dict(),  # so that no photo that it has learned from is ever scored
        }
        training = {  # only a resume needs this, and export.py drops it
            "state": {name: part.state_dict() for name, part in state.items()},
            "losses": {name: history[:done].clone() for name, history in losses.items()},
            "log": log.rows,
        }
        with atomic_write(run.out / "ckpt.pt") as file:
            torch.save(checkpoint | {"training": training | began_with}, file)

    # The loop.
    if dataset.is_toy and config.autoencoder == "toy":
        warn_on_error(lambda: print0(check_autoencoder(frozen, run.out / "restored.png")), "restored.png")
    print0(f"Training {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters for {len(steps)} steps.")
    workers = (4 if device.type == "cuda" else 0) if run.workers is None else run.workers
    loader = log.timed(prefetch(batches.__getitem__, steps, workers, ahead=workers))
    threads = limit_threads(config.step_threads)  # returns the old number; a tiny model's step is faster on one
    with stop_signals() as stop, progress(steps, "training", initial=done, total=config.steps) as bar:
        tasks = PeriodicTasks(config.steps, run.save_every, stop)
        for step, batch in zip(bar, loader, strict=True):
            for name, loss in train_step(ddp, frozen, optimizers, batch, step).items():
                losses[name][step] = loss  # it stays on the device, so the next step need not wait for it
            done = step + 1
            if due := tasks.due(done):
                refuse_divergence([*losses.values(), *model.parameters()], done)
            if "log" in due:
                line = log.add(done, losses, lr=optimizers["adam"].param_groups[0]["lr"], **validate())
                bar.set_postfix_str(line, refresh=False)
            if "stop" in due:
                save_with_retry(save)
                print0(f"Stopped and saved {run.out / 'ckpt.pt'} at step {done}: add --resume to go on.")
                raise KeyboardInterrupt
            if "save" in due:
                tasks.do("save", save)
            if "preview" in due:
                tasks.do("preview", save_preview)

        # The finish: name the concepts, save, draw, and score.
        has_new_names = name_concepts(sampler, batches, held_out)
        if steps or has_new_names:
            save_with_retry(save)
            print0(f"Saved {run.out / 'ckpt.pt'}.")
    torch.set_num_threads(threads)
    tasks.do("preview", save_preview)
    if config.final_score and held_out:
        final_score(sampler, dataset, preset, parts, run.out)
    return sampler


# A step.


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
    context = frozen.context_tokens(batch["context"])  # encodes pixels; cached tokens pass through
    with frozen.compute.autocast(frozen.config.width):
        return model(batch | {"context": context})


def train_step(ddp: Any, frozen: Frozen, optimizers: dict[str, Any], batch: Batch, step: int) -> dict[str, Tensor]:
    """Returns each loss, as its mean over the global batch."""
    config = frozen.config
    ddp.train()
    torch.manual_seed(hash((config.seed, step, RANK)))  # so that a model with dropout, too, resumes exactly
    totals: dict[str, Any] = defaultdict(float)
    pieces = micro_batches(batch, config, frozen.device)
    for i, (share, micro_batch) in enumerate(pieces, 1):  # gradient accumulation
        with ddp.no_sync() if WORLD_SIZE > 1 and i < len(pieces) else nullcontext():  # one all-reduce, with the last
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


# Before the loop: from flags to batches.


def prepare(run: Run, start: Checkpoint | None, flags: dict[str, Any], parts: Parts) -> tuple[str, Dataset, Images]:
    """It gives the preset's name, the split dataset, and its images with their frozen networks."""
    resumed = start is not None and start.training is not None
    cache = Cache(run.cache)

    # List the data. `source` says where it is, and `past` what the checkpoint knows of it.
    source, past = open_source(from_flags(Source, flags), start, cache, "resume" if resumed else "fine-tune")
    dataset = on_rank0(lambda: parts.read(source, past))
    must_guess = not resumed and lacks_labels(dataset)

    # The settings are the preset's, or else the checkpoint's, with the flags on top.
    preset = run.model or (start.preset if start else DEFAULT_PRESETS.get(source.dataset, "retrieval"))
    config = settings(flags, preset, defaults(preset, "table" if must_guess else source.dataset), start)
    compute = training_compute(run, preset, config, start)  # the device and the precision

    if must_guess:  # Departure: guess each photo's kind and colour into a table, and go on as for any other table
        from nanovicis.extras.labels import guess_labels

        source = guess_labels(source, dataset.files, config, compute, start, cache, run.out)
        dataset = on_rank0(lambda: parts.read(source, past))
        config = replace(config, final_score=False)  # it would only measure agreement with the guesses

    # Refuse a hopeless run before anything slow, and suit the steps to the data if the preset has none.
    usable = dataset if resumed else trainable(dataset, config.hold_out)
    config = replace(config, steps=config.steps or suitable_steps(len(usable.train.rows())))
    if isinstance(usable.concepts, Tree) and not resumed:
        print0(usable.concepts.outline())

    frozen = frozen_networks(flags, config, compute, start)
    return preset, *encode_and_split(dataset, past, frozen, cache, is_new=not start)


def encode_and_split(
    dataset: Dataset, past: CheckpointData, frozen: Frozen, cache: Cache, is_new: bool
) -> tuple[Dataset, Images]:
    """Run the frozen networks on each photo once, into the cache, and split the photos.

    Departure: the paper's frozen networks are published ones. But some small presets first fit an autoencoder here, to
    reconstruct the training images. No published encoder knows the toy's shapes either, so there the autoencoder serves
    as both: it squeezes a picture into one short vector, which is its latent as a target and its feature otherwise.
    Such a latent has the shape (C, 1, 1), as has one of principal components, and such a context has T = 1.
    """
    # A network's outputs can be cached only once it is fitted, and it can be fitted only after the split.
    must_fit = is_new and hasattr(frozen.autoencoder, "fit")
    if not must_fit:
        outputs = cache.outputs(frozen, latents=True)  # features and latents
    elif frozen.encoder is not frozen.autoencoder:
        outputs = cache.outputs(frozen, latents=False)  # features alone
    else:
        outputs = []  # the toy: nothing yet
    dataset = for_training(dataset, past, cache, outputs, frozen.config.hold_out)

    # Departure: a feature that joins several layers mixes their scales. The cache keeps it raw, and from here on
    # `frozen` standardises it at each use.
    if is_new and frozen.config.layers > 1:
        fit_statistics(frozen, dataset.train, cache)
    if must_fit:
        fit_autoencoder(frozen, dataset.train, cache)
    images = Images(dataset.files, frozen, cache, latents=True)  # this caches whatever is still missing
    if len(images.rows) < len(dataset.files.rows()):  # files have become unreadable since they were hashed
        raise UserError("This run trains on those files: run it again once they can be read, or without them.")
    return dataset, images


def lacks_labels(dataset: Dataset) -> bool:
    """True of --dataset photos, and of a folder whose subfolders are too few or too flat to make two concepts.

    Plain cat/ and dog/ are one concept, so a set would have nothing to choose. `guess_labels` keeps such folders' names
    as the attribute "kind", or else clusters the features, and reads a second attribute, "colour", off the pixels.
    """
    if not (dataset.source.is_folder or dataset.source.dataset == "photos"):
        return False
    from nanovicis.extras.labels import needs_labels

    return needs_labels(dataset.source, dataset.train, dataset.concepts)


def defaults(preset: str, dataset: str) -> Config:
    """The preset, as it suits a dataset."""
    config = PRESETS.get(preset, RELEASED)  # a fine-tune of the authors' published model has none of our presets
    if dataset == "table":  # attributes such as colour gain by more departures: --layers, --centre and --contrastive
        return FOR_TABLES.get(preset, config)
    if dataset == "toy":  # the factor is 1, unless you have added attributes to the toy, which take longer to learn
        steps, fit_steps = round(STEPS_FACTOR * config.steps), round(STEPS_FACTOR * config.fit_steps)
        return replace(config, steps=steps, fit_steps=fit_steps)
    return config


def make_batches(dataset: Dataset, images: Images, parts: Parts) -> tuple[Batches, Batches | None]:
    """For training; and for validation, if the held-out images can make episodes."""
    config = images.frozen.config

    def batches_of(files: Files) -> Batches:
        return parts.batches(config, parts.episodes(dataset, files, config.hold_out), images.only(files))

    batches = batches_of(dataset.train)
    print0(f"{len(batches.images.rows)} images train and {len(dataset.held_out.rows())} are held out.")
    try:
        return batches, batches_of(dataset.held_out) if dataset.held_out.classes else None
    except UserError as error:
        print0(f"This run has no validation set. {error}")
        return batches, None


# Between the steps: the model on held-out images.


def validator(sampler: Sampler, held_out: Batches) -> Callable[[], dict[str, float]]:
    """Each check has the same ten batches. `set_gain` is the share by which their loss rises under the sets of other
    concepts. It is taken near the noise, where the noisy target does not yet give its own class away."""
    model, frozen = sampler.model, sampler.frozen
    config = validation_config(held_out.config)
    held_out = replace(held_out, config=config)
    batches = [held_out[step] for step in range(10)]
    noisy = [x | {"t": torch.full_like(x["t"], NEAR_THE_NOISE), "keep": torch.ones_like(x["keep"])} for x in batches]
    others = [held_out.wrong_contexts(step) for step in range(10)]
    swapped = [batch | {"context": x} for batch, x in zip(noisy, others, strict=True) if x is not None]
    has_wrong_contexts = all(all_gather(len(swapped) == len(batches)))

    def flow_loss(batch: Batch) -> float:
        pieces = micro_batches(batch, config, frozen.device)
        return float(sum(share * losses_of(model, frozen, piece)["loss"] for share, piece in pieces))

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
            directions = sampler.directions_from_tokens(frozen.context_tokens(batches[0]["context"][:4]))
            figures["directions"] = float(distinct_directions(directions).mean())
        return figures

    return validate


def validation_config(config: Config) -> Config:
    """Many sets of few pairs, since sets differ most. For `L`, all the checks add 2% to a run's arithmetic."""
    sets = max(6, config.sets // 5, WORLD_SIZE)
    return replace(config, seed=0, sets=sets, pairs=min(config.pairs, 10), feature_noise=0, outliers=0)


def distinct_directions(directions: Tensor) -> Tensor:
    """The participation ratio of each set's unit directions (B, K, D): K if they are orthogonal, and 1 if all alike."""
    return directions.shape[1] ** 2 / (directions @ directions.mT).square().sum((1, 2))


def preview(sampler: Sampler, batches: Batches, held_out: Batches | None, run: Run) -> None:
    """samples.png: the same few episodes each time, as context | query | samples."""
    if not run.preview:
        return
    shown, caveat = (held_out, "") if held_out else (batches, " (trained on)")
    images, rows = shown.images, []
    for seed, (title, context, query) in enumerate(shown.episodes.preview_episodes(random.Random(0), 4)):
        prompts = [Prompt(images.tokens([context]), images.features([query]))]
        inputs = [images.files[row] for row in [*context, query]]
        results = sampler.decoder.pictures(sampler.latents(prompts, run.preview, seed=seed), prompts, inputs)
        rows.append((title + caveat, inputs[:-1], inputs[-1], list(results)))
    save_picture(sampler.grid(rows), run.out / "samples.png", "run")


# After the loop.


def name_concepts(sampler: Sampler, batches: Batches, held_out: Batches | None) -> bool:
    """Record the space that each concept's directions span, by which sample.py tells users what their set shows.

    Returns False if it did nothing: a finished run has them already, and an experiment may have no directions or names.
    """
    if sampler.concept_prototypes or not (isinstance(sampler.model, VICIS) and hasattr(batches.episodes, "title")):
        return False
    sampler.concept_prototypes = concept_prototypes(sampler, batches, held_out)
    return True


def final_score(sampler: Sampler, dataset: Dataset, preset: str, parts: Parts, out: Path) -> None:
    """The score of eval.py. A run with half of its preset's steps is scored on half of the episodes, and so on."""
    usual = defaults(preset, dataset.source.dataset).steps or suitable_steps(len(dataset.train.rows()))
    try:
        report = parts.evaluate(sampler, dataset, Scoring(episode_fraction=min(1, sampler.config.steps / usual)))
        print_and_save(report, out / "scores.json", briefly=dataset.is_toy)
    except UserError as error:
        print0(f"The model is saved, but has no score. {error}")


def training_flags(description: str | None) -> dict[str, Any]:
    return parse_flags(description, Source, Run, Config, common=COMMON_FLAGS, presets=PRESETS)


if __name__ == "__main__":
    run_script(lambda: train(**training_flags(__doc__)), MEMORY_ADVICE)
