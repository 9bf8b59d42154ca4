"""Matmuls in FP8 (E4M3), for Hopper. Inputs have a scale for each row, so no row affects another.

A weight has a scale for each output, and either for all its inputs or for each `GROUP` of them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchspec_kernels.device import num_sms
from batchspec_kernels.gemm.activation import Activation, act_and_mul_ref, gated
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

FP8, LARGEST, GROUP = torch.float8_e4m3fn, 448.0, 128
Quantized = tuple[Tensor, Tensor]  # values [rows, size], and their scales [rows]
_LARGEST, _LEAST_PEAK = tl.constexpr(LARGEST), tl.constexpr(1e-12)


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    stages: int
    resident: int  # programs whose shared memory fits one SM


# The largest tile comes first. All are tall enough for one kind of tensor core instruction.
TILES = (
    Tile(128, 256, 4, 1),
    Tile(128, 128, 6, 1),
    Tile(128, 128, 3, 2),
    Tile(128, 64, 8, 1),
    Tile(64, 128, 4, 2),
    Tile(64, 64, 12, 1),
    Tile(64, 64, 6, 2),
    Tile(64, 32, 8, 2),
)


@triton.jit
def store_quantized(x, out_ptrs, inside, scale_ptr):
    """Quantizes and stores one row, which must be zero where it is not `inside`."""
    wide = x.to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(wide)), _LEAST_PEAK)
    tl.store(scale_ptr, peak / _LARGEST)
    tl.store(out_ptrs, (wide * (_LARGEST / peak)).to(tl.float8e4nv), inside)


@triton.jit
def _quantize_rows(
    x_ptr,
    out_ptr,
    scales_ptr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if ACTIVATION is not None:
        gate_ptr = x_ptr + row * 2 * SIZE + lane
        x = gated(
            tl.load(gate_ptr, lane < SIZE, 0.0),
            tl.load(gate_ptr + SIZE, lane < SIZE, 0.0),
            ACTIVATION,
        )
    else:
        x = tl.load(x_ptr + row * SIZE + lane, lane < SIZE, 0.0)
    store_quantized(x, out_ptr + row * SIZE + lane, lane < SIZE, scales_ptr + row)


def quantize_rows(x: Tensor, activation: Activation | None = None) -> Quantized:
    """With an activation, `x` holds a gate and an up, and `act_and_mul` of them is quantized."""
    rows, size = len(x), x.shape[1] // (2 if activation else 1)
    out, scales = x.new_empty(rows, size, dtype=FP8), x.new_empty(rows, dtype=torch.float32)
    block = triton.next_power_of_2(size)
    warps = min(16, max(1, block // 1024))
    _quantize_rows[(rows,)](
        x, out, scales, size, block, activation, num_warps=warps, **pdl_kwargs(x.device)
    )
    return out, scales


def quantize_rows_ref(x: Tensor, activation: Activation | None = None) -> Quantized:
    wide = (act_and_mul_ref(x, activation) if activation else x).float()
    peaks = wide.abs().amax(1).clamp(min=_LEAST_PEAK.value)
    return (wide * (LARGEST / peaks)[:, None]).to(FP8), peaks / LARGEST


@triton.jit
def halves(x):
    """Returns a tile's left and right columns."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _store_scaled(out, acc, x_scales, scales_ptr, row, column, outputs, GROUPED: tl.constexpr):
    if not GROUPED:
        each = column + tl.arange(0, acc.shape[1])
        acc *= tl.load(scales_ptr + each, each < outputs, 0.0)[None, :]
    out.store([row, column], (acc * x_scales[:, None]).to(out.dtype))


@triton.jit(do_not_specialize=["rows", "inputs"])
def _scaled_matmul(
    x,
    weight,
    out,
    x_scales_ptr,
    scales_ptr,
    rows,
    outputs,
    inputs,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    bands = tl.cdiv(rows, ROWS)
    tiles = bands * tl.cdiv(outputs, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile % bands * ROWS, tile // bands * COLUMNS
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for group in range(tl.cdiv(inputs, DEPTH)):
            a, b = x.load([row, group * DEPTH]), weight.load([column, group * DEPTH])
            if GROUPED:
                each = column + tl.arange(0, COLUMNS)
                scales = tl.load(scales_ptr + group * outputs + each, each < outputs, 0.0)
                acc = tl.fma(tl.dot(a, b.T), scales[None, :], acc)
            else:
                acc = tl.dot(a, b.T, acc)
        own = row + tl.arange(0, ROWS)
        x_scales = tl.load(x_scales_ptr + own, own < rows, 0.0)
        # Shared memory has no room for a whole tile beside the next one's inputs.
        left, right = halves(acc)
        _store_scaled(out, left, x_scales, scales_ptr, row, column, outputs, GROUPED)
        _store_scaled(
            out, right, x_scales, scales_ptr, row, column + COLUMNS // 2, outputs, GROUPED
        )


def scaled_matmul(
    x: Tensor,  # [rows, inputs], with a multiple of 16 inputs
    x_scales: Tensor,
    weight: Tensor,  # [outputs, inputs], with a multiple of 8 outputs
    scales: Tensor,  # [1 or groups, outputs] fp32
    out: Tensor,  # [rows, outputs]
    tile: Tile,
) -> None:
    rows, (outputs, inputs) = len(x), weight.shape
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns)
    _scaled_matmul[(min(tiles, tile.resident * num_sms(x.device)),)](
        TensorDescriptor.from_tensor(x, [tile.rows, GROUP]),
        TensorDescriptor.from_tensor(weight, [tile.columns, GROUP]),
        TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 2]),
        x_scales,
        scales,
        rows,
        outputs,
        inputs,
        len(scales) > 1,
        tile.rows,
        tile.columns,
        GROUP,
        num_warps=tile.rows // 16,
        num_stages=tile.stages,
        **pdl_kwargs(x.device),
    )


def scaled_matmul_ref(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, out: Tensor, tile: Tile
) -> None:
    out.copy_((x.float() * x_scales[:, None]) @ dequantized(weight, scales).T)


def dequantized(weight: Tensor, scales: Tensor) -> Tensor:
    if len(scales) > 1:
        scales = scales.repeat_interleave(GROUP, 0)[: weight.shape[1]]
    return weight.float() * scales.T
