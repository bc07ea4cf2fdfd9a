"""Pictures in and out. Every image file enters through `open_image`; `sheet` lays results out for the eye."""

import io
import math
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from nanovicis.files import UserError, write_output

Picture = str | Path | Image.Image
GridRow = tuple[str, Sequence[Picture], Picture, Sequence[Picture]]  # a title, a context, a query, and results
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"]
with suppress(ImportError):  # the toy runs without it
    from pillow_heif import register_heif_opener

    register_heif_opener()
    FORMATS.append("HEIF")
SUFFIXES = {"", *(suffix for suffix, name in Image.registered_extensions().items() if name in [*FORMATS, "MPO"])}
TURN = Image.Transpose
UPRIGHT = {  # by EXIF orientation
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_270,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_90,
}
BICUBIC = Image.Resampling.BICUBIC
SRGB = ImageCms.createProfile("sRGB")
MAX_PIXELS = 120_000_000  # that are decoded
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow opens up to twice as many, and so a phone's JPEG of 200 megapixels
HDR = 16, 18  # the transfer curves PQ and HLG, by their numbers in ITU-T H.273
LARGE, SHRUNK = 2_000_000, 512  # a picture of more pixels than the first gets a shorter side of the second
GREY, COLOUR = 10, 3  # cells along a side of a thumbnail
CELLS = GREY**2 + 2 * COLOUR**2
warnings.filterwarnings("ignore", module="PIL")  # of broken EXIF data, and of sizes that we judge ourselves


def upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the other tags back, and fails on any that a camera mistyped."""
    try:
        return image.transpose(UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, SyntaxError, TypeError, ValueError, struct.error):  # no turn, or no readable EXIF
        return image


def eight_bits(image: Image.Image) -> Image.Image:
    """Scale deeper pixels, which `convert` would clip."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "I" or not ((values >= 0) & (values <= 1)).all():
            raise ValueError("its 32-bit pixels do not say which value is white; save it with 8 or 16 bits")
        return Image.fromarray((255 * values).round().astype(np.uint8))
    return image


def shrunk_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, SHRUNK / min(image.size))
    return round(scale * image.width), round(scale * image.height)


def shrunk(image: Image.Image) -> Image.Image:
    if image.mode in ("1", "P", "PA") or "transparency" in image.info:  # indices and colour keys cannot be averaged
        image = image.convert("RGBA")
    return image.resize(shrunk_size(image), BICUBIC, reducing_gap=2)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers, too, pass over a profile that is broken or does not fit
            return ImageCms.profileToProfile(colours, io.BytesIO(profile), SRGB, outputMode="RGB") or colours
    return colours.convert("RGB")


@contextmanager
def explained(source: object) -> Iterator[None]:
    """Whatever keeps a picture from being read becomes a sentence that names it."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UserError(f"{source} has more than {MAX_PIXELS // 10**6} megapixels: scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{source} is not a {', '.join(FORMATS)} image: save it as JPEG or PNG.") from error
    except MemoryError:
        raise
    except Exception as error:  # each decoder fails in its own ways
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {source} ({cause}): check the path, or replace the file.") from error


def image_bytes(path: Path) -> bytes:
    """A file's contents, once its header has shown that it is an image and not, say, a video."""
    with explained(path), open(path, "rb") as file:
        Image.open(file, formats=FORMATS)
        file.seek(0)
        return file.read()


def is_large(path: Path) -> bool:
    """By its header."""
    with explained(path), Image.open(path, formats=FORMATS) as image:
        return image.width * image.height > LARGE


