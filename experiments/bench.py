"""Time whole training steps of a preset beside a plain baseline, on random weights and with no dataset.

python experiments/bench.py --model tiny

plain   eager mode, unfused Adam, the encoder on context and queries and the autoencoder on targets at every step
cached  the same, but given our cache of features and latents
ours    the step of train.py
All three run the set learner once a set, and use bf16 on a GPU that has it.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import PCA, Frozen
from model import PRESETS, VICIS, Batch, Config, ViT
from nanovicis.flags import at_least, flags
from nanovicis.meter import peak_flops, step_flops
from nanovicis.pretrained import vae_half
from nanovicis.runtime import autocast, pick_device, run, synchronize
from toy.autoencoder import Autoencoder
from train import make_objective, make_optimizers, train_step

PAPER_SETS, PAPER_PAIRS = 74_000 * 80, 30  # the paper's schedule


class RandomFrozen(Frozen):
    """Frozen networks of the published shapes, with random weights."""

    def __init__(self, config: Config, device: torch.device):
        self.config, self.device, width = config, device, config.feature_dim
        with device:
            if config.encoder == "toy":
                self.networks: list[Any] = [Autoencoder(config.latent_channels)] * 2
            else:
                vit = ViT(config.encoder_size, 14, width, 24 if width >= 1024 else 12, width // 64, 4, 1e-6)
                vae = nn.Sequential(*vae_half("encoder", [128, 256, 512, 512], 2).values())
                self.networks = [vit, PCA(width, config.latent_channels) if config.autoencoder == "pca" else vae]
        for network in self.networks:
            network.requires_grad_(False)

    def encoder(self, pictures: Tensor) -> Tensor:
        return self.networks[0](pictures / 255)

    def targets(self, pictures: Tensor) -> Tensor:
        inputs = self.encoder(pictures)[:, 0] if self.config.autoencoder == "pca" else pictures / 255
        return self.networks[1](inputs)[:, : self.config.latent_channels]


class Plain(nn.Module):
    """The objective with no cache."""

    def __init__(self, model: VICIS, frozen: RandomFrozen):
        super().__init__()
        self.model, self.frozen = model, frozen

    def forward(self, batch: Batch) -> Tensor:
        query = self.frozen.encoder(batch["query"].flatten(0, 1))[:, 0].unflatten(0, batch["t"].shape)
        target = self.frozen.targets(batch["target"].flatten(0, 1)).reshape(batch["noise"].shape).float()
        context = self.frozen.context(batch["context"])
        return self.model.loss({**batch, "context": context, "query": query, "target": target})


def random_batch(config: Config, sets: int, size: int, cached: bool) -> Batch:
    def pictures(count: int, side: int) -> Tensor:
        return torch.randint(256, (sets, count, 3, side, side), dtype=torch.uint8)

    pairs, side, width = (sets, config.pairs), config.encoder_size, config.feature_dim
    target_side = side if config.autoencoder == "pca" else config.image_size
    noise = torch.randn(*pairs, *config.latent_shape)
    return {
        "context": torch.randn(sets, size, 1, width) if cached and not config.patch_tokens else pictures(size, side),
        "query": torch.randn(*pairs, width) if cached else pictures(config.pairs, side),
        "target": torch.randn_like(noise) if cached else pictures(config.pairs, target_side),
        "noise": noise,
        "t": torch.rand(pairs),
        "keep": torch.rand(pairs) > 0.1,
    }


def counted_flops(config: Config, size: int) -> float:
    with torch.device("meta") as nowhere:
        return step_flops(VICIS(config), RandomFrozen(config, nowhere), random_batch(config, 1, size, cached=True))


def count(config: Config, size: int, micro_sets: int, recompute: bool) -> dict[str, float]:
    """What a step needs, from tensors that have shapes and no data."""
    with torch.device("meta"):
        parameters, kept = sum(p.numel() for p in VICIS(config).parameters()), {}

    def keep(x: Tensor) -> Tensor:
        kept[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with FakeTensorMode(), torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, keep):
        frozen = RandomFrozen(config, torch.device("cpu"))
        make_objective(VICIS(config), frozen, False, recompute)(random_batch(config, micro_sets, size, cached=True))
    encoder = config.patch_tokens * sum(p.numel() for p in frozen.networks[0].parameters())
    return {
        "million_parameters": parameters / 1e6,
        "gflop_a_step": counted_flops(config, size) / 1e9,
        # fp32 weights, gradients and Adam's two moments; the encoder; what an eager bf16 step keeps for its backward
        "estimated_gpu_gb": (16 * parameters + 4 * encoder + sum(storage.nbytes() for storage in kept.values())) / 1e9,
    }


def seconds(work: Callable[[], object], device: torch.device, budget: float) -> float:
    """The median time of a call. Calls repeat for `budget` seconds, after a warm-up of a fifth of that."""
    for limit in budget / 5, budget:
        times: list[float] = []
        while sum(times) < limit:
            start = time.perf_counter()
            work()
            synchronize(device)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def measure(config: Config, args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    model, frozen = VICIS(config).to(device), RandomFrozen(config, device)
    counts = [len(part) for part in torch.arange(config.sets).split(args.micro_sets)]

    def time_steps(objective: nn.Module, optimizers: list[Any], cached: bool) -> float:
        pieces = [random_batch(config, sets, args.set_size, cached) for sets in counts]
        return seconds(partial(train_step, objective, optimizers, pieces, config.sets, device), device, args.seconds)

    def plain_adam() -> list[Any]:
        return [torch.optim.Adam(model.parameters(), config.lr, betas=(0.9, 0.99), fused=False)]

    peak = peak_flops(device)
    ours = time_steps(make_objective(model, frozen, args.compile, args.recompute), make_optimizers(model, config), True)
    memory = peak_gb(device)
    cached = time_steps(make_objective(model, frozen, False, args.recompute), plain_adam(), True)
    plain = time_steps(Plain(model, frozen), plain_adam(), False)
    batch = {name: x.to(device) for name, x in random_batch(replace(config, pairs=1), 1, args.set_size, True).items()}
    quick = min(config.flow_steps, 5)
    model.config = replace(config, flow_steps=quick)
    with autocast(device):
        inputs = frozen.context(batch["context"]), batch["query"], batch["noise"], config.guidance
        sampling = seconds(partial(model.generate, *inputs), device, args.seconds / 5)
        model.config = replace(config, flow_steps=1)
        first = seconds(partial(model.generate, *inputs), device, args.seconds / 5)
    flops = counted_flops(config, args.set_size)
    paper_flops = counted_flops(replace(config, sets=PAPER_SETS, pairs=PAPER_PAIRS), 4)
    return {
        "seconds_plain": plain,
        "seconds_cached": cached,
        "seconds_ours": ours,
        "gain_from_caching": plain / cached,
        "gain_from_tuning": cached / ours,
        "speedup": plain / ours,
        "pairs_a_second": config.sets * config.pairs / ours,
        "device_gflops": peak / 1e9,
        "utilisation": flops / ours / peak,
        "peak_memory_gb": memory,
        "device_hours_for_the_papers_schedule": paper_flops / (flops / ours) / 3600,
        "seconds_to_sample_a_latent": first + (sampling - first) * (config.flow_steps - 1) / (quick - 1),
    }


def main() -> None:
    parser = flags(__doc__)
    add = parser.add_argument
    add("--model", choices=list(PRESETS), default="tiny", help="the preset")
    add("--sets", type=at_least(1), help="sets a step (default: 5 for B and L, as on one GPU; else the preset's)")
    add("--pairs", type=at_least(1), help="pairs a set (default: the preset's)")
    add("--set-size", type=at_least(2), default=4, help="images in a set")
    add("--micro-sets", type=at_least(1), help="most sets on the device at once (default: all)")
    add("--recompute", action="store_true", help="activation checkpointing")
    add("--compile", action=argparse.BooleanOptionalAction, help="compile our step (default: on CUDA only)")
    add("--seconds", type=at_least(1), default=10, help="how long to time each variant; at least one step runs")
    add("--count-only", action="store_true", help="count parameters, FLOPs and memory, and run nothing")
    add("--json", type=Path, help="also save the figures here")
    args = parser.parse_args()
    device, config = pick_device(args.device), PRESETS[args.model]
    config = replace(config, sets=args.sets or (5 if config.patch_tokens else config.sets))
    config = replace(config, pairs=args.pairs or config.pairs)
    args.micro_sets = min(args.micro_sets or config.sets, config.sets)
    args.compile = device.type == "cuda" if args.compile is None else args.compile

    cuda = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if cuda else f"{device}, {torch.get_num_threads()} threads"
    print(f"Preset {args.model}: {config.sets} sets of {args.set_size} x {config.pairs} pairs, on {name}", flush=True)
    figures = count(config, args.set_size, args.micro_sets, args.recompute)
    figures |= {} if args.count_only else measure(config, args, device)
    for key, value in figures.items():
        print(f"  {key.replace('_', ' '):40}{value:12.4g}")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"model": args.model, "device": name, **figures}, indent=2) + "\n")


if __name__ == "__main__":
    run(main, "lower --sets, --pairs or --micro-sets, or add --recompute")
