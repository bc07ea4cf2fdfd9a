"""Draw the toy dataset: one object, in every combination of the values in ATTRIBUTES.

python toy/make_shapes.py    # data/toy/<shape>-<size>-<position>-<colour>.png

ATTRIBUTES and `draw` define the toy. Its episodes, held-out pictures, judge and score follow from them.
"""

import argparse
import itertools
import sys
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

CELL = 12  # pixels; a picture is 3 x 3 cells
# fmt: off
COLOURS = {
    "red": (255, 40, 40), "orange": (255, 150, 0), "yellow": (255, 255, 40), "green": (30, 220, 30),
    "cyan": (40, 255, 255), "blue": (50, 90, 255), "purple": (160, 40, 230), "pink": (255, 130, 200),
    "white": (255, 255, 255), "teal": (0, 150, 140),
}
# fmt: on
ATTRIBUTES: dict[str, list[Any]] = {
    "shape": ["circle", "square", "triangle", "cross", "ring"],
    "size": list(range(7)),
    "position": list(range(9)),
    "colour": list(COLOURS),
}


def draw(shape: str, size: int, position: int, colour: str) -> Image.Image:
    """It takes one value of each attribute, by the attribute's name."""
    picture = Image.new("RGB", (3 * CELL, 3 * CELL), "black")
    row, column = divmod(position, 3)
    picture.paste(COLOURS[colour], (CELL * column, CELL * row), stencil(shape, size))
    return picture


@cache
def stencil(shape: str, size: int) -> Image.Image:
    """How much of each pixel of a cell the object covers. Drawn 8 times larger, for smooth edges."""
    image = Image.new("L", (8 * CELL, 8 * CELL))
    pen = ImageDraw.Draw(image)
    middle = 4 * CELL
    radius = 2 * CELL * (1 + size / 6)
    low, high = middle - radius, middle + radius - 1
    if shape == "square":
        pen.rectangle((low, low, high, high), 255)
    elif shape == "triangle":
        pen.polygon([(low, high), (high, high), (middle, low)], 255)
    elif shape == "cross":
        pen.rectangle((low, middle - radius / 3, high, middle + radius / 3 - 1), 255)
        pen.rectangle((middle - radius / 3, low, middle + radius / 3 - 1, high), 255)
    else:
        pen.ellipse((low, low, high, high), 255 if shape == "circle" else 0, 255, round(0.4 * radius))
    return image.reduce(8)


Label = tuple[int, ...]  # for each attribute, the index of a value
LABELS: list[Label] = list(itertools.product(*(range(len(values)) for values in ATTRIBUTES.values())))


def values_of(label: Label) -> dict[str, Any]:
    return {name: values[index] for (name, values), index in zip(ATTRIBUTES.items(), label, strict=True)}


def filename(label: Label) -> str:
    return "-".join(map(str, values_of(label).values())) + ".png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="data/toy", help="folder to draw into (default: %(default)s)")
    out = parser.parse_args().out.expanduser()
    if len(ATTRIBUTES) < 2 or min(map(len, ATTRIBUTES.values())) < 2 or len(LABELS) < 30:
        sys.exit("Error: the toy needs two or more ATTRIBUTES, with two or more values each and 30 pictures in all.")
    pictures = {filename(label): draw(**values_of(label)) for label in LABELS}
    names: dict[bytes, str] = {}
    for name, picture in pictures.items():
        if (twin := names.setdefault(picture.tobytes(), name)) != name:
            sys.exit(f"Error: {twin} and {name} look the same: let `draw` show every value of every attribute.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, picture in pictures.items():
            picture.save(out / name)
    except OSError as error:
        sys.exit(f"Error: cannot write to {out} ({error.strerror}): choose another --out.")
    print(f"Drew {len(pictures)} pictures in {out}")


if __name__ == "__main__":
    main()
