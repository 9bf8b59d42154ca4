"""Matmuls of 4-bit weights and 16-bit activations (W4A16).

A weight is widened in registers to the value that its library would give, and the products are
summed in the order of the inputs. The tokens are the tensor cores' narrow side, so a tile of 16
wastes nothing.

A weight with few outputs cannot keep the GPU busy at few rows, so its inputs are cut into splits.
The cuts depend only on the weight's shape, and the splits' sums are added in order, whether they
ran side by side (split-K) or in one program. So a row's bits do not depend on the batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchspec_kernels.device import INTERPRETED, is_hopper, shared_memory
from batchspec_kernels.gemm.activation import Activation, act_and_mul_ref, gated
from batchspec_kernels.gemm.packed import MXFP4_CORRECTION, Packed, code_bits, widen, widened
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_DEEPEST = 256  # A split is a whole number of steps of any tile.
_SUMMED = 512  # values handled at once


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int  # inputs in one step
    warps: int
    stages: int
    split_k: bool = False  # Each split has its own program.
    tma: bool = False  # Hopper's tensor memory accelerator loads the activations.

    def suits(self, x: Tensor) -> bool:
        """Returns whether the tile can run on these activations' device, in their dtype."""
        stage = self.depth * (2 * self.rows + self.columns * 5 // 8)  # bytes, scales included
        fits = self.stages * stage <= shared_memory(x.device)
        return fits and x.element_size() == 2 and (is_hopper(x.device) or not self.tma)


# It fits every GPU, and is the only tile for fp32, which runs without tensor cores.
REFERENCE_TILE = Tile(32, 64, 64, 4, 3)
# Where two programs fit an SM, one widens its weights while the other multiplies.
TILES = (
    Tile(32, 64, 256, 4, 3, split_k=True),
    Tile(32, 64, 256, 4, 5, split_k=True, tma=True),
    Tile(32, 64, 128, 4, 6, split_k=True, tma=True),
    Tile(64, 64, 128, 4, 4, split_k=True),
    Tile(32, 128, 256, 8, 4, split_k=True, tma=True),
    Tile(128, 128, 64, 8, 4, split_k=True, tma=True),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 64, 64, 4, 4, tma=True),
    Tile(128, 128, 128, 8, 3, tma=True),
    Tile(256, 64, 64, 4, 3, tma=True),
)


def splits_for(outputs: int, inputs: int) -> int:
    """Returns how many splits an ungated weight has. Changing this changes the bits."""
    most = min(16384 // outputs, inputs // 2048)
    return next((n for n in range(most, 1, -1) if inputs % (n * _DEEPEST) == 0), 1)


@triton.jit
def _wait_for_matmul(acc):
    """Makes a step wait for its own matmul, by using the result in an instruction that is empty.

    On Hopper, Triton would let the matmul run on into the next step. That step widens its weights
    into the registers which the matmul is still reading, and the results are then wrong at random.
    """
    if INTERPRETED:
        return acc
    else:
        return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)


