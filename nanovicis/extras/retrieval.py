"""Preset `retrieval`: the flow generates a feature, and the real photo nearest to it is shown."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, zip_longest

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanovicis.datasets.duplicates import IN_ANY_CELL, are_alike
from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.images import GridRow, Picture, grid, open_image, thumbnail, to_pil
from nanovicis.decoder import Prompt
from nanovicis.evaluation.neighbours import Excluded, Index
from nanovicis.files import UserError
from nanovicis.naming import ConceptSpace


class Gallery:
    """A `Decoder` that finds photos. Within it, a result is the row of a photo."""

    def __init__(self, images: Images, space: ConceptSpace, pull: float = 0):
        self.images = images
        self.space = space
        self.pull = pull
        self.thumbnails = torch.from_numpy(images.files.thumbnails)

    def pictures(
        self, latents: Iterable[Tensor], prompts: list[Prompt], inputs: Sequence[Picture]
    ) -> Iterator[Image.Image]:
        """None is one of the inputs, and a photo that was found makes way for the next best."""
        if len(prompts) > 1:
            raise UserError("Preset `retrieval` finds photos for one query: give one --context and one --query.")
        if chunks := list(latents):
            yield from self.photos(self.varied(self.scores(torch.cat(chunks), prompts[0], [self.copies(inputs)])))

    def find(self, latents: Tensor, prompt: Prompt, excluded: Excluded, sets: Tensor | None = None) -> np.ndarray:
        """For a score, which takes each result alone: the row of each latent's best photo."""
        return self.by_latent.rows[self.scores(latents, prompt, excluded, sets).argmax(1).numpy()]

    @cached_property
    def by_latent(self) -> Index:
        return Index(self.images, self.images.latents)

    @cached_property
    def by_feature(self) -> Index:
        return Index(self.images, self.images.last_layer)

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

    def neighbours(self, feature: Tensor, excluded: list[int], count: int) -> list[int]:
        """The rows nearest to a query's feature (1, D), with no model and no set."""
        [ranked] = self.by_feature.neighbours(self.images.frozen.last_layer(feature), [excluded], len(self.images.rows))
        return self.first(ranked, count, ())

    def grid(self, rows: Sequence[GridRow], heading: str = "retrieval: nearest real photos") -> Image.Image:
        """The last of the rows that have one query stands above its nearest photos, to show what the set changed."""
        frozen, shown = self.images.frozen, []
        for (title, context, query, found), following in zip_longest(rows, rows[1:]):
            shown.append((title, context, query, found))
            if not following or following[2] != query:
                feature = frozen.features(frozen.encoder.read([query]))
                nearest = self.neighbours(feature, self.copies([*context, query]), len(found))
                shown.append(("nearest, with no model", [], query, self.photos(nearest)))
        return grid(shown, heading, frozen.config.image_size)

    def scores(self, latents: Tensor, prompt: Prompt, excluded: Excluded, sets: Tensor | None = None) -> Tensor:
        """How well each photo suits each of a prompt's latents (B * samples, photos). Each query has `excluded` rows.

        `Sampler.with_gallery_images` has the rule. The likeness is to the prompt's sets, unless other `sets` are given.
        """
        samples = len(latents) // len(prompt.features)
        scores = self.by_latent.similarities(latents, [rows for rows in excluded for _ in range(samples)])
        if self.pull:
            costs = self.pull_costs(prompt, prompt.tokens if sets is None else sets)
            scores -= costs.repeat_interleave(samples, dim=0)
        return scores

    def pull_costs(self, prompt: Prompt, sets: Tensor) -> Tensor:
        """pull * likeness * distance (B, photos). Distances are in units of the gallery's spread."""
        coordinates = partial(self.space.coordinates_from_features, self.space.directions_from_tokens(prompt.tokens))
        photos = torch.cat([coordinates(self.images.features(rows)) for rows in self.by_latent.parts], dim=1)
        queries = coordinates(prompt.features).diagonal().T[:, None]  # (B, 1, K), each under its own set
        spread = photos.var(1, correction=0).sum(1, keepdim=True).sqrt().clamp(min=1e-9)
        cosines = torch.cosine_similarity(sets.flatten(1, 2).cpu(), prompt.features[:, None].cpu(), dim=2)
        likeness = cosines.amax(1, keepdim=True).clamp(min=0)
        return self.pull * likeness * (photos - queries).norm(dim=2) / spread

    def varied(self, scores: Tensor) -> list[int]:
        """The row of the best photo for each of the scores (results, photos). A repeat is the last resort."""
        rows = self.by_latent.rows
        for i, score in enumerate(scores):
            is_repeat = np.isin(rows, self.like(self.thumbnails[rows[score.argmax()]]))
            scores[i + 1 :, torch.from_numpy(is_repeat)] -= 1000
        return rows[scores.argmax(1).numpy()].tolist()

    def photos(self, rows: Sequence[int]) -> list[Image.Image]:
        """Each has its file in info["path"]."""
        pictures = to_pil(self.images.pictures(rows, self.images.frozen.config.image_size))
        for row, picture in zip(rows, pictures, strict=True):
            picture.info["path"] = self.images.files[row]
        return pictures
