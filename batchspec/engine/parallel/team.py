"""Rank 0's side: it starts the followers, passes its stages on, and ends all if one fails."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import EXIT_INCOMPLETE, BatchspecError, Incomplete
from batchspec.core.options import ModelOptions
from batchspec.device.choice import on_device
from batchspec.device.graph_runner import Event
from batchspec.engine.parallel import follower
from batchspec.engine.parallel.transport import (
    COLLECTIVE_TIMEOUT,
    DistributedSplit,
    Rendezvous,
    disagreeing_ranks,
)
from batchspec.engine.worker.ranks import FollowerStages, Ranks, RankSetup
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec

log = logging.getLogger(__name__)

_EXIT_SECONDS = 10.0  # A killed follower gets this long to give its GPU back.
_GRACE_SECONDS = 30.0  # After a failure, rank 0 gets this long to leave its step, and then to exit.
# Loading or compiling may keep a rank busy for as long as a collective waits for it.
_START_UP_SECONDS = COLLECTIVE_TIMEOUT.total_seconds()


@dataclass(frozen=True)
class _Follower:
    process: "subprocess.Popen[bytes]"
    orders: Connection
    lifeline: Connection  # The follower ends once this is closed or falls silent.


@dataclass
class _Work:
    """What rank 0 is doing together with the others."""

    is_step: bool
    seconds: float = 0.0


def devices_of(first: torch.device, count: int) -> tuple[torch.device, ...]:
    if first.type != "cuda":
        return (first,) * count
    if first.index + count > (visible := torch.cuda.device_count()):
        raise BatchspecError(
            f"engine.gpus={count} from {first} on, but PyTorch sees {visible} CUDA devices"
        )
    devices = tuple(torch.device("cuda", first.index + rank) for rank in range(count))
    if len(kinds := {torch.cuda.get_device_name(device) for device in devices}) > 1:
        raise BatchspecError(
            f"engine.gpus needs GPUs of one kind, not {' and '.join(sorted(kinds))}"
        )
    return devices


def start_process(*channels: Connection) -> "subprocess.Popen[bytes]":
    """A new interpreter, unlike multiprocessing's, does not run the user's script again."""
    descriptors = [channel.fileno() for channel in channels]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", follower.__name__, *map(str, descriptors)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        process_group=0,  # Ctrl-C must not reach it while it starts.
    )


class Team(Ranks):
    split: DistributedSplit

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: ModelOptions,
        spec: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
        size: int,
    ) -> None:
        """The followers start to load their slices at once."""
        if dist.is_initialized():
            raise BatchspecError(
                "engine.gpus needs torch.distributed to itself, and this process is already using "
                "it; close any other engine on several GPUs"
            )
        devices = devices_of(device, size)
        checkpoint.weight_files()  # One process downloads them.
        self._folder = tempfile.TemporaryDirectory(prefix="batchspec-ranks-")
        rendezvous = Rendezvous(os.path.join(self._folder.name, "store"), devices)
        self.split, self._followers = DistributedSplit(rendezvous, 0), list[_Follower]()
        model = replace(model, dtype=str(dtype).removeprefix("torch."))
        threads = max(1, torch.get_num_threads() // size)
        for rank in range(1, size):
            (orders, their_orders), (their_lifeline, lifeline) = Pipe(), Pipe(duplex=False)
            with their_orders, their_lifeline:
                process = start_process(their_orders, their_lifeline)
            os.set_blocking(lifeline.fileno(), False)  # A stopped follower must not stop the watch.
            self._followers.append(_Follower(process, orders, lifeline))
            layers = spec.whole_kv_layers
            orders.send(follower.Assignment(rank, rendezvous, checkpoint, model, layers, threads))
        self._failure: str | None = None
        self._work: _Work | None = None
        self._ended, self._ending = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def check_agreement(self, target: Model) -> None:
        with self.guard(is_step=False), on_device(target.device), torch.inference_mode():
            self._answers()
            self._send("connect")
            self.split.connect()
            self._folder.cleanup()  # A kill would leave it behind.
            if ranks := disagreeing_ranks(target, self.split):
                raise BatchspecError(
                    f"the ranks {ranks} compute other results than rank 0 from the same tokens, so "
                    "a GPU or the link to it is faulty"
                )

    def release(self) -> int:
        with self.guard(is_step=False):
            self._send("release")
            return int(min(self._answers()))

    def build(self, setup: RankSetup) -> None:
        self._send("build", setup)

    def announce(self, method: str, stage: str, arguments: tuple[object, ...]) -> None:
        if hasattr(FollowerStages, stage):
            self._send(method, stage, arguments)

    @contextmanager
    def guard(self, is_step: bool = True) -> Iterator[None]:
        self._raise_failure()
        self._work = _Work(is_step)
        try:
            yield
        except BaseException as error:
            # A collective fails as its peer's sockets close, before that process is seen to end.
            if isinstance(error, RuntimeError | OSError | EOFError):
                self._ended.wait(4 * follower.TICK_SECONDS)
            self._raise_failure()
            self._end(f"rank 0 left a step unfinished ({error!r})")  # The others may be inside it.
            raise
        finally:
            self._work = None
        self._raise_failure()

    @contextmanager
    def joint_pass(self, lengths: Sequence[int]) -> Iterator[None]:
        with self.guard():
            self._send("pass", list(lengths))
            yield
            Event(self.split.device).wait()  # A rank that hangs is noticed only inside the guard.

    def close(self) -> None:
        self._end("the engine is closed")

    def _send(self, *order: object) -> None:
        for each in self._followers:
            each.orders.send(order)

    def _answers(self) -> list[Any]:
        values = []
        for rank, each in enumerate(self._followers, 1):
            succeeded, value = each.orders.recv()
            if not succeeded:
                raise BatchspecError(f"rank {rank}: {value}")
            values.append(value)
        return values

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise Incomplete(self._failure)

    def _watch(self) -> None:
        while not self._ended.wait(follower.TICK_SECONDS):
            for rank, each in enumerate(self._followers, 1):
                with suppress(OSError):
                    each.lifeline.send_bytes(b".")
                if (status := each.process.poll()) is not None:
                    how = signal.Signals(-status).name if status < 0 else f"status {status}"
                    self._end(f"rank {rank} ended with {how}")
            if work := self._work:
                work.seconds += follower.TICK_SECONDS
                if work.seconds >= (follower.HANG_SECONDS if work.is_step else _START_UP_SECONDS):
                    what = "a step" if work.is_step else "starting up"
                    self._end(f"{what} took more than {work.seconds:.0f} seconds, so a rank hung")
        # If rank 0 is itself stuck, a signal still lets a job's main thread commit its rows.
        work = self._work
        for last_resort in (
            partial(os.kill, os.getpid(), signal.SIGTERM),
            partial(os._exit, EXIT_INCOMPLETE),
        ):
            time.sleep(_GRACE_SECONDS)
            if work is None or self._work is not work:
                return
            log.error("%s, and rank 0 does not return from its step", self._failure)
            last_resort()

    def _end(self, cause: str) -> None:
        """The cause is set first, so that no result of an aborted collective is ever used."""
        with self._ending:
            if self._failure is not None:
                return
            self._failure = cause
            for each in self._followers:
                each.process.kill()
            for each in self._followers:
                with suppress(subprocess.TimeoutExpired):
                    each.process.wait(_EXIT_SECONDS)
            self._ended.set()
            self.split.disconnect()
            self._folder.cleanup()
