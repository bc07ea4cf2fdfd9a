"""From a folder of images to training batches.

    a dataset lists its files -> `training_files` and `held_out_files` split them -> `Images` caches their features
    -> an episode sampler draws a context set, some queries, and a target for each query -> `Batches` stacks those

Labels choose which images meet in an episode. They go no further: a batch holds what frozen networks made of pixels.
An image is a number here: its row in a `Files`, which is a listing of paths. `files.classes` gives the rows of each
class, `files.digests` a hash of each file's bytes, and `files.keeping(rows)` a part in which rows keep their numbers.
`load_data`, at the end, puts it all together.
"""

import json
import math
import random
import textwrap
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model import Batch, setting
from nanovicis import legacy
from nanovicis.checkpoint import Checkpoint
from nanovicis.cli import flag
from nanovicis.datasets import clusters, concept_tree
from nanovicis.datasets.attributes import UNKNOWN, Attributes, Concept
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.duplicates import Seen, near_duplicates
from nanovicis.datasets.feature_cache import Cache, Images, Output, hashed
from nanovicis.datasets.folders import Classes, Files, find_splits, leave_out, like_splits, list_split
from nanovicis.datasets.images import open_image
from nanovicis.datasets.tables import read_table
from nanovicis.distributed import RANK, WORLD_SIZE, on_rank0, print0
from nanovicis.files import UserError
from nanovicis.networks.base import Weights
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import Config
from toy.judge import HELD_OUT, toy_table
from toy.make_shapes import ATTRIBUTES, LABELS, draw, filename, values_of

CONDITION_DROPOUT = 0.1  # the share of pairs that train the flow with no condition, for classifier-free guidance
FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context
FIT_PHOTOS = 20_000  # the most that an autoencoder of our own is fitted on

Concepts = dict[str, list[str]]  # concept -> its instantiations, as a checkpoint keeps them


# Episodes: the paper's two ways to build them.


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
        """No set agrees on just the attributes of `hold_out`.

        An instantiation, such as red, has the pictures of that value as its `examples` and `queries`, and is `varying`
        in the attributes on which those differ. Its `pick` favours rare kinds of picture, lest common ones drown them.
        """
        self.table = table
        self.title = table.title
        self.concepts = [concept for concept in table.concepts if concept != table.named(hold_out)]
        if not self.concepts:
            raise UserError("No attribute has two values of two pictures each: add pictures.")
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
        self.tree = tree
        self.classes = classes
        self.spare = spare
        self.concepts = list(tree.children)

    def title(self, concept: str) -> str:
        return concept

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
        size = self.set_size(step)
        mine = np.array_split(np.arange(self.config.sets), WORLD_SIZE)[RANK]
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


# Datasets: each lists its files, and gives its concepts.


@dataclass(frozen=True)
class Source:
    """Where the images are. What is not given is the checkpoint's, if there is one."""

    dataset: str = setting("", "toy, folder, table or imagenet; by default the checkpoint's, or else toy")
    data: Path = setting(None, "the images; by default those of that checkpoint, or data/<dataset>")
    hierarchy: Path | None = setting(None, "a JSON concept tree, in place of the folders or WordNet")
    as_tree: bool = setting(False, "take folders that look like splits, as men/shoes and women/shoes do, as concepts")
    table: Sequence[Path] = setting((), "for --dataset table: the CSV, or one for each split; by default metadata.csv")
    attributes: Sequence[str] = setting((), "its columns that are concepts; by default all that can serve")


