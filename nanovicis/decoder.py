"""The last step of sampling, from latents to pictures. For retrieval, a `Gallery` of extras/ stands in for it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from PIL import Image
from torch import Tensor

from nanovicis.datasets.images import GridRow, Picture, grid, to_pil
from nanovicis.networks.frozen import Frozen


class Prompt(NamedTuple):
    """B sets with a query each, as the frozen encoder gives them."""

    tokens: Tensor  # (B, N, T, D)
    features: Tensor  # (B, D)


class Decoder(Protocol):
    def pictures(
        self, latents: Iterable[Tensor], prompts: list[Prompt], inputs: Sequence[Picture]
    ) -> Iterator[Image.Image]:
        """One for each latent, in some chunks of latents. The `prompts` gave them, and were made of the `inputs`."""

    def grid(self, rows: Sequence[GridRow]) -> Image.Image:
        """A labelled sheet."""


@dataclass
class Drawing:
    """The paper's decoder: the frozen autoencoder, which needs only the latents."""

    frozen: Frozen

    def pictures(
        self, latents: Iterable[Tensor], prompts: list[Prompt], inputs: Sequence[Picture]
    ) -> Iterator[Image.Image]:
        for chunk in latents:
            yield from to_pil(self.frozen.decode(chunk))

    def grid(self, rows: Sequence[GridRow]) -> Image.Image:
        return grid(rows, "samples", self.frozen.config.image_size)
