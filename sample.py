"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
python sample.py --ckpt CompVis/set-learner --context A.jpg B.jpg C.jpg D.jpg --query Q.jpg
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data import Frozen, Images
from model import VICIS, flow_sample
from nanovicis.cache import identified
from nanovicis.checkpoint import Stored, load, make_model
from nanovicis.flags import at_least, check, guidance_scale, model_flags
from nanovicis.folders import list_images
from nanovicis.images import Picture, read_images, sheet, to_pil
from nanovicis.outputs import earlier_samples, save_picture
from nanovicis.runtime import autocast, counting_passes, pick_device, run, say

Context = Sequence[Picture] | str | Path  # pictures, or a folder of them


class Gallery:
    """The decoder of preset `retrieval`: a generated feature is shown as the real photo nearest to it."""

    def __init__(self, images: Images):
        self.images, self.rows = images, images.rows
        self.latents = F.normalize(images.latents(self.rows).flatten(1), dim=1)

    def copies(self, pictures: Sequence[Picture]) -> list[int]:
        """The rows of the photos that look just like one of these, whatever their files are called."""
        frozen, pixels = self.images.frozen, read_images(pictures, self.images.frozen.encoder.size)
        latents = F.normalize(frozen.autoencoder.encode(frozen.features(pixels).cpu()).flatten(1), dim=1)
        near = self.rows[((self.latents @ latents.T).amax(1) > 0.99).numpy()].tolist()
        differences = (pixels.float() - self.images.pictures([row], frozen.encoder.size) for row in near)
        return [row for row, diff in zip(near, differences, strict=True) if diff.abs().mean((1, 2, 3)).min() < 1]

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


def examples(context: Context) -> list[Picture]:
    """The pictures of a context, in which a folder stands for all that it holds."""
    pictures: list[Picture] = []
    for item in [context] if isinstance(context, Picture) else context:
        is_folder = isinstance(item, str | Path) and Path(item).is_dir()
        pictures += list_images(Path(str(item)), ours_too=True) if is_folder else [item]
    if len(pictures) < 2:
        raise ValueError("One picture cannot show a concept: give at least two as the context.")
    if len(pictures) > 64:
        raise ValueError(f"The context has {len(pictures)} pictures, and models train on 2 to 7: choose a few.")
    return pictures


