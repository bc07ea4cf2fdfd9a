"""The two networks that VICIS does not train: an encoder that gives features, and an autoencoder that gives latents."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.checkpoint import Checkpoint
from nanovicis.files import UserError
from nanovicis.hardware import Compute
from nanovicis.networks.base import Network, Pixels, restore
from nanovicis.networks.dinov2 import DINOv2
from nanovicis.networks.sd_vae import VAE
from nanovicis.networks.toy_vae import Autoencoder
from nanovicis.presets import Config

ROLES = "encoder", "autoencoder"
BATCH = 32  # pictures that a network takes at once


def make_network(name: str, config: Config, role: str) -> Network:
    """The frozen network that `name` stands for, as the "encoder" or the "autoencoder"."""
    match name, role:
        case "toy", _:
            return Autoencoder(config.image_size, config.latent_channels, config.fit_steps)
        case "toy-1", _:
            from nanovicis.extras.legacy_networks import CellAutoencoder

            return CellAutoencoder(config.latent_channels)
        case "released", _:
            from nanovicis.extras.authors_model import TAESD, ReleasedEncoder

            return ReleasedEncoder(config) if role == "encoder" else TAESD(config.image_size)
        case "pixels", "autoencoder":
            return Pixels(config.image_size)
        case "pca", "autoencoder":
            from nanovicis.extras.pca import PCA

            return PCA(config.feature_dim, config.latent_channels)
        case "linear", "autoencoder":
            from nanovicis.extras.pca import LinearAutoencoder

            return LinearAutoencoder(config.image_size, config.latent_channels)
        case _, "encoder":
            return DINOv2.load(name, config.encoder_size, config.layers)
    return VAE.load(name, config.image_size)


def reopen(checkpoint: Checkpoint, config: Config, role: str) -> Network:
    """A checkpoint's frozen network. `config` may name it otherwise, as long as its weights are the same."""
    name, stored, path = getattr(config, role), checkpoint.frozen[role], checkpoint.path
    is_renamed = name != (old_name := getattr(checkpoint.config, role))
    if stored["weights"] and not is_renamed:
        published = partial(DINOv2 if role == "encoder" else VAE, stored["layout"])
        make = published if stored["layout"] else partial(make_network, name, config, role)
        network = restore(make, stored["weights"], path)
        network.published_digest = stored["digest"]
        return network
    try:
        network = make_network(name, config, role)
    except UserError as error:
        raise UserError(f"{error} If it has moved, give its new place to export.py as --{role}.") from error
    if network.state_dict() and not network.published_digest:
        raise UserError(f"{path} is damaged, or has another {role}: it lacks the weights of {name}.")
    digest = stored["digest"]
    if is_renamed and not digest:  # if the old name still leads somewhere, that tells
        with suppress(UserError):
            digest = make_network(old_name, config, role).published_digest
    if digest not in (None, network.published_digest) or (is_renamed and not network.published_digest):
        raise UserError(f"{path} was trained with another {role} than {name} now is: give it the one that it had.")
    return network


class Frozen:
    def __init__(self, config: Config, compute: Compute, checkpoint: Checkpoint | None = None):
        """`self.config` has the sizes that the networks state."""

        def network(role: str) -> Any:
            return reopen(checkpoint, config, role) if checkpoint else make_network(getattr(config, role), config, role)

        one_for_both = config.encoder == config.autoencoder and config.encoder.startswith("toy")
        self.encoder = network("autoencoder" if one_for_both else "encoder")
        config = replace(config, feature_dim=self.encoder.shape[0], encoder_size=self.encoder.size)
        self.autoencoder = self.encoder if one_for_both else network("autoencoder")
        self.config = replace(config, latent_channels=self.autoencoder.shape[0], latent_size=self.autoencoder.shape[1])
        if config.patch_tokens and not self.encoder.patches:
            raise UserError(f"The encoder {config.encoder} has no patch tokens: pass --no-patch-tokens.")
        if (side := self.config.latent_size) % min(config.patch, side):
            raise UserError(f"--patch {config.patch} does not divide a latent's side, {side}: change one.")
        self.compute = compute
        self.device = compute.device
        self.retrieves = config.autoencoder == "pca"  # it cannot decode, so real photos are shown
        self.encoder.requires_grad_(False).eval().to(self.device)
        self.autoencoder.requires_grad_(False).eval().to("cpu" if self.retrieves else self.device)  # as the loader's
        self.outputs: dict[str, Any] = {}  # by role, where the cache keeps what it makes
        # What a run reads off its training photos' features: their mean and deviation.
        self.fitted: dict[str, Any] = deepcopy(checkpoint.frozen.get("fitted", {})) if checkpoint else {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of each network: its weights too, unless the hub has them by its name."""
        networks = {role: getattr(self, role) for role in ROLES}
        return {"fitted": self.fitted} | {
            role: {"weights": {} if x.hub_name else x.state_dict(), "layout": x.layout, "digest": x.published_digest}
            for role, x in networks.items()
        }

    def encode(self, pictures: Tensor) -> Tensor:
        """All tokens (B, 1 + patches, D) of pictures (B, 3, H, W)."""
        with self.compute.autocast(self.encoder.width):
            return self.encoder(pictures.to(self.device)).float()

    def standardised(self, features: Tensor) -> Tensor:
        """An early layer's CLS token hardly differs between photos, and would count for nothing beside the last."""
        if "mean" not in self.fitted:
            return features
        return (features - self.fitted["mean"].to(features.device)) / self.fitted["deviation"].to(features.device)

    def features(self, pictures: Tensor) -> Tensor:
        """The CLS tokens (B, D) of pictures (B, 3, H, W)."""
        return self.standardised(torch.cat([self.encode(part)[:, 0] for part in pictures.split(BATCH)]))

    def last_layer(self, features: Tensor) -> Tensor:
        """That part of features (B, D) which knows kinds best, at unit length."""
        return F.normalize(features[:, -self.encoder.width :], dim=1)

    def context_tokens(self, contexts: Tensor) -> Tensor:
        """The set learner's input (B, N, T, D), from uint8 pictures (B, N, 3, H, W) unless they are cached tokens."""
        if contexts.is_floating_point():
            return contexts.to(self.device)
        return self.for_set_learner(self.encode(contexts.flatten(0, 1))).unflatten(0, contexts.shape[:2])

    def for_set_learner(self, tokens: Tensor) -> Tensor:
        """Of all tokens (B, 1 + patches, D), those that it reads."""
        return tokens[:, 1:] if self.config.patch_tokens else self.standardised(tokens[:, :1])

    def decode(self, latents: Tensor) -> Tensor:
        with self.compute.autocast(self.autoencoder.width):
            return self.autoencoder.decode(latents).cpu()
