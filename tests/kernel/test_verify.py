import random

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from trees import ancestor_masks, random_parents

both = pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])


def walk(kernels, requests, width):
    """`requests` holds (the drafts' parents, their tokens, the samples at the root and drafts)."""
    nodes = torch.tensor([len(samples) for *_, samples in requests])
    starts = nodes.cumsum(0) - nodes
    samples = torch.tensor([token for *_, samples in requests for token in samples])
    tokens = torch.tensor([token for _, drafts, _ in requests for token in [99, 99, *drafts]])
    masks = torch.tensor([m for parents, *_ in requests for m in [0, 0, *ancestor_masks(parents)]])
    sizes = torch.tensor([2 + len(parents) for parents, *_ in requests])
    roots = sizes.cumsum(0) - sizes + 1
    return [
        out.tolist() for out in kernels.verify(samples, starts, nodes, roots, tokens, masks, width)
    ]


@both
def test_the_walk_follows_the_child_that_holds_the_sample(kernels):
    chain = (
        [-1, 0, 1],
        [5, 6, 7],
        [5, 9, 7, 8],
    )  # the third draft matches, but its parent does not
    tree = ([-1, -1, 0, 1], [5, 6, 7, 7], [6, 7, 7, 1, 2])
    emitted, counts, paths = walk(kernels, [chain, ([], [], []), tree, ([], [], [3])], 4)
    assert counts == [2, 0, 3, 1]
    assert [run[:count] for run, count in zip(emitted, counts, strict=True)] == [
        [5, 9],
        [],
        [6, 7, 2],
        [3],
    ]
    assert (paths[0][:1], paths[2][:2]) == ([0], [1, 3])


@both
def test_a_draft_that_holds_the_sample_is_rejected_unless_it_is_a_child(kernels):
    grandchild = ([-1, 0], [5, 6], [6, 1, 2])
    nephew = ([-1, -1, 1], [5, 6, 7], [5, 7, 1, 2])
    sibling = ([-1, -1], [5, 6], [5, 6, 1])
    emitted, counts, _ = walk(kernels, [grandchild, nephew, sibling], 3)
    runs = [run[:count] for run, count in zip(emitted, counts, strict=True)]
    assert runs == [[6], [5, 7], [5, 6]]


def test_verify_matches_its_reference_on_random_trees():
    rng = random.Random(0)
    requests = [
        (random_parents(rng, size), rng.choices([0, 1], k=size), rng.choices([0, 1], k=size + 1))
        for size in [*range(0, 64, 3)]
    ]
    requests.append((list(range(-1, 62)), [4] * 63, [4] * 64))
    ours = walk(TRITON, requests, 63)
    assert ours == walk(REFERENCE, requests, 63)
    assert ours[1][-1] == 64


@both
def test_an_accepted_path_is_copied_down_across_a_page_boundary(kernels, dtype):
    before = torch.randn(2, 6, 3, PAGE_SIZE, 24).to(dtype)
    page_table = torch.randperm(6).int().view(3, 2)
    rows, drafts_at = torch.tensor([2, 0, 1]), torch.tensor([14, 3, 9])
    paths = torch.tensor([[0, 2, 3, 5, 0], [0, 1, 0, 0, 0], [4, 4, 4, 4, 4]])
    cache, expected = before.clone(), before.clone()
    kernels.compact_paths(
        kv := PagedKV(cache, page_table), rows, drafts_at, paths, torch.tensor([5, 3, 0])
    )
    source, target = (kv.locate(rows[0], 14 + i) for i in (paths[0, :4], torch.arange(4)))
    moved = before[:, source[0], :, source[1]]
    expected[:, target[0], :, target[1]] = moved
    assert torch.equal(cache, expected)


@both
def test_each_requests_path_is_copied_within_its_own_pages(kernels):
    before = torch.randn(2, 8, 2, PAGE_SIZE, 8)
    page_table = torch.randperm(8).int().view(4, 2)
    rows, drafts_at = torch.tensor([3, 0, 2]), torch.tensor([5, 15, 20])
    paths, counts = torch.tensor([[1, 4, 0], [2, 0, 0], [0, 3, 0]]), torch.tensor([3, 2, 3])
    cache, expected = before.clone(), before.clone()
    kernels.compact_paths(kv := PagedKV(cache, page_table), rows, drafts_at, paths, counts)
    for row, first, path, count in zip(rows, drafts_at, paths, counts.tolist(), strict=True):
        source, target = (
            kv.locate(row, first + i) for i in (path[: count - 1], torch.arange(count - 1))
        )
        moved = before[:, source[0], :, source[1]]
        expected[:, target[0], :, target[1]] = moved
    assert torch.equal(cache, expected)
