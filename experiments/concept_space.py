"""The toy's concept spaces: the same held-out queries, projected under each of the four contexts.

python experiments/concept_space.py --ckpt runs/toy/ckpt.pt
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, principal_axes, study_flags
from nanovicis.report import Report
from nanovicis.runtime import run
from toy.make_shapes import ATTRIBUTES, CELL, draw


def neighbour_agreement(points: Tensor, labels: Tensor) -> float:
    """The share of points, in %, whose nearest other point has their label."""
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    return 100 * float((labels[nearest] == labels).float().mean())


def marker(label: tuple[int, ...]) -> np.ndarray:
    """The picture with its black made clear, and a faint tile so that the position shows."""
    picture = draw(*label)
    return np.dstack([np.maximum(picture, 60), np.where(picture.any(2), 255, 12).astype(np.uint8)])


def main() -> None:
    args = study_flags(__doc__, "concept_space.png").parse_args()
    study = Study(args)
    if not study.toy:
        raise ValueError(f"{args.ckpt} was trained on photos: give a checkpoint of the toy.")
    labels = [study.toy.labels[row] for row in study.toy.held_out]
    embedded = study.embed(study.images.features[study.toy.held_out])
    report = Report("How often a query's nearest neighbour in the concept space shares each attribute, in %")
    figure = Figure((9, 9), layout="constrained")
    for concept, plot in zip(ATTRIBUTES, figure.subplots(2, 2).flat, strict=True):
        coords = embedded @ study.directions(study.context(concept)).T  # Eq. 1
        agreement = (neighbour_agreement(coords, column) for column in torch.tensor(labels).T)
        report.rows[f"{concept} context"] = dict(zip(ATTRIBUTES, agreement, strict=True))
        flat = (coords @ principal_axes(coords, 2).T).numpy()
        plot.set(title=f"a {concept} context", facecolor="black", xticks=[], yticks=[], xmargin=0.1, ymargin=0.1)
        plot.scatter(*flat.T, s=0)
        for point, label in zip(flat, labels, strict=True):
            picture = marker(label)
            if concept != "position":  # the object alone, centred on its point
                row, column = divmod(label[2], 3)
                picture = picture[row * CELL :, column * CELL :][:CELL, :CELL]
            plot.add_artist(AnnotationBbox(OffsetImage(picture, zoom=0.9), tuple(point), frameon=False))
    figure.savefig(study.out)
    study.finish(report)


if __name__ == "__main__":
    run(main)