class Dataset:
    preset = "retrieval"
    options: tuple[str, ...] = ()  # those of Source that it takes
    steps_factor = 1.0  # by which its default numbers of steps exceed the preset's

    def __init__(self, source: Source, cache: Cache, seen: Seen, known: Concepts):
        """`seen` are the photos that the model has learned from, and `known` its concepts, if it is to keep them."""
        self.source = source
        self.root = source.data
        self.cache = cache
        self.seen = seen
        self.known = known
        self.listings: dict[str, Files | None] = {}

    def listing(self, split: str) -> Files | None:
        """The files of "train" or "val", with their classes. None for "val" holds a fifth of "train" out."""
        raise NotImplementedError

    def concepts(self, files: Files) -> Any:
        """What episodes of these files can be about: a Tree, or Attributes."""
        raise NotImplementedError

    def episodes(self, files: Files, hold_out: str = "") -> Any:
        return AttributeEpisodes(self.concepts(files), hold_out)

    def trainable(self, files: Files, hold_out: str = "") -> Files:
        """Those of the files that a run can use if it holds this concept out. It refuses a hopeless run."""
        if hold_out and (table := self.concepts(files)).named(hold_out) not in table.concepts:
            raise UserError(f"--hold-out {hold_out} is no concept that sets can show: name fewer attributes.")
        return files

    def lacks_concepts(self, files: Files) -> bool:
        """Whether a run must make its own, by `cluster`."""
        return False

    def classified(self, files: Files, frozen: Frozen) -> Files:
        """Unsorted photos get the classes that the model's run made."""
        if frozen.fitted.get("centres") and self.source.dataset == "folder" and clusters.is_unsorted(files):
            return clusters.sort_by_centres(Images(files, frozen, self.cache), frozen.fitted["centres"])
        return files

    def inherit(self, concepts: Concepts) -> None:
        """Keep what the files cannot tell again, for a fine-tune of a model that was trained on them."""

    def listed(self, split: str) -> Files | None:
        if split not in self.listings:
            self.listings[split] = on_rank0(lambda: self.listing(split))
        return self.listings[split]

    def read(self, split: str, outputs: Sequence[Output] = ()) -> Files:
        """A split's readable files, with their digests. If they must be read for that, it also caches the `outputs`."""
        if not (files := self.listed(split)):
            raise UserError(f"{self.root} has no {split} split: give a folder with such images.")
        if not files.digests.any():
            files = self.listings[split] = self.cache.read(files, outputs)
        return files

    @cached_property
    def held_out_split(self) -> str:
        with suppress(UserError):  # training outlives a val folder that cannot be used; scoring says why
            return "val" if self.listed("val") else "train"
        return "val"

    def at(self, folder: Path) -> "Dataset":
        """Another folder of the same layout."""
        return type(self)(replace(self.source, data=folder), self.cache, self.seen, self.known)


class Photos(Dataset):
    """Nested folders. For another tree of classes, override `listing` and `own_tree`, and add it to DATASETS."""

    options = ("hierarchy", "as_tree")

    def listing(self, split: str) -> Files | None:
        return list_split(self.root, split, nested=True)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return concept_tree.from_folders(classes)

    def tree(self, classes: Collection[str]) -> Tree:
        """The tree of --hierarchy; or else the model's, if it has some of these classes; or else their own."""
        known = Tree(self.known)
        if self.source.hierarchy:
            everything = {*classes, *known.classes}
            return concept_tree.from_json(self.source.hierarchy, everything).restrict(everything)
        if set(classes) & set(known.classes):
            return known
        listed = (self.listings.get("train") or self.read("val")).classes
        if not self.source.as_tree and (folders := like_splits(listed, has_splits=bool(find_splits(self.root)))):
            raise UserError(
                f"In {self.root}, {folders[0]} and {folders[1]} may be splits: if they are kinds of thing, add "
                "--as-tree; if not, give --data one tree of photos, or two that are nested alike as train/ and val/."
            )
        return on_rank0(lambda: self.own_tree(classes)).restrict(classes)

    def concepts(self, files: Files) -> Tree:
        tree = self.tree(files.classes).restrict([label for label, rows in files.classes.items() if len(rows) > 1])
        if not tree.children:
            raise UserError(f"{files.root} has no two classes of two held-out photos: add photos.")
        return tree

    def without(self, files: Files, concept: str) -> Files:
        if not concept:
            return files
        tree = self.tree(files.classes)
        if concept not in tree.leaves:
            concepts = textwrap.shorten(", ".join(tree.children), 300)
            raise UserError(f"--hold-out {concept} is not in the tree: give a class, or one of {concepts}.")
        return files.of_classes(set(files.classes) - set(tree.leaves[concept]))

    def episodes(self, files: Files, hold_out: str = "") -> TreeEpisodes:
        return TreeEpisodes(self.concepts(self.without(files, hold_out)), files.classes)

    def lacks_concepts(self, files: Files) -> bool:
        is_plain = self.source.dataset == "folder" and not self.source.hierarchy
        return is_plain and len(self.tree(files.classes).children) < 2

    def trainable(self, files: Files, hold_out: str = "") -> Files:
        if self.lacks_concepts(files):
            usable = files.of_classes(label for label, rows in files.classes.items() if len(rows) >= FEWEST)
            if len(files.rows()) < clusters.FEWEST_PHOTOS if clusters.is_unsorted(files) else len(usable.classes) < 3:
                raise UserError(
                    f"{files.root} is too small to find concepts in: give 40 photos, or three subfolders of {FEWEST}."
                )
            return usable
        large = [label for label, rows in self.without(files, hold_out).classes.items() if len(rows) >= FEWEST]
        tree = self.tree(files.classes).restrict(large)
        if len(tree.children) < 2:
            raise UserError(
                f"{files.root} gives {len(tree.children)} concept(s), so a context would have nothing to say: sort "
                f"classes of {FEWEST} or more images into groups, as in animal/cat, animal/dog, vehicle/bus, "
                "vehicle/car (docs/data.md)."
            )
        return files.of_classes(tree.classes)

    def inherit(self, concepts: Concepts) -> None:
        """A tree that is not its classes' own came from a --hierarchy, and holds until another is given."""
        self.source = replace(self.source, as_tree=True)
        if (classes := Tree(concepts).classes) and not self.source.hierarchy:
            is_own = on_rank0(lambda: self.own_tree(classes)).restrict(classes).children == concepts
            self.known = {} if is_own else concepts


