"""The scripts' flags, and how those of train.py combine with a preset, or with a checkpoint to resume or fine-tune."""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from model import PRESETS, Config
from nanovicis import released
from nanovicis.checkpoint import Stored, load
from nanovicis.hierarchy import composed
from nanovicis.outputs import refuse_overwriting
from nanovicis.runtime import WORLD, compiler_fault, on_first_rank, say

SETTINGS = {field.name: field for field in fields(Config)}
MAY_BE_ZERO = {"fit_steps", "adapter_width", "muon_lr", "warmup", "decay", "weight_decay", "time_shift", "seed"}
MAY_BE_ZERO |= {"guidance", "eval_guidance", "eval_episodes", "micro_sets", "threads"}


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


def flags(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that every script has."""
    parser = argparse.ArgumentParser(description=description, formatter_class=HelpFormatter, allow_abbrev=False)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="where to compute")
    parser.add_argument("--cache", default="cache", help="folder for the frozen networks' outputs")
    return parser


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return integer


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def guidance_scale(text: str | float) -> float:
    if not math.isfinite(scale := float(text)):
        raise ValueError(f"The guidance is {text}: give a finite number.")
    return scale


def model_flags(description: str | None, required: bool = True) -> argparse.ArgumentParser:
    """For the scripts that open a trained model."""
    parser = flags(description)
    add = parser.add_argument
    add("--ckpt", type=Path, required=required, help=f"a checkpoint of train.py, or {released.NAME}, or its model.pt")
    add("--seed", type=at_least(0), default=0, help="seed of all that is drawn at random")
    add("--flow-steps", type=at_least(1), help="Euler steps; fewer are faster and coarser (default: the preset's)")
    add("--commonality", action="store_true", help=SETTINGS["commonality"].metadata["help"])
    return parser


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, help="the images (default: those that the checkpoint was trained on)")
    add("--dataset", help="their layout, as in train.py (default: the checkpoint's; imagenet for the authors')")
    add("--hierarchy", type=Path, help="a JSON concept tree (default: the checkpoint's, or else that of the data)")


def eval_flags(description: str | None) -> argparse.ArgumentParser:
    parser = model_flags(description, required=False)
    add_data_flags(parser)
    add = parser.add_argument
    add("--predictions", type=Path, help="score this CSV of concept,query,predicted, and no checkpoint")
    add("--json", type=Path, help="also save the table here")
    add("--set-size", type=int, choices=range(2, 8), default=5, help="images in a context set")
    add("--guidance", type=guidance_scale, help="guidance scale (default: the preset's --eval-guidance)")
    add = parser.add_argument_group("photos").add_argument
    add("--episodes", type=at_least(2), help="results a task (default: the preset's --eval-episodes)")
    add("--subtree", type=composed, help="score below this concept (default: animal.n.01 if the tree has it, else all)")
    add("--noise", type=int, choices=range(3), default=0, help="images of each set that random ones replace")
    add("--context-data", type=Path, help="take the context from this folder (default: --data)")
    add("--query-data", type=Path, help="take the queries from this folder (default: --data)")
    add("--judge", default="base", help="ImageNet's classifier: base, large (the paper's), a hub name or a folder")
    return parser


def default_scoring(cache: str) -> argparse.Namespace:
    """The flags of eval.py when none is given."""
    return eval_flags(None).parse_args(["--cache", cache])


def training_flags(description: str | None, datasets: dict[str, Any]) -> argparse.ArgumentParser:
    parser = flags(description)
    add, usual = parser.add_argument, ", ".join(f"{dataset.preset} for {name}" for name, dataset in datasets.items())
    add("--dataset", choices=list(datasets), default="toy", help="where concepts come from")
    add("--data", type=Path, help="the images (default: data/<dataset>)")
    add("--hierarchy", type=Path, help="a JSON concept tree (default: WordNet for imagenet, the folders for folder)")
    add("--model", choices=list(PRESETS), help=f"preset (default: {usual})")
    add("--out", type=Path, help="folder for ckpt.pt, log.csv and samples.png (default: runs/<dataset>)")
    add("--resume", action="store_true", help="go on with the run in --out, if there is one")
    add("--init", type=Path, help=f"fine-tune this checkpoint, or {released.NAME} (default: start from random weights)")
    add("--recompute", action="store_true", help="activation checkpointing: far less memory, a third more time")
    add("--workers", type=at_least(0), help="loader threads a rank (default: 4 on CUDA, else 0)")
    add("--save-every", type=at_least(1), help="steps between checkpoints (default: a 50th of the run, at least 500)")
    add("--preview", type=at_least(0), default=6, help="samples a row in samples.png; 0 draws none")

    add = parser.add_argument_group("settings; the default is the preset's").add_argument
    for name, setting in SETTINGS.items():
        presets = defaultdict(list)
        for preset, config in PRESETS.items():
            presets[getattr(config, name)].append(preset)
        defaults = "; ".join(f"{', '.join(names)}: {value}" for value, names in presets.items())
        switch = setting.type is bool
        how: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction} if switch else {"type": setting.type, "metavar": "X"}
        )
        add(flag(name), help=f"{setting.metadata['help']} ({defaults})", **how)
    return parser


def check(config: Config) -> None:
    for name in SETTINGS:
        value, lowest = getattr(config, name), "zero or more" if name in MAY_BE_ZERO else "above zero"
        if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise ValueError(f"{flag(name)} is {value}: make it {lowest}.")
    if not 2 <= config.max_set_size <= 20:
        raise ValueError("--max-set-size must be from 2 to 20.")
    if any(width % math.lcm(config.head_dim, 4) for width in (config.width, config.set_width)):
        raise ValueError("--width and --set-width must be multiples of --head-dim, and of 4.")
    if (config.encoder == "toy") != (config.autoencoder == "toy"):
        raise ValueError("--encoder toy and --autoencoder toy go together.")
    if config.orthogonal and config.directions > config.direction_dim:
        raise ValueError("Orthogonal --directions cannot be more than --direction-dim.")
    if config.keep_brightness and config.autoencoder != "pixels":
        raise ValueError("Only --autoencoder pixels has a brightness to keep: pass --no-keep-brightness.")
    if config.commonality and config.encoder != "released":
        raise ValueError(f"Only {released.NAME} has two ways to read a set: leave out --commonality.")


def check_sizes(args: argparse.Namespace, config: Config) -> None:
    """`config` has the sizes that the frozen networks state."""
    for name in "encoder_size", "feature_dim", "latent_channels", "latent_size":
        if getattr(args, name) not in (None, getattr(config, name)):
            raise ValueError(f"These frozen networks need {flag(name)} {getattr(config, name)}: leave the flag out.")
    if config.latent_size % min(config.patch, config.latent_size):
        raise ValueError(f"--patch {config.patch} does not divide a latent's side, {config.latent_size}: change one.")


def starting_point(args: argparse.Namespace, kind: str) -> tuple[Stored, bool]:
    """The checkpoint to resume, or that of --init, or an empty one; and whether the run is a resume."""
    ckpt = args.out / "ckpt.pt"
    if on_first_rank(ckpt.exists):
        if not args.resume:
            raise ValueError(f"{ckpt} exists: add --resume to go on with that run, or choose another --out.")
        if "training" not in (stored := load(ckpt, kind, training=True)):
            raise ValueError(f"{ckpt} holds weights only and cannot be resumed: use --init with another --out.")
        return stored, True
    log = args.out / "log.csv"
    if not (log.is_file() and log.read_bytes().startswith(b"step,loss,lr,")):  # no run has been here
        refuse_overwriting(log, args.out / "samples.png", args.out / "restored.png")
    if args.resume:
        say(f"There is no {ckpt} yet, so the run starts from its beginning.")
    return load(args.init, kind) | {"tree": {}} if args.init else {}, False  # new data brings its own tree


def settings(args: argparse.Namespace, stored: Stored, resuming: bool, usual_preset: str) -> tuple[str, Config]:
    """The run's preset, and its settings: the flags, over the checkpoint's or the preset's."""
    preset = args.model or stored.get("preset") or usual_preset
    given = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    config = replace(stored.get("config") or PRESETS[preset], **given)
    check(config)
    if config.sets < WORLD:
        raise ValueError(f"--sets must be at least the number of ranks, {WORLD}.")
    if not stored:
        if config.encoder in ("released", "toy-1") or config.autoencoder in ("released", "toy-1"):
            raise ValueError("These frozen networks come only with a checkpoint: pass --init.")
        return preset, config
    old = stored["config"]
    fixed = [n for n in SETTINGS if ("resuming" if resuming else "fine-tuning") in SETTINGS[n].metadata["fixed_for"]]
    pairs = {"model": (stored["preset"], preset)} | {
        name: (getattr(old, name), getattr(config, name)) for name in fixed
    }
    if resuming:
        pairs["dataset"] = stored["dataset"], args.dataset
        if bool(old.muon_lr) != bool(config.muon_lr):
            pairs["muon_lr"] = old.muon_lr, config.muon_lr
    if changes := [f"{flag(name)} {was} (not {new})" for name, (was, new) in pairs.items() if was != new]:
        raise ValueError(f"{stored['path']} was trained with {', '.join(changes)}: keep that, or start a new run.")
    if resuming and config.steps < (done := len(stored["training"]["losses"])):
        raise ValueError(f"{stored['path']} is already at step {done}: raise --steps.")
    return preset, config


def should_compile(args: argparse.Namespace, config: Config, device: torch.device) -> bool:
    """--compile must work. A preset's default need not."""
    if not (args.compile or (config.compile and device.type == "cuda")):
        return False
    if fault := compiler_fault(device):
        if args.compile:
            raise ValueError(f"torch.compile does not work here ({fault}): leave out --compile.")
        say(f"Going on in eager mode, since torch.compile does not work here ({fault}).")
    return not fault
