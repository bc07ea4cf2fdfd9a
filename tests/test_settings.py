"""A researcher's own idea: new settings, the worked examples of docs/changing.md, the log, and precision."""

import ast
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    column,
    copy_of_the_code,
    finish,
    losses,
    scores,
    script,
    section,
    start,
    training,
    weights,
    with_the_exercise,
)

from model import VICIS, SetLearner, setting
from nanovicis import hardware as machine
from nanovicis import training_log
from nanovicis.cli import from_flags, parse_flags
from nanovicis.hardware import Hardware, pick_compute
from nanovicis.presets import PRESETS, Config
from sample import Sampler


@dataclass
class Idea:
    """An idea."""

    plain: float = 0.0
    ranged: int = setting(0, "from 0 to 3", least=0, most=3)
    no_projection: bool = False


def test_a_new_setting_is_a_flag_with_its_own_range(monkeypatch):
    def idea(*words):
        monkeypatch.setattr("sys.argv", ["idea.py", *words])
        return from_flags(Idea, parse_flags("", Idea))

    assert idea() == Idea() and idea("--plain", "-2", "--ranged", "3", "--no-projection") == Idea(-2, 3, True)
    assert not idea("--no-projection", "--no-no-projection").no_projection
    with pytest.raises(ValueError, match="--ranged is 4: make it at most 3"):
        idea("--ranged", "4")


