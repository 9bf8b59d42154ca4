import math

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.sampling.noise import gumbel_ref
from batchspec_kernels.spec.ngrams import BUCKET_SHAPE

both = pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])


def empty_table():
    return torch.zeros(2**20, dtype=torch.int64)


def record(kernels, table, history, req_index, own_from, shared_from, end):
    req_index, own_from, shared_from, end = (
        torch.tensor([x]) for x in (req_index, own_from, shared_from, end)
    )
    kernels.record_ngrams(
        table, history, req_index, torch.arange(len(history)), own_from, shared_from, end
    )


def propose(kernels, table, history, lengths, limits, temperature=0.0):
    req_indices = torch.arange(len(history))
    settings = torch.tensor([[temperature, 0, 1, 0]] * len(req_indices))
    lengths, limits = torch.tensor(lengths), torch.tensor(limits)
    drafts = kernels.continue_ngrams(
        table, history, req_indices, req_indices, lengths, limits, req_indices + 7, settings, 4
    )
    return [out.tolist() for out in drafts]


@both
def test_prompts_serve_their_own_request_and_outputs_serve_all(kernels):
    prompt, output = list(range(100, 120)), list(range(200, 220))
    history = torch.zeros(3, 48, dtype=torch.int32)
    history[0, :42] = torch.tensor([*prompt, *output, 103, 104])
    history[1, :2] = torch.tensor([103, 104])
    history[2, :2] = torch.tensor([203, 204])
    table = empty_table()
    record(kernels, table, history, 0, 0, 20, 40)
    tokens, buckets = propose(kernels, table, history, [42, 2, 2], [4, 4, 3])
    assert tokens[0] == [105, 106, 107, 108]
    assert buckets[1] == [-1] * 4
    assert (tokens[2][:3], buckets[2][3]) == ([205, 206, 207], -1)


@both
def test_the_usual_continuation_outvotes_the_latest(kernels):
    history = torch.tensor([[5, 1], [5, 1], [5, 1], [5, 2], [5, 0]], dtype=torch.int32)
    table = empty_table()
    for req_index in range(4):
        record(kernels, table, history, req_index, 1, 1, 2)
    assert propose(kernels, table, history, [1] * 5, [0, 0, 0, 0, 1])[0][4][0] == 1


def test_both_kernels_match_their_references():
    history = torch.randint(3, (2, 40), dtype=torch.int32) * 70_001
    table, ref_table = empty_table(), empty_table()
    for req_index in range(2):
        for end in range(1, 31):  # a token a call, since votes within one call may race
            record(TRITON, table, history, req_index, end - 1, 8, end)
            record(REFERENCE, ref_table, history, req_index, end - 1, 8, end)
    assert torch.equal(table, ref_table)
    for temperature in (0.0, 0.8):
        for lengths in ([30, 30], [2, 17], [35, 40]):
            ours = propose(TRITON, table, history, lengths, [4, 3], temperature)
            assert ours == propose(REFERENCE, table, history, lengths, [4, 3], temperature)
            assert all(0 <= bucket < math.prod(BUCKET_SHAPE) for bucket in ours[1][0])


@both
def test_a_full_counter_halves_all_of_its_contexts(kernels):
    history, table = torch.tensor([[5, 1], [5, 2]], dtype=torch.int32), empty_table()
    for req_index in range(2):
        record(kernels, table, history, req_index, 1, 1, 2)
    shared = table[len(table) // 2 :]
    shared[shared != 0] |= 0xFFFF
    record(kernels, table, history, 0, 1, 1, 2)
    counts = sorted((shared[shared != 0] & 0xFFFFFF).tolist())
    assert counts == [1 << 16 | 128 << 8 | 128, 2 << 16 | 127 << 8 | 127]


@both
def test_the_noise_chooses_among_continuations_that_are_as_usual(kernels):
    history, table = (
        torch.tensor([[5, 1 + req_index % 2] for req_index in range(12)]).int(),
        empty_table(),
    )
    for req_index in range(2):
        record(kernels, table, history, req_index, 1, 1, 2)
    drafts = propose(kernels, table, history, [1] * 12, [1] * 12, temperature=1.0)[0]
    noise = gumbel_ref(torch.arange(12)[:, None] + 7, torch.tensor(1), torch.tensor([1, 2]))
    assert [draft[0] for draft in drafts[2:]] == (1 + noise.argmax(1))[2:].tolist()
