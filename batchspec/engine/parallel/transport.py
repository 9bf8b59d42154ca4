"""The ranks' collectives: NCCL between GPUs and gloo between CPU processes, within the node."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from batchspec.layers.split import Split
from batchspec.models.protocol import Model, forward, scratch_batch

_PROBED_TOKENS = 16
_ABORT_SECONDS = 10.0
# Newer releases of PyTorch have renamed it.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
# A collective waits this long for the other ranks. `Team` ends a hung step much sooner.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Both libraries would otherwise listen on the node's network address.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# `Team` ends the ranks after a failure. PyTorch's own threads would wait for a debug dump, and then
# abort the process, which may be a user's program.
_NO_ERROR_HANDLING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


@dataclass(frozen=True)
class Rendezvous:
    store: str  # a file in a folder that only this user can enter
    devices: tuple[torch.device, ...]  # one for each rank


class DistributedSplit(Split):
    """It can be given to layers at once, and runs once every rank has called `connect`."""

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        super().__init__(rank, len(rendezvous.devices))
        self._rendezvous, self.device = rendezvous, rendezvous.devices[rank]
        self._connected = False

    def connect(self) -> None:
        variables, on_gpu = _LOOPBACK | _NO_ERROR_HANDLING, self.device.type == "cuda"
        if on_gpu and len(set(self._rendezvous.devices)) < self.size:
            # NCCL refuses two ranks of a host on one GPU.
            variables["NCCL_HOSTID"] = f"rank{self.rank}"
        store = dist.FileStore(self._rendezvous.store, self.size)  # type: ignore[attr-defined]
        with _environment(variables):
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=COLLECTIVE_TIMEOUT,
                device_id=self.device if on_gpu else None,
            )
            self._connected = True
            self.all_gather(torch.zeros(1, device=self.device))  # NCCL connects at its first use.
        # The store's file is deleted next, but PyTorch still reports a failed collective to it. It
        # would wait minutes for the file, and freeing the group waits for that. A timeout of zero
        # would never expire.
        store.set_timeout(timedelta(milliseconds=1))

    def disconnect(self) -> None:
        """Any thread may call it. A collective that waits for a dead rank then ends, with junk."""
        connected, self._connected = self._connected, False
        if connected and self.device.type == "cuda":
            # NCCL does not return while a graph that holds its kernels is alive.
            abort = threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True)
            abort.start()
            abort.join(_ABORT_SECONDS)
        elif connected:
            dist.destroy_process_group()

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        _ALL_GATHER(out.flatten(), x.flatten())
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        dist.broadcast(x, 0)
        return x


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def disagreeing_ranks(target: Model, split: Split) -> list[int]:
    """Every rank calls it. Returns those that arrive out of order or end a pass with other bits."""
    device = target.device
    order = torch.arange(split.size, device=device)
    misplaced = split.all_gather(order[split.rank, None])[:, 0] != order
    tokens = torch.arange(_PROBED_TOKENS, device=device) * 7919 % target.spec.vocab
    states = forward(target, *scratch_batch(target, tokens, [_PROBED_TOKENS]))
    bits = split.all_gather(states.view(torch.uint8).flatten())
    return list(order[misplaced | (bits != bits[0]).any(1)].tolist())
