"""Published ViTs in the one of model.py: DINOv2, and ImageNet classifiers. They take uint8 images (B, 3, H, W)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import ViT
from nanovicis.files import UserError
from nanovicis.networks.base import Network, Weights, digest_of, restore
from nanovicis.networks.hub import hub_name, read_settings, read_weights, renamed

# fmt: off
VIT_NAMES = {  # of transformers', timm's and Meta's DINOv2 and ViT
    r"^vit\.": "", r"^embeddings\.": "", r"^encoder\.layer": "blocks", "^layernorm": "norm", "^classifier": "head",
    r"^patch_embed\w*\.proj\w*": "patchify", "cls_token": "cls", "register_tokens|reg_token": "registers",
    "position_embeddings|pos_embed": "position", "layernorm_before": "norm1", "layernorm_after": "norm2",
    r"attention\.output\.dense": "proj", r"intermediate\.dense": "fc1", r"output\.dense": "fc2",
    r"attention\.attention\.|attn\.|mlp\.": "", r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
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
        raise UserError(f"{source} is damaged, or no ViT with plain MLP blocks: {cause}.") from error
    return weights


def vit_layout(source: str, weights: Weights, size: int) -> dict[str, Any]:
    """The arguments of our ViT for a published one. Its `weights` are rearranged, in place, to fit."""
    settings = read_settings(source)
    if "patchify.weight" not in weights or settings.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{source} is not a ViT with GELU: name one such as facebook/dinov2-with-registers-small.")
    width, _, patch, _ = weights["patchify.weight"].shape
    if size < patch:
        raise UserError(f"{source} has patches of {patch} px: raise --encoder-size.")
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
        vit = ViT(**layout)
        super().__init__(layout["size"], (layout["width"] * len(vit.read_after),))
        self.layout = layout
        self.width = layout["width"]
        self.vit = vit
        self.patches = self.vit.position.shape[1] - 1
        for name, values in ("mean", [0.485, 0.456, 0.406]), ("std", [0.229, 0.224, 0.225]):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    @classmethod
    def load(cls, source: str, size: int, layers: int = 1) -> "DINOv2":
        weights = read_weights(source, "model.safetensors", VIT_NAMES)
        if "head.weight" in weights:
            raise UserError(f"{source} is a classifier: name a DINOv2 such as facebook/dinov2-with-registers-small.")
        digest = digest_of(weights)
        layout = vit_layout(source, weights, size) | {"layers": layers}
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
            raise UserError(f"{source} is no ImageNet-1k classifier: name one such as google/vit-base-patch16-224.")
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
