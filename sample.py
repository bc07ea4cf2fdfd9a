"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
python sample.py --ckpt CompVis/set-learner --context A.jpg B.jpg C.jpg D.jpg --query Q.jpg
python sample.py --ckpt runs/mine/ckpt.pt --context A.jpg B.jpg C.jpg --query Q.jpg --rank my_photos
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model import VICIS, flow_sample
from nanovicis.cache import Cache
from nanovicis.checkpoint import Checkpoint, load, make_model
from nanovicis.flags import at_least, flags, made_of, path
from nanovicis.folders import list_images
from nanovicis.frozen import Frozen, Images
from nanovicis.gallery import Gallery
from nanovicis.images import Picture, open_image, read_images, sheet, to_pil
from nanovicis.looks import are_among, look
from nanovicis.machine import Hardware, pick_compute, usual_machine
from nanovicis.networks import Model
from nanovicis.old_networks import guided_until
from nanovicis.outputs import earlier_samples, refuse_overwriting, save_picture
from nanovicis.presets import RELEASED_NAME
from nanovicis.runtime import counting_passes, run_script, say
from nanovicis.setting import setting

Context = Sequence[Picture] | str | Path  # pictures, or a folder of them


@dataclass(frozen=True)
class Opening(Hardware):
    """The model."""

    ckpt: Path = setting(None, f"a checkpoint of train.py, or {RELEASED_NAME}, or its model.pt")  # noqa: RUF009
    seed: int = setting(0, "seed of all that is drawn at random", least=0, most=2**32)
    flow_steps: int | None = setting(
        None, "Euler steps; fewer are faster and coarser; by default the preset's", least=1
    )
    commonality: bool = setting(False, "the authors' model only: read a set for what it shares, not for how it varies")

    def checkpoint(self, kind: type[Any] = VICIS) -> Checkpoint:
        if not self.ckpt:
            raise ValueError(f"Which model? Pass --ckpt with the ckpt.pt that train.py wrote, or {RELEASED_NAME}.")
        return load(self.ckpt, kind.__name__)


def examples(context: Context) -> list[Picture]:
    """The pictures of a context, in which a folder stands for all that it holds."""
    pictures: list[Picture] = []
    for item in [context] if isinstance(context, Picture) else context:
        folder = Path(item).expanduser() if isinstance(item, str | Path) else None
        pictures += list_images(folder, ours_too=True) if folder and folder.is_dir() else [item]
    if len(pictures) < 2:
        raise ValueError("One picture cannot show a concept: give at least two as the context.")
    if len(pictures) > 64:
        raise ValueError(f"The context has {len(pictures)} pictures, and models train on 2 to 7: choose a few.")
    return pictures


