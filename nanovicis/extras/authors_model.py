"""The networks of the authors' published model, and their model.pt as a checkpoint of ours.

Its blocks are not the ViT's and SiT's that the paper names: they have RMSNorm, SwiGLU, and QK-norm with 2D RoPE.
The method around them is model.py's.
"""

import math
import re
from collections import OrderedDict
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from nanovicis import presets
from nanovicis.networks.base import Network, Weights, to_bytes
from nanovicis.networks.dinov2 import VIT_NAMES, DINOv2, for_our_vit
from nanovicis.networks.hub import renamed
from nanovicis.presets import Config

# fmt: off
UNUSED = re.compile(r"query$|(img_proj|norm|sampling_mode_enc|scalar_in_proj)\.|proj_scalar_|set_learner\.img_query$")
ENCODER = "set_learner.img_encoder.model.model."
AUTOENCODER = "ae.ae."
NAMES = {  # theirs -> ours
    r"^(time_emb|time_in_proj|direction_in_proj|mapping)\.": r"generator.\1.", r"^unet\.": "generator.",
    "^query_emb_proj": "query_map", r"sequence_encoder\.": "", "mid_level": "layers", r"mid_merge\.proj": "embed",
    r"mid_split\.norm": "norm", r"mid_split\.proj": "out", r"pos_emb\.": "", r"norm\.linear": "gain",
    r"attr_def_enc\.weight": "commonality", r"time_emb\.weight": "frequencies",
}
# fmt: on


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


