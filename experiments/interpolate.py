"""App. E, Fig. A: walk from one instantiation of a concept to another, and draw at each stop.

python experiments/interpolate.py --ckpt runs/toy/ckpt.pt --ends red blue
python experiments/interpolate.py --ckpt runs/retrieval/ckpt.pt --concept carnivore.n.01
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from eval import entropy
from experiments.study import Study, StudyOptions, averaged, run
from model import project, setting
from nanovicis.datasets.images import sheet, to_pil
from nanovicis.evaluation.report import Report, mean
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError
from toy.judge import judge
from toy.make_shapes import ATTRIBUTES

STOPS = 7


def walk(start: Tensor, end: Tensor, stops: int) -> Tensor:
    """Evenly spaced points (stops, D) from the mean of `start` to the mean of `end`."""
    return torch.lerp(start.mean(0), end.mean(0), torch.linspace(0, 1, stops)[:, None])


def find_ends(values: dict[str, dict[str, list[int]]], concept: str, ends: Sequence[str]) -> list[str]:
    """A concept and two of its instantiations. An end is a whole name, or a folder's own."""
    if concept and concept not in values:
        raise UserError(f"{concept} is no concept: choose from {', '.join(values)}.")
    for candidate in [concept] if concept else sorted(values, key=lambda name: name != "size"):
        names = list(values[candidate])
        spellings = {name.rpartition("/")[2]: name for name in names} | {name: name for name in names}
        if len(ends) in (0, 2) and all(end in spellings for end in ends):
            return [candidate, *(spellings[end] for end in ends or (names[0], names[-1]))]
    raise UserError(f"--ends must be two instantiations of one concept, such as {', '.join(names)} of {candidate}.")


@dataclass(frozen=True)
class Options(StudyOptions):
    concept: str = setting("", "an attribute, or a concept of the tree; by default that of --ends, or size")
    ends: Sequence[str] = setting((), "two of its instantiations; by default the first and the last")


def main(options: Options) -> None:
    study = Study(options, "interpolation.png")
    concept, *ends = find_ends(study.values, options.concept, options.ends)
    directions = study.directions(study.context(concept))
    start, end = (project(study.embed(study.values[concept][e]), directions) for e in ends)

    sampler = study.sampler
    samples = 100 if study.is_toy else 6
    report = Report(f"{concept}, from {ends[0]} to {ends[1]}")
    noises = sampler.noise(STOPS * samples, options.seed).split(samples)
    columns = []
    for stop, condition in enumerate(walk(start, end, STOPS).to(sampler.frozen.device)):
        latents = sampler.flow([condition.repeat(samples, 1)], noises[stop], None)
        if isinstance(gallery := sampler.decoder, Gallery):  # there is no query to pull towards
            columns.append(gallery.photos(gallery.varied(gallery.by_latent.similarities(latents, [[]] * samples))))
        else:
            columns.append(to_pil(sampler.frozen.decode(latents[:6])))
        if study.is_toy:
            found = judge(sampler.frozen.decode(latents))
            values = found[:, list(ATTRIBUTES).index(concept)]
            judged = dict(zip(ATTRIBUTES, found[found[:, 0] >= 0].T.tolist(), strict=True))
            moved = judged.pop(concept)
            rest = mean(entropy(n / len(moved) for n in Counter(free).values()) for free in judged.values())
            report.rows[f"stop {stop}"] = {"clean": len(moved), f"mean_{concept}": mean(moved), "entropy": rest}
            is_between = [value >= 0 and str(ATTRIBUTES[concept][value]) not in ends for value in values]
            report.rows[f"stop {stop}"] |= averaged("neither_end", 100 * np.array(is_between))
    heading = f"{report.title}; retrieval: nearest real photos" if sampler.frozen.retrieves else report.title
    study.finish(report, sheet([heading], [("", [row]) for row in zip(*columns, strict=True)]))


if __name__ == "__main__":
    run(main, Options, __doc__)
