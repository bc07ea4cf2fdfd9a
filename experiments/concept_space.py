"""The toy's concept spaces: the same held-out queries, projected under a context for each attribute.

python experiments/concept_space.py --ckpt runs/toy/ckpt.pt
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, principal_axes, run, save_figure
from nanovicis.evaluation.report import Report
from nanovicis.files import UserError
from nanovicis.networks.toy_vae import ground
from toy.judge import clean_pictures
from toy.make_shapes import ATTRIBUTES, LABELS


def neighbour_agreement(points: Tensor, labels: Tensor) -> float:
    """The share of points, in %, whose nearest other point has their label."""
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    return 100 * float((labels[nearest] == labels).float().mean())


def marker(row: int, whole: bool) -> np.ndarray:
    """A picture with its ground made nearly clear; unless `whole`, the object alone, to be centred on its point."""
    picture = clean_pictures()[row]
    inked = (picture != ground(picture[None])[0]).any(0)
    if not whole:
        rows, columns = inked.any(1), inked.any(0)
        picture, inked = picture[:, rows][:, :, columns], inked[rows][:, columns]
    return np.dstack([picture.permute(1, 2, 0).clamp(min=60), torch.where(inked, 255, 12)]).astype(np.uint8)


def main(options: StudyOptions) -> None:
    study = Study(options, "concept_space.png")
    if not study.is_toy:
        raise UserError(f"{options.ckpt} was trained on photos: give a checkpoint of the toy.")
    queries = study.images.rows
    labels = torch.tensor(LABELS)[queries]
    report = Report("How often a query's nearest neighbour in the concept space shares each attribute, in %")
    columns = math.ceil(len(ATTRIBUTES) / 2)
    figure = Figure((4.5 * columns, 9), layout="constrained")
    for concept, plot in zip(ATTRIBUTES, figure.subplots(2, columns).flat, strict=False):
        coords = study.embed(queries) @ study.directions(study.context(concept)).T  # Eq. 1
        agreement = (neighbour_agreement(coords, column) for column in labels.T)
        report.rows[f"{concept} context"] = dict(zip(ATTRIBUTES, agreement, strict=True))
        flat = (coords @ principal_axes(coords, 2).T).numpy()
        plot.set(title=f"a {concept} context", facecolor="black", xticks=[], yticks=[], xmargin=0.1, ymargin=0.1)
        plot.scatter(*flat.T, s=0)
        for point, row in zip(flat, queries, strict=True):
            picture = marker(row, whole=concept == "position")
            plot.add_artist(AnnotationBbox(OffsetImage(picture, zoom=0.9), tuple(point), frameon=False))
    save_figure(figure, study.out)
    study.finish(report)


if __name__ == "__main__":
    run(main, StudyOptions, __doc__)
