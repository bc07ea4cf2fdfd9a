"""A dataset says which files train, which are held out, and by which concepts they are sorted."""

import copy
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nanovicis import hierarchy, splits, upgrades
from nanovicis.attributes import Attributes
from nanovicis.cache import Cache, Output
from nanovicis.folders import Classes, Files, find_splits, like_splits, list_split
from nanovicis.frozen import Images
from nanovicis.hierarchy import Tree
from nanovicis.runtime import on_first_rank, say
from nanovicis.setting import setting
from nanovicis.splits import Seen

Concepts = dict[str, list[str]]  # concept -> its instantiations, as a checkpoint keeps them


@dataclass(frozen=True)
class Source:
    """Where the images are. What is not given is the checkpoint's, if there is one."""

    dataset: str = setting("", "toy, folder, table or imagenet; by default the checkpoint's, or else toy")
    data: Path = setting(None, "the images; by default those of that checkpoint, or data/<dataset>")  # noqa: RUF009
    hierarchy: Path | None = setting(None, "a JSON concept tree, in place of the folders or WordNet")  # noqa: RUF009
    as_tree: bool = setting(False, "take folders that look like splits, as men/shoes and women/shoes do, as concepts")
    table: Path | None = setting(None, "for --dataset table: the CSV; by default metadata.csv")  # noqa: RUF009
    attributes: Sequence[str] = setting((), "its columns that are concepts; by default all that can serve")


class Dataset:
    """A subclass gives `listing` and `concepts`."""

    preset = "retrieval"
    advice = "pass --data with the folder that holds the images"
    options: tuple[str, ...] = ()  # those of Source that it takes

    def __init__(self, source: Source, cache: Cache, seen: Seen, known: Concepts):
        """`seen` are the photos that the model has learned from, and `known` its concepts, if it is to keep them."""
        self.source = source
        self.root = source.data
        self.cache = cache
        self.recorded = seen
        self.known = known
        self.listings: dict[str, Files | None] = {}

    def listing(self, split: str) -> Files | None:
        """The files of "train" or "val", with their classes. None for "val" holds a fifth of "train" out."""
        raise NotImplementedError

    def concepts(self, files: Files) -> Tree | Attributes:
        """What episodes of these files can be about."""
        raise NotImplementedError

    def trainable(self, files: Files) -> Files:
        """Those of the files that training can use. It refuses a hopeless folder."""
        return files

    def without(self, files: Files, concept: str) -> Files:
        """The files that a run may use when it holds this concept out."""
        return files

    def groups(self, files: Files) -> Classes:
        """Within each of these, copies count once and a fifth is held out."""
        return files.classes

    def steps_needed(self, usual: int) -> int:
        """The default number of steps, given the preset's."""
        return usual

    def inherit(self, concepts: Concepts, table: str | None) -> None:
        """Keep what the files cannot tell again, for a fine-tune of a model that was trained on them."""

    def report_fit(self, held_out: Images, out: Path) -> None:
        """Show how well an autoencoder of our own was fitted. Only the toy can tell."""

    def listed(self, split: str) -> Files | None:
        if split not in self.listings:
            self.listings[split] = on_first_rank(lambda: self.listing(split))
        return self.listings[split]

    def read(self, split: str, outputs: Sequence[Output] = ()) -> Files:
        """A split's readable files, with their digests. If they must be read for that, it also caches the `outputs`."""
        files = self.listed(split)
        if files is None:
            raise ValueError(f"{self.root} has no {split} folder: give a folder with such images.")
        if not len(files.digests):
            files = self.listings[split] = self.cache.read(files, outputs)
        return files

    @cached_property
    def has_val(self) -> bool:
        try:
            return self.listed("val") is not None and not upgrades.held_out_by_name(self.recorded, self.listed)
        except ValueError:  # it cannot be used, which training outlives; `held_out` says why
            return True

    @cached_property
    def seen(self) -> Seen:
        """An older checkpoint's record is completed from the files, here or where they were."""
        there = self.at(Path(self.recorded.folder), Seen())
        return upgrades.completed(self.recorded, self.cache, [self.read, there.read])

    def training(self) -> Files:
        """What a new run trains on."""
        listed = self.read("train")
        files = splits.distinct(listed, self.groups(listed), self.cache)
        if copies := len(listed.rows()) - len(files.rows()):
            say(f"Leaving out {copies} file(s) that are copies of others.")
        if self.has_val:
            return files
        return splits.without_a_fifth(files, self.groups(files), splits.unseen(files, self.seen, self.cache).rows())

    def resumed(self) -> Files:
        """What the run that is resumed trains on."""
        if not self.seen.photos:
            raise ValueError(f"The images in {self.root} are not the resumed run's: restore them, or use --init.")
        return splits.as_recorded(self.read("train"), self.seen.photos)

    def unseen(self) -> Files:
        """No photo that the model has learned from, and no copy of one, is ever among these."""
        files = self.read("val" if self.has_val else "train")
        if self.seen.unrecorded and not len(self.seen.digests) and files.root == find_splits(self.root).get("train"):
            raise ValueError(f"The model may have been trained on {files.root}: add the val folder beside it.")
        listed = len(files.rows())
        files = splits.unseen(splits.distinct(files, self.groups(files), self.cache), self.seen, self.cache)
        if self.has_val and (copies := listed - len(files.rows())):
            say(f"Leaving out {copies} held-out file(s) that are copies of training photos, or of each other.")
        if not files.classes:
            raise ValueError(f"The model was trained on every photo in {files.root}: held-out photos must be new ones.")
        return files

    def held_out(self) -> Files:
        """What the model is scored on."""
        return self.unseen()

    def at(self, folder: Path, seen: Seen) -> "Dataset":
        """Another folder of the same layout."""
        return type(self)(replace(self.source, data=folder), self.cache, seen, self.known)

    def serving(self, seen: Seen, known: Concepts) -> "Dataset":
        """The same files, for the model that a run makes of them."""
        other = copy.copy(self)
        other.seen = seen
        other.known = known
        return other


