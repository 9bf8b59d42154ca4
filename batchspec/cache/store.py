"""The device's half of the cache: every state tensor and page table, the drafter's too."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.layout import CacheLayout, Placement, StatePlacement
from batchspec.cache.manager import CacheUpdates
from batchspec.cache.spec import KVSpec, StateSpec, StateView
from batchspec.device.transfer import upload
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.recurrent.state import RecurrentState


class CacheStore:
    """The buffer is never cleared: a slot is read only after its present owner has written it."""

    def __init__(
        self,
        layout: CacheLayout,
        blocks: int,
        target_layers: int,  # The layout's first layers are the target's, the rest the drafter's.
        table_shape: tuple[int, int],  # request indices, and pages of the longest request
        draft_states: Tensor,  # [request indices, size] what the drafter carries to the next step
        kernels: Kernels,
    ) -> None:
        self.draft_states, self._kernels = draft_states, kernels
        shape = (layout.planes, 2, blocks, layout.plane_bytes // 2)
        self._buffer = draft_states.new_empty(shape, dtype=torch.uint8)
        self._tables = draft_states.new_zeros(layout.tables, *table_shape, dtype=torch.int32)
        requests = table_shape[0]
        self._state_tables = self._tables.new_zeros(2, requests, layout.state_blocks)
        self._state_positions = self._tables.new_zeros(2, requests, dtype=torch.int64)
        layers = [self._view(placement) for placement in layout.placements]
        self.target = layers[:target_layers]
        self.drafter = [layer for layer in layers[target_layers:] if isinstance(layer, PagedKV)]

    def update(self, updates: CacheUpdates) -> None:
        device = self._tables.device
        if len(updates.pages):
            table, req_index, page, block = upload(updates.pages, np.int64, device).T
            self._tables[table, req_index, page] = block.int()
        for which, rows in enumerate((updates.states, updates.snapshots)):
            if len(rows):
                entries = upload(rows, np.int64, device)
                self._state_tables[which, entries[:, 0]] = entries[:, 2:].int()
                # A new request's snapshot position starts where it does, which means none.
                self._state_positions[which:, entries[:, 0]] = entries[:, 1]
        if len(updates.copies):
            words = self._buffer.view(torch.int64)
            for source, to in upload(updates.copies, np.int64, device):  # Each takes a temporary.
                words.index_copy_(2, to, words.index_select(2, source))

    def scramble_first_block(self) -> None:
        """Gives block 0 varied and finite KV, for timing steps before any request has run."""
        generator = torch.Generator(self._buffer.device).manual_seed(0)
        for page in (kv.data[:, 0] for kv in self.target if isinstance(kv, PagedKV)):
            page.copy_(torch.randn(page.shape, generator=generator, device=page.device))

    def commit(self, metadata: AttentionMetadata, paths: Tensor | None, counts: Tensor) -> None:
        """Leaves the target's state as if only the accepted tokens of this step had run.

        `paths` is None for chains, whose accepted drafts are already in place. A rejected draft's
        KV or recurrent input needs no undoing, since the next step overwrites it.
        """
        if paths is not None:
            drafts_at = metadata.context_lens + metadata.draft_offsets
            for layer in self.target:
                assert isinstance(layer, PagedKV)
                self._kernels.compact_paths(layer, metadata.req_indices, drafts_at, paths, counts)
        if self._state_tables.shape[2]:  # The step stored each matrix at its last committed page.
            positions, req_indices = self._state_positions[0], metadata.req_indices
            reached = (metadata.context_lens + metadata.draft_offsets) // PAGE_SIZE * PAGE_SIZE
            positions[req_indices] = reached.where(metadata.query_lens > 0, positions[req_indices])

    def _view(self, place: Placement | StatePlacement) -> StateView:
        if isinstance(place, StatePlacement):
            cells, tables = self._buffer.flatten(0, 1), self._state_tables
            return RecurrentState(place.spec, cells, place.offset, tables, self._state_positions)
        spec = place.spec
        own = slice(place.offset // 2, (place.offset + spec.page_bytes) // 2)
        data = self._buffer[place.plane, :, :, own].view(spec.dtype).unflatten(2, spec.page_shape)
        return PagedKV(data, self._tables[place.table])


def scratch_cache(
    specs: Sequence[StateSpec],
    requests: int,
    pages: int,
    device: torch.device,
    one_pass: bool = False,
) -> list[StateView]:
    """Returns a cache for use outside the engine, in which each request has `pages` pages.

    With `one_pass`, equal layers share their memory, so only the last one's state remains.
    Recurrent layers always start from position 0.
    """
    table = torch.arange(requests * pages, dtype=torch.int32, device=device).view(requests, pages)

    def view(spec: StateSpec) -> StateView:
        if isinstance(spec, KVSpec):
            data = table.new_empty(2, requests * pages, *spec.page_shape, dtype=spec.dtype)
            return PagedKV(data, table)
        memory = table.new_empty(1, requests, spec.offsets()["end"], dtype=torch.uint8)
        own = (table[:, :1] // pages).repeat(2, 1, 1)
        return RecurrentState(spec, memory, 0, own, table.new_zeros(2, requests, dtype=torch.int64))

    return list(map(cache(view) if one_pass else view, specs))
