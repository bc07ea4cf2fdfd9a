"""What the experiments that look into a trained model share: the model, held-out pictures, and their labels."""

import io
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data import TreeEpisodes
from eval import held_out_images, open_model
from model import setting
from nanovicis.checkpoint import load_checkpoint
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.attributes import Attributes
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.folders import list_classes
from nanovicis.datasets.images import Picture, save_picture
from nanovicis.datasets.listing import Files
from nanovicis.datasets.sources import Source
from nanovicis.evaluation.report import Report, Scores, print_and_save
from nanovicis.files import UserError, refuse_overwriting, write_output
from sample import Inference, Sampler

T = TypeVar("T")


@dataclass(frozen=True)
class StudyOptions(Inference, Source):
    out: Path | None = setting(None, "the file to write; by default beside the checkpoint")


def run(main: Callable[[T], None], record: type[T], description: str | None) -> None:
    """Runs a script on its command line, which comes as a dataclass of settings."""
    run_script(lambda: main(from_flags(record, parse_flags(description, record))))


def subcommand(*choices: str) -> str:
    """Takes the first word off the command line, so that the rest can be parsed as flags."""
    if sys.argv[1:] in (["-h"], ["--help"]):
        return choices[0]
    if len(sys.argv) < 2 or sys.argv[1] not in choices:
        sys.exit(f"Error: {sys.argv[0]} needs a step before its flags: give one of {', '.join(choices)}.")
    return sys.argv.pop(1)


class Study:
    """`values[concept][instantiation]` are the rows of held-out pictures, for attributes and for a tree alike."""

    table: Attributes | None = None

    def __init__(self, options: StudyOptions, name: str, classes: Path | None = None):
        """It writes --out, or else `name` beside the checkpoint. A folder of `classes` takes the dataset's place."""
        beside = options.ckpt.parent if options.ckpt and options.ckpt.is_file() else Path("runs/released")
        self.out = options.out or beside / name
        if self.out.suffix != Path(name).suffix:
            raise UserError(f"{self.out} is the wrong kind of file: end --out in {Path(name).suffix}.")
        refuse_overwriting(self.out.with_suffix(".json"), "score")
        self.rng = random.Random(options.seed)
        if classes:
            self.sampler = Sampler.of(load_checkpoint(options.ckpt), options)
            files = Files(classes, list_classes(classes, nested=False))
            files = files.of_classes(filter(None, files.classes))
            files = files.of_split("val" if files.of_split("val").classes else "train")
            if not files.classes:
                raise UserError(f"{classes} has no class folders: give a folder of those.")
            self.images = Images(files, self.sampler.frozen, self.sampler.cache)
            return

        self.sampler, self.dataset = open_model(vars(options))
        self.images = held_out_images(self.sampler, self.dataset)
        self.sampler = self.sampler.with_gallery_images(self.images)
        self.is_toy = self.dataset.is_toy
        self.values: dict[str, dict[str, list[int]]] = {}
        self.episodes: Any = self.dataset.episodes(self.images.files)
        if not isinstance(self.dataset.concepts, Tree):
            self.table = concepts = self.episodes.table
            for i, (attribute, names) in enumerate(concepts.values.items()):
                if (i,) in concepts.concepts:
                    groups = concepts.by_value((i,), concepts.queries)
                    self.values[attribute] = {names[value]: rows for (value,), rows in groups.items()}
        else:
            self.tree = self.episodes.tree
            self.episodes = TreeEpisodes(self.tree, self.images.classes, spare=0)
            for concept, children in self.tree.children.items():
                self.values[concept] = {child: self.below(child) for child in children}

    def below(self, node: str) -> list[int]:
        """The held-out photos of a concept or a class."""
        if node not in self.tree.leaves:
            raise UserError(f"{node} is not in the tree: choose from {', '.join(self.tree.children)}.")
        return [int(row) for leaf in self.tree.leaves[node] for row in self.images.classes[leaf]]

    def context(self, name: str, size: int = 5) -> list[int]:
        concept = self.table.named(name) if self.table else name
        if concept not in self.episodes.concepts:
            raise UserError(f"{name} is no concept: choose from {', '.join(self.values)}.")
        return self.episodes.context(self.rng, concept, size)

    def large_classes(self, photos: int) -> list[list[int]]:
        """The rows of the classes that have so many `photos`: five classes or more."""
        groups = [rows.tolist() for rows in self.images.classes.values() if len(rows) >= photos]
        if len(groups) < 5:
            raise UserError(f"{self.images.files.root} is too small: give 5 classes of {photos} or more pictures.")
        return groups

    def paths(self, rows: list[int]) -> list[Picture]:
        return [self.images.files[row] for row in rows]

    def directions(self, context: list[int]) -> Tensor:
        """What the set learner makes of these rows (K, D)."""
        return self.sampler.directions_from_tokens(self.images.tokens([context]))[0].cpu()

    def embed(self, rows: Any) -> Tensor:
        """Their features after the learned query map (..., D)."""
        return self.sampler.model.query_map(self.images.features(rows).to(self.sampler.frozen.device)).cpu()

    def finish(self, report: Report | None, sheet: Image.Image | None = None) -> None:
        if report and report.rows:
            print_and_save(report, self.out.with_suffix(".json"))
        if sheet:
            save_picture(sheet, self.out)
        print(f"Wrote {self.out}")


def save_figure(figure: Any, out: Path) -> None:
    figure.savefig(buffer := io.BytesIO(), format="png", bbox_inches="tight")
    write_output(out, buffer.getvalue(), "figure")


def principal_axes(points: Tensor, count: int) -> Tensor:
    """The unit directions (count, D) of most variance; n points have no more than n - 1."""
    return torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[: min(count, len(points) - 1)]


def averaged(key: str, values: Any) -> Scores:
    """The mean of independent episodes, with the half-width of its 95% interval."""
    return {key: float(np.mean(values)), f"{key}_ci": float(1.96 * np.std(values, ddof=1) / len(values) ** 0.5)}
