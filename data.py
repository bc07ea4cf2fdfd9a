"""From image files to training batches: list a dataset, run the frozen networks once, then draw the episodes.

Labels choose which images meet in an episode. They go no further: a batch holds pixels and what was made of them.
"""

import argparse
import functools
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from model import CONDITION_DROPOUT, Batch, Config
from nanovicis import format1, hierarchy, splits
from nanovicis.cache import encoded, identified
from nanovicis.checkpoint import Stored
from nanovicis.folders import Files, list_split
from nanovicis.hierarchy import Tree
from nanovicis.images import read_images
from nanovicis.networks import PCA, Pixels, restore
from nanovicis.pretrained import VAE, DINOv2
from nanovicis.released import TAESD, ReleasedEncoder
from nanovicis.runtime import RANK, WORLD, on_first_rank, say
from toy.autoencoder import Autoencoder
from toy.dataset import Toy


def make_network(name: str, config: Config, role: str) -> Any:
    """The frozen network that `name` stands for, as the "encoder" or the "autoencoder". See `Network`."""
    match name, role:
        case "toy", _:
            return Autoencoder(config.image_size, config.latent_channels, config.fit_steps)
        case "toy-1", _:
            return format1.CellAutoencoder(config.latent_channels)
        case "released", _:
            with torch.device("meta"):  # their weights always come with a checkpoint
                return ReleasedEncoder(config) if role == "encoder" else TAESD(config.image_size)
        case "pixels", "autoencoder":
            return Pixels(config.image_size)
        case "pca", "autoencoder":
            return PCA(config.feature_dim, config.latent_channels)
    return DINOv2.load(name, config.encoder_size) if role == "encoder" else VAE(name, config.image_size)


class Frozen:
    """The two networks that VICIS does not train: an encoder that gives features, an autoencoder that gives latents."""

    def __init__(self, config: Config, device: torch.device, stored: Stored):
        """`self.config` has the sizes that the networks state. A checkpoint holds all unpublished weights."""
        self.encoder = make_network(config.encoder, config, "encoder")
        config = replace(config, feature_dim=self.encoder.shape[0], encoder_size=self.encoder.size)
        both = hasattr(self.encoder, "decode") and config.autoencoder == config.encoder
        self.autoencoder = self.encoder if both else make_network(config.autoencoder, config, "autoencoder")
        self.config = replace(config, latent_channels=self.autoencoder.shape[0], latent_size=self.autoencoder.shape[1])
        if config.patch_tokens and not self.encoder.patches:
            raise ValueError(f"The encoder {config.encoder} has no patch tokens: pass --no-patch-tokens.")
        self.device, self.retrieves = device, not hasattr(self.autoencoder, "decode")
        self.context_is_cached = config.cache_patches or not config.patch_tokens
        roles = {"autoencoder": self.autoencoder} | ({} if both else {"encoder": self.encoder})
        self.unpublished = nn.ModuleDict({role: network for role, network in roles.items() if not network.source})
        if stored:
            restore(lambda: self.unpublished, stored["fitted"], stored["path"])
        self.encoder.requires_grad_(False).to(device)
        self.autoencoder.requires_grad_(False).to("cpu" if self.retrieves else device)  # the loader runs the PCA

    def tokens(self, pictures: Tensor) -> Tensor:
        """The set learner's input (B, N, T, D), from pictures (B, N, 3, H, W)."""
        tokens = self.encoder(pictures.flatten(0, 1).to(self.device)).unflatten(0, pictures.shape[:2])
        return tokens[:, :, 1:] if self.config.patch_tokens else tokens[:, :, :1]

    def set_tokens(self, sets: Tensor) -> Tensor:
        """The set learner's input, from what `Images.sets` gives."""
        return sets.to(self.device) if self.context_is_cached else self.tokens(sets)

    def features(self, pictures: Tensor) -> Tensor:
        """The CLS tokens (B, D) of pictures (B, 3, H, W)."""
        return torch.cat([self.encoder(part.to(self.device))[:, 0] for part in pictures.split(32)])


