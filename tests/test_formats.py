"""Old checkpoints sample, score and resume as they did at the commits that wrote them (format*/record.py)."""

import shutil
import zlib
from pathlib import Path

import helpers
import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    ROOT,
    losses,
    refusal,
    retag,
    script,
    stored,
    training,
    write_goods,
    write_networks,
    write_pairs,
    write_photos,
)
from PIL import Image

from eval import Scoring, evaluate, open_model
from experiments.transformations import Transformations
from experiments.visual_prompting import VisualPrompting
from model import VICIS
from nanovicis.checkpoint import load_checkpoint
from sample import Inference, Sampler
from toy.judge import HELD_OUT, clean_pictures

ONE, TWO, THREE, FOUR, FIVE = FOLDERS = [ROOT / f"tests/format{n}" for n in range(1, 6)]
RETRIEVING = "retrieval", "goods", "clusters", "tuned", "guessed", "albums"
KINDS = {"prompting": VisualPrompting, "transformations": Transformations}
TRAINERS = {"prompting": "experiments/visual_prompting.py train", "transformations": "experiments/transformations.py"}
STORED = [pytest.param(path, id=f"{path.parent.name}-{path.stem}") for path in sorted(ROOT.glob("tests/format*/*.pt"))]
SHOP = ["men/shirts", "men/shoes", "women/shirts", "women/shoes"]


@pytest.fixture(autouse=True)
def their_files(elsewhere):
    write_networks(Path())
    write_photos(Path("photos"), count=20, suffix="bmp")
    write_photos(Path("shop"), SHOP, count=10, suffix="bmp")
    write_pairs(Path("edits"))
    write_goods(Path("goods"))
    Path("flat").mkdir()
    for n, path in enumerate(sorted(Path("photos").rglob("*.bmp"))):
        shutil.copy(path, f"flat/{n}.bmp")
    for name in CLASSES:
        shutil.copytree(f"photos/{name}", f"albums/{Path(name).name}")


def scores(ckpt, *flags):
    """These checkpoints' stand-in encoder sees only a photo's mean colour, so to it each class is a burst."""
    return helpers.scores(ckpt, *flags, "--keep-bursts")


def recorded(ckpt):
    return np.load(ckpt.with_suffix(".npz"))


def resume(ckpt, *flags):
    Path("run").mkdir(exist_ok=True)
    shutil.copy(ckpt, "run/ckpt.pt")
    return *flags, "--out", "run", "--resume", "--steps", 43, "--no-final-score", "--device", "cpu"


@pytest.mark.parametrize("ckpt", STORED)
def test_it_samples_the_same_and_so_does_its_export(home, toy, ckpt):
    script("export.py", "--ckpt", ckpt, "--out", "new.pt")
    folder = home / "toy" if ckpt.stem in ("toy", *RETRIEVING) else Path("photos")
    *context, query = sorted(folder.rglob("*.*"))[:100:20]
    for path in ckpt, "new.pt":
        sampler = Sampler.of(load_checkpoint(path, None), Inference("cpu", "fp32"), KINDS.get(ckpt.stem, VICIS))
        samples = sampler.with_gallery("photos" if ckpt.stem in RETRIEVING else None).generate(
            context, query, samples=3
        )
        np.testing.assert_allclose(np.stack(samples), recorded(ckpt)["samples"], atol=1)
        shutil.rmtree("dino", ignore_errors=True)  # an export stands alone


@pytest.mark.parametrize("ckpt", STORED)
def test_it_resumes_the_same(home, toy, ckpt, capsys):
    folders = {"toy": home / "toy", "transformations": "edits", "shop": "shop", "goods": "goods", "clusters": "flat"}
    data = (folders | {"guessed": "flat", "albums": "albums"}).get(ckpt.stem, "photos")
    dataset = {"toy": "toy", "goods": "table", "guessed": "photos"}.get(ckpt.stem, "folder")
    flags = resume(ckpt, "--dataset", dataset, "--data", data)
    script(*TRAINERS.get(ckpt.stem, "train.py").split(), *flags)
    before = torch.load(ckpt)["training"]["losses"]
    assert losses("run")[:40].equal(before["loss"] if ckpt.parent in (FOUR, FIVE) else before)
    assert {int(state["step"]) for state in training("run").state["adam"]["state"].values()} == {43}
    if ckpt.stem != "toy" or ckpt.parent not in (ONE, TWO):  # an older toy goes on with other episodes
        np.testing.assert_allclose(losses("run")[40:], recorded(ckpt)["losses"], rtol=2e-3)
    header, old, new = (line.split(",") for line in Path("run/log.csv").read_text().splitlines())
    assert len(header) == len(old) == len(new) and (old[0], new[0]) == ("40", "43")
    assert "has changed" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "ckpt",
    [
        ONE / "retrieval.pt",
        *(old / f"{name}.pt" for old in (TWO, THREE) for name in ("retrieval", "tiny", "paper")),
        *(FOUR / f"{name}.pt" for name in ("retrieval", "tuned", "clusters")),
        *(FIVE / f"{name}.pt" for name in ("retrieval", "tuned")),
    ],
)
def test_it_scores_the_same_on_the_split_that_it_was_trained_with(ckpt, monkeypatch):
    monkeypatch.setattr("nanovicis.extras.judges.SMALL", 0)  # the recorded scores are the linear probe's
    table = scores(ckpt, "--data", "photos", *["--episodes", 20] * (ckpt.parent != ONE))
    assert table["per_concept"] == pytest.approx(recorded(ckpt)["per_concept"], abs=0 if ckpt.stem in RETRIEVING else 1)
    assert not any("cannot tell" in note for note in table["notes"])


