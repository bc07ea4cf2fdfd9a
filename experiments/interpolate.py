"""App. E, Fig. A: walk from one instantiation of a concept to another, and draw at each stop.

python experiments/interpolate.py --ckpt runs/toy/ckpt.pt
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
from nanovicis.images import sheet
from nanovicis.outputs import save_picture
from nanovicis.report import Report, entropy, mean
from nanovicis.runtime import run
from toy.judge import judge
from toy.make_shapes import ATTRIBUTES

STOPS = 7


def walk(start: Tensor, end: Tensor, stops: int) -> Tensor:
    """Evenly spaced points (stops, D) from the mean of `start` to the mean of `end`."""
    return torch.lerp(start.mean(0), end.mean(0), torch.linspace(0, 1, stops)[:, None])


@torch.no_grad()
def main() -> None:
    parser = study_flags(__doc__, "interpolation.png")
    parser.add_argument("--concept", default="size", help="an attribute of the toy, or a concept of the tree")
    parser.add_argument("--ends", nargs=2, help="two of its instantiations (default: the first and the last)")
    args = parser.parse_args()
    study = Study(args)
    directions, values = study.directions(study.context(args.concept)), study.values[args.concept]
    ends = args.ends or (min(values), max(values))
    if not set(ends) <= set(values):
        raise ValueError(f"--ends must be two of {', '.join(sorted(values))}.")
    start, end = (project(study.embed(study.images.features(values[name])), directions) for name in ends)

    sampler, samples = study.sampler, 100 if study.toy else 6
    report, columns = Report(f"{args.concept}, from {ends[0]} to {ends[1]}"), []
    noises = sampler.noise(STOPS * samples, args.seed).split(samples)
    for stop, condition in enumerate(walk(start, end, STOPS).to(sampler.frozen.device)):
        latents = sampler.flow(condition.repeat(samples, 1), noises[stop], None)
        columns.append(sampler.pictures(latents[:6]))
        if study.toy:
            found = judge(sampler.decode(latents))
            judged = dict(zip(ATTRIBUTES, found[found[:, 0] >= 0].T.tolist(), strict=True))
            moved = judged.pop(args.concept)
            rest = mean(entropy(n / len(moved) for n in Counter(free).values()) for free in judged.values())
            report.rows[f"stop {stop}"] = {"clean": len(moved), f"mean_{args.concept}": mean(moved), "entropy": rest}
    heading = report.title + "; retrieval: nearest real photos" * sampler.frozen.retrieves
    save_picture(sheet([heading], [("", [row]) for row in zip(*columns, strict=True)]), study.out)
    if study.toy:
        study.finish(report)
    else:
        print(f"Wrote {study.out}")


if __name__ == "__main__":
    run(main)
