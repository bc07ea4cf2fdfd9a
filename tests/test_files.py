"""Pictures, folders, hierarchies and predictions, as people really keep them."""

import io
import json
import struct
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import CLASSES, labels_of, list_split, read_image, refusal, script, write_photos
from PIL import Image, ImageCms

from eval import photo_scores
from nanovicis.datasets import concept_tree
from nanovicis.datasets.hierarchy import from_json
from nanovicis.datasets.images import open_image
from nanovicis.extras import predictions
from nanovicis.extras.hierarchies import like_splits
from nanovicis.files import UserError

WNIDS = ["n01440764", "n01443537"]
TREE = concept_tree.Tree({"animal": ["dog", "café cat"], "dog": ["pug", "husky"]})


def score_predictions(path, tree):
    Path("tree.json").write_text(json.dumps(tree.children))
    return predictions.score_predictions(path, Path("tree.json"), photo_scores)


@pytest.fixture
def picture():
    """Blocks of colour, with white in one corner."""
    blocks = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    blocks[0, :2] = 255
    return Image.fromarray(blocks).resize((64, 48), Image.Resampling.NEAREST)


def same_pixels(path, picture, within=0):
    return (read_image(path, 32).float() - read_image(picture, 32)).abs().mean() <= within


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.jpg"])
def test_exif_rotation_is_applied(picture, name):
    (exif := Image.Exif())[0x0112] = 6  # a viewer turns it a quarter clockwise
    picture.rotate(90, expand=True).save(name, exif=exif, lossless=True, **{"quality": 100} if "jpg" in name else {})
    assert same_pixels(name, picture, within=6 * ("jpg" in name))


def test_colour_modes_and_wrong_suffixes_give_the_same_pixels(picture):
    picture.convert("CMYK").save("cmyk.tif")
    colours, indices = np.unique(np.asarray(picture).reshape(-1, 3), axis=0, return_inverse=True)
    (indexed := Image.fromarray(indices.astype(np.uint8).reshape(48, 64))).putpalette(colours.tobytes())
    indexed.save("palette.gif")
    picture.save("é猫 (1).JPEG", "PNG")
    (clear := picture.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 32, 16))
    clear.save("clear.png")
    assert all(same_pixels(path, picture) for path in Path().iterdir())


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_16_bits_are_scaled(picture, name):
    Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257).save(name)
    assert same_pixels(name, picture.convert("L"))


def test_a_mistyped_or_broken_exif_does_not_hide_the_picture(picture):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    picture.rotate(90, expand=True).save("typo.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4), quality=100)
    picture.save("garbage.png", exif=b"Exif\0\0nonsense")
    assert same_pixels("typo.jpg", picture, within=6) and same_pixels("garbage.png", picture)
    assert same_pixels(open_image("typo.jpg"), picture, within=6)


def test_floats_avif_and_colour_profiles(picture):
    Image.fromarray(np.asarray(picture.convert("L"), np.float32) / 255).save("float.tif")
    picture.save("a.avif", quality=100, subsampling="4:4:4")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    Image.merge("RGB", picture.split()[::-1]).save("blue first.png", icc_profile=swapped)
    picture.save("broken profile.png", icc_profile=b"nonsense")
    assert same_pixels("float.tif", picture.convert("L")) and same_pixels("broken profile.png", picture)
    assert same_pixels("a.avif", picture, within=2) and same_pixels("blue first.png", picture, within=1)


def test_a_large_jpeg_reads_the_same_from_its_path_and_as_a_pil_image():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(900, 1200, 3), dtype=np.uint8)).save("large.jpg")
    assert same_pixels("large.jpg", Image.open("large.jpg"))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_with_no_known_white_are_refused(picture, dtype):
    Image.fromarray(np.asarray(picture.convert("L"), dtype)).save("deep.tif")
    with pytest.raises(UserError, match=r"deep.tif.*which value is white"):
        read_image("deep.tif", 32)


def test_bad_pictures_are_refused_by_name(picture):
    picture.resize((400, 400)).save(whole := io.BytesIO(), "JPEG")
    Path("cut.jpg").write_bytes(whole.getvalue()[:2000])
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(80))
    Path("empty.png").touch()
    Image.new("1", (12_000, 11_000)).save("huge.png")
    for name, cause in ("cut", "truncated"), ("phone", "not a"), ("empty", "not a"), ("huge", "megapixels"):
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            read_image(next(Path().glob(f"{name}.*")), 32)


