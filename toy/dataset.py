"""The toy as a dataset: a table of attributes, whose rows are the LABELS of make_shapes.py."""

import math
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanovicis.attributes import Attributes
from nanovicis.datasets import Dataset
from nanovicis.folders import Files
from nanovicis.frozen import Images
from nanovicis.images import open_image, sheet, to_pil
from nanovicis.networks import to_bytes
from nanovicis.outputs import save_picture
from nanovicis.report import Scores
from nanovicis.runtime import say
from nanovicis.splits import Seen
from toy.autoencoder import moved
from toy.judge import clean_pictures, judge
from toy.make_shapes import ATTRIBUTES, LABELS, Label, draw, filename, values_of

PAPER_ATTRIBUTES = {"shape": 5, "size": 7, "position": 9, "colour": 10}
PAPER = {"one concept": {"accuracy": 90.96, "entropy": 1.88}, "two concepts": {"accuracy": 90.57, "entropy": 1.77}}


def is_held_out(label: Label) -> bool:
    """A fixed tenth of the pictures, spread over every attribute, that no training ever sees."""
    evenly = any(len(values) == 10 for values in ATTRIBUTES.values())  # otherwise, few sums end in zero
    return (sum(label) if evenly else zlib.crc32(repr(label).encode())) % 10 == 0


HELD_OUT = np.array([is_held_out(label) for label in LABELS])


def toy_table(queries: np.ndarray) -> Attributes:
    """Contexts and targets are training pictures, whatever the `queries` are."""
    values = {name: list(map(str, values)) for name, values in ATTRIBUTES.items()}
    return Attributes(values, np.array(LABELS), np.flatnonzero(~HELD_OUT), queries)


class ToyFiles(Files):
    def needed(self) -> np.ndarray:
        return np.arange(len(self))


class Toy(Dataset):
    preset = "toy"
    advice = "draw the toy first, with toy/make_shapes.py"

    def listing(self, split: str) -> Files | None:
        if split == "val":
            return None
        if self.known and self.known != toy_table(HELD_OUT[:0]).children:
            raise ValueError("The checkpoint was not trained on the attributes of toy/make_shapes.py: train anew.")
        for row, label in enumerate(LABELS):
            if not (path := self.root / filename(label)).is_file():
                raise ValueError(f"{path} is missing: run toy/make_shapes.py, or for photos pass --dataset folder.")
            if row % 11 == 0 and open_image(path).tobytes() != draw(**values_of(label)).tobytes():  # a spot check
                raise ValueError(f"{path} is not what toy/make_shapes.py draws now: run that again.")
        return ToyFiles(self.root, [(filename(label), "") for label in LABELS])

    @cached_property
    def seen(self) -> Seen:
        """A rule says which pictures are held out, so an older checkpoint's record is not missed."""
        return self.recorded if self.recorded.looks.any() else Seen()

    def part(self, rows: np.ndarray) -> Files:
        files = self.read("train")
        if len(files.rows()) < len(LABELS):
            raise ValueError(f"The toy needs every picture in {self.root}: draw it again with toy/make_shapes.py.")
        return files.keeping(np.flatnonzero(rows))

    def training(self) -> Files:
        return self.part(~HELD_OUT)

    def resumed(self) -> Files:
        return self.training()

    def unseen(self) -> Files:
        return self.part(HELD_OUT)

    def concepts(self, files: Files) -> Attributes:
        return toy_table(files.rows())

    def steps_needed(self, usual: int) -> int:
        """A fifth attribute makes 25 concepts of 14, and the set learner needs as much longer to tell them apart."""
        return round(usual * 1.75 ** max(0, len(ATTRIBUTES) - len(PAPER_ATTRIBUTES)))

    @property
    def paper(self) -> dict[str, Scores]:
        """Tab. A, for sets of 5, if these are the paper's attributes."""
        return PAPER if {name: len(values) for name, values in ATTRIBUTES.items()} == PAPER_ATTRIBUTES else {}

    def check_size(self, size: int) -> None:
        if size != clean_pictures().shape[-1]:
            raise ValueError(f"The toy's judge needs drawn pictures of --image-size {clean_pictures().shape[-1]}.")

    def off_the_grid(self, rows: list[int], seed: int) -> Tensor:
        """Those pictures, each moved by up to two pixels."""
        return to_bytes(moved(clean_pictures()[rows] / 255, torch.Generator().manual_seed(seed)))

    def report_fit(self, held_out: Images, out: Path) -> None:
        """No sample can be better than this first stage."""
        frozen, pictures = held_out.frozen, clean_pictures()[held_out.rows.tolist()]
        if frozen.retrieves or frozen.config.image_size != pictures.shape[-1]:
            return
        restored = frozen.decode(frozen.latents(pictures))
        right = (judge(restored) == np.array(LABELS)[held_out.rows]).all(1)
        some = slice(None, None, math.ceil(len(pictures) / 12))
        rows = [("held out", [to_pil(pictures[some])]), ("restored", [to_pil(restored[some])])]
        save_picture(sheet(["the autoencoder alone"], rows), out / "restored.png")
        say(f"The autoencoder restores {right.mean():.1%} of the held-out pictures: see {out / 'restored.png'}")