class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths."""

    def __init__(self, model: Any, frozen: Frozen, cache: str | Path = "cache"):
        self.model, self.frozen, self.config, self.cache = model, frozen, frozen.config, cache
        self.gallery: Gallery | None = None

    @classmethod
    def load(
        cls, ckpt: str | Path, gallery: str | Path | None = None, device: str = "auto", cache: str = "cache", **how: Any
    ) -> "Sampler":
        """`ckpt` may also be the authors' CompVis/set-learner. `how` takes flow_steps and commonality."""
        sampler = cls.of(load(ckpt), VICIS, device, cache, **how)
        if gallery and not sampler.frozen.retrieves:
            raise ValueError(f"{ckpt} draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        sampler.gallery = Gallery(sampler.folder(gallery)) if gallery else None
        return sampler

    @classmethod
    def of(cls, stored: Stored, kind: Any, device: str, cache: str, **settings: Any) -> "Sampler":
        """Each of the `settings` that is given replaces the checkpoint's."""
        check(config := replace(stored["config"], **{name: value for name, value in settings.items() if value}))
        frozen = Frozen(config, pick_device(device, config.use_gpu), stored)
        return cls(make_model(kind, frozen.config, stored).requires_grad_(False).to(frozen.device), frozen, cache)

    def folder(self, folder: str | Path) -> Images:
        return Images(identified(list_images(Path(folder)), self.cache), self.frozen, self.cache)

    def tokens(self, context: Context) -> Tensor:
        return self.frozen.tokens(read_images(examples(context), self.config.encoder_size)[None])

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        return self.frozen.features(read_images(pictures, self.config.encoder_size))

    @torch.no_grad()
    def conditions(self, tokens: Tensor, features: Tensor, samples: int) -> Tensor:
        """Eq. 2 for B sets and their B queries, each repeated for its samples (B * samples, D)."""
        with autocast(self.frozen.device):
            conditions = self.model.instantiate(tokens, features.to(self.frozen.device)[:, None])
        return conditions[:, 0].repeat_interleave(samples, dim=0)

    def noise(self, count: int, seed: int) -> Tensor:
        shape = count, *self.config.latent_shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.frozen.device)

    @torch.no_grad()
    def flow(self, conditions: Tensor, noise: Tensor, guidance: float | None) -> Tensor:
        config = self.config if guidance is None else replace(self.config, guidance=guidance_scale(guidance))
        with autocast(self.frozen.device):
            latents = flow_sample(self.model.generator, noise, conditions, config)
        if not latents.isfinite().all():
            raise ValueError(f"The samples are not finite at guidance {config.guidance:g}: lower it.")
        return latents

    def latents(self, tokens: Tensor, features: Tensor, samples: int, guidance: float | None, seed: int) -> Tensor:
        """Latents (B * samples, C, H, W) for B sets and B queries."""
        return self.flow(
            self.conditions(tokens, features, samples), self.noise(len(features) * samples, seed), guidance
        )

    def decode(self, latents: Tensor) -> Tensor:
        return self.frozen.autoencoder.decode(latents).cpu()

    def pictures(self, latents: Tensor, barred: Sequence[int] = ()) -> list[Image.Image]:
        """Decoded; or else retrieved, none from the gallery's rows `barred`, each with its file in info["path"]."""
        if not self.frozen.retrieves:
            return to_pil(self.decode(latents))
        if self.gallery is None:
            raise ValueError("Preset `retrieval` shows real photos: pass --gallery with a folder to find them in.")
        rows = self.gallery.nearest(latents, [barred] * len(latents), repeat_cost=0.2)
        pictures = to_pil(self.gallery.images.pictures(rows, self.config.image_size))
        for row, picture in zip(rows, pictures, strict=True):
            picture.info["path"] = self.gallery.images.files[row]
        return pictures

    def stream(
        self, context: Context, query: Picture, samples: int, guidance: float | None, seed: int
    ) -> Iterator[Image.Image]:
        """Each picture as soon as it is finished. A large model on a CPU draws one at a time."""
        conditions, noise = (
            self.conditions(self.tokens(context), self.features([query]), samples),
            self.noise(samples, seed),
        )
        barred = self.gallery.copies([*examples(context), query]) if self.gallery else []
        room = 8e9 if self.frozen.device.type == "cuda" else 2e8
        together = samples if self.gallery else math.ceil(room / sum(p.numel() for p in self.model.parameters()))
        passes = math.ceil(samples / together) * self.config.flow_steps
        with counting_passes(self.model.generator, passes):
            for some, their_noise in zip(conditions.split(together), noise.split(together), strict=True):
                yield from self.pictures(self.flow(some, their_noise, guidance), barred)

    def generate(
        self, context: Context, query: Picture, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        return list(self.stream(context, query, samples, guidance, seed))

    @torch.no_grad()
    def locate(self, tokens: Tensor, features: Tensor) -> Tensor:
        """Eq. 1 for one set and many features (features, K)."""
        return (self.model.query_map(features.to(self.frozen.device)) @ self.model.directions(tokens)[0].T).cpu()

    def coordinates(self, context: Context, pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Where each picture lies in the space of the context's concept (pictures, K)."""
        pictures = [pictures] if isinstance(pictures, Picture) else pictures
        return self.locate(self.tokens(context), self.features(pictures)).numpy()

    def rank(self, context: Context, query: Picture, folder: str | Path) -> list[tuple[Path, float]]:
        """A folder's photos, nearest to the query in the concept's space first. A score is minus that distance."""
        images = self.folder(folder)
        points = self.locate(
            self.tokens(context), torch.cat([self.features([query]).cpu(), images.features(images.rows)])
        )
        scores = -(points[1:] - points[0]).norm(dim=1)
        return [(images.files[images.rows[i]], float(scores[i])) for i in scores.argsort(descending=True, stable=True)]

    def grid(self, rows: Sequence[tuple[str, Sequence[Picture], Picture, Sequence[Picture]]]) -> Image.Image:
        """A labelled sheet, from a (title, context, query, results) for each row."""

        def show(*groups: Sequence[Picture]) -> list[list[Image.Image]]:
            return [to_pil(read_images(group, self.config.image_size)) for group in groups]

        headings = ["context", "query", "retrieval: nearest real photos" if self.frozen.retrieves else "samples"]
        return sheet(headings, [(title, show(context, [query], results)) for title, context, query, results in rows])


def main() -> None:
    parser = model_flags(__doc__)
    parser.add_argument("--context", type=Path, nargs="+", required=True, help="the examples: files, or a folder")
    parser.add_argument("--query", type=Path, required=True, help="the picture whose value of the concept is kept")
    parser.add_argument("--samples", type=at_least(1), default=8, help="pictures to draw")
    parser.add_argument("--guidance", type=guidance_scale, help="higher is more faithful (default: the preset's)")
    parser.add_argument("--gallery", type=Path, help="for preset `retrieval`: the folder of photos to choose from")
    parser.add_argument("--out", type=Path, default="samples", help="folder for grid.png and 0.png, 1.png, ...")
    args = parser.parse_args()

    context = examples(args.context)
    inputs = [*context, args.query]
    read_images(inputs, 8)  # a bad file is refused before a large model loads
    paths = [args.out / f"{name}.png" for name in [*range(args.samples), "grid"]]
    earlier = earlier_samples(args.out, paths, inputs)
    how = {"flow_steps": args.flow_steps, "commonality": args.commonality}
    sampler = Sampler.load(args.ckpt, args.gallery, args.device, args.cache, **how)
    if len(context) > sampler.config.max_set_size:
        say(f"Using all {len(context)} examples, though the model trained on {sampler.config.max_set_size} at most.")
    if hasattr(encoder := sampler.frozen.encoder, "restores"):
        restored = encoder.restores(read_images(inputs, encoder.size).to(sampler.frozen.device))
        if strange := [str(path) for path, familiar in zip(inputs, restored, strict=True) if not familiar]:
            say(f"The samples may mean nothing: the toy's autoencoder knows nothing like {', '.join(strange)}.")

    pictures: list[Image.Image] = []
    try:
        for picture in sampler.stream(context, args.query, args.samples, args.guidance, args.seed):
            while earlier:  # only now that there is something in their place
                earlier.pop().unlink()
            save_picture(picture, paths[len(pictures)])
            if "path" in picture.info:
                say(f"{paths[len(pictures)]} is {picture.info['path']}")
            pictures.append(picture)
    finally:  # Ctrl-C keeps those that are finished
        if pictures:
            save_picture(sampler.grid([("", context, args.query, pictures)]), paths[-1])
            say(f"Wrote {len(pictures)} {'retrieved photos' if args.gallery else 'samples'} and {paths[-1]}")


if __name__ == "__main__":
    run(main, "lower --samples")
