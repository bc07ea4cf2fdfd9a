"""Read the four attributes off toy pictures by matching them against every clean one. It scores; it never trains."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toy.autoencoder import to_cells
from toy.make_shapes import CELL, LABELS, draw

NOISE = 0.2  # a pixel may be off by this much, of 1, before it counts against the picture


def edges(cells: Tensor) -> Tensor:
    """The steps between neighbouring pixels of each cell, and from its rim to the black around it."""
    pixels = F.pad(cells.unflatten(1, (3, CELL, CELL)), [1] * 4)
    return torch.cat([pixels.diff(dim=axis).flatten(1) for axis in (2, 3)], dim=1)


def judge(images: Tensor) -> np.ndarray:
    """uint8 pictures (B, 3, 36, 36) -> labels (B, 4). All four are -1 unless the picture is one clean object."""
    labels = torch.tensor([label for label in LABELS if label[2] == 0])  # every object, in the first cell
    clean = torch.from_numpy(np.stack([draw(*label) for label in labels.tolist()]))
    templates = to_cells(clean.permute(0, 3, 1, 2))[:, 0].flatten(1)
    energy = templates.square().sum(1)

    cells, each = to_cells(images.cpu()).flatten(2), torch.arange(len(images))
    position = cells.square().sum(2).argmax(1)
    nearest = torch.cdist(cells[each, position], templates).argmin(1)
    crisp = edges(templates[nearest])
    smeared = (edges(cells[each, position]) * crisp).sum(1) < 0.7 * crisp.square().sum(1)
    cells[each, position] -= templates[nearest]  # leaves what the nearest clean picture does not explain
    faults = (cells.abs() - NOISE).clamp(min=0).square().sum(2)
    misdrawn = faults[each, position] > 0.02 * energy[nearest]
    faint = cells[each, position].square().sum(1) > 0.25 * energy[nearest]
    stray = faults.sum(1) - faults[each, position] > 0.1 * energy.min()

    found = labels[nearest]
    found[:, 2] = position
    found[smeared | misdrawn | faint | stray] = -1
    return found.numpy()
