"""Principal component analysis, as the autoencoder of presets `retrieval` and `animals`. A latent is one vector."""

import torch
from torch import Tensor, nn

from nanovicis.files import UserError
from nanovicis.networks.base import Network, to_bytes


def principal_axes(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest variances of points (N, D), and their unit axes (D, count)."""
    if points.shape[1] > 4096:  # the covariance of pixels is too large to decompose, so a randomised SVD does it
        _, lengths, axes = torch.pca_lowrank(points, count, niter=3)
        return lengths**2 / (len(points) - 1), axes
    variances, axes = torch.linalg.eigh(points.T.cov())  # in rising order
    return variances[-count:], axes[:, -count:]


class PCA(Network):
    """Retrieval's. It reads a photo's feature, not its pixels, and so cannot decode."""

    WHITENING = 0.0  # 0 keeps the ratios of the components' variances, and 1 makes them all equal

    def __init__(self, numbers: int, channels: int, size: int = 0):
        super().__init__(size, (channels, 1, 1))
        if channels > numbers:
            raise UserError(f"The autoencoder's input has {numbers} components: lower --latent-channels.")
        self.mean = nn.Parameter(torch.zeros(numbers), requires_grad=False)
        self.axes = nn.Parameter(torch.zeros(numbers, channels), requires_grad=False)

    def fit(self, points: Tensor) -> None:
        variances, axes = principal_axes(points, self.shape[0])
        divisors = variances.clamp(min=1e-6) ** self.WHITENING
        divisors = divisors * (variances / divisors).mean()  # latents then have unit variance on average, as the noise
        self.mean.copy_(points.mean(0))
        self.axes.copy_(axes / divisors.sqrt())

    def encode(self, points: Tensor) -> Tensor:
        return ((points - self.mean) @ self.axes)[..., None, None]

    def decode(self, latents: Tensor) -> Tensor:
        raise UserError("Preset `retrieval` shows real photos: give it a --gallery to find them in.")


class LinearAutoencoder(PCA):
    """The components of pixels, as in eigenfaces. Its pictures are soft, and show only what is aligned in the data."""

    WHITENING = 0.5  # or the loss would be mostly about brightness and background, which vary most

    def __init__(self, size: int, channels: int):
        super().__init__(3 * size**2, channels, size)

    def fit(self, images: Tensor) -> None:
        if len(images) <= self.shape[0]:
            raise UserError(
                f"The linear autoencoder needs more training photos than its {self.shape[0]} components, and has "
                f"{len(images)}: add photos, or pass --latent-channels {len(images) // 2}."
            )
        super().fit(images.flatten(1) / 255)

    def encode(self, images: Tensor) -> Tensor:
        return super().encode(images.flatten(1) / 255)

    def decode(self, latents: Tensor) -> Tensor:
        pixels = (latents.flatten(1) / self.axes.square().sum(0)) @ self.axes.T + self.mean  # the axes are orthogonal
        return to_bytes(pixels.unflatten(1, (3, self.size, self.size)))
