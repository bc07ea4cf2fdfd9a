"""The cache never serves another photo's row, or a damaged one."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import write_photos
from PIL import Image

from data import Frozen, Images
from model import PRESETS
from nanovicis import cache
from nanovicis.cache import identified
from nanovicis.folders import list_images


@pytest.fixture
def features(home):
    """A function that gives the cached features of a folder, and how many images it had to encode."""
    write_photos(Path("photos"), suffix="bmp")

    def compute(folder="photos", size=28):
        config = replace(PRESETS["retrieval"], encoder=str(home / "dino"), encoder_size=size, latent_channels=8)
        frozen, counts = Frozen(config, torch.device("cpu"), {}), []
        frozen.encoder.vit.register_forward_hook(lambda _, __, tokens: counts.append(len(tokens)))
        images = Images(identified(list_images(Path(folder)), "cache"), frozen, "cache")
        return images.features(images.rows), sum(counts)

    return compute


def test_it_is_reused_resumed_and_never_stale(features):
    first, count = features()
    assert count == 30 and features()[1] == 0
    assert features(shutil.copytree("photos", "moved"))[1] == 0
    next(Path("cache").glob("DINOv2*/*.rows")).unlink()
    again, count = features()
    assert count == 6 and again.equal(first)
    path = Path("photos/animal/cat/0.bmp")
    old = path.stat()
    path.write_bytes(Path("photos/vehicle/bus/0.bmp").read_bytes())
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    changed, count = features()
    assert count == 6 and changed[0].equal(first[18])
    assert features(size=42)[1] == 30


def test_folders_whose_files_have_the_same_names_sizes_and_times_keep_their_own_rows(features, monkeypatch):
    monkeypatch.setattr("nanovicis.folders.identity", lambda _: (1, 2, 3))
    assert len(features()[0].unique(dim=0)) == 30


def test_a_warm_start_reads_no_photo(features, monkeypatch):
    first = features()[0]
    monkeypatch.setattr(
        Path, "read_bytes", lambda path, read=Path.read_bytes: read(path) if path.suffix != ".bmp" else 1 / 0
    )
    assert features()[0].equal(first)


@pytest.mark.parametrize(("owner", "name"), [(Path, "read_bytes"), (Image, "open")])
def test_a_passing_read_error_is_not_kept(features, monkeypatch, owner, name):
    def flaky(path, read=getattr(owner, name), **options):  # noqa: B008
        if "cat" in Path(path).parts:
            raise OSError(errno.EIO, "Input/output error")
        return read(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, flaky)
        assert len(features()[0]) == 24
    assert len(features()[0].unique(dim=0)) == 30 and features()[1] == 0


@pytest.mark.parametrize("folder", ["digests", "DINOv2*"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-9], lambda old: bytes(len(old))])
def test_a_damaged_shard_is_built_again(features, folder, damage):
    first = features()[0]
    for shard in Path("cache").glob(f"{folder}/*.rows"):
        shard.write_bytes(damage(shard.read_bytes()))
    assert features()[0].equal(first)


def test_a_mapped_table_equals_one_in_memory_and_names_a_damaged_shard(features, monkeypatch):
    resident = features()[0]
    monkeypatch.setattr(cache, "RESIDENT_BYTES", 0)
    assert features()[0].equal(resident)
    shard = next(Path("cache").glob("DINOv2*/*.rows"))
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(OSError, match=f"{shard.name} is damaged"):
        features()
