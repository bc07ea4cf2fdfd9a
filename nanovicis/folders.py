"""Which images a folder holds, and of which class. Every folder layout enters through `list_split`.

train/<class>/**, val/<class>/**       ImageNet, or nested folders with their own split
ILSVRC/Data/CLS-LOC/{train,val}        Kaggle's ImageNet, labelled by LOC_val_solution.csv
train/<wnid>/images, val/images        Tiny ImageNet, labelled by val/val_annotations.txt
<class>/**                             no split: splits.py holds a fifth out
"""

import copy
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image

from nanovicis.hierarchy import TOP, composed, from_folders, is_wnid
from nanovicis.images import Picture
from nanovicis.outputs import LOCK, is_our_picture
from nanovicis.runtime import progress, say

CLUTTER = re.compile(r"^\.|^__MACOSX$|^@eaDir$|^Icon\r$|\.(txt|md|xml|xmp|aae|db|ini|tar|zip|tsv|gz)$", re.I)
OUTPUTS = re.compile(rf"^{re.escape(LOCK)}$|\.(pt|csv|json|npy|pack|rows|gaps|tmp)$", re.I)  # the kinds that we write
SPLIT = re.compile(r"(.*[ _-])?(train|val|test)(?:ing|id|idation)?([ _-].*|\d+|set|data)?", re.I)

Classes = dict[str, np.ndarray]  # class -> its rows


class Files:
    """Numbered image files, in flat arrays. `classes` holds the rows that are meant, which may be only some."""

    # `Cache.read` fills these in, for each row:
    digests = np.zeros(0, np.int64)  # of its file's bytes
    looks: np.ndarray  # see looks.py
    pixels: np.ndarray  # how many it has

    def __init__(self, root: Path, labelled: Iterable[tuple[str, str]]):
        """`labelled` gives each file's path below `root`, with forward slashes, and its class."""
        self.root = root
        absolute = root.resolve()
        names = []
        stamps = bytearray()
        rows = defaultdict(list)
        for row, (path, label) in enumerate(progress(labelled, desc="listing", unit="file", delay=2, leave=False)):
            names.append(os.fsencode(path))
            stamps += stamp(f"{absolute}/{path}")
            rows[label].append(row)
        if not names:
            raise ValueError(f"{root} holds no images where they are looked for: docs/data.md shows the layouts.")
        self.names = np.array(names)
        self.stamps = np.frombuffer(stamps, np.int64)
        self.parts = np.zeros(len(names), np.int64)  # above zero where a row is a part of its file: see `cut`
        self.classes: Classes = {}
        for label in sorted(rows, key=composed):  # two spellings of an accent are one class
            self.classes[composed(label)] = np.array([*self.classes.get(composed(label), []), *rows[label]], np.int32)

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])

    def __getitem__(self, row: int) -> Picture:
        return self.path(row)

    def __iter__(self) -> Iterator[Picture]:
        return (self[row] for row in range(len(self)))

    def cut(self, row: int, picture: Image.Image) -> Image.Image:
        """The part of its file's picture that a row stands for."""
        return picture

    def keys(self) -> np.ndarray:
        """By which the cache knows each row."""
        return self.digests + self.parts

    def only(self, classes: Classes) -> "Files":
        """A part of the files. Rows keep their numbers."""
        part = copy.copy(self)
        part.classes = {label: rows for label, rows in classes.items() if len(rows)}
        return part

    def keeping(self, rows: np.ndarray) -> "Files":
        kept = np.zeros(len(self), bool)
        kept[rows] = True
        return self.only({label: some[kept[some]] for label, some in self.classes.items()})

    def of_classes(self, labels: Collection[str]) -> "Files":
        labels = set(labels)
        return self.only({label: rows for label, rows in self.classes.items() if label in labels})

    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([np.zeros(0, np.int32), *self.classes.values()]))

    def needed(self) -> np.ndarray:
        """The rows that episodes may ask for."""
        return self.rows()

    def labels(self) -> list[str]:
        """The class of each row."""
        labels = np.empty(len(self), object)
        for label, rows in self.classes.items():
            labels[rows] = label
        return labels.tolist()


def identity(path: str) -> tuple[int, ...]:
    """What changes when a file does. The ctime catches an edit that keeps the mtime, and the inode a swap."""
    try:
        stat = os.stat(path)
    except OSError:  # a broken link, which is reported with the other unreadable files
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def stamp(path: str) -> bytes:
    return hashlib.blake2b(os.fsencode(f"{path} {identity(path)}"), digest_size=8).digest()


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if not CLUTTER.search(entry.name) and entry.is_dir())


def walk(
    folder: Path, ours_too: bool = False, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, list[str], bool]]:
    """Each folder's path from the top, its files, and whether it has subfolders, which come before it.

    Links are followed, loops not. Our own outputs are no data, and a folder that holds nothing else is left out too.
    """
    above = (*above, folder.resolve())
    files = []
    has_subfolders = has_outputs = False
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if OUTPUTS.search(entry.name) or (not ours_too and entry.name.endswith(".png") and is_our_picture(entry.path)):
            has_outputs = True
        elif CLUTTER.search(entry.name):
            continue
        elif not entry.is_dir():
            files.append(entry.name)
        elif Path(entry).resolve() not in above:
            has_outputs = True  # unless it yields something
            for found in walk(Path(entry), ours_too, f"{prefix}{entry.name}/", above):
                has_subfolders = True
                yield found
    if files or has_subfolders or not has_outputs:
        yield prefix, files, has_subfolders


