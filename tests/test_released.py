"""The authors' networks at a small size, in a model.pt under their names. test_slow.py checks the full size."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import latent, refusal, scores, script, seeded_by_name, weights, write_photos
from PIL import Image

from nanovicis import presets
from nanovicis.datasets.images import read_images, to_pil
from nanovicis.extras import authors_model as released
from nanovicis.extras.authors_model import TAESD, ReleasedGenerator, ReleasedSetLearner
from sample import Sampler

SMALL = {"encoder_size": 32, "image_size": 32, "latent_size": 4, "feature_dim": 32, "set_width": 32, "width": 32}
SMALL |= {"set_depth": 2, "depth": 2, "head_dim": 16, "direction_dim": 8, "flow_steps": 2}
ANSWERS = [
    [-0.2056, -0.0947, -0.6705, -0.4337],
    [0.9689, 0.6871, 0.26, 0.576],
    [0.2192, 0.9636, -0.4951, 1.7813],
    [-3.958, 9.1992, -2.1773, 10.1503],
    [-8.7874, -5.4951, -5.9263, -5.6622],
]


def their_shapes():
    def layers(prefix):
        shapes = {"self_attn.scale": [2], "self_attn.pos_emb.freqs": [2, 2, 2], "self_attn.qkv_proj.weight": [96, 32]}
        shapes |= {
            f"{name}.weight": [32, 32] for name in ("self_attn.norm.linear", "self_attn.out_proj", "ff.norm.linear")
        }
        shapes |= {"ff.up_proj.weight": [192, 32], "ff.down_proj.weight": [32, 96]}
        every = {f"{prefix}.mid_level.{i}.{name}": shape for i in (0, 1) for name, shape in shapes.items()}
        return every | {f"{prefix}.mid_split.norm.scale": [32]}

    dino = {"cls_token": [1, 1, 32], "pos_embed": [1, 10, 32], "register_tokens": [1, 4, 32], "mask_token": [1, 32]}
    dino |= {
        "patch_embed.proj.weight": [32, 3, 14, 14],
        "patch_embed.proj.bias": [32],
        "norm.weight": [32],
        "norm.bias": [32],
    }
    shapes = layers("unet") | layers("set_learner.sequence_encoder")
    for i in 0, 1:
        block = {
            "norm1": [32],
            "norm2": [32],
            "attn.qkv": [96, 32],
            "attn.proj": [32, 32],
            "mlp.fc1": [128, 32],
            "mlp.fc2": [32, 128],
        }
        for name, shape in block.items():
            dino |= {f"blocks.{i}.{name}.weight": shape, f"blocks.{i}.{name}.bias": shape[:1]}
        dino |= {f"blocks.{i}.ls1.gamma": [32], f"blocks.{i}.ls2.gamma": [32]}
        mapping = {"norm.scale": [32], "up_proj.weight": [192, 32], "down_proj.weight": [32, 96]}
        shapes |= {f"mapping.blocks.{i}.{name}": shape for name, shape in mapping.items()}
    shapes |= {f"set_learner.img_encoder.model.model.{name}": shape for name, shape in dino.items()}
    shapes |= {"ae.ae." + name.replace(".", ".layers.", 1): x.shape for name, x in TAESD(32).state_dict().items()}
    return shapes | {
        "unet.mid_merge.proj.weight": [32, 16],
        "unet.mid_split.proj.weight": [16, 32],
        "time_emb.weight": [16, 1],
        "time_in_proj.weight": [32, 32],
        "mapping.in_norm.scale": [32],
        "mapping.out_norm.scale": [32],
        "set_learner.seq_query": [1, 32, 4],
        "set_learner.sequence_encoder.mid_split.proj.weight": [32, 32],
        "set_learner.attr_def_enc.weight": [32, 1],
        "set_learner.set_emb_out_proj.weight": [8, 32],
        "query_emb_proj.weight": [8, 32],
        "direction_in_proj.weight": [32, 8],
        "proj_scalar_mapping.in_norm.scale": [32],  # unused
    }


@pytest.fixture(autouse=True)
def theirs(elsewhere, monkeypatch):
    monkeypatch.setattr(presets, "RELEASED", replace(presets.RELEASED, **SMALL))
    weights = seeded_by_name({name: torch.empty(shape) for name, shape in their_shapes().items()})
    gains = {"freqs": 100, "self_attn.scale": 10, "direction_in_proj.weight": 20, "conv.4.weight": 0.2}
    for ending, gain in gains.items():  # so that positions and the condition matter
        weights |= {name: gain * x for name, x in weights.items() if name.endswith(ending)}
    torch.save(weights := {name: x.bfloat16() for name, x in weights.items()}, "model.pt")
    return weights


@pytest.fixture
def inputs(home):
    return home / "my photos/train/animal/cat", home / "my photos/val/vehicle/bus/0.png"


def test_known_answers(inputs):
    """Recorded from this code as it matched the authors' at full size."""
    sampler = Sampler.load("model.pt", device="cpu")
    *context, query = to_pil(read_images([*sorted(inputs[0].iterdir()), inputs[1]], 32))
    latents = latent(sampler, context, query)
    answers = [
        sampler.coordinates(context, query)[0],
        Sampler.load("model.pt", commonality=True).coordinates(context, query)[0],
        latents[0, :, 1, 2],
        100 * sampler.frozen.autoencoder.encode(read_images([query], 32))[0, :, 1, 2],
        100 * sampler.frozen.autoencoder.decoder(latents)[0, 0, 5, :4],
    ]
    np.testing.assert_allclose(np.stack(answers), ANSWERS, atol=2e-4)


