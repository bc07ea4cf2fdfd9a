"""The decoder of preset `retrieval`: a generated feature is shown as the real photo nearest to it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.duplicates import near_duplicates
from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.images import Picture, open_image, thumbnail
from nanovicis.files import UserError

Barred = Sequence[
    Sequence[int]
]  # for each search, the rows that are no answer to it; nor are their items' other photos


def copies(images: Images, pictures: Sequence[Picture]) -> list[int]:
    """The rows of the photos that are one of these, whatever their files are called."""
    thumbnails = np.stack([thumbnail(open_image(picture)) for picture in pictures])
    return images.rows[near_duplicates(images.files.thumbnails[images.rows], thumbnails)].tolist()


class Gallery:
    def __init__(self, images: Images, embed: Callable[[np.ndarray], Tensor] | None = None):
        """Photos are compared by the cosine of what `embed` makes of their rows: by default, their latents."""
        self.images = images
        self.rows = images.rows[np.sort(np.unique(images.files.digests[images.rows], return_index=True)[1])]
        self.parts = np.array_split(self.rows, 1 + len(self.rows) // 10_000)
        self.vectors = F.normalize(torch.cat(list(map(embed or images.latents, self.parts))).flatten(1), dim=1)

    def similarities(self, vectors: Tensor, barred: Barred) -> Tensor:
        cosines = F.normalize(vectors.flatten(1).cpu(), dim=1) @ self.vectors.T
        items = self.images.files.items
        for cosine, rows in zip(cosines, barred, strict=True):
            cosine[torch.from_numpy(np.isin(items[self.rows], items[list(rows)]))] = -torch.inf
        if cosines.amax(1).isinf().any():
            raise UserError(f"The gallery {self.images.files.root} holds only the inputs: add other photos.")
        return cosines

    def nearest(
        self, vectors: Tensor, barred: Barred, repeat_cost: float = 0.0, costs: Tensor | float = 0.0
    ) -> list[int]:
        """A row for each, by cosine less `costs`. Being chosen costs `repeat_cost`, so a close second gets a turn."""
        cosines = self.similarities(vectors, barred) - costs
        for i, cosine in enumerate(cosines):
            cosines[i + 1 :, cosine.argmax()] -= repeat_cost
        return self.rows[cosines.argmax(1).numpy()].tolist()

    def neighbours(self, vectors: Tensor, barred: Barred, count: int) -> list[list[int]]:
        """Up to so many nearest rows for each."""
        best = self.similarities(vectors, barred).topk(min(count, len(self.rows)))
        return [self.rows[places[cosines.isfinite()].numpy()].tolist() for cosines, places in zip(*best, strict=True)]