class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths."""

    def __init__(self, model: Model, frozen: Frozen, cache: Cache):
        self.model: Any = model
        self.frozen = frozen
        self.config = frozen.config
        self.cache = cache
        self.gallery: Gallery | None = None

    @classmethod
    def load(
        cls, ckpt: str | Path, gallery: str | Path | None = None, device: str = "auto", cache: str = "cache", **how: Any
    ) -> "Sampler":
        """`ckpt` may also be the authors' CompVis/set-learner. `how` takes precision, flow_steps and commonality."""
        opening = Opening(ckpt=Path(ckpt), device=device, cache=Path(cache), **how)
        return cls.of(opening.checkpoint(), opening).finding_in(gallery)

    @classmethod
    def of(cls, checkpoint: Checkpoint, opening: Opening, kind: type[Any] = VICIS) -> "Sampler":
        config = replace(
            checkpoint.config,
            flow_steps=opening.flow_steps or checkpoint.config.flow_steps,
            commonality=opening.commonality or checkpoint.config.commonality,
        )
        compute = pick_compute(opening, usual_machine(checkpoint.preset).use_gpu)
        frozen = Frozen(config, compute, checkpoint.frozen, checkpoint.path)
        model = make_model(kind, frozen.config, checkpoint, compute.dtype(config.width))
        return cls(model.requires_grad_(False).to(compute.device), frozen, Cache(opening.cache))

    def finding_in(self, gallery: str | Path | None) -> "Sampler":
        if gallery and not self.frozen.retrieves:
            raise ValueError("This model draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        self.gallery = Gallery(self.folder(gallery)) if gallery else None
        return self

    def generate(
        self, context: Context, query: Picture, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        return list(self.stream(context, query, samples, guidance, seed))

    def directions(self, context: Context) -> np.ndarray:
        """The unit vectors that span the context's concept (K, D)."""
        return self.span(self.tokens(context))[0].cpu().numpy()

    def coordinates(self, context: Context, pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Where each picture lies in the space of the context's concept (pictures, K)."""
        pictures = [pictures] if isinstance(pictures, Picture) else pictures
        return self.locate(self.tokens(context), self.features(pictures)).numpy()

    def rank(self, context: Context, query: Picture, folder: str | Path) -> list[tuple[Path, float]]:
        """A folder's photos, nearest to the query in the concept's space first. A score is minus that distance."""
        images = self.folder(folder)
        features = torch.cat([self.features([query]).cpu(), images.features(images.rows)])
        points = self.locate(self.tokens(context), features)
        scores = -(points[1:] - points[0]).norm(dim=1)
        order = scores.argsort(descending=True, stable=True).tolist()
        return [(images.files.path(images.rows[i]), float(scores[i])) for i in order]

    def stream(
        self, context: Context, query: Picture, samples: int, guidance: float | None, seed: int
    ) -> Iterator[Image.Image]:
        """Each picture as soon as it is finished. A large model on a CPU draws one at a time."""
        conditions = self.conditions(self.tokens(context), self.features([query]), samples)
        noise = self.noise(samples, seed)
        barred = self.gallery.copies([*examples(context), query]) if self.gallery else []
        room = 8e9 if self.frozen.device.type == "cuda" else 2e8
        together = samples if self.gallery else math.ceil(room / sum(p.numel() for p in self.model.parameters()))
        passes = math.ceil(samples / together) * self.config.flow_steps
        with counting_passes(self.model.generator, passes):
            for some, their_noise in zip(conditions.split(together), noise.split(together), strict=True):
                yield from self.pictures(self.flow(some, their_noise, guidance), barred)

    # The steps of those, on tensors.

    def folder(self, folder: str | Path) -> Images:
        return Images(list_images(Path(folder).expanduser()), self.frozen, self.cache)

    def tokens(self, context: Context) -> Tensor:
        return self.frozen.tokens(self.frozen.encoder.read(examples(context))[None])

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        return self.frozen.features(self.frozen.encoder.read(pictures))

    @torch.no_grad()
    def span(self, tokens: Tensor) -> Tensor:
        """The directions (B, K, D) of B sets."""
        with self.frozen.compute.autocast(self.config.width):
            return self.model.directions(tokens)

    @torch.no_grad()
    def locate(self, tokens: Tensor, features: Tensor) -> Tensor:
        """Eq. 1 for one set and many features (features, K)."""
        return (self.model.query_map(features.to(self.frozen.device)) @ self.span(tokens)[0].T).cpu()

    @torch.no_grad()
    def conditions(self, tokens: Tensor, features: Tensor, samples: int) -> Tensor:
        """Eq. 2 for B sets and their B queries, each repeated for its samples (B * samples, D)."""
        with self.frozen.compute.autocast(self.config.width):
            conditions = self.model.instantiate(tokens, features.to(self.frozen.device)[:, None])
        return conditions[:, 0].repeat_interleave(samples, dim=0)

    def noise(self, count: int, seed: int) -> Tensor:
        shape = count, *self.config.latent_shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.frozen.device)

    @torch.no_grad()
    def flow(self, conditions: Tensor, noise: Tensor, guidance: float | None) -> Tensor:
        config = self.config if guidance is None else replace(self.config, guidance=float(guidance))
        velocity = guided_until(config.guide_until, self.model.generator)
        with self.frozen.compute.autocast(config.width):
            latents = flow_sample(
                velocity, noise, conditions, config.flow_steps, config.guidance, config.keep_brightness
            )
        if not latents.isfinite().all():
            raise ValueError(f"The samples are not finite at guidance {config.guidance:g}: lower it.")
        return latents

    def latents(self, tokens: Tensor, features: Tensor, samples: int, guidance: float | None, seed: int) -> Tensor:
        """Latents (B * samples, C, H, W) for B sets and B queries."""
        conditions = self.conditions(tokens, features, samples)
        return self.flow(conditions, self.noise(len(conditions), seed), guidance)

    def pictures(self, latents: Tensor, barred: Sequence[int] = ()) -> list[Image.Image]:
        """Decoded; or else retrieved, none from the gallery's rows `barred`, each with its file in info["path"]."""
        if not self.frozen.retrieves:
            return to_pil(self.frozen.decode(latents))
        if self.gallery is None:
            raise ValueError("Preset `retrieval` shows real photos: pass --gallery with a folder to find them in.")
        rows = self.gallery.nearest(latents, [barred] * len(latents), repeat_cost=0.2)
        pictures = to_pil(self.gallery.images.pictures(rows, self.config.image_size))
        for row, picture in zip(rows, pictures, strict=True):
            picture.info["path"] = self.gallery.images.files[row]
        return pictures

    def grid(
        self, rows: Sequence[tuple[str, Sequence[Picture], Picture, Sequence[Picture]]], heading: str | None = None
    ) -> Image.Image:
        """A labelled sheet, from a (title, context, query, results) for each row."""

        def show(*groups: Sequence[Picture]) -> list[list[Image.Image]]:
            return [to_pil(read_images(group, self.config.image_size)) for group in groups]

        heading = heading or ("retrieval: nearest real photos" if self.frozen.retrieves else "samples")
        shown = [(title, show(context, [query], results)) for title, context, query, results in rows]
        return sheet(["context", "query", heading], shown)


def open_for(opening: Opening, context: list[Picture], query: Path) -> Sampler:
    """The model, with a word on inputs that are unlike those that it was trained on."""
    inputs = [*context, query]
    read_images(inputs, 8)  # a bad file is refused before a large model loads
    sampler = Sampler.of(opening.checkpoint(), opening)
    if len(context) > sampler.config.max_set_size:
        say(f"Using all {len(context)} examples, though the model trained on {sampler.config.max_set_size} at most.")
    encoder = sampler.frozen.encoder
    known = encoder.knows(encoder.read(inputs).to(sampler.frozen.device))
    if strange := [str(picture) for picture, is_known in zip(inputs, known, strict=True) if not is_known]:
        say(f"The samples may mean nothing: the toy's autoencoder knows nothing like {', '.join(strange)}.")
    return sampler


def write_ranking(sampler: Sampler, context: list[Picture], query: Path, folder: Path, best: int, out: Path) -> None:
    """Print every photo's score, and draw the best that are none of the inputs."""
    ranking = sampler.rank(context, query, folder)
    say("Each photo's score is minus its distance from the query, in the space that the set names:")
    say("\n".join(f"{score:8.3f}  {photo}" for photo, score in ranking))
    inputs = np.stack([look(open_image(picture)) for picture in (*context, query)])
    others = (photo for photo, _ in ranking if not are_among(look(open_image(photo))[None], inputs))
    shown = [photo for _, photo in zip(range(best), others, strict=False)]
    if not shown:
        raise ValueError(f"{folder} holds only the inputs: add other photos.")
    save_picture(sampler.grid([("", context, query, shown)], "nearest in the concept's space"), out)
    say(f"Wrote {out}")


def main() -> None:
    parser = flags(__doc__, Opening)
    add = parser.add_argument
    add("--context", type=path, nargs="+", required=True, help="the examples: files, or a folder")
    add("--query", type=path, required=True, help="the picture whose value of the concept is kept")
    add("--samples", type=at_least(1), default=8, help="pictures to draw")
    add("--guidance", type=float, help="higher is more faithful; by default the preset's")
    add("--out", type=path, default="samples", help="folder for grid.png and 0.png, 1.png, ..., or for ranked.png")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--gallery", type=path, help="for preset `retrieval`: the folder of photos to choose from")
    add("--rank", type=path, help="draw nothing new, but sort this folder's photos by the query's value of the concept")
    args = parser.parse_args()
    opening = made_of(args, Opening)
    context = examples(args.context)
    if args.rank:
        refuse_overwriting(out := args.out / "ranked.png")
        write_ranking(open_for(opening, context, args.query), context, args.query, args.rank, args.samples, out)
        return

    *paths, grid = [args.out / f"{name}.png" for name in [*range(args.samples), "grid"]]
    earlier = earlier_samples(args.out, [*paths, grid], [*context, args.query])
    sampler = open_for(opening, context, args.query).finding_in(args.gallery)
    stream = sampler.stream(context, args.query, args.samples, args.guidance, opening.seed)
    pictures: list[Image.Image] = []
    try:
        for picture, out in zip(stream, paths, strict=True):
            while earlier:  # only now that there is something in their place
                earlier.pop().unlink()
            save_picture(picture, out)
            if "path" in picture.info:
                say(f"{out} is {picture.info['path']}")
            pictures.append(picture)
    finally:  # Ctrl-C keeps those that are finished
        if pictures:
            save_picture(sampler.grid([("", context, args.query, pictures)]), grid)
            say(f"Wrote {len(pictures)} {'retrieved photo(s)' if args.gallery else 'sample(s)'} and {grid}")


if __name__ == "__main__":
    run_script(main, "lower --samples")
