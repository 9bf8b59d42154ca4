"""The logits processor for logit bias and for repetition, presence and frequency penalties.

Each node is penalised for its own history: its request's tokens, then its ancestor drafts.

Nothing is kept between steps, so rejected drafts and preemption leave nothing to undo. The result
is float32, because a small penalty would vanish in the rounding of a bfloat16 logit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

# A token's tally is one int32. Bits 0-10 hold its entry in the bias table, counted from 1; bit 11
# says that it is in the prompt; the bits above count it in the output.
MAX_LOGIT_BIASES = 2047
_ENTRY, _IN_PROMPT, _ONCE = (tl.constexpr(n) for n in (MAX_LOGIT_BIASES, 2048, 4096))
_TOKENS, _LOGITS = 512, 4096  # history tokens per loop round, and logits per program


@dataclass(frozen=True)
class PenaltyTables:
    """Every request's penalty settings. Each tensor is indexed by `req_index`."""

    active: Tensor  # [max_requests] int32; where it is 0, the other tables are undefined
    rates: Tensor  # [max_requests, 3] fp32: repetition, presence, frequency
    # [max_requests, 3] int32: the prompt's length, the first position at which `min_tokens` is met,
    # and the number of entries in `ids`.
    sizes: Tensor
    ids: Tensor  # [max_requests, MOST_ENTRIES] int32 biased tokens, distinct within a request
    biases: Tensor  # [max_requests, 2, MOST_ENTRIES] fp32: before and after `min_tokens` is met


@dataclass(frozen=True)
class Histories:
    """The tokens that precede a node: its request's known tokens, and the batch's drafts."""

    known: Tensor  # [max_requests, context] int32
    lengths: Tensor  # [max_requests]
    tokens: Tensor  # [tokens] the flat batch
    ancestors: Tensor  # [tokens]


