"""Draw the toy dataset: one object on black, in 5 shapes x 7 sizes x 9 positions x 10 colours.

python toy/make_shapes.py    # data/toy/<shape>-<size>-<position>-<colour>.png
"""

import argparse
import itertools
import sys
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CELL = 12  # pixels; a picture is 3 x 3 cells
SHAPES = ["circle", "square", "triangle", "cross", "ring"]
# fmt: off
COLOURS = {
    "red": (255, 40, 40), "orange": (255, 150, 0), "yellow": (255, 255, 40), "green": (30, 220, 30),
    "cyan": (40, 255, 255), "blue": (50, 90, 255), "purple": (160, 40, 230), "pink": (255, 130, 200),
    "white": (255, 255, 255), "teal": (0, 150, 140),
}
# fmt: on
ATTRIBUTES = {"shape": len(SHAPES), "size": 7, "position": 9, "colour": len(COLOURS)}
LABELS = list(itertools.product(*map(range, ATTRIBUTES.values())))  # (shape, size, position, colour)


def filename(shape: int, size: int, position: int, colour: int) -> str:
    return f"{SHAPES[shape]}-{size}-{position}-{list(COLOURS)[colour]}.png"


@cache
def stencil(shape: str, size: int) -> np.ndarray:
    """How much of each pixel of a cell the object covers. Drawn 8 times larger, for smooth edges."""
    image = Image.new("L", (8 * CELL, 8 * CELL))
    pen, middle, radius = ImageDraw.Draw(image), 4 * CELL, 2 * CELL * (1 + size / 6)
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
    return np.asarray(image.reduce(8)) / 255


def draw(shape: int, size: int, position: int, colour: int) -> np.ndarray:
    picture = np.zeros((3 * CELL, 3 * CELL, 3), np.uint8)
    top, left = CELL * (position // 3), CELL * (position % 3)
    painted = stencil(SHAPES[shape], size)[..., None] * list(COLOURS.values())[colour]
    picture[top : top + CELL, left : left + CELL] = painted.round()
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="data/toy", help="folder to draw into (default: %(default)s)")
    out = parser.parse_args().out
    try:
        out.mkdir(parents=True, exist_ok=True)
        for label in LABELS:
            Image.fromarray(draw(*label)).save(out / filename(*label))
    except OSError as error:
        sys.exit(f"Cannot write to {out} ({error.strerror}): choose another --out.")
    print(f"Drew {len(LABELS)} pictures in {out}")


if __name__ == "__main__":
    main()
