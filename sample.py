"""Draw pictures that keep a query's value of the concept that a few examples show.

python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png C.png --query Q.png --out samples
python sample.py --ckpt runs/toy/ckpt.pt --context A.png B.png --query Q.png --context C.png D.png --query R.png
python sample.py --ckpt runs/toy/ckpt.pt --web data/toy

Start reading at `Sampler.generate`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model import VICIS, flow_sample, setting
from nanovicis.checkpoint import Checkpoint, load_checkpoint, make_model
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.folders import Context, examples, list_images, pictures_in
from nanovicis.datasets.images import GridRow, Picture, open_image, save_picture
from nanovicis.decoder import Decoder, Drawing, Prompt
from nanovicis.distributed import print0, progress
from nanovicis.fields import make_field, reporting
from nanovicis.files import UserError
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.naming import Naming, Prototypes, name_set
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
    two_step: bool | None = setting(None, "Adams-Bashforth's solver, which needs fewer steps; by default the preset's")
    pull: float | None = setting(None, "for retrieval: higher keeps nearer the query; by default the preset's", least=0)
    # The checkpoint that the authors publish is not of `L`, but has networks of its own, in extras/authors_model.py.
    # Their set learner has an input for the kind of set, which this sets. Ours has none.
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
    port: int = setting(7860, "for --web; if it is busy, the page takes another", least=0, most=65535)
    host: Sequence[str] = setting(
        ("127.0.0.1",), "for --web: where to listen, and then other names that the page goes by"
    )


@dataclass
class Sampler:
    """A trained model with its frozen networks. Pictures are PIL images or paths."""

    model: Any  # a VICIS, or an experiment's model
    frozen: Frozen
    cache: Cache
    concept_prototypes: Prototypes = field(default_factory=dict)  # the space of each training concept

    def __post_init__(self) -> None:
        self.config = self.frozen.config
        self.decoder: Decoder = Drawing(self.frozen)  # `frozen.decode`, and then PIL images

    # The whole of sampling. Each step that runs the model puts it in eval mode, since training may share it.

    def generate(
        self, context: Any, query: Any, samples: int = 8, guidance: float | None = None, seed: int = 0
    ) -> list[Image.Image]:
        """From a context and a query; or from a list of each, to keep the colour of one and the shape of another."""
        request = from_flags(Request, {"samples": samples, "guidance": guidance, "seed": seed})
        pairs = open_pairs(paired(context, query))
        prompts = [self.prompt(*pair) for pair in pairs]
        latents = self.latents(prompts, request.samples, request.guidance, request.seed)
        return list(self.decoder.pictures(latents, prompts, inputs_of(pairs)))

    def prompt(self, context: Context, query: Picture) -> Prompt:
        """1. The frozen encoder reads the set and the query."""
        return Prompt(self.tokens(context), self.features([query]))

    def latents(
        self,
        prompts: list[Prompt],
        samples: int,
        guidance: float | None = None,
        seed: int = 0,
        on_step: Callable[[], object] | None = None,
    ) -> Iterator[Tensor]:
        """`samples` latents for each of a prompt's B queries. They come in chunks, each as soon as it is done.

        The paper has one prompt. Given two, as for colour and for shape, each latent keeps the values of both.
        """
        conditions = [self.conditions(prompt, samples) for prompt in prompts]
        noise = self.noise(len(conditions[0]), seed)
        for start in range(0, len(noise), self.chunk):
            chunk = slice(start, start + self.chunk)
            yield self.flow([condition[chunk] for condition in conditions], noise[chunk], guidance, on_step)

    @torch.no_grad()
    def conditions(self, prompt: Prompt, samples: int) -> Tensor:
        """2. The set gives the directions, and Eq. 1-2 a query's condition, for each sample (B * samples, D)."""
        with self.frozen.compute.autocast(self.config.width):
            conditions = self.model.eval().instantiate(prompt.tokens, prompt.features.to(self.frozen.device)[:, None])
        return conditions[:, 0].repeat_interleave(samples, dim=0)

    def noise(self, count: int, seed: int) -> Tensor:
        shape = count, *self.config.latent_shape
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.frozen.device)

    @torch.no_grad()
    def flow(
        self,
        conditions: list[Tensor],
        noise: Tensor,
        guidance: float | None,
        on_step: Callable[[], object] | None = None,
    ) -> Tensor:
        """3. The generator carries noise to latents, of which the decoder then makes pictures.

        For the paper's settings, `make_field` is model.py's `guided(generator, conditions, guidance)`. A departure
        wraps that, and leaves Euler's loop alone: --two-step, for one, extrapolates from the last two velocities.
        """
        config = self.config
        guidance = config.guidance if guidance is None else guidance
        field = make_field(self.model.eval().generator, conditions, guidance, config)
        with self.frozen.compute.autocast(config.width), progress(None, "sampling", total=config.flow_steps) as bar:
            x = flow_sample(reporting(field, on_step or bar.update), noise, config.flow_steps)
        if not x.isfinite().all():
            raise UserError(f"The samples are not finite at guidance {guidance:g}: lower it.")
        return x

    def draw(self, prompt: Prompt, samples: int, guidance: float | None = None, seed: int = 0) -> Tensor:
        """For scoring: the pictures as one tensor (B * samples, 3, H, W)."""
        return torch.cat([self.frozen.decode(chunk) for chunk in self.latents([prompt], samples, guidance, seed)])

    # A set's concept, without the generator.

    def directions(self, context: Context) -> np.ndarray:
        """The unit vectors that span the context's concept (K, D)."""
        return self.directions_from_tokens(self.tokens(context))[0].cpu().numpy()

    def coordinates(self, context: Context, pictures: Picture | Sequence[Picture]) -> np.ndarray:
        """Where each picture lies in the space of the context's concept (pictures, K). A folder's come by name."""
        directions = self.directions_from_tokens(self.tokens(context))
        return self.coordinates_from_features(directions, self.features(pictures_in(pictures)))[0].numpy()

    def concept(self, context: Context | Prompt) -> Naming | None:
        """The training concepts, sorted by how near the context is to each. None without their prototypes."""
        if not self.concept_prototypes:
            return None
        tokens = context.tokens if isinstance(context, Prompt) else self.tokens(context)
        return name_set(self.concept_prototypes, self.directions_from_tokens(tokens))

    def rank(self, context: Context, query: Picture, folder: Context) -> list[tuple[Picture, float]]:
        """A folder's photos, or those of a list, nearest to the query first. A score is minus that distance."""
        from nanovicis.extras.ranking import ranked

        prompt = self.prompt(context, query)
        if isinstance(folder, str | Path):  # its features are cached
            images = self.folder(folder)
            pictures, features = [images.files[row] for row in images.rows], images.features(images.rows)
        else:
            features = self.features(pictures := pictures_in(folder))
        return [(pictures[i], score) for i, score in ranked(self, prompt, features)]

    @torch.no_grad()
    def directions_from_tokens(self, tokens: Tensor) -> Tensor:
        """The directions (B, K, D) of B sets."""
        with self.frozen.compute.autocast(self.config.width):
            return self.model.eval().directions(tokens)

    @torch.no_grad()
    def coordinates_from_features(self, directions: Tensor, features: Tensor) -> Tensor:
        """Eq. 1 for each of B sets and all of many features (B, features, K)."""
        return (self.model.query_map(features.to(self.frozen.device)) @ directions.mT).cpu()

    # Pictures in and out.

    def tokens(self, context: Context) -> Tensor:
        """What the set learner reads of a set (1, N, T, D)."""
        pixels = self.frozen.encoder.read(examples(context))  # opened, and cropped to its size (N, 3, H, W)
        return self.frozen.context_tokens(pixels[None])

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        """Each picture's CLS token (pictures, D)."""
        parts = (pictures[start : start + BATCH] for start in range(0, len(pictures), BATCH))
        return torch.cat([self.frozen.features(self.frozen.encoder.read(part)) for part in parts])

    def folder(self, folder: str | Path) -> Images:
        return Images(list_images(Path(folder).expanduser()), self.frozen, self.cache)

    def grid(self, rows: Sequence[GridRow]) -> Image.Image:
        """A labelled sheet, from a (title, context, query, results) for each row."""
        return self.decoder.grid(rows)

    @cached_property
    def chunk(self) -> int:
        """Latents that are made at once. A slow model on a CPU makes one, so that its first picture comes early."""
        if self.frozen.device.type != "cuda" and self.config.is_slow:
            return 1
        room = 2e10 if self.frozen.device.type == "cuda" else 2e8  # latents times parameters: a rough bound on memory
        return math.ceil(room / sum(parameter.numel() for parameter in self.model.parameters()))

    # Loading.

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
        config = replace(checkpoint.config, **changes)
        frozen = Frozen(config, pick_compute(options, config.use_gpu), checkpoint)
        model = make_model(model_class, frozen.config, checkpoint, frozen.compute.dtype(config.width))
        model = model.requires_grad_(False).eval().to(frozen.device)
        return cls(model, frozen, Cache(options.cache), checkpoint.concept_prototypes)

    def with_gallery(self, folder: str | Path | None) -> "Sampler":
        if folder and not self.frozen.retrieves:
            raise UserError("This model draws its own pictures: leave out --gallery, which serves preset `retrieval`.")
        return self.with_gallery_images(self.folder(folder)) if folder else self

    def with_gallery_images(self, images: Images) -> "Sampler":
        """Departure: preset `retrieval` cannot decode a latent, so it shows the one of these photos with the highest

            cosine(the photo's latent, the generated latent) - pull * likeness * distance(the photo, the query)

        The first term is the flow's answer. The second helps with classes that the flow never trained on, and so
        cannot generate. Its distance is between coordinates (Eq. 1), which mislead if the query is like no image of the
        set. So `likeness` then turns it down: that is the highest cosine between the query's feature and one of theirs.

        For any other preset this changes nothing.
        """
        if not self.frozen.retrieves:
            return self
        from nanovicis.extras.retrieval import Gallery

        pull = self.config.pull if isinstance(self.model, VICIS) else 0  # an experiment's model has no coordinates
        sampler = copy(self)
        sampler.decoder = Gallery(images, self, pull)
        return sampler


