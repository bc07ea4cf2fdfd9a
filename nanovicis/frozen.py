"""The two networks that VICIS does not train, and images as they come out of those."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovicis.cache import BATCH, Cache, Output, hashed
from nanovicis.folders import Files
from nanovicis.images import read_images, square
from nanovicis.machine import Compute
from nanovicis.networks import PCA, Network, Pixels, Weights, restore
from nanovicis.old_networks import CellAutoencoder
from nanovicis.packs import Rows
from nanovicis.presets import Config
from nanovicis.pretrained import VAE, DINOv2
from nanovicis.released import TAESD, ReleasedEncoder
from nanovicis.runtime import on_first_rank, say
from toy.autoencoder import Autoencoder

ROLES = "encoder", "autoencoder"
FIT_PHOTOS = 20_000  # the most that an autoencoder of our own is fitted on


def make_network(name: str, config: Config, role: str) -> Network:
    """The frozen network that `name` stands for, as the "encoder" or the "autoencoder"."""
    match name, role:
        case "toy", _:
            return Autoencoder(config.image_size, config.latent_channels, config.fit_steps)
        case "toy-1", _:
            return CellAutoencoder(config.latent_channels)
        case "released", _:
            return ReleasedEncoder(config) if role == "encoder" else TAESD(config.image_size)
        case "pixels", "autoencoder":
            return Pixels(config.image_size)
        case "pca", "autoencoder":
            return PCA(config.feature_dim, config.latent_channels)
    return DINOv2.load(name, config.encoder_size) if role == "encoder" else VAE.load(name, config.image_size)


@dataclass(frozen=True)
class Kept:
    """What a checkpoint keeps of a frozen network: all of it, unless the hub has it by that name."""

    name: str
    weights: Weights = field(default_factory=dict)
    layout: dict[str, Any] | None = None
    digest: str | None = None  # formats 1 and 2 have none

    @classmethod
    def of(cls, name: str, network: Network) -> "Kept":
        if network.hub_name:
            return cls(name, digest=network.published_digest)
        return cls(name, network.state_dict(), network.layout, network.published_digest)


def reopen(kept: Kept, config: Config, role: str, ckpt: object) -> Network:
    """A checkpoint's frozen network. `config` may name it otherwise, as long as its weights are the same."""
    name = getattr(config, role)
    if name == kept.name and kept.weights:
        published = partial(DINOv2 if role == "encoder" else VAE, kept.layout or {})
        network = restore(published if kept.layout else partial(make_network, name, config, role), kept.weights, ckpt)
        network.published_digest = kept.digest
        return network
    try:
        network = make_network(name, config, role)
    except OSError as error:
        way_on = f"If {ckpt}'s {role} is a folder that has moved, give its new place to export.py as --{role}."
        raise OSError(f"{error} {way_on}") from error
    if network.state_dict() and not network.published_digest:
        raise ValueError(f"{ckpt} is damaged, or has another {role}: it lacks the weights of {name}.")
    expected = kept.digest
    if not expected and name != kept.name:
        try:
            expected = None if kept.weights else make_network(kept.name, config, role).published_digest
        except OSError:
            say(f"{kept.name} is gone, and {ckpt} is too old to tell whether {name} is the same: taking it as such.")
            return network
    if network.published_digest != expected and (expected or name != kept.name):
        raise ValueError(f"{ckpt} was trained with another {role} than {name} now is: give it {kept.name} as it was.")
    return network


