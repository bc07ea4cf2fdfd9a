"""App. G: 5-way 1-shot classification in the space that five unlabelled pictures name, against their PCA.

Five pictures have four principal components. So a model of more directions is cut to four, and also set whole against
the PCA of enough further pictures.

python experiments/few_shot.py --ckpt runs/retrieval/ckpt.pt --classes data/cub
python experiments/few_shot.py --ckpt runs/toy/ckpt.pt
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, averaged, principal_axes, run
from model import setting
from nanovicis.evaluation.report import Report
from nanovicis.files import UserError

WAYS, QUERIES = 5, 5  # classes in an episode, and queries of each


def one_shot_accuracy(points: Tensor) -> float:
    """Points (ways, 1 + queries, D): each query takes the class of the nearest first point. In %."""
    nearest = torch.cdist(points[:, 1:], points[None, :, 0]).argmin(-1)
    return 100 * float((nearest == torch.arange(len(points))[:, None]).float().mean())


@dataclass(frozen=True)
class Options(StudyOptions):
    classes: Path | None = setting(None, "a folder of class folders; by default the toy's attributes")
    episodes: int = setting(1000, "episodes to average", least=2)


def main(options: Options) -> None:
    study = Study(options, "few_shot.json", options.classes)
    scores = defaultdict(list)
    rng, images, count = study.rng, study.images, study.sampler.config.directions
    generator = torch.Generator().manual_seed(options.seed)
    if options.classes:
        groups = study.large_classes(QUERIES + 6)
    elif not study.is_toy:
        raise UserError(f"{options.ckpt} was trained on photos: pass --classes with a folder of classes to tell apart.")

    for _ in range(options.episodes):
        if options.classes:
            varied = rng.sample(images.rows.tolist(), max(5, count + 1))
            context = varied[:5]
        else:  # a toy set agrees on its concept, and PCA needs one that varies over it
            concept = rng.choice([name for name, values in study.values.items() if len(values) >= WAYS])
            context = study.context(concept)
            groups = rng.sample(list(study.values[concept].values()), len(study.values[concept]))
            varied = [rng.choice(groups[i % len(groups)]) for i in range(max(5, count + 1))]
        unseen = ([row for row in group if row not in context + varied] for group in rng.sample(groups, WAYS))
        picked = [rng.sample(rows, 1 + QUERIES) for rows in unseen]
        features = images.features(picked)
        directions = study.directions(context)
        at_random = torch.linalg.qr(torch.randn(features.shape[-1], len(directions), generator=generator)).Q
        spaces = {
            "VICIS": study.embed(picked) @ directions.T,
            "PCA, as many components": features @ principal_axes(images.features(varied), count).T,
            "VICIS, 4 directions": study.embed(picked) @ directions[:4].T,
            "PCA of five, 4 components": features @ principal_axes(images.features(varied[:5]), 4).T,
            f"{len(directions)} random directions of the feature": features @ at_random,
            "the whole feature": features,
        }
        for name, points in spaces.items():
            scores[name].append(one_shot_accuracy(points))
    rows = {name: averaged("accuracy", values) for name, values in scores.items()}
    study.finish(Report(f"{WAYS}-way 1-shot, {options.episodes} episodes; chance is {100 // WAYS}%", rows))


if __name__ == "__main__":
    run(main, Options, __doc__)
