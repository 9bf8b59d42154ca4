"""Builds the flat batch on the device, where the true lengths and the chosen drafts are."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from batchspec.device.transfer import upload
from batchspec.engine.schedule.scheduler import Plan
from batchspec.layers.batch import Batch, RequestRows
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import Segments
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.batch import Nodes
from batchspec_kernels.spec.select import Chosen


class Layout:
    """The step's inputs, at fixed addresses so that graphs can read them."""

    def __init__(
        self, state: RequestRows, spare_row: int, requests: int, tokens: int, kernels: Kernels
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=state.tokens.device)

        self._state, self._spare_row, self._kernels = state, spare_row, kernels
        self._planned = zeros(4, requests)
        self.rows, self._chunks, self.decoding, budget = self._planned
        self.budget = budget[0]
        self.rows.fill_(spare_row)
        starts, counts, cached, uncached = zeros(4, requests)
        ids, positions, slots, ancestors = zeros(4, tokens)
        segments = Segments(
            self.rows, starts, counts, cached, uncached, ancestors, state.page_table
        )
        self._batch = Batch(ids, positions, slots, segments)
        self.nodes = Nodes(*zeros(3, requests), *zeros(3, tokens))

    def load(self, plan: Plan, budget: int) -> None:
        planned = np.zeros(self._planned.shape, np.int64)
        rows, chunks, decoding, budgets = planned
        seats = plan.seats
        rows[:] = self._spare_row
        rows[: len(seats)] = [seat.row for seat in seats]
        chunks[: len(seats)] = [1] * len(plan.decoding) + plan.chunks
        decoding[: len(plan.decoding)] = 1
        budgets[0] = budget
        self._planned.copy_(upload(planned, np.int64, self._planned.device))

    def draft_limits(self, width: int) -> Tensor:
        """[requests] most drafts that could all be accepted within the length limit."""
        room: Tensor = (self._state.limits - self._state.lengths)[self.rows] - 1
        return room.clamp(0, width).mul(self.decoding)

    def batch(self, size: int, single: bool = False) -> Batch:
        whole = self._batch
        segments = replace(whole.segments, ancestors=whole.segments.ancestors[:size], single=single)
        return Batch(whole.tokens[:size], whole.positions[:size], whole.slots[:size], segments)

    def build(self, size: int, chosen: Chosen | None) -> None:
        """Fill `batch(size)` and `nodes`."""
        state, batch = self._state, self.batch(size)
        counts, drafts = (chosen.counts, chosen.drafts) if chosen else (None, None)
        sizes = (state.lengths, state.limits, state.cached)
        self._kernels.place_segments(batch.segments, self.nodes, self._chunks, counts, *sizes)
        flat = (batch.tokens, batch.positions, batch.slots)
        self._kernels.fill_batch(batch.segments, self.nodes, state.tokens, drafts, *flat)

    def rehearse(self, size: int, vocab: int) -> None:
        """Fill `batch(size)` with varied tokens that read page 0, write no KV and emit nothing."""
        self.load(Plan(), 0)
        self.build(size, None)
        segments, place = self._batch.segments, torch.arange(size, device=self.rows.device)
        each = min(-(-size // len(self.rows)), PAGE_SIZE)
        segments.starts.copy_(each * torch.arange(len(self.rows), device=place.device))
        segments.starts.clamp_(max=size)
        segments.counts.copy_((size - segments.starts).clamp(max=each))
        segments.uncached.copy_(segments.counts)
        self._batch.tokens[:size] = place * 7919 % vocab
        self.nodes.places[:size] = place