@triton.jit
def tile_sums(
    x,  # a descriptor, or pointers [ROWS, 1] to the rows
    rows,  # with a descriptor the first row, and otherwise the mask [ROWS, 1] of those that exist
    words_ptr,
    scales_ptr,
    first,  # of the tile's fragments along the outputs
    last,  # It stands in for any after it.
    begin,
    end,
    inputs,
    scales_stride,
    code_bits,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RAGGED: tl.constexpr,  # The last step may pass the end.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
):
    """Returns the fp32 sums [COLUMNS, ROWS] over a range of inputs, in `widen`'s order."""
    dtype: tl.constexpr = x.dtype if TMA else x.dtype.element_ty
    # A row of the scales has WIDTH elements for each SPAN inputs.
    SPAN: tl.constexpr = 64 if KIND == "mxfp4" else GROUP
    WIDTH: tl.constexpr = (
        8 if KIND == "mxfp4" else dtype.primitive_bitwidth // (2 if KIND == "symmetric" else 1)
    )
    N: tl.constexpr = COLUMNS // 16
    k = tl.arange(0, DEPTH)[None, :]
    # In this shape, Triton deals the words to the threads that the tensor cores need them in.
    # Without the first dimension it could have the activations' shape, and would get their layout.
    piece = tl.arange(0, DEPTH // 64 * N)[None, :, None]
    word = piece // N * 128 + tl.arange(0, 128)[None, None, :]
    scale = tl.arange(0, (DEPTH + SPAN - 1) // SPAN * WIDTH)[None, :]
    words_ptrs = words_ptr + tl.minimum(first + piece % N, last).to(tl.int64) * (2 * inputs) + word
    fragment = tl.minimum(first + tl.arange(0, N)[:, None], last)
    scales_ptrs = scales_ptr + fragment.to(tl.int64) * scales_stride + scale
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(begin // DEPTH, tl.cdiv(end, DEPTH)):
        start = step * DEPTH
        first_scale = start // SPAN * WIDTH
        if RAGGED:
            words = tl.load(words_ptrs + 2 * start, word < 2 * (inputs - start), 0)
            scales = tl.load(scales_ptrs + first_scale, scale < scales_stride - first_scale, 0)
        else:
            words, scales = tl.load(words_ptrs + 2 * start), tl.load(scales_ptrs + first_scale)
        if TMA:
            tokens = x.load([rows, start])
        else:
            tokens = tl.load(x + k + start, rows & (k < inputs - start) if RAGGED else rows, 0.0)
        weights = widen(words, scales, code_bits, dtype, KIND)
        if dtype == tl.float32:
            acc = tl.dot(weights, tokens.T, acc, input_precision="ieee")
        else:
            acc = _wait_for_matmul(tl.dot(weights, tokens.T, acc))
    if KIND == "mxfp4" and dtype == tl.bfloat16:
        acc *= MXFP4_CORRECTION
    return acc


@triton.jit
def store_tile(acc, row_ptrs, live, bias_ptr, first, outputs, ACTIVATION: tl.constexpr):
    """Writes `tile_sums`'s sums, for the weight's outputs from `first` on, to rows [ROWS, 1]."""
    COLUMNS: tl.constexpr = acc.shape[0]
    ROWS: tl.constexpr = acc.shape[1]
    acc = acc.reshape(COLUMNS // 16, 2, 8, ROWS).permute(3, 0, 2, 1).reshape(ROWS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + column, column < outputs, 0.0)
    out = acc.to(row_ptrs.dtype.element_ty)
    if ACTIVATION is None:
        tl.store(row_ptrs + column, out, live & (column < outputs))
    else:
        gate, up = out.reshape(ROWS, COLUMNS // 2, 2).split()
        half = tl.multiple_of(first // 2, 8) + tl.arange(0, COLUMNS // 2)[None, :]
        inside = half < outputs // 16 * 8
        tl.store(row_ptrs + half, gated(gate, up, ACTIVATION), live & inside)


@triton.jit(do_not_specialize=["rows"])
def _w4a16_matmul(
    x,
    words_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,  # [the grid's second size, rows, outputs]
    rows,
    outputs,
    inputs,
    split_inputs,
    own_splits,  # that one program adds up, or None for just one
    scales_stride,
    code_bits,
    ACTIVATION: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    bands = tl.cdiv(rows, ROWS)  # Neighbouring programs read the same weights.
    first_row, panel = tl.program_id(0) % bands * ROWS, tl.program_id(0) // bands
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    if TMA:
        tokens, which = x, first_row
    else:
        tokens, which = x + row * inputs, row < rows
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for split in range(1 if own_splits is None else own_splits):
        begin = (tl.program_id(1) + split) * split_inputs
        part = tile_sums(
            tokens,
            which,
            words_ptr,
            scales_ptr,
            panel * (COLUMNS // 16),
            outputs // 16 - 1,
            begin,
            begin + split_inputs,
            inputs,
            scales_stride,
            code_bits,
            KIND,
            GROUP,
            RAGGED,
            ROWS,
            COLUMNS,
            DEPTH,
            TMA,
        )
        total = part if own_splits is None else total + part
    width = outputs if ACTIVATION is None else outputs // 16 * 8
    row_ptrs = out_ptr + (tl.program_id(1) * rows + row) * width
    store_tile(total, row_ptrs, row < rows, bias_ptr, panel * COLUMNS, outputs, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def _sum_splits(
    parts_ptr,
    bias_ptr,
    out_ptr,
    rows,
    outputs,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts_ptr + (split * rows + row) * outputs + column, column < outputs, 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, column < outputs, 0.0)
    tl.store(out_ptr + row * outputs + column, total.to(out_ptr.dtype.element_ty), column < outputs)


def launch_options(x: Tensor, weight: Packed, tile: Tile) -> dict[str, Any]:
    return {
        "scales_stride": weight.kernel_scales().stride(0),
        "code_bits": code_bits(weight, x.dtype),
        "KIND": weight.kind,
        "GROUP": weight.group,
        "RAGGED": weight.inputs % tile.depth != 0,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **pdl_kwargs(x.device),
    }


def w4a16_matmul(
    x: Tensor,  # [rows, inputs]
    weight: Packed,
    bias: Tensor | None,  # in the order of the weight's outputs
    activation: Activation | None,  # With one, the outputs alternate between gate and up.
    splits: int,
    tile: Tile,
) -> Tensor:
    assert splits == 1 or (activation is None and weight.inputs % (splits * tile.depth) == 0)
    rows, outputs, split_k = len(x), weight.outputs, tile.split_k and splits > 1
    out = x.new_empty(rows, outputs // (2 if activation else 1))
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if split_k else out
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns)
    _w4a16_matmul[(tiles, splits if split_k else 1)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if tile.tma else x,
        weight.words,
        weight.kernel_scales(),
        None if split_k else bias,
        parts,
        rows,
        outputs,
        weight.inputs,
        weight.inputs // splits,
        None if split_k or splits == 1 else splits,
        ACTIVATION=activation,
        TMA=tile.tma,
        **launch_options(x, weight, tile),
    )
    if split_k:
        _sum_splits[(rows, triton.cdiv(outputs, _SUMMED))](
            parts, bias, out, rows, outputs, splits, _SUMMED, **pdl_kwargs(x.device)
        )
    return out


def w4a16_matmul_ref(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    activation: Activation | None,
    splits: int,
    tile: Tile,
) -> Tensor:
    out = torch.nn.functional.linear(x, widened(weight, x.dtype), bias)
    return act_and_mul_ref(gate_then_up(out), activation) if activation else out


def gate_then_up(alternating: Tensor) -> Tensor:
    return torch.cat([alternating[:, ::2], alternating[:, 1::2]], 1)
