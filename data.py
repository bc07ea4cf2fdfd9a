"""From a folder of images to training batches. This file tells it from the end:

    1. An episode is a context set, some queries, and a target for each. The paper has two ways to draw one.
    2. `Batches` stacks episodes, as what the frozen networks made of their images. `Images` has that in its cache.
    3. `read` lists a folder as a `Dataset`: its files, their classes, and the concepts over those.
    4. `for_training` and `for_scoring` split it.

Labels choose which images meet in an episode. They go no further: a batch holds what frozen networks made of pixels.
An image is a number here: its row in a `Files`, which is a listing of paths (nanovicis/datasets/listing.py).
"""

import math
import random
import textwrap
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model import Batch
from nanovicis.datasets.attributes import Attributes, Concept, Values, from_children, label_rows
from nanovicis.datasets.concept_tree import Tree, from_folders
from nanovicis.datasets.duplicates import TrainedOn, distinct, refuse_overlapping_folders, without_near_duplicates
from nanovicis.datasets.feature_cache import Cache, Images, Output
from nanovicis.datasets.folders import list_classes
from nanovicis.datasets.hierarchy import given_hierarchy, imagenet_tree
from nanovicis.datasets.listing import Files
from nanovicis.datasets.sources import CheckpointData, Source, resumed_files
from nanovicis.distributed import RANK, WORLD_SIZE, leave_out
from nanovicis.files import UserError
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import Config
from toy.judge import VALUES, list_toy

CONDITION_DROPOUT = 0.1  # the share of pairs that train the flow with no condition, for classifier-free guidance
FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context


# 1. Episodes.


class Episode(NamedTuple):
    concept: Hashable
    context: list[int]
    queries: list[int]
    targets: list[int]  # each has its query's instantiation of the concept, and is otherwise any image


