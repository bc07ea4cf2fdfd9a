"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from data import Frozen, Images
from model import VICIS
from nanovicis.checkpoint import load
from nanovicis.flags import at_least, flags
from nanovicis.folders import list_images
from nanovicis.images import Picture, read_images, sheet, to_pil
from nanovicis.runtime import autocast, pick_device, run


class Gallery:
    """The decoder of preset `retrieval`: a generated feature is shown as the real photo nearest to it."""

    def __init__(self, images: Images, frozen: Frozen, rows: np.ndarray | None = None):
        self.images, self.rows = images, images.rows if rows is None else rows
        self.pca = frozen.autoencoder
        self.latents = F.normalize(self.pca(images.features[self.rows]), dim=1)

    def copies(self, features: Tensor) -> list[int]:
        """The rows of the photos that have these very features, whatever their files are called."""
        similarity = self.latents @ F.normalize(self.pca(features.cpu()), dim=1).T
        return self.rows[(similarity.amax(1) > 0.9999).numpy()].tolist()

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


class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths."""

    def __init__(self, model: Any, frozen: Frozen, gallery: Gallery | None = None):
        self.model, self.frozen, self.gallery, self.config = model, frozen, gallery, frozen.config

    @classmethod
    def load(
        cls, ckpt: str | Path, gallery: str | Path | None = None, device: str = "auto", cache: str = "cache"
    ) -> "Sampler":
        sampler = cls.of(load(ckpt), VICIS, pick_device(device))
        if gallery and not sampler.frozen.retrieves:
            raise ValueError(f"{ckpt} draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        if gallery:
            sampler.gallery = Gallery(Images(list_images(Path(gallery)), sampler.frozen, cache), sampler.frozen)
        return sampler

    @classmethod
    def of(cls, stored: dict[str, Any], kind: Any, device: torch.device) -> "Sampler":
        model = kind(stored["config"])
        model.load_state_dict(stored["weights"])
        return cls(model.to(device), Frozen(stored["config"], device, stored["fitted"]))

    def latents(self, context: Tensor, query: Tensor, samples: int, guidance: float | None, seed: int) -> Tensor:
        """Latents (B * samples, C, H, W) for B sets, as `Frozen.context` takes them, and B query features."""
        guidance = self.config.guidance if guidance is None else guidance
        shape, device = (len(query), samples, *self.config.latent_shape), self.frozen.device
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
        with autocast(device):
            queries = query.to(device)[:, None].expand(-1, samples, -1)
            return self.model.generate(self.frozen.context(context), queries, noise, guidance).flatten(0, 1)

    def decode(self, latents: Tensor, barred: Sequence[int] = ()) -> Tensor:
        if not self.frozen.retrieves:
            return self.frozen.autoencoder.decode(latents).cpu()
        if self.gallery is None:
            raise ValueError("Preset `retrieval` shows real photos: pass --gallery with a folder to find them in.")
        rows = self.gallery.nearest(latents, [barred] * len(latents), repeat_cost=0.2)
        return self.gallery.images.pictures(rows, self.config.image_size)

    def examples(self, context: Sequence[Picture]) -> Tensor:
        if isinstance(context, Picture) or len(context) < 2:
            raise ValueError("One picture cannot show a concept: give at least two as the context.")
        return read_images(context, self.config.encoder_size)[None]

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        return self.frozen.encoder.encode(read_images(pictures, self.config.encoder_size).to(self.frozen.device))

    def generate(
        self, context: Sequence[Picture], query: Picture, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        latents = self.latents(self.examples(context), self.features([query]), samples, guidance, seed)
        barred = self.gallery.copies(self.features([*context, query])) if self.gallery else []
        return to_pil(self.decode(latents, barred))

    @torch.no_grad()
    def coordinates(self, context: Sequence[Picture], pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Eq. 1: where each picture lies in the space of the context's concept (pictures, K)."""
        pictures = [pictures] if isinstance(pictures, Picture) else pictures
        directions = self.model.directions(self.frozen.context(self.examples(context)))[0]
        return (self.model.query_map(self.features(pictures)) @ directions.T).cpu().numpy()

    def grid(self, rows: Sequence[tuple[str, Sequence[Picture], Picture, Sequence[Picture]]]) -> Image.Image:
        """A labelled sheet, from a (title, context, query, results) for each row."""

        def show(*groups: Sequence[Picture]) -> list[list[Image.Image]]:
            return [to_pil(read_images(group, self.config.image_size)) for group in groups]

        headings = ["context", "query", "retrieval: nearest real photos" if self.frozen.retrieves else "samples"]
        return sheet(headings, [(title, show(context, [query], results)) for title, context, query, results in rows])


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--ckpt", required=True, help="a checkpoint of train.py")
    parser.add_argument("--context", type=Path, nargs="+", required=True, help="the examples: files, or a folder")
    parser.add_argument("--query", type=Path, required=True, help="the picture whose value of the concept is kept")
    parser.add_argument("--samples", type=at_least(1), default=8, help="pictures to draw")
    parser.add_argument("--guidance", type=float, help="higher is more faithful, less varied (default: the preset's)")
    parser.add_argument("--seed", type=at_least(0), default=0, help="another seed gives other pictures")
    parser.add_argument("--gallery", type=Path, help="for preset `retrieval`: the folder of photos to choose from")
    parser.add_argument("--out", type=Path, default="samples", help="folder for grid.png and 0.png, 1.png, ...")
    args = parser.parse_args()

    context: list[Path] = []
    for path in args.context:
        context += list_images(path) if path.is_dir() else [path]
    if len(context) > 64:
        raise ValueError(f"--context names {len(context)} pictures, and models train on 2 to 7: choose a few.")
    read_images([*context, args.query], 8)  # a bad file is refused before a large model loads
    outputs = [args.out / f"{name}.png" for name in [*range(args.samples), "grid"]]
    inputs = {path.resolve() for path in [*context, args.query]}
    numbered = [path for path in args.out.glob("*.png") if path.stem.isdigit() or path.stem == "grid"]
    earlier = [p for p in numbered if p.resolve() not in inputs and b"Software\0nanoVICIS" in p.read_bytes()]
    for path in outputs:  # only what an earlier call drew may be replaced
        if path.exists() and path not in earlier:
            raise ValueError(f"Sampling would overwrite {path}: choose another --out.")

    sampler = Sampler.load(args.ckpt, args.gallery, args.device, args.cache)
    if len(context) > sampler.config.max_set_size:
        print(f"Using all {len(context)} examples, though the model trained on {sampler.config.max_set_size} at most.")
    pictures = sampler.generate(context, args.query, args.samples, args.guidance, args.seed)
    grid = sampler.grid([("", context, args.query, pictures)])
    args.out.mkdir(parents=True, exist_ok=True)
    for path in earlier:
        path.unlink()
    (mark := PngInfo()).add_text("Software", "nanoVICIS")
    for picture, path in zip([*pictures, grid], outputs, strict=True):
        picture.save(path, pnginfo=mark)
    print(f"Wrote {len(pictures)} {'retrieved photos' if args.gallery else 'samples'} and {outputs[-1]}")


if __name__ == "__main__":
    run(main, "lower --samples")
