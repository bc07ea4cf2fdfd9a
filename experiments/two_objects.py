"""Sec. 4.3, Tab. 4 and C: the query shows two objects, and the context says which one is meant.

python experiments/two_objects.py --ckpt runs/retrieval/ckpt.pt

The paper's outputs were sorted by people. Ours are model-labelled, by an ImageNet classifier.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from experiments.study import Study, StudyOptions, averaged, run
from model import setting
from nanovicis.datasets.concept_tree import Tree, imagenet_classes
from nanovicis.datasets.images import Picture, read_images, to_pil
from nanovicis.decoder import Prompt
from nanovicis.distributed import progress
from nanovicis.evaluation.judges import imagenet_judge
from nanovicis.evaluation.report import Report, Scores
from nanovicis.extras.hierarchies import place
from nanovicis.files import UserError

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


@dataclass(frozen=True)
class Options(StudyOptions):
    concepts: Sequence[str] = setting(("animal.n.01", "vehicle.n.01"), "two concepts, one for each object")
    episodes: int = setting(100, "queries, half of them for each concept", least=2)
    judge: str = setting("base", "the classifier: base, large, a hub name or a folder")


def main(options: Options) -> None:
    if len(options.concepts) != 2:
        raise UserError("A query shows two objects: give two --concepts.")
    study = Study(options, "two_objects.png")
    if study.table or not set(study.tree.classes) <= set(imagenet_classes().values()):
        raise UserError(f"The judge knows ImageNet's classes only, and {options.ckpt} has others: give another.")
    sampler, tree, rng = study.sampler, study.tree, study.rng
    judge = imagenet_judge(options.judge, sampler.frozen)
    labels = study.images.files.labels()
    counts: dict[str, Scores] = {name: dict.fromkeys(OUTCOMES, 0) for name in ("all", *options.concepts)}
    rows = []
    for episode in progress(range(options.episodes), "episodes"):
        concepts = options.concepts[:: -1 if episode % 2 else 1]  # the first is meant
        context = study.context(concepts[0])
        objects = [rng.choice([row for row in study.below(concept) if row not in context]) for concept in concepts]
        query = side_by_side(study.paths(rng.sample(objects, 2)))
        feature = sampler.features([query])
        prompts = [Prompt(study.images.tokens([context]), feature)]
        latents = sampler.latents(prompts, 1, seed=rng.getrandbits(63))
        result = list(sampler.decoder.pictures(latents, prompts, study.paths([*context, *objects])))
        distance = 1 - float(F.cosine_similarity(feature, sampler.features(result)))
        found = place(tree, str(judge.label(read_images(result, result[0].width))[0]))
        values = [tree.instantiation(concept, labels[row]) for concept, row in zip(concepts, objects, strict=True)]
        verdict = outcome(tree, found, distance, *values)
        for name in "all", concepts[0]:
            counts[name][verdict] += 1
        rows.append((verdict, study.paths(context), query, result))
    for kind, key in ("correct", "accuracy"), ("wrong concept", "other_object"):
        counts["all"] |= averaged(key, [100 * (verdict == kind) for verdict, *_ in rows])
    study.finish(Report(f"{options.episodes} results, model-labelled", counts), sampler.grid(rows[:10]))


if __name__ == "__main__":
    run(main, Options, __doc__)
