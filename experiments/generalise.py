"""Fig. 7: one query at two levels of the tree, a query outside the concept, and sketches as query and as context.

python experiments/generalise.py --ckpt runs/retrieval/ckpt.pt --sketches data/sketchy/sketch
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFilter

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, run
from model import setting
from nanovicis.datasets.concept_tree import Tree, imagenet_classes
from nanovicis.datasets.folders import walk
from nanovicis.datasets.images import Picture, open_image
from nanovicis.extras.hierarchies import place
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError

Row = tuple[str, Sequence[Picture], Picture]  # a title, a context and a query


@dataclass(frozen=True)
class Options(StudyOptions):
    broad: str = setting("", "for a tree: a concept; by default animal.n.01, or the top")
    narrow: str = setting("", "a concept below it, which gives the query; by default dog.n.01, or the smallest")
    outside: str = setting("", "a concept or class for a query outside the narrow one; by default feline.n.01, or any")
    sketches: Path | None = setting(None, "a folder of <wnid>/ folders, for rows of sketches")


def toy_rows(study: Study) -> list[Row]:
    def outline(path: Picture) -> Image.Image:
        return open_image(path).convert("L").filter(ImageFilter.FIND_EDGES)

    concepts = "shape", "shape+colour", "colour", "position"
    shape, both, colour, position = (study.paths(study.context(concept)) for concept in concepts)
    query = study.images.files[study.rng.choice(study.images.rows)]
    diamond = Image.new("RGB", (36, 36))
    ImageDraw.Draw(diamond).regular_polygon((18, 18, 6), 4, rotation=45, fill=(170, 255, 60))
    return [
        ("broad: shape", shape, query),
        ("narrow: shape + colour", both, query),
        ("unseen shape", shape, diamond),
        ("unseen colour", colour, diamond),
        ("outline as query: position", position, outline(query)),
        ("outlines as context: position", list(map(outline, position)), query),
    ]


def sketches_by_child(tree: Tree, concept: str, folder: Path) -> dict[str, list[Path]]:
    """The sketches that show each child of a concept. WordNet places classes that the tree lacks."""
    found: dict[str, list[Path]] = {}
    for path in walk(folder):
        label, _, name = path.partition("/")
        if name and (node := place(tree, label)) and concept in tree.path(node)[:-1]:
            found.setdefault(tree.instantiation(concept, node), []).append(folder / path)
    return found


def usual_concepts(tree: Tree, options: Options) -> tuple[str, str, str]:
    """Those that are not given are the paper's if the tree has them, and else the first that fit."""

    def first(papers: str, fitting: list[str], flag: str) -> str:
        if not fitting:
            raise UserError(f"No concept can serve as {flag}: choose others from {', '.join(tree.children)}.")
        return papers if papers in fitting else fitting[0]

    broad = options.broad or first("animal.n.01", sorted(tree.children, key=tree.path), "--broad")
    below = [concept for concept in tree.children if broad in tree.path(concept)[:-1]]
    narrow = options.narrow or first("dog.n.01", sorted(below, key=lambda c: len(tree.leaves[c])), "--narrow")
    unrelated = [node for node in tree.leaves if not tree.related(node, narrow)]
    return broad, narrow, options.outside or first("feline.n.01", unrelated, "--outside")


def photo_rows(study: Study, options: Options) -> list[Row]:
    broad, narrow, outside = usual_concepts(study.tree, options)
    query, outsider = (study.rng.choice(study.below(concept)) for concept in (narrow, outside))
    others = {label: rows[(rows != query) & (rows != outsider)] for label, rows in study.images.classes.items()}
    study.episodes.classes = others  # so that no query shows in a context
    wide, close = (study.paths(study.context(concept)) for concept in (broad, narrow))
    picture, outsiders_picture = study.paths([query, outsider])
    rows: list[Row] = [(broad, wide, picture), (narrow, close, picture)]
    rows.append((f"{narrow}, query outside", close, outsiders_picture))
    if options.sketches:
        groups = list(sketches_by_child(study.tree, broad, options.sketches).values())
        if len(groups) < 2:
            raise UserError(f"{options.sketches} shows fewer than two kinds of {broad}: choose another --broad.")
        drawn = [study.rng.choice(groups[i % len(groups)]) for i in range(5)]
        sketch = study.rng.choice([path for path in groups[-1] if path not in drawn] or groups[-1])
        rows += [("sketch as query", wide, sketch), ("sketches as context", drawn, picture), ("both", drawn, sketch)]
    return rows


def main(options: Options) -> None:
    study = Study(options, "generalise.png")
    if study.is_toy:
        episodes = toy_rows(study)
    elif study.table:
        raise UserError(f"{options.ckpt} was trained on a table: give a checkpoint of the toy, or of a tree.")
    else:
        episodes = photo_rows(study, options)
    sampler = study.sampler
    words = {wnid: name.partition(".")[0] for name, wnid in imagenet_classes().items()}
    rows = []
    for title, context, query in episodes:
        rows.append((title, context, query, sampler.generate(context, query, seed=options.seed)))
        if not isinstance(gallery := sampler.decoder, Gallery):
            continue
        prompt = sampler.prompt(context, query)
        latents = torch.cat(list(sampler.latents([prompt], 100, seed=options.seed)))
        found = gallery.find(latents, prompt, [gallery.copies([*context, query])])
        counts = Counter(words.get(label, label) for label in study.images.files.labels()[found])
        commonest = ", ".join(f"{name} {n}" for name, n in counts.most_common(6))
        print(f"{title}: 100 retrieved photos of {len(counts)} classes: {commonest}")
    study.finish(None, sampler.grid(rows))


if __name__ == "__main__":
    run(main, Options, __doc__)
