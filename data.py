"""From image files to training batches: run the frozen networks once, then draw the episodes.

Labels choose which images meet in an episode. They go no further: a batch holds pixels and what was made of them.
"""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from model import CONDITION_DROPOUT, Batch, Config
from nanovicis.cache import Table, cached
from nanovicis.folders import FEWEST, Files, list_images
from nanovicis.hierarchy import Tree
from nanovicis.images import read_images, read_readable
from nanovicis.pretrained import VAE, DINOv2
from nanovicis.runtime import RANK, WORLD, on_first_rank, say
from toy.autoencoder import Autoencoder


class PCA(nn.Module):
    """The autoencoder of preset `retrieval`: a photo's latent is its feature's principal components."""

    def __init__(self, features: int, channels: int):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.axes = nn.Parameter(torch.zeros(features, channels), requires_grad=False)

    def fit(self, features: Tensor) -> None:
        variances, axes = torch.linalg.eigh(features.T.cov())  # in rising order
        channels = self.axes.shape[1]
        self.mean.copy_(features.mean(0))
        self.axes.copy_(axes[:, -channels:] / variances[-channels:].mean().sqrt())  # unit variance, as the noise

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.axes


class Frozen:
    """The two networks that VICIS does not train: an encoder that gives features, an autoencoder that gives latents."""

    def __init__(self, config: Config, device: torch.device, fitted: dict[str, Tensor] | None = None):
        """`fitted` holds the weights of an autoencoder that we fit ourselves, as a checkpoint keeps them."""
        self.config, self.device = config, device
        self.autoencoder: Any
        if config.autoencoder == "toy":
            self.autoencoder = Autoencoder(config.latent_channels)
        elif config.autoencoder == "pca":
            self.autoencoder = PCA(config.feature_dim, config.latent_channels)
        else:
            self.autoencoder = VAE(config.autoencoder, config.image_size)
        self.encoder = self.autoencoder if config.encoder == "toy" else DINOv2(config.encoder, config.encoder_size)
        if fitted:
            self.autoencoder.load_state_dict(fitted)
        self.retrieves = isinstance(self.autoencoder, PCA)
        self.encoder.requires_grad_(False).to(device)
        self.autoencoder.requires_grad_(False).to("cpu" if self.retrieves else device)  # workers run the PCA

    def fitted(self) -> dict[str, Tensor]:
        """What a checkpoint must keep: published weights can be fetched again."""
        published = isinstance(self.autoencoder, VAE)
        return {} if published else {name: x.cpu() for name, x in self.autoencoder.state_dict().items()}

    def context(self, context: Tensor) -> Tensor:
        """The set learner's input (B, N, T, D), from pictures (B, N, 3, H, W) or from tokens that were cached."""
        context = context.to(self.device)
        if context.dtype != torch.uint8:
            return context
        tokens = self.encoder(context.flatten(0, 1)).unflatten(0, context.shape[:2])
        return tokens[:, :, 1:] if self.config.patch_tokens else tokens[:, :, :1]

    def table(self, network: Any, files: Files, cache: str | Path) -> Table:
        """`network.encode` of every file, computed on first use."""

        def encode(rows: range) -> tuple[Tensor, dict[int, str]]:
            images, complaints = read_readable(files, rows, network.size)
            return torch.cat([network.encode(part.to(self.device)).cpu() for part in images.split(32)]), complaints

        return cached(files.shards, Path(cache), network, encode)

    def latents(self, images: "Images", cache: str | Path) -> Table:
        if self.retrieves:
            return images.features.through(self.autoencoder)
        return self.table(self.autoencoder, images.files, cache)


