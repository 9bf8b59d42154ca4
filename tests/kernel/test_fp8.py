import pytest
import torch

from batchspec.models.scaled import ScaledProducts
from batchspec.models.weights import Linear
from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.gemm.fp8 import FP8, TILES
from tiny_models import fp8_weights


@pytest.mark.parametrize("gate", [False, True])
def test_quantizing_matches_its_ref(dtype, gate):
    x = (torch.randn(4, 2 * 200) * torch.tensor([[0.01], [1], [30], [0]])).to(dtype)
    (ours, our_scales), (twin, scales) = (k.quantize_rows(x, gate) for k in (TRITON, REFERENCE))
    torch.testing.assert_close(our_scales, scales, atol=0, rtol=1e-2)
    ours, twin = ours.float(), twin.float()
    if not x.is_cuda:  # the interpreter drops the carry when it rounds up to a power of two
        ours = ours.where((twin != 2 * ours) | (twin.abs().log2() % 1 > 0), twin)
    torch.testing.assert_close(ours, twin, atol=2**-6, rtol=0.13)  # one step
    assert ours.abs().amax(1).tolist() == [448, 448, 448, 0]


@pytest.mark.parametrize("size", [200, 4096])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "twin"])
def test_a_quantized_norm_matches_the_two_steps(dtype, kernels, added, size):
    residual, delta = torch.randn(2, 5, size).to(dtype)
    rest, apart = (delta if added else None, torch.randn(size).to(dtype), 1e-5), residual.clone()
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
def test_the_scaled_product_matches_its_ref(groups, tile):
    x = REFERENCE.quantize_rows(torch.randn(70, 272))
    weights = fp8_weights(torch.randn(264, 272) / 16, groups)
    ours, twin = torch.zeros(2, 70, 264, dtype=torch.float16)
    TRITON.scaled_matmul(*x, *weights, ours, tile)
    REFERENCE.scaled_matmul(*x, *weights, twin, tile)
    torch.testing.assert_close(ours, twin, atol=1e-2, rtol=1e-2)


def test_an_fp8_cache_saturates_and_keeps_the_mark_of_an_overflow():
    qkv = torch.tensor([1.0, -3.0, 1000.0, -1000.0]).repeat(2, 3, 4).half()
    qkv[1, 2, 0] = torch.inf
    no_turn = torch.tensor([[1.0] * 8 + [0.0] * 8])
    for kernels in (TRITON, REFERENCE):
        cache = torch.zeros(2, 1, 1, 16, 16).to(FP8)
        places = (torch.tensor([0, 0]), torch.tensor([0, 1]))
        kernels.rope_and_store(qkv.clone(), *places, no_turn, cache, None, None, 0.0)
        stored = cache.float()[:, 0, 0]
        assert stored[:, 0].tolist() == [[1, -3, 448, -448] * 4] * 2
        assert stored[1, 1, 0] == 0
        # The interpreter's conversion has no NaN.
        assert stored[0, 1, 0].isnan() or (kernels is TRITON and not cache.is_cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 32])
def test_a_rows_bits_do_not_depend_on_its_batch(groups):
    weight, scales = fp8_weights(torch.randn(4096, 4096) / 64, groups)
    layer, x = Linear(weight, None, scales), torch.randn(2304, 4096).bfloat16()
    multiply = ScaledProducts(TRITON, [layer], torch.bfloat16)
    whole = multiply(x, layer)
    for rows in (32, 96, 256, 512, 1024):
        assert torch.equal(multiply(x[-rows:], layer), whole[-rows:])
