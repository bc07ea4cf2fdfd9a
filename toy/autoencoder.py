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

PIXELS = 3 * CELL**2  # numbers in one cell
KL_WEIGHT = 0.001


def to_cells(images: Tensor) -> Tensor:
    """uint8 pictures (B, 3, 36, 36) -> their nine cells (B, 9, PIXELS), from 0 to 1."""
    return F.pixel_unshuffle(images, CELL).flatten(2).mT / 255


class Autoencoder(nn.Module):
    """Describes a picture by what its cells show and where; draws one patch and how bright it is in each cell."""

    size = 3 * CELL

    def __init__(self, channels: int, width: int = 192):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS + 9, width), nn.GELU(), mlp(width, width, 2 * channels))
        self.decoder = nn.Sequential(nn.Linear(channels, width), nn.GELU(), mlp(width, width, PIXELS + 9))

    @property
    def stamp(self) -> str:
        weights = nn.utils.parameters_to_vector(self.parameters())
        return hashlib.sha256(weights.numpy(force=True).tobytes()).hexdigest()

    def posterior(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The mean and the log-variance of each picture's latent."""
        what, where = cells.sum(1), F.normalize(cells.sum(2), dim=1)
        return self.encoder(torch.cat([what, 4 * where], dim=1)).chunk(2, dim=1)

    def paint(self, latents: Tensor) -> Tensor:
        what, where = self.decoder(latents).split([PIXELS, 9], dim=1)
        return where.softmax(1)[:, :, None] * what[:, None]

    def encode(self, images: Tensor) -> Tensor:
        return self.posterior(to_cells(images))[0]

    def forward(self, images: Tensor) -> Tensor:
        """As an encoder, it gives one token a picture (B, 1, D)."""
        return self.encode(images)[:, None]

    def decode(self, latents: Tensor) -> Tensor:
        pixels = F.pixel_shuffle(self.paint(latents.flatten(1)).mT.unflatten(2, (3, 3)), CELL)
        return (255 * pixels).round().clamp(0, 255).byte()

    def fit(self, images: Tensor, steps: int) -> None:
        cells = to_cells(images).contiguous()
        optimizer = torch.optim.Adam(self.parameters(), betas=(0.9, 0.99), fused=True)
        for step in trange(steps, desc="fitting the autoencoder", leave=False, disable=None):
            optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 30, 1, 2 * (1 - step / steps))
            batch = cells[torch.randint(len(cells), (128,))]
            mean, log_variance = self.posterior(batch)
            painted = self.paint(mean + (log_variance / 2).exp() * torch.randn_like(mean))
            error = (painted - batch).square().sum((1, 2)) / batch.square().sum((1, 2)).clamp(min=1)
            kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2
            optimizer.zero_grad()
            (error + KL_WEIGHT * kl).mean().backward()
            optimizer.step()
