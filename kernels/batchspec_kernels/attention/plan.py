"""Attention's work list, made once a step for all layers of the same shape and window.

A segment is cut into tiles, whose rows are (token, query head) pairs of one KV head. Short tiles
read KV faster, so a segment that fits one gets it, and the others get tall tiles. A tile that would
outlast the rest of the batch is also cut along its keys, into KV splits that run side by side.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.attention.prefix import PrefixPlan, plan_prefixes
from batchspec_kernels.attention.tiles import PLAIN_TILE, TileConfig, shares_prefixes, tile_configs

KV_SPLIT_SIZE = 1024  # A change here alters the last bits of every longer context.
PARTIAL_TOKENS = 8192  # The splits' results have this much room. Segments beyond it stay whole.

# An entry of the work list starts with its request index. These are its other fields' offsets.
FIRST_TOKEN = tl.constexpr(1)  # The entry's tokens start at this index in the batch.
NUM_TOKENS = tl.constexpr(2)
FIRST_KEY = tl.constexpr(3)  # Its first token has this KV index.
DRAFTS_AT = tl.constexpr(4)  # The request's first draft has this KV index.
SPLIT_INDEX = tl.constexpr(5)
NUM_SPLITS = tl.constexpr(6)  # The entry's tile has this many KV splits.
PARTIAL_AT = tl.constexpr(7)  # Those splits' results start at this row of `partials`.
FIELDS = 8

_SHARES = 250  # A tile is split if it reads more than one in this many of the batch's keys.
_BLOCK, _PROGRAMS = 1024, 32


@dataclass(frozen=True)
class AttentionPlan:
    # int32 [2, entries, FIELDS + kv_heads] holds the tall tiles' entries, then the short ones'.
    # After its fields, an entry has a count of the finished splits for each KV head.
    entries: Tensor
    counts: Tensor  # int32 [2, 2] has, for each height, its entries and the tasks claimed so far
    partials: Tensor  # fp32 [tokens, heads, head_dim + 4]: a split's acc, then its m and l
    launches: tuple[tuple[int, TileConfig], ...]  # the lists that can have entries, with their tile
    window: int
    prefixes: PrefixPlan | None = None


@triton.jit
def _measure(
    query_lens_ptr,
    context_lens_ptr,
    shared_ptr,
    request,
    requests,
    TALL: tl.constexpr,
    WINDOW: tl.constexpr,
):
    count = tl.load(query_lens_ptr + request, request < requests, 0).to(tl.int32)
    cached = tl.load(context_lens_ptr + request, request < requests, 0).to(tl.int32)
    keys = cached + count
    if shared_ptr is not None:
        keys -= tl.load(shared_ptr + request, request < requests, 0).to(tl.int32)
    if WINDOW > 0:
        keys = tl.minimum(keys, WINDOW + TALL)
    return count, cached, (count + TALL - 1) // TALL, keys


_METADATA = ["req_indices", "query_starts", "query_lens", "context_lens", "draft_offsets"]


@triton.jit(
    do_not_specialize=[
        *(f"{name}_ptr" for name in _METADATA),
        "shared_ptr",
        "requests",
        "size",
        "room",
    ]
)
def _plan_attention(
    req_indices_ptr,
    query_starts_ptr,
    query_lens_ptr,
    context_lens_ptr,
    draft_offsets_ptr,
    shared_ptr,
    entries_ptr,
    totals_ptr,
    requests,
    size,
    room,
    SHORT: tl.constexpr,  # tokens in a short tile
    TALL: tl.constexpr,  # tokens in a tall tile
    KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    FIELDS: tl.constexpr,
    SPLIT: tl.constexpr,
    SHARES: tl.constexpr,
    TALL_SHARES: tl.constexpr,
    SHORT_IS_DYNAMIC: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # Each program finds every request's first entry, and writes its own share of the others.
    all_keys = tl.zeros((), tl.int64)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        count, cached, tiles, keys = _measure(
            query_lens_ptr, context_lens_ptr, shared_ptr, request, requests, TALL, WINDOW
        )
        all_keys += tl.sum(tiles.to(tl.int64) * keys)
    shorts, talls, partials = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for block in range(0, requests, BLOCK):
        request = block + tl.arange(0, BLOCK)
        count, cached, tiles, keys = _measure(
            query_lens_ptr, context_lens_ptr, shared_ptr, request, requests, TALL, WINDOW
        )
        req_index = tl.load(req_indices_ptr + request, request < requests, 0)
        start = tl.load(query_starts_ptr + request, request < requests, 0)
        drafts_at = cached + tl.load(draft_offsets_ptr + request, request < requests, 0)
        splits = tl.maximum((cached + count + SPLIT - 1) // SPLIT, 1)
        if WINDOW > 0:  # A tile numbers its splits from the first that it can see.
            oldest = tl.maximum(tl.minimum(cached + 1, drafts_at) - WINDOW, 0)
            splits = tl.maximum(splits - (oldest // SPLIT).to(tl.int32), 1)
        if shared_ptr is not None:  # The first split that it numbers is the one that it resumes.
            splits -= (cached + count - keys) // SPLIT
        tall = count > SHORT
        share = tl.where(tall, all_keys * KV_HEADS // TALL_SHARES, all_keys * KV_HEADS // SHARES)
        if SHORT_IS_DYNAMIC:  # A dynamic schedule balances better with smaller tasks.
            share = tl.where(tall, share, tl.minimum(share, tl.maximum(share // 4, 4 * SPLIT)))
        slow = (splits > 1) & (keys > share)
        if WINDOW > 0:  # The tiles of a long chunk are already alike in length, and many.
            slow &= tiles == 1
        needed = tl.where(slow & (splits * count <= room), splits * count, 0)
        partial = partials + tl.cumsum(needed, 0) - needed
        splits = tl.where((needed > 0) & (partial + needed <= room), splits, 1)
        entries = tiles * splits
        short_entries, tall_entries = tl.where(tall, 0, entries), tl.where(tall, entries, 0)
        end = tl.where(
            tall, talls + tl.cumsum(tall_entries, 0), size + shorts + tl.cumsum(short_entries, 0)
        )
        for entry in range(tl.program_id(0), tl.max(entries), tl.num_programs(0)):
            # A segment's last tile reads the most keys, so it goes first.
            at, exists = entries_ptr + (end - 1 - entry) * (FIELDS + KV_HEADS), entry < entries
            offset = entry // splits * TALL
            tl.store(at, req_index, exists)
            tl.store(at + FIRST_TOKEN, start + offset, exists)
            tl.store(at + NUM_TOKENS, tl.minimum(count - offset, TALL), exists)
            tl.store(at + FIRST_KEY, cached + offset, exists)
            tl.store(at + DRAFTS_AT, drafts_at, exists)
            tl.store(at + SPLIT_INDEX, splits - 1 - entry % splits, exists)
            tl.store(at + NUM_SPLITS, splits, exists)
            tl.store(at + PARTIAL_AT, partial + offset * splits, exists)
            for kv_head in range(KV_HEADS):
                tl.store(at + FIELDS + kv_head, 0, exists & (splits > 1))
        shorts += tl.sum(short_entries)
        talls += tl.sum(tall_entries)
        partials += tl.sum(needed)
    tl.store(totals_ptr, talls)
    tl.store(totals_ptr + 2, shorts)
    tl.store(totals_ptr + 1 + 2 * tl.arange(0, 2), 0)


def padded_dim(cache: PagedKV) -> int:
    """An accumulator's width. A matmul needs 16 elements, and FP8 has two dimensions in one."""
    least = 32 if cache.data.dtype.itemsize == 1 else 16
    return max(least, int(triton.next_power_of_2(cache.data.shape[-1])))


