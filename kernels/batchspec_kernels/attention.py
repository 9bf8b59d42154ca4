"""Paged attention over a ragged batch: prefill chunks, decoding, and draft chains and trees.

A program takes one tile of one request for one KV head. The tile's rows are (token, query head of
the group) pairs, so a request's drafts share one read of its KV.

A query's bits do not depend on the batch: there is one tile shape, keys are reduced in blocks at
absolute positions, and a block that is hidden from a query leaves its running sums unchanged.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.paging import PAGE_SIZE

TILE_ROWS = 64
_KEY_BLOCK = 64
# The grid must be fixed before the tile count is known, and idle programs are not free.
_MAX_PROGRAMS = 4096


@dataclass(frozen=True)
class Segments:
    """Where each request's tokens lie in the flat batch: its uncached tokens, then its drafts."""

    rows: Tensor  # [requests] row of the page table
    starts: Tensor  # [requests] first token in the flat batch
    counts: Tensor  # [requests] tokens, drafts included; 0 for padding
    cached: Tensor  # [requests] tokens in the cache before the segment
    # [requests] from the segment's start to the request's first draft: its tokens that are not
    # drafts, or less than 0 where a drafter adds a level to a tree that is already in its cache
    uncached: Tensor
    ancestors: Tensor  # [tokens] bit j is set if the token is draft j or descends from it
    page_table: Tensor  # [rows, pages a row] int32


