"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json
"""

# How a result becomes a score. Start reading at `evaluate`.
#
#     1. A benchmark makes trials: a context that shows a concept, and a query that the model has never seen.
#     2. For each trial the model draws, and a judge, which is a classifier, labels the result (`drawn`).
#     3. The metrics are plain functions of those labels (`photo_scores`, `episode_scores`).
#
# `run_trials` does step 2 for the model, and then for each of these controls that suits the data:
#
#     wrong context    the model gets a set of another concept. If it heeds its set, its accuracy falls.
#     raw neighbours   the result is a real photo near the query, found with no model.
#     copy the query   the result is the query. It has no variety, and shows how well the judge reads real photos.
#
# The toy also has two harder tests: a set with one random picture in it, and a query that is moved by a pixel or two.
#
# Given ten trials a task, a score has a 95% interval, from a bootstrap over them. A sentence under the table, the
# `verdict`, says whether the model's first score beats the wrong context, and any raw neighbours, by more than their
# intervals. With no intervals, or with under five held-out photos to a class, it says that it cannot tell.

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch

from data import AttributeEpisodes, Dataset, TreeEpisodes, add_outliers, for_scoring, print_left_out, read
from model import VICIS, setting
from nanovicis.checkpoint import load_checkpoint
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.attributes import UNKNOWN, Concept
from nanovicis.datasets.concept_tree import Task, Tree, from_paths, imagenet_classes, tasks
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.listing import Classes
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

    def results_each(self, tasks: int, presets_episodes: int) -> int:
        """For each of so many tasks, or queries: --episodes, or else the preset's; if that is 0, 1,000 in all."""
        return max(2, round(self.episode_fraction * (self.episodes or presets_episodes or 1000 // tasks)))


# The metrics.


def entropy(shares: Iterable[float]) -> float:
    """In nats. It sums over the shares that it is given, and does not scale them to a total of 1."""
    return sum(p * math.log(1 / p) for p in shares)


def episode_scores(concept: Concept, query: np.ndarray, samples: np.ndarray) -> Scores:
    """App. A, from the query's labels (attributes,) and the judged ones of its samples (samples, attributes).

    A sample is right if it has the query's value of every attribute in `concept`. Entropy is over the other attributes.
    A sample that the judge cannot read is labelled UNKNOWN: it is wrong, and adds nothing to the entropy.
    """
    free = [column[column != UNKNOWN] for a, column in enumerate(samples.T) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(values) for n in Counter(values.tolist()).values()) for values in free),
    }


def photo_scores(tree: Tree, results: Results) -> Scores:
    """Sec. 4.2.2. `results` has the judged classes for each task, which is a concept and the class of the query.

    A result is right if it has the query's value of the concept: under "animal", any dog is right for a pug.
    `per_concept` is the accuracy with one vote for each concept. `per_instantiation` has one for each task: that is the
    paper's name for it, and the way in which the authors' code counts.

    Diversity (Eq. 4) asks whether a broad set frees what a narrow one fixes. Under "animal" a pug should give many
    breeds, and under "dog" only pugs. So it is the breeds' entropy under "animal" / (that under "dog" + 1),
    where the 1 keeps it finite. Higher is better: a perfectly judged copy of the query scores 0.
    """

    def shares(task: Task, value: str) -> list[float]:
        """The share of all the task's results that each class under `value` has.

        Eq. 5 sums over just these, so variety outside `value` earns nothing. They need not add up to 1, and then even a
        single class has some entropy: that is how the paper defines it.
        """
        counts = Counter(results[task])
        return [n / len(results[task]) for leaf, n in counts.items() if value in tree.path(leaf)]

    accuracies = defaultdict(list)
    broad, narrow = [], []
    for concept, query_class in results:  # such as "animal" and "pug"
        value = tree.instantiation(concept, query_class)  # "dog"
        right = shares((concept, query_class), value)
        accuracies[concept].append(100 * sum(right))
        narrower_task = value, query_class  # "dog" is also a concept, of breeds
        if narrower_task in results:
            broad.append(entropy(right))  # Eq. 5
            narrow.append(entropy(shares(narrower_task, value)))  # here other breeds are errors, and lower the ratio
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
    wrong_context: list[int]  # empty, but for the control in which the model gets this set of another concept instead


class AttributeBenchmark:
    """App. A, for the toy or a table: each held-out query has its own set, and several samples."""

    def __init__(self, concepts: list[Concept], sets: AttributeEpisodes, images: Images, scoring: Scoring):
        config = images.frozen.config
        self.concepts = concepts
        self.sets = sets
        self.table = sets.table
        self.scoring = scoring
        self.images = self.context = self.queries = images  # in a `TreeBenchmark` these three may differ
        self.labels = self.table.labels  # the true ones, of each row
        # The verdict and the raw neighbours need a rough size of a class. One estimate serves all concepts: the images
        # that share a value of the attribute which has most values.
        self.class_count = max(map(len, self.table.values.values()))
        self.class_size = len(images.rows) / self.class_count  # the queries in a class, on average
        self.samples = scoring.results_each(scoring.queries, config.eval_episodes)
        trial_size = self.samples * math.prod(config.latent_shape)
        # Trials at once, within a rough bound on memory. They share a seed, so this must not depend on the machine.
        self.chunk = int(np.clip(16_000 // trial_size, 1, 10))
        self.title = f"{len(images.rows)} held-out pictures, {scoring.queries} queries x {self.samples} samples"

    def trials(self, wrong_context: bool = False, outliers: int = 0) -> Iterator[Trial]:
        """The concepts take turns. `outliers` are random pictures in each set, beyond those of --noise."""
        size, count, concepts = self.scoring.set_size, self.scoring.queries, self.concepts
        for i in range(count):
            rng = random.Random(f"{self.scoring.seed} {i}")
            concept = concepts[i % len(concepts)] if len(concepts) <= count else rng.choice(concepts)
            context = self.sets.context(rng, concept, size)
            query, _ = self.sets.pair(rng, concept, context)
            wrong = self.other_context(rng, concept) if wrong_context else []
            if wrong_context and not wrong:
                continue
            add_outliers(wrong or context, self.scoring.noise + outliers, self.table.examples, rng)
            yield Trial(concept, context, query, rng.getrandbits(63), wrong)

    def other_context(self, rng: random.Random, concept: Concept) -> list[int]:
        """A set of a concept with other attributes than this one, and if possible as many. Empty if there is none."""
        others = [c for c in self.table.concepts if len(c) <= len(concept) and not set(c) & set(concept)]
        longest = max(map(len, others), default=0)
        others = [c for c in others if len(c) == longest]
        for _ in range(self.sets.TRIES if others else 0):
            context = self.sets.context(rng, rng.choice(others), self.scoring.set_size)
            if self.table.varying(context) & set(concept):  # else it happens to agree on `concept` too
                return context
        return []

    def truth(self, trial: Trial) -> np.ndarray:
        return self.labels[trial.query]

    def outcome(self, trial: Trial, labels: np.ndarray) -> Scores:
        """Entropy grows with the number of samples, so a control that has fewer reports its accuracy alone."""
        scores = episode_scores(trial.task, self.truth(trial), labels)
        return scores if len(labels) == self.samples else {"accuracy": scores["accuracy"]}


class TreeBenchmark:
    """Sec. 4.2.2, for a tree of photos: each trial has its own set, its own query and one result."""

    samples = 1

    def __init__(self, dataset: Dataset, images: Images, scoring: Scoring, of_hold_out: bool = False):
        """The tasks are those that the model was trained for; or, `of_hold_out`, those that --hold-out kept from it."""
        assert isinstance(dataset.concepts, Tree)
        config = images.frozen.config
        self.scoring = scoring
        self.tree = tree = dataset.concepts if of_hold_out else dataset.concepts.without(config.hold_out)
        self.images = images.only(images.files.of_classes(tree.classes))  # another class could only count as wrong
        self.labels = images.files.labels()  # the true class of each row
        self.class_count = len(self.images.classes)
        self.chunk = 256 if images.frozen.retrieves else 16  # trials at once

        # Sets and queries are of those images, unless a flag names another folder, such as one of sketches (Tab. 1).
        folders = dict.fromkeys([scoring.context_data, scoring.query_data])  # both may name the same one
        others: dict[Path | None, Images] = {x: other_folder(dataset, tree, images, x) for x in folders if x}
        self.context = others.get(scoring.context_data, self.images)
        self.queries = others.get(scoring.query_data, self.images)
        self.sets = tree_sets(tree, self.context.classes)
        # A set can show a concept only if it has photos of two of its children.
        self.concepts = [concept for concept in tree.children if len(self.sets.tree.children.get(concept, ())) > 1]

        self.tasks = self.tasks_below(config.hold_out if of_hold_out else scoring.subtree)
        self.class_size = statistics.median(len(self.queries.classes[leaf]) for _, leaf in self.tasks)
        self.episodes = scoring.results_each(len(self.tasks), config.eval_episodes)
        self.title = f"{len(self.queries.rows)} held-out photos, {len({concept for concept, _ in self.tasks})} concepts"
        self.title += f", {len(self.tasks)} tasks x {self.episodes} episodes"

    def tasks_below(self, top: str | None) -> list[Task]:
        """Each class with each concept above it, if there are photos enough. On ImageNet the paper scores animals."""
        tree, queries = self.tree, self.queries
        top = top or ("animal.n.01" if "animal.n.01" in tree.children else None)  # WordNet's name for them
        if top and top not in tree.leaves:
            raise UserError(f"{top} is not in the tree: choose --subtree from {', '.join(tree.children)}.")
        # Where a query's class also supplies the set, or the photos that retrieval finds, it needs a second photo.
        fewest = 2 if queries in (self.context, self.images) else 1
        every, concepts = tasks(tree, top), set(self.concepts)
        possible = [(c, leaf) for c, leaf in every if c in concepts and len(queries.classes.get(leaf, ())) >= fewest]
        if not possible:
            raise UserError(f"No concept has a held-out context and query in {queries.files.root}: add photos.")
        if len(possible) < len(every):
            print0(f"Scoring {len(possible)} of {len(every)} tasks: the others lack context or query images.")
        return possible

    def trials(self, wrong_context: bool = False) -> Iterator[Trial]:
        for concept, leaf in self.tasks:
            if wrong_context and all(self.tree.related(concept, other) for other in self.concepts):
                continue
            for episode in range(self.episodes):
                rng = random.Random(ascii([self.scoring.seed, concept, leaf, episode]))
                context = self.sets.context(rng, concept, self.scoring.set_size)
                taken = context if self.queries is self.context else []
                query = rng.choice([row for row in self.queries.classes[leaf].tolist() if row not in taken])
                wrong = self.other_context(rng, concept) if wrong_context else []
                add_outliers(wrong or context, self.scoring.noise, self.context.rows, rng)
                yield Trial((concept, leaf), context, query, rng.getrandbits(63), wrong)

    def other_context(self, rng: random.Random, concept: str) -> list[int]:
        """A set of a concept that is neither above nor below this one."""
        while self.tree.related(concept, other := rng.choice(self.concepts)):
            pass
        return self.sets.context(rng, other, self.scoring.set_size)

    def truth(self, trial: Trial) -> str:
        return trial.task[1]

    def outcome(self, trial: Trial, labels: np.ndarray) -> str:
        return str(labels[0])


def other_folder(dataset: Dataset, tree: Tree, images: Images, folder: Path) -> Images:
    """Its photos, read as the model's own `dataset` is, and encoded as its `images` are."""
    source = replace(dataset.source, data=folder, as_tree=True)  # take its subfolders as they are
    past = CheckpointData(dataset.seen, tree.children)
    return for_scoring(on_rank0(lambda: read(source, past, "val")), images.frozen, images.cache)


def tree_sets(tree: Tree, classes: Classes) -> TreeEpisodes:
    """Draws sets from those branches of the tree that lead to these classes. A class spares one photo, the query."""
    if set(classes) <= set(tree.classes):
        return TreeEpisodes(from_paths(map(tree.path, classes)), classes, spare=1)
    from nanovicis.extras.hierarchies import grafted

    # Tab. 1 also has sets of classes that the tree lacks. A new breed, say, becomes a new leaf under "dog".
    return TreeEpisodes(*grafted(tree, classes), spare=1)


Benchmark = AttributeBenchmark | TreeBenchmark


# Running trials. A labeller takes a chunk of them, and gives the labels of each one's results (trials, samples, ...).

Labeller = Callable[[list[Trial]], Any]


def run_trials(sampler: Sampler, benchmark: Benchmark, judge: Judge | None, is_toy: bool = False) -> dict[str, Results]:
    """The model's results, then each control's. Preset `retrieval` finds labelled photos, so it has no `judge`."""
    sampler = sampler.with_gallery_images(benchmark.images)
    few = max(1, benchmark.samples // 5)  # a control needs no entropy, and so fewer samples
    trials, results = list(benchmark.trials()), {}

    def model_labeller(samples: int) -> Labeller:
        if judge:
            return partial(drawn, sampler, benchmark, judge, samples)
        return partial(retrieved, sampler, benchmark, samples)

    def run(name: str, trials: list[Trial], labeller: Labeller) -> None:
        if trials:
            results[name] = collect(benchmark, trials, labeller, name)

    run("model", trials, model_labeller(benchmark.samples))
    if is_toy and isinstance(benchmark, AttributeBenchmark):  # two harder tests of the model
        if judge and len(trials[0].task) == 1:  # once is enough, on the sets that agree on one attribute
            run("query off the grid", trials, partial(drawn, sampler, benchmark, judge, few, is_moved=True))
        if benchmark.scoring.set_size == 5 and not benchmark.scoring.noise:
            run("one of five wrong", list(benchmark.trials(outliers=1)), model_labeller(few))
    run("wrong context", list(benchmark.trials(wrong_context=True)), model_labeller(few))
    if isinstance(benchmark, AttributeBenchmark):
        run("raw neighbours", trials, nearest_neighbours(benchmark))
    elif not judge:  # on a tree it is nearly a copy of the query, so it is left out unless it is retrieval's rival
        run("raw DINOv2 neighbours", trials, nearest_neighbours(benchmark))
    if not (judge and judge.has_seen_queries):  # a judge that was fitted on the queries knows them by heart
        run("copy the query", trials, copied_query(benchmark, judge, trials))
    return results


def collect(benchmark: Benchmark, trials: list[Trial], labeller: Labeller, title: str) -> Results:
    """Each task's outcomes: for attributes a trial's scores, and for a tree its class. The ranks share the chunks."""
    results: Results = defaultdict(list)
    for trial, labels in zip(trials, map_chunks(labeller, trials, benchmark.chunk, title), strict=True):
        results[trial.task].append(benchmark.outcome(trial, np.asarray(labels)))
    return dict(results)


def drawn(
    sampler: Sampler, benchmark: Benchmark, judge: Judge, samples: int, chunk: list[Trial], is_moved: bool = False
) -> np.ndarray:
    """The model draws, and the judge labels its pictures: (trials, samples), or (trials, samples, attributes)."""
    prompt = prompt_of(benchmark, chunk)
    if is_moved:  # the toy's objects sit in a grid of cells; shift each query by a pixel or two, and encode it anew
        queries = moved_pictures([trial.query for trial in chunk], chunk[0].seed)
        prompt = Prompt(prompt.tokens, sampler.frozen.features(queries))
    labels = judge.label(sampler.draw(prompt, samples, benchmark.scoring.guidance, chunk[0].seed))
    return labels.reshape(len(chunk), samples, *labels.shape[1:])


def prompt_of(benchmark: Benchmark, chunk: list[Trial]) -> Prompt:
    tokens = benchmark.context.tokens([trial.wrong_context or trial.context for trial in chunk])
    return Prompt(tokens, benchmark.queries.features([trial.query for trial in chunk]))


def retrieved(sampler: Sampler, benchmark: Benchmark, samples: int, chunk: list[Trial]) -> np.ndarray:
    """Departure: in the place of `drawn`, each latent finds a held-out photo, and the result is that photo's label.

    `Sampler.with_gallery_images` has the rule for finding it. To score the flow alone, pass --pull 0.
    """
    prompt = prompt_of(benchmark, chunk)
    latents = torch.cat(list(sampler.latents([prompt], samples, benchmark.scoring.guidance, chunk[0].seed)))
    # The prompt's sets give the directions, and in the wrong-context control they are wrong. That should be its only
    # handicap. So the rule's `likeness`, which only scales the pull, is always measured against the right sets.
    right_sets = benchmark.context.tokens([trial.context for trial in chunk])
    gallery: Any = sampler.decoder
    rows = gallery.find(latents, prompt, excluded(benchmark, chunk), right_sets)
    return benchmark.labels[rows.reshape(len(chunk), samples)]


def excluded(benchmark: Benchmark, chunk: list[Trial]) -> list[list[int]]:
    """For each trial, the rows that a search may not return: the query itself, if it is among the photos searched.

    Excluding its set too could leave a small class with no right answer.
    """
    return [[trial.query] if benchmark.queries is benchmark.images else [] for trial in chunk]


def nearest_neighbours(benchmark: Benchmark) -> Labeller:
    """A control with no model: a random one of the query's 20 nearest photos, by feature. Small classes get fewer."""
    index = Index(benchmark.images, benchmark.images.features)
    count = min(20, max(1, len(benchmark.images.rows) // benchmark.class_count // 2))

    def labeller(chunk: list[Trial]) -> Iterator[np.ndarray]:
        features = benchmark.queries.features([trial.query for trial in chunk])
        for trial, rows in zip(chunk, index.neighbours(features, excluded(benchmark, chunk), count), strict=True):
            rng = random.Random(trial.seed)
            yield benchmark.labels[[rng.choice(rows) for _ in range(benchmark.samples)]]

    return labeller


def copied_query(benchmark: Benchmark, judge: Judge | None, trials: list[Trial]) -> Labeller:
    """A control whose result is the query, shrunk to the size of a sample. It shows how often the judge is right."""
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
    if scoring.guidance is None:  # it may differ from sample.py's default: the authors score at 4, and sample at 3
        scoring = replace(scoring, guidance=sampler.config.eval_guidance)
    images = held_out_images(sampler, dataset)
    judge = None if sampler.frozen.retrieves else make_judge(dataset, images, scoring)
    score = score_tree if isinstance(dataset.concepts, Tree) else score_attributes
    report = score(sampler, dataset, images, judge, scoring)

    report.title += f", sets of {scoring.set_size}" + (f" with {scoring.noise} random" if scoring.noise else "")
    report.title += f", guidance {scoring.guidance:g}"
    report.title += f"; judge: {judge.name if judge else 'the labels of the retrieved photos'}"
    if not dataset.is_toy:
        report.notes += dataset.seen.doubts()  # a warning, if the checkpoint cannot tell all that it was trained on
    if scoring.episode_fraction < 1:
        report.notes.append("A short run gets a short score: eval.py gives the whole one.")
    return report


def score_tree(sampler: Sampler, dataset: Dataset, images: Images, judge: Judge | None, scoring: Scoring) -> Report:
    """Tab. 1: a row for the model, one for each branch of the tree, and the controls'."""
    benchmark = TreeBenchmark(dataset, images, scoring)
    results = run_trials(sampler, benchmark, judge)
    score = partial(photo_scores, benchmark.tree)
    report = Report(benchmark.title, notes=[verdict(score, results, benchmark.class_size)])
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
    # The rows have the paper's names: "two concepts" is for the sets that agree on two attributes.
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
                report.notes.append(verdict(mean_scores, results, benchmark.class_size))
            report.rows |= attribute_rows(name, sets.table, concepts, results)
    return report


def hold_out_title(dataset: Dataset, hold_out: str) -> str:
    """A concept is truly held out only if the model that this one was fine-tuned from, if any, held it out too."""
    return "held out" if dataset.seen.hold_out == hold_out else "not in this fine-tune"


def make_judge(dataset: Dataset, held_out: Images, scoring: Scoring) -> Judge:
    """The toy's compares a picture with every clean one, and ImageNet's is a published classifier.

    For other data, `fitted_judge` fits a small CNN to their classes, or to each attribute. Pictures of over 64 px get a
    linear probe instead, on the features of the model's own frozen encoder. It learns from the dataset's photos less
    those `held_out`. If those lack a class, it takes the held-out ones, and says that it `has_seen_queries`.
    """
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
    print_left_out(images.files, tree)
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
