"""--dataset table: tables as people keep them, episodes that never hang, and a model that follows either attribute."""

import csv
import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refusal, scores, script, training
from PIL import Image

from data import AttributeEpisodes
from eval import open_model
from nanovicis.attributes import Attributes
from nanovicis.cache import Cache
from nanovicis.catalogue import Table
from nanovicis.checkpoint import load
from nanovicis.datasets import Source
from nanovicis.quiz import Quiz
from nanovicis.splits import Seen
from nanovicis.trials import Scoring
from sample import Opening, Sampler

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
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{n}.png")
        rows.append([f"images/{n}.png", red, blue, f'Number {n},\nwith "two" lines'])
    write_table(root, rows)
    return rows


@pytest.fixture
def rows():
    return write_catalogue(Path("shop"), count=4)


def listed(split="train", **source):
    files = Table(Source(data=Path("shop"), **source), Cache("cache"), Seen(), {}).listing(split)
    return {files.path(row).stem: json.loads(label) for row, label in enumerate(files.labels())}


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
    assert "blue: 3 values on 35 pictures, leaving out 1 rare value(s) in 1 cell(s) and 2 empty cell(s)" in output


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ("images/0.png,bright,low\n", {}, "line 74, and line 2 differ on images/0.png"),
        ('images/0.png,"dark,low\nimages/1.png,dark,low\n', {}, "quote that does not close, at or after line 74"),
        ("", {"attributes": ["red", "green"]}, "needs one column green, and has 0"),
        ("", {"attributes": ["red", "note"]}, "note has no two values"),
        ("", {"attributes": ["red"]}, "gives 1 attribute"),
        ("", {"table": Path("none.csv")}, "none.csv is not a file"),
    ],
)
def test_a_bad_table_gets_one_sentence(rows, extra, options, cause):
    with open("shop/metadata.csv", "a") as file:
        file.write(extra)
    with pytest.raises(ValueError, match=cause):
        listed(**options)


@pytest.mark.parametrize("named", [str, lambda p: Path(p).stem])
@pytest.mark.parametrize("first", [0, 1])
def test_numbers_of_rows_are_not_taken_for_names_of_pictures(rows, first, named):
    saved = [[red, blue, named(name)] for name, red, blue, _ in reversed(rows)]
    header = ["Unnamed: 0", "red", "blue", "image"]
    write_table(Path("shop"), [[n, *row] for n, row in enumerate(saved, first)], header)
    assert listed() == expected(rows)
    write_table(Path("shop"), [[n, *row] for n, row in enumerate(saved, first) if n != 5], header)
    with pytest.raises(ValueError, match="Unnamed: 0 and image name different pictures"):
        listed()
    write_table(Path("shop"), [row[:2] for row in saved], header[1:3])
    with pytest.raises(ValueError, match=r"No column of shop/metadata.csv names a picture"):
        listed()


def test_a_row_that_is_repeated_in_capitals_is_one_row(rows):
    write_table(Path("shop"), [*rows, [rows[0][0], *map(str.upper, rows[0][1:])]])
    assert listed() == expected(rows)


def test_splits_have_their_own_tables_or_share_one(rows):
    for split in "train", "test":
        shutil.copytree("shop/images", f"shop/{split}/images")
    shutil.rmtree("shop/images")
    with pytest.raises(ValueError, match=r"may be test/images/0.png or train/images/0.png"):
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
        phases = images[:, ::2].float().mean((2, 3))[..., None] * torch.arange(1, 5) * torch.pi / 270
        return torch.cat([phases.cos(), phases.sin()], dim=2).flatten(1)[:, None]

    monkeypatch.setattr("nanovicis.pretrained.DINOv2.forward", waves)
    shutil.rmtree("shop")
    write_catalogue(Path("shop"), count=36)  # so that each pair of values has held-out photos to retrieve
    script(*train, "--latent-channels", 4, "--steps", 400, "--sets", 16, "--pairs", 4, "--flow-steps", 8)
    rows = scores("run/ckpt.pt")["rows"]
    for name in "red", "blue":
        assert rows[f"  {name}"]["accuracy"] > 80 > 55 > rows[f"  {name}"]["wrong_context"]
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
        "--image-size",
        32,
        "--decay",
        0,
    ]
    script(*flags, "--out", "unbroken")
    script(*flags, "--steps", 3)
    assert "86 images train and 22 are held out" in capsys.readouterr().out and Path("run/samples.png").exists()
    table.write_text(table.read_text().replace("images/0.png,dark", "images/0.png,bright"))
    script(*flags, "--resume")
    assert "1 photo(s) moved to" in capsys.readouterr().out and training("run").losses.equal(
        training("unbroken").losses
    )
    assert "has --attributes blue red" in refusal(*flags, "--resume", "--attributes", "red", "note")
    assert load("run/ckpt.pt").concepts["red"] == ["red bright", "red dark", "red middle"]
    report = scores("run/ckpt.pt", "--data", Path("shop").rename("moved"))
    assert "fitted on the training photos" in report["title"] and "right on blue 100%" in report["notes"][1]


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
    write_table(Path("shop"), [*marked, [*rows[0][:3], "train"]])
    with pytest.raises(ValueError, match=r"and line 2 differ on images/0.png"):
        listed()


@pytest.mark.parametrize(("other", "held_out"), [("dev", "dev"), ("test", "val")])
def test_rows_of_a_split_that_is_not_used_are_counted(other, held_out, capsys):
    rows = write_catalogue(Path("shop"), count=6)
    marked = [[*row[:3], {0: other, 1: held_out}.get(n % 6, "train")] for n, row in enumerate(rows)]
    write_table(Path("shop"), marked, [*HEADER[:3], "split"])
    assert listed() == expected(row for n, row in enumerate(rows) if n % 6 > 1)
    assert f"Leaving out {18 if other == 'dev' else 9} picture(s)" in capsys.readouterr().out


def test_a_wrong_context_never_agrees_on_the_concept_even_through_another_attribute(train):
    rows = write_catalogue(Path("nested"))
    rows = [[*row[:3], "dark" if row[1] == "dark" else "light"] for row in rows]  # the note follows from red
    write_table(Path("nested"), rows)
    script(*train, "--data", "nested", "--latent-channels", 4, "--steps", 1)
    quiz = Quiz(*open_model(Opening(ckpt=Path("run/ckpt.pt")), Source()), Scoring(), None)
    for title in "note", "red", "blue", "blue+note":
        concept = quiz.table.named(title)
        questions = quiz.draw([concept], wrong_context=True)
        assert all(quiz.table.varying(question.context) & set(concept) for question in questions)
        assert len(questions) == quiz.queries


def test_a_fine_tune_keeps_the_data_that_its_flags_leave_open(home, train):
    rows = [[*row[:3], "odd" if n % 2 else "even"] for n, row in enumerate(write_catalogue(Path("other")))]
    table = write_table(Path("other"), rows, name="goods.csv")
    script(*train, "--data", "other", "--table", table, "--attributes", "red", "blue", "--latent-channels", 4)
    script("train.py", "--init", "run/ckpt.pt", "--cache", home / "cache", "--steps", 1)
    first, tuned = load("run/ckpt.pt"), load("runs/table/ckpt.pt")
    assert (tuned.dataset, tuned.table, tuned.concepts) == ("table", "goods.csv", first.concepts)
    assert tuned.seen.folder == first.seen.folder
