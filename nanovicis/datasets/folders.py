"""Which images a folder holds, and of which class. Every folder layout enters through `list_split`.

train/<class>/**, val/<class>/**       ImageNet, or nested folders with their own split
ILSVRC/Data/CLS-LOC/{train,val}        Kaggle's ImageNet, labelled by LOC_val_solution.csv
train/<wnid>/images, val/images        Tiny ImageNet, labelled by val/val_annotations.txt
<class>/**                             no split: data.py holds a fifth out
*                                      no classes: clusters.py makes some
"""

import copy
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.datasets.concept_tree import TOP, composed, from_folders, is_wnid
from nanovicis.datasets.images import CELLS, Picture
from nanovicis.distributed import print0, progress
from nanovicis.files import MANIFEST, UserError, file_errors, is_ours

CLUTTER = re.compile(
    r"^\.|^(__MACOSX|@eaDir|Icon\r|probe)$|\.(txt|md|xml|xmp|aae|db|ini|tar|zip|gz|[ct]sv|jsonl?|pt|npy|pack|shard)$",
    re.I,
)
SPLIT = re.compile(r"(.*[ _-])?(train|val|test)(?:ing|id|idation)?([ _-].*|\d+|set|data)?", re.I)

Classes = dict[str, np.ndarray]  # class -> its rows


class Files:
    """Numbered image files, in flat arrays. `classes` holds the rows that are meant, which may be only some."""

    def __init__(self, root: Path, labelled: Iterable[tuple[str, str]]):
        """`labelled` gives each file's path below `root`, with forward slashes, and its class."""
        self.root = root
        absolute = root.resolve()
        names = []
        stamps = bytearray()
        rows = defaultdict(list)
        for row, (path, label) in enumerate(progress(labelled, "listing", unit="file")):
            names.append(os.fsencode(path))
            stamps += stamp(f"{absolute}/{path}")
            rows[composed(label)].append(row)
        if not names:
            raise UserError(f"{root} holds no images where they are looked for: docs/data.md shows the layouts.")
        self.names = np.array(names)
        self.stamps = np.frombuffer(stamps, np.int64)
        self.classes: Classes = {label: np.array(rows[label], np.int32) for label in sorted(rows)}
        self.parts = np.zeros(len(names), np.int64)  # above zero where a row is a part of its file: see `crop`
        self.digests = np.zeros(len(names), np.int64)  # of each file's bytes; `Cache.read` fills them in
        self.thumbnails = np.zeros((len(names), CELLS), np.uint8)  # likewise; see duplicates.py
        self.items = np.arange(len(names))  # the same for several photos of one thing, if a table says so

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])

    def __getitem__(self, row: int) -> Picture:
        return self.path(row)

    def crop(self, row: int, picture: Image.Image) -> Image.Image:
        """The part of its file's picture that a row stands for."""
        return picture

    @property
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

    def of_classes(self, labels: Iterable[str]) -> "Files":
        labels = set(labels)
        return self.only({label: rows for label, rows in self.classes.items() if label in labels})

    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([np.zeros(0, np.int32), *self.classes.values()]))

    def needed(self) -> np.ndarray:
        """The rows that episodes may ask for."""
        return self.rows()

    def record(self) -> dict[str, Tensor]:
        """For a checkpoint: the digests of each class, in order."""
        return {label: torch.from_numpy(self.digests[rows]) for label, rows in self.classes.items()}

    def labels(self) -> np.ndarray:
        """The class of each row."""
        labels = np.empty(len(self), object)
        for label, rows in self.classes.items():
            labels[rows] = label
        return labels


def stamp(path: str) -> bytes:
    """It changes when a file does; the ctime catches an edit that keeps the mtime. A bucket's inodes do not last."""
    try:
        stat = os.stat(path)
        path += f" {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    except OSError:  # a broken link, which is reported with the other unreadable files
        pass
    return hashlib.blake2b(os.fsencode(path), digest_size=8).digest()


def entries(folder: Path) -> list[os.DirEntry[str]]:
    with file_errors("list", folder):
        return sorted((entry for entry in os.scandir(folder) if not CLUTTER.search(entry.name)), key=lambda e: e.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The path of each file below a folder. Links are followed, loops not.

    Our own outputs are no data, but for the samples of the very folder that is named.
    """
    above = (*above, folder.resolve())
    has_outputs = (folder / MANIFEST).exists()
    for entry in entries(folder):
        if entry.is_dir():
            if Path(entry).resolve() not in above:
                yield from walk(Path(entry), f"{prefix}{entry.name}/", above)
        elif not has_outputs or not is_ours(Path(entry)) or (not prefix and is_ours(Path(entry), "sample")):
            yield prefix + entry.name


def list_images(root: Path) -> Files:
    """Every image below `root`, as one class."""
    return Files(root, ((path, "") for path in walk(root)))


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
            raise UserError(f"{folder} has two folders for one split ({', '.join(n for _, n in group)}): join them.")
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
            raise UserError(f"{table} gives no picture a class such as n01440764: get it again.")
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
            print0(f"Leaving out {', '.join(others)}: in {base.parent}, only {' and '.join(sorted(used))} are read.")
    paths = list(walk(base))
    if split == "val" and not any(map(is_wnid, subfolders(base))) and (table := validation_labels(root, base)):
        labels = {path: table.get(path.rpartition("/")[2].split(".")[0], "") for path in paths}
        if unlabelled := [path for path in paths if not labels[path]]:
            raise UserError(f"{base / unlabelled[0]} is not in the table of labels: add or remove it.")
        return Files(base, labels.items())

    folders = {path: path.rpartition("/")[0] for path in paths}
    inner = {above.as_posix() for folder in set(folders.values()) for above in Path(folder).parents} - {"."} | {""}
    for folder in sorted(inner):
        if len(strays := list(split_folders(base / folder).values())) > 1:
            raise UserError(
                f"{strays[0]} and {strays[1]} are splits, it seems, and no classes: "
                "make them train/ and val/ at the top of the folder, or rename them."
            )
    if nested:
        labels = {path: folder for path, folder in folders.items() if folder not in inner}
        if 2 * len(labels) < len(paths):  # most lie in no class folder, so the photos are unsorted
            labels = dict.fromkeys(paths, "")
    else:
        labels = {path: folder.partition("/")[0] for path, folder in folders.items() if folder}
    leave_out([str(base / path) for path in paths if path not in labels], "file(s) that lie beside class folders")
    return Files(base, labels.items())


def leave_out(things: Collection[object], what: str) -> None:
    """Nothing is dropped in silence."""
    if things:
        some = ", ".join(map(str, islice(things, 3)))
        print0(f"Leaving out {len(things)} {what}: {some}{', ...' if len(things) > 3 else ''}")
