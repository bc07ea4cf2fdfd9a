"""Trees beyond the paper's path: a fine-tune's, one over another dataset's classes, and folders that are splits."""

from collections import defaultdict
from collections.abc import Collection
from itertools import combinations

from nanovicis.datasets.concept_tree import (
    TOP,
    Tree,
    from_folders,
    from_paths,
    from_wordnet,
    imagenet_classes,
    is_wnid,
    lineage,
)
from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.datasets.folders import ANY_FOLDERS, SPLIT, splits_of
from nanovicis.datasets.listing import Classes, Files
from nanovicis.distributed import on_rank0
from nanovicis.files import UserError


def is_own_tree(dataset: str, tree: Tree) -> bool:
    """Whether a run's files gave it this tree, and not a --hierarchy. All of ImageNet no longer gives WordNet's."""
    if set(tree.classes) == set(imagenet_classes().values()):
        return False
    own = on_rank0(lambda: (from_wordnet if dataset == "imagenet" else from_folders)(tree.classes))
    return own.restrict(tree.classes).children == tree.children


def place(tree: Tree, wnid: str) -> str | None:
    """The lowest node of the tree that is, or in WordNet lies above, a class from elsewhere."""
    if wnid in tree.leaves:
        return wnid
    names = (name for synset in lineage(wnid)[::-1] for name in (f"n{synset.offset():08}", synset.name()))
    return next((name for name in names if name in tree.leaves), None)


def grafted(tree: Tree, classes: Classes) -> tuple[Tree, Classes]:
    """The tree over other classes, and each leaf's rows. WordNet can place those that it lacks (ImageNet-21k)."""
    paths = {}
    for label in classes:
        node = place(tree, label) if is_wnid(label) else label
        if node in tree.leaves:
            paths[label] = tree.path(node) if node == label else [*tree.path(node), label]
    # A class of the tree may now have new kinds below it; its own images then move down beside them.
    parents = {path[-2] for path in paths.values()}
    for label in parents & set(paths):
        paths[label].append(f"{label} itself")
    return from_paths(paths.values()), {path[-1]: classes[label] for label, path in paths.items()}


def like_splits(classes: Collection[str], has_splits: bool) -> list[str]:
    """Folders that by their shape may be splits, or views of the same photos, and no kinds of thing.

    Either two siblings hold mostly the same subfolders; or, at the top of a folder that has no splits, one is sorted
    into classes and the others are unsorted heaps, or one has a split's name. A heap called train may hold trains.
    """
    tree = from_folders(classes)
    choices: dict[str, set[str]] = defaultdict(set)  # folder -> the names between which one chooses below it
    for folder, children in tree.children.items():
        for above in tree.path(folder) if len(children) > 1 else ():
            choices[above] |= {child.rpartition("/")[2].casefold() for child in children}
    for children in tree.children.values():
        for one, other in combinations([child for child in children if choices[child]], 2):
            if 2 * len(choices[one] & choices[other]) > min(len(choices[one]), len(choices[other])):
                return [one, other]
    top = tree.children[TOP]
    while len(top) == 1 and top[0] in tree.children:  # a wrapper
        top = tree.children[top[0]]
    ordered = [folder for folder in top if choices[folder]]
    matches = {folder: SPLIT.fullmatch(folder.rpartition("/")[2]) for folder in top}
    named = [folder for folder, match in matches.items() if match and (choices[folder] or match[2].lower() != "train")]
    if has_splits or not ordered or not (named or len(ordered) == 1):
        return []
    first = (named or ordered)[0]
    return [first, next(folder for folder in top if folder != first)]


def refuse_splits(files: Files) -> None:
    """Folders that may be splits must not become concepts."""
    classes = [label for label in files.classes if label]
    if classes and (folders := like_splits(classes, bool(splits_of(files)))):
        raise UserError(
            f"In {files.root}, {folders[0]} and {folders[1]} may be splits: if they are kinds of thing, add --as-tree; "
            f"if not, give --data one tree of photos, or two that are nested alike as train/ and val/. "
            f"Or {ANY_FOLDERS}."
        )


def refuse_training_photos(files: Files, seen: TrainedOn) -> None:
    """The authors' file does not say which photos it learned from, so any train/ may hold some."""
    if not len(seen.digests) and splits_of(files):
        raise UserError(f"The model may have been trained on {files.root}: add the val folder beside its train.")