@pytest.mark.parametrize("layout", ["sorted", "kaggle", "tiny"])
def test_the_three_imagenet_layouts_give_the_same_classes(layout):
    base = Path("in/ILSVRC/Data/CLS-LOC" if layout == "kaggle" else "in")
    write_photos(base / "train", [f"{wnid}/images" if layout == "tiny" else wnid for wnid in WNIDS], 3)
    if layout == "sorted":
        write_photos(base / "val", WNIDS, 1)
    elif layout == "kaggle":
        write_photos(base, ["val"], 2)
        Path("in/LOC_val_solution.csv").write_text(f"ImageId,PredictionString\r\n1,{WNIDS[1]} 1 2\r\n0,{WNIDS[0]} 3")
    else:
        write_photos(base / "val", ["images"], 2)
        (base / "train" / WNIDS[0] / "boxes.txt").touch()
        (base / "val/val_annotations.txt").write_text(f"1.png\t{WNIDS[1]}\t0\n0.png\t{WNIDS[0]}\t0\n")
    assert labels_of(Path("in"), "train", nested=False) == sorted(WNIDS * 3)
    assert labels_of(Path("in"), "val", nested=False) == WNIDS


def test_clutter_is_no_data_and_links_are_followed_once():
    root = write_photos(Path("photos/train"))
    write_photos(Path("photos/val"))
    before = labels_of(root.parent, "train", True)
    write_photos(root, ["__MACOSX/animal", "animal/.ipynb_checkpoints"])
    for name in ".DS_Store", "animal/cat/._0.png", "animal/cat/Thumbs.db":
        (root / name).touch()
    (root / "vehicle").rename("away")
    (root / "vehicle").symlink_to(Path("away").resolve())
    (root / "animal/loop").symlink_to(root.resolve())
    assert labels_of(root.parent, "train", True) == before == sorted(CLASSES * 6)


@pytest.mark.parametrize(
    "names",
    [
        ["Train", "Val"],
        ["training", "validation"],
        ["Train", "Test"],
        ["archive/train", "archive/val"],
        ["a/b/TRAIN", "a/b/valid", "a/b/test"],
        ["seg_train", "seg_test"],
        ["train2017", "val2017"],
        ["train", "val", "unsorted"],
    ],
)
def test_splits_are_no_concepts_however_they_are_spelled(names):
    for count, name in enumerate(names, 1):
        write_photos(Path("photos", name), count=count)
    assert labels_of(Path("photos"), "train", True) == CLASSES
    assert labels_of(Path("photos"), "val", True) == sorted(CLASSES * 2)


def test_a_train_can_be_a_class_and_splits_below_the_top_are_refused():
    classes = ["bullet train", "test tube", "train/steam", "vehicle/train"]
    assert labels_of(write_photos(Path("things"), classes, 1), "train", True) == classes
    with pytest.raises(UserError, match=r"cat/train and .*cat/val are splits"):
        list_split(write_photos(Path("pets"), ["cat/train", "cat/val", "dog/train", "dog/val"], 1), "train", True)


def paths(*folders):
    """From "a/x,y", the classes a/x and a/y."""
    return [
        top + slash + name for top, slash, names in (f.rpartition("/") for f in folders) for name in names.split(",")
    ]


@pytest.mark.parametrize(
    "folders",
    [
        ["TrainImages/cat,dog", "TestImages/cat,dog"],
        ["trainA/cat,dog", "testA/Cat,Dog"],
        ["fold1/pets/cat,dog", "fold2/pets/cat,dog"],
        ["gallery/a,b,c,d,e,f", "query/a,b"],
        ["all/images/cat,dog", "all/segmentations/cat,dog"],
        ["learn/cat,dog", "eval/animals/cat,dog"],
        ["train/cat,dog", "test_images"],
        ["sorted/pets/cat,dog", "sorted/cars/bus,van", "unlabeled/images"],
        ["train/cat,dog", "pool/monday,tuesday"],
        ["pets/cat,dog", "cars/bus,van", "test"],
        ["cars/bus,van", "pets/day/cat,dog", "pets/night/cat,dog"],
    ],
)
def test_splits_show_by_their_shape_whatever_they_are_called(folders):
    assert len(like_splits(paths(*folders), has_splits=False)) == 2


