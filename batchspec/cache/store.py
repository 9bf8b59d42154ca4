"""The device's half of the cache: every state tensor and page table, the drafter's too."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchspec.cache.layout import CacheLayout, Placement
from batchspec.cache.spec import KVSpec
from batchspec.device.transfer import upload
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PagedKV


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
        layers = [self._view(placement) for placement in layout.placements]
        self.target, self.drafter = layers[:target_layers], layers[target_layers:]

    def update_tables(self, updates: NDArray[np.int64]) -> None:
        """Applies what `CacheManager.take_updates` returned."""
        if len(updates):
            table, req_index, page, block = upload(updates, np.int64, self._tables.device).T
            self._tables[table, req_index, page] = block.int()

    def commit(self, metadata: AttentionMetadata, paths: Tensor | None, counts: Tensor) -> None:
        """Leaves the target's state as if only the accepted tokens of this step had run.

        `paths` is None for chains, whose accepted drafts are already in place. A rejected draft's
        KV needs no undoing, since the next step overwrites it.
        """
        if paths is not None:
            drafts_at = metadata.context_lens + metadata.draft_offsets
            for layer in self.target:
                self._kernels.compact_paths(layer, metadata.req_indices, drafts_at, paths, counts)

    def _view(self, place: Placement) -> PagedKV:
        spec = place.spec
        own = slice(place.offset // 2, (place.offset + spec.page_bytes) // 2)
        data = self._buffer[place.plane, :, :, own].view(spec.dtype).unflatten(2, spec.page_shape)
        return PagedKV(data, self._tables[place.table])


def scratch_cache(
    specs: Sequence[KVSpec], requests: int, pages: int, device: torch.device, one_pass: bool = False
) -> list[PagedKV]:
    """Returns a cache for use outside the engine, in which each request has `pages` pages.

    With `one_pass`, layers of one shape share their memory, so only the last one's KV remains.
    """
    table = torch.arange(requests * pages, dtype=torch.int32, device=device).view(requests, pages)
    made: dict[object, PagedKV] = {}
    keys = [(s.page_shape, s.dtype) if one_pass else layer for layer, s in enumerate(specs)]
    for key, spec in zip(keys, specs, strict=True):
        if key not in made:
            data = table.new_empty(2, requests * pages, *spec.page_shape, dtype=spec.dtype)
            made[key] = PagedKV(data, table)
    return [made[key] for key in keys]
