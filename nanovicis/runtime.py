"""The machinery under the scripts: devices, the ranks of torchrun, signals, and how errors reach the user."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from queue import Empty, Queue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PATIENCE = 300  # seconds that a step waits for its batch
T = TypeVar("T")


def run(main: Callable[[], object], memory_advice: str = "use a smaller preset") -> None:
    """Run a script. Bad input is a ValueError or an OSError, and reaches the user as one sentence."""
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        sys.exit(f"Error: out of memory; {memory_advice}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    if dist.is_initialized():
        gather(None)  # no rank leaves while another still talks to it
        dist.destroy_process_group()
        patient_group.cache_clear()  # ends its threads, which abort the process if they still work as Python exits


def pick_device(name: str = "auto", use_gpu: bool = True) -> torch.device:
    """This process's device. Under torchrun it also joins the other ranks."""
    if name == "auto" and not use_gpu and WORLD == 1:
        name = "cpu"
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and WORLD == 1, "cpu": True}
    name = next(kind for kind in present if present[kind]) if name == "auto" else name
    if not present.get(name):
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
    """For messages, which may wait hours for a cache. It uses the gradients' back end, so it connects if they do."""
    return dist.new_group(timeout=timedelta(hours=24))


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


def compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile does not work here, if it does not: no Triton, too old a card, no C++ compiler."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each cause has its own class, and they change between versions
        return next((line for line in str(error).splitlines() if "Error" in line), type(error).__name__).strip()
    return None


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, so that the loop can finish its step and save. A second Ctrl-C kills."""
    received: list[int] = []
    listener, speaker = socket.socketpair()

    def watch() -> None:
        """Python runs a handler only between two calls, but it writes to the socket even during one that hangs."""
        presses = 0
        with listener:
            while numbers := listener.recv(16):
                presses += numbers.count(signal.SIGINT)
                if presses > 1:
                    os._exit(130)
                if signal.SIGINT in numbers:
                    say("Finishing this step, to save it. Ctrl-C again stops at once.")

    speaker.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    wakeup = signal.set_wakeup_fd(speaker.fileno())
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        speaker.close()


def prefetched(make: Callable[[int], T], steps: range, workers: int) -> Iterator[T]:
    """`make(step)` for each step, ahead of time. Decoding and reading release the GIL, so threads will do, and they
    need no shared memory and no file descriptors."""
    if not workers:
        yield from map(make, steps)
        return
    queues: list[Queue[Any]] = [Queue(maxsize=1) for _ in range(workers)]

    def work(worker: int) -> None:
        try:
            for step in steps[worker::workers]:
                queues[worker].put(make(step))
        except Exception as error:  # raised below, at the step that it belongs to
            queues[worker].put(error)

    for worker in range(workers):
        threading.Thread(target=work, args=[worker], daemon=True).start()
    for i, step in enumerate(steps):
        try:
            made = queues[i % workers].get(timeout=PATIENCE)
        except Empty:
            raise OSError(
                f"Reading the batch of step {step + 1} took over {PATIENCE} s: check the disks of --data and --cache, "
                "then add --resume."
            ) from None
        if isinstance(made, Exception):
            raise made
        yield made


def synchronize(device: torch.device) -> None:
    getattr(torch, device.type).synchronize()


@contextmanager
def counting_passes(network: torch.nn.Module, total: int) -> Iterator[None]:
    """A bar of a network's passes, with the time left. It shows only if they take a while."""

    def count(*_: object) -> None:
        bar.update()

    with (
        progress(None, total=total, desc="sampling", delay=2, leave=False) as bar,
        network.register_forward_hook(count),
    ):
        yield
