"""--dataset table: tables as people keep them, episodes that never hang, and a model that follows either attribute."""

import csv
import itertools
import json
import random
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import losses, refusal, scores, script, write_pixels
from PIL import Image

from data import AttributeEpisodes, for_training, read
from eval import AttributeBenchmark, Scoring, held_out_images, open_model
from nanovicis.checkpoint import load_checkpoint
from nanovicis.cli import from_flags
from nanovicis.datasets.attributes import Attributes
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.sources import CheckpointData, Source
from nanovicis.evaluation.neighbours import Index
from nanovicis.extras import tables
from nanovicis.files import UserError
from sample import Sampler

REDS = {"dark": 40, "middle": 130, "bright": 220}
BLUES = {"low": 40, "mid": 130, "high": 220}
HEADER = ["file_name", "red", "blue", "note"]


def write_table(root, rows, header=HEADER, name="metadata.csv", **dialect):
    with open(root / name, "w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return root / name


def write_catalogue(root, count=12):
    """Noise around a colour, whose red and blue are the two attributes."""
    (root / "images").mkdir(parents=True)
    rng, rows = np.random.RandomState(0), []
    for n, (red, blue, _) in enumerate(itertools.product(REDS, BLUES, range(count))):
        pixels = np.array([REDS[red], 128, BLUES[blue]]) + rng.uniform(-35, 35, (30, 30, 3))
        write_pixels(root / f"images/{n}.png", pixels)
        rows.append([f"images/{n}.png", red, blue, f'Number {n},\nwith "two" lines'])
    write_table(root, rows)
    return rows


@pytest.fixture
def rows():
    return write_catalogue(Path("shop"), count=4)


def shop(**source):
    return read(from_flags(Source, {"dataset": "table", "data": "shop"} | source), CheckpointData())


def listed(split="train", **source):
    files = shop(**source).files.of_split(split)
    return {files.path(row).stem: json.loads(label) for label, rows in files.classes.items() for row in rows}


def expected(rows):
    return {Path(name).stem: {"red": red, "blue": blue} for name, red, blue, _ in rows}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "named", [str, lambda p: Path(p).name, lambda p: Path(p).stem, lambda p: f"C:\\shop\\images\\{p[7:]}"]
)
def test_a_table_reads_the_same_however_it_was_saved(rows, delimiter, named):
    saved = [
        [],
        ["id", "red", "blue ", "note", ""],
        *([named(name), f" {red}", *rest, ""] for name, red, *rest in rows),
    ]
    saved[5][1] = saved[5][1].upper()
    table = write_table(
        Path(), [*saved, [""] * 5], ["My shop", "", "", "", ""], "t.csv", delimiter=delimiter, encoding="utf-8-sig"
    )
    assert listed(table=table) == listed(table=table, attributes=["Blue", "red"]) == listed() == expected(rows)


def test_what_is_untidy_is_counted_and_left_out(rows, capsys):
    Path("shop/images/1.png").unlink()
    untidy = [[*rows[2][:2], "", ""], [*rows[3][:2], "teal", ""], [*rows[4], "one", "too many"], *rows[5:], rows[5]]
    write_table(Path("shop"), [rows[1], *untidy, [*rows[0][:2], "n/a", ""]])
    for n in range(4):  # so that `low` and `dark` do not become rare
        shutil.copy("shop/images/0.png", f"shop/images/more{n}.png")
        with open("shop/metadata.csv", "a") as file:
            file.write(f"images/more{n}.png,dark,low\n")
    found, output = listed(), capsys.readouterr().out
    assert found["0"] == found["2"] == found["3"] == {"red": "dark"} and not {"1", "4"} & set(found)
    for words in "1 row(s) with no picture", "1 picture(s) with no row", "1 row(s) with more cells":
        assert words in output
    assert "blue: 3 values on 36 pictures; 3 have a rare one or none" in output


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ('images/0.png,"dark,low\nimages/1.png,dark,low\n', {}, "quote that does not close, at or after line 74"),
        ("", {"attributes": ["red", "green"]}, "needs one column green, and has 0"),
        ("", {"attributes": ["red", "note"]}, "note has no two values"),
        ("", {"attributes": ["red"]}, "gives 1 attribute"),
        ("", {"table": Path("none.csv")}, "Cannot read none.csv"),
    ],
)
def test_a_bad_table_gets_one_sentence(rows, extra, options, cause):
    with open("shop/metadata.csv", "a") as file:
        file.write(extra)
    with pytest.raises(UserError, match=cause):
        listed(**options)


