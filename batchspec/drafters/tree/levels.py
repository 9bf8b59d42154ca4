"""Where the nodes that a tree drafter expands lie: the root, then `top_k` places for each level.

That does not depend on what is drafted, so it is worked out for all levels at once.
"""

import torch
from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec_kernels.attention.metadata import AttentionMetadata


class Levels:
    def __init__(
        self,
        req_indices: Tensor,  # This and the next two are [requests].
        root: Tensor,  # the root's KV index, which is also its position
        limits: Tensor,  # slots after the root
        depth: int,
        top_k: int,
    ) -> None:
        self._req_indices = req_indices
        level = torch.arange(depth, device=req_indices.device)[:, None]
        column = torch.arange(top_k, device=req_indices.device)
        sizes = (level * top_k).clamp(1, top_k)
        before = (level * top_k + (1 - top_k)).clamp(min=0)
        # [depth, requests]
        self._starts = sizes * torch.arange(len(req_indices), device=req_indices.device)
        self._counts = (limits + 1 - before).clamp(min=0).minimum(sizes) * (limits > level)
        self._cached = root + before
        self._uncached = root + 1 - self._cached
        # [depth, requests, top_k]
        self.unused = column >= self._counts[:, :, None]
        self._kv_indices = (self._cached[:, :, None] + column).masked_fill_(self.unused, -1)
        self._owners = req_indices[:, None].expand_as(self._kv_indices)
        self._positions = torch.where(self.unused, 0, (root + level)[:, :, None])
        self.bits = 1 << (level * top_k + column)  # [depth, top_k] the next level's ancestor bits

    def batch(self, level: int, tokens: Tensor, ancestors: Tensor) -> Batch:
        """The tokens and their masks are [requests, 1] for the roots, else [requests, top_k]."""
        metadata = AttentionMetadata(
            req_indices=self._req_indices,
            query_starts=self._starts[level],
            query_lens=self._counts[level],
            context_lens=self._cached[level],
            draft_offsets=self._uncached[level],
            ancestors=ancestors.flatten(),
            decode_only=tokens.shape[1] == 1,
        )
        positions, owners, kv_indices = (
            t[level, :, : tokens.shape[1]].flatten().contiguous()
            for t in (self._positions, self._owners, self._kv_indices)
        )
        return Batch(tokens.flatten(), positions, owners, kv_indices, metadata)