class Frozen:
    """An encoder that gives features, and an autoencoder that gives latents."""

    def __init__(self, config: Config, compute: Compute, kept: dict[str, Kept] | None = None, ckpt: object = None):
        """`self.config` has the sizes that the networks state. `kept` are those of the checkpoint `ckpt`."""

        def network(role: str) -> Network:
            if kept:
                return reopen(kept[role], config, role, ckpt)
            return make_network(getattr(config, role), config, role)

        one_for_both = config.encoder == config.autoencoder and config.encoder.startswith("toy")
        self.encoder = network("autoencoder" if one_for_both else "encoder")
        config = replace(config, feature_dim=self.encoder.shape[0], encoder_size=self.encoder.size)
        self.autoencoder = self.encoder if one_for_both else network("autoencoder")
        self.config = replace(config, latent_channels=self.autoencoder.shape[0], latent_size=self.autoencoder.shape[1])
        if config.patch_tokens and not self.encoder.patches:
            raise ValueError(f"The encoder {config.encoder} has no patch tokens: pass --no-patch-tokens.")
        self.compute = compute
        self.device = compute.device
        self.retrieves = self.autoencoder.reads_features
        self.encoder.requires_grad_(False).to(self.device)
        self.autoencoder.requires_grad_(False).to("cpu" if self.retrieves else self.device)  # the loader runs the PCA
        self.outputs: dict[tuple[Path, str], Output] = {}

    def kept(self) -> dict[str, Kept]:
        roles = ["autoencoder"] if self.encoder is self.autoencoder else ROLES
        return {role: Kept.of(getattr(self.config, role), getattr(self, role)) for role in roles}

    def encoded(self, pictures: Tensor) -> Tensor:
        """All tokens (B, 1 + patches, D) of pictures (B, 3, H, W)."""
        with self.compute.autocast(self.encoder.width):
            return self.encoder(pictures.to(self.device)).float()

    def tokens(self, pictures: Tensor) -> Tensor:
        """The set learner's input (B, N, T, D), from pictures (B, N, 3, H, W)."""
        tokens = self.encoded(pictures.flatten(0, 1)).unflatten(0, pictures.shape[:2])
        return tokens[:, :, 1:] if self.config.patch_tokens else tokens[:, :, :1]

    def set_tokens(self, contexts: Tensor) -> Tensor:
        """The set learner's input, from what `Images.contexts` gives."""
        return contexts.to(self.device) if self.config.context_is_cached else self.tokens(contexts)

    def features(self, pictures: Tensor) -> Tensor:
        """The CLS tokens (B, D) of pictures (B, 3, H, W)."""
        return torch.cat([self.encoded(part)[:, 0] for part in pictures.split(BATCH)])

    def latents(self, pictures: Tensor) -> Tensor:
        with self.compute.autocast(self.autoencoder.width):
            return self.autoencoder.encode(pictures.to(self.device)).float()

    def decode(self, latents: Tensor) -> Tensor:
        with self.compute.autocast(self.autoencoder.width):
            return self.autoencoder.decode(latents).cpu()

    def cached(self, cache: Cache, latents: bool = False) -> list[Output]:
        """What the cache keeps of each photo: its tokens and, if asked for, its latent."""
        count = 1 + self.encoder.patches if self.config.patch_tokens and self.config.cache_patches else 1
        jobs = {"encoder": lambda pictures: self.encoded(pictures)[:, :count]}
        if latents and not self.retrieves:
            jobs["autoencoder"] = self.latents
        for role, job in jobs.items():
            if (cache.folder, role) not in self.outputs:
                network: Network = getattr(self, role)
                dtype = self.compute.dtype(network.width)
                name = f"{type(network).__name__}-{hashed(network.digest(), f'{role} {network.size} {dtype}')[:16]}"
                prepare = partial(square, size=network.size, resample=network.resample)
                self.outputs[cache.folder, role] = cache.output(name, prepare, job, exact=dtype == torch.float32)
        return [self.outputs[cache.folder, role] for role in jobs]

    def fit(self, files: Files, cache: Cache) -> None:
        """Fit an autoencoder of our own, on training images alone. Rank 0 does it, and all ranks get its weights."""
        network = self.autoencoder
        images = Images(files, self, cache) if network.reads_features else None
        rows = np.random.default_rng(0).permutation(images.rows if images else files.rows())[:FIT_PHOTOS].tolist()

        def fitted() -> Weights:
            network.fit(images.features(rows) if images else network.read(files[row] for row in rows).to(self.device))
            return {name: tensor.cpu() for name, tensor in network.state_dict().items()}

        if recipe := network.fit_recipe():
            name = hashed(recipe, files.keys()[rows].tobytes())
            network.load_state_dict(cache.remembered(f"{type(network).__name__}-{name}", fitted))
        else:
            network.load_state_dict(on_first_rank(fitted))


class Images:
    """Images as the model meets them. Rows number all the files; `classes` holds the readable ones that are meant."""

    def __init__(self, files: Files, frozen: Frozen, cache: Cache, latents: bool = False):
        """Only with `latents` can they be targets."""
        outputs = frozen.cached(cache, latents)
        self.frozen = frozen
        self.cache = cache
        self.files = cache.read(files, outputs)
        self.classes = self.files.classes
        self.rows = self.files.rows()
        needed = self.files.needed()
        self.places = np.full(len(files), len(needed))  # of each row in the tables; out of range if it has none
        self.places[needed] = np.arange(len(needed))
        self.tables = [Rows(output.table, self.files.keys()[needed]) for output in outputs]
        self.unreadable: set[int] = set()

    def only(self, files: Files) -> "Images":
        """A part of them."""
        part = copy.copy(self)
        part.files = files
        part.classes = files.classes
        part.rows = files.rows()
        return part

    def cached(self, table: int, rows: Any) -> Tensor:
        return torch.from_numpy(self.tables[table][self.places[np.asarray(rows)]])

    def pictures(self, rows: Iterable[int], size: int) -> Tensor:
        return read_images((self.files[row] for row in rows), size)

    def features(self, rows: Any) -> Tensor:
        """CLS tokens (..., D)."""
        return self.cached(0, rows)[..., 0, :].float()

    def latents(self, rows: Any) -> Tensor:
        if self.frozen.retrieves:
            return self.frozen.autoencoder.encode(self.features(rows))
        return self.cached(1, rows).float()

    def contexts(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Cached tokens (B, N, T, D), or pictures where those are too large to cache (0.5 MB an image in `L`)."""
        if not self.frozen.config.context_is_cached:
            return torch.stack([self.context_pictures(context) for context in rows])
        tokens = self.cached(0, rows).float()
        return tokens[:, :, 1:] if self.frozen.config.patch_tokens else tokens

    def context_pictures(self, rows: Sequence[int]) -> Tensor:
        """A photo is never worth a run: if two tries do not read it, another of its set shows twice."""
        pictures: list[Tensor] = []
        for row in rows:
            for is_last_try in False, True:
                try:
                    pictures += self.frozen.encoder.read([self.files[row]])
                    break
                except ValueError as error:
                    if is_last_try and row not in self.unreadable:
                        self.unreadable.add(row)
                        say(f"Going on without a context photo. {error}", any_rank=True)
        if not pictures:
            raise OSError(f"The photos in {self.files.root} can no longer be read: check the disk, then add --resume.")
        return torch.stack([pictures[i % len(pictures)] for i in range(len(rows))])

    def tokens(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return self.frozen.set_tokens(self.contexts(rows))

    @cached_property
    def deviation(self) -> float:
        """Of a feature over the photos, on average."""
        return float(self.features(self.rows[:: 1 + len(self.rows) // 4000]).std(0).mean())
