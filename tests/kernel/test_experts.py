import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.gemm.moe import LOADS
from tiny_models import fp8_weights


def listed(routes):
    return [
        sorted(pairs[:count].tolist())
        for pairs, count in zip(routes.pairs, routes.counts, strict=True)
    ]


@pytest.mark.parametrize(("experts", "active", "renormalise"), [(6, 2, True), (128, 8, False)])
def test_routing_matches_its_reference_ties_included(dtype, experts, active, renormalise):
    logits, wanted = (2 * torch.randn(20, experts)).round().to(dtype), torch.arange(20) % 7 > 0
    scales = torch.rand(experts).to(dtype) if renormalise else None
    ours, reference = (
        k.route_tokens(logits, wanted, active, renormalise, scales) for k in (TRITON, REFERENCE)
    )
    torch.testing.assert_close(ours.topk_weights, reference.topk_weights)
    assert listed(ours) == listed(reference)
    assert sum(ours.counts) == 17 * active


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_token_that_overflowed_is_routed_safely_and_stays_spoiled(bad):
    logits = torch.randn(3, 6)
    logits[1] = bad
    routes = TRITON.route_tokens(logits, None, 2, True)
    assert sorted(pair for pairs in listed(routes) for pair in pairs) == list(range(6))
    summed = TRITON.sum_experts(torch.ones(6, 8), routes.topk_weights)
    assert summed.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("load", LOADS[::2])
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize("groups", [0, 1, 2], ids=["plain", "fp8", "fp8 in blocks"])
def test_the_grouped_product_matches_its_reference(dtype, close, load, halves, groups):
    tokens, experts, outputs, inputs = 70, 3, 136, 144
    logits = torch.randn(tokens, experts) + torch.tensor([9, 0, 0])  # the first is over a tile
    routes = REFERENCE.route_tokens(logits, torch.arange(tokens) != 5, 2, True)
    x = (torch.randn(tokens * (3 - halves), inputs).to(dtype), None)
    weights = (torch.randn(experts * halves * outputs, inputs).div(24).to(dtype), None)
    if groups:
        x, weights = REFERENCE.quantize_rows(x[0]), fp8_weights(weights[0], groups)
    activation = "silu" if halves == 2 else None
    ours, reference = torch.zeros(2, tokens * 2, outputs, dtype=dtype)
    TRITON.expert_matmul(*x, *weights, ours, routes, load, activation)
    REFERENCE.expert_matmul(*x, *weights, reference, routes, load, activation)
    if groups:  # FP8 tensor cores keep fewer bits of their sums
        torch.testing.assert_close(ours, reference, atol=2e-2, rtol=2e-2)
    else:
        close(ours, reference)
    reference[10:12] = torch.nan  # the token left out
    close(
        TRITON.sum_experts(reference, routes.topk_weights),
        REFERENCE.sum_experts(reference, routes.topk_weights),
    )


@pytest.mark.parametrize("activation", [None, "clamped_swiglu"])
@pytest.mark.parametrize("load", LOADS[::2])
def test_biased_experts_match_their_reference(dtype, close, activation, load):
    routes = REFERENCE.route_tokens(torch.randn(9, 3), None, 2, True)
    lines = 3 * 24 * (2 if activation else 1)
    x, weights = (
        torch.randint(-2, 3, (9, 32)).to(dtype),
        torch.randint(-1, 2, (lines, 32)).to(dtype),
    )
    bias = torch.randint(-9, 9, (lines,)).to(dtype)  # Many sums pass the activation's limits.
    ours, reference = torch.zeros(2, 18, 24, dtype=dtype)
    for kernels, out in [(TRITON, ours), (REFERENCE, reference)]:
        kernels.expert_matmul(x, None, weights, None, out, routes, load, activation, bias)
    close(ours, reference)
