"""Sample, then match: draw the target's token after every node, and keep the drafts that agree."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchspec.device.padding import PART_ROWS
from batchspec.drafters.step import Accepted, RequestStates
from batchspec.engine.logits.logprobs import LogprobsComputer, NodeLogprobs, PrefillLogprobs, Span
from batchspec.engine.logits.penalties import PenaltyProcessor
from batchspec.engine.schedule.step import Plan
from batchspec.engine.worker.features import SamplingFeatures
from batchspec.engine.worker.target import TargetPass
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.batch import Nodes

if TYPE_CHECKING:
    from batchspec.engine.logits.grammar_masks import GrammarMasks


class Verifier:
    """What a sampling feature needs is built when a step first uses it."""

    def __init__(
        self,
        target: TargetPass,
        state: RequestStates,
        requests: int,
        max_drafts: int,
        kernels: Kernels,
    ) -> None:
        self._target, self._state, self._kernels = target, state, kernels
        self._device = state.lengths.device
        self._masks: GrammarMasks | None = None
        # Each row tells the host the tokens emitted, the drafts verified, then the tokens.
        self.report = state.lengths.new_zeros(requests, max_drafts + 3)
        paths = torch.zeros_like(self.report[:, 2:], memory_format=torch.contiguous_format)
        counts = state.lengths.new_zeros(requests)
        self.accepted = Accepted(self.report[:, 2:], counts, paths, counts.bool())

    @cached_property
    def _penalty_processor(self) -> PenaltyProcessor:
        return PenaltyProcessor(self._state, self._kernels)

    @cached_property
    def _logprobs_computer(self) -> LogprobsComputer:
        return LogprobsComputer(self._target.capacity, self._device, self._kernels)

    def prepare(self, plan: Plan, features: SamplingFeatures, batch: Batch, nodes: Nodes) -> None:
        """Call it between laying out the step and its forward pass."""
        if features.penalized:
            self._penalty_processor.load(plan)
        if features.mask_words:
            if self._masks is None:
                # This import loads the grammar library.
                from batchspec.engine.logits.grammar_masks import GrammarMasks

                sizes = (self._target.capacity, features.mask_words)
                self._masks = GrammarMasks(*sizes, self._device, self._kernels)
            self._masks.watch(batch, nodes)

    def fill_masks(self, plan: Plan) -> float:
        """Returns the seconds of the host's work."""
        assert self._masks is not None
        return self._masks.fill(plan)

    def run(
        self, batch: Batch, nodes: Nodes, decoding: Tensor, size: int, features: SamplingFeatures
    ) -> None:
        """Fills `accepted` and `report`. `size` is at least the number of nodes."""
        metadata = batch.metadata
        samples = [  # Sampling in parts bounds the memory that logits take.
            self._sample(batch, nodes, slice(start, min(start + PART_ROWS, size)), features)
            for start in range(0, size, PART_ROWS)
        ]
        tokens, counts, paths = self._kernels.verify(
            torch.cat(samples),
            nodes.starts,
            nodes.counts,
            nodes.roots,
            batch.tokens,
            metadata.ancestors,
            self.accepted.paths.shape[1] - 1,
        )
        drafts = metadata.query_lens - metadata.draft_offsets
        torch.cat([counts[:, None], drafts[:, None], tokens], dim=1, out=self.report)
        self.accepted.counts.copy_(counts)
        self.accepted.paths.copy_(paths)
        self.accepted.first.copy_((counts > 0) & (decoding == 0))

    def node_logprobs(self, plan: Plan, nodes: Nodes, size: int, top: int) -> NodeLogprobs:
        accepted = self.accepted
        return self._logprobs_computer.of_nodes(
            plan, nodes, accepted.counts, accepted.paths, size, top
        )

    def prefill_logprobs(
        self, spans: list[Span], batch: Batch, pad: Callable[[int], int]
    ) -> PrefillLogprobs:
        return self._logprobs_computer.of_spans(
            spans, batch.metadata.query_starts, self._target.logits, pad
        )

    def _sample(
        self, batch: Batch, nodes: Nodes, part: slice, features: SamplingFeatures
    ) -> Tensor:
        state, logits = self._state, self._target.logits(nodes.batch_indices[part])
        if features.top is not None:
            self._logprobs_computer.measure(logits, part, features.top)
        if features.mask_words:
            assert self._masks is not None
            self._masks.apply(logits, part)
        if features.penalized:
            tokens = self._penalty_processor.sample(logits, batch, nodes, part)
        else:
            noise = (nodes.req_indices[part], nodes.positions[part], state.keys, state.settings)
            tokens = self._kernels.sample(logits, *noise)
        if features.top is not None:
            self._logprobs_computer.choose(logits, part, tokens)
        return tokens
