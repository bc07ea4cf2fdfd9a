"""Read the four attributes off toy pictures by matching them against every clean one. It scores; it never trains."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toy.autoencoder import to_cells
from toy.make_shapes import ATTRIBUTES, LABELS, draw

NOISE = 0.2  # a pixel may be off by this much, of 1, before it counts against the picture


@cache
def clean_pictures() -> Tensor:
    """(shape, size, position, colour, 3, 36, 36)"""
    pictures = torch.from_numpy(np.stack([draw(*label) for label in LABELS])).permute(0, 3, 1, 2)
    return pictures.unflatten(0, list(ATTRIBUTES.values()))


def edges(images: Tensor) -> Tensor:
    """The steps between neighbouring pixels."""
    framed = F.pad(images / 255, [1] * 4)
    return torch.cat([framed.diff(dim=axis).flatten(1) for axis in (2, 3)], dim=1)


def judge(images: Tensor) -> np.ndarray:
    """uint8 pictures (B, 3, 36, 36) -> labels (B, 4). All four are -1 unless the picture is one clean object."""
    labels = torch.tensor([label for label in LABELS if label[2] == 0])  # every object, in the first cell
    objects = to_cells(clean_pictures()[labels.unbind(1)])[:, 0].flatten(1)
    cells, each = to_cells(images).flatten(2), torch.arange(len(images))
    position = cells.square().sum(2).argmax(1)
    nearest = torch.cdist(cells[each, position], objects).argmin(1)
    found, energy = labels[nearest], objects.square().sum(1)
    found[:, 2] = position

    crisp = edges(clean_pictures()[found.unbind(1)])
    smeared = (edges(images) * crisp).sum(1) < 0.7 * crisp.square().sum(1)
    cells[each, position] -= objects[nearest]  # leaves what the nearest clean picture does not explain
    faults = (cells.abs() - NOISE).clamp(min=0).square().sum(2)
    misdrawn = faults[each, position] > 0.02 * energy[nearest]
    faint = cells[each, position].square().sum(1) > 0.25 * energy[nearest]
    stray = faults.sum(1) - faults[each, position] > 0.1 * energy.min()
    found[smeared | misdrawn | faint | stray] = -1
    return found.numpy()
