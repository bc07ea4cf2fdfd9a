"""Ways to run the scripts, and small stand-ins for photos and published weights."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from model import ViT, load
from pretrained import vae_half

ROOT = Path(__file__).resolve().parents[1]
CLASSES = ["animal/cat", "animal/dog/husky", "animal/dog/pug", "vehicle/bus", "vehicle/café car"]


def script(name, *flags):
    """Run a script in this process, as its command line would."""
    with mock.patch.object(sys, "argv", [name, *map(str, flags)]):
        runpy.run_path(str(ROOT / name), run_name="__main__")


def refusal(name, *flags):
    """The one line with which a script turns its input down."""
    with pytest.raises(SystemExit) as stop:
        script(name, *flags)
    assert str(stop.value).startswith("Error: ") and "\n" not in str(stop.value)
    return str(stop.value)


def start(*words):
    words, environment = [sys.executable, *map(str, words)], {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate(timeout=1200)[0]
    assert process.returncode == 0, output
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options, port=None):
    return ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--master_port={port or free_port()}", *options]


def weights(run):
    return load(Path(run, "ckpt.pt"), None)["weights"]


def write_photos(root, classes=CLASSES, count=6, seed=0):
    """Each class is noise around a colour of its own."""
    rng = np.random.default_rng(seed)
    for i, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        colour = np.random.default_rng(i).uniform(40, 215, 3)
        for n in range(count):
            pixels = colour + rng.uniform(-40, 40, (30, 40, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{n}.png")
    return root


def write_networks(root):
    """A DINOv2, a VAE and a classifier with a few random weights each, in the published file formats."""
    torch.manual_seed(0)
    layers = vae_half("encoder", [32] * 4, 1) | vae_half("decoder", [32] * 4, 1)
    layers |= {"quant_conv": nn.Conv2d(8, 8, 1), "post_quant_conv": nn.Conv2d(4, 4, 1)}
    vae = {f"{name}.{key}": x for name, layer in layers.items() for key, x in layer.state_dict().items()}
    head = {"head.weight": torch.randn(1000, 16), "head.bias": torch.zeros(1000)}
    dino = ViT(28, 14, 16, 1, 2, 4, 1e-6).state_dict()
    dino["patchify.weight"].copy_(torch.randn(16, 3, 1, 1) / 196)  # a patch's mean colour, and not its noise
    for name, file, tensors in [
        ("dino", "model", dino),
        ("judge", "model", ViT(224, 56, 16, 1, 2, 0, 1e-6).state_dict() | head),
        ("vae", "diffusion_pytorch_model", vae),
    ]:
        (root / name).mkdir()
        save_file(tensors, root / name / f"{file}.safetensors")
        settings = {"num_attention_heads": 2, "block_out_channels": [32] * 4, "layers_per_block": 1}
        (root / name / "config.json").write_text(json.dumps(settings))
    return root
