"""Time the data path of preset L at ImageNet's size, on links to a few full-size JPEGs. Linux only.

python experiments/bench_data.py --photos DIR --folder scratch --files 1280000

The first call builds scratch/train/<wnid>/ and a cache of zeros in scratch/cache; later calls time a warm start.
"""

import argparse
import os
import shutil
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Batches, Frozen, Images, TreeEpisodes
from model import PRESETS
from nanovicis import hierarchy
from nanovicis.cache import encoded, identified
from nanovicis.flags import HelpFormatter, at_least
from nanovicis.folders import Files, list_images, list_split
from nanovicis.runtime import progress, run
from nanovicis.splits import training

CONFIG, SETS, STEPS = PRESETS["L"], 5, 100  # one GPU's share of a step, and half the number of batches that are timed


def zeros(shape: tuple[int, ...], pictures: torch.Tensor) -> torch.Tensor:
    return torch.zeros(len(pictures), *shape)


def listed(folder: Path) -> Files:
    """Links share their bytes, and so their digests. Their rows stand in, so that every shard is another."""
    files = list_split(folder, "train", nested=False)
    assert files
    identified(files, folder / "cache").digests = np.arange(1, len(files) + 1)
    return files


def build(photos: Path, folder: Path, files: int, frozen: Frozen) -> None:
    originals = [path for path in list_images(photos) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not originals:
        raise ValueError(f"{photos} holds no JPEG: give a folder of full-size photos.")
    for i, wnid in enumerate(progress(hierarchy.imagenet_classes().values(), desc="linking")):
        (here := folder / "train" / wnid).mkdir(parents=True)
        first = shutil.copy(originals[i % len(originals)], here / f"{wnid}_0.JPEG")
        for n in range(1, files // 1000):
            os.link(first, here / f"{wnid}_{n}.JPEG")

    index, shapes = listed(folder), [(1, CONFIG.feature_dim), CONFIG.latent_shape]
    with mock.patch("nanovicis.cache.read_readable", lambda _, rows, size: (torch.zeros(len(rows)), {})):
        for network, shape in zip((frozen.encoder, frozen.autoencoder), shapes, strict=True):
            encoded(index, folder / "cache", network, partial(zeros, shape), shape)


def resident_mb() -> float:
    """This process's own memory, without the mapped files that the system may drop at any time."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(folder: Path, frozen: Frozen) -> dict[str, float]:
    before, start = resident_mb(), time.perf_counter()
    files = training(listed(folder), {}, folder, hold_out=False)
    tree = hierarchy.from_wordnet(files.classes).restrict(files.classes)
    images = Images(files, frozen, folder / "cache")
    batches = Batches(replace(CONFIG, sets=SETS), TreeEpisodes(tree, images.classes), images)
    batches[0]
    ready, memory = time.perf_counter(), []
    for step in range(1, 2 * STEPS + 1):
        batches[step]
        memory.append(resident_mb() - before)
    return {
        "files": len(files),
        "seconds to the first batch": ready - start,
        "seconds a batch, one worker": (time.perf_counter() - ready) / (2 * STEPS),
        f"MB added, after {STEPS} batches": memory[STEPS - 1],
        f"MB added, after {2 * STEPS} batches": memory[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of full-size JPEGs")
    parser.add_argument("--folder", type=Path, required=True, help="where to build; it takes 10 kB a file")
    parser.add_argument("--files", type=at_least(3000), default=1_280_000, help="files, over 1,000 classes")
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a loader's worker
    frozen = Frozen(CONFIG, torch.device("cpu"), {})
    if not args.folder.exists():
        build(args.photos, args.folder, args.files, frozen)
        print(f"Built {args.folder}: run this again to time it.")
        return
    for name, value in measure(args.folder, frozen).items():
        print(f"{name:36}{value:12.3f}")


if __name__ == "__main__":
    run(main)
