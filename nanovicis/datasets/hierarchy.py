"""Concept trees that come from a JSON file: the paper's own for ImageNet, and a user's --hierarchy."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from nanovicis.datasets.concept_tree import Tree, composed, from_wordnet, imagenet_classes
from nanovicis.distributed import print0
from nanovicis.download import download
from nanovicis.files import UserError, atomic_write, file_errors

# The authors state no licence for their hierarchy, so each user gets it from them.
URL = "https://raw.githubusercontent.com/CompVis/set-learner/600893bf35677e31470d654175de3079824f15f7/vicis/extended_v1.json"
SHA256 = "1e5d78d9cfc0256acc495dc0b4ec237fb2965fefc56500ffbd9a2590b56f1e58"


def imagenet_tree(classes: Collection[str]) -> Tree:
    """The paper trains and scores on a tree that its authors made by hand. WordNet's serves any subset of classes."""
    if set(classes) != set(imagenet_classes().values()):
        print0(f"Taking WordNet's tree for these {len(classes)} classes: the paper's is for all 1,000.")
        return from_wordnet(classes)
    print0("Taking the paper's hierarchy for ImageNet's 1,000 classes; --hierarchy wordnet gives WordNet's tree.")
    return from_json(authors_file(), classes)


def authors_file() -> Path:
    """It is downloaded once, into the folder in which torch keeps its own downloads."""
    path = Path(torch.hub.get_dir(), "nanovicis", "extended_v1.json")
    with file_errors("read", path):
        if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
            return path
    way_on = "get that file in another way, and pass it as --hierarchy FILE"
    print0(f"Downloading it from github.com to {path}. This happens once.")
    contents = download(URL, way_on)
    if hashlib.sha256(contents).hexdigest() != SHA256:
        raise UserError(f"{URL} gave other bytes than the authors published: {way_on}.")
    with atomic_write(path) as file:
        file.write(contents)
    return path


def given_hierarchy(path: Path, classes: set[str], known: Tree, resumes: bool) -> Tree:
    """The tree of --hierarchy, over these classes and those of the model's `known` tree."""
    classes = classes.union(known.classes)
    tree = (from_wordnet(classes) if path == Path("wordnet") else from_json(path, classes)).restrict(classes)
    if resumes and tree.restrict(known.classes).children != known.children:
        raise UserError("--hierarchy differs from the resumed run's: leave it out, or use --init.")
    return known if resumes else tree


def class_id(name: str, known: Collection[str]) -> str:
    """A class may be given by its synset name (tench.n.01) in place of its wnid."""
    name = composed(name)
    return name if name in known else imagenet_classes().get(name, name)


def from_json(path: Path, classes: Collection[str] | None = None) -> Tree:
    """Read {concept: [children]}, alone or under "direct" as in the authors' file.

    Where the data's `classes` are given, each leaf must be one of them or a class of ImageNet.
    """

    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(composed(key), value) != value:
                raise ValueError(f"{key} is defined twice: join its two lists")
        return table

    with file_errors("read", path):
        contents = path.read_bytes()
    try:
        table = json.loads(contents, object_pairs_hook=no_repeats)
        if isinstance(table, dict) and isinstance(table.get("direct"), dict):
            table = table["direct"]
        if not isinstance(table, dict) or not table:
            raise ValueError('write it as {"concept": ["child", "child"], ...}')
        for concept, below in table.items():
            if not (isinstance(below, list) and below and all(isinstance(child, str) for child in below)):
                raise ValueError(f"{concept} needs a list of its children's names")
        known = {*table, *(classes or ())}
        tree = Tree({concept: [class_id(child, known) for child in below] for concept, below in table.items()})
        if classes is not None and (unknown := set(tree.classes) - {*classes, *imagenet_classes().values()}):
            raise ValueError(f"{min(unknown)} is no concept, no class of the data and no ImageNet class: correct it")
    except ValueError as error:
        raise UserError(f"Cannot use the hierarchy {path}: {error}.") from error
    return tree
