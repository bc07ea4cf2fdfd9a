"""Which photos train and which are held out. Files that have the same bytes or the same look are one photo."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nanovicis.cache import Cache, hashed
from nanovicis.folders import Classes, Files
from nanovicis.looks import CELLS, are_among, first_copy
from nanovicis.networks import Weights

FEWEST = 3  # images of a class that training needs: a query, a target, and one for the context

Digests = dict[str, np.ndarray]  # class -> the digests of its photos, in order


@dataclass(frozen=True)
class Seen:
    """What a model has learned from, in its own run and in those that it was fine-tuned from."""

    photos: Digests = field(default_factory=dict)  # of its own run
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of all, sorted
    looks: np.ndarray = field(default_factory=lambda: np.zeros((0, CELLS), np.uint8))  # of those; zeros if unknown
    unrecorded: bool = False  # it has also learned from photos of which nothing was kept
    fingerprint: str | None = None  # all that format 1 kept; see upgrades.py
    folder: str = ""  # where its own run's photos were
    classes: frozenset[str] = frozenset()  # of its tree

    def adding(self, files: Files) -> "Seen":
        """After a run on these files."""
        rows = files.rows()
        digests, first = np.unique(np.concatenate([files.digests[rows], self.digests]), return_index=True)
        looks = np.concatenate([files.looks[rows], self.looks])[first]
        return replace(self, photos=record(files), digests=digests, looks=looks)

    @property
    def doubt(self) -> str | None:
        """Why its held-out photos may not be new to it, if they may not."""
        if self.unrecorded:
            return "The checkpoint cannot tell all the photos that it was trained on, so some of these may be such."
        if unknown := int((~self.looks.any(1)).sum()):
            return (
                f"The checkpoint knows {unknown} of its training photos only by their bytes, and those files were not "
                "found: it cannot tell whether some of these photos are copies of them."
            )
        return None


def record(files: Files) -> Digests:
    return {label: files.digests[rows] for label, rows in files.classes.items()}


def distinct(files: Files, groups: Classes, cache: Cache) -> Files:
    """Of the copies of a photo within a group, only the largest."""

    def compute() -> Weights:
        kept = []
        for rows in groups.values():
            rows = rows[np.lexsort((files.digests[rows], -files.pixels[rows].astype(np.int64)))]
            kept.append(rows[first_copy(files.looks[rows], files.looks[rows]) == np.arange(len(rows))])
        return {"rows": torch.from_numpy(np.concatenate(kept))}

    name = hashed(files.keys().tobytes(), *(rows.tobytes() for rows in groups.values()))
    return files.keeping(cache.remembered(f"distinct-{name}", compute)["rows"].numpy())


def unseen(files: Files, seen: Seen, cache: Cache) -> Files:
    """The files that are no photo that was seen, and no copy of one."""
    rows = files.rows()
    rows = rows[~np.isin(files.digests[rows], seen.digests)]
    known = seen.looks.any(1)

    def compute() -> Weights:
        return {"copies": torch.from_numpy(are_among(files.looks[rows], seen.looks[known]))}

    name = hashed(files.keys()[rows].tobytes(), seen.digests[known].tobytes())
    return files.keeping(rows[~cache.remembered(f"unseen-{name}", compute)["copies"].numpy()])


def without_a_fifth(files: Files, groups: Classes, candidates: np.ndarray) -> Files:
    """The training part of a folder that has no split. Each group holds out the `candidates` of the lowest digests."""
    is_candidate = np.zeros(len(files), bool)
    is_candidate[candidates] = True
    held = []
    for rows in groups.values():
        count = max(0, min(round(len(rows) / 5), len(rows) - FEWEST))
        held.append(np.sort(files.digests[rows[is_candidate[rows]]])[:count])
    rows = files.rows()
    return files.keeping(rows[~np.isin(files.digests[rows], np.concatenate(held))])


def as_recorded(files: Files, photos: Digests) -> Files:
    """The very photos of a run that is resumed, in their order and their classes of then."""
    order = files.digests.argsort(kind="stable")
    known = files.digests[order]
    classes = {}
    for label, digests in photos.items():
        classes[label] = order[known.searchsorted(digests).clip(max=len(order) - 1)]
        if lost := int((files.digests[classes[label]] != digests).sum()):
            raise ValueError(
                f"{files.root} lacks {lost} of the photos of {label} that the resumed run trains on: "
                "restore them, or go on with --init and another --out."
            )
    return files.only(classes)


def differences(files: Files, *then: Digests) -> list[str]:
    """How a folder differs from the records that a run made of it, in words."""
    nothing = np.zeros(0, np.int64)
    everything = np.unique(np.concatenate([nothing, *(digests for one in then for digests in one.values())]))
    new, moved = Counter[str](), Counter[str]()
    for label, digests in record(files).items():
        strangers = np.setdiff1d(digests, np.concatenate([one.get(label, nothing) for one in then]))
        elsewhere = int(np.isin(strangers, everything).sum()) if len(strangers) else 0
        moved[label] = elsewhere
        new[label] = len(strangers) - elsewhere

    def told(counts: Counter[str], what: str) -> list[str]:
        known = {label for one in then for label in one}
        places = [label if label in known else f"{label} (a new class)" for label, _ in (+counts).most_common(3)]
        more = " and elsewhere" if len(+counts) > 3 else ""
        return [f"{counts.total()} {what} {', '.join(places)}{more}"] if places else []

    return told(new, "new photo(s) in") + told(moved, "photo(s) moved to")
