"""The prefix cache and the pool of blocks."""

import random

import pytest
import torch

from batchspec.cache.layout import CacheLayout
from batchspec.cache.manager import CacheManager
from batchspec.cache.pool import BlockPool, extend_hashes
from batchspec.cache.spec import KVSpec
from batchspec_kernels.attention.paging import PAGE_SIZE


def filled(windows, pages, lookahead=0):
    """A manager in which one request holds and has published this many pages."""
    layout = CacheLayout.of([KVSpec(1, 2, torch.float32, window) for window in windows])
    manager, hashes = CacheManager(layout, pages * layout.tables, lookahead), []
    extend_hashes(hashes, range(pages * PAGE_SIZE), 0)
    allocation = manager.admit(0, manager.find_prefix([], 0))
    manager.reserve(allocation, pages * PAGE_SIZE)
    manager.publish(allocation, hashes, pages * PAGE_SIZE)
    return manager, allocation, hashes


@pytest.mark.parametrize("seed", range(40))
def test_a_hit_is_the_longest_prefix_from_which_every_group_can_resume(seed):
    rng = random.Random(seed)
    windows, lookahead = sorted(rng.sample([0, 1, 17, 33, 70], rng.randint(1, 3))), seed % 2
    manager, allocation, hashes = filled(windows, 12, lookahead)
    evicted = {(rng.randrange(len(windows)), rng.randrange(12)) for _ in range(rng.randint(0, 5))}
    for group, page in evicted:
        manager.pool.release(allocation.pages[group][page])
    while manager.pool.free:
        manager.pool.allocate(1)

    def resumable(tokens):
        for group, window in enumerate(windows):
            oldest = max(0, tokens - lookahead - window + 1) if window else 0
            if any((group, key // PAGE_SIZE) in evicted for key in range(oldest, tokens)):
                return False
        return True

    most = rng.randint(150, 12 * PAGE_SIZE)
    expected = max(filter(resumable, range(0, most + 1, PAGE_SIZE)))
    assert manager.find_prefix(hashes, most).tokens == expected


def test_a_reservation_that_does_not_fit_takes_nothing():
    manager, allocation, _ = filled([0, 20], 4)
    manager.slide(allocation, 4 * PAGE_SIZE)
    assert manager.pool.free == 2
    assert not manager.reserve(allocation, 6 * PAGE_SIZE)
    assert (manager.pool.free, allocation.slots) == (2, 4 * PAGE_SIZE)
    assert manager.reserve(allocation, 5 * PAGE_SIZE)


def test_forgetting_prefixes_leaves_every_block_free_exactly_once():
    pool = BlockPool(4)
    idle, in_use = pool.allocate(2), pool.allocate(1)
    pool.publish(idle, b"idle")
    pool.publish(in_use, b"in use")
    pool.release(idle)
    pool.forget_prefixes()
    pool.release(in_use)
    assert pool.free == 4
    assert sorted(pool.allocate(4).blocks) == [0, 1, 2, 3]
