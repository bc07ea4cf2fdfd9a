"""Know a photo again: by the digest of its bytes or, once it was retagged, converted or resized, by a perceptual hash.

That hash is a thumbnail, 10 x 10 in grey and 3 x 3 in colour. It can take two like goods on a plain ground for one, so
only scores and retrieval use it. Training never loses a picture to it.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nanovicis.datasets.folders import Files
from nanovicis.datasets.images import CELLS, GREY

BLOCK = 128  # thumbnails that are looked up at once

# The most by which a near-duplicate differs, of 255.
IN_THE_MEAN = 4
IN_A_TYPICAL_CELL = 5  # the root mean square
IN_ANY_CELL = 12  # less for a picture of low contrast


def near_duplicates(thumbnails: np.ndarray, others: np.ndarray, of_each_other: bool = False) -> np.ndarray:
    """Whether each is the same photo as its nearest among the `others`; or, `of_each_other`, as an earlier one."""
    unknown = np.zeros((1, CELLS), np.uint8)  # so that there always is a nearest
    candidates = np.concatenate([unknown, others, thumbnails] if of_each_other else [unknown, others])
    those = torch.from_numpy(candidates).float() - 128  # small whole numbers, so the product below is exact
    lengths = those.square().sum(1)
    found = []
    for i, these in enumerate((torch.from_numpy(thumbnails).float() - 128).split(BLOCK)):
        distances = torch.addmm(lengths, these, those.T, alpha=-2)
        later = distances[:, 1 + len(others) + i * BLOCK :]  # each itself, and those after it
        later += torch.full_like(later, torch.inf).triu()
        nearest = those[distances.argmin(1)]
        greys = torch.cat([these[:, : GREY**2], nearest[:, : GREY**2]], dim=1)
        limit = (4 + (greys.amax(1) - greys.amin(1)) / 12).clamp(max=IN_ANY_CELL)
        errors = these - nearest
        is_close = (errors.square().mean(1) <= IN_A_TYPICAL_CELL**2) & (errors.mean(1).abs() <= IN_THE_MEAN)
        found.append(is_close & (errors.abs().amax(1) <= limit))
    return torch.cat(found).numpy()


@dataclass(frozen=True)
class Seen:
    """The photos that a model has learned from, in its own run and in those that it was fine-tuned from."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    thumbnails: np.ndarray = field(default_factory=lambda: np.zeros((0, CELLS), np.uint8))  # zeros in an export
    incomplete: bool = False  # it has also learned from photos of which nothing was kept
    hold_out: str = ""  # the concept that all of those runs held out

    def adding(self, files: Files) -> "Seen":
        rows = files.rows()
        digests, first = np.unique(np.concatenate([files.digests[rows], self.digests]), return_index=True)
        thumbnails = np.concatenate([files.thumbnails[rows], self.thumbnails])[first]
        return replace(self, digests=digests, thumbnails=thumbnails)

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
