"""The prefix cache and the pool of blocks."""

import random

import pytest
import torch

from batchspec.cache.layout import CacheLayout
from batchspec.cache.manager import CacheManager
from batchspec.cache.pool import BlockPool, extend_hashes
from batchspec.cache.spec import KVSpec
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.recurrent.state import RecurrentSpec


def filled(windows, pages, lookahead=0, states=0):
    """A manager in which one request holds and has published this many pages.

    With `states`, the model has a recurrent layer too, and the pool has room for that many states.
    """
    layers = [KVSpec(1, 2, torch.float32, window) for window in windows]
    layout = CacheLayout.of(layers + [RecurrentSpec(1, 1, 4, 2, torch.float32)] * bool(states))
    blocks = pages * layout.tables + states * layout.state_blocks
    manager, hashes = CacheManager(layout, blocks, lookahead), []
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


def test_equal_pages_after_different_prefixes_have_different_hashes():
    first, second = [], []
    extend_hashes(first, [1] * PAGE_SIZE + [3] * PAGE_SIZE, 0)
    extend_hashes(second, [2] * PAGE_SIZE + [3] * PAGE_SIZE, 0)
    assert len({*first, *second}) == 4


def test_a_hit_costs_no_free_block_only_while_another_request_holds_it():
    manager, allocation, hashes = filled([0], 3)
    assert manager.find_prefix(hashes, 2 * PAGE_SIZE).blocks_in_use == 2
    manager.free(allocation)
    hit = manager.find_prefix(hashes, 2 * PAGE_SIZE)
    assert (hit.tokens, hit.blocks_in_use) == (2 * PAGE_SIZE, 0)


def test_a_page_is_freed_just_when_its_last_token_leaves_the_window():
    manager, allocation, _ = filled([20], 4)
    last_reader = PAGE_SIZE - 1 + 19  # This token is the last to see the first page.
    manager.slide(allocation, last_reader)
    assert manager.pool.free == 0
    manager.slide(allocation, last_reader + 1)
    assert manager.pool.free == 1


def test_a_snapshot_is_taken_once_and_a_hit_ends_there():
    manager, allocation, hashes = filled([0], 4, states=4)
    for written in (1, 0):
        manager.snapshot(allocation, hashes, PAGE_SIZE)
        assert len(manager.take_updates().snapshots) == written
    hit = manager.find_prefix(hashes, 3 * PAGE_SIZE)
    assert (hit.tokens, hit.paged_tokens) == (PAGE_SIZE, 3 * PAGE_SIZE)


def test_a_snapshot_that_was_used_outlives_one_that_was_only_written():
    manager, allocation, hashes = filled([0], 4, states=4)
    manager.snapshot(allocation, hashes, PAGE_SIZE)
    manager.take_updates()
    manager.admit(1, manager.find_prefix(hashes, PAGE_SIZE))
    manager.snapshot(allocation, hashes, 2 * PAGE_SIZE)
    manager.take_updates()
    manager.pool.allocate(1)
    assert manager.find_prefix(hashes, 4 * PAGE_SIZE).tokens == PAGE_SIZE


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
