"""sample.py and the Python API."""

import math
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, nearest_class, read_image, refusal, script, write_photos
from PIL import Image
from torch import nn

from nanovicis.datasets import images
from nanovicis.decoder import Prompt
from nanovicis.extras.retrieval import Gallery
from sample import Sampler


def pictures_in(folder):
    return sorted(path.name for path in Path(folder).glob("*.png"))


@pytest.mark.parametrize("run", ["toy_run", "tiny_run"])
def test_sampling_is_seeded_takes_any_size_and_spares_other_files(home, request, run):
    photos = home / "my photos/val/animal"
    flags = ["--ckpt", request.getfixturevalue(run) / "ckpt.pt", "--context", photos / "dog", "--samples", 2]
    flags += ["--query", photos / "cat/0.png"]
    for out, seed in ("a", 0), ("b", 1), ("b", 0), ("c", 1):
        script("sample.py", *flags, "--out", out, "--seed", seed)
    assert Path("a/1.png").read_bytes() == Path("b/1.png").read_bytes() != Path("c/1.png").read_bytes()
    script("sample.py", *flags, "--out", "a", "--samples", 1)
    assert pictures_in("a") == ["0.png", "grid.png"]
    assert "would overwrite" in refusal("sample.py", *flags, "--out", write_photos(Path(), ["mine"]) / "mine")


def test_retrieval_returns_photos_of_the_gallery_but_never_an_input(home, retrieval_run):
    photos = home / "my photos/val"
    flags = [
        "--ckpt",
        retrieval_run / "ckpt.pt",
        "--context",
        photos / "animal/dog",
        "--query",
        photos / "animal/cat/0.png",
    ]
    assert "--gallery" in refusal("sample.py", *flags)
    Path("gallery").mkdir()
    shutil.copy(photos / "animal/cat/0.png", "gallery/copy of the query.png")
    Image.new("RGB", (9, 9), "red").save("gallery/red.png")
    script("sample.py", *flags, "--gallery", "gallery")
    assert {Image.open(f"samples/{i}.png").getpixel((4, 4)) for i in range(8)} == {(255, 0, 0)}


def test_the_notebook_lines_of_the_readme(home, toy_run):
    Path("runs").mkdir()
    Path("runs/toy").symlink_to(toy_run)
    Path("data").mkdir()
    Path("data/toy").symlink_to(home / "toy")
    lines, names = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1], {}
    exec(lines, names)
    assert [picture.size for picture in names["pictures"]] == [(36, 36)] * 8
    assert names["coordinates"].shape == (1, 8)
    directions = names["vicis"].directions(names["context"])
    mapped = names["vicis"].model.query_map(names["vicis"].features([names["query"]])).numpy()
    np.testing.assert_allclose(mapped @ directions.T, names["coordinates"], atol=1e-5)
    assert (names["vicis"].coordinates(names["context"], names["query"]) == names["coordinates"]).all()


def test_the_papers_architecture_keeps_what_the_set_asks_for(home, learned_run):
    sampler, photos = Sampler.load(learned_run / "ckpt.pt"), home / "my photos/val"

    def drawn(*context):
        pictures = sampler.generate([photos / name / "1.png" for name in context], photos / "animal/dog/pug/0.png", 40)
        return Counter(map(nearest_class, pictures))

    assert drawn("animal/dog/husky", "animal/dog/pug")["animal/dog/pug"] >= 36
    broad = drawn("animal/cat", "vehicle/bus")
    assert broad["animal/dog/pug"] <= 24 and sum(n for name, n in broad.items() if name.startswith("animal")) >= 36


def test_a_context_may_be_a_folder_and_an_array_is_explained(home, tiny_run):
    sampler, folder = Sampler.load(tiny_run / "ckpt.pt"), home / "my photos/train/animal/cat"
    query = folder / "0.png"
    assert (sampler.coordinates(str(folder), query) == sampler.coordinates(sorted(folder.iterdir()), query)).all()
    for context, picture in (folder, np.zeros((9, 9, 3), np.uint8)), (np.zeros((3, 9, 9, 3), np.uint8), query):
        with pytest.raises(TypeError, match="a path or a PIL image"):
            sampler.generate(context, picture)


