"""Which training concept a set is nearest to. It only informs the user: no name reaches the model.

A set's directions D span a space, which their projector DᵀD stands for whatever their order or signs.
"""

import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.distributed import map_chunks

MOST_SETS = 64  # of a concept


class Naming(NamedTuple):
    concepts: list[tuple[str, float]]  # every training concept with its nearness, from 0 to 1; the nearest first
    is_like_none: bool
    relation: str  # how a set shows its concept

    def __str__(self) -> str:
        best, *others = (f"{name} (nearness {nearness:.3f})" for name, nearness in self.concepts[:2])
        doubt = "The set is like no training concept, so the results may mean little. " if self.is_like_none else ""
        runner_up = "".join(f"; next is {other}" for other in others)
        return f"{doubt}The set is nearest to one that {self.relation} {best}{runner_up}."


def projectors(directions: Tensor) -> Tensor:
    """(B, K, D) -> unit vectors (B, D * D)."""
    return F.normalize((directions.mT @ directions).flatten(1), dim=1).cpu()


def name_set(known: dict[str, Any], directions: Tensor) -> Naming:
    """For one set's directions (1, K, D)."""
    nearness = (known["projectors"] @ projectors(directions)[0]).tolist()
    ranked = sorted(zip(known["names"], nearness, strict=True), key=lambda pair: -pair[1])
    return Naming(ranked, ranked[0][1] < known["least"], known["relation"])


def known_concepts(sampler: Any, batches: Any, held_out: Any) -> dict[str, Any]:
    """Each training concept's mean projector, and the nearness that 19 in 20 held-out sets of three reach.

    It reads a twentieth as many sets as the run has.
    """
    config, concepts = sampler.config, batches.episodes.concepts
    count = min(MOST_SETS, 1 + config.steps * config.sets // (20 * len(concepts)))

    def read(source: Any, concept: Any, seed: int, size: int = 5) -> Tensor:
        context = source.episodes.context(random.Random(seed), concept, min(size, config.max_set_size))
        return projectors(sampler.span(source.images.tokens([context])))[0]

    def mean_projector(some: list[Any]) -> list[Tensor]:
        return [F.normalize(torch.stack([read(batches, some[0], seed) for seed in range(count)]).mean(0), dim=0)]

    def best_nearness(seeds: list[int]) -> list[float]:
        theirs = held_out.episodes.concepts
        sets = (read(held_out, theirs[seed * len(theirs) // (4 * count)], seed, size=3) for seed in seeds)
        return [float((means @ one).max()) for one in sets]

    means = torch.stack(map_chunks(mean_projector, concepts, 1, "naming the concepts"))
    usual = sorted(map_chunks(best_nearness, list(range(4 * count)), 8, "naming the concepts")) if held_out else [0.0]
    names = list(map(batches.episodes.title, concepts))
    return {
        "names": names,
        "projectors": means,
        "least": usual[len(usual) // 20],
        "relation": batches.episodes.RELATION,
    }
