"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json
"""

import argparse
import functools
import hashlib
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from data import Images, TreeEpisodes, open_dataset
from model import VICIS
from nanovicis import hierarchy
from nanovicis.checkpoint import load
from nanovicis.flags import eval_flags
from nanovicis.hierarchy import Task, Tree, tasks
from nanovicis.judges import JUDGES, make_judge
from nanovicis.outputs import refuse_overwriting
from nanovicis.predictions import read_predictions
from nanovicis.report import Report, Results, Scores, entropy, mean, verdict, with_intervals
from nanovicis.runtime import on_first_rank, pick_device, run, say, share_out
from sample import Gallery, Sampler

PAPER_PHOTOS = {  # (set size, random images in the set) -> Tab. 2 and 3
    (2, 0): (44.74, 48.92, 0.719),
    (3, 0): (45.26, 53.51, 0.801),
    (5, 0): (46.34, 54.46, 0.811),
    (7, 0): (46.56, 54.74, 0.824),
    (5, 1): (37.62, 46.85, 0.812),
    (5, 2): (26.01, 36.42, 0.906),
}
PAPER_TASKS = "94e90951a274fdd5"  # a hash of the 622 tasks that the authors' hierarchy gives


def photo_scores(tree: Tree, results: Results) -> Scores:
    """Sec. 4.2.2, from the class of each result."""

    def shares(task: Task, value: str) -> list[float]:
        """Each class under `value`, as a share of all the task's results, right or wrong."""
        counts = Counter(results[task])
        return [n / len(results[task]) for leaf, n in counts.items() if value in tree.path(leaf)]

    accuracies, broad, narrow = defaultdict(list), [], []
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


class Trial(NamedTuple):
    task: Task
    context: list[int]  # rows of Trials.context
    query: int  # a row of Trials.queries
    seed: int