def test_pictures_are_resized_and_angles_rounded_as_the_authors_do(inputs):
    frozen = Sampler.load("model.pt").frozen
    Image.open(inputs[1]).resize((80, 80), Image.Resampling.NEAREST).save("large.png")
    theirs = F.interpolate(read_images(["large.png"], 80).float(), 32, mode="bilinear", antialias=True)
    for network in frozen.encoder, frozen.autoencoder:
        assert (network.read(["large.png"]) - theirs).abs().max() <= 1
    angles = torch.cat([30 * torch.randn(999, generator=torch.Generator().manual_seed(0)), 1 + torch.arange(9) / 256])
    assert released.rounded_to_bf16(angles).equal(angles.bfloat16().float())


def test_in_bf16_it_keeps_its_matrices_so_and_samples_nearly_the_same(inputs):
    exact, rounded = (Sampler.load("model.pt", device="cpu", precision=precision) for precision in ("fp32", "bf16"))
    assert rounded.model.generator.layers[0].ff.up_proj.weight.dtype == torch.bfloat16
    assert rounded.model.query_map.weight.dtype == torch.float32
    one, other = (latent(s, *inputs) for s in (exact, rounded))
    assert other.dtype == torch.float32 and 0 < (one - other).norm() / one.norm() < 0.1
    assert len(rounded.generate(*inputs, 1)) == len(rounded.coordinates(*inputs)) == 1


def test_bf16_gives_nearly_the_same_velocity_and_gradients():
    generator, outcomes = Sampler.load("model.pt", device="cpu").model.generator.requires_grad_(), []
    torch.manual_seed(0)
    latents, t, condition = torch.randn(2, 4, 4, 4), torch.rand(2), torch.randn(2, 8)
    for bf16 in False, True:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            velocity = generator(latents, t, condition)
        gradients = torch.autograd.grad((velocity - latents).square().mean(), list(generator.parameters()))
        outcomes.append([velocity, torch.cat([gradient.flatten() for gradient in gradients])])
    for exact, rounded in zip(*outcomes, strict=True):
        assert 0 < (rounded - exact).norm() / exact.norm() < 0.1


def test_the_name_downloads_once_and_says_so(monkeypatch, capsys):
    downloads = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "model.pt" if downloads else None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: 1 / 0)
    assert "Cannot download model.pt of CompVis/set-learner" in refusal("eval.py", "--ckpt", presets.RELEASED_NAME)
    capsys.readouterr()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: downloads.append(names) or "model.pt")
    for _ in range(2):
        Sampler.load(presets.RELEASED_NAME)
    assert (
        downloads == [(presets.RELEASED_NAME, "model.pt")] and capsys.readouterr().out.count("This happens once") == 1
    )


