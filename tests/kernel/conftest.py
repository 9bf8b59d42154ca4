"""Each kernel runs compiled on a GPU, or else in Triton's interpreter, whose bf16 dot is wrong."""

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
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield
