"""Scores with their intervals, and the tables that show them."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

import numpy as np

from nanovicis.datasets.attributes import Attributes, Concept
from nanovicis.datasets.concept_tree import Tree
from nanovicis.distributed import on_rank0, print0
from nanovicis.files import write_json

Results = dict[Any, list[Any]]  # each task's episodes
Scores = dict[str, float]
CONTROLS = {  # and what it means if a model does no better
    "wrong context": "nothing shows that it uses the set",
    "raw DINOv2 neighbours": "plain feature search would serve these photos as well",
    "raw neighbours": "plain feature search would serve these photos as well",
}
PAPER_TOY = {"one concept": {"accuracy": 90.96, "entropy": 1.88}, "two concepts": {"accuracy": 90.57, "entropy": 1.77}}
SHARED = {1: "one concept", 2: "two concepts", 3: "three concepts"}  # App. A's words for the attributes of a set
FEWEST_EPISODES = 10  # of a task; with fewer, a bootstrap's interval is too narrow


def mean(values: Iterable[float]) -> float:
    values = list(values)
    return fmean(values) if values else math.nan


def with_intervals(score: Callable[[Results], Scores], results: Results, draws: int = 100) -> Scores:
    """The scores, and under <name>_ci the half-width of a 95% interval, from a bootstrap over each task's episodes.

    Drawing one episode fewer than a task has makes the spread unbiased (Rao and Wu, 1988).
    """
    scores = score(results)
    rng = random.Random(0)
    if median_low(map(len, results.values())) < FEWEST_EPISODES:
        return scores
    redrawn = [
        score({task: rng.choices(group, k=max(1, len(group) - 1)) for task, group in results.items()})
        for _ in range(draws)
    ]
    return scores | {f"{key}_ci": 1.96 * float(np.std([again[key] for again in redrawn])) for key in scores}


def mean_scores(results: Results) -> Scores:
    """Where each episode has its own scores, their mean."""
    episodes = [episode for group in results.values() for episode in group]
    return {key: mean(episode[key] for episode in episodes) for key in episodes[0]}


def tree_rows(name: str, tree: Tree, score: Callable[[Results], Scores], results: Results) -> dict[str, Scores]:
    """A row for all the results, then one for each child of the top concepts (Tab. B)."""
    concepts = {concept for concept, _ in results}
    groups: dict[str, Results] = defaultdict(dict)
    for task, found in results.items():
        top = next(node for node in tree.path(task[1]) if node in concepts)
        groups[tree.instantiation(top, task[1])][task] = found
    parts = {name: results} | {f"  {group}": groups[group] for group in sorted(groups) if group in tree.children}
    return {row: with_intervals(score, some) for row, some in parts.items()}


def attribute_rows(
    name: str, table: Attributes, concepts: list[Concept], results: dict[str, Results]
) -> dict[str, Scores]:
    """A row for the model, one for each of the concepts, each control's, and chance."""
    ours = results.pop("model")
    rows = {name: with_intervals(mean_scores, ours)}
    for concept in ours if 1 < len(ours) <= 10 else ():
        row = rows[f"  {table.title(concept)}"] = with_intervals(mean_scores, {concept: ours[concept]})
        for control in "wrong context", "raw neighbours":
            episodes = results.get(control, {}).get(concept, ())
            row[control.replace(" ", "_")] = mean(episode["accuracy"] for episode in episodes)
    rows |= {f"{name}, {control}": with_intervals(mean_scores, some) for control, some in results.items()}
    counts = list(map(len, table.values.values()))
    rows[f"{name}, chance"] = {
        "accuracy": mean(100 / len(table.concepts[concept]) for concept in concepts),
        "entropy": mean(math.log(n) for concept in concepts for a, n in enumerate(counts) if a not in concept),
    }
    if counts == [5, 7, 9, 10] and "one of five wrong" in results and name in PAPER_TOY:  # as in Tab. A
        rows[f"{name}, the paper"] = PAPER_TOY[name]
    return rows


def cell(scores: Scores, key: str) -> str:
    if not math.isfinite(scores.get(key, math.nan)):
        return "-"
    digits = 0 if type(scores[key]) is int else 3 if key.startswith(("entropy", "diversity", "loss")) else 2
    shown = [key, f"{key}_ci"] if scores.get(f"{key}_ci") else [key]  # a few episodes may all agree by luck
    return " ± ".join(f"{scores[name]:.{digits}f}" for name in shown)


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


@dataclass
class Report:
    """Rows of scores. The first is the headline: its figures are also the top-level keys of the JSON."""

    title: str
    rows: dict[str, Scores] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        keys = list(dict.fromkeys(key for scores in self.rows.values() for key in scores if not key.endswith("_ci")))
        table = [["", *(key.replace("_", " ") for key in keys)]]
        table += [[name, *(cell(scores, key) for key in keys)] for name, scores in self.rows.items()]
        return "\n".join([self.title, *aligned(table), *self.notes])

    def in_brief(self) -> "Report":
        """The rows that have controls, each with the accuracies of the chief ones beside it."""
        rows = {name: dict(row) for name, row in self.rows.items() if f"{name}, chance" in self.rows}
        for name, row in rows.items():
            for control in "one of five wrong", "wrong context", "chance", "the paper":
                row[control] = self.rows.get(f"{name}, {control}", {}).get("accuracy", math.nan)
        return Report(self.title, rows, [*self.notes, "scores.json and eval.py have the other rows."]) if rows else self

    def save(self, path: Path) -> None:
        rows = {name: {k: v if math.isfinite(v) else None for k, v in row.items()} for name, row in self.rows.items()}
        table = {"title": self.title, "rows": rows, "notes": self.notes}
        write_json(path, next(iter(rows.values())) | table, "score")


def print_and_save(report: Report, path: Path | None, briefly: bool = False) -> None:
    print0(str(report.in_brief() if briefly else report))
    if path:
        on_rank0(lambda: report.save(path))


def verdict(score: Callable[[Results], Scores], tried: dict[str, Results], held_out: float) -> str:
    """What a table shows by its first score, in a sentence. In `tried` the model comes first, and then the controls.

    `held_out` is the usual number of photos in a class. A control meets the model on the tasks that both have.
    """
    if held_out < 5:
        return f"A usual class has {held_out:.0f} held-out photo(s), too few to tell whether the model works: add more."
    ours = next(iter(tried.values()))
    key, lead = next(iter(score(ours))), ""
    for name, meaning in CONTROLS.items():
        if name not in tried:
            continue
        on_its_tasks = {task: ours[task] for task in tried[name]}
        both = [with_intervals(score, results) for results in (on_its_tasks, tried[name])]
        if not all(f"{key}_ci" in scores for scores in both):
            more = "--queries an attribute" if key == "accuracy" else "--episodes"
            return f"It takes {FEWEST_EPISODES} {more} to tell whether the model beats its controls."
        mine, theirs = (scores[key] for scores in both)
        figures = f"{mine:.0f} {key.replace('_', ' ')} against {theirs:.0f}, on the tasks that both have"
        if mine - theirs <= math.hypot(*(scores[f"{key}_ci"] for scores in both)):
            return f"The model does not beat the control `{name}` ({figures}), so {meaning}."
        lead = lead or f"The model beats the control `{name}` ({figures})"
    if "wrong context" not in tried:
        return "No concept is unrelated to the others, so there is no wrong context to show that the set is used."
    return f"{lead}, so it does use the set."
