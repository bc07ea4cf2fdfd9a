"""Utilisation: the arithmetic that a training step needs, over what the device can do."""

import time
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import Batch
from nanovicis.runtime import autocast, synchronize

CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16


def step_flops(model: Any, frozen: Any, batch: Batch) -> float:
    """The matrix products of one step on all devices, counted by torch on one set. A backward pass costs two."""
    one = {name: x[:1].to(frozen.device) for name, x in batch.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one["context"] = frozen.context(one["context"])
        encoding = counter.get_total_flops()
        model.loss(one)
    return model.config.sets * (encoding + 3 * (counter.get_total_flops() - encoding))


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
