"""The episodes on which photos are scored, drawn from the validation split; or a CSV of another method's results."""

import argparse
import csv
import gzip
import random
from pathlib import Path
from typing import Any, NamedTuple

import hierarchy
from data import Frozen, Images, TreeEpisodes
from layouts import list_images
from metrics import Results, Task, tasks
from runtime import on_first_rank, say

COLUMNS = ["concept", "query", "predicted"]


class Trial(NamedTuple):
    task: Task
    context: list[int]  # rows of Trials.context
    query: int  # a row of Trials.queries


class Trials:
    def __init__(self, stored: dict[str, Any], frozen: Frozen, args: argparse.Namespace):
        """`stored` is the checkpoint, and `args` are the flags of eval.py."""
        self.nested = stored["dataset"] == "folder"
        self.set_size, self.noise, self.seed = args.set_size, args.noise, args.seed
        self.episodes = args.episodes or (100 if frozen.config.patch_tokens else 20 if frozen.retrieves else 2)
        if self.noise >= self.set_size:
            raise ValueError("--noise would replace the whole set: lower it, or raise --set-size.")

        def read(folder: Path, hold_out: bool) -> Images:
            return Images(on_first_rank(lambda: list_images(folder, "val", self.nested, hold_out)), frozen, args.cache)

        self.photos = read(args.data or Path(stored["data"]), hold_out=True)
        self.context, self.queries = (
            read(other, False) if other else self.photos for other in (args.context_data, args.query_data)
        )
        self.tree = hierarchy.Tree(stored["tree"])
        if args.hierarchy:
            known = {*self.tree.classes, *self.photos.classes}
            self.tree = hierarchy.from_json(args.hierarchy, known).restrict(known)
        top = args.subtree or ("animal.n.01" if "animal.n.01" in self.tree.children else None)
        if top and top not in self.tree.children:
            raise ValueError(
                f"{top} is not a concept of the tree: choose --subtree from {', '.join(self.tree.children)}."
            )

        self.sets = self.context_sets()
        everything = tasks(self.tree, top)
        # A class with one validation photo cannot give both a context image and another one as the query.
        fewest = 2 if self.queries is self.context else 1
        self.tasks = [
            (c, q) for c, q in everything if c in self.sets.concepts and len(self.queries.classes.get(q, ())) >= fewest
        ]
        if not self.tasks:
            raise ValueError(
                f"No concept has both context and query images in {self.queries.files.root}: add validation photos."
            )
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
        sets.concepts = [
            c for c, children in sets.tree.children.items() if len(children) > 1 and c in self.tree.children
        ]
        return sets

    def draw(self, wrong_context: bool = False, random_query: bool = False) -> list[Trial]:
        """Each task's episodes. A control changes one thing in them and leaves the rest as it was."""
        trials, same = [], self.queries is self.context
        unrelated = {
            c: sorted(set(self.tree.unrelated(c)) & set(self.sets.concepts)) for c in {c for c, _ in self.tasks}
        }
        for concept, leaf in self.tasks:
            for episode in range(self.episodes if unrelated[concept] or not wrong_context else 0):
                rng = random.Random(ascii([self.seed, concept, leaf, episode]))
                context = self.sets.context(rng, concept, self.set_size)
                query = rng.choice(
                    [row for row in self.queries.classes[leaf].tolist() if not (same and row in context)]
                )
                if wrong_context:
                    context = self.sets.context(rng, rng.choice(unrelated[concept]), self.set_size)
                for place in rng.sample(range(self.set_size), self.noise):
                    context[place] = int(self.context.rows[rng.randrange(len(self.context.rows))])
                if random_query:
                    query = int(self.queries.rows[rng.randrange(len(self.queries.rows))])
                trials.append(Trial((concept, leaf), context, query))
        return trials

    def barred(self, trial: Trial) -> list[int]:
        """The validation photos that an episode shows, and that retrieval may therefore not return."""
        return trial.context * (self.context is self.photos) + [trial.query] * (self.queries is self.photos)

    def __str__(self) -> str:
        concepts, noise = len({concept for concept, _ in self.tasks}), f" with {self.noise} random" * bool(self.noise)
        return (
            f"{concepts} concepts, {len(self.tasks)} tasks x {self.episodes} episodes, sets of {self.set_size}{noise}"
        )


def read_predictions(path: Path, tree: hierarchy.Tree) -> Results:
    """A CSV with a row for each result. An empty `predicted` is a result that is missing, and counts as wrong."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = file.readlines()
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not UTF-8 text, or is cut short: save it again as CSV UTF-8.") from error

    def cells(line: str, separator: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

    headers = ((i, s, [cell.lower() for cell in cells(line, s)]) for i, line in enumerate(lines) for s in ",;\t|")
    start, separator, header = next((found for found in headers if set(COLUMNS) <= set(found[2])), (0, "", []))
    if any(header.count(column) != 1 for column in COLUMNS):
        raise ValueError(f"{path} needs a header that names each of {', '.join(COLUMNS)} once: add or correct it.")
    results: Results = {}
    for number, line in enumerate(lines[start + 1 :], start + 2):
        row = cells(line, separator)
        if not any(row) or [cell.lower() for cell in row] == header:
            continue
        if len(row) <= max(map(header.index, COLUMNS)) or any(row[len(header) :]):
            raise ValueError(f"{path}, line {number}, has {len(row)} cell(s) under {len(header)} headings: correct it.")
        concept, query, predicted = (hierarchy.class_id(row[header.index(column)], tree.leaves) for column in COLUMNS)
        if concept not in tree.children or query not in tree.leaves[concept]:
            raise ValueError(
                f"{path}, line {number}: the hierarchy has no class {query!r} under {concept!r}; correct one."
            )
        if (
            predicted
            and not hierarchy.is_wnid(predicted)
            and (predicted not in tree.parent or predicted in tree.children)
        ):
            raise ValueError(f"{path}, line {number}: {predicted!r} is no class; give one, or leave the cell empty.")
        results.setdefault((concept, query), []).append(predicted)
    if not results:
        raise ValueError(f"{path} has no rows under its header: add one for each result.")
    return {task: sorted(results[task]) for task in sorted(results)}
