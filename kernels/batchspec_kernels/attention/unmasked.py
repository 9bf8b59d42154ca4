"""The loop over blocks of keys that every query of a tile sees, which needs no mask.

It has the arithmetic of the masked loop in `paged.py`, and so gives the same bits, but spends
fewer instructions on addresses.
"""

import triton
import triton.language as tl

from batchspec_kernels.attention.fp8_kv import score_fp8_keys, split_queries
from batchspec_kernels.attention.softmax import accumulate, capped, empty, end_split


@triton.jit
def _pages(pages_ptr, start, end, KEYS: tl.constexpr, PAGE: tl.constexpr):
    """Returns each key's page. Scalar loads let a thread find a page's address only once."""
    first_ptr, nth = pages_ptr + start // PAGE, tl.arange(0, KEYS) // PAGE
    page = tl.zeros((KEYS,), tl.int32)
    for i in tl.static_range(KEYS // PAGE):
        page = tl.where(nth == i, tl.load(first_ptr + i, start < end, 0), page)
    return page


@triton.jit
def attend_unmasked(
    q,
    keys_ptr,
    values_ptr,
    kv_head,
    pages_ptr,
    begin,  # These two are multiples of KEYS.
    end,
    sums,  # m, l and acc of the KV splits that have ended, then those of the current one
    past_ptr,  # If this is not None, the ended splits' acc is there instead.
    scale,
    PAGE_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PACK: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    PAGE: tl.constexpr,
):
    """Adds the keys from `begin` to `end` to the sums, and returns them."""
    past_m, past_l, past_acc, m, l_sum, acc = sums
    ROWS: tl.constexpr = q.shape[0]
    DIM_BLOCK: tl.constexpr = q.shape[1]
    head_at = kv_head * PAGE * (DIM // PACK)
    keys_ptr, values_ptr = keys_ptr + head_at, values_ptr + head_at
    if PACK == 2:
        q_even, q_odd = split_queries(q)
    element = tl.arange(0, DIM_BLOCK // PACK)[None, :]
    in_page = (tl.arange(0, KEYS) % PAGE * (DIM // PACK))[:, None] + element
    page = _pages(pages_ptr, begin, end, KEYS, PAGE)
    for start in tl.range(begin, end, KEYS):
        at = (page.to(tl.int64) * PAGE_STRIDE)[:, None] + in_page
        page = _pages(pages_ptr, start + KEYS, end, KEYS, PAGE)
        if DIM < DIM_BLOCK:
            k = tl.load(keys_ptr + at, element < DIM // PACK, 0)
            v = tl.load(values_ptr + at, element < DIM // PACK, 0)
        else:
            k, v = tl.load(keys_ptr + at), tl.load(values_ptr + at)
        if PACK == 2:
            scores = score_fp8_keys(q_even, q_odd, k)
        else:
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = capped(scores, SOFTCAP_SCALE)
        if (start % SPLIT == 0) & (start > begin):
            past_m, past_l, past_acc = end_split(
                past_m, past_l, past_acc, m, l_sum, acc, past_ptr, begin, start, SPLIT
            )
            m, l_sum, acc = empty(ROWS, DIM_BLOCK)
        m, l_sum, acc = accumulate(scores, v, m, l_sum, acc, scale)
    return past_m, past_l, past_acc, m, l_sum, acc