class Images:
    """A folder's images as the model meets them. Rows index them all; `classes` holds the readable ones."""

    def __init__(self, files: Files, frozen: Frozen, cache: str | Path):
        self.files, self.config = files, frozen.config
        self.features = frozen.table(frozen.encoder, files, cache)
        if self.features.shape != (self.config.feature_dim,):
            raise ValueError(f"{self.config.encoder} needs --feature-dim {self.features.shape[0]}.")
        if complaints := self.features.complaints:
            say("\n  ".join([f"Going on without {len(complaints)} unreadable file(s):", *complaints.values()]))
        readable = np.ones(len(files), bool)
        readable[list(complaints)] = False
        self.rows = np.flatnonzero(readable)
        self.classes = {label: rows[readable[rows]] for label, rows in files.classes.items() if readable[rows].any()}
        if not self.classes:
            raise ValueError(f"{files.root} holds no readable image: save them as JPEG or PNG.")

    def pictures(self, rows: Iterable[int], size: int) -> Tensor:
        return read_images((self.files[row] for row in rows), size)

    def context(self, sets: Sequence[Sequence[int]]) -> Tensor:
        """For `Frozen.context`. Patch tokens are too large to cache (0.5 MB an image), so those stay pictures."""
        if self.config.patch_tokens:
            return torch.stack([self.pictures(rows, self.config.encoder_size) for rows in sets])
        return self.features[sets][:, :, None]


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

    def pick(self, rng: random.Random, node: str, used: Collection[int] = ()) -> int:
        """An image of any class below `node`, but none of those `used`."""
        rows = self.classes[rng.choice(self.tree.leaves[node])]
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


@dataclass
class Batches:
    """`batches[step]` is this rank's part of a step, in pieces that fit the device.

    Each episode and its noise come from (seed, step, index) alone. So a step is the same on any number of
    devices, and a resumed run needs no random state.
    """

    config: Config
    episodes: Episodes
    images: Images
    latents: Table
    micro_sets: int  # the most sets in one piece

    def set_size(self, step: int) -> int:
        return random.Random(f"{self.config.seed} {step}").randint(2, self.config.max_set_size)

    def __getitem__(self, step: int) -> list[Batch]:
        mine = np.array_split(np.arange(self.config.sets), WORLD)[RANK]
        return [self.batch(step, part.tolist()) for part in np.array_split(mine, -(-len(mine) // self.micro_sets))]

    def batch(self, step: int, indices: list[int]) -> Batch:
        config, size, generator = self.config, self.set_size(step), torch.Generator()
        noise = torch.empty(len(indices), config.pairs, *config.latent_shape)
        chance = torch.empty(len(indices), 2, config.pairs)
        episodes = []
        for i, index in enumerate(indices):
            rng = random.Random(f"{config.seed} {step} {index}")
            episodes.append(self.episodes.draw(rng, size, config.pairs))
            generator.manual_seed(rng.getrandbits(63))
            noise[i].normal_(generator=generator)
            chance[i].uniform_(generator=generator)
        context, queries, targets = zip(*episodes, strict=True)
        t, keep = chance[:, 0], chance[:, 1] >= CONDITION_DROPOUT
        if config.noisy_times:  # Departure: logit-normal times, since the condition matters most near the noise
            t = torch.sigmoid(torch.special.ndtri(t) - 0.7)
        return {
            "context": self.images.context(context),
            "query": self.images.features[queries],
            "target": self.latents[targets].view_as(noise),
            "noise": noise,
            "t": t.contiguous(),
            "keep": keep,
        }


def trainable(tree: Tree, classes: dict[str, np.ndarray], files: Files) -> Tree:
    """The part of the tree whose classes have enough images."""
    tree = tree.restrict({label for label, rows in classes.items() if len(rows) >= FEWEST})
    if len(tree.children) < 2:
        raise ValueError(
            f"{files.root} gives {len(tree.children)} concept(s), so a context would have nothing to say: sort classes "
            f"of {FEWEST} or more images into groups, as in animal/cat, animal/dog, vehicle/bus, vehicle/car."
        )
    return tree


def open_split(stored: dict[str, Any], given: Path | None, split: str, hold_out: bool = True) -> Files:
    """The one way to open a split of a checkpoint's dataset: by default, in the folder that it was trained on."""
    folder, dataset = given or Path(stored["data"]), stored["dataset"]
    if not folder.is_dir():
        advice = "draw the toy with toy/make_shapes.py" if dataset == "toy" else "pass --data with the images' folder"
        raise ValueError(f"{folder} is not a folder: {advice}.")
    if dataset == "toy":
        return on_first_rank(lambda: list_images(folder))
    return on_first_rank(lambda: list_images(folder, split, dataset == "folder", hold_out))