class ImageNet(Photos):
    """A folder for each class, named by its WordNet id. WordNet says that a pug is a dog, and a dog an animal."""

    preset = "L"

    def listing(self, split: str) -> Files | None:
        return list_split(self.root, split, nested=False)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return concept_tree.from_wordnet(classes)


class Table(Dataset):
    """Pictures with a CSV of their attributes. A picture's class is its attributes, written as JSON."""

    options = ("table", "attributes")

    @property
    def known_values(self) -> dict[str, list[str]]:
        return {name: [child.removeprefix(f"{name} ") for child in self.known[name]] for name in self.known}

    @cached_property
    def splits(self) -> dict[str, Files]:
        asked = {name.casefold() for name in self.source.attributes}
        if self.known and asked and asked != {name.casefold() for name in self.known}:
            raise UserError(f"The model has --attributes {' '.join(self.known)}: keep that, or fine-tune with --init.")
        folders = self.root, *find_splits(self.root).values()
        usual = [next(filter(Path.exists, [x / "metadata.csv", x / "metadata.jsonl"]), None) for x in folders]
        if not (tables := self.source.table or list(filter(None, usual))):
            raise UserError(f"{self.root} has no metadata.csv: pass --table with the CSV of its pictures.")
        return read_table(self.root, tables, self.source.attributes, self.known_values)

    def listing(self, split: str) -> Files | None:
        return self.splits.get(split)

    def concepts(self, files: Files) -> Attributes:
        cells = {label: json.loads(label) for label in files.classes}
        names = sorted({name for one in cells.values() for name in one})
        values = self.known_values or {name: sorted({x[name] for x in cells.values() if name in x}) for name in names}
        places = {name: {value: i for i, value in enumerate(values[name])} for name in values}
        labels = np.full((len(files), len(values)), UNKNOWN)
        for label, rows in files.classes.items():
            labels[rows] = [places[name].get(cells[label].get(name), UNKNOWN) for name in values]
        return Attributes(values, labels, files.rows(), files.rows())

    def inherit(self, concepts: Concepts) -> None:
        self.source = replace(self.source, attributes=self.source.attributes or list(concepts))


class ToyFiles(Files):
    def needed(self) -> np.ndarray:
        """Held-out queries meet training pictures, as their contexts."""
        return np.arange(len(self))


