"""Sec. 4.4, Fig. 8: the context is before/after pairs, and the query gets the same edit.

python experiments/transformations.py --dataset toy
python experiments/transformations.py --dataset folder --data my_edits --model tiny --out runs/edits

It takes the flags of train.py. docs/experiments.md shows the folder layouts.
"""

import json
import random
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from data import Dataset, Episode, read
from eval import Scoring, held_out_images
from experiments.study import averaged
from model import VICIS
from nanovicis.cli import run_script
from nanovicis.datasets.attributes import class_of
from nanovicis.datasets.feature_cache import file_digest
from nanovicis.datasets.folders import walk
from nanovicis.datasets.images import Picture, open_image
from nanovicis.datasets.listing import Entry, Files
from nanovicis.datasets.sources import CheckpointData, Source
from nanovicis.decoder import Prompt
from nanovicis.evaluation.report import Report
from nanovicis.files import UserError, file_errors
from nanovicis.presets import Config
from sample import Sampler
from toy.judge import HELD_OUT, judge
from toy.make_shapes import ATTRIBUTES, LABELS, values_of
from train import MEMORY_ADVICE, Parts, train, training_flags

CLEAN = {"centre": False, "outliers": 0}  # a set is pairs, which neither a median nor a random picture suits
TOY: dict[str, Any] = {"directions": 16, "direction_dim": 32}  # the whole query must pass Eq. 1
TOY |= {"set_width": 64, "set_depth": 2, "adapter_width": 256, "lr": 8e-3, "muon_lr": 0.012}
TOY |= {"max_set_size": 4, "steps": 2000, "sets": 48, "pairs": 10}
Pairs = dict[str, list[tuple[int, int]]]  # edit -> the rows of each (before, after)
SIDES = "before", "after"


# The model.


class PairEmbedding(nn.Module):
    """Wraps the set learner's input layer: each image's tokens learn which pair it is in, and on which side."""

    def __init__(self, embed: nn.Module, config: Config):
        super().__init__()
        self.embed = embed
        self.tokens = (config.encoder_size // 14) ** 2 if config.patch_tokens else 1
        self.pair = nn.Parameter(0.2 * torch.randn(config.max_set_size, 1, 1, config.set_width))
        self.side = nn.Parameter(0.2 * torch.randn(2, 1, config.set_width))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens).unflatten(1, (-1, 2, self.tokens))  # (B, pairs, 2, T, D)
        return (x + self.pair[: x.shape[1]] + self.side).flatten(1, 3)


class Transformations(VICIS):
    def __init__(self, config: Config, networks: Any = None):
        super().__init__(config, networks)
        self.set_learner.embed = PairEmbedding(self.set_learner.get_submodule("embed"), config)


# The episodes: edits drawn on the toy, or a user's folders of before/after pairs.


@dataclass
class Edits:
    pairs: Pairs  # for the context
    asked: Pairs  # for queries and their targets

    def episode(self, rng: random.Random, edit: str, size: int, pairs: int) -> Episode:
        """The context is before, after, before, after, ... It does not show the pairs that are asked for."""
        drawn = rng.sample(self.pairs[edit], min(size + pairs, len(self.pairs[edit])))
        shown = drawn[:-1][:size]
        asked = drawn[len(shown) :] if self.asked is self.pairs else rng.choices(self.asked[edit], k=pairs)
        queries, targets = np.resize(asked, (pairs, 2)).T.tolist()  # too few pairs repeat
        return Episode(edit, np.resize(shown, 2 * size).tolist(), queries, targets)

    def draw(self, rng: random.Random, size: int, pairs: int) -> Episode:
        return self.episode(rng, rng.choice(list(self.pairs)), size, pairs)

    def preview_episodes(self, rng: random.Random, size: int) -> list[tuple[Any, list[int], int]]:
        episodes = [self.draw(rng, 2, 1) for _ in range(6)]
        return [(edit, context, query) for edit, context, (query,), _ in episodes]


