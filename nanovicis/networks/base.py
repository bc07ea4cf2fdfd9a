"""What a frozen network is, how weights get into a module, and a network that needs none."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from nanovicis.datasets.images import BICUBIC, Picture, read_images
from nanovicis.files import UserError

Weights = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


def digest_of(weights: Weights) -> str:
    """It changes when a value does, and not with the file that the tensors came from."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()


class Network(nn.Module):
    """A frozen network. It reads uint8 pictures (B, 3, size, size), and refuses in `__init__` a size that it cannot.

    An encoder's `forward` gives tokens (B, 1 + patches, shape[0]), the CLS token first.
    An autoencoder has `encode`, to latents (B, *shape), and `decode`; and `fit`, if it learns from the user's pictures.
    """

    patches = 0
    width = 0  # of its layers: a wide network gains by bf16
    resample = BICUBIC  # how pictures are brought to its size
    hub_name: str | None = None  # a checkpoint names such a network, and holds any other
    published_digest: str | None = None  # of its weights as they were published
    layout: dict[str, Any] | None = None  # the sizes that its published files gave

    def __init__(self, size: int, shape: tuple[int, ...]):
        super().__init__()
        self.size = size
        self.shape = shape

    def digest(self) -> str:
        return self.published_digest or digest_of(self.state_dict())

    def read(self, pictures: Iterable[Picture]) -> Tensor:
        return read_images(pictures, self.size, self.resample)


def to_bytes(pixels: Tensor) -> Tensor:
    """Pixels from 0 to 1, as uint8."""
    if not pixels.isfinite().all():
        raise UserError("The pictures hold numbers that are not finite: lower --guidance.")
    return (255 * pixels.float()).round().clamp(0, 255).byte()


def restore(
    make: Callable[[], Module], weights: Weights, source: object, matrices: torch.dtype = torch.float32
) -> Module:
    """The module that `make` builds, with exactly these weights. It empties `weights`, to spare memory.

    They become fp32, but for the matrices of linear layers, which a model that only samples may keep in bf16.
    The query map's never are, since Eq. 1 reads it.
    """
    with mock.patch.object(nn.init, "kaiming_uniform_"):  # matrices that are never filled cost no time and no memory
        module = make()
    linear = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    types = {f"{name}.weight": matrices for name in linear if not name.startswith("query_map")}
    converted = {name: weights.pop(name).to(types.get(name, torch.float32), copy=True) for name in list(weights)}
    try:
        module.load_state_dict(converted, assign=True)
    except RuntimeError as error:
        fault = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{source} is damaged, or its tensors are another network's: {fault}") from error
    return module


class Pixels(Network):
    """The autoencoder of preset `tiny` does nothing: a latent is the picture, from -1 to 1."""

    def __init__(self, size: int):
        super().__init__(size, (3, size, size))

    def encode(self, images: Tensor) -> Tensor:
        return images / 127.5 - 1

    def decode(self, latents: Tensor) -> Tensor:
        return to_bytes((latents + 1) / 2)
