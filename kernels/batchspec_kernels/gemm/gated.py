"""An MLP's first matmul fused with its gate, so that the two halves never reach memory.

It is written for Hopper's tensor memory accelerator. It rounds where the separate kernels round.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchspec_kernels.device import is_hopper, num_sms
from batchspec_kernels.gemm.activation import Activation, act_and_mul_ref, gated
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_ROWS, _COLUMNS, _DEPTH = 128, 128, 64  # a tile of the output, and its step along the inputs


@triton.jit(do_not_specialize=["rows", "outputs", "inputs"])
def _gated_matmul(
    x,
    weight,
    out,
    rows,
    outputs,
    inputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    bands = tl.cdiv(rows, ROWS)
    tiles = bands * tl.cdiv(outputs, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile % bands * ROWS, tile // bands * COLUMNS
        acc = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, inputs, DEPTH):
            both = weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            acc = tl.dot(x.load([row, start]), both.T, acc)
        gate, up = acc.to(out.dtype).reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out.store([row, column], gated(gate, up, ACTIVATION))


def can_fuse(weight: Tensor) -> bool:
    aligned = len(weight) % 16 == 0 and weight.shape[1] % 8 == 0  # rows of whole 16 bytes
    return is_hopper(weight.device) and weight.element_size() == 2 and aligned


def gated_matmul(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    """Returns activation(x @ gate.T) * (x @ up.T). `weight` holds the rows of gate, then up."""
    rows, outputs, inputs = len(x), len(weight) // 2, weight.shape[1]
    out = x.new_empty(rows, outputs)
    tiles = triton.cdiv(rows, _ROWS) * triton.cdiv(outputs, _COLUMNS)
    _gated_matmul[(min(tiles, num_sms(x.device)),)](
        TensorDescriptor.from_tensor(x, [_ROWS, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _COLUMNS, _DEPTH]),
        TensorDescriptor.from_tensor(out, [_ROWS, _COLUMNS]),
        rows,
        outputs,
        inputs,
        _ROWS,
        _COLUMNS,
        _DEPTH,
        activation,
        num_warps=8,
        num_stages=4,
        **pdl_kwargs(x.device),
    )
    return out


def gated_matmul_ref(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    return act_and_mul_ref(x @ weight.T, activation)