class Images:
    """Images as the model meets them. Rows index all the files; `classes` holds the readable ones of this split."""

    def __init__(self, files: Files, frozen: Frozen, cache: str | Path):
        self.frozen, self.cache, encoder = frozen, cache, frozen.encoder
        kept = 1 + encoder.patches if frozen.config.patch_tokens and frozen.config.cache_patches else 1  # tokens
        shape = kept, frozen.config.feature_dim
        self.table = encoded(files, cache, encoder, lambda x: encoder(x.to(frozen.device))[:, :kept], shape)
        unreadable = np.intersect1d(files.rows(), list(self.table.complaints)).astype(int).tolist()
        if complaints := [self.table.complaints[row] for row in unreadable]:
            say("\n  ".join([f"Going on without {len(complaints)} unreadable file(s):", *complaints]))
        self.files = files.only({label: rows[~np.isin(rows, unreadable)] for label, rows in files.classes.items()})
        self.classes, self.rows = self.files.classes, self.files.rows()
        if not self.classes:
            raise ValueError(f"{files.root} holds no readable image: save them as JPEG or PNG.")

    def pictures(self, rows: Iterable[int], size: int) -> Tensor:
        return read_images((self.files[row] for row in rows), size)

    def features(self, rows: Any) -> Tensor:
        return torch.from_numpy(self.table[rows][..., 0, :]).float()

    def sets(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Cached tokens (B, N, T, D), or pictures where those are too large to cache (0.5 MB an image in `L`)."""
        if not self.frozen.context_is_cached:
            return torch.stack([self.pictures(one_set, self.frozen.encoder.size) for one_set in rows])
        tokens = torch.from_numpy(self.table[rows]).float()
        return tokens[:, :, 1:] if self.frozen.config.patch_tokens else tokens

    def tokens(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return self.frozen.set_tokens(self.sets(rows))

    @cached_property
    def latents(self) -> Callable[[Any], Tensor]:
        """Gives the latents of rows. Its first use builds their cache."""
        network = self.frozen.autoencoder
        if self.frozen.retrieves:
            return lambda rows: network.encode(self.features(rows))
        table = encoded(
            self.files, self.cache, network, lambda x: network.encode(x.to(self.frozen.device)), network.shape
        )
        return lambda rows: torch.from_numpy(table[rows]).float()


class Episodes(Protocol):
    def draw(self, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        """The rows of a context set, of its queries, and of their targets."""

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        """A few (title, context, query) for the picture that training draws."""


class TreeEpisodes:
    """Sec. 4.2.1. A set varies over a concept's children; a query and its target come from the same child."""

    def __init__(self, tree: Tree, classes: dict[str, np.ndarray], spare: int = 2):
        """A set leaves `spare` images of each class unused, for a query and a target."""
        self.tree, self.classes, self.spare, self.concepts = tree, classes, spare, list(tree.children)

    def pick(self, rng: random.Random, node: str, used: Sequence[int] = ()) -> int:
        """An image of any class below `node`, but none of those `used`."""
        rows = self.classes[rng.choice(self.tree.leaves[node])]
        if rows[0] in used and set(rows.tolist()) <= set(used):  # a held-out class may be too small for that
            used = used[-1:] if len(set(rows.tolist())) > 1 else ()
        while (row := int(rows[rng.randrange(len(rows))])) in used:
            pass
        return row

    def context(self, rng: random.Random, concept: str, size: int) -> list[int]:
        """An image from each of `size` children. If the concept has fewer, each shows before any repeats."""
        children = self.tree.children[concept]
        chosen = rng.sample(children, min(size, len(children)))
        rows: list[int] = []
        shown: dict[str, list[int]] = {}
        for child in chosen + rng.choices(children, k=size - len(chosen)):
            leaf = rng.choice(self.tree.leaves[child])
            used = shown.setdefault(leaf, [])
            if used and len(used) >= len(self.classes[leaf]) - self.spare:
                rows.append(rng.choice(used))
            else:
                used.append(self.pick(rng, leaf, used))
                rows.append(used[-1])
        return rows

    def draw(self, rng: random.Random, size: int, pairs: int) -> tuple[list[int], list[int], list[int]]:
        concept = rng.choice(self.concepts)
        context, queries, targets = self.context(rng, concept, size), [], []
        for child in rng.choices(self.tree.children[concept], k=pairs):
            queries.append(self.pick(rng, child, context))
            targets.append(self.pick(rng, child, [*context, queries[-1]]))
        return context, queries, targets

    def showcase(self, rng: random.Random, size: int) -> list[tuple[str, list[int], int]]:
        sets = [(c, self.context(rng, c, size)) for c in rng.sample(self.concepts, min(4, len(self.concepts)))]
        return [(concept, context, self.pick(rng, concept, context)) for concept, context in sets]


class Photos:
    """A dataset gives the files of a split, "train" or "val", its episodes, and a score.

    This one is nested folders. For another, override `listing` and `own_tree`, and add it to DATASETS.
    """

    preset = "retrieval"
    score = None  # eval.py scores any tree of classes as the paper does

    def __init__(self, root: Path, cache: str | Path, stored: Stored, tree_file: Path | None = None):
        self.root, self.cache, self.stored, self.tree_file = root, cache, stored, tree_file
        self.listed = functools.cache(self.identify)
        try:
            self.has_val = self.listed("val") is not None
        except ValueError:  # it cannot be used, which training outlives; `files("val")` says why
            self.has_val = True
        if "fingerprint" in stored:
            format1.recover_photos(self)

    def listing(self, split: str) -> Files | None:
        """A split's files with their classes. None for "val" holds a fifth of "train" out."""
        return list_split(self.root, split, nested=True)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return hierarchy.from_folders(classes)

    def identify(self, split: str) -> Files | None:
        files = on_first_rank(lambda: self.listing(split))
        return identified(files, self.cache) if files else None

    def files(self, split: str) -> Files:
        if split == "val":
            unseen = self.unseen()
            return splits.in_tree(unseen, self.tree(unseen.classes).classes)
        return splits.training(self.listed("train"), self.stored, self.root, hold_out=not self.has_val)

    def unseen(self) -> Files:
        """No photo that the checkpoint has learned from, and no copy of one, is ever among these."""
        return splits.held_out(self.listed("val" if self.has_val else "train"), self.stored, self.root)

    def tree(self, classes: Collection[str]) -> Tree:
        """The tree of --hierarchy; or else the checkpoint's, if it has some of these classes; or else their own."""
        known = Tree(self.stored.get("tree", {}))
        if self.tree_file:
            everything = {*classes, *known.classes}
            return hierarchy.from_json(self.tree_file, everything).restrict(everything)
        if set(classes) & set(known.classes):
            return known
        return on_first_rank(lambda: self.own_tree(classes)).restrict(classes)

    def trainable(self, files: Files) -> Tree:
        """The part of the tree whose classes have enough images."""
        tree = self.tree(files.classes).restrict({c for c, rows in files.classes.items() if len(rows) >= splits.FEWEST})
        if len(tree.children) < 2:
            raise ValueError(
                f"{files.root} gives {len(tree.children)} concept(s), so a context would have nothing to say: sort "
                f"classes of {splits.FEWEST} or more images into groups, as in animal/cat, animal/dog, vehicle/bus, "
                "vehicle/car, or let experiments/group_classes.py propose a --hierarchy (docs/data.md)."
            )
        return tree

    def episodes(self, images: Images) -> Episodes:
        tree = self.tree(images.classes).restrict({c for c, rows in images.classes.items() if len(rows) > 1})
        if not tree.children:
            raise ValueError(f"{images.files.root} has no two classes of two held-out photos: add photos.")
        return TreeEpisodes(tree, images.classes)

    def report_fit(self, held_out: Images, out: Path) -> None:
        """Show how well an autoencoder of our own was fitted. Only the toy can tell."""


class ImageNet(Photos):
    preset = "L"

    def listing(self, split: str) -> Files | None:
        return list_split(self.root, split, nested=False)

    def own_tree(self, classes: Collection[str]) -> Tree:
        return hierarchy.from_wordnet(classes)


DATASETS: dict[str, Any] = {"toy": Toy, "folder": Photos, "imagenet": ImageNet}


def open_dataset(args: argparse.Namespace, stored: Stored, datasets: dict[str, Any] = DATASETS) -> Any:
    """The dataset that the flags name; by default, the one that the checkpoint was trained on."""
    name, root = args.dataset or stored["dataset"], args.data or Path(stored["data"])
    if name not in datasets:
        raise ValueError(f"There is no dataset {name} here: choose --dataset from {', '.join(datasets)}.")
    if not root.is_dir():
        advice = getattr(datasets[name], "advice", "pass --data with the folder that holds the images")
        raise ValueError(f"{root} is not a folder: {advice}.")
    return datasets[name](root, args.cache, stored, args.hierarchy)


@dataclass
class Batches:
    """`batches[step]` is this rank's part of a step.

    Each episode and its noise come from (seed, step, index) alone. So a step is the same on any number of
    devices, and a resumed run needs no random state.
    """

    config: Config
    episodes: Episodes
    images: Images

    def __post_init__(self) -> None:
        self.latents = self.images.latents  # cached now, by all ranks together

    def set_size(self, step: int) -> int:
        return random.Random(f"{self.config.seed} {step}").randint(2, self.config.max_set_size)

    def __getitem__(self, step: int) -> Batch:
        config, size, generator = self.config, self.set_size(step), torch.Generator()
        mine = np.array_split(np.arange(config.sets), WORLD)[RANK].tolist()
        noise = torch.empty(len(mine), config.pairs, *config.latent_shape)
        chance = torch.empty(len(mine), 2, config.pairs)
        episodes = []
        for i, index in enumerate(mine):
            rng = random.Random(f"{config.seed} {step} {index}")
            episodes.append(self.episodes.draw(rng, size, config.pairs))
            generator.manual_seed(rng.getrandbits(63))
            noise[i].normal_(generator=generator)
            chance[i].uniform_(generator=generator)
        context, queries, targets = zip(*episodes, strict=True)
        t, keep = chance[:, 0], chance[:, 1] >= CONDITION_DROPOUT
        if config.noisy_times:  # Departure: logit-normal times
            t = torch.sigmoid(torch.special.ndtri(t) - config.time_shift)
        return {
            "context": self.images.sets(context),
            "query": self.images.features(queries),
            "target": self.latents(targets),
            "noise": noise,
            "t": t.contiguous(),
            "keep": keep,
        }
