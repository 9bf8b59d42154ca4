import pytest
import torch

from batchspec.models.mixture import Mixture
from batchspec.models.spec import Experts
from batchspec.models.weights import Layer, Linear
from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.gemm.moe import HEIGHTS
from tiny_models import DEVICE, fp8_weights


def listed(routes):
    return [
        sorted(pairs[:count].tolist())
        for pairs, count in zip(routes.pairs, routes.counts, strict=True)
    ]


@pytest.mark.parametrize(("experts", "active", "renormalise"), [(6, 2, True), (128, 8, False)])
def test_routing_matches_its_twin_ties_included(dtype, experts, active, renormalise):
    logits, wanted = (2 * torch.randn(20, experts)).round().to(dtype), torch.arange(20) % 7 > 0
    ours, twin = (k.route_tokens(logits, wanted, active, renormalise) for k in (TRITON, REFERENCE))
    torch.testing.assert_close(ours.shares, twin.shares)
    assert listed(ours) == listed(twin)
    assert sum(ours.counts) == 17 * active


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_token_that_overflowed_is_routed_safely_and_stays_spoiled(bad):
    logits = torch.randn(3, 6)
    logits[1] = bad
    routes = TRITON.route_tokens(logits, None, 2, True)
    assert sorted(pair for pairs in listed(routes) for pair in pairs) == list(range(6))
    summed = TRITON.sum_experts(torch.ones(6, 8), routes.shares)
    assert summed.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("height", HEIGHTS)
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize("groups", [0, 1, 2], ids=["plain", "fp8", "fp8 in blocks"])
def test_the_grouped_product_matches_its_ref(dtype, close, height, halves, groups):
    tokens, experts, outputs, inputs = 70, 3, 136, 144
    logits = torch.randn(tokens, experts) + torch.tensor([9, 0, 0])  # the first is over a tile
    routes = REFERENCE.route_tokens(logits, torch.arange(tokens) != 5, 2, True)
    x = (torch.randn(tokens * (3 - halves), inputs).to(dtype), None)
    weights = (torch.randn(experts * halves * outputs, inputs).div(24).to(dtype), None)
    if groups:
        x, weights = REFERENCE.quantize_rows(x[0]), fp8_weights(weights[0], groups)
    ours, twin = torch.zeros(2, tokens * 2, outputs, dtype=dtype)
    TRITON.expert_matmul(*x, *weights, ours, routes, height)
    REFERENCE.expert_matmul(*x, *weights, twin, routes, height)
    if groups:  # FP8 tensor cores keep fewer bits of their sums
        torch.testing.assert_close(ours, twin, atol=2e-2, rtol=2e-2)
    else:
        close(ours, twin)
    twin[10:12] = torch.nan  # the token left out
    close(TRITON.sum_experts(twin, routes.shares), REFERENCE.sum_experts(twin, routes.shares))


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [0, 1, 8], ids=["plain", "fp8", "fp8 in blocks"])
def test_a_tokens_bits_do_not_depend_on_its_batch(groups):
    def linear(outputs):
        weight = torch.randn(16 * outputs, 1024).div(32).bfloat16()
        weight, scales = fp8_weights(weight, groups) if groups else (weight, None)
        return Linear(weight, None, scales)

    norm = torch.ones(1024, dtype=torch.bfloat16, device=DEVICE)
    layer = Layer(None, None, None, None, None, norm, linear(2048), linear(1024))
    mixture = Mixture(Experts(16, 4, 1024, True, frozenset()), TRITON, layer)
    x, logits = torch.randn(2048, 1024).bfloat16(), torch.randn(2048, 16).bfloat16()
    whole = mixture(x, logits, None, layer)
    for tokens in (32, 224, 512):
        assert torch.equal(mixture(x[-tokens:], logits[-tokens:], None, layer), whole[-tokens:])
