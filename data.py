"""From a folder of images to training batches. The heart of the method comes first, and the bookkeeping last:

    1. An episode is a context set, some queries, and a target for each. The paper has two ways to draw one.
    2. `Batches` stacks episodes into tensors.
    3. `read` lists a folder as a `Dataset`: its files, their classes, and the concepts over those.
    4. `for_training` and `for_scoring` split it into images that train and images that are held out.

A run calls them in the order 3, 4, and then at each step 2, which calls 1. They use five classes of nanovicis/:

    Files   a listing of image files. An image is a number in this script: its row in that listing. `classes` gives
            the rows of each class. A part of a listing, such as `of_split("val")`, only has fewer rows in those:
            arrays such as `digests` still span the whole listing.
    Tree    concepts over classes. "animal" has the `children` "cat" and "dog", which are its values; "dog" has "pug"
            and "husky". The `leaves` of a node are the classes at or below it.
    Frozen  the frozen `encoder` and `autoencoder`, with the `device` that they are on, and the run's `config`.
    Cache   the folder that keeps what the frozen networks made of each image, so that they run on it only once.
    Images  looks that up by rows: an image's `features` as a query, `latents` as a target, or `contexts` in a set.
            `tokens` is `contexts`, but encodes any pixels among them. `only` narrows its `files` and `rows` to a part,
            though any other row can still be looked up.

Labels choose which images meet in an episode. They go no further: a batch holds what frozen networks made of pixels.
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
from nanovicis.datasets.attributes import AGREES_ON, Attributes, Concept, Values, label_rows
from nanovicis.datasets.concept_tree import Tree, from_folders
from nanovicis.datasets.duplicates import (
    TrainedOn,
    distinct,
    refuse_overlapping_folders,
    undisputed,
    without_near_duplicates,
)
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
from toy.make_shapes import LABELS

CONDITION_DROPOUT = 0.1  # the share of pairs that train the flow with no condition, for classifier-free guidance
FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context


# 1. Episodes.


class Episode(NamedTuple):
    concept: Hashable
    context: list[int]
    queries: list[int]
    targets: list[int]  # each has its query's value of the concept, and is otherwise any image


class AttributeEpisodes:
    """Sec. 4.1. A set agrees on one to three attributes: all red means colour. A query and its target agree on them."""

    RELATION = AGREES_ON  # for messages: "a set that agrees on colour"
    SHARES = 0.4, 0.4, 0.2  # of the sets that agree on one, two and three attributes
    TRIES = 30  # a table may allow no perfect draw, and then the last one serves

    def __init__(self, table: Attributes, hold_out: str = ""):
        """`hold_out` may name a concept that no set shows. The `table` has sorted the pictures by their labels:

        concept                         the numbers of one to three attributes: on the toy, (3,) is colour
        table.concepts[concept]         its values: red, blue, and so on
        value.examples, value.queries   the pictures that have a value: for sets and targets, and for queries
        value.varying                   the attributes in which those examples differ, such as shape and size
        table.values                    each attribute's name, with the names of its values
        table.examples                  the rows of all the values' examples
        """
        self.table = table
        self.title = table.title
        self.concepts = [concept for concept in table.concepts if concept != table.named(hold_out)]
        if not self.concepts:
            raise UserError("No attribute has two values of two pictures each: add pictures.")
        lengths = [len(concept) for concept in self.concepts]
        self.weights = [self.SHARES[length - 1] / lengths.count(length) for length in lengths]  # of each concept
        self.set_values, self.query_values = {}, {}  # by concept: the values that a set may have, and a query
        for concept, values in table.concepts.items():
            # If all gold things are the same ring, a gold set cannot show that it means colour, so gold is left out.
            # At least one value always stays.
            self.set_values[concept] = table.unambiguous(values)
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
        """A query and a target with one value. Each value is drawn equally often, however few pictures have it."""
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
        if all(row in used for row in rows):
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
    """Tab. 3: replace `count` of a set's images, in place, by random ones of `rows`."""
    for place in rng.sample(range(len(context)), count):
        context[place] = int(rows[rng.randrange(len(rows))])


# 2. Batches.


