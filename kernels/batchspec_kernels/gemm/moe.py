"""MoE kernels: routing before the experts' grouped matmul, and the weighted sum after it.

A token and one of its choices make a pair, numbered token * top_k + choice. An expert's pairs are
listed in no fixed order. That changes no bit, since a row of a tile depends on no other row, and a
token's results are summed in the order of its choices.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.pdl import pdl_kwargs, pdl_wait

# A step's load is its mean of pairs for each expert, rounded up to one of these. It picks the tile.
LOADS = (8, 16, 32, 64, 128)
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
