"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json

A benchmark draws trials from held-out images: a task, a context and a query. `play` generates a result for each and has
a judge label it, for the model and then for each control. The metrics are plain functions of those labels.
"""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import numpy as np
import torch
from torch import Tensor

from data import AttributeEpisodes, Dataset, Photos, Source, Toy, TreeEpisodes, held_out_files, open_dataset
from model import VICIS, setting
from nanovicis.checkpoint import load_checkpoint
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets import clusters, concept_tree
from nanovicis.datasets.attributes import UNKNOWN, Concept
from nanovicis.datasets.concept_tree import Task, Tree, class_id, imagenet_classes, is_wnid, tasks
from nanovicis.datasets.csv_files import read_sheet
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.folders import Files, leave_out
from nanovicis.distributed import map_chunks, on_rank0, print0
from nanovicis.evaluation.classifiers import Judge, fitted_judge, imagenet_judge
from nanovicis.evaluation.report import Report, Results, Scores, entropy, mean, verdict, with_intervals
from nanovicis.evaluation.retrieval import Gallery
from nanovicis.files import UserError, refuse_overwriting
from nanovicis.hardware import pick_compute
from nanovicis.networks.base import to_bytes
from nanovicis.networks.toy_vae import moved
from sample import Inference, Sampler
from toy.judge import clean_pictures
from toy.judge import judge as toy_judge

PAPER_TOY = {"one concept": {"accuracy": 90.96, "entropy": 1.88}, "two concepts": {"accuracy": 90.57, "entropy": 1.77}}
SHARED = {1: "one concept", 2: "two concepts", 3: "three concepts"}  # App. A's words for the attributes of a set


@dataclass(frozen=True)
class Scoring(Inference, Source):
    set_size: int = setting(5, "images in a context set", least=2, most=7)
    episodes: int | None = setting(None, "results a task, or a query of attributes; by default the preset's", least=2)
    queries: int = setting(100, "for the toy or a table: held-out queries a row", least=2)
    subtree: str | None = setting(None, "score below this concept; by default animal.n.01 if the tree has it, else all")
    noise: int = setting(0, "images of each set that random ones replace", least=0, most=2)
    context_data: Path | None = setting(None, "take the context from this folder, and not from --data")
    query_data: Path | None = setting(None, "take the queries from this folder, and not from --data")
    judge: str = setting("base", "ImageNet's classifier: base, large (the paper's), a hub name or a folder")
    json: Path | None = setting(None, "also save the table here")
    predictions: Path | None = setting(None, "score this CSV of concept,query,predicted, and no checkpoint")
    effort: float = setting(1.0, "the share of the usual episodes; a short run gets a short score", flag=False)

    def budget(self, preset: int, tasks: int) -> int:
        """Results for each of so many tasks, or queries."""
        return max(2, round(self.effort * (self.episodes or preset or 1000 // tasks)))


# The metrics.


def episode_scores(concept: Concept, query: np.ndarray, samples: np.ndarray) -> Scores:
    """App. A, from judged labels (samples, attributes). Accuracy is strict; entropy is over the free attributes."""
    free = [column[column != UNKNOWN] for a, column in enumerate(samples.T) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(values) for n in Counter(values.tolist()).values()) for values in free),
    }


def mean_scores(results: Results) -> Scores:
    """The mean over episodes of `episode_scores`."""
    episodes = [episode for group in results.values() for episode in group]
    return {key: mean(episode[key] for episode in episodes) for key in episodes[0]}


def photo_scores(tree: Tree, results: Results) -> Scores:
    """Sec. 4.2.2, from the class of each result."""

    def shares(task: Task, value: str) -> list[float]:
        """Each class under `value`, as a share of all the task's results, right or wrong."""
        counts = Counter(results[task])
        return [n / len(results[task]) for leaf, n in counts.items() if value in tree.path(leaf)]

    accuracies = defaultdict(list)
    broad, narrow = [], []
    for concept, query in results:
        value = tree.instantiation(concept, query)
        right = shares((concept, query), value)
        accuracies[concept].append(100 * sum(right))
        if (value, query) in results:  # the same query under the next, narrower concept
            broad.append(entropy(right))  # Eq. 5
            narrow.append(entropy(shares((value, query), value)))
    return {
        "per_concept": mean(map(mean, accuracies.values())),
        "per_instantiation": mean(a for values in accuracies.values() for a in values),
        "diversity": mean(b / (n + 1) for b, n in zip(broad, narrow, strict=True)),  # Eq. 4
        "entropy_broad": mean(broad),
        "entropy_narrow": mean(narrow),
    }


