"""Which images a folder holds, and of which class. Every folder layout enters through `list_images`.

train/<class>/**, val/<class>/**       ImageNet, or nested folders with their own split
ILSVRC/Data/CLS-LOC/{train,val}        Kaggle's ImageNet, labelled by LOC_val_solution.csv
train/<wnid>/images, val/images        Tiny ImageNet, labelled by val/val_annotations.txt
<class>/**                             no split: a fixed fifth is held out for validation
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nanovicis.hierarchy import is_wnid
from nanovicis.runtime import say

CLUTTER = re.compile(r"^\.|^__MACOSX$|^@eaDir$|^Icon\r$|\.(txt|md|csv|json|xml|xmp|aae|db|ini|tar|zip)$", re.I)
VALIDATION = ("val", "valid", "validation")
SHARD = 512  # images in one file of the cache
FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context


class Files:
    """Numbered image files. Everything is in flat arrays, so a million fit in 100 MB that workers share."""

    def __init__(self, root: Path, folders: list[tuple[str, list[str], list[str]]]):
        """`folders` holds each folder below `root`, with its files' names and their classes."""
        self.root = root
        self.shards: list[tuple[range, str]] = []  # rows that are cached together, and a stamp of their files
        names, rows, contents, count = [], dict[str, list[int]](), hashlib.sha256(), 0
        for folder, files, labels in folders:
            for start in range(0, len(files), SHARD):
                paths = [f"{folder}{name}" for name in files[start : start + SHARD]]
                stats = [identity(f"{root}/{path}") for path in paths]
                stamp = hashlib.sha256(ascii([files[start : start + SHARD], stats]).encode()).hexdigest()
                self.shards.append((range(count + start, count + start + len(paths)), stamp))
                contents.update(ascii([paths, [stat[:1] for stat in stats]]).encode())
                names.append(np.array([os.fsencode(path) for path in paths]))
            for row, label in enumerate(labels, count):
                rows.setdefault(label, []).append(row)
            count += len(files)
        self.names = np.concatenate(names)
        self.classes = {label: np.array(rows[label], np.int32) for label in sorted(rows)}
        self.fingerprint = contents.hexdigest()  # of names and sizes, so it survives a copy

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])

    def __iter__(self) -> Iterator[Path]:
        return (self[row] for row in range(len(self)))

    def labels(self) -> list[str]:
        """The class of each row."""
        labels = np.empty(len(self), object)
        for label, rows in self.classes.items():
            labels[rows] = label
        return labels.tolist()


def identity(path: str) -> tuple[int, ...]:
    """What changes when a file does. The ctime catches a swap that keeps the size and the mtime."""
    try:
        stat = os.stat(path)
    except OSError:  # a broken link, which is reported with the other unreadable files
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def entries(folder: Path) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and of its files, without clutter."""
    found = [entry for entry in os.scandir(folder) if not CLUTTER.search(entry.name)]
    return sorted(e.name for e in found if e.is_dir()), sorted(e.name for e in found if not e.is_dir())


def walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, list[str], bool]]:
    """Each folder's path from the top, its files, and whether it has subfolders. Links are followed, loops not."""
    above = (*above, folder.resolve())
    subfolders, files = entries(folder)
    subfolders = [name for name in subfolders if (folder / name).resolve() not in above]
    yield prefix, files, bool(subfolders)
    for name in subfolders:
        yield from walk(folder / name, f"{prefix}{name}/", above)


def validation_labels(root: Path, folder: Path) -> dict[str, str]:
    """File stem -> wnid, where a table labels a flat validation folder."""
    for table in (folder / "val_annotations.txt", *(up / "LOC_val_solution.csv" for up in (root, *folder.parents[:4]))):
        if table.is_file():
            return dict(re.findall(r'^"?(\w+)\S*?[\s,;"]+(n\d{8})', table.read_text("utf-8-sig"), re.M))
    return {}


def list_images(root: Path, split: str | None = None, nested: bool = True, hold_out: bool = True) -> Files:
    """The images of a split, "train" or "val"; with no split, every image below `root` as one class.

    A class is a whole path such as animal/dog/pug if `nested`, and otherwise the first folder of the path.
    Without `hold_out`, a folder that has no validation split serves whole as one.
    """
    if split is None:
        found = [(folder, files, [""] * len(files)) for folder, files, _ in walk(root) if files]
        if not found:
            raise ValueError(f"{root} holds no images: give a folder that does.")
        return Files(root, found)

    base = next(folder for folder in (root / "ILSVRC/Data/CLS-LOC", root / "Data/CLS-LOC", root) if folder.is_dir())
    top, table = set(entries(base)[0]), {}
    if top & {"train", *VALIDATION} and (not nested or top <= {"train", "test", *VALIDATION}):
        validation = next((name for name in VALIDATION if name in top), None)
        hold_out = hold_out and not validation
        if split == "val" and validation:
            base /= validation
            sorted_already = any(map(is_wnid, entries(base)[0]))
            table = {} if sorted_already else validation_labels(root, base)
        elif "train" in top:
            base /= "train"
        else:
            raise ValueError(f"{base} has no train folder: give a folder with training images.")

    found = []
    for folder, files, has_subfolders in walk(base):
        label = folder.rstrip("/") if nested else folder.split("/")[0]
        if table:
            if unlabelled := [name for name in files if name.split(".")[0] not in table]:
                raise ValueError(f"{base / folder / unlabelled[0]} is not in the table of labels: add or remove it.")
            found.append((folder, files, [table[name.split(".")[0]] for name in files]))
        elif not folder or (nested and has_subfolders):
            if files:
                say(
                    f"Leaving out {len(files)} file(s) in {base / folder}: only a folder with no subfolders is a class."
                )
        elif not files and not has_subfolders and split == "train":
            raise ValueError(f"The class folder {base / folder} is empty: add images or remove it.")
        else:
            # A file's name alone decides, so adding photos moves no old one across the split.
            held = {name for name in files if zlib.crc32(os.fsencode(name)) % 5 == 0} if hold_out else set()
            held = held if len(files) - len(held) >= FEWEST else set()
            files = [name for name in files if not hold_out or (name in held) == (split == "val")]
            found.append((folder, files, [label] * len(files)))
    if not any(files for _, files, _ in found):
        raise ValueError(f"{base} holds no {split} images in class folders: docs/data.md shows the layouts.")
    if hold_out and split == "train":
        say(f"{root} has no val folder, so a fifth of its images is held out for eval.py.")
    return Files(base, found)
