"""Ways to run the scripts, and small stand-ins for photos and published weights."""

import csv
import itertools
import json
import os
import re
import runpy
import shutil
import socket
import struct
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from model import ViT
from nanovicis.checkpoint import load_checkpoint
from nanovicis.datasets.folders import list_classes
from nanovicis.datasets.images import read_images
from nanovicis.datasets.listing import Files
from nanovicis.hardware import Compute
from nanovicis.networks.sd_vae import vae_half
from nanovicis.training_log import Log
from toy.make_animals import FOLDERS

POSIX = pytest.mark.skipif(os.name != "posix", reason="it needs signals, links or a terminal as POSIX has them")
ROOT = Path(__file__).resolve().parents[1]
CPU = Compute(torch.device("cpu"))
CLASSES = ["animal/cat", "animal/dog/husky", "animal/dog/pug", "vehicle/bus", "vehicle/café car"]
COLOURS = [(210, 50, 50), (50, 210, 50), (50, 50, 210), (210, 210, 50), (50, 210, 210), (210, 50, 210)]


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


@contextmanager
def local_server(contents, promised=None):
    """The address at which it serves these bytes, and its requests. It may promise more, and None is no answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if contents is None:
                done.wait(30)
                return
            self.send_response(200)
            self.send_header("Content-Length", promised or len(contents))
            self.end_headers()
            self.wfile.write(contents)

    requests, done = [], threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/file", requests
        finally:
            done.set()
            server.shutdown()


def torchrun(*options, port=None):
    return ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--master_port={port or free_port()}", *options]


def weights(run):
    return load_checkpoint(Path(run, "ckpt.pt"), None).weights


def write_pixels(path, pixels):
    """A BMP or a PNG, written here and uncompressed. A photo's bytes decide its split and tell it to a checkpoint, and
    an encoder's may change with its version."""
    pixels = np.asarray(pixels).astype(np.uint8)
    height, width, _ = pixels.shape
    if path.suffix == ".bmp":
        rows = b"".join(row[:, ::-1].tobytes() + bytes(-3 * width % 4) for row in pixels[::-1])
        header = 54 + len(rows), 0, 54, 40, width, height, 1, 24, 0, len(rows), 3780, 3780, 0, 0
        path.write_bytes(b"BM" + struct.pack("<6I2H6I", *header) + rows)
        return
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    stored = b"\x78\1\1" + struct.pack("<2H", len(rows), len(rows) ^ 0xFFFF) + rows
    chunks = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    chunks = chunks, b"IDAT" + stored + struct.pack(">I", zlib.adler32(rows)), b"IEND"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_photos(root, classes=CLASSES, count=6, seed=0, suffix="png"):
    """Each class is noise around a colour of its own. The same arguments give the same bytes on any machine."""
    rng = np.random.RandomState(seed)
    for i, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        colour = np.array(COLOURS[i % len(COLOURS)])
        for n in range(count):
            pixels = colour + rng.uniform(-40, 40, (30, 40, 3))
            write_pixels(root / name / f"{n}.{suffix}", pixels)
    return root


def list_split(root, split, nested=True):
    return Files(root, list_classes(root, nested)).of_split(split)


def labels_of(root, split, nested=True):
    files = list_split(root, split, nested)
    return files.labels()[files.rows()].tolist()


def latent(sampler, context, query):
    """The one that seed 0 gives."""
    prompt = sampler.prompt(context, query)
    return sampler.flow([sampler.conditions(prompt, 1)], sampler.noise(1, 0), None)


def read_image(source, size):
    return read_images([source], size)[0]


def retag(folder):
    """Give every picture other bytes and the same pixels."""
    for path in folder.rglob("*.*"):
        path.write_bytes(path.read_bytes() + b"a comment")
    return folder


def seeded_by_name(tensors):
    """Values of a sensible size that depend on each tensor's name and shape alone."""
    values = {}
    for name, tensor in tensors.items():
        draws = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tensor.shape)
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        spread = 0.1 if tensor.ndim in (1, 3) else tensor[0].numel() ** -0.5
        values[name] = torch.from_numpy(is_gain + spread * draws).float()
    return values


def write_networks(root, sees_texture=False):
    """A DINOv2, a VAE and a classifier with a few random weights each, in the published file formats.

    The DINOv2 sees colour. If it also `sees_texture`, photos of one colour differ in many ways, as real ones do.
    """
    layers = vae_half("encoder", [32] * 4, 1) | vae_half("decoder", [32] * 4, 1)
    layers |= {"quant_conv": nn.Conv2d(8, 8, 1), "post_quant_conv": nn.Conv2d(4, 4, 1)}
    vae = {f"{name}.{key}": x for name, layer in layers.items() for key, x in layer.state_dict().items()}
    head = {"head.weight": torch.zeros(1000, 16), "head.bias": torch.zeros(1000)}
    dino = seeded_by_name(ViT(28, 14, 16, 1, 2, 4, 1e-6).state_dict())
    texture = dino["patchify.weight"] - dino["patchify.weight"].mean((2, 3), keepdim=True)
    dino["patchify.weight"] = dino["patchify.weight"][..., :1, :1] / 5 + sees_texture * texture
    if sees_texture:  # random matrices would squash most of those ways
        dino["blocks.0.qkv.weight"] = torch.cat([torch.zeros(32, 16), torch.eye(16)])
        dino["blocks.0.proj.weight"] = torch.eye(16)
    for name, file, tensors in [
        ("dino", "model", dino),
        ("judge", "model", seeded_by_name(ViT(224, 56, 16, 1, 2, 0, 1e-6).state_dict() | head)),
        ("vae", "diffusion_pytorch_model", seeded_by_name(vae)),
    ]:
        (root / name).mkdir()
        save_file(tensors, root / name / f"{file}.safetensors")
        settings = {"num_attention_heads": 2, "block_out_channels": [32] * 4, "layers_per_block": 1}
        (root / name / "config.json").write_text(json.dumps(settings))
    return root


