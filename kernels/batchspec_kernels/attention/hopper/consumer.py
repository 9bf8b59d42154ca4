"""A warpgroup that attends for 64 rows of each tile, with the arithmetic of softmax.py."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from batchspec_kernels.attention.hopper.pipeline import (
    entry_of,
    key_range,
    signal,
    slot_of,
    sync_warps,
    wait_full,
)
from batchspec_kernels.attention.softmax import capped, fold, weigh, with_sinks
from batchspec_kernels.attention.visibility import visible

ROWS = gl.constexpr(64)


class Tensors(NamedTuple):
    q_ptr: Any
    out_ptr: Any
    partials_ptr: Any
    ancestors_ptr: Any
    sinks_ptr: Any  # or None
    prefix_sums_ptr: Any  # or None


@gluon.constexpr_function
def _layout(columns):
    """Returns the layout of a matmul's result. Those of all widths give a thread the same rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _by_row(x, COLUMNS: gl.constexpr):
    return gl.convert_layout(x, gl.SliceLayout(1, _layout(COLUMNS)), assert_trivial=True)


@gluon.jit
def _columns(COLUMNS: gl.constexpr):
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, _layout(COLUMNS)))


@gluon.jit
def _operand(x, COLUMNS: gl.constexpr):
    """Makes `x` the left operand of a matmul whose result has these columns."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, _layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _empty(S):
    m = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, _layout(S.DIM)))
    return m, gl.zeros_like(m), gl.zeros([ROWS, S.DIM], gl.float32, _layout(S.DIM))


@gluon.jit
def _load_queries(q_ptrs, live, S):
    """Returns the operands of the scores: the queries, or their even and odd dimensions."""
    if S.PACK == 1:
        q_ptrs = q_ptrs[:, None] + _columns(S.DIM)[None, :]
        return (_operand(gl.load(q_ptrs, live[:, None], 0.0, cache_modifier=".cg"), S.KEYS),)
    else:
        HALF: gl.constexpr = S.DIM // 2
        DTYPE: gl.constexpr = q_ptrs.dtype.element_ty
        ptrs = _by_row(q_ptrs, HALF).to(gl.pointer_type(gl.int32))[:, None] + _columns(HALF)[None, :]
        pairs = gl.load(ptrs, _by_row(live, HALF)[:, None], 0, cache_modifier=".cg")
        even = pairs.to(gl.int16).to(DTYPE, bitcast=True).to(gl.float16)
        odd = (pairs >> 16).to(gl.int16).to(DTYPE, bitcast=True).to(gl.float16)
        return _operand(even, S.KEYS), _operand(odd, S.KEYS)


@gluon.jit
def _start_scores(q, keys, S):
    scores = gl.zeros([ROWS, S.KEYS], gl.float32, _layout(S.KEYS))
    for part in gl.static_range(S.PACK):
        columns = keys.slice(part * (S.DIM // S.PACK), S.DIM // S.PACK, 1).permute([1, 0])
        scores = warpgroup_mma(q[part], columns, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _weigh(scores, start, mask, m, l_sum, scale, S):
    seen_by_all, index, drafts_at, ancestors = mask
    scores = capped(scores, S.SOFTCAP_SCALE)
    if start + S.KEYS > seen_by_all:
        seen = visible(start + _columns(S.KEYS), index, drafts_at, ancestors)
        scores = gl.where(seen, scores, float("-inf"))
    m, l_sum, weights, decay = weigh(scores, _by_row(m, S.KEYS), _by_row(l_sum, S.KEYS), scale)
    return _by_row(m, S.DIM), _by_row(l_sum, S.DIM), weights, _by_row(decay, S.DIM)


@gluon.jit
def _attend_split(q, begin, end, mask, m, l_sum, acc, scale, keys, values, ring, block, S):
    """Adds at least one block to the sums. `block` counts those that have left the ring.

    The tensor cores weigh one block's values while the next block's softmax is worked out.
    """
    scores = _start_scores(q, keys.index(wait_full(ring, block)), S)
    scores = warpgroup_mma_wait(0, [scores])
    m, l_sum, weights, decay = _weigh(scores, begin, mask, m, l_sum, scale, S)
    rounded = _operand(weights.to(values.dtype), S.DIM)
    acc *= decay[:, None]
    if S.VARIANT > 0:
        wait_full(ring, block + 1, begin + S.KEYS < end)
    for start in range(begin + S.KEYS, end, S.KEYS):
        slot = slot_of(ring, block)
        block += 1
        if S.VARIANT == 0:
            wait_full(ring, block)
        next_scores = _start_scores(q, keys.index(slot_of(ring, block)), S)
        next_acc = warpgroup_mma(rounded, values.index(slot), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [next_scores])
        m, l_sum, weights, decay = _weigh(scores, start, mask, m, l_sum, scale, S)
        if S.VARIANT > 0:
            # This branch also keeps the assembler from moving the wait below before the softmax.
            wait_full(ring, block + 1, start + S.KEYS < end)
        acc = warpgroup_mma_wait(0, [next_acc])
        signal(ring.free, slot)
        rounded = _operand(weights.to(values.dtype), S.DIM)
        acc *= decay[:, None]
    slot = slot_of(ring, block)
    last_acc = warpgroup_mma(rounded, values.index(slot), acc, is_async=True)
    acc = warpgroup_mma_wait(0, [last_acc])
    signal(ring.free, slot)
    return m, l_sum, acc, block + 1


@gluon.jit
def _load_sums(sums_ptr, wanted, S):
    """`sums_ptr` has one address for each row. A row that is not wanted gets empty sums."""
    m = gl.load(sums_ptr + S.DIM, wanted, -1e30, cache_modifier=".cg")
    l_sum = gl.load(sums_ptr + S.DIM + 1, wanted, 0.0, cache_modifier=".cg")
    acc_ptrs = sums_ptr[:, None] + _columns(S.DIM)[None, :]
    return m, l_sum, gl.load(acc_ptrs, wanted[:, None], 0.0, cache_modifier=".cg")


@gluon.jit
def _store_result(out_ptrs, live, m, l_sum, acc, sinks_ptr, head, S):
    out = (acc / with_sinks(m, l_sum, sinks_ptr, head)[:, None]).to(out_ptrs.dtype.element_ty)
    if S.PACK == 1:
        gl.store(out_ptrs[:, None] + _columns(S.DIM)[None, :], out, live[:, None])
    else:
        HALF: gl.constexpr = S.DIM // 2
        even, odd = out.to(gl.uint16, bitcast=True).reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        pairs = even.to(gl.uint32) | (odd.to(gl.uint32) << 16)
        pairs = gl.convert_layout(pairs, _layout(HALF), assert_trivial=True)
        ptrs = _by_row(out_ptrs, HALF).to(gl.pointer_type(gl.uint32))[:, None]
        gl.store(ptrs + _columns(HALF)[None, :], pairs, _by_row(live, HALF)[:, None])


@gluon.jit
def _attend_tile(tensors, entry_ptr, kv_head, begin, end, scale, kv, past, block, NTH, S):
    row = NTH * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _layout(S.DIM)))
    member, head = row // S.GROUP, kv_head * S.GROUP + row % S.GROUP
    token, count = (gl.load(entry_ptr + 1) + member).to(gl.int64), gl.load(entry_ptr + 2)
    first, drafts_at = gl.load(entry_ptr + 3), gl.load(entry_ptr + 4)
    split, splits = gl.load(entry_ptr + 5), gl.load(entry_ptr + 6)
    live, HEADS = member < count, S.KV_HEADS * S.GROUP
    q = _load_queries(tensors.q_ptr + (token * S.Q_STRIDE + head * S.HEAD_STRIDE), live, S)
    ancestors = _by_row(gl.load(tensors.ancestors_ptr + token, live, 0), S.KEYS)[:, None]
    index = _by_row(first + member, S.KEYS)[:, None]
    mask = (gl.minimum(first + 1, drafts_at), index, drafts_at, ancestors)

    # The acc of the KV splits that have ended waits in `past`, since the registers have no room.
    past_m, past_l, acc = _empty(S)
    m, l_sum, has_past = past_m, past_l, False
    if tensors.prefix_sums_ptr is not None:
        has_past = (split == 0) & (begin > 0)
        if has_past:
            kept_ptr = tensors.prefix_sums_ptr + (token * HEADS + head) * (2 * (S.DIM + 4))
            past_m, past_l, acc = _load_sums(kept_ptr, live, S)
            past.store(acc)
            m, l_sum, acc = _load_sums(kept_ptr + (S.DIM + 4), live, S)
    while begin < end:
        stop = gl.minimum(end, begin // S.SPLIT * S.SPLIT + S.SPLIT)
        m, l_sum, acc, block = _attend_split(q, begin, stop, mask, m, l_sum, acc, scale, *kv, block, S)
        past_acc = gl.zeros_like(acc)
        if has_past:
            past_acc = past.load(_layout(S.DIM))
        past_m, past_l, acc = fold(past_m, past_l, past_acc, m, l_sum, acc)
        if stop < end:
            past.store(acc)
            m, l_sum, acc = _empty(S)
        begin, has_past = stop, True

    finished = splits == 1
    if splits > 1:  # The split that finishes last joins them all, in the order of their keys.
        partial = (gl.load(entry_ptr + 7) + member) * HEADS + head
        sums_ptr, stride = tensors.partials_ptr + partial * (S.DIM + 4), count * HEADS * (S.DIM + 4)
        own_ptr = sums_ptr + split * stride
        gl.store(own_ptr[:, None] + _columns(S.DIM)[None, :], acc, live[:, None])
        gl.store(own_ptr + S.DIM, past_m, live)
        gl.store(own_ptr + S.DIM + 1, past_l, live)
        sync_warps()
        # Each consumer counts its finished splits in its own half of one word.
        finished_ptr = entry_ptr - split * (S.FIELDS + S.KV_HEADS) + S.FIELDS + kv_head
        before = gl.atomic_add(finished_ptr, 1 << 16 * NTH)
        finished = (before >> 16 * NTH) & 0xFFFF == splits - 1
        if finished:
            gl.atomic_add(finished_ptr, -splits << 16 * NTH, sem="relaxed")
            past_m, past_l, acc = _empty(S)
            for each in range(splits):
                part = _load_sums(sums_ptr + each * stride, live, S)
                past_m, past_l, acc = fold(past_m, past_l, acc, *part)
    if finished:
        out_ptrs = tensors.out_ptr + (token * HEADS + head) * S.DIM
        _store_result(out_ptrs, live, past_m, past_l, acc, tensors.sinks_ptr, head, S)
    return block


@gluon.jit
def consume(work, tensors, scale, shared, NTH: gl.constexpr, S):
    keys, values, ring, tasks, task_ring = shared
    past = gl.allocate_shared_memory(
        gl.float32, [ROWS, S.DIM], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    task, announced, block = gl.program_id(0), 0, 0
    while task < work.tasks:
        entry_ptr = entry_of(work, task, S)
        begin, end = key_range(work, entry_ptr, S)
        if NTH == 0 or gl.load(entry_ptr + 2) * S.GROUP > NTH * ROWS:
            kv, kv_head = (keys, values, ring), task % S.KV_HEADS
            block = _attend_tile(
                tensors, entry_ptr, kv_head, begin, end, scale, kv, past, block, NTH, S
            )
        else:  # None of the tile's rows is this consumer's, but the producer waits for both.
            for _ in range(begin, end, S.KEYS):
                signal(ring.free, wait_full(ring, block))
                block += 1
        slot = wait_full(task_ring, announced)
        task = gl.max(tasks.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        signal(task_ring.free, slot)
        announced += 1
