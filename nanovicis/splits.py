"""Which photos train and which are held out. A photo is known by the digest of its bytes, whatever it is called."""

import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovicis.folders import Files, find_splits
from nanovicis.runtime import say

FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context

Photos = dict[str, Tensor]  # class -> the digests of its photos, in order; a checkpoint keeps those it trains on


def record(files: Files) -> Photos:
    return {label: torch.from_numpy(files.digests[rows]) for label, rows in files.classes.items()}


def learned(stored: dict[str, Any]) -> np.ndarray:
    """The digests of all that a checkpoint has trained on, in its own run and in those that it was fine-tuned from."""
    parts = [*(stored.get("photos") or {}).values(), *stored.get("earlier", [])]
    return torch.cat([torch.zeros(0, dtype=torch.int64), *parts]).unique().numpy()


def distinct(files: Files, without: np.ndarray | None = None) -> Files:
    """One row for each different photo of a class, less the digests `without`. Unreadable files stay."""
    allowed = np.ones(len(files), bool) if without is None else ~np.isin(files.digests, without)
    classes = {}
    for label, rows in files.classes.items():
        keep = files.digests[rows] == 0
        keep[np.unique(files.digests[rows], return_index=True)[1]] = True
        classes[label] = rows[keep & allowed[rows]]
    return files.only(classes)


def without_a_fifth(files: Files, seen: np.ndarray) -> Files:
    """The training part of a folder that has no split. Each class holds out the fifth with the lowest digests,
    among the photos that an earlier run has not `seen`."""
    held = []
    unseen = distinct(files, without=np.append(seen, 0))
    for label, rows in distinct(files, without=np.zeros(1, np.int64)).classes.items():
        count = max(0, min(round(len(rows) / 5), len(rows) - FEWEST))
        held += np.sort(files.digests[unseen.classes.get(label, rows[:0])])[:count].tolist()
    return distinct(files, without=np.array(held, np.int64))


def as_recorded(files: Files, photos: Photos) -> Files:
    """The very photos of a run that is resumed, in their order."""
    order, classes = np.argsort(files.digests, kind="stable"), {}
    known = files.digests[order]
    for label, digests in photos.items():
        classes[label] = order[np.searchsorted(known, digests.numpy()).clip(max=len(order) - 1)]
        if lost := int((files.digests[classes[label]] != digests.numpy()).sum()):
            raise ValueError(
                f"{files.root} lacks {lost} of the photos of {label} that the resumed run trains on: "
                "restore them, or go on with --init and another --out."
            )
    return files.only(classes)


def training(files: Files | None, stored: dict[str, Any], root: Path, hold_out: bool) -> Files:
    """What a run trains on. `stored` is the checkpoint that it resumes or fine-tunes, or empty."""
    if files is None:
        raise ValueError(f"{root} has no train folder: give a folder with training images.")
    if "training" in stored:
        return as_recorded(files, stored["photos"])
    if copies := len(files) - len(distinct(files).rows()):
        say(f"Counting {copies} identical file(s) once.")
    return without_a_fifth(files, learned(stored)) if hold_out else distinct(files)


def held_out(files: Files | None, stored: dict[str, Any], root: Path) -> Files:
    """The files that the checkpoint `stored` has not learned from."""
    if files is None:
        raise ValueError(f"{root} has no train or val folder: give the folder of the split to use.")
    if stored["photos"] is None and files.root == find_splits(root).get("train"):
        raise ValueError(f"{stored['path']} may have been trained on {files.root}: add the val folder beside it.")
    unseen = distinct(files, without=learned(stored))
    if not unseen.classes:
        raise ValueError(f"The model was trained on every photo in {files.root}: held-out photos must be new ones.")
    return unseen


def in_tree(files: Files, classes: Collection[str]) -> Files:
    """Held-out photos of a class that the tree lacks could only count as wrong results."""
    known = files.only({label: rows for label, rows in files.classes.items() if label in classes})
    if not known.classes:  # scoring then says what is missing
        return files
    if strays := ", ".join(sorted(set(files.classes) - set(known.classes))):
        say(f"Leaving out held-out classes of {files.root} that are not in the tree: {textwrap.shorten(strays, 300)}")
    return known
