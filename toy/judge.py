"""Read the attributes off toy pictures by matching them against every clean one. It scores; it never trains."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toy.autoencoder import ground
from toy.make_shapes import CELL, LABELS, draw, values_of

NOISE = 0.2  # a pixel may be off by this much, of 1, before it counts against the picture


@cache
def clean_pictures() -> Tensor:
    """uint8 (labels, 3, H, W), in the order of LABELS."""
    pictures = [np.asarray(draw(**values_of(label))) for label in LABELS]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


@cache
def templates() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The clean pictures from 0 to 1, their squared lengths, their grounds, and their `cell_energies` above those."""
    pixels = clean_pictures() / 255
    return pixels, pixels.square().sum((1, 2, 3)), ground(pixels), cell_energies(pixels - ground(pixels))


def cell_energies(pixels: Tensor) -> Tensor:
    """The sum of squares in each cell (B, cells)."""
    return F.avg_pool2d(pixels.square().sum(1), CELL, divisor_override=1).flatten(1)


def edges(pixels: Tensor) -> Tensor:
    """The steps between neighbouring pixels."""
    framed = F.pad(pixels, [1] * 4)
    return torch.cat([framed.diff(dim=axis).flatten(1) for axis in (2, 3)], dim=1)


def judge(images: Tensor) -> np.ndarray:
    """uint8 pictures (B, 3, H, W) -> labels (B, attributes). A label is all -1 unless its picture is a clean one."""
    if len(images) > 250:  # parts that fit the processor's cache are faster
        return np.concatenate([judge(part) for part in images.split(250)])
    every, lengths, grounds, energies = templates()
    pixels = images / 255
    nearest = (lengths - 2 * pixels.flatten(1) @ every.flatten(1).T).argmin(1)
    clean = every[nearest]
    energy = energies[nearest].sum(1)
    inside = energies[nearest] > 0  # the object's cells

    crisp = edges(clean - grounds[nearest])
    smeared = (edges(pixels - grounds[nearest]) * crisp).sum(1) < 0.7 * crisp.square().sum(1)
    faults = cell_energies(((pixels - clean).abs() - NOISE).clamp(min=0))
    misdrawn = (faults * inside).sum(1) > 0.02 * energy
    faint = (cell_energies(pixels - clean) * inside).sum(1) > 0.25 * energy
    stray = (faults * ~inside).sum(1) > 0.1 * energies.sum(1).min()
    found = np.array([LABELS[row] for row in nearest.tolist()])
    found[(smeared | misdrawn | faint | stray).numpy()] = -1
    return found
