"""What a step commits to the cache's tensors."""

import torch

from batchspec.cache.layout import CacheLayout
from batchspec.cache.spec import KVSpec
from batchspec.cache.store import CacheStore
from batchspec_kernels import REFERENCE
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.recurrent.state import RecurrentSpec


def test_a_recurrent_state_advances_to_the_last_page_boundary_before_the_drafts():
    layers = [KVSpec(1, 2, torch.float32, 0), RecurrentSpec(1, 1, 4, 2, torch.float32)]
    store = CacheStore(CacheLayout.of(layers), 8, 2, (3, 4), torch.zeros(3, 0), REFERENCE)
    # The first request fills a page, the second only with drafts, and the third does not run.
    metadata = AttentionMetadata(
        req_indices=torch.tensor([2, 0, 1]),
        query_starts=torch.tensor([0, 1, 5]),
        query_lens=torch.tensor([1, 4, 0]),
        context_lens=torch.tensor([2 * PAGE_SIZE - 1, 2 * PAGE_SIZE - 2, 2 * PAGE_SIZE]),
        draft_offsets=torch.tensor([1, 1, 0]),
        ancestors=torch.tensor([0, 0, 1, 3, 7]),
    )
    store.commit(metadata, None, torch.tensor([1, 4, 0]))
    assert store.target[1].positions[0].tolist() == [PAGE_SIZE, 0, 2 * PAGE_SIZE]
