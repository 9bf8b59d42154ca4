import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.device import is_hopper
from batchspec_kernels.gemm.dense import matmul, matmul_ref
from batchspec_kernels.gemm.gated import gated_matmul, gated_matmul_ref


@pytest.mark.parametrize("size", [64, 576, 4096])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_rms_norm(dtype, close, size, with_delta):
    residual, delta = torch.randn(2, 5, size).to(dtype)
    weight = torch.randn(size).to(dtype)
    delta = delta if with_delta else None
    twin_residual = residual.clone()
    ours = TRITON.add_rms_norm(residual, delta, weight, 1e-5)
    close(ours, REFERENCE.add_rms_norm(twin_residual, delta, weight, 1e-5))
    assert torch.equal(residual, twin_residual)


@pytest.mark.parametrize("size", [96, 1536])
def test_silu_mul(dtype, close, size):
    gate_up = (3 * torch.randn(5, 2 * size)).to(dtype)
    close(TRITON.silu_mul(gate_up), REFERENCE.silu_mul(gate_up))


def test_matmul_matches_its_twin_and_ignores_other_rows(dtype, close):
    x, weight = torch.randn(150, 80).to(dtype), (torch.randn(200, 80) / 9).to(dtype)
    ours, twin, part = torch.full((3, 150, 200), torch.nan).to(dtype)
    matmul(x, weight, ours)
    matmul_ref(x, weight, twin)
    matmul(x[64:71], weight, part[:7])
    close(ours, twin)
    matmul(x[:40], weight, narrow := torch.empty_like(twin[:40]), narrow=True)
    close(narrow, twin[:40])
    assert torch.equal(part[:7], ours[64:71])
    assert part[7:].isnan().all()


def test_gated_matmul():
    x, weight = torch.randn(150, 80).half(), (torch.randn(2 * 136, 80) / 9).half()
    if x.is_cuda and not is_hopper(x.device):
        pytest.skip("needs Hopper")
    ours, twin = (product(x, weight) for product in (gated_matmul, gated_matmul_ref))
    torch.testing.assert_close(ours, twin, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(4, 2, 16), (9, 3, 80), (32, 8, 128), (0, 3, 64), (9, 0, 64)]
)
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(dtype, close, heads, kv_heads, dim, normed):
    qkv = torch.randn(6, heads + 2 * kv_heads, dim).to(dtype)
    positions, slots = torch.tensor([0, 7, 31, 2, 2, 19]), torch.tensor([5, 16, -1, 47, 33, 0])
    angles = 10 * torch.randn(32, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    cache = torch.randn(2, 3, kv_heads, PAGE_SIZE, dim).to(dtype)
    norms = torch.randn(2, dim).to(dtype) if normed else (None, None)
    twin_qkv, twin_cache = qkv.clone(), cache.clone()
    for kernels, x, kv in [(TRITON, qkv, cache), (REFERENCE, twin_qkv, twin_cache)]:
        kernels.rope_and_store(x, positions, slots, cos_sin, kv if kv_heads else None, *norms, 1e-6)
    close(qkv, twin_qkv)
    close(cache, twin_cache)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "twin"])
def test_an_overflowed_value_is_stored_as_zero_under_a_nan_key(kernels, dtype):
    qkv, cache = torch.ones(1, 3, 16).to(dtype), torch.ones(2, 1, 1, PAGE_SIZE, 16).to(dtype)
    qkv[0, 2, 9] = torch.inf
    first = torch.tensor([0])
    kernels.rope_and_store(qkv, first, first, torch.ones(1, 16), cache, None, None, 1e-6)
    assert cache.isnan().nonzero().tolist() == [[0, 0, 0, 0, 9]]
    assert cache[1, 0, 0, 0, 9] == 0
