"""Compile every kernel for sm_90, with the arguments its launcher gives it. Needs no GPU."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from batchspec_kernels import TRITON
from batchspec_kernels import pdl as overlap
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.batch import Nodes
from batchspec_kernels.gemm.dense import matmul
from batchspec_kernels.gemm.fp8 import FP8, TILES
from batchspec_kernels.gemm.gated import gated_matmul
from batchspec_kernels.gemm.moe import HEIGHTS
from batchspec_kernels.sampling.penalties import Histories, PenaltyTables
from batchspec_kernels.spec.select import Chosen, Offers

HOPPER_SHARED_BYTES = 227 * 1024


def compile_instead(kernel, *args, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, args, strict=False))
    values |= {name: options.pop(name) for name in kernel.arg_names if name in options}
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
            if isinstance(value, torch.Tensor):
                aligned[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert compiled.metadata.shared <= HOPPER_SHARED_BYTES
    if kernel.__name__ == "_paged_attention":
        # With wider operands, a short tile would group its sums differently from a tall one.
        assert set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) == {"2"}
        assert "st.global.b16" not in compiled.asm["ptx"]  # results are written in vectors
    print(kernel.__name__)
    return compiled


def main():
    JITFunction.run = compile_instead
    overlap.supported = lambda device: True
    ints, table = torch.zeros(4, dtype=torch.int64), torch.zeros(4, 4, dtype=torch.int32)
    settings = torch.zeros(4, 4)

    def floats(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    cache, qkv = floats(1, 2, 4, 8, 16, 128), floats(4, 48, 128)
    metadata = AttentionMetadata(ints, ints, ints, ints, ints, ints, table)
    TRITON.add_rms_norm(floats(4, 4096), floats(4, 4096), floats(4096), 1e-5)
    TRITON.quantize_norm(floats(4, 4096), floats(4, 4096), floats(4096), 1e-5)
    TRITON.silu_mul(floats(4, 2 * 14336))
    TRITON.rope_and_store(qkv, ints, ints, torch.zeros(4, 128), cache[0], *floats(2, 128), 1e-6)
    for part, kv in [(qkv[:, :16], cache[0]), (qkv[:, :32], None)]:
        TRITON.rope_and_store(part, ints, ints, torch.zeros(4, 128), kv, None, None, 1e-6)
    tiles = TRITON.plan_attention(metadata, 32, 8, 128)
    for mask in [(0,), (4096,), (0, ints)]:
        TRITON.paged_attention(qkv[:, :32], cache[0], metadata, tiles, *mask)
    TRITON.paged_attention(qkv[:, :32], cache[0], metadata, tiles, 4096, softcap=50.0)
    TRITON.paged_attention(qkv[:, :32], small := cache[0].to(FP8), metadata, tiles, 0)
    TRITON.rope_and_store(qkv, ints, ints, torch.zeros(4, 128), small, None, None, 1e-6)
    TRITON.compact_paths(small[None], table, ints, ints, table.long(), ints)
    x, weight = floats(4, 512), floats(2048, 512)
    quantized = (TRITON.quantize_rows(floats(4, 1024), True), TRITON.quantize_rows(x))[1]
    routes = TRITON.route_tokens(floats(4, 4), ints.bool(), 2, True)
    TRITON.sum_experts(floats(8, 512), routes.shares)
    for height in HEIGHTS:
        TRITON.expert_matmul(x, None, weight, None, floats(8, 256), routes, height)
    for groups, tile, height in [(1, TILES[0], HEIGHTS[1]), (4, TILES[1], HEIGHTS[0])]:
        scaled = (*quantized, weight.to(FP8), torch.zeros(groups, 2048))
        TRITON.scaled_matmul(*scaled, floats(4, 2048), tile)
        TRITON.expert_matmul(*scaled, floats(8, 512), routes, height)
    nodes = Nodes(*[ints] * 6)
    TRITON.place_segments(metadata, nodes, *[ints] * 5)
    TRITON.fill_batch(metadata, nodes, table, table.long()[None], ints, ints, ints)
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
    TRITON.compact_paths(cache, table, ints, ints, table.long(), ints)
    TRITON.record_ngrams(ints, table, ints, ints, ints, ints, ints)
    TRITON.continue_ngrams(ints, table, ints, ints, ints, ints, ints, settings, 8)
    offers, costs = Offers(*torch.zeros(4, 8, 5).long()), table[0]
    TRITON.select_drafts(offers, ints, costs, ints, Chosen(ints, ints), table.long())
    TRITON.tally_drafts(offers, table.long(), ints, settings)
    gated_matmul(floats(4, 512), floats(512, 512))
    for narrow in (False, True):
        matmul(floats(4, 512), floats(512, 512), floats(4, 512), narrow)


if __name__ == "__main__":
    main()
