"""The episodes on which a tree of photos is scored."""

import functools
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from data import TreeEpisodes
from nanovicis import hierarchy
from nanovicis.datasets import Photos
from nanovicis.frozen import Images
from nanovicis.gallery import Gallery, Neighbours
from nanovicis.hierarchy import Task, tasks
from nanovicis.judges import ImageNetJudge, LinearJudge
from nanovicis.report import Results, mean
from nanovicis.runtime import in_chunks, say
from nanovicis.setting import check_ranges, setting
from sample import Sampler

FEWEST_EPISODES = 32  # in a row of the table, however short the run


@dataclass(frozen=True)
class Scoring:
    """The score."""

    seed: int = setting(0, "seed of all that is drawn at random", least=0, most=2**32)
    set_size: int = setting(5, "images in a context set", least=2, most=7)
    guidance: float | None = setting(None, "guidance scale; by default the preset's --eval-guidance")
    episodes: int | None = setting(None, "results a task, or a query of attributes; by default the preset's", least=2)
    queries: int = setting(100, "for the toy or a table: held-out queries a row", least=2)
    subtree: str | None = setting(None, "score below this concept; by default animal.n.01 if the tree has it, else all")
    noise: int = setting(0, "images of each set that random ones replace", least=0, most=2)
    context_data: Path | None = setting(None, "take the context from this folder, and not from --data")  # noqa: RUF009
    query_data: Path | None = setting(None, "take the queries from this folder, and not from --data")  # noqa: RUF009
    judge: str = setting("base", "ImageNet's classifier: base, large (the paper's), a hub name or a folder")
    effort: float | None = setting(None, "for the score that closes a run: its share of the preset's steps", flag=False)

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.noise >= self.set_size:
            raise ValueError("--noise would replace the whole set: lower it, or raise --set-size.")

    @property
    def share(self) -> float:
        """Of the usual number of results."""
        return min(1, self.effort or 1)


class Trial(NamedTuple):
    task: Task
    context: list[int]  # rows of Trials.context
    query: int  # a row of Trials.queries
    seed: int


