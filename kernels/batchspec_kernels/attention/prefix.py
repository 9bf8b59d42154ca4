"""Attention over a prefix that several requests share, which reads its KV once for all of them.

Tall tiles of the requests' queries run over the shared keys, and leave each query's running sums in
memory. The request's own tile then resumes from them, rather than merging with them. So the keys
are reduced in the same order as without sharing, and give the same bits.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata, owners
from batchspec_kernels.attention.softmax import empty, fold
from batchspec_kernels.attention.unmasked import attend_unmasked
from batchspec_kernels.pdl import pdl_wait


@dataclass(frozen=True)
class PrefixPlan:
    # [4, tiles] Each tile has a request whose pages it reads, its first token in the batch, its
    # token count, and the length of its prefix.
    tiles: Tensor
    count: Tensor  # [1] tiles in use
    resume_at: Tensor  # [tokens] the length of each token's shared prefix, or 0
    # fp32 [tokens, heads, 2, padded head_dim + 4]: acc, m and l of the KV splits that have ended,
    # then those of the split in which the prefix ends.
    sums: Tensor


def plan_prefixes(
    metadata: AttentionMetadata, q: Tensor, tile_tokens: int, padded_dim: int
) -> PrefixPlan:
    assert metadata.shared is not None
    (tokens, heads, _), (lens, members) = q.shape, metadata.shared
    starts, ends = metadata.query_starts, metadata.query_starts + metadata.query_lens
    last = (torch.arange(len(members), device=q.device) + members - 1).clamp(min=0)
    sizes = (ends[last] - starts) * (members > 0)  # each group's tokens, at its first request
    tiles = (sizes + tile_tokens - 1) // tile_tokens
    leader, nth, _ = owners(tiles, tokens)
    offset = nth * tile_tokens
    counts = (sizes[leader] - offset).clamp(max=tile_tokens)
    fields = [metadata.req_indices[leader], starts[leader] + offset, counts, lens[leader]]
    return PrefixPlan(
        tiles=torch.stack(fields),
        count=tiles.sum(0, keepdim=True),
        resume_at=lens[owners(metadata.query_lens, tokens)[0]],
        sums=q.new_empty(tokens, heads, 2, padded_dim + 4, dtype=torch.float32),
    )


@triton.jit
def load_sums(sums_ptr, wanted, WIDTH: tl.constexpr):
    """`sums_ptr` has one address for each row. A row that is not wanted gets empty sums."""
    lane = tl.arange(0, WIDTH)[None, :]
    m = tl.load(sums_ptr + WIDTH, wanted, -1e30, cache_modifier=".cg")
    l_sum = tl.load(sums_ptr + WIDTH + 1, wanted, 0.0, cache_modifier=".cg")
    return m, l_sum, tl.load(sums_ptr[:, None] + lane, wanted[:, None], 0.0, cache_modifier=".cg")


@triton.jit
def _store_sums(sums_ptr, live, m, l_sum, acc, WIDTH: tl.constexpr):
    tl.store(sums_ptr[:, None] + tl.arange(0, WIDTH)[None, :], acc, live[:, None])
    tl.store(sums_ptr + WIDTH, m, live)
    tl.store(sums_ptr + WIDTH + 1, l_sum, live)


@triton.jit(do_not_specialize=["tiles_stride", "table_ptr", "table_stride"])
def attend_to_prefixes(
    q_ptr,
    keys_ptr,
    values_ptr,
    sums_ptr,
    tiles_ptr,
    tiles_stride,
    count_ptr,
    table_ptr,
    table_stride,
    scale,
    Q_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PACK: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    PAGE: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    tasks = tl.load(count_ptr).to(tl.int32) * KV_HEADS
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        lane, member = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, ROWS) // GROUP
        kv_head, tile_ptr = task % KV_HEADS, tiles_ptr + task // KV_HEADS
        head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
        pages_ptr = table_ptr + tl.load(tile_ptr) * table_stride
        token = tl.load(tile_ptr + tiles_stride) + member
        live = member < tl.load(tile_ptr + 2 * tiles_stride)
        end = tl.load(tile_ptr + 3 * tiles_stride).to(tl.int32)
        q_at = (token * Q_STRIDE + head * HEAD_STRIDE)[:, None] + lane
        q = tl.load(q_ptr + q_at, live[:, None] & (lane < DIM), 0.0, cache_modifier=".cg")

        past_m, past_l, past_acc = empty(ROWS, DIM_BLOCK)
        m, l_sum, acc = empty(ROWS, DIM_BLOCK)
        past_m, past_l, past_acc, m, l_sum, acc = attend_unmasked(
            q,
            keys_ptr,
            values_ptr,
            kv_head,
            pages_ptr,
            tl.zeros_like(end),
            end,
            (past_m, past_l, past_acc, m, l_sum, acc),
            None,
            scale,
            PAGE_STRIDE,
            DIM,
            PACK,
            SOFTCAP_SCALE,
            KEYS,
            SPLIT,
            PAGE,
        )
        if end % SPLIT == 0:  # A tile does not fold at the key from which it starts.
            past_m, past_l, past_acc = fold(past_m, past_l, past_acc, m, l_sum, acc)
            m, l_sum, acc = empty(ROWS, DIM_BLOCK)
        own_ptr = sums_ptr + (token * KV_HEADS * GROUP + head) * (2 * (DIM_BLOCK + 4))
        _store_sums(own_ptr, live, past_m, past_l, past_acc, DIM_BLOCK)
        _store_sums(own_ptr + (DIM_BLOCK + 4), live, m, l_sum, acc, DIM_BLOCK)
