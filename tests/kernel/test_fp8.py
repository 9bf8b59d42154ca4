import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.gemm.fp8 import FP8, TILES
from batchspec_kernels.gemm.norm import RMSNorm
from tiny_models import fp8_weights


@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh"])
def test_quantizing_matches_its_reference(dtype, activation):
    x = (torch.randn(4, 2 * 200) * torch.tensor([[0.01], [1], [30], [0]])).to(dtype)
    (ours, our_scales), (reference, scales) = (
        k.quantize_rows(x, activation) for k in (TRITON, REFERENCE)
    )
    torch.testing.assert_close(our_scales, scales, atol=0, rtol=1e-2)
    ours, reference = ours.float(), reference.float()
    if not x.is_cuda:  # the interpreter drops the carry when it rounds up to a power of two
        ours = ours.where((reference != 2 * ours) | (reference.abs().log2() % 1 > 0), reference)
    torch.testing.assert_close(ours, reference, atol=2**-6, rtol=0.13)  # one step
    assert ours.abs().amax(1).tolist() == [448, 448, 448, 0]


@pytest.mark.parametrize("size", [200, 4096])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_a_quantized_norm_matches_the_two_steps(dtype, kernels, added, size):
    residual, delta = torch.randn(2, 5, size).to(dtype)
    rest, apart = (
        (RMSNorm(torch.randn(size).to(dtype), 1e-5), delta if added else None),
        residual.clone(),
    )
    values, scales = kernels.quantize_norm(residual, *rest)
    expected, expected_scales = kernels.quantize_rows(kernels.add_rms_norm(apart, *rest))
    # Compiled, narrower stores can regroup the sum of squares, and so flip a rare rounding.
    torch.testing.assert_close(scales, expected_scales, atol=0, rtol=4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(values.float(), expected.float(), atol=2**-9, rtol=0.13)  # one step
    assert (values.float() == expected.float()).float().mean() > 0.99
    assert torch.equal(residual, apart)


@pytest.mark.parametrize(
    ("groups", "tile"), [(1, tile) for tile in TILES] + [(3, tile) for tile in TILES[1:]], ids=str
)
def test_the_scaled_product_matches_its_reference(groups, tile):
    x = REFERENCE.quantize_rows(torch.randn(70, 272))
    weights = fp8_weights(torch.randn(264, 272) / 16, groups)
    ours, reference = torch.zeros(2, 70, 264, dtype=torch.float16)
    TRITON.scaled_matmul(*x, *weights, ours, tile)
    REFERENCE.scaled_matmul(*x, *weights, reference, tile)
    torch.testing.assert_close(ours, reference, atol=1e-2, rtol=1e-2)


def test_an_fp8_cache_saturates_and_keeps_the_mark_of_an_overflow():
    qkv = torch.tensor([1.0, -3.0, 1000.0, -1000.0]).repeat(2, 3, 4).half()
    qkv[1, 2, 0] = torch.inf
    for kernels in (TRITON, REFERENCE):
        cache = torch.zeros(2, 1, 1, 16, 16).to(FP8)
        places = torch.tensor([[0, 0], [0, 0], [0, 1]])
        kernels.rope_and_store(qkv.clone(), *places, None, PagedKV(cache, torch.zeros(1, 1).int()))
        stored = cache.float()[:, 0, 0]
        assert stored[:, 0].tolist() == [[1, -3, 448, -448] * 4] * 2
        assert stored[1, 1, 0] == 0
        # The interpreter's conversion has no NaN.
        assert stored[0, 1, 0].isnan() or (kernels is TRITON and not cache.is_cuda)