class Trials:
    def __init__(self, dataset: Photos, photos: Images, scoring: Scoring, new_concept: bool = False):
        """`photos` are the dataset's held-out ones. The tasks are those that the model was trained for; or, with
        `new_concept`, those of its --hold-out."""
        config = photos.frozen.config
        self.scoring = scoring
        self.guidance = config.eval_guidance if scoring.guidance is None else scoring.guidance
        self.chunk = 256 if photos.frozen.retrieves else 16  # episodes that are answered together
        self.tree = dataset.tree(photos.classes)
        kept_out = set(self.tree.leaves.get(config.hold_out, ()))
        if kept_out and not new_concept:
            self.tree = self.tree.restrict(set(self.tree.classes) - kept_out)
            photos = photos.only(photos.files.of_classes(set(photos.classes) - kept_out))

        @functools.cache
        def elsewhere(folder: Path) -> Images:
            return Images(dataset.at(folder, dataset.seen).unseen(), photos.frozen, photos.cache)

        self.photos = photos
        self.context = elsewhere(scoring.context_data) if scoring.context_data else photos
        self.queries = elsewhere(scoring.query_data) if scoring.query_data else photos
        self.sets = self.context_sets()
        self.tasks = self.askable(self.tasks_of(config.hold_out) if new_concept else self.usual_tasks())

        per_task = scoring.episodes or config.eval_episodes or 1000 // len(self.tasks)
        results = max(FEWEST_EPISODES, round(scoring.share * max(2, per_task) * len(self.tasks)))
        if results < 2 * len(self.tasks):
            self.tasks = sorted(random.Random(scoring.seed).sample(self.tasks, results // 2))
        self.per_task = max(2, min(per_task, results // len(self.tasks)))

    def usual_tasks(self) -> list[Task]:
        top = self.scoring.subtree or ("animal.n.01" if "animal.n.01" in self.tree.children else None)
        if top and top not in self.tree.children:
            raise ValueError(f"{top} is not in the tree: choose --subtree from {', '.join(self.tree.children)}.")
        return tasks(self.tree, top)

    def tasks_of(self, node: str) -> list[Task]:
        """Of a concept and all below it; or of a class, among its siblings."""
        return tasks(self.tree, node) if node in self.tree.children else [(self.tree.parent[node], node)]

    def askable(self, every: list[Task]) -> list[Task]:
        # Beside the query, its class needs another photo: for the context, and for retrieval to find.
        fewest = 2 if self.queries in (self.context, self.photos) else 1
        classes = {label for label, rows in self.queries.classes.items() if len(rows) >= fewest}
        concepts = set(self.sets.concepts)
        some = [(concept, leaf) for concept, leaf in every if concept in concepts and leaf in classes]
        if not some:
            raise ValueError(f"No concept has a held-out context and query in {self.queries.files.root}: add photos.")
        if len(some) < len(every):
            say(f"Scoring {len(some)} of {len(every)} tasks: the others lack context or query images.")
        return some

    def context_sets(self) -> TreeEpisodes:
        """Sets from the context's classes, for those concepts of which they show two children or more."""
        tree, labels = hierarchy.grafted(self.tree, self.context.classes, place_foreign=self.context is not self.photos)
        sets = TreeEpisodes(tree, {leaf: self.context.classes[label] for leaf, label in labels.items()}, spare=1)
        sets.concepts = [c for c in self.tree.children if len(tree.children.get(c, ())) > 1]
        return sets

    def with_a_wrong_context(self) -> set[str]:
        """The concepts for which another is neither above nor below."""
        concepts = set(self.sets.concepts)
        related = Counter[str]()
        for concept in concepts:
            above = [node for node in self.tree.path(concept)[:-1] if node in concepts]
            related[concept] += 1 + len(above)
            related.update(above)
        return {concept for concept in concepts if related[concept] < len(concepts)}

    def draw(self, wrong_context: bool = False, random_query: bool = False) -> list[Trial]:
        """Each task's episodes. A control changes one thing in them and leaves the rest as it was."""
        size = self.scoring.set_size
        possible = self.with_a_wrong_context() if wrong_context else set(self.sets.concepts)
        trials = []
        for concept, leaf in (task for task in self.tasks if task[0] in possible):
            rows = self.queries.classes[leaf].tolist()
            for episode in range(self.per_task):
                rng = random.Random(ascii([self.scoring.seed, concept, leaf, episode]))
                context = self.sets.context(rng, concept, size)
                shown = context if self.queries is self.context else []
                query = rng.choice([row for row in rows if row not in shown])
                if wrong_context:
                    while self.tree.related(concept, other := rng.choice(self.sets.concepts)):
                        pass
                    context = self.sets.context(rng, other, size)
                for place in rng.sample(range(size), self.scoring.noise):
                    context[place] = int(self.context.rows[rng.randrange(len(self.context.rows))])
                if random_query:
                    query = int(self.queries.rows[rng.randrange(len(self.queries.rows))])
                trials.append(Trial((concept, leaf), context, query, rng.getrandbits(63)))
        return trials

    def play(self, name: str, episodes: list[Trial], answer: Callable[[list[Trial]], list[str]]) -> Results:
        """The class that `answer` gives for each episode, by task. The ranks share out the work."""
        results: Results = {}
        for episode, found in zip(episodes, in_chunks(answer, episodes, self.chunk, name), strict=True):
            results.setdefault(episode.task, []).append(found)
        return results

    def latents(self, sampler: Sampler, episodes: list[Trial]) -> Tensor:
        """The model's answer to each episode."""
        tokens = self.context.tokens([episode.context for episode in episodes])
        queries = self.queries.features([episode.query for episode in episodes])
        return sampler.latents(tokens, queries, 1, self.guidance, episodes[0].seed)

    def judged_rows(self, sampler: Sampler, judge: ImageNetJudge | LinearJudge) -> dict[str, Results]:
        """The results of a model that draws, then those of its controls."""

        def model(episodes: list[Trial]) -> list[str]:
            return judge(sampler.frozen.decode(self.latents(sampler, episodes)))

        def real(rows: list[int]) -> list[str]:
            """At the size of generated pictures: the best that a generator could score."""
            pictures = self.queries.pictures(rows, sampler.config.image_size)
            return judge(pictures, self.queries.files.digests[rows].tolist())

        episodes = self.draw()
        classes = dict(sorted((episode.query, episode.task[1]) for episode in episodes))
        judged = dict(zip(classes, in_chunks(real, list(classes), self.chunk, "the real queries"), strict=True))
        right = defaultdict(list)
        for row, label in classes.items():
            right[label].append(100 * (judged[row] == label))
        self.ceiling = mean(map(mean, right.values()))
        return self.rows(
            (type(sampler.model).__name__, episodes, model),
            ("wrong context", self.draw(wrong_context=True), model),
            ("copy the query", episodes, lambda some: [judged[episode.query] for episode in some]),
        )

    def retrieved_rows(self, sampler: Sampler) -> dict[str, Results]:
        """The results of a model that retrieves, then those of its controls."""
        gallery = Gallery(self.photos)
        neighbours = Neighbours(self.photos, len(self.photos.classes))
        labels = self.photos.files.labels()

        def model(episodes: list[Trial]) -> list[str]:
            rows = gallery.nearest(self.latents(sampler, episodes), list(map(self.barred, episodes)))
            return [labels[row] for row in rows]

        def raw(episodes: list[Trial]) -> list[str]:
            queries = self.queries.features([episode.query for episode in episodes])
            near = neighbours.near(queries, list(map(self.barred, episodes)))
            return [labels[random.Random(one.seed).choice(rows)] for one, rows in zip(episodes, near, strict=True)]

        episodes = self.draw()
        return self.rows(
            ("VICIS, retrieval", episodes, model),
            ("wrong context", self.draw(wrong_context=True), model),
            ("random query", self.draw(random_query=True), model),
            ("raw DINOv2 neighbours", episodes, raw),
            ("copy the query", episodes, lambda some: [episode.task[1] for episode in some]),
        )

    def rows(self, *rows: tuple[str, list[Trial], Callable[[list[Trial]], list[str]]]) -> dict[str, Results]:
        return {name: self.play(name, episodes, answer) for name, episodes, answer in rows if episodes}

    def barred(self, trial: Trial) -> list[int]:
        """Retrieval may not return the query. Barring the context too could leave a small class no right answer."""
        return [trial.query] if self.queries is self.photos else []

    def __str__(self) -> str:
        concepts = len({concept for concept, _ in self.tasks})
        episodes = f"{len(self.tasks)} tasks x {self.per_task} episodes"
        sets = f"sets of {self.scoring.set_size}" + f" with {self.scoring.noise} random" * bool(self.scoring.noise)
        return f"{len(self.queries.rows)} held-out photos, {concepts} concepts, {episodes}, {sets}"
