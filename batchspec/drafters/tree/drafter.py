"""Grows drafts a level at a time: EAGLE-2's dynamic tree, which with one child is a chain.

A node's score is the log probability of its whole path. Each level expands the best nodes of the
level before, and the best nodes of all levels are proposed. The expanded nodes' KV lies after the
root, one level after another, until the drafter overwrites it with what the target accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from batchspec.device.padding import PART_ROWS
from batchspec.drafters.neural.confidence import buckets_of, priors
from batchspec.drafters.protocol import DraftContext, DrafterNeeds
from batchspec.drafters.step import Accepted, Drafts, RequestStates
from batchspec.drafters.tree.levels import Levels
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels


class TreeDrafter(ABC):
    """A drafter that runs a network once for each level."""

    num_proposers = 1
    needs: DrafterNeeds

    def __init__(
        self,
        shape: TreeShape,
        kernels: Kernels,
        logits: Callable[[Tensor], Tensor],  # of the network's states
        ids: Tensor | None,  # the logits' token ids, if not their indices
    ) -> None:
        self.max_drafts, self.branches = shape.max_drafts, shape.top_k > 1
        self.depths = tuple(range(1, shape.depth + 1))
        self.priors = priors()
        self._top_k, self._kernels, self._logits, self._ids = shape.top_k, kernels, logits, ids

    @abstractmethod
    def expand(
        self, context: DraftContext, batch: Batch, draft_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs one level, in which all requests have the same number of tokens, used or not.

        `draft_states` are what each token's parent passed on, or for a root what the last step
        left. Returns the states for the logits, and what each token passes on.
        """

    @abstractmethod
    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None: ...

    def propose(
        self, context: DraftContext, req_indices: Tensor, limits: Tensor, depth: int
    ) -> Drafts:
        state, k, requests = context.requests, self._top_k, len(req_indices)
        newest = (state.lengths[req_indices] - 1).clamp(min=0)
        root = (newest - self.needs.lookahead).clamp(min=0)
        levels = Levels(req_indices, root, limits, depth, k)
        drawn = newest + torch.arange(1, depth + 1, device=req_indices.device)[:, None]  # positions

        # These describe the frontier, which is [requests, 1] and later [requests, k].
        tokens = state.tokens[req_indices, newest].long()[:, None]
        draft_states = context.draft_states[req_indices]
        nodes, masks = torch.full_like(tokens, -1), torch.zeros_like(tokens)
        scores = torch.zeros_like(tokens, dtype=torch.float32)
        found: list[tuple[Tensor, ...]] = []  # the arguments of `_rerank`, for each level
        recorded = 0
        for level in range(depth):
            size = tokens.shape[1]
            states, draft_states = self.expand(
                context, levels.batch(level, tokens, masks), draft_states
            )
            tokens, logprobs = self._children(state, states, req_indices, drawn[level])
            logprobs.masked_fill_(levels.unused[level, :, :size, None], -torch.inf)
            scores, tokens = (scores[:, :, None] + logprobs).flatten(1), tokens.flatten(1)
            parents, depths = _repeated(nodes, k), torch.full_like(tokens, level)
            found.append((tokens, parents, depths, logprobs.flatten(1), scores))
            if level + 1 == depth:
                break
            if self.branches:
                scores, best = (t[:, :k] for t in scores.sort(dim=1, descending=True, stable=True))
                tokens, masks = tokens.gather(1, best), masks.gather(1, best // k)
                firsts = torch.arange(0, requests * size, size, device=req_indices.device)
                draft_states = draft_states[(firsts[:, None] + best // k).flatten()]
                nodes = recorded + best
            else:
                nodes = nodes + 1
            masks, recorded = masks | levels.bits[level], recorded + size * k
        return self._rerank(*(torch.cat(parts, 1) for parts in zip(*found, strict=True)))

    def _children(
        self, state: RequestStates, states: Tensor, req_indices: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns tokens and log probabilities, [requests, frontier, k], made in slices."""
        size = len(states) // len(req_indices)
        per_node = (states, _repeated(req_indices, size), _repeated(positions, size))
        parts = [
            self._kernels.rank_drafts(
                self._logits(x),
                self._ids,
                req_index,
                position,
                state.keys,
                state.settings,
                self._top_k,
            )
            for x, req_index, position in zip(*(t.split(PART_ROWS) for t in per_node), strict=True)
        ]
        tokens, logprobs = (torch.cat(t) if len(t) > 1 else t[0] for t in zip(*parts, strict=True))
        return tokens.view(len(req_indices), size, -1), logprobs.view(len(req_indices), size, -1)

    def _rerank(
        self, tokens: Tensor, parents: Tensor, levels: Tensor, logprobs: Tensor, scores: Tensor
    ) -> Drafts:
        buckets = buckets_of(logprobs, levels).masked_fill(scores == -torch.inf, -1)
        drafts = Drafts(tokens, parents, buckets)
        if self.branches:
            # No child outscores its parent and the sort is stable, so parents stay in front.
            order = scores.argsort(dim=1, descending=True, stable=True)
            parents = order.argsort(1).gather(1, parents.clamp(min=0)).where(parents >= 0, -1)
            best = order[:, : self.max_drafts]
            drafts = Drafts(*(t.gather(1, best) for t in (tokens, parents, buckets)))
        return drafts.widened(self.max_drafts)


def _repeated(values: Tensor, times: int) -> Tensor:
    return values.repeat_interleave(times, -1) if times > 1 else values