def tree_rows(name: str, tree: Tree, results: Results) -> dict[str, Scores]:
    """A row for all the results, then one for each child of the top concepts (Tab. B)."""
    concepts = {concept for concept, _ in results}
    groups: dict[str, Results] = defaultdict(dict)
    for task, found in results.items():
        top = next(node for node in tree.path(task[1]) if node in concepts)
        groups[tree.instantiation(top, task[1])][task] = found
    parts = {name: results} | {f"  {group}": groups[group] for group in sorted(groups) if group in tree.children}
    return {row: with_intervals(partial(photo_scores, tree), some) for row, some in parts.items()}


# The benchmarks: which trials there are, and what their results come to.


class Trial(NamedTuple):
    task: Any  # a concept of attributes; or a concept of a tree, with the query's class
    context: list[int]  # rows of the benchmark's `context`
    query: int  # a row of its `queries`
    seed: int


def spoil(context: list[int], count: int, rows: np.ndarray, rng: random.Random) -> None:
    """Tab. 3: put random ones of `rows` in the place of some of a set's images."""
    if count >= len(context):
        raise UserError("--noise would replace the whole set: lower it, or raise --set-size.")
    for place in rng.sample(range(len(context)), count):
        context[place] = int(rows[rng.randrange(len(rows))])


class AttributeBenchmark:
    """App. A, for the toy or a table: each held-out query has its own set, and several samples."""

    def __init__(self, name: str, concepts: list[Concept], sets: AttributeEpisodes, images: Images, scoring: Scoring):
        config = images.frozen.config
        self.name = name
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

    def draw(self, wrong_context: bool = False) -> Iterator[Trial]:
        """The concepts take turns."""
        size, count = self.scoring.set_size, self.scoring.queries
        for i in range(count):
            rng = random.Random(f"{self.scoring.seed} {i}")
            concept = (
                self.concepts[i % len(self.concepts)] if len(self.concepts) <= count else rng.choice(self.concepts)
            )
            context = self.sets.context(rng, concept, size)
            query, _ = self.sets.pair(rng, concept, context)
            if context := self.wrong_context(rng, concept) if wrong_context else context:
                spoil(context, self.scoring.noise, self.table.examples, rng)
                yield Trial(concept, context, query, rng.getrandbits(63))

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

    def rows(self, played: dict[str, Results]) -> dict[str, Scores]:
        ours = played.pop("model")
        rows = {self.name: with_intervals(mean_scores, ours)}
        for concept in ours if 1 < len(ours) <= 10 else ():
            row = rows[f"  {self.table.title(concept)}"] = with_intervals(mean_scores, {concept: ours[concept]})
            for control in "wrong context", "raw neighbours":
                episodes = played.get(control, {}).get(concept, ())
                row[control.replace(" ", "_")] = mean(episode["accuracy"] for episode in episodes)
        rows |= {f"{self.name}, {control}": with_intervals(mean_scores, some) for control, some in played.items()}
        counts = list(map(len, self.table.values.values()))
        rows[f"{self.name}, chance"] = {
            "accuracy": mean(100 / len(self.table.concepts[concept]) for concept in self.concepts),
            "entropy": mean(math.log(n) for concept in self.concepts for a, n in enumerate(counts) if a not in concept),
        }
        if (
            counts == [5, 7, 9, 10] and (self.scoring.set_size, self.scoring.noise) == (5, 0) and self.name in PAPER_TOY
        ):  # Tab. A
            rows[f"{self.name}, the paper"] = PAPER_TOY[self.name]
        return rows


