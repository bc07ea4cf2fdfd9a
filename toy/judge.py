"""The toy as a dataset, and a judge that reads a picture's attributes by matching it to every clean one."""

import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.attributes import as_children, class_of
from nanovicis.datasets.images import open_image, save_picture, sheet, to_pil
from nanovicis.datasets.listing import Entry, Files
from nanovicis.evaluation.judges import Judge
from nanovicis.files import UserError
from nanovicis.networks.base import to_bytes
from nanovicis.networks.frozen import Frozen
from nanovicis.networks.toy_vae import ground, moved
from toy.make_shapes import ATTRIBUTES, CELL, LABELS, Label, draw, filename, values_of

VALUES = {name: list(map(str, values)) for name, values in ATTRIBUTES.items()}
STEPS_FACTOR = 3.5 ** max(0, len(ATTRIBUTES) - 4)  # on the preset's: a fifth attribute makes 25 concepts of 14
NOISE = 0.2  # a pixel may be off by this much, of 1, before it counts against the picture


def is_held_out(label: Label) -> bool:
    """A fixed tenth of the pictures, spread over every attribute, that no training ever sees."""
    evenly = any(len(values) == 10 for values in ATTRIBUTES.values())  # otherwise, few sums end in zero
    return (sum(label) if evenly else zlib.crc32(repr(label).encode())) % 10 == 0


HELD_OUT = np.array([is_held_out(label) for label in LABELS])


def list_toy(root: Path, known: dict[str, list[str]]) -> Files:
    """Its rows are the LABELS. A trained model has its `known` concepts."""
    if known and known != as_children(VALUES):
        raise UserError("The checkpoint was not trained on the attributes of toy/make_shapes.py: train anew.")
    entries = []
    for row, label in enumerate(LABELS):
        if not (path := root / filename(label)).is_file():
            raise UserError(f"{path} is missing: run toy/make_shapes.py, or for photos pass --dataset photos.")
        if row % 11 == 0 and open_image(path).tobytes() != draw(**values_of(label)).tobytes():  # a spot check
            raise UserError(f"{path} is not what toy/make_shapes.py draws now: run that again.")
        values = {name: str(value) for name, value in values_of(label).items()}
        entries.append(Entry(path.name, class_of(values), "val" if HELD_OUT[row] else "train"))
    return Files(root, entries)


@cache
def clean_pictures() -> Tensor:
    """uint8 (labels, 3, H, W), in the order of LABELS."""
    pictures = [np.asarray(draw(**values_of(label))) for label in LABELS]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


@cache
def templates() -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The clean pictures from 0 to 1, their squared lengths, their grounds, the few numbers by which they differ from
    those, and the `cell_energies` of that difference."""
    pixels = clean_pictures() / 255
    objects = pixels - (grounds := ground(pixels))
    return pixels, pixels.square().sum((1, 2, 3)), grounds, objects.flatten(1).to_sparse(), cell_energies(objects)


def sparse_product(sparse: Tensor, dense: Tensor) -> Tensor:
    """`sparse @ dense`, several times faster."""
    rows, columns = sparse.indices()
    starts = torch.searchsorted(rows, torch.arange(len(sparse)))
    return F.embedding_bag(columns, dense.contiguous(), starts, mode="sum", per_sample_weights=sparse.values())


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
    every, lengths, grounds, objects, energies = templates()
    pixels = images / 255
    products = sparse_product(objects, pixels.flatten(1).T).T + pixels.sum((2, 3)) @ grounds.flatten(1).T
    nearest = (lengths - 2 * products).min(1).indices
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


def toy_judge(image_size: int) -> Judge:
    if image_size != 3 * CELL:
        raise UserError(f"The toy's judge needs drawn pictures of --image-size {3 * CELL}.")
    return Judge("the nearest clean picture", judge)


def moved_pictures(rows: list[int], seed: int) -> Tensor:
    """Queries off the grid: each is moved by up to two pixels."""
    return to_bytes(moved(clean_pictures()[rows] / 255, torch.Generator().manual_seed(seed)))


def check_autoencoder(frozen: Frozen, path: Path) -> str:
    """No sample can be better than this first stage."""
    pictures = clean_pictures()[HELD_OUT]
    restored = frozen.decode(frozen.autoencoder.encode(pictures.to(frozen.device)))
    right = (judge(restored) == np.array(LABELS)[HELD_OUT]).all(1)
    some = slice(None, None, math.ceil(len(pictures) / 12))
    rows = [("held out", [to_pil(pictures[some])]), ("restored", [to_pil(restored[some])])]
    save_picture(sheet(["the autoencoder alone"], rows), path, "run")
    return f"The autoencoder restores {right.mean():.1%} of the held-out pictures: see {path}"
