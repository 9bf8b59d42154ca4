"""The n-gram proposer: a lossy hash table from recent tokens to the tokens that follow them.

A context is looked up in 16 lanes: eight n-gram orders, each once in the request's own scope and
once in the scope that all requests share. The table is set-associative. In each lane a context has
eight adjacent entries, its ways, and a given token always votes in the same way. An entry is one
int64, so a race between two writers loses a vote but never tears an entry:

    tag (23 bits) | token (24) | votes (8) | seen (8)

`votes` is a Boyer-Moore majority count for `token` among the `seen` tokens of its way.

The draft is the token with the best score: its share of a weighted mixture of the lanes, plus part
of the target's Gumbel noise. The weights were fitted to SmolLM2-135M's output on the benchmark's
three text workloads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.sampling.noise import gumbel, gumbel_ref

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)
# A draft's confidence bucket has two parts: which scopes agree with it (own, shared or both), and
# one of 24 bins of its estimated log odds.
BUCKET_SHAPE = (3, 24)
LOWEST_ODDS, BAND_ODDS = -5.0, 0.5
_MULTIPLIER = 0x5851F42D4C957F2D


@triton.jit
def _mix(x):
    x = (x ^ (x >> 29)) * 0x5851F42D4C957F2D
    return (x ^ (x >> 32)) * 0x5851F42D4C957F2D


@triton.jit
def _orders(lane):
    rank = lane % 8
    return tl.where(rank < 4, rank + 1, tl.where(rank < 6, 2 * rank - 2, 4 * rank - 12))


@triton.jit
def _term(token, age):
    return _mix(token.to(tl.int64) * 16 + age + 17)


@triton.jit
def _way(token):
    return (token * 0x61C88647 >> 16) & 7


@triton.jit
def _locate(context, lane, scope, SIZE: tl.constexpr):
    """Returns the index of a context's first way, and the context's tag."""
    hashed = _mix(context + tl.where(lane < 8, _mix(scope + 1), 0))
    at = tl.minimum((hashed >> 8) & (SIZE // 2 - 1), SIZE // 2 - 8) + lane // 8 * (SIZE // 2)
    return at, (hashed >> 41) & 0x7FFFFF


@triton.jit(do_not_specialize=["history_stride"])
def _record_ngrams(
    table_ptr,
    history_ptr,
    req_indices_ptr,
    scopes_ptr,
    own_from_ptr,
    shared_from_ptr,
    ends_ptr,
    history_stride,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    req_index = tl.load(req_indices_ptr + request)
    history_ptr += req_index * history_stride
    scope, shared_from = tl.load(scopes_ptr + req_index), tl.load(shared_from_ptr + request)
    end = tl.load(ends_ptr + request).to(tl.int32)
    lane = tl.arange(0, 16)[None, :]
    order = _orders(lane)
    for start in range(tl.load(own_from_ptr + request).to(tl.int32), end, BLOCK):
        index = start + tl.arange(0, BLOCK)[:, None]
        context = tl.zeros((BLOCK, 16), tl.int64)
        for age in tl.static_range(16):
            earlier = tl.load(history_ptr + index - 1 - age, (index > age) & (index < end), 0)
            context += tl.where(age < order, _term(earlier, age), 0)
        live = (index < end) & (index >= order) & ((lane < 8) | (index >= shared_from))
        at, tag = _locate(context, lane, scope, SIZE)
        ways_ptr, way = table_ptr + at[:, :, None] + tl.arange(0, 8), tl.arange(0, 8)[None, None, :]
        entry = tl.load(ways_ptr, live[:, :, None], 0)
        ours = entry >> 40 == tag[:, :, None]
        entry = tl.where(ours, entry, 0)
        token = (tl.load(history_ptr + index, index < end, 0).to(tl.int64) & 0xFFFFFF)[:, :, None]
        held, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
        # When one way's count is full, the counts of all ways are halved.
        full = (tl.max(seen, axis=2) == 255).to(tl.int64)[:, :, None]
        votes, seen = votes >> full, seen >> full
        voted = way == _way(token)
        keeps = ~voted | ((held != token) & (votes > 1))
        votes = tl.where(voted, tl.where(held == token, votes + 1, tl.maximum(votes - 1, 1)), votes)
        entry = (tag[:, :, None] << 40) | (tl.where(keeps, held, token) << 16) | (votes << 8)
        changed = live[:, :, None] & (voted | (ours & (full > 0)))
        tl.store(ways_ptr, entry | (seen + voted.to(tl.int64)), changed)


@triton.jit(do_not_specialize=["history_stride"])
def _continue_ngrams(
    table_ptr,
    history_ptr,
    req_indices_ptr,
    scopes_ptr,
    lengths_ptr,
    limits_ptr,
    keys_ptr,
    settings_ptr,
    tokens_ptr,
    buckets_ptr,
    history_stride,
    SIZE: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    BINS: tl.constexpr,
    LOWEST: tl.constexpr,
    BIN_WIDTH: tl.constexpr,
):
    request = tl.program_id(0)
    req_index = tl.load(req_indices_ptr + request)
    scope = tl.load(scopes_ptr + req_index)
    length = tl.load(lengths_ptr + req_index)
    key = tl.load(keys_ptr + req_index)
    noise_scale = tl.minimum(tl.load(settings_ptr + req_index * 4), 1.0)
    lane = tl.arange(0, 16)
    order = _orders(lane)
    log_trust = tl.where(lane < 8, 0.48 * lane, 2 * tl.maximum(lane - 13, 0) - 0.8)
    # `age` is the age of the token in each slot of `recent`. A new draft replaces the oldest.
    age = lane
    recent = tl.load(history_ptr + req_index * history_stride + length - 1 - age, age < length, 0)
    limit = tl.load(limits_ptr + request).to(tl.int32)
    depth = tl.zeros((), tl.int32)
    while depth < limit:
        terms = tl.where(age[None, :] < order[:, None], _term(recent, age)[None, :], 0)
        at, tag = _locate(tl.sum(terms, axis=1), lane, scope, SIZE)
        entry = tl.load(table_ptr + at[:, None] + tl.arange(0, 8)[None, :])  # [lanes, ways]
        entry = tl.where(
            (entry >> 40 == tag[:, None]) & (order <= length + depth)[:, None], entry, 0
        )
        token = ((entry >> 16) & 0xFFFFFF).to(tl.int32)
        votes, seen = ((entry >> 8) & 255).to(tl.int32), (entry & 255).to(tl.int32)
        total = tl.sum(seen, axis=1)
        if tl.max(total) > 0:
            counted = tl.maximum(total, 1)
            trust = tl.exp(log_trust + 0.3 * tl.log(counted.to(tl.float32)))
            trust = tl.where(total > 0, (256 * trust + 0.5).to(tl.int32), 0)
            weight = trust[:, None] * (7 * votes + 3 * seen) // (10 * counted[:, None])
            same = token[:, None, :] == token[None, :, :]
            support = tl.sum(tl.where(same, weight[None, :, :], 0), axis=1)
            noise = noise_scale * gumbel(key, length + depth, token)
            score = tl.where(seen > 0, tl.log(support + 1.0) + 0.45 * noise, float("-inf"))
            best = tl.max(tl.where(score == tl.max(score), token, 0))
            agrees = (seen > 0) & (token == best)
            own = tl.max((agrees & (lane < 8)[:, None]).to(tl.int32))
            shared = tl.max((agrees & (lane >= 8)[:, None]).to(tl.int32))
            odds = tl.log((support + 1.0) / (tl.sum(trust) + 256 - support))
            odds = 0.95 * odds + 0.4 * noise + 0.1 * (lane % 8)[:, None]
            odds_bin = (tl.max(tl.where(agrees, odds, LOWEST)) - LOWEST) / BIN_WIDTH
            bucket = (own + 2 * shared - 1) * BINS + tl.minimum(odds_bin.to(tl.int32), BINS - 1)
            tl.store(tokens_ptr + request * MAX_DRAFTS + depth, best)
            tl.store(buckets_ptr + request * MAX_DRAFTS + depth, bucket)
            age = (age + 1) % 16
            recent = tl.where(age == 0, best, recent)
            depth += 1
        else:
            depth = limit


def record_ngrams(
    table: Tensor,  # [a power of two] int64, zero when empty
    history: Tensor,  # [max_requests, context] int32
    req_indices: Tensor,  # [requests]
    scopes: Tensor,  # [max_requests] a number that no other request has had
    own_from: Tensor,  # [requests] first position recorded in the request's scope
    shared_from: Tensor,  # [requests] first position recorded in the shared scope too
    ends: Tensor,  # [requests]
) -> None:
    """Vote for each token as the continuation of what precedes it.

    If one call casts several votes for the same entry, only one of them is sure to count.
    """
    _record_ngrams[(len(req_indices),)](
        table,
        history,
        req_indices,
        scopes,
        own_from,
        shared_from,
        ends,
        history.stride(0),
        len(table),
        8,
    )


def continue_ngrams(
    table: Tensor,
    history: Tensor,
    req_indices: Tensor,
    scopes: Tensor,
    lengths: Tensor,  # [max_requests] tokens in the history
    limits: Tensor,  # [requests] most drafts wanted
    keys: Tensor,  # [max_requests] as for `sample`
    settings: Tensor,  # [max_requests, 4] as for `sample`
    max_drafts: int,
) -> tuple[Tensor, Tensor]:
    """Proposes a chain of drafts for each request.

    Returns tokens and confidence buckets, both [requests, max_drafts]. Bucket -1 marks no draft.
    """
    tokens = req_indices.new_zeros(len(req_indices), max_drafts)
    buckets = torch.full_like(tokens, -1)
    _continue_ngrams[(len(req_indices),)](
        table,
        history,
        req_indices,
        scopes,
        lengths,
        limits,
        keys,
        settings,
        tokens,
        buckets,
        history.stride(0),
        len(table),
        max_drafts,
        BUCKET_SHAPE[1],
        LOWEST_ODDS,
        BAND_ODDS,
        num_warps=1,
    )
    return tokens, buckets


def _mix_ref(x: Tensor) -> Tensor:
    x = (x ^ (x >> 29)) * _MULTIPLIER
    return (x ^ (x >> 32)) * _MULTIPLIER


def _lanes_ref(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.arange(16, device=device), torch.tensor(ORDERS * 2, device=device)


def _recent_ref(history: Tensor, req_indices: Tensor, ends: Tensor) -> Tensor:
    """Returns [n, 16]: the tokens before `ends`, newest first."""
    age = torch.arange(16, device=history.device)
    return history[req_indices[:, None], (ends[:, None] - 1 - age).clamp(min=0)].long()


def _locate_ref(recent: Tensor, scopes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    lane, order = _lanes_ref(recent.device)
    context = _mix_ref(recent * 16 + lane + 17).cumsum(1)[:, order - 1]
    hashed = _mix_ref(context + _mix_ref(scopes[:, None] + 1) * (lane < 8))
    at = ((hashed >> 8) & (size // 2 - 1)).clamp(max=size // 2 - 8) + lane // 8 * (size // 2)
    return at, (hashed >> 41) & 0x7FFFFF


def record_ngrams_ref(
    table: Tensor,
    history: Tensor,
    req_indices: Tensor,
    scopes: Tensor,
    own_from: Tensor,
    shared_from: Tensor,
    ends: Tensor,
) -> None:
    lane, order = _lanes_ref(table.device)
    counts = (ends - own_from).clamp(min=0)
    request = torch.repeat_interleave(counts)
    index = torch.arange(len(request), device=table.device) + (ends - counts.cumsum(0))[request]
    req_index = req_indices[request]
    at, tag = _locate_ref(_recent_ref(history, req_index, index), scopes[req_index], len(table))
    way, tag = torch.arange(8, device=table.device), tag[:, :, None]
    at = at[:, :, None] + way
    ours = table[at] >> 40 == tag
    entry = table[at] * ours
    token = history[req_index, index, None, None].long() & 0xFFFFFF
    held, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
    full = (seen == 255).any(2, keepdim=True)
    votes, seen = votes >> full.long(), seen >> full.long()
    voted = way == (token * 0x61C88647 >> 16) & 7
    keeps = ~voted | ((held != token) & (votes > 1))
    votes = torch.where(held == token, votes + 1, (votes - 1).clamp(min=1)).where(voted, votes)
    entry = tag << 40 | held.where(keeps, token) << 16 | votes << 8 | (seen + voted)
    live = (index[:, None] >= order) & ((lane < 8) | (index >= shared_from[request])[:, None])
    changed = live[:, :, None] & (voted | (ours & full))
    table[at[changed]] = entry[changed]


def continue_ngrams_ref(
    table: Tensor,
    history: Tensor,
    req_indices: Tensor,
    scopes: Tensor,
    lengths: Tensor,
    limits: Tensor,
    keys: Tensor,
    settings: Tensor,
    max_drafts: int,
) -> tuple[Tensor, Tensor]:
    tokens = req_indices.new_zeros(len(req_indices), max_drafts)
    buckets = torch.full_like(tokens, -1)
    lane, order = _lanes_ref(table.device)
    recent = _recent_ref(history, req_indices, lengths[req_indices])
    noise_scale, rank = settings[req_indices, :1, None].clamp(max=1), lane % 8
    log_trust = torch.where(lane < 8, 0.48 * rank, 2 * (rank - 5).clamp(min=0) - 0.8)
    active = torch.ones_like(req_indices, dtype=torch.bool)
    for depth in range(max_drafts):
        position = lengths[req_indices, None] + depth
        at, tag = _locate_ref(recent, scopes[req_indices], len(table))
        entry = table[at[:, :, None] + lane[:8]]  # [requests, lanes, ways]
        entry = entry * ((entry >> 40 == tag[:, :, None]) & (order <= position)[:, :, None])
        token, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
        total = seen.sum(2)
        active &= total.any(1) & (depth < limits)
        if not active.any():
            break
        counted = total.clamp(min=1)
        trust = (256 * (log_trust + 0.3 * counted.log()).exp() + 0.5).long() * (total > 0)
        weight = trust[:, :, None] * (7 * votes + 3 * seen) // (10 * counted[:, :, None])
        support = ((token[:, :, None] == token[:, None]) * weight[:, None]).sum(2)
        noise = noise_scale * gumbel_ref(keys[req_indices, None, None], position[:, :, None], token)
        score = (torch.log(support + 1.0) + 0.45 * noise).where(seen > 0, -torch.inf)
        best = (token * (score == score.amax((1, 2), keepdim=True))).amax((1, 2))
        agrees = (seen > 0) & (token == best[:, None, None])
        scope = agrees[:, :8].any((1, 2)) + 2 * agrees[:, 8:].any((1, 2)) - 1
        odds = torch.log((support + 1.0) / (trust.sum(1)[:, None, None] + 256 - support))
        odds = (0.95 * odds + 0.4 * noise + 0.1 * rank[:, None]).where(agrees, LOWEST_ODDS)
        odds_bin = (
            ((odds.amax((1, 2)) - LOWEST_ODDS) / BAND_ODDS).long().clamp(0, BUCKET_SHAPE[1] - 1)
        )
        bucket = scope * BUCKET_SHAPE[1] + odds_bin
        tokens[:, depth], buckets[:, depth] = best * active, bucket.where(active, -1)
        recent = torch.cat([best[:, None], recent[:, :-1]], dim=1)
    return tokens, buckets
