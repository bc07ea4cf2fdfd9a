"""The whole method: infer a concept from a set, read its value off a query, draw new images with that value.

    context --encoder--> tokens --SetLearner--> directions --+
                                                             +-- project (Eq. 1-2) --> condition
    query ----encoder--> CLS token --query map---------------+                            |
                                                     noise --SiT, a flow (Eq. 3)--> target's latent

The encoder and the autoencoder that makes the latents are frozen; one flow loss trains all the rest.
Start reading at `VICIS.loss`, at the end. Shapes: B sets (or pictures), N context images, P query-target pairs a set,
K directions, T tokens, D a layer's width, and C, H, W the channels and sides of a picture or latent.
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


def architecture(default: Any, meaning: str) -> Any:
    """A setting that shapes the weights, so that a checkpoint fixes it for good."""
    return field(default=default, metadata={"help": meaning, "fixed_for": ("resuming", "fine-tuning")})


def recipe(default: Any, meaning: str) -> Any:
    """A setting that holds for a whole run."""
    return field(default=default, metadata={"help": meaning, "fixed_for": ("resuming",)})


def adjustable(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning, "fixed_for": ()})


@dataclass(frozen=True)
class Config:
    """A run's settings. The defaults are the paper's; each is a flag of train.py."""

    encoder: str = architecture("facebook/dinov2-with-registers-large", "a DINOv2 (hub name or folder), or `toy`")
    autoencoder: str = architecture("stabilityai/sd-vae-ft-ema", "an SD VAE (hub name or folder), pixels, pca or toy")
    encoder_size: int = architecture(224, "side of the pictures that the encoder sees")
    image_size: int = architecture(256, "side of the pictures that come out")
    feature_dim: int = architecture(1024, "width of the encoder's tokens; it follows the encoder")
    latent_channels: int = architecture(4, "channels of a latent; free for `toy` and `pca` alone")
    latent_size: int = architecture(32, "side of a latent; it follows the autoencoder")
    fit_steps: int = architecture(0, "steps that fit the toy's autoencoder")
    patch_tokens: bool = architecture(True, "the paper's set learner, on patch tokens; else a light one, on CLS tokens")
    set_width: int = architecture(1024, "width of the set learner")
    set_depth: int = architecture(24, "blocks of the set learner")
    directions: int = architecture(4, "directions that span a concept")
    direction_dim: int = architecture(256, "length of a direction")
    orthogonal: bool = architecture(False, "make a set's directions orthogonal, so that they cannot fall together")
    adapter_width: int = architecture(0, "hidden width of the MLPs on context and query features; 0 is linear")
    width: int = architecture(1024, "width of the generator")
    depth: int = architecture(24, "blocks of the generator")
    head_dim: int = architecture(64, "width of an attention head")
    patch: int = architecture(2, "side of the generator's patches")
    predict_target: bool = architecture(False, "the generator gives the clean target, and the velocity follows from it")

    sets: int = recipe(80, "context sets a step, over all devices")
    pairs: int = recipe(30, "query-target pairs a set")
    max_set_size: int = recipe(6, "each step draws its set size from 2 to this")
    warmup: int = recipe(300, "steps over which the rates rise")
    decay: float = recipe(0.0, "last share of the steps, over which the rates fall to zero")
    weight_decay: float = recipe(0.0, "how fast Muon shrinks its matrices, as a share of its rate")
    noisy_times: bool = recipe(False, "draw t as sigmoid(N(-time_shift, 1)), not uniformly")
    time_shift: float = recipe(0.7, "with --noisy-times: higher is nearer the noise")
    commonality: bool = recipe(False, "the authors' model only: read a set for what it shares, not for how it varies")
    seed: int = recipe(0, "seed of the weights, the episodes and the noise")

    steps: int = adjustable(74_000, "optimiser steps")
    lr: float = adjustable(1e-4, "Adam's learning rate")
    muon_lr: float = adjustable(0.0, "Muon's rate, on every matrix whose sides are 32 or more; 0 leaves them to Adam")
    guidance: float = adjustable(3.0, "default guidance scale in sampling")
    eval_guidance: float = adjustable(4.0, "default guidance scale in evaluation")
    guide_until: float = adjustable(1.0, "the time at which guidance ends; 0 is the noise, 1 the data")
    keep_brightness: bool = adjustable(False, "for --autoencoder pixels: guidance may not brighten or dim a picture")
    flow_steps: int = adjustable(50, "Euler steps in sampling")
    eval_episodes: int = adjustable(100, "default results a task in evaluation; 0 shares about 1,000 among the tasks")
    final_score: bool = adjustable(False, "end the run with its score")
    cache_patches: bool = adjustable(False, "cache the context's patch tokens; else the encoder runs at every step")
    micro_sets: int = adjustable(5, "most sets on a device at once; 0 is all")
    threads: int = adjustable(0, "CPU threads in training; 0 is one for each core")
    use_gpu: bool = adjustable(True, "let --device auto take a GPU")
    compile: bool = adjustable(True, "use torch.compile; as a preset's default, only on CUDA and if it works there")

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.latent_channels, self.latent_size, self.latent_size


# fmt: off
LAPTOP = Config(  # what the CPU presets share; each departure from the paper is listed in docs/method.md
    encoder="facebook/dinov2-with-registers-small", feature_dim=384, set_width=64, set_depth=2, directions=8,
    direction_dim=64, adapter_width=256, lr=3e-3, muon_lr=0.01, warmup=30, decay=0.5, noisy_times=True,
    final_score=True, micro_sets=0, compile=False,
)
PRESETS = {
    "toy": replace(
        LAPTOP, encoder="toy", autoencoder="toy", encoder_size=36, image_size=36, fit_steps=2500, feature_dim=16,
        latent_channels=16, latent_size=1, patch_tokens=False, width=64, depth=3, head_dim=16,
        steps=4000, sets=32, pairs=24, max_set_size=7, lr=6e-3, muon_lr=0.02, decay=0.9, weight_decay=0.03,
        time_shift=0.0, guidance=1.8, eval_guidance=1.8, flow_steps=24, threads=1, use_gpu=False),
    "tiny": replace(
        LAPTOP, autoencoder="pixels", encoder_size=56, image_size=32, latent_channels=3, cache_patches=True,
        orthogonal=True, adapter_width=128, width=128, depth=2, head_dim=32, patch=8, predict_target=True,
        steps=3000, sets=8, pairs=14, max_set_size=5, weight_decay=0.1, time_shift=2.0,
        guidance=5.0, eval_guidance=5.0, guide_until=0.5, keep_brightness=True, flow_steps=20, eval_episodes=0),
    "retrieval": replace(
        LAPTOP, autoencoder="pca", encoder_size=112, image_size=128, latent_channels=32, latent_size=1,
        patch_tokens=False, width=96, depth=2, head_dim=16, steps=3000, sets=96, pairs=4, max_set_size=7,
        guidance=4.0, flow_steps=32, eval_episodes=20),
    "B": Config(set_width=768, set_depth=12, width=768, depth=12, steps=100_000, sets=16, pairs=16, decay=0.2),
    "L": Config(),
}
# fmt: on


class Block(nn.Module):
    """A pre-norm transformer block. Modulated, it is SiT's: adaLN-Zero steers each of its two halves."""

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

    def update(self, x: Tensor, steer: Tensor | None) -> Tensor:
        if self.modulation is None:
            x = x + self.attend(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        modulations = self.modulation(steer).split(x.shape[-1], dim=-1)
        if self.heads:
            attention_shift, attention_scale, attention_gate = modulations[:3]
            x = x + attention_gate * self.attend(self.norm1(x) * (1 + attention_scale) + attention_shift)
        mlp_shift, mlp_scale, mlp_gate = modulations[-3:]
        return x + mlp_gate * self.mlp(self.norm2(x) * (1 + mlp_scale) + mlp_shift)

    def forward(self, x: Tensor, steer: Tensor | None = None) -> Tensor:  # (B, T, D), (B, 1, D)
        return checkpoint(self.update, x, steer, use_reentrant=False) if self.recompute else self.update(x, steer)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class ViT(nn.Module):
    """The encoder: pixels (B, 3, H, W) -> CLS, then patch tokens (B, T, D)."""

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
    """Sec. 3.2.1: context tokens (B, N, T, D) -> K vectors (B, K, D) that span the set's concept."""

    def __init__(self, config: Config, inputs: int):
        super().__init__()
        width = config.set_width
        self.embed = Adapter(inputs, config.adapter_width, width)
        spread = 1 if config.orthogonal else 0.02  # Gram-Schmidt needs vectors that differ from the start
        self.slots = nn.Parameter(spread * torch.randn(config.directions, width))  # one token a direction
        self.blocks = nn.Sequential(*(Block(width, width // config.head_dim) for _ in range(config.set_depth)))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.direction_dim))

    def read(self, tokens: Tensor) -> Tensor:
        return self.embed(tokens)

    def forward(self, context: Tensor) -> Tensor:
        tokens = self.read(context.flatten(1, 2))  # nothing marks an image's index, so order cannot matter
        x = self.blocks(torch.cat([self.slots.expand(len(tokens), -1, -1), tokens], dim=1))
        return self.out(x[:, : len(self.slots)])


class LightSetLearner(SetLearner):
    """Departure: it has one token an image, and reads that in the space that the directions lie in."""

    def __init__(self, config: Config, query_map: nn.Module):
        super().__init__(config, config.direction_dim)
        self.query_map = query_map.forward  # as a method, so that its weights stay VICIS's alone

    def read(self, tokens: Tensor) -> Tensor:
        mapped = self.query_map(tokens).detach()  # only queries train it
        relative, absolute = self.embed(F.layer_norm(mapped, mapped.shape[-1:])).chunk(2, dim=-1)
        return torch.cat([relative - relative.mean(1, keepdim=True), absolute], dim=-1)  # how each differs from its set


def project(query: Tensor, directions: Tensor) -> Tensor:
    """Sec. 3.2.2: keep of each query (B, P, D) only what lies along its set's directions (B, K, D).

    The paper does not make them orthogonal, so what lies along several of them counts several times.
    """
    coords = query @ directions.mT  # Eq. 1  (B, P, K)
    return coords @ directions  # Eq. 2  (B, P, D)


def gram_schmidt(vectors: Tensor) -> Tensor:
    """Departure: orthogonal unit vectors (B, K, D). Left free, a small model's directions fall onto one or two."""
    done = vectors[:, :0]
    for vector in vectors.split(1, dim=1):
        done = torch.cat([done, F.normalize(vector - project(vector, done), dim=-1)], dim=1)
    return done


def sinusoids(values: Tensor, width: int) -> Tensor:
    angles = values[..., None] * 10_000 ** -torch.linspace(0, 1, width // 2, device=values.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class SiT(nn.Module):
    """Sec. 3.2.3: the velocity of noisy latents (B, C, H, W) at times t (B,), given a condition (B, D)."""

    position: Tensor

    def __init__(self, config: Config):
        super().__init__()
        width, self.patch = config.width, min(config.patch, config.latent_size)
        self.side, numbers = config.latent_size // self.patch, config.latent_channels * self.patch**2
        self.predict_target = config.predict_target
        line = torch.arange(self.side, device="cpu")  # no checkpoint holds it, so it is made even on the meta device
        self.register_buffer("position", sinusoids(torch.cartesian_prod(line, line), width // 2).flatten(1), False)
        self.embed = nn.Linear(numbers, width)
        self.time = mlp(min(256, width), width, width)
        self.condition = nn.Linear(config.direction_dim, width)
        heads = width // config.head_dim if self.side > 1 else 0
        self.blocks = nn.ModuleList(Block(width, heads, modulated=True) for _ in range(config.depth))
        self.modulation = zero_linear(width, 2 * width)
        self.out = zero_linear(width, numbers)

    def embeddings(self, latents: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The latents' patches (B, T, D) and the time (B, D)."""
        x = self.embed(F.pixel_unshuffle(latents, self.patch).flatten(2).mT) + self.position
        return x, self.time(sinusoids(1000 * t, min(256, x.shape[-1])))

    def inputs(self, latents: Tensor, t: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        x, time = self.embeddings(latents, t)
        return x, time + self.condition(condition)  # the projection joins the time embedding

    def forward(self, latents: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        x, steer = self.inputs(latents, t, condition)
        steer = F.silu(steer)[:, None]
        for block in self.blocks:
            x = block(x, steer)
        shift, scale = self.modulation(steer).chunk(2, dim=-1)
        x = x[:, : self.side**2]  # the latent's own tokens, if a subclass has added others
        x = self.out(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        output = F.pixel_shuffle(x.mT.unflatten(2, (self.side, self.side)), self.patch).float()
        if self.predict_target:  # Departure (Li and He, 2025): a narrow network need not carry the noise through
            return (output - latents) / (1 - t[:, None, None, None]).clamp(min=0.1)
        return output


# Rectified flow. Time runs from noise at t = 0 to data at t = 1, on a straight line.
Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]


def flow_loss(velocity: Velocity, target: Tensor, noise: Tensor, t: Tensor, condition: Tensor) -> Tensor:
    noisy = torch.lerp(noise, target, t[:, None, None, None])
    return F.mse_loss(velocity(noisy, t, condition), target - noise)  # Eq. 3


def flow_sample(velocity: Velocity, noise: Tensor, condition: Tensor, config: Config) -> Tensor:
    """Euler steps. Guidance moves away from the flow that has no condition: a scale of 1 is none."""
    x, both = noise, torch.cat([torch.zeros_like(condition), condition])
    for step in range(config.flow_steps):
        now = step / config.flow_steps
        t = torch.full((len(both),), now, device=x.device)
        free, steered = velocity(torch.cat([x, x]), t, both).chunk(2)
        push = (config.guidance - 1) * (steered - free) if now < config.guide_until else torch.zeros_like(x)
        if config.keep_brightness:  # Departure: drop the part that would only scale the picture's light
            above_black = x + (1 - now) * steered + 1  # the picture that this velocity leads to; black is -1
            light = F.normalize(above_black.flatten(1), dim=1).view_as(x)
            push = push - (push * light).sum((1, 2, 3), keepdim=True) * light
        x = x + (steered + push) / config.flow_steps
    return x


class VICIS(nn.Module):
    """The trained part. It sees frozen features only: context (B, N, T, D) and queries (B, P, D)."""

    def __init__(self, config: Config, networks: tuple[nn.Module, nn.Module, nn.Module] | None = None):
        """`networks` are a set learner, a query map and a generator; by default, those above."""
        super().__init__()
        if networks is None:
            query_map = Adapter(config.feature_dim, config.adapter_width, config.direction_dim)
            full = config.patch_tokens
            set_learner = SetLearner(config, config.feature_dim) if full else LightSetLearner(config, query_map)
            networks = set_learner, query_map, SiT(config)
        self.set_learner, self.query_map, self.generator = networks
        self.orthogonal = config.orthogonal

    def directions(self, context: Tensor) -> Tensor:
        """The concept that each set shows, as unit vectors (B, K, D)."""
        vectors = self.set_learner(context).float()
        return gram_schmidt(vectors) if self.orthogonal else F.normalize(vectors, dim=-1)

    def instantiate(self, context: Tensor, query: Tensor) -> Tensor:
        """Each query's value of its set's concept (B, P, D). A set's P pairs share one pass of the set learner."""
        directions = self.directions(context)
        with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):  # bf16 would blur the coordinates
            return project(self.query_map(query.float()), directions)

    def loss(self, batch: Batch) -> Tensor:
        condition = self.instantiate(batch["context"], batch["query"])
        condition = condition * batch["keep"][..., None]  # zero for a few pairs: see CONDITION_DROPOUT
        pairs = (x.flatten(0, 1) for x in (batch["target"], batch["noise"], batch["t"], condition))
        return flow_loss(self.generator, *pairs)
