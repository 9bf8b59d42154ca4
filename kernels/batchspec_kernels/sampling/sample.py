"""Gumbel-max sampling with temperature, min-p, top-k and top-p, without a sort.

The filters apply in that order, as in vLLM, and each keeps ties. All three are thresholds on the
logit. The thresholds of min-p and top-k are computed directly. That of top-p is never computed: the
sampled token is tested against the probability mass above it, and if it fails, the token is drawn
again from the larger logits with the same noise.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.sampling.noise import gumbel, gumbel_ref

NO_TOKEN = -1  # The sampler returns this for logits that overflowed.
# The reference takes this many logits at once, so that its many passes stay in the CPU's cache.
_REF_LOGITS = 2**17


@triton.jit
def _load(logits_ptr, token, VOCAB: tl.constexpr):
    x = tl.load(logits_ptr + token, token < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _pivot(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle >= low) & (middle < high), middle, low)


@triton.jit
def _narrow(low, high, k, count, above, below):
    """Shrink [low, high], which holds the k-th largest value, onto values next to the pivot."""
    count, above, below = tl.sum(count), tl.min(above), tl.max(below)
    high = tl.where(count < k, below, tl.where(count == k, above, high))
    return tl.where(count >= k, above, low), high


@triton.jit
def _kth_largest(logits_ptr, lane_maxima, k, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    # The k-th largest of the lanes' maxima is a lower bound that costs no memory traffic. It is
    # exact unless two of the top k share a lane, so one pass over the logits usually settles it.
    low = tl.full((), float("-inf"), tl.float32)
    high = tl.max(lane_maxima)
    while low < high:
        over = lane_maxima > _pivot(low, high)
        above = tl.where(over, lane_maxima, float("inf"))
        below = tl.where(over, float("-inf"), lane_maxima)
        low, high = _narrow(low, high, k, over.to(tl.int32), above, below)
    high = tl.max(lane_maxima)
    pivot = low
    while low < high:
        count = tl.zeros((BLOCK,), tl.int32)
        above = tl.full((BLOCK,), float("inf"), tl.float32)
        below = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = _load(logits_ptr, start + tl.arange(0, BLOCK), VOCAB)
            count += (x > pivot).to(tl.int32)
            above = tl.where(x > pivot, tl.minimum(above, x), above)
            below = tl.where(x > pivot, below, tl.maximum(below, x))
        low, high = _narrow(low, high, k, count, above, below)
        pivot = _pivot(low, high)
    return low


@triton.jit
def _draw(
    logits_ptr, ids_ptr, floor, temperature, key, position, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Samples among logits >= floor. Returns the winner, and each lane's best score and column."""
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    winner = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = _load(logits_ptr, token, VOCAB)
        score = tl.where(x >= floor, x, float("-inf"))
        if temperature > 0:
            if ids_ptr is not None:
                noise = gumbel(key, position, tl.load(ids_ptr + token, token < VOCAB, 0))
            else:
                noise = gumbel(key, position, token)
            score += temperature * noise
        winner = tl.where(score > best, token, winner)
        best = tl.maximum(best, score)
    return best_column(best, winner, VOCAB), best, winner


@triton.jit
def best_column(scores, columns, VOCAB: tl.constexpr):
    """Returns the first column with the best score, or -1 if that score is not finite."""
    top = tl.max(scores)
    return tl.where(tl.abs(top) < float("inf"), tl.min(tl.where(scores == top, columns, VOCAB)), -1)