class TreeBenchmark:
    """Sec. 4.2.2, for a tree of photos: each trial has its own set, its own query and one result."""

    samples = 1

    def __init__(self, dataset: Photos, images: Images, scoring: Scoring, held_out_name: str = ""):
        """The tasks are those that the model was trained for; or, under a `held_out_name`, those of its --hold-out."""
        config = images.frozen.config
        self.name = held_out_name
        self.scoring = scoring
        self.tree = tree = dataset.tree(images.classes)
        if config.hold_out in tree.leaves and not held_out_name:
            self.tree = tree = tree.restrict(set(tree.classes) - set(tree.leaves[config.hold_out]))

        @cache
        def elsewhere(folder: Path) -> Images:
            files = dataset.classified(held_out_files(dataset.at(folder), for_score=True), images.frozen)
            return Images(files, images.frozen, images.cache)

        self.images = images.only(images.files.of_classes(tree.classes))  # another class could only count as wrong
        self.context = elsewhere(scoring.context_data) if scoring.context_data else self.images
        self.queries = elsewhere(scoring.query_data) if scoring.query_data else self.images
        self.labels = images.files.labels()
        self.classes = len(self.images.classes)
        self.chunk = 256 if images.frozen.retrieves else 16  # trials at once

        # Sets come from the context's classes, for the concepts of which those show two children or more.
        shown, labels = concept_tree.grafted(tree, self.context.classes, place_foreign=bool(scoring.context_data))
        self.sets = TreeEpisodes(shown, {leaf: self.context.classes[label] for leaf, label in labels.items()}, spare=1)
        self.concepts = [concept for concept in tree.children if len(shown.children.get(concept, ())) > 1]

        top = config.hold_out if held_out_name else scoring.subtree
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

    def draw(self, wrong_context: bool = False) -> Iterator[Trial]:
        """A wrong context is that of a concept which is neither above nor below the right one."""
        size = self.scoring.set_size
        for concept, leaf in self.tasks:
            if wrong_context and all(self.tree.related(concept, other) for other in self.concepts):
                continue
            for episode in range(self.episodes):
                rng = random.Random(ascii([self.scoring.seed, concept, leaf, episode]))
                context = self.sets.context(rng, concept, size)
                shown = context if self.queries is self.context else []
                query = rng.choice([row for row in self.queries.classes[leaf].tolist() if row not in shown])
                if wrong_context:
                    while self.tree.related(concept, other := rng.choice(self.concepts)):
                        pass
                    context = self.sets.context(rng, other, size)
                spoil(context, self.scoring.noise, self.context.rows, rng)
                yield Trial((concept, leaf), context, query, rng.getrandbits(63))

    def truth(self, trial: Trial) -> str:
        return trial.task[1]

    def outcome(self, trial: Trial, found: np.ndarray) -> str:
        return str(found[0])

    def rows(self, played: dict[str, Results]) -> dict[str, Scores]:
        scores = {name: with_intervals(partial(photo_scores, self.tree), some) for name, some in played.items()}
        return {f"{self.name}, {name}".removesuffix(", model"): row for name, row in scores.items()}


Benchmark = AttributeBenchmark | TreeBenchmark


# The loop.


def answer(benchmark: Benchmark, trials: list[Trial], label: Callable[[list[Trial]], Any], title: str) -> Results:
    """Each task's outcomes, given what `label`s the results of some trials. The ranks share out the work."""
    results: Results = defaultdict(list)
    for trial, found in zip(trials, map_chunks(label, trials, benchmark.chunk, title), strict=True):
        results[trial.task].append(benchmark.outcome(trial, np.asarray(found)))
    return dict(results)


