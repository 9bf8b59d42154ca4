"""How many blocks a request of some length holds."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchspec.cache.layout import CacheLayout
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for


@dataclass(frozen=True)
class Footprint:
    layout: CacheLayout
    step_slots: int  # the most slots that one request can hold beyond its window

    def blocks(self, slots: int) -> int:
        """Returns the most blocks that a request holds while it grows to this many slots."""
        total, pages = self.layout.state_blocks, pages_for(slots)
        for group in self.layout.groups:
            # A window can begin in the middle of a page.
            most = pages_for(group.window + self.step_slots) + 1 if group.window else pages
            total += len(group.tables) * min(pages, most)
        return total

    def decoding_slots(self, lengths: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns about how many slots decoding requests fill, where each block has 16."""
        slots = np.full(np.shape(lengths), float(self.layout.state_blocks * PAGE_SIZE))
        for group in self.layout.groups:
            slots += len(group.tables) * np.minimum(lengths, group.window or np.inf)
        return slots

    def most_slots(self, blocks: int, limit: int) -> int:
        """Returns how many slots, up to `limit`, one request can reach in a cache of `blocks`."""
        blocks -= self.layout.state_blocks  # It may start from a snapshot, which is as large.
        return bisect_right(range(1, limit + 1), blocks, key=self.blocks)
