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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import eval
import train
from data import Batches
from model import Adapter, Batch, Block, Config, SiT, flow_loss, flow_sample
from nanovicis.flags import training_flags
from nanovicis.runtime import run

CELLS = 4  # of context


class VisualPrompting(nn.Module):
    """One SiT attends over the whole grid. Five cells hold frozen features; the sixth holds the noisy latent."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.embed = Adapter(config.feature_dim, config.adapter_width, config.width)
        self.cells = nn.Parameter(0.02 * torch.randn(CELLS + 1, 1, config.width))
        self.sit = SiT(config)
        del self.sit.condition  # only time modulates; the grid comes in as tokens
        if config.latent_size <= 2:  # a lone latent token now has others to attend to
            heads = config.width // config.head_dim
            self.sit.blocks = nn.ModuleList(Block(config.width, heads, modulated=True) for _ in range(config.depth))

    def grid(self, context: Tensor, query: Tensor) -> Tensor:
        """Context (B, N, T, D) and queries (B, P, D) -> the five given cells' tokens (B * P, 4 T + 1, D)."""
        context = context[:, torch.arange(CELLS) % context.shape[1]]  # a smaller set repeats; a larger one is cut
        examples = (self.embed(context) + self.cells[:CELLS]).flatten(1, 2).repeat_interleave(query.shape[1], dim=0)
        return torch.cat([examples, self.embed(query.flatten(0, 1))[:, None] + self.cells[CELLS]], dim=1)

    def velocity(self, latents: Tensor, t: Tensor, grid: Tensor) -> Tensor:
        x, time = self.sit.tokens(latents, t)
        return self.sit.denoise(torch.cat([x, grid], dim=1), time)

    def loss(self, batch: Batch) -> Tensor:
        grid = self.grid(batch["context"], batch["query"]) * batch["keep"].reshape(-1, 1, 1)
        target, noise, t = (batch[name].flatten(0, 1) for name in ("target", "noise", "t"))
        return flow_loss(self.velocity, target, noise, t, grid)

    @torch.no_grad()
    def generate(self, context: Tensor, query: Tensor, noise: Tensor, guidance: float) -> Tensor:
        grid = self.grid(context, query)
        return flow_sample(self.velocity, noise.flatten(0, 1), grid, guidance, self.config.flow_steps).view_as(noise)


class Grids(Batches):
    def set_size(self, step: int) -> int:
        return CELLS


def main() -> None:
    step = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if step == "train":
        parser = training_flags(__doc__)
        parser.set_defaults(out=Path("runs/prompting"))
        train.main(parser.parse_args(), VisualPrompting, Grids)
    elif step == "eval":
        eval.main(eval.eval_flags(__doc__).parse_args(), VisualPrompting)
    else:
        print(__doc__)
        sys.exit(0 if step in ("-h", "--help") else 2)


if __name__ == "__main__":
    run(main, train.MEMORY_ADVICE)