@triton.jit
def filtered_draw(
    logits_ptr,
    ids_ptr,
    req_index,
    position,
    keys_ptr,
    settings_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Like `_draw`, but the winner passes every filter. An `ids_ptr` maps columns to token ids."""
    key = tl.load(keys_ptr + req_index)
    temperature = tl.load(settings_ptr + req_index * 4)
    top_k = tl.load(settings_ptr + req_index * 4 + 1)
    top_p = tl.load(settings_ptr + req_index * 4 + 2)
    min_p = tl.load(settings_ptr + req_index * 4 + 3)

    max_logit = tl.full((), float("inf"), tl.float32)
    floor = tl.full((), float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        lane_maxima = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = _load(logits_ptr, start + tl.arange(0, BLOCK), VOCAB)
            lane_maxima = tl.maximum(lane_maxima, x)
        max_logit = tl.max(lane_maxima)
        if min_p > 0:
            floor = max_logit + temperature * tl.log(min_p)
        if (top_k > 0) & (top_k < VOCAB) & (max_logit < float("inf")):
            floor = tl.maximum(floor, _kth_largest(logits_ptr, lane_maxima, top_k, VOCAB, BLOCK))

    winner, scores, columns = _draw(
        logits_ptr, ids_ptr, floor, temperature, key, position, VOCAB, BLOCK
    )
    unsettled = (temperature > 0) & (top_p < 1) & (winner >= 0)
    while unsettled:
        level = _load(logits_ptr, winner, VOCAB)
        mass = tl.zeros((BLOCK,), tl.float32)
        mass_above = tl.zeros((BLOCK,), tl.float32)
        next_level = tl.full((BLOCK,), float("inf"), tl.float32)
        inv_temperature = 1.0 / temperature
        for start in range(0, VOCAB, BLOCK):
            x = _load(logits_ptr, start + tl.arange(0, BLOCK), VOCAB)
            weight = tl.where(x >= floor, tl.exp((x - max_logit) * inv_temperature), 0.0)
            mass += weight
            mass_above += tl.where(x > level, weight, 0.0)
            next_level = tl.where(x > level, tl.minimum(next_level, x), next_level)
        unsettled = (level < max_logit) & (tl.sum(mass_above) >= top_p * tl.sum(mass))
        if unsettled:
            winner, scores, columns = _draw(
                logits_ptr, ids_ptr, tl.min(next_level), temperature, key, position, VOCAB, BLOCK
            )
    return winner, scores, columns


@triton.jit
def _sample(
    logits_ptr,
    req_indices_ptr,
    positions_ptr,
    keys_ptr,
    settings_ptr,
    out_ptr,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    node = tl.program_id(0).to(tl.int64)
    req_index, position = tl.load(req_indices_ptr + node), tl.load(positions_ptr + node)
    winner, _, _ = filtered_draw(
        logits_ptr + node * STRIDE, None, req_index, position, keys_ptr, settings_ptr, VOCAB, BLOCK
    )
    tl.store(out_ptr + node, winner)


def lanes_for(vocab: int) -> int:
    """The block size of a sampling kernel. Lane i reads the columns i, i + lanes, and so on."""
    return min(4096, 1 << (vocab - 1).bit_length())


def sample(
    logits: Tensor,  # [nodes, vocab]; nodes may be strided
    req_indices: Tensor,  # [nodes] index into `keys` and `settings`
    positions: Tensor,  # [nodes] position of the token being drawn
    keys: Tensor,  # [max_requests] int64 noise key
    settings: Tensor,  # [max_requests, 4]: temperature (0: greedy), top-k (0: off), top-p, min-p
) -> Tensor:
    """Samples one token for each node. It is NO_TOKEN where the logits hold NaN or +inf."""
    nodes, vocab = logits.shape
    out = torch.empty(nodes, dtype=torch.int64, device=logits.device)
    block = lanes_for(vocab)
    _sample[(nodes,)](
        logits,
        req_indices,
        positions,
        keys,
        settings,
        out,
        logits.stride(0),
        vocab,
        block,
        num_warps=16,
    )
    return out


def sample_ref(
    logits: Tensor, req_indices: Tensor, positions: Tensor, keys: Tensor, settings: Tensor
) -> Tensor:
    out = torch.empty_like(req_indices)
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    for nodes, (temperature, top_k, top_p, min_p) in group_by_settings(
        settings[req_indices], len(tokens)
    ):
        x = logits[nodes].float()
        finite = x.amax(1).isfinite()
        if temperature > 0:
            noise = gumbel_ref(keys[req_indices[nodes], None], positions[nodes, None], tokens)
            x = truncate(x, temperature, int(top_k), top_p, min_p) + temperature * noise
        out[nodes] = x.argmax(1).where(finite, NO_TOKEN)
    return out


def group_by_settings(settings: Tensor, vocab: int) -> Iterator[tuple[Tensor, list[float]]]:
    """Yields small groups of nodes that share their sampling settings, with those settings."""
    distinct, which = settings.unique(dim=0, return_inverse=True)
    for index, shared in enumerate(distinct.tolist()):
        for nodes in (which == index).nonzero()[:, 0].split(1 + _REF_LOGITS // vocab):
            yield nodes, shared


def truncate(x: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Sets to -inf the logits that min-p, top-k and top-p remove."""
    if min_p > 0:
        x = x.where(((x - x.amax(1, keepdim=True)) / temperature).exp() >= min_p, -torch.inf)
    if 0 < top_k < x.shape[1]:
        x = x.where(x >= x.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ordered = x.topk(max(1, int((x > -torch.inf).sum(1).max()))).values
        shares = (ordered.double() / temperature).softmax(1)
        floor = ordered.where(shares.cumsum(1) - shares < top_p, torch.inf).amin(1, keepdim=True)
        x = x.where(x >= floor, -torch.inf)
    return x
