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

from data import AttributeEpisodes, TreeEpisodes
from eval import open_model
from nanovicis.attributes import Attributes
from nanovicis.datasets import Source
from nanovicis.flags import flags, path
from nanovicis.folders import list_split
from nanovicis.frozen import Images
from nanovicis.gallery import Gallery
from nanovicis.hierarchy import imagenet_classes
from nanovicis.images import Picture
from nanovicis.outputs import refuse_overwriting, save_picture
from nanovicis.report import Report, Scores
from sample import Opening, Sampler
from toy.dataset import Toy


def study_flags(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = flags(description, Opening, Source)
    parser.add_argument("--out", type=path, help=f"the file to write; by default {name} beside the checkpoint")
    return parser


class Study:
    """`values[concept][instantiation]` are the rows of held-out pictures, for attributes and for a tree alike."""

    def __init__(self, opening: Opening, source: Source | None, out: Path | None, name: str):
        """It writes `out`, or else `name` beside the checkpoint. With no `source` it has only the model."""
        beside = opening.ckpt.parent if opening.ckpt and opening.ckpt.is_file() else Path("runs/released")
        self.out = out or beside / name
        if self.out.suffix != Path(name).suffix:
            raise ValueError(f"{self.out} is the wrong kind of file: end --out in {Path(name).suffix}.")
        refuse_overwriting(out, self.out.with_suffix(".json"))
        self.ckpt = opening.ckpt
        self.seed = opening.seed
        self.rng = random.Random(opening.seed)
        self.table: Attributes | None = None
        if not source:
            self.sampler = Sampler.of(opening.checkpoint(), opening)
            return
        self.sampler, self.dataset, self.images = open_model(opening, source)
        self.sampler.gallery = Gallery(self.images) if self.sampler.frozen.retrieves else None
        self.is_toy = isinstance(self.dataset, Toy)
        self.values: dict[str, dict[str, list[int]]] = {}
        concepts = self.dataset.concepts(self.images.files)
        if isinstance(concepts, Attributes):
            self.table = concepts
            self.episodes = AttributeEpisodes(concepts)
            for (a,) in (concept for concept in concepts.concepts if len(concept) == 1):
                names = concepts.values[concepts.names[a]]
                groups = concepts.by_value((a,), concepts.queries)
                self.values[concepts.names[a]] = {names[value]: rows for (value,), rows in groups.items()}
        else:
            self.tree = concepts
            self.sets = TreeEpisodes(self.tree, self.images.classes, spare=0)
            for concept, children in self.tree.children.items():
                self.values[concept] = {child: self.below(child) for child in children}

    def below(self, node: str) -> list[int]:
        """The held-out photos of a concept or a class."""
        if node not in self.tree.leaves:
            raise ValueError(f"{node} is not in the tree: choose from {', '.join(self.tree.children)}.")
        return [int(row) for leaf in self.tree.leaves[node] for row in self.images.classes[leaf]]

    def context(self, concept: str, size: int = 5) -> list[int]:
        if self.table and self.table.named(concept) in self.table.concepts:
            return self.episodes.context(self.rng, self.table.named(concept), size)
        if concept not in self.values:
            raise ValueError(f"{concept} is no concept: choose from {', '.join(self.values)}.")
        return self.sets.context(self.rng, concept, size)

    def classes_in(self, folder: Path, photos: int) -> tuple[Images, list[list[int]]]:
        """Another folder's images, and the rows of its classes that have so many `photos`: five or more."""
        files = list_split(folder, "val", nested=False) or list_split(folder, "train", nested=False)
        if not files:
            raise ValueError(f"{folder} has no train or val folder: give the folder of the split to use.")
        images = Images(files, self.sampler.frozen, self.sampler.cache)
        groups = [rows.tolist() for rows in images.classes.values() if len(rows) >= photos]
        if len(groups) < 5:
            raise ValueError(f"{folder} is too small: give 5 classes of {photos} or more pictures.")
        return images, groups

    def paths(self, rows: list[int]) -> list[Picture]:
        return [self.images.files[row] for row in rows]

    def directions(self, context: list[int], images: Images | None = None) -> Tensor:
        """What the set learner makes of these rows (K, D)."""
        return self.sampler.span((images or self.images).tokens([context]))[0].cpu()

    @torch.no_grad()
    def embed(self, features: Tensor) -> Tensor:
        """Features after the learned query map (rows, D)."""
        return self.sampler.model.query_map(features.to(self.sampler.frozen.device)).cpu()

    def finish(self, report: Report) -> None:
        print(report)
        report.save(self.out.with_suffix(".json"))
        print(f"Wrote {self.out}")


def save_figure(figure: Any, out: Path, **options: Any) -> None:
    figure.savefig(buffer := io.BytesIO(), format="png", **options)
    save_picture(Image.open(buffer), out)


def principal_axes(points: Tensor, count: int) -> Tensor:
    """The unit directions (count, D) of most variance; n points have no more than n - 1."""
    return torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[: min(count, len(points) - 1)]


def averaged(key: str, values: list[float]) -> Scores:
    """The mean of independent episodes, with the half-width of its 95% interval."""
    return {key: float(np.mean(values)), f"{key}_ci": float(1.96 * np.std(values, ddof=1) / len(values) ** 0.5)}


def class_name(label: str) -> str:
    """An ImageNet class in words; any other label as it is."""
    return next((name.split(".")[0] for name, wnid in imagenet_classes().items() if wnid == label), label)
