"""A run is resolved once: flags, preset and checkpoint become one record, and nothing is changed later."""

import argparse
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nanovicis.cache import Cache, hashed
from nanovicis.checkpoint import Checkpoint, Progress, find, load
from nanovicis.datasets import Dataset, Source
from nanovicis.flags import add_flags, flags
from nanovicis.frozen import ROLES, Frozen
from nanovicis.hierarchy import Tree
from nanovicis.machine import Compute, Machine, pick_compute, pick_device, usual_machine
from nanovicis.meter import is_our_log
from nanovicis.outputs import owning, refuse_overwriting
from nanovicis.presets import PRESETS, RELEASED_NAME, Architecture, Config, Recipe, suitable_steps
from nanovicis.runtime import WORLD, on_first_rank, say
from nanovicis.setting import among, check_ranges, flag, names, setting
from nanovicis.splits import Seen

Datasets = Mapping[str, type[Dataset]]


@dataclass(frozen=True)
class Plan:
    """The run."""

    model: str | None = setting(None, f"the preset: {', '.join(PRESETS)}; by default the dataset's")
    out: Path = setting(None, "folder for ckpt.pt, log.csv and the rest; by default runs/<dataset>")  # noqa: RUF009
    resume: bool = setting(False, "go on with the run in --out, if there is one")
    init: Path | None = setting(None, f"fine-tune this checkpoint, or {RELEASED_NAME}")  # noqa: RUF009
    save_every: int | None = setting(None, "steps between checkpoints; by default as many as 2% of the time", least=1)
    preview: int = setting(6, "samples a row in samples.png; 0 draws none", least=0)

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.model and self.model not in PRESETS:
            raise ValueError(f"There is no preset {self.model}: choose --model from {', '.join(PRESETS)}.")


@dataclass(frozen=True)
class Run:
    plan: Plan
    preset: str
    config: Config
    machine: Machine
    dataset: Dataset
    frozen: Frozen
    start: Checkpoint | None  # that is resumed or fine-tuned
    progress: Progress | None  # if it is resumed
    origin: dict[str, str] | None  # see Progress
    length: float  # its steps, as a share of the preset's


def training_flags(description: str | None) -> argparse.ArgumentParser:
    parser = flags(description, Source, Plan)
    add_flags(parser, Machine, {name: usual_machine(name) for name in PRESETS})
    add_flags(parser, Config, PRESETS)
    return parser


def open_dataset(
    source: Source, datasets: Datasets, cache: Cache, start: Checkpoint | None, same_concepts: bool = True
) -> Dataset:
    """What `source` leaves open is the checkpoint's, if the model is to keep its concepts."""
    if start and same_concepts:
        name = source.dataset or start.dataset
        same_concepts = name == start.dataset or "table" not in (name, start.dataset)
        data = source.data or Path(start.seen.folder)
        table = source.table
        if start.table and not table and name == start.dataset:
            table = data / start.table  # it is relative if it lay in the folder
        source = replace(source, dataset=name, data=data, table=table)
    source = replace(source, data=source.data or Path("data", source.dataset))
    if source.dataset not in datasets:
        raise ValueError(f"There is no dataset {source.dataset} here: choose --dataset from {', '.join(datasets)}.")
    kind = datasets[source.dataset]
    for option in "hierarchy", "as_tree", "table", "attributes":
        if getattr(source, option) and option not in kind.options:
            raise ValueError(f"--dataset {source.dataset} takes no {flag(option)}: change one of them.")
    if not source.data.is_dir():
        raise ValueError(f"{source.data} is not a folder: {kind.advice}.")
    return kind(source, cache, start.seen if start else Seen(), start.concepts if start and same_concepts else {})


def fresh_source(source: Source, init: Checkpoint | None) -> Source:
    """Of a new run. With no --dataset it is that of --init, or else the toy."""
    if init and not source.dataset:
        return replace(source, dataset=init.dataset, data=source.data or Path(init.seen.folder))
    return replace(source, dataset=source.dataset or "toy")


