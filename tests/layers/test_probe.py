"""The start-up probe of batch invariance, on stand-ins for cuBLAS."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from batchspec.device.padding import PART_ROWS
from batchspec.layers.linear import cublas
from batchspec.layers.linear.autotune import cancelling_probe, probe_inputs


@pytest.mark.parametrize("odd_size", [None, 32, 320, 1024])
def test_a_routers_rare_difference_at_one_batch_size_is_found(monkeypatch, odd_size):
    def matmul(x, weight):
        out = x[:, : len(weight)].clone()
        if len(x) == odd_size:
            out[x[:, 0] == 200] += 1  # one row of all rounds differently
        return out

    monkeypatch.setattr(cublas, "cublas_matmul", matmul)
    x = torch.arange(PART_ROWS, dtype=torch.float16)[:, None].expand(-1, 16)
    assert cublas.is_batch_invariant(x, x[:8]) == (odd_size is None)


def test_a_difference_that_ordinary_results_round_away_is_found(monkeypatch):
    def matmul(x, weight):
        return (x.double() @ weight.double().T + 2**-60 * len(x)).bfloat16()

    monkeypatch.setattr(cublas, "cublas_matmul", matmul)
    x = probe_inputs(PART_ROWS, 64, torch.bfloat16, torch.device("cpu"))
    assert cublas._parts_agree(x, x[:8]) and not cublas.is_batch_invariant(x, x[:8])


@pytest.mark.parametrize("inputs", [512, 515])
def test_a_cancelling_sum_shows_its_order_in_most_results(inputs):
    x, weight = cancelling_probe(probe_inputs(8, inputs, torch.bfloat16, torch.device("cpu")), 32)
    assert (x.double() @ weight.double().T).abs().max() < 1e-9
    terms = (x[:, None].float() * weight.float()).unbind(2)
    assert (sum(terms).bfloat16() != sum(reversed(terms)).bfloat16()).float().mean() > 0.5


@pytest.mark.filterwarnings("ignore:torch.backends.cuda.preferred_blas_library")
def test_two_threads_never_interleave_the_process_wide_switches(monkeypatch):
    """The first thread's matmul gives the second a chance to start, which must then wait."""
    switches, seen, started = torch.backends.cuda.matmul, [], threading.Event()
    before = switches.allow_bf16_reduced_precision_reduction_split_k

    def matmul(x, weight, out):
        if first := not seen:
            seen.append("first")
            pool.submit(cublas.cublas_matmul, x, weight)
            started.wait(0.2)
        started.set()
        seen.append((first, switches.allow_bf16_reduced_precision_reduction_split_k))

    monkeypatch.setattr(cublas, "matmul_ref", matmul)
    with ThreadPoolExecutor(1) as pool:
        cublas.cublas_matmul(torch.ones(1, 1), torch.ones(1, 1))
    assert seen == ["first", (True, False), (False, False)]
    assert switches.allow_bf16_reduced_precision_reduction_split_k == before
