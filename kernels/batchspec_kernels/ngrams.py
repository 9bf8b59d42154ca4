"""A lossy hash table from recent tokens to the token that usually follows them.

A context is looked up in 16 lanes: eight n-gram orders, each once in the request's own scope and
once in the scope that all requests share. An entry is one int64, so a race between two writers
loses a vote but never tears an entry:

    tag (23 bits) | token (24) | votes (8) | seen (8)

`votes` is a Boyer-Moore majority count for `token` among the `seen` occurrences of the context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.noise import gumbel, gumbel_twin

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)
# A draft's kind, most significant first: longest order that agrees (8), the scopes that agree (3),
# their share of the votes (4), and how far the target's noise favours the token (4).
KIND_SHAPE = (8, 3, 4, 4)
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
def _locate(context, lane, scope, SIZE: tl.constexpr):
    hashed = _mix(context + tl.where(lane < 8, _mix(scope + 1), 0))
    return ((hashed >> 8) & (SIZE // 2 - 1)) + lane // 8 * (SIZE // 2), (hashed >> 41) & 0x7FFFFF


@triton.jit(do_not_specialize=["history_stride"])
def _record_ngrams(
    table_ptr,
    history_ptr,
    rows_ptr,
    scopes_ptr,
    own_from_ptr,
    shared_from_ptr,
    ends_ptr,
    history_stride,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    row = tl.load(rows_ptr + request)
    history_ptr += row * history_stride
    scope, shared_from = tl.load(scopes_ptr + row), tl.load(shared_from_ptr + request)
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
        entry = tl.load(table_ptr + at, live, 0)
        entry = tl.where(entry >> 40 == tag, entry, 0)
        token = tl.load(history_ptr + index, index < end, 0).to(tl.int64) & 0xFFFFFF
        held, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
        full = (seen == 255).to(tl.int64)
        votes, seen = votes >> full, seen >> full
        keeps = (held != token) & (votes > 1)
        votes = tl.where(held == token, votes + 1, tl.maximum(votes - 1, 1))
        entry = (tag << 40) | (tl.where(keeps, held, token) << 16) | (votes << 8) | (seen + 1)
        tl.store(table_ptr + at, entry, live)


@triton.jit(do_not_specialize=["history_stride"])
def _continue_ngrams(
    table_ptr,
    history_ptr,
    rows_ptr,
    scopes_ptr,
    lengths_ptr,
    limits_ptr,
    keys_ptr,
    settings_ptr,
    tokens_ptr,
    kinds_ptr,
    history_stride,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    request = tl.program_id(0)
    row = tl.load(rows_ptr + request)
    scope, length, key = (
        tl.load(scopes_ptr + row),
        tl.load(lengths_ptr + row),
        tl.load(keys_ptr + row),
    )
    warmth = tl.minimum(tl.load(settings_ptr + row * 4), 1.0)
    lane = tl.arange(0, 16)
    order = _orders(lane)
    age = lane  # of the token in each slot of `recent`; a new draft replaces the oldest
    recent = tl.load(history_ptr + row * history_stride + length - 1 - age, age < length, 0)
    limit = tl.load(limits_ptr + request).to(tl.int32)
    depth = tl.zeros((), tl.int32)
    while depth < limit:
        terms = tl.where(age[None, :] < order[:, None], _term(recent, age)[None, :], 0)
        at, tag = _locate(tl.sum(terms, axis=1), lane, scope, SIZE)
        entry = tl.load(table_ptr + at)
        token = ((entry >> 16) & 0xFFFFFF).to(tl.int32)
        votes, seen = ((entry >> 8) & 255).to(tl.int32), (entry & 255).to(tl.int32)
        found = (entry >> 40 == tag) & (seen > 0) & (order <= length + depth)
        if tl.max(found.to(tl.int32)) > 0:
            trust = tl.where(found, order * tl.where(lane < 8, 3, 2), 0)
            weight = trust * 64 * votes // (seen + 1)
            support = tl.sum(tl.where(token[None, :] == token[:, None], weight[None, :], 0), axis=1)
            noise = gumbel(key, length + depth, token)
            score = tl.where(found, tl.log(support + 1.0) + warmth * noise, float("-inf"))
            best = tl.max(tl.where(score == tl.max(score), token, 0))
            agrees = found & (token == best)
            own = tl.max((agrees & (lane < 8)).to(tl.int32))
            shared = tl.max((agrees & (lane >= 8)).to(tl.int32))
            share = tl.minimum(tl.max(tl.where(agrees, support, 0)) // (tl.sum(trust) * 12), 3)
            luck = (noise > -0.5).to(tl.int32) + (noise > 0.4).to(tl.int32) + (noise > 1.5)
            luck = tl.where(warmth > 0, tl.max(tl.where(agrees, luck, 0)), 2)
            rank = tl.max(tl.where(agrees, lane % 8, 0))
            kind = ((rank * 3 + own + 2 * shared - 1) * 4 + share) * 4 + luck
            tl.store(tokens_ptr + request * WIDTH + depth, best)
            tl.store(kinds_ptr + request * WIDTH + depth, kind)
            age = (age + 1) % 16
            recent = tl.where(age == 0, best, recent)
            depth += 1
        else:
            depth = limit


def record_ngrams(
    table: Tensor,  # [a power of two] int64, zero when empty
    history: Tensor,  # [rows, context] int32
    rows: Tensor,  # [requests]
    scopes: Tensor,  # [rows] a number that no other request has had
    own_from: Tensor,  # [requests] first position recorded in the request's scope
    shared_from: Tensor,  # [requests] first one recorded in the shared scope too
    ends: Tensor,  # [requests]
) -> None:
    """Vote for each token as the continuation of what precedes it.

    Of several votes for one entry in one call, only one is sure to count.
    """
    _record_ngrams[(len(rows),)](
        table, history, rows, scopes, own_from, shared_from, ends, history.stride(0), len(table), 16
    )


def continue_ngrams(
    table: Tensor,
    history: Tensor,
    rows: Tensor,
    scopes: Tensor,
    lengths: Tensor,  # [rows] tokens in the history
    limits: Tensor,  # [requests] most drafts wanted
    keys: Tensor,  # [rows] as for `sample`
    settings: Tensor,  # [rows, 4] as for `sample`
    width: int,
) -> tuple[Tensor, Tensor]:
    """A chain of drafts per request: tokens and kinds, [requests, width]. Kind -1 is no draft."""
    tokens, kinds = rows.new_zeros(len(rows), width), rows.new_full((len(rows), width), -1)
    _continue_ngrams[(len(rows),)](
        *(table, history, rows, scopes, lengths, limits, keys, settings, tokens, kinds),
        *(history.stride(0), len(table), width),
        num_warps=1,
    )
    return tokens, kinds


def _mix_twin(x: Tensor) -> Tensor:
    x = (x ^ (x >> 29)) * _MULTIPLIER
    return (x ^ (x >> 32)) * _MULTIPLIER


def _lanes_twin(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.arange(16, device=device), torch.tensor(ORDERS * 2, device=device)


def _recent_twin(history: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """[n, 16]: the tokens before `ends`, newest first."""
    age = torch.arange(16, device=history.device)
    return history[rows[:, None], (ends[:, None] - 1 - age).clamp(min=0)].long()


def _locate_twin(recent: Tensor, scopes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    lane, order = _lanes_twin(recent.device)
    context = _mix_twin(recent * 16 + lane + 17).cumsum(1)[:, order - 1]
    hashed = _mix_twin(context + _mix_twin(scopes[:, None] + 1) * (lane < 8))
    return ((hashed >> 8) & (size // 2 - 1)) + lane // 8 * (size // 2), (hashed >> 41) & 0x7FFFFF


def record_ngrams_twin(
    table: Tensor,
    history: Tensor,
    rows: Tensor,
    scopes: Tensor,
    own_from: Tensor,
    shared_from: Tensor,
    ends: Tensor,
) -> None:
    lane, order = _lanes_twin(table.device)
    counts = (ends - own_from).clamp(min=0)
    request = torch.repeat_interleave(counts)
    index = torch.arange(len(request), device=table.device) + (ends - counts.cumsum(0))[request]
    row = rows[request]
    at, tag = _locate_twin(_recent_twin(history, row, index), scopes[row], len(table))
    entry = table[at].where(table[at] >> 40 == tag, 0)
    token = history[row, index, None].long() & 0xFFFFFF
    held, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
    full = (seen == 255).long()
    votes, seen = votes >> full, seen >> full
    keeps = (held != token) & (votes > 1)
    votes = torch.where(held == token, votes + 1, (votes - 1).clamp(min=1))
    entry = tag << 40 | held.where(keeps, token) << 16 | votes << 8 | (seen + 1)
    live = (index[:, None] >= order) & ((lane < 8) | (index >= shared_from[request])[:, None])
    table[at[live]] = entry[live]


def continue_ngrams_twin(
    table: Tensor,
    history: Tensor,
    rows: Tensor,
    scopes: Tensor,
    lengths: Tensor,
    limits: Tensor,
    keys: Tensor,
    settings: Tensor,
    width: int,
) -> tuple[Tensor, Tensor]:
    tokens, kinds = rows.new_zeros(len(rows), width), rows.new_full((len(rows), width), -1)
    lane, order = _lanes_twin(table.device)
    recent = _recent_twin(history, rows, lengths[rows])
    warmth = settings[rows, :1].clamp(max=1)
    going = torch.ones_like(rows, dtype=torch.bool)
    for depth in range(width):
        position = lengths[rows, None] + depth
        at, tag = _locate_twin(recent, scopes[rows], len(table))
        entry = table[at]
        token, votes, seen = (entry >> 16) & 0xFFFFFF, (entry >> 8) & 255, entry & 255
        found = (entry >> 40 == tag) & (seen > 0) & (order <= position)
        going &= found.any(1) & (depth < limits)
        if not going.any():
            break
        trust = found * order * torch.where(lane < 8, 3, 2)
        weight = trust * 64 * votes // (seen + 1)
        support = ((token[:, :, None] == token[:, None, :]) * weight[:, None, :]).sum(2)
        noise = gumbel_twin(keys[rows, None], position, token)
        score = (torch.log(support + 1.0) + warmth * noise).where(found, -torch.inf)
        best = (token * (score == score.amax(1, keepdim=True))).amax(1)
        agrees = found & (token == best[:, None])
        scope = agrees[:, :8].any(1) + 2 * agrees[:, 8:].any(1) - 1
        share = ((support * agrees).amax(1) // (trust.sum(1) * 12).clamp(min=1)).clamp(max=3)
        luck = (noise > -0.5).long() + (noise > 0.4) + (noise > 1.5)
        luck = (luck * agrees).amax(1).where(warmth[:, 0] > 0, 2)
        kind = (((lane % 8 * agrees).amax(1) * 3 + scope) * 4 + share) * 4 + luck
        tokens[:, depth], kinds[:, depth] = best * going, kind.where(going, -1)
        recent = torch.cat([best[:, None], recent[:, :-1]], dim=1)
    return tokens, kinds
