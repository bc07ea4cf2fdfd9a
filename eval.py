"""Score a checkpoint, or any other method's predictions, as the paper does.

python eval.py --ckpt runs/toy/ckpt.pt
python eval.py --predictions results.csv --hierarchy tree.json
"""

import argparse
import hashlib
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F

import hierarchy
from data import Images
from judges import JUDGES, make_judge
from layouts import list_images
from metrics import Report, Results, Scores, mean, photo_scores, tasks, toy_episode_scores, toy_scores, with_intervals
from model import VICIS, load
from predictions import read_predictions
from prepare import data_folder
from runtime import at_least, flags, on_first_rank, pick_device, run, say, share_out
from sample import Gallery, Sampler
from toy.episodes import ONE, TWO, Concept, ToyEpisodes, title
from toy.judge import judge
from trials import Trial, Trials

PAPER_TOY = {"one concept": (90.96, 1.88), "two concepts": (90.57, 1.77)}  # Tab. A
PAPER_PHOTOS = {  # (set size, random images in the set) -> Tab. 2 and 3
    (2, 0): (44.74, 48.92, 0.719),
    (3, 0): (45.26, 53.51, 0.801),
    (5, 0): (46.34, 54.46, 0.811),
    (7, 0): (46.56, 54.74, 0.824),
    (5, 1): (37.62, 46.85, 0.812),
    (5, 2): (26.01, 36.42, 0.906),
}
PAPER_TASKS = "94e90951a274fdd5"  # a hash of the 622 tasks that the authors' hierarchy gives


def score_toy(
    sampler: Sampler,
    images: Images,
    toy: ToyEpisodes,
    set_size: int = 5,
    guidance: float | None = None,
    seed: int = 0,
    by_size: bool = False,
) -> Report:
    """App. A: held-out queries, 100 samples each."""
    scale = sampler.config.eval_guidance if guidance is None else guidance

    def play(concepts: list[Concept], size: int, wrong: bool = False) -> Results:
        rng, episodes = random.Random(seed), []
        for i, query in enumerate(rng.sample(toy.held_out, 100)):
            concept = concepts[i % len(concepts)]
            shown = rng.choice([c for c in concepts if not set(c) & set(concept)]) if wrong else concept
            episodes.append((concept, toy.context(rng, shown, size), query))

        def work(start: int) -> list[Scores]:
            meant, sets, rows = zip(*episodes[start : start + 10], strict=True)
            latents = sampler.latents(images.context(sets), images.features[rows], 100, scale, 1000 * seed + start)
            found = judge(sampler.decode(latents)).reshape(len(rows), 100, -1)
            return list(map(toy_episode_scores, meant, [toy.labels[row] for row in rows], found))

        scores = [episode for part in share_out(work, list(range(0, 100, 10)), "scoring") for episode in part]
        return {concept: scores[i :: len(concepts)] for i, concept in enumerate(concepts)}

    report = Report(f"Toy: 100 held-out queries x 100 samples, sets of {set_size}, guidance {scale:g}")
    for name, concepts in ("one concept", ONE), ("two concepts", TWO):
        results = play(concepts, set_size)
        report.rows[name] = with_intervals(toy_scores, results)
        for concept in concepts:
            report.rows[f"  {title(concept)}"] = with_intervals(toy_scores, {concept: results[concept]})
        report.rows[f"{name}, wrong context"] = with_intervals(toy_scores, play(concepts, set_size, wrong=True))
        if set_size == 5:
            report.rows[f"{name}, the paper"] = dict(zip(("accuracy", "entropy"), PAPER_TOY[name], strict=True))
        for size in range(2, 8) if by_size else ():
            report.rows[f"{name}, sets of {size}"] = with_intervals(toy_scores, play(concepts, size))
    report.notes.append("Chance is 13.85% for one concept and 1.87% for two. Mean entropy is at most 2.01.")
    return report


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
            data = data_folder(stored, args.data)
            images = Images(on_first_rank(lambda: list_images(data)), sampler.frozen, args.cache)
            toy = ToyEpisodes(data, images.files)
            report = score_toy(sampler, images, toy, args.set_size, args.guidance, args.seed, by_size=kind is VICIS)
    say(str(report))
    if args.json:
        on_first_rank(lambda: report.save(args.json))


if __name__ == "__main__":
    run(lambda: main(eval_flags(__doc__).parse_args()), "pass --device cpu")
