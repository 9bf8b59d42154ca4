"""Layers of any shapes and windows share one buffer, and never each other's bytes."""

import random
from dataclasses import replace

import pytest
import torch

from batchspec.cache.footprint import Footprint
from batchspec.cache.layout import CacheLayout
from batchspec.cache.manager import CacheManager
from batchspec.cache.spec import KVSpec
from batchspec.cache.store import CacheStore
from batchspec_kernels import REFERENCE
from batchspec_kernels.attention.paging import pages_for

FULL = KVSpec(4, 256, torch.bfloat16)
GEMMA3_4B = [replace(FULL, window=0 if layer % 6 == 5 else 1024) for layer in range(34)]


def test_equal_layers_get_one_table_and_waste_nothing():
    layout = CacheLayout.of([FULL] * 32)
    assert (layout.tables, layout.block_bytes) == (1, 32 * FULL.page_bytes)


def test_a_narrow_drafter_shares_planes():
    layout = CacheLayout.of([FULL] * 32 + [replace(FULL, kv_heads=1)] * 8)
    assert (layout.tables, layout.planes) == (1, 34)


def test_gemma_3_holds_a_fifth_of_its_kv_at_16k_tokens():
    layout, tokens = CacheLayout.of(GEMMA3_4B), 16_384
    manager = CacheManager(layout, 10_000)
    allocation, peak = manager.admit(0, manager.find_prefix([], 0)), 0
    for cached, end in [*((n, n + 2048) for n in range(0, tokens, 2048)), (tokens, tokens + 1)]:
        manager.slide(allocation, cached)
        assert manager.reserve(allocation, end)
        peak = max(peak, held := manager.pool.total - manager.pool.free)
    every_layer = pages_for(tokens) * sum(spec.page_bytes for spec in GEMMA3_4B)
    assert round(held * layout.block_bytes / every_layer, 2) == 0.20
    assert peak <= Footprint(layout, step_slots=2048).blocks(tokens)


@pytest.mark.parametrize("seed", range(20))
def test_no_two_layers_or_requests_overlap(seed):
    rng = random.Random(seed)
    dtypes = [torch.float32, torch.float16, torch.int8]
    kinds = [
        KVSpec(rng.randint(1, 3), rng.choice([2, 8]), rng.choice(dtypes), rng.choice([0, 20, 40]))
        for _ in range(3)
    ]
    layout = CacheLayout.of(rng.choices(kinds, k=rng.randint(1, 14)))
    manager, layers = CacheManager(layout, 4 * layout.tables), len(layout.placements)
    store = CacheStore(layout, manager.pool.total, layers, (2, 2), torch.zeros(2, 0), REFERENCE)
    for req_index in range(2):
        assert manager.reserve(manager.admit(req_index, manager.find_prefix([], 0)), 32)
    assert manager.pool.free == 0
    store.update(manager.take_updates())
    owners = [(kv, half, page) for kv in store.target for half in kv.data for page in range(4)]
    for mark, (kv, half, page) in enumerate(owners):
        half[kv.page_table.flatten()[page]] = mark
    for mark, (kv, half, page) in enumerate(owners):
        assert (half[kv.page_table.flatten()[page]] == mark).all()
