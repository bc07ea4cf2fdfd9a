"""Pictures in and out. Every image file enters through `open_image`; `sheet` lays results out for the eye."""

import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from nanovicis.folders import Files

Picture = str | Path | Image.Image
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"]
MAX_PIXELS = 120_000_000
warnings.filterwarnings("ignore", module="PIL")  # of broken EXIF data, and of sizes that we judge ourselves


def open_image(source: Picture, size: int = 1024) -> Image.Image:
    """A picture as a viewer shows it: upright, RGB, on white. `size` is the most detail that the caller needs."""
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image is not source:
            image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a fraction of its size
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError as error:
        raise ValueError(f"{source} has more than {MAX_PIXELS // 10**6} megapixels: scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"{source} is not a {', '.join(FORMATS)} image: save it as JPEG or PNG.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"Cannot read {source} ({cause}): check the path, or replace the file.") from error


def read_image(source: Picture, size: int) -> Tensor:
    """The central square, as uint8 (3, size, size)."""
    square = ImageOps.fit(open_image(source, size), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def read_images(sources: Iterable[Picture], size: int) -> Tensor:
    return torch.stack([read_image(source, size) for source in sources])


def read_readable(files: Files, rows: Sequence[int], size: int) -> tuple[Tensor, dict[int, str]]:
    """As `read_images`, but an unreadable file becomes a black picture and a complaint, by its place in `rows`."""
    images, complaints = torch.zeros(len(rows), 3, size, size, dtype=torch.uint8), {}

    def read(i: int) -> None:
        try:
            images[i] = read_image(files[rows[i]], size)
        except ValueError as error:
            complaints[i] = str(error)

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
        list(threads.map(read, range(len(rows))))
    return images, complaints


def to_pil(pictures: Tensor) -> list[Image.Image]:
    return [Image.fromarray(picture) for picture in pictures.permute(0, 2, 3, 1).cpu().numpy()]


def sheet(headings: Sequence[str], rows: Sequence[tuple[str, Sequence[Sequence[Image.Image]]]]) -> Image.Image:
    """Rows of pictures, each with a title on its left and one group of pictures under every heading."""
    font, side = ImageFont.load_default(16), rows[0][1][0][0].width
    side *= -(-72 // side)  # small pictures are enlarged by a whole factor
    edges = [16 + int(max(font.getlength(title) for title, _ in rows))]
    for i, heading in enumerate(headings):
        longest = max(len(groups[i]) for _, groups in rows)
        edges.append(edges[-1] + max(longest * (side + 4), int(font.getlength(heading))) + 16)
    canvas = Image.new("RGB", (edges[-1] - 12, 32 + len(rows) * (side + 4)), "white")
    pen = ImageDraw.Draw(canvas)
    for heading, left in zip(headings, edges, strict=False):
        pen.text((left, 5), heading, "black", font)
    for y, (title, groups) in enumerate(rows):
        top = 28 + y * (side + 4)
        pen.text((8, top + side // 2 - 10), title, "black", font)
        for group, left in zip(groups, edges, strict=False):
            for x, picture in enumerate(group):
                canvas.paste(picture.resize((side, side), Image.Resampling.NEAREST), (left + x * (side + 4), top))
    return canvas