@triton.jit(do_not_specialize=["known_stride"])
def _tally_history(
    tallies_ptr,
    req_indices_ptr,
    batch_indices_ptr,
    known_ptr,
    lengths_ptr,
    tokens_ptr,
    ancestors_ptr,
    active_ptr,
    rates_ptr,
    sizes_ptr,
    ids_ptr,
    known_stride,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    node = tl.program_id(0).to(tl.int64)
    req_index = tl.load(req_indices_ptr + node)
    if tl.load(active_ptr + req_index) != 0:
        tallies = tallies_ptr + node * VOCAB
        known = known_ptr + req_index * known_stride
        prompt, entries = tl.load(sizes_ptr + req_index * 3), tl.load(sizes_ptr + req_index * 3 + 2)
        length = tl.load(lengths_ptr + req_index).to(tl.int32)
        for start in range(0, entries, BLOCK):
            entry = start + tl.arange(0, BLOCK)
            biased = tl.load(ids_ptr + req_index * _ENTRY + entry, entry < entries, 0)
            tl.atomic_add(tallies + biased, entry + 1, entry < entries, sem="relaxed")
        if tl.load(rates_ptr + req_index * 3) != 1:  # Only repetition counts the prompt.
            for start in range(0, prompt, BLOCK):
                early = start + tl.arange(0, BLOCK)
                read = tl.load(known + early, early < prompt, 0)
                tl.atomic_or(tallies + read, _IN_PROMPT, early < prompt, sem="relaxed")
        for start in range(prompt, length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            written = tl.load(known + index, index < length, 0)
            tl.atomic_add(tallies + written, _ONCE, index < length, sem="relaxed")

        batch_index, draft = tl.load(batch_indices_ptr + node), tl.arange(0, 64).to(tl.int64)
        on_path = (tl.load(ancestors_ptr + batch_index) >> draft) & 1 != 0
        # A node's own bit is the highest in its ancestor mask.
        first_draft = batch_index - tl.max(tl.where(on_path, draft, 0))
        drafted = tl.load(tokens_ptr + first_draft + draft, on_path, 0)
        tl.atomic_add(tallies + drafted, _ONCE, on_path, sem="relaxed")


@triton.jit
def _penalize(
    tallies_ptr,
    logits_ptr,
    req_indices_ptr,
    positions_ptr,
    active_ptr,
    rates_ptr,
    sizes_ptr,
    biases_ptr,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    node, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    req_index = tl.load(req_indices_ptr + node)
    if tl.load(active_ptr + req_index) != 0:
        tally = tl.load(tallies_ptr + node * VOCAB + token, token < VOCAB, 0)
        x = tl.load(logits_ptr + node * STRIDE + token, token < VOCAB, 0).to(tl.float32)
        position = tl.load(positions_ptr + node)
        late = (position >= tl.load(sizes_ptr + req_index * 3 + 1)).to(tl.int64)
        entry = tally & _ENTRY
        x += tl.load(biases_ptr + (req_index * 2 + late) * _ENTRY + entry - 1, entry > 0, 0.0)
        repetition = tl.load(rates_ptr + req_index * 3)
        x = tl.where(tally != entry, tl.where(x < 0, x * repetition, x / repetition), x)
        count = ((tally >> 12) & 0xFFFFF).to(tl.float32)
        x -= tl.where(count > 0, tl.load(rates_ptr + req_index * 3 + 1), 0.0)
        x -= count * tl.load(rates_ptr + req_index * 3 + 2)
        tl.store(tallies_ptr + node * VOCAB + token, x.to(tl.int32, bitcast=True), token < VOCAB)


def penalize(
    logits: Tensor,  # [nodes, vocab]; nodes may be strided
    req_indices: Tensor,  # this and the next two are [nodes]
    batch_indices: Tensor,  # each node's index in the flat batch
    positions: Tensor,  # the position of the token to be sampled
    histories: Histories,
    penalties: PenaltyTables,
) -> Tensor:
    """Returns the biased and then penalised logits, or zeros for an inactive request."""
    nodes, vocab = logits.shape
    tallies = torch.zeros(nodes, vocab, dtype=torch.int32, device=logits.device)
    _tally_history[(nodes,)](
        tallies,
        req_indices,
        batch_indices,
        histories.known,
        histories.lengths,
        histories.tokens,
        histories.ancestors,
        penalties.active,
        penalties.rates,
        penalties.sizes,
        penalties.ids,
        histories.known.stride(0),
        vocab,
        _TOKENS,
    )
    _penalize[(nodes, triton.cdiv(vocab, _LOGITS))](
        tallies,
        logits,
        req_indices,
        positions,
        penalties.active,
        penalties.rates,
        penalties.sizes,
        penalties.biases,
        logits.stride(0),
        vocab,
        _LOGITS,
        num_warps=8,
    )
    return tallies.view(torch.float32)


def penalize_ref(
    logits: Tensor,
    req_indices: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    histories: Histories,
    penalties: PenaltyTables,
) -> Tensor:
    out = torch.zeros_like(logits, dtype=torch.float32)
    for node, (req_index, batch_index) in enumerate(
        zip(req_indices.tolist(), batch_indices.tolist(), strict=True)
    ):
        if not penalties.active[req_index]:
            continue
        repetition, presence, frequency = penalties.rates[req_index].tolist()
        prompt, late, entries = penalties.sizes[req_index].tolist()
        mask = int(histories.ancestors[batch_index])
        path = [batch_index + 1 - mask.bit_length() + j for j in range(64) if mask >> j & 1]
        history = torch.cat(
            [histories.known[req_index, : histories.lengths[req_index]], histories.tokens[path]]
        )
        x = out[node].copy_(logits[node])
        biases = penalties.biases[req_index, int(positions[node] >= late), :entries]
        x[penalties.ids[req_index, :entries].long()] += biases
        x[history] = torch.where(x[history] < 0, x[history] * repetition, x[history] / repetition)
        written, counts = history[prompt:].unique(return_counts=True)
        x[written] = x[written] - presence - frequency * counts
    return out
