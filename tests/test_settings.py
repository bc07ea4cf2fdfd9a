"""A researcher's own idea: new settings, the worked examples of docs/changing.md, the log, and precision."""

import csv
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, copy_of_the_code, finish, scores, script, section, start, training, with_the_exercise

from model import VICIS
from nanovicis import machine, meter
from nanovicis.flags import flags, made_of
from nanovicis.machine import Hardware, pick_compute
from nanovicis.presets import PRESETS
from nanovicis.run import training_flags
from nanovicis.setting import check_ranges, setting


@dataclass
class Idea:
    """An idea."""

    plain: float = 0.0
    ranged: int = setting(0, "from 0 to 3", least=0, most=3)
    no_projection: bool = False


def test_a_new_setting_is_a_flag_with_its_own_range():
    def idea(*words):
        check_ranges(made := made_of(flags("", Idea).parse_args(words), Idea))
        return made

    assert idea() == Idea() and idea("--plain", "-2", "--ranged", "3", "--no-projection") == Idea(-2, 3, True)
    assert not idea("--no-projection", "--no-no-projection").no_projection
    with pytest.raises(ValueError, match="--ranged is 4: make it at most 3"):
        idea("--ranged", "4")


def test_the_help_gives_each_presets_value():
    helps = {action.dest: action.help for action in training_flags("")._actions}
    for name, config in PRESETS.items():
        for key in "steps", "lr", "width", "lr_decay":
            assert re.search(rf"\b{name}\b[^:]*: {getattr(config, key)}[;)]", helps[key])
    assert helps["preview"].endswith("(default: 6)") and "toy, tiny, small, retrieval: 0" in helps["micro_sets"]


def test_the_projection_is_taken_out_as_the_docs_say(home, toy, toy_run):
    clone = with_the_exercise("An idea", "model.py")
    commands = re.search(r"```sh\n(.*?)```", section("An idea"), re.S)[1].replace("$seed", "0")
    trainings = [shlex.split(line)[2:] for line in commands.splitlines() if "train.py" in line]
    for words in trainings:
        finish(start(clone / "train.py", *toy, *words))
    runs = [Path(words[words.index("--out") + 1]) for words in trainings]
    assert [json.loads((run / "config.json").read_text())["settings"]["no_projection"] for run in runs] == [False, True]
    assert not torch.equal(*(torch.load(run / "ckpt.pt")["training"]["losses"] for run in runs))
    assert "no_projection=True" in finish(start(clone / "experiments/compare.py", *runs))
    pictures = sorted((home / "toy").iterdir())[:3]  # a checkpoint from before the setting still samples
    finish(start(clone / "sample.py", "--ckpt", toy_run / "ckpt.pt", "--context", *pictures, "--query", pictures[0]))


def test_an_encoder_is_added_as_the_docs_say_and_an_edit_of_it_is_not_served_stale(common):
    file = copy_of_the_code(Path("clone")) / "nanovicis/frozen.py"
    network, case = re.findall(r"```python\n(.*?)```", section("An encoder"), re.S)
    text = file.read_text().replace("def make_network", f"{network}\n\ndef make_network")
    text = text.replace("    match name, role:\n", f"    match name, role:\n{case}")
    for out, edit in ("first", "127.5 - 1"), ("same", "127.5 - 1.0"), ("edited", "127.5 - 0.5"):
        file.write_text(text.replace("127.5 - 1", edit))
        finish(start("clone/train.py", *common, "--encoder", "thumbnail", "--encoder-size", 8, "--out", out))
    first, same, edited = (training(run).losses for run in ("first", "same", "edited"))
    assert first.equal(same) and not first.equal(edited)


def column(run, name):
    return [float(row[name]) for row in csv.DictReader(training(run).log)]


def test_the_set_gain_is_zero_for_a_model_that_ignores_its_set_and_clear_for_one_that_uses_it(
    tiny, learned_run, monkeypatch
):
    assert column(learned_run, "set_gain")[-1] > 0.1
    monkeypatch.setattr(VICIS, "directions", lambda _, x, original=VICIS.directions: original(_, 0 * x))
    script("train.py", *tiny, "--out", "blind", "--steps", 51)
    assert column("blind", "set_gain") == [0, 0] and column("blind", "directions") == [4, 4]


def test_the_set_gain_is_the_share_by_which_another_concepts_set_raises_the_loss(tiny, monkeypatch):
    def loss(model, batch):
        """1 under an episode's own set, and 1.25 under any other."""
        key = batch["noise"].flatten()[0].item()
        is_own = own.setdefault(key, batch["context"]).equal(batch["context"])
        return (
            0 * model.query_map(batch["query"]).sum() + 0 * sum(p.sum() for p in model.parameters()) + 1.25 - is_own / 4
        )

    own = {}
    monkeypatch.setattr(VICIS, "loss", loss)
    monkeypatch.setattr(meter, "set_flops", lambda *_: 1)
    script("train.py", *tiny, "--out", "run", "--no-orthogonal", "--seed", 1)  # held-out noise has seed 0
    assert column("run", "set_gain") == [0.25] and 1 <= column("run", "directions")[0] < 4


def test_a_short_run_gets_a_short_score_in_its_folder(toy):
    script("train.py", *toy, "--final-score", "--steps", 40, "--out", "run")
    table = json.loads(Path("run/scores.json").read_text())
    assert "50 queries x 2 samples" in table["title"] and "accuracy_ci" in table["rows"]["one concept, wrong context"]
    script("train.py", *toy, "--resume", "--steps", 41, "--out", "run")
    assert not Path("run/scores.json").exists() and json.loads(Path("run/scores-40.json").read_text()) == table


def test_a_card_is_known_by_its_whole_name():
    assert meter.data_sheet("NVIDIA A100-SXM4-80GB") == 312e12 and meter.data_sheet("NVIDIA H100 PCIe") == 756e12
    assert meter.data_sheet("NVIDIA RTX A1000 Laptop GPU") is None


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

    assert torch.ops.mkldnn._is_mkldnn_bf16_supported() in (True, False)  # this torch has both private functions
    assert torch.cpu._is_avx512_bf16_supported() in (True, False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert has_it("AVX512", True) and not has_it("AVX2", True) and not has_it("AVX512", False)


def test_a_resumed_run_keeps_its_precision(paper):
    flags = [*paper, "--decay", 0, "--preview", 0]
    script("train.py", *flags, "--out", "fp32")
    script("train.py", *flags, "--out", "unbroken", "--precision", "bf16")
    script("train.py", *flags, "--out", "run", "--precision", "bf16", "--steps", 3)
    script("train.py", *flags, "--out", "run", "--resume")
    exact, rounded, resumed = (training(run).losses for run in ("fp32", "unbroken", "run"))
    assert resumed.equal(rounded) and 0 < (rounded - exact).abs().max() < 0.02


def test_a_model_scores_alike_in_both_precisions(learned_run):
    exact, rounded = (scores(learned_run / "ckpt.pt", "--precision", precision) for precision in ("fp32", "bf16"))
    assert rounded["per_concept"] == pytest.approx(exact["per_concept"], abs=exact["per_concept_ci"] + 1)
