"""A small variational autoencoder, of model.py's own ViT and blocks, that is both DINOv2 and the VAE on the toy.

It is fitted first, on pixels alone, and then frozen; it knows nothing of attributes. Trained end to end on pixels
instead, a small VICIS keeps one attribute whatever the context says.
"""

import inspect
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Block, ViT, zero_linear
from nanovicis.distributed import progress
from nanovicis.files import UserError
from nanovicis.muon import Muon
from nanovicis.networks.base import Network, to_bytes

PATCH, WIDTH, DEPTH, HEADS = 12, 64, 2, 4
BATCH, KL_WEIGHT = 40, 0.0008
REACH = 2  # pixels by which an input may be off, and still be restored to its place


def ground(pixels: Tensor) -> Tensor:
    """Each picture's median colour (B, 3, 1, 1)."""
    return pixels[..., ::5, ::5].flatten(2).median(2).values[..., None, None]


def moved(pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Each picture under a random move of up to REACH pixels. Its ground fills the edge."""
    side = pixels.shape[-1]
    moves = F.pad(pixels - ground(pixels), [REACH] * 4).unfold(2, side, 1).unfold(3, side, 1)  # (B, 3, y, x, H, W)
    y, x = torch.randint(2 * REACH + 1, (2, len(pixels)), generator=generator)
    return moves[torch.arange(len(pixels)), :, y, x] + ground(pixels)


def relative_error(painted: Tensor, pixels: Tensor) -> Tensor:
    """The squared error over each picture's own variance, so that a small, dim object counts like a large one."""
    variance = (pixels - pixels.mean((2, 3), keepdim=True)).square().mean((1, 2, 3))  # ten times faster than `var`
    return (painted - pixels).square().mean((1, 2, 3)) / variance.clamp(min=1e-4)


class Autoencoder(Network):
    def __init__(self, size: int, channels: int, fit_steps: int):
        super().__init__(size, (channels, 1, 1))
        if size % PATCH:
            raise UserError(f"The toy's autoencoder has patches of {PATCH} px: make --image-size a multiple of that.")
        self.side = size // PATCH
        self.fit_steps = fit_steps
        self.vit = ViT(size, PATCH, WIDTH, DEPTH, HEADS, registers=0, eps=1e-6)
        nn.init.normal_(self.vit.position, std=0.5)
        self.narrow = nn.Linear(WIDTH, 2 * channels)
        self.widen = nn.Linear(channels, WIDTH)
        self.position = nn.Parameter(0.5 * torch.randn(self.side**2, WIDTH))
        self.blocks = nn.Sequential(*(Block(WIDTH, HEADS) for _ in range(DEPTH)))
        self.out = nn.Sequential(nn.LayerNorm(WIDTH), zero_linear(WIDTH, 3 * PATCH**2))

    def fit_recipe(self) -> str:
        """An edit of this file, or of the layers that it takes from model.py, asks for a new fit."""
        code = inspect.getsource(sys.modules[__name__]), inspect.getsource(ViT), inspect.getsource(Block)
        return f"{self.size} {self.shape} {self.fit_steps} {''.join(code)}"

    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-variance of each picture's latent. Pixels run from 0 to 1."""
        mean, log_variance = self.narrow(self.vit(4 * pixels - 0.5)[:, 0]).chunk(2, dim=1)
        return mean, log_variance - 4  # little noise at first, so that the decoder learns to listen

    def paint(self, latents: Tensor) -> Tensor:
        patches = self.out(self.blocks(self.widen(latents)[:, None] + self.position))
        return F.pixel_shuffle(patches.mT.unflatten(2, (self.side, self.side)), PATCH) / 4

    def forward(self, images: Tensor) -> Tensor:
        """As an encoder, it gives one token a picture (B, 1, D)."""
        return self.posterior(images / 255)[0][:, None]

    def encode(self, images: Tensor) -> Tensor:
        return self(images).view(-1, *self.shape)

    def decode(self, latents: Tensor) -> Tensor:
        return to_bytes(self.paint(latents.flatten(1)))

    def fit(self, images: Tensor) -> None:
        hidden = [p for name, p in self.named_parameters() if "blocks" in name and p.ndim == 2]
        rest = [p for name, p in self.named_parameters() if "blocks" not in name or p.ndim != 2]
        optimizers = [torch.optim.Adam(rest, 3e-3, betas=(0.9, 0.99), fused=True), Muon(hidden, 0.01)]

        def rate(step: int) -> float:
            return min((step + 1) / 30, 1, (self.fit_steps - step) / max(self.fit_steps / 2, 1))

        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
        self.requires_grad_()
        errors = torch.ones(len(images), device=images.device)  # each picture's last; the worst come up most often
        for step in progress(range(self.fit_steps), "fitting the autoencoder"):
            rows = torch.multinomial(errors, BATCH, replacement=True)
            pixels = images[rows] / 255
            some, others = pixels.tensor_split([BATCH * 3 // 4])
            mean, log_variance = self.posterior(torch.cat([moved(some), others]))  # the target stays put
            painted = self.paint(mean + (log_variance / 2).exp() * torch.randn_like(mean))
            kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2
            kl_weight = KL_WEIGHT * min(1, 2 * step / self.fit_steps)  # all at once, it would silence the latent
            error = relative_error(painted, pixels)
            errors[rows] = error.detach()
            (error + kl_weight * kl).mean().backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        self.requires_grad_(False)
