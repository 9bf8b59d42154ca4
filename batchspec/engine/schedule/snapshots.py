"""Where in a prompt a recurrent state is worth saving.

Cached KV pages are of no use to a model with recurrent layers unless those layers' state at the
same position was saved too. A snapshot is as large as thousands of tokens' KV, so only a few
positions get one.
"""

from bisect import bisect_left
from collections.abc import Iterable

from batchspec.cache.manager import PrefixHit
from batchspec.engine.request import Request
from batchspec_kernels.attention.paging import PAGE_SIZE


def snapshot_positions(
    request: Request, hit: PrefixHit, upcoming: Iterable[Request], lookahead: int
) -> list[int]:
    """Returns, ascending, the positions at which other prompts part from this one.

    Those are the upcoming prompts, and any earlier one whose KV is still cached. Without such a
    position it returns the prompt's last page, for a later sample or turn.
    """
    hashes, first = request.page_hashes(lookahead), hit.tokens // PAGE_SIZE
    last = min(len(hashes), (request.first_unscored - 1) // PAGE_SIZE)
    forks = {hit.paged_tokens // PAGE_SIZE}
    for other in upcoming:
        theirs = other.page_hashes(lookahead)
        common = range(min(last, len(theirs), other.shareable // PAGE_SIZE))
        if first in common and theirs[first] == hashes[first]:
            forks.add(bisect_left(common, True, key=lambda page: theirs[page] != hashes[page]))
    pages = sorted(page for page in forks if page > first) or [last] * (last > first)
    return [page * PAGE_SIZE for page in pages]
