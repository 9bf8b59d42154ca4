"""Compiles kernels for a GPU, with the arguments that their launchers give them. It needs no GPU.

The argument is a compute capability. Hopper gets every kernel, and the others those whose shared
memory could be too much. A second argument, `all`, adds every 4-bit tile, which takes minutes.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchspec.cache.spec import KVSpec
from batchspec.cache.store import scratch_cache
from batchspec_kernels import TRITON, pdl
from batchspec_kernels.attention import tiles
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.batch import Nodes
from batchspec_kernels.gemm import grouped, w4a16
from batchspec_kernels.gemm.dense import matmul
from batchspec_kernels.gemm.fp8 import FP8, TILES
from batchspec_kernels.gemm.gated import gated_matmul
from batchspec_kernels.gemm.norm import RMSNorm
from batchspec_kernels.gemm.packed import Packed
from batchspec_kernels.gemm.w4a16_moe import EXPERT_TILES
from batchspec_kernels.recurrent.delta import DeltaWeights, Projections, plan_delta
from batchspec_kernels.recurrent.state import RecurrentSpec
from batchspec_kernels.sampling.penalties import Histories, PenaltyTables
from batchspec_kernels.spec.select import Proposals, SelectedDrafts

CAPABILITY = int(sys.argv[1])
HOPPER, ALL_TILES = CAPABILITY == 90, sys.argv[2:] == ["all"]
SHARED_BYTES = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[CAPABILITY] * 1024


def dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        tools = {"PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        return subprocess.run(command, env=tools, check=True, capture_output=True, text=True).stdout


def stack_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", dump(compiled, "-res-usage"))[1])


def longest_run_of_matmuls(compiled):
    return max(part.count("HGMMA") for part in dump(compiled, "-sass").split("WARPGROUP.DEPBAR"))


def leaves_registers_in_use(compiled):
    """Whether a loop goes round while a wgmma may still be reading its operand from registers."""
    ir = compiled.asm["ttgir"]
    for dot in re.finditer(r"^  ( +)\S+ = ttng.warp_group_dot [^\n]*\} : tensor<", ir, re.M):
        until_done = ir[dot.end() :].partition("pendings = 0")[0]
        if f"\n{dot[1]}}}" in until_done:
            return True
    return False


def layouts_of_sums(compiled):
    """How each reduction's input lies across threads, which decides the order of its sum."""
    ir = compiled.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)", ir, re.M))
    return [layouts[name] for name in re.findall(r"\}\) : \(tensor<[\dx]+xf32, (#\w+)>\)", ir)]


norm_layouts = []


def compile_instead(kernel, *args, grid, warmup, run=JITFunction.run, **options):
    compiled = run(kernel, *args, grid=grid, warmup=True, **options)
    assert compiled.metadata.shared <= SHARED_BYTES, (kernel.__name__, compiled.metadata.shared)
    if HOPPER and kernel.__name__ in ("_paged_attention", "attend_to_prefixes"):
        # With wider operands, a short tile would group its sums differently from a tall one.
        assert set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) == {"2"}
        assert "st.global.b16" not in compiled.asm["ptx"]  # results are written in vectors
        if options["DIM"] == 256:
            assert stack_bytes(compiled) == 0, "heads of 256 spill registers"
    if kernel.__name__ == "_specialized_attention":
        assert "st.global.b16" not in compiled.asm["ptx"]
        assert longest_run_of_matmuls(compiled) == 12, "the assembler waits between the matmuls"
    if kernel.__name__ == "_paged_attention" and options["DIM"] == 512:
        assert stack_bytes(compiled) == 0, "heads of 512 spill registers"
    assert not leaves_registers_in_use(compiled), kernel.__name__
    if HOPPER and kernel.__name__.startswith("_w4a16"):
        # The weights are prefetched, and once widened they reach the tensor cores in registers.
        loops = [
            loop
            for block in re.split(r"(?m)^\$L__BB", compiled.asm["ptx"])
            for loop in re.findall(r"(?s)cp\.async\.wait_group.*wgmma\.mma_async", block)
        ]
        assert len(loops) == options.get("HEIGHTS", 1)
        assert not re.search(r"ld\.global|st\.shared|stmatrix|shfl", "".join(loops))
    if kernel.__name__ == "_rope_and_store":
        norm_layouts.append(layouts_of_sums(compiled))
    print(kernel.__name__)
    return compiled


