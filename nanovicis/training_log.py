"""log.csv: a run's losses, its speed, and its model FLOPs utilisation (MFU)."""

import csv
import io
import re
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import Batch
from nanovicis.distributed import RANK, WORLD_SIZE, print0
from nanovicis.files import UserError, write_output
from nanovicis.networks.frozen import Frozen
from nanovicis.run import LOG_EVERY

COLUMNS = ["step", "loss", "lr", "seconds_per_step", "utilisation", "data_wait"]
COLUMNS += ["held_out_loss", "set_gain", "set_gain_ci", "directions"]  # and then any other figure that train.py gives
CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16


@torch.no_grad()
def flops_per_set(model: nn.Module, frozen: Frozen, batch: Batch) -> float:
    """The matrix products that one set of a batch costs, counted by torch. A backward pass costs two forward ones."""
    one = {name: x[:1].to(frozen.device) for name, x in batch.items()}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        one["context"] = frozen.context_tokens(one["context"])
        encoding = counter.get_total_flops()
        model.eval()(one)
    return encoding + 3 * (counter.get_total_flops() - encoding)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A known card's bf16 rate from its data sheet, and otherwise the best of a few products in that precision."""
    for card, rate in CARDS.items():
        if (
            device.type == "cuda"
            and dtype == torch.bfloat16
            and re.search(rf"\b{card}\b", torch.cuda.get_device_name())
        ):
            return rate
    side = 8192 if device.type == "cuda" else 1024  # enough to fill the device
    x = torch.ones(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(timeit.repeat(lambda: (x @ x.T)[0, 0].item(), repeat=8, number=1))  # it waits for a GPU


class Log:
    def __init__(self, path: Path, rows: list[dict[str, str]], model: nn.Module, frozen: Frozen):
        """The `rows` are those of the run that is resumed."""
        self.path = path
        self.rows = rows
        self.model = model
        self.frozen = frozen
        self.peak = WORLD_SIZE * peak_flops(frozen.device, frozen.compute.dtype(frozen.config.width))
        self.write()
        self.restart()

    def restart(self) -> None:
        self.clock = time.perf_counter()
        self.steps = 0
        self.waited = 0.0
        self.flops = 0.0

    def timed(self, loader: Iterator[Batch]) -> Iterator[Batch]:
        """The loader's batches, with their waits timed and their FLOPs counted."""
        costs: dict[int, float] = {}  # of a step, by its set size
        asked = time.perf_counter()
        for batch in loader:
            self.waited += time.perf_counter() - asked
            if (size := batch["context"].shape[1]) not in costs:
                costs[size] = self.frozen.config.sets * flops_per_set(self.model, self.frozen, batch)
            self.steps += 1
            self.flops += costs[size]
            yield batch
            asked = time.perf_counter()

    def add(self, step: int, losses: dict[str, Tensor], **figures: float) -> str:
        """A row for the steps since the last one, from each step's `losses`. Returns its summary."""
        first = (step - 1) // LOG_EVERY * LOG_EVERY
        figures = {name: history[first:step].mean().item() for name, history in losses.items()} | figures
        seconds = time.perf_counter() - self.clock
        figures["utilisation"] = self.flops / seconds / self.peak
        summary = ", ".join(f"{name} {value:.3g}" for name, value in figures.items() if name != "lr")
        figures |= {"seconds_per_step": seconds / self.steps, "data_wait": self.waited / seconds}
        self.rows.append({"step": str(step)} | {name: f"{value:.5g}" for name, value in figures.items()})
        self.write()
        self.restart()
        return summary

    def write(self) -> None:
        """A fault ends nothing, and the next row catches up: a spreadsheet may have the file open."""
        columns = dict.fromkeys([*COLUMNS, *(name for row in self.rows for name in row)])
        writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        try:
            if RANK == 0:
                write_output(self.path, text.getvalue().encode(), "run")
        except UserError as error:
            print0(f"Going on without this line of the log. {error}")
