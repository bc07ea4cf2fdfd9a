"""Damaged and foreign weights are refused by name."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import refusal
from safetensors.torch import load_file, save_file

from nanovicis.checkpoint import load
from nanovicis.pretrained import DINOv2


def test_a_checkpoint_cannot_run_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"format": 1, "kind": "VICIS", "config": Trap()}, "trap.pt")
    assert "trap.pt is damaged" in refusal("eval.py", "--ckpt", "trap.pt") and not Path("ran").exists()


def test_every_overwritten_weight_is_noticed_and_sampling_skips_the_optimiser(tiny_run):
    original = (tiny_run / "ckpt.pt").read_bytes()
    stored = load(tiny_run / "ckpt.pt", training=True)

    def damage(tensor):
        at = original.index(tensor.numpy().tobytes())
        Path("bad.pt").write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])

    for tensor in [*stored["weights"].values(), *stored["photos"].values()]:
        damage(tensor)
        with pytest.raises(ValueError, match=r"bad.pt is damaged"):
            load("bad.pt")
    damage(stored["training"]["losses"])
    assert load("bad.pt")["weights"]
    with pytest.raises(ValueError, match=r"bad.pt is damaged"):
        load("bad.pt", training=True)


@pytest.mark.parametrize("fault", ["fitted", "weights", "config", "tree"])
def test_a_checkpoint_with_a_wrong_part_is_refused(retrieval_run, fault):
    stored = torch.load(retrieval_run / "ckpt.pt")
    wrong = {
        "fitted": {},
        "weights": {**stored["weights"], "x": torch.ones(1)},
        "config": stored["config"] | {"width": 64},
    }
    torch.save(
        stored | {fault: wrong[fault]} if fault in wrong else {k: stored[k] for k in stored if k != fault}, "bad.pt"
    )
    assert "bad.pt is damaged" in refusal("eval.py", "--ckpt", "bad.pt")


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
