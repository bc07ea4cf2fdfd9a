"""The flags of train.py, and how they combine with a preset, or with a checkpoint to resume or fine-tune."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from model import PRESETS, Config
from nanovicis.checkpoint import load
from nanovicis.runtime import WORLD, on_first_rank, pick_device, say

DEFAULT_PRESETS = {"toy": "toy", "imagenet": "L", "folder": "retrieval"}
NAMES = [field.name for field in fields(Config)]
ARCHITECTURE = NAMES[: NAMES.index("steps")]  # what fine-tuning cannot change
MAY_BE_ZERO = {"fit_steps", "adapter_width", "muon_lr", "warmup", "decay", "guidance", "eval_guidance", "seed"}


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


def training_flags(description: str | None) -> argparse.ArgumentParser:
    parser = flags(description)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--dataset", choices=list(DEFAULT_PRESETS), default="toy", help="where concepts come from")
    add("--data", type=Path, help="the images (default: data/<dataset>)")
    add("--hierarchy", type=Path, help="a JSON concept tree (default: WordNet for imagenet, the folders for folder)")
    add("--model", choices=list(PRESETS), help="preset (default: toy for toy, L for imagenet, retrieval for folder)")
    add("--out", type=Path, help="folder for ckpt.pt, log.csv and samples.png (default: runs/<dataset>)")
    add("--resume", action="store_true", help="go on with the run in --out, if there is one")
    add("--init", type=Path, help="fine-tune this checkpoint (default: start from random weights)")

    add = parser.add_argument_group("speed and memory; these leave the result as it is").add_argument
    add("--micro-sets", type=at_least(1), help="most sets on a device at once (default: 5 for B and L, else all)")
    add("--recompute", action="store_true", help="activation checkpointing: far less memory, a third more time")
    add("--compile", action=switch, help="use torch.compile (default: on CUDA only)")
    add("--workers", type=at_least(0), help="loader processes a rank (default: 8 on CUDA, else 0)")
    add("--save-every", type=at_least(1), help="steps between checkpoints (default: a 50th of the run, at least 500)")
    add("--preview", type=at_least(0), default=6, help="samples a row in samples.png; 0 draws none")

    add = parser.add_argument_group("settings; the default is the preset's").add_argument
    for field in fields(Config):
        presets: dict[Any, list[str]] = {}
        for name, preset in PRESETS.items():
            presets.setdefault(getattr(preset, field.name), []).append(name)
        defaults = "; ".join(f"{', '.join(names)}: {value}" for value, names in presets.items())
        how: dict[str, Any] = {"action": switch} if field.type is bool else {"type": field.type, "metavar": "X"}
        add(flag(field.name), help=f"{field.metadata['help']} ({defaults})", **how)
    return parser


def check(config: Config) -> None:
    for name in NAMES:
        value, lowest = getattr(config, name), "zero or more" if name in MAY_BE_ZERO else "above zero"
        if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise ValueError(f"{flag(name)} is {value}: make it {lowest}.")
    vae, toy = config.autoencoder not in ("toy", "pca"), config.autoencoder == "toy"
    rules = {
        f"--sets must be at least the number of ranks, {WORLD}": config.sets >= WORLD,
        "--max-set-size must be from 2 to 20": 2 <= config.max_set_size <= 20,
        "--width and --set-width must be multiples of --head-dim, and of 4": all(
            width % math.lcm(config.head_dim, 4) == 0 for width in (config.width, config.set_width)
        ),
        "The VAE needs --image-size a multiple of 16, --latent-size an eighth of it, and --latent-channels 4": not vae
        or (config.image_size % 16 == 0 and config.latent_shape == (4, *[config.image_size // 8] * 2)),
        "This autoencoder needs --latent-size 1, and --latent-channels at most --feature-dim": vae
        or (config.latent_size == 1 and config.latent_channels <= config.feature_dim),
        "--encoder toy and --autoencoder toy go together": toy == (config.encoder == "toy"),
        "The toy's autoencoder needs --encoder-size 36, --image-size 36 and --no-patch-tokens": not toy
        or (config.encoder_size == config.image_size == 36 and not config.patch_tokens),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{rule}.")


def settle(args: argparse.Namespace, kind: str) -> tuple[Config, dict[str, Any]]:
    """The run's settings, and the checkpoint that it starts from, if any. Fills in the defaults of `args`."""
    args.device = pick_device(args.device)
    args.out = args.out or Path("runs", args.dataset)
    ckpt = args.out / "ckpt.pt"
    resuming = on_first_rank(ckpt.exists)
    if resuming and not args.resume:
        raise ValueError(f"{ckpt} exists: add --resume to go on with that run, or choose another --out or --dataset.")
    if args.resume and not resuming:
        say(f"There is no {ckpt} yet, so the run starts from its beginning.")
    source = ckpt if resuming else args.init
    stored = load(source, kind) if source else {}
    if not resuming:
        stored.pop("training", None)
    elif "training" not in stored:
        raise ValueError(f"{ckpt} holds weights only and cannot be resumed: use --init with another --out.")

    args.model = args.model or stored.get("preset") or DEFAULT_PRESETS[args.dataset]
    given = {name: value for name in NAMES if (value := getattr(args, name)) is not None}
    config = replace(stored.get("config", PRESETS[args.model]), **given)
    if stored:
        fixed = [name for name in NAMES if name != "steps"] if resuming else ARCHITECTURE
        pairs = {"model": (stored["preset"], args.model)}
        if resuming:
            pairs["dataset"] = stored["dataset"], args.dataset
        pairs |= {name: (getattr(stored["config"], name), getattr(config, name)) for name in fixed}
        if changes := [f"{flag(name)} {old} (not {new})" for name, (old, new) in pairs.items() if old != new]:
            raise ValueError(f"{source} was trained with {', '.join(changes)}: keep that, or start a new run.")
    check(config)
    if resuming and config.steps < (done := len(stored["training"]["losses"])):
        raise ValueError(f"{ckpt} is already at step {done}: raise --steps.")
    args.data = args.data or Path(stored["data"] if resuming else f"data/{args.dataset}")
    args.micro_sets = args.micro_sets or (5 if config.patch_tokens else config.sets)
    args.save_every = args.save_every or max(500, config.steps // 50)
    cuda = args.device.type == "cuda"
    args.compile = cuda if args.compile is None else args.compile
    args.workers = 8 * cuda if args.workers is None else args.workers
    args.out.mkdir(parents=True, exist_ok=True)
    return config, stored
