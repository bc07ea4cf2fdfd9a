"""How well `Sampler.rank` sorts photos that were not trained on, beside raw features: the mean average precision.

python experiments/ranking.py --ckpt runs/mine/ckpt.pt                      # by each attribute, or the top concept
python experiments/ranking.py --ckpt runs/mine/ckpt.pt --classes new_birds  # by classes that it has never seen
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, averaged, study_flags
from nanovicis.datasets import Source
from nanovicis.flags import at_least, made_of, path
from nanovicis.frozen import Images
from nanovicis.report import Report, Scores
from nanovicis.runtime import run_script
from sample import Opening

OUT = "ranking.json"


def average_precision(distances: Tensor, relevant: Tensor) -> float:
    """The share of relevant photos among those ranked so far, averaged over the places of the relevant ones. In %."""
    hits = relevant[distances.argsort()]
    return 100 * float((hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits].mean())


def precisions(study: Study, images: Images, groups: list[list[int]], contexts: list[list[int]]) -> Scores:
    """Each context has one query, from any of the `groups`; the rest of its group is relevant."""
    rows = np.concatenate(groups)
    labels = torch.arange(len(groups)).repeat_interleave(torch.tensor(list(map(len, groups))))
    features = images.features(rows)
    raw = F.normalize(features, dim=1)
    found: dict[str, list[float]] = {"rank": [], "raw_features": []}
    for context in contexts:
        others = torch.from_numpy(~np.isin(rows, context))
        askable = torch.where(torch.bincount(labels[others]) > 1)[0].tolist()
        query = study.rng.choice(torch.where(others & (labels == study.rng.choice(askable)))[0].tolist())
        others[query] = False
        for name, points in ("rank", study.sampler.locate(images.tokens([context]), features)), ("raw_features", raw):
            distances = (points[others] - points[query]).norm(dim=1)
            found[name].append(average_precision(distances, labels[others] == labels[query]))
    return averaged("rank", found["rank"]) | averaged("raw_features", found["raw_features"])


def main() -> None:
    parser = study_flags(__doc__, OUT)
    parser.add_argument("--classes", type=path, help="a folder of class folders; a set shows five of its classes")
    parser.add_argument("--episodes", type=at_least(2), default=500, help="queries a row")
    args = parser.parse_args()
    study = Study(made_of(args, Opening), None if args.classes else made_of(args, Source), args.out, OUT)
    report = Report(f"Mean average precision over {args.episodes} queries, each with its own set of 5")
    if args.classes:
        images, groups = study.classes_in(args.classes, photos=3)
        contexts = [list(map(study.rng.choice, study.rng.sample(groups, 5))) for _ in range(args.episodes)]
        report.rows[f"the classes of {args.classes}"] = precisions(study, images, groups, contexts)
    for concept in () if args.classes else study.values if study.table else study.tree.roots:
        contexts = [study.context(concept) for _ in range(args.episodes)]
        if max(map(len, groups := list(study.values[concept].values()))) < 3:
            raise ValueError(f"{study.images.files.root} holds too few held-out photos: give each class three or more.")
        report.rows[concept] = precisions(study, study.images, groups, contexts)
    study.finish(report)


if __name__ == "__main__":
    run_script(main)
