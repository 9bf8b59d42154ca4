"""The host's half of the cache: it gives pages to requests, and finds their cached prefixes.

It touches no tensor. Freed blocks can be reused at once, because the device runs steps in order:
whatever a step in flight reads or writes there precedes the next owner's writes.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchspec.cache.allocator import PagedAllocator
from batchspec.cache.layout import CacheLayout
from batchspec.cache.pool import BlockPool, Page
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for


@dataclass(frozen=True)
class PrefixHit:
    """A cached prefix from which every group can resume. It is valid until the next allocation."""

    tokens: int
    pages: list[list[Page]]  # for each group, the last pages of the prefix that it needs

    @property
    def blocks_in_use(self) -> int:
        """Other requests hold these blocks, so sharing them takes none of the free ones."""
        return sum(len(page.blocks) for group in self.pages for page in group if page.users)


@dataclass(eq=False, slots=True)
class Allocation:
    """The pages of one running request."""

    req_index: int
    pages: list[deque[Page]]  # for each group. All groups end at `slots`, but begin differently.
    slots: int  # The request's KV indices below this have a page.
    published: int  # The pages before this one have been offered to the prefix cache.


class CacheManager:
    def __init__(self, layout: CacheLayout, blocks: int, lookahead: int = 0) -> None:
        """A page of the drafter's KV depends on `lookahead` tokens after it."""
        self.pool = BlockPool(blocks)
        self._allocators = [PagedAllocator(self.pool, group, lookahead) for group in layout.groups]
        self._blocks_per_page = layout.tables
        self._updates: list[int] = []  # the rows of `take_updates`, one after another

    def find_prefix(self, hashes: Sequence[bytes], most_tokens: int) -> PrefixHit:
        """Returns the longest prefix of at most `most_tokens` that every group has cached."""
        pages, agreed = min(len(hashes), most_tokens // PAGE_SIZE), -1
        while pages != agreed:
            agreed = pages
            for allocator in self._allocators:
                pages = allocator.longest_hit(hashes, pages)
        tokens, found = pages * PAGE_SIZE, []
        for allocator in self._allocators:
            needed = hashes[allocator.first_needed(tokens) : pages]
            found.append([page for page in map(allocator.find, needed) if page])
        return PrefixHit(tokens, found)

    def admit(self, req_index: int, hit: PrefixHit) -> Allocation:
        end = hit.tokens // PAGE_SIZE
        for allocator, pages in zip(self._allocators, hit.pages, strict=True):
            for index, page in enumerate(pages, end - len(pages)):
                self.pool.share(page)
                self._map(allocator, req_index, index, page)
        return Allocation(req_index, list(map(deque, hit.pages)), hit.tokens, published=end)

    def reserve(self, allocation: Allocation, slots: int) -> bool:
        """Gives the request pages for this many slots, or none at all if they do not fit."""
        new = range(allocation.slots // PAGE_SIZE, pages_for(slots))
        if len(new) * self._blocks_per_page > self.pool.free:
            return False
        for allocator, pages in zip(self._allocators, allocation.pages, strict=True):
            for index in new:
                pages.append(allocator.allocate())
                self._map(allocator, allocation.req_index, index, pages[-1])
        allocation.slots += len(new) * PAGE_SIZE
        return True

    def publish(self, allocation: Allocation, hashes: Sequence[bytes], cached: int) -> None:
        """Offers the full pages among the request's first `cached` tokens to later requests."""
        end = allocation.slots // PAGE_SIZE
        new = range(allocation.published, min(cached // PAGE_SIZE, len(hashes)))
        for allocator, pages in zip(self._allocators, allocation.pages, strict=True):
            for index in new:
                allocator.publish(pages[index - end], hashes[index])
        allocation.published += len(new)

    def slide(self, allocation: Allocation, cached: int) -> None:
        """Frees the pages that the windows have left, now that `cached` tokens have KV."""
        end = allocation.slots // PAGE_SIZE
        for allocator, pages in zip(self._allocators, allocation.pages, strict=True):
            for _ in range(end - len(pages), allocator.first_needed(cached)):
                self.pool.release(pages.popleft())

    def free(self, allocation: Allocation) -> None:
        for pages in reversed(allocation.pages):
            while pages:  # A prefix's tail is released first, so it is evicted before its head.
                self.pool.release(pages.pop())

    def take_updates(self) -> NDArray[np.int64]:
        """Returns the new entries of the page tables, as rows of: table, request, page, block."""
        updates, self._updates = self._updates, []
        return np.array(updates, np.int64).reshape(-1, 4)

    def _map(self, allocator: PagedAllocator, req_index: int, index: int, page: Page) -> None:
        for table, block in zip(allocator.tables, page.blocks, strict=True):
            self._updates += (table, req_index, index, block)