def test_it_may_lie_under_a_key_and_mix_precisions(theirs, inputs):
    torch.save({"model": theirs | {"time_emb.weight": theirs["time_emb.weight"].float()}}, "wrapped.pt")
    assert Sampler.load("wrapped.pt").generate(*inputs, 1) == Sampler.load("model.pt").generate(*inputs, 1)


@pytest.mark.parametrize(
    "name",
    ["unet.mid_level.1.ff.up_proj.weight", f"{released.ENCODER}blocks.1.ls2.gamma", "ae.ae.decoder.layers.0.bias"],
)
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_a_wrong_tensor_gets_one_sentence(theirs, inputs, name, fault):
    tensor = theirs.pop(name)
    theirs |= {"missing": {}, "extra": {name: tensor, f"{name}2": tensor}, "misshapen": {name: tensor[1:]}}[fault]
    torch.save(theirs, "bad.pt")
    assert re.search(
        "bad.pt is damaged.*tensor",
        refusal("sample.py", "--ckpt", "bad.pt", "--context", inputs[0], "--query", inputs[1]),
    )


def test_ctrl_c_keeps_the_finished_pictures_and_the_set_is_read_once(inputs, monkeypatch):
    def counted(self, context, forward=ReleasedSetLearner.forward):
        readings.append(1)
        return forward(self, context)

    def decode(self, latents, original=TAESD.decode):
        if Path("samples/1.png").exists():
            raise KeyboardInterrupt
        return original(self, latents)

    readings, whole = [], Sampler.load("model.pt").generate(*inputs)
    monkeypatch.setattr(ReleasedSetLearner, "forward", counted)
    monkeypatch.setattr(TAESD, "decode", decode)
    monkeypatch.setattr(torch.Tensor, "numel", lambda _: 10**9)  # so large that it draws one picture at a time
    with pytest.raises(SystemExit, match="Interrupted"):
        script("sample.py", "--ckpt", "model.pt", "--context", inputs[0], "--query", inputs[1], "--device", "cpu")
    assert (
        sorted(path.name for path in Path("samples").glob("*.png")) == ["0.png", "1.png", "grid.png"]
        and len(readings) == 1
    )
    np.testing.assert_allclose(Image.open("samples/1.png"), whole[1], atol=1)


def test_it_ranks_without_its_generator(inputs, monkeypatch):
    monkeypatch.delattr(ReleasedGenerator, "forward")
    path, score = Sampler.load("model.pt").rank(*inputs, inputs[1].parent)[0]
    assert path == inputs[1] and score == pytest.approx(0, abs=0.01)


def test_it_is_scored_studied_fine_tuned_resumed_and_exported(home, inputs):
    data = ["--dataset", "folder", "--data", home / "my photos"]
    assert scores("model.pt", *data, "--episodes", 2)["title"].startswith("60 held-out photos, 4 concepts")
    script(
        "experiments/few_shot.py",
        "--ckpt",
        "model.pt",
        "--classes",
        write_photos(Path("birds"), "abcde", 12),
        "--episodes",
        5,
    )
    assert json.loads(Path("few_shot.json").read_text())["rows"]["the whole feature"]["accuracy"] == 100
    tune = [
        *data,
        "--init",
        "model.pt",
        "--sets",
        2,
        "--pairs",
        2,
        "--warmup",
        1,
        "--lr-decay",
        0,
        "--lr",
        1e-3,
        "--preview",
        0,
    ]
    script("train.py", *tune, "--steps", 2, "--out", "unbroken")
    script("train.py", *tune, "--steps", 1, "--out", "run", "--recompute")
    before = Sampler.load("model.pt").coordinates(*inputs)
    Path("model.pt").unlink()  # a fine-tuned checkpoint stands alone
    script("train.py", *data, "--steps", 2, "--out", "run", "--resume", "--preview", 0)
    torch.testing.assert_close(weights("run"), weights("unbroken"))
    script("export.py", "--ckpt", "run/ckpt.pt", "--out", "tuned.pt")
    assert 1e-3 < np.abs(Sampler.load("tuned.pt").coordinates(*inputs) - before).max() < 1
