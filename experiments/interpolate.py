"""App. E, Fig. A: walk from one instantiation of a concept to another, and draw at each stop.

python experiments/interpolate.py --ckpt runs/toy/ckpt.pt --ends red blue
python experiments/interpolate.py --ckpt runs/retrieval/ckpt.pt --concept carnivore.n.01
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, study_flags
from model import project
from nanovicis.datasets import Source
from nanovicis.flags import made_of
from nanovicis.images import sheet
from nanovicis.outputs import save_picture
from nanovicis.report import Report, entropy, mean
from nanovicis.runtime import run_script
from sample import Opening
from toy.judge import judge
from toy.make_shapes import ATTRIBUTES

OUT = "interpolation.png"
STOPS = 7


def walk(start: Tensor, end: Tensor, stops: int) -> Tensor:
    """Evenly spaced points (stops, D) from the mean of `start` to the mean of `end`."""
    return torch.lerp(start.mean(0), end.mean(0), torch.linspace(0, 1, stops)[:, None])


def find_ends(values: dict[str, dict[str, list[int]]], concept: str | None, ends: list[str] | None) -> list[str]:
    """A concept and two of its instantiations. An end is a name, a folder's own name, or a place in the list."""
    if concept and concept not in values:
        raise ValueError(f"{concept} is no concept: choose from {', '.join(values)}.")
    for candidate in [concept] if concept else sorted(values, key=lambda name: name != "size"):
        names = list(values[candidate])
        spellings = {str(i): name for i, name in enumerate(names)} | {name.rpartition("/")[2]: name for name in names}
        spellings |= {name: name for name in names}
        if all(end in spellings for end in ends or ()):
            return [candidate, *(spellings[end] for end in ends or (names[0], names[-1]))]
    raise ValueError(f"--ends must be two instantiations of one concept, such as {', '.join(names)} of {candidate}.")


@torch.no_grad()
def main() -> None:
    parser = study_flags(__doc__, OUT)
    parser.add_argument("--concept", help="an attribute, or a concept of the tree; by default that of --ends, or size")
    parser.add_argument("--ends", nargs=2, help="two of its instantiations; by default the first and the last")
    args = parser.parse_args()
    study = Study(made_of(args, Opening), made_of(args, Source), args.out, OUT)
    concept, *ends = find_ends(study.values, args.concept, args.ends)
    directions = study.directions(study.context(concept))
    start, end = (project(study.embed(study.images.features(study.values[concept][e])), directions) for e in ends)

    sampler = study.sampler
    samples = 100 if study.is_toy else 6
    report = Report(f"{concept}, from {ends[0]} to {ends[1]}")
    noises = sampler.noise(STOPS * samples, study.seed).split(samples)
    columns = []
    for stop, condition in enumerate(walk(start, end, STOPS).to(sampler.frozen.device)):
        latents = sampler.flow(condition.repeat(samples, 1), noises[stop], None)
        columns.append(sampler.pictures(latents[:6]))
        if study.is_toy:
            found = judge(sampler.frozen.decode(latents))
            judged = dict(zip(ATTRIBUTES, found[found[:, 0] >= 0].T.tolist(), strict=True))
            moved = judged.pop(concept)
            rest = mean(entropy(n / len(moved) for n in Counter(free).values()) for free in judged.values())
            report.rows[f"stop {stop}"] = {"clean": len(moved), f"mean_{concept}": mean(moved), "entropy": rest}
    heading = report.title + "; retrieval: nearest real photos" * sampler.frozen.retrieves
    save_picture(sheet([heading], [("", [row]) for row in zip(*columns, strict=True)]), study.out)
    if study.is_toy:
        study.finish(report)
    else:
        print(f"Wrote {study.out}")


if __name__ == "__main__":
    run_script(main)
