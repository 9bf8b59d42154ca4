"""Grows drafts a level at a time: EAGLE-2's dynamic tree, which with one child is a chain.

A node's score is the log chance of its whole path. Each level expands the best nodes of the level
before, and the best nodes of all levels are proposed. The expanded nodes' KV lies after the root,
a level after another, until the drafter overwrites it with what the target accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from batchspec.device.padding import PART_ROWS
from batchspec.drafters.confidence import kinds_of, priors
from batchspec.drafters.protocol import DraftContext, Needs
from batchspec.drafters.tree.levels import Levels
from batchspec.drafters.tree.shape import TreeShape
from batchspec.layers.batch import Accepted, Batch, Drafts, RequestRows
from batchspec_kernels import Kernels


class TreeDrafter(ABC):
    """A drafter that runs a network once for each level."""

    rivals = 1
    needs: Needs

    def __init__(
        self,
        shape: TreeShape,
        kernels: Kernels,
        logits: Callable[[Tensor], Tensor],  # of the network's states
        ids: Tensor | None,  # the logits' token ids, if not their indices
    ) -> None:
        self.width, self.branches = shape.width, shape.top_k > 1
        self.depths = tuple(range(1, shape.depth + 1))
        self.priors = priors()
        self._top_k, self._kernels, self._logits, self._ids = shape.top_k, kernels, logits, ids

    @abstractmethod
    def expand(
        self, context: DraftContext, batch: Batch, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run one level, in which all requests have as many places, used or not.

        `features` [tokens, needs.features] are what each token's parent passed on, or for a root
        the request's. Returns the states for the logits, and what each token passes on.
        """

    @abstractmethod
    def observe(self, context: DraftContext, batch: Batch, accepted: Accepted) -> None: ...

    def propose(self, context: DraftContext, rows: Tensor, limits: Tensor, depth: int) -> Drafts:
        state, k, requests = context.rows, self._top_k, len(rows)
        newest = (state.lengths[rows] - 1).clamp(min=0)
        root = (newest - self.needs.lookahead).clamp(min=0)
        levels = Levels(state.page_table, rows, root, limits, depth, k)
        drawn = newest + torch.arange(1, depth + 1, device=rows.device)[:, None]  # positions

        # The frontier, [requests, 1] and later [requests, k].
        tokens, features = state.tokens[rows, newest].long()[:, None], context.features[rows]
        nodes, masks = torch.full_like(tokens, -1), torch.zeros_like(tokens)
        scores = torch.zeros_like(tokens, dtype=torch.float32)
        found: list[tuple[Tensor, ...]] = []  # per level: tokens, parents, depths, chances, scores
        recorded = 0
        for level in range(depth):
            size = tokens.shape[1]
            states, features = self.expand(context, levels.batch(level, tokens, masks), features)
            tokens, chances = self._children(state, states, rows, drawn[level])
            chances.masked_fill_(levels.unused[level, :, :size, None], -torch.inf)
            scores, tokens = (scores[:, :, None] + chances).flatten(1), tokens.flatten(1)
            parents, depths = _repeated(nodes, k), torch.full_like(tokens, level)
            found.append((tokens, parents, depths, chances.flatten(1), scores))
            if level + 1 == depth:
                break
            if self.branches:
                scores, best = (t[:, :k] for t in scores.sort(dim=1, descending=True, stable=True))
                tokens, masks = tokens.gather(1, best), masks.gather(1, best // k)
                firsts = torch.arange(0, requests * size, size, device=rows.device)
                features = features[(firsts[:, None] + best // k).flatten()]
                nodes = recorded + best
            else:
                nodes = nodes + 1
            masks, recorded = masks | levels.bits[level], recorded + size * k
        return self._rerank(*(torch.cat(parts, 1) for parts in zip(*found, strict=True)))

    def _children(
        self, state: RequestRows, states: Tensor, rows: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens and log chances, [requests, frontier, k]. Slices bound the logits' memory."""
        size = len(states) // len(rows)
        per_node = (states, _repeated(rows, size), _repeated(positions, size))
        parts = [
            self._kernels.rank_drafts(
                self._logits(x), self._ids, row, position, state.keys, state.settings, self._top_k
            )
            for x, row, position in zip(*(t.split(PART_ROWS) for t in per_node), strict=True)
        ]
        tokens, chances = (torch.cat(t) if len(t) > 1 else t[0] for t in zip(*parts, strict=True))
        return tokens.view(len(rows), size, -1), chances.view(len(rows), size, -1)

    def _rerank(
        self, tokens: Tensor, parents: Tensor, levels: Tensor, chances: Tensor, scores: Tensor
    ) -> Drafts:
        kinds = kinds_of(chances, levels).masked_fill(scores == -torch.inf, -1)
        drafts = Drafts(tokens, parents, kinds)
        if self.branches:
            # No child outscores its parent and the sort is stable, so parents stay in front.
            order = scores.argsort(dim=1, descending=True, stable=True)
            parents = order.argsort(1).gather(1, parents.clamp(min=0)).where(parents >= 0, -1)
            best = order[:, : self.width]
            drafts = Drafts(*(t.gather(1, best) for t in (tokens, parents, kinds)))
        return drafts.widened(self.width)


def _repeated(values: Tensor, times: int) -> Tensor:
    return values.repeat_interleave(times, -1) if times > 1 else values
