"""Episodes for transformations.py: edits drawn on the toy, or a user's folders of before/after pairs."""

import random
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanovicis.folders import Files, walk
from nanovicis.images import open_image
from nanovicis.runtime import say
from toy.episodes import ToyEpisodes, is_held_out
from toy.make_shapes import COLOURS, SHAPES

Pairs = dict[str, list[tuple[int, int]]]  # edit -> the rows of each (before, after)


@dataclass
class Edits:
    pairs: Pairs
    held_out: Pairs

    def draw_for(self, edit: str, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        """The context is before, after, before, after, ... A pair that it shows is never asked for."""
        drawn = rng.sample(self.pairs[edit], min(size + pairs, len(self.pairs[edit])))
        shown, asked = drawn[: min(size, len(drawn) - 1)], drawn[min(size, len(drawn) - 1) :]
        context = [row for i in range(size) for row in shown[i % len(shown)]]
        asked = [asked[i % len(asked)] for i in range(pairs)]
        return context, [before for before, _ in asked], [after for _, after in asked]

    def draw(self, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        return self.draw_for(rng.choice(list(self.pairs)), rng, size, pairs)

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        rows = []
        for edit in rng.sample(list(self.pairs), min(6, len(self.pairs))):
            context, (query,), _ = self.draw_for(edit, rng, 2, 1)
            rows.append((edit, context, rng.choice(self.held_out[edit])[0] if self.held_out else query))
        return rows


def edited(label: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """What each edit makes of a toy picture. An edit that would change nothing, or leave the grid, is absent."""
    shape, size, position, colour = label
    row, column = divmod(position, 3)
    moves = {"up": (row - 1, column), "down": (row + 1, column), "left": (row, column - 1), "right": (row, column + 1)}
    results: dict[str, tuple[int, ...]] = {
        **{f"recolour {name}": (shape, size, position, i) for i, name in enumerate(COLOURS)},
        **{f"reshape {name}": (i, size, position, colour) for i, name in enumerate(SHAPES)},
        **{f"move {way}": (shape, size, 3 * y + x, colour) for way, (y, x) in moves.items() if {y, x} <= {0, 1, 2}},
        "grow": (shape, size + 2, position, colour),
        "shrink": (shape, size - 2, position, colour),
    }
    return {edit: after for edit, after in results.items() if after != label and 0 <= after[1] < 7}


def drawn_edits(toy: ToyEpisodes) -> Edits:
    """Training never sees a held-out picture, on either side of a pair."""
    rows, edits = {label: row for row, label in toy.labels.items()}, Edits({}, {})
    for before in rows:
        for edit, after in edited(before).items():
            if is_held_out(before) or not is_held_out(after):
                part = edits.held_out if is_held_out(before) else edits.pairs
                part.setdefault(edit, []).append((rows[before], rows[after]))
    return edits


class PairFiles(Files):
    """Rows 2 i and 2 i + 1 are a pair, and each folder is an edit.

    A folder holds <n>_before and <n>_after files; or, as Relation252k does, a labels.json and pictures whose
    left half is the before and whose right half is the after.
    """

    def __init__(self, root: Path):
        found, self.joined = [], set()
        for folder, names, _ in walk(root):
            if (root / folder / "labels.json").exists():
                self.joined.add(root / folder)
                names = [name for name in names for _ in range(2)]
            else:
                sides: dict[str, dict[str, str]] = {}
                for name in names:
                    match = re.fullmatch(r"(.*)_(before|after)\.\w+", name, re.I)
                    sides.setdefault(match[1] if match else name, {})[match[2].lower() if match else ""] = name
                if lone := [name for pair in sides.values() if len(pair) < 2 for name in pair.values()]:
                    raise ValueError(f"{root / folder / lone[0]} has no partner: name pairs <n>_before and <n>_after.")
                names = [pair[side] for pair in sides.values() for side in ("before", "after")]
            found.append((folder, names, [folder.rstrip("/")] * len(names)))
        if not any(names for _, names, _ in found):
            raise ValueError(f"{root} holds no pairs: docs/experiments.md shows the layouts.")
        super().__init__(root, found)

    def __getitem__(self, row: int) -> Any:
        path = super().__getitem__(row)
        if path.parent not in self.joined:
            return path
        picture = open_image(path)
        half = picture.width // 2
        return picture.crop((row % 2 * half, 0, (row % 2 + 1) * half, picture.height))

    def edits(self, readable: Collection[int]) -> Edits:
        pairs = {
            edit: [(row, row + 1) for row in rows[::2].tolist() if row in readable and row + 1 in readable]
            for edit, rows in self.classes.items()
        }
        if few := [edit for edit in pairs if len(pairs[edit]) < 2]:
            say(f"Leaving out {len(few)} edit(s) with fewer than two pairs: {', '.join(few)}")
        if len(pairs) - len(few) < 2:
            raise ValueError(f"{self.root} shows too little: give two or more edits, with two or more pairs of each.")
        return Edits({edit: pairs[edit] for edit in pairs if edit not in few}, {})
