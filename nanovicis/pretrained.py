"""Published weights in our own modules: DINOv2, the Stable Diffusion VAE and ImageNet classifiers.

Each is named by its repository on huggingface.co, or by a folder that holds the same files.
All take uint8 images (B, 3, H, W).
"""

import errno
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import ViT
from nanovicis.hierarchy import imagenet_classes
from nanovicis.networks import Network, Weights, digest_of, restore, to_bytes
from nanovicis.runtime import say


def hub_name(source: str) -> str | None:
    return None if Path(source).expanduser().is_dir() else source


def fetch(source: str, filename: str, size: str = "") -> Path:
    """A published file, and not the hub's link to it. Once it is on the disk the network is never asked again."""
    if not hub_name(source):
        return Path(source, filename).expanduser()
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache  # the toy runs without it

    try:
        stored = try_to_load_from_cache(source, filename)
        if isinstance(stored, str):
            return Path(stored).resolve()
        if size:
            say(f"Downloading {filename} of {source} ({size}) from huggingface.co. This happens once.")
        return Path(hf_hub_download(source, filename)).resolve()
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        disk_faults = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES
        if getattr(error, "errno", None) in disk_faults or "No space left" in str(error):  # Xet's errors have no number
            raise OSError(
                f"Cannot save {filename} of {source} in {constants.HF_HUB_CACHE} ({error}): "
                "make room there, or point HF_HOME at another disk."
            ) from error
        raise OSError(
            f"Cannot download {filename} of {source} from huggingface.co ({type(error).__name__}): "
            "check the name and the connection, or give the path of a copy."
        ) from error


def renamed(weights: Weights, renames: dict[str, str]) -> Weights:
    for theirs, ours in renames.items():
        weights = {re.sub(theirs, ours, name): tensor for name, tensor in weights.items()}
    return weights


def read_settings(source: str) -> dict[str, Any]:
    path = fetch(source, "config.json")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: delete it and get it again.") from error


def read_weights(source: str, filename: str, renames: dict[str, str]) -> Weights:
    """The tensors under our names."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = fetch(source, filename)
    try:
        return renamed(load_file(path), renames)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: delete it and get it again.") from error


# fmt: off
VIT_NAMES = {  # of transformers', timm's and Meta's DINOv2 and ViT
    r"^vit\.": "", r"^embeddings\.": "", r"^encoder\.layer": "blocks", "^layernorm": "norm", "^classifier": "head",
    r"^patch_embed\w*\.proj\w*": "patchify", "cls_token": "cls", "register_tokens|reg_token": "registers",
    "position_embeddings|pos_embed": "position", "layernorm_before": "norm1", "layernorm_after": "norm2",
    r"attention\.output\.dense": "proj", r"intermediate\.dense": "fc1", r"output\.dense": "fc2",
    r"attention\.attention\.|attn\.|mlp\.": "", r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
VAE_NAMES = {  # older files of diffusers use the second name of each attention weight
    "to_q|query": "q", "to_k|key": "k", "to_v|value": "v", r"to_out\.0|proj_attn": "out",
}
# fmt: on


def for_our_vit(weights: Weights, side: int, source: object) -> Weights:
    """Rearrange a published ViT's weights, in place, for ours with `side` x `side` patches."""
    weights.pop("mask_token", None)  # only pre-training uses it
    scaled = any(name.endswith(".gamma") for name in weights)
    try:
        for block in [name.removesuffix("norm1.bias") for name in weights if name.endswith("norm1.bias")]:
            for kind in ("weight", "bias"):
                if f"{block}qkv.{kind}" not in weights:
                    parts = [weights.pop(f"{block}{part}.{kind}") for part in ("query", "key", "value")]
                    weights[f"{block}qkv.{kind}"] = torch.cat(parts)
            # DINOv2 scales each channel after these layers; frozen, that folds into their weights.
            for scale, layer in (("ls1", "proj"), ("ls2", "fc2")) if scaled else ():
                gain = weights.pop(f"{block}{scale}.gamma").float().view_as(weights[f"{block}{layer}.bias"])
                weights[f"{block}{layer}.weight"] = weights[f"{block}{layer}.weight"] * gain[:, None]
                weights[f"{block}{layer}.bias"] = weights[f"{block}{layer}.bias"] * gain
        table = weights["position"].float()
        registers = weights.setdefault("registers", table[:, :0]).shape[1]
        count = math.isqrt(table.shape[1]) ** 2
        # timm adds the CLS token's position to the token itself when it has registers.
        cls = table[:, :-count] if count < table.shape[1] else torch.zeros_like(table[:, :1])
        grid = table[:, -count:].mT.unflatten(2, (math.isqrt(count), -1))
        grid = F.interpolate(grid, side, mode="bicubic", antialias=registers > 0)  # as transformers does
        weights["position"] = torch.cat([cls, grid.flatten(2).mT], dim=1)
    except (KeyError, IndexError, RuntimeError) as error:
        cause = f"it lacks the tensor {error}" if isinstance(error, KeyError) else "a tensor has the wrong shape"
        raise ValueError(f"{source} is damaged, or no ViT with plain MLP blocks: {cause}.") from error
    return weights


