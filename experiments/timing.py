"""What the benchmarks share: networks of the published shapes with random weights, random batches, and a clock."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import VICIS, Batch, flow_sample
from nanovicis.checkpoint import make_model
from nanovicis.frozen import Frozen
from nanovicis.machine import Compute, synchronize
from nanovicis.networks import restore
from nanovicis.presets import PRESETS, RELEASED, Config
from nanovicis.pretrained import VAE, DINOv2

TURNS = 9
BENCHED = PRESETS | {"released": replace(RELEASED, encoder="random", autoencoder="random", encoder_size=224)}

Work = Callable[[], object]


def random_frozen(config: Config, compute: Compute) -> Frozen:
    """Nothing is downloaded."""
    width = config.feature_dim
    vit = {"patch": 14, "width": width, "depth": 24 if width >= 1024 else 12, "heads": width // 64, "registers": 4}
    with (
        mock.patch.object(DINOv2, "load", lambda _, size: DINOv2({"size": size, "eps": 1e-6, **vit})),
        mock.patch.object(VAE, "load", lambda _, size: VAE({"size": size, "widths": [128, 256, 512, 512], "depth": 2})),
    ):
        return Frozen(config, compute)


def random_pictures(side: int, *counts: int) -> torch.Tensor:
    return torch.randint(256, (*counts, 3, side, side), dtype=torch.uint8)


def random_batch(config: Config, sets: int, size: int, cached: bool) -> Batch:
    pairs = sets, config.pairs
    side = config.encoder_size
    target_side = side if config.autoencoder == "pca" else config.image_size
    tokens = (side // 14) ** 2 if config.patch_tokens else 1
    has_tokens = cached and config.context_is_cached
    noise = torch.randn(*pairs, *config.latent_shape)
    return {
        "context": torch.randn(sets, size, tokens, config.feature_dim)
        if has_tokens
        else random_pictures(side, sets, size),
        "query": torch.randn(*pairs, config.feature_dim) if cached else random_pictures(side, *pairs),
        "target": torch.randn_like(noise) if cached else random_pictures(target_side, *pairs),
        "noise": noise,
        "t": torch.rand(pairs),
        "keep": torch.rand(pairs) > 0.1,
    }


def euler_step(config: Config, compute: Compute) -> tuple[Work, float]:
    """One step of sampling one picture, with its weights as sample.py holds them; and its FLOPs."""
    weights = make_model(VICIS, config).state_dict()
    model = restore(lambda: make_model(VICIS, config), weights, "the model", compute.dtype(config.width))
    generator = model.generator.requires_grad_(False).to(compute.device)
    noise = torch.randn(1, *config.latent_shape, device=compute.device)
    condition = torch.randn(1, config.direction_dim, device=compute.device)

    def step() -> None:
        with compute.autocast(config.width):
            flow_sample(generator, noise, condition, 1, config.guidance)

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return step, counter.get_total_flops()


def seconds(work: Work, device: torch.device, budget: float) -> float:
    """The median time of a call. Calls repeat for `budget` seconds, after a warm-up of a fifth of that."""
    for limit in budget / 5, budget:
        times: list[float] = []
        while sum(times) < limit:
            start = time.perf_counter()
            work()
            synchronize(device)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(works: list[Work], device: torch.device, budget: float) -> list[float]:
    """The median time of each. A machine's speed drifts, so they take turns."""
    turns = [[seconds(work, device, budget / TURNS) for work in works] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def peak_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