@pytest.mark.parametrize(
    "folders",
    [
        ["vehicle/train,bus", "animal/cat,dog"],
        ["train", "cars/bus,van", "animal/cat,dog"],
        ["animal/cat,other", "vehicle/bus,other"],
        ["animal/cat/images", "animal/dog/images", "vehicle/bus/images", "vehicle/car/images"],
        ["bag", "shoes/boot,sandal", "clothes/dress", "clothes/tops/coat,shirt"],
    ],
)
def test_a_tree_is_not_taken_for_splits(folders):
    assert like_splits(paths(*folders), has_splits=False) == []


def test_an_ambiguous_folder_is_refused_before_caching_and_one_flag_takes_it(tiny, capsys):
    flags = [
        *tiny,
        "--data",
        write_photos(Path("shop"), paths("men/shirts,shoes", "women/shirts,shoes")),
        "--cache",
        "c",
    ]
    assert "men and women may be splits" in refusal("train.py", *flags) and not Path("c").exists()
    script("train.py", *flags, "--as-tree", "--steps", 1)
    assert "3 concepts over 4 classes:\n  (top): men, women\n  men: men/shirts, men/shoes\n" in capsys.readouterr().out


def test_an_empty_table_of_validation_labels_is_named_and_leaves_nothing_to_score(capsys):
    write_photos(Path("in/train"), WNIDS)
    (write_photos(Path("in/val"), ["images"]) / "val_annotations.txt").touch()
    assert not labels_of(Path("in"), "val", nested=False)
    assert "val_annotations.txt gives no picture a class" in capsys.readouterr().out


def test_accents_match_however_they_are_encoded():
    decomposed = unicodedata.normalize("NFD", "café cat")
    assert labels_of(write_photos(Path("photos"), [decomposed], 1), "train", True) == ["café cat"]
    Path("tree.json").write_text(json.dumps(TREE.children | {"animal": ["dog", decomposed]}))
    assert from_json(Path("tree.json"), TREE.classes).children == TREE.children


def test_folders_become_the_tree_and_a_lone_child_takes_its_parents_place():
    tree = concept_tree.from_folders(CLASSES).restrict(set(CLASSES) - {"animal/dog/pug"})
    assert tree.children["animal"] == ["animal/cat", "animal/dog/husky"]
    assert tree.related("animal/cat", concept_tree.TOP) and not tree.related("animal", "vehicle")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hierarchy_reads_the_same_in_any_unicode(encoding):
    Path("tree.json").write_text(json.dumps(TREE.children, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert from_json(Path("tree.json"), TREE.classes).children == TREE.children


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": ["b", "pug"], "b": ["a", "husky"]}', "its own ancestor"),
        ('{"a": ["pug", "puggle"]}', "puggle is no concept"),
        ('{"a": ["pug", "husky"], "b": ["pug"]}', "pug is under both"),
        ('{"a": ["pug"], "a": ["husky"]}', "defined twice"),
        ('{"a": ["pug",', "line 1"),
    ],
)
def test_a_bad_hierarchy_is_refused_by_name(text, cause):
    Path("tree.json").write_text(text)
    with pytest.raises(UserError, match=f"tree.json.*{cause}"):
        from_json(Path("tree.json"), TREE.classes)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_predictions_read_the_same_however_they_were_saved(separator, newline):
    lines = [
        "My results,,",
        "",
        "Query,Concept,Predicted,",
        'pug, "animal",café cat,',
        ",,",
        "pug,dog,,",
        "pug,dog,pug",
    ]
    Path("p.csv").write_bytes(newline.join(lines).replace(",", separator).encode("utf-8-sig"))
    assert score_predictions(Path("p.csv"), TREE).rows["predictions"]["per_concept"] == pytest.approx(100 / 4)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(b"dog,pug,pug,pug", "line 3, has more"), (b"cat,pug,pug", "no class 'pug' under"), (b"dog,pug,x", "'x' is no")],
)
def test_bad_predictions_are_refused_by_cause(rows, cause):
    Path("p.csv").write_bytes(b"concept,query,predicted\ndog,pug,pug\n" + rows)
    with pytest.raises(UserError, match=f"p.csv.*{cause}"):
        score_predictions(Path("p.csv"), TREE)


def test_a_missing_wordnet_gets_one_sentence(monkeypatch):
    monkeypatch.setattr("nltk.data.path", ["here"])
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)
    monkeypatch.setitem(
        vars(sys.modules["nltk.corpus"]), "wordnet", mock.Mock(**{"ensure_loaded.side_effect": LookupError})
    )
    with pytest.raises(UserError, match=r"cannot download WordNet.*NLTK_DATA"):
        concept_tree.wordnet.__wrapped__()