def list_images(root: Path, ours_too: bool = False) -> Files:
    """Every image below `root`, as one class."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder: give one that holds images.")
    return Files(root, ((folder + name, "") for folder, names, _ in walk(root, ours_too) for name in names))


def split_folders(folder: Path) -> dict[str, Path]:
    """The subfolders that are splits, under "train", "val" and "test", however those are spelled.

    A lone `train` beside other folders is a class, as in vehicle/train.
    """
    names = subfolders(folder)
    alike = defaultdict[str, list[tuple[str, str]]](list)  # seg_train goes with seg_test, and train2017 with val2017
    for name in names:
        if match := SPLIT.fullmatch(name):
            alike[f"{match[1]} {match[3]}".lower()].append((match[2].lower(), name))
    for group in alike.values():
        splits = {split: folder / name for split, name in group}
        if len(splits) < len(group):
            raise ValueError(f"{folder} has two folders for one split ({', '.join(n for _, n in group)}): join them.")
        if len(splits) > 1 or len(names) == 1 or any(map(is_wnid, subfolders(folder / group[0][1]))):
            return splits
    return {}


def find_splits(root: Path) -> dict[str, Path]:
    """The splits of a dataset, also inside the wrappers that archives add, such as archive/ or Kaggle's."""
    folder = next((base for base in (root / "ILSVRC/Data/CLS-LOC", root / "Data/CLS-LOC") if base.is_dir()), root)
    for _ in range(4):
        if (splits := split_folders(folder)) or len(inside := subfolders(folder)) != 1:
            break
        folder /= inside[0]
    return splits


def like_splits(classes: Collection[str], has_splits: bool) -> list[str]:
    """Folders that by their shape may be splits, or views of the same photos, and no kinds of thing.

    Either two siblings hold mostly the same subfolders; or, at the top of a folder that has no splits, one is sorted
    into classes and the others are unsorted heaps, or one has a split's name. A heap called train may hold trains.
    """
    tree = from_folders(classes)
    choices: dict[str, set[str]] = defaultdict(set)  # folder -> the names between which one chooses below it
    for folder, children in tree.children.items():
        for above in tree.path(folder) if len(children) > 1 else ():
            choices[above] |= {child.rpartition("/")[2].casefold() for child in children}
    for children in tree.children.values():
        for one, other in combinations([child for child in children if choices[child]], 2):
            if 2 * len(choices[one] & choices[other]) > min(len(choices[one]), len(choices[other])):
                return [one, other]
    top = tree.children[TOP]
    while len(top) == 1 and top[0] in tree.children:  # a wrapper
        top = tree.children[top[0]]
    ordered = [folder for folder in top if choices[folder]]
    matches = {folder: SPLIT.fullmatch(folder.rpartition("/")[2]) for folder in top}
    named = [folder for folder, match in matches.items() if match and (choices[folder] or match[2].lower() != "train")]
    if has_splits or not ordered or not (named or len(ordered) == 1):
        return []
    first = (named or ordered)[0]
    return [first, next(folder for folder in top if folder != first)]


def validation_labels(root: Path, folder: Path) -> dict[str, str]:
    """File stem -> wnid, where a table labels a flat validation folder."""
    for table in (folder / "val_annotations.txt", *(up / "LOC_val_solution.csv" for up in (root, *folder.parents[:4]))):
        if table.is_file():
            text = table.read_text("utf-8-sig", errors="replace")
            if labels := dict(re.findall(r'^"?(\w+)\S*?[\s,;"]+(n\d{8})', text, re.M)):
                return labels
            raise ValueError(f"{table} gives no picture a class such as n01440764: get it again.")
    return {}


def validation_split(splits: dict[str, Path]) -> Path | None:
    """val/, or else a test/ that has train/'s classes, and so is no heap of unlabelled photos."""
    if set(splits) == {"train", "test"} and set(subfolders(splits["test"])) & set(subfolders(splits["train"])):
        return splits["test"]
    return splits.get("val")


def list_split(root: Path, split: str, nested: bool) -> Files | None:
    """The images of "train" or "val", or None if there is no such split. A folder with no splits is all "train".

    A class is a whole path such as animal/dog/pug if `nested`, and otherwise the first folder of the path.
    """
    splits = find_splits(root)
    val = validation_split(splits)
    base = val if split == "val" else (splits or {"train": root}).get("train")
    if base is None:
        return None
    if splits and split == "train":
        used = {folder.name for folder in (base, val) if folder}
        if others := [name for name in subfolders(base.parent) if name not in used and any(walk(base.parent / name))]:
            say(f"Leaving out {', '.join(others)}: in {base.parent}, only {' and '.join(sorted(used))} are read.")
    table = validation_labels(root, base) if split == "val" and not any(map(is_wnid, subfolders(base))) else {}

    def labelled() -> Iterator[tuple[str, str]]:
        for folder, names, has_subfolders in walk(base):
            if has_subfolders and len(strays := list(split_folders(base / folder).values())) > 1:
                raise ValueError(
                    f"{strays[0]} and {strays[1]} are splits, it seems, and no classes: "
                    "make them train/ and val/ at the top of the folder, or rename them."
                )
            if table:
                for name in names:
                    if not (label := table.get(name.split(".")[0])):
                        raise ValueError(f"{base / folder / name} is not in the table of labels: add or remove it.")
                    yield folder + name, label
            elif not folder or (nested and has_subfolders):
                if names:
                    say(f"Leaving out {len(names)} file(s) in {base / folder}: a class is a folder with no subfolders.")
            elif not names and not has_subfolders and split == "train":
                raise ValueError(f"The class folder {base / folder} is empty: add images or remove it.")
            else:
                label = folder.rstrip("/") if nested else folder.split("/")[0]
                yield from ((folder + name, label) for name in names)

    return Files(base, labelled())
