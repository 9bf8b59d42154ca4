"""Where requests lie in a flat batch, and the tiles that attention cuts them into."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 64
_SHORT_TILE_ROWS = 16
_BLOCK = 1024


@dataclass(frozen=True)
class Segments:
    """Each request has one segment: its uncached tokens, then its drafts."""

    rows: Tensor  # [requests] row of the page table
    starts: Tensor  # [requests] first token in the flat batch
    counts: Tensor  # [requests] tokens, drafts included; 0 for padding
    cached: Tensor  # [requests] tokens in the cache before the segment
    # [requests] from the segment's start to the request's first draft: its tokens that are not
    # drafts, or less than 0 where a drafter adds a level to a tree that is already in its cache
    uncached: Tensor
    ancestors: Tensor  # [tokens] bit j is set if the token is draft j or descends from it
    page_table: Tensor  # [rows, pages a row] int32
    short: bool = False  # most segments fit a short tile. It changes the speed, never a result.


def tile_rows(group: int, short: bool) -> int:
    """A tile's rows are (token, query head) pairs, with `group` query heads to a KV head."""
    return _SHORT_TILE_ROWS if short and group <= _SHORT_TILE_ROWS else TILE_ROWS


def owners(counts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `size` places filled by runs of `counts`: each one's run, offset, and whether used."""
    ends = counts.cumsum(0)
    place = torch.arange(size, device=counts.device)
    run = torch.searchsorted(ends, place, right=True).clamp(max=len(counts) - 1)
    used = place < ends[-1]
    return run, (place - (ends - counts)[run]) * used, used


_TENSORS = ["rows_ptr", "starts_ptr", "counts_ptr", "cached_ptr", "uncached_ptr"]


@triton.jit(do_not_specialize=[*_TENSORS, "requests", "size", "span"])
def _plan_tiles(
    rows_ptr,
    starts_ptr,
    counts_ptr,
    cached_ptr,
    uncached_ptr,
    tiles_ptr,
    requests,
    size,
    span,
    BLOCK: tl.constexpr,
):
    # Each program finds every request's first tile, and writes its own share of a long segment.
    planned = tl.zeros((), tl.int32)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        count = tl.load(counts_ptr + request, request < requests, 0).to(tl.int32)
        row = tl.load(rows_ptr + request, request < requests, 0)
        start = tl.load(starts_ptr + request, request < requests, 0)
        cached = tl.load(cached_ptr + request, request < requests, 0)
        drafts_at = cached + tl.load(uncached_ptr + request, request < requests, 0)
        tiles = (count + span - 1) // span
        first = planned + tl.cumsum(tiles, 0) - tiles
        for tile in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
            at, exists = tiles_ptr + (first + tile) * 5, tile < tiles
            tl.store(at, row, exists)
            tl.store(at + 1, start + tile * span, exists)
            tl.store(at + 2, tl.minimum(count - tile * span, span), exists)
            tl.store(at + 3, cached + tile * span, exists)
            tl.store(at + 4, drafts_at, exists)
        planned += tl.sum(tiles)
    for block in range(
        planned * 5 + tl.program_id(0) * BLOCK, size * 5, tl.num_programs(0) * BLOCK
    ):
        tl.store(tiles_ptr + block + tl.arange(0, BLOCK), 0, block + tl.arange(0, BLOCK) < size * 5)


def plan_tiles(segments: Segments, group: int) -> Tensor:
    """Cut the segments into tiles, once for all layers of a model.

    Returns int32 [tiles, 5]: row, first token, token count, the first token's index in its request,
    and the index of the request's first draft. Past the last tile, all are 0.
    """
    span, size = _sizes(segments, group)
    tiles = segments.rows.new_empty(size, 5, dtype=torch.int32)
    fields = (segments.rows, segments.starts, segments.counts, segments.cached, segments.uncached)
    programs = min(32, triton.cdiv(len(segments.ancestors), 64))
    _plan_tiles[(programs,)](*fields, tiles, len(segments.rows), size, span, _BLOCK)
    return tiles


def plan_tiles_twin(segments: Segments, group: int) -> Tensor:
    span, size = _sizes(segments, group)
    request, tile, used = owners((segments.counts + span - 1) // span, size)
    columns = [
        segments.rows[request],
        segments.starts[request] + tile * span,
        (segments.counts[request] - tile * span).clamp(max=span),
        segments.cached[request] + tile * span,
        (segments.cached + segments.uncached)[request],
    ]
    return (torch.stack(columns, dim=1) * used[:, None]).int()


def _sizes(segments: Segments, group: int) -> tuple[int, int]:
    """Tokens in a tile, and the most tiles that there can be."""
    span, tokens = tile_rows(group, segments.short) // group, len(segments.ancestors)
    return span, min(tokens, len(segments.rows) + tokens // span)
