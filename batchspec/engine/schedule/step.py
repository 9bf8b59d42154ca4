"""What the scheduler decides for one step, for the host and as plain arrays for the device."""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchspec.cache.manager import Allocation, CacheUpdates
from batchspec.engine.request import Request


@dataclass(eq=False, slots=True)
class RunningRequest:
    """One admission of a request. A late result names this, since a request index is reused."""

    request: Request
    serial: int
    req_index: int
    limit: int  # the length at which it ends
    known: int  # its length when it was admitted. These tokens are prefilled.
    prefilled: int  # Of those, this many came from the prefix cache or have been planned.
    allocation: Allocation
    snapshots: list[int]  # It is still to save its recurrent states at these positions.
    in_flight: int = 0  # steps whose tokens the host has not seen


class PrefixGroup(NamedTuple):
    """Neighbouring decoding requests whose first tokens are the same."""

    first: int
    size: int
    tokens: int


@dataclass(frozen=True)
class Admissions:
    """The requests that start in a step."""

    req_indices: NDArray[np.int64]
    scalars: NDArray[np.int64]  # [requests, 5]: length, cached tokens, limit, noise key, serial
    settings: NDArray[np.float32]  # [requests, 4]: temperature, top-k, top-p, min-p
    tokens: NDArray[np.int32]  # each request's tokens in turn

    @classmethod
    def of(cls, admitted: list[tuple[RunningRequest, int]]) -> "Admissions":
        requests = [running.request for running, _ in admitted]
        scalars = [(r.known, cached, r.limit, r.request.key, r.serial) for r, cached in admitted]
        return cls(
            req_indices=np.array([running.req_index for running, _ in admitted], np.int64),
            scalars=np.array(scalars, np.int64),
            settings=np.array([request.settings for request in requests], np.float32),
            tokens=np.fromiter(
                chain.from_iterable(r.prompt + r.output for r in requests), np.int32
            ),
        )


@dataclass(frozen=True)
class StepInput:
    """All that the target's pass needs from the host. It holds only arrays, so it can be sent."""

    req_indices: NDArray[np.int64]  # Decoding requests come first.
    chunks: NDArray[np.int64]  # each request's uncached tokens in this step
    num_decoding: int
    groups: NDArray[np.int64]  # [groups, 3] the fields of each `PrefixGroup`
    admissions: Admissions | None
    cache_updates: CacheUpdates


@dataclass
class Plan:
    """One step. Decoding requests come first, and each has one uncached token."""

    decoding: list[RunningRequest] = field(default_factory=list)
    prefilling: list[RunningRequest] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)  # the tokens of each prefilling request
    chunk_ends: list[int] = field(default_factory=list)  # the position after each chunk
    sampling: int = 0  # The first this many requests get a token. Only the last chunk may not.
    admitted: list[tuple[RunningRequest, int]] = field(default_factory=list)  # with cached tokens
    cache_updates: CacheUpdates = field(default_factory=CacheUpdates)
    groups: list[PrefixGroup] = field(default_factory=list)
    cache_full: bool = False  # A request was left waiting for lack of memory.

    @property
    def scheduled(self) -> list[RunningRequest]:
        return self.decoding + self.prefilling

    @property
    def tokens(self) -> int:
        """The step's tokens, without drafts."""
        return len(self.decoding) + sum(self.chunks)

    def step_input(self) -> StepInput:
        return StepInput(
            req_indices=np.array([running.req_index for running in self.scheduled], np.int64),
            chunks=np.array([1] * len(self.decoding) + self.chunks, np.int64),
            num_decoding=len(self.decoding),
            groups=np.array(self.groups, np.int64).reshape(-1, 3),
            admissions=Admissions.of(self.admitted) if self.admitted else None,
            cache_updates=self.cache_updates,
        )
