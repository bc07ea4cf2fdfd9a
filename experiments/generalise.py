"""Fig. 7: one query at two levels of the tree, a query outside the concept, and sketches as query and as context.

python experiments/generalise.py --ckpt runs/retrieval/ckpt.pt --sketches data/sketchy/sketch
"""

import sys
from collections import Counter
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, class_name, study_flags
from nanovicis.datasets import Source
from nanovicis.flags import made_of, path
from nanovicis.folders import list_images, subfolders
from nanovicis.hierarchy import Tree, place
from nanovicis.images import Picture, open_image
from nanovicis.outputs import save_picture
from nanovicis.runtime import run_script
from sample import Opening
from toy.make_shapes import ATTRIBUTES

OUT = "generalise.png"
Row = tuple[str, list[Picture], Picture]  # a title, a context and a query


def toy_rows(study: Study) -> list[Row]:
    if list(ATTRIBUTES)[:4] != ["shape", "size", "position", "colour"]:
        raise ValueError("These rows need a toy whose first attributes are shape, size, position and colour.")

    def outline(path: Picture) -> Image.Image:
        return open_image(path).convert("L").filter(ImageFilter.FIND_EDGES)

    query = study.images.files[study.rng.choice(study.values["size"]["6"])]
    shape, both, colour, position = (
        study.paths(study.context(c)) for c in ("shape", "shape+colour", "colour", "position")
    )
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


def sketches_by_child(tree: Tree, concept: str, sketches: dict[str, list[Picture]]) -> dict[str, list[Picture]]:
    """The sketches that show each child of a concept. WordNet places classes that the tree lacks."""
    found: dict[str, list[Picture]] = {}
    for label, paths in sketches.items():
        node = place(tree, label)
        if node and concept in tree.path(node)[:-1]:
            found.setdefault(tree.instantiation(concept, node), []).extend(paths)
    return found


def usual_concepts(tree: Tree, broad: str | None, narrow: str | None, outside: str | None) -> tuple[str, str, str]:
    """Those that are not given are the paper's if the tree has them, and else the first that fit."""

    def first(papers: str, fitting: list[str], flag: str) -> str:
        if not fitting:
            raise ValueError(
                f"No concept of the tree can serve as {flag}: choose others from {', '.join(tree.children)}."
            )
        return papers if papers in fitting else fitting[0]

    with_two_levels = [c for c in tree.children if set(tree.children[c]) & set(tree.children)]
    broad = broad or first("animal.n.01", sorted(with_two_levels, key=lambda c: len(tree.path(c))), "--broad")
    below = [concept for concept in tree.children if broad in tree.path(concept)[:-1]]
    narrow = narrow or first("dog.n.01", sorted(below, key=lambda c: len(tree.leaves[c])), "--narrow")
    outside = outside or first("feline.n.01", [n for n in tree.leaves if not tree.related(n, narrow)], "--outside")
    return broad, narrow, outside


def photo_rows(study: Study, broad: str, narrow: str, outside: str, sketch_folder: Path | None) -> list[Row]:
    query, outsider = (study.rng.choice(study.below(concept)) for concept in (narrow, outside))
    others = {label: rows[(rows != query) & (rows != outsider)] for label, rows in study.images.classes.items()}
    study.sets.classes = others  # so that no query shows in a context
    wide, close = (study.paths(study.context(concept)) for concept in (broad, narrow))
    picture, outsiders_picture = study.paths([query, outsider])
    rows: list[Row] = [(broad, wide, picture), (narrow, close, picture)]
    rows.append((f"{narrow}, query outside", close, outsiders_picture))
    if sketch_folder:
        sketches = {label: list(list_images(sketch_folder / label)) for label in subfolders(sketch_folder)}
        groups = list(sketches_by_child(study.tree, broad, sketches).values())
        if len(groups) < 2:
            raise ValueError(f"{sketch_folder} shows fewer than two kinds of {broad}: choose another --broad.")
        drawn = [study.rng.choice(groups[i % len(groups)]) for i in range(5)]
        every = [sketch for group in groups for sketch in group]
        sketch = study.rng.choice([sketch for sketch in every if sketch not in drawn] or every)
        rows += [("sketch as query", wide, sketch), ("sketches as context", drawn, picture), ("both", drawn, sketch)]
    return rows


def main() -> None:
    parser = study_flags(__doc__, OUT)
    add = parser.add_argument
    add("--broad", help="for a tree: a concept; by default animal.n.01, or the top")
    add("--narrow", help="a concept below it, which gives the query; by default dog.n.01, or the smallest")
    add(
        "--outside", help="a concept or class that gives a query outside the narrow one; by default feline.n.01, or any"
    )
    add("--sketches", type=path, help="a folder of <wnid>/ folders, for rows of sketches")
    args = parser.parse_args()
    study = Study(made_of(args, Opening), made_of(args, Source), args.out, OUT)
    if study.is_toy:
        episodes = toy_rows(study)
    elif study.table:
        raise ValueError(f"{study.ckpt} was trained on a table: give a checkpoint of the toy, or of a tree.")
    else:
        concepts = usual_concepts(study.tree, args.broad, args.narrow, args.outside)
        episodes = photo_rows(study, *concepts, args.sketches)
    sampler = study.sampler
    labels = study.images.files.labels()
    rows = []
    for title, context, query in episodes:
        rows.append((title, context, query, sampler.generate(context, query, seed=study.seed)))
        if not sampler.gallery:
            continue
        latents = sampler.latents(sampler.tokens(context), sampler.features([query]), 100, None, study.seed)
        found = sampler.gallery.nearest(latents, [sampler.gallery.copies([*context, query])] * 100)
        counts = Counter(class_name(labels[row]) for row in found)
        commonest = ", ".join(f"{name} {n}" for name, n in counts.most_common(6))
        print(f"{title}: 100 retrieved photos of {len(counts)} classes: {commonest}")
    save_picture(sampler.grid(rows), study.out)
    print(f"Wrote {study.out}")


if __name__ == "__main__":
    run_script(main)
