"""App. I, Tab. 1: the Visual Prompting baseline, which has no concept space. It fills the last cell of a grid.

    context  context
    context  context
    query    target

python experiments/visual_prompting.py train --dataset toy --out runs/prompting
python experiments/visual_prompting.py eval --ckpt runs/prompting/ckpt.pt --set-size 4

The two steps take the flags of train.py and of eval.py.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from data import Batches
from eval import main as score
from experiments.study import subcommand
from model import Adapter, Batch, Block, SiT, flow_loss
from nanovicis.cli import run_script
from nanovicis.presets import Config
from train import MEMORY_ADVICE, Parts, train, training_flags

CELLS = 4  # of context


class GridSiT(SiT):
    """Only the time modulates it. Its condition is more tokens, which follow the latent's own."""

    def __init__(self, config: Config):
        super().__init__(config)
        del self.condition
        if self.side == 1:  # a lone latent token now has others to attend to
            heads = config.width // config.head_dim
            self.blocks = nn.ModuleList(Block(config.width, heads, modulated=True) for _ in range(config.depth))

    def add_condition(self, x: Tensor, time: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([x, condition], dim=1), time


class VisualPrompting(nn.Module):
    """One SiT attends over the whole grid. Five cells hold frozen features; the sixth holds the noisy latent."""

    def __init__(self, config: Config):
        super().__init__()
        self.embed = Adapter(config.feature_dim, config.adapter_width, config.width)
        self.cells = nn.Parameter(0.02 * torch.randn(CELLS + 1, 1, config.width))
        self.generator = GridSiT(config)

    def instantiate(self, context: Tensor, query: Tensor) -> Tensor:
        """Context (B, N, T, D) and queries (B, P, D) -> the five given cells' tokens (B, P, 4 T + 1, D)."""
        context = context[:, torch.arange(CELLS) % context.shape[1]]  # a smaller set repeats; a larger one is cut
        examples = (self.embed(context) + self.cells[:CELLS]).flatten(1, 2)[:, None].repeat(1, query.shape[1], 1, 1)
        return torch.cat([examples, self.embed(query)[:, :, None] + self.cells[CELLS]], dim=2)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        grid = self.instantiate(batch["context"], batch["query"]) * batch["keep"][..., None, None]
        pairs = (x.flatten(0, 1) for x in (batch["target"], batch["noise"], batch["t"], grid))
        return {"loss": flow_loss(self.generator, *pairs)}


class Grids(Batches):
    def set_size(self, step: int) -> int:
        return CELLS


def main() -> None:
    if subcommand("train", "eval") == "train":
        flags = {"out": "runs/prompting"} | training_flags(__doc__)
        train(parts=Parts(model=VisualPrompting, batches=Grids), **flags)
    else:
        score(VisualPrompting)


if __name__ == "__main__":
    run_script(main, MEMORY_ADVICE)
