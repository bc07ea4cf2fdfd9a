"""Pictures that are sorted by several attributes at once, as the toy's and a table's are.

A concept is one to three attributes, and an instantiation is a value of each.
"""

import json
import math
import random
from bisect import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, combinations

import numpy as np

from nanovicis.datasets.listing import Files
from nanovicis.files import UserError

Concept = tuple[int, ...]  # attributes, by their places
Values = dict[str, list[str]]  # attribute -> its values
UNKNOWN = -1
AGREES_ON = "agrees on"  # how a set shows such a concept; a checkpoint keeps these words
MOST_COMBINATIONS = 60  # of one size; with more attributes than that allows, concepts are smaller


def class_of(values: dict[str, str]) -> str:
    """A picture's class is its attributes, written as JSON."""
    return json.dumps(values, ensure_ascii=False)


def as_children(values: Values) -> dict[str, list[str]]:
    """As a checkpoint keeps them, like a tree: each attribute is a concept over its values."""
    return {name: sorted(f"{name} {value}" for value in values[name]) for name in sorted(values)}


def from_children(children: dict[str, list[str]]) -> Values:
    return {name: [child.removeprefix(f"{name} ") for child in children[name]] for name in children}


def label_rows(values: Values, *parts: Files) -> np.ndarray:
    """Each picture's place among each attribute's values (rows, attributes)."""
    places = {name: {value: i for i, value in enumerate(values[name])} for name in values}
    labels = np.full((len(parts[0]), len(values)), UNKNOWN)
    for label, rows in chain(*(files.classes.items() for files in parts)):
        cells = json.loads(label)
        labels[rows] = [places[name].get(cells.get(name), UNKNOWN) for name in values]
    return labels


class Pool:
    """Rows to draw from. Those with the same labels together weigh the root of their count, so that common ones do
    not drown the others."""

    def __init__(self, rows: list[int], labels: list[tuple[int, ...]]):
        counts = Counter(labels[row] for row in rows)
        self.rows = rows
        self.ends = list(accumulate(counts[labels[row]] ** -0.5 for row in rows))

    def pick(self, rng: random.Random) -> int:
        return self.rows[bisect(self.ends, rng.random() * self.ends[-1], hi=len(self.rows) - 1)]


@dataclass(frozen=True)
class Instantiation:
    examples: Pool  # for contexts and targets
    queries: Pool
    varying: frozenset[int]  # the attributes on which its examples differ


class Attributes:
    def __init__(self, values: Values, labels: np.ndarray, examples: np.ndarray, queries: np.ndarray):
        """`labels` (rows, attributes) are places among each attribute's `values`, or UNKNOWN.

        Contexts and targets come from the rows `examples`.
        """
        self.values = values
        self.names = list(values)
        self.labels = labels
        self.label_of: list[tuple[int, ...]] = list(map(tuple, labels.tolist()))
        self.examples = examples
        self.queries = queries

    def title(self, concept: Concept) -> str:
        return " + ".join(self.names[attribute] for attribute in concept)

    def named(self, text: str) -> Concept:
        """The concept that "shape+colour" stands for."""
        places = {name.casefold(): place for place, name in enumerate(self.names)}
        words = [text] if text.casefold() in places else [word.strip() for word in text.split("+")] if text else []
        if unknown := [word for word in words if word.casefold() not in places]:
            raise UserError(f"{unknown[0]} is no attribute: choose from {', '.join(self.names)}.")
        return tuple(sorted({places[word.casefold()] for word in words}))

    def varying(self, rows: list[int]) -> frozenset[int]:
        columns = zip(*(self.label_of[row] for row in rows), strict=True)
        return frozenset(a for a, column in enumerate(columns) if len({*column} - {UNKNOWN}) > 1)

    def by_value(self, concept: Concept, rows: np.ndarray) -> dict[tuple[int, ...], list[int]]:
        groups = defaultdict(list)
        for row, value in zip(rows.tolist(), self.labels[rows][:, concept].tolist(), strict=True):
            if UNKNOWN not in value:
                groups[tuple(value)].append(row)
        return dict(sorted(groups.items()))

    def instantiations(self, concept: Concept) -> list[Instantiation]:
        """Those that have two examples or more."""
        asked = self.by_value(concept, self.queries)
        return [
            Instantiation(Pool(rows, self.label_of), Pool(asked.get(value, []), self.label_of), self.varying(rows))
            for value, rows in self.by_value(concept, self.examples).items()
            if len(rows) > 1
        ]

    def free(self, instantiations: list[Instantiation]) -> frozenset[int]:
        """The attributes that a concept leaves open. The others follow from it, as a category does from a kind."""
        counts = Counter(attribute for one in instantiations for attribute in one.varying)
        return frozenset(attribute for attribute, count in counts.items() if 2 * count >= len(instantiations))

    def unambiguous(self, instantiations: list[Instantiation]) -> list[Instantiation]:
        """Those whose examples differ in something that their concept leaves open, so that a set can show it."""
        free = self.free(instantiations)
        return [one for one in instantiations if not free or one.varying & free]

    @cached_property
    def concepts(self) -> dict[Concept, list[Instantiation]]:
        """All that can be shown and asked for. A combination counts only if no part of it follows from the rest."""
        found: dict[Concept, list[Instantiation]] = {}
        free: dict[Concept, frozenset[int]] = {(): frozenset(range(len(self.names)))}
        for size in 1, 2, 3:
            if size > 1 and (size >= len(self.names) or math.comb(len(self.names), size) > MOST_COMBINATIONS):
                break
            for concept in combinations(range(len(self.names)), size):
                if not all(a in free.get(tuple(b for b in concept if b != a), ()) for a in concept):
                    continue
                instantiations = self.instantiations(concept)
                if len(instantiations) > 1 and any(one.queries.rows for one in instantiations):
                    found[concept] = instantiations
                    free[concept] = self.free(instantiations)
        return found
