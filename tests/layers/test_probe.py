"""The start-up probe of batch invariance, on stand-ins for cuBLAS."""

import pytest
import torch

from batchspec.device.padding import PART_ROWS
from batchspec.models import products


@pytest.mark.parametrize("odd_size", [None, 32, 320, 1024])
def test_a_routers_rare_difference_at_one_batch_size_is_found(monkeypatch, odd_size):
    def product(x, weight):
        out = x[:, : len(weight)].clone()
        if len(x) == odd_size:
            out[x[:, 0] == 200] += 1  # one row of all rounds differently
        return out

    monkeypatch.setattr(products, "_cublas", product)
    x = torch.arange(PART_ROWS, dtype=torch.float16)[:, None].expand(-1, 16)
    assert products._cublas_is_invariant(x, x[:8]) == (odd_size is None)
