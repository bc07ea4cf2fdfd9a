"""From the paper's recipe to ours on the animals, one departure a rung. Run again, it goes on where it stopped.

python toy/make_animals.py && python experiments/ladder.py

Every rung has the networks' sizes, the batch and the steps of preset `animals`. Two more runs give the paper's recipe
more steps: with true sets, and as a control with random ones. Their curves go to set_gain.png.
"""

import json
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
from matplotlib.figure import Figure

from data import Dataset, Episode
from experiments.compare import read_curves
from experiments.study import run, save_figure
from model import setting
from nanovicis.datasets.listing import Files
from nanovicis.evaluation.report import Report, Scores, print_and_save
from nanovicis.files import file_errors
from nanovicis.hardware import Hardware
from nanovicis.presets import PRESETS
from train import Parts, train

OURS = PRESETS["animals"]
DEPARTURES: dict[str, dict[str, Any]] = {  # each with the settings that undo it
    "orthogonal directions": {"orthogonal": False},
    "eight directions": {"directions": 4},
    "MLPs on the features": {"adapter_width": 0},
    "logit-normal times": {"noisy_times": False},
    "Muon, and rates that decay": {"muon_lr": 0, "lr": 1e-3, "warmup": 100, "lr_decay": 0},
    "noise on the features": {"feature_noise": 0},
}


@dataclass(frozen=True)
class Ladder(Hardware):
    data: Path = setting(Path("data/animals"), "the folder that toy/make_animals.py wrote")
    encoder: str = setting(OURS.encoder, "a DINOv2 (hub name or folder)")
    out: Path = setting(Path("runs/ladder"), "folder for the runs, ladder.json and set_gain.png")
    steps: int = setting(OURS.steps, "steps of a rung", least=1)
    long_steps: int = setting(5000, "steps of the two long runs", least=1)
    seeds: Sequence[int] = setting((3,), "each row is the mean over these", least=0)


@dataclass
class RandomSets:
    """Episodes whose set is another's, and so says nothing of what query and target share."""

    episodes: Any

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        return self.episodes.draw(rng, size, pairs)._replace(context=self.episodes.draw(rng, size, 1).context)


def with_random_sets(dataset: Dataset, files: Files, hold_out: str) -> Any:
    """In training alone: validation and the score give the model true sets."""
    episodes = dataset.episodes(files, hold_out)
    return RandomSets(episodes) if files is dataset.train else episodes


def undoing(departures: Sequence[str]) -> dict[str, Any]:
    return {name: value for departure in departures for name, value in DEPARTURES[departure].items()}


def scores_of(folder: Path) -> Scores:
    with file_errors("read", path := folder / "scores.json"):
        table = json.loads(path.read_bytes())
        *_, directions = read_curves(folder, ["directions"])["directions"].values()
    scores = {"per_concept": table["per_concept"], "wrong_context": table["rows"]["wrong context"]["per_concept"]}
    return scores | {"diversity": table["diversity"], "directions": directions}


def plot(runs: dict[str, Path]) -> Figure:
    figure = Figure((10, 3.4), layout="constrained")
    gain, directions = figure.subplots(1, 2)
    for name, folder in runs.items():
        curves = read_curves(folder, ["set_gain", "set_gain_ci", "directions"])
        steps = list(curves["set_gain"])
        middle, interval, distinct = (np.array([curve[step] for step in steps]) for curve in curves.values())
        gain.plot(steps, middle, label=name)
        gain.fill_between(steps, middle - interval, middle + interval, alpha=0.2)
        directions.plot(steps, distinct)
    gain.set(xlabel="step", ylabel="set_gain ± set_gain_ci")
    gain.legend()
    directions.set(xlabel="step", ylabel="directions", ylim=(1, 4))
    return figure


def main(options: Ladder) -> None:
    names = list(DEPARTURES)
    paper, long = undoing(names), {"steps": options.long_steps}
    rungs = {"the paper's recipe": paper} | {f"+ {name}": undoing(names[i:]) for i, name in enumerate(names, 1)}
    long_runs = {
        f"the paper's recipe, {options.long_steps} steps": paper | long,
        "the same with random sets": paper | long | {"parts": Parts(episodes=with_random_sets)},
    }
    common = {one.name: getattr(options, one.name) for one in fields(Hardware)}
    common |= {"dataset": "animals", "data": options.data, "encoder": options.encoder, "steps": options.steps}
    rows, folders = {}, {}
    for number, (name, flags) in enumerate((rungs | long_runs).items()):
        flags = common | flags
        folders[name] = [options.out / f"rung-{number}-steps-{flags['steps']}-seed-{seed}" for seed in options.seeds]
        for seed, folder in zip(options.seeds, folders[name], strict=True):
            if not (folder / "scores.json").exists():
                train(**flags, seed=seed, out=folder, resume=True)
        scores = list(map(scores_of, folders[name]))
        rows[name] = {key: statistics.fmean(some[key] for some in scores) for key in scores[0]}
    title = f"The animals after {options.steps} steps: the mean over seeds {', '.join(map(str, options.seeds))}"
    print_and_save(Report(title, rows), options.out / "ladder.json")
    save_figure(plot({name: folders[name][0] for name in long_runs}), options.out / "set_gain.png")


if __name__ == "__main__":
    run(main, Ladder, __doc__)
