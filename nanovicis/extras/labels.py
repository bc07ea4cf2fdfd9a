"""Labels for photos that have none: a kind from their features, and a colour from their pixels.

They go into a table, which the user can correct. Like any labels, they only choose which photos meet in an episode.
"""

import csv
import inspect
import io
import os
import shlex
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nanovicis.datasets.attributes import Values, class_of
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.feature_cache import Cache, Images, Output, hashed
from nanovicis.datasets.folders import ANY_FOLDERS, walk
from nanovicis.datasets.listing import SPLITS, Entry, Files
from nanovicis.datasets.shards import Shards
from nanovicis.distributed import on_rank0, print0
from nanovicis.extras.tables import FEWEST_IF_NAMED, from_children, values_in
from nanovicis.files import UserError, write_output
from nanovicis.networks.frozen import Frozen

FEWEST_PHOTOS = 30
MOST_KINDS = 300
SAMPLE = 100  # k-means sees at most so many photos a centre
COLOURS = ["black", "grey", "white", "red", "brown", "yellow", "green", "blue", "purple", "pink"]
HUES = {15: "red", 36: "brown", 70: "yellow", 185: "green", 250: "blue", 320: "purple", 350: "pink", 361: "red"}  # ends


def main_colour(picture: Image.Image) -> int:
    """The commonest of the COLOURS in the middle two fifths. A vivid pixel counts double, and a white one a third."""
    width, height = picture.size
    middle = picture.resize((32, 32), Image.Resampling.BOX, (0.3 * width, 0.3 * height, 0.7 * width, 0.7 * height))
    hue, saturation, value = np.asarray(middle.convert("HSV")).reshape(-1, 3).T / 255
    by_hue = np.array([COLOURS.index(name) for name in HUES.values()])[np.searchsorted(list(HUES), 360 * hue)]
    pale_red = np.where(value > 0.6, COLOURS.index("pink"), COLOURS.index("brown"))
    by_hue = np.where((by_hue == COLOURS.index("red")) & (saturation < 0.4), pale_red, by_hue)
    is_coloured = (saturation > 0.1) & (saturation * value > 0.04)
    colours = np.where(is_coloured, by_hue, np.searchsorted([0.3, 0.8], value))  # or else black, grey or white
    weights = np.where(saturation * value > 0.35, 2, np.where(colours == COLOURS.index("white"), 1 / 3, 1))
    return int(np.bincount(colours, weights).argmax())


class Colours:
    """To the cache it is one more `Output`, so that a photo is opened only once."""

    prepare = staticmethod(main_colour)

    def __init__(self, cache: Cache):
        self.shards = Shards(cache.folder / f"colours-{hashed(inspect.getsource(main_colour), COLOURS, HUES)}", "u1")

    def add(self, keys: Sequence[int], colours: Sequence[int]) -> None:
        self.shards.add(np.array(keys), np.array(colours))


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).min(1).indices


def k_means(points: Tensor, count: int, fewest: int = 1) -> Tensor:
    """Up to `count` centres, each of `fewest` points or more. They start far apart (k-means++)."""
    generator = torch.Generator().manual_seed(0)
    lengths = points.square().sum(1)
    chosen, gaps = [0], torch.full_like(lengths, torch.inf)
    while len(chosen) < count:
        gaps = gaps.minimum(lengths - 2 * (points @ points[chosen[-1]]) + lengths[chosen[-1]]).clamp(min=1e-9)
        chosen.append(int(torch.multinomial(gaps, 1, generator=generator)))
    centres = points[chosen]
    for _ in range(30):
        members = nearest(points, centres)
        sizes = members.bincount(minlength=len(centres))
        sums, is_kept = torch.zeros_like(centres).index_add(0, members, points), sizes >= min(fewest, int(sizes.max()))
        centres = sums[is_kept] / sizes[is_kept, None]
    return centres