Pair = tuple[list[Picture], Picture]  # a set and its query


def paired(context: Any, query: Any) -> list[Pair]:
    contexts, queries = (context, query) if isinstance(query, list | tuple) else ([context], [query])
    if isinstance(contexts, Picture) or len(contexts) != len(queries) or not queries:
        raise UserError("Each set needs its own query: give as many of --context as of --query.")
    return list(zip(map(examples, contexts), queries, strict=True))


def open_pairs(pairs: list[Pair]) -> list[Pair]:
    return [(list(map(open_image, context)), open_image(query)) for context, query in pairs]


def inputs_of(pairs: list[Pair]) -> list[Picture]:
    return [picture for context, query in pairs for picture in [*context, query]]


def main() -> None:
    common = ["ckpt", "context", "query", "web", "samples", "out", "gallery", "rank"]
    request = from_flags(Request, parse_flags(__doc__, Request, common=common))
    if not request.samples:
        raise UserError("--samples is 0: make it at least 1.")
    if not (request.ckpt and (request.query or request.web)) or (request.gallery and request.rank):
        raise UserError("Give --ckpt with --context and --query, or with --web; and not both --gallery and --rank.")
    if request.web:
        from nanovicis.extras.page import serve

        sampler = Sampler.of(load_checkpoint(request.ckpt), request)
        sampler = sampler.with_gallery(request.gallery or (request.web if sampler.frozen.retrieves else None))
        drawing = request.samples, request.guidance, request.seed, request.out
        return serve(sampler, request.web, request.host, request.port, *drawing)

    # Bad files are refused before a large model loads.
    files = paired(request.context, request.query)
    pairs, paths = open_pairs(files), [Path(str(path)) for path in inputs_of(files)]
    folder = SampleFolder(request.out, 0 if request.rank else request.samples, paths, request.gallery)

    sampler = Sampler.of(load_checkpoint(request.ckpt), request).with_gallery(request.gallery)
    prompts = [sampler.prompt(*pair) for pair in pairs]
    for (context, _), prompt in zip(pairs, prompts, strict=True):
        if len(context) > (most := sampler.config.max_set_size):
            print0(f"Using all {len(context)} examples, though the model trained on {most} at most.")
        if naming := sampler.concept(prompt):
            print0(str(naming))
    if request.rank:
        from nanovicis.extras.ranking import write_ranking

        return write_ranking(sampler, prompts, *pairs[0], sampler.folder(request.rank), request.samples, folder.sheet)
    latents = sampler.latents(prompts, request.samples, request.guidance, request.seed)
    try:
        for picture in sampler.decoder.pictures(latents, prompts, inputs_of(pairs)):
            folder.add(picture)
    finally:  # Ctrl-C keeps those that are finished
        if folder.pictures:
            rows = [("and" if i else "", *pair, [] if i else folder.pictures) for i, pair in enumerate(pairs)]
            save_picture(sampler.grid(rows), folder.sheet)
            print0(f"Wrote {len(folder.pictures)} picture(s) and {folder.sheet}")


if __name__ == "__main__":
    run_script(main, "lower --samples")
