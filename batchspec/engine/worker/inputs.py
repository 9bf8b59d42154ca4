"""Builds the flat batch on the device, where the true lengths and the chosen drafts are."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from batchspec.device.transfer import upload
from batchspec.drafters.step import RequestStates
from batchspec.engine.schedule.step import Plan, StepInput
from batchspec.layers.batch import Batch
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.batch import Nodes
from batchspec_kernels.spec.select import SelectedDrafts


class BatchBuffers:
    """The flat batch, at fixed addresses so that graphs can read it."""

    def __init__(self, requests: int, tokens: int, device: torch.device) -> None:
        # One tensor holds all that a pass reads, so one broadcast takes it to the other ranks.
        self.storage = torch.zeros(10 * requests + 5 * tokens, dtype=torch.int64, device=device)
        by_request = self.storage[: 10 * requests].view(10, requests)
        self._planned, (starts, counts, cached, uncached) = by_request.split([6, 4])
        self.req_indices, self._shared = self._planned[0], self._planned[4:]
        ids, positions, owners, kv_indices, ancestors = self.storage[10 * requests :].view(
            5, tokens
        )
        metadata = AttentionMetadata(self.req_indices, starts, counts, cached, uncached, ancestors)
        self._batch = Batch(ids, positions, owners, kv_indices, metadata)

    def batch(self, size: int, decode_only: bool = False, shared: bool = False) -> Batch:
        whole = self._batch
        metadata = replace(
            whole.metadata,
            ancestors=whole.metadata.ancestors[:size],
            decode_only=decode_only,
            shared=self._shared if shared else None,
        )
        ids, positions = whole.tokens[:size], whole.positions[:size]
        return Batch(ids, positions, whole.req_indices[:size], whole.kv_indices[:size], metadata)


class InputBuffers(BatchBuffers):
    """The step's inputs, from which rank 0 lays out the batch."""

    def __init__(
        self, state: RequestStates, padding_index: int, requests: int, tokens: int, kernels: Kernels
    ) -> None:
        super().__init__(requests, tokens, state.tokens.device)
        self._state, self._padding_index, self._kernels = state, padding_index, kernels
        self._chunks, self.decoding, budget = self._planned[1:4]
        self.budget = budget[0]
        self.req_indices.fill_(padding_index)
        self.nodes = Nodes(*self.storage.new_zeros(3, requests), *self.storage.new_zeros(3, tokens))

    def load(self, step: StepInput, budget: int) -> None:
        planned = np.zeros(self._planned.shape, np.int64)
        req_indices, chunks, decoding, budgets, prefix_lens, group_sizes = planned
        req_indices[:] = self._padding_index
        req_indices[: len(step.req_indices)] = step.req_indices
        chunks[: len(step.chunks)] = step.chunks
        decoding[: step.num_decoding] = 1
        budgets[0] = budget
        for first, size, tokens in step.groups.tolist():
            prefix_lens[first : first + size], group_sizes[first] = tokens, size
        self._planned.copy_(upload(planned, np.int64, self._planned.device))

    def draft_limits(self, max_drafts: int) -> Tensor:
        """Returns each request's most drafts that could all be accepted within its length limit."""
        room: Tensor = (self._state.limits - self._state.lengths)[self.req_indices] - 1
        return room.clamp(0, max_drafts).mul(self.decoding)

    def build(self, size: int, chosen: SelectedDrafts | None) -> None:
        """Fills `batch(size)` and `nodes`."""
        state, batch = self._state, self.batch(size)
        counts, drafts = (chosen.counts, chosen.drafts) if chosen else (None, None)
        sizes = (state.lengths, state.limits, state.cached)
        self._kernels.place_segments(batch.metadata, self.nodes, self._chunks, counts, *sizes)
        flat = (batch.tokens, batch.positions, batch.req_indices, batch.kv_indices)
        self._kernels.fill_batch(batch.metadata, self.nodes, state.tokens, drafts, *flat)

    def rehearse(self, size: int, vocab: int) -> None:
        """Fills `batch(size)` with varied tokens that read block 0, write no KV and emit none."""
        self.load(Plan().step_input(), 0)
        self.build(size, None)
        metadata, place = self._batch.metadata, torch.arange(size, device=self.req_indices.device)
        each = min(-(-size // len(self.req_indices)), PAGE_SIZE)
        metadata.query_starts.copy_(each * torch.arange(len(self.req_indices), device=place.device))
        metadata.query_starts.clamp_(max=size)
        metadata.query_lens.copy_((size - metadata.query_starts).clamp(max=each))
        metadata.draft_offsets.copy_(metadata.query_lens)
        self._batch.tokens[:size] = place * 7919 % vocab
        self.nodes.batch_indices[:size] = place
