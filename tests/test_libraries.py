"""Photo libraries as they come off a phone: labels that the run makes, odd layouts, large files, copies and bursts."""

import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import POSIX, losses, nearest_class, read_image, refusal, scores, script, stored, write_photos
from PIL import Image, ImageCms

from nanovicis.datasets import feature_cache
from nanovicis.datasets.images import open_image, sheet
from nanovicis.extras import labels
from sample import Sampler


def library(root, names, count=8):
    """The photos of `write_photos`, dealt out over these patterns of paths."""
    photos = sorted(write_photos(Path("sorted"), count=count).rglob("*.png"))
    for n, photo in enumerate(photos):
        (path := root / names[n % len(names)].format(n)).parent.mkdir(parents=True, exist_ok=True)
        photo.rename(path)
    return root


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("no image")


def table_of(run):
    with open(Path(run, "metadata.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def train(common):
    return "train.py", *common, "--latent-channels", 8, "--layers", 1, "--data", "photos", "--out", "run"


def test_k_means_finds_blobs():
    centres = torch.tensor([[0.0, 0], [1, 0], [10, 0], [10, 1.5]])
    points = centres.repeat(50, 1) + 0.02 * torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    assert torch.cdist(centres, labels.k_means(points, 4)).amin(1).max() < 0.02
    assert len(labels.k_means(torch.ones(9, 2), 4)) == 1


@pytest.mark.parametrize("name", [*labels.COLOURS[:4], "saddlebrown", *labels.COLOURS[5:9], "hotpink"])
def test_the_colour_is_that_of_the_thing_in_the_middle(name):
    picture = Image.new("RGB", (100, 100), "white")
    picture.paste(name, (38, 30, 62, 70))
    assert name.endswith(labels.COLOURS[labels.main_colour(picture)])


@pytest.mark.parametrize("dataset", ["photos", "folder"])
def test_a_flat_folder_gets_a_table_trains_on_all_and_has_no_score(train, capsys, dataset):
    library(Path("photos"), ["{}.png"])
    script(*train, "--dataset", dataset, "--final-score")
    rows = table_of("run")
    assert len(rows) == len(stored("run").seen.digests) == 40 and list(rows[0]) == ["file_name", "kind", "colour"]
    truth = [nearest_class(Image.open(Path("photos", row["file_name"]))) for row in rows]
    assert len({(row["kind"], name) for row, name in zip(rows, truth, strict=True)}) == len({x["kind"] for x in rows})
    assert {row["colour"] for row, name in zip(rows, truth, strict=True) if name == "animal/cat"} == {"red"}
    assert "40 images train and 0 are held out" in capsys.readouterr().out and not Path("run/scores.json").exists()
    assert "true labels" in refusal("eval.py", "--ckpt", "run/ckpt.pt")
    assert "agrees on" in str(Sampler.load("run/ckpt.pt").concept(sorted(Path("photos").iterdir())[:3]))


@POSIX
def test_the_printed_command_trains_on_the_corrected_table_whatever_the_files_are_called(train, common, capsys):
    library(Path("photos"), ["{}.png", "=copy/{}.png", "-{}.png", "zé, 写真/{}.png"])
    shutil.copy("photos/=copy/1.png", "photos/=copy/0.png")  # a name that a cell for photos/0.png must not mean
    script(*train, "--dataset", "photos")
    assert not any(cell.startswith(tuple("=+-@")) for row in table_of("run") for cell in row.values())
    command = shlex.split(next(line for line in capsys.readouterr().out.splitlines() if "python train.py" in line))
    Path("run/metadata.csv").write_bytes(Path("run/metadata.csv").read_bytes().replace(b",red", b",crimson"))
    script(command[1], *common, "--latent-channels", 8, "--layers", 1, *command[2:])
    assert "with no" not in capsys.readouterr().out and "colour crimson" in stored("run-corrected").tree["colour"]
    assert set(stored("run-corrected").tree["kind"]) <= set(stored("run").tree["kind"])


def test_a_resume_leaves_the_table_alone_and_a_fine_tune_writes_a_new_one(train, monkeypatch):
    library(Path("photos"), ["{}.png"])
    flags = [*train, "--lr-decay", 0]
    script(*flags, "--out", "unbroken")
    monkeypatch.setattr(feature_cache, "image_bytes", None)  # a warm start opens no photo
    script(*flags, "--steps", 3)
    Path("run/metadata.csv").write_text("mine")
    script(*flags, "--resume")
    assert losses("run").equal(losses("unbroken")) and Path("run/metadata.csv").read_text() == "mine"
    script("train.py", "--init", "run/ckpt.pt", "--out", "tuned", "--steps", 1, *train[5:7])
    assert table_of("tuned") == table_of("unbroken")
    Path("run/ckpt.pt").unlink()
    assert "would overwrite run/metadata.csv" in refusal(*flags)


def test_one_level_of_subfolders_gives_the_kinds_and_says_so(train, capsys):
    write_photos(Path("photos"), ["=cats", "dogs"], 20)
    script(*train)
    assert {row["kind"] for row in table_of("run")} == {"'=cats", "dogs"}
    assert "its subfolders (--dataset photos" in capsys.readouterr().out


def test_one_album_that_is_called_like_a_split_is_none(train, capsys):
    library(Path("photos"), ["{}.png"] * 7 + ["Train trip/{}.png"])
    script(*train)
    script(*train, "--dataset", "table", "--table", "run/metadata.csv", "--attributes", "kind", "colour", "--out", "b")
    output = capsys.readouterr().out
    assert "40 images train" in output and "another split" not in output
    assert "as a run guessed it" in scores("b/ckpt.pt")["notes"][-1]


def test_too_few_photos_are_refused(train):
    library(Path("photos"), ["{}.png"], count=4)
    assert "20 photo(s), too few" in refusal(*train)


@pytest.mark.parametrize(
    ("names", "others", "line"),
    [
        (["{}.JPG"], ["RAW/1.CR2", "RAW/2.CR2"], "2 .cr2 (RAW/1.CR2)"),
        (["IMG_{}.png"], [f"IMG_{n}.MOV" for n in range(40)], "40 .mov"),
        (["2023/01/{}.png", "2023/02/{}.png", "2024/01/{}.png", "2024/02/{}"], ["2023/a.xmp"], "1 .xmp"),
        (["originals/0/{}.png", "originals/A/{}.png"], ["database/Photos.sqlite"], "1 .sqlite"),
        (["train/{}.png", "training/{}.png", "test/train/{}.png"], ["a.json"], "1 .json"),
    ],
)
def test_a_library_trains_on_all_its_photos_and_counts_the_rest_in_one_line(train, capsys, names, others, line):
    touch(library(Path("photos"), names), *others)
    script(*train, "--dataset", "photos")
    output, asides = capsys.readouterr()
    assert "40 images train" in output and asides.count(line) == 1 and len((output + asides).splitlines()) < 15


def test_folders_that_are_taken_for_kinds_or_refused_name_the_way_on(train, capsys):
    library(Path("photos"), ["2023/01/{}.png", "2023/02/{}.png", "2024/03/{}.png", "2024/04/{}.png"])
    script(*train)
    assert "--dataset photos" in capsys.readouterr().out
    shutil.copytree("photos/2023/01", "photos/albums/best"), shutil.copytree("photos/2024/03", "photos/albums/trip")
    assert "--dataset photos" in refusal(*train, "--out", "albums")
    script(*train, "--out", "albums", "--dataset", "photos")
    assert len(stored("albums").seen.digests) == 40


def test_a_folder_without_images_decides_nothing_and_a_locked_one_stops_nothing(train, capsys, monkeypatch):
    def scandir(folder, original=os.scandir):
        if "#recycle" in str(folder):
            raise PermissionError
        return original(folder)

    touch(library(Path("photos"), ["{}.jpg"]), "RAW/1.NEF", "#recycle/1.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        script(*train)
        assert len(Sampler.load("run/ckpt.pt", "photos").decoder.images.rows) == 40
    output, asides = capsys.readouterr()
    assert "40 images train" in output and "1 folder(s) that cannot be listed (#recycle/)" in asides


def test_a_folder_of_other_files_is_told_what_it_holds(train):
    touch(Path("photos"), "data/train-0.parquet", "data/train-1.parquet")
    for dataset in "photos", "folder", "imagenet", "table":
        assert "holds no images, only 2 .parquet" in refusal(*train, "--dataset", dataset)


def test_live_photos_serve_as_a_context_and_stay_out_of_the_ranking(home, retrieval_run, capsys):
    folder = shutil.copytree(home / "my photos/train/animal/cat", Path("live"))
    touch(folder, "0.MOV", "1.MOV")
    script("sample.py", "--ckpt", retrieval_run / "ckpt.pt", "--context", folder, "--query", "live/0.png", "--rank",
           home / "my photos/val")  # fmt: skip
    assert "MOV" not in capsys.readouterr().out


def smooth(size, seed=0):
    blocks = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def test_a_large_photo_is_shrunk_to_one_size_and_reads_as_a_small_one_does():
    large, profile = smooth((2000, 1500)), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (exif := Image.Exif())[0x0112] = 6
    large.rotate(90, expand=True).save("turned.jpg", exif=exif, icc_profile=profile, quality=95)
    for source in "turned.jpg", Image.open("turned.jpg"):
        assert open_image(source).size == (683, 512)
        assert (read_image(source, 64).float() - read_image(smooth((800, 600)), 64)).abs().mean() < 6
    assert (read_image("turned.jpg", 64).float() - read_image(Image.open("turned.jpg"), 64)).abs().mean() < 1
    assert open_image(smooth((1600, 1200))).size == (1600, 1200)


def test_a_large_picture_with_a_palette_is_shrunk_by_its_colours():
    stripes = Image.fromarray(np.tile(np.array([0, 2], np.uint8), (1500, 1000)))
    stripes.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 200])  # the mean of the two indices is red
    stripes.save("palette.png")
    assert open_image("palette.png").size == (683, 512)
    assert open_image("palette.png").getpixel((300, 300)) == pytest.approx((0, 0, 100), abs=5)


def test_heic_is_read_upright():
    (exif := Image.Exif())[0x0112] = 6
    smooth((128, 96)).rotate(90, expand=True).save("a.HEIC", exif=exif.tobytes(), quality=95)
    assert (read_image("a.HEIC", 32).float() - read_image(smooth((128, 96)), 32)).abs().mean() < 4


def test_a_photo_that_is_kept_in_three_forms_is_found_once(home, retrieval_run):
    Path("gallery").mkdir()
    for n in range(40):
        for suffix, size in ("png", (160, 120)), ("jpg", (160, 120)), ("webp", (80, 60)):
            smooth(size, n).save(f"gallery/{n}.{suffix}", quality=95)
    sampler, inputs = (
        Sampler.load(retrieval_run / "ckpt.pt", "gallery"),
        (["gallery/0.png", "gallery/1.png"], "gallery/2.png"),
    )
    gallery = sampler.decoder
    nearest = gallery.neighbours(sampler.features(inputs[1:]), gallery.copies([*inputs[0], inputs[1]]), 16)
    for found in sampler.generate(*inputs, 16), gallery.photos(nearest):
        forms = {picture.info["path"] for picture in found}
        photos = {path.stem for path in forms}
        assert len(photos) == 16 and not photos & {"0", "1", "2"}


@pytest.mark.finds_bursts
def test_bursts_in_arbitrary_classes_get_no_score_and_different_photos_keep_theirs(train, capsys):
    rng = np.random.default_rng(0)
    scenes = rng.uniform(40, 215, (144, 2, 2, 3)).repeat(15, 1).repeat(15, 2)
    for n in range(144):
        for root, scene in ("photos", scenes[n % 24]), ("different", scenes[n]):
            (folder := Path(root, "ab"[n % 2], "wxyz"[n % 4])).mkdir(parents=True, exist_ok=True)
            Image.fromarray((scene + rng.uniform(-40, 40, scene.shape)).astype(np.uint8)).save(folder / f"{n}.png")
    script(*train, "--final-score")
    assert "as in a burst" in capsys.readouterr().out and not Path("run/scores.json").exists()
    assert int(scores("run/ckpt.pt", "--keep-bursts")["title"].split()[0]) >= 24  # of 28; thumbnails tell a few
    script(*train, "--final-score", "--data", "different", "--out", "other")
    assert int(json.loads(Path("other/scores.json").read_text())["title"].split()[0]) >= 24


def test_letters_that_the_font_lacks_are_escaped():
    def drawn(title):
        return sheet(["x"], [(title, [[Image.new("RGB", (9, 9))]])]).tobytes()

    assert drawn("zé 写") == drawn("z\\xe9 \\u5199") != drawn("zя 真")
