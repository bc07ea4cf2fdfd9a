"""The decoder of preset `retrieval`: a generated feature is shown as the real photo nearest to it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.frozen import Images
from nanovicis.images import Picture, open_image
from nanovicis.looks import are_among, look


class Gallery:
    def __init__(self, images: Images):
        self.images = images
        self.rows = images.rows
        parts = np.array_split(self.rows, 1 + len(self.rows) // 10_000)
        self.latents = F.normalize(torch.cat([images.latents(part) for part in parts]).flatten(1), dim=1)

    def copies(self, pictures: Sequence[Picture]) -> list[int]:
        """The rows of the photos that are one of these, whatever their files are called."""
        looks = np.stack([look(open_image(picture)) for picture in pictures])
        return self.rows[are_among(self.images.files.looks[self.rows], looks)].tolist()

    def nearest(self, latents: Tensor, barred: Sequence[Sequence[int]], repeat_cost: float = 0.0) -> list[int]:
        """A row for each latent, but none of its `barred` ones: finding the query again would be no answer.

        A photo loses `repeat_cost` of its cosine each time that it is chosen, so that a close second gets a turn.
        """
        similarity = F.normalize(latents.flatten(1).cpu(), dim=1) @ self.latents.T
        for i, rows in enumerate(barred):
            similarity[i, torch.from_numpy(np.isin(self.rows, rows))] = -torch.inf
            similarity[i + 1 :, similarity[i].argmax()] -= repeat_cost
        if similarity.amax(1).isinf().any():
            raise ValueError(f"The gallery {self.images.files.root} holds only the inputs: add other photos.")
        return self.rows[similarity.argmax(1).numpy()].tolist()


class Neighbours:
    """The control that has no model: one of a query's nearest photos, by raw feature."""

    def __init__(self, images: Images, classes: int):
        """It chooses among 20, or half of a usual one of the `classes`."""
        self.rows = images.rows
        self.features = F.normalize(images.features(self.rows), dim=1)
        self.count = min(20, max(1, len(self.rows) // classes // 2))

    def near(self, queries: Tensor, barred: Sequence[Sequence[int]]) -> list[list[int]]:
        """The rows to choose from for each query, with its `barred` one left out."""
        nearest = (queries @ self.features.T).topk(min(self.count + 1, len(self.rows))).indices
        found = self.rows[nearest.numpy()].tolist()
        return [[row for row in rows if row not in bar][: self.count] for rows, bar in zip(found, barred, strict=True)]
