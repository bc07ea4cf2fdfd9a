"""Write Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) as nested folders, for preset `tiny`.

python toy/make_fashion.py    # data/fashion/{train,val}/shoes/sandal/*.png, and so on
"""

import argparse
import gzip
import hashlib
import socket
import sys
import tempfile
import zlib
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np
from PIL import Image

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


def read_file(name: str, source: Path | None) -> bytes:
    """One of the four published files, checked and unpacked."""
    origin = source.expanduser() / name if source else f"{URL}/{name}"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(origin if source else urlretrieve(str(origin), Path(scratch, name))[0])
            contents = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"cannot get {origin} ({error}): give --source a folder with the four .gz files.") from error
    if hashlib.md5(contents, usedforsecurity=False).hexdigest() != MD5[name]:
        raise OSError(f"{origin} is not the published file: get it again.")
    return contents


def read_split(prefix: str, source: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The pictures (N, 28, 28) and the labels of "train" or "t10k"."""
    pictures = np.frombuffer(read_file(f"{prefix}-images-idx3-ubyte.gz", source), np.uint8, offset=16)
    labels = np.frombuffer(read_file(f"{prefix}-labels-idx1-ubyte.gz", source), np.uint8, offset=8)
    return pictures.reshape(-1, 28, 28), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--source", type=Path, help="a folder that holds the four .gz files (default: download them, 30 MB)")
    add("--out", type=Path, default="data/fashion", help="folder to write into (default: %(default)s)")
    add("--train", type=int, default=1000, help="training photos a class, of 6,000 (default: %(default)s)")
    add("--val", type=int, default=100, help="test photos a class, of 1,000 (default: %(default)s)")
    args = parser.parse_args()
    out = args.out.expanduser()
    if min(args.train, args.val) < 1:
        parser.error("--train and --val must be at least 1")
    socket.setdefaulttimeout(60)
    try:
        photos = {}
        for split, prefix, count in ("train", "train", args.train), ("val", "t10k", args.val):
            pictures, labels = read_split(prefix, args.source)
            for label, folder in enumerate(FOLDERS):
                for number in np.flatnonzero(labels == label)[:count]:
                    photos[out / split / folder / f"{prefix}-{number:05}.png"] = pictures[number]
        if others := sorted(set(out.rglob("*.png")) - set(photos)):
            raise OSError(f"{out} holds other pictures, such as {others[0]}: choose another --out.")
        for path, picture in photos.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(path)
    except OSError as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {len(photos)} photos to {out}")


if __name__ == "__main__":
    main()