@pytest.mark.parametrize("named", [str, lambda p: Path(p).stem])
@pytest.mark.parametrize("first", [0, 1])
def test_numbers_of_rows_are_not_taken_for_names_of_pictures(rows, first, named):
    saved = [[red, blue, named(name)] for name, red, blue, _ in reversed(rows)]
    header = ["Unnamed: 0", "red", "blue", "image"]
    write_table(Path("shop"), [[n, *row] for n, row in enumerate(saved, first)], header)
    assert listed() == expected(rows)
    write_table(Path("shop"), [[n, *row[:2]] for n, row in enumerate(saved, first)], header[:3])
    with pytest.raises(UserError, match="No column"):
        listed()
    write_table(Path("shop"), [row[:2] for row in saved], header[1:3])
    with pytest.raises(UserError, match=r"No column of shop/metadata.csv surely names"):
        listed()


def test_a_row_that_is_repeated_in_capitals_is_one_row(rows):
    write_table(Path("shop"), [*rows, [rows[0][0], *map(str.upper, rows[0][1:])]])
    assert listed() == expected(rows)


def test_splits_have_their_own_tables_or_share_one(rows):
    for split in "train", "test":
        shutil.copytree("shop/images", f"shop/{split}/images")
    shutil.rmtree("shop/images")
    shutil.copy("shop/train/images/1.png", "shop/test/images/0.png")
    with pytest.raises(UserError, match=r"may be test/images/0.png or train/images/0.png"):
        listed()
    write_table(Path("shop"), [[f"{'train' if n else 'test'}/{name}", *rest] for n, (name, *rest) in enumerate(rows)])
    assert (listed(), listed("val")) == (expected(rows[1:]), expected(rows[:1]))
    Path("shop/metadata.csv").unlink()
    write_table(Path("shop/train"), rows[1:])
    write_table(Path("shop/test"), rows[:1])
    assert (listed(), listed("val")) == (expected(rows[1:]), expected(rows[:1]))


def episodes_of(labels):
    labels, rows = np.array(labels), np.arange(len(labels))
    values = {f"a{a}": list(map(str, range(column.max() + 1))) for a, column in enumerate(labels.T)}
    return AttributeEpisodes(Attributes(values, labels, rows, rows)), labels


def test_common_values_do_not_drown_the_others():
    episodes, labels = episodes_of([(0, 0)] * 900 + [(0, 1)] * 100 + [(1, 0)] * 10 + [(1, 1)] * 10)
    rng = random.Random(0)
    targets = Counter(tuple(labels[episodes.pair(rng, (0,), [])[1]]) for _ in range(4000))
    assert [targets[key] / 4000 for key in sorted(targets)] == pytest.approx([3 / 8, 1 / 8, 1 / 4, 1 / 4], abs=0.02)


