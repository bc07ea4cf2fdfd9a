"""What comes before the first step: list the images, build the concept tree, fit and run the frozen networks."""

import argparse
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import hierarchy
from data import Frozen, Images, TreeEpisodes
from hierarchy import Tree
from images import read_readable
from layouts import FEWEST, Files, list_images
from model import Config
from runtime import on_first_rank, say
from toy.episodes import ToyEpisodes


def concept_tree(args: argparse.Namespace, classes: list[str], stored: dict[str, Any]) -> Tree:
    if args.hierarchy:
        return hierarchy.from_json(args.hierarchy, classes)
    if "training" in stored:
        return Tree(stored["tree"])
    return hierarchy.from_wordnet(classes) if args.dataset == "imagenet" else hierarchy.from_folders(classes)


def trainable(tree: Tree, classes: dict[str, np.ndarray], files: Files) -> Tree:
    """The part of the tree whose classes have enough images."""
    tree = tree.restrict({label for label, rows in classes.items() if len(rows) >= FEWEST})
    if len(tree.children) < 2:
        raise ValueError(
            f"{files.root} gives {len(tree.children)} concept(s), so a context would have nothing to say: sort classes "
            f"of {FEWEST} or more images into groups, as in animal/cat, animal/dog, vehicle/bus, vehicle/car."
        )
    return tree


def some_rows(images: Images) -> np.ndarray:
    """Plenty for a PCA and for the gallery of a preview, however large the dataset."""
    return np.random.default_rng(0).permutation(images.rows)[:20_000]


def encode(
    args: argparse.Namespace, config: Config, stored: dict[str, Any], files: Files, rows: list[int]
) -> tuple[Frozen, Images]:
    """Cache the features. A new run first fits an autoencoder of our own, on rank 0 and on `rows` alone."""

    def fit_toy() -> dict[str, Tensor]:
        pictures, complaints = read_readable(files, random.Random(0).sample(rows, min(len(rows), 4096)), 36)
        pictures = pictures[[i not in complaints for i in range(len(pictures))]]
        frozen.autoencoder.cpu().requires_grad_().fit(pictures, config.fit_steps)
        return frozen.fitted()

    def fit_pca() -> dict[str, Tensor]:
        frozen.autoencoder.fit(images.features[some_rows(images)])
        return frozen.fitted()

    if "training" in stored and stored["fingerprint"] != files.fingerprint:
        raise ValueError(f"The images in {args.data} are not the resumed run's: restore them, or use --init.")
    torch.manual_seed(config.seed)
    frozen = Frozen(config, args.device, stored.get("fitted"))
    if config.autoencoder == "toy" and not stored:
        frozen.autoencoder.load_state_dict(on_first_rank(fit_toy))
        frozen.autoencoder.requires_grad_(False).to(frozen.device)
    images = Images(files, frozen, args.cache)
    if frozen.retrieves and not stored:
        frozen.autoencoder.load_state_dict(on_first_rank(fit_pca))
    return frozen, images


def prepare(args: argparse.Namespace, config: Config, stored: dict[str, Any]) -> tuple[Frozen, Images, Any, Tree]:
    """The frozen networks, the images, the source of episodes and its tree. `stored` is a checkpoint, or empty."""
    if args.dataset == "toy":
        if not args.data.is_dir():
            raise ValueError(f"{args.data} is not a folder: draw the toy first, with toy/make_shapes.py.")
        files = on_first_rank(lambda: list_images(args.data))
        toy = ToyEpisodes(args.data, files)
        frozen, images = encode(args, config, stored, files, toy.training)
        if images.features.complaints:
            raise ValueError(f"The toy needs every picture in {args.data}: draw it again with toy/make_shapes.py.")
        return frozen, images, toy, Tree({})

    files = on_first_rank(lambda: list_images(args.data, "train", nested=args.dataset == "folder"))
    tree = on_first_rank(lambda: concept_tree(args, list(files.classes), stored))
    trainable(tree, files.classes, files)  # refuses a hopeless folder now, and not after the cache is built
    frozen, images = encode(args, config, stored, files, list(range(len(files))))
    tree = trainable(tree, images.classes, files)
    if "training" in stored and stored["tree"] != tree.children:
        raise ValueError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
    say(f"{len(tree.children)} concepts over {len(tree.classes)} classes.")
    if unused := sorted(set(files.classes) - set(tree.classes)):
        say(f"Leaving out {len(unused)} class(es), not in the tree or under {FEWEST} images: {', '.join(unused)}")
    return frozen, images, TreeEpisodes(tree, images.classes), tree


def data_folder(stored: dict[str, Any], given: Path | None) -> Path:
    """The images on which to score a checkpoint: by default, those that it was trained on."""
    if not given and not Path(stored["data"]).is_dir():
        raise ValueError(f"The checkpoint's images are not in {stored['data']}: pass --data with their folder.")
    return given or Path(stored["data"])


def describe(args: argparse.Namespace, images: Images, tree: Tree) -> dict[str, Any]:
    """What a checkpoint records of its run, for a resume and for eval.py."""
    data = {"dataset": args.dataset, "data": str(args.data.resolve()), "fingerprint": images.files.fingerprint}
    return {"preset": args.model, "tree": tree.children, **data}
