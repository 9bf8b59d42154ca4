import pytest
import torch
from transformers.activations import ACT2FN

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.device import is_hopper
from batchspec_kernels.gemm.dense import matmul, matmul_ref
from batchspec_kernels.gemm.gated import gated_matmul, gated_matmul_ref
from batchspec_kernels.gemm.norm import RMSNorm


@pytest.mark.parametrize("size", [64, 576, 4096])
@pytest.mark.parametrize("added", ["nothing", "delta", "normed delta", "scaled sum"])
def test_add_rms_norm(dtype, close, size, added):
    residual, delta = torch.randn(2, 5, size).to(dtype)
    norm, delta_norm = RMSNorm(torch.randn(size).to(dtype), 1e-5), RMSNorm(torch.rand(size), 0.5)
    count = ["nothing", "delta", "normed delta", "scaled sum"].index(added)
    rest = (delta, delta_norm, torch.tensor([0.3]).to(dtype))[:count]
    expected = residual.clone()
    close(TRITON.add_rms_norm(residual, norm, *rest), REFERENCE.add_rms_norm(expected, norm, *rest))
    if count > 1:
        close(residual, expected)
    else:
        assert torch.equal(residual, expected)


@pytest.mark.parametrize("size", [96, 1536])
@pytest.mark.parametrize(("ours", "theirs"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_act_and_mul(dtype, close, kernels, size, ours, theirs):
    gate_up = (3 * torch.randn(5, 2 * size)).to(dtype)
    gate, up = gate_up.float().chunk(2, 1)
    close(kernels.act_and_mul(gate_up, ours), (ACT2FN[theirs](gate) * up).to(dtype))


def test_matmul_matches_its_reference_and_ignores_other_rows(dtype, close):
    x, weight = torch.randn(150, 80).to(dtype), (torch.randn(200, 80) / 9).to(dtype)
    ours, reference, part = torch.full((3, 150, 200), torch.nan).to(dtype)
    matmul(x, weight, ours)
    matmul_ref(x, weight, reference)
    matmul(x[64:71], weight, part[:7])
    close(ours, reference)
    matmul(x[:40], weight, narrow := torch.empty_like(reference[:40]), narrow=True)
    close(narrow, reference[:40])
    assert torch.equal(part[:7], ours[64:71])
    assert part[7:].isnan().all()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_matmul(activation):
    x, weight = torch.randn(150, 80).half(), (torch.randn(2 * 136, 80) / 9).half()
    if x.is_cuda and not is_hopper(x.device):
        pytest.skip("needs Hopper")
    ours, reference = (run(x, weight, activation) for run in (gated_matmul, gated_matmul_ref))
    torch.testing.assert_close(ours, reference, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(4, 2, 16), (9, 3, 80), (32, 8, 128), (0, 3, 64), (9, 0, 64)]
)
@pytest.mark.parametrize(
    ("normed", "rotated", "gated"),
    [(False, 1, False), (True, 1, False), (False, 0, False), (True, 0.25, True)],
)
def test_rope_and_store(dtype, close, heads, kv_heads, dim, normed, rotated, gated):
    whole = (4 * heads, 2 * kv_heads) if normed else None
    qkv = torch.randn(6, (1 + gated) * heads + 2 * kv_heads, dim).to(dtype)
    places = torch.tensor([[0, 7, 31, 2, 2, 19], [0, 0, 0, 1, 1, 0], [5, 16, -1, 15, 1, 0]])
    angles = 10 * torch.randn(32, int(rotated * dim) // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    # Each page lies beside another layer's, which must stay as it is.
    cache = torch.randn(2, 3, 2, kv_heads, PAGE_SIZE, dim).to(dtype)
    table = torch.tensor([[2, 0], [1, 1]]).int()
    norms = torch.randn(2, dim).to(dtype) if normed else (None, None)
    reference_qkv, reference_cache = qkv.clone(), cache.clone()
    for kernels, x, kv in [(TRITON, qkv, cache), (REFERENCE, reference_qkv, reference_cache)]:
        layer = PagedKV(kv[:, :, 1], table) if kv_heads else None
        kernels.rope_and_store(x, *places, cos_sin, layer, *norms, 1e-6, gated, whole_heads=whole)
    close(qkv, reference_qkv)
    close(cache, reference_cache)


@pytest.mark.parametrize(("dim", "k_as_v"), [(24, False), (512, True)])
def test_proportional_rope_with_normed_values(dtype, close, dim, k_as_v):
    qkv = torch.randn(3, 5 if k_as_v else 7, dim).to(dtype)
    places = torch.tensor([[0, 7, 3], [0, 0, 0], [5, -1, 2]])
    cos_sin, norms = torch.randn(8, dim // 4), torch.randn(2, dim).to(dtype)
    options, results = {"proportional": True, "v_norm": True, "k_as_v": k_as_v}, []
    for kernels in (TRITON, REFERENCE):
        x, data = qkv.clone(), qkv.new_zeros(2, 1, 2, PAGE_SIZE, dim)
        cache = PagedKV(data, torch.zeros(1, 1).int())
        kernels.rope_and_store(x, *places, cos_sin, cache, *norms, 1e-6, **options)
        results.append((x, data))
    close(*results)


def test_softcap_logits(dtype, close):
    logits = (40 * torch.randn(3, 5000)).to(dtype)
    logits[0, :2], logits[1, 0] = torch.tensor([6e4, -6e4]), torch.nan
    expected = logits.clone()
    TRITON.softcap_logits(logits, 30.0)
    REFERENCE.softcap_logits(expected, 30.0)
    close(logits.nan_to_num(99), expected.nan_to_num(99))
    assert logits[0, :2].tolist() == [30, -30]


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_an_overflowed_value_is_stored_as_zero_under_a_nan_key(kernels, dtype):
    qkv, cache = torch.ones(1, 3, 16).to(dtype), torch.ones(2, 1, 1, PAGE_SIZE, 16).to(dtype)
    qkv[0, 2, 9] = torch.inf
    first = torch.tensor([0])
    kernels.rope_and_store(
        qkv, first, first, first, torch.ones(1, 16), PagedKV(cache, first.int()[None])
    )
    assert cache.isnan().nonzero().tolist() == [[0, 0, 0, 0, 9]]
    assert cache[1, 0, 0, 0, 9] == 0


@pytest.mark.parametrize("size", [6, 2880])
def test_a_bias_is_added_in_place_with_pytorchs_bits(dtype, size):
    x, bias = torch.randn(5, size).to(dtype), torch.randn(size).to(dtype)
    expected = REFERENCE.add_bias(x.clone(), bias)
    assert TRITON.add_bias(x, bias) is x
    assert torch.equal(x, expected)
