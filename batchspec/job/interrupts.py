"""Signals that ask a job to stop: Ctrl-C, Slurm's warning, and its final notice."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from batchspec.core.errors import EXIT_INCOMPLETE, Incomplete

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class _Handler:
    def __init__(self, handle: Callable[[signal.Signals], None]) -> None:
        self._handle, self.called = handle, False

    def __call__(self, number: int, _: FrameType | None) -> None:
        self.called = True
        self._handle(signal.Signals(number))


def _let_terminate_work() -> None:
    """A recipe's forked worker inherits the job's handler, which would make it ignore SIGTERM."""
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_let_terminate_work)


@contextmanager
def on_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `handle` for each stop signal that arrives within the block.

    Once it has had a signal, `handle` stays in place until the outermost such block ends.

    A shard gets one signal twice, from Slurm or the terminal and again from its launcher, and the
    repeat must not cut an orderly ending short.
    """
    handler = _Handler(handle)
    previous = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            if not (handler.called and isinstance(old, _Handler)):
                signal.signal(number, old)


@contextmanager
def unwinding_on_signal() -> Iterator[None]:
    """Turns a stop signal into Incomplete, so that the block removes its large temporary files."""
    stops: list[Incomplete] = []

    def stop(received: signal.Signals) -> None:
        stops.append(Incomplete(f"stopped by {received.name}"))
        raise stops[-1]

    try:
        with on_signal(stop):
            yield
    except Exception:
        if stops:  # DuckDB, for one, raises an error of its own in place of the handler's.
            raise stops[0] from None
        raise


def exit_at_once(received: signal.Signals) -> None:
    """The handler for when no finished row awaits a commit. Exiting never damages the output."""
    os.write(sys.stderr.fileno(), f"batchspec: stopped by {received.name}; run it again\n".encode())
    os._exit(EXIT_INCOMPLETE)