@dataclass
class Batches:
    """`batches[step]` is this rank's part of a step, as `VICIS.forward` takes it.

    Each episode and its noise come from (seed, step, index) alone. So a step is the same on any number of
    devices, and a resumed run needs no random state.
    """

    config: Config  # all the settings, among them B `sets` of P `pairs`; nanovicis/presets.py explains each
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
            seed = rng.getrandbits(63)
            if size >= 4 and rng.random() < config.outliers:  # Departure: people's examples are imperfect too
                add_outliers(episode.context, rng.randint(1, size // 3), self.images.rows, rng)
            drawn.append((episode, seed))
        return drawn

    def __getitem__(self, step: int) -> Batch:
        config = self.config
        episodes, seeds = zip(*self.draw(step), strict=True)
        # A context is cached tokens if `config.context_is_cached`. The large presets' would fill a disk, so theirs is
        # pixels, which `losses_of` in train.py encodes.
        context = self.images.contexts([episode.context for episode in episodes])  # (B, N, T, D), or (B, N, 3, H, W)
        query = self.images.features([episode.queries for episode in episodes])  # (B, P, D)
        target = self.images.latents([episode.targets for episode in episodes])  # (B, P, C, H, W)

        noise, t = torch.empty(target.shape), torch.empty(len(episodes), config.pairs)
        keep = torch.empty(t.shape, dtype=torch.bool)  # whether a pair keeps its condition
        for i, seed in enumerate(seeds):
            generator = torch.Generator().manual_seed(seed)
            noise[i].normal_(generator=generator)
            t[i].uniform_(generator=generator)
            keep[i] = torch.rand(config.pairs, generator=generator) >= CONDITION_DROPOUT
            if config.feature_noise:  # Departure, against learning photos by heart; it needs a cached context
                spread = config.feature_noise * self.images.deviation  # one number: how much features vary over photos
                context[i] += spread * torch.randn(context[i].shape, generator=generator)
                query[i] += spread * torch.randn(query[i].shape, generator=generator)
        if config.noisy_times:  # Departure: logit-normal times, shifted towards the noise
            t = torch.sigmoid(torch.special.ndtri(t) - config.time_shift)  # ndtri makes a uniform draw a normal one
        batch = {"context": context, "query": query, "target": target, "noise": noise, "t": t, "keep": keep}
        if config.contrastive:
            batch["target_feature"] = self.images.features([episode.targets for episode in episodes])
        return batch

    def wrong_contexts(self, step: int) -> Tensor | None:
        """For each set of that step, a set of another concept. None if the data have only one concept."""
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
    files: Files  # all that the source lists
    # `read` fills these two with candidates: the source's train/ and val/, or all files in both if it has no split.
    # `for_training` then parts them.
    train: Files
    held_out: Files
    concepts: Tree | Values  # a tree over the classes; or attributes, as in {"colour": ["red", "blue"], ...}
    seen: TrainedOn  # a record of the photos that the model has learned from, in this run and in any before it

    @property
    def is_toy(self) -> bool:
        return self.source.dataset == "toy"

    def episodes(self, files: Files, hold_out: str = "") -> Any:
        """What draws episodes from these `files`. --hold-out names a concept that none may be about."""
        if isinstance(self.concepts, Tree):
            tree = self.concepts.restrict([label for label, rows in files.classes.items() if len(rows) > 1])
            return TreeEpisodes(tree.without(hold_out), files.classes)
        # The toy's held-out pictures are too few to make every set, so they serve as queries alone.
        examples = self.train if self.is_toy else files
        # The toy and a table have no class folders. They name a picture's class by its attributes, written as JSON.
        # `labels[row, attribute]` is the number of its value; or UNKNOWN, as for any row not in `examples` or `files`.
        labels = label_rows(self.concepts, examples, files)
        table = Attributes(self.concepts, labels, examples=examples.rows(), queries=files.rows())
        return AttributeEpisodes(table, hold_out)


def read(source: Source, past: CheckpointData, split: str = "train") -> Dataset:
    """Each case lists files with their classes, and gives concepts for those of `split`. It opens no photo.

    `past` is what a checkpoint knows of the data: the `concepts` that its model learned, and the photos that it has
    `seen`. A new run's is empty.
    """
    root = source.data
    concepts: Tree | Values
    match source.dataset:
        case "toy":  # its split is fixed: `list_toy` marks a tenth of the pictures as "val"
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
        case "photos":  # no labels, and so no concepts: `prepare` in train.py will guess some
            from nanovicis.extras.labels import read_photos

            files, concepts = read_photos(root, past.concepts, split)
        case _:
            raise UserError(f"There is no --dataset {source.dataset}: choose one of those that --help names.")
    return Dataset(source, files, files.of_split("train"), files.of_split("val"), concepts, past.seen)


def choose_tree(
    files: Files, source: Source, past: CheckpointData, own_tree: Callable[[Collection[str]], Tree]
) -> Tree:
    """The tree of --hierarchy; or else the checkpoint's, if it has any of these classes; or else their `own_tree`."""
    known, classes = Tree(past.concepts), set(files.classes) - {""}  # "" is for photos beside the class folders
    if source.hierarchy:
        return given_hierarchy(source.hierarchy, classes, known, past.is_resumed)
    if past.is_resumed or classes.intersection(known.classes):
        return known
    if source.is_folder and not source.as_tree:
        from nanovicis.extras.hierarchies import refuse_splits

        # Two folders with mostly the same subfolders, as set1/{cat,dog} and set2/{cat,dog}, are more often splits than
        # concepts. They are refused, unless --as-tree says that they are concepts.
        refuse_splits(files)
    return own_tree(classes).restrict(classes)


# 4. The split. It goes by each photo's digest, a hash of its file's bytes, so renaming a file changes nothing.


def for_training(dataset: Dataset, past: CheckpointData, cache: Cache, outputs: list[Output], hold_out: str) -> Dataset:
    """Read each photo once, for its digest and to cache the frozen networks' `outputs`. Then choose those that train.

    Held out is every candidate that the model will not have seen after this run.
    """
    files = dataset.files
    if dataset.source.dataset == "imagenet" and isinstance(tree := dataset.concepts, Tree):
        print_left_out(files, tree)  # the paper's tree lacks a third of the classes, which need no caching
        files = files.of_classes(tree.classes)
    readable = cache.read(files, outputs)
    unique = without_copies(readable, dataset)
    if past.is_resumed:  # the checkpoint lists its photos by digest, and any copy of one will do
        dataset = replace(dataset, train=resumed_files(readable.of_split("train"), past, dataset.source))
    else:
        refuse_overlapping_folders(unique)  # folders that share over about a tenth of the photos are no classes
        train = all_but_a_fifth(unique.of_split("train"), dataset)
        dataset = trainable(replace(dataset, train=train), hold_out)  # dropping copies may have left a class too small
        if isinstance(dataset.concepts, Tree):
            print_left_out(train, dataset.concepts)
    # `seen` also keeps the concept of --hold-out, so that a score can tell whether the model has truly never met it.
    seen = dataset.seen.adding(dataset.train, hold_out)
    held_out = seen.unseen(unique.of_split("val"))  # a val/ folder; or, with no split, the fifth that does not train
    return replace(dataset, files=readable, held_out=held_out, seen=seen)


def without_copies(files: Files, dataset: Dataset) -> Files:
    """Within a class, files with the same bytes count once.

    A photo that lies in two classes of a tree stays in both. A table that calls one copy red and another blue is in
    error, and loses both.
    """
    return distinct(files) if isinstance(dataset.concepts, Tree) else undisputed(distinct(files))


def all_but_a_fifth(files: Files, dataset: Dataset) -> Files:
    """The files that train. Each class of a tree, or a table as a whole, holds out the fifth with the lowest digests.

    A source with its own split holds out no more. Nor can a fine-tune hold out what its model has already seen.
    """
    may_hold_out = ~files.has_split & ~dataset.seen.covers(files)  # by row: a table may give only some a split
    digests = files.item_digests()  # if a table has several photos of one product, they get one, and so stay together
    groups = files.classes.values() if isinstance(dataset.concepts, Tree) else [files.rows()]
    held_out: list[int] = []
    for rows in groups:
        count = min(round(len(rows) / 5), max(0, len(rows) - FEWEST))
        candidates = rows[may_hold_out[rows]]
        held_out += np.sort(digests[candidates])[:count].tolist()
    return files.keeping(~np.isin(digests, np.array(held_out, np.int64)))


def trainable(dataset: Dataset, hold_out: str) -> Dataset:
    """The dataset without the classes that are too small for episodes. If too little is left, it raises an error."""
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


def print_left_out(files: Files, tree: Tree) -> None:
    """Print which of the files the tree has no place for."""
    leave_out([files.path(row) for row in files.classes.get("", ())], "image(s) beside the class folders")
    leave_out(sorted(set(files.classes) - {"", *tree.classes}), "class(es) that are too small, or not in the tree")


def for_scoring(dataset: Dataset, frozen: Frozen, cache: Cache) -> Images:
    """The held-out images. None is a photo that the model has learned from, or a near-duplicate of one."""
    if dataset.is_toy:  # its pictures are meant to be nearly alike, so none is dropped
        images = Images(dataset.files, frozen, cache)
        if len(images.rows) < len(LABELS):  # `Images` leaves out the files that it cannot read
            raise UserError("The toy's score needs every picture: draw them again with toy/make_shapes.py.")
        return images.only(dataset.held_out)  # the queries; its sets are of training pictures, see `Dataset.episodes`
    files, seen = dataset.held_out, dataset.seen
    is_val_folder = files.has_split.any()
    if seen.incomplete and not is_val_folder:
        from nanovicis.extras.hierarchies import refuse_training_photos

        # The authors' model has no record of its training photos. A folder with a train/ and no val/ counts as having
        # no split, so all of it would be scored, though it may be those very photos.
        refuse_training_photos(files, seen)
    # Get the digests. All of a val/ will be scored, so it is encoded in that same reading. Any other folder is mostly
    # training photos, so `Images` encodes what is left of it at the end.
    files = cache.read(files, cache.outputs(frozen, latents=False) if is_val_folder else [])
    files = without_copies(files, dataset)
    refuse_overlapping_folders(files)
    files = without_near_duplicates(seen.unseen(files), seen)  # such as a resized copy of a training photo
    if not files.classes:
        raise UserError(
            f"{files.root} has no held-out photo that is new to the model: give --data other photos with true labels, "
            "and their --dataset, such as folder or table."
        )
    if dataset.source.dataset != "imagenet" and not dataset.source.keep_bursts:
        from nanovicis.extras.bursts import without_bursts

        # A camera's burst is many photos of one moment. One is no fair test of a model that has learned another.
        # ImageNet's val/ keeps any that it has, as in the paper.
        files = without_bursts(files, dataset.files, seen, frozen, cache)
    return Images(files, frozen, cache)
