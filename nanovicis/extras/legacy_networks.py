"""The networks that only checkpoints of formats 1 and 2 have."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Adapter, SetLearner, SiT, Sizes, mlp
from nanovicis.networks.base import Network, to_bytes


class LightSetLearner(SetLearner):
    """It has one token an image, and reads that in the space that the directions lie in."""

    def __init__(self, sizes: Sizes, query_map: nn.Module):
        super().__init__(replace(sizes, feature_dim=sizes.direction_dim))
        self.query_map = query_map.forward  # as a method, so that its weights stay VICIS's alone

    def forward(self, context: Tensor) -> Tensor:
        mapped = self.query_map(context.flatten(1, 2)).detach()  # only queries train it
        relative, absolute = self.embed(F.layer_norm(mapped, mapped.shape[-1:])).chunk(2, dim=-1)
        relative = relative - relative.mean(1, keepdim=True)  # how each differs from its set
        tokens = torch.cat([relative, absolute], dim=-1)
        x = self.blocks(torch.cat([self.slots.expand(len(tokens), -1, -1), tokens], dim=1))
        return self.out(x[:, : len(self.slots)])


def light_networks(sizes: Sizes) -> tuple[nn.Module, nn.Module, nn.Module]:
    query_map = Adapter(sizes.feature_dim, sizes.adapter_width, sizes.direction_dim)
    return query_map, LightSetLearner(sizes, query_map), SiT(sizes)


class CellAutoencoder(Network):
    """It reads and draws a toy picture as the product of a cell, a tint and an outline."""

    PARTS = (9, 3, 144)

    def __init__(self, channels: int):
        super().__init__(size=36, shape=(channels, 1, 1))
        self.encoder = nn.Sequential(nn.Linear(sum(self.PARTS), 128), nn.GELU(), mlp(128, 128, 2 * channels))
        self.decoder = nn.Sequential(nn.Linear(channels, 128), nn.GELU(), mlp(128, 128, sum(self.PARTS)))

    def forward(self, images: Tensor) -> Tensor:
        cells = F.pixel_unshuffle(images / 255, 12).flatten(2).mT.unflatten(2, (3, -1))
        where = F.normalize(cells.sum((2, 3)), dim=1)
        outline = F.normalize(cells.sum((1, 2)), p=torch.inf, dim=1)
        return self.encoder(torch.cat([4 * where, 4 * cells.amax((1, 3)), outline], dim=1))[:, None, : self.shape[0]]

    def encode(self, images: Tensor) -> Tensor:
        return self(images).view(-1, *self.shape)

    def decode(self, latents: Tensor) -> Tensor:
        where, tint, outline = self.decoder(latents.flatten(1)).split(self.PARTS, dim=1)
        cells = torch.einsum("bw,bc,bp->bcpw", where.softmax(1), tint + 0.5, outline.sigmoid())
        return to_bytes(F.pixel_shuffle(cells.flatten(1, 2).unflatten(2, (3, 3)), 12))
