"""The log of a run: its losses, its speed, and its utilisation, the arithmetic done over what the device can do."""

import csv
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import Batch
from nanovicis.runtime import WORLD, autocast, on_first_rank, synchronize

HEADER = "step,loss,lr,seconds_per_step,utilisation,data_wait,held_out_loss"
CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16


def set_flops(model: Any, frozen: Any, batch: Batch) -> float:
    """The matrix products that one set of a batch costs, counted by torch. A backward pass costs two forward ones."""
    one = {name: x[:1].to(frozen.device) for name, x in batch.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one["context"] = frozen.set_tokens(one["context"])
        encoding = counter.get_total_flops()
        model.loss(one)
    return encoding + 3 * (counter.get_total_flops() - encoding)


def plain_product(device: torch.device) -> tuple[Callable[[], object], int]:
    """A matrix product that is large enough to fill the device, and its FLOPs."""
    side = 8192 if device.type == "cuda" else 1024
    x = torch.ones(side, side, device=device)
    return lambda: torch.mm(x, x), 2 * side**3


@cache
def peak_flops(device: torch.device) -> float:
    """A known card's rate from its data sheet, and elsewhere the best of a few matrix products."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if rate := next((rate for name, rate in CARDS.items() if name in card), None):
        return rate
    product, flops = plain_product(device)
    seconds = []
    with autocast(device):
        for _ in range(8):
            start = time.perf_counter()
            product()
            synchronize(device)
            seconds.append(time.perf_counter() - start)
    return flops / min(seconds)


class Meter:
    """Times the steps beside the loop, and keeps log.csv."""

    def __init__(self, model: Any, frozen: Any, path: Path, lines: list[str] | None):
        self.model, self.frozen, self.path, self.lines = model, frozen, path, lines or [HEADER]
        self.peak, self.costs = WORLD * peak_flops(frozen.device), dict[int, float]()
        self.write()

    def write(self) -> None:
        def to_disk() -> None:
            with suppress(PermissionError):  # Windows, while a spreadsheet has it open; the next line catches up
                self.path.write_text("\n".join(self.lines) + "\n")

        on_first_rank(to_disk)
        self.clock, self.steps, self.waited, self.flops = time.perf_counter(), 0, 0.0, 0.0

    def take(self, stream: Iterator[Batch]) -> Batch:
        """The next batch, with its wait timed and its arithmetic counted."""
        asked, batch = time.perf_counter(), next(stream)
        self.waited += time.perf_counter() - asked
        if (size := batch["context"].shape[1]) not in self.costs:
            self.costs[size] = self.frozen.config.sets * set_flops(self.model, self.frozen, batch)
        self.steps, self.flops = self.steps + 1, self.flops + self.costs[size]
        return batch

    def log(self, done: int, loss: float, lr: float, held_out: float) -> str:
        """Add a line for the steps since the last one. Returns its gist."""
        seconds = time.perf_counter() - self.clock
        utilisation, unseen = self.flops / seconds / self.peak, "" if math.isnan(held_out) else f"{held_out:.5f}"
        speed = f"{seconds / self.steps:.4f},{utilisation:.3f},{self.waited / seconds:.3f}"
        self.lines.append(f"{done},{loss:.5f},{lr:.3g},{speed},{unseen}")
        self.write()
        return f"loss {loss:.4f}, held out {held_out:.4f}, utilisation {utilisation:.0%}"

    def verdict(self) -> str:
        """Whether the later steps were worth their time."""
        losses = {
            int(row["step"]): float(row["held_out_loss"]) for row in csv.DictReader(self.lines) if row["held_out_loss"]
        }
        if len(losses) < 4:
            return ""
        best, last = min(losses, key=losses.__getitem__), max(losses)
        if best > last / 2:
            return f" The held-out loss went from {losses[min(losses)]:.3f} to {losses[last]:.3f}."
        return (
            f" The held-out loss was lowest at step {best} ({losses[best]:.3f}) and ended at {losses[last]:.3f}: "
            "the later steps did not lower it, so try more photos or fewer --steps."
        )