def vit_layout(source: str, weights: Weights, size: int) -> dict[str, Any]:
    """The arguments of our ViT for a published one. Its `weights` are rearranged, in place, to fit."""
    settings = read_settings(source)
    if "patchify.weight" not in weights or settings.get("hidden_act", "gelu") != "gelu":
        raise ValueError(f"{source} is not a ViT with GELU: name one such as facebook/dinov2-with-registers-small.")
    width, _, patch, _ = weights["patchify.weight"].shape
    if size < patch:
        raise ValueError(f"{source} has patches of {patch} px: raise --encoder-size.")
    for_our_vit(weights, size // patch, source)
    return {
        "size": size,
        "patch": patch,
        "width": width,
        "depth": settings.get("num_hidden_layers", sum(name.endswith("norm1.bias") for name in weights)),
        "heads": settings.get("num_attention_heads", width // 64),
        "registers": weights["registers"].shape[1],
        "eps": settings.get("layer_norm_eps", 1e-6),
    }


class DINOv2(Network):
    mean: Tensor
    std: Tensor

    def __init__(self, layout: dict[str, Any]):
        super().__init__(layout["size"], (layout["width"],))
        self.layout = layout
        self.width = layout["width"]
        self.vit = ViT(**layout)
        self.patches = self.vit.position.shape[1] - 1
        for name, values in ("mean", [0.485, 0.456, 0.406]), ("std", [0.229, 0.224, 0.225]):
            self.register_buffer(name, 255 * torch.tensor(values, device="cpu").view(3, 1, 1), persistent=False)

    @classmethod
    def load(cls, source: str, size: int) -> "DINOv2":
        weights = read_weights(source, "model.safetensors", VIT_NAMES)
        if "head.weight" in weights:
            raise ValueError(f"{source} is a classifier: name a DINOv2 such as facebook/dinov2-with-registers-small.")
        digest = digest_of(weights)
        layout = vit_layout(source, weights, size)
        weights = renamed(weights, {"^": "vit."})
        encoder = restore(lambda: cls(layout), weights, source)
        encoder.published_digest = digest
        encoder.hub_name = hub_name(source)
        return encoder.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.vit((images - self.mean) / self.std)


class Classifier(nn.Module):
    """The judge of generated photos: logits over ImageNet's classes."""

    def __init__(self, source: str):
        super().__init__()
        weights = read_weights(source, "model.safetensors", VIT_NAMES)
        head = {name.removeprefix("head."): weights.pop(name) for name in list(weights) if name.startswith("head.")}
        if len(head.get("bias", [])) != 1000:
            raise ValueError(f"{source} is no ImageNet-1k classifier: name one such as google/vit-base-patch16-224.")
        layout = vit_layout(source, weights, 224)
        self.width = layout["width"]
        self.vit = restore(lambda: ViT(**layout), weights, source)
        self.head = restore(lambda: nn.Linear(self.width, 1000), head, source)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        # Departure: mean and std are 0.5, as these weights were trained; the release uses ImageNet's.
        pixels = images.cpu() / 127.5 - 1  # MPS has no kernel for this resize before torch 2.8
        pixels = F.interpolate(pixels, 256, mode="bicubic", antialias=True).clamp(-1, 1)
        return self.head(self.vit(pixels[..., 16:240, 16:240].to(self.head.weight.device))[:, 0])

    def name(self, images: Tensor) -> list[str]:
        """Each image's likeliest class, as a wnid."""
        wnids = list(imagenet_classes().values())
        return [wnids[i] for i in self(images).argmax(1).tolist()]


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
            raise ValueError(f"The VAE shrinks a picture eight times: make --image-size a multiple of 8, not {size}.")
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
            raise ValueError(f"{source} is no Stable Diffusion VAE: name one such as stabilityai/sd-vae-ft-ema.")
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
