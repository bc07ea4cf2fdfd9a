"""Know a photo again after it was retagged, converted or resized.

Its look is the whole picture at 10 x 10 in grey and 3 x 3 in colour. A copy's look is close in every cell, while
two different photos, even of like goods on a plain ground, differ clearly somewhere.
"""

import numpy as np
import torch
from PIL import Image

GREY, COLOUR = 10, 3  # cells a side
CELLS = GREY**2 + 2 * COLOUR**2
BLOCK = 256  # looks that are compared at once, with 16 times as many others

# The most by which a copy differs, of 255.
IN_THE_MEAN = 4
IN_A_TYPICAL_CELL = 5  # the root mean square
IN_ANY_CELL = 12  # less for a picture of low contrast


def look(picture: Image.Image) -> np.ndarray:
    """uint8 (CELLS,). No picture's is all zeros, so that can stand for an unknown one."""
    grey = picture.convert("L").resize((GREY, GREY), Image.Resampling.BILINEAR)
    colour = picture.resize((COLOUR, COLOUR), Image.Resampling.BILINEAR).convert("YCbCr")
    return np.concatenate([np.asarray(grey).ravel(), np.asarray(colour)[..., 1:].ravel()])


def alike(these: torch.Tensor, those: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The places of all pairs that are one photo."""
    these, those = these.float() - 128, those.float() - 128  # small whole numbers, so the product below is exact
    squares = torch.addmm(those.square().sum(1), these, those.T, alpha=-2)
    i, j = torch.where(squares <= CELLS * IN_A_TYPICAL_CELL**2 - these.square().sum(1, keepdim=True))
    greys = torch.cat([these[i, : GREY**2], those[j, : GREY**2]], dim=1)
    limit = (4 + (greys.amax(1) - greys.amin(1)) / 12).clamp(max=IN_ANY_CELL)
    differences = these[i] - those[j]
    same = (differences.abs().amax(1) <= limit) & (differences.mean(1).abs() <= IN_THE_MEAN)
    return i[same].numpy(), j[same].numpy()


def first_copy(looks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each look, the first place among the `others` of the same photo; or len(others), if it has none.

    Both are sorted by brightness, so that a look meets only those of about its own.
    """
    found = np.full(len(looks), len(others))
    means, their_means = looks.mean(1), others.mean(1)
    order, their_order = means.argsort(), their_means.argsort()
    their_means = their_means[their_order]
    for start in range(0, len(looks), BLOCK):
        rows = order[start : start + BLOCK]
        low = np.searchsorted(their_means, means[rows[0]] - IN_THE_MEAN)
        high = np.searchsorted(their_means, means[rows[-1]] + IN_THE_MEAN, side="right")
        for their_start in range(low, high, 16 * BLOCK):
            their_rows = their_order[their_start : min(high, their_start + 16 * BLOCK)]
            i, j = alike(torch.from_numpy(looks[rows]), torch.from_numpy(others[their_rows]))
            np.minimum.at(found, rows[i], their_rows[j])
    return found


def are_among(looks: np.ndarray, others: np.ndarray) -> np.ndarray:
    return first_copy(looks, others) < len(others)
