"""Paged attention over a ragged batch: prefill chunks, decoding, and draft chains and trees.

A program takes one tile of one request for one KV head. The tile's rows are (token, query head of
the group) pairs, so a request's drafts share one read of its KV.

A query's bits do not depend on the batch or on the tile's shape: keys are reduced in blocks at
absolute positions, a block that is hidden from a query leaves its running sums unchanged, and the
one sum whose order follows the tile's layout is made in integers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.overlap import follow, overlapping
from batchspec_kernels.paging import PAGE_SIZE
from batchspec_kernels.segments import Segments, tile_rows

_KEY_BLOCK = 64
# The grid must be fixed before the tile count is known, and idle programs are not free.
_MAX_PROGRAMS = 8192
_TWIN_KEYS = 2**13  # of requests handled at once, padding included


@triton.jit
def _accumulate(scores, values, peak, weight, total, scale):
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    # The bits of a float from 1 to 2 count its fraction in steps of 2 ** -23.
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    weight = tl.fma(weight, decay, tl.sum(steps, axis=1).to(tl.float32) * 1.1920928955078125e-07)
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
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, DIM_BLOCK)[None, :]
    member = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        pages_ptr = table_ptr + tl.load(tiles_ptr + tile * 5).to(tl.int64) * table_stride
        token = (tl.load(tiles_ptr + tile * 5 + 1) + member).to(tl.int64)
        count = tl.load(tiles_ptr + tile * 5 + 2)
        first = tl.load(tiles_ptr + tile * 5 + 3)
        drafts_at = tl.load(tiles_ptr + tile * 5 + 4)
        if count > 0:
            inside = (member < count)[:, None] & (lane < DIM)
            q = tl.load(q_ptr + (token * Q_STRIDE + head * DIM)[:, None] + lane, inside, 0.0)
            index = (first + member)[:, None]
            ancestors = tl.load(ancestors_ptr + token, member < count, 0)[:, None]
            begin, end, seen_by_all = 0, first + count, tl.minimum(first + 1, drafts_at)
            if horizons_ptr is not None:
                horizon = tl.load(horizons_ptr + token, member < count, 1).to(tl.int32)
                end = tl.max(horizon)
                seen_by_all = tl.min(tl.where(member < count, horizon, end))
            if WINDOW > 0:
                depth = tl.sum(((ancestors >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32), axis=1)
                oldest = tl.minimum(index, drafts_at - 1) + depth[:, None] + 1 - WINDOW
                begin = tl.maximum(tl.minimum(first, drafts_at) + 1 - WINDOW, 0) // KEYS * KEYS

            peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, so a hidden block gives no NaN
            weight = tl.zeros((ROWS,), tl.float32)
            total = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
            # Pages are looked up a block ahead, which lets Triton fetch KV two blocks ahead.
            block = tl.arange(0, KEYS)
            page = tl.load(pages_ptr + (begin + block) // PAGE, begin + block < end, 0)
            for start in range(begin, end, KEYS):
                key = start + block
                at = (((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + key % PAGE) * DIM)[:, None]
                page = tl.load(pages_ptr + (key + KEYS) // PAGE, key + KEYS < end, 0)
                written = (key < end)[:, None] & (lane < DIM)
                k = tl.load(keys_ptr + at + lane, written, 0.0)
                v = tl.load(values_ptr + at + lane, written, 0.0)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if WINDOW > 0:
                    scores = tl.where(key[None, :] >= oldest, scores, float("-inf"))
                if start + KEYS > seen_by_all:
                    if horizons_ptr is not None:
                        visible = key[None, :] < horizon[:, None]
                    else:
                        draft = key - drafts_at
                        bit = tl.full((KEYS,), 1, tl.int64) << tl.minimum(tl.maximum(draft, 0), 62)
                        related = (draft < 0)[None, :] | ((ancestors & bit[None, :]) != 0)
                        visible = (key[None, :] <= index) & related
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
    programs = _MAX_PROGRAMS if segments.short else _MAX_PROGRAMS // 2
    _paged_attention[(kv_heads, min(len(tiles), max(1, programs // kv_heads)))](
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
        ROWS=tile_rows(heads // kv_heads, segments.short),
        KEYS=_KEY_BLOCK,
        PAGE=PAGE_SIZE,
        num_warps=4,
        num_stages=3 if dim_block * q.element_size() <= 256 else 1,  # shared memory is the limit
        enable_fp_fusion=False,  # the compiler must not round two tile shapes differently
        **overlapping(q.device),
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
    """Requests of one token count and similar lengths are padded to one shape, and run together."""
    out, (_, heads, dim), kv_heads = torch.zeros_like(q), q.shape, cache.shape[2]
    for which, count in _alike(segments):
        own = segments.starts[which, None] + torch.arange(count, device=q.device)
        if horizons is None:
            visible = _visibility(segments, which, own, window)
        else:
            ends = horizons[own][:, :, None]
            visible = torch.arange(int(ends.max()), device=q.device) < ends
        # Keys that no query sees are replaced by the first, since their slots may hold anything.
        key = torch.arange(visible.shape[2], device=q.device) * visible.any(1)
        page = segments.page_table[segments.rows[which, None], key // PAGE_SIZE].long()
        head = torch.arange(kv_heads, device=q.device)[:, None]
        at = (page[:, None] * kv_heads + head) * PAGE_SIZE + key[:, None] % PAGE_SIZE
        k, v = (half.view(-1, dim).index_select(0, at.flatten()).float() for half in cache)
        queries = q[own].transpose(1, 2).reshape(len(which) * kv_heads, -1, dim).float()
        scores = (queries / math.sqrt(dim)) @ k.view(len(queries), -1, dim).mT
        scores.view(len(which), heads, count, -1).masked_fill_(~visible[:, None], -torch.inf)
        mixed = scores.softmax(2) @ v.view(len(queries), -1, dim)
        out[own] = mixed.view(len(which), heads, count, dim).transpose(1, 2).to(q.dtype)
    return out


def _alike(segments: Segments) -> list[tuple[Tensor, int]]:
    """Groups of requests, each with the token count that they share."""
    groups: list[tuple[list[int], int]] = []
    sizes = torch.stack([segments.counts, segments.cached], 1).tolist()
    for request in sorted(range(len(sizes)), key=sizes.__getitem__):
        count, cached = sizes[request]
        if not count:
            continue
        members, shared = groups[-1] if groups else ([], 0)
        if shared == count and (len(members) + 1) * (cached + count) <= _TWIN_KEYS:
            members.append(request)
        else:
            groups.append(([request], count))
    return [(segments.rows.new_tensor(members), count) for members, count in groups]


def _visibility(segments: Segments, which: Tensor, own: Tensor, window: int) -> Tensor:
    """[requests, tokens, keys]: which keys each query sees."""
    cached = segments.cached[which, None, None]
    index = cached + torch.arange(own.shape[1], device=own.device)[:, None]
    key = torch.arange(int(index.max()) + 1, device=own.device)
    draft = key - cached - segments.uncached[which, None, None]
    visible = key <= index
    if (ancestors := segments.ancestors[own][:, :, None]).any():
        visible &= (draft < 0) | (ancestors >> draft.clamp(0, 62) & 1 == 1)
    if window:
        position = visible.sum(2, keepdim=True) - 1
        visible &= key > position - window
    return visible
