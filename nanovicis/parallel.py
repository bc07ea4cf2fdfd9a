"""Make a model's loss fast and fit, with the same result: compiled blocks, recomputed activations, several ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from model import Batch, Block
from nanovicis.frozen import Frozen
from nanovicis.machine import WIDE, Machine
from nanovicis.networks import Model
from nanovicis.released import Layer
from nanovicis.runtime import WORLD, say


class Objective(nn.Module):
    """`model.loss` as a module's `forward`, which is what DistributedDataParallel takes."""

    def __init__(self, model: Model, frozen: Frozen):
        super().__init__()
        self.model = model
        self.frozen = frozen

    def forward(self, batch: Batch) -> Tensor:
        context = self.frozen.set_tokens(batch["context"])
        with self.frozen.compute.autocast(self.frozen.config.width):
            return self.model.loss({**batch, "context": context})


def compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile does not work here, if it does not: no Triton, too old a card, no C++ compiler."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each cause has its own class, and they change between versions
        return next((line for line in str(error).splitlines() if "Error" in line), type(error).__name__).strip()
    return None


def should_compile(asked: bool | None, width: int, device: torch.device) -> bool:
    """--compile must work. The default need not."""
    if not (device.type == "cuda" and width >= WIDE if asked is None else asked):
        return False
    if fault := compiler_fault(device):
        if asked:
            raise ValueError(f"torch.compile does not work here ({fault}): leave out --compile.")
        say(f"Going on in eager mode, since torch.compile does not work here ({fault}).")
    return not fault


def run_block(block: nn.Module, *inputs: Tensor) -> Tensor:
    return type(block).forward(block, *inputs)


def run_block_twice(block: nn.Module, *inputs: Tensor) -> Tensor:
    """It keeps only its inputs, and runs again in the backward pass."""
    return checkpoint(run_block, block, *inputs, use_reentrant=False)


def while_training(run: Callable[..., Tensor], block: nn.Module, *inputs: Tensor) -> Tensor:
    """Previews and scores have other shapes, which are not worth compiling."""
    return run(block, *inputs) if torch.is_grad_enabled() else run_block(block, *inputs)


def make_objective(model: Model, frozen: Frozen, machine: Machine) -> nn.Module:
    """The blocks of a network share one compiled graph for each shape, so depth adds nothing to the time to compile."""
    run: Callable[..., Tensor] = run_block_twice if machine.recompute else run_block
    if should_compile(machine.compile, frozen.config.width, frozen.device):
        torch._dynamo.config.cache_size_limit = 8 * frozen.config.max_set_size
        # Ranks exchange gradients between the blocks anyway. Cut at DDP's buckets, the parts of a graph would
        # share their donated buffers in torch 2.6 (pytorch#160745).
        torch._dynamo.config.optimize_ddp = False
        run = torch.compile(run, dynamic=False)
    if run is not run_block:
        for block in *model.modules(), *frozen.encoder.modules():
            if isinstance(block, Block | Layer):
                block.forward = partial(while_training, run, block)  # type: ignore[method-assign]
    objective = Objective(model, frozen)
    return DistributedDataParallel(objective, gradient_as_bucket_view=True) if WORLD > 1 else objective


def exchanging(objective: nn.Module, now: bool) -> AbstractContextManager[None]:
    """Around a forward and backward pass: whether the ranks then average their gradients."""
    return objective.no_sync() if isinstance(objective, DistributedDataParallel) and not now else nullcontext()
