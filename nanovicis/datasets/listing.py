"""A listing of image files. An image is a number from here on: its row in that listing.

A photo is known again in five ways, from the cheapest to the loosest:

    stamp      a hash of its file's path, size and times, which tells without a reading that it has not changed
    digest     a hash of its file's bytes; it decides the split, and a checkpoint keeps it
    key        the digest, plus the number of a part where one file holds several pictures; the cache goes by it
    thumbnail  118 numbers of its looks, which a retagged, converted or resized copy shares (duplicates.py)
    item       the thing that it shows, where a table says that several photos show one
"""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.datasets.concept_tree import composed
from nanovicis.datasets.images import CELLS, Picture

SPLITS = {None: 0, "train": 1, "val": 2}

Classes = dict[str, np.ndarray]  # class -> its rows


class Entry(NamedTuple):
    """All that a source says of a picture."""

    path: str  # below the source's folder, with forward slashes
    label: str = ""  # its class
    split: str | None = None  # "train" or "val"; None leaves that to data.py
    item: str | None = None  # the same for several photos of one thing, if the source knows


class Files:
    """Entries in flat arrays. `classes` holds the rows that are meant, which may be only some."""

    def __init__(self, root: Path, entries: Sequence[Entry]):
        self.root = root
        rows = defaultdict(list)
        for row, entry in enumerate(entries):
            rows[composed(entry.label)].append(row)
        self.classes: Classes = {label: np.array(rows[label], np.int32) for label in sorted(rows)}
        self.names = np.array([os.fsencode(entry.path) for entry in entries])
        self.splits = np.array([SPLITS[entry.split] for entry in entries], np.int8)
        first: dict[object, int] = {}
        self.items = np.array([first.setdefault(x[2:], row) if x.item else row for row, x in enumerate(entries)])
        self.parts = np.zeros(len(entries), np.int64)  # above zero where a row is a part of its file: see `crop`
        # `Cache.read` fills these in.
        self.stamps = np.zeros(len(entries), np.int64)
        self.digests = np.zeros(len(entries), np.int64)
        self.thumbnails = np.zeros((len(entries), CELLS), np.uint8)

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

    @property
    def has_split(self) -> np.ndarray:
        return self.splits != SPLITS[None]

    def item_digests(self) -> np.ndarray:
        """For each row, the lowest digest among the photos of its item."""
        rows, lowest = self.rows(), np.full(len(self), np.iinfo(np.int64).max)
        np.minimum.at(lowest, self.items[rows], self.digests[rows])
        return lowest[self.items]

    def only(self, classes: Classes) -> "Files":
        """A part of the files. Rows keep their numbers."""
        part = copy.copy(self)
        part.classes = {label: rows for label, rows in classes.items() if len(rows)}
        return part

    def keeping(self, rows: np.ndarray) -> "Files":
        """`rows` are numbers, or a mask over all the rows."""
        kept = np.zeros(len(self), bool)
        kept[rows] = True
        return self.only({label: some[kept[some]] for label, some in self.classes.items()})

    def of_split(self, split: str) -> "Files":
        """Those that may serve in "train" or in "val"."""
        return self.keeping(np.isin(self.splits, [SPLITS[None], SPLITS[split]]))

    def of_classes(self, labels: Iterable[str]) -> "Files":
        labels = set(labels)
        return self.only({label: rows for label, rows in self.classes.items() if label in labels})

    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([np.zeros(0, np.int32), *self.classes.values()]))

    def record(self) -> dict[str, Tensor]:
        """For a checkpoint: the digests of each class, in order."""
        return {label: torch.from_numpy(self.digests[rows]) for label, rows in self.classes.items()}

    def labels(self) -> np.ndarray:
        """The class of each row."""
        labels = np.empty(len(self), object)
        for label, rows in self.classes.items():
            labels[rows] = label
        return labels
