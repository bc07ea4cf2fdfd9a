"""Sec. 4.4, Fig. 8: the context is before/after pairs, and the query gets the same edit.

python experiments/transformations.py --dataset toy
python experiments/transformations.py --dataset folder --data my_edits --model tiny --out runs/edits

It takes the flags of train.py. docs/experiments.md shows the folder layouts.
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.edits import PairFolders, make_edits
from experiments.study import averaged
from model import VICIS
from nanovicis.datasets import Dataset
from nanovicis.frozen import Images
from nanovicis.presets import Config
from nanovicis.report import Report
from nanovicis.run import resolved, training_flags
from nanovicis.runtime import run_script
from nanovicis.trials import Scoring
from sample import Sampler
from toy.dataset import Toy
from toy.judge import judge
from toy.make_shapes import LABELS
from train import MEMORY_ADVICE, Parts, train

TOY = {"directions": 16, "direction_dim": 32, "max_set_size": 4, "steps": 2000}  # the whole query must pass Eq. 1


class PairEmbedding(nn.Module):
    """Wraps the set learner's input layer: each image's tokens learn which pair it is in, and on which side."""

    def __init__(self, embed: nn.Module, config: Config):
        super().__init__()
        self.embed = embed
        self.tokens = (config.encoder_size // 14) ** 2 if config.patch_tokens else 1
        self.pair = nn.Parameter(0.2 * torch.randn(config.max_set_size, 1, 1, config.set_width))
        self.side = nn.Parameter(0.2 * torch.randn(2, 1, config.set_width))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens).unflatten(1, (-1, 2, self.tokens))  # (B, pairs, 2, T, D)
        return (x + self.pair[: x.shape[1]] + self.side).flatten(1, 3)


class Transformations(VICIS):
    def __init__(self, config: Config, networks: Any = None):
        super().__init__(config, networks)
        self.set_learner.embed = PairEmbedding(self.set_learner.get_submodule("embed"), config)


def score_edits(sampler: Sampler, dataset: Dataset, images: Images, scoring: Scoring) -> Report:
    """On the toy, a result is right if all of its attributes are those of the edited query."""
    edits = make_edits(dataset, images.files)
    rng = random.Random(scoring.seed)
    size = min(3, sampler.config.max_set_size)
    scores: dict[str, list[float]] = {}

    def accuracies(shown: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[float]:
        tokens = images.tokens([edits.context(name, rng, size, 1)[0] for name in shown])
        latents = sampler.latents(tokens, images.features([before for before, _ in pairs]), 4, None, 0)
        found = judge(sampler.frozen.decode(latents)).reshape(len(pairs), 4, -1)
        return [100 * float((f == LABELS[after]).all(1).mean()) for f, (_, after) in zip(found, pairs, strict=True)]

    for name, held_out in edits.asked.items():
        pairs = rng.sample(held_out, 50)
        right = accuracies([name] * 50, pairs)
        wrong = accuracies(rng.choices([other for other in edits.pairs if other != name], k=50), pairs)
        for row, values in ("all edits", right), ("wrong context", wrong), (f"  {name.split()[0]}", right):
            scores.setdefault(row, []).extend(values)
    title = f"{len(edits.pairs)} edits x 50 held-out queries x 4 samples, {size} pairs of context"
    return Report(title, {row: averaged("accuracy", values) for row, values in scores.items()})


def main() -> None:
    flags: dict[str, Any] = {"out": Path("runs/transformations")} | vars(training_flags(__doc__).parse_args())
    if flags.get("dataset", "toy") == "toy" and not ("init" in flags or (flags["out"] / "ckpt.pt").exists()):
        flags = TOY | flags
    with resolved(flags, "Transformations", {"toy": Toy, "folder": PairFolders}) as run:
        if run.frozen.retrieves or run.config.hold_out:
            raise ValueError("An edit is drawn, and none is held out: pass --model tiny, B or L, and no --hold-out.")
        train(run, Parts(model=Transformations, episodes=make_edits, score=score_edits))


if __name__ == "__main__":
    run_script(main, MEMORY_ADVICE)
