"""The device records of a step, shared by the engine, the drafters and the models.

Tensors are int64 unless noted. Per-request tensors have one entry for every row that the engine
could fill; entries past the step's requests point at a spare row and count zero tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata, owners
from batchspec_kernels.attention.paging import slots_of


@dataclass(frozen=True)
class RequestStates:
    """The state of the running requests. Each keeps one row for as long as it runs."""

    tokens: Tensor  # [max_requests, context] int32: the prompt, then the output
    page_table: Tensor  # [max_requests, pages a row] int32
    lengths: Tensor  # [max_requests] tokens known. The newest has no KV yet.
    cached: Tensor  # [max_requests] tokens with KV
    limits: Tensor  # [max_requests] the length at which the request ends
    keys: Tensor  # [max_requests] noise key
    serials: Tensor  # [max_requests] differs for every admission
    settings: Tensor  # [max_requests, 4] fp32: temperature, top-k, top-p, min-p


@dataclass(frozen=True)
class Drafts:
    """A drafter's proposal: a tree of tokens under each request's newest token, the root."""

    tokens: Tensor  # [requests, width]
    parents: Tensor  # [requests, width] an earlier draft, or -1 for the root
    buckets: Tensor  # [requests, width] index into the drafter's priors, or -1 for no draft

    def widened(self, width: int) -> "Drafts":
        if not (spare := width - self.tokens.shape[1]):
            return self
        fills = [(self.tokens, 0), (self.parents, -1), (self.buckets, -1)]
        return Drafts(*(torch.nn.functional.pad(t, (0, spare), value=fill) for t, fill in fills))


@dataclass(frozen=True)
class Batch:
    """The flat batch: for each request its uncached tokens, then its drafts."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens] a draft's is the root's plus its depth
    slots: Tensor  # [tokens] where the token's KV goes; -1 for padding
    metadata: AttentionMetadata

    @classmethod
    def of_texts(cls, tokens: Tensor, lengths: Tensor, pages: int) -> "Batch":
        """Whole texts, one after another, for an empty cache in which each has `pages` pages."""
        req_indices = torch.arange(len(lengths), device=tokens.device)
        table = torch.arange(len(req_indices) * pages, device=tokens.device).int().view(-1, pages)
        starts, cached = lengths.cumsum(0) - lengths, torch.zeros_like(req_indices)
        metadata = AttentionMetadata(
            req_indices, starts, lengths, cached, lengths, torch.zeros_like(tokens), table
        )
        req_index, index, _ = owners(lengths, len(tokens))
        return cls(tokens, index, slots_of(table, req_index, index), metadata)


@dataclass(frozen=True)
class Accepted:
    """What verification kept."""

    tokens: Tensor  # [requests, width + 1] the accepted drafts, then one more sampled token
    counts: Tensor  # [requests] tokens emitted; 0 while a prompt is being prefilled
    paths: Tensor  # [requests, width + 1] the accepted drafts' indices in their segment's drafts
    first: Tensor  # [requests] bool: the request's first tokens since it was admitted