def test_no_linear_layer_meets_a_stride_of_zero(home, tiny_run):
    """It aborts the process on MPS (pytorch#167154)."""
    sampler, strides = Sampler.load(tiny_run / "ckpt.pt"), []
    for layer in sampler.model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: strides.extend(inputs[0].stride()))
    sampler.generate(home / "my photos/train/animal/cat", home / "my photos/val/animal/cat/0.png")
    assert min(strides) > 0


@pytest.fixture
def flags(home, tiny_run):
    photos = home / "my photos/train/animal"
    return ["--ckpt", tiny_run / "ckpt.pt", "--context", photos / "cat", "--query", photos / "dog/pug/0.png"]


def test_a_sample_that_was_renamed_is_the_users(flags):
    script("sample.py", *flags, "--samples", 3)
    kept = Path("samples/2.png").rename("samples/42.png").read_bytes()
    script("sample.py", *flags, "--samples", 1)
    assert pictures_in("samples") == ["0.png", "42.png", "grid.png"]
    Path("samples/42.png").rename("samples/1.png")
    assert (
        "would overwrite samples/1.png" in refusal("sample.py", *flags) and Path("samples/1.png").read_bytes() == kept
    )


def test_guidance_that_is_no_number_is_refused(flags, tiny_run):
    for command in ["sample.py", *flags], ["eval.py", *flags[:2]]:
        assert "--guidance is nan: make it a finite number" in refusal(*command, "--guidance", "nan")
    with pytest.raises(ValueError, match="finite"):
        Sampler.load(tiny_run / "ckpt.pt").generate(flags[3], flags[5], guidance=math.inf)
    assert not Path("samples").exists()


def test_retrieval_repeats_a_photo_only_when_none_is_left():
    latents = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]])
    rows = np.arange(3)
    files = SimpleNamespace(digests=rows, items=rows, thumbnails=np.uint8(100 * rows)[:, None].repeat(images.CELLS, 1))
    gallery = Gallery(SimpleNamespace(rows=rows, files=files, latents=latents.__getitem__), space=None)
    prompt = Prompt(None, latents[:1])
    assert gallery.find(latents[[0] * 4], prompt, [[]]).tolist() == [0, 0, 0, 0]  # a score takes each alone
    assert gallery.varied(gallery.scores(latents[[0] * 4], prompt, [[]])) == [0, 1, 2, 0]


def test_retrieval_names_its_photos_and_reuses_the_features_of_training(home, retrieval_run, flags, capsys):
    before = set((home / "cache").glob("encoder*/*"))
    gallery = ["--gallery", home / "my photos", "--cache", home / "cache"]
    script("sample.py", *flags, "--ckpt", retrieval_run / "ckpt.pt", *gallery)
    named = re.findall(r"^(samples/\d.png) is (.*)$", capsys.readouterr().out, re.M)
    assert len(named) == 8 and all(read_image(ours, 128).equal(read_image(theirs, 128)) for ours, theirs in named)
    assert set((home / "cache").glob("encoder*/*")) == before


def test_a_model_that_draws_ranks_the_querys_class_first(home, learned_run):
    sampler, photos = Sampler.load(learned_run / "ckpt.pt"), home / "my photos/val"
    context = [photos / "animal/cat/1.png", photos / "vehicle/bus/1.png"]
    paths, scores = zip(*sampler.rank(context, photos / "vehicle/bus/0.png", photos), strict=True)
    assert len(paths) == 60 and list(scores) == sorted(scores, reverse=True)
    assert paths[0] == photos / "vehicle/bus/0.png" and all("bus" in path.parts for path in paths[:12])


def test_a_ranks_score_is_minus_the_distance_from_the_querys_coordinates(home, retrieval_run):
    sampler, photos = Sampler.load(retrieval_run / "ckpt.pt"), home / "my photos/val"
    context, query = [photos / "animal/cat/1.png", photos / "vehicle/bus/1.png"], photos / "vehicle/bus/0.png"
    paths, scores = zip(*sampler.rank(context, query, photos), strict=True)
    points = sampler.coordinates(context, [query, *paths])
    np.testing.assert_allclose(scores, -np.linalg.norm(points[1:] - points[0], axis=1), atol=0.02)  # cached in fp16
    assert len(paths) == 60 and {path.parent.name for path in paths[:12]} == {"bus"}


