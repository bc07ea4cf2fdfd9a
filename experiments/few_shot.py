"""App. G: 5-way 1-shot classification in the space that five unlabelled pictures name, against their PCA.

python experiments/few_shot.py --ckpt runs/retrieval/ckpt.pt --classes data/cub
python experiments/few_shot.py --ckpt runs/toy/ckpt.pt
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Images
from experiments.study import Study, averaged, principal_axes, study_flags
from nanovicis.cache import identified
from nanovicis.flags import at_least
from nanovicis.folders import list_split
from nanovicis.report import Report
from nanovicis.runtime import run

WAYS, QUERIES = 5, 5  # classes in an episode, and queries of each


def one_shot_accuracy(points: Tensor) -> float:
    """Points (ways, 1 + queries, D): each query takes the class of the nearest first point. In %."""
    nearest = torch.cdist(points[:, 1:], points[None, :, 0]).argmin(-1)
    return 100 * float((nearest == torch.arange(len(points))[:, None]).float().mean())


def main() -> None:
    parser = study_flags(__doc__, "few_shot.json")
    parser.add_argument("--classes", type=Path, help="a folder of class folders (default: the toy's attributes)")
    parser.add_argument("--episodes", type=at_least(2), default=1000, help="episodes to average")
    args = parser.parse_args()
    study, scores = Study(args, needs_data=not args.classes), dict[str, list[float]]()
    rng = study.rng
    if args.classes:
        files = list_split(args.classes, "val", nested=False) or list_split(args.classes, "train", nested=False)
        if not files:
            raise ValueError(f"{args.classes} has no train or val folder: give the folder of the split to use.")
        images = Images(identified(files, args.cache), study.sampler.frozen, args.cache)
        groups = [rows.tolist() for rows in images.classes.values() if len(rows) > QUERIES + 5]
        if len(groups) < WAYS:
            raise ValueError(f"{args.classes} is too small: give {WAYS} classes of {QUERIES + 6} or more pictures.")
    elif study.toy:
        images = study.images
    else:
        raise ValueError(f"{args.ckpt} was trained on photos: pass --classes with a folder of classes to tell apart.")

    for _ in range(args.episodes):
        if args.classes:
            context = rng.sample(images.rows.tolist(), 5)
        else:
            concept = rng.choice([name for name, values in study.values.items() if len(values) >= WAYS])
            context, groups = study.context(concept), list(study.values[concept].values())
        unseen = ([row for row in group if row not in context] for group in rng.sample(groups, WAYS))
        features = images.features([rng.sample(rows, 1 + QUERIES) for rows in unseen])
        spaces = {
            "VICIS": study.embed(features) @ study.directions(context, images).T,
            "PCA of the context, 4 components": features @ principal_axes(images.features(context), 4).T,
            "the whole feature": features,
        }
        for name, points in spaces.items():
            scores.setdefault(name, []).append(one_shot_accuracy(points))
    rows = {name: averaged("accuracy", values) for name, values in scores.items()}
    study.finish(Report(f"{WAYS}-way 1-shot, {args.episodes} episodes; chance is {100 // WAYS}%", rows))


if __name__ == "__main__":
    run(main)
