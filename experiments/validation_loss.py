"""The flow loss on held-out photos at fixed noise levels. Unlike log.csv, it compares runs with different schedules.

python experiments/validation_loss.py --ckpt runs/retrieval/ckpt.pt
"""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Batches, make_episodes
from experiments.study import Study, averaged, study_flags
from model import Batch
from nanovicis.datasets import Source
from nanovicis.flags import made_of
from nanovicis.frozen import Images
from nanovicis.report import Report
from nanovicis.runtime import run_script
from sample import Opening

OUT = "validation_loss.json"
TIMES = [0.1, 0.3, 0.5, 0.7, 0.9]  # 0 is noise


@torch.no_grad()
def losses(model: Any, batches: Iterable[Batch], time: float) -> list[float]:
    """Each batch's loss, with every pair at this time and no condition dropped."""
    fixed = ({**b, "t": torch.full_like(b["t"], time), "keep": torch.ones_like(b["keep"])} for b in batches)
    return [float(model.loss(batch)) for batch in fixed]


def main() -> None:
    args = study_flags(__doc__, OUT).parse_args()
    study = Study(made_of(args, Opening), made_of(args, Source), args.out, OUT)
    frozen = study.sampler.frozen
    images = Images(study.images.files, frozen, study.images.cache, latents=True)
    config = replace(
        frozen.config, seed=study.seed + 1_000_000, sets=8, pairs=8, feature_noise=0
    )  # for every checkpoint
    source = Batches(config, make_episodes(study.dataset, images.files, config.hold_out), images)
    batches = [{name: x.to(frozen.device) for name, x in source[step].items()} for step in range(50)]
    batches = [{**batch, "context": frozen.set_tokens(batch["context"])} for batch in batches]
    with frozen.compute.autocast(config.width):
        by_time = {f"t = {time}": losses(study.sampler.model, batches, time) for time in TIMES}
    by_time = {"mean": torch.tensor(list(by_time.values())).mean(0).tolist(), **by_time}
    split = "the toy's held-out queries" if study.is_toy else "held-out photos"
    study.finish(Report(f"Flow loss on {split}", {name: averaged("loss", values) for name, values in by_time.items()}))


if __name__ == "__main__":
    run_script(main)