def is_home(dataset: Dataset, init: Checkpoint) -> bool:
    """Whether these are the data that the checkpoint was trained on."""
    return dataset.source.dataset == init.dataset and dataset.root.resolve() == Path(init.seen.folder).resolve()


def plan_of(given: dict[str, Any]) -> Plan:
    """By default a run lives in runs/<dataset>."""
    plan = Plan(**among(given, Plan))
    if plan.out:
        return plan
    dataset = given.get("dataset") or (load(plan.init, None).dataset if plan.init else "toy")
    return replace(plan, out=Path("runs", dataset))


def origin_of(init: Path) -> dict[str, str]:
    digest = hashlib.sha256()
    with open(path := find(init), "rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return {"path": str(path.resolve()), "digest": digest.hexdigest()}


def began_from(init: Path, origin: dict[str, str] | None) -> bool:
    """Whether a run with this `origin` is the one that --init asks for."""
    if origin is None or "learned" in origin:  # an older format, which kept at most the photos of its --init
        seen = load(init, None).seen
        if origin and len(seen.digests):
            return origin["learned"] == hashed(seen.digests.tobytes())
        say(f"The run is too old to tell whether it began from {init}: taking it that it did.")
        return True
    if origin.get("path") == str(init.resolve()):
        if init.is_file() and origin_of(init) != origin:
            say(f"{init} has changed since the run began from it: for the new one, choose another --out.")
        return True
    return origin.get("digest") == origin_of(init)["digest"]


def starting_point(plan: Plan, kind: str) -> Checkpoint | None:
    """The checkpoint to resume, which has `progress`; or that of --init."""
    ckpt = plan.out / "ckpt.pt"
    if on_first_rank(ckpt.exists):
        if not plan.resume and not plan.init:
            raise ValueError(f"{ckpt} exists: add --resume to go on with that run, or choose another --out.")
        start = load(ckpt, kind, training=True)
        if not (progress := start.progress):
            raise ValueError(f"{ckpt} holds weights only and cannot be resumed: use --init with another --out.")
        if plan.init and not on_first_rank(partial(began_from, plan.init, progress.origin)):
            raise ValueError(f"{plan.out} holds a run that did not begin from {plan.init}: choose another --out.")
        if not plan.resume:
            raise ValueError(f"{ckpt} exists: add --resume to go on with that run, or choose another --out.")
        return start
    refuse_overwriting(*(plan.out / name for name in ("config.json", "scores.json")))
    if not is_our_log(plan.out / "log.csv"):  # no run has been here
        refuse_overwriting(*(plan.out / name for name in ("log.csv", "samples.png", "restored.png")))
    if plan.resume:
        say(f"There is no {ckpt} yet, so the run starts from its beginning.")
    return load(plan.init, kind) if plan.init else None


def settings(given: dict[str, Any], preset: str, start: Checkpoint | None) -> Config:
    """The flags, over the checkpoint's settings or the preset's."""
    if not start:
        config = replace(PRESETS[preset], **among(given, Config))
        if {config.encoder, config.autoencoder} & {"released", "toy-1"}:
            raise ValueError("These frozen networks come only with a checkpoint: pass --init.")
        return config
    old, progress = start.config, start.progress
    if not progress:  # these belonged to the earlier data
        old = replace(old, hold_out="", steps=old.steps if PRESETS.get(preset, old).steps else 0)
    config = replace(old, **among(given, Config))
    fixed = [name for name in names(Recipe if progress else Architecture) if name not in ROLES]  # see `reopen`
    pairs = {"model": (start.preset, preset)} | {name: (getattr(old, name), getattr(config, name)) for name in fixed}
    if progress:
        pairs["dataset"] = start.dataset, given.get("dataset", start.dataset)
        if bool(old.muon_lr) != bool(config.muon_lr):
            pairs["muon_lr"] = str(old.muon_lr), str(config.muon_lr)
        config = replace(config, steps=config.steps or old.steps)
    if changes := [f"{flag(name)} {was} (not {new})" for name, (was, new) in pairs.items() if was != new]:
        raise ValueError(f"{start.path} was trained with {', '.join(changes)}: keep that, or start a new run.")
    if progress and config.steps < len(progress.losses):
        raise ValueError(f"{start.path} is already at step {len(progress.losses)}: raise --steps.")
    return config


def computing(machine: Machine, progress: Progress | None) -> Compute:
    """A resumed run keeps its precision, unless it is told another."""
    compute = pick_compute(machine, machine.use_gpu)
    if progress and machine.precision == "auto":
        as_in_older_formats = "bf16" if compute.device.type == "cuda" and compute.precision != "fp32" else "fp32"
        had = progress.precision or as_in_older_formats
        if had != "fp32" and compute.precision == "fp32":
            say("The run keeps its bf16, which is slow on this device: --precision fp32 would change that.")
        return replace(compute, precision=had)
    return compute


def first_look(dataset: Dataset, config: Config) -> int:
    """Refuse a hopeless folder before anything is downloaded or cached, and show how it is read. Counts its photos."""
    files = dataset.listed("train")
    if files is None:
        raise ValueError(f"{dataset.root} has no train folder: give a folder with training images.")
    files = dataset.trainable(files)
    if isinstance(concepts := dataset.concepts(files), Tree):
        say(concepts.outline())
    elif (held := concepts.named(config.hold_out)) and held not in concepts.concepts:
        raise ValueError(f"--hold-out {config.hold_out} is no concept that sets can show: name fewer attributes.")
    return len(dataset.trainable(dataset.without(files, config.hold_out)).rows())


def frozen_networks(given: dict[str, Any], config: Config, compute: Compute, start: Checkpoint | None) -> Frozen:
    torch.manual_seed(0)  # a network that is fitted first is the same for every --seed, as a published one is
    frozen = Frozen(config, compute, start.frozen, start.path) if start else Frozen(config, compute)
    config = frozen.config
    for name in "encoder_size", "latent_channels":
        if given.get(name, getattr(config, name)) != getattr(config, name):
            raise ValueError(f"These frozen networks need {flag(name)} {getattr(config, name)}: leave the flag out.")
    if config.latent_size % min(config.patch, config.latent_size):
        raise ValueError(f"--patch {config.patch} does not divide a latent's side, {config.latent_size}: change one.")
    return frozen


@contextmanager
def resolved(given: dict[str, Any], kind: str, datasets: Datasets) -> Iterator[Run]:
    """The run that the `given` flags ask for, of a model of this `kind`. Meanwhile it owns its folder."""
    pick_device(given.get("device", "auto"))  # joins the other ranks
    source = Source(**among(given, Source))
    plan = plan_of(given)
    with owning(plan.out):
        start = starting_point(plan, kind)
        progress = start.progress if start else None
        source = source if progress else fresh_source(source, start)
        machine = replace(Machine(), **among(given, Machine))
        dataset = open_dataset(source, datasets, Cache(machine.cache), start, same_concepts=bool(progress))
        if start and not progress and is_home(dataset, start):
            dataset.inherit(start.concepts, start.table)
        preset = plan.model or (start.preset if start else dataset.preset)
        config = settings(given, preset, start)
        if config.sets < WORLD:
            raise ValueError(f"--sets must be at least the number of ranks, {WORLD}.")
        machine = replace(usual_machine(preset), **(progress.machine if progress else {}) | among(given, Machine))
        torch.set_num_threads(machine.threads or torch.get_num_threads())

        photos = len(dataset.recorded.digests) if progress else first_look(dataset, config)
        usual_steps = dataset.steps_needed(PRESETS.get(preset, config).steps or suitable_steps(photos))
        asked_steps = config.steps if start or "steps" in given else usual_steps
        config = replace(config, steps=asked_steps or suitable_steps(photos))
        frozen = frozen_networks(given, config, computing(machine, progress), start)
        origin = progress.origin if progress else on_first_rank(lambda: origin_of(plan.init) if plan.init else {})
        length = config.steps / usual_steps
        yield Run(plan, preset, frozen.config, machine, dataset, frozen, start, progress, origin, length)