def open_image(source: Picture, contents: bytes | None = None, is_whole: bool = False) -> Image.Image:
    """A picture as a viewer shows it: upright, in sRGB, on white, and shrunk if it is large, unless it `is_whole`.

    `contents` are the bytes of its file, if those have been read.
    """
    if not isinstance(source, Picture):
        raise TypeError(f"A picture is a path or a PIL image, not a {type(source).__name__}: try Image.fromarray.")
    with explained(source):
        if isinstance(source, Image.Image):
            image = source
        else:
            image = Image.open(Path(source).expanduser() if contents is None else io.BytesIO(contents), formats=FORMATS)
        if image.info.get("nclx_profile", {}).get("transfer_characteristics") in HDR:
            raise ValueError("it is an HDR picture, whose colours would come out pale; export it as a plain JPEG")
        must_shrink = image.width * image.height > (MAX_PIXELS if is_whole else LARGE)
        if must_shrink and image is not source:  # a JPEG then decodes at a fraction of its size, and of the time
            image.draft(None, shrunk_size(image))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        profile = image.info.get("icc_profile")
        image = eight_bits(upright(image))
        image = shrunk(image) if must_shrink else image
        picture = in_srgb(image, profile)
        if image.has_transparency_data:
            picture = Image.composite(picture, Image.new("RGB", image.size, "white"), image.convert("RGBA"))
        picture.info = {}  # or opening it again would turn it again
        return picture


def square(picture: Image.Image, size: int, resample: Image.Resampling = BICUBIC) -> Tensor:
    """The central square of an opened picture, as uint8 (3, size, size)."""
    return torch.from_numpy(np.array(ImageOps.fit(picture, (size, size), resample))).permute(2, 0, 1)


def read_images(sources: Iterable[Picture], size: int, resample: Image.Resampling = BICUBIC) -> Tensor:
    return torch.stack([square(open_image(source), size, resample) for source in sources])


def thumbnail(picture: Image.Image) -> np.ndarray:
    """uint8 (CELLS,). No picture's is all zeros, so that can stand for an unknown one."""
    grey = picture.convert("L").resize((GREY, GREY), Image.Resampling.BILINEAR)
    colour = picture.resize((COLOUR, COLOUR), Image.Resampling.BILINEAR).convert("YCbCr")
    return np.concatenate([np.asarray(grey).ravel(), np.asarray(colour)[..., 1:].ravel()])


def to_pil(pictures: Tensor) -> list[Image.Image]:
    return [Image.fromarray(picture) for picture in pictures.permute(0, 2, 3, 1).cpu().numpy()]


def encoded(picture: Image.Image, file_format: str, **options: object) -> bytes:
    picture.save(contents := io.BytesIO(), file_format, **options)
    return contents.getvalue()


def save_picture(picture: Image.Image, path: Path, kind: str = "figure") -> None:
    write_output(path, encoded(picture, "PNG"), kind)


def drawable(text: str) -> str:
    """Pillow's own font draws most other letters as boxes."""
    return text.encode("ascii", "backslashreplace").decode()


def sheet(headings: Sequence[str], rows: Sequence[tuple[str, Sequence[Sequence[Image.Image]]]]) -> Image.Image:
    """Rows of pictures, each with a title on its left and one group of pictures under every heading."""
    font = ImageFont.load_default(16)
    headings = list(map(drawable, headings))
    rows = [(drawable(title), groups) for title, groups in rows]
    side = rows[0][1][0][0].width
    side *= math.ceil(72 / side)  # small pictures are enlarged by a whole factor
    edges = [16 + int(max(font.getlength(line) for title, _ in rows for line in title.split("\n")))]
    for i, heading in enumerate(headings):
        longest = max(len(groups[i]) for _, groups in rows)
        edges.append(edges[-1] + max(longest * (side + 4), int(font.getlength(heading))) + 16)
    canvas = Image.new("RGB", (edges[-1] - 12, 32 + len(rows) * (side + 4)), "white")
    pen = ImageDraw.Draw(canvas)
    for heading, left in zip(headings, edges, strict=False):
        pen.text((left, 5), heading, "black", font)
    for y, (title, groups) in enumerate(rows):
        top = 28 + y * (side + 4)
        pen.text((8, top + side // 2), title, "black", font, anchor="lm")
        for group, left in zip(groups, edges, strict=False):
            for x, picture in enumerate(group):
                canvas.paste(picture.resize((side, side), Image.Resampling.NEAREST), (left + x * (side + 4), top))
    return canvas


def grid(rows: Sequence[GridRow], heading: str, size: int) -> Image.Image:
    def show(*groups: Sequence[Picture]) -> list[list[Image.Image]]:
        return [to_pil(read_images(group, size)) if group else [] for group in groups]

    shown = [(title, show(context, [query], results)) for title, context, query, results in rows]
    return sheet(["context", "query", heading], shown)