class AttributeEpisodes:
    """Sec. 4.1. A set agrees on one to three attributes: all red means colour. A query and its target agree on them."""

    RELATION = "agrees on"
    SHARES = 0.4, 0.4, 0.2  # of the sets that agree on one, two and three attributes
    TRIES = 30  # a table may allow no perfect draw, and then the last one serves

    def __init__(self, table: Attributes, hold_out: str = ""):
        """No set agrees on just the attributes of `hold_out`. The `table` has sorted the pictures by their labels:

        concept                         a tuple of attributes, such as (colour,)
        table.concepts[concept]         its values, which the paper calls instantiations: red, blue, and so on
        value.examples, value.queries   the pictures that have a value: for sets and targets, and for queries
        value.varying                   the attributes in which those examples differ, such as shape and size
        """
        self.table = table
        self.title = table.title
        self.concepts = [concept for concept in table.concepts if concept != table.named(hold_out)]
        if not self.concepts:
            raise UserError("No attribute has two values of two pictures each: add pictures.")
        lengths = [len(concept) for concept in self.concepts]
        self.weights = [self.SHARES[length - 1] / lengths.count(length) for length in lengths]
        self.set_values, self.query_values = {}, {}  # by concept: the values that a set may have, and a query
        for concept, values in table.concepts.items():
            self.set_values[concept] = table.unambiguous(values)  # if all gold things are rings, gold might mean shape
            self.query_values[concept] = [value for value in values if value.queries.rows]

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        concept = rng.choices(self.concepts, self.weights)[0]
        context = self.context(rng, concept, size)
        queries, targets = zip(*(self.pair(rng, concept, context) for _ in range(pairs)), strict=True)
        return Episode(concept, context, list(queries), list(targets))

    def context(self, rng: random.Random, concept: Concept, size: int) -> list[int]:
        """Pictures that agree on `concept` and, so that the set means one thing, on nothing else if they can."""
        value = rng.choice(self.set_values[concept])
        for _ in range(self.TRIES):
            picks = [value.examples.pick(rng) for _ in range(2 * size)]
            rows = list(dict.fromkeys(picks))[:size]  # without repeats
            if self.table.varying(rows) == value.varying:
                break
        return rows + rng.choices(rows, k=size - len(rows))  # a value with few pictures repeats some

    def pair(self, rng: random.Random, concept: Concept, context: Sequence[int]) -> tuple[int, int]:
        """Every value is asked for equally often, however few pictures have it."""
        for _ in range(self.TRIES):
            value = rng.choice(self.query_values[concept])
            query, target = value.queries.pick(rng), value.examples.pick(rng)
            if query != target and query not in context and target not in context:
                break
        return query, target

    def preview_episodes(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """A few (title, context, query) for the picture that training draws: one query under each attribute."""
        query, _ = self.pair(rng, self.concepts[0], [])
        singles = [concept for concept in self.concepts if len(concept) == 1][:6]
        return [(self.table.title(concept), self.context(rng, concept, size), query) for concept in singles]


class TreeEpisodes:
    """Sec. 4.2.1. A set varies over a concept's children: a bird, a dog and a fish mean kind of animal. A query and
    its target come from the same child."""

    RELATION = "varies over the kinds of"

    def __init__(self, tree: Tree, classes: dict[str, np.ndarray], spare: int = 2):
        """`classes` are the rows of each leaf. A set leaves `spare` of them unused, for a query and a target."""
        if not tree.children:
            raise UserError("No two classes have two photos each to make a set of: add photos, sorted into classes.")
        self.tree = tree
        self.classes = classes
        self.spare = spare
        self.concepts = list(tree.children)

    def title(self, concept: str) -> str:
        return concept

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        concept = rng.choice(self.concepts)
        episode = Episode(concept, self.context(rng, concept, size), [], [])
        for child in rng.choices(self.tree.children[concept], k=pairs):
            query = self.pick(rng, child, episode.context)
            episode.queries.append(query)
            episode.targets.append(self.pick(rng, child, [*episode.context, query]))
        return episode

    def context(self, rng: random.Random, concept: str, size: int) -> list[int]:
        """One image from each of `size` children. If the concept has fewer, each shows before any repeats."""
        children = self.tree.children[concept]
        chosen = rng.sample(children, min(size, len(children)))
        chosen += rng.choices(children, k=size - len(chosen))
        context: list[int] = []
        for child in chosen:
            context.append(self.example(rng, child, context))
        return context

    def example(self, rng: random.Random, child: str, context: list[int]) -> int:
        """A new image for the context. A tiny class shows one twice instead, and so keeps its `spare` ones."""
        leaf = rng.choice(self.tree.leaves[child])
        shown = [row for row in dict.fromkeys(context) if row in self.classes[leaf]]
        if shown and len(shown) >= len(self.classes[leaf]) - self.spare:
            return rng.choice(shown)
        return self.pick(rng, leaf, shown)

    def pick(self, rng: random.Random, node: str, used: Sequence[int] = ()) -> int:
        """An image of any class below `node`, but none of those `used`."""
        rows = self.classes[rng.choice(self.tree.leaves[node])]
        if rows[0] in used and set(rows.tolist()) <= set(used):
            # A tiny class is used up, so an image must repeat. Still avoid the last, which is a target's own query.
            used = used[-1:] if len(set(rows.tolist())) > 1 else ()
        while (row := int(rows[rng.randrange(len(rows))])) in used:
            pass
        return row

    def preview_episodes(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """Fig. 1, as (title, context, query): each of a few queries under a broad set, and then under a narrow one."""
        lowest = [concept for concept in self.concepts if not set(self.tree.children[concept]) & set(self.concepts)]
        rows = []
        for narrow in rng.sample(lowest, min(3, len(lowest))):
            sets = {f"narrow set: {narrow}": self.context(rng, narrow, size)}
            if broad := self.tree.parent.get(narrow):
                sets = {f"broad set: {broad}": self.context(rng, broad, size)} | sets
            query = self.pick(rng, narrow, [row for context in sets.values() for row in context])
            rows += [(title, context, query) for title, context in sets.items()]
        return rows


def add_outliers(context: list[int], count: int, rows: np.ndarray, rng: random.Random) -> None:
    """Tab. 3: put random ones of `rows` in the place of some of a set's images."""
    for place in rng.sample(range(len(context)), count):
        context[place] = int(rows[rng.randrange(len(rows))])


# 2. Batches.


@dataclass
class Batches:
    """`batches[step]` is this rank's part of a step, as `VICIS.forward` takes it.

    Each episode and its noise come from (seed, step, index) alone. So a step is the same on any number of
    devices, and a resumed run needs no random state.
    """

    config: Config
    episodes: Any  # AttributeEpisodes or TreeEpisodes
    images: Images

    def set_size(self, step: int) -> int:
        return random.Random(f"{self.config.seed} {step}").randint(2, self.config.max_set_size)

    def draw(self, step: int) -> list[tuple[Episode, int]]:
        """This rank's episodes, each with a seed for its noise."""
        config, size, drawn = self.config, self.set_size(step), []
        for index in np.array_split(np.arange(config.sets), WORLD_SIZE)[RANK]:
            rng = random.Random(f"{config.seed} {step} {index}")
            episode = self.episodes.draw(rng, size, config.pairs)
            drawn.append((episode, rng.getrandbits(63)))
            if size >= 4 and rng.random() < config.outliers:  # Departure: people's examples are imperfect too
                add_outliers(episode.context, rng.randint(1, size // 3), self.images.rows, rng)
        return drawn

    def __getitem__(self, step: int) -> Batch:
        config = self.config
        episodes, seeds = zip(*self.draw(step), strict=True)
        context = self.images.contexts([episode.context for episode in episodes])  # tokens (B, N, T, D), or pixels
        query = self.images.features([episode.queries for episode in episodes])  # (B, P, D)
        target = self.images.latents([episode.targets for episode in episodes])  # (B, P, C, H, W)

        noise, t = torch.empty(target.shape), torch.empty(len(episodes), config.pairs)
        keep = torch.empty(t.shape, dtype=torch.bool)  # whether a pair keeps its condition
        for i, seed in enumerate(seeds):
            generator = torch.Generator().manual_seed(seed)
            noise[i].normal_(generator=generator)
            t[i].uniform_(generator=generator)
            keep[i] = torch.rand(config.pairs, generator=generator) >= CONDITION_DROPOUT
            if config.feature_noise:  # Departure: a few photos are then harder to learn by heart
                spread = config.feature_noise * self.images.deviation
                context[i] += spread * torch.randn(context[i].shape, generator=generator)
                query[i] += spread * torch.randn(query[i].shape, generator=generator)
        if config.noisy_times:  # Departure: logit-normal times; ndtri makes a uniform draw a normal one
            t = torch.sigmoid(torch.special.ndtri(t) - config.time_shift)
        batch = {"context": context, "query": query, "target": target, "noise": noise, "t": t, "keep": keep}
        if config.contrastive:
            batch["target_feature"] = self.images.features([episode.targets for episode in episodes])
        return batch

    def wrong_contexts(self, step: int) -> Tensor | None:
        """For each set of that batch, one of another concept; if there is another."""
        contexts = []
        for episode, seed in self.draw(step):
            rng = random.Random(seed)
            others = (self.episodes.draw(rng, self.set_size(step), 1) for _ in range(200))
            if not (other := next((other for other in others if other.concept != episode.concept), None)):
                return None
            contexts.append(other.context)
        return self.images.contexts(contexts)


def micro_batches(batch: Batch, config: Config, device: torch.device) -> list[tuple[float, Batch]]:
    """A rank's batch on its device, in parts of at most `micro_sets`, each with its share of the global batch."""
    if device.type == "cuda":  # only pinned memory is safe to copy in the background
        batch = {name: x.pin_memory().to(device, non_blocking=True) for name, x in batch.items()}
    count = math.ceil(len(batch["t"]) / (config.micro_sets or config.sets))
    parts = {name: x.to(device).tensor_split(count) for name, x in batch.items()}
    return [(len(parts["t"][i]) / config.sets, {name: parts[name][i] for name in parts}) for i in range(count)]


# 3. A dataset. Whatever its source, it is this one value.


@dataclass(frozen=True)
class Dataset:
    source: Source
    files: Files  # all that the source lists; `files.classes` gives the rows of each class
    train: Files  # those that train; before `for_training`, those that may: a train/ folder, or else all
    held_out: Files  # those that validate and score; before it, those that may: a val/ folder, or else all
    concepts: Tree | Values  # a tree over the classes, or attributes with their values
    seen: TrainedOn  # the photos that the model has learned from

    @property
    def is_toy(self) -> bool:
        return self.source.dataset == "toy"

    def episodes(self, files: Files, hold_out: str = "") -> Any:
        """The sampler for its `train` or its `held_out`. No episode is about the concept `hold_out`."""
        if isinstance(self.concepts, Tree):
            tree = self.concepts.restrict([label for label, rows in files.classes.items() if len(rows) > 1])
            return TreeEpisodes(tree.without(hold_out), files.classes)
        examples = self.train if self.is_toy else files  # the toy holds out only queries: too few for sets and targets
        labels = label_rows(self.concepts, examples, files)
        return AttributeEpisodes(Attributes(self.concepts, labels, examples.rows(), files.rows()), hold_out)


def read(source: Source, past: CheckpointData, split: str = "train") -> Dataset:
    """Each case lists files with their classes, and gives concepts for those of `split`. It opens no photo.

    `past` is what a checkpoint says of the data, such as its concepts. A new run's is empty.
    """
    root = source.data
    concepts: Tree | Values
    match source.dataset:
        case "toy":
            files, concepts = list_toy(root, past.concepts), VALUES
        case "imagenet":  # a folder for each class; a hierarchy says that a pug is a dog, and a dog an animal
            files = Files(root, list_classes(root, nested=False))
            concepts = choose_tree(files.of_split(split), source, past, imagenet_tree)
        case "folder" | "animals":  # nested, as in animal/dog/pug
            files = Files(root, list_classes(root, nested=True))
            concepts = choose_tree(files.of_split(split), source, past, from_folders)
        case "table":  # a CSV gives each picture's attributes
            from nanovicis.extras.tables import read_table

            files, concepts = read_table(source, past.concepts)
        case "photos":  # no labels: a step of train.py guesses some, and the run is then a table's
            from nanovicis.extras.labels import list_photos

            concepts = from_children(past.concepts)  # only an old checkpoint has some: it kept its own guesses
            files = list_photos(root, is_new_run=split == "train" and not concepts)
        case _:
            raise UserError(f"There is no --dataset {source.dataset}: choose one of those that --help names.")
    return Dataset(source, files, files.of_split("train"), files.of_split("val"), concepts, past.seen)


def choose_tree(
    files: Files, source: Source, past: CheckpointData, own_tree: Callable[[Collection[str]], Tree]
) -> Tree:
    """The tree of --hierarchy; or else the model's, if it has some of these classes; or else their own."""
    known, classes = Tree(past.concepts), set(files.classes) - {""}  # a photo beside the class folders has none
    if source.hierarchy:
        return given_hierarchy(source.hierarchy, classes, known, resumes=bool(past.photos))
    if past.photos or classes.intersection(known.classes):  # a resumed run always keeps its tree
        return known
    if source.is_folder and not source.as_tree:
        from nanovicis.extras.hierarchies import refuse_splits

        refuse_splits(files)  # set1/cat beside set2/cat may be two splits, and no concepts
    return own_tree(classes).restrict(classes)


# 4. The split. It goes by `files.digests`, which are hashes of the photos' bytes, so a renaming changes nothing.


def for_training(dataset: Dataset, past: CheckpointData, cache: Cache, outputs: list[Output], hold_out: str) -> Dataset:
    """Read each photo once, for its digest and for the frozen networks' `outputs`. Then choose those that train.

    Held out is what the model will not have seen after this run, nor after any that it was fine-tuned from.
    """
    is_tree = isinstance(dataset.concepts, Tree)
    files = dataset.files
    if dataset.source.dataset == "imagenet" and isinstance(tree := dataset.concepts, Tree):
        leave_out_others(files, tree)  # before the cache: the paper's tree lacks a third of the classes
        files = files.of_classes(tree.classes)
    readable = cache.read(files, outputs)
    unique = distinct(readable, is_tree)  # copies of a file count once
    if past.photos is not None:  # a resumed run trains on the photos that it began with
        dataset = replace(dataset, train=resumed_files(readable.of_split("train"), past, dataset.source))
    else:
        refuse_overlapping_folders(unique)
        train = all_but_a_fifth(unique.of_split("train"), dataset.seen, by_class=is_tree)
        dataset = trainable(replace(dataset, train=train), hold_out)  # the split may have left a class too small
        if isinstance(dataset.concepts, Tree):
            leave_out_others(train, dataset.concepts)
    seen = dataset.seen.adding(dataset.train, hold_out)
    return replace(dataset, files=readable, held_out=seen.unseen(unique.of_split("val")), seen=seen)


def all_but_a_fifth(files: Files, seen: TrainedOn, by_class: bool) -> Files:
    """The files that train. Each class, or a whole table, holds out the fifth with the lowest digests.

    That is as good as random. A source's own train/ is kept whole, as is what the start of a fine-tune has `seen`.
    """
    digests = files.item_digests()  # photos that a table says are of one item share one, and so stay together
    seen_digests = digests[np.isin(files.digests, seen.digests)]
    may_hold_out = ~files.has_split & ~np.isin(digests, seen_digests)
    held_out: list[int] = []
    for rows in files.classes.values() if by_class else [files.rows()]:
        count = min(round(len(rows) / 5), max(0, len(rows) - FEWEST))
        candidates = rows[may_hold_out[rows]]
        held_out += np.sort(digests[candidates])[:count].tolist()
    return files.keeping(~np.isin(digests, np.array(held_out, np.int64)))


def trainable(dataset: Dataset, hold_out: str) -> Dataset:
    """With only the classes that can make episodes. It refuses a hopeless run."""
    train, concepts = dataset.train, dataset.concepts
    if not train.classes:
        raise UserError(f"{train.root} has no training images: give it a train folder, or pass --dataset photos.")
    if not isinstance(concepts, Tree):
        if hold_out and (table := dataset.episodes(train).table).named(hold_out) not in table.concepts:
            raise UserError(f"--hold-out {hold_out} is no concept that sets can show: name fewer attributes.")
        return dataset
    tree = concepts.restrict([label for label, rows in train.classes.items() if len(rows) >= FEWEST])
    if hold_out and hold_out not in tree.leaves:
        names = textwrap.shorten(", ".join(tree.children), 300)
        raise UserError(f"--hold-out {hold_out} is not in the tree: give a class, or one of {names}.")
    rest = tree.without(hold_out)
    if len(rest.children) < 2:
        raise UserError(
            f"{train.root} gives {len(rest.children)} concept(s), so a context would have nothing to say: sort classes "
            f"of {FEWEST} or more images into groups, as in animal/cat and vehicle/bus, or pass --dataset photos."
        )
    return replace(dataset, train=train.of_classes(rest.classes), concepts=tree)


def leave_out_others(files: Files, tree: Tree) -> None:
    """Print which of the files the tree has no place for."""
    leave_out([files.path(row) for row in files.classes.get("", ())], "image(s) beside the class folders")
    leave_out(sorted(set(files.classes) - {"", *tree.classes}), "class(es) that are too small, or not in the tree")


def for_scoring(dataset: Dataset, frozen: Frozen, cache: Cache) -> Images:
    """The held-out images. None is a photo that the model has learned from, or a near-duplicate of one."""
    if dataset.is_toy:  # its pictures are meant to differ by little, and sets are made of those that trained
        images = Images(dataset.files, frozen, cache)
        if len(images.rows) < len(dataset.files):
            raise UserError("The toy's score needs every picture: draw them again with toy/make_shapes.py.")
        return images.only(dataset.held_out)  # this narrows its `rows`, and the others can still be looked up
    files, seen = dataset.held_out, dataset.seen
    is_val_folder = files.has_split.any()
    if seen.incomplete and not is_val_folder:  # the authors' model has no record of its photos, so train/ is unsafe
        from nanovicis.extras.hierarchies import refuse_training_photos

        refuse_training_photos(files, seen)
    # Get the digests. All of a val/ will be scored, so it is encoded in that same reading. Any other folder is mostly
    # training photos, so `Images` encodes what is left of it at the end.
    files = cache.read(files, cache.outputs(frozen, latents=False) if is_val_folder else [])
    files = distinct(files, isinstance(dataset.concepts, Tree))
    refuse_overlapping_folders(files)
    files = without_near_duplicates(seen.unseen(files), seen)
    if not files.classes:
        raise UserError(
            f"{files.root} has no held-out photo that is new to the model: give --data other photos with true labels, "
            "and their --dataset, such as folder or table."
        )
    if dataset.source.dataset != "imagenet" and not dataset.source.keep_bursts:
        from nanovicis.extras.bursts import without_bursts

        # A camera's burst is many photos of one moment. One is no fair test of a model that has learned another.
        files = without_bursts(files, dataset.files, seen, frozen, cache)
    return Images(files, frozen, cache)
