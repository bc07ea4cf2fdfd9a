"""Muon, the schedule of the rates, and the update that training and the toy's fit share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of a stack of wide matrices close to 1, by Newton-Schulz steps."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Momentum whose step moves a matrix equally far along all its singular directions (Jordan et al., 2024).

    torch.optim.Muon works in bf16, which most CPUs only emulate. This one takes a group of same-shaped matrices
    in one fp32 product.
    """

    MOMENTUM = 0.9

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float = 0.0):
        self.weight_decay = weight_decay
        shapes = sorted({matrix.shape for matrix in matrices})
        super().__init__([{"params": [m for m in matrices if m.shape == shape]} for shape in shapes], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            grads = torch.stack([matrix.grad for matrix in group["params"]])
            state = self.state[group["params"][0]]
            state["momentum"] = grads + self.MOMENTUM * state.get("momentum", 0)
            ahead = grads + self.MOMENTUM * state["momentum"]  # Nesterov
            _, rows, columns = ahead.shape
            steps = orthogonalise(ahead.mT).mT if rows > columns else orthogonalise(ahead)
            for matrix, step in zip(group["params"], steps, strict=True):
                matrix.mul_(1 - group["lr"] * self.weight_decay).sub_(
                    step, alpha=group["lr"] * max(1, rows / columns) ** 0.5
                )


def schedule(step: int, steps: int, warmup: int, decay: float) -> float:
    """The share of the full learning rate: it rises, holds, and over the last `decay` of the steps falls."""
    return min((step + 1) / max(warmup, 1), 1, (steps - step) / max(decay * steps, 1))


def descend(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], rate: float) -> Tensor:
    """Clip the gradient and follow it, at a share `rate` of each optimiser's own. Returns the gradient's norm."""
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * optimizer.defaults["lr"]
        optimizer.step()
        optimizer.zero_grad()
    return norm
