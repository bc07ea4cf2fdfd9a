"""Score a model of a table by a small CNN of the real photos, which shares nothing with the model's encoder.

python experiments/cnn_judge.py --ckpt runs/table/ckpt.pt --queries 200

It takes the flags of eval.py, and prints the same table.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from data import Table
from eval import Scoring, evaluate, held_out_images, judges_photos, open_model, publish
from experiments.study import run
from nanovicis.datasets.attributes import UNKNOWN
from nanovicis.datasets.images import read_images, to_pil
from nanovicis.distributed import progress
from nanovicis.evaluation.classifiers import Judge
from nanovicis.files import UserError, refuse_overwriting

SIDE = 32
STEPS = 1500


def cnn_judge(pictures: Tensor, labels: Tensor, counts: list[int]) -> Judge:
    """From pictures with labels (B, attributes), whose attributes have `counts` values. Each value weighs the same."""
    torch.manual_seed(0)
    cnn = nn.Sequential()
    for inputs, outputs in (3, 32), (32, 64), (64, 128):
        cnn.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    cnn.extend([nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * (SIDE // 8) ** 2, sum(counts))])

    def logits(pictures: Tensor) -> tuple[Tensor, ...]:
        return cnn(pictures / 127.5 - 1).split(counts, dim=1)

    sizes = [torch.bincount(x[x != UNKNOWN], minlength=n) for x, n in zip(labels.T, counts, strict=True)]
    adam = torch.optim.AdamW(cnn.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 2e-3, STEPS)
    for step in progress(range(STEPS), "fitting the judge"):
        batch = torch.randint(len(pictures), (64,))
        every = logits(pictures[batch].flip(-1) if step % 2 else pictures[batch])
        losses = [
            F.cross_entropy(guess, truth, 1 / size.clamp(min=1), ignore_index=UNKNOWN).nan_to_num()
            for guess, truth, size in zip(every, labels[batch].T, sizes, strict=True)
        ]
        torch.stack(losses).sum().backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    cnn.eval()

    def label(pictures: Tensor) -> np.ndarray:
        return np.stack([guess.argmax(1) for guess in logits(read_images(to_pil(pictures), SIDE))], axis=1)

    return Judge("a small CNN, fitted on the training photos", label)


def main(scoring: Scoring) -> None:
    refuse_overwriting(scoring.json, "score")
    sampler, dataset = open_model(vars(scoring))
    if not isinstance(dataset, Table) or sampler.frozen.retrieves:
        raise UserError(f"{scoring.ckpt} draws no pictures of a table: give a checkpoint of --dataset table that does.")
    if not (files := judges_photos(dataset, held_out_images(sampler, dataset))):
        raise UserError(f"{dataset.root} has only held-out photos: the CNN needs others to learn from.")
    table, rows = dataset.concepts(files), files.rows()
    counts = list(map(len, table.values.values()))
    judge = cnn_judge(read_images(map(files.path, rows), SIDE), torch.from_numpy(table.labels[rows]), counts)
    publish(evaluate(sampler, dataset, scoring, judge), scoring.json)


if __name__ == "__main__":
    run(main, Scoring, __doc__)
