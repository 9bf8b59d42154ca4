"""Derives the size of a draft chain or tree from the `drafter.*` settings."""

from dataclasses import dataclass

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_DRAFTS, DrafterOptions

_AUTO_CHAIN, _AUTO_TREE, _AUTO_TREE_DEPTH = 5, 16, 6


@dataclass(frozen=True)
class TreeShape:
    max_drafts: int  # drafts proposed
    top_k: int  # the nodes expanded in each level, and also the children of each
    depth: int

    @classmethod
    def chain(cls, max_drafts: int) -> "TreeShape":
        return cls(max_drafts, 1, max_drafts)

    @classmethod
    def of(cls, options: DrafterOptions) -> "TreeShape":
        k, max_drafts, depth = options.top_k, options.tokens, options.depth
        # All expanded nodes must fit in one ancestor bit mask.
        deepest = min(MAX_DRAFTS, 1 + MAX_DRAFTS // k)
        if depth == "auto":
            wanted = (_AUTO_CHAIN if k == 1 else _AUTO_TREE) if max_drafts == "auto" else max_drafts
            needed = 1 + -(-(wanted - k) // k**2)
            depth = max(needed, min(wanted, _AUTO_TREE_DEPTH, deepest))
        candidates = k + (depth - 1) * k**2
        if max_drafts == "auto":
            max_drafts = min(candidates, max(depth, _AUTO_TREE))
        if depth > min(deepest, max_drafts):
            raise BatchspecError(
                f"drafter.depth={depth} is too deep: drafter.top_k={k} and {max_drafts} drafts "
                f"allow {min(deepest, max_drafts)} levels"
            )
        if max_drafts > candidates:
            raise BatchspecError(
                f"drafter.tokens={max_drafts}, but drafter.top_k={k} and drafter.depth={depth} "
                f"give only {candidates} drafts"
            )
        return cls(max_drafts, k, depth)

    @property
    def slots(self) -> int:
        """The KV slots that expanding the tree needs in the drafter's cache."""
        return (self.depth - 1) * self.top_k
