"""Computes each node's log-softmax normaliser and its top logprobs.

One program handles one node, so the result does not depend on the rest of the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.sampling.sample import lanes_for


@triton.jit
def _first_best(values, tokens, VOCAB: tl.constexpr):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, VOCAB))


@triton.jit(do_not_specialize=["top", "top_stride"])
def _top_logprobs(
    logits_ptr,
    normalisers_ptr,
    ids_ptr,
    logprobs_ptr,
    top,
    top_stride,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
):
    node, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits_ptr += node * STRIDE
    lane_maxima, lane_tokens = tl.full((BLOCK,), float("-inf"), tl.float32), lanes
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, float("-inf")).to(tl.float32)
        lane_tokens = tl.where(x > lane_maxima, start + lanes, lane_tokens)
        lane_maxima = tl.where(x > lane_maxima, x, lane_maxima)
    max_logit, sum_exp = tl.max(lane_maxima), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, float("-inf")).to(tl.float32)
        sum_exp += tl.exp(x - max_logit)
    normaliser = max_logit + tl.log(tl.sum(sum_exp))
    tl.store(normalisers_ptr + node, normaliser)

    for rank in range(top):  # Each round reads again only the lane that held the last token.
        best, token = _first_best(lane_maxima, lane_tokens, VOCAB)
        tl.store(ids_ptr + node * top_stride + rank, token)
        tl.store(logprobs_ptr + node * top_stride + rank, best - normaliser)
        others = token % BLOCK + BLOCK * tl.arange(0, DEPTH)
        y = tl.load(logits_ptr + others, others < VOCAB, float("-inf")).to(tl.float32)
        y = tl.where((y < best) | ((y == best) & (others > token)), y, float("-inf"))
        next_best, next_token = _first_best(y, others, VOCAB)
        lane_maxima = tl.where(lanes == token % BLOCK, next_best, lane_maxima)
        lane_tokens = tl.where(lanes == token % BLOCK, next_token, lane_tokens)


def top_logprobs(
    logits: Tensor,  # [nodes, vocab]; nodes may be strided
    ids: Tensor,  # [nodes, top] int32 output: the likeliest tokens; a tie goes to the lowest id
    logprobs: Tensor,  # [nodes, top] fp32 output, strided like `ids`
) -> Tensor:
    """Returns the log-sum-exp, [nodes]. A token's logprob is its logit minus that."""
    nodes, vocab = logits.shape
    normalisers = torch.empty(nodes, dtype=torch.float32, device=logits.device)
    block = lanes_for(vocab)
    _top_logprobs[(nodes,)](
        logits,
        normalisers,
        ids,
        logprobs,
        ids.shape[1],
        ids.stride(0),
        logits.stride(0),
        vocab,
        block,
        max(2, triton.next_power_of_2(triton.cdiv(vocab, block))),
        num_warps=16,
    )
    return normalisers


def top_logprobs_ref(logits: Tensor, ids: Tensor, logprobs: Tensor) -> Tensor:
    left = logits.to(torch.float32, copy=True)
    normalisers = left.logsumexp(1)
    for rank in range(ids.shape[1]):
        best, token = left.max(1)
        ids[:, rank], logprobs[:, rank] = token, best - normalisers
        left.scatter_(1, token[:, None], -torch.inf)
    return normalisers