@pytest.mark.parametrize("name", ["tiny", "paper"])
def test_those_of_format_1_that_draw_are_scored_on_that_split_too(name):
    held_out = 5 * sum(zlib.crc32(f"{n}.bmp".encode()) % 5 == 0 for n in range(20))
    assert scores(ONE / f"{name}.pt", "--data", "photos", "--episodes", 2)["title"].startswith(f"{held_out} held-out")


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_toy_is_scored_by_what_it_draws(home, toy, folder, monkeypatch):
    def draw(self, prompt, samples, *flags, original=Sampler.draw):
        """The model runs, but every second picture gives way to the clean one of its query."""
        pictures = original(self, prompt, samples, *flags)
        rows = torch.cdist(prompt.features, features).argmin(1)
        pictures[::2] = clean_pictures()[HELD_OUT][rows].repeat_interleave(samples, 0)[::2]
        return pictures

    sampler, dataset = open_model({"ckpt": folder / "toy.pt", "data": home / "toy", "flow_steps": 1})
    features = sampler.frozen.features(clean_pictures()[HELD_OUT])
    monkeypatch.setattr(Sampler, "draw", draw)
    assert 50 <= evaluate(sampler, dataset, Scoring(episodes=2, queries=20)).rows["one concept"]["accuracy"] < 65


@pytest.mark.parametrize("folder", [THREE, FOUR, FIVE])
def test_a_table_that_had_look_alikes_left_out_scores_the_same(folder):
    table = scores(folder / "goods.pt", "--data", "goods", "--episodes", 5)
    assert table["accuracy"] == pytest.approx(recorded(folder / "goods.pt")["accuracy"])


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_export_and_a_fine_tuned_model_keep_the_split(folder):
    title = scores(folder / "retrieval.pt", "--data", "photos")["title"]
    script("export.py", "--ckpt", folder / "retrieval.pt", "--out", "small.pt")
    assert scores("small.pt", "--data", "photos")["title"] == title
    script("train.py", "--dataset", "folder", "--data", "photos", "--init", "small.pt", "--steps", 1, "--out", "run")
    assert scores("run/ckpt.pt")["title"] == title


def test_format_1_finds_its_photos_below_train_and_from_another_folder():
    title = scores(ONE / "retrieval.pt", "--data", "photos")["title"]
    shutil.copytree("photos", "split/train")
    assert scores(ONE / "retrieval.pt", "--data", "split")["title"] == title
    write_photos(Path("split/test"), seed=3)
    torch.save(torch.load(ONE / "retrieval.pt") | {"data": "photos"}, "old.pt")
    assert scores("old.pt", "--data", "split/test")["title"].startswith("30 held-out")
    script("train.py", "--dataset", "folder", "--data", "split/test", "--init", "old.pt", "--steps", 1, "--out", "run")
    assert scores("run/ckpt.pt", "--data", "photos")["title"] == title


def test_format_1_on_a_folder_that_has_gained_a_photo_holds_out_none_that_it_trained_on():
    Image.new("RGB", (9, 9)).save("photos/animal/cat/new.bmp")
    script("train.py", "--dataset", "folder", "--data", "photos", "--init", ONE / "retrieval.pt", "--steps", 1)
    script("experiments/other_systems.py", "export", "--ckpt", "runs/folder/ckpt.pt", "--episodes", 9)
    trained_on = [path for path in Path("photos").rglob("*.bmp") if zlib.crc32(path.name.encode()) % 5]
    asked = {Image.open(path).tobytes() for path in Path("episodes").glob("0*/*.png")}
    assert len(asked) > 5 and not asked & {Image.open(path).tobytes() for path in trained_on}
    assert "cannot tell all the photos" in scores("runs/folder/ckpt.pt")["notes"][-1]


