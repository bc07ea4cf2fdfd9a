"""Photo libraries as they come off a phone: labels that the run makes, odd layouts, large files, copies and bursts."""

import csv
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    POSIX,
    losses,
    nearest_class,
    read_image,
    refusal,
    scores,
    script,
    stored,
    write_goods,
    write_photos,
    write_pixels,
)
from PIL import Image, ImageCms

from nanovicis.datasets import duplicates, feature_cache
from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.datasets.images import open_image, sheet
from nanovicis.datasets.listing import Entry, Files
from nanovicis.extras import bursts, labels
from nanovicis.files import UserError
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
    assert len(rows) == len(stored("run").seen.digests) == 40 and [*rows[0]] == ["file_name", "kind", "colour", "split"]
    truth = [nearest_class(Image.open(Path("photos", row["file_name"]))) for row in rows]
    assert len({(row["kind"], name) for row, name in zip(rows, truth, strict=True)}) == len({x["kind"] for x in rows})
    assert {row["colour"] for row, name in zip(rows, truth, strict=True) if name == "animal/cat"} == {"red"}
    assert "40 images train and 0 are held out" in capsys.readouterr().out and not Path("run/scores.json").exists()
    assert stored("run").dataset == "table" and "true labels" in refusal("eval.py", "--ckpt", "run/ckpt.pt")
    assert "agrees on" in str(Sampler.load("run/ckpt.pt").concept(sorted(Path("photos").iterdir())[:3]))


@POSIX
def test_the_printed_command_trains_on_the_corrected_table_whatever_the_files_are_called(train, common, capsys):
    library(Path("photos"), ["{}.png", "=copy/{}.png", "-{}.png", "zé, 写真/{}.png", "a\\b{}.png"])
    shutil.copy("photos/=copy/1.png", "photos/=copy/0.png")  # a name that a cell for photos/0.png must not mean
    script(*train, "--dataset", "photos")
    assert not any(cell.startswith(tuple("=+-@")) for row in table_of("run") for cell in row.values())
    command = shlex.split(next(line for line in capsys.readouterr().out.splitlines() if "python train.py" in line))
    Path("run/metadata.csv").write_bytes(Path("run/metadata.csv").read_bytes().replace(b",red", b",crimson"))
    script(command[1], *common, "--latent-channels", 8, "--layers", 1, *command[2:])
    assert "with no" not in capsys.readouterr().out and "colour crimson" in stored("run-corrected").tree["colour"]
    assert set(stored("run-corrected").tree["kind"]) <= set(stored("run").tree["kind"])


@pytest.mark.parametrize("dataset", ["photos", "folder"])
def test_a_resume_says_that_the_table_was_corrected_and_a_fine_tune_takes_it(train, monkeypatch, capsys, dataset):
    library(Path("photos"), ["{}.png"])
    flags = [*train, "--dataset", dataset, "--lr-decay", 0]
    script(*flags, "--out", "unbroken")
    monkeypatch.setattr(feature_cache, "image_bytes", None)  # a warm start opens no photo
    script(*flags, "--steps", 3, "--out", "first")
    table = Path("first").rename("run") / "metadata.csv"
    table.write_bytes(corrected := table.read_bytes().replace(b"kind ", b"sort "))
    script(*flags, "--resume")
    assert losses("run").equal(losses("unbroken")) and "metadata.csv has changed" in capsys.readouterr().out
    script("train.py", "--init", "run/ckpt.pt", "--out", "tuned", "--steps", 1, *train[5:7])
    script(*flags, "--init", "run/ckpt.pt", "--out", "named", "--steps", 1)
    Path("run/ckpt.pt").unlink()
    Image.new("RGB", (9, 9)).save("photos/new.png")
    script(*flags)
    assert all(value.startswith("kind sort") for x in ("tuned", "named", "run") for value in stored(x).tree["kind"])
    assert table.read_bytes() == corrected
    assert "1 picture(s) with no row (add rows to use them): new.png" in capsys.readouterr().out


def test_a_fine_tune_keeps_the_subfolders_as_kinds(train):
    write_photos(Path("photos"), ["cats", "dogs"], 20)
    script(*train)
    script("train.py", "--init", "run/ckpt.pt", "--out", "tuned", "--steps", 1, *train[5:7])
    assert stored("tuned").tree["kind"] == ["kind cats", "kind dogs"]


