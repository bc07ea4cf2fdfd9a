"""Sec. 4.4, Fig. 8: the context is before/after pairs, and the query gets the same edit.

python experiments/transformations.py --dataset toy
python experiments/transformations.py --dataset folder --data my_edits --model tiny --out runs/edits

It takes the flags of train.py. docs/experiments.md shows the folder layouts.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train
from data import Images
from experiments.edits import Edits, PairFolders, drawn_pairs
from experiments.study import averaged
from model import VICIS, Config
from nanovicis.flags import training_flags
from nanovicis.report import Report
from nanovicis.runtime import run
from sample import Sampler
from toy.dataset import Toy
from toy.episodes import is_held_out
from toy.judge import judge
from toy.make_shapes import LABELS

TOY = {"directions": 16, "direction_dim": 32, "max_set_size": 4, "steps": 2000}  # the whole query must pass Eq. 1


class PairEmbedding(nn.Module):
    """Wraps the set learner's input layer: each image's tokens learn which pair it is in, and on which side."""

    def __init__(self, embed: nn.Module, config: Config):
        super().__init__()
        self.embed, self.tokens = embed, (config.encoder_size // 14) ** 2 if config.patch_tokens else 1
        self.pair = nn.Parameter(0.2 * torch.randn(config.max_set_size, 1, 1, config.set_width))
        self.side = nn.Parameter(0.2 * torch.randn(2, 1, config.set_width))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens).unflatten(1, (-1, 2, self.tokens))  # (B, pairs, 2, T, D)
        return (x + self.pair[: x.shape[1]] + self.side).flatten(1, 3)


class Transformations(VICIS):
    def __init__(self, config: Config):
        super().__init__(config)
        self.set_learner.embed = PairEmbedding(self.set_learner.get_submodule("embed"), config)


class ToyEdits(Toy):
    def episodes(self, images: Images) -> Any:
        pairs = drawn_pairs(held_out=False)
        return Edits(pairs, drawn_pairs(held_out=True) if is_held_out(LABELS[images.rows[0]]) else pairs)

    def score(self, sampler: Sampler, images: Images, args: argparse.Namespace) -> Report:
        """A result is right if all of its attributes are those of the edited query."""
        edits, rng, size = self.episodes(images), random.Random(0), min(3, sampler.config.max_set_size)
        scores: dict[str, list[float]] = {}

        def accuracies(shown: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[float]:
            tokens = images.tokens([edits.context(name, rng, size, 1)[0] for name in shown])
            latents = sampler.latents(tokens, images.features([before for before, _ in pairs]), 4, None, 0)
            found = judge(sampler.decode(latents)).reshape(len(pairs), 4, -1)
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
    datasets = {"toy": ToyEdits, "folder": PairFolders}
    parser = training_flags(__doc__, datasets)
    parser.set_defaults(out=Path("runs/transformations"))
    if (args := parser.parse_args()).dataset == "toy" and not (args.init or (args.out / "ckpt.pt").exists()):
        parser.set_defaults(**TOY)
    train.main(parser.parse_args(), Transformations, datasets=datasets)


if __name__ == "__main__":
    run(main, train.MEMORY_ADVICE)
