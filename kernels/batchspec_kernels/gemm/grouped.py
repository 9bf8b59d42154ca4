"""One matmul for all experts, whose weights are in the model's dtype or in FP8.

An expert's pairs are cut into bands of rows, and its outputs into panels of columns. A program's
task is one band of one panel. Neighbouring programs have the same panel, and so the same weights.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchspec_kernels.device import INTERPRETED, is_hopper, shared_memory
from batchspec_kernels.gemm.activation import Activation, act_and_mul_ref, gated
from batchspec_kernels.gemm.fp8 import GROUP, dequantized
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

_MATMUL_ROWS = tl.constexpr(64)  # Hopper's tensor cores take this many rows of the left operand.


@dataclass(frozen=True)
class ExpertTile:
    rows: int  # Only 16-bit weights may have fewer than 64.
    columns: int  # They include both the gate and the up projection.
    warps: int
    stages: int  # Each pipeline stage loads 128 bytes of every row and column.
    tma: bool = False  # Hopper's tensor memory accelerator loads the weights.


def tile_for(load: int, x: Tensor, grouped: bool) -> ExpertTile:
    """`grouped` says that FP8 weights have a scale for each group of inputs.

    Triton's interpreter takes Hopper's tiles, so that tests on a CPU cover them.
    """
    size = x.element_size()
    if (INTERPRETED or is_hopper(x.device)) and size == 2 and x.shape[1] % 8 == 0:
        if load <= 16:  # A short tile leaves shared memory for more stages of weights.
            return ExpertTile(32, 128, 4, 5, tma=True)
        if load <= 64:
            return ExpertTile(64, 128, 4, 3, tma=True)
        return ExpertTile(128, 256, 8, 4, tma=True)
    stages = 4 if shared_memory(x.device) >= 144 * 1024 else 3  # A stage takes up to 48 KiB.
    if load <= 64:
        return ExpertTile(64, 128, 4, stages)
    narrow = grouped or size == 4  # A wide tile's registers or shared memory would not suffice.
    return ExpertTile(128, 128 if narrow else 256, 8, stages)


@triton.jit
def find_task(
    counts_ptr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Returns this program's expert, and its number among that expert's tasks.

    The grid is fixed before the pairs are counted. A spare program gets an expert past the last.
    """
    each, task = tl.arange(0, EXPERTS_BLOCK), tl.program_id(0)
    counts = tl.load(counts_ptr + each, each < EXPERTS, 0)
    tasks = tl.cdiv(counts, ROWS) * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    before = tl.cumsum(tasks, 0) <= task
    return tl.sum(before.to(tl.int32)), task - tl.sum(tl.where(before, tasks, 0))