def plan_attention(
    metadata: AttentionMetadata,
    q: Tensor,  # [tokens, heads, head_dim]; only its shape and dtype count
    cache: PagedKV,  # likewise
    window: int,  # positions that a query sees, its own included; 0 for all
) -> AttentionPlan:
    """A window must be longer than any draft tree."""
    (tokens, heads, head_dim), kv_heads = q.shape, cache.data.shape[2]
    group, fp8 = heads // kv_heads, cache.data.dtype.itemsize == 1
    # The batch's size must not choose a tile, since a graph's capture cannot compile a new one.
    tall, short = tile_configs(head_dim, q.dtype, q.device, window, fp8)
    short_tokens = short.rows // group if short else 0
    launches = [(0, tall)] * (not (short_tokens and metadata.decode_only))
    if short and short_tokens:
        launches.append((1, short))
    most_splits = triton.cdiv(cache.page_table.shape[1] * PAGE_SIZE, KV_SPLIT_SIZE)
    room = min(PARTIAL_TOKENS, tokens * most_splits)
    shares = metadata.shared is not None and not window and shares_prefixes(head_dim, q.dtype)
    plan = AttentionPlan(
        entries=q.new_empty(2, tokens + room, FIELDS + kv_heads, dtype=torch.int32),
        counts=q.new_empty(2, 2, dtype=torch.int32),
        partials=q.new_empty(room, heads, head_dim + 4, dtype=torch.float32),
        launches=tuple(launches),
        window=window,
        prefixes=plan_prefixes(metadata, q, PLAIN_TILE.rows // group, padded_dim(cache))
        if shares
        else None,
    )
    _plan_attention[(_PROGRAMS,)](
        *(getattr(metadata, name) for name in _METADATA),
        metadata.shared if shares else None,
        plan.entries,
        plan.counts,
        len(metadata.req_indices),
        tokens + room,
        room,
        SHORT=short_tokens,
        TALL=tall.rows // group,
        KV_HEADS=kv_heads,
        WINDOW=window,
        FIELDS=FIELDS,
        SPLIT=KV_SPLIT_SIZE,
        SHARES=_SHARES,
        # A wide tile fills an SM, and its splits are costly to store, so it is split less readily.
        TALL_SHARES=max(1, _SHARES // 4) if tall.past_in_memory else _SHARES,
        SHORT_IS_DYNAMIC=bool(short and short.dynamic_schedule),
        BLOCK=_BLOCK,
        num_warps=8,
    )
    return plan


def plan_attention_ref(
    metadata: AttentionMetadata, q: Tensor, cache: PagedKV, window: int
) -> AttentionPlan:
    """The reference attention takes segments whole, so its plan lists no tiles."""
    nothing = metadata.req_indices[:0]
    return AttentionPlan(nothing, nothing, nothing, launches=(), window=window)
