"""Propose a concept tree for a flat folder of classes, by how alike their photos look to the encoder.

python experiments/group_classes.py --data my_photos --out tree.json
python train.py --dataset folder --data my_photos --hierarchy tree.json

Open the tree first: rename its groups, and move any class that you would sort otherwise.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from data import Source, open_dataset, training_files
from experiments.study import run
from model import setting
from nanovicis.datasets.concept_tree import TOP, Tree
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.files import UserError, refuse_overwriting, write_output
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.networks.frozen import Frozen
from nanovicis.presets import PRESETS


def cluster(means: Tensor, count: int) -> list[list[int]]:
    """Ward's rule: join the two groups whose union adds the least variance, until `count` are left."""
    groups = [[i] for i in range(len(means))]
    while len(groups) > count:
        centres = torch.stack([means[group].mean(0) for group in groups])
        sizes = torch.tensor([len(group) for group in groups])
        costs = torch.cdist(centres, centres) ** 2 / (1 / sizes + 1 / sizes[:, None])
        first, second = sorted(divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(groups)))
        groups[first] += groups.pop(second)
    return groups


@dataclass(frozen=True)
class Options(Hardware):
    data: Path = setting(None, "a folder of class folders")
    out: Path = setting(Path("tree.json"), "the file to write")
    groups: int | None = setting(None, "how many groups; by default the root of the number of classes", least=2)
    encoder: str = setting(PRESETS["retrieval"].encoder, "a DINOv2; preset `retrieval` reuses its features")


def main(options: Options) -> None:
    refuse_overwriting(options.out, "figure")
    cache = Cache(options.cache)
    files = training_files(open_dataset(Source("folder", options.data), cache))
    count = options.groups or max(2, round(len(files.classes) ** 0.5))
    if len(files.classes) <= count:
        raise UserError(f"{options.data} has {len(files.classes)} class(es), too few for {count} groups: add some.")
    config = replace(PRESETS["retrieval"], encoder=options.encoder, latent_channels=1)
    images = Images(files, Frozen(config, pick_compute(options)), cache)
    means = F.normalize(torch.stack([images.features(rows).mean(0) for rows in images.classes.values()]), dim=1)

    classes = list(images.classes)
    groups = {f"(group {n})": sorted(classes[i] for i in group) for n, group in enumerate(cluster(means, count), 1)}
    tree = Tree({TOP: list(groups)} | groups).restrict(classes).children  # a lone class needs no group
    text = json.dumps(tree, indent=2, ensure_ascii=False)
    write_output(options.out, text.encode(errors="backslashreplace"), "figure")
    print(f"Wrote {options.out}, with {len(classes)} classes in {count} groups. Check it, and pass it as --hierarchy.")


if __name__ == "__main__":
    run(main, Options, __doc__)