ints, table = torch.zeros(4, dtype=torch.int64), torch.zeros(4, 4, dtype=torch.int32)
metadata = AttentionMetadata(*[ints] * 6)


def floats(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def attend(q, cache, window=0, shared=None, **options):
    plan = TRITON.plan_attention(replace(metadata, shared=shared), q, cache, window)
    TRITON.paged_attention(q, cache, metadata, plan, **options)


def mix_recurrently():
    spec = RecurrentSpec(2, 4, 128, 4, torch.bfloat16, max_drafts=3)
    (state,) = scratch_cache([spec, KVSpec(4, 256, spec.dtype)], 4, 1, torch.device("cpu"))[:1]
    x = Projections(*floats(2, 4, 2, 128), *floats(2, 4, 2, 2, 128), *floats(2, 4, 2, 2))
    weights = DeltaWeights(floats(4, 1024), *torch.zeros(2, 4), RMSNorm(floats(128), 1e-6))
    TRITON.gated_delta_rule(x, weights, ints, ints, plan_delta(metadata, state), state)


def multiply_in_4_bits(routes):
    words, x = torch.zeros(64, 1024, dtype=torch.int32), floats(4, 512)
    weights = [
        Packed(words, floats(64, 4, 1, 16), 128),
        Packed(words, floats(64, 16, 2, 16), 32),
        Packed(words, torch.zeros(64, 8, 16, 2, dtype=torch.uint8), 32),
    ]
    dense = [(weights[1], None, 2, w4a16.TILES[3])]
    routed = [(weights[2], EXPERT_TILES[load]) for load in (8, 16)] * HOPPER
    if ALL_TILES:
        usable = [w4a16.REFERENCE_TILE, *(tile for tile in w4a16.TILES if tile.suits(x))]
        cases = [(None, 2), ("silu", 1)]
        dense = [(w, *case, tile) for w in weights[:2] for case in cases for tile in usable]
        routed = [(w, tile) for w in weights for tile in EXPERT_TILES.values() if tile.suits(x)]
    bias, out = floats(1024), floats(8, 128)
    for weight, activation, splits, tile in dense:
        TRITON.w4a16_matmul(x, weight, bias, activation, splits, tile)
    for weight, tile in routed:
        TRITON.w4a16_expert_matmul(x, weight, bias, "clamped_swiglu", out, routes, tile)


def large_kernels():
    mix_recurrently()
    for dim in (128, 256):
        attend(floats(4, 16, dim)[:, :8], PagedKV(floats(2, 4, 4, 16, dim), table))
    if CAPABILITY in (80, 90):  # Its tile needs 64 KiB on the others too.
        attend(floats(4, 18, 512)[:, :16], PagedKV(floats(2, 4, 2, 16, 512), table))
    routes = TRITON.route_tokens(floats(4, 4), ints.bool(), 2, True)
    x, weight = floats(4, 512), floats(2048, 512)
    for load in (16, 64, 128):
        TRITON.expert_matmul(x, None, weight, None, floats(8, 256), routes, load, "silu")
    for narrow in (False, True):
        matmul(floats(4, 512), floats(512, 512), floats(4, 512), narrow)
    if CAPABILITY in (80, 90) or ALL_TILES:
        multiply_in_4_bits(routes)
    return routes


def other_kernels(routes):
    settings = torch.zeros(4, 4)
    cache, qkv = PagedKV(floats(2, 4, 8, 16, 128), table), floats(4, 48, 128)
    small, wide = PagedKV(cache.data.to(FP8), table), PagedKV(floats(2, 4, 4, 16, 256), table)
    norm = RMSNorm(floats(4096), 1e-5)
    TRITON.add_rms_norm(floats(4, 4096), norm, floats(4, 4096), norm, floats(1))
    TRITON.quantize_norm(floats(4, 4096), norm, floats(4, 4096))
    TRITON.add_bias(floats(4, 2880), floats(2880))
    TRITON.act_and_mul(floats(4, 2 * 14336), "gelu_tanh")
    places, cos_sin = (ints, ints, ints), torch.zeros(4, 128)
    TRITON.rope_and_store(qkv, *places, cos_sin, cache, *floats(2, 128), 1e-6)
    eighth = (floats(4, 6, 128), *places, cos_sin, PagedKV(floats(2, 4, 1, 16, 128), table))
    TRITON.rope_and_store(*eighth, *floats(2, 128), 1e-6, whole_heads=(32, 8))
    assert norm_layouts[0] and norm_layouts[1] == norm_layouts[0], "a rank sums in another order"
    TRITON.rope_and_store(qkv[:, :16], *places, None, cache)
    TRITON.rope_and_store(qkv[:, :32], *places, cos_sin, None)
    TRITON.rope_and_store(qkv, *places, cos_sin, small)
    TRITON.rope_and_store(qkv, *places, cos_sin[:, :32], cache, *floats(2, 128), gated=True)
    widest, gemma4 = PagedKV(floats(2, 4, 4, 16, 512), table), (False, True, True, True)
    TRITON.rope_and_store(
        floats(4, 36, 512), *places, cos_sin, widest, *floats(2, 512), 1e-6, *gemma4
    )
    TRITON.softcap_logits(floats(4, 262144), 30.0)
    attend(qkv[:, :32], cache, kv_lens=ints)
    attend(qkv[:, :32], cache, 4096, softcap=50.0)
    attend(qkv[:, :32], small)
    attend(qkv[:, :32], small, shared=table[:2].long(), sinks=floats(32), softcap=50.0)
    attend(qkv[:, :32], cache, shared=table[:2].long())
    attend(
        floats(4, 80, 64)[:, :64], PagedKV(floats(2, 4, 8, 16, 64), table), 128, sinks=floats(64)
    )
    for data in (wide.data, wide.data.to(FP8)):
        attend(floats(4, 16, 256)[:, :8], PagedKV(data, table), 1024)
    TRITON.compact_paths(small, ints, ints, table.long(), ints)
    x, weight = floats(4, 512), floats(2048, 512)
    quantized = (TRITON.quantize_rows(floats(4, 1024), "silu"), TRITON.quantize_rows(x))[1]
    TRITON.sum_experts(floats(8, 512), routes.topk_weights)
    for groups, tile, load in [(1, TILES[0], 128), (4, TILES[1], 64)]:
        scaled = (*quantized, weight.to(FP8), torch.zeros(groups, 2048))
        TRITON.scaled_matmul(*scaled, floats(4, 2048), tile)
        TRITON.expert_matmul(*scaled, floats(8, 512), routes, load)
    nodes = Nodes(*[ints] * 6)
    TRITON.place_segments(metadata, nodes, *[ints] * 5)
    TRITON.fill_batch(metadata, nodes, table, table.long()[None], ints, ints, ints, ints)
    TRITON.advance_requests(metadata, table.long(), ints, table, ints, ints)
    for ids, guesses in [(None, 1), (table, 4)]:
        TRITON.rank_drafts(floats(4, 32000), ids, ints, ints, ints, settings, guesses)
    TRITON.sample(floats(4, 128256), ints, ints, ints, settings)
    logits, words = floats(4, 128256), torch.zeros(4, 4008, dtype=torch.int32)
    penalties = PenaltyTables(table[0], settings, table, table, settings)
    TRITON.penalize(logits, ints, ints, ints, Histories(table, ints, ints, ints), penalties)
    TRITON.sample(logits.float(), ints, ints, ints, settings)
    TRITON.mask_logits(logits, words, table[0])
    TRITON.top_logprobs(logits, table, settings)
    TRITON.verify(ints, ints, ints, ints, ints, ints, 8)
    TRITON.compact_paths(cache, ints, ints, table.long(), ints)
    TRITON.record_ngrams(ints, table, ints, ints, ints, ints, ints)
    TRITON.continue_ngrams(ints, table, ints, ints, ints, ints, ints, settings, 8)
    offers, costs = Proposals(*torch.zeros(4, 8, 5).long()), table[0]
    TRITON.select_drafts(offers, ints, costs, ints, SelectedDrafts(ints, ints), table.long())
    TRITON.tally_drafts(offers, table.long(), ints, settings)
    gated_matmul(floats(4, 512), floats(512, 512), "gelu_tanh")


if __name__ == "__main__":
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    )
    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_instead
    pdl.supported = lambda device: CAPABILITY >= 90
    tiles.is_hopper = tiles.has_hopper_tiles = lambda device: HOPPER
    grouped.shared_memory = w4a16.shared_memory = lambda device: SHARED_BYTES
    grouped.is_hopper = w4a16.is_hopper = lambda device: HOPPER
    routes = large_kernels()
    if HOPPER:
        other_kernels(routes)
