"""The online softmax of the attention kernel, whose order of operations defines the bits.

For each query, m is the highest scaled score so far, l is the sum of the weights 2 ** (score - m),
and acc is the sum of the weighted values. The linter reserves `l`, so the code calls it `l_sum`.
"""

import math

import triton
import triton.language as tl

from batchspec_kernels.attention.fp8_kv import weigh_fp8_values
from batchspec_kernels.gemm.fp8 import halves

_LOG2_E = tl.constexpr(math.log2(math.e))
_FOLDED_COLUMNS = tl.constexpr(32)  # of an accumulator that go through shared memory at once


@triton.jit
def empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    m = tl.full((ROWS,), -1e30, tl.float32)  # It is finite, so a hidden block gives no NaN.
    return m, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def capped(scores, SOFTCAP_SCALE: tl.constexpr):
    if SOFTCAP_SCALE > 0:  # This is a tanh. The cap itself is in `scale`.
        scores = 1 - 2 / (tl.exp(scores * (2 * SOFTCAP_SCALE)) + 1)
    return scores


@triton.jit
def update_softmax(scores, m, l_sum, scale):
    """Returns m and l with one more block of keys, its weights, and the factor for acc."""
    new_m = tl.maximum(m, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_m[:, None]))
    decay = tl.exp2(m - new_m)
    # This sum's order follows the tile's layout, so it is made in integers. The bits of a float
    # from 1 to 2 count its fraction in steps of 2 ** -23.
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    l_sum = tl.fma(l_sum, decay, tl.sum(steps, axis=1).to(tl.float32) * 1.1920928955078125e-07)
    return new_m, l_sum, weights, decay


@triton.jit
def accumulate(scores, values, m, l_sum, acc, scale):
    """Adds one block of keys."""
    new_m, l_sum, weights, decay = update_softmax(scores, m, l_sum, scale)
    if values.dtype == tl.int16:
        acc = weigh_fp8_values(weights, values, acc * decay[:, None])
    else:
        weights = weights.to(values.dtype)
        acc = tl.dot(weights, values, acc * decay[:, None], input_precision="ieee")
    return new_m, l_sum, acc


@triton.jit
def fold_scales(past_m, past_l, m, l_sum):
    new_m = tl.maximum(past_m, m)
    past_decay, decay = tl.exp2(past_m - new_m), tl.exp2(m - new_m)
    return new_m, tl.fma(past_l, past_decay, l_sum * decay), past_decay, decay


@triton.jit
def fold(past_m, past_l, past_acc, m, l_sum, acc):
    """Joins the sums of a KV split to those of all the splits before it."""
    m, l_sum, past_decay, decay = fold_scales(past_m, past_l, m, l_sum)
    return m, l_sum, tl.fma(past_acc, past_decay[:, None], acc * decay[:, None])


@triton.jit
def with_sinks(m, l_sum, sinks_ptr, head):
    """Adds each row's sink to its finished l. A sink that overflows rightly makes the result 0."""
    if sinks_ptr is not None:
        l_sum += tl.exp2(tl.fma(tl.load(sinks_ptr + head).to(tl.float32), _LOG2_E, -m))
    return l_sum


# A wide tile keeps the earlier splits' acc in global memory, as [rows, WIDTH] at `past_ptr`. The
# functions below work on a few columns at a time, since a second whole acc would spill registers.


@triton.jit
def _folded(past_ptr, has_past, past_decay, decay, acc, WIDTH: tl.constexpr):
    at = tl.arange(0, acc.shape[0])[:, None] * WIDTH + tl.arange(0, acc.shape[1])[None, :]
    past_acc = tl.load(past_ptr + at, has_past, 0.0, cache_modifier=".cg")
    return tl.fma(past_acc, past_decay[:, None], acc * decay[:, None]), past_ptr + at


@triton.jit
def fold_in_memory(past_ptr, has_past, past_decay, decay, acc, WIDTH: tl.constexpr):
    """Folds `acc` into the one in memory, with the decays that `fold_scales` gave."""
    if acc.shape[1] > _FOLDED_COLUMNS:
        left, right = halves(acc)
        fold_in_memory(past_ptr, has_past, past_decay, decay, left, WIDTH)
        fold_in_memory(past_ptr + left.shape[1], has_past, past_decay, decay, right, WIDTH)
    else:
        folded, ptrs = _folded(past_ptr, has_past, past_decay, decay, acc, WIDTH)
        tl.store(ptrs, folded)


@triton.jit
def end_split(past_m, past_l, past_acc, m, l_sum, acc, past_ptr, begin, end, SPLIT: tl.constexpr):
    """Folds the KV split that ends at key `end` into the earlier ones from key `begin` on.

    Their acc is at `past_ptr`, unless that is None.
    """
    if past_ptr is None:
        past_m, past_l, past_acc = fold(past_m, past_l, past_acc, m, l_sum, acc)
    else:
        past_m, past_l, past_decay, decay = fold_scales(past_m, past_l, m, l_sum)
        fold_in_memory(past_ptr, end - SPLIT > begin, past_decay, decay, acc, acc.shape[1])
    return past_m, past_l, past_acc


@triton.jit
def store_folded(
    out_ptr,  # one address for each row
    live,
    divisor,  # for each row, or None
    past,  # the first four arguments of `fold_in_memory`
    first,  # columns of acc's first half, from COLUMN on
    second,  # the same columns of its second half
    COLUMN: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVE: tl.constexpr,  # The halves are the even and the odd dimensions.
):
    """Folds the last split's acc with the one in memory, and stores the result at `out_ptr`."""
    SIZE: tl.constexpr = first.shape[1]
    if SIZE > _FOLDED_COLUMNS // 2:
        first_left, first_right = halves(first)
        second_left, second_right = halves(second)
        store_folded(
            out_ptr, live, divisor, past, first_left, second_left, COLUMN, DIM, WIDTH, INTERLEAVE
        )
        LATER: tl.constexpr = COLUMN + SIZE // 2
        store_folded(
            out_ptr, live, divisor, past, first_right, second_right, LATER, DIM, WIDTH, INTERLEAVE
        )
    else:
        past_ptr, has_past, past_decay, decay = past
        first, _ = _folded(past_ptr + COLUMN, has_past, past_decay, decay, first, WIDTH)
        past_ptr += WIDTH // 2
        second, _ = _folded(past_ptr + COLUMN, has_past, past_decay, decay, second, WIDTH)
        both, lane = tl.join(first, second), tl.arange(0, 2 * SIZE)[None, :]
        if INTERLEAVE:
            lane += 2 * COLUMN
        else:
            both, lane = both.permute(0, 2, 1), lane % SIZE + lane // SIZE * (WIDTH // 2) + COLUMN
        out = both.reshape(first.shape[0], 2 * SIZE)
        if divisor is not None:
            out = out / divisor[:, None]
        inside = live[:, None] & (lane < DIM)
        tl.store(out_ptr[:, None] + lane, out.to(out_ptr.dtype.element_ty), inside)
