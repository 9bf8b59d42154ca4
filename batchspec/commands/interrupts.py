"""Signals that ask a job to stop: Ctrl-C, Slurm's warning, and its final notice."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from batchspec.errors import EXIT_INCOMPLETE

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def on_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    def handler(number: int, _: FrameType | None) -> None:
        handle(signal.Signals(number))

    previous = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def exit_at_once(received: signal.Signals) -> None:
    """For when no finished row waits to be committed. The output is safe at any instant."""
    os.write(sys.stderr.fileno(), f"batchspec: stopped by {received.name}; run it again\n".encode())
    os._exit(EXIT_INCOMPLETE)