class Toy(Dataset):
    """A table of attributes, whose rows are the LABELS of toy/make_shapes.py."""

    preset = "toy"
    steps_factor = 3.5 ** max(0, len(ATTRIBUTES) - 4)  # a fifth attribute makes 25 concepts of 14

    def listing(self, split: str) -> Files | None:
        if split == "val":
            return None
        if self.known and self.known != toy_table(HELD_OUT[:0]).children:
            raise UserError("The checkpoint was not trained on the attributes of toy/make_shapes.py: train anew.")
        for row, label in enumerate(LABELS):
            if not (path := self.root / filename(label)).is_file():
                raise UserError(f"{path} is missing: run toy/make_shapes.py, or for photos pass --dataset folder.")
            if row % 11 == 0 and open_image(path).tobytes() != draw(**values_of(label)).tobytes():  # a spot check
                raise UserError(f"{path} is not what toy/make_shapes.py draws now: run that again.")
        return ToyFiles(self.root, [(filename(label), "") for label in LABELS])

    def part(self, mask: np.ndarray) -> Files:
        if len((files := self.read("train")).rows()) < len(LABELS):
            raise UserError(f"The toy needs every picture in {self.root}: draw it again with toy/make_shapes.py.")
        return files.keeping(np.flatnonzero(mask))

    def concepts(self, files: Files) -> Attributes:
        return toy_table(files.rows())


DATASETS: dict[str, type[Dataset]] = {"toy": Toy, "folder": Photos, "table": Table, "imagenet": ImageNet}


def open_dataset(
    source: Source,
    cache: Cache,
    checkpoint: Checkpoint | None = None,
    fine_tune: bool = False,
    datasets: Mapping[str, type[Dataset]] = DATASETS,
) -> Dataset:
    """What `source` leaves open is the checkpoint's; but a fine-tune that names a dataset starts afresh."""
    name = source.dataset or (checkpoint["dataset"] if checkpoint else "toy")
    if name not in datasets:
        raise UserError(f"There is no dataset {name} here: choose --dataset from {', '.join(datasets)}.")
    for option in {"hierarchy", "as_tree", "table", "attributes"} - set(datasets[name].options):
        if getattr(source, option):
            raise UserError(f"--dataset {name} takes no {flag(option)}: change one of them.")
    home = Path(checkpoint["data"]) if checkpoint else None
    root = source.data or (home if home and not (fine_tune and source.dataset) else Path("data", name))
    if not root.is_dir():
        raise UserError(f"{root} is not a folder: pass --data with your images, or draw the toy by toy/make_shapes.py.")
    dataset = datasets[name](replace(source, dataset=name, data=root), cache, Seen(), {})
    if not (checkpoint and home):
        return dataset

    # A resume or a score keeps the checkpoint's tables and concepts. A fine-tune reads its concepts anew, but on the
    # checkpoint's own folder it keeps the options that they were read with.
    is_same_kind = name == checkpoint["dataset"]
    if is_same_kind and (not fine_tune or root.resolve() == home.resolve()):
        dataset.source = replace(dataset.source, table=source.table or [root / path for path in checkpoint["tables"]])
        if fine_tune:
            dataset.inherit(checkpoint["tree"])
    if not fine_tune and (is_same_kind or name != "table"):
        dataset.known = checkpoint["tree"]
    if name != "toy" and (checkpoint.get("fingerprint") or checkpoint["seen"].without_thumbnail):
        find_seen_photos(checkpoint, [dataset] if root.resolve() == home.resolve() else [dataset, dataset.at(home)])
    dataset.seen = checkpoint["seen"]
    return dataset


def find_seen_photos(checkpoint: Checkpoint, datasets: list[Dataset]) -> None:
    """An export keeps no thumbnails of its photos, so they are made again from those files that are still there."""
    listings = []
    for dataset in datasets:
        with suppress(UserError):
            listings.append(dataset.read("train"))
    legacy.find_photos(checkpoint, listings)
    for files in listings:
        seen = checkpoint["seen"]
        checkpoint["seen"] = seen.adding(files.keeping(np.flatnonzero(np.isin(files.digests, seen.digests))))


# The split.


@lru_cache(2)  # a run asks several times, and says what it leaves out once
def distinct(dataset: Dataset, split: str) -> Files:
    """Files of the same bytes are one picture. A table's must agree; a few of a tree's may be of two classes."""
    files = dataset.read(split)
    files = files.only({x: rows[np.sort(np.unique(files.digests[rows], True)[1])] for x, rows in files.classes.items()})
    if equal := len(dataset.read(split).rows()) - len(rows := files.rows()):
        print0(f"{equal} file(s) have the same bytes as another, and count once.")
    _, places, counts = np.unique(files.digests[rows], return_inverse=True, return_counts=True)
    disputed = rows[counts[places] > 1]  # they are of several classes
    if isinstance(dataset, Table):
        leave_out([files.path(row) for row in disputed], "row(s) that give one picture different values")
        return files.keeping(np.setdiff1d(rows, disputed))
    if len(disputed) > 10 + len(rows) / 10:
        one, other, *_ = map(files.path, disputed[files.digests[disputed] == files.digests[disputed[0]]])
        raise UserError(
            f"{len(disputed)} photos lie in several folders, such as {one} and {other}: such folders are attributes "
            "and no tree, so write them as the columns of a CSV, for --dataset table."
        )
    return files