def rounded_to_bf16(x: Tensor) -> Tensor:
    """The nearest bf16 number, ties to even, by its bits: MPS has no such type before macOS 14."""
    bits = x.view(torch.int32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view(torch.float32)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def cell_centres(side: int, device: torch.device) -> Tensor:
    """The (y, x) of each cell of a grid over [-1, 1], row by row (side * side, 2)."""
    line = (2 * torch.arange(side, device=device) + 1) / side - 1
    return torch.stack(torch.meshgrid(line, line, indexing="ij"), dim=-1).flatten(0, 1)


class Norm(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms(x) * self.scale


class Attention(nn.Module):
    freqs: Tensor

    def __init__(self, width: int, head_dim: int):
        super().__init__()
        self.gain = linear(width, width)
        self.qkv_proj = linear(width, 3 * width)
        self.out_proj = linear(width, width)
        self.scale = nn.Parameter(torch.ones(width // head_dim))  # the largest logit of each head
        self.register_buffer("freqs", torch.ones(2, width // head_dim, head_dim // 8))

    def forward(self, x: Tensor, positions: Tensor, c: Tensor) -> Tensor:
        qkv = self.qkv_proj(rms(x) * (1 + self.gain(c))).unflatten(-1, (3, len(self.scale), -1))
        qk, v = qkv[:, :, :2], qkv[:, :, 2]  # (B, T, 2, heads, head_dim)
        length = qk.norm(dim=-1, keepdim=True).float()
        qk = qk * torch.sqrt(self.scale[:, None] / (length**2 + 1e-6)).to(qk.dtype)
        angles = (positions[:, None, :, None] * self.freqs.transpose(0, 1)).flatten(2)  # (T, heads, y's then x's)
        angles = rounded_to_bf16(angles)[:, None]  # as they were in training
        cos, sin = angles.cos().to(qk.dtype), angles.sin().to(qk.dtype)
        count = angles.shape[-1]
        real, imaginary, still = qk.split([count, count, 2 * count], dim=-1)
        q, k = torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin, still], dim=-1).unbind(2)
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=1.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.gain = linear(width, width)
        self.up_proj = linear(width, 6 * width)
        self.down_proj = linear(3 * width, width)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        tokens = (rms(x) * (1 + self.gain(c))).flatten(0, 1)
        value, gate = (self.up_proj.weight @ tokens.T).chunk(2)  # weights on the left: a few percent faster in MKL
        return self.down_proj((value * F.silu(gate)).T).view_as(x)


class Layer(nn.Module):
    """Tokens (B, T, D) at positions (T, 2), with one conditioning vector (B, 1, D)."""

    IS_BLOCK = True  # it is compiled and recomputed as model.py's Block is

    def __init__(self, width: int, head_dim: int):
        super().__init__()
        self.self_attn = Attention(width, head_dim)
        self.ff = FeedForward(width)

    def forward(self, x: Tensor, positions: Tensor, c: Tensor) -> Tensor:
        x = x + self.self_attn(x, positions, c)
        return x + self.ff(x, c)


class ReleasedSetLearner(nn.Module):
    commonality: Tensor

    def __init__(self, config: Config):
        super().__init__()
        width = config.set_width
        self.reads_commonality = config.commonality
        self.seq_query = nn.Parameter(torch.zeros(1, width, config.directions))  # a slot in each column
        self.register_buffer("commonality", torch.zeros(width, 1))
        self.layers = nn.ModuleList(Layer(width, config.head_dim) for _ in range(config.set_depth))
        self.norm = Norm(width)
        self.out = linear(width, width)
        self.set_emb_out_proj = linear(width, config.direction_dim)

    def forward(self, context: Tensor) -> Tensor:
        sets, images, tokens, _ = context.shape
        slots = self.seq_query.mT.expand(sets, -1, -1)
        x = torch.cat([slots, context.flatten(1, 2)], dim=1)
        positions = cell_centres(math.isqrt(tokens), x.device).repeat(images, 1)
        positions = F.pad(positions, (0, 0, slots.shape[1], 0))  # the slots lie at (0, 0)
        c = self.commonality.view(1, 1, -1) * self.reads_commonality  # zero reads how the set varies
        for layer in self.layers:
            x = layer(x, positions, c)
        return self.set_emb_out_proj(self.out(self.norm(x[:, : slots.shape[1]])))


class MappingBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.norm = Norm(width)
        self.up_proj = linear(width, 6 * width)
        self.down_proj = linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up_proj(self.norm(x)).chunk(2, dim=-1)
        return x + self.down_proj(value * F.gelu(gate))


class ReleasedGenerator(nn.Module):
    """Their time runs from 1 at the noise to 0, and their Eq. 2 is a mean. This module speaks our conventions."""

    frequencies: Tensor

    def __init__(self, config: Config):
        super().__init__()
        width = config.width
        numbers = 4 * config.latent_channels  # in a patch
        self.directions = config.directions
        self.register_buffer("frequencies", torch.zeros(width // 2, 1))
        self.time_in_proj = linear(width, width)
        self.direction_in_proj = linear(config.direction_dim, width)
        blocks = nn.Sequential(MappingBlock(width), MappingBlock(width))
        self.mapping = nn.Sequential(OrderedDict(in_norm=Norm(width), blocks=blocks, out_norm=Norm(width)))
        self.embed = linear(numbers, width)
        self.layers = nn.ModuleList(Layer(width, config.head_dim) for _ in range(config.depth))
        self.norm = Norm(width)
        self.out = linear(width, numbers)

    def forward(self, latents: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        phases = 2 * math.pi * (1 - t[:, None]) * self.frequencies.T
        time = self.time_in_proj(torch.cat([phases.cos(), phases.sin()], dim=1))
        c = self.mapping(time + self.direction_in_proj(condition / self.directions))[:, None]
        batch, channels, height, _ = latents.shape
        side = height // 2
        patches = latents.reshape(batch, channels, side, 2, side, 2).permute(0, 2, 4, 3, 5, 1)  # (row, column, channel)
        x = self.embed(patches.reshape(batch, side * side, -1)).float()
        positions = cell_centres(side, latents.device)
        for layer in self.layers:
            x = layer(x, positions, c)
        return -self.out(self.norm(x)).view(patches.shape).permute(0, 5, 1, 3, 2, 4).reshape(latents.shape).float()


def released_networks(config: Config) -> tuple[nn.Module, nn.Module, nn.Module]:
    return linear(config.feature_dim, config.direction_dim), ReleasedSetLearner(config), ReleasedGenerator(config)


class ReleasedEncoder(DINOv2):
    """DINOv2 in our ViT. It is given the generator's 256 px, and shrinks them to 224 with no antialiasing."""

    resample = Image.Resampling.BILINEAR  # antialiased, as the authors' is

    def __init__(self, config: Config):
        self.inner_size = config.encoder_size * 7 // 8
        sizes = {"width": config.feature_dim, "depth": config.depth, "heads": config.feature_dim // config.head_dim}
        super().__init__({"size": self.inner_size, "patch": 14, "registers": 4, "eps": 1e-6, **sizes})
        self.size = config.encoder_size
        self.layout = None  # it follows from the settings

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(F.interpolate(images.float(), self.inner_size, mode="bilinear"))


def conv(inputs: int = 64, outputs: int = 64, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)


class ConvBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU(), conv())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.conv(x))


class TAESD(Network):
    """Ollin Boer Bohan's small autoencoder: images <-> latents (B, 4, H / 8, W / 8)."""

    resample = Image.Resampling.BILINEAR

    def __init__(self, size: int):
        super().__init__(size, (4, size // 8, size // 8))
        down: list[nn.Module] = [conv(inputs=3), ConvBlock()]
        up: list[nn.Module] = [conv(inputs=4), nn.ReLU()]
        for _ in range(3):
            down += [conv(stride=2, bias=False), ConvBlock(), ConvBlock(), ConvBlock()]
            up += [ConvBlock(), ConvBlock(), ConvBlock(), nn.Upsample(scale_factor=2), conv(bias=False)]
        self.encoder = nn.Sequential(*down, conv(outputs=4))
        self.decoder = nn.Sequential(*up, ConvBlock(), conv(outputs=3))

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images / 255)

    def decode(self, latents: Tensor) -> Tensor:
        return to_bytes(torch.cat([self.decoder(3 * torch.tanh(part / 3)) for part in latents.split(8)]))


def as_checkpoint(weights: Weights, source: object) -> dict[str, Any]:
    """Their state dict, which this empties, as the weights of VICIS, the encoder and the autoencoder."""

    def take(prefix: str) -> Weights:
        return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}

    config = presets.RELEASED
    vit = for_our_vit(renamed(take(ENCODER), VIT_NAMES), config.encoder_size // 16, source)
    theirs = {"encoder": renamed(vit, {"^": "vit."}), "autoencoder": renamed(take(AUTOENCODER), {r"\.layers": ""})}
    frozen = {role: {"weights": x, "layout": None, "digest": None} for role, x in theirs.items()}
    trained = renamed({name: tensor for name, tensor in take("").items() if not UNUSED.match(name)}, NAMES)
    model = {"kind": "VICIS", "preset": "released", "config": asdict(config), "weights": trained, "frozen": frozen}
    return model | {
        "dataset": "imagenet",
        "data": "data/imagenet",
        "tables": [],
        "tree": {},
        "seen": {"incomplete": True},
    }
