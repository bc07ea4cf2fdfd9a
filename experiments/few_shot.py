"""App. G: 5-way 1-shot classification in the space that five unlabelled pictures name, against their PCA.

python experiments/few_shot.py --ckpt runs/retrieval/ckpt.pt --classes data/cub
python experiments/few_shot.py --ckpt runs/toy/ckpt.pt
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, averaged, principal_axes, study_flags
from nanovicis.datasets import Source
from nanovicis.flags import at_least, made_of, path
from nanovicis.report import Report
from nanovicis.runtime import run_script
from sample import Opening

OUT = "few_shot.json"
WAYS, QUERIES = 5, 5  # classes in an episode, and queries of each


def one_shot_accuracy(points: Tensor) -> float:
    """Points (ways, 1 + queries, D): each query takes the class of the nearest first point. In %."""
    nearest = torch.cdist(points[:, 1:], points[None, :, 0]).argmin(-1)
    return 100 * float((nearest == torch.arange(len(points))[:, None]).float().mean())


def main() -> None:
    parser = study_flags(__doc__, OUT)
    parser.add_argument("--classes", type=path, help="a folder of class folders (default: the toy's attributes)")
    parser.add_argument("--episodes", type=at_least(2), default=1000, help="episodes to average")
    args = parser.parse_args()
    study = Study(made_of(args, Opening), None if args.classes else made_of(args, Source), args.out, OUT)
    scores: dict[str, list[float]] = {}
    rng = study.rng
    generator = torch.Generator().manual_seed(study.seed)
    if args.classes:
        images, groups = study.classes_in(args.classes, photos=QUERIES + 6)
    elif study.is_toy:
        images = study.images
    else:
        raise ValueError(f"{study.ckpt} was trained on photos: pass --classes with a folder of classes to tell apart.")

    for _ in range(args.episodes):
        if args.classes:
            context = rng.sample(images.rows.tolist(), 5)
        else:
            concept = rng.choice([name for name, values in study.values.items() if len(values) >= WAYS])
            context = study.context(concept)
            groups = list(study.values[concept].values())
        unseen = ([row for row in group if row not in context] for group in rng.sample(groups, WAYS))
        features = images.features([rng.sample(rows, 1 + QUERIES) for rows in unseen])
        directions = study.directions(context, images)
        at_random = torch.linalg.qr(torch.randn(features.shape[-1], len(directions), generator=generator)).Q
        spaces = {
            "VICIS": study.embed(features) @ directions.T,
            f"{len(directions)} random directions of the feature": features @ at_random,
            "PCA of the context, 4 components": features @ principal_axes(images.features(context), 4).T,
            "the whole feature": features,
        }
        for name, points in spaces.items():
            scores.setdefault(name, []).append(one_shot_accuracy(points))
    rows = {name: averaged("accuracy", values) for name, values in scores.items()}
    study.finish(Report(f"{WAYS}-way 1-shot, {args.episodes} episodes; chance is {100 // WAYS}%", rows))


if __name__ == "__main__":
    run_script(main)