def test_the_help_opens_with_a_dozen_flags_and_gives_each_presets_value(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    with pytest.raises(SystemExit):
        script("train.py", "--help")
    text = capsys.readouterr().out
    assert len(re.findall(r"^  --", text.partition("more options")[0], re.M)) == 12
    helps = dict(re.findall(r"^  --([\w-]+) X\s+(.*)", text, re.M))
    for name, config in PRESETS.items():
        for key in "steps", "lr", "width", "lr_decay":
            assert re.search(rf"\b{name}\b[^:]*: {getattr(config, key)}[;)]", helps[key.replace("_", "-")])
    assert (
        helps["preview"].endswith("(default: 6)") and "toy, animals, tiny, small, retrieval: 0" in helps["micro-sets"]
    )


def test_imports_point_one_way():
    layers = ["model", "nanovicis", "toy", "data", "sample", "eval", "train", "export", "experiments"]
    doors = [ROOT / "nanovicis/__init__.py", ROOT / "nanovicis/__main__.py"]  # an install's ways in to the scripts
    for i, layer in enumerate(layers):
        paths = {*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")} - set(doors)
        assert paths
        for path in paths:
            nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
            names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            assert not {name.partition(".")[0] for name in names} & set(layers[i + 1 :]), path


def test_a_typo_in_the_settings_keeps_its_traceback(tiny_run, monkeypatch):
    monkeypatch.setattr(Config, "__post_init__", lambda self: self.widht)
    with pytest.raises(AttributeError, match="widht"):
        script("eval.py", "--ckpt", tiny_run / "ckpt.pt")


def test_a_tensor_that_no_checkpoint_holds_is_there_when_one_loads(tiny_run, monkeypatch):
    def init(self, sizes, original=SetLearner.__init__):
        original(self, sizes)
        self.register_buffer("table", torch.arange(3), persistent=False)

    monkeypatch.setattr(SetLearner, "__init__", init)
    assert Sampler.load(tiny_run / "ckpt.pt").model.set_learner.table.tolist() == [0, 1, 2]


def test_dropout_is_on_only_in_training_and_resumes_exactly(home, tiny, tiny_run, monkeypatch):
    def forward(self, context, original=SetLearner.forward):
        return original(self, torch.nn.functional.dropout(context, 0.5, self.training))

    inputs = home / "my photos/train/animal/cat", home / "my photos/val/animal/cat/0.png"
    expected = Sampler.load(tiny_run / "ckpt.pt").generate(*inputs)
    monkeypatch.setattr(SetLearner, "forward", forward)
    assert Sampler.load(tiny_run / "ckpt.pt").generate(*inputs) == expected
    flags = [*tiny, "--lr-decay", 0, "--save-every", 2]
    script("train.py", *flags, "--out", "unbroken")
    script("train.py", *flags, "--out", "run", "--steps", 3)
    script("train.py", *flags, "--out", "run", "--resume", "--preview", 0)
    assert losses("run").equal(losses("unbroken")) and not losses("run")[:4].equal(losses(tiny_run)[:4])
    assert column("run", "held_out_loss")[-1] == column("unbroken", "held_out_loss")[-1]


def test_a_second_loss_gets_a_column_of_its_own_as_the_docs_say(tiny):
    clone, still = with_the_exercise("A second loss", "model.py"), [*tiny, "--lr", 1e-12, "--muon-lr", 0]
    finish(start(clone / "train.py", *still, "--out", "both"))
    script("train.py", *still, "--out", "flow")
    for name in "loss", "held_out_loss", "set_gain":
        assert column("both", name) == pytest.approx(column("flow", name), abs=1e-5)
    assert column("both", "condition_norm")[0] > 0


def test_an_ema_is_sampled_from_and_resumes_exactly_as_the_docs_say(tiny):
    clone, flags = with_the_exercise("An EMA", "train.py"), [*tiny, "--lr-decay", 0]
    finish(start(clone / "train.py", *flags, "--out", "unbroken"))
    finish(start(clone / "train.py", *flags, "--out", "run", "--steps", 3))
    finish(start(clone / "train.py", *flags, "--out", "run", "--resume"))
    script("train.py", *flags, "--out", "plain")
    torch.testing.assert_close(weights("run"), weights("unbroken"), atol=0, rtol=0)
    torch.testing.assert_close(training("run").state["model"], weights("plain"), atol=0, rtol=0)
    assert not weights("run")["generator.out.weight"].equal(weights("plain")["generator.out.weight"])


def test_the_projection_is_taken_out_as_the_docs_say(home, toy, toy_run):
    clone = with_the_exercise("An idea", "model.py")
    commands = re.search(r"```sh\n(.*?)```", section("An idea"), re.S)[1].replace("$seed", "0")
    trainings = [shlex.split(line)[2:] for line in commands.splitlines() if "train.py" in line]
    for words in trainings:
        finish(start(clone / "train.py", *toy, *words))
    runs = [Path(words[words.index("--out") + 1]) for words in trainings]
    assert [json.loads((run / "config.json").read_text())["settings"]["no_projection"] for run in runs] == [False, True]
    assert not torch.equal(*(torch.load(run / "ckpt.pt")["training"]["losses"]["loss"] for run in runs))
    assert "no_projection=True" in finish(start(clone / "experiments/compare.py", *runs))
    pictures = sorted((home / "toy").glob("*.png"))[:3]  # a checkpoint from before the setting still samples
    finish(start(clone / "sample.py", "--ckpt", toy_run / "ckpt.pt", "--context", *pictures, "--query", pictures[0]))


def test_the_episodes_are_changed_as_the_docs_say(toy):
    clone = with_the_exercise("Episodes", "data.py")
    finish(start(clone / "train.py", *toy, "--out", "copy"))
    script("train.py", *toy, "--out", "plain")
    assert len(losses("copy")) == 6 and not losses("copy").equal(losses("plain"))


def test_an_encoder_is_added_as_the_docs_say_and_an_edit_of_it_is_not_served_stale(common):
    file = copy_of_the_code(Path("clone")) / "nanovicis/networks/frozen.py"
    network, case = re.findall(r"```python\n(.*?)```", section("An encoder"), re.S)
    text = file.read_text().replace("def make_network", f"{network}\n\ndef make_network")
    text = text.replace("    match name, role:\n", f"    match name, role:\n{case}")
    for out, edit in ("first", "127.5 - 1"), ("same", "127.5 - 1.0"), ("edited", "127.5 - 0.5"):
        file.write_text(text.replace("127.5 - 1", edit))
        finish(start("clone/train.py", *common, "--encoder", "thumbnail", "--encoder-size", 8, "--out", out))
    first, same, edited = (losses(run) for run in ("first", "same", "edited"))
    assert first.equal(same) and not first.equal(edited)


def test_the_set_gain_is_zero_for_a_model_that_ignores_its_set_and_clear_for_one_that_uses_it(
    tiny, learned_run, monkeypatch
):
    assert column(learned_run, "set_gain")[-1] > 0.1
    monkeypatch.setattr(VICIS, "directions", lambda _, x, original=VICIS.directions: original(_, 0 * x))
    script("train.py", *tiny, "--out", "blind", "--steps", 51)
    assert column("blind", "set_gain") == [0, 0]


def test_the_log_counts_directions_that_have_fallen_together(tiny, monkeypatch):
    monkeypatch.setattr(VICIS, "directions", lambda _, x, original=VICIS.directions: original(_, x)[:, [0, 0, 1, 1]])
    script("train.py", *tiny, "--out", "run")
    assert column("run", "directions") == [2]


def test_the_set_gain_is_the_share_by_which_another_concepts_set_raises_the_loss_near_the_noise(tiny, monkeypatch):
    def loss(model, batch):
        """1 under an episode's own set. Near the noise, any other raises it by 0.2 or 0.3, batch by batch."""
        key = batch["noise"].flatten()[0].item()
        own, rise = sets.setdefault(key, (batch["context"], [0.2, 0.3][len(sets) % 2]))
        rises = bool((batch["t"] == 0.1).all() and batch["keep"].all()) and not own.equal(batch["context"])
        return {"loss": 0 * sum(p.sum() for p in model.parameters()) + 1 + rise * rises}

    sets = {}
    monkeypatch.setattr(VICIS, "forward", loss)
    monkeypatch.setattr(training_log, "flops_per_set", lambda *_: 1)
    script("train.py", *tiny, "--out", "run", "--no-orthogonal", "--seed", 1)  # held-out noise has seed 0
    assert column("run", "set_gain") == [0.25] and 1 <= column("run", "directions")[0] < 4
    assert column("run", "set_gain_ci") == pytest.approx([2.26 * 0.05 / 3], rel=1e-3)


def test_a_short_run_gets_a_short_score_in_its_folder(toy):
    script("train.py", *toy, "--final-score", "--steps", 40, "--out", "run")
    table = json.loads(Path("run/scores.json").read_text())
    assert "100 queries x 2 samples" in table["title"] and "accuracy_ci" in table["rows"]["one concept, wrong context"]
    script("train.py", *toy, "--resume", "--steps", 41, "--out", "run")
    assert not Path("run/scores.json").exists() and json.loads(Path("run/scores-40.json").read_text()) == table


@pytest.mark.parametrize(
    ("card", "rate"), [("A100-SXM4-80GB", 312e12), ("H100 PCIe", 756e12), ("RTX A1000", 2 * 8192**3)]
)
def test_a_card_is_known_by_its_whole_name(monkeypatch, card, rate):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: f"NVIDIA {card}")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [1])
    assert training_log.peak_flops(torch.device("cuda"), torch.bfloat16) == rate


