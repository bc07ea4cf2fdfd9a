"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png --query Q.png --context C.png D.png --query R.png
python sample.py --ckpt runs/toy/ckpt.pt --web data/toy
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from nanovicis.datasets.folders import Context, examples, list_images, pictures_in
from nanovicis.datasets.images import Picture, grid, open_image, save_picture, to_pil
from nanovicis.distributed import print0, progress
from nanovicis.files import UserError
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.naming import Naming, name_set
from nanovicis.networks.frozen import BATCH, Frozen
from nanovicis.presets import RELEASED_NAME
from nanovicis.sample_folder import SampleFolder


@dataclass(frozen=True)
class Inference(Hardware):
    """Which trained model to run, and how. Where a default is None, the checkpoint's holds."""

    ckpt: Path = setting(None, f"a checkpoint of train.py, or {RELEASED_NAME}, or its model.pt")
    seed: int = setting(0, "seed of all that is drawn at random", least=0, most=2**32)
    guidance: float | None = setting(None, "classifier-free guidance; higher is more faithful; by default the preset's")
    flow_steps: int | None = setting(None, "steps of the solver; fewer are faster; by default the preset's", least=1)
    two_step: bool | None = setting(None, "a solver that needs half of Euler's steps; by default the preset's")
    pull: float | None = setting(None, "for retrieval: higher keeps nearer the query; by default the preset's", least=0)
    commonality: bool | None = setting(None, "for the authors' model: read what a set shares, not how it varies")


OVERRIDES = "flow_steps", "two_step", "pull", "commonality"


@dataclass(frozen=True)
class Request(Inference):
    context: Sequence[Sequence[Path]] = setting((), "the examples: files, or a folder", action="append")
    query: Sequence[Path] = setting((), "the picture whose value is kept; repeat both to keep two", action="extend")
    samples: int = setting(8, "pictures to draw", least=0)
    out: Path = setting(Path("samples"), "folder for grid.png and 0.png, 1.png, ..., or for ranked.png")
    gallery: Path | None = setting(None, "for preset `retrieval`: the folder of photos to choose from")
    rank: Path | None = setting(None, "draw nothing new, but sort this folder's photos by the query's value")
    web: Path | None = setting(None, "open a page on which to click the set and the query among this folder's pictures")


class Prompt(NamedTuple):
    """B sets with a query each, as the frozen encoder gives them."""

    tokens: Tensor  # (B, N, T, D)
    features: Tensor  # (B, D)
    # Only retrieval reads these two.
    excluded: Sequence[Sequence[int]] = ()  # for each query, the gallery's rows that are no answer
    right_tokens: Tensor | None = None  # if the sets are a control's wrong ones, those that they replace


