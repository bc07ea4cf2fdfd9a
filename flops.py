"""Utilisation: the arithmetic that a training step needs, over what the device can do."""

import time
from functools import cache

import torch

from model import Config
from runtime import autocast, synchronize

CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16


def step_flops(config: Config, set_size: int) -> float:
    """The matrix products of one step, over all devices. A backward pass costs two forward ones."""

    def blocks(tokens: int, width: int, depth: int) -> int:
        return depth * tokens * (24 * width**2 + 4 * tokens * width)

    def adapter(inputs: int, outputs: int) -> float:
        """The layers on frozen features need no gradient for their input, and so cost two passes, not three."""
        return 2 * (2 / 3 * inputs * (outputs + config.adapter_width) + config.adapter_width * outputs)

    patches, features = (config.encoder_size // 14) ** 2, config.feature_dim
    tokens, inputs = (set_size * patches, features) if config.patch_tokens else (set_size, config.direction_dim)
    learner = blocks(tokens + config.directions, config.set_width, config.set_depth)
    learner += 2 * config.directions * config.set_width * config.direction_dim
    # DINOv2 has 24 blocks if it is large and 12 if not; it adds a CLS token and four registers.
    encoder = set_size * blocks(patches + 5, features, 24 if features >= 1024 else 12)
    width, depth, cells = config.width, config.depth, (config.latent_size // 2) ** 2
    generator = blocks(cells, width, depth) + 12 * depth * width**2 if cells > 1 else 22 * depth * width**2
    generator += 2 * width * (3 * width + min(256, width) + config.direction_dim)  # time, condition, last modulation
    generator += 4 * width * config.latent_channels * config.latent_size**2  # in and out
    trained = learner + tokens * adapter(inputs, config.set_width)
    trained += config.pairs * (generator + adapter(features, config.direction_dim))
    query_map = 2 * (features * config.direction_dim + (features + config.direction_dim) * config.adapter_width)
    return config.sets * (3 * trained + (encoder if config.patch_tokens else set_size * query_map))


@cache
def peak_flops(device: torch.device) -> float:
    """A known card's rate from its data sheet, and elsewhere the best of a few matrix products."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if rate := next((rate for name, rate in CARDS.items() if name in card), None):
        return rate
    side, seconds = 8192 if card else 1024, []
    x = torch.ones(side, side, device=device)
    with autocast(device):
        for _ in range(8):
            start = time.perf_counter()
            torch.mm(x, x)
            synchronize(device)
            seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
