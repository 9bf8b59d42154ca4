"""The grouped matmul of experts with 4-bit weights. Its tasks are those of `grouped.py`."""

import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.grouped import find_task
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.packed import Packed
from batchspec_kernels.gemm.w4a16 import (
    Tile,
    launch_options,
    store_tile,
    tile_sums,
    w4a16_matmul_ref,
)
from batchspec_kernels.pdl import pdl_wait

# By the load of `moe.LOADS`. At a light load, nearly every expert's pairs fit one tile.
EXPERT_TILES = {
    8: Tile(16, 128, 128, 4, 4),
    16: Tile(32, 128, 64, 4, 4),
    32: Tile(64, 128, 64, 4, 4),
    64: Tile(64, 128, 64, 4, 4),
    128: Tile(128, 128, 64, 8, 4),
}
# With 4-bit weights, arithmetic takes longer than reading, so a tile's empty rows cost time. A band
# that fills no more than half of its tile therefore runs in a shorter one, within these limits.
_FEWEST_ROWS, _MOST_HEIGHTS = 16, 3


@triton.jit(do_not_specialize=["tokens"])
def _w4a16_expert_matmul(
    x_ptr,
    words_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    counts_ptr,
    pairs_ptr,
    tokens,
    code_bits,
    scales_stride: tl.constexpr,
    SHARED: tl.constexpr,  # pairs that read one row of x
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of one expert's weight
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHTS: tl.constexpr,  # A band has one of this many heights: ROWS, half of that, and so on.
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    expert, task = find_task(counts_ptr, EXPERTS, EXPERTS_BLOCK, OUTPUTS, ROWS, COLUMNS)
    if expert < EXPERTS:
        count = tl.load(counts_ptr + expert)
        bands = tl.cdiv(count, ROWS)
        first_row, panel = task % bands * ROWS, task // bands
        if bias_ptr is not None:
            bias_ptr += expert * OUTPUTS
        halvings = 0
        for times in tl.static_range(1, HEIGHTS):
            halvings += (count - first_row <= ROWS >> times).to(tl.int32)
        for times in tl.static_range(HEIGHTS):
            if halvings == times:
                row = (first_row + tl.arange(0, ROWS >> times))[:, None]
                live = row < count
                pair = tl.load(pairs_ptr + expert * tokens + row, live, 0).to(tl.int64)
                acc = tile_sums(
                    x_ptr + pair // SHARED * INPUTS,
                    live,
                    words_ptr,
                    scales_ptr,
                    expert * (OUTPUTS // 16) + panel * (COLUMNS // 16),
                    (expert + 1) * (OUTPUTS // 16) - 1,
                    0,
                    INPUTS,
                    INPUTS,
                    scales_stride,
                    code_bits,
                    KIND,
                    GROUP,
                    RAGGED,
                    ROWS >> times,
                    COLUMNS,
                    DEPTH,
                    False,
                )
                row_ptrs = out_ptr + pair * (OUTPUTS if ACTIVATION is None else OUTPUTS // 2)
                store_tile(acc, row_ptrs, live, bias_ptr, panel * COLUMNS, OUTPUTS, ACTIVATION)


def w4a16_expert_matmul(
    x: Tensor,  # [tokens or pairs, inputs]
    weight: Packed,  # each expert's outputs in turn
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,  # [pairs, outputs], written for the listed pairs
    routes: Routes,
    tile: Tile,
) -> None:
    pairs, (experts, tokens) = len(out), routes.pairs.shape
    outputs, bands = weight.outputs // experts, min(pairs, pairs // tile.rows + experts)  # at most
    _w4a16_expert_matmul[(bands * triton.cdiv(outputs, tile.columns),)](
        x,
        weight.words,
        weight.kernel_scales(),
        bias,
        out,
        routes.counts,
        routes.pairs,
        tokens,
        SHARED=pairs // len(x),
        EXPERTS=experts,
        EXPERTS_BLOCK=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=weight.inputs,
        ACTIVATION=activation,
        HEIGHTS=min(_MOST_HEIGHTS, (tile.rows // _FEWEST_ROWS).bit_length()),
        **launch_options(x, weight, tile),
    )


def w4a16_expert_matmul_ref(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,
    routes: Routes,
    tile: Tile,
) -> None:
    outputs = weight.outputs // len(routes.counts)
    for expert in routes.counts.nonzero()[:, 0].tolist():
        start, stop = expert * outputs, (expert + 1) * outputs
        pairs = routes.pairs[expert, : routes.counts[expert]].long()
        own = (weight.rows(start, stop), None if bias is None else bias[start:stop])
        out[pairs] = w4a16_matmul_ref(x[pairs // (len(out) // len(x))], *own, activation, 1, tile)
