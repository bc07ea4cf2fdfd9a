"""Propose a concept tree for a flat folder of classes, by how alike their photos look to the encoder.

python experiments/group_classes.py --data my_photos --out tree.json
python train.py --dataset folder --data my_photos --hierarchy tree.json

Open the tree first: rename its groups, and move any class that you would sort otherwise.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from nanovicis.cache import Cache
from nanovicis.datasets import Photos, Source
from nanovicis.flags import at_least, flags, made_of, path
from nanovicis.frozen import Frozen, Images
from nanovicis.hierarchy import TOP
from nanovicis.machine import Hardware, pick_compute
from nanovicis.outputs import whole_file
from nanovicis.presets import PRESETS
from nanovicis.runtime import run_script
from nanovicis.splits import Seen


def cluster(means: Tensor, count: int) -> list[list[int]]:
    """Ward's rule: join the two groups whose union adds the least variance, until `count` are left."""
    groups = [[i] for i in range(len(means))]
    centres = means.clone()
    while len(groups) > count:
        sizes = torch.tensor([len(group) for group in groups])
        costs = torch.cdist(centres, centres) ** 2 / (1 / sizes + 1 / sizes[:, None])
        first, second = sorted(divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(groups)))
        groups[first] += groups.pop(second)
        centres[first] = means[groups[first]].mean(0)
        centres = torch.cat([centres[:second], centres[second + 1 :]])
    return groups


def main() -> None:
    parser = flags(__doc__, Hardware)
    add = parser.add_argument
    add("--data", type=path, required=True, help="a folder of class folders")
    add("--out", type=path, default="tree.json", help="the file to write")
    add("--groups", type=at_least(2), help="how many groups (default: the root of the number of classes)")
    add("--encoder", default=PRESETS["retrieval"].encoder, help="a DINOv2; preset `retrieval` reuses its features")
    args = parser.parse_args()
    if args.out.exists():
        raise ValueError(f"{args.out} exists: choose another --out.")
    hardware = made_of(args, Hardware)
    cache = Cache(hardware.cache)
    files = Photos(Source(data=args.data), cache, Seen(), {}).training()
    count = args.groups or max(2, round(len(files.classes) ** 0.5))
    if len(files.classes) <= count:
        raise ValueError(f"{args.data} has {len(files.classes)} class(es), too few for {count} groups: add classes.")
    config = replace(PRESETS["retrieval"], encoder=args.encoder, latent_channels=1)
    images = Images(files, Frozen(config, pick_compute(hardware)), cache)
    means = F.normalize(torch.stack([images.features(rows).mean(0) for rows in images.classes.values()]), dim=1)

    classes = list(images.classes)
    tree: dict[str, list[str]] = {TOP: []}
    for number, group in enumerate(cluster(means, count), 1):
        members = sorted(classes[i] for i in group)
        name = f"(group {number})" if len(members) > 1 else members[0]
        tree[TOP].append(name)
        tree |= {name: members} if len(members) > 1 else {}
    with whole_file(args.out) as file:
        file.write(json.dumps(tree, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    print(f"Wrote {args.out}, with {len(classes)} classes in {count} groups. Look it over, and pass it as --hierarchy.")


if __name__ == "__main__":
    run_script(main)
