"""How well `Sampler.rank` sorts photos that were not trained on, beside two ways that need no model.

python experiments/ranking.py --ckpt runs/mine/ckpt.pt                      # by each attribute, or the top concept
python experiments/ranking.py --ckpt runs/mine/ckpt.pt --classes new_birds  # by classes that it has never seen
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, averaged, run
from model import setting
from nanovicis.evaluation.report import Report, Scores
from nanovicis.files import UserError

BEST = 8  # the photos that `sample.py --rank` shows


def hits(points: Tensor, labels: Tensor, query: int, others: Tensor) -> Tensor:
    """For each of the others, nearest first, whether it is relevant."""
    return labels[others][(points[others] - points[query]).norm(dim=1).argsort()] == labels[query]


def average_precision(hits: Tensor) -> float:
    """The share of relevant photos among those ranked so far, averaged over the places of the relevant ones. In %."""
    return 100 * float((hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits].mean())


def colour_histograms(pictures: Tensor) -> Tensor:
    """Over 8 x 8 x 8 colours. Their roots are compared (Hellinger's distance), so a plain ground counts for less."""
    bins = (pictures.long() // 32 * torch.tensor([64, 8, 1])[:, None, None]).sum(1).flatten(1)
    return torch.stack([(picture.bincount(minlength=512) / len(picture)).sqrt() for picture in bins])


def precisions(name: str, study: Study, groups: list[list[int]], contexts: list[list[int]]) -> dict[str, Scores]:
    """Each context has one query, from any of the `groups`; the rest of its group is relevant."""
    rows = np.concatenate(groups)
    labels = torch.arange(len(groups)).repeat_interleave(torch.tensor(list(map(len, groups))))
    embedded = study.embed(rows)
    spaces = {
        f"{name}, raw features": F.normalize(study.images.features(rows), dim=1),
        f"{name}, colour histogram": colour_histograms(study.images.pictures(rows, 32)),
    }
    found = defaultdict(list)
    for context in contexts:
        others = torch.from_numpy(~np.isin(rows, context))
        askable = torch.where(torch.bincount(labels[others]) > 1)[0].tolist()
        query = study.rng.choice(torch.where(others & (labels == study.rng.choice(askable)))[0].tolist())
        others[query] = False
        coords = embedded @ study.directions(context).T  # Eq. 1, as `Sampler.rank` reads it
        for row, points in ({name: coords} | spaces).items():
            found[row].append(hits(points, labels, query, others))
    return {
        row: averaged("mean_average_precision", list(map(average_precision, rankings)))
        | averaged(f"best_{BEST}", [100 * float(ranking[:BEST].float().mean()) for ranking in rankings])
        for row, rankings in found.items()
    }


@dataclass(frozen=True)
class Options(StudyOptions):
    classes: Path | None = setting(None, "a folder of class folders; a set shows five of its classes")
    episodes: int = setting(500, "queries a row", least=2)


def main(options: Options) -> None:
    study = Study(options, "ranking.json", options.classes)
    report = Report(f"Relevant photos in %, over {options.episodes} queries, each with its own set of 5")
    if options.classes:
        groups = study.large_classes(3)
        contexts = [list(map(study.rng.choice, study.rng.sample(groups, 5))) for _ in range(options.episodes)]
        report.rows |= precisions(f"the classes of {options.classes}", study, groups, contexts)
    else:
        for concept in study.values if study.table else study.tree.roots:
            groups = list(study.values[concept].values())
            if max(map(len, groups)) < 3:
                raise UserError(f"{study.images.files.root} holds out too few photos: give each class three or more.")
            contexts = [study.context(concept) for _ in range(options.episodes)]
            report.rows |= precisions(concept, study, groups, contexts)
    study.finish(report)


if __name__ == "__main__":
    run(main, Options, __doc__)
