"""What the experiments that look into a trained model share: the model, held-out pictures, and their labels."""

import argparse
import io
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data import Images, TreeEpisodes
from eval import open_model
from model import VICIS
from nanovicis.checkpoint import load
from nanovicis.flags import add_data_flags, model_flags
from nanovicis.hierarchy import imagenet_classes
from nanovicis.outputs import refuse_overwriting, save_picture
from nanovicis.report import Report, Scores
from sample import Gallery, Sampler
from toy.dataset import Toy
from toy.make_shapes import ATTRIBUTES, LABELS


def study_flags(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = model_flags(description)
    add_data_flags(parser)
    parser.add_argument("--out", type=Path, help=f"the file to write (default: {out} beside the checkpoint)")
    parser.set_defaults(name=out)
    return parser


class Study:
    """`values[concept][instantiation]` are the rows of held-out pictures, for the toy and for photos alike."""

    def __init__(self, args: argparse.Namespace, needs_data: bool = True):
        beside = args.ckpt.parent if args.ckpt.is_file() else Path("runs/released")
        self.out: Path = args.out or beside / args.name
        if self.out.suffix != Path(args.name).suffix:
            raise ValueError(f"{self.out} is the wrong kind of file: end --out in {Path(args.name).suffix}.")
        refuse_overwriting(args.out, self.out.with_suffix(".json"))
        self.rng = random.Random(args.seed)
        if not needs_data:
            self.sampler = Sampler.of(load(args.ckpt), VICIS, args.device, args.cache, commonality=args.commonality)
            return
        self.sampler, self.dataset, self.images = open_model(args)
        self.sampler.gallery = Gallery(self.images) if self.sampler.frozen.retrieves else None

        self.toy = self.dataset.episodes(self.images) if isinstance(self.dataset, Toy) else None
        self.values: dict[str, dict[str, list[int]]] = {}
        if self.toy:
            for row in self.toy.queries:
                for concept, value in zip(ATTRIBUTES, LABELS[row], strict=True):
                    self.values.setdefault(concept, {}).setdefault(str(value), []).append(row)
        else:
            self.tree = self.dataset.tree(self.images.classes).restrict(self.images.classes)
            self.sets = TreeEpisodes(self.tree, self.images.classes, spare=0)
            for concept, children in self.tree.children.items():
                self.values[concept] = {child: self.below(child) for child in children}
        if not self.values:
            raise ValueError(f"The held-out photos of {self.images.files.root} show no concept: add photos.")

    def below(self, node: str) -> list[int]:
        """The held-out photos of a concept or a class."""
        if node not in self.tree.leaves:
            raise ValueError(f"{node} is not in the tree: choose from {', '.join(self.tree.children)}.")
        return [int(row) for leaf in self.tree.leaves[node] for row in self.images.classes[leaf]]

    def context(self, concept: str, size: int = 5) -> list[int]:
        if concept not in self.values:
            raise ValueError(f"{concept} is no concept: choose from {', '.join(self.values)}.")
        if self.toy:
            return self.toy.context(self.rng, (list(ATTRIBUTES).index(concept),), size)
        return self.sets.context(self.rng, concept, size)

    def paths(self, rows: list[int]) -> list[Path]:
        return [self.images.files[row] for row in rows]

    @torch.no_grad()
    def directions(self, context: list[int], images: Images | None = None) -> Tensor:
        """What the set learner makes of these rows (K, D)."""
        return self.sampler.model.directions((images or self.images).tokens([context]))[0].cpu()

    @torch.no_grad()
    def embed(self, features: Tensor) -> Tensor:
        """Features after the learned query map (rows, D)."""
        return self.sampler.model.query_map(features.to(self.sampler.frozen.device)).cpu()

    def save_figure(self, figure: Any, **options: Any) -> None:
        figure.savefig(buffer := io.BytesIO(), format="png", **options)
        save_picture(Image.open(buffer), self.out)

    def finish(self, report: Report) -> None:
        print(report)
        report.save(self.out.with_suffix(".json"))
        print(f"Wrote {self.out}")


def principal_axes(points: Tensor, count: int) -> Tensor:
    """The unit directions (count, D) of most variance; n points have no more than n - 1."""
    return torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[: min(count, len(points) - 1)]


def averaged(key: str, values: list[float]) -> Scores:
    """The mean of independent episodes, with the half-width of its 95% interval."""
    return {key: float(np.mean(values)), f"{key}_ci": float(1.96 * np.std(values, ddof=1) / len(values) ** 0.5)}


def class_name(label: str) -> str:
    """An ImageNet class in words; any other label as it is."""
    return next((name.split(".")[0] for name, wnid in imagenet_classes().items() if wnid == label), label)