def test_format_2_knows_copies_while_its_photos_are_there_and_says_so_when_they_are_not():
    title = scores(TWO / "retrieval.pt", "--data", "photos", "--cache", "one")["title"]
    torch.save(torch.load(TWO / "retrieval.pt") | {"data": "photos"}, "old.pt")
    retag(shutil.copytree("photos", Path("retagged")))
    assert scores("old.pt", "--data", "retagged", "--cache", "two")["title"] == title
    shutil.rmtree("photos")
    assert "80 of its training photos only by their bytes" in scores("old.pt", "--data", "retagged")["notes"][-1]


def test_a_true_tree_that_looks_like_splits_needs_no_flag_with_its_checkpoint():
    assert scores(TWO / "shop.pt", "--data", "shop", "--episodes", 2)["title"].startswith("8 held-out photos, 3")
    torch.save(torch.load(TWO / "shop.pt") | {"data": "shop"}, "old.pt")
    script("train.py", "--init", "old.pt", "--steps", 1)


def test_an_old_run_goes_on_when_its_encoder_has_moved():
    Path("dino").rename("moved")
    flags = resume(TWO / "retrieval.pt", "--data", "photos")
    assert "give its new place to export.py as --encoder" in refusal("train.py", *flags, "--encoder", "no/such/folder")
    script("export.py", "--ckpt", TWO / "retrieval.pt", "--encoder", "moved", "--out", "new.pt")
    script("train.py", *flags, "--encoder", "moved")
    np.testing.assert_allclose(losses("run")[40:], recorded(TWO / "retrieval.pt")["losses"], rtol=2e-3)
    shutil.rmtree("moved")
    assert scores("new.pt", "--data", "photos")["per_concept"] == recorded(TWO / "retrieval.pt")["per_concept"]


def test_an_old_run_that_began_from_nothing_is_not_taken_for_a_fine_tuning():
    flags = resume(TWO / "retrieval.pt", "--data", "photos", "--init", TWO / "tiny.pt")
    assert "did not begin from" in refusal("train.py", *flags)


def test_a_fine_tune_of_an_old_checkpoint_keeps_its_hierarchy_and_its_attributes():
    for name, data in ("tuned", "photos"), ("goods", "goods"):
        torch.save((old := torch.load(FOUR / f"{name}.pt")) | {"data": data}, "old.pt")
        script("train.py", "--init", "old.pt", "--steps", 1, "--out", f"run of {name}")
        assert stored(f"run of {name}").tree == old["tree"]


def test_a_run_on_clusters_ranks_asks_for_labels_and_is_exported_without_its_centres():
    ckpt = FOUR / "clusters.pt"
    assert len(Sampler.load(ckpt).rank("photos/animal/cat", "flat/0.bmp", "flat")) == 100
    assert "A score needs true labels" in refusal("eval.py", "--ckpt", ckpt, "--data", "flat")
    script("export.py", "--ckpt", ckpt, "--out", "new.pt")
    assert b"centres" in ckpt.read_bytes() and b"centres" not in Path("new.pt").read_bytes()


def test_a_run_on_a_camera_roll_with_a_folder_of_copies_resumes():
    shutil.copytree("flat", "library/Camera Roll")
    shutil.copytree("flat", "library/Favourites", ignore=shutil.ignore_patterns("*[1-7].bmp"))
    script("train.py", *resume(FOUR / "clusters.pt", "--dataset", "folder", "--data", "library"))
    np.testing.assert_allclose(losses("run")[40:], recorded(FOUR / "clusters.pt")["losses"], rtol=2e-3)


def test_a_run_that_kept_its_guesses_to_itself_says_so_and_its_fine_tune_takes_the_corrected_table(capsys):
    Path("split/val").mkdir(parents=True), Path("run").mkdir()
    (Path("flat").rename("split/train") / "0.bmp").rename("split/val/0.bmp")
    rows = [f"{path.relative_to('split')},mine {n % 2},{n % 3}" for n, path in enumerate(Path("split").glob("*/*"))]
    Path("run/metadata.csv").write_text("\n".join(["file_name,kind,colour", *rows]))
    script("train.py", *resume(FIVE / "guessed.pt", "--data", "split"))  # its val/ had trained too
    assert "run/metadata.csv has changed" in capsys.readouterr().out
    script("train.py", "--init", "run/ckpt.pt", "--out", "tuned", "--steps", 1)
    assert stored("tuned").tree["kind"] == ["kind mine 0", "kind mine 1"]
