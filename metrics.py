"""The paper's measures as pure functions of labels, with their intervals, and the tables that show them."""

import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from hierarchy import Tree

Task = tuple[str, str]  # a concept, and the class of the query
Results = dict[Any, list[Any]]  # each task's episodes
Scores = dict[str, float]


def mean(values: Iterable[float]) -> float:
    values = list(values)
    return fmean(values) if values else math.nan


def entropy(shares: Iterable[float]) -> float:
    return sum(p * math.log(1 / p) for p in shares)


def tasks(tree: Tree, top: str | None = None) -> list[Task]:
    """Every class under `top`, with every concept from `top` down to it."""
    concepts = [concept for concept in tree.children if top is None or top in tree.path(concept)]
    return [(concept, leaf) for concept in concepts for leaf in tree.leaves[concept]]


def photo_scores(tree: Tree, results: Results) -> Scores:
    """Sec. 4.2.2, from the class of each result."""

    def shares(task: Task, value: str) -> list[float]:
        """Each class under `value`, as a share of all the task's results, right or wrong."""
        counts = Counter(results[task])
        return [n / len(results[task]) for leaf, n in counts.items() if value in tree.path(leaf)]

    accuracies, broad, narrow = defaultdict(list), [], []
    for concept, query in results:
        value = tree.instantiation(concept, query)
        right = shares((concept, query), value)
        accuracies[concept].append(100 * sum(right))
        if (value, query) in results:  # the same query under the next, narrower concept
            broad.append(entropy(right))  # Eq. 5
            narrow.append(entropy(shares((value, query), value)))
    return {
        "per_concept": mean(map(mean, accuracies.values())),
        "per_instantiation": mean(a for values in accuracies.values() for a in values),
        "diversity": mean(b / (n + 1) for b, n in zip(broad, narrow, strict=True)),  # Eq. 4
        "entropy_broad": mean(broad),
        "entropy_narrow": mean(narrow),
    }


def toy_episode_scores(concept: tuple[int, ...], query: tuple[int, ...], samples: np.ndarray) -> Scores:
    """App. A, from the judged labels (samples, 4). Accuracy is strict; entropy is over the attributes left free."""
    clean = samples[samples[:, 0] >= 0]
    free = [Counter(clean[:, a].tolist()) for a in range(len(query)) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(clean) for n in counts.values()) for counts in free),
    }


def toy_scores(results: Results) -> Scores:
    """The mean over episodes of `toy_episode_scores`."""
    episodes = [episode for group in results.values() for episode in group]
    return {key: mean(episode[key] for episode in episodes) for key in episodes[0]}


def with_intervals(score: Callable[[Results], Scores], results: Results, draws: int = 100) -> Scores:
    """The scores, and under <name>_ci the half-width of a 95% interval, from a bootstrap over each task's episodes.

    Drawing one episode fewer than a task has makes the spread unbiased, however few they are (Rao and Wu, 1988).
    """
    scores, rng = score(results), random.Random(0)
    if all(len(group) < 2 for group in results.values()):
        return scores
    redrawn = [
        score({task: rng.choices(group, k=max(1, len(group) - 1)) for task, group in results.items()})
        for _ in range(draws)
    ]
    return scores | {f"{key}_ci": 1.96 * float(np.std([again[key] for again in redrawn])) for key in scores}


@dataclass
class Report:
    """Rows of scores. The first is the headline: its figures are also the top-level keys of the JSON."""

    title: str
    rows: dict[str, Scores] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        def cell(scores: Scores, key: str) -> str:
            if math.isnan(scores.get(key, math.nan)):
                return "-"
            digits = 0 if type(scores[key]) is int else 3 if key.startswith(("entropy", "diversity", "loss")) else 2
            return " ± ".join(f"{scores[name]:.{digits}f}" for name in (key, f"{key}_ci") if name in scores)

        keys = list(dict.fromkeys(key for scores in self.rows.values() for key in scores if not key.endswith("_ci")))
        table = [["", *(key.replace("_", " ") for key in keys)]]
        table += [[name, *(cell(scores, key) for key in keys)] for name, scores in self.rows.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([self.title, *lines, *self.notes])

    def save(self, path: Path) -> None:
        rows = {name: {k: None if math.isnan(v) else v for k, v in row.items()} for name, row in self.rows.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = {**next(iter(rows.values())), "title": self.title, "rows": rows, "notes": self.notes}
        path.write_text(json.dumps(contents, indent=2) + "\n")
