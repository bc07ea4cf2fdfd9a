"""The flow loss on held-out photos at fixed noise levels. Unlike log.csv, it compares runs with different schedules.

python experiments/validation_loss.py --ckpt runs/retrieval/ckpt.pt
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from data import Batches
from experiments.study import Study, StudyOptions, averaged, run
from model import Batch
from nanovicis.datasets.feature_cache import Images
from nanovicis.evaluation.report import Report
from nanovicis.networks.frozen import Frozen
from train import losses_of

TIMES = [0.1, 0.3, 0.5, 0.7, 0.9]  # 0 is noise


def loss_at(time: float, model: nn.Module, frozen: Frozen, batch: Batch) -> float:
    """With every pair at this time, and no condition dropped."""
    fixed = batch | {"t": torch.full_like(batch["t"], time), "keep": torch.ones_like(batch["keep"])}
    return float(losses_of(model, frozen, {name: x.to(frozen.device) for name, x in fixed.items()})["loss"])


def main(options: StudyOptions) -> None:
    study = Study(options, "validation_loss.json")
    frozen = study.sampler.frozen
    images = Images(study.dataset.files if study.is_toy else study.images.files, frozen, study.images.cache, True)
    images = images.only(study.images.files)
    # The same episodes for every checkpoint, at a seed that no run trains with.
    config = replace(frozen.config, seed=options.seed + 1_000_000, sets=8, pairs=8, feature_noise=0, outliers=0)
    batches = Batches(config, study.dataset.episodes(images.files, config.hold_out), images)
    losses = np.array([[loss_at(t, study.sampler.model, frozen, batches[step]) for step in range(50)] for t in TIMES])
    rows = {f"t = {t}": averaged("loss", values) for t, values in zip(TIMES, losses, strict=True)}
    study.finish(Report("Flow loss on held-out pictures", {"mean": averaged("loss", losses.mean(0))} | rows))


if __name__ == "__main__":
    run(main, StudyOptions, __doc__)