@triton.jit
def _add_matmul(acc, x, weights, scales_ptrs, exists, GROUPED: tl.constexpr):
    """`weights` is [depth, columns]. For a short `x`, the product and `acc` are transposed."""
    if x.shape[0] < _MATMUL_ROWS:
        acc = tl.dot(weights.T, x.T, acc)
    elif GROUPED:
        acc = tl.fma(tl.dot(x, weights), tl.load(scales_ptrs, exists, 0.0)[None, :], acc)
    elif x.dtype == tl.float32:
        acc = tl.dot(x, weights, acc, input_precision="ieee")
    else:
        acc = tl.dot(x, weights, acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _expert_matmul(
    x_ptr,
    x_scales_ptr,
    weights,  # This is a tensor descriptor with TMA, and otherwise a pointer.
    scales_ptr,
    bias_ptr,
    out_ptr,
    counts_ptr,
    pairs_ptr,
    tokens,
    SHARED: tl.constexpr,  # pairs that read one row of x
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HALVES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    expert, task = find_task(counts_ptr, EXPERTS, EXPERTS_BLOCK, OUTPUTS, ROWS, COLUMNS)
    if expert < EXPERTS:
        count = tl.load(counts_ptr + expert)
        bands = tl.cdiv(count, ROWS)
        row = task % bands * ROWS + tl.arange(0, ROWS)
        column, k = task // bands * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        live, exists = row < count, column < OUTPUTS
        pair = tl.load(pairs_ptr + expert * tokens + row, live, 0).to(tl.int64)
        line = expert * HALVES * OUTPUTS + column
        x_ptrs = x_ptr + (pair // SHARED * INPUTS)[:, None] + k[None, :]
        if TMA:  # A last panel runs on into other weights, whose sums are not stored.
            first_line = expert * HALVES * OUTPUTS + task // bands * COLUMNS
        else:
            w_ptrs = weights + (line.to(tl.int64) * INPUTS)[None, :] + k[:, None]
        s_ptrs = line
        if scales_ptr is not None:
            s_ptrs = scales_ptr + line
        if ROWS < _MATMUL_ROWS:
            acc = tl.zeros((COLUMNS, ROWS), tl.float32)
        else:
            acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = acc
        for start in range(0, INPUTS, DEPTH):
            more = start + k < INPUTS
            x = tl.load(x_ptrs + start, live[:, None] & more[None, :], 0.0)
            inside = more[:, None] & exists[None, :]
            group_ptrs = s_ptrs + start // DEPTH * (EXPERTS * HALVES * OUTPUTS)
            w = weights.load([first_line, start]).T if TMA else tl.load(w_ptrs + start, inside, 0.0)
            acc = _add_matmul(acc, x, w, group_ptrs, exists, GROUPED)
            if HALVES == 2:
                if TMA:
                    w = weights.load([first_line + OUTPUTS, start]).T
                else:
                    w = tl.load(w_ptrs + OUTPUTS * INPUTS + start, inside, 0.0)
                up = _add_matmul(up, x, w, group_ptrs + OUTPUTS, exists, GROUPED)
        if ROWS < _MATMUL_ROWS:
            acc, up = acc.T, up.T
        if scales_ptr is not None:
            if not GROUPED:
                acc *= tl.load(s_ptrs, exists, 0.0)[None, :]
                if HALVES == 2:
                    up *= tl.load(s_ptrs + OUTPUTS, exists, 0.0)[None, :]
            x_scales = tl.load(x_scales_ptr + pair // SHARED, live, 0.0)[:, None]
            acc, up = acc * x_scales, up * x_scales
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + line, exists, 0.0)[None, :]
            if HALVES == 2:
                up += tl.load(bias_ptr + line + OUTPUTS, exists, 0.0)[None, :]
        out = acc.to(out_ptr.dtype.element_ty)
        if HALVES == 2:
            out = gated(out, up.to(out.dtype), ACTIVATION)
        at = (pair * OUTPUTS)[:, None] + column[None, :]
        tl.store(out_ptr + at, out, live[:, None] & exists[None, :])


def expert_matmul(
    x: Tensor,  # [tokens or pairs, inputs]
    x_scales: Tensor | None,  # this and `scales` are for FP8, as in `scaled_matmul`
    weights: Tensor,  # [experts * outputs, inputs]; with an activation, each has a gate and an up
    scales: Tensor | None,
    out: Tensor,  # [pairs, outputs], written for the listed pairs
    routes: Routes,
    load: int,  # one of `moe.LOADS`
    activation: Activation | None = None,
    bias: Tensor | None = None,  # one for each row of `weights`
) -> None:
    (pairs, outputs), (experts, tokens) = out.shape, routes.pairs.shape
    halves, grouped = 2 if activation else 1, scales is not None and len(scales) > 1
    tile = tile_for(load, x, grouped)
    columns, depth = tile.columns // halves, GROUP // x.element_size()
    bands = min(pairs, pairs // tile.rows + experts)  # at most
    _expert_matmul[(bands * triton.cdiv(outputs, columns),)](
        x,
        x_scales,
        TensorDescriptor.from_tensor(weights, [columns, depth]) if tile.tma else weights,
        scales,
        bias,
        out,
        routes.counts,
        routes.pairs,
        tokens,
        pairs // len(x),
        experts,
        triton.next_power_of_2(experts),
        outputs,
        x.shape[1],
        halves,
        activation,
        grouped,
        tile.rows,
        columns,
        depth,
        tile.tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **pdl_kwargs(x.device),
    )


def expert_matmul_ref(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    out: Tensor,
    routes: Routes,
    load: int,
    activation: Activation | None = None,
    bias: Tensor | None = None,
) -> None:
    lines = len(weights) // len(routes.counts)
    if x_scales is not None:
        x = x.float() * x_scales[:, None]
    for expert in routes.counts.nonzero()[:, 0].tolist():
        own = slice(expert * lines, (expert + 1) * lines)
        weight = weights[own] if scales is None else dequantized(weights[own], scales[:, own])
        pairs = routes.pairs[expert, : routes.counts[expert]].long()
        product = x[pairs // (len(out) // len(x))] @ weight.T
        product = (product if bias is None else product + bias[own]).to(out.dtype)
        out[pairs] = act_and_mul_ref(product, activation) if activation else product
