"""The device records that the engine and a drafter exchange. Tensors are int64 unless noted.

A tensor over requests has an entry for every request that a step could hold. The entries past the
step's own requests are padding: they point at a spare request index and count zero tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RequestStates:
    """The running requests. Each keeps one request index for as long as it runs."""

    tokens: Tensor  # [max_requests, context] int32: the prompt, then the output
    lengths: Tensor  # [max_requests] tokens known. The newest has no KV yet.
    cached: Tensor  # [max_requests] tokens with KV
    limits: Tensor  # [max_requests] the length at which the request ends
    keys: Tensor  # [max_requests] noise key
    serials: Tensor  # [max_requests] a number that differs for every admission
    settings: Tensor  # [max_requests, 4] fp32: temperature, top-k, top-p, min-p


@dataclass(frozen=True)
class Drafts:
    """A drafter's proposal: a tree of tokens under each request's newest token, the root."""

    tokens: Tensor  # [requests, max_drafts]
    parents: Tensor  # [requests, max_drafts] an earlier draft, or -1 for the root
    buckets: Tensor  # [requests, max_drafts] index into the drafter's priors, or -1 for no draft

    def widened(self, max_drafts: int) -> "Drafts":
        if not (spare := max_drafts - self.tokens.shape[1]):
            return self
        fills = [(self.tokens, 0), (self.parents, -1), (self.buckets, -1)]
        return Drafts(*(torch.nn.functional.pad(t, (0, spare), value=fill) for t, fill in fills))


@dataclass(frozen=True)
class Accepted:
    """What verification kept."""

    tokens: Tensor  # [requests, max_drafts + 1] the accepted drafts, then one more sampled token
    counts: Tensor  # [requests] tokens emitted; 0 while a prompt is being prefilled
    paths: Tensor  # [requests, max_drafts + 1] each accepted draft's index among its request's
    first: Tensor  # [requests] bool: these are the request's first tokens since it was admitted
