"""Episodes for transformations.py: edits drawn on the toy, or a user's folders of before/after pairs."""

import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data import Episode
from nanovicis.datasets import Dataset
from nanovicis.folders import Files, walk
from nanovicis.hierarchy import TOP, Tree
from nanovicis.images import Picture, open_image
from nanovicis.splits import record
from toy.dataset import HELD_OUT, is_held_out
from toy.make_shapes import ATTRIBUTES, LABELS, Label, values_of

Pairs = dict[str, list[tuple[int, int]]]  # edit -> the rows of each (before, after)


@dataclass
class Edits:
    pairs: Pairs  # for the context
    asked: Pairs  # for queries and their targets

    def context(self, edit: str, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[tuple[int, int]]]:
        """The context is before, after, before, after, ... With it come `pairs` to ask for, which it does not show."""
        drawn = rng.sample(self.pairs[edit], min(size + pairs, len(self.pairs[edit])))
        count = min(size, len(drawn) - 1)
        shown = drawn[:count]
        asked = drawn[count:] if self.asked is self.pairs else rng.choices(self.asked[edit], k=pairs)
        context = [row for i in range(size) for row in shown[i % len(shown)]]
        return context, [asked[i % len(asked)] for i in range(pairs)]

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        edit = rng.choice(list(self.pairs))
        context, asked = self.context(edit, rng, size, pairs)
        return Episode(edit, context, [before for before, _ in asked], [after for _, after in asked])

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        episodes = {
            edit: self.context(edit, rng, 2, 1) for edit in rng.sample(list(self.pairs), min(6, len(self.pairs)))
        }
        return [(edit, context, asked[0][0]) for edit, (context, asked) in episodes.items()]


def edited(label: Label) -> dict[str, Label]:
    """What each edit makes of a toy picture. An edit that would change nothing, or leave the grid, is absent."""
    old = values_of(label)
    row, column = divmod(old["position"], 3)
    moves = {"up": (row - 1, column), "down": (row + 1, column), "left": (row, column - 1), "right": (row, column + 1)}
    changes: dict[str, tuple[str, Any]] = {
        **{f"recolour {name}": ("colour", name) for name in ATTRIBUTES["colour"]},
        **{f"reshape {name}": ("shape", name) for name in ATTRIBUTES["shape"]},
        **{f"move {way}": ("position", 3 * y + x) for way, (y, x) in moves.items() if {y, x} <= {0, 1, 2}},
        "grow": ("size", old["size"] + 2),
        "shrink": ("size", old["size"] - 2),
    }
    return {
        edit: tuple(ATTRIBUTES[name].index(value) for name, value in (old | {attribute: new}).items())
        for edit, (attribute, new) in changes.items()
        if new != old[attribute] and new in ATTRIBUTES[attribute]
    }


def drawn_pairs(held_out: bool) -> Pairs:
    """Training never sees a held-out picture, on either side of a pair."""
    rows = {label: row for row, label in enumerate(LABELS)}
    pairs: Pairs = {}
    for before in rows:
        for edit, after in edited(before).items():
            if is_held_out(before) if held_out else not (is_held_out(before) or is_held_out(after)):
                pairs.setdefault(edit, []).append((rows[before], rows[after]))
    return pairs


class PairFiles(Files):
    """Rows 2 i and 2 i + 1 are a pair, and each folder is an edit.

    A folder holds <n>_before and <n>_after files; or, as Relation252k does, a labels.json and pictures whose
    left half is the before and whose right half is the after.
    """

    def __init__(self, root: Path):
        found = []
        joined = set()
        for folder, names, _ in walk(root):
            if (root / folder / "labels.json").exists():
                joined.add(root / folder)
                names = [name for name in names for _ in range(2)]
            else:
                sides: dict[str, dict[str, str]] = {}
                for name in names:
                    match = re.fullmatch(r"(.*)_(before|after)\.\w+", name, re.I)
                    sides.setdefault(match[1] if match else name, {})[match[2].lower() if match else ""] = name
                if lone := [name for pair in sides.values() if len(pair) < 2 for name in pair.values()]:
                    raise ValueError(f"{root / folder / lone[0]} has no partner: name pairs <n>_before and <n>_after.")
                names = [pair[side] for pair in sides.values() for side in ("before", "after")]
            found += [(folder + name, folder.rstrip("/")) for name in names]
        if not found:
            raise ValueError(f"{root} holds no pairs: docs/experiments.md shows the layouts.")
        super().__init__(root, found)
        self.parts = np.array([1 + row % 2 if self.path(row).parent in joined else 0 for row in range(len(self))])

    def cut(self, row: int, picture: Image.Image) -> Image.Image:
        half = picture.width // 2
        return picture.crop((row % 2 * half, 0, (row % 2 + 1) * half, picture.height)) if self.parts[row] else picture

    def __getitem__(self, row: int) -> Picture:
        return self.cut(row, open_image(self.path(row))) if self.parts[row] else self.path(row)


def whole_pairs(files: Files) -> Pairs:
    """Those of which both pictures can be read, for the edits that have two."""
    readable = set(files.rows().tolist())
    pairs = {
        edit: [(row, row + 1) for row in rows.tolist() if row % 2 == 0 and row + 1 in readable]
        for edit, rows in files.classes.items()
    }
    return {edit: found for edit, found in pairs.items() if len(found) > 1}


class PairFolders(Dataset):
    """Nothing is held out."""

    preset = "tiny"

    def listing(self, split: str) -> Files | None:
        return PairFiles(self.root) if split == "train" else None

    def training(self) -> Files:
        return self.read("train")

    def resumed(self) -> Files:
        files, then = self.training(), self.seen.photos
        if list(then) != list(files.classes) or not all(map(np.array_equal, then.values(), record(files).values())):
            raise ValueError(f"The images in {self.root} are not the resumed run's: restore them, or use --init.")
        return files

    def unseen(self) -> Files:
        raise ValueError("Every pair of a folder of edits is trained on.")

    def concepts(self, files: Files) -> Tree:
        if len(edits := list(whole_pairs(files))) < 2:
            raise ValueError(f"{files.root} shows too little: give two or more edits, with two or more pairs of each.")
        return Tree({TOP: edits})


def make_edits(dataset: Dataset, files: Files, hold_out: str = "") -> Edits:
    if isinstance(dataset, PairFolders):
        return Edits(pairs := whole_pairs(files), pairs)
    pairs = drawn_pairs(held_out=False)
    return Edits(pairs, drawn_pairs(held_out=True) if HELD_OUT[files.rows()[0]] else pairs)
