"""Time the work that grows with the data, at one size and at ten times that, on made-up features and trees.

python experiments/bench_scale.py

A cost that grows with its job shows a ratio of ten or less.
"""

import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.timing import Work, peak_gb
from nanovicis import packs
from nanovicis.flags import flags
from nanovicis.gallery import Neighbours
from nanovicis.hierarchy import Tree, from_folders, tasks
from nanovicis.judges import Ridge
from nanovicis.predictions import read_predictions
from nanovicis.presets import PRESETS
from nanovicis.runtime import run_script
from nanovicis.trials import Scoring, Trials


class MadeUp:
    """What `Images` gives, for photos in classes of equal size. Their features repeat, and so take no memory."""

    def __init__(self, photos: int, classes: list[str]):
        self.rows = np.arange(photos)
        self.classes = dict(zip(classes, np.array_split(self.rows, len(classes)), strict=True))
        self.some = torch.randn(4999, PRESETS["retrieval"].feature_dim)
        self.files = SimpleNamespace(digests=self.rows)
        self.frozen = SimpleNamespace(config=PRESETS["retrieval"], retrieves=True)

    def features(self, rows: np.ndarray) -> torch.Tensor:
        return self.some[rows % len(self.some)]


def three_levels(classes: int) -> Tree:
    return from_folders([f"{n // 50}/{n // 5}/{n}" for n in range(classes)])


def neighbours(photos: int, scratch: Path) -> Work:
    """For 5,120 queries."""
    images: Any = MadeUp(photos, list(map(str, range(100))))

    def work() -> None:
        control = Neighbours(images, 100)
        for rows in np.split(np.arange(5120), 20):
            control.near(images.features(rows), rows[:, None].tolist())

    return work


def linear_judge(photos: int, scratch: Path) -> Work:
    images: Any = MadeUp(photos, list(map(str, range(1000))))
    return lambda: Ridge(images, images.classes)


def trials(classes: int, scratch: Path) -> Work:
    tree = three_levels(classes)
    dataset: Any = SimpleNamespace(tree=lambda _: tree)
    images: Any = MadeUp(10 * classes, tree.classes)
    return lambda: Trials(dataset, images, Scoring(episodes=2)).draw(wrong_context=True)


def predictions(classes: int, scratch: Path) -> Work:
    tree = three_levels(classes)
    rows = [f"{concept},{leaf},{leaf}\n" for concept, leaf in tasks(tree)]
    (file := scratch / "results.csv").write_text("concept,query,predicted\n" + "".join(5 * rows))
    return lambda: read_predictions(file, tree)


def cache_reads(photos: int, scratch: Path) -> Work:
    """100 batches of 150 of preset L's latents, from the disk."""
    table = packs.Packs(scratch / str(photos), "f2", (4, 32, 32))
    keys = np.arange(1, photos + 1)
    for some in np.array_split(keys, 1 + photos // 512):
        table.add(some, np.zeros((len(some), 4, 32, 32), np.float16))
    table.refresh()
    with mock.patch.object(packs, "RESIDENT_BYTES", 0):
        rows = packs.Rows(table, keys)
    return lambda: [rows[batch] for batch in np.random.default_rng(0).integers(photos, size=(100, 150))]


JOBS = {
    "raw neighbours, by photos": (neighbours, 5000),
    "the linear judge, by photos": (linear_judge, 20_000),
    "drawing trials, by classes": (trials, 1000),
    "reading predictions, by classes": (predictions, 1000),
    "reading the cache, by photos": (cache_reads, 10_000),
}


def main() -> None:
    flags(__doc__).parse_args()
    print(f"{'':34}{'size':>8}{'seconds':>10}{'at 10 x':>10}{'ratio':>8}{'peak GB so far':>16}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (job, size) in JOBS.items():
            seconds = []
            for work in (job(n, Path(scratch)) for n in (size, 10 * size)):
                start = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - start)
            peak = peak_gb(torch.device("cpu"))
            print(f"{name:34}{size:8}{seconds[0]:10.2f}{seconds[1]:10.2f}{seconds[1] / seconds[0]:8.1f}{peak:16.2f}")


if __name__ == "__main__":
    run_script(main)
