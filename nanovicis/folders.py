"""Which images a folder holds, and of which class. Every folder layout enters through `list_split`.

train/<class>/**, val/<class>/**       ImageNet, or nested folders with their own split
ILSVRC/Data/CLS-LOC/{train,val}        Kaggle's ImageNet, labelled by LOC_val_solution.csv
train/<wnid>/images, val/images        Tiny ImageNet, labelled by val/val_annotations.txt
<class>/**                             no split: splits.py holds a fifth out
"""

import copy
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nanovicis.hierarchy import composed, is_wnid
from nanovicis.outputs import LOCK, is_our_picture
from nanovicis.runtime import say

CLUTTER = re.compile(r"^\.|^__MACOSX$|^@eaDir$|^Icon\r$|\.(txt|md|xml|xmp|aae|db|ini|tar|zip)$", re.I)
OUTPUTS = re.compile(rf"^{re.escape(LOCK)}$|\.(pt|csv|json|npy|rows|gaps|tmp)$", re.I)  # the kinds that we write
SPLIT = re.compile(r"(.*[ _-])?(train|val|test)(?:ing|id|idation)?([ _-].*|\d+|set|data)?", re.I)
LIKE_A_SPLIT = re.compile(rf"{SPLIT.pattern}|eval(uation)?|dev|hold[ _-]?out|held[ _-]?out|learn(ing)?", re.I)
SHARD = 512  # images in one file of the cache

Classes = dict[str, np.ndarray]  # class -> its rows


class Files:
    """Numbered image files. Everything is in flat arrays, so a million fit in 100 MB."""

    digests: np.ndarray  # of each file's bytes, or 0 if it has none; `cache.identified` fills them in

    def __init__(self, root: Path, labelled: Iterable[tuple[str, str]]):
        """`labelled` gives each file's path below `root`, with forward slashes, and its class."""
        self.root = root
        self.shards: list[tuple[range, str]] = []  # rows that are cached together, and a stamp of their files
        names, rows, count, absolute = [], defaultdict[str, list[int]](list), 0, root.resolve()
        for _, folder in itertools.groupby(labelled, lambda file: file[0].rpartition("/")[0]):
            while shard := list(itertools.islice(folder, SHARD)):
                stats = [identity(f"{absolute}/{path}") for path, _ in shard]
                stamp = hashlib.sha256(ascii([absolute, shard, stats]).encode()).hexdigest()
                self.shards.append((range(count, count + len(shard)), stamp))
                names.append(np.array([os.fsencode(path) for path, _ in shard]))
                for row, (_, label) in enumerate(shard, count):
                    rows[composed(label)].append(row)
                count += len(shard)
        if not names:
            raise ValueError(f"{root} holds no images where they are looked for: docs/data.md shows the layouts.")
        self.names = np.concatenate(names)
        self.classes: Classes = {label: np.array(rows[label], np.int32) for label in sorted(rows)}

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])

    def __getitem__(self, row: int) -> Path:
        return self.path(row)

    def __iter__(self) -> Iterator[Path]:
        return (self[row] for row in range(len(self)))

    def only(self, classes: Classes) -> "Files":
        """A part of the files. Rows keep their numbers, so that every part uses the same cache."""
        part = copy.copy(self)
        part.classes = {label: rows for label, rows in classes.items() if len(rows)}
        return part

    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([np.zeros(0, np.int32), *self.classes.values()]))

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


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if not CLUTTER.search(entry.name) and entry.is_dir())


def walk(
    folder: Path, ours_too: bool = False, prefix: str = "", above: tuple[Path, ...] = ()
) -> list[tuple[str, list[str], bool]]:
    """Each folder's path from the top, its files, and whether it has subfolders. Links are followed, loops not.

    Our own outputs are no data, and a folder that holds nothing else is left out with them.
    """
    above, files, below, has_outputs = (*above, folder.resolve()), [], [], False
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if OUTPUTS.search(entry.name) or (not ours_too and entry.name.endswith(".png") and is_our_picture(entry.path)):
            has_outputs = True
        elif CLUTTER.search(entry.name):
            continue
        elif not entry.is_dir():
            files.append(entry.name)
        elif Path(entry).resolve() not in above:
            found = walk(Path(entry), ours_too, f"{prefix}{entry.name}/", above)
            has_outputs |= not found
            below += found
    return [] if has_outputs and not files and not below else [(prefix, files, bool(below)), *below]


def list_images(root: Path, ours_too: bool = False) -> Files:
    """Every image below `root`, as one class."""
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


def refuse_stray_splits(folder: Path) -> None:
    """Among classes, a split shows by its partner's name, or by a sibling that has the same subfolders."""
    names, stray = subfolders(folder), list(split_folders(folder).values())
    for name in filter(LIKE_A_SPLIT.fullmatch, names) if len(stray) < 2 else ():
        inside = set(subfolders(folder / name))
        twins = [folder / other for other in names if other != name and inside & set(subfolders(folder / other))]
        stray = [folder / name, *twins] if twins else stray
    if len(stray) > 1:
        raise ValueError(
            f"{stray[0]} and {stray[1]} are splits, it seems, and no classes: "
            "make them train/ and val/ at the top of the folder, or rename them."
        )


def validation_labels(root: Path, folder: Path) -> dict[str, str]:
    """File stem -> wnid, where a table labels a flat validation folder."""
    for table in (folder / "val_annotations.txt", *(up / "LOC_val_solution.csv" for up in (root, *folder.parents[:4]))):
        if table.is_file():
            return dict(re.findall(r'^"?(\w+)\S*?[\s,;"]+(n\d{8})', table.read_text("utf-8-sig"), re.M))
    return {}


def list_split(root: Path, split: str, nested: bool) -> Files | None:
    """The images of "train" or "val", or None if there is no such split. A folder with no splits is all "train".

    A class is a whole path such as animal/dog/pug if `nested`, and otherwise the first folder of the path.
    """
    splits = find_splits(root)
    if set(splits) == {"train", "test"} and set(subfolders(splits["test"])) & set(subfolders(splits["train"])):
        splits["val"] = splits["test"]  # it has classes, and is no heap of unlabelled photos
    base = (splits or {"train": root}).get(split)
    if base is None:
        return None
    if splits and split == "train":
        used = {splits[name].name for name in ("train", "val") if name in splits}
        if others := [name for name in subfolders(base.parent) if name not in used and walk(base.parent / name)]:
            say(f"Leaving out {', '.join(others)}: in {base.parent}, only {' and '.join(sorted(used))} are read.")
    table = validation_labels(root, base) if split == "val" and not any(map(is_wnid, subfolders(base))) else {}

    def labelled() -> Iterator[tuple[str, str]]:
        for folder, names, has_subfolders in walk(base):
            if has_subfolders:
                refuse_stray_splits(base / folder)
            if table:
                if unlabelled := [name for name in names if name.split(".")[0] not in table]:
                    raise ValueError(
                        f"{base / folder / unlabelled[0]} is not in the table of labels: add or remove it."
                    )
                yield from ((folder + name, table[name.split(".")[0]]) for name in names)
            elif not folder or (nested and has_subfolders):
                if names:
                    say(f"Leaving out {len(names)} file(s) in {base / folder}: a class is a folder with no subfolders.")
            elif not names and not has_subfolders and split == "train":
                raise ValueError(f"The class folder {base / folder} is empty: add images or remove it.")
            else:
                label = folder.rstrip("/") if nested else folder.split("/")[0]
                yield from ((folder + name, label) for name in names)

    return Files(base, labelled())