def test_an_attribute_that_follows_from_another_is_a_concept_alone():
    kinds = [(kind, kind // 2, colour) for kind in range(6) for colour in range(3) for _ in range(4)]
    episodes, labels = episodes_of([*kinds, (0, 1, 0)])  # nearly nested
    assert set(episodes.concepts) == {(0,), (1,), (2,), (0, 2), (1, 2)}
    rng = random.Random(0)
    for _ in range(50):
        assert len(set(labels[episodes.context(rng, (1,), 2), 0])) == 2  # so a category's set is no kind's


@pytest.mark.parametrize("seed", range(30))
def test_any_table_gives_episodes_whose_sets_and_pairs_agree_on_their_concept(seed):
    rng, draws = np.random.default_rng(seed), random.Random(seed)
    labels = rng.integers(-1, 4, (rng.integers(0, 30), rng.integers(2, 6)))
    labels = np.concatenate([labels, np.arange(2).repeat(2)[:, None].repeat(labels.shape[1], 1)])
    if seed % 2:
        labels[:, 1] = labels[:, 0]
    episodes, _ = episodes_of(labels)
    for size in 2, 7, 20:
        concept, context, queries, targets = episodes.draw(draws, size, 3)
        assert len(context) == size and len(np.unique(labels[context][:, concept], axis=0)) == 1
        assert (labels[queries][:, concept] == labels[targets][:, concept]).all()
        assert labels[[*context, *queries]][:, concept].min() >= 0


@pytest.fixture
def train(common):
    write_catalogue(Path("shop"))
    return "train.py", *common, "--dataset", "table", "--data", "shop", "--out", "run"


def test_retrieval_and_ranking_follow_the_attribute_that_the_set_agrees_on(train, monkeypatch):
    def waves(_, images):  # as in real features, and unlike in the colours, no value lies between two others
        phases = (
            images[:, ::2].float().mean((2, 3))[..., None] * torch.arange(1, 5, device=images.device) * torch.pi / 270
        )
        texture = (images[:, 1, 0, :16] - 128.0) / 200  # or the photos of a class would be one burst
        return (torch.cat([phases.cos(), phases.sin()], dim=2).flatten(1) + texture)[:, None]

    monkeypatch.setattr("nanovicis.networks.dinov2.DINOv2.forward", waves)
    shutil.rmtree("shop")
    write_catalogue(Path("shop"), count=36)  # so that each pair of values has held-out photos to retrieve
    quieter = "--feature-noise", 0.5  # the preset's noise suits 1,536 numbers, and drowns the set in these 16
    script(*train, *quieter, "--latent-channels", 4, "--steps", 400, "--sets", 16, "--pairs", 4, "--flow-steps", 8)
    pulled, rows = (scores("run/ckpt.pt", *flags)["rows"] for flags in ([], ["--pull", 0]))
    for name in "  red", "  blue":
        assert rows[name]["accuracy"] > 80 > 55 > rows[name]["wrong_context"]
        assert pulled[name]["accuracy"] > 80  # under any set, the pull keeps what spare directions carry of the query
    assert (
        rows["one concept, copy the query"]["accuracy"] == 100 and rows["one concept, raw neighbours"]["entropy"] < 0.7
    )
    sampler = Sampler.load("run/ckpt.pt")
    numbers = np.arange(324).reshape(3, 3, 36)  # by red, then blue
    for shown, wanted in (numbers[1, :, 0], numbers[0]), (numbers[:, 1, 0], numbers[:, 0]):
        ranking = sampler.rank([f"shop/images/{n}.png" for n in shown], "shop/images/0.png", "shop")
        assert np.isin([int(path.stem) for path, _ in ranking[:108]], wanted).sum() >= 96


def test_preset_small_draws_is_judged_resumes_and_finds_its_table_again(home, train, capsys):
    table = Path("shop/metadata.csv").rename("shop/styles.csv")
    flags = [
        *train,
        "--table",
        table,
        "--model",
        "small",
        "--autoencoder",
        home / "vae",
        *["--image-size", 32, "--head-dim", 16, "--lr-decay", 0],
    ]
    script(*flags, "--out", "unbroken")
    script(*flags, "--steps", 3)
    assert "86 images train and 22 are held out" in capsys.readouterr().out and Path("run/samples.png").exists()
    table.write_text(table.read_text().replace("images/0.png,dark", "images/0.png,bright"))
    script(*flags, "--resume")
    assert "and 1 moved to" in capsys.readouterr().out and losses("run").equal(losses("unbroken"))
    assert "has --attributes blue red" in refusal(*flags, "--resume", "--attributes", "red", "note")
    assert load_checkpoint("run/ckpt.pt").tree["red"] == ["red bright", "red dark", "red middle"]
    report = scores("run/ckpt.pt", "--data", Path("shop").rename("moved"))
    assert (
        "fitted on the training photos" in report["title"]
        and report["rows"]["one concept, copy the query"]["accuracy"] > 90
    )


def test_an_attribute_that_is_held_out_gets_its_own_rows(train):
    assert "green is no attribute" in refusal(*train, "--hold-out", "green")
    assert "is no concept that sets can show" in refusal(*train, "--hold-out", "red+blue")
    script(*train, "--hold-out", "RED", "--latent-channels", 4)
    assert {"held out: red", "held out: red, wrong context"} < set(scores("run/ckpt.pt")["rows"])


def test_a_column_of_splits_is_the_split_and_no_attribute():
    rows = write_catalogue(Path("shop"), count=6)
    marked = [[*row[:3], "Test" if n % 6 == 0 else "train"] for n, row in enumerate(rows)]
    marked[-1][3] = "unsure"
    write_table(Path("shop"), marked)
    assert listed("val") == expected(rows[::6])
    assert listed() == expected(row for n, row in enumerate(rows[:-1]) if n % 6)


@pytest.mark.parametrize(
    ("heading", "marks"),
    [
        ("partition", "012"),
        ("Set", ["0.0", "1.0", "2.0"]),
        ("x", ["train", "eval", "test"]),
        ("subset", ["Training", "dev", "?"]),
    ],
)
def test_a_split_is_known_by_its_heading_or_its_cells_and_unused_rows_are_counted(heading, marks, capsys):
    rows = write_catalogue(Path("shop"), count=6)
    write_table(
        Path("shop"), [[*row[:3], marks[max(0, n % 6 - 3)]] for n, row in enumerate(rows)], [*HEADER[:3], heading]
    )
    assert listed() == expected(row for n, row in enumerate(rows) if n % 6 < 4) and listed("val") == expected(
        rows[4::6]
    )
    assert "Leaving out 9 picture(s) of another split" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("heading", "marks"),
    [
        ("split", "011"),
        ("set", "ABB"),
        ("split", "01234"),
        ("is_train", "110"),
        ("x", ["", "test"]),
        ("x", ["Training", "Training", "PublicTest"]),
    ],
)
def test_a_split_that_could_be_read_two_ways_is_refused(rows, heading, marks):
    write_table(Path("shop"), [[*row[:3], marks[n % len(marks)]] for n, row in enumerate(rows)], [*HEADER[:3], heading])
    with pytest.raises(UserError, match=f"{heading} seems to be the split"):
        listed()


def test_each_split_may_have_its_own_table_with_its_own_spellings():
    rows = write_catalogue(Path("shop"))
    number = {red: n for n, red in enumerate(REDS)}
    one = write_table(Path(), [[a, f"{number[b]}.0", f"{c};x"] for a, b, c, _ in rows[9:]], HEADER[:3], "train.csv")
    two = write_table(
        Path(), [[a, number[b], f"x; {c}"] for a, b, c, _ in rows[:9]], ["file_name", "RED", "blue"], "val.csv"
    )
    assert len(listed(table=[one, two])) == 99
    assert listed("val", table=[one, two]) == {str(n): {"red": "0.0", "blue": "low;x"} for n in range(9)}
    with pytest.raises(UserError, match="Nothing says which split"):
        listed(table=[one.rename("shop/a.csv"), two.rename("shop/b.csv")])


def test_columns_that_name_different_pictures_or_none_are_refused(rows):
    write_table(Path("shop"), [[n, *row[1:3], 35 - n] for n, row in enumerate(rows)], ["id", "red", "blue", "rank"])
    with pytest.raises(UserError, match="id and rank name different pictures"):
        listed()
    shutil.copytree("shop/images", "shop/masks")
    write_table(
        Path("shop"), [[row[0], f"masks/{n}.png", *row[1:3]] for n, row in enumerate(rows)], ["a", "b", "red", "blue"]
    )
    with pytest.raises(UserError, match="a and b name different pictures"):
        listed()
    shutil.rmtree("shop/masks")
    write_table(
        Path("shop"), [[35 - n, f"SKU-{n}", *row[1:3]] for n, row in enumerate(rows)], ["no", "sku", "red", "blue"]
    )
    with pytest.raises(UserError, match="sku has SKU-0"):
        listed()
    exported = [[35 - n, f"/upload/ab12-{n}.png", *row[1:3]] for n, row in enumerate(rows)]
    write_table(Path("shop"), exported, ["id", "image", "red", "blue"])
    with pytest.raises(UserError, match=r"image has /upload/ab12-0.png, and a file is called images/0.png"):
        listed()


@pytest.mark.parametrize("header", [["red", "blue"], ["", "red", "blue"], ["id", "red", "blue"]])
@pytest.mark.parametrize("name", ["{}.PNG", "{:04}", "{}.0"])
def test_names_join_however_a_spreadsheet_spelled_them(rows, header, name, capsys):
    write_table(Path("shop"), [[name.format(n), *row[1:3]] for n, row in enumerate(rows)], header)
    if header[0] != "id" and name != "{}.PNG":  # numbers under no heading may only count the rows
        with pytest.raises(UserError, match="call the right column file_name"):
            listed()
    else:
        assert (
            listed() == expected(rows) and f"{name.format(0)}, dark, low is of images/0.png" in capsys.readouterr().out
        )


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ";"), ("utf-16", "\t")])
def test_excels_encodings_are_read_and_named(rows, encoding, delimiter, capsys):
    write_table(Path("shop"), [[*row[:3], "it\u2019s a café"] for row in rows], encoding=encoding, delimiter=delimiter)
    assert listed() == expected(rows) and "Reading shop/metadata.csv as" in capsys.readouterr().out


