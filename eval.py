"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json
"""

import argparse
import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from data import Frozen, Images, TreeEpisodes, open_split
from model import VICIS
from nanovicis import hierarchy
from nanovicis.checkpoint import load
from nanovicis.flags import at_least, flags
from nanovicis.hierarchy import Task, Tree, tasks
from nanovicis.judges import JUDGES, make_judge
from nanovicis.predictions import read_predictions
from nanovicis.report import Report, Results, Scores, entropy, mean, with_intervals
from nanovicis.runtime import on_first_rank, pick_device, run, say, share_out
from sample import Gallery, Sampler
from toy.episodes import ToyEpisodes
from toy.score import score_toy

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
    def __init__(self, stored: dict[str, Any], frozen: Frozen, args: argparse.Namespace):
        """`stored` is the checkpoint, and `args` are the flags of eval.py."""
        self.nested = stored["dataset"] == "folder"
        self.set_size, self.noise, self.seed = args.set_size, args.noise, args.seed
        self.guidance = frozen.config.eval_guidance if args.guidance is None else args.guidance
        self.chunk = 256 if frozen.retrieves else 16  # episodes that are answered together
        self.episodes = args.episodes or (100 if frozen.config.patch_tokens else 20 if frozen.retrieves else 2)
        if self.noise >= self.set_size:
            raise ValueError("--noise would replace the whole set: lower it, or raise --set-size.")

        def read(folder: Path | None, hold_out: bool) -> Images:
            return Images(open_split(stored, folder, "val", hold_out), frozen, args.cache)

        self.photos = read(args.data, hold_out=True)
        self.context = read(args.context_data, hold_out=False) if args.context_data else self.photos
        if args.query_data == args.context_data:
            self.queries = self.context
        else:
            self.queries = read(args.query_data, hold_out=False) if args.query_data else self.photos
        self.tree = hierarchy.Tree(stored["tree"])
        if args.hierarchy:
            known = {*self.tree.classes, *self.photos.classes}
            self.tree = hierarchy.from_json(args.hierarchy, known).restrict(known)
        top = args.subtree or ("animal.n.01" if "animal.n.01" in self.tree.children else None)
        if top and top not in self.tree.children:
            raise ValueError(f"{top} is not in the tree: choose --subtree from {', '.join(self.tree.children)}.")

        self.sets = self.context_sets()
        everything = tasks(self.tree, top)
        # Beside the query, its class needs another photo: for the context, and for retrieval to find.
        fewest = 2 if self.queries in (self.context, self.photos) else 1
        askable = {label for label, rows in self.queries.classes.items() if len(rows) >= fewest}
        self.tasks = [(c, q) for c, q in everything if c in self.sets.concepts and q in askable]
        if not self.tasks:
            raise ValueError(f"No concept has a context and a query in {self.queries.files.root}: add photos.")
        if len(self.tasks) < len(everything):
            say(f"Scoring {len(self.tasks)} of {len(everything)} tasks: the others lack context or query images.")

    def context_sets(self) -> TreeEpisodes:
        """The tree over the context's classes. WordNet places those that the model never saw (ImageNet-21k)."""
        paths = []
        for label in self.context.classes:
            foreign = self.context is not self.photos and not self.nested
            node = hierarchy.place(self.tree, label) if foreign else label
            if node in self.tree.leaves:
                paths.append(self.tree.path(node) + [label] * (node != label))
        # A class of the tree may now have unseen kinds below it; its own images then move down beside them.
        classes, parents = dict(self.context.classes), {path[-2] for path in paths}
        for path in paths:
            if path[-1] in parents:
                classes[f"{path[-1]} itself"] = classes[path[-1]]
                path.append(f"{path[-1]} itself")
        sets = TreeEpisodes(hierarchy.from_paths(paths), classes, spare=1)
        sets.concepts = [c for c in self.tree.children if len(sets.tree.children.get(c, ())) > 1]
        return sets

    def draw(self, wrong_context: bool = False, random_query: bool = False) -> list[Trial]:
        """Each task's episodes. A control changes one thing in them and leaves the rest as it was."""
        trials, same = [], self.queries is self.context
        unrelated = {c: sorted({*self.tree.unrelated(c)} & {*self.sets.concepts}) for c in self.sets.concepts}
        for concept, leaf in self.tasks:
            for episode in range(self.episodes if unrelated[concept] or not wrong_context else 0):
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
        context = self.context.context([episode.context for episode in episodes])
        queries = self.queries.features[[episode.query for episode in episodes]]
        return sampler.latents(context, queries, 1, self.guidance, episodes[0].seed)

    def barred(self, trial: Trial) -> list[int]:
        """Retrieval may not return the query. Barring the context too could leave a small class no right answer."""
        return [trial.query] if self.queries is self.photos else []

    def __str__(self) -> str:
        concepts, noise = len({concept for concept, _ in self.tasks}), f" with {self.noise} random" * bool(self.noise)
        episodes = f"{len(self.tasks)} tasks x {self.episodes} episodes"
        return f"{concepts} concepts, {episodes}, sets of {self.set_size}{noise}"


