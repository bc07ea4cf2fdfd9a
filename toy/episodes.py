"""Sec. 4.1: a toy set agrees on one or two attributes; a query and its target agree on the same ones."""

import itertools
import random
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path

from toy.make_shapes import ATTRIBUTES, LABELS, filename

Concept = tuple[int, ...]  # the attributes that are shared
ONE: list[Concept] = [(a,) for a in range(4)]
TWO: list[Concept] = list(itertools.combinations(range(4), 2))


def is_held_out(label: tuple[int, ...]) -> bool:
    """A fixed tenth of the pictures, spread evenly over every attribute, that no training ever sees."""
    return sum(label) % 10 == 0


def title(concept: Concept) -> str:
    return " + ".join(list(ATTRIBUTES)[a] for a in concept)


class ToyEpisodes:
    def __init__(self, folder: Path, paths: Iterable[Path]):
        """Rows are places in `paths`."""
        rows = {path: row for row, path in enumerate(paths)}
        if missing := [name for label in LABELS if (name := folder / filename(*label)) not in rows]:
            raise ValueError(f"{missing[0]} is missing: run toy/make_shapes.py, or for photos pass --dataset folder.")
        self.labels = {rows[folder / filename(*label)]: label for label in LABELS}
        self.training = [row for row, label in self.labels.items() if not is_held_out(label)]
        self.held_out = [row for row, label in self.labels.items() if is_held_out(label)]
        self.alike: dict[Concept, dict[int, list[int]]] = {}  # concept -> row -> training rows with the row's value
        for concept in ONE + TWO:
            value, groups = itemgetter(*concept), dict[object, list[int]]()
            for row in self.training:
                groups.setdefault(value(self.labels[row]), []).append(row)
            self.alike[concept] = {row: groups[value(label)] for row, label in self.labels.items()}

    def context(self, rng: random.Random, concept: Concept, size: int) -> list[int]:
        """Training pictures that agree on `concept` and, so that the set means one thing, on nothing else."""
        while True:
            rows = rng.sample(self.alike[concept][rng.choice(self.training)], size)
            attributes = zip(*(self.labels[row] for row in rows), strict=True)
            if sum(len(set(values)) == 1 for values in attributes) == len(concept):
                return rows

    def draw(self, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        concept = rng.choice(rng.choice([ONE, TWO]))
        context, queries, targets = self.context(rng, concept, size), list[int](), []
        while len(queries) < pairs:
            query = rng.choice(self.training)
            target = rng.choice(self.alike[concept][query])
            if query != target and query not in context and target not in context:
                queries.append(query)
                targets.append(target)
        return context, queries, targets

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """One large, held-out query under each attribute."""
        query = rng.choice([row for row in self.held_out if self.labels[row][1] == 6])
        return [(title(concept), self.context(rng, concept, size), query) for concept in ONE]
