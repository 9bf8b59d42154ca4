"""Paged attention over a ragged batch: prefill chunks, decoding, and draft chains and trees.

A program takes one entry of the tiles' list for one KV head. A request's drafts lie in one tile,
so they share one read of its KV.

A query's bits do not depend on the batch, the tile's height or whether it is cut. Keys are reduced
in blocks and pieces at absolute positions, and pieces are joined in order. A block that is hidden
from a query leaves its running sums unchanged, and the one sum whose order follows the tile's
layout is made in integers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.fp8_kv import interleaved, mix_words, score_words, split_queries
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.attention.plan import FIELDS, KV_SPLIT_SIZE, TALL_ROWS, AttentionPlan
from batchspec_kernels.device import num_sms
from batchspec_kernels.gemm.fp8 import FP8
from batchspec_kernels.pdl import pdl_begin_pair, pdl_end_pair, pdl_kwargs

_KEY_BLOCK = 64
# The grid must be fixed before the entries are counted, and idle programs are not free.
_MAX_PROGRAMS = 4096
_REF_KEYS = 2**13  # of requests handled at once, padding included


@triton.jit
def _accumulate(scores, values, peak, weight, total, scale):
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    # The bits of a float from 1 to 2 count its fraction in steps of 2 ** -23.
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    weight = tl.fma(weight, decay, tl.sum(steps, axis=1).to(tl.float32) * 1.1920928955078125e-07)
    if values.dtype == tl.int16:
        total = mix_words(weights, values, total * decay[:, None])
    else:
        weights = weights.to(values.dtype)
        total = tl.dot(weights, values, total * decay[:, None], input_precision="ieee")
    return new_peak, weight, total


@triton.jit
def _fold(peak, weight, total, later_peak, later_weight, later_total):
    """Join the sums of a piece to those of all the pieces before it."""
    new_peak = tl.maximum(peak, later_peak)
    decay, later_decay = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    weight = tl.fma(weight, decay, later_weight * later_decay)
    return new_peak, weight, tl.fma(total, decay[:, None], later_total * later_decay[:, None])


@triton.jit
def _empty(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr):
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, so a hidden block gives no NaN
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM_BLOCK), tl.float32)


@triton.jit(do_not_specialize=["entries_ptr", "count_ptr", "table_stride", "second"])
def _paged_attention(
    q_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    entries_ptr,
    count_ptr,
    partials_ptr,
    ancestors_ptr,
    kv_lens_ptr,
    table_ptr,
    table_stride,
    second,
    scale,
    Q_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PACK: tl.constexpr,  # dimensions in an element of the cache: 2 for FP8
    WINDOW: tl.constexpr,
    SQUASH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
    PAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_begin_pair(second, PDL)
    tasks = tl.load(count_ptr) * KV_HEADS
    # Values hoisted out of this loop would make the registers spill.
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        lane, member = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, ROWS) // GROUP
        element = tl.arange(0, DIM_BLOCK // PACK)[None, :]
        kv_head, entry_ptr = task % KV_HEADS, entries_ptr + task // KV_HEADS * (FIELDS + KV_HEADS)
        head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
        pages_ptr = table_ptr + tl.load(entry_ptr).to(tl.int64) * table_stride
        token = (tl.load(entry_ptr + 1) + member).to(tl.int64)
        count = tl.load(entry_ptr + 2)
        first = tl.load(entry_ptr + 3)
        drafts_at = tl.load(entry_ptr + 4)
        piece, pieces = tl.load(entry_ptr + 5), tl.load(entry_ptr + 6)
        live = member < count
        inside = live[:, None] & (lane < DIM)
        q_at = (token * Q_STRIDE + head * DIM)[:, None] + lane
        q = tl.load(q_ptr + q_at, inside, 0.0, cache_modifier=".cg")
        if PACK == 2:
            q_even, q_odd = split_queries(q)
        index = (first + member)[:, None]
        ancestors = tl.load(ancestors_ptr + token, live, 0)[:, None]
        begin, end, seen_by_all = piece * PIECE, first + count, tl.minimum(first + 1, drafts_at)
        if kv_lens_ptr is not None:
            horizon = tl.load(kv_lens_ptr + token, live, 1).to(tl.int32)
            end = tl.max(horizon)
            seen_by_all = tl.min(tl.where(live, horizon, end))
        if piece + 1 < pieces:
            end = tl.minimum(end, begin + PIECE)
        if WINDOW > 0:
            depth = tl.sum(((ancestors >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32), axis=1)
            oldest = tl.minimum(index, drafts_at - 1) + depth[:, None] + 1 - WINDOW
            begin = tl.maximum(tl.minimum(first, drafts_at) + 1 - WINDOW, begin) // KEYS * KEYS

        past_peak, past_weight, past_total = _empty(ROWS, DIM_BLOCK)
        peak, weight, total = _empty(ROWS, DIM_BLOCK)
        # Pages are looked up a block ahead, which lets Triton fetch KV two blocks ahead.
        block = tl.arange(0, KEYS)
        page = tl.load(pages_ptr + (begin + block) // PAGE, begin + block < end, 0)
        for start in range(begin, end, KEYS):
            key = start + block
            line = (page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + block % PAGE
            at = (line * (DIM // PACK))[:, None]
            page = tl.load(pages_ptr + (key + KEYS).to(tl.uint32) // PAGE, key + KEYS < end, 0)
            written = (key < end)[:, None]
            if DIM < DIM_BLOCK:
                written = written & (element < DIM // PACK)
            k = tl.load(keys_ptr + at + element, written, 0)
            v = tl.load(values_ptr + at + element, written, 0)
            if PACK == 2:
                scores = score_words(q_even, q_odd, k)
            else:
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SQUASH > 0:  # tanh; the cap itself is in `scale`
                scores = 1 - 2 / (tl.exp(scores * (2 * SQUASH)) + 1)
            if WINDOW > 0:
                scores = tl.where(key[None, :] >= oldest, scores, float("-inf"))
            if start + KEYS > seen_by_all:
                if kv_lens_ptr is not None:
                    visible = key[None, :] < horizon[:, None]
                else:
                    draft = key - drafts_at
                    bit = tl.full((KEYS,), 1, tl.int64) << tl.minimum(tl.maximum(draft, 0), 62)
                    related = (draft < 0)[None, :] | ((ancestors & bit[None, :]) != 0)
                    visible = (key[None, :] <= index) & related
                scores = tl.where(visible, scores, float("-inf"))
            if (start % PIECE == 0) & (start > begin):
                past_peak, past_weight, past_total = _fold(
                    past_peak, past_weight, past_total, peak, weight, total
                )
                peak, weight, total = _empty(ROWS, DIM_BLOCK)
            peak, weight, total = _accumulate(scores, v, peak, weight, total, scale)
        peak, weight, total = _fold(past_peak, past_weight, past_total, peak, weight, total)
        if PACK == 2:
            total = interleaved(total)

        out_ptrs = out_ptr + ((token * KV_HEADS * GROUP + head) * DIM)[:, None] + lane
        if pieces == 1:
            tl.store(out_ptrs, (total / weight[:, None]).to(q.dtype), inside)
        else:  # the piece that finishes last joins them all, in the same order
            partial = (tl.load(entry_ptr + 7) + member) * KV_HEADS * GROUP + head
            sums_ptr, stride = partials_ptr + partial * (DIM + 4), count * KV_HEADS * GROUP
            own_ptr = sums_ptr + piece * stride * (DIM + 4)
            tl.store(own_ptr[:, None] + lane, total, inside)
            tl.store(own_ptr + DIM, peak, live)
            tl.store(own_ptr + DIM + 1, weight, live)
            tl.debug_barrier()
            finished_ptr = entry_ptr - piece * (FIELDS + KV_HEADS) + FIELDS + kv_head
            if tl.atomic_add(finished_ptr, 1) == pieces - 1:
                tl.store(finished_ptr, 0)  # for the next layer
                peak, weight, total = _empty(ROWS, DIM_BLOCK)
                for other in range(pieces):
                    part_ptr = sums_ptr + other * stride * (DIM + 4)
                    peak, weight, total = _fold(
                        peak,
                        weight,
                        total,
                        tl.load(part_ptr + DIM, live, 0.0, cache_modifier=".cg"),
                        tl.load(part_ptr + DIM + 1, live, 1.0, cache_modifier=".cg"),
                        tl.load(part_ptr[:, None] + lane, inside, 0.0, cache_modifier=".cg"),
                    )
                tl.store(out_ptrs, (total / weight[:, None]).to(q.dtype), inside)
    pdl_end_pair(second, PDL)


def paged_attention(
    q: Tensor,  # [tokens, heads, head_dim]; tokens may be strided
    cache: Tensor,  # one layer, already holding this batch's keys and values; may be FP8
    metadata: AttentionMetadata,
    tiles: AttentionPlan,
    window: int,  # positions a query sees, its own included; 0 for all. Exceeds any tree's depth.
    kv_lens: Tensor | None = None,  # [tokens], each at least 1; not together with a window
    scale: float | None = None,  # of the scores; by default 1 / sqrt(head_dim)
    softcap: float = 0.0,  # unless 0, a scaled score s becomes softcap * tanh(s / softcap)
) -> Tensor:
    """Attention of each token over its request's earlier tokens, its ancestors and itself.

    With `kv_lens`, a token instead sees that many of its request's first keys, wherever it lies.
    Returns [tokens, heads, head_dim]; the rows of padding tokens are undefined.
    """
    assert kv_lens is None or not window
    tokens, heads, dim = q.shape
    kv_heads = cache.shape[2]
    out, scale = q.new_empty(q.shape), scale or 1 / math.sqrt(dim)
    cache, pack = (cache.view(torch.int16), 2) if cache.dtype == FP8 else (cache, 1)
    dim_block = max(16 * pack, triton.next_power_of_2(dim))
    small = dim_block * q.element_size() <= 256  # else shared memory is the limit
    for second, rows in enumerate(tiles.heights):  # the two run side by side
        tall = rows == TALL_ROWS
        wave = (2 if tall else 3) * num_sms(q.device)  # programs that run at a time
        if tall:
            programs = max(1, tokens * heads // rows // wave) * wave
        else:
            programs = max(wave, min(tokens, len(metadata.req_indices)) * kv_heads)
        _paged_attention[(min(programs, _MAX_PROGRAMS),)](
            *(q, *cache, out, tiles.entries[int(tall)], tiles.counts[int(tall)], tiles.partials),
            *(metadata.ancestors, kv_lens, metadata.page_table, metadata.page_table.stride(0)),
            *(second, math.log2(math.e) * (softcap or scale)),
            Q_STRIDE=q.stride(0),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            DIM=dim,
            DIM_BLOCK=dim_block,
            PACK=pack,
            WINDOW=window,
            SQUASH=scale / softcap if softcap else 0.0,
            ROWS=rows,
            KEYS=_KEY_BLOCK,
            PIECE=KV_SPLIT_SIZE,
            PAGE=PAGE_SIZE,
            FIELDS=FIELDS,
            num_warps=4,
            num_stages=3 if small else 1,
            maxnreg=168 if small and not tall else None,  # three programs to a multiprocessor
            enable_fp_fusion=False,  # the compiler must not round two tile shapes differently
            **pdl_kwargs(q.device),
        )
    return out


def paged_attention_ref(
    q: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    tiles: AttentionPlan,
    window: int,
    kv_lens: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """Requests of one token count and similar lengths are padded to one shape, and run together."""
    out, (_, heads, dim), kv_heads = torch.zeros_like(q), q.shape, cache.shape[2]
    for which, count in _alike(metadata):
        own = metadata.query_starts[which, None] + torch.arange(count, device=q.device)
        if kv_lens is None:
            visible = _visibility(metadata, which, own, window)
        else:
            ends = kv_lens[own][:, :, None]
            visible = torch.arange(int(ends.max()), device=q.device) < ends
        # Keys that no query sees are replaced by the first, since their slots may hold anything.
        key = torch.arange(visible.shape[2], device=q.device) * visible.any(1)
        page = metadata.page_table[metadata.req_indices[which, None], key // PAGE_SIZE].long()
        head = torch.arange(kv_heads, device=q.device)[:, None]
        at = (page[:, None] * kv_heads + head) * PAGE_SIZE + key[:, None] % PAGE_SIZE
        k, v = (half.view(-1, dim).index_select(0, at.flatten()).float() for half in cache)
        queries = q[own].transpose(1, 2).reshape(len(which) * kv_heads, -1, dim).float()
        scores = (queries * (scale or dim**-0.5)) @ k.view(len(queries), -1, dim).mT
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        scores.view(len(which), heads, count, -1).masked_fill_(~visible[:, None], -torch.inf)
        mixed = scores.softmax(2) @ v.view(len(queries), -1, dim)
        out[own] = mixed.view(len(which), heads, count, dim).transpose(1, 2).to(q.dtype)
    return out


def _alike(metadata: AttentionMetadata) -> list[tuple[Tensor, int]]:
    """Groups of requests, each with the token count that they share."""
    groups: list[tuple[list[int], int]] = []
    sizes = torch.stack([metadata.query_lens, metadata.context_lens], 1).tolist()
    for request in sorted(range(len(sizes)), key=sizes.__getitem__):
        count, cached = sizes[request]
        if not count:
            continue
        members, shared = groups[-1] if groups else ([], 0)
        if shared == count and (len(members) + 1) * (cached + count) <= _REF_KEYS:
            members.append(request)
        else:
            groups.append(([request], count))
    return [(metadata.req_indices.new_tensor(members), count) for members, count in groups]


def _visibility(metadata: AttentionMetadata, which: Tensor, own: Tensor, window: int) -> Tensor:
    """[requests, tokens, keys]: which keys each query sees."""
    cached = metadata.context_lens[which, None, None]
    index = cached + torch.arange(own.shape[1], device=own.device)[:, None]
    key = torch.arange(int(index.max()) + 1, device=own.device)
    draft = key - cached - metadata.draft_offsets[which, None, None]
    visible = key <= index
    if (ancestors := metadata.ancestors[own][:, :, None]).any():
        visible &= (draft < 0) | (ancestors >> draft.clamp(0, 62) & 1 == 1)
    if window:
        position = visible.sum(2, keepdim=True) - 1
        visible &= key > position - window
    return visible
