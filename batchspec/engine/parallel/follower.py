"""The process of a rank other than 0. Its arguments are the descriptors of its two channels."""

import gc
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.core.options import ModelOptions

if TYPE_CHECKING:
    from batchspec.engine.parallel.transport import Rendezvous

TICK_SECONDS = 0.5
HANG_SECONDS = 300.0  # A step, or rank 0's silence, that lasts longer ends all ranks.


@dataclass(frozen=True)
class Assignment:
    rank: int
    rendezvous: "Rendezvous"
    checkpoint: Checkpoint
    model: ModelOptions  # Its dtype is resolved.
    whole_kv_layers: frozenset[int]
    threads: int


def main(orders: Connection, lifeline: Connection) -> None:
    """Answers each order that needs it with (True, a value), or with (False, why it cannot)."""
    # Slurm and the terminal signal every process. Rank 0 commits its rows, and then ends this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_outlive_nobody, args=(lifeline,), daemon=True).start()
    try:
        _serve(orders)
    except BatchspecError as error:
        orders.send((False, str(error)))
        threading.Event().wait()  # Rank 0 would take an exit for a crash, before it read why.
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # An orderly exit could wait for the other ranks.


def _outlive_nobody(lifeline: Connection) -> None:
    """Ends the process with rank 0, even if the main thread is inside a collective."""
    silent = 0.0  # Ticks are counted, since a clock would run on while the whole job is suspended.
    try:
        while silent < HANG_SECONDS:
            beats = lifeline.poll(TICK_SECONDS) and lifeline.recv_bytes()
            silent = 0.0 if beats else silent + TICK_SECONDS
    finally:
        os._exit(1)


def _serve(orders: Connection) -> None:
    # These imports take seconds, so they follow the signal handlers and the lifeline.
    import torch

    from batchspec.device.choice import free_bytes
    from batchspec.device.graph_runner import GraphRunner
    from batchspec.engine.parallel.transport import DistributedSplit, disagreeing_ranks
    from batchspec.engine.worker.ranks import FollowerStages, follow_pass
    from batchspec.models.config import read_spec
    from batchspec.models.load import load_model
    from batchspec.models.quantization import with_precision

    given: Assignment = orders.recv()
    split = DistributedSplit(given.rendezvous, given.rank)
    device, dtype = split.device, getattr(torch, given.model.dtype)
    torch.set_num_threads(given.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    spec = with_precision(read_spec(given.checkpoint), given.model)
    spec = replace(spec, whole_kv_layers=given.whole_kv_layers)
    target = load_model(spec, given.checkpoint, dtype, device, True, split)
    orders.send((True, None))
    stages = graphs = None
    with torch.inference_mode():
        while True:
            match orders.recv():
                case ("connect",):
                    split.connect()
                    disagreeing_ranks(target, split)
                case ("release",):
                    stages = graphs = None
                    gc.collect()
                    torch.cuda.empty_cache()
                    orders.send((True, free_bytes(device)))
                case ("build", setup):
                    stages = FollowerStages(target, split, setup)
                    graphs = GraphRunner(device, setup.graphs)
                case ("pass", lengths):
                    follow_pass(target, lengths)
                    torch.cuda.empty_cache()  # A graph's capture could not free these blocks.
                case (method, stage, arguments):
                    getattr(graphs, method)(getattr(stages, stage), *arguments)


if __name__ == "__main__":
    main(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
