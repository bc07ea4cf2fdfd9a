"""A step before a run on photos without labels: it guesses a kind from their features, and a colour from their pixels.

They go into a table, which the user can correct. From there on the run is that table's, as with any other labels.
"""

import csv
import inspect
import io
import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.checkpoint import Checkpoint
from nanovicis.datasets.attributes import Values, from_children
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.feature_cache import Cache, Images, hashed
from nanovicis.datasets.folders import ANY_FOLDERS, find_splits, walk
from nanovicis.datasets.listing import SPLITS, Entry, Files
from nanovicis.datasets.shards import Shards
from nanovicis.datasets.sources import Source
from nanovicis.distributed import on_rank0, print0
from nanovicis.extras.tables import FEWEST_IF_NAMED, spelled
from nanovicis.files import UserError, write_output
from nanovicis.hardware import Compute
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import Config

ATTRIBUTES = "kind", "colour"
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
    distinct = images.rows[np.unique(images.keys[images.rows], return_index=True)[1]]  # in an order as good as random
    count = min(MOST_KINDS, round(2 * len(distinct) ** 0.5))
    centres = k_means(images.last_layer(distinct[: SAMPLE * count]), count, FEWEST_IF_NAMED)
    parts = np.array_split(images.rows, 1 + len(images.rows) // 10_000)
    return [f"kind {n + 1}" for rows in parts for n in nearest(images.last_layer(rows), centres).tolist()]


def as_text(cell: str, guard: str) -> str:
    """A spreadsheet would take some first letters for a formula. The table's reader passes over the `guard`."""
    return guard + cell if cell.startswith(("=", "+", "-", "@", " ", "\t", "\r")) else cell


def read_photos(root: Path, known: dict[str, list[str]], split: str) -> tuple[Files, Values]:
    """Every picture below a folder, with no class. A new run holds out a val/ that lies beside a train/.

    Only a checkpoint of 0.5.0 has `known` concepts here, since it kept its guesses in place of a table.
    """
    paths, val = walk(root, is_quiet=True), None  # reading the table will count the other files
    with suppress(UserError):  # albums may be called anything
        splits = find_splits(paths)
        val = splits.get("val") if "train" in splits and split == "train" and not known else None
    entries = [Entry(path, split="val" if val and path.startswith(val) else "train") for path in paths]
    return Files(root, entries), from_children(known)


def needs_labels(source: Source, train: Files, concepts: Tree | Values) -> bool:
    """One level of folders is one concept, and a set needs a choice."""
    if source.hierarchy or not isinstance(concepts, Tree):
        return not concepts
    if len(concepts.children) < 2 or 2 * len(train.classes.get("", ())) > len(train.rows()):
        return bool(train.classes)
    if source.dataset == "folder":
        print0(f"The folders in {train.root} are taken for kinds of thing. If they are not, {ANY_FOLDERS}.")
    return False


def folder_kinds(files: Files) -> list[str] | None:
    """Each photo's subfolder, if most lie in one. Copies of a photo get one kind: that of their smallest folder."""
    folders = {name: set(files.digests[rows].tolist()) for name, rows in files.classes.items() if name}
    counts = Counter(chain(*folders.values()))
    kinds: dict[int, str] = {}
    for name in sorted(folders, key=lambda name: -len(folders[name])):
        copies = sum(counts[digest] > 1 for digest in folders[name])
        in_other_folders = len(counts) - len(folders[name]) + copies
        is_whole_library = not kinds and copies > in_other_folders / 2  # the largest, if it is such as All Photos/
        kinds |= dict.fromkeys(folders[name], "" if is_whole_library else name)
    sizes = [size for name, size in Counter(kinds.values()).items() if name and size >= FEWEST_IF_NAMED]
    digests = files.digests[files.rows()].tolist()
    return [kinds.get(x, "") for x in digests] if len(sizes) > 1 and 2 * sum(sizes) > len(set(digests)) else None


def write_guesses(files: Files, frozen: Frozen, cache: Cache, table: Path) -> None:
    if len(files) < FEWEST_PHOTOS:
        raise UserError(f"{files.root} has {len(files)} photo(s), too few to find concepts in: give {FEWEST_PHOTOS}.")
    colour_cache = Colours(cache)
    images = Images(cache.read(files, [*cache.outputs(frozen, latents=False), colour_cache]), frozen, cache)
    of_folders = folder_kinds(images.files)
    kinds = of_folders or on_rank0(lambda: clusters(images))
    colours = [COLOURS[n] for n in colour_cache.shards.read(images.keys[images.rows])]

    writer = csv.writer(text := io.StringIO())
    writer.writerow(["file_name", *ATTRIBUTES, "split"])
    for row, kind, colour in zip(images.rows, kinds, colours, strict=True):
        name, split = spelled(os.fsdecode(files.names[row])), "val" if files.splits[row] == SPLITS["val"] else "train"
        writer.writerow([as_text(name, "./"), as_text(spelled(kind), "'"), colour, split])
    on_rank0(lambda: write_output(table, text.getvalue().encode("utf-8-sig"), "run"))
    origin = "subfolder (--dataset photos ignores those)" if of_folders else "cluster of features"
    print0(f"Wrote {table}: each photo's kind is its {origin}, and its colour is guessed.")


def guess_labels(
    source: Source, files: Files, config: Config, compute: Compute, start: Checkpoint | None, cache: Cache, out: Path
) -> Source:
    """The table to train on. One that lies in `out`, or beside the start of a fine-tune, may have been corrected."""
    tables = [out / "metadata.csv"]
    if start and source.data.resolve() == Path(start.data).resolve():
        tables.append(start.path.with_name("metadata.csv"))
    if table := on_rank0(lambda: next(filter(Path.exists, tables), None)):
        print0(f"Taking {table} as it is. For photos that it lacks, add rows; or move it away, to guess all anew.")
    else:
        copied = start and replace(start, frozen=deepcopy(start.frozen))  # loading takes the weights out of it
        frozen = Frozen(config, compute, copied)
        write_guesses(files, frozen, cache, table := tables[0])
    command = ["python", "train.py", "--dataset", "table", "--data", str(files.root), "--table", str(table)]
    command += ["--attributes", *ATTRIBUTES, "--no-final-score", "--out", f"{out}-corrected"]
    print0(
        "The run ends with no score: on this file, one would only measure agreement with guesses.\n"
        "To correct the labels, edit that file and run this; name any column that you add in --attributes:\n  "
        + (subprocess.list2cmdline if os.name == "nt" else shlex.join)(command)
    )
    return replace(source, dataset="table", table=[table], attributes=ATTRIBUTES)
