"""Sec. 4.1: a toy set agrees on one to three attributes; a query and its target agree on the same ones."""

import itertools
import random
import zlib
from collections import defaultdict
from itertools import chain
from operator import itemgetter

import numpy as np

from toy.make_shapes import ATTRIBUTES, LABELS, Label, draw, values_of

Concept = tuple[int, ...]  # the attributes that are shared
# By how many attributes they share. One attribute at least must be left to vary.
CONCEPTS = {n: list(itertools.combinations(range(len(ATTRIBUTES)), n)) for n in (1, 2, 3) if n < len(ATTRIBUTES)}
SHARES = [0.4, 0.4, 0.2][: len(CONCEPTS)]  # of training's sets


def is_held_out(label: Label) -> bool:
    """A fixed tenth of the pictures, spread over every attribute, that no training ever sees."""
    evenly = any(len(values) == 10 for values in ATTRIBUTES.values())  # otherwise, few sums end in zero
    return (sum(label) if evenly else zlib.crc32(repr(label).encode())) % 10 == 0


def title(concept: Concept) -> str:
    return " + ".join(list(ATTRIBUTES)[a] for a in concept)


class ToyEpisodes:
    """A row is a place in LABELS. Contexts and targets are training pictures, whatever the `queries` are."""

    def __init__(self, queries: list[int]):
        self.queries = queries
        self.training = [row for row, label in enumerate(LABELS) if not is_held_out(label)]
        self.alike: dict[Concept, list[list[int]]] = {}  # concept -> row -> training rows with the row's value
        for concept in chain(*CONCEPTS.values()):
            value, groups = itemgetter(*concept), defaultdict[object, list[int]](list)
            for row in self.training:
                groups[value(LABELS[row])].append(row)
            self.alike[concept] = [groups[value(label)] for label in LABELS]

    def context(self, rng: random.Random, concept: Concept, size: int) -> list[int]:
        """Pictures that agree on `concept` and, so that the set means one thing, on nothing else."""
        while True:
            group = self.alike[concept][rng.choice(self.training)]
            rows = rng.sample(group, min(size, len(group)))
            attributes = zip(*(LABELS[row] for row in rows), strict=True)
            if sum(len(set(values)) == 1 for values in attributes) == len(concept):
                return rows + rng.choices(rows, k=size - len(rows))  # there are only five shapes to vary, say

    def draw(self, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        concept = rng.choice(rng.choices(list(CONCEPTS.values()), SHARES)[0])
        context, queries, targets = self.context(rng, concept, size), list[int](), []
        while len(queries) < pairs:
            query = rng.choice(self.queries)
            target = rng.choice(self.alike[concept][query] or [query])
            if query != target and query not in context and target not in context:
                queries.append(query)
                targets.append(target)
        return context, queries, targets

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """One query, which is easy to see, under each attribute."""
        query = max(rng.choices(self.queries, k=20), key=lambda row: np.std(np.asarray(draw(**values_of(LABELS[row])))))
        return [(title(concept), self.context(rng, concept, size), query) for concept in CONCEPTS[1]]
