"""Which toy pictures are held out, and a judge that reads a picture's attributes by matching it to every clean one."""

import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.attributes import Attributes
from nanovicis.datasets.images import save_picture, sheet, to_pil
from nanovicis.networks.frozen import Frozen
from nanovicis.networks.toy_vae import ground
from toy.make_shapes import ATTRIBUTES, CELL, LABELS, Label, draw, values_of

NOISE = 0.2  # a pixel may be off by this much, of 1, before it counts against the picture


def is_held_out(label: Label) -> bool:
    """A fixed tenth of the pictures, spread over every attribute, that no training ever sees."""
    evenly = any(len(values) == 10 for values in ATTRIBUTES.values())  # otherwise, few sums end in zero
    return (sum(label) if evenly else zlib.crc32(repr(label).encode())) % 10 == 0


HELD_OUT = np.array([is_held_out(label) for label in LABELS])


def toy_table(queries: np.ndarray) -> Attributes:
    """Contexts and targets are training pictures, whatever the `queries` are."""
    values = {name: list(map(str, values)) for name, values in ATTRIBUTES.items()}
    return Attributes(values, np.array(LABELS), np.flatnonzero(~HELD_OUT), queries)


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


def check_autoencoder(frozen: Frozen, path: Path) -> str:
    """No sample can be better than this first stage."""
    pictures = clean_pictures()[HELD_OUT]
    restored = frozen.decode(frozen.autoencoder.encode(pictures.to(frozen.device)))
    right = (judge(restored) == np.array(LABELS)[HELD_OUT]).all(1)
    some = slice(None, None, math.ceil(len(pictures) / 12))
    rows = [("held out", [to_pil(pictures[some])]), ("restored", [to_pil(restored[some])])]
    save_picture(sheet(["the autoencoder alone"], rows), path, "run")
    return f"The autoencoder restores {right.mean():.1%} of the held-out pictures: see {path}"