def plan_tiles(segments: Segments, group: int) -> Tensor:
    """Cut the segments into tiles, once for all layers of a model with `group` heads a KV head.

    Returns int32 [tiles, 5]: row, first token, token count (0 past the last tile), the first
    token's index in its request, and the index of the request's first draft.
    """
    span = TILE_ROWS // group
    tokens, requests = len(segments.ancestors), len(segments.rows)
    tiles = (segments.counts + span - 1) // span
    ends = tiles.cumsum(0)
    tile = torch.arange(min(tokens, requests + tokens // span), device=ends.device)
    request = torch.searchsorted(ends, tile, right=True).clamp(max=requests - 1)
    offset = (tile - (ends - tiles)[request]) * span
    columns = [
        segments.rows[request],
        segments.starts[request] + offset,
        (segments.counts[request] - offset).clamp(0, span),
        segments.cached[request] + offset,
        (segments.cached + segments.uncached)[request],
    ]
    return torch.stack(columns, dim=1).int()


@triton.jit
def _accumulate(scores, values, peak, weight, total, scale):
    # Explicit fused multiply-adds: the compiler must not round the two callers differently.
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    weight = tl.fma(weight, decay, tl.sum(weights, axis=1))
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return new_peak, weight, total


@triton.jit(do_not_specialize=["tile_count", "table_stride"])
def _paged_attention(
    q_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    tiles_ptr,
    ancestors_ptr,
    horizons_ptr,
    table_ptr,
    tile_count,
    table_stride,
    scale,
    Q_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
):
    kv_head = tl.program_id(0)
    lane = tl.arange(0, DIM_BLOCK)[None, :]
    member = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        count = tl.load(tiles_ptr + tile * 5 + 2)
        if count > 0:
            pages_ptr = table_ptr + tl.load(tiles_ptr + tile * 5).to(tl.int64) * table_stride
            token = (tl.load(tiles_ptr + tile * 5 + 1) + member).to(tl.int64)
            first = tl.load(tiles_ptr + tile * 5 + 3)
            drafts_at = tl.load(tiles_ptr + tile * 5 + 4)
            inside = (member < count)[:, None] & (lane < DIM)
            q = tl.load(q_ptr + (token * Q_STRIDE + head * DIM)[:, None] + lane, inside, 0.0)

            peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, so a hidden block gives no NaN
            weight = tl.zeros((ROWS,), tl.float32)
            total = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
            end, seen_by_all = first + count, tl.minimum(first + 1, drafts_at)
            if horizons_ptr is not None:
                horizon = tl.load(horizons_ptr + token, member < count, 0).to(tl.int32)
                end = tl.max(horizon)
                seen_by_all = tl.min(tl.where(member < count, horizon, end))
            if WINDOW > 0:
                masked_from = tl.maximum(tl.minimum(first, drafts_at) + 1 - WINDOW, 0)
                masked_from = masked_from // KEYS * KEYS
            else:
                masked_from = seen_by_all // KEYS * KEYS
                for start in range(0, masked_from, KEYS):
                    key = start + tl.arange(0, KEYS)
                    page = tl.load(pages_ptr + key // PAGE).to(tl.int64)
                    at = (((page * KV_HEADS + kv_head) * PAGE + key % PAGE) * DIM)[:, None] + lane
                    k = tl.load(keys_ptr + at, lane < DIM, 0.0)
                    v = tl.load(values_ptr + at, lane < DIM, 0.0)
                    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                    peak, weight, total = _accumulate(scores, v, peak, weight, total, scale)

            index = (first + member)[:, None]
            ancestors = tl.load(ancestors_ptr + token, member < count, 0)[:, None]
            position = index
            if WINDOW > 0:
                depth = tl.sum(((ancestors >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32), axis=1)
                position = tl.minimum(index, drafts_at - 1) + depth[:, None]
            for start in tl.range(masked_from, end, KEYS, num_stages=1):
                key = start + tl.arange(0, KEYS)
                written = key < end
                page = tl.load(pages_ptr + key // PAGE, written, 0).to(tl.int64)
                at = (((page * KV_HEADS + kv_head) * PAGE + key % PAGE) * DIM)[:, None] + lane
                k = tl.load(keys_ptr + at, written[:, None] & (lane < DIM), 0.0)
                v = tl.load(values_ptr + at, written[:, None] & (lane < DIM), 0.0)
                if horizons_ptr is not None:
                    visible = key[None, :] < tl.maximum(horizon, 1)[:, None]
                else:
                    draft = key - drafts_at
                    bit = tl.full((KEYS,), 1, tl.int64) << tl.minimum(tl.maximum(draft, 0), 62)
                    related = (draft < 0)[None, :] | ((ancestors & bit[None, :]) != 0)
                    visible = (key[None, :] <= index) & related
                if WINDOW > 0:
                    visible &= key[None, :] > position - WINDOW
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                scores = tl.where(visible, scores, float("-inf"))
                peak, weight, total = _accumulate(scores, v, peak, weight, total, scale)

            out = (total / weight[:, None]).to(q.dtype)
            tl.store(
                out_ptr + ((token * KV_HEADS * GROUP + head) * DIM)[:, None] + lane, out, inside
            )


def paged_attention(
    q: Tensor,  # [tokens, heads, head_dim]; tokens may be strided
    cache: Tensor,  # one layer, already holding this batch's keys and values
    segments: Segments,
    tiles: Tensor,  # from `plan_tiles`
    window: int,  # positions a query sees, its own included; 0 for all. Exceeds any tree's depth.
    horizons: Tensor | None = None,  # [tokens], each at least 1; not together with a window
) -> Tensor:
    """Attention of each token over its request's earlier tokens, its ancestors and itself.

    With `horizons`, a token instead sees that many of its request's first keys, wherever it lies.
    Returns [tokens, heads, head_dim]; the rows of padding tokens are undefined.
    """
    assert horizons is None or not window
    _, heads, dim = q.shape
    kv_heads = cache.shape[2]
    out = q.new_empty(q.shape)
    dim_block = max(16, triton.next_power_of_2(dim))
    _paged_attention[(kv_heads, min(len(tiles), _MAX_PROGRAMS // kv_heads))](
        q,
        *cache,
        out,
        tiles,
        segments.ancestors,
        horizons,
        segments.page_table,
        len(tiles),
        segments.page_table.stride(0),
        math.log2(math.e) / math.sqrt(dim),
        Q_STRIDE=q.stride(0),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        DIM_BLOCK=dim_block,
        WINDOW=window,
        ROWS=TILE_ROWS,
        KEYS=_KEY_BLOCK,
        PAGE=PAGE_SIZE,
        num_warps=4,
        num_stages=3 if dim_block * q.element_size() <= 256 else 1,  # shared memory is the limit
        enable_fp_fusion=False,
    )
    return out


def paged_attention_twin(
    q: Tensor,
    cache: Tensor,
    segments: Segments,
    tiles: Tensor,
    window: int,
    horizons: Tensor | None = None,
) -> Tensor:
    out = torch.zeros_like(q)
    fields = (segments.rows, segments.starts, segments.counts, segments.cached, segments.uncached)
    for row, start, count, cached, uncached in torch.stack(fields, dim=1).tolist():
        if count == 0:
            continue
        own = slice(start, start + count)
        length = cached + count if horizons is None else int(horizons[own].max())
        pages = segments.page_table[row, : -(-length // PAGE_SIZE)]
        k, v = (half[pages].transpose(0, 1).flatten(1, 2)[:, :length].float() for half in cache)
        queries = q[own].transpose(0, 1).reshape(len(k), -1, q.shape[2]).float()
        scores = queries @ k.mT / math.sqrt(q.shape[2])  # [kv_heads, group * count, length]
        if horizons is not None:
            hidden = torch.arange(length, device=q.device) >= horizons[own, None]
            scores.view(-1, count, length).masked_fill_(hidden, -torch.inf)
        elif count > 1 or window or uncached < 0:
            visible = _visibility(segments.ancestors[own], cached, uncached, window)
            scores.view(-1, count, length).masked_fill_(~visible, -torch.inf)
        out[own] = (scores.softmax(2) @ v).view(-1, count, q.shape[2]).transpose(0, 1)
    return out


def _visibility(ancestors: Tensor, cached: int, uncached: int, window: int) -> Tensor:
    """[segment's tokens, request's tokens]: which keys each query of one request sees."""
    drafts_at = cached + uncached
    key = torch.arange(cached + len(ancestors), device=ancestors.device)
    visible = key <= key[cached:, None]
    visible[:, drafts_at:] &= (ancestors[:, None] >> (key[drafts_at:] - drafts_at)) & 1 == 1
    if window:
        position = torch.cat([key[:cached], visible.sum(1) - 1])
        visible &= position > position[cached:, None] - window
    return visible
