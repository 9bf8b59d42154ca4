"""How much KV the running requests will come to need, from the output lengths seen so far.

Admitting whatever fits now overfills the cache as outputs grow, and every preempted request is
prefilled again. Reserving each request's limit would leave most of the cache empty.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from batchspec.cache.footprint import Footprint
from batchspec.engine.request import Request

_REMEMBERED = 2048  # finished outputs
# Beyond the longest output seen, and at least this many tokens, the probability of going on falls
# with the square of the length. A generous limit says little about how long outputs are.
_PLAUSIBLE = 512
_MOMENTS = np.linspace(0, 1, 33)[1:] ** 2  # as shares of the longest remaining limit


class OutputLengths:
    """It remembers recent outputs' lengths, and whether each stopped or reached its limit."""

    def __init__(self) -> None:
        self._finished: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED)

    def record(self, request: Request) -> None:
        if request.finish_reason in ("stop", "length"):
            self._finished.append((len(request.output), request.finish_reason == "stop"))

    def survival(self, running: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Returns ascending lengths, and the probability of outlasting none, one, two... of them.

        This is Kaplan and Meier's estimate. A running output counts as at least as long as it
        is, since the short ones finish first.
        """
        finished = np.array(self._finished, np.int64).reshape(-1, 2)
        lengths = np.concatenate([finished[:, 0], running])
        stopped = np.concatenate([finished[:, 1], np.zeros_like(running)])
        order = np.argsort(lengths, kind="stable")
        # One imagined endless output keeps every probability above zero.
        at_risk = np.arange(len(order) + 1, 1, -1)
        return lengths[order], np.append(1.0, (1 - stopped[order] / at_risk).cumprod())


class Forecast:
    """The slots that are expected to be filled at moments to come, if all requests keep pace."""

    def __init__(
        self,
        lengths: OutputLengths,
        footprint: Footprint,
        running: Sequence[Request],
        used: int,
        limit: int,
    ) -> None:
        """`used` slots of the cache are taken now. No request outgrows `limit` tokens."""
        sizes = [(len(r.prompt), len(r.output), r.max_tokens, bool(r.stop_ids)) for r in running]
        prompts, outputs, caps, stops = np.array(sizes, np.int64).T[:, :, None]
        left = np.minimum(caps, limit - prompts) - outputs
        self._lengths, self._survival = lengths.survival(outputs[:, 0])
        self._moments = np.maximum(left.max() * _MOMENTS - 1, 0)
        self._slots_of = footprint.decoding_slots
        now, later = (self._slots_of(prompts + outputs + ahead) for ahead in (0.0, self._moments))
        shared = now * (1 - used / now.sum())  # Shared pages count once.
        self._slots = (self._alive(outputs, left, stops) * (later - shared)).sum(0)

    def admit(self, request: Request, shared: int, capacity: int) -> bool:
        """Counts a request in, if the cache is expected to hold all but its `shared` slots."""
        output, stops = np.array(len(request.output)), np.array(bool(request.stop_ids))
        own = self._slots_of(len(request) + self._moments) - shared
        added = self._alive(output, request.max_tokens - output, stops) * own
        if fits := bool((self._slots + added).max() <= capacity):
            self._slots += added
        return fits

    def _alive(
        self, output: NDArray[np.int64], left: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        now, later = (
            self._survival[np.searchsorted(self._lengths, length, side="right")]
            for length in (output, output + self._moments)
        )
        unseen = np.maximum((output + self._moments) / max(self._lengths[-1], _PLAUSIBLE), 1)
        alive: NDArray[np.float64] = later / now * (self._moments < left) / unseen ** (2 * stops)
        return alive
