"""Runs a job in a real process that meets a fault at a chosen moment.

The processes are forked from a server that has already imported torch, so each starts quickly.
"""

import errno
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch

from batchspec.__main__ import main

# Whatever a job imports beyond these, each of about a hundred processes imports again.
_PRELOADED = [
    "batchspec.cli.dispatch",
    "batchspec.engine.generation",
    "pandas",  # pyarrow looks for it on first use
    "s3fs",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama",
]
if not torch.cuda.is_available():
    # It imports transformers' GPU integrations. If one probed CUDA, no fork could use it.
    _PRELOADED.append("transformers.models.llama.configuration_llama")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(_PRELOADED)
WRITES = [(os, "fsync"), (os, "link"), (os, "unlink"), (Path, "write_text")]
WRITES += [(pq.ParquetWriter, name) for name in ("__init__", "write_table", "close")]


def start(arguments, fault=None, *details):
    process = CONTEXT.Process(target=_run, args=(os.getcwd(), arguments, fault, details))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the job hung")
    return process.exitcode


def wait_for(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def _run(folder, arguments, fault, details):
    gc.freeze()  # a collection would copy every page that is shared with the server
    os.chdir(folder)
    if fault:
        fault(*details)
    status = main(arguments)
    sys.stdout.flush()
    os._exit(status)


def _at_write(moment, act):
    """There is a moment before and after every write, sync, link and removal."""
    moments = itertools.count()

    def wrap(original):
        def call(*args, **kwargs):
            if not Path("out").exists():
                return original(*args, **kwargs)
            if next(moments) == moment:
                act()
            result = original(*args, **kwargs)
            if next(moments) == moment:
                act()
            return result

        return call

    for owner, name in WRITES:
        setattr(owner, name, wrap(getattr(owner, name)))


def log_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), sys.stderr.fileno())


def kill_at(moment):
    _at_write(moment, lambda: os.kill(os.getpid(), signal.SIGKILL))


def disk_full_at(moment):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _at_write(moment, fail)


def stall_after(steps):
    """The engine hangs in one step, as it might in a very slow one."""
    from batchspec.engine.loop import Loop

    step, count = Loop.step, itertools.count()

    def stalling(loop):
        if loop.busy and next(count) == steps:
            Path("stalled").touch()
            time.sleep(600)
        return step(loop)

    Loop.step = stalling


def signal_again(number, steps):
    """After `stall_after`, the signal comes again before the card and before the last message."""
    from batchspec.__main__ import log
    from batchspec.output.card.publish import Card

    def signalled(original):
        return lambda *args: (signal.raise_signal(number), original(*args))

    stall_after(steps)
    Card.settle, log.error = signalled(Card.settle), signalled(log.error)


def meet_duplicate(name):
    """Wait, after reading the shard's progress, until the other task has read it too."""
    from batchspec.cli import generate

    run_pipeline = generate.run_pipeline

    def together(*args):
        Path(f"ready-{name}").touch()
        wait_for(lambda: len(list(Path().glob("ready-*"))) == 2)
        run_pipeline(*args)

    generate.run_pipeline = together
