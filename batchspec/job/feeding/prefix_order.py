"""Brings rows whose prompts begin alike together, so that they run while that prefix is cached."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

from batchspec.core.errors import RowError
from batchspec.core.work import Work

Tag = TypeVar("Tag")

# Prompts are compared at these lengths. A shorter prompt has too little to share, and never waits.
_DEPTHS = (256, 512, 1024, 2048, 4096, 8192, 16384)
# The window holds this many prompt tokens. It starts small and doubles, so the engine starts soon.
_FIRST_TOKENS, _MOST_TOKENS = 2**15, 2**21
_MOST_BYTES = 2**27  # It also ends at this size of its rows' other columns.


def in_prefix_order(
    batches: Iterable[list[Work[Tag]]], size_of: Callable[[Tag], int], batch_rows: int
) -> Iterator[list[Work[Tag]]]:
    """Reorders within a window. Rows that share nothing keep their order."""
    window: list[Work[Tag]] = []
    room, tokens, size = _FIRST_TOKENS, 0, 0

    def emptied() -> Iterator[list[Work[Tag]]]:
        ordered = _ordered(window)
        window.clear()
        return (ordered[at : at + batch_rows] for at in range(0, len(ordered), batch_rows))

    try:
        for batch in batches:
            if short := [work for work in batch if len(_tokens(work)) < _DEPTHS[0]]:
                yield short
            window += [work for work in batch if len(_tokens(work)) >= _DEPTHS[0]]
            if window:  # Short rows count too, or a rare long one would wait until the end.
                tokens += sum(len(_tokens(work)) for work in batch)
                size += sum(size_of(work.tag) for work in batch)
            if tokens >= room or size >= _MOST_BYTES:
                yield from emptied()
                room, tokens, size = min(2 * room, _MOST_TOKENS), 0, 0
    except Exception:  # The rows that were read before a failure are still worth finishing.
        yield from emptied()
        raise
    yield from emptied()


def _tokens(work: Work[Tag]) -> list[int]:
    return [] if isinstance(work.prompt, RowError) else work.prompt


def _ordered(window: list[Work[Tag]]) -> list[Work[Tag]]:
    """At each depth, a prompt is ranked by the first one in the window that has its prefix."""
    firsts: dict[int, int] = {}

    def rank(position: int) -> list[int]:
        prompt, ranks, prefix = _tokens(window[position]), [], 0
        for start, depth in pairwise((0, *_DEPTHS)):
            if depth > len(prompt):
                break
            prefix = hash((prefix, tuple(prompt[start:depth])))
            ranks.append(firsts.setdefault(prefix, position))
        return [*ranks, position]

    return [window[position] for position in sorted(range(len(window)), key=rank)]
