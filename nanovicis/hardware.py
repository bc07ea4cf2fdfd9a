"""How to compute, apart from what is computed: the device, the precision, compiling and activation checkpointing."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model import Block, setting
from nanovicis.distributed import WORLD_SIZE, print0
from nanovicis.files import UserError

WIDE = 256  # a narrower network spends its time on small operations, which bf16 does not speed up


@dataclass(frozen=True)
class Hardware:
    """The options of every script."""

    device: str = setting("auto", "where to compute", choices=("auto", "cpu", "cuda", "mps"))
    precision: str = setting("auto", "auto is bf16 for wide networks, if it is fast", choices=("auto", "fp32", "bf16"))
    cache: Path = setting(Path("cache"), "folder for the frozen networks' outputs")


@dataclass(frozen=True)
class Compute:
    """A device with its precision: "fp32", "bf16", or "mixed", which is bf16 for wide networks alone."""

    device: torch.device
    precision: str = "fp32"

    def dtype(self, width: int) -> torch.dtype:
        """The type in which a network of this width multiplies."""
        bf16 = self.precision == "bf16" or (self.precision == "mixed" and width >= WIDE)
        return torch.bfloat16 if bf16 else torch.float32

    def autocast(self, width: int) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, enabled=self.dtype(width) == torch.bfloat16)


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can hide it
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # and so can ONEDNN_MAX_CPU_ISA
    )


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again took a fifth of a step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # see `man mallopt`
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def limit_threads(most: int) -> int:
    """Returns their number before."""
    before = torch.get_num_threads()
    if 0 < most < before:
        torch.set_num_threads(most)
    return before


def pick_device(hardware: Hardware, use_gpu: bool = True) -> torch.device:
    """This process's. Under torchrun, each rank takes its own GPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present["mps"] &= WORLD_SIZE == 1
    name = hardware.device
    if name == "auto":
        name = next(kind for kind in present if present[kind]) if use_gpu or WORLD_SIZE > 1 else "cpu"
    if not present[name]:
        raise UserError(f"No {name} device is available here: pass --device cpu.")
    device = torch.device(name)
    if name == "cuda":
        device = torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"This machine has {torch.cuda.device_count()} GPU(s): lower --nproc_per_node.")
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32; matrix products leave TF32 off by default
    return device


def pick_compute(hardware: Hardware, use_gpu: bool = True) -> Compute:
    device = pick_device(hardware, use_gpu)
    keep_freed_memory()
    if hardware.precision == "auto":
        return Compute(device, "mixed" if has_bf16(device) else "fp32")
    if hardware.precision == "bf16" and device.type == "mps":
        raise UserError("MPS runs in fp32 here: leave out --precision bf16.")
    return Compute(device, hardware.precision)


def should_compile(asked: bool | None, width: int, device: torch.device) -> bool:
    """--compile must work. The default need not: there may be no Triton, too old a card, or no C++ compiler."""
    if not (device.type == "cuda" and width >= WIDE if asked is None else asked):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each cause has its own class, and they change between versions
        cause = next((line.strip() for line in str(error).splitlines() if "Error" in line), type(error).__name__)
        if asked:
            raise UserError(f"torch.compile does not work here ({cause}): leave out --compile.") from error
        print0(f"Going on in eager mode, since torch.compile does not work here ({cause}).")
        return False
    return True


def run_block(block: nn.Module, *inputs: Tensor) -> Tensor:
    return type(block).forward(block, *inputs)


def run_block_checkpointed(block: nn.Module, *inputs: Tensor) -> Tensor:
    """It keeps only its inputs, and runs again in the backward pass."""
    return checkpoint(run_block, block, *inputs, use_reentrant=False)


def while_training(run: Callable[..., Tensor], block: nn.Module, *inputs: Tensor) -> Tensor:
    """Previews and scores have other shapes, which are not worth compiling."""
    return run(block, *inputs) if torch.is_grad_enabled() else run_block(block, *inputs)


def wrap_blocks(modules: Iterable[nn.Module], compile: bool, recompute: bool) -> None:
    """Regional compilation: blocks share one graph for each shape, so depth adds nothing to the time to compile."""
    run: Callable[..., Tensor] = run_block_checkpointed if recompute else run_block
    if compile:
        torch._dynamo.config.cache_size_limit = 256  # a few graphs for each set size
        # The all-reduce overlaps with the backward pass between the blocks anyway. Cut at DDP's buckets, the parts of
        # a graph would share their donated buffers in torch 2.6 (pytorch#160745).
        torch._dynamo.config.optimize_ddp = False
        run = torch.compile(run, dynamic=False)
    for block in modules:
        if (isinstance(block, Block) or hasattr(block, "IS_BLOCK")) and (compile or recompute):
            block.forward = partial(while_training, run, block)