def made_up_face(species, side=80):
    """Blobs of colour, which are the same for a species (3, side, side)."""
    blobs = torch.from_numpy(np.random.RandomState(species).uniform(0.1, 0.9, (1, 3, 6, 6))).float()
    return F.interpolate(blobs, side, mode="bicubic")[0].clamp(0, 1)


def write_faces(root, count=16):
    """As AnimalFace.zip unpacks, with its people. Each face is moved and has its own texture; their sizes differ."""
    rng = np.random.RandomState(0)
    for species, folder in enumerate([*FOLDERS, "HumanHead"]):
        (root / "Image" / folder).mkdir(parents=True)
        for n in range(count):
            side = 40 + n % 3 * 20
            face = made_up_face(species, side).roll(rng.randint(-3, 4, 2).tolist(), (1, 2)).permute(1, 2, 0).numpy()
            texture = rng.uniform(-40, 40, (10, 10, 3)).repeat(side // 10, 0).repeat(side // 10, 1)
            pixels = 40 + 175 * face + texture
            write_pixels(root / "Image" / folder / f"face, {n:02}.png", pixels[:, n % 2 * 4 :])
    return root


def write_pairs(root):
    """Two edits, of three pairs each."""
    for edit, colour in ("redden", (255, 0, 0)), ("whiten", (255, 255, 255)):
        (root / edit).mkdir(parents=True)
        for n in range(3):
            before = np.full((20, 20, 3), COLOURS[n])
            write_pixels(root / edit / f"{n}_before.bmp", before)
            write_pixels(root / edit / f"{n}_after.bmp", (before + colour) // 2)
    return root


def write_goods(root):
    """A table of 3 x 3 x 12 noisy colours. Every ninth picture is there twice, the second time a shade lighter."""
    root.mkdir()
    rng, lines = np.random.RandomState(0), ["file_name,red,blue"]
    for n, (red, blue, _) in enumerate(itertools.product([40, 130, 215], [40, 130, 215], range(12))):
        pixels = np.array([red, 128, blue]) + rng.uniform(-35, 35, (30, 30, 3))
        for name, lighter in [(f"{n}.bmp", 0), (f"{n}b.bmp", 2)][: 1 if n % 9 else 2]:
            write_pixels(root / name, pixels + lighter)
            lines.append(f"{name},r{red},b{blue}")
    (root / "goods.csv").write_text("\n".join(lines))


def scores(ckpt, *flags):
    """The table of eval.py, as its JSON."""
    script("eval.py", "--ckpt", ckpt, *flags, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


def training(run):
    return load_checkpoint(Path(run, "ckpt.pt"), None).training


def losses(run):
    return training(run).losses["loss"]


def column(run, name):
    with open(Path(run, "log.csv")) as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def steps_done(run):
    return len(losses(run)) if Path(run, "ckpt.pt").exists() else 0


def nearest_class(picture):
    """Which of `write_photos`' classes a picture's mean colour is nearest to."""
    colour = np.asarray(picture).mean((0, 1))
    return CLASSES[np.abs(colour - COLOURS[: len(CLASSES)]).sum(1).argmin()]


def section(title):
    """A part of docs/changing.md."""
    return re.search(rf"^## {title}.*?(?=^## |\Z)", (ROOT / "docs/changing.md").read_text("utf-8"), re.S | re.M)[0]


def copy_of_the_code(clone):
    for name in "toy", "nanovicis", "experiments":
        shutil.copytree(ROOT / name, clone / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, clone)
    return clone


def with_the_exercise(title, file):
    """A copy of the code, in which an exercise of docs/changing.md is done by applying its diff to one file."""
    clone = copy_of_the_code(Path("clone"))
    text = (clone / file).read_text()
    for hunk in re.findall(r"```diff\n(.*?)```", section(title), re.S):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] in signs) for signs in (" -", " +"))
        assert text.count(old) == 1
        text = text.replace(old, new)
    (clone / file).write_text(text)
    return clone


def toy_with_backgrounds():
    return with_the_exercise("First exercise", "toy/make_shapes.py")


def stored(run):
    return load_checkpoint(Path(run, "ckpt.pt"), None)


def at_step(patch, step, action):
    """Do something once this many steps are done, and logged and saved."""

    def timed(log, loader, original=Log.timed):
        for done, batch in enumerate(original(log, loader)):
            if done == step:
                action()
            yield batch

    patch.setattr(Log, "timed", timed)
