"""The flat batch that every model reads. Tensors are int64 unless noted."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchspec_kernels.attention.metadata import AttentionMetadata, owners

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Batch:
    """It holds each request's uncached tokens, then its drafts.

    A batch remembers what was derived from it, so its tensors must not change once a layer has
    read it. A step makes a new one over the same buffers.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens] A draft's position is the root's plus its depth.
    req_indices: Tensor  # [tokens] each token's request
    kv_indices: Tensor  # [tokens] where in its request's KV the token goes; -1 for padding
    metadata: AttentionMetadata
    _plans: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of_texts(cls, tokens: Tensor, lengths: Tensor) -> "Batch":
        """Returns a batch of whole texts, one after another, that have nothing cached."""
        requests = torch.arange(len(lengths), device=tokens.device)
        starts, cached = lengths.cumsum(0) - lengths, torch.zeros_like(requests)
        no_trees = torch.zeros_like(tokens)
        metadata = AttentionMetadata(requests, starts, lengths, cached, lengths, no_trees)
        req_indices, positions, _ = owners(lengths, len(tokens))
        return cls(tokens, positions, req_indices, positions, metadata)

    def plan(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """Returns a work list, which the first layer with this key makes for the others."""
        if key not in self._plans:
            self._plans[key] = make()
        plan: Plan = self._plans[key]
        return plan

    @cached_property
    def token_mask(self) -> Tensor:
        """[tokens] False for padding, which has token 0 and writes no KV."""
        return (self.kv_indices >= 0) | (self.tokens > 0)
