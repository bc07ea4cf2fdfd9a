"""From images to training batches. An episode is a context set, some queries, and a target for each query.

Labels choose which images meet in an episode. They go no further: a batch holds what frozen networks made of pixels.
An image is a number here, its row. `Images` turns rows into the encoder's features and the autoencoder's latents,
which it has computed once and keeps on the disk. (L's and B's context tokens are too many, and are made at each step.)
"""

import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from model import Batch
from nanovicis.attributes import Attributes, Concept
from nanovicis.catalogue import Table
from nanovicis.datasets import Dataset, ImageNet, Photos
from nanovicis.folders import Files
from nanovicis.frozen import Images
from nanovicis.hierarchy import Tree
from nanovicis.presets import Config
from nanovicis.runtime import RANK, WORLD
from toy.dataset import Toy

DATASETS: dict[str, type[Dataset]] = {"toy": Toy, "folder": Photos, "table": Table, "imagenet": ImageNet}
CONDITION_DROPOUT = 0.1  # the share of pairs that train the flow with no condition, which guidance needs


class Episode(NamedTuple):
    concept: Hashable
    context: list[int]
    queries: list[int]
    targets: list[int]  # each has its query's instantiation of the concept, and is otherwise any image


class Episodes(Protocol):
    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode: ...

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """A few (title, context, query) for the picture that training draws."""


class AttributeEpisodes:
    """Sec. 4.1. A set agrees on one to three attributes: all red means colour. A query and its target agree on them."""

    SHARES = 0.4, 0.4, 0.2  # of the sets that agree on one, two and three attributes
    TRIES = 30  # a table may allow no perfect draw, and then the last one serves

    def __init__(self, table: Attributes, hold_out: str = ""):
        """No set agrees on just the attributes of `hold_out`.

        An instantiation, such as red, has the pictures of that value as its `examples` and `queries`, and is `varying`
        in the attributes on which those differ. Its `pick` favours rare kinds of picture, lest common ones drown them.
        """
        self.table = table
        self.concepts = [concept for concept in table.concepts if concept != table.named(hold_out)]
        if not self.concepts:
            raise ValueError("No attribute has two values of two pictures each: add pictures.")
        lengths = [len(concept) for concept in self.concepts]  # a concept is a tuple of attributes
        self.weights = [self.SHARES[length - 1] / lengths.count(length) for length in lengths]
        self.shown = {}  # concept -> the instantiations whose sets can mean nothing else
        self.asked = {}  # concept -> those that have a query
        for concept, instantiations in table.concepts.items():
            free = table.free(instantiations)  # the other attributes; if all gold things are rings, gold shows nothing
            self.shown[concept] = [one for one in instantiations if not free or one.varying & free]
            self.asked[concept] = [one for one in instantiations if one.queries.rows]

    def context(self, rng: random.Random, concept: Concept, size: int) -> list[int]:
        """Pictures that agree on `concept` and, so that the set means one thing, on nothing else if they can."""
        value = rng.choice(self.shown[concept])
        for _ in range(self.TRIES):
            rows = list(dict.fromkeys(value.examples.pick(rng) for _ in range(2 * size)))[:size]
            if self.table.varying(rows) == value.varying:
                break
        return rows + rng.choices(rows, k=size - len(rows))  # there may be only five shapes to vary, say

    def pair(self, rng: random.Random, concept: Concept, context: Sequence[int]) -> tuple[int, int]:
        """Every value is asked for equally often, however few pictures have it."""
        for _ in range(self.TRIES):
            value = rng.choice(self.asked[concept])
            query, target = value.queries.pick(rng), value.examples.pick(rng)
            if query != target and query not in context and target not in context:
                break
        return query, target

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        concept = rng.choices(self.concepts, self.weights)[0]
        context = self.context(rng, concept, size)
        queries, targets = zip(*(self.pair(rng, concept, context) for _ in range(pairs)), strict=True)
        return Episode(concept, context, list(queries), list(targets))

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """One query under each attribute."""
        query, _ = self.pair(rng, self.concepts[0], [])
        singles = [concept for concept in self.concepts if len(concept) == 1][:6]
        return [(self.table.title(concept), self.context(rng, concept, size), query) for concept in singles]


