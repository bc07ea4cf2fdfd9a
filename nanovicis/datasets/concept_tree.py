"""Concept trees. Inner nodes are concepts, their children are the concept's instantiations, and leaves are classes.

A tree comes from nested folders, from WordNet, or from a file (hierarchy.py).
"""

import re
import textwrap
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from nanovicis.files import UserError

TOP = "(top)"  # the concept of a data folder itself


def composed(name: str) -> str:
    """One spelling for accents, which macOS and a text editor may encode differently."""
    return unicodedata.normalize("NFC", name)


class Tree:
    def __init__(self, children: dict[str, list[str]]):
        self.children = {composed(c): sorted(set(map(composed, children[c]))) for c in sorted(children, key=composed)}
        self.parent: dict[str, str] = {}
        for concept, below in self.children.items():
            for child in below:
                if self.parent.setdefault(child, concept) != concept:
                    raise ValueError(f"{child} is under both {self.parent[child]} and {concept}: keep one")
        self.roots = [concept for concept in self.children if concept not in self.parent]
        self.classes = sorted(node for node in self.parent if node not in self.children)
        self.leaves: dict[str, list[str]] = {}  # node -> the classes at or below it
        for concept in self.children:
            self.path(concept)  # refuses a cycle, even one with no class below it
        for leaf in self.classes:
            for node in self.path(leaf):
                self.leaves.setdefault(node, []).append(leaf)

    def path(self, node: str) -> list[str]:
        """From the root down to `node`."""
        nodes = [node]
        while (above := self.parent.get(nodes[0])) is not None:
            if above in nodes:
                raise ValueError(f"{above} is its own ancestor: break the cycle")
            nodes.insert(0, above)
        return nodes

    def instantiation(self, concept: str, leaf: str) -> str:
        """The value that a class gives a concept: the concept's child on the way down to the class."""
        path = self.path(leaf)
        return path[path.index(concept) + 1]

    def related(self, one: str, other: str) -> bool:
        """Whether one lies above the other, or is it."""
        return one in self.path(other) or other in self.path(one)

    def outline(self) -> str:
        """The concepts nearest the top, for the eye."""
        tops = sorted(self.children, key=lambda concept: len(self.path(concept)))[:6]
        lines = [f"  {top}: {textwrap.shorten(', '.join(self.children[top]), 100)}" for top in tops]
        return "\n".join([f"{len(self.children)} concepts over {len(self.classes)} classes:", *lines])

    def restrict(self, classes: Collection[str]) -> "Tree":
        """Keep these classes only. A concept left with one child says nothing, so the child takes its place."""
        classes = set(classes)
        kept: dict[str, list[str]] = {}

        def survivors(node: str) -> list[str]:
            if node not in self.children:
                return [node] if node in classes else []
            below = [survivor for child in self.children[node] for survivor in survivors(child)]
            if len(below) < 2:
                return below
            kept[node] = below
            return [node]

        for root in self.roots:
            survivors(root)
        return Tree(kept)

    def without(self, node: str) -> "Tree":
        """Less the classes below a node, if it has that."""
        return self.restrict(set(self.classes) - set(self.leaves[node])) if node in self.leaves else self


def from_paths(paths: Iterable[list[str]]) -> Tree:
    children: dict[str, list[str]] = {}
    for path in paths:
        for concept, child in pairwise(path):
            children.setdefault(concept, []).append(child)
    return Tree(children)


def from_folders(classes: Collection[str]) -> Tree:
    """Classes are paths such as animal/dog/pug, and every folder above one is a concept."""
    parts = [name.split("/") for name in classes]
    return from_paths([TOP, *("/".join(path[: i + 1]) for i in range(len(path)))] for path in parts)


@cache
def imagenet_classes() -> dict[str, str]:
    """Synset name -> wnid for ImageNet-1k, in the order of a classifier's outputs."""
    lines = Path(__file__).with_name("imagenet_classes.txt").read_text("ascii").splitlines()
    return {name: wnid for wnid, name in map(str.split, lines)}


def is_wnid(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


@cache
def wordnet() -> Any:
    import nltk  # slow to import, and only ImageNet needs it
    from nltk.corpus import wordnet as corpus

    def loads() -> bool:
        with suppress(LookupError, PermissionError):
            corpus.ensure_loaded()
            return True
        return False

    if loads() or (nltk.download("wordnet", quiet=True) and loads()):
        return corpus
    raise UserError(
        "nltk cannot download WordNet, or refuses your copy because others can write to it: point NLTK_DATA at a "
        "private copy, set NLTK_ALLOW_PROXIED_URLOPEN=1 behind a proxy that you trust, or pass --hierarchy FILE."
    )


@cache
def lineage(wnid: str) -> list[Any]:
    """A class's synsets from WordNet's root down. WordNet is no tree: we follow the deepest of several parents."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nltk warns of an unknown id, and returns None
        synset = wordnet().synset_from_pos_and_offset("n", int(wnid[1:])) if is_wnid(wnid) else None
    if synset is None:
        raise UserError(
            f"The folder {wnid} is no WordNet id: ImageNet needs a folder such as n01440764 for each class "
            "(docs/data.md), and --dataset photos needs no labels."
        )
    path = [synset]
    while parents := path[0].hypernyms() + path[0].instance_hypernyms():
        path.insert(0, min(parents, key=lambda parent: (-parent.max_depth(), parent.offset())))
    return path


def from_wordnet(classes: Collection[str]) -> Tree:
    return from_paths([*(synset.name() for synset in lineage(wnid)), wnid] for wnid in classes)


Task = tuple[str, str]  # a concept, and the class of the query


def tasks(tree: Tree, top: str | None = None) -> list[Task]:
    """Every class under `top`, with every concept from `top` down to it. A `top` that is a class has its parent."""
    if top and top in tree.classes:
        return [(tree.parent[top], top)]
    concepts = [concept for concept in tree.children if top is None or top in tree.path(concept)]
    return [(concept, leaf) for concept in concepts for leaf in tree.leaves[concept]]
