"""Muon, the optimiser that our presets use beside Adam."""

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
    in one product, of the type `dtype`.
    """

    MOMENTUM = 0.9

    def __init__(
        self, matrices: list[nn.Parameter], lr: float, weight_decay: float = 0.0, dtype: torch.dtype = torch.float32
    ):
        self.weight_decay = weight_decay
        self.dtype = dtype
        shapes = sorted({matrix.shape for matrix in matrices})
        super().__init__([{"params": [m for m in matrices if m.shape == shape]} for shape in shapes], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            grads = torch.stack([matrix.grad for matrix in group["params"]])
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(grads)
            momentum = torch.add(grads, state["momentum"], alpha=self.MOMENTUM, out=state["momentum"])
            ahead = grads.add_(momentum, alpha=self.MOMENTUM).to(self.dtype)  # Nesterov
            _, rows, columns = ahead.shape
            steps = orthogonalise(ahead.mT).mT if rows > columns else orthogonalise(ahead)
            for matrix, step in zip(group["params"], steps, strict=True):
                matrix.mul_(1 - group["lr"] * self.weight_decay)
                matrix.sub_(step, alpha=group["lr"] * max(1, rows / columns) ** 0.5)
