"""The log of a run: its losses, its speed, and its utilisation, the arithmetic done over what the device can do."""

import csv
import math
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import Batch
from nanovicis.frozen import Frozen
from nanovicis.machine import synchronize
from nanovicis.networks import Model
from nanovicis.runtime import RANK, WORLD, say

COLUMNS = {  # with their formats
    "step": "d",
    "loss": ".5f",
    "lr": ".3g",
    "seconds_per_step": ".4f",
    "utilisation": ".3f",
    "data_wait": ".3f",
    "held_out_loss": ".5f",
    "set_gain": ".4f",
    "directions": ".2f",
}
CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16


def is_our_log(path: Path) -> bool:
    """A full disk may have left only its start, or nothing."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return b"step,loss,lr,".startswith(file.read(13))


def set_flops(model: Model, frozen: Frozen, batch: Batch) -> float:
    """The matrix products that one set of a batch costs, counted by torch. A backward pass costs two forward ones."""
    one = {name: x[:1].to(frozen.device) for name, x in batch.items()}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one["context"] = frozen.set_tokens(one["context"])
        encoding = counter.get_total_flops()
        model.loss(one)
    return encoding + 3 * (counter.get_total_flops() - encoding)


def plain_product(device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], int]:
    """A linear layer's matrix product that is large enough to fill the device, and its FLOPs."""
    side = 8192 if device.type == "cuda" else 1024
    x = torch.ones(side, side, device=device, dtype=dtype)
    return lambda: torch.mm(x, x.T), 2 * side**3


def data_sheet(card: str) -> float | None:
    return next((rate for name, rate in CARDS.items() if re.search(rf"\b{name}\b", card)), None)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A known card's bf16 rate from its data sheet, and otherwise the best of a few products in that precision."""
    if device.type == "cuda" and dtype == torch.bfloat16 and (rate := data_sheet(torch.cuda.get_device_name(device))):
        return rate
    product, flops = plain_product(device, dtype)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        product()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return flops / min(seconds)


class Meter:
    """Times the steps beside the loop, and keeps log.csv."""

    def __init__(self, model: Model, frozen: Frozen, path: Path, earlier: list[str]):
        """The `earlier` lines of a resumed run may lack the last columns."""
        self.model = model
        self.frozen = frozen
        self.path = path
        self.lines = [",".join(COLUMNS), *(line + "," * (len(COLUMNS) - 1 - line.count(",")) for line in earlier[1:])]
        self.peak = WORLD * peak_flops(frozen.device, frozen.compute.dtype(frozen.config.width))
        self.costs: dict[int, float] = {}  # of a step, by its set size
        self.has_complained = False
        self.write()
        self.restart()

    def restart(self) -> None:
        self.clock = time.perf_counter()
        self.steps = 0
        self.waited = 0.0
        self.flops = 0.0

    def write(self) -> None:
        """A fault ends nothing, and the next line catches up: a spreadsheet may have the file open."""
        try:
            if RANK == 0:
                self.path.write_text("\n".join(self.lines) + "\n")
        except OSError as error:
            if not self.has_complained:
                say(f"Going on, though {self.path} cannot be written now ({error.strerror}).")
            self.has_complained = True

    def take(self, stream: Iterator[Batch]) -> Batch:
        """The next batch, with its wait timed and its arithmetic counted."""
        asked = time.perf_counter()
        batch = next(stream)
        self.waited += time.perf_counter() - asked
        if (size := batch["context"].shape[1]) not in self.costs:
            self.costs[size] = self.frozen.config.sets * set_flops(self.model, self.frozen, batch)
        self.steps += 1
        self.flops += self.costs[size]
        return batch

    def log(self, **figures: float) -> str:
        """Add a line for the steps since the last one. Returns its gist."""
        seconds = time.perf_counter() - self.clock
        figures["seconds_per_step"] = seconds / self.steps
        figures["utilisation"] = self.flops / seconds / self.peak
        figures["data_wait"] = self.waited / seconds
        cells = {name: format(figures[name], form) if name in figures else "" for name, form in COLUMNS.items()}
        self.lines.append(",".join(cells.values()))
        self.write()
        self.restart()
        shown = "loss", "held_out_loss", "set_gain", "directions", "utilisation"
        return ", ".join(f"{name} {figures[name]:.3g}" for name in shown if not math.isnan(figures.get(name, math.nan)))

    def verdict(self) -> str:
        """Whether the later steps were worth their time. An older version's lines had other held-out episodes."""
        rows = [row for row in csv.DictReader(self.lines) if row["held_out_loss"] and row["set_gain"]]
        losses = {int(row["step"]): float(row["held_out_loss"]) for row in rows}
        if len(losses) < 4:
            return ""
        best = min(losses, key=losses.__getitem__)
        last = max(losses)
        if best > last / 2:
            return f" The held-out loss went from {losses[min(losses)]:.3f} to {losses[last]:.3f}."
        return (
            f" The held-out loss was lowest at step {best} ({losses[best]:.3f}) and ended at {losses[last]:.3f}: "
            "the later steps did not lower it, so try more photos or fewer --steps."
        )
