"""A consumer's traffic with global memory: its rows' queries, running sums and results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier

from batchspec_kernels.attention.fp8_kv import interleaved, split_queries
from batchspec_kernels.attention.hopper.layouts import (
    COALESCED,
    ROWS,
    columns_of,
    mma_layout,
    operand,
    rows_of,
)
from batchspec_kernels.attention.plan import NUM_SPLITS, PARTIAL_AT, SPLIT_INDEX
from batchspec_kernels.attention.softmax import fold, with_sinks

# A join loads the sums of this many rows and KV splits at once.
_JOINED_ROWS, _JOINED_SPLITS = gl.constexpr(16), gl.constexpr(8)


class Tensors(NamedTuple):
    q_ptr: Any
    out_ptr: Any
    partials_ptr: Any
    ancestors_ptr: Any
    sinks_ptr: Any  # or None
    prefix_sums_ptr: Any  # or None


class Rows(NamedTuple):
    """Row r of a tile is query head r % GROUP of one KV head, for token r // GROUP."""

    first_row: Any
    first_token: Any  # The tile's first token has this index in the batch.
    tokens: Any  # The tile has this many tokens.
    kv_head: Any


@gluon.jit
def tokens_and_heads(rows, COUNT: gl.constexpr, LAYOUT: gl.constexpr, S):
    """Returns each row's token within the tile, its query head, and whether it exists."""
    row = rows.first_row + rows_of(COUNT, LAYOUT)
    return row // S.GROUP, rows.kv_head * S.GROUP + row % S.GROUP, row // S.GROUP < rows.tokens


@gluon.jit
def empty(COUNT: gl.constexpr, LAYOUT: gl.constexpr, S):
    m = gl.full([COUNT], -1e30, gl.float32, gl.SliceLayout(1, LAYOUT))
    return m, gl.zeros_like(m), gl.zeros([COUNT, S.DIM], gl.float32, LAYOUT)


@gluon.jit
def _as_operand(x, scratch, S):
    scratch.store(x.to(gl.float32))
    return operand(scratch.load(mma_layout(x.shape[1])).to(x.dtype), S.KEYS)


@gluon.jit
def load_queries(tensors, rows, scratch, S):
    """Returns the left operands of the scores: the queries, or their even and odd dimensions."""
    member, head, live = tokens_and_heads(rows, ROWS, COALESCED, S)
    q_ptrs = tensors.q_ptr + ((rows.first_token + member) * S.Q_STRIDE + head * S.HEAD_STRIDE)
    q_ptrs = q_ptrs[:, None] + columns_of(S.DIM, COALESCED)[None, :]
    q = gl.load(q_ptrs, live[:, None], 0.0, cache_modifier=".cg")
    if S.PACK == 1:
        return (_as_operand(q, scratch, S),)
    else:
        even, odd = split_queries(q)
        HALF: gl.constexpr = S.DIM // 2
        even = _as_operand(even, scratch.slice(0, HALF, 1), S)
        return even, _as_operand(odd, scratch.slice(HALF, HALF, 1), S)


@gluon.jit
def load_sums(sums_ptr, wanted, LAYOUT: gl.constexpr, S):
    """`sums_ptr` has one address for each row. A row that is not wanted gets empty sums."""
    m = gl.load(sums_ptr + S.DIM, wanted, -1e30, cache_modifier=".cg")
    l_sum = gl.load(sums_ptr + S.DIM + 1, wanted, 0.0, cache_modifier=".cg")
    acc_ptrs = sums_ptr[:, None] + columns_of(S.DIM, LAYOUT)[None, :]
    return m, l_sum, gl.load(acc_ptrs, wanted[:, None], 0.0, cache_modifier=".cg")


