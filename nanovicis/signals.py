"""Requests to stop, held back until the training loop has finished its step."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nanovicis.runtime import WORLD, say


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, a scheduler's SIGTERM, and a terminal that closes, unless nohup has said to outlive it."""
    hang_up = getattr(signal, "SIGHUP", None)  # Windows has none
    heeded = [hang_up] if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *heeded]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the `stop_signals` in a list. A second Ctrl-C kills."""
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
                if signal.SIGINT in numbers:  # torchrun passes only the first one on
                    say("Finishing this step, to save it." + " Ctrl-C again stops at once." * (WORLD == 1))

    speaker.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    wakeup = signal.set_wakeup_fd(speaker.fileno())
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in stop_signals()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        speaker.close()
