"""Groups a step's decoding requests by the cached prefix that they share.

Attention reads a group's prefix once for each tall tile of its tokens, instead of once for each
request. Prefixes nest, and a request joins the one group that saves it the most.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import count

from batchspec.cache.pool import Page
from batchspec.engine.schedule.step import PrefixGroup, RunningRequest
from batchspec_kernels.attention.metadata import PREFIX_STEP
from batchspec_kernels.attention.paging import PAGE_SIZE

_STEP_PAGES = PREFIX_STEP // PAGE_SIZE
_LEAST_PAGES = 16  # A shorter prefix saves little more than it costs to store and load the sums.
_GROUP_SIZES = (2, 4, 8, 16)  # The last fills a tile, after which more requests save no more.
_REFRESH_STEPS = 8  # A request keeps its choice of prefix for this many steps.
# The shared pass must save more key reads than these stand for. One tile alone runs at a small
# share of the memory's rate, so the longest prefix counts several times. The other is its launch.
_LONGEST_WEIGHT, _LAUNCH_KEYS = 20, 10_000

_Prefix = tuple[Page, int]  # its last page, and its length in pages


class PrefixGrouper:
    """It reads the first group of the cache, which must be the one without a window."""

    def __init__(self) -> None:
        self._chosen: dict[RunningRequest, _Prefix | None] = {}
        self._steps = count()

    def arrange(self, decoding: list[RunningRequest]) -> list[PrefixGroup]:
        """Moves each group to its first member's place in `decoding`, if grouping pays."""
        if next(self._steps) % _REFRESH_STEPS == 0:
            self._chosen.clear()
        groups: dict[object, list[RunningRequest]] = {}
        best: dict[Page, _Prefix] = {}
        for running in decoding:
            if running not in self._chosen:
                self._chosen[running] = _best_prefix(running.allocation.pages[0], best)
            groups.setdefault(self._chosen[running] or running, []).append(running)
        found, first = [], 0
        for members in groups.values():
            if len(members) > 1 and (prefix := self._chosen[members[0]]):
                found.append(PrefixGroup(first, len(members), prefix[1] * PAGE_SIZE))
            first += len(members)
        saved = sum(g.tokens * (g.size + -g.size // _GROUP_SIZES[-1]) for g in found)
        if not found or saved < _LONGEST_WEIGHT * max(g.tokens for g in found) + _LAUNCH_KEYS:
            return []
        decoding[:] = [running for members in groups.values() for running in members]
        return found


def _best_prefix(pages: Sequence[Page], known: dict[Page, _Prefix]) -> _Prefix | None:
    """Requests that hold one page at one depth agree on every token before it.

    `known` has the results so far, under the last page that their request shares with any other.
    """

    def depth(users: int) -> int:
        shared = bisect_left(range(len(pages)), True, key=lambda i: pages[i].users < users)
        return shared - shared % _STEP_PAGES

    if len(pages) < _LEAST_PAGES or pages[_LEAST_PAGES - 1].users < 2:
        return None
    if (deepest := depth(2)) < _LEAST_PAGES:
        return None
    if (last := pages[deepest - 1]) not in known:
        depths = ((depth(size), size) for size in _GROUP_SIZES)
        _, best = max((each * (1 - 1 / size), each) for each, size in depths)
        known[last] = (pages[best - 1], best)
    return known[last]
