"""Concepts for photos that have no labels: k-means sorts their features into classes, and those into groups.

A group is named by its way down from the top, so (group 2.3) lies in (group 2).
"""

import csv
import io
import random
import shlex
from collections.abc import Sequence
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nanovicis.datasets.concept_tree import TOP, Tree, from_paths
from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.folders import Files
from nanovicis.datasets.images import read_images, save_picture, sheet, to_pil
from nanovicis.files import write_json, write_output

FEWEST_PHOTOS = 30  # that train; a folder of 40 has them
MOST_CLASSES = 300
SAMPLE = 150  # k-means sees at most so many photos a centre; with √N centres, its cost is at most linear in N
BRANCHES = 5  # of a usual group, as a usual set has five pictures
SHOWN = 6  # photos in a row of a sheet

Address = tuple[int, ...]  # (2, 3) is the third child of the second group


def group_name(address: Address) -> str:
    return f"(group {'.'.join(map(str, address))})"


def has_groups(tree: Tree) -> bool:
    return any(concept.startswith("(group ") for concept in tree.children)


def is_unsorted(files: Files) -> bool:
    """Two classes can make only one concept, so their photos are clustered as those of a flat folder are."""
    return len(files.classes) < 3


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).min(1).indices


def k_means(points: Tensor, count: int, fewest: int = 1) -> Tensor:
    """Up to `count` centres, each of `fewest` points or more. They start far apart (k-means++)."""
    generator = torch.Generator().manual_seed(0)
    lengths = points.square().sum(1)
    chosen, gaps = [0], torch.full_like(lengths, torch.inf)
    while len(chosen) < count:
        gaps = gaps.minimum(lengths - 2 * (points @ points[chosen[-1]]) + lengths[chosen[-1]]).clamp(min=1e-9)
        chosen.append(int(torch.multinomial(gaps, 1, generator=generator)))
    centres = points[chosen]
    for _ in range(30):
        members = nearest(points, centres)
        sizes = members.bincount(minlength=len(centres))
        sums, is_kept = torch.zeros_like(centres).index_add(0, members, points), sizes >= fewest
        centres = sums[is_kept] / sizes[is_kept, None]
    return centres


def ward(points: Tensor, count: int) -> list[list[int]]:
    """Ward's rule: join the two groups whose union adds the least variance, until `count` are left."""
    groups = {i: [i] for i in range(len(points))}
    sizes = torch.ones(len(points))
    costs = torch.cdist(points, points).square().fill_diagonal_(torch.inf)
    while len(groups) > count:
        a, b = sorted(divmod(int(costs.argmin()), len(points)))
        joined = (sizes + sizes[a]) * costs[a] + (sizes + sizes[b]) * costs[b] - sizes * costs[a, b]  # Lance-Williams
        sizes[a] += sizes[b]
        costs[a] = costs[:, a] = joined / (sizes + sizes[a])
        costs[b] = costs[:, b] = torch.inf
        groups[a] += groups.pop(b)
    return list(groups.values())


def addresses(points: Tensor) -> list[Address]:
    """Each point's place in a tree. There are always groups, since one concept would leave a set nothing to say."""
    groups = ward(points, max(2, round(len(points) / BRANCHES)))
    means = torch.stack([points[group].mean(0) for group in groups])
    are_many = len(groups) > 1.5 * BRANCHES  # too many for one concept, so they are grouped in turn
    above = addresses(means) if are_many else [(i + 1,) for i in range(len(groups))]
    found = {point: (*above[i], n) for i, group in enumerate(groups) for n, point in enumerate(group, 1)}
    return [found[point] for point in range(len(points))]


def unit_features(images: Images, rows: np.ndarray) -> Tensor:
    """Of the encoder's last layer, which knows kinds best."""
    return F.normalize(images.features(rows)[:, -images.frozen.encoder.width :], dim=1)


def propose_tree(images: Images) -> tuple[Tree, dict[str, Tensor]]:
    """A tree over the subfolders; or, for unsorted photos, over their clusters, and then with each one's centre."""
    if unsorted := is_unsorted(images.files):
        count = min(MOST_CLASSES, round(len(images.rows) ** 0.5))
        sample = np.random.default_rng(0).permutation(images.rows)[: SAMPLE * count]
        points = k_means(unit_features(images, sample), count, fewest=3)
    else:
        points = torch.stack([unit_features(images, rows).mean(0) for rows in images.classes.values()])
    places = addresses(F.normalize(points, dim=1))
    classes = list(map(group_name, places)) if unsorted else list(images.classes)
    groups = ([group_name(place[:depth]) for depth in range(1, len(place))] for place in places)
    tree = from_paths([TOP, *path, leaf] for path, leaf in zip(groups, classes, strict=True)).restrict(classes)
    return tree, (dict(zip(classes, points, strict=True)) if unsorted else {})


def sort_by_centres(images: Images, centres: dict[str, Tensor]) -> Files:
    """Each photo gets the class of its nearest centre."""
    points = torch.stack(list(centres.values()))
    parts = np.array_split(images.rows, 1 + len(images.rows) // 10_000)
    members = torch.cat([nearest(unit_features(images, rows), points) for rows in parts]).numpy()
    return images.files.only({name: images.rows[members == i] for i, name in enumerate(centres)})


def write_groups(tree: Tree, splits: Sequence[Files], folder: Path) -> None:
    """The tree, a CSV of each photo's group, and for each concept a sheet with a row for each of its children.

    sets.txt gives the first photo of each row, as a set.
    """
    write_json(folder / "tree.json", tree.children, "run")
    photos = {leaf: [x.path(row) for x in splits for row in x.classes.get(leaf, ())] for leaf in tree.classes}
    for paths in photos.values():
        random.Random(0).shuffle(paths)  # the first by name may all be of one day
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["file", "group"])
    for leaf, paths in photos.items():  # a spreadsheet could take a bare name for a formula, but not a whole path
        group = leaf if leaf.startswith("(group ") else tree.parent[leaf]
        writer.writerows([path.absolute(), group] for path in paths)
    write_output(folder / "photos.csv", text.getvalue().encode("utf-8-sig", "backslashreplace"), "run")

    @cache
    def small(path: Path) -> Image.Image:
        return to_pil(read_images([path], 96))[0]

    def below(node: str) -> list[Path]:
        in_turn = chain.from_iterable(zip_longest(*(photos[leaf] for leaf in tree.leaves[node])))
        return list(filter(None, in_turn))

    sets = ""
    for concept, children in tree.children.items():
        shown = {child: paths for child in children if (paths := below(child))}
        rows = [(f"{child}: {len(paths)}", [list(map(small, paths[:SHOWN]))]) for child, paths in shown.items()]
        name = concept.strip("()").replace(" ", "-") + ".png"
        save_picture(sheet([f"{concept}: a set takes one photo from each row"], rows), folder / name, "run")
        sets += f"{name}: --context {shlex.join(str(paths[0].absolute()) for paths in shown.values())}\n"
    write_output(folder / "sets.txt", sets.encode(errors="surrogateescape"), "run")
