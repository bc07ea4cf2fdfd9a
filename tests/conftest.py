import shlex

import pytest
import torch
from helpers import script, write_networks, write_photos

SMALL = "--width 32 --depth 1 --set-width 32 --set-depth 1 --sets 5 --pairs 2 --steps 6 --warmup 2 --flow-steps 2"
SMALL += " --no-final-score"


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = write_networks(tmp_path_factory.mktemp("home"), sees_texture=True)
    write_photos(folder / "my photos/train")
    write_photos(folder / "my photos/val", count=12, seed=1)
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # as in the processes that the tests start, so that results compare exactly


@pytest.fixture(scope="session")
def common(home):
    """Flags of a small run on photos, whatever its preset."""
    data = ["--dataset", "folder", "--data", home / "my photos", "--cache", home / "cache", "--device", "cpu"]
    return [*data, "--encoder", home / "dino", *shlex.split(f"--encoder-size 28 {SMALL}")]


@pytest.fixture(scope="session")
def tiny(home, common):
    return [*common, "--model", "tiny", "--image-size", 16, "--eval-episodes", 2]


@pytest.fixture(scope="session")
def paper(home, common):
    """Preset `L` in small: the encoder runs at each step, and a VAE makes the latents."""
    return [*common, "--model", "L", "--autoencoder", home / "vae", "--image-size", 32, "--head-dim", 16]


@pytest.fixture(scope="session")
def tiny_run(home, tiny):
    script("train.py", *tiny, "--out", home / "tiny")
    return home / "tiny"


@pytest.fixture(scope="session")
def learned_run(home, paper):
    """The paper's architecture, trained until it tells the drawn classes apart."""
    pixels = ["--autoencoder", "pixels", "--image-size", 4, "--predict-target", "--guidance", 1, "--eval-guidance", 1]
    longer = ["--steps", 300, "--sets", 12, "--pairs", 4, "--lr", 3e-3, "--muon-lr", 0.02, "--lr-decay", 0.5]
    quick = ["--cache-patches", "--micro-sets", 0, "--flow-steps", 8, "--eval-episodes", 10, "--noisy-times"]
    script("train.py", *paper, *pixels, *longer, *quick, "--out", home / "learned")
    return home / "learned"


@pytest.fixture(scope="session")
def retrieval_run(home, common):
    longer = ["--latent-channels", 8, "--steps", 300, "--sets", 16, "--flow-steps", 8]
    script("train.py", *common, *longer, "--out", home / "retrieval")
    return home / "retrieval"


@pytest.fixture(scope="session")
def toy(home):
    script("toy/make_shapes.py", "--out", home / "toy")
    return ["--data", home / "toy", "--cache", home / "cache", "--fit-steps", 20, *shlex.split(SMALL)]


@pytest.fixture(scope="session")
def toy_run(home, toy):
    script("train.py", *toy, "--fit-steps", 300, "--out", home / "toy run")
    return home / "toy run"