def play(sampler: Sampler, benchmark: Benchmark, judge: Judge | None, off_the_grid: bool = False) -> dict[str, Results]:
    """The model's results, then each control's. With no `judge`, a result is a retrieved photo with its own label."""
    images, queries, labels = benchmark.images, benchmark.queries, benchmark.labels
    gallery = None if judge else Gallery(images)
    trials = list(benchmark.draw())
    few = max(1, benchmark.samples // 5)  # a control needs no entropy, and so fewer samples

    def barred(some: list[Trial], samples: int = 1) -> list[list[int]]:
        """Finding the query again is no answer. Barring the context too could leave a small class no right one."""
        return [[trial.query] if queries is images else [] for trial in some for _ in range(samples)]

    def features(some: list[Trial]) -> Tensor:
        return queries.features([trial.query for trial in some])

    def moved_features(some: list[Trial]) -> Tensor:
        pixels = clean_pictures()[[trial.query for trial in some]] / 255
        return sampler.frozen.features(to_bytes(moved(pixels, torch.Generator().manual_seed(some[0].seed))))

    def model(some: list[Trial], samples: int = few, query: Any = features) -> np.ndarray:
        """Generate, then judge: labels (trials, samples, ...)."""
        tokens = benchmark.context.tokens([trial.context for trial in some])
        asked = query(some)
        latents = sampler.latents(tokens, asked, samples, benchmark.scoring.guidance, some[0].seed)
        if gallery:
            pull = sampler.pull(tokens, asked, gallery, samples)
            found = labels[gallery.nearest(latents, barred(some, samples), costs=pull)]
        elif judge:
            found = judge.label(sampler.frozen.decode(latents))
        return found.reshape(len(some), samples, *labels.shape[1:])

    def neighbours(raw: Gallery, some: list[Trial]) -> Iterator[np.ndarray]:
        """No model: one of the query's 20 nearest photos by raw feature, or of half a usual class."""
        count = min(20, max(1, len(images.rows) // benchmark.classes // 2))
        for trial, rows in zip(some, raw.neighbours(features(some), barred(some), count), strict=True):
            rng = random.Random(trial.seed)
            yield labels[[rng.choice(rows) for _ in range(benchmark.samples)]]

    is_tree = isinstance(benchmark, TreeBenchmark)
    rows: dict[str, tuple[list[Trial], Callable[[list[Trial]], Any]]] = {}
    rows["model"] = trials, partial(model, samples=benchmark.samples)
    if off_the_grid:  # the toy's queries, moved by up to two pixels
        rows["query off the grid"] = trials, partial(model, query=moved_features)
    rows["wrong context"] = list(benchmark.draw(wrong_context=True)), model
    if gallery or not is_tree:
        raw = Gallery(images, images.features)
        rows["raw DINOv2 neighbours" if is_tree else "raw neighbours"] = trials, partial(neighbours, raw)
    if not (judge and judge.has_seen_queries):  # judged at the size of samples, it is the best that those could score
        real = {trial.query: benchmark.truth(trial) for trial in trials}
        if judge:
            size = sampler.config.image_size
            judged = map_chunks(lambda rows: judge.label(queries.pictures(rows, size)), list(real), 16, "real queries")
            real = dict(zip(real, judged, strict=True))
        rows["copy the query"] = trials, lambda some: [[real[trial.query]] * benchmark.samples for trial in some]
    return {name: answer(benchmark, some, label, name) for name, (some, label) in rows.items() if some}


def make_judge(dataset: Dataset, held_out: Images, scoring: Scoring) -> Judge:
    """The toy has its own, and ImageNet's classes a published classifier. For any others, one is fitted."""
    frozen = held_out.frozen
    if isinstance(dataset, Toy):
        if frozen.config.image_size != (size := clean_pictures().shape[-1]):
            raise UserError(f"The toy's judge needs drawn pictures of --image-size {size}.")
        return Judge("the nearest clean picture", toy_judge)
    is_tree = isinstance(dataset, Photos)
    if isinstance(dataset, Photos) and set(dataset.tree(held_out.classes).classes) <= set(imagenet_classes().values()):
        return imagenet_judge(scoring.judge, frozen)
    files = judges_photos(dataset, held_out)
    if not files or (is_tree and set(held_out.classes) - set(files.classes)):
        files = held_out.files
    labels = files.labels() if is_tree else dataset.concepts(files).labels
    return fitted_judge(files, labels, frozen, dataset.cache, are_held_out=files is held_out.files)


def judges_photos(dataset: Dataset, held_out: Images) -> Files | None:
    """Those of the training folder that are not being scored, if it has any."""
    with suppress(UserError):
        files = dataset.classified(dataset.read("train"), held_out.frozen)
        files = files.keeping(np.flatnonzero(~np.isin(files.digests, held_out.files.digests[held_out.rows])))
        return files if files.classes else None
    return None


def held_out_images(sampler: Sampler, dataset: Dataset) -> Images:
    if dataset.held_out_split == "val":  # so that one reading of a photo serves all that is kept of it
        dataset.read("val", dataset.cache.outputs(sampler.frozen, latents=False))
    files = dataset.classified(held_out_files(dataset, for_score=True), sampler.frozen)
    if isinstance(dataset, Photos) and (known := files.of_classes(dataset.tree(files.classes).classes)).classes:
        leave_out(sorted(set(files.classes) - set(known.classes)), "held-out class(es) that are not in the tree")
        files = known
    return Images(files, sampler.frozen, dataset.cache)


@torch.no_grad()
def evaluate(sampler: Sampler, dataset: Dataset, scoring: Scoring) -> Report:
    """The table of scores, on images that the model has not learned from."""
    if scoring.guidance is None:
        scoring = replace(scoring, guidance=sampler.config.eval_guidance)
    images = held_out_images(sampler, dataset)
    judge = None if sampler.frozen.retrieves else make_judge(dataset, images, scoring)
    hold_out = sampler.config.hold_out
    held = "held out" if dataset.seen.hold_out == hold_out else "not in this fine-tune"  # its --init may have seen it
    rows: dict[str, Scores] = {}
    notes = []

    if isinstance(dataset, Photos):
        benchmark: Any = TreeBenchmark(dataset, images, scoring)
        played = play(sampler, benchmark, judge)
        score = partial(photo_scores, benchmark.tree)
        usual = statistics.median(len(benchmark.queries.classes[leaf]) for _, leaf in benchmark.tasks)
        notes.append(verdict(score, played, usual))
        if clusters.has_groups(benchmark.tree):
            notes.append(
                "This score is against the run's own clusters, which need not be the kinds that you would name."
            )
        name = type(sampler.model).__name__ + ("" if judge else ", retrieval")
        rows |= tree_rows(name, benchmark.tree, played.pop("model"))
        rows |= {control: with_intervals(score, results) for control, results in played.items()}
        try:
            if hold_out in dataset.tree(images.classes).leaves:
                unseen = TreeBenchmark(dataset, images, scoring, f"{held}: {hold_out}")
                rows |= unseen.rows(play(sampler, unseen, judge))
        except UserError as error:
            notes.append(f"The held-out {hold_out} has no score. {error}")
    else:
        if scoring.context_data or scoring.query_data or scoring.subtree:
            raise UserError("The model is scored on attributes: leave out the flags that serve a tree of photos.")
        sets = dataset.episodes(images.files, hold_out)
        groups = {SHARED[n]: [concept for concept in sets.concepts if len(concept) == n] for n in SHARED}
        if (concept := sets.table.named(hold_out)) in sets.table.concepts:
            groups[f"{held}: {sets.table.title(concept)}"] = [concept]
        for name in filter(groups.get, groups):
            benchmark = AttributeBenchmark(name, groups[name], sets, images, scoring)
            rows |= benchmark.rows(play(sampler, benchmark, judge, isinstance(dataset, Toy) and name == SHARED[1]))

    notes += [] if isinstance(dataset, Toy) else dataset.seen.doubts()
    notes += ["A short run gets a short score: eval.py gives the whole one."] if scoring.effort < 1 else []
    size = f"sets of {scoring.set_size}" + (f" with {scoring.noise} random" if scoring.noise else "")
    judged_by = judge.name if judge else "the labels of the retrieved photos"
    return Report(f"{benchmark.title}, {size}, guidance {scoring.guidance:g}; judge: {judged_by}", rows, notes)


def score_predictions(path: Path, tree: Tree) -> Report:
    """A CSV with a row for each result. An empty `predicted` is a result that is missing, and counts as wrong."""
    sheet = read_sheet(path)
    columns = [sheet.column(name) for name in ("concept", "query", "predicted")]
    if sheet.overlong:
        raise UserError(f"{path}, line {sheet.overlong[0]}, has more cells than headings: correct it.")
    classes = set(tree.classes)
    results: Results = {}
    for line, row in sheet.rows.items():
        concept, query, predicted = (class_id(row[column], tree.leaves) for column in columns)
        if query not in classes or concept not in tree.path(query)[:-1]:
            raise UserError(
                f"{path}, line {line}: the hierarchy has no class {query!r} under {concept!r}; correct one."
            )
        if predicted and not is_wnid(predicted) and predicted not in classes:
            raise UserError(f"{path}, line {line}: {predicted!r} is no class; give one, or leave the cell empty.")
        results.setdefault((concept, query), []).append(predicted)
    results = {task: sorted(results[task]) for task in sorted(results)}
    report = Report(
        f"{path}: {len(sheet.rows)} results for {len(results)} tasks", tree_rows("predictions", tree, results)
    )
    concepts = {concept for concept, _ in results}
    if absent := {task for task in tasks(tree) if concepts.intersection(tree.path(task[0]))} - set(results):
        report.notes.append(f"{len(absent)} task(s) have no row and are not scored, such as {min(absent)}.")
    return report


def open_model(flags: Mapping[str, Any], model_class: type = VICIS) -> tuple[Sampler, Dataset]:
    """The model and the dataset that the flags of `Inference` and `Source` name."""
    options = from_flags(Inference, flags)
    checkpoint = load_checkpoint(options.ckpt, model_class.__name__)
    pick_compute(options)  # joins the other ranks
    dataset = open_dataset(from_flags(Source, flags), Cache(options.cache), checkpoint)
    return Sampler.of(checkpoint, options, model_class), dataset


def publish(report: Report, path: Path | None, briefly: bool = False) -> None:
    print0(str(report.in_brief() if briefly else report))
    if path:
        on_rank0(lambda: report.save(path))


def main(model_class: type = VICIS) -> None:
    flags = parse_flags(__doc__, Scoring, common=["ckpt", "data", "json", "episodes", "set_size", "guidance"])
    scoring = from_flags(Scoring, flags)
    refuse_overwriting(scoring.json, "score")
    if scoring.predictions and scoring.hierarchy and not scoring.ckpt:
        publish(score_predictions(scoring.predictions, concept_tree.from_json(scoring.hierarchy)), scoring.json)
    elif scoring.ckpt and not scoring.predictions:
        publish(evaluate(*open_model(flags, model_class), scoring), scoring.json)
    else:
        raise UserError("Give either --ckpt, or --predictions with --hierarchy.")


if __name__ == "__main__":
    run_script(main, "pass --device cpu")
