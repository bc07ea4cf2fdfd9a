"""The whole method: infer a concept from a set, read its value off a query, draw new images with that value.

    context --encoder--> tokens --SetLearner--> directions --+
                                                             +-- project (Eq. 1-2) --> condition
    query ----encoder--> CLS token --query map---------------+                            |
                                                     noise --SiT, a flow (Eq. 3)--> target's latent

The encoder and the autoencoder that makes the latents are frozen; one flow loss trains all the rest.
Shapes: B sets, N context images, P query-target pairs a set, K directions, T tokens, D width.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Batch = dict[str, Tensor]  # context, query, target, noise, t and keep; `Batches` in data.py makes them
CONDITION_DROPOUT = 0.1  # the share of pairs that train the unconditional flow, which guidance needs


def setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Config:
    """Everything that decides a run's result. The defaults are the paper's; each is a flag of train.py."""

    encoder: str = setting("facebook/dinov2-with-registers-large", "a DINOv2 (hub name or folder), or `toy`")
    autoencoder: str = setting("stabilityai/sd-vae-ft-ema", "an SD VAE (hub name or folder), `toy` or `pca`")
    encoder_size: int = setting(224, "side of the pictures that the encoder sees")
    image_size: int = setting(256, "side of the pictures that come out")
    patch_tokens: bool = setting(True, "the paper's set learner, on patch tokens; else a light one, on cached tokens")
    feature_dim: int = setting(1024, "width of the encoder's tokens")
    latent_channels: int = setting(4, "channels of a latent")
    latent_size: int = setting(32, "side of a latent")
    fit_steps: int = setting(0, "steps that fit the toy's autoencoder")
    set_width: int = setting(1024, "width of the set learner")
    set_depth: int = setting(24, "blocks of the set learner")
    directions: int = setting(4, "directions that span a concept")
    direction_dim: int = setting(256, "length of a direction")
    adapter_width: int = setting(0, "hidden width of the MLPs on context and query features; 0 is linear")
    width: int = setting(1024, "width of the generator")
    depth: int = setting(24, "blocks of the generator")
    head_dim: int = setting(64, "width of an attention head")
    steps: int = setting(74_000, "optimiser steps")
    sets: int = setting(80, "context sets a step, over all devices")
    pairs: int = setting(30, "query-target pairs a set")
    max_set_size: int = setting(6, "each step draws its set size from 2 to this")
    lr: float = setting(1e-4, "Adam's learning rate")
    muon_lr: float = setting(0.0, "Muon's rate on the hidden matrices; 0 leaves them to Adam")
    warmup: int = setting(300, "steps over which the rates rise")
    decay: float = setting(0.0, "last share of the steps, over which the rates fall to zero")
    noisy_times: bool = setting(False, "draw t mostly near the noise, not uniformly")
    guidance: float = setting(3.0, "default guidance scale in sampling")
    eval_guidance: float = setting(4.0, "default guidance scale in evaluation")
    flow_steps: int = setting(50, "Euler steps in sampling")
    seed: int = setting(0, "seed of the weights, the episodes and the noise")

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.latent_channels, self.latent_size, self.latent_size


# fmt: off
LAPTOP = Config(  # what the CPU presets share; each departure from the paper is listed in docs/method.md
    encoder="facebook/dinov2-with-registers-small", encoder_size=112, feature_dim=384, patch_tokens=False,
    set_width=64, set_depth=2, directions=8, direction_dim=64, adapter_width=256, head_dim=16, max_set_size=7,
    lr=3e-3, muon_lr=0.01, warmup=30, decay=0.5, noisy_times=True, guidance=2.0, eval_guidance=2.0, flow_steps=32,
)
PRESETS = {
    "toy": replace(
        LAPTOP, encoder="toy", autoencoder="toy", encoder_size=36, image_size=36, feature_dim=16,
        latent_channels=16, latent_size=1, fit_steps=4000, width=64, depth=3,
        steps=5000, sets=96, pairs=4, lr=6e-3, muon_lr=0.02),
    "retrieval": replace(
        LAPTOP, autoencoder="pca", image_size=128, latent_channels=32, latent_size=1,
        width=96, depth=2, steps=3000, sets=96, pairs=4, guidance=4.0, eval_guidance=4.0),
    "tiny": replace(LAPTOP, image_size=64, latent_size=8, width=96, depth=4, steps=2000, sets=16, pairs=4, muon_lr=0.0),
    "B": Config(set_width=768, set_depth=12, width=768, depth=12, steps=100_000, sets=16, pairs=16, decay=0.2),
    "L": Config(),
}
# fmt: on


class Block(nn.Module):
    """A pre-norm transformer block. With a condition it is SiT's: adaLN-Zero steers each of its two halves."""

    def __init__(self, width: int, heads: int, modulated: bool = False, eps: float = 1e-6):
        super().__init__()
        self.heads = heads  # 0 leaves attention out, for a lone token that has nothing to attend to
        self.recompute = False  # activation checkpointing: saves memory for a second forward pass
        if heads:
            self.norm1 = nn.LayerNorm(width, eps, elementwise_affine=not modulated)
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps, elementwise_affine=not modulated)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.modulation = zero_linear(width, (6 if heads else 3) * width) if modulated else None

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))

    def update(self, x: Tensor, condition: Tensor | None) -> Tensor:
        if self.modulation is None:
            x = x + self.attend(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        shift, scale, gate, *rest = self.modulation(condition).split(x.shape[-1], dim=-1)
        if self.heads:
            x = x + gate * self.attend(self.norm1(x) * (1 + scale) + shift)
            shift, scale, gate = rest
        return x + gate * self.mlp(self.norm2(x) * (1 + scale) + shift)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:  # (B, T, D), (B, 1, D)
        if self.recompute:
            return checkpoint(self.update, x, condition, use_reentrant=False)
        return self.update(x, condition)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class ViT(nn.Module):
    """The encoder, whose weights pretrained.py loads: pixels (B, 3, H, W) -> CLS, then patch tokens (B, T, D)."""

    def __init__(self, size: int, patch: int, width: int, depth: int, heads: int, registers: int, eps: float):
        super().__init__()
        self.patchify = nn.Conv2d(3, width, patch, stride=patch)
        self.cls = nn.Parameter(torch.zeros(1, 1, width))
        self.registers = nn.Parameter(torch.zeros(1, registers, width))  # scratch space, with no position
        self.position = nn.Parameter(torch.zeros(1, 1 + (size // patch) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, heads, eps=eps) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patchify(pixels).flatten(2).mT
        x = torch.cat([self.cls.expand(len(pixels), -1, -1), patches], dim=1) + self.position
        x = self.blocks(torch.cat([x, self.registers.expand(len(pixels), -1, -1)], dim=1))
        return self.norm(x[:, : self.position.shape[1]])


class Adapter(nn.Module):
    """Maps frozen features to a new width. Departure: the small presets add an MLP to the paper's linear map."""

    def __init__(self, inputs: int, hidden: int, outputs: int):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.mlp = mlp(inputs, hidden, outputs) if hidden else None

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x) if self.mlp is None else self.linear(x) + self.mlp(x)


class SetLearner(nn.Module):
    """Sec. 3.2.1: context tokens (B, N, T, D) -> unit directions (B, K, D) that span the set's concept."""

    def __init__(self, config: Config):
        super().__init__()
        width = config.set_width
        self.centred = not config.patch_tokens
        self.embed = Adapter(config.direction_dim if self.centred else config.feature_dim, config.adapter_width, width)
        self.slots = nn.Parameter(0.02 * torch.randn(config.directions, width))  # one token a direction
        self.blocks = nn.Sequential(*(Block(width, width // config.head_dim) for _ in range(config.set_depth)))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.direction_dim))

    def forward(self, context: Tensor) -> Tensor:
        tokens = self.embed(context.flatten(1, 2))  # nothing marks an image's index, so order cannot matter
        if self.centred:  # Departure: half of a lone token shows how it differs from its set's mean
            relative, absolute = tokens.chunk(2, dim=-1)
            tokens = torch.cat([relative - relative.mean(1, keepdim=True), absolute], dim=-1)
        x = self.blocks(torch.cat([self.slots.expand(len(tokens), -1, -1), tokens], dim=1))
        return F.normalize(self.out(x[:, : len(self.slots)]), dim=-1)


def project(query: Tensor, directions: Tensor) -> Tensor:
    """Sec. 3.2.2: keep of each query (B, P, D) only what lies along its set's directions (B, K, D)."""
    coords = query @ directions.mT  # Eq. 1  (B, P, K)
    return coords @ directions  # Eq. 2  (B, P, D)


def sinusoids(values: Tensor, width: int) -> Tensor:
    angles = values[..., None] * 10_000 ** -torch.linspace(0, 1, width // 2, device=values.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class SiT(nn.Module):
    """Sec. 3.2.3: the velocity of noisy latents (B, C, H, W) at times t (B,), given a condition (B, D)."""

    position: Tensor

    def __init__(self, config: Config):
        super().__init__()
        width, self.patch = config.width, min(2, config.latent_size)
        self.side, numbers = config.latent_size // self.patch, config.latent_channels * self.patch**2
        grid = torch.cartesian_prod(torch.arange(self.side), torch.arange(self.side))
        self.register_buffer("position", sinusoids(grid, width // 2).flatten(1), persistent=False)
        self.embed = nn.Linear(numbers, width)
        self.time = mlp(min(256, width), width, width)
        self.condition = nn.Linear(config.direction_dim, width)
        heads = width // config.head_dim if self.side > 1 else 0
        self.blocks = nn.ModuleList(Block(width, heads, modulated=True) for _ in range(config.depth))
        self.modulation = zero_linear(width, 2 * width)
        self.out = zero_linear(width, numbers)

    def tokens(self, latents: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The latents' patches (B, T, D) and the time embedding (B, D)."""
        x = self.embed(F.pixel_unshuffle(latents, self.patch).flatten(2).mT) + self.position
        return x, self.time(sinusoids(1000 * t, min(256, x.shape[-1])))

    def denoise(self, x: Tensor, steer: Tensor) -> Tensor:
        """Tokens after the latents' own only inform them; experiments/visual_prompting.py appends some."""
        steer = F.silu(steer)[:, None]
        for block in self.blocks:
            x = block(x, steer)
        shift, scale = self.modulation(steer).chunk(2, dim=-1)
        x = self.out(F.layer_norm(x[:, : self.side**2], x.shape[-1:]) * (1 + scale) + shift)
        return F.pixel_shuffle(x.mT.unflatten(2, (self.side, self.side)), self.patch).float()

    def forward(self, latents: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        x, time = self.tokens(latents, t)
        return self.denoise(x, time + self.condition(condition))  # the projection joins the time embedding


# Rectified flow. Time runs from noise at t = 0 to data at t = 1, on a straight line.
Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]


def flow_loss(velocity: Velocity, target: Tensor, noise: Tensor, t: Tensor, condition: Tensor) -> Tensor:
    noisy = torch.lerp(noise, target, t[:, None, None, None])
    return F.mse_loss(velocity(noisy, t, condition), target - noise)  # Eq. 3


def flow_sample(velocity: Velocity, noise: Tensor, condition: Tensor, guidance: float, steps: int) -> Tensor:
    """Euler steps. Guidance moves away from the flow that has no condition: a scale of 1 is none."""
    x, both = noise, torch.cat([torch.zeros_like(condition), condition])
    for step in range(steps):
        t = torch.full((len(both),), step / steps, device=x.device)
        free, steered = velocity(torch.cat([x, x]), t, both).chunk(2)
        x = x + (free + guidance * (steered - free)) / steps
    return x


class VICIS(nn.Module):
    """The trained part. It sees frozen features only: context (B, N, T, D) and queries (B, P, D)."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.set_learner = SetLearner(config)
        self.query_map = Adapter(config.feature_dim, config.adapter_width, config.direction_dim)
        self.generator = SiT(config)

    def directions(self, context: Tensor) -> Tensor:
        """The concept that each set shows (B, K, D)."""
        if not self.config.patch_tokens:
            # Departure: lone tokens are read in the space that the directions lie in. Only queries train that map.
            context = F.layer_norm(self.query_map(context).detach(), [self.config.direction_dim])
        return self.set_learner(context)

    def instantiate(self, context: Tensor, query: Tensor) -> Tensor:
        """Each query's value of its set's concept (B, P, D). A set's P pairs share one pass of the set learner."""
        return project(self.query_map(query), self.directions(context))

    def loss(self, batch: Batch) -> Tensor:
        condition = self.instantiate(batch["context"], batch["query"])
        condition = condition * batch["keep"][..., None]  # zero for a few pairs: see CONDITION_DROPOUT
        pairs = (x.flatten(0, 1) for x in (batch["target"], batch["noise"], batch["t"], condition))
        return flow_loss(self.generator, *pairs)

    @torch.no_grad()
    def generate(self, context: Tensor, query: Tensor, noise: Tensor, guidance: float) -> Tensor:
        """Turn noise (B, P, C, H, W) into latents that keep each query's value of its set's concept."""
        condition = self.instantiate(context, query).flatten(0, 1)
        latents = flow_sample(self.generator, noise.flatten(0, 1), condition, guidance, self.config.flow_steps)
        return latents.view_as(noise)