def test_json_lines_are_read_and_other_files_get_their_cause(rows):
    for text, cause in (
        ("file_name red blue\n0.png dark low\n", "no cells parted"),
        ("0.png,a,b\n1.png,a,b", "no header"),
    ):
        Path("shop/metadata.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            listed()
    Path("shop/metadata.csv").unlink()
    Path("shop/metadata.jsonl").write_text(
        "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in rows)
    )
    assert listed() == expected(rows)


def test_an_archive_that_holds_each_photo_twice_is_read_once(rows):
    shutil.copytree("shop/images", "shop/archive/images")
    write_table(Path("shop"), [[n, *row[1:]] for n, row in enumerate(rows)], ["id", *HEADER[1:]])
    assert listed() == expected(rows)


def test_a_column_of_one_name_for_every_item_costs_one_lookup_a_row(rows, monkeypatch):
    for n, row in enumerate(rows):
        Path(f"shop/item{n}").mkdir()
        Path("shop", row[0]).rename(f"shop/item{n}/front.png")
    write_table(
        Path("shop"),
        [["front.png", f"item{n}/front.png", *row[1:3]] for n, row in enumerate(rows)],
        ["view", "path", *HEADER[1:3]],
    )
    found, find = [], tables.Names.find
    monkeypatch.setattr(tables.Names, "find", lambda *inputs: found.append(find(*inputs)) or found[-1])
    assert len(shop().files) == 36 and len({id(paths) for paths in found if len(paths) > 1}) == 1


def test_look_alikes_train_and_a_picture_with_conflicting_rows_does_not(rows, capsys):
    for n, row in enumerate(rows[:12]):
        Image.new("RGB", (9, 9), (99, 99, 99 + n)).save(Path("shop", row[0]))
    for row in rows[13], rows[20], rows[30]:
        shutil.copy(Path("shop", rows[12][0]), Path("shop", row[0]))
    dataset = for_training(shop(), CheckpointData(), Cache(Path("cache")), [], "")
    used = {int(dataset.files.path(row).stem) for row in [*dataset.train.rows(), *dataset.held_out.rows()]}
    assert (
        used == set(range(36)) - {12, 13, 20, 30}
        and capsys.readouterr().out.count("3 row(s) that give one picture") == 1
    )


def test_the_photos_of_an_item_stay_together_and_none_is_retrieved_for_another(train):
    rows = write_catalogue(Path("items"), count=24)
    write_table(Path("items"), [[*row[:3], f"{'Aa'[n % 2]}{n // 3}"] for n, row in enumerate(rows)])
    script(*train, "--data", "items", "--latent-channels", 4, "--steps", 1)
    images = held_out_images(*open_model({"ckpt": "run/ckpt.pt"}))
    items = {row: int(images.files.path(row).stem) // 3 for row in images.rows.tolist()}
    trained = np.flatnonzero(np.isin(images.files.digests, load_checkpoint("run/ckpt.pt").seen.digests))
    trained_items = {int(images.files.path(row).stem) // 3 for row in trained}
    assert (
        len(trained) == 216 - 45 and set(items.values()) == set(range(72)) - trained_items and len(trained_items) == 57
    )
    found = Index(images, images.latents).neighbours(images.latents(list(items)), [[row] for row in items], 99)
    assert [{items[row] for row in rows} for rows in found] == [set(items.values()) - {item} for item in items.values()]


@pytest.mark.parametrize(("photos", "attributes"), [(3, []), (3, ["red", "blue"]), (12, ["red", "blue"])])
def test_items_are_known_whether_or_not_the_attributes_are_named(photos, attributes):
    rows = write_catalogue(Path("shop"), count=36)
    write_table(Path("shop"), [[*row[:3], f"item {n // photos}"] for n, row in enumerate(rows)])
    dataset = for_training(shop(attributes=attributes), CheckpointData(), Cache(Path("cache")), [], "")
    train, held_out = ({int(x.path(row).stem) // photos for row in x.rows()} for x in (dataset.train, dataset.held_out))
    assert held_out and not train & held_out


def test_a_split_column_that_says_train_throughout_holds_nothing_out(rows):
    write_table(Path("shop"), [[*row[:3], "train"] for row in rows], [*HEADER[:3], "split"])
    dataset = for_training(shop(), CheckpointData(), Cache(Path("cache")), [], "")
    assert len(dataset.train.rows()) == 36 and not dataset.held_out.classes


def test_nine_of_2000_pictures_are_a_value_of_a_named_column_and_rarer_ones_are_named(capsys):
    kinds = ["cat"] * 9 + ["yeti"] * 2 + ["dog", "eel"] * 995
    Path("shop").mkdir()
    for n in range(2000):
        Path(f"shop/{n}.png").touch()
    write_table(Path("shop"), [[f"{n}.png", kinds[n], n % 3] for n in range(2000)], ["file_name", "kind", "size"])
    assert shop(attributes=["kind", "size"]).concepts["kind"] == ["cat", "dog", "eel"]
    assert "1 value(s) of kind that have under 4 pictures: yeti (2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "word"),
    [(1252, "Extérieur"), (1252, "crème"), (1252, "blå grøn"), (1250, "żółty różowy"), (1251, "синий")],
)
def test_the_letters_of_excels_code_pages_come_out_right(rows, page, word):
    rows = [[name, red, blue.replace("low", word), ""] for name, red, blue, _ in rows]
    write_table(Path("shop"), rows, encoding=f"cp{page}", delimiter=";")
    assert listed() == expected(rows)


def test_a_table_that_ties_with_its_wrong_context_is_told_so(train):
    script(*train, "--latent-channels", 4, "--steps", 1, "--lr", 1e-12, "--muon-lr", 0)
    assert "does not beat the control `wrong context`" in scores("run/ckpt.pt")["notes"][0]


def test_a_wrong_context_never_agrees_on_the_concept_even_through_another_attribute(train):
    rows = write_catalogue(Path("nested"))
    rows = [[*row[:3], "dark" if row[1] == "dark" else "light"] for row in rows]  # the note follows from red
    write_table(Path("nested"), rows)
    script(*train, "--data", "nested", "--latent-channels", 4, "--steps", 1)
    sampler, dataset = open_model({"ckpt": "run/ckpt.pt"})
    sets = dataset.episodes((images := held_out_images(sampler, dataset)).files)
    for title in "note", "red", "blue", "blue+note":
        concept = sets.table.named(title)
        trials = list(AttributeBenchmark([concept], sets, images, Scoring()).trials(wrong_context=True))
        assert len(trials) == 100 and all(sets.table.varying(trial.wrong_context) & set(concept) for trial in trials)
        assert not any(sets.table.varying(trial.context) & set(concept) for trial in trials)


def test_a_fine_tune_keeps_the_data_that_its_flags_leave_open(home, train):
    rows = [[*row[:3], "odd" if n % 2 else "even"] for n, row in enumerate(write_catalogue(Path("other")))]
    table = write_table(Path("other"), rows, name="goods.csv")
    script(*train, "--data", "other", "--table", table, "--attributes", "red", "blue", "--latent-channels", 4)
    script("train.py", "--init", "run/ckpt.pt", "--cache", home / "cache", "--steps", 1)
    first, tuned = load_checkpoint("run/ckpt.pt"), load_checkpoint("runs/table/ckpt.pt")
    assert (tuned.dataset, tuned.tables, tuned.tree) == ("table", ["goods.csv"], first.tree)
    assert tuned.data == first.data


def test_a_splits_table_names_only_that_splits_pictures(rows):
    for split in "train", "val":
        shutil.copytree("shop/images", f"shop/{split}")
    shutil.rmtree("shop/images")
    Path("shop/val/0.png").unlink()
    saved = [[Path(name).name, *rest] for name, *rest in rows]
    both = [
        write_table(Path("shop"), some, name=name) for some, name in [(saved[1:], "train.csv"), (saved, "shop.val.csv")]
    ]
    assert listed(table=both) == listed("val", table=both) == expected(rows[1:])


def test_a_short_header_is_known_though_the_last_column_is_mostly_empty(rows):
    write_table(Path("shop"), [[*row[:3], "" if n else "new"] for n, row in enumerate(rows)], HEADER[1:])
    assert listed() == expected(rows)


@pytest.mark.parametrize("word", ["\u8584\u8377\u7eff", "low\U0001f600"])
def test_utf_8_is_never_taken_for_a_code_page(rows, word):
    rows = [[name, red, blue.replace("low", word), ""] for name, red, blue, _ in rows]
    write_table(Path("shop"), rows)
    assert listed() == expected(rows)


def test_a_workbook_is_no_text(rows):
    with zipfile.ZipFile("shop.xlsx", "w") as workbook:
        workbook.write("shop/metadata.csv")
    with pytest.raises(UserError, match="is not text"):
        listed(table="shop.xlsx")