def test_the_command_prints_the_ranking_and_draws_the_best_but_no_input(home, retrieval_run, capsys, monkeypatch):
    ckpt, photos = retrieval_run / "ckpt.pt", home / "my photos/val"
    context, query = [photos / "animal/cat/1.png", photos / "vehicle/bus/1.png"], photos / "vehicle/bus/0.png"
    ranked = [path for path, _ in Sampler.load(ckpt).rank(context, query, photos)]
    shown = []
    monkeypatch.setattr("nanovicis.extras.retrieval.grid", lambda rows, *x: shown.extend(rows) or images.grid(rows, *x))
    script("sample.py", "--ckpt", ckpt, "--context", *context, "--query", query, "--rank", photos)
    assert re.findall(r"^ *-?\d+\.\d{3}  (.*)$", capsys.readouterr().out, re.M) == list(map(str, ranked))
    best, neighbours = ([picture.info["path"] for picture in row[3]] for row in shown)
    assert best == [path for path in ranked if path not in [*context, query]][:8]
    assert shown[1][0] == "nearest, with no model" and len(set(neighbours) - {query}) == 8
    assert {path.parent for path in neighbours} == {query.parent}
    assert pictures_in("samples") == ["ranked.png"]


def test_a_seed_may_be_numpys_and_no_samples_are_none(flags):
    sampler, inputs = Sampler.load(flags[1]), (flags[3], flags[5])
    assert sampler.generate(*inputs, np.int64(2), seed=np.int64(3)) == sampler.generate(*inputs, 2, seed=3)
    assert sampler.generate(*inputs, samples=0) == []
    with pytest.raises(ValueError, match="samples is -1"):
        sampler.generate(*inputs, samples=-1)


def test_our_samples_can_be_ranked_once_their_folder_is_named(flags, capsys):
    script("sample.py", *flags, "--samples", 3)
    for _ in range(2):
        capsys.readouterr()
        script("sample.py", *flags, "--rank", "samples")
        assert sorted(re.findall(r"\d  samples/(.*)", capsys.readouterr().out)) == ["0.png", "1.png", "2.png"]


def test_a_photo_that_lies_in_two_folders_is_retrieved_once(home, retrieval_run, flags):
    for copy in "colour", "kind":
        shutil.copytree(home / "my photos/val/animal/dog/pug", f"gallery/{copy}")
    pictures = Sampler.load(retrieval_run / "ckpt.pt", "gallery").generate(flags[3], flags[5], 4)
    assert len({picture.tobytes() for picture in pictures}) == 4


def test_a_gallery_is_not_replaced_by_what_is_found_in_it(home, retrieval_run, flags):
    flags = [*flags, "--ckpt", retrieval_run / "ckpt.pt"]
    script("sample.py", *flags, "--gallery", home / "my photos/val")
    assert "would replace photos of the gallery" in refusal("sample.py", *flags, "--gallery", "samples", "--samples", 2)
    assert len(pictures_in("samples")) == 9


def test_two_sets_and_queries_are_drawn_alike_from_python_and_the_command_line(home, flags, retrieval_run):
    other = home / "my photos/val/vehicle", home / "my photos/val/vehicle/bus/0.png"
    script("sample.py", *flags, "--samples", 2)
    height = Image.open("samples/grid.png").height
    script("sample.py", *flags, "--context", other[0], "--query", other[1], "--samples", 2)
    sampler = Sampler.load(flags[1])
    both = sampler.generate([flags[3], other[0]], [flags[5], other[1]], 2)
    assert both[1].tobytes() == Image.open("samples/1.png").tobytes() and Image.open("samples/grid.png").height > height
    assert both != sampler.generate([flags[3]], [flags[5]], 2) == sampler.generate(flags[3], flags[5], 2)
    assert "its own query" in refusal("sample.py", *flags, "--query", other[1])
    retrieval = ["--ckpt", retrieval_run / "ckpt.pt", "--gallery", other[0]]
    assert "one query" in refusal("sample.py", *flags, *retrieval, "--context", other[0], "--query", other[1])
