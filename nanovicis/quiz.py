"""The episodes on which attributes are scored, the toy's or a table's."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from data import AttributeEpisodes
from nanovicis.attributes import UNKNOWN, Attributes, Concept
from nanovicis.datasets import Dataset
from nanovicis.frozen import Images
from nanovicis.gallery import Gallery, Neighbours
from nanovicis.judges import AttributeJudge
from nanovicis.runtime import in_chunks
from nanovicis.trials import FEWEST_EPISODES, Scoring
from sample import Sampler
from toy.dataset import Toy
from toy.judge import judge as toy_judge

Answers = dict[Concept, list[tuple[np.ndarray, np.ndarray]]]  # each query's labels, and those of its results


class Judge(Protocol):
    name: str

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> np.ndarray:
        """Labels (pictures, attributes). Real photos come with their digests."""


class ToyJudge:
    name = "the nearest clean picture"

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> np.ndarray:
        return toy_judge(pictures)


class Question(NamedTuple):
    concept: Concept
    context: list[int]
    query: int
    seed: int


class Quiz:
    def __init__(self, sampler: Sampler, dataset: Dataset, images: Images, scoring: Scoring, judge: Judge | None):
        """`images` are the dataset's held-out ones."""
        if scoring.noise or scoring.context_data or scoring.query_data or scoring.subtree:
            raise ValueError("The model is scored on attributes: leave out the flags that serve a tree of photos.")
        table = dataset.concepts(images.files)
        assert isinstance(table, Attributes)
        config = sampler.config
        self.table = table
        self.sampler = sampler
        self.images = images
        self.scoring = scoring
        self.episodes = AttributeEpisodes(table, config.hold_out)
        self.guidance = config.eval_guidance if scoring.guidance is None else scoring.guidance
        usual = scoring.episodes or config.eval_episodes or 1000 // scoring.queries
        results = scoring.share * usual * scoring.queries
        self.samples = max(2, round(results / scoring.queries))  # a query
        self.queries = min(scoring.queries, max(FEWEST_EPISODES // 2, round(results / self.samples)))
        self.few = max(1, self.samples // 5)  # for a control
        self.raw = Neighbours(images, max(map(len, table.values.values())))
        self.gallery = Gallery(images) if sampler.frozen.retrieves else None
        self.judged: dict[int, np.ndarray] = {}  # the real queries so far
        if not self.gallery:  # a retrieved photo is judged by its own labels
            if isinstance(dataset, Toy):
                dataset.check_size(config.image_size)
            self.judge = judge or (ToyJudge() if isinstance(dataset, Toy) else AttributeJudge(dataset, images))

    def draw(self, concepts: list[Concept], size: int | None = None, wrong_context: bool = False) -> list[Question]:
        """The concepts take turns."""
        size = size or self.scoring.set_size
        questions = []
        for i in range(self.queries):
            rng = random.Random(f"{self.scoring.seed} {i}")
            concept = concepts[i % len(concepts)] if len(concepts) <= self.queries else rng.choice(concepts)
            context = self.episodes.context(rng, concept, size)
            query, _ = self.episodes.pair(rng, concept, context)
            if wrong_context:
                context = self.wrong_context(rng, concept, size)
            if context:
                questions.append(Question(concept, context, query, rng.getrandbits(63)))
        return questions

    def wrong_context(self, rng: random.Random, concept: Concept, size: int) -> list[int]:
        """A set of as many other attributes as can be, which does not agree on `concept` too. There may be none."""
        others = [c for c in self.table.concepts if len(c) <= len(concept) and not set(c) & set(concept)]
        longest = max(map(len, others), default=0)
        others = [c for c in others if len(c) == longest]
        for _ in range(self.episodes.TRIES if others else 0):
            context = self.episodes.context(rng, rng.choice(others), size)
            if self.table.varying(context) & set(concept):
                return context
        return []

    def by_concept(self, questions: list[Question], found: list[np.ndarray]) -> Answers:
        answers: Answers = {}
        for question, labels in zip(questions, found, strict=True):
            answers.setdefault(question.concept, []).append((self.table.labels[question.query], labels))
        return answers

    def play(
        self, questions: list[Question], samples: int, altered: Callable[[list[int], int], Tensor] | None = None
    ) -> Answers:
        """The model's. `altered` gives pictures to use in place of the queries."""
        sampler, images = self.sampler, self.images

        def answer(some: list[Question]) -> list[np.ndarray]:
            rows = [question.query for question in some]
            queries = sampler.frozen.features(altered(rows, some[0].seed)) if altered else images.features(rows)
            tokens = images.tokens([question.context for question in some])
            latents = sampler.latents(tokens, queries, samples, self.guidance, some[0].seed)
            if self.gallery:
                found = self.table.labels[self.gallery.nearest(latents, [[row] for row in np.repeat(rows, samples)])]
            else:
                found = self.judge(sampler.frozen.decode(latents))
            return list(found.reshape(len(some), samples, -1))

        together = np.clip(16_000 // (samples * np.prod(sampler.config.latent_shape)), 1, 10)  # by their latents' size
        return self.by_concept(questions, in_chunks(answer, questions, int(together), "scoring"))

    def neighbours(self, questions: list[Question]) -> Answers:
        rows = [question.query for question in questions]
        near = self.raw.near(self.images.features(rows), [[row] for row in rows])
        rng = random.Random(self.scoring.seed)
        return self.by_concept(questions, [self.table.labels[rng.choices(some, k=self.samples)] for some in near])

    def copies(self, questions: list[Question]) -> Answers:
        """The real queries, at the size of generated pictures: the best that a generator could score."""

        def real(rows: list[int]) -> list[np.ndarray]:
            if self.gallery:
                return list(self.table.labels[rows])
            pictures = self.images.pictures(rows, self.sampler.config.image_size)
            return list(self.judge(pictures, self.images.files.digests[rows].tolist()))

        rows = [question.query for question in questions]
        found = in_chunks(real, rows, 50, "the real queries")
        self.judged.update(zip(rows, found, strict=True))
        return self.by_concept(questions, [labels[None] for labels in found])

    def notes(self) -> list[str]:
        notes = [f"Rows with no entropy have {self.few} sample(s) a query."]
        if not self.gallery:
            truth, found = self.table.labels[list(self.judged)], np.stack(list(self.judged.values()))
            right = (found == truth).sum(0) / (truth != UNKNOWN).sum(0).clip(min=1)
            ceilings = ", ".join(f"{name} {share:.0%}" for name, share in zip(self.table.names, right, strict=True))
            notes.append(f"On the real queries, the judge is right on {ceilings}.")
        return notes

    def __str__(self) -> str:
        episodes = f"{self.queries} queries x {self.samples} samples, sets of {self.scoring.set_size}"
        judged_by = "the labels of the retrieved photos" if self.gallery else self.judge.name
        how = f"guidance {self.guidance:g}; judge: {judged_by}"
        return f"{len(self.images.rows)} held-out pictures, {episodes}, {how}"
