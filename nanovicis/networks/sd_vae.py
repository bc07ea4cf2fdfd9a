"""The VAE of Stable Diffusion, whose latents `small`, `B` and `L` generate."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanovicis.files import UserError
from nanovicis.networks.base import Network, digest_of, restore, to_bytes
from nanovicis.networks.hub import hub_name, read_settings, read_weights

# Older files of diffusers use the second name of each attention weight.
VAE_NAMES = {"to_q|query": "q", "to_k|key": "k", "to_v|value": "v", r"to_out\.0|proj_attn": "out"}


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.norm1 = group_norm(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = group_norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class PixelAttention(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.group_norm = group_norm(channels)
        self.q, self.k, self.v, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.group_norm(x).flatten(2).mT[:, None]  # one head
        mixed = F.scaled_dot_product_attention(self.q(tokens), self.k(tokens), self.v(tokens))
        return x + self.out(mixed[:, 0]).mT.reshape(x.shape)


def vae_half(half: str, widths: list[int], depth: int) -> dict[str, nn.Module]:
    """The layers of the VAE's encoder or decoder in running order, under their published names."""
    down = half == "encoder"
    deepest = widths[-1]
    middle: dict[str, nn.Module] = {
        "mid_block.resnets.0": Residual(deepest, deepest),
        "mid_block.attentions.0": PixelAttention(deepest),
        "mid_block.resnets.1": Residual(deepest, deepest),
    }
    way, widths = ("down", widths) if down else ("up", widths[::-1])
    stages: dict[str, nn.Module] = {}
    width = widths[0]
    for i, wider in enumerate(widths):
        for j in range(depth if down else depth + 1):
            stages[f"{way}_blocks.{i}.resnets.{j}"] = Residual(width, wider)
            width = wider
        if i < len(widths) - 1:
            stages[f"resize.{i}"] = nn.ZeroPad2d((0, 1, 0, 1)) if down else nn.Upsample(scale_factor=2)
            conv = nn.Conv2d(width, width, 3, stride=2) if down else nn.Conv2d(width, width, 3, padding=1)
            stages[f"{way}_blocks.{i}.{way}samplers.0.conv"] = conv
    layers = {
        "conv_in": nn.Conv2d(3 if down else 4, widths[0], 3, padding=1),
        **(stages | middle if down else middle | stages),
        "conv_norm_out": group_norm(width),
        "activation": nn.SiLU(),
        "conv_out": nn.Conv2d(width, 8 if down else 3, 3, padding=1),
    }
    return {f"{half}.{name}": layer for name, layer in layers.items()}


class VAE(Network):
    """Stable Diffusion's autoencoder: images <-> latents (B, 4, H / 8, W / 8) of about unit variance."""

    SCALE = 0.18215

    def __init__(self, layout: dict[str, Any]):
        size, widths, depth = layout["size"], layout["widths"], layout["depth"]
        super().__init__(size, (4, size // 8, size // 8))
        if size % 8:
            raise UserError(f"The VAE shrinks a picture eight times: make --image-size a multiple of 8, not {size}.")
        self.layout = layout
        self.width = max(widths)
        halves = {
            "encoder": {**vae_half("encoder", widths, depth), "quant_conv": nn.Conv2d(8, 8, 1)},
            "decoder": {"post_quant_conv": nn.Conv2d(4, 4, 1), **vae_half("decoder", widths, depth)},
        }
        self.encoder = nn.Sequential(*halves["encoder"].values())
        self.decoder = nn.Sequential(*halves["decoder"].values())
        self.places = {  # of the published names
            rf"^{re.escape(name)}\.": f"{half}.{i}." for half in halves for i, name in enumerate(halves[half])
        }

    @classmethod
    def load(cls, source: str, size: int) -> "VAE":
        settings = read_settings(source)
        if not {"block_out_channels", "layers_per_block"} <= set(settings):
            raise UserError(f"{source} is no Stable Diffusion VAE: name one such as stabilityai/sd-vae-ft-ema.")
        with torch.device("meta"):
            empty = cls({"size": size, "widths": settings["block_out_channels"], "depth": settings["layers_per_block"]})
        weights = read_weights(source, "diffusion_pytorch_model.safetensors", VAE_NAMES | empty.places)
        digest = digest_of(weights)
        vae = restore(lambda: empty, weights, source)
        vae.published_digest = digest
        vae.hub_name = hub_name(source)
        return vae.requires_grad_(False)

    def encode(self, images: Tensor) -> Tensor:
        pixels = (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)  # the layout of fast kernels
        return self.SCALE * self.encoder(pixels)[:, :4].float()  # the mean; the log-variance is dropped

    def decode(self, latents: Tensor) -> Tensor:
        latents = (latents / self.SCALE).contiguous(memory_format=torch.channels_last)
        return to_bytes((torch.cat([self.decoder(part).float() for part in latents.split(8)]) + 1) / 2)
