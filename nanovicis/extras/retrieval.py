"""Preset `retrieval`: the flow generates a feature, and the real photo nearest to it is shown."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model import VICIS
from nanovicis.datasets.duplicates import IN_ANY_CELL, are_alike
from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.images import Picture, grid, open_image, thumbnail, to_pil
from nanovicis.evaluation.neighbours import Index


class Gallery:
    """It stands in for the decoder. A result is the row of a photo."""

    def __init__(self, images: Images, is_varied: bool = True):
        """If it `is_varied`, a photo that was found makes way for the next best. A score takes each result alone."""
        self.images = images
        self.is_varied = is_varied
        self.thumbnails = torch.from_numpy(images.files.thumbnails)

    @cached_property
    def by_latent(self) -> Index:
        return Index(self.images, self.images.latents)

    @cached_property
    def by_feature(self) -> Index:
        return Index(self.images, lambda rows: self.images.frozen.last_layer(self.images.features(rows)))

    def copies(self, pictures: Sequence[Picture]) -> list[int]:
        """The rows of the photos that are one of these, whatever their files are called."""
        return [row for x in pictures for row in self.like(torch.from_numpy(thumbnail(open_image(x))))]

    def like(self, thumbnail: Tensor) -> list[int]:
        rows = self.images.rows
        rows = rows[(self.thumbnails[rows, 0].int() - thumbnail[0]).abs().numpy() <= IN_ANY_CELL]  # a quick first test
        return rows[are_alike(self.thumbnails[rows], thumbnail).numpy()].tolist()

    def first(self, rows: Iterable[int], count: int, excluded: Iterable[int]) -> list[int]:
        """The first so many photos, each in only one of its forms."""
        taken = set(excluded)

        def is_new(row: int) -> bool:
            if row in taken:
                return False
            taken.update(self.like(self.thumbnails[row]))
            return True

        return list(islice(filter(is_new, rows), count))

    def neighbours(self, context: Sequence[Picture], query: Picture, count: int) -> list[Image.Image]:
        """The photos nearest to a query, with no model and no set. None is an input."""
        frozen = self.images.frozen
        feature = frozen.last_layer(frozen.features(frozen.encoder.read([query])))
        ranked = self.by_feature.neighbours(feature, [self.copies([*context, query])], len(self.images.rows))
        return self.pictures(self.first(ranked[0], count, ()))

    def grid(self, rows: Sequence[Any], heading: str) -> Image.Image:
        """The last of the rows that have one query stands above its plain neighbours, to show what the set changed."""
        shown = []
        for (title, context, query, found), following in zip_longest(rows, rows[1:]):
            shown.append((title, context, query, found))
            if not following or following[2] != query:
                shown.append(("plain neighbours", [], query, self.neighbours(context, query, len(found))))
        return grid(shown, heading, self.images.frozen.config.image_size)

    def pull(self, sampler: Any, prompt: Any) -> Tensor:
        """Departure: a cost (B, photos) for each photo's distance from each query, in the set's space.

        The flow generates only features like those that it trained on, whereas Eq. 1 also places a new class. It tells
        little of a query that is unlike the whole set, so the cost is scaled by that likeness. Distances are in units
        of the gallery's spread.
        """
        directions, features = sampler.span(prompt.tokens), prompt.features
        photos = torch.cat([sampler.locate(directions, self.images.features(x)) for x in self.by_latent.parts], dim=1)
        queries = sampler.locate(directions, features).diagonal().T[:, None]  # (B, 1, K), each under its own set
        spread = photos.var(1, correction=0).sum(1, keepdim=True).sqrt().clamp(min=1e-9)
        tokens = prompt.tokens if prompt.right_tokens is None else prompt.right_tokens
        likeness = torch.cosine_similarity(tokens.flatten(1, 2).cpu(), features[:, None].cpu(), dim=2).amax(1)[:, None]
        return sampler.config.pull * likeness.clamp(min=0) * (photos - queries).norm(dim=2) / spread

    def find(self, sampler: Any, prompt: Any, latents: Tensor) -> Tensor:
        """The row of a photo for each of the latents (B * samples, C, 1, 1) that a `Sampler` made of a `Prompt`."""
        index, samples = self.by_latent, len(latents) // len(prompt.features)
        excluded = [rows for rows in prompt.excluded or [[]] * len(prompt.features) for _ in range(samples)]
        scores = index.similarities(latents, excluded)
        if sampler.config.pull and isinstance(sampler.model, VICIS):
            scores -= self.pull(sampler, prompt).repeat_interleave(samples, dim=0)
        return torch.tensor(self.choose(scores))

    def choose(self, scores: Tensor) -> list[int]:
        """The row of the best photo for each of the scores (results, photos)."""
        rows = self.by_latent.rows
        for i, score in enumerate(scores if self.is_varied else ()):
            is_repeat = np.isin(rows, self.like(self.thumbnails[rows[score.argmax()]]))
            scores[i + 1 :, torch.from_numpy(is_repeat)] -= 1000  # a repeat is the last resort
        return rows[scores.argmax(1).numpy()].tolist()

    def pictures(self, rows: Sequence[int]) -> list[Image.Image]:
        """Each has its file in info["path"]."""
        pictures = to_pil(self.images.pictures(rows, self.images.frozen.config.image_size))
        for row, picture in zip(rows, pictures, strict=True):
            picture.info["path"] = self.images.files[row]
        return pictures
