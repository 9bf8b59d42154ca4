"""Normalises logits and lists the largest. One program a node, so the batch changes no bit."""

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
    peaks, holders = tl.full((BLOCK,), float("-inf"), tl.float32), lanes
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, float("-inf")).to(tl.float32)
        holders = tl.where(x > peaks, start + lanes, holders)
        peaks = tl.where(x > peaks, x, peaks)
    peak, mass = tl.max(peaks), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, float("-inf")).to(tl.float32)
        mass += tl.exp(x - peak)
    normaliser = peak + tl.log(tl.sum(mass))
    tl.store(normalisers_ptr + node, normaliser)

    for rank in range(top):  # only the lane that gave up its best is read again
        best, token = _first_best(peaks, holders, VOCAB)
        tl.store(ids_ptr + node * top_stride + rank, token)
        tl.store(logprobs_ptr + node * top_stride + rank, best - normaliser)
        others = token % BLOCK + BLOCK * tl.arange(0, DEPTH)
        y = tl.load(logits_ptr + others, others < VOCAB, float("-inf")).to(tl.float32)
        y = tl.where((y < best) | ((y == best) & (others > token)), y, float("-inf"))
        next_best, next_token = _first_best(y, others, VOCAB)
        peaks = tl.where(lanes == token % BLOCK, next_best, peaks)
        holders = tl.where(lanes == token % BLOCK, next_token, holders)


def top_logprobs(
    logits: Tensor,  # [nodes, vocab]; nodes may be strided
    ids: Tensor,  # [nodes, top] int32, and written: the likeliest tokens, of equals the lowest id
    logprobs: Tensor,  # [nodes, top] fp32, and written; strided like `ids`
) -> Tensor:
    """[nodes] what to subtract from a logit to get its log-probability."""
    nodes, vocab = logits.shape
    normalisers = torch.empty(nodes, dtype=torch.float32, device=logits.device)
    block = lanes_for(vocab)
    _top_logprobs[(nodes,)](
        *(logits, normalisers, ids, logprobs, ids.shape[1], ids.stride(0), logits.stride(0)),
        *(vocab, block, max(2, triton.next_power_of_2(triton.cdiv(vocab, block)))),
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
