"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json

A benchmark draws trials from held-out images: a task, a context and a query. `run_trials` generates a result for each
and has a judge label it, for the model and then for each control. The metrics are plain functions of those labels.
Start reading at `evaluate`.
"""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch

from data import AttributeEpisodes, Dataset, TreeEpisodes, add_outliers, for_scoring, leave_out_others, read
from model import VICIS, setting
from nanovicis.checkpoint import load_checkpoint
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.attributes import UNKNOWN, Concept
from nanovicis.datasets.concept_tree import Task, Tree, from_paths, imagenet_classes, tasks
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.sources import CheckpointData, Source, open_source
from nanovicis.decoder import Prompt
from nanovicis.distributed import init_process_group, map_chunks, on_rank0, print0
from nanovicis.evaluation.judges import Judge, imagenet_judge
from nanovicis.evaluation.neighbours import Index
from nanovicis.evaluation.report import (
    SHARED,
    Report,
    Results,
    Scores,
    attribute_rows,
    entropy,
    mean,
    mean_scores,
    print_and_save,
    tree_rows,
    verdict,
    with_intervals,
)
from nanovicis.files import UserError, refuse_overwriting
from nanovicis.hardware import pick_device
from sample import Inference, Sampler
from toy.judge import moved_pictures, toy_judge


@dataclass(frozen=True)
class Scoring(Inference, Source):
    set_size: int = setting(5, "images in a context set", least=2, most=7)
    episodes: int | None = setting(None, "results for each task, or for each query; by default the preset's", least=2)
    queries: int = setting(100, "for the toy or a table: held-out queries a row", least=2)
    subtree: str | None = setting(None, "score below this concept; by default animal.n.01 if the tree has it, else all")
    noise: int = setting(0, "images of each set that random ones replace", least=0, most=2)
    context_data: Path | None = setting(None, "take the context from this folder, and not from --data")
    query_data: Path | None = setting(None, "take the queries from this folder, and not from --data")
    judge: str = setting("base", "ImageNet's classifier: base, large (the paper's), a hub name or a folder")
    json: Path | None = setting(None, "also save the table here")
    predictions: Path | None = setting(None, "score this CSV of concept,query,predicted, and no checkpoint")
    episode_fraction: float = setting(
        1.0, "the share of the usual episodes; a short run gets a short score", flag=False
    )

    def __post_init__(self) -> None:
        if self.noise >= self.set_size:
            raise UserError("--noise would replace the whole set: lower it, or raise --set-size.")

    def budget(self, preset: int, tasks: int) -> int:
        """Results for each of so many tasks, or queries. A preset's 0 asks for about 1,000 in all."""
        return max(2, round(self.episode_fraction * (self.episodes or preset or 1000 // tasks)))


# The metrics.


def episode_scores(concept: Concept, query: np.ndarray, samples: np.ndarray) -> Scores:
    """App. A, from judged labels (samples, attributes). Accuracy is strict; entropy is over the free attributes."""
    free = [column[column != UNKNOWN] for a, column in enumerate(samples.T) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(values) for n in Counter(values.tolist()).values()) for values in free),
    }


def photo_scores(tree: Tree, results: Results) -> Scores:
    """Sec. 4.2.2, from the class of each result.

    Diversity asks whether a broad set frees what a narrow one fixes. Under "animal" a pug should give many breeds, and
    under "dog" only pugs: it is the first entropy over the second plus one. A copy of the query scores 0.
    """

    def shares(task: Task, value: str) -> list[float]:
        """Each class under `value`, as a share of all the task's results, right or wrong."""
        counts = Counter(results[task])
        return [n / len(results[task]) for leaf, n in counts.items() if value in tree.path(leaf)]

    accuracies = defaultdict(list)
    broad, narrow = [], []
    for concept, query_class in results:
        value = tree.instantiation(concept, query_class)
        right = shares((concept, query_class), value)
        accuracies[concept].append(100 * sum(right))
        if (value, query_class) in results:  # the same class of query under the next, narrower concept
            broad.append(entropy(right))  # Eq. 5
            narrow.append(entropy(shares((value, query_class), value)))
    return {
        "per_concept": mean(map(mean, accuracies.values())),
        "per_instantiation": mean(a for values in accuracies.values() for a in values),
        "diversity": mean(b / (n + 1) for b, n in zip(broad, narrow, strict=True)),  # Eq. 4
        "entropy_broad": mean(broad),
        "entropy_narrow": mean(narrow),
    }


# The benchmarks: which trials there are, and what their results come to.


class Trial(NamedTuple):
    task: Any  # a concept of attributes; or a concept of a tree, with the query's class
    context: list[int]  # rows of the benchmark's `context`
    query: int  # a row of its `queries`
    seed: int
    right_context: list[int]  # the same as `context`, but in the control that has a wrong one


class AttributeBenchmark:
    """App. A, for the toy or a table: each held-out query has its own set, and several samples."""

    def __init__(self, concepts: list[Concept], sets: AttributeEpisodes, images: Images, scoring: Scoring):
        config = images.frozen.config
        self.concepts = concepts
        self.sets = sets
        self.table = sets.table
        self.scoring = scoring
        self.images = self.context = self.queries = images
        self.labels = self.table.labels
        self.classes = max(map(len, self.table.values.values()))
        self.samples = scoring.budget(config.eval_episodes, scoring.queries)
        self.chunk = int(np.clip(16_000 // (self.samples * math.prod(config.latent_shape)), 1, 10))  # trials at once
        self.title = f"{len(images.rows)} held-out pictures, {scoring.queries} queries x {self.samples} samples"

    def draw(self, wrong_context: bool = False, noise: int = 0) -> Iterator[Trial]:
        """The concepts take turns."""
        size, count, concepts = self.scoring.set_size, self.scoring.queries, self.concepts
        for i in range(count):
            rng = random.Random(f"{self.scoring.seed} {i}")
            concept = concepts[i % len(concepts)] if len(concepts) <= count else rng.choice(concepts)
            right = self.sets.context(rng, concept, size)
            query, _ = self.sets.pair(rng, concept, right)
            if context := self.wrong_context(rng, concept) if wrong_context else right:
                add_outliers(context, self.scoring.noise + noise, self.table.examples, rng)
                yield Trial(concept, context, query, rng.getrandbits(63), right)

    def wrong_context(self, rng: random.Random, concept: Concept) -> list[int]:
        """A set of as many other attributes as can be, which does not agree on `concept` too. There may be none."""
        others = [c for c in self.table.concepts if len(c) <= len(concept) and not set(c) & set(concept)]
        others = [c for c in others if len(c) == len(others[-1])]  # the longest come last
        for _ in range(self.sets.TRIES if others else 0):
            context = self.sets.context(rng, rng.choice(others), self.scoring.set_size)
            if self.table.varying(context) & set(concept):
                return context
        return []

    def truth(self, trial: Trial) -> np.ndarray:
        return self.labels[trial.query]

    def outcome(self, trial: Trial, found: np.ndarray) -> Scores:
        scores = episode_scores(trial.task, self.truth(trial), found)
        return scores if len(found) == self.samples else {"accuracy": scores["accuracy"]}  # entropy grows with them


class TreeBenchmark:
    """Sec. 4.2.2, for a tree of photos: each trial has its own set, its own query and one result."""

    samples = 1

    def __init__(self, dataset: Dataset, images: Images, scoring: Scoring, of_hold_out: bool = False):
        """The tasks are those that the model was trained for, or else those of its --hold-out."""
        assert isinstance(dataset.concepts, Tree)
        config = images.frozen.config
        self.scoring = scoring
        self.tree = tree = dataset.concepts if of_hold_out else dataset.concepts.without(config.hold_out)

        @cache
        def elsewhere(folder: Path) -> Images:
            source, past = (
                replace(dataset.source, data=folder, as_tree=True),
                CheckpointData(dataset.seen, tree.children),
            )
            return for_scoring(on_rank0(lambda: read(source, past, "val")), images.frozen, images.cache)

        self.images = images.only(images.files.of_classes(tree.classes))  # another class could only count as wrong
        self.context = elsewhere(scoring.context_data) if scoring.context_data else self.images
        self.queries = elsewhere(scoring.query_data) if scoring.query_data else self.images
        self.labels = images.files.labels()
        self.classes = len(self.images.classes)
        self.chunk = 256 if images.frozen.retrieves else 16  # trials at once

        # Sets come from the context's classes, for the concepts of which those show two children or more.
        shown, classes = from_paths(map(tree.path, self.images.classes)), self.context.classes
        if scoring.context_data:
            from nanovicis.extras.hierarchies import grafted

            shown, classes = grafted(tree, classes)
        self.sets = TreeEpisodes(shown, classes, spare=1)
        self.concepts = [concept for concept in tree.children if len(shown.children.get(concept, ())) > 1]

        top = config.hold_out if of_hold_out else scoring.subtree
        top = top or ("animal.n.01" if "animal.n.01" in tree.children else None)
        if top and top not in tree.leaves:
            raise UserError(f"{top} is not in the tree: choose --subtree from {', '.join(tree.children)}.")
        every = [(tree.parent[top], top)] if top and top in tree.classes else tasks(tree, top)
        fewest = 2 if self.queries in (self.context, self.images) else 1  # for the context, or for retrieval to find
        concepts = set(self.concepts)
        self.tasks = [
            (c, leaf) for c, leaf in every if c in concepts and len(self.queries.classes.get(leaf, ())) >= fewest
        ]
        if not self.tasks:
            raise UserError(f"No concept has a held-out context and query in {self.queries.files.root}: add photos.")
        if len(self.tasks) < len(every):
            print0(f"Scoring {len(self.tasks)} of {len(every)} tasks: the others lack context or query images.")
        self.episodes = scoring.budget(config.eval_episodes, len(self.tasks))
        self.title = f"{len(self.queries.rows)} held-out photos, {len({concept for concept, _ in self.tasks})} concepts"
        self.title += f", {len(self.tasks)} tasks x {self.episodes} episodes"

    def draw(self, wrong_context: bool = False, noise: int = 0) -> Iterator[Trial]:
        """A wrong context is that of a concept which is neither above nor below the right one."""
        size = self.scoring.set_size
        for concept, leaf in self.tasks:
            if wrong_context and all(self.tree.related(concept, other) for other in self.concepts):
                continue
            for episode in range(self.episodes):
                rng = random.Random(ascii([self.scoring.seed, concept, leaf, episode]))
                context = right = self.sets.context(rng, concept, size)
                shown = context if self.queries is self.context else []
                query = rng.choice([row for row in self.queries.classes[leaf].tolist() if row not in shown])
                if wrong_context:
                    while self.tree.related(concept, other := rng.choice(self.concepts)):
                        pass
                    context = self.sets.context(rng, other, size)
                add_outliers(context, self.scoring.noise + noise, self.context.rows, rng)
                yield Trial((concept, leaf), context, query, rng.getrandbits(63), right)

    def truth(self, trial: Trial) -> str:
        return trial.task[1]

    def outcome(self, trial: Trial, found: np.ndarray) -> str:
        return str(found[0])


Benchmark = AttributeBenchmark | TreeBenchmark


# Running trials. A labeller takes a chunk of them, and gives the labels of each one's results (trials, samples, ...).

Labeller = Callable[[list[Trial]], Any]


def run_trials(sampler: Sampler, benchmark: Benchmark, judge: Judge | None, is_toy: bool = False) -> dict[str, Results]:
    """The model's results, then each control's. With no `judge`, a result is a retrieved photo with its own label."""
    model: Any = partial(drawn, sampler, benchmark, judge) if judge else retriever(sampler, benchmark)
    few = max(1, benchmark.samples // 5)  # a control needs no entropy, and so fewer samples
    trials, results = list(benchmark.draw()), {}

    def run(name: str, trials: list[Trial], labeller: Labeller) -> None:
        if trials:
            results[name] = collect(benchmark, trials, labeller, name)

    run("model", trials, partial(model, benchmark.samples))
    if is_toy and judge and len(trials[0].task) == 1:
        run("query off the grid", trials, partial(drawn, sampler, benchmark, judge, few, is_moved=True))
    if is_toy and (benchmark.scoring.set_size, benchmark.scoring.noise) == (5, 0):
        run("one of five wrong", list(benchmark.draw(noise=1)), partial(model, few))
    run("wrong context", list(benchmark.draw(wrong_context=True)), partial(model, few))
    if isinstance(benchmark, AttributeBenchmark):
        run("raw neighbours", trials, nearest_neighbours(benchmark))
    elif not judge:
        run("raw DINOv2 neighbours", trials, nearest_neighbours(benchmark))
    if not (judge and judge.has_seen_queries):
        run("copy the query", trials, copied_query(benchmark, judge, trials))
    return results


def collect(benchmark: Benchmark, trials: list[Trial], labeller: Labeller, title: str) -> Results:
    """Each task's outcomes. The ranks share out the chunks."""
    results: Results = defaultdict(list)
    for trial, found in zip(trials, map_chunks(labeller, trials, benchmark.chunk, title), strict=True):
        results[trial.task].append(benchmark.outcome(trial, np.asarray(found)))
    return dict(results)


def drawn(
    sampler: Sampler, benchmark: Benchmark, judge: Judge, samples: int, chunk: list[Trial], is_moved: bool = False
) -> np.ndarray:
    """The model draws, and the judge labels its pictures."""
    prompt = prompt_of(benchmark, chunk)
    if is_moved:  # the toy's objects sit in a grid of cells; a query moved by a pixel or two shows if that matters
        queries = moved_pictures([trial.query for trial in chunk], chunk[0].seed)
        prompt = Prompt(prompt.tokens, sampler.frozen.features(queries))
    labels = judge.label(sampler.draw(prompt, samples, benchmark.scoring.guidance, chunk[0].seed))
    return labels.reshape(len(chunk), samples, *labels.shape[1:])


def prompt_of(benchmark: Benchmark, chunk: list[Trial]) -> Prompt:
    tokens = benchmark.context.tokens([trial.context for trial in chunk])
    return Prompt(tokens, benchmark.queries.features([trial.query for trial in chunk]))


def retriever(sampler: Sampler, benchmark: Benchmark) -> Callable[[int, list[Trial]], np.ndarray]:
    """Departure: in the place of `drawn`, the model finds held-out photos, which have their own labels."""
    gallery: Any = sampler.with_gallery_images(benchmark.images).decoder

    def retrieved(samples: int, chunk: list[Trial]) -> np.ndarray:
        prompt = prompt_of(benchmark, chunk)
        latents = torch.cat(list(sampler.latents([prompt], samples, benchmark.scoring.guidance, chunk[0].seed)))
        # A photo ranks by its cosine with the generated latent, less --pull times its distance from the query (Eq. 1).
        # That pull is weaker for a query that is unlike its set. The wrong-context control gets the right set's
        # strength of pull, and nothing else of it, so that it cannot lose merely by being unlike the query.
        right_tokens = benchmark.context.tokens([trial.right_context for trial in chunk])
        rows = gallery.find(latents, prompt, no_answers(benchmark, chunk), right_tokens)
        return benchmark.labels[rows.reshape(len(chunk), samples)]

    return retrieved


def no_answers(benchmark: Benchmark, chunk: list[Trial]) -> list[list[int]]:
    """Finding the query again is no answer. Excluding the context too could leave a small class no right one."""
    return [[trial.query] if benchmark.queries is benchmark.images else [] for trial in chunk]


def nearest_neighbours(benchmark: Benchmark) -> Labeller:
    """A control with no model: one of the query's 20 nearest photos by raw feature, or of half a usual class."""
    index = Index(benchmark.images, benchmark.images.features)
    count = min(20, max(1, len(benchmark.images.rows) // benchmark.classes // 2))

    def labeller(chunk: list[Trial]) -> Iterator[np.ndarray]:
        features = benchmark.queries.features([trial.query for trial in chunk])
        for trial, rows in zip(chunk, index.neighbours(features, no_answers(benchmark, chunk), count), strict=True):
            rng = random.Random(trial.seed)
            yield benchmark.labels[[rng.choice(rows) for _ in range(benchmark.samples)]]

    return labeller


def copied_query(benchmark: Benchmark, judge: Judge | None, trials: list[Trial]) -> Labeller:
    """A control whose result is the query. Judged at the size of samples, it is the best that those could score."""
    labels: dict[int, Any] = {trial.query: benchmark.truth(trial) for trial in trials}
    if judge:
        queries, size = benchmark.queries, benchmark.images.frozen.config.image_size
        judged = map_chunks(lambda rows: judge.label(queries.pictures(rows, size)), list(labels), 16, "real queries")
        labels = dict(zip(labels, judged, strict=True))
    return lambda chunk: [[labels[trial.query]] * benchmark.samples for trial in chunk]


# The table of scores.


@torch.no_grad()
def evaluate(sampler: Sampler, dataset: Dataset, scoring: Scoring) -> Report:
    """On images that the model has not learned from."""
    if scoring.guidance is None:
        scoring = replace(scoring, guidance=sampler.config.eval_guidance)
    images = held_out_images(sampler, dataset)
    judge = None if sampler.frozen.retrieves else make_judge(dataset, images, scoring)
    score = score_tree if isinstance(dataset.concepts, Tree) else score_attributes
    report = score(sampler, dataset, images, judge, scoring)

    report.title += f", sets of {scoring.set_size}" + (f" with {scoring.noise} random" if scoring.noise else "")
    report.title += f", guidance {scoring.guidance:g}"
    report.title += f"; judge: {judge.name if judge else 'the labels of the retrieved photos'}"
    if not dataset.is_toy:
        report.notes += dataset.seen.doubts()
    if scoring.episode_fraction < 1:
        report.notes.append("A short run gets a short score: eval.py gives the whole one.")
    return report


def score_tree(sampler: Sampler, dataset: Dataset, images: Images, judge: Judge | None, scoring: Scoring) -> Report:
    """Tab. 1: a row for the model, one for each branch of the tree, and the controls'."""
    benchmark = TreeBenchmark(dataset, images, scoring)
    results = run_trials(sampler, benchmark, judge)
    score = partial(photo_scores, benchmark.tree)
    class_size = statistics.median(len(benchmark.queries.classes[leaf]) for _, leaf in benchmark.tasks)
    # The verdict says whether the model leads each control by more than their intervals. Tiny classes get none.
    report = Report(benchmark.title, notes=[verdict(score, results, class_size)])
    name = type(sampler.model).__name__ + ("" if judge else ", retrieval")
    report.rows |= tree_rows(name, benchmark.tree, score, results.pop("model"))
    report.rows |= {control: with_intervals(score, outcomes) for control, outcomes in results.items()}

    hold_out = sampler.config.hold_out  # a node that --hold-out kept from training has rows of its own
    if isinstance(dataset.concepts, Tree) and hold_out in dataset.concepts.leaves:
        try:
            unseen = TreeBenchmark(dataset, images, scoring, of_hold_out=True)
            for name, outcomes in run_trials(sampler, unseen, judge).items():
                name = f"{hold_out_title(dataset, hold_out)}: {hold_out}, {name}".removesuffix(", model")
                report.rows[name] = with_intervals(partial(photo_scores, unseen.tree), outcomes)
        except UserError as error:
            report.notes.append(f"The held-out {hold_out} has no score. {error}")
    return report


def score_attributes(
    sampler: Sampler, dataset: Dataset, images: Images, judge: Judge | None, scoring: Scoring
) -> Report:
    """Tab. A: rows for the sets that agree on one, two and three attributes, each with its controls."""
    if scoring.context_data or scoring.query_data or scoring.subtree:
        raise UserError("The model is scored on attributes: leave out the flags that serve a tree of photos.")
    hold_out = sampler.config.hold_out
    sets = dataset.episodes(images.files, hold_out)
    groups = {name: [concept for concept in sets.concepts if len(concept) == size] for size, name in SHARED.items()}
    if (unseen := sets.table.named(hold_out)) in sets.table.concepts:
        groups[f"{hold_out_title(dataset, hold_out)}: {sets.table.title(unseen)}"] = [unseen]

    report = Report("")
    for name, concepts in groups.items():
        if concepts:
            benchmark = AttributeBenchmark(concepts, sets, images, scoring)
            results = run_trials(sampler, benchmark, judge, dataset.is_toy)
            if not report.rows:  # the first group gives the title and the verdict
                report.title = benchmark.title
                report.notes.append(verdict(mean_scores, results, len(images.rows) / benchmark.classes))
            report.rows |= attribute_rows(name, sets.table, concepts, results)
    return report


def hold_out_title(dataset: Dataset, hold_out: str) -> str:
    """A fine-tune's --init may have trained on the concept."""
    return "held out" if dataset.seen.hold_out == hold_out else "not in this fine-tune"


def make_judge(dataset: Dataset, held_out: Images, scoring: Scoring) -> Judge:
    """The toy has its own, and ImageNet's classes a published classifier. For any others, one is fitted, on
    those photos of the dataset that are not being scored."""
    concepts = dataset.concepts
    if dataset.is_toy:
        return toy_judge(held_out.frozen.config.image_size)
    if isinstance(concepts, Tree) and set(concepts.classes) <= set(imagenet_classes().values()):
        return imagenet_judge(scoring.judge, held_out.frozen)
    from nanovicis.extras.judges import fitted_judge

    return fitted_judge(dataset.files.of_split("train"), held_out, None if isinstance(concepts, Tree) else concepts)


def held_out_images(sampler: Sampler, dataset: Dataset) -> Images:
    images = for_scoring(dataset, sampler.frozen, sampler.cache)
    if not isinstance(tree := dataset.concepts, Tree):
        return images
    if not (known := images.files.of_classes(tree.classes)).classes:
        raise UserError(f"A score needs true labels: give --data photos in class folders, which {known.root} lacks.")
    leave_out_others(images.files, tree)
    return images.only(known)


def open_model(flags: Mapping[str, Any], model_class: type = VICIS) -> tuple[Sampler, Dataset]:
    """The model and the dataset that the flags of `Inference` and `Source` name."""
    options = from_flags(Inference, flags)
    checkpoint = load_checkpoint(options.ckpt, model_class.__name__)
    init_process_group(pick_device(options))
    source, past = open_source(from_flags(Source, flags), checkpoint, Cache(options.cache), "score")
    dataset = on_rank0(lambda: read(source, past, "val"))
    return Sampler.of(checkpoint, options, model_class), dataset


def main(model_class: type = VICIS) -> None:
    flags = parse_flags(__doc__, Scoring, common=["ckpt", "data", "json", "episodes", "set_size", "guidance"])
    scoring = from_flags(Scoring, flags)
    refuse_overwriting(scoring.json, "score")
    if scoring.predictions and scoring.hierarchy and not scoring.ckpt:
        from nanovicis.extras.predictions import score_predictions

        print_and_save(score_predictions(scoring.predictions, scoring.hierarchy, photo_scores), scoring.json)
    elif scoring.ckpt and not scoring.predictions:
        print_and_save(evaluate(*open_model(flags, model_class), scoring), scoring.json)
    else:
        raise UserError("Give either --ckpt, or --predictions with --hierarchy.")


if __name__ == "__main__":
    run_script(main, "pass --device cpu")