@gluon.jit
def store_results(tensors, rows, m, l_sum, acc, scratch, S):
    """With `scratch`, acc goes through it. Without, acc is already in the layout COALESCED."""
    COUNT: gl.constexpr = acc.shape[0]
    LAYOUT: gl.constexpr = acc.type.layout
    l_sum = with_sinks(m, l_sum, tensors.sinks_ptr, tokens_and_heads(rows, COUNT, LAYOUT, S)[1])
    out = acc / l_sum[:, None]
    if scratch is not None:
        scratch.store(out)
        out = scratch.load(COALESCED)
    out = out.to(tensors.out_ptr.dtype.element_ty)
    STORED: gl.constexpr = gl.BlockedLayout([1, 4 * S.PACK], [2, 16], [4, 1], [1, 0])
    if S.PACK == 2:
        out = gl.convert_layout(interleaved(out), STORED, assert_trivial=True)
    member, head, live = tokens_and_heads(rows, COUNT, STORED, S)
    out_ptrs = tensors.out_ptr + ((rows.first_token + member) * S.KV_HEADS * S.GROUP + head) * S.DIM
    gl.store(out_ptrs[:, None] + columns_of(S.DIM, STORED)[None, :], out, live[:, None])


@gluon.jit
def _partial(tensors, entry_ptr, rows, split, COUNT: gl.constexpr, LAYOUT: gl.constexpr, S):
    """Returns the address of each row's sums over one KV split, and whether the row exists."""
    member, head, live = tokens_and_heads(rows, COUNT, LAYOUT, S)
    token = gl.load(entry_ptr + PARTIAL_AT) + split * rows.tokens + member
    return tensors.partials_ptr + (token * S.KV_HEADS * S.GROUP + head) * (S.DIM + 4), live


@gluon.jit
def _join_splits(tensors, entry_ptr, rows, splits, S):
    """Folding in the empty sums of a split that does not exist changes no bit."""
    end = gl.minimum(rows.first_row + ROWS, rows.tokens * S.GROUP)
    for first_row in range(rows.first_row, end, _JOINED_ROWS):
        some = Rows(first_row, rows.first_token, rows.tokens, rows.kv_head)
        sums_ptr, live = _partial(tensors, entry_ptr, some, 0, _JOINED_ROWS, COALESCED, S)
        stride = rows.tokens * (S.KV_HEADS * S.GROUP * (S.DIM + 4))
        m, l_sum, acc = empty(_JOINED_ROWS, COALESCED, S)
        for first in range(0, splits, _JOINED_SPLITS):
            parts = ()
            for i in gl.static_range(_JOINED_SPLITS):
                wanted = live & (first + i < splits)
                part = load_sums(sums_ptr + (first + i) * stride, wanted, COALESCED, S)
                parts += (part,)  # type: ignore[assignment]
            for i in gl.static_range(_JOINED_SPLITS):
                m, l_sum, acc = fold(m, l_sum, acc, *parts[i])
        store_results(tensors, some, m, l_sum, acc, None, S)


@gluon.jit
def finish_split(tensors, entry_ptr, rows, m, l_sum, acc, S):
    """Stores a KV split's sums. The split that finishes last joins them all, in order."""
    split, splits = gl.load(entry_ptr + SPLIT_INDEX), gl.load(entry_ptr + NUM_SPLITS)
    LAYOUT: gl.constexpr = mma_layout(S.DIM)
    own_ptr, live = _partial(tensors, entry_ptr, rows, split, ROWS, LAYOUT, S)
    gl.store(own_ptr[:, None] + columns_of(S.DIM, LAYOUT)[None, :], acc, live[:, None])
    gl.store(own_ptr + S.DIM, m, live)
    gl.store(own_ptr + S.DIM + 1, l_sum, live)
    debug_barrier()
    # Each consumer counts its finished splits in its own half of one word.
    finished_ptr = entry_ptr - split * (S.FIELDS + S.KV_HEADS) + S.FIELDS + rows.kv_head
    shift = rows.first_row // ROWS * 16
    if (gl.atomic_add(finished_ptr, 1 << shift) >> shift) & 0xFFFF == splits - 1:
        # The next layer counts from zero again.
        gl.atomic_add(finished_ptr, -splits << shift, sem="relaxed")
        _join_splits(tensors, entry_ptr, rows, splits, S)