class Photos(Dataset):
    """Nested folders. For another tree of classes, override `listing` and `own_tree`, and add it to DATASETS."""

    options = ("hierarchy", "as_tree")
    own = Tree({})  # the last that `own_tree` gave

    def listing(self, split: str) -> Files | None:
        return list_split(self.root, split, nested=True)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return hierarchy.from_folders(classes)

    def inherit(self, concepts: Concepts, table: str | None) -> None:
        """A tree that is not its classes' own came from a --hierarchy, and holds until another is given."""
        classes = Tree(concepts).classes
        if classes and not self.source.hierarchy:
            own = on_first_rank(lambda: self.own_tree(classes))
            self.known = concepts if own.restrict(classes).children != concepts else {}

    def refuse_splits(self) -> None:
        """Before folders become concepts. Those that the model was trained on are known to be such."""
        files = self.listings.get("train") or self.listed("val")
        folders = like_splits(files.classes, has_splits=bool(find_splits(self.root))) if files else []
        trained_on = hierarchy.from_folders(self.recorded.classes).leaves
        if not self.source.as_tree and not all(folder in trained_on for folder in folders):
            raise ValueError(
                f"In {self.root}, {folders[0]} and {folders[1]} may be splits: if they are kinds of thing, add "
                "--as-tree; if not, give --data one tree of photos, or two that are nested alike as train/ and val/."
            )

    def tree(self, classes: Collection[str]) -> Tree:
        """The tree of --hierarchy; or else the model's, if it has some of these classes; or else their own."""
        known = Tree(self.known)
        if self.source.hierarchy:
            everything = {*classes, *known.classes}
            return hierarchy.from_json(self.source.hierarchy, everything).restrict(everything)
        if set(classes) & set(known.classes):
            return known
        if not set(classes) <= set(self.own.classes):
            self.refuse_splits()
            self.own = on_first_rank(lambda: self.own_tree(classes))
        return self.own.restrict(classes)

    def concepts(self, files: Files) -> Tree:
        tree = self.tree(files.classes).restrict([label for label, rows in files.classes.items() if len(rows) > 1])
        if not tree.children:
            raise ValueError(f"{files.root} has no two classes of two held-out photos: add photos.")
        return tree

    def trainable(self, files: Files) -> Files:
        large = [label for label, rows in files.classes.items() if len(rows) >= splits.FEWEST]
        tree = self.tree(files.classes).restrict(large)
        if len(tree.children) < 2:
            raise ValueError(
                f"{files.root} gives {len(tree.children)} concept(s), so a context would have nothing to say: sort "
                f"classes of {splits.FEWEST} or more images into groups, as in animal/cat, animal/dog, vehicle/bus, "
                "vehicle/car, or let experiments/group_classes.py propose a --hierarchy (docs/data.md)."
            )
        return files.of_classes(tree.classes)

    def without(self, files: Files, concept: str) -> Files:
        if not concept:
            return files
        tree = self.tree(files.classes)
        if concept not in tree.leaves:
            concepts = textwrap.shorten(", ".join(tree.children), 300)
            raise ValueError(f"--hold-out {concept} is not in the tree: give a class, or one of {concepts}.")
        return files.of_classes(set(files.classes) - set(tree.leaves[concept]))

    def resumed(self) -> Files:
        files = super().resumed()
        if self.concepts(files).children != Tree(self.known).restrict(files.classes).children:
            raise ValueError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
        return files

    def held_out(self) -> Files:
        """Photos of a class that the tree lacks could only count as wrong results."""
        files = self.unseen()
        known = files.of_classes(self.tree(files.classes).classes)
        if not known.classes:  # scoring then says what is missing
            return files
        if strays := textwrap.shorten(", ".join(sorted(set(files.classes) - set(known.classes))), 300):
            say(f"Leaving out held-out classes of {files.root} that are not in the tree: {strays}")
        return known


class ImageNet(Photos):
    preset = "L"

    def listing(self, split: str) -> Files | None:
        return list_split(self.root, split, nested=False)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return hierarchy.from_wordnet(classes)
