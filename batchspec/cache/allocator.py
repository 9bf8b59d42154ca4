"""The rules of each kind of state: what a request needs of it to resume, and for how long."""

from collections.abc import Sequence

from batchspec.cache.layout import CacheGroup
from batchspec.cache.pool import BlockPool, Page
from batchspec_kernels.attention.paging import PAGE_SIZE


class PagedAllocator:
    """Without a window it keeps every page. With one, it needs only the pages under the window."""

    def __init__(self, pool: BlockPool, group: CacheGroup, lookahead: int) -> None:
        self.tables = group.tables
        self._pool, self._salt = pool, group.window.to_bytes(8)
        # A drafter that looks ahead starts that many tokens before a request's newest.
        self._reach = group.window + lookahead - 1 if group.window else None

    def first_needed(self, cached: int) -> int:
        """Returns the first page that a request with KV for `cached` tokens can still read."""
        return 0 if self._reach is None else max(0, cached - self._reach) // PAGE_SIZE

    def longest_hit(self, hashes: Sequence[bytes], most: int) -> int:
        """Returns the most pages, up to `most`, after which a request can resume from the cache."""
        known_from = most  # The pages from here up to `most` are known to be cached.
        while True:
            first = self.first_needed(most * PAGE_SIZE)
            missing = next((i for i in range(first, known_from) if not self.find(hashes[i])), None)
            if missing is None:
                return most
            most, known_from = missing, first

    def find(self, page_hash: bytes) -> Page | None:
        return self._pool.find(self._salt + page_hash)

    def publish(self, page: Page, page_hash: bytes) -> None:
        self._pool.publish(page, self._salt + page_hash)

    def allocate(self) -> Page:
        return self._pool.allocate(len(self.tables))


class RecurrentAllocator:
    """A request owns its states. Others can share only a snapshot, by copying it."""

    def __init__(self, pool: BlockPool, blocks: int) -> None:
        self._pool, self.blocks = pool, blocks

    def longest_hit(self, hashes: Sequence[bytes], most: int) -> int:
        return next((pages for pages in range(most, 0, -1) if self.find(hashes[pages - 1])), 0)

    def find(self, page_hash: bytes) -> Page | None:
        """Returns the snapshot that was taken at the end of this page."""
        return self._pool.find(page_hash)

    def publish(self, snapshot: Page, page_hash: bytes) -> None:
        self._pool.publish(snapshot, page_hash)

    def allocate(self) -> Page:
        return self._pool.allocate(self.blocks)
