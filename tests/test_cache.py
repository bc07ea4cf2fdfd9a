"""The cache never serves another photo's row, or a damaged or stale one, and it reads no more than it must."""

import errno
import itertools
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, ROOT, finish, losses, script, start, training, write_photos
from PIL import Image

from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets import feature_cache as cache
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.folders import list_images
from nanovicis.files import UserError
from nanovicis.networks.dinov2 import DINOv2
from nanovicis.networks.frozen import Frozen
from nanovicis.networks.toy_vae import Autoencoder
from nanovicis.presets import PRESETS


@pytest.fixture
def features(home):
    """A function that gives the cached features of a folder, and how many images it had to encode."""
    write_photos(Path("photos"), suffix="bmp")

    def compute(folder="photos", size=28, encoder=home / "dino", precision="fp32"):
        config = replace(PRESETS["retrieval"], encoder=str(encoder), encoder_size=size, latent_channels=8)
        frozen, counts = Frozen(config, replace(CPU, precision=precision)), []
        Cache(Path("cache")).outputs(frozen, latents=False)  # runs its probe
        frozen.encoder.vit.register_forward_hook(lambda _, __, tokens: counts.append(len(tokens)))
        images = Images(list_images(Path(folder)), frozen, Cache(Path("cache")))
        return images.features(images.rows), sum(counts)

    return compute


@pytest.fixture
def reads(monkeypatch):
    """How often each file has been read."""
    counts, original = Counter(), cache.image_bytes
    monkeypatch.setattr(cache, "image_bytes", lambda path: counts.update([path]) or original(path))
    return counts


def test_it_is_reused_resumed_and_never_stale(features, monkeypatch):
    monkeypatch.setattr(cache, "SHARD", 6)
    first, count = features()
    assert count == 30 and features()[1] == 0
    assert features(shutil.copytree("photos", "moved"))[1] == 0
    next(Path("cache").glob("encoder*/*.shard")).unlink()
    again, count = features()
    assert count == 6 and again.equal(first)
    path = Path("photos/animal/cat/0.bmp")
    old = path.stat()
    path.write_bytes(Path("photos/vehicle/bus/0.bmp").read_bytes())
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert features()[0][0].equal(first[18])
    assert features(size=42)[1] == 30


def test_a_new_photo_costs_one_row_wherever_its_name_sorts(features, reads):
    first = features()[0]
    reads.clear()
    Image.new("RGB", (9, 9)).save("photos/animal/cat/!first.bmp")
    more, count = features()
    assert count == reads.total() == 1 and more[1:].equal(first)


def test_a_network_is_known_by_its_weights_its_code_and_its_precision(home, features, monkeypatch):
    first = features()[0]
    assert features(encoder=shutil.copytree(home / "dino", "copy", copy_function=shutil.copy))[1] == 0
    rounded, count = features(precision="bf16")
    assert count == 30 and 0 < (rounded - first).abs().max() < 0.1 and features(precision="bf16")[1] == 0
    with monkeypatch.context() as patch:  # an edit that is not much larger than bf16's rounding
        patch.setattr(DINOv2, "forward", lambda self, images, original=DINOv2.forward: 1.02 * original(self, images))
        assert features(precision="bf16")[1] == 30
    with monkeypatch.context() as patch:
        patch.setattr(DINOv2, "forward", lambda self, images: self.vit(images / 255))
        edited, count = features()
        assert count == 30 and not edited.allclose(first, atol=0.1)
    assert features()[0].equal(first) and features()[1] == 0


def test_a_stamp_tells_folders_apart_and_outlives_a_new_inode(features, reads, monkeypatch):
    def stat(path, *flags, original=os.stat, **options):
        if not str(path).endswith(".bmp"):
            return original(path, *flags, **options)
        return SimpleNamespace(st_size=1, st_mtime_ns=2, st_ctime_ns=3, st_ino=next(inodes))

    inodes = itertools.count()
    monkeypatch.setattr(os, "stat", stat)
    assert len(features()[0].unique(dim=0)) == len(features()[0]) == reads.total() == 30


