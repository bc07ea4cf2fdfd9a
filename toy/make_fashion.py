"""Write Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) as nested folders, for preset `tiny`.

python toy/make_fashion.py    # data/fashion/{train,val}/shoes/sandal/*.png, and so on
"""

import gzip
import hashlib
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # as a script in the clone, Python looks only in toy/
    sys.path.insert(0, str(Path(__file__).parents[1]))
import numpy as np
from PIL import Image

from model import setting
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.download import download
from nanovicis.files import UserError, file_errors

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MD5 = {  # of the unpacked files, since Debian packs them anew
    "train-images-idx3-ubyte.gz": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "train-labels-idx1-ubyte.gz": "9018921c3c673c538a1fc5bad174d6f9",
    "t10k-images-idx3-ubyte.gz": "8181f5470baa50b63fa0f6fddb340f0a",
    "t10k-labels-idx1-ubyte.gz": "15d484375f8d13e6eb1aabb0c3f46965",
}
FOLDERS = [  # by label
    "clothes/tops/t-shirt",
    "clothes/trouser",
    "clothes/tops/pullover",
    "clothes/dress",
    "clothes/tops/coat",
    "shoes/sandal",
    "clothes/tops/shirt",
    "shoes/sneaker",
    "bag",
    "shoes/boot",
]


@dataclass(frozen=True)
class Options:
    source: Path | None = setting(None, "a folder that holds the four .gz files; by default they are downloaded, 30 MB")
    out: Path = setting(Path("data/fashion"), "folder to write into")
    train: int = setting(1000, "training photos a class, of 6,000", least=1)
    val: int = setting(100, "test photos a class, of 1,000", least=1)


def read_file(name: str, source: Path | None) -> bytes:
    """One of the four published files, checked and unpacked."""
    origin = source / name if source else f"{URL}/{name}"
    way_on = "give --source a folder with the four .gz files"
    try:
        contents = gzip.decompress(Path(origin).read_bytes() if source else download(str(origin), way_on))
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {origin} ({error}): {way_on}.") from error
    if hashlib.md5(contents, usedforsecurity=False).hexdigest() != MD5[name]:
        raise UserError(f"{origin} is not the published file: get it again.")
    return contents


def read_split(prefix: str, source: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The pictures (N, 28, 28) and the labels of "train" or "t10k"."""
    pictures = np.frombuffer(read_file(f"{prefix}-images-idx3-ubyte.gz", source), np.uint8, offset=16)
    labels = np.frombuffer(read_file(f"{prefix}-labels-idx1-ubyte.gz", source), np.uint8, offset=8)
    return pictures.reshape(-1, 28, 28), labels


def main() -> None:
    options = from_flags(Options, parse_flags(__doc__, Options))
    out, photos = options.out, {}
    for split, prefix, count in ("train", "train", options.train), ("val", "t10k", options.val):
        pictures, labels = read_split(prefix, options.source)
        for label, folder in enumerate(FOLDERS):
            for number in np.flatnonzero(labels == label)[:count]:
                photos[out / split / folder / f"{prefix}-{number:05}.png"] = pictures[number]
    if others := sorted(set(out.rglob("*.png")) - set(photos)):
        raise UserError(f"{out} holds other pictures, such as {others[0]}: choose another --out.")
    with file_errors("write in", out):
        for path, picture in photos.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(path)
    print(f"Wrote {len(photos)} photos to {out}")


if __name__ == "__main__":
    run_script(main)