def training_files(dataset: Dataset) -> Files:
    """All of train/ if there is a val/. Otherwise each class, or a whole table, holds out a fifth of its items."""
    if isinstance(dataset, Toy):
        return dataset.part(~HELD_OUT)
    files = distinct(dataset, "train")
    if dataset.held_out_split == "val":
        return files
    rows = files.rows()
    # Each item draws a lot, and the lowest lots are held out. The lot is its photos' lowest digest, which is as good
    # as random but outlasts a renaming. Unless a table names items, each photo is one.
    lots = np.full(len(files), np.iinfo(np.int64).max)
    np.minimum.at(lots, files.items[rows], files.digests[rows])
    lots = lots[files.items]
    is_new = ~np.isin(lots, lots[np.isin(files.digests, dataset.seen.digests)])  # to the model that is fine-tuned
    held = []
    for group in [rows] if isinstance(dataset, Table) else files.classes.values():
        count = max(0, min(round(len(group) / 5), len(group) - FEWEST))
        held.append(np.sort(lots[group[is_new[group]]])[:count])
    return files.keeping(rows[~np.isin(lots[rows], np.concatenate(held))])


def resumed_files(dataset: Dataset, training: dict[str, Any]) -> Files:
    """The very photos that a run began with, in their order and their classes of then."""
    if isinstance(dataset, Toy):
        return training_files(dataset)
    listed = dataset.read("train")
    order = listed.digests.argsort(kind="stable")
    classes: Classes = {}
    moved = 0
    for label, recorded in training["photos"].items():
        digests = recorded.numpy()
        classes[label] = order[listed.digests.searchsorted(digests, sorter=order).clip(max=len(order) - 1)]
        if lost := int((listed.digests[classes[label]] != digests).sum()):
            raise UserError(
                f"{listed.root} lacks {lost} of the photos of {label} that the resumed run trains on: "
                "restore them, or go on with --init and another --out."
            )
        if not clusters.is_unsorted(listed):  # else the classes are clusters
            moved += int(np.isin(digests, listed.digests[listed.classes.get(label, [])], invert=True).sum())
    if not classes:
        raise UserError(f"The images in {dataset.root} are not the resumed run's: restore them, or use --init.")
    files = listed.only(classes)
    tree = dataset.concepts(files) if dataset.source.hierarchy else None
    if tree and tree.children != Tree(dataset.known).restrict(classes).children:
        raise UserError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
    then = training["listed"]  # None if the checkpoint did not record it
    new = 0 if then is None else len(np.setdiff1d(listed.digests[listed.rows()], then.numpy()))
    if new or moved:
        print0(
            f"{dataset.root} has changed, by {new} new photo(s) and {moved} moved to another class. This run trains on "
            "its photos as they were; for the folder as it is, use --init with another --out."
        )
    return files


def held_out_files(dataset: Dataset, for_score: bool = False) -> Files:
    """No photo that the model has learned from is among these; nor, `for_score`, a near-duplicate of one."""
    seen, split = dataset.seen, dataset.held_out_split
    if isinstance(dataset, Toy):
        return dataset.part(HELD_OUT)
    if seen.incomplete and not len(seen.digests) and split == "train" and find_splits(dataset.root):
        raise UserError(f"The model may have been trained on {dataset.root}: add the val folder beside its train.")
    files = distinct(dataset, split)
    rows = files.rows()
    rows = rows[~np.isin(files.items[rows], files.items[np.isin(files.digests, seen.digests)])]
    if for_score and len(rows):
        rows = rows[files.digests[rows].argsort(kind="stable")]
        copies = on_rank0(lambda: near_duplicates(files.thumbnails[rows], seen.thumbnails, of_each_other=True))
        leave_out([files.path(row) for row in rows[copies]], "near-duplicate(s) of other photos from the score")
        rows = rows[~copies]
    if not len(rows):
        raise UserError(f"The model was trained on every photo in {files.root}: held-out photos must be new ones.")
    return files.keeping(rows)