class Trials:
    """The episodes on which photos are scored."""

    def __init__(self, dataset: Any, photos: Images, args: argparse.Namespace):
        """`photos` are the dataset's held-out ones, and `args` the flags of eval.py."""
        frozen, self.set_size, self.noise, self.seed = photos.frozen, args.set_size, args.noise, args.seed
        self.guidance = frozen.config.eval_guidance if args.guidance is None else args.guidance
        self.chunk = 256 if frozen.retrieves else 16  # episodes that are answered together
        if self.noise >= self.set_size:
            raise ValueError("--noise would replace the whole set: lower it, or raise --set-size.")

        @functools.cache
        def elsewhere(folder: Path) -> Images:
            other = open_dataset(argparse.Namespace(**vars(args) | {"data": folder}), dataset.stored)
            return Images(other.unseen(), frozen, args.cache)

        self.photos, self.tree = photos, dataset.tree(photos.classes)
        self.context = elsewhere(args.context_data) if args.context_data else photos
        self.queries = elsewhere(args.query_data) if args.query_data else photos
        top = args.subtree or ("animal.n.01" if "animal.n.01" in self.tree.children else None)
        if top and top not in self.tree.children:
            raise ValueError(f"{top} is not in the tree: choose --subtree from {', '.join(self.tree.children)}.")

        self.sets, everything = self.context_sets(), tasks(self.tree, top)
        # Beside the query, its class needs another photo: for the context, and for retrieval to find.
        fewest = 2 if self.queries in (self.context, self.photos) else 1
        askable = {label for label, rows in self.queries.classes.items() if len(rows) >= fewest}
        self.tasks = [(c, q) for c, q in everything if c in self.sets.concepts and q in askable]
        if not self.tasks:
            raise ValueError(f"No concept has a held-out context and query in {self.queries.files.root}: add photos.")
        if len(self.tasks) < len(everything):
            say(f"Scoring {len(self.tasks)} of {len(everything)} tasks: the others lack context or query images.")
        self.per_task = max(2, args.episodes or frozen.config.eval_episodes or 1000 // len(self.tasks))

    def context_sets(self) -> TreeEpisodes:
        """Sets from the context's classes, for those concepts of which they show two children or more."""
        tree, labels = hierarchy.grafted(self.tree, self.context.classes, place_foreign=self.context is not self.photos)
        sets = TreeEpisodes(tree, {leaf: self.context.classes[label] for leaf, label in labels.items()}, spare=1)
        sets.concepts = [c for c in self.tree.children if len(tree.children.get(c, ())) > 1]
        return sets

    def draw(self, wrong_context: bool = False, random_query: bool = False) -> list[Trial]:
        """Each task's episodes. A control changes one thing in them and leaves the rest as it was."""
        trials, same = [], self.queries is self.context
        unrelated = {c: sorted({*self.tree.unrelated(c)} & {*self.sets.concepts}) for c in self.sets.concepts}
        for concept, leaf in self.tasks:
            if wrong_context and not unrelated[concept]:
                continue
            for episode in range(self.per_task):
                rng = random.Random(ascii([self.seed, concept, leaf, episode]))
                context = self.sets.context(rng, concept, self.set_size)
                unseen = [row for row in self.queries.classes[leaf].tolist() if not (same and row in context)]
                query = rng.choice(unseen)
                if wrong_context:
                    context = self.sets.context(rng, rng.choice(unrelated[concept]), self.set_size)
                for place in rng.sample(range(self.set_size), self.noise):
                    context[place] = int(self.context.rows[rng.randrange(len(self.context.rows))])
                if random_query:
                    query = int(self.queries.rows[rng.randrange(len(self.queries.rows))])
                trials.append(Trial((concept, leaf), context, query, rng.getrandbits(63)))
        return trials

    def play(self, name: str, episodes: list[Trial], answer: Callable[[list[Trial]], list[str]]) -> Results:
        """The class that `answer` gives for each episode, by task. The ranks share out the work."""
        chunks = [episodes[start : start + self.chunk] for start in range(0, len(episodes), self.chunk)]
        results: Results = {}
        for episode, found in zip(episodes, chain(*share_out(answer, chunks, name)), strict=True):
            results.setdefault(episode.task, []).append(found)
        return results

    def latents(self, sampler: Sampler, episodes: list[Trial]) -> Tensor:
        """The model's answer to each episode."""
        tokens = self.context.tokens([episode.context for episode in episodes])
        queries = self.queries.features([episode.query for episode in episodes])
        return sampler.latents(tokens, queries, 1, self.guidance, episodes[0].seed)

    def barred(self, trial: Trial) -> list[int]:
        """Retrieval may not return the query. Barring the context too could leave a small class no right answer."""
        return [trial.query] if self.queries is self.photos else []

    def __str__(self) -> str:
        concepts, noise = len({concept for concept, _ in self.tasks}), f" with {self.noise} random" * bool(self.noise)
        episodes = f"{len(self.tasks)} tasks x {self.per_task} episodes"
        return (
            f"{len(self.queries.rows)} held-out photos, {concepts} concepts, {episodes}, sets of {self.set_size}{noise}"
        )


def score_results(report: Report, name: str, tree: hierarchy.Tree, results: Results, groups: bool = False) -> None:
    """Add a row to the report, and with `groups` one for each child of the top concepts (Tab. B)."""
    report.rows[name] = with_intervals(partial(photo_scores, tree), results)
    concepts = {concept for concept, _ in results}
    for top in sorted(c for c in concepts if groups and tree.parent.get(c) not in concepts):
        for group in tree.children[top]:
            if group in tree.children and (part := {t: r for t, r in results.items() if group in tree.path(t[1])}):
                report.rows[f"  {group}"] = with_intervals(partial(photo_scores, tree), part)


def score_photos(sampler: Sampler, dataset: Any, photos: Images, args: argparse.Namespace) -> Report:
    """Sec. 4.2.2: each episode has its own context, its own query and one result."""
    trials, labels, judged = Trials(dataset, photos, args), photos.files.labels(), dict[int, str]()
    gallery = Gallery(photos) if sampler.frozen.retrieves else None
    judge: Any = None if gallery else make_judge(args.judge, trials.tree, photos, dataset)

    def model(episodes: list[Trial]) -> list[str]:
        latents = trials.latents(sampler, episodes)
        if gallery:
            return [labels[row] for row in gallery.nearest(latents, list(map(trials.barred, episodes)))]
        return judge(sampler.decode(latents))

    def neighbours(episodes: list[Trial]) -> list[str]:
        """One of the query's nearest photos by raw feature: 20, or half a class. The context plays no part."""
        count = min(20, max(1, len(photos.rows) // len(photos.classes) // 2))
        queries, found = trials.queries.features([episode.query for episode in episodes]), []
        order = (queries @ F.normalize(photos.features(photos.rows), dim=1).T).argsort(descending=True)
        for episode, rows in zip(episodes, photos.rows[order[:, : count + 1].numpy()].tolist(), strict=True):
            near = [row for row in rows if row not in trials.barred(episode)][:count]
            found.append(labels[random.Random(episode.seed).choice(near)])
        return found

    def copy(episodes: list[Trial]) -> list[str]:
        """The real queries, at the size of generated pictures: the best that a generator could score."""
        if judge and (new := sorted({episode.query for episode in episodes} - set(judged))):
            pictures = trials.queries.pictures(new, sampler.config.image_size)
            judged.update(zip(new, judge(pictures, trials.queries.files.digests[new].tolist()), strict=True))
        return [judged.get(episode.query, episode.task[1]) for episode in episodes]

    judged_by = judge.name if judge else "the labels of the retrieved photos"
    report, episodes = Report(f"{trials}, guidance {trials.guidance:g}; judge: {judged_by}"), trials.draw()
    rows = {"VICIS, retrieval" if gallery else type(sampler.model).__name__: (episodes, model)}
    rows["wrong context"] = trials.draw(wrong_context=True), model
    if gallery:
        rows["random query"] = trials.draw(random_query=True), model
        rows["raw DINOv2 neighbours"] = episodes, neighbours
    rows["copy the query"] = episodes, copy
    played = {name: trials.play(name, *row) for name, row in rows.items() if row[0]}
    for name, results in played.items():
        score_results(report, name, trials.tree, results, groups=not report.rows)
    if judge:
        real = {label: [judged[row] for row in rows if row in judged] for label, rows in trials.queries.classes.items()}
        ceiling = mean(100 * found.count(label) / len(found) for label, found in real.items() if found)
        report.notes.append(f"The judge names the class of {ceiling:.1f}% of the real queries, averaged over classes.")
    held_out = statistics.median(len(trials.queries.classes[query]) for _, query in trials.tasks)
    report.notes.append(verdict(partial(photo_scores, trials.tree), played, held_out))
    papers_setting = judged_by == JUDGES["large"] and trials.context is trials.queries is photos
    papers_tasks = hashlib.sha256(ascii(trials.tasks).encode()).hexdigest()[:16] == PAPER_TASKS
    if papers_setting and papers_tasks and (figures := PAPER_PHOTOS.get((trials.set_size, trials.noise))):
        report.rows["the paper"] = dict(zip(("per_concept", "per_instantiation", "diversity"), figures, strict=True))
    return report


def score(sampler: Sampler, dataset: Any, held_out: Images, args: argparse.Namespace) -> Report:
    return dataset.score(sampler, held_out, args) if dataset.score else score_photos(sampler, dataset, held_out, args)


def score_predictions(predictions: Path, tree_file: Path) -> Report:
    tree = hierarchy.from_json(tree_file)
    results = read_predictions(predictions, tree)
    report = Report(f"{predictions}: {sum(map(len, results.values()))} results for {len(results)} tasks")
    score_results(report, "predictions", tree, results, groups=True)
    expected = {task for concept in {concept for concept, _ in results} for task in tasks(tree, concept)}
    if absent := expected - set(results):
        report.notes.append(f"{len(absent)} task(s) have no row and are not scored, such as {min(absent)}.")
    return report


def open_model(args: argparse.Namespace, kind: Any = VICIS) -> tuple[Sampler, Any, Images]:
    """The model of --ckpt, its dataset, and the images that it has not learned from."""
    stored = load(args.ckpt, kind.__name__)
    pick_device(args.device)  # joins the other ranks
    files = (dataset := open_dataset(args, stored)).files("val")
    how = {"flow_steps": args.flow_steps, "commonality": args.commonality}
    sampler = Sampler.of(stored, kind, args.device, args.cache, **how)
    return sampler, dataset, Images(files, sampler.frozen, args.cache)


def main(args: argparse.Namespace, kind: Any = VICIS) -> None:
    if bool(args.ckpt) == bool(args.predictions) or (args.predictions and not args.hierarchy):
        raise ValueError("Give either --ckpt, or --predictions with --hierarchy.")
    refuse_overwriting(args.json)
    report = score(*open_model(args, kind), args) if args.ckpt else score_predictions(args.predictions, args.hierarchy)
    say(str(report))
    if args.json:
        on_first_rank(lambda: report.save(args.json))


if __name__ == "__main__":
    run(lambda: main(eval_flags(__doc__).parse_args()), "pass --device cpu")
