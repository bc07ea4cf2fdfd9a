"""App. A: the toy's score."""

import random
from collections import Counter
from typing import Any

import numpy as np

from nanovicis.report import Report, Results, Scores, entropy, mean, with_intervals
from nanovicis.runtime import share_out
from toy.episodes import ONE, TWO, Concept, ToyEpisodes, title
from toy.judge import judge

PAPER_TOY = {"one concept": (90.96, 1.88), "two concepts": (90.57, 1.77)}  # Tab. A


def toy_episode_scores(concept: tuple[int, ...], query: tuple[int, ...], samples: np.ndarray) -> Scores:
    """App. A, from the judged labels (samples, 4). Accuracy is strict; entropy is over the attributes left free."""
    clean = samples[samples[:, 0] >= 0]
    free = [Counter(clean[:, a].tolist()) for a in range(len(query)) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(clean) for n in counts.values()) for counts in free),
    }


def toy_scores(results: Results) -> Scores:
    """The mean over episodes of `toy_episode_scores`."""
    episodes = [episode for group in results.values() for episode in group]
    return {key: mean(episode[key] for episode in episodes) for key in episodes[0]}


def score_toy(
    sampler: Any,
    images: Any,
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
