"""The machinery under the scripts: devices, the ranks of torchrun, signals, and how errors reach the user."""

import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from tqdm import tqdm

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
T = TypeVar("T")


def run(main: Callable[[], object], memory_advice: str = "use a smaller preset") -> None:
    """Run a script. Bad input is a ValueError or an OSError, and reaches the user as one sentence."""
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {str(error).strip().splitlines()[-1]}")  # a loader's worker puts its trace in front
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        sys.exit(f"Error: out of memory; {memory_advice}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    if dist.is_initialized():
        gather(None)  # no rank leaves while another still talks to it
        dist.destroy_process_group()


def pick_device(name: str = "auto") -> torch.device:
    """This process's device. Under torchrun it also joins the other ranks."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and WORLD == 1, "cpu": True}
    name = next(kind for kind in present if present[kind]) if name == "auto" else name
    if not present[name]:
        raise ValueError(f"No {name} device is available here: pass --device cpu.")
    device = torch.device(name)
    if name == "cuda":
        device = torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"This machine has {torch.cuda.device_count()} GPU(s): lower --nproc_per_node.")
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    if WORLD > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if name == "cuda" else "gloo")
        patient_group()
    return device


@cache
def patient_group() -> Any:
    """Messages between ranks go over the CPU: they never stall a GPU, and may wait hours for a cache."""
    return dist.new_group(backend="gloo", timeout=timedelta(hours=24))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value, group=patient_group())
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does the work and all ranks get its result, or its error."""
    outcome: list[Any] = [None]
    try:
        outcome = [work() if RANK == 0 else None]
    except (ValueError, OSError) as error:
        outcome = [error]
    if WORLD > 1:
        dist.broadcast_object_list(outcome, src=0, group=patient_group())
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def share_out(work: Callable[[Any], T], jobs: list[Any], title: str) -> list[T]:
    """`work` on each job, shared out over the ranks, with every result on every rank."""
    done = gather([work(job) for job in progress(jobs[RANK::WORLD], desc=title, leave=False)])
    return [done[i % WORLD][i // WORLD] for i in range(len(jobs))]


def say(text: str) -> None:
    if RANK == 0:
        tqdm.write(text.encode(errors="backslashreplace").decode())  # a file's name need not be valid Unicode


def progress(items: Iterable[Any] | None, **options: Any) -> tqdm:
    return tqdm(items, disable=RANK != 0, dynamic_ncols=True, mininterval=0.5 if sys.stderr.isatty() else 30, **options)


def autocast(device: torch.device) -> torch.autocast:
    """bf16 on GPUs that have it in hardware, and fp32 elsewhere."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda" if native else "cpu", torch.bfloat16, enabled=native)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, so that the loop can finish its step and save."""
    received: list[int] = []
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in STOP_SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def ignore_signals(_worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def prefetched(batches: Any, steps: range, workers: int, device: torch.device) -> Iterator[Iterator[Any]]:
    """batches[step] for each step, made ahead of time by workers that outlive a signal to the whole job."""
    pin = device.type == "cuda"
    stream = iter(
        DataLoader(batches, None, sampler=steps, num_workers=workers, pin_memory=pin, worker_init_fn=ignore_signals)
    )
    try:
        yield stream
    finally:
        if workers:
            stream._shutdown_workers()  # type: ignore[attr-defined]  # Python's own exit would wait on them forever


def synchronize(device: torch.device) -> None:
    getattr(torch, device.type).synchronize()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: an old one stays until the new one is on the disk."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        with suppress(OSError):
            temporary.unlink()
        raise OSError(f"Cannot write {path}: free some disk space; any earlier version is intact.") from error
