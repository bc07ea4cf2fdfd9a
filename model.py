"""The whole method: infer a concept from a set, read its value off a query, draw new images with that value.

    context --encoder--> tokens --SetLearner--> directions --+
                                                             +-- project (Eq. 1-2) --> condition
    query ----encoder--> feature --query map-----------------+                            |
                                                     noise --SiT, a flow (Eq. 3)--> target's latent

A concept is a way in which images differ, such as colour or breed. A value of it, which the paper calls an
instantiation, is red or pug. The set, or context, shows a concept in one of two ways, and a run here trains on one:
its images agree (all are red, so it means colour), or they vary (a pug, a husky and a poodle mean breed).

The target is a random image that shares only the query's value of the concept. The generator sees the query through
just K numbers, so the loss falls only if the directions pick out what the two share, and only the set tells them that.
In the paper, that one flow loss trains the set learner, the query map and the generator. Two other networks are frozen:

    encoder      a ViT. It turns an image into a CLS token, which we call its feature, and a token for each patch.
                 The set learner reads the patch tokens; in `toy`, `animals` and `retrieval`, just the feature.
    autoencoder  It turns an image into a latent, and a generated latent back into an image.

Start reading at `VICIS.forward`, at the end. Code that is marked "Departure" is off in the paper's preset, `L`, unless
you ask for it. Most of it helps the small presets to learn on a laptop.

Shapes: B sets (or pictures), N context images, P query-target pairs a set, K directions, T tokens, D the width of the
layer at hand, and C, H, W the channels and sides of an image.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]  # context, query, target, noise, t, keep, and maybe target_feature; see `Batches` in data.py
CLAMP_TIME = 0.9  # for `predict_target`: see the end of `SiT.forward`


def setting(default: Any, meaning: str, **rules: Any) -> Any:
    """A field that becomes a flag. Its rules are `least`, `above`, `most` and `choices`; `flag=False` hides it."""
    return field(default=default, metadata={"meaning": meaning, **rules})


@dataclass(frozen=True)
class Sizes:
    """What shapes the networks. The defaults are the paper's, and a field added here is a flag of train.py."""

    feature_dim: int = setting(1024, "width of the encoder's tokens", flag=False)
    latent_channels: int = setting(4, "channels of a latent; a published VAE has its own number", least=1)
    latent_size: int = setting(32, "side of a latent", flag=False)
    set_width: int = setting(1024, "width of the set learner", least=1)
    set_depth: int = setting(24, "blocks of the set learner", least=1)
    centre: bool = setting(False, "the set learner reads how far each token lies from its set's median")
    directions: int = setting(4, "directions that span a concept", least=1)
    direction_dim: int = setting(256, "length of a direction", least=1)
    orthogonal: bool = setting(False, "make a set's directions orthogonal, so that none repeats another")
    adapter_width: int = setting(0, "hidden width of the MLPs on context and query features; 0 is linear", least=0)
    width: int = setting(1024, "width of the generator", least=1)
    depth: int = setting(24, "blocks of the generator", least=1)
    head_dim: int = setting(64, "width of an attention head", least=1)
    patch: int = setting(2, "side of the generator's patches", least=1)
    predict_target: bool = setting(False, "the generator gives the clean target, and the velocity follows from it")