@pytest.mark.parametrize("dataset", ["photos", "folder"])
def test_a_val_folder_beside_flat_classes_does_not_train_and_gets_no_score(train, capsys, dataset):
    write_photos(Path("photos/train"), ["cats", "dogs"], 20), write_photos(Path("photos/val"), ["cats", "dogs"], 6, 1)
    script(*train, "--dataset", dataset, "--final-score")
    output = capsys.readouterr().out
    assert "40 images train and 12 are held out" in output and len(stored("run").seen.digests) == 40
    assert all(row["file_name"].startswith(row["split"]) for row in table_of("run"))
    assert "only measure agreement with guesses" in output and not Path("run/scores.json").exists()


@pytest.mark.parametrize("albums", [["cats", "dogs", "eels"], ["best"]])
def test_a_folder_of_all_photos_beside_albums_of_copies_trains_on_all(train, capsys, albums):
    for n, photo in enumerate(sorted(write_photos(Path("sorted"), "abcd", 30).rglob("*.png"))):
        for folder in "All Photos", *albums[n // 30 :][:1]:
            Path("photos", folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, f"photos/{folder}/{n}.png")
    script(*train)
    kinds = {row["kind"] for row in table_of("run")}
    assert "120 images train" in capsys.readouterr().out
    assert kinds == {*albums, ""} if len(albums) > 1 else all(kind.startswith("kind ") for kind in kinds)


def test_guesses_train_by_the_recipe_of_a_table(train):
    library(Path("photos"), ["{}.png"])
    script(*train)
    script(*train, "--dataset", "table", "--table", "run/metadata.csv", "--attributes", "kind", "colour", "--out", "b")
    assert stored("run").config == stored("b").config and losses("run").equal(losses("b"))


def test_a_run_with_nothing_held_out_can_doubt_a_set_and_prints_no_figure(train):
    write_photos(Path("photos"), "abcd", 20)
    script(*train, "--steps", 100)
    assert stored("run").concept_prototypes["thresholds"].min() > 0
    assert not re.search(r"\d", str(Sampler.load("run/ckpt.pt").concept("photos/a")))


def test_the_example_of_an_attribute_is_a_set_that_lies_close_together(train):
    rng = np.random.RandomState(0)
    for n, colour in enumerate([(210, 80, 50), (210, 100, 50), (60, 50, 210), (90, 50, 210)] * 10):  # two near pairs
        Path(f"photos/tight {n // 2 % 2}").mkdir(parents=True, exist_ok=True)
        write_pixels(Path(f"photos/tight {n // 2 % 2}/{n}.png"), colour + rng.uniform(-9, 9, (30, 40, 3)))
    for n, path in enumerate(sorted(write_photos(Path("mixed"), "abcdef", 8, seed=1).rglob("*.png"))):
        Path(f"photos/leftover {n % 4}").mkdir(exist_ok=True)
        path.rename(f"photos/leftover {n % 4}/{path.parent.name}{path.name}")
    script(*train, "--steps", 200)
    prototypes = stored("run").concept_prototypes
    paths = {feature_cache.file_digest(path.read_bytes()): path for path in Path("photos").rglob("*.png")}
    *example, _ = prototypes["examples"][prototypes["names"].index("kind")].tolist()
    assert all("tight" in paths[digest].parent.name for digest in example)


def test_one_level_of_subfolders_gives_the_kinds_and_says_so(train, capsys):
    write_photos(Path("photos"), ["=cats", "dogs"], 20)
    script(*train)
    assert {row["kind"] for row in table_of("run")} == {"'=cats", "dogs"}
    assert "its subfolder (--dataset photos" in capsys.readouterr().out


def test_one_album_that_is_called_like_a_split_is_none(train, capsys):
    library(Path("photos"), ["{}.png"] * 7 + ["Train trip/{}.png"])
    script(*train)
    script(*train, "--dataset", "table", "--table", "run/metadata.csv", "--attributes", "kind", "colour", "--out", "b")
    output = capsys.readouterr().out
    assert "40 images train" in output and "another split" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf_8_trains(train, capsys):
    library(Path("photos"), ["{}.png", os.fsdecode(b"caf\xe9 {}.png")])
    script(*train)
    assert "40 images train" in capsys.readouterr().out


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


@pytest.mark.parametrize("curve", [16, 18])
def test_an_hdr_heif_is_refused_by_name(curve):
    Image.new("RGB", (64, 64), "red").save("bright.heic", transfer_characteristics=curve)
    with pytest.raises(UserError, match=r"bright.heic .it is an HDR picture"):
        open_image("bright.heic")


def test_a_jpeg_of_200_megapixels_is_read():
    Image.new("L", (16_320, 12_240), 99).save("huge.jpg")
    assert open_image("huge.jpg").size == (683, 512) and open_image("huge.jpg").getpixel((9, 9)) == (99, 99, 99)


def test_a_pattern_that_no_shell_has_expanded_is_its_files(tiny_run):
    folder = write_photos(Path("my [photos]"), ["cats"]) / "cats"
    for out, context, query in ("a", "*.png", "0.p*"), ("b", "", "0.png"):
        flags = ["--context", folder / context, "--query", folder / query, "--out", out]
        script("sample.py", "--ckpt", tiny_run / "ckpt.pt", *flags)
    sampler = Sampler.load(tiny_run / "ckpt.pt")
    assert Path("a/grid.png").read_bytes() == Path("b/grid.png").read_bytes()
    assert (sampler.directions(f"{folder}/?.png") == sampler.directions(folder)).all()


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


def test_bursts_in_arbitrary_classes_get_no_score_and_different_photos_keep_theirs(train, capsys, monkeypatch):
    monkeypatch.setattr(duplicates, "IN_THE_MEAN", -1)  # so that the thumbnails tell no copy
    rng = np.random.default_rng(0)
    scenes = rng.uniform(40, 215, (144, 28, 28, 3))
    for n in range(144):
        for root, scene in ("photos", scenes[n % 24]), ("different", scenes[n]):
            (folder := Path(root, "ab"[n % 2], "wxyz"[n % 4])).mkdir(parents=True, exist_ok=True)
            write_pixels(folder / f"{n}.png", scene + rng.uniform(-10, 10, scene.shape))
    script(*train, "--final-score")
    assert "as in a burst" in capsys.readouterr().out and not Path("run/scores.json").exists()
    assert int(scores("run/ckpt.pt", "--keep-bursts")["title"].split()[0]) == 28
    script(*train, "--final-score", "--data", "different", "--out", "other")
    assert int(json.loads(Path("other/scores.json").read_text())["title"].split()[0]) == 28


def bursts_among(monkeypatch, points, labels):
    """The rows that the rule leaves out, if these are the photos' features. Every fifth is held out."""
    files = Files(Path(), [Entry(f"{n}.png", label) for n, label in enumerate(labels)])
    files.digests[:], rows = 1 + np.arange(len(files)), np.arange(len(files))
    images = SimpleNamespace(classes=files.classes, last_layer=lambda rows: F.normalize(points[rows], dim=1))
    monkeypatch.setattr(bursts, "Images", lambda *_: images)
    cache = SimpleNamespace(read=lambda files: files)
    seen = TrainedOn(files.digests[rows % 5 > 0])
    kept = bursts.without_bursts(files.keeping(rows[::5]), files, seen, None, cache)
    return np.setdiff1d(rows[::5], kept.rows()).tolist()


@pytest.mark.parametrize("apart", [0, 10])
def test_bursts_are_told_from_different_photos_however_far_apart_the_classes_lie(monkeypatch, apart):
    generator, kinds = torch.Generator().manual_seed(0), np.arange(120) // 40
    points = 20 + apart * torch.randn(3, 64, generator=generator)[kinds] + torch.randn(120, 64, generator=generator)
    points[[0, 45]] = points[[2, 47]] + 0.35 * torch.randn(2, 64, generator=generator)  # a quarter as far as usual
    assert bursts_among(monkeypatch, points, list(map(str, kinds))) == [0, 45]


def test_a_class_that_is_all_one_burst_is_measured_by_the_others(monkeypatch):
    points = 20 + torch.randn(120, 64, generator=torch.Generator().manual_seed(0))
    points[80:] = points[80] + 0.05 * (points[80:] - 20)
    labels = [str(n // 40) for n in range(120)]
    assert bursts_among(monkeypatch, points, labels) == list(range(80, 120, 5))


def test_the_rule_for_bursts_serves_a_table(train, monkeypatch, capsys):
    monkeypatch.setattr(duplicates, "IN_THE_MEAN", -1)  # so that the thumbnails tell no copy
    write_goods(Path("goods"))
    script(*train, "--dataset", "table", "--data", "goods", "--table", "goods/goods.csv", "--final-score")
    [names] = re.findall(r"of bursts from the score: (.*)", capsys.readouterr().out)
    assert all(int(n) % 9 == 0 for n in re.findall(r"\d+", names))  # those that are there twice


def test_letters_that_the_font_lacks_are_escaped():
    def drawn(title):
        return sheet(["x"], [(title, [[Image.new("RGB", (9, 9))]])]).tobytes()

    assert drawn("zé 写") == drawn("z\\xe9 \\u5199") != drawn("zя 真")
