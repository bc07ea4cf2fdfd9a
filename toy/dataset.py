"""The toy as a dataset: what `Photos` in data.py is for photos."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from nanovicis.cache import identified
from nanovicis.checkpoint import Stored
from nanovicis.folders import Files
from nanovicis.hierarchy import Tree
from nanovicis.images import open_image, sheet, to_pil
from nanovicis.outputs import save_picture
from nanovicis.report import Report
from nanovicis.runtime import on_first_rank, say
from toy.episodes import ToyEpisodes, is_held_out
from toy.judge import clean_pictures, judge
from toy.make_shapes import ATTRIBUTES, LABELS, draw, filename, values_of
from toy.score import score_toy


class Toy:
    preset = "toy"
    advice = "draw the toy first, with toy/make_shapes.py"

    def __init__(self, root: Path, cache: str | Path, stored: Stored, tree_file: Path | None = None):
        self.root, self.stored = root, stored
        if tree_file:
            raise ValueError(f"The toy's concepts are its attributes: leave out {tree_file}, or pass --dataset folder.")
        if stored.get("tree") and stored["tree"] != self.trainable().children:
            raise ValueError(f"{stored['path']} was not trained on the attributes of toy/make_shapes.py: train anew.")
        self.all = identified(on_first_rank(self.listing), cache)

    def listing(self) -> Files:
        """In the order of LABELS, so that a row is a place there."""
        for row, label in enumerate(LABELS):
            if not (path := self.root / filename(label)).is_file():
                raise ValueError(f"{path} is missing: run toy/make_shapes.py, or for photos pass --dataset folder.")
            if row % 11 == 0 and open_image(path).tobytes() != draw(**values_of(label)).tobytes():  # a spot check
                raise ValueError(f"{path} is not what toy/make_shapes.py draws now: run that again.")
        return Files(self.root, [(filename(label), "val" if is_held_out(label) else "train") for label in LABELS])

    def files(self, split: str) -> Files:
        return self.all.only({"": self.all.classes[split]})

    def trainable(self, files: Files | None = None) -> Tree:
        """Each attribute is a concept, over its values."""
        return Tree({name: [f"{name} {value}" for value in values] for name, values in ATTRIBUTES.items()})

    def episodes(self, images: Any) -> ToyEpisodes:
        if images.table.complaints:
            raise ValueError(f"The toy needs every picture in {self.root}: draw it again with toy/make_shapes.py.")
        return ToyEpisodes(images.rows.tolist())

    def judges(self, frozen: Any) -> bool:
        return not frozen.retrieves and frozen.config.image_size == clean_pictures().shape[-1]

    def report_fit(self, held_out: Any, out: Path) -> None:
        """No sample can be better than this first stage."""
        if not self.judges(frozen := held_out.frozen):
            return
        pictures = clean_pictures()[held_out.rows.tolist()]
        restored = frozen.autoencoder.decode(frozen.autoencoder.encode(pictures.to(frozen.device))).cpu()
        right = (judge(restored) == np.array(LABELS)[held_out.rows]).all(1)
        some = slice(None, None, math.ceil(len(pictures) / 12))
        rows = [("held out", [to_pil(pictures[some])]), ("restored", [to_pil(restored[some])])]
        save_picture(sheet(["the autoencoder alone"], rows), out / "restored.png")
        say(f"The autoencoder restores {right.mean():.1%} of the held-out pictures: see {out / 'restored.png'}")

    def score(self, sampler: Any, images: Any, args: argparse.Namespace) -> Report:
        if args.noise or args.context_data or args.query_data or args.subtree or args.episodes:
            raise ValueError(f"{args.ckpt} was trained on the toy: leave out the flags that serve photos.")
        if not self.judges(sampler.frozen):
            raise ValueError(f"The toy's judge needs drawn pictures of --image-size {clean_pictures().shape[-1]}.")
        return score_toy(sampler, images, args, by_size=args.ckpt is not None)
