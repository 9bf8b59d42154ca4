"""Builds the flat batch on the device, where the true lengths and the chosen drafts are."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from batchspec.batch import Batch, RequestRows, owners
from batchspec.engine.rows import upload
from batchspec.engine.scheduler import Plan
from batchspec.engine.selection import Chosen
from batchspec_kernels.attention import Segments
from batchspec_kernels.paging import slots_of


class Layout:
    """The step's inputs, at fixed addresses so that graphs can read them."""

    def __init__(self, state: RequestRows, spare_row: int, requests: int, tokens: int) -> None:
        device = state.tokens.device
        self._state, self._spare_row = state, spare_row
        self._planned = torch.zeros(4, requests, dtype=torch.int64, device=device)
        self.rows, self._chunks, self.decoding, budget = self._planned
        self.budget = budget[0]
        self.rows.fill_(spare_row)
        per_request = torch.zeros(4, requests, dtype=torch.int64, device=device)
        starts, counts, cached, uncached = per_request
        ids, positions, slots, ancestors = torch.zeros(4, tokens, dtype=torch.int64, device=device)
        segments = Segments(
            self.rows, starts, counts, cached, uncached, ancestors, state.page_table
        )
        self._batch = Batch(ids, positions, slots, segments)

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

    def batch(self, size: int) -> Batch:
        whole = self._batch
        segments = replace(whole.segments, ancestors=whole.segments.ancestors[:size])
        return Batch(whole.tokens[:size], whole.positions[:size], whole.slots[:size], segments)

    def build(self, size: int, chosen: Chosen | None) -> None:
        """Fill `batch(size)`. A request that has just reached its limit gets no tokens."""
        state, batch = self._state, self.batch(size)
        segments = batch.segments
        segments.cached.copy_(state.cached[self.rows])
        segments.uncached.copy_(self._chunks * (state.lengths < state.limits)[self.rows])
        segments.counts.copy_(segments.uncached + chosen.counts if chosen else segments.uncached)
        segments.starts.copy_(segments.counts.cumsum(0) - segments.counts)

        request, offset, used = owners(segments.counts, size)
        row, index = self.rows[request], (segments.cached[request] + offset) * used
        batch.slots.copy_(slots_of(state.page_table, row, index).masked_fill(~used, -1))
        batch.tokens.copy_(state.tokens[row, index])
        batch.positions.copy_(index)
        segments.ancestors.zero_()
        if chosen:
            draft = offset - segments.uncached[request]
            is_draft, at = used & (draft >= 0), (request, draft.clamp(min=0))
            batch.tokens.copy_(chosen.tokens[at].where(is_draft, batch.tokens))
            batch.positions.add_((chosen.depths[at] - 1 - draft) * is_draft)
            segments.ancestors.copy_(chosen.ancestors[at] * is_draft)