def some_rows(files: Files) -> np.ndarray:
    return np.random.default_rng(0).permutation(files.rows())[:FIT_PHOTOS]


def fit_statistics(frozen: Frozen, files: Files, cache: Cache) -> None:
    features = Images(files, frozen, cache).features(some_rows(files))
    frozen.fitted |= {"mean": features.mean(0), "deviation": features.std(0).clamp(min=1e-3)}


def cluster(dataset: Dataset, files: Files, frozen: Frozen) -> Files:
    """Give a folder that has no concepts a tree of its training photos' features."""
    images = Images(dataset.trainable(files), frozen, dataset.cache)
    tree, frozen.fitted["centres"] = on_rank0(lambda: clusters.propose_tree(images))
    if len(tree.children) < 2:
        raise UserError(f"The photos in {files.root} fall into too few clusters: add some of other kinds.")
    dataset.known = tree.children
    print0(f"The folders name no concepts, so the photos' features were clustered into {tree.outline()}")
    return dataset.classified(files, frozen)


def fit_autoencoder(frozen: Frozen, files: Files, cache: Cache) -> None:
    """The toy's, or retrieval's PCA, on training images alone. Rank 0 does it, and all ranks get its weights."""
    network = frozen.autoencoder
    rows = some_rows(files)
    features = Images(files, frozen, cache).features(rows) if frozen.retrieves else None

    def fit() -> Weights:
        network.fit(network.read(files[row] for row in rows).to(frozen.device) if features is None else features)
        return {name: tensor.cpu() for name, tensor in network.state_dict().items()}

    if frozen.retrieves:
        network.load_state_dict(on_rank0(fit))
    else:  # it takes minutes
        network.load_state_dict(cache.remembered(f"fit-{hashed(network.fit_recipe(), files.keys[rows].tolist())}", fit))


def load_data(
    dataset: Dataset, frozen: Frozen, start: Checkpoint | None, make_batches: type[Batches]
) -> tuple[Batches, Batches | None]:
    """Split the images, and run the frozen networks on each once. Gives the training and the held-out batches."""
    config, cache = frozen.config, dataset.cache
    must_fit = not start and hasattr(frozen.autoencoder, "fit")
    outputs = [] if must_fit and not frozen.retrieves else cache.outputs(frozen, latents=True)
    dataset.read("train", outputs)  # one reading of each photo serves its digest, its features and its latent
    resumed = start.get("training") if start else None
    if resumed:
        files = resumed_files(dataset, resumed)
    else:
        every = training_files(dataset)
        if config.layers > 1 and not start:
            fit_statistics(frozen, dataset.trainable(every, config.hold_out), cache)
        frozen.fitted.pop("centres", None)  # those of an earlier run's photos
        if dataset.lacks_concepts(every):
            every = cluster(dataset, every, frozen)
        files = dataset.trainable(every)
        leave_out(sorted(set(every.classes) - set(files.classes)), "class(es) that are too small, or not in the tree")
        dataset.known = dataset.known or dataset.concepts(files).children
        files = dataset.trainable(files, config.hold_out)
    if must_fit:
        fit_autoencoder(frozen, files, cache)
    images = Images(files, frozen, cache, latents=True)
    if len(images.rows) < len(files.rows()):
        raise UserError("This run trains on those files: run it again once they can be read, or without them.")
    batches = make_batches(config, dataset.episodes(files, config.hold_out), images)

    hold_out = config.hold_out if not start or dataset.seen.hold_out == config.hold_out else ""
    dataset.seen = replace(dataset.seen.adding(files), hold_out=hold_out)
    try:
        dataset.read(dataset.held_out_split, outputs)
        unseen = Images(dataset.classified(held_out_files(dataset), frozen), frozen, cache, latents=True)
        print0(f"{len(images.rows)} images train and {len(unseen.rows)} are held out.")
        return batches, make_batches(config, dataset.episodes(unseen.files, config.hold_out), unseen)
    except UserError as error:
        print0(f"This run has no validation set. {error}")
        return batches, None
