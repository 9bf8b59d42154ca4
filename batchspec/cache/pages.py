"""The KV pages: which are free, who shares them, and which hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from batchspec_kernels.attention.paging import PAGE_SIZE


def prefix_digests(tokens: Sequence[int], lookahead: int) -> list[bytes]:
    """One per full page, covering that page, all before it, and `lookahead` tokens after it."""
    data = array("i", tokens)
    digests = [b""]
    for end in range(PAGE_SIZE + lookahead, len(data) + 1, PAGE_SIZE):
        content = digests[-1] + data[end - PAGE_SIZE - lookahead : end].tobytes()
        digests.append(hashlib.blake2b(content, digest_size=16).digest())
    return digests[1:]


class PagePool:
    """A page is in use, idle (unused, but its prefix can still be shared) or blank."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._users = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._users[page] = 1
        return page

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest published prefix."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def cost_of_sharing(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page, which is never written again, to later requests."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's tail is evicted before its head
            assert self._users[page] > 0, f"page {page} was released twice"
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._digest_of:
                self._idle[page] = None
            elif self._users[page] == 0:
                self._blank.append(page)

    def forget_prefixes(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()
