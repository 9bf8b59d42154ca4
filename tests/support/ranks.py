"""Starts the ranks of a split model quickly, and meddles with them."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

import faults
from batchspec.engine.loop import Loop
from batchspec.engine.parallel import follower, team
from tiny_models import DEVICE


class _Forked:
    """A follower that the fork server starts, with the methods of a `Popen`."""

    def __init__(self, *channels):
        self._process = faults.CONTEXT.Process(target=follower.main, args=channels)
        self._process.start()
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode


def _forked_from_here(*channels):
    """This saves a job's process the seconds that a new interpreter takes to import torch."""
    if (pid := os.fork()) == 0:
        kept = sorted([2, *(channel.fileno() for channel in channels), 2**16])
        for after, before in itertools.pairwise(kept):  # Rank 0's ends must close when it dies.
            os.closerange(after + 1, before)
        follower.main(*channels)

    process = psutil.Process(pid)

    def poll():
        with suppress(psutil.TimeoutExpired):
            return process.wait(0)

    def kill():
        with suppress(psutil.NoSuchProcess):
            process.kill()

    return SimpleNamespace(pid=pid, poll=poll, kill=kill, wait=process.wait)


def share_one_device(set_attribute=setattr):
    set_attribute(team, "devices_of", lambda first, count: (first,) * count)


def start_quickly(set_attribute=setattr):
    share_one_device(set_attribute)
    set_attribute(team, "start_process", _Forked)


def followers(engine):
    return [psutil.Process(each.process.pid) for each in engine._runtime.ranks._followers]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_nccl_watchdog():
    """While that thread of PyTorch's lasts, freeing its process group blocks this process."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has ended.
            if name.read_text().startswith("pt_nccl_watchdg"):
                return True
    return False


def signal_rank(rank, number, steps):
    """A fault for `faults.start`: in this step the rank gets the signal, or with None it hangs."""
    share_one_device()
    if DEVICE == "cpu":
        team.start_process = _forked_from_here
    step, count = Loop._step, itertools.count()

    def signalling(loop):
        if loop.busy and next(count) == steps:
            pid = loop._ranks._followers[0].process.pid
            Path("follower").write_text(str(pid))
            follower.HANG_SECONDS, team._GRACE_SECONDS = 3, 10 if number else 3
            if number is None:
                time.sleep(600)
            os.kill(pid if rank else os.getpid(), number)
        return step(loop)

    Loop._step = signalling


def pause_once():
    """A fault for `faults.start`: the first step waits until the file `paused` is removed."""
    share_one_device()
    step = Loop.step

    def pausing(loop):
        Loop.step = step
        Path("paused").touch()
        faults.wait_for(lambda: not Path("paused").exists())
        return step(loop)

    Loop.step = pausing
