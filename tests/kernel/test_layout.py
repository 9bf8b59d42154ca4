from dataclasses import astuple

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels import batch as layout
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.batch import Nodes
from batchspec_kernels.sampling.sample import NO_TOKEN

WIDTH, CONTEXT = 5, 192


def step(kernels, requests, drafted):
    """All that a random step writes, with decoding, prefill, ended and padding requests."""
    torch.manual_seed(requests)
    rows = torch.randperm(requests + 1)[:requests]
    cached = torch.randint(1, 60, (requests + 1,))
    role = torch.randint(5, (requests,))  # 0, 1: decoding; 2: a last chunk; 3: a chunk; 4: padding
    chunks = torch.where(role < 2, 1, torch.randint(1, 90, (requests,))) * (role < 4)
    lengths = cached.index_add(0, rows, chunks + 7 * (role == 3))
    limits = lengths + 20 * (torch.rand(requests + 1) < 0.8)
    counts = torch.randint(WIDTH + 1, (requests,)) * (role < 2) * (lengths < limits)[rows]
    history = torch.randint(1000, (requests + 1, CONTEXT)).int()
    drafts = torch.randint(1, 2**40, (3, requests, WIDTH + 1))
    size = int((chunks + counts).sum()) + 9

    *flat, ancestors = torch.full((5, size), 77)
    placed = AttentionMetadata(rows, *torch.full((4, requests), 77), ancestors)
    nodes = Nodes(*torch.full((3, requests), 77), *torch.full((3, size), 77))
    counts, drafts = (counts, drafts) if drafted else (None, None)
    kernels.place_segments(placed, nodes, chunks, counts, lengths, limits, cached)
    kernels.fill_batch(placed, nodes, history, drafts, *flat)
    emitted = torch.randint(-1, 1000, (requests, WIDTH + 3))[:, 2:]
    kept = (torch.rand(requests) * nodes.counts).ceil().long()
    kernels.advance_requests(placed, emitted, kept, history, lengths, cached)
    return [*astuple(placed), *astuple(nodes), *flat, history, lengths, cached]


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize("requests", [1, 2, 16, 37])
def test_a_steps_bookkeeping_matches_its_reference(monkeypatch, requests, drafted):
    monkeypatch.setattr(layout, "_REQUESTS", 16)
    torch.testing.assert_close(step(TRITON, requests, drafted), step(REFERENCE, requests, drafted))


def advance(kernels, tokens):
    """The history, length and cached count of a row of three tokens, once it has emitted these."""
    row, start, count, cached, uncached, ancestors = torch.tensor([[0], [0], [1], [2], [1], [0]])
    metadata = AttentionMetadata(row, start, count, cached, uncached, ancestors)
    state = (torch.full((1, CONTEXT), 7).int(), torch.tensor([3]), cached.clone())
    kernels.advance_requests(metadata, torch.tensor([tokens]), torch.tensor([len(tokens)]), *state)
    return [values[0].tolist() for values in state]


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_the_longest_accepted_run_is_committed_whole(kernels):
    tokens = list(range(100, 164))
    assert advance(kernels, tokens) == [[7] * 3 + tokens + [7] * (CONTEXT - 67), 67, 66]


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_a_failed_draw_leaves_a_real_token_for_the_step_in_flight(kernels):
    history, _, _ = advance(kernels, [5, NO_TOKEN])
    assert history[:6] == [7, 7, 7, 5, 0, 7]
