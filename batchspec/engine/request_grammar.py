"""Tracks each request's state in its grammar, and fills the token bitmask of each node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)
from numpy.typing import NDArray

_REQUESTS_PER_LEXER = 64


def failure_of(matcher: LLMatcher) -> str:
    cause = matcher.get_error().splitlines()[0]
    return "the structure allows no further token" if cause == "NoExtensionBias" else cause


def has_error(matcher: LLMatcher) -> bool:
    """Computes a mask first, since llguidance reports some errors only then."""
    matcher.compute_bitmask()
    return matcher.is_error()


class CompiledGrammar:
    """Makes each request's state in one grammar.

    The copies of a matcher share its lexer, which caches states for them all. But it has one lock
    and a limit on its size, and once it has failed, every copy fails. So only a few requests share
    one, and the threads that fill masks then seldom wait for each other.
    """

    def __init__(self, new_matcher: Callable[[], LLMatcher], vocab: int) -> None:
        self._new_matcher, self._vocab = new_matcher, vocab
        self.start, self._copies = new_matcher(), 0

    def __call__(self) -> "GrammarState":
        if self._copies == _REQUESTS_PER_LEXER:
            self.start, self._copies = self._new_matcher(), 0
        self._copies += 1
        return GrammarState(self.start, self._new_matcher, self._vocab)


class GrammarState:
    """One request's state in a grammar. Between steps it has consumed only accepted tokens."""

    def __init__(self, start: LLMatcher, new_matcher: Callable[[], LLMatcher], vocab: int) -> None:
        self.words = -(-vocab // 32)  # the int32 words in one bitmask
        self.start, self.matcher, self.read = start, start.deep_copy(), 0
        self.failure: str | None = None  # why the latest node that allowed no token did so
        self._new_matcher = new_matcher

    def restart(self, output: list[int]) -> None:
        self.matcher, self.read = self.start.deep_copy(), len(output)
        self.matcher.consume_tokens(output)

    def walk(self, tree: "Tree", masks: NDArray[np.int32]) -> None:
        """Fills a tree's bitmasks, one node at a time.

        A matcher never recovers from an error, and another request or node may have caused it. If
        a new matcher fails at a node too, that node allows no token. So the request fails only if
        it reaches the node, as it would alone and without drafts.
        """
        for node, ancestors in enumerate([0, *tree.ancestors], tree.first):
            path = [token for j, token in enumerate(tree.drafts) if ancestors >> j & 1]
            self._fill(path, masks, node)
            if self.matcher.is_error():
                self.start = self._new_matcher()
                self.restart(tree.output)
                self._fill(path, masks, node)
            if self.matcher.is_error():
                masks[node], self.failure = 0, failure_of(self.matcher)

    def _fill(self, path: list[int], masks: NDArray[np.int32], node: int) -> None:
        read = self.matcher.try_consume_tokens(path) if path else 0
        fill_next_token_bitmask(self.matcher, masks, node)  # This reveals a failed lexer.
        if read < len(path):
            masks[node] = 0
        if read and not self.matcher.is_error():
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
        """Writes a mask for every node that can be reached."""
        # Each thread takes a contiguous part of the list, so this order gives it few lexers.
        behind = trees = sorted(trees, key=lambda tree: id(tree.grammar.start))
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
        # A lexer that fails on a draft rejects it, and reports no error.
        drafted = {tree.grammar.start for tree in trees if tree.drafts}
        failed = {start for start in drafted if has_error(start)}
        spoiled = [t for t in trees if t.grammar.matcher.is_error() or t.grammar.start in failed]
        for tree in {tree.first: tree for tree in spoiled + branching}.values():
            tree.grammar.walk(tree, masks)
