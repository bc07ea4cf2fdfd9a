"""App. A: the toy's score."""

import argparse
import math
import random
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
import torch

from nanovicis.networks import to_bytes
from nanovicis.report import Report, Results, Scores, entropy, mean, with_intervals
from nanovicis.runtime import share_out
from toy.autoencoder import REACH, moved
from toy.episodes import CONCEPTS, Concept, ToyEpisodes, title
from toy.judge import clean_pictures, judge
from toy.make_shapes import ATTRIBUTES, LABELS

PAPER = {1: (90.96, 1.88), 2: (90.57, 1.77)}  # Tab. A, for sets of 5
PAPER_ATTRIBUTES = {"shape": 5, "size": 7, "position": 9, "colour": 10}
NAMES = {1: "one concept", 2: "two concepts", 3: "three concepts"}
QUERIES = 100


def episode_scores(concept: tuple[int, ...], query: tuple[int, ...], samples: np.ndarray) -> Scores:
    """App. A, from judged labels (samples, attributes). Accuracy is strict; entropy is over the free attributes."""
    clean = samples[samples[:, 0] >= 0]
    free = [Counter(clean[:, a].tolist()) for a in range(len(query)) if a not in concept]
    return {
        "accuracy": 100 * float((samples == query)[:, concept].all(1).mean()),
        "entropy": mean(entropy(n / len(clean) for n in counts.values()) for counts in free),
    }


def toy_scores(results: Results) -> Scores:
    """The mean over episodes of `episode_scores`."""
    episodes = [episode for group in results.values() for episode in group]
    return {key: mean(episode[key] for episode in episodes) for key in episodes[0]}


def score_toy(sampler: Any, images: Any, args: argparse.Namespace, by_size: bool) -> Report:
    """`images` are the held-out pictures, and `args` the flags of eval.py."""
    toy, counts = ToyEpisodes(images.rows.tolist()), [len(values) for values in ATTRIBUTES.values()]
    guidance = sampler.config.eval_guidance if args.guidance is None else args.guidance

    def play(concepts: list[Concept], size: int, samples: int, wrong: bool = False, off_grid: bool = False) -> Results:
        rng, episodes = random.Random(args.seed), []
        for i, query in enumerate(rng.sample(toy.queries * math.ceil(QUERIES / len(toy.queries)), QUERIES)):
            concept = concepts[i % len(concepts)]
            others = [c for c in concepts if not set(c) & set(concept)]
            episodes.append((concept, toy.context(rng, rng.choice(others) if wrong else concept, size), query))

        def work(start: int) -> list[Scores]:
            meant, sets, rows = zip(*episodes[start : start + 10], strict=True)
            features, seed = images.features(rows), 1000 * args.seed + start
            if off_grid:
                pixels = moved(clean_pictures()[list(rows)] / 255, torch.Generator().manual_seed(seed))
                features = sampler.frozen.features(to_bytes(pixels))
            latents = sampler.latents(images.tokens(sets), features, samples, guidance, seed)
            found = judge(sampler.decode(latents)).reshape(len(rows), samples, -1)
            return list(map(episode_scores, meant, [LABELS[row] for row in rows], found))

        scores = list(chain(*share_out(work, list(range(0, QUERIES, 10)), "scoring")))
        return {concept: scores[i :: len(concepts)] for i, concept in enumerate(concepts)}

    def accuracy(results: Results) -> Scores:
        """Entropy needs all 100 samples."""
        return {key: x for key, x in with_intervals(toy_scores, results).items() if key.startswith("accuracy")}

    report = Report(f"Toy: {QUERIES} held-out queries x 100 samples, sets of {args.set_size}, guidance {guidance:g}")
    for shared, concepts in CONCEPTS.items():
        name, results = NAMES[shared], play(concepts, args.set_size, 100)
        report.rows[name] = with_intervals(toy_scores, results)
        for concept in concepts:
            report.rows[f"  {title(concept)}"] = with_intervals(toy_scores, {concept: results[concept]})
        if shared == 1:
            report.rows[f"{name}, query off the grid"] = accuracy(play(concepts, args.set_size, 20, off_grid=True))
        if 2 * shared <= len(counts):  # there is a concept with none of the same attributes
            report.rows[f"{name}, wrong context"] = accuracy(play(concepts, args.set_size, 20, wrong=True))
        report.rows[f"{name}, chance"] = {
            "accuracy": mean(100 / math.prod(counts[a] for a in concept) for concept in concepts),
            "entropy": mean(math.log(n) for concept in concepts for a, n in enumerate(counts) if a not in concept),
        }
        if shared in PAPER and args.set_size == 5 and dict(zip(ATTRIBUTES, counts, strict=True)) == PAPER_ATTRIBUTES:
            report.rows[f"{name}, the paper"] = dict(zip(("accuracy", "entropy"), PAPER[shared], strict=True))
        for size in range(2, 8) if by_size else ():
            report.rows[f"{name}, sets of {size}"] = accuracy(play(concepts, size, 20))
    report.notes.append(f"Rows with no entropy have 20 samples a query. Off the grid is by up to {REACH} px each way.")
    return report
