"""MoE kernels: routing, one grouped matmul for all experts, and the weighted sum.

A token and one of its choices make a pair, numbered token * top_k + choice. An expert's pairs are
listed in no fixed order. That changes no bit, since a row of a tile depends on no other row, and a
token's results are summed in the order of its choices.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.device import shared_memory
from batchspec_kernels.gemm.activation import Activation, act_and_mul_ref, gated
from batchspec_kernels.gemm.fp8 import GROUP, dequantized
from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

HEIGHTS = (64, 128)  # pairs in a tile
LOADS = (
    8,
    16,
    32,
    64,
    128,
)  # A step's mean of pairs for each expert is rounded up to one of these.
_SUMMED = 1024  # values handled at once


@dataclass(frozen=True)
class Routes:
    topk_weights: Tensor  # [tokens, top_k] fp32; 0 for a token that is left out
    counts: Tensor  # [experts] int32
    pairs: Tensor  # [experts, tokens] int32, valid up to each count


@triton.jit(do_not_specialize=["tokens"])
def _route_tokens(
    logits_ptr,
    token_mask_ptr,
    expert_scales_ptr,
    topk_weights_ptr,
    counts_ptr,
    pairs_ptr,
    tokens,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    x = x.to(tl.float32)
    # Even logits that overflowed must give distinct experts. Their weights are NaN.
    left = tl.where(x > -3e38, x, -3e38)
    left = tl.where(expert < EXPERTS, left, float("-inf"))
    choice = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = expert == tl.min(tl.where(left == tl.max(left), expert, BLOCK))
        choice, left = tl.where(best, rank, choice), tl.where(best, float("-inf"), left)
    chosen, mass = choice < TOP_K, tl.exp(x - tl.max(x))
    total = tl.sum(mass)
    if RENORMALIZE:
        total = tl.where(total == total, tl.sum(tl.where(chosen, mass, 0.0)), total)
    topk_weight, listed = mass / total, chosen
    if expert_scales_ptr is not None:
        topk_weight *= tl.load(expert_scales_ptr + expert, chosen, 0.0).to(tl.float32)
    if token_mask_ptr is not None:
        token_mask = tl.load(token_mask_ptr + token) != 0
        topk_weight, listed = tl.where(token_mask, topk_weight, 0.0), chosen & token_mask
    tl.store(topk_weights_ptr + token * TOP_K + choice, topk_weight, chosen)
    place = tl.atomic_add(counts_ptr + expert, 1, listed, sem="relaxed")
    tl.store(pairs_ptr + expert * tokens + place, token * TOP_K + choice, listed)


def route_tokens(
    logits: Tensor,  # [tokens, experts]; of equals, the first expert is chosen
    token_mask: Tensor | None,  # [tokens] bool
    top_k: int,
    renormalize: bool,  # whether a token's weights sum to 1
    expert_scales: Tensor | None = None,  # [experts]; they multiply the weights after that
) -> Routes:
    tokens, experts = logits.shape
    routes = Routes(
        topk_weights=logits.new_empty(tokens, top_k, dtype=torch.float32),
        counts=logits.new_zeros(experts, dtype=torch.int32),
        pairs=logits.new_empty(experts, tokens, dtype=torch.int32),
    )
    _route_tokens[(tokens,)](
        logits,
        token_mask,
        expert_scales,
        routes.topk_weights,
        routes.counts,
        routes.pairs,
        tokens,
        experts,
        triton.next_power_of_2(experts),
        top_k,
        renormalize,
        num_warps=1,
        **pdl_kwargs(logits.device),
    )
    return routes


def route_tokens_ref(
    logits: Tensor,
    token_mask: Tensor | None,
    top_k: int,
    renormalize: bool,
    expert_scales: Tensor | None = None,
) -> Routes:
    tokens, experts = logits.shape
    chosen = logits.float().sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    topk_weights = logits.float().softmax(1).gather(1, chosen)
    if renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True)
    if expert_scales is not None:
        topk_weights *= expert_scales[chosen]
    if token_mask is not None:
        topk_weights, chosen = (
            topk_weights.where(token_mask[:, None], 0),
            chosen.where(token_mask[:, None], -1),
        )
    counts = logits.new_zeros(experts, dtype=torch.int32)
    pairs = counts.new_zeros(experts, tokens)
    for expert in chosen[chosen >= 0].unique().tolist():
        own = (chosen.flatten() == expert).nonzero()[:, 0]
        counts[expert], pairs[expert, : len(own)] = len(own), own
    return Routes(topk_weights, counts, pairs)


@triton.jit
def _add_matmul(acc, x, weights_ptrs, inside, scales_ptrs, exists, GROUPED: tl.constexpr):
    weights = tl.load(weights_ptrs, inside, 0.0)
    if GROUPED:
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
    weights_ptr,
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
        acc, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            more = start + k < INPUTS
            x = tl.load(x_ptrs + start, live[:, None] & more[None, :], 0.0)
            inside = more[:, None] & exists[None, :]
            group_ptrs = s_ptrs + start // DEPTH * (EXPERTS * HALVES * OUTPUTS)
            acc = _add_matmul(acc, x, w_ptrs + start, inside, group_ptrs, exists, GROUPED)
            if HALVES == 2:
                up_ptrs = w_ptrs + OUTPUTS * INPUTS + start
                up = _add_matmul(up, x, up_ptrs, inside, group_ptrs + OUTPUTS, exists, GROUPED)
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
    height: int,
    activation: Activation | None = None,
    bias: Tensor | None = None,  # one for each row of `weights`
) -> None:
    (pairs, outputs), (experts, tokens) = out.shape, routes.pairs.shape
    halves, grouped = 2 if activation else 1, scales is not None and len(scales) > 1
    narrow = height == HEIGHTS[0] or grouped or x.element_size() == 4  # for registers or memory
    columns = (128 if narrow else 256) // halves
    bands = min(pairs, pairs // height + experts)  # at most
    _expert_matmul[(bands * triton.cdiv(outputs, columns),)](
        x,
        x_scales,
        weights,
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
        height,
        columns,
        GROUP // x.element_size(),
        num_warps=height // 16,
        num_stages=4 if shared_memory(x.device) >= 144 * 1024 else 3,  # A stage takes 48 KiB.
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


@triton.jit
def _sum_experts(
    results_ptr,
    topk_weights_ptr,
    out_ptr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    pdl_wait(PDL)
    token, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        topk_weight = tl.load(topk_weights_ptr + pair)
        written = tl.where(topk_weight == 0, 0, SIZE)
        result = tl.load(results_ptr + pair * SIZE + lane, lane < written, 0.0)
        acc += topk_weight * result.to(tl.float32)
    tl.store(out_ptr + token * SIZE + lane, acc.to(out_ptr.dtype.element_ty), lane < SIZE)


def sum_experts(results: Tensor, topk_weights: Tensor) -> Tensor:
    """Returns [tokens, size], the weighted sums of `results` [pairs, size]."""
    (tokens, top_k), size = topk_weights.shape, results.shape[1]
    out = results.new_empty(tokens, size)
    _sum_experts[(tokens, triton.cdiv(size, _SUMMED))](
        results, topk_weights, out, top_k, size, _SUMMED, **pdl_kwargs(out.device)
    )
    return out


def sum_experts_ref(results: Tensor, topk_weights: Tensor) -> Tensor:
    weighted = results.view(*topk_weights.shape, -1) * topk_weights[:, :, None]
    return weighted.where(topk_weights[:, :, None] != 0, 0).sum(1).to(results.dtype)
