"""Set runs side by side: their scores with the spread over seeds, and a plot of their held-out checks.

python experiments/compare.py runs/a-* runs/b-*

Runs are one idea if their folders' names differ only in a number at the end, and their settings only in the seed.
A setting that concerns only the machine, or that a run lacks, makes no difference.
"""

import argparse
import csv
import json
import re
import statistics
import sys
import textwrap
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import save_figure
from nanovicis.cli import run_script
from nanovicis.evaluation.report import aligned
from nanovicis.files import UserError, expanded, refuse_overwriting

CURVES = {"held_out_loss": "held-out loss", "set_gain": "set gain", "directions": "distinct directions"}
IGNORED = {"seed", "micro_sets", "recompute", "use_gpu", "threads", "step_threads"}


class Finished(NamedTuple):
    name: str  # of its folder, less a number at the end
    settings: dict[str, Any]
    scores: dict[str, float]  # the first figure of each main row
    curves: dict[str, dict[int, float]]


def read_curves(folder: Path, names: Iterable[str]) -> dict[str, dict[int, float]]:
    """Those columns of log.csv, each by step."""
    log = list(csv.DictReader((folder / "log.csv").read_text("utf-8-sig").splitlines()))
    return {name: {int(row["step"]): float(row[name]) for row in log if row.get(name)} for name in names}


def read_run(folder: Path) -> Finished:
    try:
        about = json.loads((folder / "config.json").read_bytes())
        curves = read_curves(folder, CURVES)
        rows = json.loads(path.read_bytes())["rows"] if (path := folder / "scores.json").exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the run {folder} ({error}): give the --out of train.py.") from error
    settings = {key: about[key] for key in ("preset", "kind", "data")} | about["settings"]
    scores = {f"last {CURVES[name]}": curve[max(curve)] for name, curve in curves.items() if curve}
    for name, row in rows.items():
        first, *_ = row.values()
        if first is not None and not name.startswith(" "):
            scores[name] = first
    return Finished(re.sub(r"[-_ ]*\d+$", "", folder.resolve().name), settings, scores, curves)


def ideas(runs: list[Finished]) -> dict[str, list[Finished]]:
    """Each is named by its folders, and by the settings that are not those of the first run to have them."""
    usual = ChainMap(*(run.settings for run in runs))
    groups = defaultdict(list)
    for run in runs:
        changed = [f"{key}={x}" for key, x in sorted(run.settings.items()) if key not in IGNORED and x != usual[key]]
        groups[(run.name, *changed)].append(run)
    titles = [textwrap.shorten(" ".join(key), 40, placeholder=" ...") for key in groups]
    titles = [f"{title} ({i})" if titles.count(title) > 1 else title for i, title in enumerate(titles, 1)]
    return dict(zip(titles, groups.values(), strict=True))


def cell(values: list[float]) -> str:
    digits = 1 if max(map(abs, values), default=0) >= 10 else 3
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}" if values else "-"


def table(groups: dict[str, list[Finished]]) -> str:
    rows = [["", *groups], ["runs", *(str(len(runs)) for runs in groups.values())]]
    for name in dict.fromkeys(name for runs in groups.values() for run in runs for name in run.scores):
        rows.append([name, *(cell([r.scores[name] for r in runs if name in r.scores]) for runs in groups.values())])
    return "\n".join(["The mean over runs, with the lowest and the highest", *aligned(rows)])


def plot(groups: dict[str, list[Finished]]) -> Figure:
    figure = Figure((13, 3.6), layout="constrained")
    lines = {}  # one of each idea, for the legend
    for axes, (name, title) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        axes.set(xlabel="step", ylabel=title)
        for i, (idea, runs) in enumerate(groups.items()):
            for run in runs:
                (lines[idea],) = axes.plot(list(run.curves[name]), list(run.curves[name].values()), f"C{i}")
    for text in axes.legend(lines.values(), lines).get_texts():
        text.set_parse_math(False)  # a folder's name is text, even with a $ in it
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="the folders that train.py wrote")
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the plot")
    args = parser.parse_args()
    refuse_overwriting(out := args.out.expanduser(), "figure")
    folders = [folder for run in args.runs for folder in expanded(Path(run))]
    groups = ideas([read_run(folder) for folder in folders if not folder.is_file()])
    if not groups:
        raise UserError(f"{folders[0]} is a file: give the folders of runs.")
    print(table(groups))
    save_figure(plot(groups), out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    run_script(main)
