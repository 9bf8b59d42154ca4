"""The blocks of the cache: which are free, who shares them, and which hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from batchspec_kernels.attention.paging import PAGE_SIZE


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], lookahead: int) -> None:
    """Appends a hash for each full page of `tokens`, which follow the pages already hashed.

    A hash covers its page, all pages before it, and `lookahead` tokens after it.
    """
    data = array("i", tokens)
    for end in range(PAGE_SIZE + lookahead, len(data) + 1, PAGE_SIZE):
        content = data[end - PAGE_SIZE - lookahead : end].tobytes()
        parent = hashes[-1] if hashes else b""
        hashes.append(hashlib.blake2b(parent + content, digest_size=16).digest())


@dataclass(eq=False, slots=True)
class Page:
    """The blocks of one group's page, or of one request's recurrent states."""

    blocks: tuple[int, ...]
    users: int = 1
    key: bytes | None = None  # The prefix cache finds it under this key, once it is published.


class BlockPool:
    """A block is blank or belongs to a page. A page is in use, or idle in the prefix cache."""

    def __init__(self, blocks: int) -> None:
        self.total = blocks
        self.free = blocks  # blank blocks, and those of idle pages
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # The least recently used comes first.
        self._published: dict[bytes, Page] = {}

    def allocate(self, blocks: int) -> Page:
        blank = self._blank
        while len(blank) < blocks:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.key is not None
            del self._published[evicted.key]
            blank += evicted.blocks
        self.free -= blocks
        page = Page(tuple(blank[-blocks:]))
        del blank[-blocks:]
        return page

    def find(self, key: bytes) -> Page | None:
        return self._published.get(key)

    def share(self, page: Page) -> None:
        if not page.users:
            del self._idle[page]
            self.free -= len(page.blocks)
        page.users += 1

    def publish(self, page: Page, key: bytes) -> None:
        """Offers a full page, which is never written again, to later requests."""
        if self._published.setdefault(key, page) is page:
            page.key = key

    def release(self, page: Page) -> None:
        assert page.users > 0, f"blocks {page.blocks} were released twice"
        page.users -= 1
        if not page.users:
            self.free += len(page.blocks)
            if page.key is None:
                self._blank += page.blocks
            else:
                self._idle[page] = None

    def forget_prefixes(self) -> None:
        for page in self._published.values():
            page.key = None
        for page in self._idle:
            self._blank += page.blocks
        self._idle.clear()
        self._published.clear()
