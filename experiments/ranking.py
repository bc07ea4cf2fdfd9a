"""How well `Sampler.rank` sorts photos that were not trained on, beside raw features: the mean average precision.

python experiments/ranking.py --ckpt runs/mine/ckpt.pt                      # by each attribute, or the top concept
python experiments/ranking.py --ckpt runs/mine/ckpt.pt --classes new_birds  # by classes that it has never seen
"""

import sys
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


def average_precision(points: Tensor, labels: Tensor, query: int, others: Tensor) -> float:
    """The share of relevant photos among those ranked so far, averaged over the places of the relevant ones. In %."""
    order = (points[others] - points[query]).norm(dim=1).argsort()
    hits = labels[others][order] == labels[query]
    return 100 * float((hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits].mean())


def precisions(study: Study, groups: list[list[int]], contexts: list[list[int]]) -> Scores:
    """Each context has one query, from any of the `groups`; the rest of its group is relevant."""
    rows = np.concatenate(groups)
    labels = torch.arange(len(groups)).repeat_interleave(torch.tensor(list(map(len, groups))))
    embedded = study.embed(rows)
    raw = F.normalize(study.images.features(rows), dim=1)
    ours, theirs = [], []
    for context in contexts:
        others = torch.from_numpy(~np.isin(rows, context))
        askable = torch.where(torch.bincount(labels[others]) > 1)[0].tolist()
        query = study.rng.choice(torch.where(others & (labels == study.rng.choice(askable)))[0].tolist())
        others[query] = False
        coords = embedded @ study.directions(context).T  # Eq. 1, as `Sampler.rank` reads it
        ours.append(average_precision(coords, labels, query, others))
        theirs.append(average_precision(raw, labels, query, others))
    return averaged("rank", ours) | averaged("raw_features", theirs)


@dataclass(frozen=True)
class Options(StudyOptions):
    classes: Path | None = setting(None, "a folder of class folders; a set shows five of its classes")
    episodes: int = setting(500, "queries a row", least=2)


def main(options: Options) -> None:
    study = Study(options, "ranking.json", options.classes)
    report = Report(f"Mean average precision over {options.episodes} queries, each with its own set of 5")
    if options.classes:
        groups = study.large_classes(3)
        contexts = [list(map(study.rng.choice, study.rng.sample(groups, 5))) for _ in range(options.episodes)]
        report.rows[f"the classes of {options.classes}"] = precisions(study, groups, contexts)
    else:
        for concept in study.values if study.table else study.tree.roots:
            groups = list(study.values[concept].values())
            if max(map(len, groups)) < 3:
                raise UserError(f"{study.dataset.root} holds too few held-out photos: give each class three or more.")
            contexts = [study.context(concept) for _ in range(options.episodes)]
            report.rows[concept] = precisions(study, groups, contexts)
    study.finish(report)


if __name__ == "__main__":
    run(main, Options, __doc__)
