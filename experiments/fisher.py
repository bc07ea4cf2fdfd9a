"""Sec. 4.5, Fig. 9: how well the inferred directions separate a concept's instantiations, against PCA and LDA.

python experiments/fisher.py --ckpt runs/toy/ckpt.pt
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, averaged, principal_axes, run, save_figure
from model import setting
from nanovicis.evaluation.report import Report
from nanovicis.files import UserError

OUR_SIZES = [2, 3, 5, 7]
THEIR_SIZES = [*OUR_SIZES, 10, 20, 30, 50, 70]


def scatter(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The between-class and the within-class scatter matrix."""
    members = (labels[:, None] == labels).to(points.dtype)
    means = members @ points / members.sum(1, keepdim=True)  # of each point's own class
    between, within = means - points.mean(0), points - means
    return between.T @ between, within.T @ within


def trace_ratio(points: Tensor, labels: Tensor) -> float:
    between, within = scatter(points, labels)
    return float(between.trace() / within.trace())


def discriminant_axes(points: Tensor, labels: Tensor, count: int) -> Tensor:
    """LDA's unit directions (count, D). A ridge keeps it defined when there are fewer points than dimensions."""
    between, within = scatter(points, labels)
    ridge = 0.1 * (between + within).trace() / len(within) * torch.eye(len(within))
    whiten = torch.linalg.inv(torch.linalg.cholesky(within + ridge))
    axes = torch.linalg.eigh(whiten @ between @ whiten.T).eigenvectors.T.flip(0) @ whiten
    return F.normalize(axes[: min(count, len(labels.unique()) - 1)], dim=1)


@dataclass(frozen=True)
class Options(StudyOptions):
    episodes: int = setting(200, "sets for each size, over random concepts", least=2)


def main(options: Options) -> None:
    study = Study(options, "fisher.png")
    rng = study.rng
    ratios: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in ("VICIS", "PCA", "LDA")}
    embedded = torch.zeros(len(study.images.files), study.sampler.config.direction_dim)
    embedded[study.images.rows] = study.embed(study.images.rows)
    count = min(4, study.sampler.config.directions)  # the paper's number, and all that five pictures give PCA
    concepts = [name for name, values in study.values.items() if sum(len(rows) > 2 for rows in values.values()) > 1]
    if not concepts:
        raise UserError(f"{study.dataset.source.data} holds too few held-out photos: give each class three or more.")
    for concept in rng.choices(concepts, k=options.episodes):
        groups = list(study.values[concept].values())
        labels = torch.full((len(embedded),), -1)
        for label, rows in enumerate(groups):
            labels[rows] = label
        for size in THEIR_SIZES:
            # PCA and LDA need examples that vary over the concept, as a photo set does and a toy set does not.
            rng.shuffle(groups)
            shown = [rng.choice(groups[i % len(groups)]) for i in range(size)]
            scored = labels >= 0
            scored[shown] = False  # LDA has seen their labels
            if (torch.bincount(labels[scored]) > 1).sum() < 2:  # no spread is left to measure
                continue
            axes = {
                "PCA": principal_axes(embedded[shown], count),
                "LDA": discriminant_axes(embedded[shown], labels[shown], count),
            }
            if size in OUR_SIZES:
                axes["VICIS"] = study.directions(study.context(concept, size) if study.table else shown)[
                    : len(axes["PCA"])
                ]
            for name, directions in axes.items():
                ratios[name][size].append(trace_ratio(embedded[scored] @ directions.T, labels[scored]))

    report = Report(f"Fisher trace ratio on held-out pictures, {options.episodes} sets")
    figure = Figure((5, 3.5))
    plot = figure.add_subplot(xscale="log", yscale="log", xlabel="pictures in the set", ylabel="Fisher trace ratio")
    for name, by_size in ratios.items():
        scores = {size: averaged(name, values) for size, values in sorted(by_size.items()) if len(values) > 1}
        means, errors = zip(*(score.values() for score in scores.values()), strict=True)
        plot.errorbar(list(scores), means, errors, marker="o", label=name)
        for size, score in scores.items():
            report.rows.setdefault(f"sets of {size}", {}).update(score)
    plot.set_xticks(THEIR_SIZES, map(str, THEIR_SIZES))
    plot.minorticks_off()
    plot.legend()
    save_figure(figure, study.out)
    study.finish(report)


if __name__ == "__main__":
    run(main, Options, __doc__)
