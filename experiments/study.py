"""What the experiments that look into a trained model share: the model, held-out pictures, and their labels."""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import Images, TreeEpisodes, open_split
from model import VICIS
from nanovicis.checkpoint import load
from nanovicis.flags import at_least, flags
from nanovicis.hierarchy import Tree, imagenet_classes
from nanovicis.report import Report, Scores
from nanovicis.runtime import pick_device
from sample import Gallery, Sampler
from toy.episodes import ToyEpisodes
from toy.make_shapes import ATTRIBUTES


def study_flags(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = flags(description)
    parser.add_argument("--ckpt", type=Path, required=True, help="a checkpoint of train.py")
    parser.add_argument("--data", type=Path, help="the images (default: those that the checkpoint was trained on)")
    parser.add_argument("--seed", type=at_least(0), default=0, help="seed of the episodes and the noise")
    parser.add_argument("--out", type=Path, help=f"the file to write (default: {out} beside the checkpoint)")
    parser.set_defaults(name=out)
    return parser


class Study:
    """`values[concept][instantiation]` are the rows of held-out pictures, for the toy and for photos alike."""

    def __init__(self, args: argparse.Namespace):
        stored = load(args.ckpt)
        self.out: Path = args.out or args.ckpt.with_name(args.name)
        if self.out.suffix != Path(args.name).suffix:
            raise ValueError(f"{self.out} is the wrong kind of file: end --out in {Path(args.name).suffix}.")
        self.out.parent.mkdir(parents=True, exist_ok=True)
        self.sampler = Sampler.of(stored, VICIS, pick_device(args.device))
        self.rng, self.tree = random.Random(args.seed), Tree(stored["tree"])
        files = open_split(stored, args.data, "val")
        self.images = Images(files, self.sampler.frozen, args.cache)
        self.toy = ToyEpisodes(files.root, files) if stored["dataset"] == "toy" else None
        if self.sampler.frozen.retrieves:
            self.sampler.gallery = Gallery(self.images, self.sampler.frozen)

        self.values: dict[str, dict[str, list[int]]] = {}
        if self.toy:
            for row in self.toy.held_out:
                for concept, value in zip(ATTRIBUTES, self.toy.labels[row], strict=True):
                    self.values.setdefault(concept, {}).setdefault(str(value), []).append(row)
        else:
            self.tree = self.tree.restrict(self.images.classes)
            self.sets = TreeEpisodes(self.tree, self.images.classes, spare=0)
            for concept, children in self.tree.children.items():
                self.values[concept] = {child: self.below(child) for child in children}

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
        tokens = self.sampler.frozen.context((images or self.images).context([context]))
        return self.sampler.model.directions(tokens)[0].cpu()

    @torch.no_grad()
    def embed(self, features: Tensor) -> Tensor:
        """Features after the learned query map (rows, D)."""
        return self.sampler.model.query_map(features.to(self.sampler.frozen.device)).cpu()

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
