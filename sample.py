"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
python sample.py --ckpt CompVis/set-learner --context A.jpg B.jpg C.jpg D.jpg --query Q.jpg
python sample.py --ckpt runs/mine/ckpt.pt --context A.jpg B.jpg C.jpg --query Q.jpg --rank my_photos
"""

import math
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model import CLAMP_TIME, VICIS, flow_sample, setting
from nanovicis.checkpoint import Checkpoint, load_checkpoint, make_model
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.folders import list_images, walk
from nanovicis.datasets.images import Picture, read_images, save_picture, sheet, to_pil
from nanovicis.distributed import print0, progress
from nanovicis.evaluation.retrieval import Gallery, copies
from nanovicis.files import UserError, is_ours, refuse_overwriting
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.legacy import guided_until
from nanovicis.naming import Naming, name_set
from nanovicis.networks.frozen import BATCH, Frozen
from nanovicis.presets import RELEASED_NAME

Context = Sequence[Picture] | str | Path  # pictures, or a folder of them


@dataclass(frozen=True)
class Inference(Hardware):
    """Which trained model to run, and how."""

    ckpt: Path = setting(None, f"a checkpoint of train.py, or {RELEASED_NAME}, or its model.pt")
    seed: int = setting(0, "seed of all that is drawn at random", least=0, most=2**32)
    guidance: float | None = setting(None, "classifier-free guidance; higher is more faithful; by default the preset's")
    flow_steps: int | None = setting(
        None, "Euler steps; fewer are faster and coarser; by default the preset's", least=1
    )
    pull: float | None = setting(None, "for retrieval: higher keeps nearer the query; by default the preset's", least=0)
    commonality: bool = setting(False, "the authors' model only: read a set for what it shares, not for how it varies")


@dataclass(frozen=True)
class Request(Inference):
    context: Sequence[Path] = setting((), "the examples: files, or a folder")
    query: Path = setting(None, "the picture whose value of the concept is kept")
    samples: int = setting(8, "pictures to draw", least=0)
    out: Path = setting(Path("samples"), "folder for grid.png and 0.png, 1.png, ..., or for ranked.png")
    gallery: Path | None = setting(None, "for preset `retrieval`: the folder of photos to choose from")
    rank: Path | None = setting(None, "draw nothing new, but sort this folder's photos by the query's value")


def pictures_in(items: Context | Picture) -> list[Picture]:
    """A folder stands for all that it holds."""
    pictures: list[Picture] = []
    for item in [items] if isinstance(items, Picture) else items:
        folder = Path(item).expanduser() if isinstance(item, str | Path) else None
        pictures += [folder / path for path in walk(folder)] if folder and folder.is_dir() else [item]
    if not pictures:
        raise UserError(f"There are no pictures in {items}: give some.")
    return pictures


def examples(context: Context) -> list[Picture]:
    pictures = pictures_in(context)
    if not 2 <= len(pictures) <= 64:
        raise UserError(f"The context has {len(pictures)} picture(s), and a set needs 2 to 64: give about five.")
    return pictures


class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths."""

    def __init__(self, model: Any, frozen: Frozen, cache: Cache):
        self.model = model
        self.frozen = frozen
        self.config = frozen.config
        self.cache = cache
        self.gallery: Gallery | None = None
        self.known: dict[str, Any] = {}  # the concepts of a finished run, by which a set is named

    @classmethod
    def load(
        cls, ckpt: str | Path, gallery: str | Path | None = None, device: str = "auto", cache: str = "cache", **how: Any
    ) -> "Sampler":
        """`ckpt` may also be the authors' CompVis/set-learner. `how`: precision, flow_steps, pull, commonality."""
        if unknown := set(how) - {"precision", "flow_steps", "pull", "commonality"}:
            raise TypeError(f"Sampler.load() takes no {min(unknown)}")
        options = from_flags(Inference, how | {"device": device, "cache": cache})
        return cls.of(load_checkpoint(ckpt), options).with_gallery(gallery)

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Inference, model_class: type = VICIS) -> "Sampler":
        changes = {"flow_steps": options.flow_steps, "pull": options.pull, "commonality": options.commonality or None}
        changes = {name: x for name, x in changes.items() if x is not None}
        config = replace(checkpoint["config"], **changes)
        frozen = Frozen(config, pick_compute(options, config.use_gpu), checkpoint)
        model = make_model(model_class, frozen.config, checkpoint, frozen.compute.dtype(config.width))
        sampler = cls(model.requires_grad_(False).eval().to(frozen.device), frozen, Cache(options.cache))
        sampler.known = deepcopy(checkpoint.get("concepts", {}))
        return sampler

    def with_gallery(self, folder: str | Path | None) -> "Sampler":
        if folder and not self.frozen.retrieves:
            raise UserError("This model draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        self.gallery = Gallery(self.folder(folder)) if folder else None
        return self

    def generate(
        self, context: Context, query: Picture, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        return list(self.stream(context, query, samples, guidance, seed))

    def stream(
        self, context: Context, query: Picture, samples: int, guidance: float | None, seed: int
    ) -> Iterator[Image.Image]:
        """The whole of sampling. A large model on a CPU draws one picture at a time, and gives each as it is done."""
        request = from_flags(Request, {"samples": samples, "guidance": guidance, "seed": seed})
        if not samples:
            return
        tokens, features = self.tokens(context), self.features([query])  # the frozen encoder
        conditions = self.conditions(tokens, features, request.samples)  # the set's directions, then Eq. 1-2
        noise = self.noise(request.samples, request.seed)
        barred = copies(self.gallery.images, [*examples(context), query]) if self.gallery else []
        room = 8e9 if self.frozen.device.type == "cuda" else 2e8
        together = len(noise) if self.gallery else math.ceil(room / sum(p.numel() for p in self.model.parameters()))
        for some in torch.arange(len(noise)).split(together):
            latents = self.flow(conditions[some], noise[some], request.guidance)  # Euler steps, from noise
            yield from self.pictures(latents, barred, self.pull(tokens, features, self.gallery))  # the frozen decoder

    def directions(self, context: Context) -> np.ndarray:
        """The unit vectors that span the context's concept (K, D)."""
        return self.span(self.tokens(context))[0].cpu().numpy()

    def concept(self, context: Context) -> Naming | None:
        """The training concepts, by how near the context is to each; if the checkpoint has recorded them."""
        return name_set(self.known, self.span(self.tokens(context))) if self.known else None

    def coordinates(self, context: Context, pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Where each picture lies in the space of the context's concept (pictures, K). A folder's come by name."""
        features = self.features(pictures_in(pictures))
        return self.locate(self.span(self.tokens(context)), features)[0].numpy()

    def rank(self, context: Context, query: Picture, folder: Context) -> list[tuple[Any, float]]:
        """A folder's photos, or those of a list, nearest to the query first. A score is minus that distance."""
        if isinstance(folder, str | Path):
            images = self.folder(folder)
            ranked = self.ranked(context, query, images.features(images.rows))
            return [(images.files.path(images.rows[place]), score) for place, score in ranked]
        pictures = pictures_in(folder)
        return [(pictures[place], score) for place, score in self.ranked(context, query, self.features(pictures))]

    # The steps of those, on tensors. Each that runs the model puts it in eval mode, since training may share it.

    def folder(self, folder: str | Path) -> Images:
        return Images(list_images(Path(folder).expanduser()), self.frozen, self.cache)

    def tokens(self, context: Context) -> Tensor:
        return self.frozen.context_tokens(self.frozen.encoder.read(examples(context))[None])

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        parts = (pictures[start : start + BATCH] for start in range(0, len(pictures), BATCH))
        return torch.cat([self.frozen.features(self.frozen.encoder.read(part)) for part in parts])

    @torch.no_grad()
    def span(self, tokens: Tensor) -> Tensor:
        """The directions (B, K, D) of B sets."""
        with self.frozen.compute.autocast(self.config.width):
            return self.model.eval().directions(tokens)

    @torch.no_grad()
    def locate(self, directions: Tensor, features: Tensor) -> Tensor:
        """Eq. 1 for each of B sets and all of many features (B, features, K)."""
        return (self.model.query_map(features.to(self.frozen.device)) @ directions.mT).cpu()

    def ranked(self, context: Context, query: Picture, features: Tensor) -> list[tuple[int, float]]:
        """The place of each feature with its score, the best first."""
        directions = self.span(self.tokens(context))
        distances = (self.locate(directions, features) - self.locate(directions, self.features([query]))).norm(dim=2)
        scores, places = (-distances[0]).sort(descending=True, stable=True)
        return list(zip(places.tolist(), scores.tolist(), strict=True))

    def pull(self, tokens: Tensor, features: Tensor, gallery: Gallery | None, samples: int = 1) -> Tensor | float:
        """Departure: a cost (B * samples, photos) for each photo's distance from each query, in the set's space.

        Retrieval takes it off a photo's cosine to the generated feature. The flow generates only features like those
        that it trained on, whereas Eq. 1 also places a new class. It tells little of a query that is unlike the whole
        set, so the cost is scaled by that likeness. Distances are in units of the gallery's spread.
        """
        if not (gallery and self.config.pull and isinstance(self.model, VICIS)):
            return 0.0
        directions = self.span(tokens)
        photos = torch.cat([self.locate(directions, gallery.images.features(rows)) for rows in gallery.parts], dim=1)
        queries = self.locate(directions, features).diagonal().T[:, None]  # (B, 1, K), each under its own set
        spread = photos.var(1, correction=0).sum(1, keepdim=True).sqrt().clamp(min=1e-9)
        likeness = torch.cosine_similarity(tokens.flatten(1, 2).cpu(), features[:, None].cpu(), dim=2).amax(1)[:, None]
        costs = self.config.pull * likeness.clamp(min=0) * (photos - queries).norm(dim=2) / spread
        return costs.repeat_interleave(samples, dim=0)

    @torch.no_grad()
    def conditions(self, tokens: Tensor, features: Tensor, samples: int) -> Tensor:
        """Eq. 2 for B sets and their B queries, each repeated for its samples (B * samples, D)."""
        with self.frozen.compute.autocast(self.config.width):
            conditions = self.model.eval().instantiate(tokens, features.to(self.frozen.device)[:, None])
        return conditions[:, 0].repeat_interleave(samples, dim=0)

    def noise(self, count: int, seed: int) -> Tensor:
        shape = count, *self.config.latent_shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.frozen.device)

    @torch.no_grad()
    def flow(self, conditions: Tensor, noise: Tensor, guidance: float | None) -> Tensor:
        config = self.config
        guidance = config.guidance if guidance is None else guidance
        last_time = CLAMP_TIME if config.predict_target and not config.sample_past_clamp else 1  # or noise would stay
        generator = guided_until(config.guide_until, self.model.eval().generator)

        def velocity(x: Tensor, t: Tensor, condition: Tensor) -> Tensor:
            bar.update()
            return generator(x, t, condition)

        with self.frozen.compute.autocast(config.width), progress(None, "sampling", total=config.flow_steps) as bar:
            x = flow_sample(velocity, noise, conditions, config.flow_steps, guidance, config.keep_brightness, last_time)
        if not x.isfinite().all():
            raise UserError(f"The samples are not finite at guidance {guidance:g}: lower it.")
        return x

    def latents(self, tokens: Tensor, features: Tensor, samples: int, guidance: float | None, seed: int) -> Tensor:
        """Latents (B * samples, C, H, W) for B sets and B queries."""
        conditions = self.conditions(tokens, features, samples)
        return self.flow(conditions, self.noise(len(conditions), seed), guidance)

    def pictures(self, latents: Tensor, barred: Sequence[int] = (), pull: Tensor | float = 0.0) -> list[Image.Image]:
        """Decoded; or else retrieved, none from the gallery's rows `barred`, each with its file in info["path"]."""
        if not self.frozen.retrieves:
            return to_pil(self.frozen.decode(latents))
        if self.gallery is None:
            raise UserError("Preset `retrieval` shows real photos: pass --gallery with a folder to find them in.")
        repeat_cost = 0.2 * (1 + self.config.pull)  # the pull widens the gaps that a second choice must bridge
        rows = self.gallery.nearest(latents, [barred] * len(latents), repeat_cost, pull)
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


def write_ranking(sampler: Sampler, context: list[Picture], request: Request, images: Images, out: Path) -> None:
    """Print the scores, only the best on a terminal, and draw the best photos that are none of the inputs."""
    ranked = sampler.ranked(context, request.query, images.features(images.rows))
    scores = {images.rows[place]: score for place, score in ranked}
    lines = [f"{score:8.3f}  {images.files.path(row)}" for row, score in scores.items()]
    if sys.stdout.isatty() and len(lines) > request.samples:
        lines[request.samples :] = [f"... and {len(lines) - request.samples} more: a pipe or a file gets them all."]
    print0("Each photo's score is minus its distance from the query, in the space that the set names:")
    print0("\n".join(lines))
    inputs = set(copies(images, [*context, request.query]))
    others = {images.files.digests[row]: images.files[row] for row in scores if row not in inputs}  # each photo once
    if not others:
        raise UserError(f"{request.rank} holds only the inputs: add other photos.")
    best = list(others.values())[: request.samples]
    save_picture(sampler.grid([("", context, request.query, best)], "nearest in the concept's space"), out)
    print0(f"Wrote {out}")


def write_samples(sampler: Sampler, context: list[Picture], request: Request, paths: list[Path], out: Path) -> None:
    inputs = {Path(str(path)).resolve() for path in [*context, request.query]}
    if request.gallery and request.gallery.resolve() == request.out.resolve():
        raise UserError(f"The samples would replace photos of the gallery {request.out}: choose another --out.")
    if clashes := [path for path in [*paths, out] if path.resolve() in inputs]:
        raise UserError(f"The output would overwrite the input {clashes[0]}: choose another --out.")
    earlier = [path for path in request.out.glob("*.png") if is_ours(path, "sample") and path.resolve() not in inputs]
    stream = sampler.stream(context, request.query, request.samples, request.guidance, request.seed)
    pictures: list[Image.Image] = []
    try:
        for picture, path in zip(stream, paths, strict=True):
            while earlier:  # only now that there is something in their place
                earlier.pop().unlink()
            save_picture(picture, path, "sample")
            if "path" in picture.info:
                print0(f"{path} is {picture.info['path']}")
            pictures.append(picture)
    finally:  # Ctrl-C keeps those that are finished
        if pictures:
            save_picture(sampler.grid([("", context, request.query, pictures)]), out)
            print0(f"Wrote {len(pictures)} {'retrieved photo(s)' if request.gallery else 'sample(s)'} and {out}")


def main() -> None:
    common = ["ckpt", "context", "query", "samples", "out", "gallery", "rank"]
    request = from_flags(Request, parse_flags(__doc__, Request, common=common))
    if not (request.ckpt and request.context and request.query and request.samples) or (
        request.gallery and request.rank
    ):
        raise UserError("Give --ckpt, --context, --query, --samples above 0, and at most one of --gallery and --rank.")

    # Bad files are refused before a large model loads.
    context = examples(request.context)
    read_images([*context, request.query], 8)
    paths = [] if request.rank else [request.out / f"{n}.png" for n in range(request.samples)]
    for path in paths:
        refuse_overwriting(path, "sample")
    refuse_overwriting(out := request.out / ("ranked.png" if request.rank else "grid.png"), "figure")

    sampler = Sampler.of(load_checkpoint(request.ckpt), request).with_gallery(request.gallery)
    if len(context) > sampler.config.max_set_size:
        print0(f"Using all {len(context)} examples, though the model trained on {sampler.config.max_set_size} at most.")
    if naming := sampler.concept(context):
        print0(str(naming))
    if request.rank:
        write_ranking(sampler, context, request, sampler.folder(request.rank), out)
    else:
        write_samples(sampler, context, request, paths, out)


if __name__ == "__main__":
    run_script(main, "lower --samples")
