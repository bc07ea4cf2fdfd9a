"""Search for the nearest photos, with no model: the control that a model must beat."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.feature_cache import Images
from nanovicis.files import UserError

Excluded = Sequence[Sequence[int]]  # for each search, the rows that are no answer; nor are their items' other photos


class Index:
    def __init__(self, images: Images, embed: Callable[[np.ndarray], Tensor]):
        """Photos are compared by the cosine of what `embed` makes of their rows."""
        self.files = images.files
        self.rows = images.rows[np.sort(np.unique(images.files.digests[images.rows], return_index=True)[1])]
        self.parts = np.array_split(self.rows, 1 + len(self.rows) // 10_000)
        self.vectors = F.normalize(torch.cat(list(map(embed, self.parts))).flatten(1), dim=1)

    def similarities(self, vectors: Tensor, excluded: Excluded) -> Tensor:
        cosines = F.normalize(vectors.flatten(1).cpu(), dim=1) @ self.vectors.T
        items = self.files.items
        for cosine, rows in zip(cosines, excluded, strict=True):
            cosine[torch.from_numpy(np.isin(items[self.rows], items[list(rows)]))] = -torch.inf
        if cosines.amax(1).isinf().any():
            raise UserError(f"{self.files.root} holds only the inputs: add other photos.")
        return cosines

    def neighbours(self, vectors: Tensor, excluded: Excluded, count: int) -> list[list[int]]:
        """Up to so many nearest rows for each."""
        best = self.similarities(vectors, excluded).topk(min(count, len(self.rows)))
        return [self.rows[places[cosines.isfinite()].numpy()].tolist() for cosines, places in zip(*best, strict=True)]
