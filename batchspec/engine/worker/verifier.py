"""Sample, then match: draw the target's token after every node, and keep the drafts that agree."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchspec.device.padding import PART_ROWS
from batchspec.engine.logits.logprobs import NodeScores, PromptScores, Scorer
from batchspec.engine.logits.penalties import Adjuster
from batchspec.engine.schedule.scheduler import Plan
from batchspec.engine.worker.features import Extras
from batchspec.engine.worker.target import TargetPass
from batchspec.layers.batch import Accepted, Batch, RequestRows
from batchspec_kernels import Kernels
from batchspec_kernels.batch import Nodes

if TYPE_CHECKING:
    from batchspec.engine.logits.grammar_masks import Masks


class Verifier:
    """What the extras need is built when a step first uses it."""

    def __init__(
        self, target: TargetPass, state: RequestRows, requests: int, width: int, kernels: Kernels
    ) -> None:
        self._target, self._state, self._kernels = target, state, kernels
        self._device = state.lengths.device
        self._masks: Masks | None = None
        # Per request: tokens emitted, drafts verified, then the tokens. The host reads this.
        self.report = state.lengths.new_zeros(requests, width + 3)
        paths = torch.zeros_like(self.report[:, 2:], memory_format=torch.contiguous_format)
        counts = state.lengths.new_zeros(requests)
        self.accepted = Accepted(self.report[:, 2:], counts, paths, counts.bool())

    @cached_property
    def _adjuster(self) -> Adjuster:
        return Adjuster(self._state, self._kernels)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._target.capacity, self._device, self._kernels)

    def prepare(self, plan: Plan, extras: Extras, batch: Batch, nodes: Nodes) -> None:
        """Call it between laying out the step and its forward pass."""
        if extras.adjusted:
            self._adjuster.load(plan)
        if extras.mask_words:
            if self._masks is None:
                from batchspec.engine.logits.grammar_masks import (
                    Masks,  # it loads the grammar library
                )

                sizes = (self._target.capacity, extras.mask_words)
                self._masks = Masks(*sizes, self._device, self._kernels)
            self._masks.watch(batch, nodes)

    def fill_masks(self, plan: Plan) -> None:
        assert self._masks is not None
        self._masks.fill(plan)

    def run(self, batch: Batch, nodes: Nodes, decoding: Tensor, size: int, extras: Extras) -> None:
        """Fill `accepted` and `report`. `size` is at least the number of nodes."""
        segments = batch.segments
        samples = [  # in parts, which bounds the memory that logits take
            self._sample(batch, nodes, slice(start, min(start + PART_ROWS, size)), extras)
            for start in range(0, size, PART_ROWS)
        ]
        tokens, counts, paths = self._kernels.verify(
            *(torch.cat(samples), nodes.starts, nodes.counts, nodes.roots),
            *(batch.tokens, segments.ancestors, self.accepted.paths.shape[1] - 1),
        )
        drafts = segments.counts - segments.uncached
        torch.cat([counts[:, None], drafts[:, None], tokens], dim=1, out=self.report)
        self.accepted.counts.copy_(counts)
        self.accepted.paths.copy_(paths)
        self.accepted.first.copy_((counts > 0) & (decoding == 0))

    def node_scores(self, plan: Plan, nodes: Nodes, size: int, top: int) -> NodeScores:
        accepted = self.accepted
        return self._scorer.of_nodes(plan, nodes, accepted.counts, accepted.paths, size, top)

    def prompt_scores(self, plan: Plan, batch: Batch, pad: Callable[[int], int]) -> PromptScores:
        return self._scorer.of_prompts(plan, batch.segments.starts, self._target.logits, pad)

    def _sample(self, batch: Batch, nodes: Nodes, part: slice, extras: Extras) -> Tensor:
        state, logits = self._state, self._target.logits(nodes.places[part])
        if extras.top is not None:
            self._scorer.measure(logits, part, extras.top)
        if extras.mask_words:
            assert self._masks is not None
            self._masks.apply(logits, part)
        if extras.adjusted:
            tokens = self._adjuster.sample(logits, batch, nodes, part)
        else:
            noise = (nodes.rows[part], nodes.positions[part], state.keys, state.settings)
            tokens = self._kernels.sample(logits, *noise)
        if extras.top is not None:
            self._scorer.choose(logits, part, tokens)
        return tokens
