"""Sec. 4.3, Tab. 4 and C: the query shows two objects, and the context says which one is meant.

python experiments/two_objects.py --ckpt runs/retrieval/ckpt.pt

The paper's outputs were sorted by people. Ours are model-labelled, by an ImageNet classifier.
"""

import sys
from collections import Counter
from pathlib import Path

import torch.nn.functional as F
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.study import Study, study_flags
from nanovicis.datasets import Source
from nanovicis.flags import at_least, made_of
from nanovicis.hierarchy import Tree, imagenet_classes, place
from nanovicis.images import Picture, read_images, to_pil
from nanovicis.judges import ImageNetJudge
from nanovicis.outputs import save_picture
from nanovicis.report import Report
from nanovicis.runtime import progress, run_script
from sample import Opening

OUT = "two_objects.png"
OUTCOMES = ["copied query", "wrong concept", "unrelated", "correct"]
COPY_DISTANCE = 0.1  # the cosine distance between features under which a result is a copy of the query


def side_by_side(pair: list[Picture], side: int = 128) -> Image.Image:
    """A square, so that the encoder's central crop keeps both."""
    canvas = Image.new("RGB", (2 * side, 2 * side), "grey")
    for i, picture in enumerate(to_pil(read_images(pair, side))):
        canvas.paste(picture, (i * side, side // 2))
    return canvas


def outcome(tree: Tree, found: str | None, distance: float, meant: str, other: str) -> str:
    """`found` is the result's place in the tree; `meant` and `other` are the instantiations of the two objects."""
    above = tree.path(found) if found else []
    if distance < COPY_DISTANCE:
        return "copied query"
    return "correct" if meant in above else "wrong concept" if other in above else "unrelated"


def main() -> None:
    parser = study_flags(__doc__, OUT)
    parser.add_argument("--concepts", nargs=2, default=["animal.n.01", "conveyance.n.03"], help="one for each object")
    parser.add_argument("--episodes", type=at_least(1), default=100, help="queries, half of them for each concept")
    parser.add_argument("--judge", default="base", help="the classifier: base, large, a hub name or a folder")
    args = parser.parse_args()
    study = Study(made_of(args, Opening), made_of(args, Source), args.out, OUT)
    if study.table or not set(study.tree.classes) <= set(imagenet_classes().values()):
        raise ValueError(f"The judge knows ImageNet's classes only, and {study.ckpt} has others: give another.")
    sampler, tree, rng = study.sampler, study.tree, study.rng
    judge = ImageNetJudge(args.judge, sampler.frozen)
    labels = study.images.files.labels()
    counts = {concept: Counter[str]() for concept in args.concepts}
    rows = []
    for episode in progress(range(args.episodes)):
        concepts = args.concepts[:: -1 if episode % 2 else 1]  # the first is meant
        context = study.context(concepts[0])
        objects = [rng.choice([row for row in study.below(concept) if row not in context]) for concept in concepts]
        query = side_by_side(study.paths(rng.sample(objects, 2)))
        feature = sampler.features([query])
        latents = sampler.latents(study.images.tokens([context]), feature, 1, None, rng.getrandbits(63))
        result = sampler.pictures(latents, [*context, *objects])
        distance = 1 - float(F.cosine_similarity(feature, sampler.features(result)))
        found = place(tree, judge(read_images(result, result[0].width))[0])
        values = [tree.instantiation(concept, labels[row]) for concept, row in zip(concepts, objects, strict=True)]
        verdict = outcome(tree, found, distance, *values)
        counts[concepts[0]][verdict] += 1
        rows.append((verdict, study.paths(context), query, result))
    save_picture(sampler.grid(rows[:10]), study.out)
    totals = {"all": sum(counts.values(), Counter[str]()), **counts}
    title = f"{args.episodes} {'retrieved photos' if sampler.gallery else 'samples'}, model-labelled by the classifier"
    study.finish(Report(title, {name: {key: row[key] for key in OUTCOMES} for name, row in totals.items()}))


if __name__ == "__main__":
    run_script(main)