def clusters(images: Images) -> list[str]:
    """Each photo's, by the encoder's last layer, which knows kinds best. Copies of a file count once."""

    def unit_features(rows: np.ndarray) -> Tensor:
        return F.normalize(images.frozen.last_layer(images.features(rows)), dim=1)

    distinct = images.rows[np.unique(images.keys[images.rows], return_index=True)[1]]  # in an order as good as random
    count = min(MOST_KINDS, round(2 * len(distinct) ** 0.5))
    centres = k_means(unit_features(distinct[: SAMPLE * count]), count, FEWEST_IF_NAMED)
    parts = np.array_split(images.rows, 1 + len(images.rows) // 10_000)
    return [f"kind {n + 1}" for rows in parts for n in nearest(unit_features(rows), centres).tolist()]


def as_text(cell: str, guard: str) -> str:
    """A spreadsheet would take some first letters for a formula. The table's reader passes over the `guard`."""
    return guard + cell if cell.startswith(("=", "+", "-", "@", " ", "\t", "\r")) else cell


def list_photos(root: Path, concepts: dict[str, list[str]]) -> tuple[Files, Values]:
    """Every picture below a folder, for training. A resumed run has its `concepts`, and knows each photo's class."""
    return Files(root, [Entry(path, split="train") for path in walk(root)]), from_children(concepts)


def lacks_concepts(dataset: Any) -> bool:
    """Whether a `Dataset` of photos needs labels. One level of folders is one concept, and a set needs a choice."""
    train = dataset.train
    if dataset.source.hierarchy or not isinstance(dataset.concepts, Tree):
        return not dataset.concepts
    if len(dataset.concepts.children) < 2 or 2 * len(train.classes.get("", ())) > len(train.rows()):
        return bool(train.classes)
    print0(f"The folders in {train.root} are taken for kinds of thing. If they are not, {ANY_FOLDERS}.")
    return False


def with_labels(dataset: Any, frozen: Frozen, cache: Cache, outputs: list[Output], table: Path) -> Any:
    """Write the `table` of a `Dataset`, whose photos then all train. If most have classes, those are the kinds."""
    files = dataset.files
    if len(files) < FEWEST_PHOTOS:
        raise UserError(f"{files.root} has {len(files)} photo(s), too few to find concepts in: give {FEWEST_PHOTOS}.")
    colours = Colours(cache)
    images = Images(cache.read(files, [*outputs, colours]), frozen, cache)
    sizes = [len(rows) for label, rows in images.classes.items() if label and len(rows) >= FEWEST_IF_NAMED]
    has_kinds = len(sizes) > 1 and 2 * sum(sizes) > len(images.rows)
    columns = {
        "kind": images.files.labels()[images.rows].tolist() if has_kinds else on_rank0(lambda: clusters(images)),
        "colour": [COLOURS[n] for n in colours.shards.read(images.keys[images.rows])],
    }
    counts = {name: Counter(filter(None, column)) for name, column in columns.items()}
    common = {name: {x for x, count in counts[name].items() if count >= FEWEST_IF_NAMED} for name in columns}

    writer = csv.writer(text := io.StringIO())
    writer.writerow(["file_name", *columns])
    classes = defaultdict(list)
    for row, kind, colour in zip(images.rows, *columns.values(), strict=True):
        writer.writerow([as_text(os.fsdecode(files.names[row]), "./"), as_text(kind, "'"), colour])
        values = {name: x for name, x in (("colour", colour), ("kind", kind)) if x in common[name]}
        classes[class_of(values)].append(row)
    on_rank0(lambda: write_output(table, text.getvalue().encode("utf-8-sig", "backslashreplace"), "run"))

    command = ["python", "train.py", "--dataset", "table", "--data", str(files.root), "--table", str(table)]
    command += ["--attributes", *columns, "--out", f"{table.parent}-corrected"]
    kinds = "its subfolders (--dataset photos ignores those)" if has_kinds else "clusters of features"
    print0(
        f"Wrote {table}: {len(common['kind'])} kinds, which are {kinds}, and {len(common['colour'])} guessed colours.\n"
        "Every photo trains, in a val folder too, so the run has no score. Try it with sample.py --web.\n"
        "To correct the labels, edit that file and run this; name any column that you add in --attributes:\n  "
        + (subprocess.list2cmdline if os.name == "nt" else shlex.join)(command)
    )
    files = files.only({label: np.array(rows) for label, rows in sorted(classes.items())})
    files.splits = np.full_like(files.splits, SPLITS["train"])
    source = replace(dataset.source, dataset="photos", table=())
    return replace(dataset, source=source, files=files, train=files, concepts=values_in(classes))
