"""Which training concept a set is nearest to. It only informs the user: no name reaches the model.

A set's directions D span a space, which their projector DᵀD stands for whatever their order or signs.
"""

import random
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.attributes import AGREES_ON
from nanovicis.datasets.feature_cache import Images
from nanovicis.distributed import map_chunks
from nanovicis.presets import Config

MOST_SETS = 64  # of a concept

Prototypes = dict[str, Any]  # what `concept_prototypes` returns, and a checkpoint keeps


class ConceptSpace(Protocol):
    """A trained model without its generator. A `Sampler` is one."""

    def directions_from_tokens(self, tokens: Tensor) -> Tensor: ...
    def coordinates_from_features(self, directions: Tensor, features: Tensor) -> Tensor: ...


class Sets(Protocol):
    """Where context sets come from. A run's `Batches` are such."""

    config: Config
    episodes: Any
    images: Images


class Naming(NamedTuple):
    concepts: list[tuple[str, float]]  # every training concept with its nearness, from 0 to 1; the nearest first
    is_like_none: bool
    relation: str  # how a set shows its concept

    def __str__(self) -> str:
        best, *others = (name for name, _ in self.concepts[:2])
        doubt = "The set is like no training concept: check the results. " if self.is_like_none else ""
        runner_up = "".join(f"; the runner-up is {other}" for other in others)
        return f"{doubt}The set is nearest to one that {self.relation} {best}{runner_up}."


def projectors(directions: Tensor) -> Tensor:
    """(B, K, D) -> unit vectors (B, D * D)."""
    return F.normalize((directions.mT @ directions).flatten(1), dim=1).cpu()


def name_set(known: Prototypes, directions: Tensor) -> Naming:
    """For one set's directions (1, K, D)."""
    nearness = known["projectors"] @ projectors(directions)[0]
    ranked = sorted(zip(known["names"], nearness.tolist(), strict=True), key=lambda pair: -pair[1])
    return Naming(ranked, ranked[0][1] < float(known["thresholds"][nearness.argmax()]), known["relation"])


def concept_prototypes(space: ConceptSpace, batches: Sets, held_out: Sets | None) -> Prototypes:
    """Each training concept's mean projector, and a threshold: the nearness that 19 in 20 of its own sets reach, or
    of held-out ones if that is lower."""
    config, concepts, relation = batches.config, batches.episodes.concepts, batches.episodes.RELATION
    count = min(MOST_SETS, 1 + config.steps * config.sets // (20 * len(concepts)))  # a short run waits little for this

    def projector(source: Sets, context: list[int]) -> Tensor:
        return projectors(space.directions_from_tokens(source.images.tokens([context])))[0]

    def read(source: Sets, concept: Any, seed: int) -> Tensor:
        context = source.episodes.context(random.Random(seed), concept, min(3 + seed % 3, config.max_set_size))
        return projector(source, context)

    def summary(concept: Any) -> tuple[Tensor, Tensor]:
        sets = torch.stack([read(batches, concept, seed) for seed in range(count)])
        mean = F.normalize(sets.mean(0), dim=0)
        return mean, (sets @ mean).quantile(0.05)

    def example(concept: Any) -> Tensor:
        """The digests of a set that the model reads as this concept, then a query. One that agrees is tight."""

        def merit(rows: list[int]) -> tuple[bool, int, float]:
            spread = float(batches.images.features(rows).var(0).sum()) if relation == AGREES_ON else 0
            return concepts[(means @ projector(batches, rows)).argmax()] == concept, len(set(rows)), -spread

        other, *sets = (batches.episodes.context(random.Random(seed), concept, 4) for seed in range(1 + min(count, 12)))
        return torch.from_numpy(batches.images.files.digests[[*max(sets, key=merit), other[0]]])

    def nearness(source: Sets, seed: int) -> Tensor:
        return (means @ read(source, random.Random(seed).choice(source.episodes.concepts), seed)).max()

    def shared_out(work: Any, items: Any) -> list[Any]:
        return map_chunks(lambda some: list(map(work, some)), list(items), 1, "naming the concepts")

    means, thresholds = map(torch.stack, zip(*shared_out(summary, concepts), strict=True))
    usual = torch.stack(shared_out(partial(nearness, held_out), range(4 * count))).quantile(0.05) if held_out else 1.0
    return {
        "names": list(map(batches.episodes.title, concepts)),
        "projectors": means,
        "thresholds": thresholds.clamp(max=usual),
        "examples": torch.stack(shared_out(example, concepts)),
        "relation": relation,
    }