def test_a_cold_start_reads_each_photo_once_and_a_warm_one_none(paper, reads):
    script("train.py", *paper, "--cache", "cold", "--out", "one", "--steps", 1)
    assert len(reads) == 90 and set(reads.values()) == {1}
    script("train.py", *paper, "--cache", "cold", "--out", "two", "--steps", 1)
    assert reads.total() == 90


def test_a_video_under_a_pictures_name_is_known_by_its_first_bytes(features, capsys):
    with open("photos/animal/cat/film.jpg", "wb") as film:
        film.write(b"\0\0\0\x18ftypisom")
        film.truncate(2**40)  # sparse; no memory could hold it
    assert len(features()[0]) == 30 and "film.jpg is not a JPEG" in capsys.readouterr().out


def flaky(patch, word):
    def opening(path, *mode, **options):
        if word in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return open(path, *mode, **options)

    patch.setattr("nanovicis.datasets.images.open", opening, raising=False)


def test_a_passing_read_error_is_not_kept(features, monkeypatch):
    with monkeypatch.context() as patch:
        flaky(patch, "animal/cat")
        assert len(features()[0]) == 24
    assert len(features()[0].unique(dim=0)) == 30 and features()[1] == 0


def test_a_photo_that_fails_only_for_its_latent_is_named_and_is_no_target(tiny, monkeypatch, capsys):
    script("train.py", *tiny, "--cache", "cache", "--out", "one", "--steps", 1)
    flaky(monkeypatch, "train/animal/cat/0.png")
    script("train.py", *tiny, "--cache", "cache", "--out", "two", "--steps", 1, "--image-size", 8)
    assert "cat/0.png (Input/output error)" in capsys.readouterr().out
    assert len(training("two").photos["animal/cat"]) == 5


@pytest.mark.parametrize("folder", ["stamps", "encoder*"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-9], lambda old: bytes(len(old))])
def test_a_damaged_file_is_built_again(features, folder, damage):
    first = features()[0]
    shards = list(Path("cache").glob(f"{folder}/*"))
    assert shards
    for shard in shards:
        shard.write_bytes(damage(shard.read_bytes()))
    assert features()[0].equal(first)


def test_a_table_on_the_disk_equals_one_in_memory_and_names_a_damaged_pack(features, monkeypatch):
    monkeypatch.setattr(cache, "SHARD", 7)
    resident = features()[0]
    monkeypatch.setattr(cache, "RESIDENT_BYTES", 0)
    assert features()[0].equal(resident)
    pack = next(Path("cache").glob("encoder*/*.shard"))
    pack.write_bytes(pack.read_bytes()[:-20] + bytes(20))
    with pytest.raises(UserError, match=f"{pack.name} is damaged"):
        features()


def test_the_toys_autoencoder_is_fitted_once_until_its_recipe_changes(toy, monkeypatch):
    fits, fit = [], Autoencoder.fit
    monkeypatch.setattr(Autoencoder, "fit", lambda *inputs: fits.append(1) or fit(*inputs))
    flags = [*toy, "--cache", "cold", "--preview", 0]
    for out in "one", "two":
        script("train.py", *flags, "--out", out)
    assert len(fits) == 1 and losses("one").equal(losses("two"))
    script("train.py", *flags, "--out", "seed", "--seed", 1)
    assert len(fits) == 1
    monkeypatch.setattr("inspect.getsource", lambda _: "edited")
    script("train.py", *flags, "--out", "edited")
    assert len(fits) == 2
    torch.testing.assert_close(
        *(load_checkpoint(f"{run}/ckpt.pt").frozen["autoencoder"]["weights"] for run in ("one", "edited"))
    )


def test_two_runs_fill_one_cache_at_once(tiny, tiny_run):
    for process in [start(ROOT / "train.py", *tiny, "--cache", "shared", "--out", out) for out in ("one", "two")]:
        finish(process)
    assert losses("one").equal(losses("two")) and losses("one").equal(losses(tiny_run))
