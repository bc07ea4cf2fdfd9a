"""A small variational autoencoder that stands in for both DINOv2 and the SD VAE on the toy.

It is fitted first, on pixels alone, and then frozen. Trained end to end on pixels instead, a small VICIS
keeps one attribute whatever the context says; the KL term here gives all four a similar weight.
"""

import hashlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from model import mlp
from toy.make_shapes import CELL

PARTS = [9, 3, CELL**2]  # a picture is cells x channels x pixels of a cell
KL_WEIGHT = 0.001


def to_cells(images: Tensor) -> Tensor:
    """uint8 pictures (B, 3, 36, 36) -> (B, 9 cells, 3 channels, 144 pixels), from 0 to 1."""
    return F.pixel_unshuffle(images, CELL).flatten(2).mT.unflatten(2, (3, -1)) / 255


class Autoencoder(nn.Module):
    """Reads a picture along each of its three axes, and draws one as the product of a part for each axis."""

    size = 3 * CELL

    def __init__(self, channels: int, width: int = 128):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(sum(PARTS), width), nn.GELU(), mlp(width, width, 2 * channels))
        self.decoder = nn.Sequential(nn.Linear(channels, width), nn.GELU(), mlp(width, width, sum(PARTS)))

    @property
    def stamp(self) -> str:
        weights = nn.utils.parameters_to_vector(self.parameters())
        return hashlib.sha256(weights.numpy(force=True).tobytes()).hexdigest()

    def posterior(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The mean and the log-variance of each picture's latent."""
        where = F.normalize(cells.sum((2, 3)), dim=1)
        outline = F.normalize(cells.sum((1, 2)), p=torch.inf, dim=1)
        return self.encoder(torch.cat([4 * where, 4 * cells.amax((1, 3)), outline], dim=1)).chunk(2, dim=1)

    def paint(self, latents: Tensor) -> Tensor:
        where, tint, outline = self.decoder(latents).split(PARTS, dim=1)
        return torch.einsum("bw,bc,bp->bwcp", where.softmax(1), tint + 0.5, outline.sigmoid())

    def encode(self, images: Tensor) -> Tensor:
        return self.posterior(to_cells(images))[0]

    def forward(self, images: Tensor) -> Tensor:
        """As an encoder, it gives one token a picture (B, 1, D)."""
        return self.encode(images)[:, None]

    def decode(self, latents: Tensor) -> Tensor:
        pixels = F.pixel_shuffle(self.paint(latents.flatten(1)).flatten(2).mT.unflatten(2, (3, 3)), CELL)
        return (255 * pixels).round().clamp(0, 255).byte()

    def fit(self, images: Tensor, steps: int) -> None:
        cells = to_cells(images).contiguous()
        optimizer = torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)
        for step in trange(steps, desc="fitting the autoencoder", leave=False, disable=None):
            optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 30, 1, 2 * (1 - step / steps))
            batch = cells[torch.randint(len(cells), (128,))]
            mean, log_variance = self.posterior(batch)
            painted = self.paint(mean + (log_variance / 2).exp() * torch.randn_like(mean))
            error = (painted - batch).square().sum((1, 2, 3)) / batch.square().sum((1, 2, 3)).clamp(min=1)
            kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2
            optimizer.zero_grad()
            (error + KL_WEIGHT * kl).mean().backward()
            optimizer.step()
