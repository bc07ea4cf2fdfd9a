"""Set runs side by side: their scores with the spread over seeds, and a plot of their held-out checks.

python experiments/compare.py runs/a-* runs/b-*

Runs are one idea if their settings differ only in the seed, and their folders' names only in a number at the end.
"""

import csv
import glob
import json
import re
import statistics
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import save_figure
from nanovicis.flags import flags, path
from nanovicis.outputs import refuse_overwriting
from nanovicis.report import aligned
from nanovicis.runtime import run_script

CURVES = {"held_out_loss": "held-out loss", "set_gain": "set gain", "directions": "distinct directions"}


@dataclass(frozen=True)
class Finished:
    name: str  # of its folder, less a number at the end
    settings: dict[str, Any]
    scores: dict[str, float]  # the first figure of each main row
    curves: dict[str, dict[int, float]]


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}): leave its run out.") from error


def read_run(folder: Path) -> Finished:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json: give the --out of train.py, which --resume brings up to date.")
    about = read_json(folder / "config.json")
    settings = {key: about[key] for key in ("preset", "kind", "data")} | about["settings"]
    del settings["seed"]
    with open(folder / "log.csv", encoding="utf-8-sig") as file:
        log = list(csv.DictReader(file))
    curves = {name: {int(row["step"]): float(row[name]) for row in log if row.get(name)} for name in CURVES}
    scores = {f"last {CURVES[name]}": curve[max(curve)] for name, curve in curves.items() if curve}
    rows = read_json(folder / "scores.json")["rows"] if (folder / "scores.json").is_file() else {}
    for name, row in rows.items():
        key = next(iter(row))
        if row[key] is not None and not name.startswith(" "):
            scores[name] = row[key]
    return Finished(re.sub(r"[-_ ]*\d+$", "", folder.resolve().name), settings, scores, curves)


def ideas(runs: list[Finished]) -> dict[str, list[Finished]]:
    """Each is named by its folders, and by the settings that are not those of the first run."""
    groups = defaultdict(list)
    for run in runs:
        changed = [f"{key}={value}" for key, value in run.settings.items() if runs[0].settings.get(key) != value]
        groups[(run.name, *changed)].append(run)
    titles = [textwrap.shorten(" ".join(key), 40, placeholder=" ...") for key in groups]
    titles = [title + f" ({i})" * (titles.count(title) > 1) for i, title in enumerate(titles, 1)]
    return dict(zip(titles, groups.values(), strict=True))


def cell(values: list[float]) -> str:
    digits = 1 if max(map(abs, values), default=0) >= 10 else 3
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}" if values else "-"


def table(groups: dict[str, list[Finished]]) -> str:
    names = dict.fromkeys(name for runs in groups.values() for run in runs for name in run.scores)
    rows = [["", *groups], ["runs", *(str(len(runs)) for runs in groups.values())]]
    for name in names:
        rows.append([name, *(cell([r.scores[name] for r in runs if name in r.scores]) for runs in groups.values())])
    return "\n".join(["The mean over runs, with the lowest and the highest", *aligned(rows)])


def plot(groups: dict[str, list[Finished]]) -> Figure:
    figure = Figure((13, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        axes.set(xlabel="step", ylabel=title)
        lines = []
        for i, runs in enumerate(groups.values()):
            drawn = [axes.plot(list(run.curves[name]), list(run.curves[name].values()), f"C{i}") for run in runs]
            lines += drawn[0]
    for text in axes.legend(lines, list(groups)).get_texts():
        text.set_parse_math(False)  # a folder's name is text, even with a $ in it
    return figure


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("runs", nargs="+", type=path, help="the folders that train.py wrote")
    parser.add_argument("--out", type=path, default="runs/compare.png", help="the plot")
    args = parser.parse_args()
    refuse_overwriting(args.out)
    expanded = (sorted(map(Path, glob.glob(str(run)))) if not run.exists() else [] for run in args.runs)  # for Windows
    folders = [folder for run, found in zip(args.runs, expanded, strict=True) for folder in found or [run]]
    groups = ideas([read_run(folder) for folder in folders if not folder.is_file()])
    if not groups:
        raise ValueError(f"{folders[0]} is a file: give the folders of runs.")
    print(table(groups))
    save_figure(plot(groups), args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_script(main)