def changes(old: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The value that each edit gives a toy picture. A move off the grid is absent."""
    row, column = divmod(old["position"], 3)
    moves = {"up": (row - 1, column), "down": (row + 1, column), "left": (row, column - 1), "right": (row, column + 1)}
    return {
        **{f"recolour {name}": {"colour": name} for name in ATTRIBUTES["colour"]},
        **{f"reshape {name}": {"shape": name} for name in ATTRIBUTES["shape"]},
        **{f"move {way}": {"position": 3 * y + x} for way, (y, x) in moves.items() if {y, x} <= {0, 1, 2}},
        "grow": {"size": old["size"] + 2},
        "shrink": {"size": old["size"] - 2},
    }


def toy_edits(files: Files) -> Edits:
    """Training never sees a held-out picture, on either side of a pair. Only a query may be one."""
    pictures = list(map(values_of, LABELS))
    rows = {str(values): row for row, values in enumerate(pictures)}
    training: Pairs = defaultdict(list)
    held_out: Pairs = defaultdict(list)
    for before, values in enumerate(pictures):
        for edit, change in changes(values).items():
            after = rows.get(str(values | change), before)  # there may be no such size
            if after != before and HELD_OUT[before]:
                held_out[edit].append((before, after))
            elif after != before and not HELD_OUT[after]:
                training[edit].append((before, after))
    return Edits(training, held_out if HELD_OUT[files.rows()[0]] else training)


class PairFiles(Files):
    """Rows 2 i and 2 i + 1 are a pair, and each folder is an edit.

    A folder holds <n>_before and <n>_after files; or, as Relation252k does, a labels.json and pictures whose
    left half is the before and whose right half is the after.
    """

    def __init__(self, root: Path):
        pairs: dict[str, dict[str, str]] = defaultdict(dict)  # by name, the file of each side
        for path in walk(root):
            if (root / path).with_name("labels.json").exists():
                pairs[path] = dict.fromkeys(SIDES, path)
            elif match := re.fullmatch(r"(.*)_(before|after)\.\w+", path, re.I):
                pairs[match[1]][match[2].lower()] = path
            else:
                pairs[path]["before"] = path
        if lone := [path for sides in pairs.values() if len(sides) < 2 for path in sides.values()]:
            raise UserError(f"{root / lone[0]} has no partner: name pairs <n>_before and <n>_after.")
        paths = [sides[side] for sides in pairs.values() for side in SIDES]
        super().__init__(root, [Entry(path, class_of({"edit": path.rpartition("/")[0]}), "train") for path in paths])
        self.parts[:] = [n if sides["before"] == sides["after"] else 0 for sides in pairs.values() for n in (1, 2)]
        self.edits = {json.loads(label)["edit"]: rows for label, rows in self.classes.items()}  # a part keeps them all

    def crop(self, row: int, picture: Image.Image) -> Image.Image:
        half = picture.width // 2
        return picture.crop((row % 2 * half, 0, (row % 2 + 1) * half, picture.height)) if self.parts[row] else picture

    def __getitem__(self, row: int) -> Picture:
        return self.crop(row, open_image(self.path(row))) if self.parts[row] else self.path(row)


def read_edits(source: Source, past: CheckpointData) -> Dataset:
    """Every pair of a folder is trained on."""
    if source.dataset == "toy":
        return read(source, past)
    if source.dataset != "folder":
        raise UserError("Edits come from --dataset toy or folder: choose one of them.")
    files: Any = PairFiles(source.data)
    with file_errors("read a picture in", source.data):
        digests = np.array([file_digest(files.path(row).read_bytes()) for row in range(len(files))])
    is_first = np.isin(np.arange(len(files)), np.unique(digests + files.parts, return_index=True)[1])
    files.digests[~is_first] = digests[~is_first]  # edits may share a picture: the cache finds it by its digest
    files = files.keeping(is_first)
    return Dataset(source, files, files, files.only({}), {"edit": list(files.edits)}, past.seen)


def folder_edits(files: Any) -> Edits:
    """Of the pairs whose two pictures are both among the files, for the edits that have two such."""
    is_kept = np.isin(files.digests, files.digests[files.rows()])
    pairs: Pairs = {}
    for edit, rows in files.edits.items():
        whole = [(row, row + 1) for row in rows[::2].tolist() if is_kept[row] and is_kept[row + 1]]
        if len(whole) > 1:
            pairs[edit] = whole
    if len(pairs) < 2:
        raise UserError(f"{files.root} shows too little: give two or more edits, with two or more pairs of each.")
    return Edits(pairs, pairs)


def edits_of(dataset: Dataset, files: Files, hold_out: str = "") -> Edits:
    return toy_edits(files) if dataset.is_toy else folder_edits(files)


# The score.


def score_edits(sampler: Sampler, dataset: Dataset, scoring: Scoring) -> Report:
    """On the toy, a result is right if all of its attributes are those of the edited query."""
    images = held_out_images(sampler, dataset)
    edits = toy_edits(images.files)
    rng = random.Random(scoring.seed)
    size = min(3, sampler.config.max_set_size)
    scores = defaultdict(list)
    for edit, held_out in edits.asked.items():
        queries, targets = zip(*rng.sample(held_out, 50), strict=True)
        others = rng.choices([other for other in edits.pairs if other != edit], k=50)
        for row, shown in ("all edits", [edit] * 50), ("wrong context", others):
            tokens = images.tokens([edits.episode(rng, name, size, 1).context for name in shown])
            pictures = sampler.draw(Prompt(tokens, images.features(queries)), 4)
            right = (judge(pictures).reshape(50, 4, -1) == np.array(LABELS)[targets, None]).all(2)
            scores[row].extend(100 * right.mean(1))
        scores[f"  {edit.split()[0]}"] += scores["all edits"][-50:]  # by kind of edit
    title = f"{len(edits.pairs)} edits x 50 held-out queries x 4 samples, {size} pairs of context"
    return Report(title, {row: averaged("accuracy", values) for row, values in scores.items()})


def main() -> None:
    flags: dict[str, Any] = {"out": Path("runs/transformations")} | training_flags(__doc__)
    if flags.get("model") == "retrieval" or flags.get("autoencoder") == "pca" or flags.get("hold_out"):
        raise UserError("An edit is drawn, and none is held out: pass --model tiny, B or L, and no --hold-out.")
    has_checkpoint = "init" in flags or (flags["out"].expanduser() / "ckpt.pt").exists()
    if not has_checkpoint:
        flags = CLEAN | (TOY if flags.get("dataset", "toy") == "toy" else {"model": "tiny"}) | flags
    train(parts=Parts(Transformations, read_edits, edits_of, evaluate=score_edits), **flags)


if __name__ == "__main__":
    run_script(main, MEMORY_ADVICE)
