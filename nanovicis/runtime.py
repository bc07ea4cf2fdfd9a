"""The machinery under the scripts: the ranks of torchrun, the loader, and how messages and errors reach the user."""

import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from queue import Empty, Queue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

RANK = int(os.environ.get("RANK", 0))
WORLD = int(os.environ.get("WORLD_SIZE", 1))
PATIENCE = 300  # seconds that a step waits for its batch
T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def run_script(main: Callable[[], object], memory_advice: str = "use a smaller preset") -> None:
    """Bad input is a ValueError or an OSError, and reaches the user as one sentence."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the letters of a folder's name
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"Error: out of memory; {memory_advice}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    if dist.is_initialized():
        gather(None)  # no rank leaves while another still talks to it
        time.sleep(0.5)  # gloo's threads need the GIL to free that message, and torch 2.6 holds it as it joins them
        dist.destroy_process_group()
        patient_group.cache_clear()  # ends its threads, which abort the process if they still work as Python exits


def join_ranks(backend: str) -> None:
    if WORLD > 1 and not dist.is_initialized():
        dist.init_process_group(backend)
        patient_group()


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


def in_chunks(work: Callable[[list[Any]], list[T]], items: list[Any], size: int, title: str) -> list[T]:
    """A result for each item, on every rank. The ranks share out the chunks, which do not depend on their number."""
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    done = gather([work(chunk) for chunk in progress(chunks[RANK::WORLD], desc=title, leave=False, delay=1)])
    return [result for i in range(len(chunks)) for result in done[i % WORLD][i // WORLD]]


class Console:
    """A stream whose faults end nothing: a closed terminal, pipe or full disk is never worth a run."""

    def __init__(self, stream: Any):
        self.stream = stream

    def write(self, text: str) -> None:
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        with suppress(OSError):
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def __eq__(self, other: object) -> bool:  # tqdm clears its bars only for the standard streams
        return self.stream == other


def say(text: str, any_rank: bool = False) -> None:
    if RANK == 0 or any_rank:
        tqdm.write(text, Console(sys.stdout))


def progress(items: Iterable[Any] | None, **options: Any) -> tqdm:
    options |= {"file": Console(sys.stderr), "dynamic_ncols": True, "mininterval": 0.5 if sys.stderr.isatty() else 30}
    return tqdm(items, disable=RANK != 0, **options)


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
