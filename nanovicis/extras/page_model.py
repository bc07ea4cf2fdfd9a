"""The page's questions to the model: what does it make of these sets and queries? It keeps nothing but caches."""

import base64
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.images import encoded, save_picture, thumbnail, to_pil
from nanovicis.decoder import Decoder, Prompt
from nanovicis.extras.page_pictures import Library, picture_id, shown_name
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError, free_name
from nanovicis.naming import Naming, Prototypes
from nanovicis.networks.frozen import Frozen

Pairs = list[tuple[list[str], str]]  # each set with its query, by the pictures' ids
Event = dict[str, Any]  # one line of an answer


class Model(Protocol):
    """A `Sampler`."""

    frozen: Frozen
    cache: Cache
    decoder: Decoder
    concept_prototypes: Prototypes

    @property
    def chunk(self) -> int: ...
    def concept(self, context: Prompt) -> Naming | None: ...
    def latents(
        self, prompts: list[Prompt], samples: int, guidance: float | None, seed: int, on_step: Callable[[], object]
    ) -> Iterator[Tensor]: ...


class Stopped(Exception):
    """Nobody waits for the answer any more."""


class Answerer:
    def __init__(self, model: Model, library: Library, samples: int, guidance: float | None, out: Path):
        self.model = model
        self.library = library
        self.samples = samples
        self.guidance = guidance
        self.out = out
        self.gallery = model.decoder if isinstance(model.decoder, Gallery) else None
        self.is_slow = model.frozen.config.is_slow and not self.gallery
        self.rows: dict[str, int] = {}  # of the gallery's photos, whose features are cached
        if self.gallery:
            images = self.gallery.images
            self.rows = {picture_id(images.files.digests[row]): row for row in images.rows.tolist()}
        self.encoded = lru_cache(200)(self.encode)
        self.worker = ThreadPoolExecutor(1)  # the model answers one question at a time
        self.job: Future[Any] = self.worker.submit(lambda: self.gallery and self.gallery.by_latent)  # a warm-up
        self.stop = threading.Event()  # of that job

    def ask(self, pairs: Pairs, seed: int) -> Generator[Event, None, None]:
        """The events as they come, and empty ones between. The model stops within a step of this being closed."""
        if self.is_slow and wait([self.job], timeout=1).not_done and not self.stop.is_set():
            yield {"error": "The model is drawing for another tab: wait for that, or stop it."}
            return
        events, stop = queue.SimpleQueue[Event](), threading.Event()

        def tell(event: Event) -> None:
            if stop.is_set():
                raise Stopped
            events.put(event)

        self.stop = stop
        self.job = job = self.worker.submit(self.answer, pairs, seed, tell)
        job.add_done_callback(lambda _: events.put({"done": True}))
        try:
            while "done" not in (event := next_event(events)):
                yield event
            job.result()
            yield event
        except UserError as error:
            yield {"error": str(error)}
        finally:
            stop.set()

    @torch.no_grad()
    def answer(self, pairs: Pairs, seed: int, tell: Callable[[Event], None]) -> None:
        tell({"progress": "Reading the set"})
        prompts = [self.prompt(*pair) for pair in pairs]
        tell({"notes": [str(self.model.concept(prompt) or "") for prompt in prompts]})
        steps, total, chunk = 0, self.model.frozen.config.flow_steps, self.model.chunk

        def on_step() -> None:
            nonlocal steps
            first, step = steps // total * chunk + 1, steps % total + 1
            last = min(first + chunk - 1, self.samples)
            pictures = f"Picture {first}" if first == last else f"Pictures {first} to {last}"
            tell({"progress": f"{pictures} of {self.samples}, step {step} of {total}"})
            steps += 1

        latents = self.model.latents(prompts, self.samples, self.guidance, seed, on_step)
        if self.gallery:
            return tell(self.find(self.gallery, torch.cat(list(latents)), prompts[0], [*pairs[0][0], pairs[0][1]]))
        for some in latents:
            for picture in to_pil(self.model.frozen.decode(some)):
                png = base64.b64encode(encoded(picture, "PNG")).decode()
                tell({"results": [{"url": f"data:image/png;base64,{png}"}]})
                if self.is_slow:
                    save_picture(picture, free_name(self.out / "drawn.png", seed))

    def find(self, gallery: Gallery, latents: Tensor, prompt: Prompt, inputs: list[str]) -> Event:
        def photos(rows: list[int]) -> list[Event]:
            files = gallery.images.files
            return [{"id": picture_id(files.digests[row]), "name": shown_name(files, row)} for row in rows]

        copies = [row for key in inputs for row in gallery.like(self.encoded(key)[2])]
        found = gallery.varied(gallery.scores(latents, prompt, [copies]))
        return {"results": photos(found), "nearest": photos(gallery.neighbours(prompt.features, copies, self.samples))}

    def prompt(self, context: list[str], query: str) -> Prompt:
        return Prompt(torch.cat([self.encoded(key)[0] for key in context], dim=1), self.encoded(query)[1])

    def encode(self, key: str) -> tuple[Tensor, Tensor, Tensor]:
        """A picture's tokens (1, 1, T, D), its feature (1, D), and the thumbnail that tells its copies."""
        if self.gallery and (row := self.rows.get(key)) is not None:
            images = self.gallery.images
            return images.tokens([[row]]), images.features([row]), self.gallery.thumbnails[row]
        frozen, picture = self.model.frozen, self.library.open(key)
        tokens = frozen.encode(frozen.encoder.read([picture]))
        context, feature = frozen.for_set_learner(tokens)[None], frozen.standardised(tokens[:, 0])
        return context, feature, torch.from_numpy(thumbnail(picture))


def next_event(events: queue.SimpleQueue[Event]) -> Event:
    """Or soon an empty one: only a write shows that the browser has gone."""
    try:
        return events.get(timeout=0.05)
    except queue.Empty:
        return {}
