"""Write 14 species of LHI Animal Faces (Si and Zhu, 2012) as nested folders, with each species' faces aligned.

python toy/make_animals.py    # data/animals/{train,val}/cats/tiger/*.jpg, and so on

The photos come from the web and state no licence: use them for non-commercial research only.
"""

import io
import sys
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

if not __package__:  # as a script in the clone, Python looks only in toy/
    sys.path.insert(0, str(Path(__file__).parents[1]))
import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import torch
from torch import Tensor

from model import setting
from nanovicis.cli import from_flags, parse_flags, run_script
from nanovicis.datasets.folders import walk
from nanovicis.datasets.images import read_images, to_pil
from nanovicis.distributed import print0, progress
from nanovicis.download import download
from nanovicis.files import UserError, file_errors
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.networks.base import to_bytes
from nanovicis.networks.dinov2 import DINOv2
from nanovicis.networks.frozen import BATCH
from nanovicis.presets import PRESETS
from toy.align import congeal, faces_the_other_way, parts

URL = "https://vcla.stat.ucla.edu/people/zhangzhang-si/HiT/AnimalFace.zip"
FAMILIES = {
    "cats": ["cat", "lion", "tiger"],
    "dogs": ["dog", "wolf"],
    "bears": ["bear", "panda"],
    "birds": ["chicken", "duck", "eagle", "pigeon"],
    "hoofed": ["cow", "deer", "sheep"],
}
FOLDERS = {
    f"{name.title()}Head": f"{family}/{name}" for family in FAMILIES for name in FAMILIES[family]
}  # theirs: ours
SIDE = 140  # pixels; to DINOv2 that is 10 x 10 patches
HELD_OUT = 8  # one photo in so many


@dataclass(frozen=True)
class Options:
    source: Path | None = setting(None, "AnimalFace.zip, or the folder that it unpacks to; by default it is downloaded")
    out: Path = setting(Path("data/animals"), "folder to write into")
    encoder: str = setting(PRESETS["animals"].encoder, "the DINOv2 that aligns the faces (hub name or folder)")


def read_folder(root: Path, origin: object) -> dict[str, Tensor]:
    """The photos (N, 3, SIDE, SIDE) of each of our folders."""
    photos: dict[str, list[Tensor]] = {folder: [] for folder in FOLDERS}
    for path in progress([root / name for name in walk(root)], "reading"):
        try:
            if path.parent.name in FOLDERS:
                photos[path.parent.name] += read_images([path], SIDE)
        except UserError as error:
            print0(f"Going on without a photo. {error}")
    for folder, some in photos.items():
        if len(some) < 2 * HELD_OUT:
            raise UserError(f"{origin} has {len(some)} photos in {folder}, and should have about 100: get it again.")
    return {FOLDERS[folder]: torch.stack(some) for folder, some in photos.items()}


def read_source(source: Path | None) -> dict[str, Tensor]:
    if source and source.is_dir():
        return read_folder(source, source)
    with file_errors("read", source):
        contents = source.read_bytes() if source else download(URL, "get it in another way, and pass it as --source")
    origin = source or URL
    with TemporaryDirectory() as scratch, file_errors("unpack", origin):
        try:
            archive = zipfile.ZipFile(io.BytesIO(contents))
            wanted = [name for name in archive.namelist() if PurePosixPath(name).parent.name in FOLDERS]  # no people
            archive.extractall(scratch, wanted)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise UserError(f"{origin} is no zip file, or only a part of one ({error}): get it again.") from error
        if not wanted:
            raise UserError(f"{origin} has no folder such as Image/CatHead: give AnimalFace.zip as --source.")
        return read_folder(Path(scratch), origin)


def plan(out: Path, folder: str, count: int) -> list[tuple[Path, int, bool]]:
    """Each file to write, with the number of its photo and whether it is mirrored. A bird species faces one way."""
    files = []
    for number in range(count):
        split = "train" if (number + 1) % HELD_OUT else "val"
        path = out / split / folder / f"{folder.partition('/')[2]}-{number:03}.jpg"
        files.append((path, number, False))
        if split == "train" and not folder.startswith("birds"):
            files.append((path.with_stem(f"{path.stem}-mirrored"), number, True))
    return files


def aligned(photos: Tensor, encoder: DINOv2, in_profile: bool) -> Tensor:
    compute = pick_compute(Hardware("cpu"))

    def patch_tokens(photos: Tensor) -> Tensor:
        with compute.autocast(encoder.width):
            return torch.cat([encoder(some)[:, 1:].float() for some in photos.split(BATCH)])

    tokens = patch_tokens(photos)
    if in_profile:
        mirrored = patch_tokens(photos.flip(3))
        turn = faces_the_other_way(tokens, mirrored)
        photos[turn], tokens[turn] = photos[turn].flip(3), mirrored[turn]
    return to_bytes(congeal(photos / 255, parts(tokens)))


def main() -> None:
    options = from_flags(Options, parse_flags(__doc__, Options))
    photos, out = read_source(options.source), options.out
    plans = {folder: plan(out, folder, len(some)) for folder, some in photos.items()}
    paths = {path for files in plans.values() for path, _, _ in files}
    if others := sorted(path for path in out.rglob("[!.]*") if path.is_file() and path not in paths):
        raise UserError(f"{out} holds other files, such as {others[0]}: choose another --out.")

    encoder = DINOv2.load(options.encoder, SIDE)
    for folder in progress(photos, "aligning", unit="species"):
        photos[folder] = aligned(photos[folder], encoder, in_profile=folder.startswith("birds"))
    with file_errors("write in", out):
        for folder, files in plans.items():
            for path, number, is_mirrored in files:
                photo = photos[folder][number : number + 1]
                path.parent.mkdir(parents=True, exist_ok=True)
                to_pil(photo.flip(3) if is_mirrored else photo)[0].save(path, quality=95)
    print0(f"Wrote {len(paths)} pictures of {sum(map(len, photos.values()))} photos to {out}")


if __name__ == "__main__":
    run_script(main)
