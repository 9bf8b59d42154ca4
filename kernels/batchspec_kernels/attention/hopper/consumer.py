"""A warpgroup that attends for 64 rows of each tile, with the arithmetic of softmax.py."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition

from batchspec_kernels.attention.hopper.layouts import ROWS, by_row, columns_of, mma_layout, operand
from batchspec_kernels.attention.hopper.pipeline import (
    WORD,
    entry_of,
    key_range,
    signal,
    slot_of,
    wait_full,
)
from batchspec_kernels.attention.hopper.rows import (
    Rows,
    empty,
    finish_split,
    load_queries,
    load_sums,
    store_results,
    tokens_and_heads,
)
from batchspec_kernels.attention.plan import (
    DRAFTS_AT,
    FIRST_KEY,
    FIRST_TOKEN,
    NUM_SPLITS,
    NUM_TOKENS,
    SPLIT_INDEX,
)
from batchspec_kernels.attention.softmax import capped, fold, update_softmax
from batchspec_kernels.attention.visibility import visible


@gluon.jit
def _start_scores(q, keys, S):
    if S.PACK == 2:
        # The producer wrote this block with ordinary stores, which wgmma sees only after a fence.
        fence_async_shared()
    scores = gl.zeros([ROWS, S.KEYS], gl.float32, mma_layout(S.KEYS))
    for part in gl.static_range(S.PACK):
        columns = keys.slice(part * (S.DIM // S.PACK), S.DIM // S.PACK, 1).permute([1, 0])
        scores = warpgroup_mma(q[part], columns, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _masked_softmax(scores, start, mask, m, l_sum, scale, S):
    seen_by_all, index, drafts_at, ancestors = mask
    scores = capped(scores, S.SOFTCAP_SCALE)
    if start + S.KEYS > seen_by_all:
        seen = visible(start + columns_of(S.KEYS, mma_layout(S.KEYS)), index, drafts_at, ancestors)
        scores = gl.where(seen, scores, float("-inf"))
    m, l_sum, weights, decay = update_softmax(
        scores, by_row(m, S.KEYS), by_row(l_sum, S.KEYS), scale
    )
    return by_row(m, S.DIM), by_row(l_sum, S.DIM), weights, by_row(decay, S.DIM)


@gluon.jit
def _attend_split(q, begin, end, mask, m, l_sum, acc, scale, kv, block, S):
    """Adds at least one block to the sums. `block` counts those that have left the ring.

    The tensor cores weigh one block's values while the next block's softmax is worked out.
    """
    keys, values, ring = kv
    scores = _start_scores(q, keys.index(wait_full(ring, block)), S)
    scores = warpgroup_mma_wait(0, [scores])
    m, l_sum, weights, decay = _masked_softmax(scores, begin, mask, m, l_sum, scale, S)
    rounded, acc = operand(weights.to(values.dtype), S.DIM), acc * decay[:, None]
    wait_full(ring, block + 1, begin + S.KEYS < end)
    for start in range(begin + S.KEYS, end, S.KEYS):
        slot = slot_of(ring, block)
        block += 1
        next_scores = _start_scores(q, keys.index(slot_of(ring, block)), S)
        next_acc = warpgroup_mma(rounded, values.index(slot), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [next_scores])
        m, l_sum, weights, decay = _masked_softmax(scores, start, mask, m, l_sum, scale, S)
        # This branch also keeps the assembler from moving the next wait before the softmax.
        wait_full(ring, block + 1, start + S.KEYS < end)
        acc = warpgroup_mma_wait(0, [next_acc])
        signal(ring.free, slot)
        rounded, acc = operand(weights.to(values.dtype), S.DIM), acc * decay[:, None]
    slot = slot_of(ring, block)
    last_acc = warpgroup_mma(rounded, values.index(slot), acc, is_async=True)
    acc = warpgroup_mma_wait(0, [last_acc])
    signal(ring.free, slot)
    return m, l_sum, acc, block + 1


@gluon.jit
def _attend_tile(tensors, entry_ptr, rows, begin, end, scale, kv, past, block, S):
    LAYOUT: gl.constexpr = mma_layout(S.DIM)
    member, head, live = tokens_and_heads(rows, ROWS, LAYOUT, S)
    token = rows.first_token + member
    first, drafts_at = gl.load(entry_ptr + FIRST_KEY), gl.load(entry_ptr + DRAFTS_AT)
    ancestors = by_row(gl.load(tensors.ancestors_ptr + token, live, 0), S.KEYS)[:, None]
    index = by_row(first + member, S.KEYS)[:, None]
    mask = (gl.minimum(first + 1, drafts_at), index, drafts_at, ancestors)
    q = load_queries(tensors, rows, past, S)

    past_m, past_l, acc = empty(ROWS, LAYOUT, S)
    m, l_sum, has_past = past_m, past_l, False
    if tensors.prefix_sums_ptr is not None:
        has_past = (gl.load(entry_ptr + SPLIT_INDEX) == 0) & (begin > 0)
        if has_past:
            kept_at = (token * S.KV_HEADS * S.GROUP + head) * (2 * (S.DIM + 4))
            past_m, past_l, acc = load_sums(tensors.prefix_sums_ptr + kept_at, live, LAYOUT, S)
            past.store(acc)
            kept_at += S.DIM + 4
            m, l_sum, acc = load_sums(tensors.prefix_sums_ptr + kept_at, live, LAYOUT, S)
    while begin < end:
        stop = gl.minimum(end, begin // S.SPLIT * S.SPLIT + S.SPLIT)
        m, l_sum, acc, block = _attend_split(
            q, begin, stop, mask, m, l_sum, acc, scale, kv, block, S
        )
        past_acc = gl.zeros_like(acc)
        if has_past:
            past_acc = past.load(LAYOUT)
        past_m, past_l, acc = fold(past_m, past_l, past_acc, m, l_sum, acc)
        if stop < end:
            past.store(acc)
            m, l_sum, acc = empty(ROWS, LAYOUT, S)
        begin, has_past = stop, True

    if gl.load(entry_ptr + NUM_SPLITS) == 1:
        store_results(tensors, rows, past_m, past_l, acc, past, S)
    else:
        finish_split(tensors, entry_ptr, rows, past_m, past_l, acc, S)
    return block


@gluon.jit
def consume(work, tensors, scale, smem, FIRST_ROW: gl.constexpr, S):
    keys, values, ring, tasks, task_ring = smem
    # The acc of the KV splits that have ended waits here, since the registers have no room.
    past = gl.allocate_shared_memory(
        gl.float32, [ROWS, S.DIM], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    task, announced, block = gl.program_id(0), 0, 0
    # Values hoisted out of this loop would make the registers spill.
    while condition(task < work.tasks, disable_licm=True):
        entry_ptr = entry_of(work, task, S)
        begin, end = key_range(work, entry_ptr, S)
        first_token = gl.load(entry_ptr + FIRST_TOKEN).to(gl.int64)
        tokens = gl.load(entry_ptr + NUM_TOKENS)
        if tokens * S.GROUP > FIRST_ROW:
            rows = Rows(gl.to_tensor(FIRST_ROW), first_token, tokens, task % S.KV_HEADS)
            kv = (keys, values, ring)
            block = _attend_tile(tensors, entry_ptr, rows, begin, end, scale, kv, past, block, S)
        else:  # None of the tile's rows is this consumer's, but the producer waits for both.
            for _ in range(begin, end, S.KEYS):
                signal(ring.free, wait_full(ring, block))
                block += 1
        slot = wait_full(task_ring, announced)
        task = gl.max(tasks.index(slot).load(WORD), 0)
        signal(task_ring.free, slot)
        announced += 1