@dataclass
class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths. Start reading at `results`."""

    model: Any
    frozen: Frozen
    cache: Cache
    known: dict[str, Any] = field(default_factory=dict)  # the concepts of a finished run, by which a set is named
    gallery: Any = None  # for retrieval, the real photos that stand in for the decoder

    def __post_init__(self) -> None:
        self.config = self.frozen.config

    @classmethod
    def load(
        cls, ckpt: str | Path, gallery: str | Path | None = None, device: str = "auto", cache: str = "cache", **how: Any
    ) -> "Sampler":
        """`ckpt` may also be the authors' CompVis/set-learner. `how` has `precision`, and the OVERRIDES."""
        if unknown := set(how) - {"precision", *OVERRIDES}:
            raise TypeError(f"Sampler.load() takes no {min(unknown)}")
        options = from_flags(Inference, how | {"device": device, "cache": cache})
        return cls.of(load_checkpoint(ckpt), options).with_gallery(gallery)

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Inference, model_class: type = VICIS) -> "Sampler":
        changes = {name: getattr(options, name) for name in OVERRIDES if getattr(options, name) is not None}
        config = replace(checkpoint["config"], **changes)
        frozen = Frozen(config, pick_compute(options, config.use_gpu), checkpoint)
        model = make_model(model_class, frozen.config, checkpoint, frozen.compute.dtype(config.width))
        known = deepcopy(checkpoint.get("concepts", {}))
        return cls(model.requires_grad_(False).eval().to(frozen.device), frozen, Cache(options.cache), known)

    def with_gallery(self, folder: str | Path | None) -> "Sampler":
        if folder and not self.frozen.retrieves:
            raise UserError("This model draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        return self.finding_in(self.folder(folder)) if folder else self

    def finding_in(self, images: Images, is_varied: bool = True) -> "Sampler":
        """A model that draws stays as it is."""
        if not self.frozen.retrieves:
            return self
        from nanovicis.extras.retrieval import Gallery

        return replace(self, gallery=Gallery(images, is_varied))

    # The whole of sampling. Each step that runs the model puts it in eval mode, since training may share it.

    def prompt(self, context: Context, query: Picture) -> Prompt:
        pictures = list(map(open_image, [*examples(context), query]))
        excluded = [self.gallery.copies(pictures)] if self.gallery else []
        return Prompt(self.tokens(pictures[:-1]), self.features(pictures[-1:]), excluded)

    def results(
        self, prompts: list[Prompt], samples: int, guidance: float | None = None, seed: int = 0, chunk: int = 0
    ) -> Iterator[Tensor]:
        """B * samples pictures (3, H, W), or rows of the gallery, that keep the values of all the prompts.

        They come `chunk` at a time, or else all at once.
        """
        if self.frozen.retrieves and not (self.gallery and len(prompts) == 1):
            raise UserError("Preset `retrieval` shows real photos: give it one query, and a --gallery to find them in.")
        conditions = [self.conditions(x.tokens, x.features, samples) for x in prompts]  # the directions, then Eq. 1-2
        noise = self.noise(len(conditions[0]), seed)
        for some in torch.arange(len(noise)).split(chunk or len(noise)):
            latents = self.flow(torch.cat([x[some] for x in conditions]), noise[some], guidance)
            yield self.gallery.find(self, prompts[0], latents) if self.gallery else self.frozen.decode(latents)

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
        config, generator = self.config, self.model.eval().generator
        guidance = config.guidance if guidance is None else guidance
        last_time = CLAMP_TIME if config.predict_target and not config.sample_past_clamp else 1  # or noise would stay
        departures = config.keep_brightness, last_time, config.two_step, config.guide_until

        def velocity(x: Tensor, t: Tensor, condition: Tensor) -> Tensor:
            bar.update()
            return generator(x, t, condition)

        with self.frozen.compute.autocast(config.width), progress(None, "sampling", total=config.flow_steps) as bar:
            x = flow_sample(velocity, noise, conditions, config.flow_steps, guidance, *departures)
        if not x.isfinite().all():
            raise UserError(f"The samples are not finite at guidance {guidance:g}: lower it.")
        return x

    def stream(
        self, prompts: list[Prompt], samples: int, guidance: float | None = None, seed: int = 0
    ) -> Iterator[Image.Image]:
        """The results as PIL images. A large model on a CPU draws one at a time, and gives each as it is done."""
        room = 8e9 if self.frozen.device.type == "cuda" else 2e8
        chunk = 0 if self.gallery else math.ceil(room / sum(p.numel() for p in self.model.parameters()))
        for results in self.results(prompts, samples, guidance, seed, chunk) if samples else ():
            yield from self.gallery.pictures(results.tolist()) if self.gallery else to_pil(results)

    # What users call.

    def generate(
        self, context: Any, query: Any, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        """From a context and a query; or from a list of each, to keep the colour of one and the shape of another."""
        request = from_flags(Request, {"samples": samples, "guidance": guidance, "seed": seed})
        prompts = [self.prompt(*pair) for pair in paired(context, query)]
        return list(self.stream(prompts, request.samples, request.guidance, request.seed))

    def directions(self, context: Context) -> np.ndarray:
        """The unit vectors that span the context's concept (K, D)."""
        return self.span(self.tokens(context))[0].cpu().numpy()

    def concept(self, context: Context | Prompt) -> Naming | None:
        """The training concepts, by how near the context is to each; if the checkpoint has recorded them."""
        if not self.known:
            return None
        return name_set(self.known, self.span(context.tokens if isinstance(context, Prompt) else self.tokens(context)))

    def coordinates(self, context: Context, pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Where each picture lies in the space of the context's concept (pictures, K). A folder's come by name."""
        return self.locate(self.span(self.tokens(context)), self.features(pictures_in(pictures)))[0].numpy()

    def rank(self, context: Context, query: Picture, folder: Context) -> list[tuple[Any, float]]:
        """A folder's photos, or those of a list, nearest to the query first. A score is minus that distance."""
        from nanovicis.extras.ranking import rank

        return rank(self, self.prompt(context, query), folder)

    def grid(self, rows: Sequence[tuple[str, Sequence[Picture], Picture, Sequence[Picture]]]) -> Image.Image:
        """A labelled sheet, from a (title, context, query, results) for each row."""
        if self.gallery:
            return self.gallery.grid(rows, "retrieval: nearest real photos")
        return grid(rows, "samples", self.config.image_size)

    # Their parts.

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


def paired(context: Any, query: Any) -> list[tuple[list[Picture], Picture]]:
    """Each set's pictures, with its query."""
    contexts, queries = (context, query) if isinstance(query, list | tuple) else ([context], [query])
    if isinstance(contexts, Picture) or len(contexts) != len(queries) or not queries:
        raise UserError("Each set needs its own query: give as many of --context as of --query.")
    return list(zip(map(examples, contexts), queries, strict=True))


def main() -> None:
    common = ["ckpt", "context", "query", "web", "samples", "out", "gallery", "rank"]
    request = from_flags(Request, parse_flags(__doc__, Request, common=common))
    if not (request.ckpt and request.samples and (request.query or request.web)) or (request.gallery and request.rank):
        raise UserError("Give --ckpt with --context and --query, or with --web; and not both --gallery and --rank.")
    if request.web:
        from nanovicis.extras.page import serve

        return serve(Sampler.of(load_checkpoint(request.ckpt), request), request)

    # Bad files are refused before a large model loads.
    pairs = paired(request.context, request.query)
    inputs = [Path(str(path)) for context, query in pairs for path in [*context, query]]
    for path in inputs:
        open_image(path)
    folder = SampleFolder(request.out, 0 if request.rank else request.samples, inputs, request.gallery)

    sampler = Sampler.of(load_checkpoint(request.ckpt), request).with_gallery(request.gallery)
    prompts = [sampler.prompt(*pair) for pair in pairs]
    for (context, _), prompt in zip(pairs, prompts, strict=True):
        if len(context) > (most := sampler.config.max_set_size):
            print0(f"Using all {len(context)} examples, though the model trained on {most} at most.")
        if naming := sampler.concept(prompt):
            print0(str(naming))
    if request.rank:
        from nanovicis.extras.ranking import write_ranking

        return write_ranking(sampler, prompts, pairs[0], request, folder.sheet)
    try:
        for picture in sampler.stream(prompts, request.samples, request.guidance, request.seed):
            folder.add(picture)
    finally:  # Ctrl-C keeps those that are finished
        if folder.pictures:
            rows = [("and" if i else "", *pair, [] if i else folder.pictures) for i, pair in enumerate(pairs)]
            save_picture(sampler.grid(rows), folder.sheet)
            print0(f"Wrote {len(folder.pictures)} picture(s) and {folder.sheet}")


if __name__ == "__main__":
    run_script(main, "lower --samples")
