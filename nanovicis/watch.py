"""What a run looks at between its steps, on images that it does not train on."""

import random
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from data import Batches, pieces
from model import VICIS, Batch
from nanovicis.gallery import Gallery
from nanovicis.outputs import save_picture
from nanovicis.parallel import Objective
from nanovicis.runtime import WORLD, gather, say
from sample import Sampler

BATCHES = 3  # of half a step's sets, each run twice: as much arithmetic as one training step


def distinct_directions(directions: Tensor) -> Tensor:
    """How many of each set's unit directions (B, K, D) are in effect distinct: K if orthogonal, 1 if all alike."""
    return directions.shape[1] ** 2 / (directions @ directions.mT).square().sum((1, 2))


def other_sets(batches: Batches, step: int) -> Tensor | None:
    """For each set of a batch, one of another concept; if there is another."""
    contexts = []
    for episode, seed in batches.draw(step):
        rng = random.Random(seed)
        others = (batches.episodes.draw(rng, batches.set_size(step), 1) for _ in range(200))
        if not (other := next((other for other in others if other.concept != episode.concept), None)):
            return None
        contexts.append(other.context)
    return batches.images.contexts(contexts)


class Watch:
    def __init__(self, sampler: Sampler, training: Batches, unseen: Batches | None, micro_sets: int):
        """Each check has the same episodes, noise and times."""
        self.sampler = sampler
        self.objective = Objective(sampler.model, sampler.frozen)
        self.micro_sets = micro_sets
        self.shown = unseen or training
        self.caveat = "" if unseen else " (trained on)"
        sampler.gallery = Gallery(self.shown.images) if sampler.frozen.retrieves else None
        self.sets = max(WORLD, training.config.sets // 2)
        self.batches: list[Batch] = []
        self.swapped: list[Batch] = []
        if unseen:
            source = replace(unseen, config=replace(unseen.config, seed=0, sets=self.sets, feature_noise=0))
            self.batches = [source[step] for step in range(BATCHES)]
            others = [other_sets(source, step) for step in range(BATCHES)]
            self.swapped = [b | {"context": x} for b, x in zip(self.batches, others, strict=True) if x is not None]

    def loss(self, batches: list[Batch]) -> float:
        device = self.sampler.frozen.device
        work = (piece for batch in batches for piece in pieces(batch, self.sets, self.micro_sets, device))
        return sum(gather(float(sum(share * self.objective(piece) for share, piece in work)))) / BATCHES

    @torch.no_grad()
    def figures(self) -> dict[str, float]:
        """The held-out loss; the share by which it rises under sets of other concepts; and the distinct directions."""
        if not self.batches:
            return {}
        figures = {"held_out_loss": self.loss(self.batches)}
        if all(gather(len(self.swapped) == BATCHES)):
            figures["set_gain"] = self.loss(self.swapped) / figures["held_out_loss"] - 1
        if isinstance(self.sampler.model, VICIS):
            tokens = self.sampler.frozen.set_tokens(self.batches[0]["context"][:4])
            figures["directions"] = float(distinct_directions(self.sampler.span(tokens)).mean())
        return figures

    @torch.no_grad()
    def is_finite(self, batch: Batch) -> bool:
        """Whether the weights as they now are give a finite loss, on one pair."""
        device = self.sampler.frozen.device
        pair = {name: (x[:1] if name == "context" else x[:1, :1]).to(device) for name, x in batch.items()}
        return bool(self.objective(pair).isfinite())

    @torch.no_grad()
    def preview(self, path: Path, samples: int) -> None:
        """The same few episodes each time, as context | query | samples."""
        sampler, images = self.sampler, self.shown.images
        rows = []
        try:
            for seed, (title, context, query) in enumerate(self.shown.episodes.showcase(random.Random(0), 4)):
                latents = sampler.latents(images.tokens([context]), images.features([query]), samples, None, seed)
                results = sampler.pictures(latents, barred=[*context, query])
                rows.append((title + self.caveat, [images.files[row] for row in context], images.files[query], results))
            save_picture(sampler.grid(rows), path)
        except Exception as error:  # whatever it is, the run is worth more than its preview
            say(f"Going on without a new {path}: {error}")
