"""Damaged and foreign weights are refused by name."""

import errno
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import losses, refusal, script
from safetensors.torch import load_file, save_file

from nanovicis.checkpoint import load_checkpoint
from nanovicis.networks.dinov2 import DINOv2


def test_a_checkpoint_cannot_run_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"format": 1, "kind": "VICIS", "config": Trap()}, "trap.pt")
    assert "trap.pt is damaged" in refusal("eval.py", "--ckpt", "trap.pt") and not Path("ran").exists()


def test_every_overwritten_weight_is_noticed(tiny_run):
    original = (tiny_run / "ckpt.pt").read_bytes()
    stored = load_checkpoint(tiny_run / "ckpt.pt")

    def damage(tensor):
        at = original.index(tensor.numpy().tobytes())
        Path("bad.pt").write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])

    for tensor in [*stored.weights.values(), torch.tensor(stored.seen.thumbnails), losses(tiny_run)]:
        damage(tensor)
        with pytest.raises(ValueError, match=r"bad.pt is damaged"):
            load_checkpoint("bad.pt")


@pytest.mark.parametrize("fault", ["frozen", "weights", "config", "tree"])
def test_a_checkpoint_with_a_wrong_part_is_refused(retrieval_run, fault):
    stored = torch.load(retrieval_run / "ckpt.pt")
    wrong = {
        "frozen": stored["frozen"] | {"autoencoder": stored["frozen"]["autoencoder"] | {"weights": {}}},
        "weights": {**stored["weights"], "x": torch.ones(1)},
        "config": stored["config"] | {"width": 64},
    }
    torch.save(
        stored | {fault: wrong[fault]} if fault in wrong else {k: stored[k] for k in stored if k != fault}, "bad.pt"
    )
    assert "bad.pt is damaged" in refusal("eval.py", "--ckpt", "bad.pt")


def test_a_setting_that_this_code_lacks_is_named(tiny_run):
    stored = torch.load(tiny_run / "ckpt.pt")
    torch.save(stored | {"config": stored["config"] | {"my_idea": 1}}, "other.pt")
    assert "has a setting that this code lacks (my_idea)" in refusal("eval.py", "--ckpt", "other.pt")


@pytest.mark.parametrize("words", ["CUDA out of memory", "can't allocate memory", "not enough memory: you tried"])
def test_lack_of_memory_is_no_damaged_file(tiny_run, monkeypatch, words):
    monkeypatch.setattr(torch, "load", mock.Mock(side_effect=RuntimeError(words)))
    assert "out of memory" in refusal("eval.py", "--ckpt", tiny_run / "ckpt.pt")


def test_a_download_names_its_file_and_not_the_link_and_a_full_disk_is_no_connection(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("blob").write_text("<html>")
    Path("link").symlink_to("blob")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "link")
    assert f"{Path('blob').resolve()} is damaged" in refusal("eval.py", "--ckpt", "CompVis/set-learner")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", full)
    assert "No space left on device" in refusal("eval.py", "--ckpt", "CompVis/set-learner")


def test_a_run_outlives_its_folders_of_networks_and_its_export_names_none(home, paper):
    for name in "dino", "vae":
        shutil.copytree(home / name, f"secret {name}")
    flags = [*paper, "--lr-decay", 0, "--encoder", Path("secret dino").resolve(), "--autoencoder", "secret vae"]
    script("train.py", *flags, "--out", "unbroken")
    script("train.py", *flags, "--out", "run", "--steps", 3)
    encoder_with(home, lambda weights: weights | {"cls": -weights["cls"]})
    Path("secret dino").rename("moved")
    Path("other").rename("secret dino")
    shutil.rmtree("secret vae")
    script("train.py", *flags, "--out", "run", "--resume", "--steps", 4)
    script("train.py", *flags, "--out", "run", "--resume", "--encoder", "moved")
    assert losses("run").equal(losses("unbroken"))
    assert "another encoder" in refusal("train.py", *flags, "--init", "run/ckpt.pt", "--out", "new")
    script("export.py", "--ckpt", "unbroken/ckpt.pt", "--out", "small.pt")
    assert b"secret" not in Path("small.pt").read_bytes() and b"my photos" not in Path("small.pt").read_bytes()


def test_other_weights_under_a_hub_name_are_refused(home, tiny, monkeypatch):
    hub = {"folder": home / "dino"}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, file: str(hub["folder"] / file))
    script("train.py", *tiny, "--encoder", "someone/dino", "--out", "run")
    assert not load_checkpoint("run/ckpt.pt").frozen["encoder"]["weights"]
    encoder_with(home, lambda weights: weights | {"cls": -weights["cls"]})
    hub["folder"] = Path("other")
    assert "another encoder than someone/dino now is" in refusal("eval.py", "--ckpt", "run/ckpt.pt")


def encoder_with(home, change):
    weights = load_file(shutil.copytree(home / "dino", Path("other"), dirs_exist_ok=True) / "model.safetensors")
    save_file(change({name: x.clone() for name, x in weights.items()}), "other/model.safetensors")
    return DINOv2.load("other", 28)


def test_timms_layer_scales_are_applied(home):
    def scaled(weights):
        halved = {name: x / 2 for name, x in weights.items() if re.search(r"\.(proj|fc2)\.", name)}
        return weights | halved | {f"blocks.0.ls{n}.gamma": torch.full((16,), 2.0) for n in (1, 2)}

    pictures = torch.randint(256, (2, 3, 28, 28), dtype=torch.uint8)
    torch.testing.assert_close(encoder_with(home, scaled)(pictures), DINOv2.load(str(home / "dino"), 28)(pictures))


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {
            name.replace("fc1", "weights_in").replace("fc2", "weights_out"): weights[name] for name in weights
        },
        lambda weights: weights | {"norm_pre.weight": torch.ones(16)},
        lambda weights: {name: weights[name] for name in weights if name != "position"},
    ],
)
def test_an_encoder_uses_every_tensor_or_is_refused(home, change):
    with pytest.raises(ValueError, match=r"other is damaged.*tensor"):
        encoder_with(home, change)
