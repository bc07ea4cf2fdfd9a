"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json
"""

import argparse
import hashlib
import math
import statistics
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import DATASETS
from model import VICIS
from nanovicis import hierarchy
from nanovicis.attributes import UNKNOWN, Concept
from nanovicis.cache import Cache
from nanovicis.datasets import Dataset, Photos, Source
from nanovicis.flags import flags, made_of, path
from nanovicis.frozen import Images
from nanovicis.hierarchy import Task, Tree, tasks
from nanovicis.judges import JUDGES, make_judge
from nanovicis.outputs import refuse_overwriting
from nanovicis.predictions import read_predictions
from nanovicis.quiz import Answers, Judge, Quiz
from nanovicis.report import Report, Results, Scores, entropy, mean, verdict, with_intervals
from nanovicis.run import open_dataset
from nanovicis.runtime import on_first_rank, run_script, say
from nanovicis.trials import Scoring, Trials
from sample import Opening, Sampler
from toy.dataset import Toy

PAPER_PHOTOS = {  # (set size, random images in the set) -> Tab. 2 and 3
    (2, 0): (44.74, 48.92, 0.719),
    (3, 0): (45.26, 53.51, 0.801),
    (5, 0): (46.34, 54.46, 0.811),
    (7, 0): (46.56, 54.74, 0.824),
    (5, 1): (37.62, 46.85, 0.812),
    (5, 2): (26.01, 36.42, 0.906),
}
PAPER_TASKS = "94e90951a274fdd5"  # a hash of the 622 tasks that the authors' hierarchy gives
SHARED = {1: "one concept", 2: "two concepts", 3: "three concepts"}  # App. A's words for the attributes of a set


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


def attribute_scores(answers: Answers) -> Scores:
    results = {concept: [episode_scores(concept, *one) for one in some] for concept, some in answers.items()}
    return with_intervals(mean_scores, results)


def accuracy(answers: Answers) -> Scores:
    """For a row with fewer samples, whose entropy could not be compared."""
    return {key: value for key, value in attribute_scores(answers).items() if key.startswith("accuracy")}


def score_attributes(
    sampler: Sampler, dataset: Dataset, images: Images, scoring: Scoring, judge: Judge | None = None
) -> Report:
    """App. A, for the toy and for a table: each held-out query has its own set, and several samples."""
    quiz = Quiz(sampler, dataset, images, scoring, judge)
    table = quiz.table
    report = Report(str(quiz))
    toy = dataset if isinstance(dataset, Toy) else None
    groups = {SHARED[n]: [c for c in quiz.episodes.concepts if len(c) == n] for n in SHARED}
    if (kept_out := table.named(sampler.config.hold_out)) in table.concepts:
        groups[f"held out: {table.title(kept_out)}"] = [kept_out]
    for name, concepts in ((name, concepts) for name, concepts in groups.items() if concepts):
        questions = quiz.draw(concepts)
        answers = quiz.play(questions, quiz.samples)
        wrong = quiz.play(quiz.draw(concepts, wrong_context=True), quiz.few)
        report.rows[name] = attribute_scores(answers)
        for concept in answers if 1 < len(concepts) <= 10 else ():
            control = {"wrong_context": accuracy({concept: wrong[concept]})["accuracy"]} if concept in wrong else {}
            report.rows[f"  {table.title(concept)}"] = attribute_scores({concept: answers[concept]}) | control
        if toy and name == SHARED[1]:
            report.rows[f"{name}, query off the grid"] = accuracy(quiz.play(questions, quiz.few, toy.off_the_grid))
        if wrong:
            report.rows[f"{name}, wrong context"] = accuracy(wrong)
        report.rows[f"{name}, raw neighbours"] = attribute_scores(quiz.neighbours(questions))
        report.rows[f"{name}, copy the query"] = attribute_scores(quiz.copies(questions))
        counts = [len(values) for values in table.values.values()]
        report.rows[f"{name}, chance"] = {
            "accuracy": mean(100 / len(table.concepts[concept]) for concept in concepts),
            "entropy": mean(math.log(n) for concept in concepts for a, n in enumerate(counts) if a not in concept),
        }
        if toy and scoring.set_size == 5 and name in toy.paper:
            report.rows[f"{name}, the paper"] = toy.paper[name]
        for size in range(2, 8) if toy and scoring.effort is None else ():
            report.rows[f"{name}, sets of {size}"] = accuracy(quiz.play(quiz.draw(concepts, size), quiz.few))
    report.notes += quiz.notes()
    return report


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


def score_results(report: Report, name: str, tree: Tree, results: Results, groups: bool = False) -> None:
    """Add a row to the report, and with `groups` one for each child of the top concepts (Tab. B)."""
    report.rows[name] = with_intervals(partial(photo_scores, tree), results)
    if not groups:
        return
    concepts = {concept for concept, _ in results}
    parts: dict[str, Results] = defaultdict(dict)
    for task, found in results.items():
        top = next(node for node in tree.path(task[1]) if node in concepts)
        parts[tree.instantiation(top, task[1])][task] = found
    for group in sorted(group for group in parts if group in tree.children):
        report.rows[f"  {group}"] = with_intervals(partial(photo_scores, tree), parts[group])


def score_photos(sampler: Sampler, dataset: Photos, photos: Images, scoring: Scoring) -> Report:
    """Sec. 4.2.2: each episode has its own context, its own query and one result."""
    trials = Trials(dataset, photos, scoring)
    judge = None if sampler.frozen.retrieves else make_judge(scoring.judge, trials.tree, photos, dataset)
    judged_by = judge.name if judge else "the labels of the retrieved photos"
    report = Report(f"{trials}, guidance {trials.guidance:g}; judge: {judged_by}")
    played = trials.judged_rows(sampler, judge) if judge else trials.retrieved_rows(sampler)
    for name, results in played.items():
        score_results(report, name, trials.tree, results, groups=not report.rows)
    if judge:
        ceiling = f"{trials.ceiling:.1f}% of the real queries"
        report.notes.append(f"The judge names the class of {ceiling}, averaged over classes.")
    held_out = statistics.median(len(trials.queries.classes[query]) for _, query in trials.tasks)
    report.notes.append(verdict(partial(photo_scores, trials.tree), played, held_out))

    papers_setting = judged_by == JUDGES["large"] and trials.context is trials.queries is photos
    papers_tasks = hashlib.sha256(ascii(trials.tasks).encode()).hexdigest()[:16] == PAPER_TASKS
    if papers_setting and papers_tasks and (figures := PAPER_PHOTOS.get((scoring.set_size, scoring.noise))):
        report.rows["the paper"] = dict(zip(("per_concept", "per_instantiation", "diversity"), figures, strict=True))

    if (node := sampler.config.hold_out) in dataset.tree(photos.classes).leaves:
        try:
            trials = Trials(dataset, photos, scoring, new_concept=True)
            played = trials.judged_rows(sampler, judge) if judge else trials.retrieved_rows(sampler)
            for i, (name, results) in enumerate(played.items()):
                score_results(report, f"held out: {node}" + f", {name}" * bool(i), trials.tree, results)
        except ValueError as error:
            report.notes.append(f"The held-out {node} has no score. {error}")
    return report


@torch.no_grad()
def score(sampler: Sampler, dataset: Dataset, held_out: Images, scoring: Scoring) -> Report:
    if isinstance(dataset, Photos):
        report = score_photos(sampler, dataset, held_out, scoring)
    else:
        report = score_attributes(sampler, dataset, held_out, scoring)
    if dataset.seen.doubt:
        report.notes.append(dataset.seen.doubt)
    if scoring.share < 1:
        report.notes.append("A short run gets a short score: eval.py gives the whole one.")
    return report


def score_predictions(predictions: Path, tree_file: Path) -> Report:
    tree = hierarchy.from_json(tree_file)
    results = read_predictions(predictions, tree)
    report = Report(f"{predictions}: {sum(map(len, results.values()))} results for {len(results)} tasks")
    score_results(report, "predictions", tree, results, groups=True)
    concepts = {concept for concept, _ in results}
    expected = {task for task in tasks(tree) if concepts.intersection(tree.path(task[0]))}
    if absent := expected - set(results):
        report.notes.append(f"{len(absent)} task(s) have no row and are not scored, such as {min(absent)}.")
    return report


def open_model(opening: Opening, source: Source, kind: type[Any] = VICIS) -> tuple[Sampler, Dataset, Images]:
    """A model, its dataset, and the images that it has not learned from."""
    checkpoint = opening.checkpoint(kind)
    dataset = open_dataset(source, DATASETS, Cache(opening.cache), checkpoint)
    sampler = Sampler.of(checkpoint, opening, kind)
    if dataset.has_val:  # so that one reading of a photo serves all that is kept of it
        dataset.read("val", sampler.frozen.cached(dataset.cache))
    return sampler, dataset, Images(dataset.held_out(), sampler.frozen, dataset.cache)


def eval_flags(description: str | None) -> argparse.ArgumentParser:
    parser = flags(description, Opening, Source, Scoring)
    parser.add_argument("--json", type=path, help="also save the table here")
    return parser


def publish(report: Report, json: Path | None) -> None:
    say(str(report))
    if json:
        on_first_rank(lambda: report.save(json))


def main() -> None:
    parser = eval_flags(__doc__)
    parser.add_argument("--predictions", type=path, help="score this CSV of concept,query,predicted, and no checkpoint")
    args = parser.parse_args()
    opening, source, scoring = made_of(args, Opening), made_of(args, Source), made_of(args, Scoring)
    refuse_overwriting(args.json)
    if args.predictions and source.hierarchy and not opening.ckpt:
        publish(score_predictions(args.predictions, source.hierarchy), args.json)
    elif opening.ckpt and not args.predictions:
        publish(score(*open_model(opening, source), scoring), args.json)
    else:
        raise ValueError("Give either --ckpt, or --predictions with --hierarchy.")


if __name__ == "__main__":
    run_script(main, "pass --device cpu")
