"""How to compute, apart from what is computed: the device, the precision, and a training run's use of them."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from nanovicis.runtime import WORLD, join_ranks
from nanovicis.setting import check_ranges, setting

WIDE = 256  # a narrower network spends its time on small operations, which bf16 does not speed up


@dataclass(frozen=True)
class Hardware:
    """The options of every script."""

    device: str = setting("auto", "where to compute", choices=("auto", "cpu", "cuda", "mps"))
    precision: str = setting(
        "auto", "auto is bf16 for wide networks, if the device has it in hardware", choices=("auto", "fp32", "bf16")
    )
    cache: Path = setting(Path("cache"), "folder for the frozen networks' outputs")  # noqa: RUF009

    def __post_init__(self) -> None:
        check_ranges(self)


@dataclass(frozen=True)
class Machine(Hardware):
    """The options of training."""

    use_gpu: bool = setting(True, "let --device auto take a GPU")
    threads: int = setting(0, "CPU threads; 0 is one for each core", least=0)
    micro_sets: int = setting(5, "most sets on a device at once; 0 is all", least=0)
    recompute: bool = setting(False, "activation checkpointing: far less memory, a third more time")
    compile: bool | None = setting(None, "use torch.compile; by default for wide networks on CUDA, if it works there")
    workers: int | None = setting(None, "loader threads a rank; by default 4 on CUDA, and else 0", least=0)


MACHINES = {  # by preset
    "toy": Machine(micro_sets=0, threads=1, use_gpu=False),
    "tiny": Machine(micro_sets=0),
    "small": Machine(micro_sets=0),
    "retrieval": Machine(micro_sets=0),
    "released": Machine(micro_sets=1),
}


def usual_machine(preset: str) -> Machine:
    return MACHINES.get(preset, Machine())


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


def pick_device(name: str = "auto", use_gpu: bool = True) -> torch.device:
    """This process's device. Under torchrun it also joins the other ranks."""
    if name == "auto" and not use_gpu and WORLD == 1:
        name = "cpu"
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and WORLD == 1, "cpu": True}
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present.get(name):
        raise ValueError(f"No {name} device is available here: pass --device cpu.")
    device = torch.device(name)
    if name == "cuda":
        device = torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"This machine has {torch.cuda.device_count()} GPU(s): lower --nproc_per_node.")
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    join_ranks("nccl" if name == "cuda" else "gloo")
    return device


def pick_compute(hardware: Hardware, use_gpu: bool = True) -> Compute:
    device = pick_device(hardware.device, use_gpu)
    if hardware.precision == "auto":
        return Compute(device, "mixed" if has_bf16(device) else "fp32")
    if hardware.precision == "bf16" and device.type == "mps":
        raise ValueError("MPS runs in fp32 here: leave out --precision bf16.")
    return Compute(device, hardware.precision)


def synchronize(device: torch.device) -> None:
    getattr(torch, device.type).synchronize()
