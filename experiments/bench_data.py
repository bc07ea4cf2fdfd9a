"""Time the data path of preset L at ImageNet's size, on links to a few full-size JPEGs. Linux only.

python experiments/bench_data.py --photos DIR --folder scratch --files 1280000

The first call builds scratch/{train,val}/<wnid>/ and a made-up cache in scratch/cache; later calls time a warm start.
--cold writes distinct copies in place of links, and times their reading into an empty cache. The networks give zeros
at once, and so take no time.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Batches, make_episodes
from experiments.timing import random_frozen
from nanovicis import hierarchy
from nanovicis.cache import LOOK, PACK, Cache
from nanovicis.datasets import ImageNet, Source
from nanovicis.flags import at_least, flags, path
from nanovicis.folders import list_images
from nanovicis.frozen import Frozen, Images
from nanovicis.looks import CELLS
from nanovicis.machine import Compute
from nanovicis.presets import PRESETS
from nanovicis.runtime import progress, run_script
from nanovicis.splits import Seen

CONFIG = PRESETS["L"]
SETS = 5  # one GPU's share of a step
STEPS = 100  # half the number of batches that are timed


class Instant(Frozen):
    def __init__(self) -> None:
        torch.manual_seed(0)
        vars(self).update(vars(random_frozen(CONFIG, Compute(torch.device("cpu")))))
        self.encoder.published_digest = self.autoencoder.published_digest = "none"

    def encoded(self, pictures: Tensor) -> Tensor:
        return torch.zeros(len(pictures), 1, CONFIG.feature_dim)

    def latents(self, pictures: Tensor) -> Tensor:
        return torch.zeros(len(pictures), *CONFIG.latent_shape)


def imagenet(folder: Path, cache: Path) -> ImageNet:
    return ImageNet(Source(data=folder), Cache(cache), Seen(), {})


def lay_out(photos: Path, folder: Path, count: int, linked: bool) -> None:
    files = list_images(photos)
    originals = [file for file in map(files.path, range(len(files))) if file.suffix.lower() in (".jpg", ".jpeg")]
    if not originals:
        raise ValueError(f"{photos} holds no JPEG: give a folder of photos.")
    for i, wnid in enumerate(progress(hierarchy.imagenet_classes().values(), desc="laying out")):
        contents = originals[i % len(originals)].read_bytes()
        for split, number in ("train", count // 1000), ("val", max(2, count // 25_600)):
            (here := folder / split / wnid).mkdir(parents=True)
            for n in range(number):
                if linked and n:
                    os.link(here / f"{wnid}_0.JPEG", here / f"{wnid}_{n}.JPEG")
                else:  # the cache decodes the same bytes only once
                    (here / f"{wnid}_{n}.JPEG").write_bytes(contents + f"{split} {wnid} {n}".encode())


def make_up_cache(folder: Path, frozen: Frozen) -> None:
    """Links share their bytes, so each gets a made-up digest and look, as if it were another photo."""
    dataset = imagenet(folder, folder / "cache")
    rng = np.random.default_rng(0)
    stamps = np.concatenate([files.stamps for files in map(dataset.listed, ("train", "val")) if files])
    for some in progress(np.array_split(stamps, 1 + len(stamps) // PACK), desc="making up a cache"):
        digests = rng.integers(1, 2**62, len(some))
        looks = np.zeros(len(some), LOOK)
        looks["cells"] = (rng.normal(115, 30, (len(some), 1)) + rng.normal(0, 35, (len(some), CELLS))).clip(1, 255)
        dataset.cache.digests.add(some, digests)
        dataset.cache.looks.table.add(digests, looks[:, None].view(np.uint8))
        for output in frozen.cached(dataset.cache, latents=True):
            output.table.add(digests, np.zeros(len(some), output.table.record["values"]))


def resident_mb() -> float:
    """This process's own memory, without the mapped files that the system may drop at any time."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cold_start(photos: Path, folder: Path, count: int, frozen: Frozen) -> dict[str, float]:
    lay_out(photos, folder, count, linked=False)
    opened = Counter[bool]()
    sys.addaudithook(lambda event, about: opened.update([event == "open" and str(about[0]).endswith(".JPEG")]))
    start = time.perf_counter()
    dataset = imagenet(folder, folder / "cache")
    files = dataset.read("train", frozen.cached(dataset.cache, latents=True))
    return {"files": len(files), "seconds": time.perf_counter() - start, "reads a photo": opened[True] / len(files)}


def warm_start(folder: Path, frozen: Frozen) -> dict[str, float]:
    """The steps of prepare.py."""
    before = resident_mb()
    start = time.perf_counter()
    dataset = imagenet(folder, folder / "cache")
    for split in "train", "val":
        dataset.read(split, frozen.cached(dataset.cache, latents=True))
    images = Images(dataset.trainable(dataset.training()), frozen, dataset.cache, latents=True)
    serving = dataset.serving(dataset.seen.adding(images.files), dataset.concepts(images.files).children)
    Images(serving.held_out(), frozen, dataset.cache, latents=True)
    batches = Batches(replace(CONFIG, sets=SETS), make_episodes(serving, images.files), images)
    batches[0]
    ready = time.perf_counter()
    memory = []
    for step in range(1, 2 * STEPS + 1):
        batches[step]
        memory.append(resident_mb() - before)
    return {
        "files": len(images.rows),
        "seconds to the first batch": ready - start,
        "seconds a batch, one worker": (time.perf_counter() - ready) / (2 * STEPS),
        f"MB added, after {STEPS} batches": memory[STEPS - 1],
        f"MB added, after {2 * STEPS} batches": memory[-1],
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument(
        "--photos", type=path, required=True, help="a folder of JPEGs; full-size ones for a true time a batch"
    )
    parser.add_argument("--folder", type=path, required=True, help="where to build; it takes 11 kB a file")
    parser.add_argument("--files", type=at_least(3000), default=1_280_000, help="training files, over 1,000 classes")
    parser.add_argument("--cold", action="store_true", help="time a start with no cache")
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a loader's worker
    frozen = Instant()
    if args.cold:
        args.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            figures = cold_start(args.photos, Path(scratch), args.files, frozen)
    elif (args.folder / "train").exists():
        figures = warm_start(args.folder, frozen)
    else:
        lay_out(args.photos, args.folder, args.files, linked=True)
        make_up_cache(args.folder, frozen)
        print(f"Built {args.folder}: run this again to time it.")
        return
    for name, value in figures.items():
        print(f"{name:36}{value:12.3f}")


if __name__ == "__main__":
    run_script(main)
