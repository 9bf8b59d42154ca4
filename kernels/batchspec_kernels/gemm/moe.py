"""A mixture of experts: routing, one grouped product for all experts, and the weighted sum.

A token and one of its choices make a pair, numbered token * active + choice. An expert's pairs are
listed in no fixed order. That changes no bit, since a row of a tile depends on no other row, and a
token's results are summed in the order of its choices.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.gemm.activation import gated, silu_mul_ref
from batchspec_kernels.gemm.fp8 import GROUP, dequantized
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

HEIGHTS = (64, 128)  # pairs in a tile
_SUMMED = 1024  # values handled at once


@dataclass(frozen=True)
class Routes:
    shares: Tensor  # [tokens, active] fp32; 0 for a token that is left out
    counts: Tensor  # [experts] int32
    pairs: Tensor  # [experts, tokens] int32, valid up to each count


@triton.jit(do_not_specialize=["tokens"])
def _route_tokens(
    logits_ptr,
    wanted_ptr,
    shares_ptr,
    counts_ptr,
    pairs_ptr,
    tokens,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    x = x.to(tl.float32)
    # Even logits that overflowed must give distinct experts. Their shares are NaN.
    left = tl.where(x > -3e38, x, -3e38)
    left = tl.where(expert < EXPERTS, left, float("-inf"))
    choice = tl.full((BLOCK,), ACTIVE, tl.int32)
    for rank in range(ACTIVE):
        best = expert == tl.min(tl.where(left == tl.max(left), expert, BLOCK))
        choice, left = tl.where(best, rank, choice), tl.where(best, float("-inf"), left)
    chosen, mass = choice < ACTIVE, tl.exp(x - tl.max(x))
    total = tl.sum(mass)
    if RENORMALISE:
        total = tl.where(total == total, tl.sum(tl.where(chosen, mass, 0.0)), total)
    share, listed = mass / total, chosen
    if wanted_ptr is not None:
        wanted = tl.load(wanted_ptr + token) != 0
        share, listed = tl.where(wanted, share, 0.0), chosen & wanted
    tl.store(shares_ptr + token * ACTIVE + choice, share, chosen)
    place = tl.atomic_add(counts_ptr + expert, 1, listed, sem="relaxed")
    tl.store(pairs_ptr + expert * tokens + place, token * ACTIVE + choice, listed)


def route_tokens(
    logits: Tensor,  # [tokens, experts]; of equals, the first expert is chosen
    wanted: Tensor | None,  # [tokens] bool
    active: int,
    renormalise: bool,  # whether a token's shares sum to 1
) -> Routes:
    tokens, experts = logits.shape
    routes = Routes(
        shares=logits.new_empty(tokens, active, dtype=torch.float32),
        counts=logits.new_zeros(experts, dtype=torch.int32),
        pairs=logits.new_empty(experts, tokens, dtype=torch.int32),
    )
    _route_tokens[(tokens,)](
        *(logits, wanted, routes.shares, routes.counts, routes.pairs, tokens),
        *(experts, triton.next_power_of_2(experts), active, renormalise),
        num_warps=1,
        **pdl_kwargs(logits.device),
    )
    return routes


def route_tokens_ref(
    logits: Tensor, wanted: Tensor | None, active: int, renormalise: bool
) -> Routes:
    tokens, experts = logits.shape
    chosen = logits.float().sort(dim=1, descending=True, stable=True).indices[:, :active]
    shares = logits.float().softmax(1).gather(1, chosen)
    if renormalise:
        shares /= shares.sum(1, keepdim=True)
    if wanted is not None:
        shares, chosen = shares.where(wanted[:, None], 0), chosen.where(wanted[:, None], -1)
    counts = logits.new_zeros(experts, dtype=torch.int32)
    pairs = counts.new_zeros(experts, tokens)
    for expert in chosen[chosen >= 0].unique().tolist():
        own = (chosen.flatten() == expert).nonzero()[:, 0]
        counts[expert], pairs[expert, : len(own)] = len(own), own
    return Routes(shares, counts, pairs)


@triton.jit
def _add_product(total, x, weights_ptrs, inside, scales_ptrs, exists, GROUPED: tl.constexpr):
    weights = tl.load(weights_ptrs, inside, 0.0)
    if GROUPED:
        total = tl.fma(tl.dot(x, weights), tl.load(scales_ptrs, exists, 0.0)[None, :], total)
    elif x.dtype == tl.float32:
        total = tl.dot(x, weights, total, input_precision="ieee")
    else:
        total = tl.dot(x, weights, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _expert_matmul(
    x_ptr,
    x_scales_ptr,
    weights_ptr,
    scales_ptr,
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
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    each, task = tl.arange(0, EXPERTS_BLOCK), tl.program_id(0)
    counts = tl.load(counts_ptr + each, each < EXPERTS, 0)
    tasks = tl.cdiv(counts, ROWS) * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    before = tl.cumsum(tasks, 0) <= task
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        task -= tl.sum(tl.where(before, tasks, 0))
        count = tl.load(counts_ptr + expert)
        bands = tl.cdiv(count, ROWS)  # neighbouring programs read the same weights
        row = task % bands * ROWS + tl.arange(0, ROWS)
        column, k = task // bands * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        live, exists = row < count, column < OUTPUTS
        pair = tl.load(pairs_ptr + expert * tokens + row, live, 0).to(tl.int64)
        line = expert * HALVES * OUTPUTS + column
        x_ptrs = x_ptr + (pair // SHARED * INPUTS)[:, None] + k[None, :]
        w_ptrs = weights_ptr + (line.to(tl.int64) * INPUTS)[None, :] + k[:, None]
        s_ptrs = line
        if scales_ptr is not None:
            s_ptrs = scales_ptr + line
        total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            more = start + k < INPUTS
            x = tl.load(x_ptrs + start, live[:, None] & more[None, :], 0.0)
            inside = more[:, None] & exists[None, :]
            group_ptrs = s_ptrs + start // DEPTH * (EXPERTS * HALVES * OUTPUTS)
            total = _add_product(total, x, w_ptrs + start, inside, group_ptrs, exists, GROUPED)
            if HALVES == 2:
                up_ptrs = w_ptrs + OUTPUTS * INPUTS + start
                up = _add_product(up, x, up_ptrs, inside, group_ptrs + OUTPUTS, exists, GROUPED)
        if scales_ptr is not None:
            if not GROUPED:
                total *= tl.load(s_ptrs, exists, 0.0)[None, :]
                if HALVES == 2:
                    up *= tl.load(s_ptrs + OUTPUTS, exists, 0.0)[None, :]
            x_scales = tl.load(x_scales_ptr + pair // SHARED, live, 0.0)[:, None]
            total, up = total * x_scales, up * x_scales
        out = total.to(out_ptr.dtype.element_ty)
        if HALVES == 2:
            out = gated(out, up.to(out.dtype))
        at = (pair * OUTPUTS)[:, None] + column[None, :]
        tl.store(out_ptr + at, out, live[:, None] & exists[None, :])


def expert_matmul(
    x: Tensor,  # [tokens or pairs, inputs]
    x_scales: Tensor | None,  # this and `scales` are for FP8, as in `scaled_matmul`
    weights: Tensor,  # [experts * outputs, inputs]; or with a gate, then an up, for each expert
    scales: Tensor | None,
    out: Tensor,  # [pairs, outputs], written for the listed pairs. With gates: silu(gate) * up.
    routes: Routes,
    height: int,
) -> None:
    (pairs, outputs), (experts, tokens) = out.shape, routes.pairs.shape
    halves, grouped = len(weights) // (experts * outputs), scales is not None and len(scales) > 1
    narrow = height == HEIGHTS[0] or grouped or x.element_size() == 4  # for registers or memory
    columns = (128 if narrow else 256) // halves
    bands = min(pairs, pairs // height + experts)  # at most
    _expert_matmul[(bands * triton.cdiv(outputs, columns),)](
        *(x, x_scales, weights, scales, out, routes.counts, routes.pairs, tokens),
        *(pairs // len(x), experts, triton.next_power_of_2(experts), outputs, x.shape[1]),
        *(halves, grouped, height, columns, GROUP // x.element_size()),
        num_warps=height // 16,
        num_stages=4,
        **pdl_kwargs(x.device),
    )


def expert_matmul_ref(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    out: Tensor,
    routes: Routes,
    height: int,
) -> None:
    lines = len(weights) // len(routes.counts)
    if x_scales is not None:
        x = x.float() * x_scales[:, None]
    for expert in routes.counts.nonzero()[:, 0].tolist():
        own = slice(expert * lines, (expert + 1) * lines)
        weight = weights[own] if scales is None else dequantized(weights[own], scales[:, own])
        pairs = routes.pairs[expert, : routes.counts[expert]].long()
        product = (x[pairs // (len(out) // len(x))] @ weight.T).to(out.dtype)
        out[pairs] = product if lines == out.shape[1] else silu_mul_ref(product)


@triton.jit
def _sum_experts(
    results_ptr,
    shares_ptr,
    out_ptr,
    ACTIVE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        share = tl.load(shares_ptr + pair)
        written = tl.where(share == 0, 0, SIZE)
        result = tl.load(results_ptr + pair * SIZE + lane, lane < written, 0.0)
        total += share * result.to(tl.float32)
    tl.store(out_ptr + token * SIZE + lane, total.to(out_ptr.dtype.element_ty), lane < SIZE)


def sum_experts(results: Tensor, shares: Tensor) -> Tensor:
    """[tokens, size] from [pairs, size]."""
    (tokens, active), size = shares.shape, results.shape[1]
    out = results.new_empty(tokens, size)
    _sum_experts[(tokens, triton.cdiv(size, _SUMMED))](
        results, shares, out, active, size, _SUMMED, **pdl_kwargs(out.device)
    )
    return out


def sum_experts_ref(results: Tensor, shares: Tensor) -> Tensor:
    weighted = results.view(*shares.shape, -1) * shares[:, :, None]
    return weighted.where(shares[:, :, None] != 0, 0).sum(1).to(results.dtype)
