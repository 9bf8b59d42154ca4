"""The host's half of the cache: it gives pages to requests, and finds their cached prefixes.

It touches no tensor. Freed blocks can be reused at once, because the device runs steps in order:
whatever a step in flight reads or writes there precedes the next owner's writes.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from batchspec.cache.allocator import PagedAllocator, RecurrentAllocator
from batchspec.cache.layout import CacheLayout
from batchspec.cache.pool import BlockPool, Page
from batchspec_kernels.attention.paging import PAGE_SIZE, pages_for


@dataclass(frozen=True)
class PrefixHit:
    """A cached prefix from which every group can resume. It is valid until the next allocation."""

    tokens: int
    pages: list[list[Page]]  # for each group, the last pages of the prefix that it needs
    paged_tokens: int  # The prefix would be this long if no layer were recurrent.
    snapshot: Page | None = None  # of the recurrent states at the prefix's end
    ready: bool = True  # It is False if the step being planned has yet to write that snapshot.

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
    state: Page | None = None  # the blocks of its recurrent states


def _no_rows() -> NDArray[np.int64]:
    return np.zeros((0, 0), np.int64)


@dataclass(frozen=True)
class CacheUpdates:
    """What the store must apply before a step."""

    pages: NDArray[np.int64] = field(default_factory=_no_rows)  # rows: table, request, page, block
    # Each row has a request, a position and the blocks of a state. In `states` the request starts
    # there, and in `snapshots` it writes a snapshot when it gets there.
    states: NDArray[np.int64] = field(default_factory=_no_rows)
    snapshots: NDArray[np.int64] = field(default_factory=_no_rows)
    copies: NDArray[np.int64] = field(default_factory=_no_rows)  # [states, 2, blocks]: from, to


@dataclass
class _Step:
    """What has changed since the last step was planned."""

    pages: list[int] = field(default_factory=list)
    states: list[tuple[int, ...]] = field(default_factory=list)
    snapshots: dict[Page, tuple[int, ...]] = field(default_factory=dict)
    copies: list[tuple[Page, Page]] = field(default_factory=list)


class CacheManager:
    def __init__(self, layout: CacheLayout, blocks: int, lookahead: int = 0) -> None:
        """A page of the drafter's KV depends on `lookahead` tokens after it."""
        self.pool = BlockPool(blocks)
        self._allocators = [PagedAllocator(self.pool, group, lookahead) for group in layout.groups]
        self._blocks_per_page = layout.tables
        blocks = layout.state_blocks
        self._recurrent = RecurrentAllocator(self.pool, blocks) if blocks else None
        self._step = _Step()

    def find_prefix(self, hashes: Sequence[bytes], most_tokens: int) -> PrefixHit:
        """Returns the longest prefix of at most `most_tokens` that every group has cached."""
        pages = paged = _agreed(self._allocators, hashes, most_tokens // PAGE_SIZE)
        snapshot = None
        if self._recurrent:
            pages = _agreed([*self._allocators, self._recurrent], hashes, paged)
            snapshot = self._recurrent.find(hashes[pages - 1]) if pages else None
        tokens, found = pages * PAGE_SIZE, []
        for allocator in self._allocators:
            needed = hashes[allocator.first_needed(tokens) : pages]
            found.append([page for page in map(allocator.find, needed) if page])
        ready = snapshot not in self._step.snapshots
        return PrefixHit(tokens, found, paged * PAGE_SIZE, snapshot, ready)

    def admit(self, req_index: int, hit: PrefixHit) -> Allocation:
        end = hit.tokens // PAGE_SIZE
        for allocator, pages in zip(self._allocators, hit.pages, strict=True):
            for index, page in enumerate(pages, end - len(pages)):
                self.pool.share(page)
                self._map(allocator, req_index, index, page)
        allocation = Allocation(req_index, list(map(deque, hit.pages)), hit.tokens, published=end)
        if self._recurrent:
            if hit.snapshot:  # It is held until the step is planned, so that nothing evicts it.
                self.pool.share(hit.snapshot)
            state = allocation.state = self._recurrent.allocate()
            self._step.states.append((req_index, hit.tokens, *state.blocks))
            self._step.copies += [(hit.snapshot, state)] if hit.snapshot else []
        return allocation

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

    def snapshot(self, allocation: Allocation, hashes: Sequence[bytes], position: int) -> None:
        """Has the step save the request's states at this position, if there is room for that."""
        recurrent, page_hash = self._recurrent, hashes[position // PAGE_SIZE - 1]
        if recurrent and recurrent.blocks <= self.pool.free and not recurrent.find(page_hash):
            recurrent.publish(saved := recurrent.allocate(), page_hash)
            self._step.snapshots[saved] = (allocation.req_index, position, *saved.blocks)

    def slide(self, allocation: Allocation, cached: int) -> None:
        """Frees the pages that the windows have left, now that `cached` tokens have KV."""
        end = allocation.slots // PAGE_SIZE
        for allocator, pages in zip(self._allocators, allocation.pages, strict=True):
            for _ in range(end - len(pages), allocator.first_needed(cached)):
                self.pool.release(pages.popleft())

    def free(self, allocation: Allocation) -> None:
        if allocation.state:
            self.pool.release(allocation.state)
        for pages in reversed(allocation.pages):
            while pages:  # A prefix's tail is released first, so it is evicted before its head.
                self.pool.release(pages.pop())

    def take_updates(self) -> CacheUpdates:
        """Ends the planning of a step, and returns what it changed."""
        step, self._step = self._step, _Step()
        # A snapshot that was just used is released last, so that it is evicted last.
        for snapshot in [*step.snapshots, *(source for source, _ in step.copies)]:
            self.pool.release(snapshot)
        return CacheUpdates(
            pages=np.array(step.pages, np.int64).reshape(-1, 4),
            states=np.array(step.states, np.int64),
            snapshots=np.array(list(step.snapshots.values()), np.int64),
            copies=np.array([(source.blocks, to.blocks) for source, to in step.copies], np.int64),
        )

    def _map(self, allocator: PagedAllocator, req_index: int, index: int, page: Page) -> None:
        for table, block in zip(allocator.tables, page.blocks, strict=True):
            self._step.pages += (table, req_index, index, block)


def _agreed(
    allocators: Sequence[PagedAllocator | RecurrentAllocator], hashes: Sequence[bytes], most: int
) -> int:
    """Returns the most pages after which every allocator can resume."""
    pages, before = min(most, len(hashes)), -1
    while pages != before:
        before = pages
        for allocator in allocators:
            pages = allocator.longest_hit(hashes, pages)
    return pages
