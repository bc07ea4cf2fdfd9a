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
from data import Batches, Frozen, Images
from experiments.edits import Edits, PairFiles, drawn_edits
from experiments.study import averaged
from model import VICIS, Config
from nanovicis.flags import training_flags
from nanovicis.hierarchy import Tree
from nanovicis.report import Report
from nanovicis.runtime import on_first_rank, run
from sample import Sampler
from toy.episodes import ToyEpisodes
from toy.judge import judge
from train import encode, prepare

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
        self.set_learner.embed = PairEmbedding(self.set_learner.embed, config)  # type: ignore[assignment]


def score(sampler: Sampler, images: Images, edits: Edits) -> Report:
    """A result is right if all four of its attributes are those of the edited query."""
    toy = ToyEpisodes(images.files.root, images.files)
    rng, size, scores = random.Random(0), min(3, sampler.config.max_set_size), dict[str, list[float]]()

    def accuracies(shown: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[float]:
        context = images.context([edits.draw_for(name, rng, size, 0)[0] for name in shown])
        latents = sampler.latents(context, images.features[[before for before, _ in pairs]], 4, None, 0)
        found = judge(sampler.decode(latents)).reshape(len(pairs), 4, -1)
        return [100 * float((f == toy.labels[after]).all(1).mean()) for f, (_, after) in zip(found, pairs, strict=True)]

    for name, held_out in edits.held_out.items():
        pairs = rng.sample(held_out, 50)
        right = accuracies([name] * 50, pairs)
        wrong = accuracies(rng.choices([other for other in edits.pairs if other != name], k=50), pairs)
        for row, values in ("all edits", right), ("wrong context", wrong), (f"  {name.split()[0]}", right):
            scores.setdefault(row, []).extend(values)
    title = f"{len(edits.pairs)} edits x 50 held-out queries x 4 samples, {size} pairs of context"
    return Report(title, {row: averaged("accuracy", values) for row, values in scores.items()})


def data(args: argparse.Namespace, config: Config, stored: dict[str, Any]) -> tuple[Frozen, Images, Edits, Any]:
    if args.dataset == "toy":
        frozen, images, toy, tree = prepare(args, config, stored)
        return frozen, images, drawn_edits(toy), tree
    if config.autoencoder == "pca":
        raise ValueError("Preset `retrieval` cannot draw an edit: pass --model tiny, B or L.")
    files = on_first_rank(lambda: PairFiles(args.data))
    frozen, images = encode(args, config, stored, files, list(range(len(files))))
    return frozen, images, files.edits(set(images.rows.tolist())), Tree({})


def main() -> None:
    parser = training_flags(__doc__)
    parser.set_defaults(out=Path("runs/transformations"))
    if (args := parser.parse_args()).dataset == "toy" and not (args.init or (args.out / "ckpt.pt").exists()):
        parser.set_defaults(**TOY)
    train.main(parser.parse_args(), Transformations, Batches, data, score)


if __name__ == "__main__":
    run(main, train.MEMORY_ADVICE)
