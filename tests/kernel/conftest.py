"""Each kernel runs compiled on a GPU, or else in Triton's interpreter, whose bf16 dot is wrong."""

from functools import partial

import numpy as np
import pytest
import torch

from tiny_models import DEVICE

DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def close(dtype):
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    return lambda ours, reference: torch.testing.assert_close(
        ours, reference, atol=tolerance, rtol=tolerance
    )


@pytest.fixture(autouse=True)
def rows_round_alike(monkeypatch):
    """As on a GPU, a row of the interpreter's dot gets the same bits at any place in any tile.

    With BLAS it does not on some CPUs, such as those whose widest vectors are AVX2.
    """
    monkeypatch.setattr(np, "matmul", partial(np.einsum, "...mk,...kn->...mn"))


@pytest.fixture(autouse=True)
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield
