"""eval.py: its episodes, its judges, and which photos count as held out."""

import io
import json
import shutil
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    COLOURS,
    ROOT,
    finish,
    list_split,
    losses,
    refusal,
    retag,
    scores,
    script,
    start,
    stored,
    torchrun,
    training,
    write_photos,
)
from PIL import Image

from eval import Scoring, TreeBenchmark, held_out_images, open_model
from nanovicis.datasets import duplicates
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.folders import list_images
from nanovicis.datasets.images import CELLS, read_images
from nanovicis.extras.judges import cnn_judge, linear_probe
from toy.judge import clean_pictures
from toy.make_shapes import LABELS


def test_the_context_steers_retrieval_and_two_ranks_score_as_one(home, retrieval_run):
    flags = ["--ckpt", retrieval_run / "ckpt.pt", "--cache", home / "cache", "--episodes", 30, "--device", "cpu"]
    flags += [
        "--pull",
        0,
    ]  # the stand-in classes lie apart along any direction, so the pull would keep them under any set
    script("eval.py", *flags, "--json", "one.json")
    finish(start(*torchrun("--nproc_per_node=2"), ROOT / "eval.py", *flags, "--json", "two.json"))
    one, two = (json.loads(Path(name).read_text())["rows"] for name in ("one.json", "two.json"))
    assert one == two
    assert one["VICIS, retrieval"]["per_concept"] > 80
    assert one["VICIS, retrieval"]["per_concept"] > one["wrong context"]["per_concept"] + 15


def test_the_smallest_classes_leave_retrieval_a_right_answer(home, retrieval_run):
    write_photos(Path("few/val"), count=2, seed=3)
    script("eval.py", "--ckpt", retrieval_run / "ckpt.pt", "--data", "few", "--json", "out.json")
    rows = json.loads(Path("out.json").read_text())["rows"]
    assert rows["raw DINOv2 neighbours"]["per_concept"] == 100  # the stand-in classes lie far apart


def test_predictions_are_scored_from_the_command_line():
    Path("tree.json").write_text('{"animal": ["cat", "dog"]}')
    Path("p.csv").write_text("concept,query,predicted\nanimal,cat,cat\nanimal,dog,dog\nanimal,dog,\n")
    script("eval.py", "--predictions", "p.csv", "--hierarchy", "tree.json", "--json", "out.json")
    assert json.loads(Path("out.json").read_text())["per_concept"] == 75


@pytest.mark.parametrize(("small", "judge"), [(64, "a small CNN"), (0, "a linear probe")])
def test_a_drawing_model_beats_its_control_under_either_judge(learned_run, monkeypatch, small, judge):
    monkeypatch.setattr("nanovicis.extras.judges.SMALL", small)
    table = scores(learned_run / "ckpt.pt")
    assert judge in table["title"]
    assert table["per_concept"] > 85 > 60 > table["rows"]["wrong context"]["per_concept"]
    assert "fitted on the training photos" in table["title"] and table["rows"]["copy the query"]["per_concept"] == 100
    assert table["notes"][0].endswith("so it does use the set.")


def test_a_judge_that_has_only_the_held_out_photos_does_not_judge_those(learned_run):
    table = scores(learned_run / "ckpt.pt", "--data", write_photos(Path("new"), seed=8))
    assert (
        "for want of others" in table["title"] and "copy the query" not in table["rows"] and table["per_concept"] > 80
    )


def test_the_linear_judge_weighs_a_rare_class_like_a_common_one():
    features = torch.randn(1050, 1, generator=torch.Generator().manual_seed(0))
    features[1000:] += 2
    probe = linear_probe(features, np.repeat(["common", "rare"], [1000, 50]))
    assert probe(torch.tensor([[0.7], [1.3]])).tolist() == ["common", "rare"]


def test_every_option_of_the_papers_tables_reaches_the_episodes(tiny_run):
    def trials(**options):
        sampler, dataset = open_model({"ckpt": tiny_run / "ckpt.pt"})
        return TreeBenchmark(dataset, held_out_images(sampler, dataset), Scoring(episodes=20, **options))

    clean, noisy = list(trials(set_size=3).trials()), list(trials(set_size=3, noise=2).trials())
    changed = [
        sum(a != b for a, b in zip(x.context, y.context, strict=True)) for x, y in zip(clean, noisy, strict=True)
    ]
    assert max(changed) == 2 and np.mean(changed) > 1.9 and {len(trial.context) for trial in noisy} == {3}
    assert [trial.query for trial in clean] == [trial.query for trial in noisy]
    other = write_photos(Path("sketches"), count=2, seed=2)
    elsewhere = trials(subtree="animal", context_data=other, query_data=other)
    assert {trial.task[0] for trial in elsewhere.trials()} == {"animal", "animal/dog"}
    assert elsewhere.context.files.root == elsewhere.queries.files.root == other
    usual, short = trials(), trials(episode_fraction=0.01)
    assert len(list(usual.trials())) == 12 * 20 and len(list(short.trials())) == 12 * 2
    labels = usual.labels
    shown = {
        (trial.task[0], labels[row][:6]) for trial in usual.trials(wrong_context=True) for row in trial.wrong_context
    }
    assert shown == {("animal", "vehicl"), ("animal/dog", "vehicl"), ("vehicle", "animal")}


@pytest.fixture
def train(common):
    return partial(script, "train.py", *common, "--latent-channels", 8, "--data", "photos", "--out", "run")


def held_out(*flags):
    return int(scores("run/ckpt.pt", *flags)["title"].split()[0])


@pytest.mark.parametrize(("count", "fifth"), [(16, 3), (30, 6)])
def test_a_real_fifth_of_each_class_is_held_out_and_the_run_ends_with_its_score(train, capsys, count, fifth):
    write_photos(Path("photos"), count=count)
    train("--final-score")
    output = capsys.readouterr().out
    assert f"{5 * (count - fifth)} images train and {5 * fifth} are held out" in output and "wrong context" in output
    assert {len(digests) for digests in training("run").photos.values()} == {count - fifth}
    assert ("too few to tell" in output) == (fifth < 5)


def test_a_photo_that_was_trained_on_is_never_held_out_whatever_it_is_called(train):
    for path in list(write_photos(Path("photos"), count=10).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    train()
    assert held_out() == 10
    for number, path in enumerate(list(Path("photos").rglob("*.png"))):
        path.rename(path.with_stem(f"renamed {number}"))
    assert held_out() == 10
    assert held_out("--data", write_photos(Path("new"), count=7, seed=5)) == 35
    train("--init", shutil.move("run/ckpt.pt", "first.pt"), "--data", "new")
    assert held_out("--data", "photos") == 10  # a fine-tuned model remembers the first run's photos too


def write_smooth_photos(root, count):
    """Unlike noise, they survive being resized. Those of a class have one mean colour, which would otherwise drown
    their patterns, and make some pairs look like a burst."""
    rng = np.random.RandomState(0)
    for path in sorted(write_photos(root, count=count).rglob("*.png")):
        pattern = rng.uniform(-40, 40, (6, 8, 3))
        blocks = (
            COLOURS[CLASSES.index(path.parent.relative_to(root).as_posix())] + pattern - pattern[:, 1:7].mean((0, 1))
        )
        Image.fromarray(blocks.clip(0, 255).astype(np.uint8)).resize((400, 300), Image.Resampling.BICUBIC).save(path)
    return root


def test_a_retagged_converted_or_resized_training_photo_is_never_held_out(train):
    paths = sorted(write_smooth_photos(Path("photos"), 10).rglob("*.png"))
    train()
    retag(Path("photos"))
    assert held_out("--data", "photos", "--cache", "new") == 10
    for path, suffix, size in zip(paths, cycle([".jpg", ".webp", ".gif"]), cycle([(128, 96), (224, 224)])):
        Image.open(path).resize(size, Image.Resampling.BILINEAR).save(path.with_suffix(suffix))
        path.unlink()
    assert held_out("--data", "photos", "--cache", "newer") == 10


def test_an_export_shows_no_photo_and_its_score_says_what_it_cannot_tell(train):
    write_smooth_photos(Path("photos"), 10)
    train()
    thumbnails = stored("run").seen.thumbnails
    script("export.py", "--ckpt", shutil.move("run/ckpt.pt", "whole.pt"), "--out", "run/ckpt.pt")
    for name, count in ("whole.pt", 40), ("run/ckpt.pt", 0):
        assert sum(one.tobytes() in Path(name).read_bytes() for one in thumbnails) == count
    assert stored("run").training is None
    retag(shutil.copytree("photos/animal/cat", Path("photos/animal/cat/copies")))
    for path in Path("photos/animal/cat/copies").iterdir():
        path.rename(f"photos/animal/cat/copy of {path.name}")
    assert held_out("--data", "photos") == 10  # the originals tell their copies
    assert "only by their bytes" in scores("run/ckpt.pt", "--data", retag(Path("photos")))["notes"][-1]


def test_a_small_copy_of_a_photo_trains_but_is_never_scored(train, capsys):
    paths = sorted(write_smooth_photos(Path("photos").resolve(), 40).rglob("*.png"))
    for path in paths:
        Image.open(path).resize((128, 96)).save(path.with_suffix(".jpg"))
    train()
    assert "320 images train and 80 are held out" in capsys.readouterr().out
    sampler, dataset = open_model({"ckpt": "run/ckpt.pt"})
    files = held_out_images(sampler, dataset).files
    trained = {files.path(row).with_suffix("") for row in np.flatnonzero(np.isin(files.digests, dataset.seen.digests))}
    scored = [files.path(row).with_suffix("") for row in files.rows()]
    assert sorted(scored) == sorted({path.with_suffix("") for path in paths} - trained)


def test_folders_that_overlap_widely_are_a_table_but_a_few_copies_train(train):
    write_photos(Path("photos"), count=10)
    shutil.copy("photos/animal/cat/0.png", "photos/vehicle/bus/cat.png")
    train()
    for top in "kind", "colour":
        write_photos(Path("both", top), [f"{top} {n}" for n in range(3)], 10)
    assert "for --dataset table" in refusal("train.py", *train.args[1:], "--data", "both", "--out", "other")


def test_a_fine_tune_calls_held_out_only_what_its_start_held_out_too(train):
    write_photos(Path("photos"), count=20)
    for start_flags, title in ([], "not in this fine-tune"), (["--hold-out", "animal/dog"], "held out"):
        train("--out", "first", *start_flags)
        train("--init", "first/ckpt.pt", "--hold-out", "animal/dog")
        assert [row for row in scores("run/ckpt.pt")["rows"] if row.endswith(": animal/dog")] == [
            f"{title}: animal/dog"
        ]
        shutil.rmtree("first"), shutil.rmtree("run")


def test_the_search_finds_near_duplicates_of_others_and_of_earlier_ones(monkeypatch):
    monkeypatch.setattr(duplicates, "BLOCK", 3)
    rng = np.random.default_rng(0)
    others = (rng.integers(40, 140, (300, 1)) + rng.integers(0, 80, (300, CELLS))).astype(np.uint8)
    copies = (others[::3] + rng.integers(-3, 4, (100, 1)) + rng.integers(-1, 2, (100, CELLS))).astype(np.uint8)
    copies[50:, 7] += 20  # one cell that differs clearly makes another photo
    assert duplicates.near_duplicates(copies, others).tolist() == [True] * 50 + [False] * 50
    both = np.concatenate([others, copies])
    assert np.flatnonzero(duplicates.near_duplicates(both, others[:0])).tolist() == list(range(300, 350))


def test_a_node_that_is_held_out_never_trains_and_gets_its_own_rows(train, capsys):
    write_photos(Path("photos"), count=20)
    assert "--hold-out dog is not in the tree" in refusal("train.py", *train.args[1:], "--hold-out", "dog")
    train("--hold-out", "animal/dog", "--steps", 3)
    train("--hold-out", "animal/dog", "--resume")
    assert set(training("run").photos) == {"animal/cat", "vehicle/bus", "vehicle/café car"}
    table = scores("run/ckpt.pt")
    assert table["title"].startswith("12 held-out photos, 2 concepts") and "has changed" not in capsys.readouterr().out
    assert table["rows"]["held out: animal/dog, raw DINOv2 neighbours"]["per_concept"] == 100
    assert {"held out: animal/dog", "held out: animal/dog, wrong context"} < set(table["rows"])


def test_a_table_is_printed_and_saved_in_an_encoding_that_lacks_its_letters(train, monkeypatch):
    write_photos(Path("photos"), ["żółw/a", "żółw/b", "łoś/c", "łoś/d"], 10)
    train()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert "  żółw" in scores("run/ckpt.pt")["rows"] and b"\\u017c\xf3\\u0142w" in printed.getvalue()


def test_without_its_val_folder_a_model_is_not_scored_on_training_photos(home, train):
    shutil.copytree(home / "my photos", "photos")
    shutil.copy("photos/train/animal/cat/0.png", "photos/val/animal/cat/leak.png")
    train()
    assert held_out() == 60
    shutil.rmtree("photos/val")
    assert "no held-out photo that is new to the model" in refusal("eval.py", "--ckpt", "run/ckpt.pt")


def test_a_class_outside_the_tree_is_named_and_neither_counted_nor_retrieved(home, train, capsys):
    shutil.copytree(home / "my photos", "photos")
    Path("photos/val/animal/cat").rename("photos/val/animal/Katze")
    write_photos(Path("photos/train"), ["vehicle/van"], count=2, seed=7)
    train()
    assert held_out() == 48
    output = capsys.readouterr().out
    assert "not in the tree: animal/Katze" in output and "not in the tree: vehicle/van" in output


def test_our_outputs_inside_the_data_folder_are_no_data(train):
    before = list(list_images(write_photos(Path("photos"), count=10)))
    train("--out", "photos/runs/one", "--cache", "photos/cache")
    flags = ["--ckpt", "photos/runs/one/ckpt.pt", "--context", *before[:2], "--query", before[2], "--gallery", "photos"]
    for out in "photos/results", "photos/animal/cat/results":
        script("sample.py", *flags, "--out", out)
    script("eval.py", *flags[:2], "--json", "photos/scores/one.json")
    assert list(list_images(Path("photos"))) == before == list(list_split(Path("photos"), "train", True))


def test_a_table_replaces_only_a_table(tiny_run):
    Path("tree.json").write_text('{"a": ["b", "c"]}')
    for path in Path(shutil.copy(tiny_run / "ckpt.pt", "best.pt")), Path("tree.json"):
        before = path.read_bytes()
        assert f"would overwrite {path}" in refusal("eval.py", "--ckpt", tiny_run / "ckpt.pt", "--json", path)
        assert path.read_bytes() == before


def test_a_val_folder_that_cannot_be_used_does_not_stop_training(train, capsys):
    write_photos(Path("photos/train"))
    write_photos(Path("photos"), ["val"], seed=1)
    train("--final-score")
    assert "has no validation set" in capsys.readouterr().out and len(losses("run")) == 6


@pytest.mark.parametrize("preset", ["toy", "tiny", "retrieval"])
def test_an_untrained_model_does_not_beat_its_wrong_context(toy, tiny, common, preset, monkeypatch):
    def nearest_clean_picture(pictures):
        """The toy's own judge refuses all that an untrained model draws, and 0 against 0 would show nothing."""
        return np.array(LABELS)[torch.cdist(pictures.flatten(1) / 1, clean).argmin(1)]

    clean = clean_pictures().flatten(1) / 1
    monkeypatch.setattr("toy.judge.judge", nearest_clean_picture)
    flags = {"toy": [*toy, "--fit-steps", 300], "tiny": tiny, "retrieval": [*common, "--latent-channels", 8]}[preset]
    script("train.py", *flags, "--steps", 1, "--lr", 1e-12, "--muon-lr", 0, "--out", "run")
    table = scores("run/ckpt.pt", "--episodes", 5 if preset == "toy" else 40, "--queries", 60)
    assert "does not beat the control `wrong context`" in table["notes"][0]
    assert table["accuracy" if preset == "toy" else "per_concept"] > 5


def test_the_cnn_tells_left_from_right():
    rng = np.random.default_rng(0)
    for n in range(120):
        pixels = rng.integers(100, size=(16, 16), dtype=np.uint8)
        pixels[:, 8 * (n % 2) :][:, :8] += 100
        Image.fromarray(pixels).save(f"{n:03}.png")
    files, sides = list_images(Path()), np.arange(120)[:, None] % 2
    judge = cnn_judge(files, sides, 16, Cache(Path("cache")))
    assert (judge(read_images(files, 16)) == sides).mean() > 0.95
