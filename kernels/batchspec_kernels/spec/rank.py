"""Ranks a drafter's candidates for the target's sample, using the target's noise and filters.

The first candidate is what `sample` would draw from the draft logits. The others are the runners-up
of that draw, at most one for each lane of the kernel, and may lie outside top-p.

A candidate's probability, which is the drafter's confidence in it, is the softmax of the noisy
scores. The noise is known, so only the drafter's error in the logits is left to doubt, and a wide
margin makes a candidate nearly certain.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.sampling.noise import gumbel_ref
from batchspec_kernels.sampling.sample import (
    best_column,
    filtered_draw,
    group_by_settings,
    lanes_for,
    truncate,
)


@triton.jit
def _rank_drafts(
    logits_ptr,
    ids_ptr,
    req_indices_ptr,
    positions_ptr,
    keys_ptr,
    settings_ptr,
    tokens_ptr,
    logprobs_ptr,
    CANDIDATES: tl.constexpr,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    node = tl.program_id(0).to(tl.int64)
    req_index, position = tl.load(req_indices_ptr + node), tl.load(positions_ptr + node)
    winner, scores, columns = filtered_draw(
        logits_ptr + node * STRIDE,
        ids_ptr,
        req_index,
        position,
        keys_ptr,
        settings_ptr,
        VOCAB,
        BLOCK,
    )
    scores = tl.where(winner >= 0, scores - tl.max(scores), float("-inf"))
    log_total = tl.log(tl.maximum(tl.sum(tl.exp(scores)), 1.0))
    for rank in range(CANDIDATES):
        column = best_column(scores, columns, VOCAB)
        token = tl.maximum(column, 0)
        if ids_ptr is not None:
            token = tl.load(ids_ptr + token)
        tl.store(tokens_ptr + node * CANDIDATES + rank, tl.where(column >= 0, token, 0))
        tl.store(logprobs_ptr + node * CANDIDATES + rank, tl.max(scores) - log_total)
        scores = tl.where(columns == column, float("-inf"), scores)


def rank_drafts(
    logits: Tensor,  # [nodes, draft vocab]; nodes may be strided
    ids: Tensor | None,  # [draft vocab] int32 token id of each column; None if they are the same
    req_indices: Tensor,  # this and the next three as for `sample`
    positions: Tensor,
    keys: Tensor,
    settings: Tensor,
    num_candidates: int,
) -> tuple[Tensor, Tensor]:
    """Returns the candidates' token ids and logprobs, both [nodes, num_candidates], best first.

    Where the logits overflowed or the filters leave too few tokens, the id is 0 and the logprob
    -inf.
    """
    nodes, vocab = logits.shape
    tokens, logprobs = _outputs(logits, num_candidates)
    _rank_drafts[(nodes,)](
        logits,
        ids,
        req_indices,
        positions,
        keys,
        settings,
        tokens,
        logprobs,
        num_candidates,
        logits.stride(0),
        vocab,
        lanes_for(vocab),
        num_warps=16,
    )
    return tokens, logprobs


def rank_drafts_ref(
    logits: Tensor,
    ids: Tensor | None,
    req_indices: Tensor,
    positions: Tensor,
    keys: Tensor,
    settings: Tensor,
    num_candidates: int,
) -> tuple[Tensor, Tensor]:
    vocab, lanes = logits.shape[1], lanes_for(logits.shape[1])
    ids = torch.arange(vocab, dtype=torch.int32, device=logits.device) if ids is None else ids
    tokens, logprobs = _outputs(logits, num_candidates)
    tokens.zero_()
    logprobs.fill_(-torch.inf)
    for nodes, (temperature, top_k, top_p, min_p) in group_by_settings(
        settings[req_indices], vocab
    ):
        x = logits[nodes].float()
        finite = x.amax(1, keepdim=True).isfinite()
        if temperature > 0:
            key, position = keys[req_indices[nodes], None], positions[nodes, None]
            noise = temperature * gumbel_ref(key, position, ids)
            x = truncate(x, temperature, int(top_k), 1, min_p)
            winner = (truncate(x, temperature, 0, top_p, 0) + noise).amax(1, keepdim=True)
            last_loser = x.where(x + noise > winner, -torch.inf).amax(1, keepdim=True)
            x = (x + noise).where(x > last_loser, -torch.inf)
        padded = torch.nn.functional.pad(x, (0, -vocab % lanes), value=-torch.inf)
        scores, block = padded.view(len(x), -1, lanes).max(1)
        columns, by_column = (block * lanes + torch.arange(lanes, device=x.device)).sort(1)
        shares = scores.gather(1, by_column).log_softmax(1).where(finite, -torch.inf)
        best, order = (
            t[:, :num_candidates] for t in shares.sort(dim=1, descending=True, stable=True)
        )
        picked = ids[columns.gather(1, order).clamp(max=vocab - 1)].long()
        tokens[nodes, :lanes], logprobs[nodes, :lanes] = picked * (best > -torch.inf), best
    return tokens, logprobs


def _outputs(logits: Tensor, num_candidates: int) -> tuple[Tensor, Tensor]:
    shape = (len(logits), num_candidates)
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
