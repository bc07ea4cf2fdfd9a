"""Time the data path of preset L at ImageNet's size, on links to a few full-size JPEGs. Linux only.

python experiments/bench_data.py --photos DIR --folder scratch --files 1280000

The first call builds scratch/train/<wnid>/ and a cache of zeros in scratch/cache; later calls time a warm start.
"""

import argparse
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Batches, Frozen, Images, TreeEpisodes
from model import PRESETS
from nanovicis import hierarchy
from nanovicis.cache import cached
from nanovicis.flags import HelpFormatter, at_least
from nanovicis.folders import list_images
from nanovicis.runtime import progress, run

CONFIG, SETS, STEPS = PRESETS["L"], 5, 100  # one GPU's share of a step, and half the number of batches that are timed


def zeros(shape: tuple[int, ...], rows: range) -> tuple[torch.Tensor, dict[int, str]]:
    return torch.zeros(len(rows), *shape), {}


def build(photos: Path, folder: Path, files: int, frozen: Frozen) -> None:
    originals = [path for path in list_images(photos) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not originals:
        raise ValueError(f"{photos} holds no JPEG: give a folder of full-size photos.")
    for i, wnid in enumerate(progress(hierarchy.imagenet_classes().values(), desc="linking")):
        (here := folder / "train" / wnid).mkdir(parents=True)
        first = shutil.copy(originals[i % len(originals)], here / f"{wnid}_0.JPEG")
        for n in range(1, files // 1000):
            os.link(first, here / f"{wnid}_{n}.JPEG")

    index = list_images(folder, "train", nested=False, hold_out=False)
    for network, shape in (frozen.encoder, (CONFIG.feature_dim,)), (frozen.autoencoder, CONFIG.latent_shape):
        cached(index.shards, folder / "cache", network, partial(zeros, shape))


def resident_mb() -> float:
    """This process's own memory, without the mapped files that the system may drop at any time."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(folder: Path, frozen: Frozen) -> dict[str, float]:
    before, start = resident_mb(), time.perf_counter()
    files = list_images(folder, "train", nested=False, hold_out=False)
    tree = hierarchy.from_wordnet(files.classes).restrict(files.classes)
    images = Images(files, frozen, folder / "cache")
    latents = frozen.latents(images, folder / "cache")
    batches = Batches(CONFIG, TreeEpisodes(tree, images.classes), images, latents, SETS)
    batches.batch(0, list(range(SETS)))
    ready, memory = time.perf_counter(), []
    for step in range(1, 2 * STEPS + 1):
        batches.batch(step, list(range(SETS)))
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
    frozen = Frozen(CONFIG, torch.device("cpu"))
    if not args.folder.exists():
        build(args.photos, args.folder, args.files, frozen)
        print(f"Built {args.folder}: run this again to time it.")
        return
    for name, value in measure(args.folder, frozen).items():
        print(f"{name:36}{value:12.3f}")


if __name__ == "__main__":
    run(main)