class Block(nn.Module):
    """A pre-norm transformer block. Modulated, a vector shifts, scales and gates each half (adaLN-Zero)."""

    def __init__(self, width: int, heads: int, modulated: bool = False, eps: float = 1e-6):
        super().__init__()
        self.heads = heads  # 0 leaves attention out: some small presets have a latent of just one token
        if heads:
            self.norm1 = nn.LayerNorm(width, eps, elementwise_affine=not modulated)
            self.qkv = nn.Linear(width, 3 * width)
            self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps, elementwise_affine=not modulated)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.modulation = zero_linear(width, (6 if heads else 3) * width) if modulated else None

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if q.is_cpu and q.dtype == torch.bfloat16 and q.requires_grad and x.shape[1] < 128:
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v  # torch's own kernel is eight times slower here
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))

    def forward(self, x: Tensor, c: Tensor | None = None) -> Tensor:  # (B, T, D), and the conditioning vector (B, 1, D)
        if self.modulation is None:
            x = x + self.attend(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        modulations = self.modulation(c).split(x.shape[-1], dim=-1)
        if self.heads:
            attention_shift, attention_scale, attention_gate = modulations[:3]
            x = x + attention_gate * self.attend(self.norm1(x) * (1 + attention_scale) + attention_shift)
        mlp_shift, mlp_scale, mlp_gate = modulations[-3:]
        return x + mlp_gate * self.mlp(self.norm2(x) * (1 + mlp_scale) + mlp_shift)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class ViT(nn.Module):
    """The frozen encoder, such as DINOv2: pixels (B, 3, H, W) -> a summary token (CLS), then patch tokens (B, T, D).

    Departure: a token may join the outputs of several evenly spaced `layers`, since the early ones keep more colour.
    """

    def __init__(
        self, size: int, patch: int, width: int, depth: int, heads: int, registers: int, eps: float, layers: int = 1
    ):
        super().__init__()
        self.patchify = nn.Conv2d(3, width, patch, stride=patch)
        self.cls = nn.Parameter(torch.zeros(1, 1, width))
        self.registers = nn.Parameter(torch.zeros(1, registers, width))  # scratch space, with no position
        self.position = nn.Parameter(torch.zeros(1, 1 + (size // patch) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, heads, eps=eps) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps)
        self.read_after = {depth - i * depth // layers for i in range(layers)}  # four of twelve are 3, 6, 9 and 12

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patchify(pixels).flatten(2).mT
        x = torch.cat([self.cls.expand(len(pixels), -1, -1), patches], dim=1) + self.position
        x = torch.cat([x, self.registers.expand(len(pixels), -1, -1)], dim=1)
        outputs = []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if number in self.read_after:
                outputs.append(self.norm(x[:, : self.position.shape[1]]))
        return torch.cat(outputs, dim=-1)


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

    def __init__(self, sizes: Sizes):
        super().__init__()
        width = sizes.set_width
        self.centre = sizes.centre
        self.embed: nn.Module = Adapter(sizes.feature_dim, sizes.adapter_width, width)
        # One token for each direction. Drawn at the usual 0.02, they would all give the same direction.
        self.slots = nn.Parameter(torch.randn(sizes.directions, width))
        self.blocks = nn.Sequential(*(Block(width, width // sizes.head_dim) for _ in range(sizes.set_depth)))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sizes.direction_dim))

    def forward(self, context: Tensor) -> Tensor:
        tokens = self.embed(context.flatten(1, 2))  # nothing marks an image's index, so order cannot matter
        if self.centre:  # Departure, with one token an image: what a set agrees on becomes zero, be it red or blue
            tokens = (tokens - tokens.median(dim=1, keepdim=True).values).abs()
        x = self.blocks(torch.cat([self.slots.expand(len(tokens), -1, -1), tokens], dim=1))
        return self.out(x[:, : len(self.slots)])


def project(query: Tensor, directions: Tensor) -> Tensor:
    """Sec. 3.2.2: keep of each query (B, P, D) only what lies along its set's directions (B, K, D).

    Orthogonal directions make this a true projection. Otherwise what lies along several counts several times.
    """
    coords = query @ directions.mT  # Eq. 1  (B, P, K)
    return coords @ directions  # Eq. 2  (B, P, D)


def gram_schmidt(vectors: Tensor) -> Tensor:
    """Departure: orthogonal unit vectors (B, K, D). The paper's may overlap, and then learn more slowly."""
    done = vectors[:, :0]
    for vector in vectors.split(1, dim=1):
        new_part = vector - project(vector, done)
        done = torch.cat([done, F.normalize(new_part, dim=-1)], dim=1)
    return done


def in_fp32(x: Tensor) -> torch.autocast:
    """Turns bf16 off on the device of `x`: it would blur the directions and the coordinates."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def sinusoids(values: Tensor, width: int) -> Tensor:
    angles = values[..., None] * 10_000 ** -torch.linspace(0, 1, width // 2, device=values.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class SiT(nn.Module):
    """The generator (Sec. 3.2.3): the velocity of noisy latents (B, C, H, W) at times (B,), given conditions (B, D)."""

    position: Tensor

    def __init__(self, sizes: Sizes):
        super().__init__()
        width = sizes.width
        self.patch = min(sizes.patch, sizes.latent_size)
        self.side = sizes.latent_size // self.patch  # patches along a side
        numbers = sizes.latent_channels * self.patch**2  # in one patch
        self.predict_target = sizes.predict_target
        line = torch.arange(self.side)
        position = sinusoids(torch.cartesian_prod(line, line), width // 2).flatten(1)
        self.register_buffer("position", position, persistent=False)
        self.embed = nn.Linear(numbers, width)
        self.time = mlp(min(256, width), width, width)
        self.condition = nn.Linear(sizes.direction_dim, width)
        heads = width // sizes.head_dim if self.side > 1 else 0
        self.blocks = nn.ModuleList(Block(width, heads, modulated=True) for _ in range(sizes.depth))
        self.modulation = zero_linear(width, 2 * width)
        self.out = zero_linear(width, numbers)

    def add_condition(self, x: Tensor, time: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Add it to the time embedding. experiments/visual_prompting.py overrides this, to append tokens to x."""
        return x, time + self.condition(condition)

    def forward(self, latents: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        x = self.embed(F.pixel_unshuffle(latents, self.patch).flatten(2).mT)  # patches (B, T, D)
        time = self.time(sinusoids(1000 * t, min(256, x.shape[-1])))  # (B, D)
        x, c = self.add_condition(x + self.position.to(x.dtype), time, condition)
        c = F.silu(c)[:, None]
        for block in self.blocks:
            x = block(x, c)
        shift, scale = self.modulation(c).chunk(2, dim=-1)
        x = x[:, : self.side**2]  # the latent's own tokens; only Visual Prompting has others
        x = self.out(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        output = F.pixel_shuffle(x.mT.unflatten(2, (self.side, self.side)), self.patch).float()
        if self.predict_target:  # Departure (Li and He, 2025): a narrow network need not carry the noise through
            # The velocity is the way to the target, divided by the time that is left. Near t = 1 that would blow errors
            # up, so the divisor stops shrinking at CLAMP_TIME. Later times train by the same loss, but what fits there
            # is no longer the clean target. So from then on, sampling keeps its last velocity (nanovicis/fields.py).
            return (output - latents) / (1 - t[:, None, None, None]).clamp(min=1 - CLAMP_TIME)
        return output


# Rectified flow. Time runs from noise at t = 0 to data at t = 1, on a straight line.
Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]  # the generator: of latents, their times and their conditions
Field = Callable[[Tensor, float], Tensor]  # the velocity that sampling follows: of latents and one time


def flow_loss(velocity: Velocity, target: Tensor, noise: Tensor, t: Tensor, condition: Tensor) -> Tensor:
    noisy = torch.lerp(noise, target, t[:, None, None, None])
    return F.mse_loss(velocity(noisy, t, condition), target - noise)  # Eq. 3


def flow_sample(field: Field, noise: Tensor, steps: int) -> Tensor:
    """Euler's method."""
    x = noise
    for step in range(steps):
        x = x + field(x, step / steps) / steps
    return x


def guided(velocity: Velocity, conditions: list[Tensor], scale: float) -> Field:
    """Classifier-free guidance, which exaggerates what the condition adds to the velocity. A scale of 1 is none."""

    def field(x: Tensor, t: float) -> Tensor:
        unconditional, conditional = velocities(velocity, conditions, x, t)
        return unconditional + scale * (conditional - unconditional)

    return field


def velocities(velocity: Velocity, conditions: list[Tensor], x: Tensor, t: float) -> tuple[Tensor, Tensor]:
    """Without the condition (B, D) and with it, in one pass.

    Departure: the paper has one condition. With two, as of a colour and a shape, their effects add (Liu et al., 2022).
    """
    batch = [torch.zeros_like(conditions[0]), *conditions]
    times = torch.full((len(batch) * len(x),), t, device=x.device)
    unconditional, *conditionals = velocity(torch.cat([x] * len(batch)), times, torch.cat(batch)).split(len(x))
    return unconditional, unconditional + sum(v - unconditional for v in conditionals)


def contrastive_loss(queries: Tensor, targets: Tensor, count: int, weight: float = 0.3) -> Tensor:
    """Departure: each projected query (B, P, D) must lie nearer to its own projected target than to the other pairs'.

    The flow loss gives little signal for attributes that cover few pixels, such as a small thing's colour.
    `count` is the number of directions. Two pairs may have the same value, so the loss never reaches zero.
    """
    distances = (queries[:, :, None] - targets[:, None]).square().sum(-1) / count  # (B, P, P)
    return -weight * F.log_softmax(-distances, dim=-1).diagonal(dim1=1, dim2=2).mean()  # a cross-entropy


class VICIS(nn.Module):
    """The trained part. It sees frozen features only: context (B, N, T, D) and queries (B, P, D)."""

    def __init__(self, sizes: Sizes, networks: tuple[nn.Module, nn.Module, nn.Module] | None = None):
        """`networks` replace the query map, the set learner and the generator, as the authors' weights need."""
        super().__init__()
        query_map, set_learner, generator = networks or (
            Adapter(sizes.feature_dim, sizes.adapter_width, sizes.direction_dim),
            SetLearner(sizes),
            SiT(sizes),
        )
        self.sizes = sizes
        self.set_learner = set_learner
        self.query_map = query_map
        self.generator = generator

    def directions(self, context: Tensor) -> Tensor:
        """The concept that each set shows, as unit vectors (B, K, D)."""
        vectors = self.set_learner(context).float()
        with in_fp32(vectors):
            return gram_schmidt(vectors) if self.sizes.orthogonal else F.normalize(vectors, dim=-1)

    def instantiate(self, context: Tensor, query: Tensor) -> Tensor:
        """For sampling: each query's value of its set's concept (B, P, D)."""
        return self.condition(self.directions(context), query)

    def condition(self, directions: Tensor, query: Tensor) -> Tensor:
        """All that the generator learns of each query (B, P, D)."""
        with in_fp32(query):
            query = self.query_map(query.float())
            return project(query, directions)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses by name, of which "loss" is the flow's. Training minimises their sum, and logs each."""
        directions = self.directions(batch["context"])  # 1. the set names a concept; its P pairs share this pass
        condition = self.condition(directions, batch["query"])  # 2. the query picks a value of it (Eq. 1-2)
        kept = condition * batch["keep"][..., None]  # a few pairs drop it, for classifier-free guidance
        target, noise, t = (batch[name].flatten(0, 1) for name in ("target", "noise", "t"))  # each pair on its own
        losses = {"loss": flow_loss(self.generator, target, noise, t, kept.flatten(0, 1))}  # 3. the flow (Eq. 3)

        if "target_feature" in batch:  # Departure: --contrastive
            of_targets = self.condition(directions, batch["target_feature"])
            losses["contrastive"] = contrastive_loss(condition, of_targets, self.sizes.directions)
        return losses
