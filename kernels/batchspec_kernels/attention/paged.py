"""Paged attention over a ragged batch: prefill chunks, decoding, and draft chains and trees.

A program takes one entry of the plan for one KV head. A request's drafts lie in one tile, so they
share one read of its KV. Where a head's accumulator would not fit the registers, several programs
compute the same scores, and each weighs one slice of the values' dimensions.

A query's bits do not depend on the batch, on the tile's height or on whether the tile is split.
Keys are reduced in blocks and KV splits at absolute positions, and the splits are joined in order.
A block that is hidden from a query leaves its running sums unchanged.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.fp8_kv import interleaved, score_fp8_keys, split_queries
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.attention.plan import (
    DRAFTS_AT,
    FIELDS,
    FIRST_KEY,
    FIRST_TOKEN,
    KV_SPLIT_SIZE,
    NUM_SPLITS,
    NUM_TOKENS,
    PARTIAL_AT,
    SPLIT_INDEX,
    AttentionPlan,
    padded_dim,
)
from batchspec_kernels.attention.prefix import attend_to_prefixes, load_sums
from batchspec_kernels.attention.softmax import (
    accumulate,
    capped,
    empty,
    end_split,
    fold,
    fold_scales,
    store_folded,
    with_sinks,
)
from batchspec_kernels.attention.tiles import PLAIN_TILE, key_block
from batchspec_kernels.attention.unmasked import attend_unmasked
from batchspec_kernels.attention.visibility import visible
from batchspec_kernels.device import INTERPRETED, num_sms
from batchspec_kernels.gemm.fp8 import FP8, halves
from batchspec_kernels.pdl import pdl_begin_pair, pdl_end_pair, pdl_kwargs

# The grid must be fixed before the entries are counted, and idle programs are not free.
_MAX_PROGRAMS = 4096
_JOINED_VALUES = 64 * 128  # of the splits' accumulators that fit the registers at once
# In Triton's interpreter, a `tl.condition` is always true.
_condition = (lambda value, disable_licm: value) if INTERPRETED else tl.condition


@triton.jit
def _join_splits(
    sums_ptr,  # one address for each row of the tile
    stride,
    splits,
    out_ptr,  # likewise
    live,
    sinks_ptr,
    head,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    for column in range(0, DIM, COLUMNS):
        lane = column + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (lane < DIM)
        m, l_sum, acc = empty(live.shape[0], COLUMNS)
        for split in range(splits):
            part_ptr = sums_ptr + split * stride * (DIM + 4)
            m, l_sum, acc = fold(
                m,
                l_sum,
                acc,
                tl.load(part_ptr + DIM, live, 0.0, cache_modifier=".cg"),
                tl.load(part_ptr + DIM + 1, live, 1.0, cache_modifier=".cg"),
                tl.load(part_ptr[:, None] + lane, inside, 0.0, cache_modifier=".cg"),
            )
        l_sum = with_sinks(m, l_sum, sinks_ptr, head)
        out = (acc / l_sum[:, None]).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr[:, None] + lane, out, inside)


@triton.jit
def _claim_task(counter_ptr, tasks):
    """Each program claims tasks until none is left. The last claim resets the counter."""
    task = tl.atomic_add(counter_ptr, 1, sem="relaxed")
    tl.store(counter_ptr, 0, task == tasks + tl.num_programs(0) - 1)
    return task


@triton.jit(do_not_specialize=["entries_ptr", "count_ptr", "table_ptr", "table_stride", "second"])
def _paged_attention(
    q_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    entries_ptr,
    count_ptr,
    partials_ptr,
    past_ptr,
    ancestors_ptr,
    kv_lens_ptr,
    sinks_ptr,
    table_ptr,
    table_stride,
    second,
    scale,
    resume_at_ptr,
    prefix_sums_ptr,
    Q_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PACK: tl.constexpr,  # dimensions in an element of the cache: 2 for FP8
    WINDOW: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    UNMASKED: tl.constexpr,
    DYNAMIC_SCHEDULE: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    JOINED: tl.constexpr,
    PAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_begin_pair(second, PDL)
    V_DIM: tl.constexpr = DIM // SLICES
    V_BLOCK: tl.constexpr = DIM_BLOCK // SLICES
    tasks = tl.load(count_ptr) * (KV_HEADS * SLICES)
    if past_ptr is not None:
        past_ptr += tl.program_id(0) * (ROWS * V_BLOCK)
    task = tl.program_id(0)
    if DYNAMIC_SCHEDULE:  # noqa: SIM102
        if tasks > tl.num_programs(0):
            task = _claim_task(count_ptr + 1, tasks)
    # Values hoisted out of this loop would make the registers spill.
    while _condition(task < tasks, disable_licm=True):
        lane, member = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, ROWS) // GROUP
        element = tl.arange(0, DIM_BLOCK // PACK)[None, :]
        v_lane, v_element, column, whole = lane, element, 0, task
        if SLICES > 1:  # Neighbouring programs read the same keys, which the L2 cache then holds.
            column, whole = task % SLICES * V_DIM, task // SLICES
            v_lane = tl.arange(0, V_BLOCK)[None, :]
            v_element = tl.arange(0, V_BLOCK // PACK)[None, :] + task % SLICES * (V_DIM // PACK)
        kv_head, entry_ptr = whole % KV_HEADS, entries_ptr + whole // KV_HEADS * (FIELDS + KV_HEADS)
        head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
        pages_ptr = table_ptr + tl.load(entry_ptr).to(tl.int64) * table_stride
        token = (tl.load(entry_ptr + FIRST_TOKEN) + member).to(tl.int64)
        count = tl.load(entry_ptr + NUM_TOKENS)
        first = tl.load(entry_ptr + FIRST_KEY)
        drafts_at = tl.load(entry_ptr + DRAFTS_AT)
        split, splits = tl.load(entry_ptr + SPLIT_INDEX), tl.load(entry_ptr + NUM_SPLITS)
        live = member < count
        inside = live[:, None] & (lane < DIM)
        q_at = (token * Q_STRIDE + head * HEAD_STRIDE)[:, None] + lane
        q = tl.load(q_ptr + q_at, inside, 0.0, cache_modifier=".cg")
        if PACK == 2:
            q_even, q_odd = split_queries(q)
        index = (first + member)[:, None]
        ancestors = tl.load(ancestors_ptr + token, live, 0)[:, None]
        begin, end, seen_by_all = split * SPLIT, first + count, tl.minimum(first + 1, drafts_at)
        if kv_lens_ptr is not None:
            kv_len = tl.load(kv_lens_ptr + token, live, 1).to(tl.int32)
            end = tl.max(kv_len)
            seen_by_all = tl.min(tl.where(live, kv_len, end))
        if WINDOW > 0:
            # The pages before `tile_oldest` may have been freed, so they are never read.
            tile_oldest = tl.maximum(tl.minimum(first + 1, drafts_at) - WINDOW, 0)
            begin += tile_oldest // SPLIT * SPLIT
        if resume_at_ptr is not None:
            shared = tl.load(resume_at_ptr + tl.load(entry_ptr + FIRST_TOKEN)).to(tl.int32)
            begin += shared // SPLIT * SPLIT
        if splits > 1:
            end = tl.where(split + 1 < splits, tl.minimum(end, begin + SPLIT), end)
        if WINDOW > 0:
            depth = tl.sum(((ancestors >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32), axis=1)
            oldest = tl.minimum(index, drafts_at - 1) + depth[:, None] + 1 - WINDOW
            begin = tl.maximum(tile_oldest, begin) // KEYS * KEYS

        if resume_at_ptr is None:
            past_m, past_l, past_acc = empty(ROWS, V_BLOCK)
            m, l_sum, acc = empty(ROWS, V_BLOCK)
        else:
            begin, resumes = tl.maximum(begin, shared), live & (shared > 0) & (split == 0)
            kept_ptr = prefix_sums_ptr + (token * KV_HEADS * GROUP + head) * (2 * (V_BLOCK + 4))
            past_m, past_l, past_acc = load_sums(kept_ptr, resumes, V_BLOCK)
            m, l_sum, acc = load_sums(kept_ptr + (V_BLOCK + 4), resumes, V_BLOCK)
        masked_from = begin
        if UNMASKED:
            tl.static_assert(SLICES == 1 and WINDOW == 0, "the unmasked loop reads all of a block")
            masked_from = tl.maximum(tl.minimum(seen_by_all, end) // KEYS * KEYS, begin)
            past_m, past_l, past_acc, m, l_sum, acc = attend_unmasked(
                q,
                keys_ptr,
                values_ptr,
                kv_head,
                pages_ptr,
                begin,
                masked_from,
                (past_m, past_l, past_acc, m, l_sum, acc),
                past_ptr,
                scale,
                PAGE_STRIDE,
                DIM,
                PACK,
                SOFTCAP_SCALE,
                KEYS,
                SPLIT,
                PAGE,
            )
        # Pages are looked up a block ahead, which lets Triton fetch KV two blocks ahead.
        block = tl.arange(0, KEYS)
        page = tl.load(pages_ptr + (masked_from + block) // PAGE, masked_from + block < end, 0)
        # A wide tile over an FP8 cache has no registers for what would be hoisted out of the loop.
        for start in tl.range(
            masked_from, end, KEYS, disable_licm=past_ptr is not None and PACK == 2
        ):
            key = start + block
            line = kv_head * PAGE + block % PAGE
            at = (page.to(tl.int64) * PAGE_STRIDE + line * (DIM // PACK))[:, None]
            page = tl.load(pages_ptr + (key + KEYS).to(tl.uint32) // PAGE, key + KEYS < end, 0)
            written = (key < end)[:, None]
            if WINDOW > 0:
                written = written & (key >= tile_oldest)[:, None]
            if DIM < DIM_BLOCK:
                written = written & (element < DIM // PACK)
            k = tl.load(keys_ptr + at + element, written, 0)
            v = tl.load(values_ptr + at + v_element, written, 0)
            if PACK == 2:
                scores = score_fp8_keys(q_even, q_odd, k)
            else:
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = capped(scores, SOFTCAP_SCALE)
            if WINDOW > 0:  # noqa: SIM102
                if start < first + count - WINDOW:
                    scores = tl.where(key[None, :] >= oldest, scores, float("-inf"))
            if start + KEYS > seen_by_all:
                if kv_lens_ptr is not None:
                    seen = key[None, :] < kv_len[:, None]
                else:
                    seen = visible(key, index, drafts_at, ancestors)
                scores = tl.where(seen, scores, float("-inf"))
            if (start % SPLIT == 0) & (start > begin):
                past_m, past_l, past_acc = end_split(
                    past_m, past_l, past_acc, m, l_sum, acc, past_ptr, begin, start, SPLIT
                )
                m, l_sum, acc = empty(ROWS, V_BLOCK)
            m, l_sum, acc = accumulate(scores, v, m, l_sum, acc, scale)
        if past_ptr is None:
            m, l_sum, acc = fold(past_m, past_l, past_acc, m, l_sum, acc)
            if PACK == 2:
                acc = interleaved(acc)
        else:
            m, l_sum, past_decay, decay = fold_scales(past_m, past_l, m, l_sum)
            past = (past_ptr, (end - 1) // SPLIT * SPLIT > begin, past_decay, decay)
            left, right = halves(acc)
            tl.debug_barrier()

        out_ptrs = out_ptr + (token * KV_HEADS * GROUP + head) * DIM
        if SLICES > 1:
            inside = live[:, None]
        if splits == 1:
            to, l_sum = out_ptrs + column, with_sinks(m, l_sum, sinks_ptr, head)
            if past_ptr is None:
                tl.store(to[:, None] + v_lane, (acc / l_sum[:, None]).to(q.dtype), inside)
            else:
                store_folded(to, live, l_sum, past, left, right, 0, V_DIM, V_BLOCK, PACK == 2)
        else:  # The split that finishes last joins them all, in the order of their keys.
            partial = (tl.load(entry_ptr + PARTIAL_AT) + member) * KV_HEADS * GROUP + head
            sums_ptr, stride = partials_ptr + partial * (DIM + 4), count * KV_HEADS * GROUP
            own_ptr = sums_ptr + split * stride * (DIM + 4)
            acc_ptr = own_ptr + column
            if past_ptr is None:
                tl.store(acc_ptr[:, None] + v_lane, acc, inside)
            else:
                store_folded(acc_ptr, live, None, past, left, right, 0, V_DIM, V_BLOCK, PACK == 2)
            tl.store(own_ptr + DIM, m, live)
            tl.store(own_ptr + DIM + 1, l_sum, live)
            tl.debug_barrier()
            finished_ptr = entry_ptr - split * (FIELDS + KV_HEADS) + FIELDS + kv_head
            if tl.atomic_add(finished_ptr, 1) == splits * SLICES - 1:
                tl.store(finished_ptr, 0)  # The next layer counts from zero again.
                _join_splits(sums_ptr, stride, splits, out_ptrs, live, sinks_ptr, head, DIM, JOINED)
        task += tl.num_programs(0)
        if DYNAMIC_SCHEDULE:  # noqa: SIM102
            if tasks > tl.num_programs(0):
                task = _claim_task(count_ptr + 1, tasks)
    pdl_end_pair(second, PDL)


def paged_attention(
    q: Tensor,  # [tokens, heads, head_dim]; tokens and heads may be strided
    cache: PagedKV,  # It already holds this batch's keys and values, and may be in FP8.
    metadata: AttentionMetadata,
    plan: AttentionPlan,
    kv_lens: Tensor | None = None,  # [tokens], each at least 1
    scale: float | None = None,  # of the scores; by default 1 / sqrt(head_dim)
    softcap: float = 0.0,  # Unless it is 0, a scaled score s becomes softcap * tanh(s / softcap).
    sinks: Tensor | None = None,  # [heads] a logit that joins the softmax and has no value
) -> Tensor:
    """Each token attends to its request's earlier tokens, to its ancestors and to itself.

    With `kv_lens`, a token instead sees that many of its request's first keys, wherever it lies.
    A window ends at the token's position, which for a draft is the root's plus its ancestors.
    Returns [tokens, heads, head_dim], in which the rows of padding tokens are undefined.
    """
    (tokens, heads, dim), kv_heads = q.shape, cache.data.shape[2]
    out, scale = q.new_empty(q.shape), scale or 1 / math.sqrt(dim)
    data, pack = (cache.data.view(torch.int16), 2) if cache.data.dtype == FP8 else (cache.data, 1)
    dim_block, log2_scale = padded_dim(cache), math.log2(math.e) * (softcap or scale)
    table = (cache.page_table, cache.page_table.stride(0))
    constants = {
        "Q_STRIDE": q.stride(0),
        "HEAD_STRIDE": q.stride(1),
        "PAGE_STRIDE": data.stride(1),
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "DIM_BLOCK": dim_block,
        "PACK": pack,
        "SOFTCAP_SCALE": scale / softcap if softcap else 0.0,
        "KEYS": key_block(dim),
        "SPLIT": KV_SPLIT_SIZE,
        "PAGE": PAGE_SIZE,
        "enable_fp_fusion": False,  # The compiler must not round two tile shapes differently.
        **pdl_kwargs(q.device),
    }
    resumed: tuple[Tensor | None, Tensor | None] = (None, None)
    if shared := plan.prefixes:
        assert kv_lens is None, "a token that sees only some keys may not see the whole prefix"
        tile, resumed = PLAIN_TILE, (shared.resume_at, shared.sums)
        programs = max(tile.resident * num_sms(q.device), tokens * heads // tile.rows)
        attend_to_prefixes[(min(programs, _MAX_PROGRAMS),)](
            q,
            *data,
            shared.sums,
            shared.tiles,
            shared.tiles.stride(0),
            shared.count,
            *table,
            log2_scale,
            ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **constants,
        )
    for second, (short, tile) in enumerate(plan.launches):  # The two run side by side.
        wave = tile.resident * num_sms(q.device)
        if tile.specialized and kv_lens is None:
            # Gluon is experimental, so it is imported only with a Triton that can run this tile.
            from batchspec_kernels.attention.hopper.kernel import launch

            work = (plan.entries[short], plan.counts[short], plan.partials, metadata.ancestors)
            arguments = (q, *data, out, *work, sinks, *table, log2_scale, *resumed)
            launch(wave, *arguments, FIELDS=FIELDS, **constants)
            continue
        segments = min(tokens, len(metadata.req_indices)) * kv_heads
        if short:
            programs = max(wave, segments)
        else:  # A tile with slices takes every segment if it has no short one beside it.
            tiles = max(tokens * heads * tile.slices // tile.rows, segments * (tile.slices > 1))
            programs = max(1, tiles // wave) * wave
        programs, past = min(programs, _MAX_PROGRAMS), None
        if tile.past_in_memory:
            past = q.new_empty(programs, tile.rows, dim_block // tile.slices, dtype=torch.float32)
        _paged_attention[(programs,)](
            q,
            *data,
            out,
            plan.entries[short],
            plan.counts[short],
            plan.partials,
            past,
            metadata.ancestors,
            kv_lens,
            sinks,
            *table,
            second,
            log2_scale,
            *resumed,
            WINDOW=plan.window,
            ROWS=tile.rows,
            SLICES=tile.slices,
            UNMASKED=tile.unmasked_loop,
            DYNAMIC_SCHEDULE=tile.dynamic_schedule,
            JOINED=min(dim_block, _JOINED_VALUES // tile.rows),
            FIELDS=FIELDS,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.max_registers,
            **constants,
        )
    return out
