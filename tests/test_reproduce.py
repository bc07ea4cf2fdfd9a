"""experiments/reproduce.py, and the notebook."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, copy_of_the_code, finish, refusal, script, start, write_faces

from experiments.reproduce import Job, verdict


@pytest.mark.parametrize(("ours", "word"), [(16, "holds"), (14, "not shown"), (6, "not shown"), (4, "fails")])
def test_a_claim_must_beat_its_control_by_the_joint_interval(ours, word):
    assert word in verdict({"a": ours, "a_ci": 3}, "a", {"b": 10, "b_ci": 4}, "b")


def test_a_tie_holds_only_where_the_claim_says_so():
    assert verdict({"a": 9, "a_ci": 3}, "a", {"b": 10}, "b", tie_holds=True) == "holds"
    assert "fails" in verdict({"a": 6, "a_ci": 3}, "a", {"b": 10}, "b", tie_holds=True)


def test_a_model_that_has_trained_further_is_scored_again(tiny, tiny_run):
    def folder():
        return Job("score", ["eval.py", "--ckpt", Path("run/ckpt.pt")], Path("out")).folder()

    shutil.copytree(tiny_run, "run")
    assert (first := folder()) == folder()
    script("train.py", *tiny, "--out", "run", "--resume", "--steps", 7)
    assert folder() != first


def test_a_missing_folder_is_refused_before_anything_runs():
    assert "correct --cub" in refusal("experiments/reproduce.py", "--cub", "nowhere") and not Path("runs").exists()


@pytest.mark.slow
def test_the_page_has_a_row_for_all_of_the_paper_and_a_second_call_runs_nothing(capsys):
    flags = ["--steps", 20, "--episodes", 2, "--flow-steps", 2]
    script("experiments/reproduce.py", *flags)
    page = Path("runs/reproduce/paper.md").read_text("utf-8")
    places = " ".join(re.findall(r"^(?:\| )?((?:Tab|Fig|App)[^|\n]*)", page, re.M))
    for kind, numbers in ("Tab", "1234ABCDE"), ("Fig", "123456789AB"), ("App", "GI"):
        assert set(numbers) <= set("".join(re.findall(rf"{kind}\. (\w(?:, \w\b)*)", places)))
    assert "needs `--imagenet`" in page and "cut short by" in page
    assert re.search(r"It keeps one concept .*(fails|not shown)", page)  # 20 steps learn nothing
    assert all(Path("runs/reproduce", name).exists() for name in re.findall(r"\]\((.*?)\)", page))
    capsys.readouterr()
    script("experiments/reproduce.py", *flags)
    assert "python" not in capsys.readouterr().out and Path("runs/reproduce/paper.md").read_text("utf-8") == page


@pytest.mark.slow
def test_the_notebook_runs_on_a_short_model_and_draws_what_it_shows(home):
    import nbformat
    from nbclient import NotebookClient

    def pictures(notebook):
        return [sum("image/png" in x.get("data", {}) for x in cell.get("outputs", [])) for cell in notebook.cells]

    clone = copy_of_the_code(Path("clone").resolve())
    (clone / "docs").mkdir()
    finish(start(clone / "toy/make_shapes.py", "--out", clone / "data/toy"))
    short = ["--steps", 50, "--fit-steps", 100, "--no-final-score"]
    script("train.py", "--data", clone / "data/toy", "--out", clone / "runs/toy", *short)
    animals, encoder = clone / "data/animals", ["--encoder", home / "dino"]
    script("toy/make_animals.py", "--source", write_faces(Path("faces")), "--out", animals, *encoder)
    script("train.py", "--dataset", "animals", "--data", animals, "--out", clone / "runs/animals", *short, *encoder)
    notebook = nbformat.read(ROOT / "docs/walkthrough.ipynb", 4)
    shown = pictures(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": clone / "docs"}}).execute()
    assert pictures(notebook) == shown and sum(shown) >= 5
