"""What only a GPU can show: batch-invariant products, no hidden waits, and memory given back."""

import gc

import pytest
import torch
import triton

from batchspec import Engine, Sampling
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.models import products
from batchspec.models.weights import Linear
from batchspec_kernels import TRITON
from harness import decoder_of, head_drafter, make_loop, request, run
from tiny_models import VOCAB, make_model, save_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("probe_passes", [True, False])
@pytest.mark.parametrize(
    "shape", [(960, 576), (4096, 14336), (1024, 3072), (151936, 1024), (259, 64)]
)
def test_a_products_row_has_the_same_bits_in_any_batch(monkeypatch, shape, probe_passes):
    if not probe_passes:
        monkeypatch.setattr(products, "_cublas_is_invariant", lambda x, weight: False)
    layer = Linear(torch.randn(shape, device="cuda").bfloat16())
    multiply = products.Products(TRITON, [layer], [layer])
    x = torch.randn(4224, shape[1], device="cuda").bfloat16()
    whole = multiply(x, layer)
    for rows in (32, 64, 96, 192, 1152, 2176):
        assert torch.equal(multiply(x[3 : 3 + rows].clone(), layer), whole[3 : 3 + rows])
    if shape[0] % 2 == 0:
        gated = TRITON.silu_mul(whole)
        for rows in (32, 96, 448, 2048, 4224):
            assert torch.equal(multiply.gated(x[-rows:].clone(), layer), gated[-rows:])


def test_the_callers_cublas_switches_are_left_alone(tiny):
    def switches():
        matmul = torch.backends.cuda.matmul
        reduction = matmul.allow_bf16_reduced_precision_reduction
        split_k = matmul.allow_bf16_reduced_precision_reduction_split_k
        return torch.backends.cuda.preferred_blas_library(), reduction, split_k

    before = switches()
    for _ in Engine(tiny, dtype="bfloat16", kv_cache_tokens=512).stream(
        ["a", "b"], Sampling(max_tokens=4)
    ):
        assert switches() == before


@pytest.mark.parametrize("name", ["suffix", "model", "eagle31", "glide", "dspark-deepspec"])
def test_a_step_compiles_nothing_and_waits_only_for_its_results(monkeypatch, tmp_path, name):
    source = make_model(num_hidden_layers=8)
    target = decoder_of(source, torch.bfloat16)
    if name == "suffix":
        drafter = SuffixDrafter(3, target.kernels, target.device)
    elif name == "model":
        drafter = ModelDrafter(TreeShape.chain(3), target, VOCAB)
    else:
        top_k = 3 if name == "eagle31" else 1
        drafter = head_drafter(tmp_path, name, source, target, top_k=top_k, suffix=True)
    loop = make_loop(target, drafter, fixed=False, kv_cache_tokens=256, max_requests=96)
    requests = [request([row] * 20, 40, row=row) for row in range(12)]
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda repr, **_: compiled.append(repr)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(len(output) == 40 for output in run(loop, requests))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


def test_clearing_frees_the_drafters_memory_and_disabling_does_not(tiny, tmp_path):
    draft = save_model(tmp_path, hidden_size=1024, intermediate_size=16384)  # 400 MB in fp32
    engine = Engine(tiny, drafter="none", dtype="float32", max_requests=4, kv_cache_tokens=512)
    gc.collect()
    alone = torch.cuda.memory_allocated()
    engine.enable_speculation(draft_model=draft)
    engine.disable_speculation()
    assert torch.cuda.memory_allocated() > alone + 350e6
    engine.clear_speculation()
    assert torch.cuda.memory_allocated() < alone + 100e6


def test_a_swap_gives_the_old_kv_pool_back(tiny):
    torch.cuda.empty_cache()
    engine = Engine(tiny, drafter="none", dtype="float32", max_requests=4, kv_cache_tokens=2**22)
    before = torch.cuda.memory_reserved()  # the pool takes 2 GiB
    engine.enable_speculation("suffix")
    assert torch.cuda.memory_reserved() < before + 2**30
