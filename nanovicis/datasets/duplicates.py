"""Know a photo again: by the digest of its bytes or, once it was retagged, converted or resized, by a perceptual hash.

That hash is a thumbnail, 10 x 10 in grey and 3 x 3 in colour. It can take two like goods on a plain ground for one, so
only scores and retrieval use it. Training never loses a picture to it.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nanovicis.datasets.images import CELLS, GREY
from nanovicis.datasets.listing import Files
from nanovicis.distributed import leave_out, map_chunks, print0
from nanovicis.files import UserError

BLOCK = 128  # thumbnails that are looked up at once

# The most by which a near-duplicate differs, of 255.
IN_THE_MEAN = 4
IN_A_TYPICAL_CELL = 5  # the root mean square
IN_ANY_CELL = 12  # less for a picture of low contrast


def distinct(files: Files) -> Files:
    """Files of the same bytes are one picture of their class and split."""
    keys, count = files.keys + files.splits, len(files.rows())
    files = files.only({label: rows[np.sort(np.unique(keys[rows], True)[1])] for label, rows in files.classes.items()})
    if equal := count - len(files.rows()):
        print0(f"{equal} file(s) have the same bytes as another, and count once.")
    return files


def undisputed(files: Files) -> Files:
    """Without the pictures to which a table gives different values."""
    disputed = in_several_classes(files)
    leave_out([files.path(row) for row in disputed], "row(s) that give one picture different values")
    return files.keeping(np.setdiff1d(files.rows(), disputed))


def in_several_classes(files: Files) -> np.ndarray:
    """The rows of the pictures that are in more than one class, among `distinct` ones."""
    rows = files.rows()
    _, places, counts = np.unique((files.keys + files.splits)[rows], return_inverse=True, return_counts=True)
    return rows[counts[places] > 1]


def refuse_overlapping_folders(files: Files) -> None:
    if len(shared := in_several_classes(files)) > 10 + len(files.rows()) / 10:
        one, other, *_ = map(files.path, shared[files.keys[shared] == files.keys[shared[0]]])
        raise UserError(
            f"{len(shared)} photos lie in several folders, such as {one} and {other}, so these are no tree: pass "
            "--dataset photos, which ignores folders, or write them as the columns of a CSV, for --dataset table."
        )


def are_alike(these: Tensor, those: Tensor) -> Tensor:
    """Whether thumbnails (..., CELLS) are of the same photo, pair by pair."""
    these, those = torch.broadcast_tensors(these.float(), those.float())
    greys = torch.cat([these[..., : GREY**2], those[..., : GREY**2]], dim=-1)
    limit = (4 + (greys.amax(-1) - greys.amin(-1)) / 12).clamp(max=IN_ANY_CELL)
    errors = these - those
    is_close = (errors.square().mean(-1) <= IN_A_TYPICAL_CELL**2) & (errors.mean(-1).abs() <= IN_THE_MEAN)
    return is_close & (errors.abs().amax(-1) <= limit)


def near_duplicates(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each is the same photo as its nearest among the `others` and the earlier ones. All ranks share the work.

    Near-duplicates are about equally bright, so a block of them meets only the candidates that are.
    """
    candidates = torch.from_numpy(np.concatenate([others, thumbnails]))
    brightness, order = (candidates.sum(1, dtype=torch.int32) / CELLS).sort(stable=True)
    those = candidates[order].float() - 128  # small whole numbers, so the product below is exact
    lengths = those.square().sum(1)

    def search(block: list[int]) -> list[bool]:
        limits = brightness[[block[0], block[-1]]] + torch.tensor([-1, 1]) * (IN_A_TYPICAL_CELL + 0.1)
        near = slice(*torch.searchsorted(brightness, limits).tolist())
        distances = torch.addmm(lengths[near], those[block], those[near].T, alpha=-2)
        nearest = distances.masked_fill_(order[near] >= order[block, None], torch.inf).min(1)
        return (nearest.values.isfinite() & are_alike(those[block], those[near][nearest.indices])).tolist()

    asked = torch.where(order >= len(others))[0]
    found = map_chunks(search, asked.tolist(), BLOCK, "looking for near-duplicates")
    return np.array(found, bool)[order[asked].argsort().numpy()]


@dataclass(frozen=True)
class TrainedOn:
    """The photos that a model has learned from, in its own run and in those that it was fine-tuned from."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    thumbnails: np.ndarray = field(default_factory=lambda: np.zeros((0, CELLS), np.uint8))  # zeros in an export
    incomplete: bool = False  # it has also learned from photos of which nothing was kept
    hold_out: str = ""  # the concept that all of those runs held out

    def adding(self, files: Files, hold_out: str | None = None) -> "TrainedOn":
        """After a run on these files, which holds this concept out."""
        rows = files.rows()
        if hold_out not in (None, self.hold_out):
            is_first = not (len(self.digests) or self.incomplete)
            return replace(self, hold_out=hold_out if is_first else "").adding(files)
        digests, first = np.unique(np.concatenate([files.digests[rows], self.digests]), return_index=True)
        thumbnails = np.concatenate([files.thumbnails[rows], self.thumbnails])[first]
        return replace(self, digests=digests, thumbnails=thumbnails)

    def covers(self, files: Files) -> np.ndarray:
        """For each row, whether it has seen that photo, or another of the same item."""
        return np.isin(files.items, files.items[np.isin(files.digests, self.digests)])

    def unseen(self, files: Files) -> Files:
        return files.keeping(~self.covers(files))

    def state_dict(self) -> dict[str, object]:
        return vars(self) | {"digests": torch.from_numpy(self.digests), "thumbnails": torch.from_numpy(self.thumbnails)}

    @property
    def without_thumbnail(self) -> int:
        return int((~self.thumbnails.any(1)).sum())

    def doubts(self) -> list[str]:
        """Why its held-out photos may not be new to it."""
        if self.incomplete:
            return ["The checkpoint cannot tell all the photos that it was trained on, so some of these may be such."]
        if self.without_thumbnail:
            return [
                f"The checkpoint knows {self.without_thumbnail} of its training photos only by their bytes, and those "
                "files were not found: it cannot tell whether some of these photos are retagged or resized copies."
            ]
        return []


def without_near_duplicates(files: Files, seen: TrainedOn) -> Files:
    """Of the photos that were seen, or of each other."""
    rows = files.rows()
    rows = rows[files.digests[rows].argsort(kind="stable")]  # so that names do not decide which of two stays
    copies = near_duplicates(files.thumbnails[rows], seen.thumbnails)
    leave_out([files.path(row) for row in rows[copies]], "near-duplicate(s) of other photos from the score")
    return files.keeping(rows[~copies])
