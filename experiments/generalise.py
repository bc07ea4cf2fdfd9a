"""Fig. 7: one query at two levels of the tree, a query outside the concept, and sketches as query and as context.

python experiments/generalise.py --ckpt runs/retrieval/ckpt.pt --sketches data/sketchy/sketch
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, class_name, study_flags
from nanovicis.folders import list_images, subfolders
from nanovicis.hierarchy import Tree, place
from nanovicis.images import Picture, open_image
from nanovicis.outputs import save_picture
from nanovicis.runtime import run
from toy.make_shapes import ATTRIBUTES

Row = tuple[str, list[Picture], Picture]  # a title, a context and a query


def toy_rows(study: Study) -> list[Row]:
    assert study.toy
    if list(ATTRIBUTES)[:4] != ["shape", "size", "position", "colour"]:
        raise ValueError("These rows need a toy whose first attributes are shape, size, position and colour.")

    def outline(path: Picture) -> Image.Image:
        return open_image(path).convert("L").filter(ImageFilter.FIND_EDGES)

    query = study.images.files[study.rng.choice(study.values["size"]["6"])]
    shape, both, colour, position = (
        list[Picture](study.paths(study.toy.context(study.rng, concept, 5))) for concept in [(0,), (0, 3), (3,), (2,)]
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


def sketches_by_child(tree: Tree, concept: str, sketches: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The sketches that show each child of a concept. WordNet places classes that the tree lacks."""
    found: dict[str, list[Path]] = {}
    for label, paths in sketches.items():
        node = place(tree, label)
        if node and concept in tree.path(node)[:-1]:
            found.setdefault(tree.instantiation(concept, node), []).extend(paths)
    return found


def photo_rows(study: Study, args: argparse.Namespace) -> list[Row]:
    broad, narrow = (list[Picture](study.paths(study.context(concept))) for concept in (args.broad, args.narrow))
    query = study.images.files[study.rng.choice(study.below(args.narrow))]
    outsider = study.images.files[study.rng.choice(study.below(args.outside))]
    rows: list[Row] = [(args.broad, broad, query), (args.narrow, narrow, query)]
    rows.append((f"{args.narrow}, query outside", narrow, outsider))
    if args.sketches:
        sketches = {label: list(list_images(args.sketches / label)) for label in subfolders(args.sketches)}
        groups = list(sketches_by_child(study.tree, args.broad, sketches).values())
        if len(groups) < 2:
            raise ValueError(f"{args.sketches} shows fewer than two kinds of {args.broad}: choose another --broad.")
        drawn: list[Picture] = [study.rng.choice(groups[i % len(groups)]) for i in range(5)]
        sketch = study.rng.choice(study.rng.choice(groups))
        rows += [("sketch as query", broad, sketch), ("sketches as context", drawn, query), ("both", drawn, sketch)]
    return rows


def main() -> None:
    parser = study_flags(__doc__, "generalise.png")
    parser.add_argument("--broad", default="animal.n.01", help="for photos: a concept")
    parser.add_argument("--narrow", default="dog.n.01", help="a concept below it, which gives the query")
    parser.add_argument("--outside", default="feline.n.01", help="a concept that gives a query outside the narrow one")
    parser.add_argument("--sketches", type=Path, help="a folder of <wnid>/ folders (default: no rows of sketches)")
    args = parser.parse_args()
    study, rows = Study(args), []
    sampler, labels = study.sampler, study.images.files.labels()
    for title, context, query in toy_rows(study) if study.toy else photo_rows(study, args):
        rows.append((title, context, query, sampler.generate(context, query, seed=args.seed)))
        if not sampler.gallery:
            continue
        latents = sampler.latents(sampler.tokens(context), sampler.features([query]), 100, None, args.seed)
        found = sampler.gallery.nearest(latents, [sampler.gallery.copies([*context, query])] * 100)
        counts = Counter(class_name(labels[row]) for row in found)
        commonest = ", ".join(f"{name} {n}" for name, n in counts.most_common(6))
        print(f"{title}: 100 retrieved photos of {len(counts)} classes: {commonest}")
    save_picture(sampler.grid(rows), study.out)
    print(f"Wrote {study.out}")


if __name__ == "__main__":
    run(main)
