"""Attention's two matmuls over a KV cache in FP8.

The cache is read as 16-bit words, each an even and an odd dimension, and each matmul is made in
two halves. Given bytes, Triton loads the values one at a time, and groups a sum's terms differently
in short and tall tiles. The halves are in float16, since bfloat16 is slow to convert to.

An accumulator therefore holds its even dimensions first. Queries and results are reordered in
registers: through a permuted index, Triton would move them two bytes at a time.
"""

import triton
import triton.language as tl

from batchspec_kernels.device import INTERPRETED
from batchspec_kernels.gemm.fp8 import halves

# This takes two words at once. It gathers the even bytes and the odd ones, then widens each pair.
_UNPACK = tl.constexpr("""{
    .reg .b32 sorted;
    .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even;
    cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@triton.jit
def unpack(words):
    if INTERPRETED:  # The interpreter runs no assembly.
        even = words.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odd = (words >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        even, odd = tl.inline_asm_elementwise(
            _UNPACK, "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    return even, odd


@triton.jit
def split_queries(q):
    return q.to(tl.float16).reshape(q.shape[0], q.shape[1] // 2, 2).split()


@triton.jit
def score_fp8_keys(q_even, q_odd, keys):
    even, odd = unpack(keys)
    return tl.dot(q_odd, tl.trans(odd), tl.dot(q_even, tl.trans(even)))


@triton.jit
def weigh_fp8_values(weights, values, acc):
    even, odd = unpack(values)
    first, second = halves(acc)
    weights = weights.to(tl.float16)
    both = tl.join(tl.dot(weights, even, first), tl.dot(weights, odd, second))
    return both.permute(0, 2, 1).reshape(acc.shape)


@triton.jit
def interleaved(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).reshape(x.shape)