def test_a_gpu_is_left_with_tf32_off(monkeypatch):
    for name, answer in ("is_available", True), ("device_count", 1), ("set_device", None):
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert pick_compute(Hardware("cuda", "fp32")).device.type == "cuda"
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("has_it", "wide"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_takes_bf16_only_for_wide_networks_on_hardware_that_has_it(monkeypatch, has_it, wide):
    monkeypatch.setattr(machine, "has_bf16", lambda _: has_it)
    compute = pick_compute(Hardware("cpu"))
    assert [compute.dtype(width) for width in (128, 384)] == [torch.float32, wide]
    assert pick_compute(Hardware("cpu", "bf16")).dtype(16) == torch.bfloat16
    assert pick_compute(Hardware("cpu", "fp32")).dtype(1024) == torch.float32


def test_bf16_that_is_hidden_from_either_library_is_not_taken(monkeypatch):
    def has_it(aten, onednn):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten)
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(_is_mkldnn_bf16_supported=lambda: onednn))
        return machine.has_bf16(CPU.device)

    assert hasattr(
        torch.ops.mkldnn, "_is_mkldnn_bf16_supported"
    )  # it is private, and the mock below would hide its loss
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert has_it("AVX512", True) and not has_it("AVX2", True) and not has_it("AVX512", False)


def test_a_resumed_run_keeps_the_precision_that_it_was_given(paper, monkeypatch):
    monkeypatch.setattr("nanovicis.run.has_bf16", lambda _: True)
    flags = [*paper, "--lr-decay", 0, "--preview", 0]
    script("train.py", *flags, "--out", "fp32")
    script("train.py", *flags, "--out", "unbroken", "--precision", "bf16")
    script("train.py", *flags, "--out", "run", "--precision", "bf16", "--steps", 3)
    script("train.py", *flags, "--out", "run", "--resume")
    exact, rounded, resumed = (losses(run) for run in ("fp32", "unbroken", "run"))
    assert resumed.equal(rounded) and 0 < (rounded - exact).abs().max() < 0.02


@pytest.mark.parametrize("asked", ["auto", "bf16"])
def test_a_run_that_began_in_bf16_goes_on_in_fp32_where_that_would_be_emulated(paper, monkeypatch, capsys, asked):
    flags = [*paper, "--width", 256, "--out", "run", "--resume", "--preview", 0]
    for steps, has_it, precision in (1, True, "bfloat16"), (2, False, "float32"), (3, True, "bfloat16"):
        for module in "hardware", "run":
            monkeypatch.setattr(f"nanovicis.{module}.has_bf16", lambda _, has_it=has_it: has_it)
        script("train.py", *flags, "--steps", steps, *["--precision", asked] * (steps == 1))
        assert f"cpu, in {precision}." in capsys.readouterr().out


@pytest.mark.parametrize(("system", "policy"), [("linux", "PASSIVE"), ("darwin", "None"), ("win32", "None")])
def test_the_wait_policy_is_set_only_where_the_spin_count_is_read(monkeypatch, system, policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    code = f"import os, sys, typing; sys.platform = {system!r}; sys.path.insert(0, {str(ROOT)!r}); import nanovicis"
    assert finish(start("-c", f"{code}; print(os.environ.get('OMP_WAIT_POLICY'))")).strip() == policy


def test_a_model_scores_alike_in_both_precisions(learned_run):
    exact, rounded = (scores(learned_run / "ckpt.pt", "--precision", precision) for precision in ("fp32", "bf16"))
    assert rounded["per_concept"] == pytest.approx(exact["per_concept"], abs=exact["per_concept_ci"] + 1)