class TreeEpisodes:
    """Sec. 4.2.1. A set varies over a concept's children: a bird, a dog and a fish mean kind of animal. A query and
    its target come from the same child."""

    def __init__(self, tree: Tree, classes: dict[str, np.ndarray], spare: int = 2):
        """`classes` are the rows of each leaf. A set leaves `spare` of them unused, for a query and a target."""
        self.tree = tree
        self.classes = classes
        self.spare = spare
        self.concepts = list(tree.children)

    def pick(self, rng: random.Random, node: str, used: Sequence[int] = ()) -> int:
        """An image of any class below `node`, but none of those `used`."""
        rows = self.classes[rng.choice(self.tree.leaves[node])]
        if rows[0] in used and set(rows.tolist()) <= set(used):  # a small held-out class is used up
            used = used[-1:] if len(set(rows.tolist())) > 1 else ()  # so only keep a target from being its query
        while (row := int(rows[rng.randrange(len(rows))])) in used:
            pass
        return row

    def context(self, rng: random.Random, concept: str, size: int) -> list[int]:
        """An image from each of `size` children. If the concept has fewer, each shows before any repeats."""
        children = self.tree.children[concept]
        chosen = rng.sample(children, min(size, len(children)))
        rows: list[int] = []
        shown: dict[str, list[int]] = {}
        for child in chosen + rng.choices(children, k=size - len(chosen)):
            leaf = rng.choice(self.tree.leaves[child])
            used = shown.setdefault(leaf, [])
            if used and len(used) >= len(self.classes[leaf]) - self.spare:
                rows.append(rng.choice(used))
            else:
                used.append(self.pick(rng, leaf, used))
                rows.append(used[-1])
        return rows

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        concept = rng.choice(self.concepts)
        episode = Episode(concept, self.context(rng, concept, size), [], [])
        for child in rng.choices(self.tree.children[concept], k=pairs):
            query = self.pick(rng, child, episode.context)
            episode.queries.append(query)
            episode.targets.append(self.pick(rng, child, [*episode.context, query]))
        return episode

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        sets = [(c, self.context(rng, c, size)) for c in rng.sample(self.concepts, min(4, len(self.concepts)))]
        return [(concept, context, self.pick(rng, concept, context)) for concept, context in sets]


def make_episodes(dataset: Dataset, files: Files, hold_out: str = "") -> Episodes:
    concepts = dataset.concepts(dataset.without(files, hold_out))
    if isinstance(concepts, Attributes):
        return AttributeEpisodes(concepts, hold_out)
    return TreeEpisodes(concepts, files.classes)


@dataclass
class Batches:
    """`batches[step]` is this rank's part of a step, as `VICIS.loss` takes it.

    Each episode and its noise come from (seed, step, index) alone. So a step is the same on any number of
    devices, and a resumed run needs no random state.
    """

    config: Config
    episodes: Episodes
    images: Images

    def set_size(self, step: int) -> int:
        return random.Random(f"{self.config.seed} {step}").randint(2, self.config.max_set_size)

    def draw(self, step: int) -> list[tuple[Episode, int]]:
        """This rank's episodes, each with a seed for its noise."""
        size = self.set_size(step)
        mine = np.array_split(np.arange(self.config.sets), WORLD)[RANK]
        rngs = [random.Random(f"{self.config.seed} {step} {index}") for index in mine]
        return [(self.episodes.draw(rng, size, self.config.pairs), rng.getrandbits(63)) for rng in rngs]

    def __getitem__(self, step: int) -> Batch:
        config = self.config
        episodes, seeds = zip(*self.draw(step), strict=True)
        context = self.images.contexts([episode.context for episode in episodes])  # (B, N, T, D), if it is cached
        query = self.images.features([episode.queries for episode in episodes])  # (B, P, D)
        target = self.images.latents([episode.targets for episode in episodes])  # (B, P, C, H, W)

        noise = torch.empty(target.shape)
        chance = torch.empty(len(episodes), 2, config.pairs)  # for each pair's time, and whether it keeps its condition
        generator = torch.Generator()
        for i, seed in enumerate(seeds):
            generator.manual_seed(seed)
            noise[i].normal_(generator=generator)
            chance[i].uniform_(generator=generator)
            if config.feature_noise:  # Departure: a few photos are then harder to learn by heart
                spread = config.feature_noise * self.images.deviation
                context[i] += spread * torch.randn(context[i].shape, generator=generator)
                query[i] += spread * torch.randn(query[i].shape, generator=generator)
        t = chance[:, 0].contiguous()
        if config.noisy_times:  # Departure: logit-normal times; ndtri makes a uniform draw a normal one
            t = torch.sigmoid(torch.special.ndtri(t) - config.time_shift)
        keep = chance[:, 1] >= CONDITION_DROPOUT
        return {"context": context, "query": query, "target": target, "noise": noise, "t": t, "keep": keep}


def pieces(batch: Batch, sets: int, micro_sets: int, device: torch.device) -> list[tuple[float, Batch]]:
    """A rank's batch on its device, in pieces of at most `micro_sets`, each with its share of a step's `sets`."""
    if device.type == "cuda":  # only pinned memory is safe to copy in the background
        batch = {name: x.pin_memory().to(device, non_blocking=True) for name, x in batch.items()}
    count = math.ceil(len(batch["t"]) / (micro_sets or sets))
    parts = {name: x.to(device).tensor_split(count) for name, x in batch.items()}
    return [(len(parts["t"][i]) / sets, {name: parts[name][i] for name in parts}) for i in range(count)]
