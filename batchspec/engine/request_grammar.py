"""Tracks each request's state in its grammar, and fills the token bitmask of each node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)
from numpy.typing import NDArray


def failure_of(matcher: LLMatcher) -> str:
    cause = matcher.get_error().splitlines()[0]
    return "the structure allows no further token" if cause == "NoExtensionBias" else cause


class GrammarState:
    """One request's state in a grammar. Between steps it has consumed only accepted tokens."""

    def __init__(self, start: LLMatcher, vocab: int) -> None:
        self.words = -(-vocab // 32)  # the int32 words in one bitmask
        self.matcher, self.read = start.deep_copy(), 0
        self.failure: str | None = None  # why the latest node that allowed no token did so
        self._start = start

    def restart(self, output: list[int]) -> None:
        self.matcher, self.read = self._start.deep_copy(), len(output)
        self.matcher.consume_tokens(output)

    def walk(self, tree: "Tree", masks: NDArray[np.int32]) -> None:
        """Fill a tree's bitmasks, one node at a time.

        If llguidance fails at a node, that node allows no token. So the request fails only if it
        reaches the node, as it would without drafts.
        """
        masks[tree.first : tree.first + 1 + len(tree.drafts)] = 0
        for node, ancestors in enumerate([0, *tree.ancestors], tree.first):
            if self.matcher.is_error():  # A matcher never recovers from an error.
                self.restart(tree.output)
            path = [token for j, token in enumerate(tree.drafts) if ancestors >> j & 1]
            read = self.matcher.try_consume_tokens(path) if path else 0
            if read == len(path):
                fill_next_token_bitmask(self.matcher, masks, node)
            if self.matcher.is_error():
                masks[node], self.failure = 0, failure_of(self.matcher)
            elif read:
                self.matcher.rollback(read)


@dataclass(slots=True)
class Tree:
    """A request's root and drafts in one step."""

    grammar: GrammarState
    output: list[int]
    first: int  # the root's index among the step's nodes; the drafts follow
    drafts: list[int]
    ancestors: list[int]


class BitmaskFiller:
    """Fills a step's bitmasks, in parallel threads for all requests whose drafts do not branch."""

    def __init__(self) -> None:
        self._threads = LLExecutor()

    def fill(self, trees: Sequence[Tree], masks: NDArray[np.int32]) -> None:
        """Write a mask for every node that can be reached."""
        behind = trees
        while behind := [tree for tree in behind if tree.grammar.read < len(tree.output)]:
            tokens = [(tree.grammar.matcher, tree.output[tree.grammar.read]) for tree in behind]
            self._threads.consume_token_par(tokens)
            for tree in behind:
                tree.grammar.read += 1

        roots, chains, branching = [], [], []
        for tree in trees:
            if not tree.drafts:
                roots.append((tree.grammar.matcher, tree.first))
            elif tree.ancestors[-1] == (1 << len(tree.drafts)) - 1:
                chains.append((tree.grammar.matcher, tree.first, tree.drafts))
            else:
                branching.append(tree)
        if roots:
            fill_next_token_bitmask_par(self._threads, roots, masks)
        if chains:
            # The library skips the nodes below a draft that it rejects.
            masks[[first + 1 + j for _, first, drafts in chains for j in range(len(drafts))]] = 0
            fill_next_token_bitmask_par_with_draft_tokens(self._threads, chains, masks)
        for tree in [tree for tree in trees if tree.grammar.matcher.is_error()] + branching:
            tree.grammar.walk(tree, masks)