def score_results(report: Report, name: str, tree: hierarchy.Tree, results: Results, groups: bool = False) -> None:
    """Add a row to the report, and with `groups` one for each child of the top concepts (Tab. B)."""
    report.rows[name] = with_intervals(partial(photo_scores, tree), results)
    concepts = {concept for concept, _ in results}
    for top in sorted(c for c in concepts if groups and tree.parent.get(c) not in concepts):
        for group in tree.children[top]:
            if group in tree.children and (part := {t: r for t, r in results.items() if group in tree.path(t[1])}):
                report.rows[f"  {group}"] = with_intervals(partial(photo_scores, tree), part)


def score_photos(sampler: Sampler, trials: Trials, judge_name: str) -> Report:
    """Sec. 4.2.2: each episode has its own context, its own query and one result."""
    photos, labels = trials.photos, trials.photos.files.labels()
    gallery = Gallery(photos, sampler.frozen) if sampler.frozen.retrieves else None
    classify = make_judge(judge_name, trials, sampler.frozen)

    def vicis(episodes: list[Trial]) -> list[str]:
        latents = trials.latents(sampler, episodes)
        if gallery:
            return [labels[row] for row in gallery.nearest(latents, list(map(trials.barred, episodes)))]
        return classify.pictures(sampler.decode(latents))

    def neighbours(episodes: list[Trial]) -> list[str]:
        """One of the query's nearest photos by raw feature: 20, or half a class. The context plays no part."""
        count = min(20, max(1, len(photos.rows) // len(photos.classes) // 2))
        queries, found = trials.queries.features[[episode.query for episode in episodes]], []
        order = (queries @ F.normalize(photos.features[photos.rows], dim=1).T).argsort(descending=True)
        for episode, rows in zip(episodes, photos.rows[order[:, : count + 1].numpy()].tolist(), strict=True):
            near = [row for row in rows if row not in trials.barred(episode)][:count]
            found.append(labels[random.Random(episode.seed).choice(near)])
        return found

    def copy(episodes: list[Trial]) -> list[str]:
        return [e.task[1] for e in episodes] if gallery else classify.queries([e.query for e in episodes])

    def row(name: str, episodes: list[Trial], answer: Callable[[list[Trial]], list[str]]) -> Results:
        results = trials.play(name, episodes, answer)
        score_results(report, name, trials.tree, results, groups=not report.rows)
        return results

    judged_by = "the labels of the retrieved photos" if gallery else classify.name
    report = Report(f"{trials}, guidance {trials.guidance:g}; judge: {judged_by}")
    episodes, wrong = trials.draw(), trials.draw(wrong_context=True)
    row("VICIS, retrieval" if gallery else type(sampler.model).__name__, episodes, vicis)
    if wrong:
        row("wrong context", wrong, vicis)
    if len(wrong) < len(episodes):
        report.notes.append("The wrong-context control leaves out concepts that lie above or below all others.")
    if gallery:
        row("random query", trials.draw(random_query=True), vicis)
        row("raw DINOv2 neighbours", episodes, neighbours)
    copies = row("copy the query", episodes, copy)
    if not gallery:
        ceiling = mean(100 * (found == query) for (_, query), group in copies.items() for found in group)
        report.notes.append(f"The judge names the class of {ceiling:.1f}% of the real queries.")
    papers_setting = judged_by == JUDGES["large"] and trials.context is trials.queries is photos
    papers_tasks = hashlib.sha256(ascii(trials.tasks).encode()).hexdigest()[:16] == PAPER_TASKS
    if papers_setting and papers_tasks and (figures := PAPER_PHOTOS.get((trials.set_size, trials.noise))):
        report.rows["the paper"] = dict(zip(("per_concept", "per_instantiation", "diversity"), figures, strict=True))
    return report


def score_predictions(predictions: Path, tree_file: Path) -> Report:
    tree = hierarchy.from_json(tree_file)
    results = read_predictions(predictions, tree)
    report = Report(f"{predictions}: {sum(map(len, results.values()))} results for {len(results)} tasks")
    score_results(report, "predictions", tree, results, groups=True)
    expected = {task for concept in {concept for concept, _ in results} for task in tasks(tree, concept)}
    if absent := expected - set(results):
        report.notes.append(f"{len(absent)} task(s) have no row and are not scored, such as {min(absent)}.")
    return report


def eval_flags(description: str | None) -> argparse.ArgumentParser:
    parser = flags(description)
    add = parser.add_argument
    add("--ckpt", type=Path, help="the checkpoint to score")
    add("--predictions", type=Path, help="score this CSV of concept,query,predicted, and no checkpoint")
    add("--json", type=Path, help="also save the table here")
    add("--data", type=Path, help="the images (default: those that the checkpoint was trained on)")
    add("--hierarchy", type=Path, help="a JSON concept tree (default: the checkpoint's)")
    add("--set-size", type=int, choices=range(2, 8), default=5, help="images in a context set")
    add("--guidance", type=float, help="guidance scale (default: the preset's --eval-guidance)")
    add("--seed", type=at_least(0), default=0, help="seed of the episodes and the noise")
    add = parser.add_argument_group("photos").add_argument
    add("--episodes", type=at_least(2), help="results a task (default: 100 for B and L, 20 for retrieval, else 2)")
    add("--subtree", help="score below this concept (default: animal.n.01 if the tree has it, else everything)")
    add("--noise", type=int, choices=range(3), default=0, help="images of each set that random ones replace")
    add("--context-data", type=Path, help="take the context from this folder (default: --data)")
    add("--query-data", type=Path, help="take the queries from this folder (default: --data)")
    add("--judge", default="base", help="ImageNet's classifier: base, large (the paper's), a hub name or a folder")
    return parser


def main(args: argparse.Namespace, kind: Any = VICIS) -> None:
    if bool(args.ckpt) == bool(args.predictions) or (args.predictions and not args.hierarchy):
        raise ValueError("Give either --ckpt, or --predictions with --hierarchy.")
    inputs = [path.resolve() for path in (args.ckpt, args.predictions, args.hierarchy) if path]
    if args.json and args.json.resolve() in inputs:
        raise ValueError(f"--json would overwrite the input {args.json}: choose another name.")
    if args.predictions:
        report = score_predictions(args.predictions, args.hierarchy)
    else:
        stored = load(args.ckpt, kind.__name__)
        sampler = Sampler.of(stored, kind, pick_device(args.device))
        if stored["dataset"] != "toy":
            report = score_photos(sampler, Trials(stored, sampler.frozen, args), args.judge)
        elif args.noise or args.context_data or args.query_data or args.subtree or args.episodes or args.hierarchy:
            raise ValueError(f"{args.ckpt} was trained on the toy: leave out the flags that serve photos.")
        else:
            images = Images(open_split(stored, args.data, "val"), sampler.frozen, args.cache)
            toy = ToyEpisodes(images.files.root, images.files)
            report = score_toy(sampler, images, toy, args.set_size, args.guidance, args.seed, by_size=kind is VICIS)
    say(str(report))
    if args.json:
        on_first_rank(lambda: report.save(args.json))


if __name__ == "__main__":
    run(lambda: main(eval_flags(__doc__).parse_args()), "pass --device cpu")
