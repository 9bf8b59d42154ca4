"""What rank 0's runner tells the other ranks of a split model, and the stages that they run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.cache.manager import CacheUpdates
from batchspec.cache.store import CacheStore
from batchspec.engine.limits import Limits
from batchspec.engine.worker.inputs import BatchBuffers
from batchspec.layers.split import WHOLE, Split
from batchspec.models.protocol import Model, forward, scratch_batch
from batchspec_kernels.attention.metadata import AttentionMetadata


@dataclass(frozen=True)
class RankSetup:
    """The sizes of rank 0's buffers, which the other ranks' must have too."""

    limits: Limits
    graphs: bool
    trees: bool
    requests: int
    tokens: int
    table_shape: tuple[int, int]


class Ranks:
    """A model on one rank, which has nobody to tell. `Team` overrides every method."""

    split: Split = WHOLE

    def check_agreement(self, target: Model) -> None:
        """Waits until every rank has loaded its slice, and proves that they compute alike."""

    def release(self) -> int | None:
        """Has the others drop their caches and graphs. Returns the least free bytes among them."""
        return None

    def build(self, setup: RankSetup) -> None:
        """Has the others build their caches."""

    def announce(self, method: str, stage: str, arguments: tuple[object, ...]) -> None:
        """Has the others use a stage, if they have it, through this method of `GraphRunner`."""

    def guard(self, is_step: bool = True) -> AbstractContextManager[None]:
        """Encloses work that needs all ranks. If one has failed it raises, so nothing is used."""
        return nullcontext()

    def joint_pass(self, lengths: Sequence[int]) -> AbstractContextManager[None]:
        """Encloses a forward pass outside any step, and has the other ranks run it too."""
        return nullcontext()

    def close(self) -> None:
        """Ends the other ranks."""


def commit_cache(
    cache: CacheStore,
    split: Split,
    metadata: AttentionMetadata,
    paths: Tensor,
    counts: Tensor,
    trees: bool,
) -> None:
    """The other ranks need not hear which drafts of a chain were kept: the next batch shows it."""
    if trees:
        cache.commit(metadata, split.broadcast(paths), split.broadcast(counts))
    else:
        cache.commit(metadata, None, counts)


def follow_pass(target: Model, lengths: list[int]) -> None:
    """Runs a follower's part of `Ranks.joint_pass`, without tokens, since rank 0 embeds them."""
    tokens = torch.zeros(sum(lengths), dtype=torch.int64, device=target.device)
    forward(target, *scratch_batch(target, tokens, lengths))


class FollowerStages:
    """The stages of `Runner` that touch the target's layers or cache, under the same names."""

    def __init__(self, target: Model, split: Split, setup: RankSetup) -> None:
        limits, self._trees = setup.limits, setup.trees
        self._target, self._split = target, split
        self._inputs = BatchBuffers(setup.requests, setup.tokens, target.device)
        self._counts = self._inputs.storage.new_zeros(setup.requests)
        self._paths = self._counts.new_zeros(setup.requests, limits.max_drafts + 1)
        no_drafter = torch.zeros(0, device=target.device)
        self._cache = CacheStore(
            limits.cache,
            limits.blocks,
            len(target.states),
            setup.table_shape,
            no_drafter,
            target.kernels,
        )

    def _scramble(self) -> None:
        self._cache.scramble_first_block()

    def _update(self, updates: CacheUpdates) -> None:
        self._cache.update(updates)

    def _forward(self, tokens: int, decode_only: bool, shared: bool = False) -> None:
        self._split.broadcast(self._inputs.storage)
        forward(self._target, self._inputs.batch(tokens, decode_only, shared), self._cache.target)

    def _forward_shared(self, tokens: int, decode_only: bool) -> None:
        self._forward(tokens, decode_only, shared=True)

    def _commit(self, drafted: bool) -> None:
        metadata, trees = self._inputs.batch(0).metadata, drafted and self._trees
        commit_cache(self._cache, self._split, metadata, self._paths, self._counts, trees)
