"""What a frozen network is, how weights get into a module, and the two networks that need no published weights."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


class Network(nn.Module):
    """A frozen network. It reads uint8 pictures (B, 3, size, size), and refuses in `__init__` a size that it cannot.

    An encoder's `forward` gives tokens (B, 1 + patches, shape[0]), the CLS token first.
    An autoencoder has `encode`, to latents (B, *shape), and where it can `decode` and `fit`.
    """

    patches = 0
    source: str | None = None  # of published weights, which a checkpoint names and does not hold

    def __init__(self, size: int, shape: tuple[int, ...]):
        super().__init__()
        self.size, self.shape = size, shape

    @property
    def stamp(self) -> str:
        """It changes when the weights do, and names the network's part of the cache."""
        if self.source:
            return self.source
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def to_bytes(pixels: Tensor) -> Tensor:
    """Pixels from 0 to 1, as uint8."""
    if not pixels.isfinite().all():
        raise ValueError("The pictures hold numbers that are not finite: lower --guidance.")
    return (255 * pixels).round().clamp(0, 255).byte()


def restore(make: Callable[[], Module], weights: Weights, source: object) -> Module:
    """The module that `make` builds, with exactly these weights, in fp32. It empties `weights`, to spare memory."""
    with torch.device("meta"):
        module = make()
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    faults = [f"it lacks the tensor {name}" for name in shapes if name not in weights]
    for name, tensor in weights.items():
        if name not in shapes:
            faults.append(f"the network has no place for its tensor {name}")
        elif (shape := tuple(getattr(tensor, "shape", ()))) != shapes[name]:
            faults.append(f"its tensor {name} has the shape {shape}, not {shapes[name]}")
    if faults:
        raise ValueError(f"{source} is damaged or holds another network: {faults[0]}.")
    module.load_state_dict({name: weights.pop(name).to(torch.float32, copy=True) for name in shapes}, assign=True)
    return module


class Pixels(Network):
    """The autoencoder of preset `tiny` does nothing: a latent is the picture, from -1 to 1."""

    def __init__(self, size: int):
        super().__init__(size, (3, size, size))

    def encode(self, images: Tensor) -> Tensor:
        return images / 127.5 - 1

    def decode(self, latents: Tensor) -> Tensor:
        return to_bytes((latents + 1) / 2)


class PCA(Network):
    """The autoencoder of preset `retrieval`. It reads a photo's feature, not its pixels, and cannot decode."""

    def __init__(self, features: int, channels: int):
        super().__init__(0, (channels, 1, 1))
        if channels > features:
            raise ValueError(f"The encoder's features have {features} components: lower --latent-channels.")
        self.mean = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.axes = nn.Parameter(torch.zeros(features, channels), requires_grad=False)

    def fit(self, features: Tensor) -> None:
        variances, axes = torch.linalg.eigh(features.T.cov())  # in rising order
        channels = self.axes.shape[1]
        self.mean.copy_(features.mean(0))
        self.axes.copy_(axes[:, -channels:] / variances[-channels:].mean().sqrt())  # unit variance, as the noise

    def encode(self, features: Tensor) -> Tensor:
        return ((features - self.mean) @ self.axes)[..., None, None]
