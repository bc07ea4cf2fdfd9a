"""Published weights in our own modules: DINOv2, the Stable Diffusion VAE and ImageNet classifiers.

Each is named by its repository on huggingface.co, or by a folder that holds the same files.
All take uint8 images (B, 3, H, W).
"""

import json
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import ViT
from nanovicis.hierarchy import imagenet_classes

Weights = dict[str, Tensor]


def fetch(source: str, filename: str) -> Path:
    """A published file. Once it is on the disk the network is never asked again."""
    if Path(source).is_dir():
        return Path(source, filename)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # here, so the toy runs without it

    try:
        stored = try_to_load_from_cache(source, filename)
        return Path(stored if isinstance(stored, str) else hf_hub_download(source, filename))
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        raise OSError(
            f"Cannot download {filename} of {source} from huggingface.co ({type(error).__name__}): "
            "check the name and the connection, or give a folder that holds the file."
        ) from error


def read_weights(source: str, filename: str, renames: dict[str, str]) -> tuple[Weights, str]:
    """The tensors under our names, and a stamp for the cache that changes when the file does."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = fetch(source, filename)
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path.resolve()} is damaged: delete it and run again.") from error
    for theirs, ours in renames.items():
        weights = {re.sub(theirs, ours, name): tensor for name, tensor in weights.items()}
    return weights, f"{source} {path.stat().st_size} {path.stat().st_mtime_ns}"


# fmt: off
VIT_NAMES = {  # of transformers' DINOv2 and ViT, and of timm's ViT
    r"^vit\.": "", r"^embeddings\.": "", r"^encoder\.layer": "blocks", "^layernorm": "norm", "^classifier": "head",
    r"^patch_embed\w*\.proj\w*": "patchify", "cls_token": "cls", "register_tokens": "registers",
    "position_embeddings|pos_embed": "position", "layernorm_before": "norm1", "layernorm_after": "norm2",
    r"attention\.output\.dense": "proj", r"intermediate\.dense": "fc1", r"output\.dense": "fc2",
    r"attention\.attention\.|attn\.|mlp\.": "",
}
VAE_NAMES = {  # older files of diffusers use the second name of each attention weight
    "to_q|query": "q", "to_k|key": "k", "to_v|value": "v", r"to_out\.0|proj_attn": "out",
}
# fmt: on


def load_vit(source: str, size: int) -> tuple[ViT, Weights, str]:
    """A published ViT for pictures of side `size`, the weights that it has no place for, and the file's stamp."""
    settings = json.loads(fetch(source, "config.json").read_bytes())
    weights, stamp = read_weights(source, "model.safetensors", VIT_NAMES)
    if "patchify.weight" not in weights:
        raise ValueError(f"{source} is not a ViT: name one such as facebook/dinov2-with-registers-small.")
    width, _, patch, _ = weights["patchify.weight"].shape
    depth = sum(name.endswith("fc1.bias") for name in weights)
    for block in (f"blocks.{i}." for i in range(depth)):
        for kind in ("weight", "bias"):
            if f"{block}qkv.{kind}" not in weights:
                parts = [weights.pop(f"{block}{part}.{kind}") for part in ("query", "key", "value")]
                weights[f"{block}qkv.{kind}"] = torch.cat(parts)
        for scale, layer in (("layer_scale1", "proj"), ("layer_scale2", "fc2")):
            # DINOv2 scales each channel after these layers; frozen, that folds into their weights.
            if (gain := weights.pop(f"{block}{scale}.lambda1", None)) is not None:
                weights[f"{block}{layer}.weight"] = weights[f"{block}{layer}.weight"] * gain[:, None]
                weights[f"{block}{layer}.bias"] = weights[f"{block}{layer}.bias"] * gain
    registers = weights.setdefault("registers", torch.zeros(1, 0, width)).shape[1]
    cls, table = weights["position"][:, :1], weights["position"][:, 1:].mT
    table = table.unflatten(2, (round(table.shape[2] ** 0.5), -1))
    table = F.interpolate(table, size // patch, mode="bicubic", antialias=registers > 0)  # as transformers does
    weights["position"] = torch.cat([cls, table.flatten(2).mT], dim=1)
    heads, eps = settings.get("num_attention_heads", width // 64), settings.get("layer_norm_eps", 1e-6)
    with torch.device("meta"):
        vit = ViT(size, patch, width, depth, heads, registers, eps)
    vit.load_state_dict({name: weights.pop(name) for name in vit.state_dict()}, assign=True)
    return vit.requires_grad_(False), weights, stamp


class DINOv2(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, source: str, size: int):
        super().__init__()
        self.size = size
        self.vit, _, self.stamp = load_vit(source, size)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """The CLS token, then the patch tokens (B, T, D)."""
        return self.vit((images - self.mean) / self.std)

    def encode(self, images: Tensor) -> Tensor:
        return self(images)[:, 0]


class Classifier(nn.Module):
    """The judge of generated photos: logits over ImageNet's classes."""

    def __init__(self, source: str):
        super().__init__()
        self.vit, rest, _ = load_vit(source, 224)
        if len(rest.get("head.bias", [])) != 1000:
            raise ValueError(f"{source} is no ImageNet-1k classifier: name one such as google/vit-base-patch16-224.")
        self.head = nn.Linear(rest["head.weight"].shape[1], 1000).requires_grad_(False)
        self.head.load_state_dict({"weight": rest["head.weight"], "bias": rest["head.bias"]})

    def forward(self, images: Tensor) -> Tensor:
        # Departure: mean and std are 0.5, as these weights were trained; the release uses ImageNet's.
        pixels = F.interpolate(images / 127.5 - 1, 256, mode="bicubic", antialias=True).clamp(-1, 1)
        return self.head(self.vit(pixels[..., 16:240, 16:240])[:, 0])

    def name(self, images: Tensor) -> list[str]:
        """Each image's likeliest class, as a wnid."""
        wnids = list(imagenet_classes().values())
        return [wnids[i] for i in self(images).argmax(1).tolist()]


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = group_norm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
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
    down, deepest = half == "encoder", widths[-1]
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
            stages[f"{way}_blocks.{i}.resnets.{j}"], width = Residual(width, wider), wider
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


class VAE(nn.Module):
    """Stable Diffusion's autoencoder: images <-> latents (B, 4, H / 8, W / 8) of about unit variance."""

    SCALE = 0.18215

    def __init__(self, source: str, size: int):
        super().__init__()
        self.size = size
        settings = json.loads(fetch(source, "config.json").read_bytes())
        weights, self.stamp = read_weights(source, "diffusion_pytorch_model.safetensors", VAE_NAMES)
        shape = settings["block_out_channels"], settings["layers_per_block"]
        with torch.device("meta"):
            encoder = {**vae_half("encoder", *shape), "quant_conv": nn.Conv2d(8, 8, 1)}
            decoder = {"post_quant_conv": nn.Conv2d(4, 4, 1), **vae_half("decoder", *shape)}
        for name, layer in (encoder | decoder).items():
            layer.load_state_dict({key: weights[f"{name}.{key}"] for key in layer.state_dict()}, assign=True)
        self.encoder, self.decoder = nn.Sequential(*encoder.values()), nn.Sequential(*decoder.values())
        self.requires_grad_(False)

    def encode(self, images: Tensor) -> Tensor:
        return self.SCALE * self.encoder(images / 127.5 - 1)[:, :4]  # the mean; the log-variance is dropped

    def decode(self, latents: Tensor) -> Tensor:
        pixels = torch.cat([self.decoder(part / self.SCALE) for part in latents.split(8)])
        return (127.5 * (pixels + 1)).round().clamp(0, 255).byte()
