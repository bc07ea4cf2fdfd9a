"""Work that is shared out: over the processes of torchrun, which are called ranks, and over threads."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from nanovicis.files import UserError

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))  # at 1 nothing calls torch.distributed, which some builds lack
IS_ALONE = ContextVar("is_alone", default=False)  # true within `on_rank0`
T = TypeVar("T")


def init_process_group(device: torch.device) -> None:
    if WORLD_SIZE > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        # NCCL connects at a group's first message, with a timeout of its own: so send that before any rank is busy.
        all_gather(None)
        dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


def destroy_process_group() -> None:
    if WORLD_SIZE > 1 and dist.is_initialized():
        all_gather(None)  # no rank leaves while another still talks to it
        time.sleep(0.5)  # gloo's threads need the GIL to free that message, and torch 2.6 holds it as it joins them
        dist.destroy_process_group()
        patient_group.cache_clear()  # ends its threads, which abort the process if they still work as Python exits


@cache
def patient_group() -> Any:
    """For messages, which may wait hours for a cache. It uses the gradients' back end, so it connects if they do."""
    return dist.new_group(timeout=timedelta(hours=24))


def has_others() -> bool:
    """Whether there are ranks to talk to. It also checks with one rank what would hang with two."""
    assert not IS_ALONE.get(), "What runs on rank 0 alone must not talk to the other ranks."
    return WORLD_SIZE > 1


def all_gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD_SIZE
    if has_others():
        dist.all_gather_object(values, value, group=patient_group())
    return values


def on_rank0(work: Callable[[], T]) -> T:
    """Rank 0 does the work and all ranks get its result, or its UserError."""
    token = IS_ALONE.set(True)
    try:
        outcome: list[Any] = [work() if RANK == 0 else None]
    except UserError as error:
        outcome = [error]
    finally:
        IS_ALONE.reset(token)
    if has_others():
        dist.broadcast_object_list(outcome, src=0, group=patient_group())
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def map_chunks(work: Callable[[list[Any]], Iterable[T]], items: list[Any], size: int, title: str) -> list[T]:
    """A result for each item, on every rank. The ranks share out the chunks, which do not depend on their number."""
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    done = all_gather([list(work(chunk)) for chunk in progress(chunks[RANK::WORLD_SIZE], title)])
    return [result for i in range(len(chunks)) for result in done[i % WORLD_SIZE][i // WORLD_SIZE]]


def prefetch(work: Callable[[int], T], items: Iterable[int], workers: int, ahead: int) -> Iterator[T]:
    """`map`, some items ahead. Reading and decoding release the GIL, so threads will do for a data loader."""
    if not workers:
        yield from map(work, items)
        return
    pending = deque[Future[T]]()
    with ThreadPoolExecutor(workers) as threads:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class Console:
    """A stream whose faults end nothing: a closed terminal or pipe is never worth a run."""

    def __init__(self, stream: Any):
        self.stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self.stream.write(text)
            self.stream.flush()

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def __eq__(self, other: object) -> bool:  # tqdm clears its bars only for the standard streams
        return self.stream == other


def print0(text: str, any_rank: bool = False, is_aside: bool = False) -> None:
    """An aside goes to stderr, so that a pipe does not get it."""
    if RANK == 0 or any_rank:
        tqdm.write(text, Console(sys.stderr if is_aside else sys.stdout))


def leave_out(things: Collection[object], what: str) -> None:
    """Nothing is dropped in silence."""
    if things:
        some = ", ".join(map(str, islice(things, 3)))
        print0(f"Leaving out {len(things)} {what}: {some}{', ...' if len(things) > 3 else ''}")


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """A bar on rank 0, for work that takes over a second."""
    options |= {"file": Console(sys.stderr), "dynamic_ncols": True, "mininterval": 0.5 if sys.stderr.isatty() else 30}
    return tqdm(items, title, disable=RANK != 0, delay=1, leave=False, **options)
