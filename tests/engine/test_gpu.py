"""What only a GPU can show: no hidden waits or compiles, and memory given back."""

import gc

import pytest
import torch
import triton

from batchspec import Engine, Sampling
from batchspec.drafters.eagle import EagleDrafter
from batchspec.drafters.heads.mtp import MtpHead
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from harness import decoder_of, head_drafter, make_loop, request, run
from hybrids import make_hybrid, make_mtp
from tiny_models import VOCAB, make_model, save_model

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("name", ["suffix", "model", "eagle31", "glide", "dspark-deepspec", "mtp"])
def test_a_step_compiles_nothing_and_waits_only_for_its_results(monkeypatch, tmp_path, name):
    source = make_hybrid() if name == "mtp" else make_model(num_hidden_layers=8)
    target = decoder_of(source, torch.bfloat16)
    if name == "suffix":
        drafter = SuffixDrafter(3, target.kernels, target.device)
    elif name == "model":
        drafter = ModelDrafter(TreeShape.chain(3), target, VOCAB)
    elif name == "mtp":
        head = MtpHead(target, make_mtp(source).state_dict(prefix="mtp.").items())
        drafter = EagleDrafter(TreeShape.chain(3), head, target.kernels)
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
