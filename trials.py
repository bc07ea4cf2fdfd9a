"""The episodes on which photos are scored, drawn from the validation split."""

import argparse
import random
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import hierarchy
from data import Frozen, Images, TreeEpisodes
from layouts import list_images
from metrics import Results, Task, tasks
from prepare import data_folder
from runtime import on_first_rank, say, share_out
from sample import Sampler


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

        def read(folder: Path, hold_out: bool) -> Images:
            return Images(on_first_rank(lambda: list_images(folder, "val", self.nested, hold_out)), frozen, args.cache)

        self.photos = read(data_folder(stored, args.data), hold_out=True)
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
