from dataclasses import replace

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.gemm.packed import widened
from batchspec_kernels.gemm.w4a16 import REFERENCE_TILE, TILES, Tile
from batchspec_kernels.gemm.w4a16_moe import EXPERT_TILES
from four_bit import random_packed

KINDS = [("symmetric", 128), ("asymmetric", 32), ("asymmetric", 128), ("mxfp4", 32)]


def usable(tiles, x):
    """The interpreter runs any tile, but slowly, so it gets one of each depth."""
    if x.is_cuda:
        return [REFERENCE_TILE, *(tile for tile in tiles if tile.suits(x))]
    return {tile.depth: tile for tile in tiles}.values()


@pytest.mark.parametrize(("kind", "group"), [*KINDS, ("symmetric", 64)])
def test_every_weight_is_widened_exactly(dtype, kind, group):
    """The last group and the last step are ragged."""
    weight, values = random_packed(kind, 48, 192, group, dtype)
    assert torch.equal(widened(weight, dtype), values)
    x = torch.eye(192, dtype=dtype)
    for tile in usable(TILES, x):
        tile = tile if x.is_cuda else replace(tile, rows=256)
        assert torch.equal(TRITON.w4a16_matmul(x, weight, None, None, 1, tile), values.T)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_product_matches_its_reference(dtype, close, activation):
    weight, _ = random_packed("asymmetric", 144, 512, 128, dtype)
    x, bias = torch.randn(37, 512).to(dtype), torch.randn(144).to(dtype)
    arguments = (x, weight, bias, activation, 1 if activation else 2)
    for tile in usable(TILES, x):
        close(TRITON.w4a16_matmul(*arguments, tile), REFERENCE.w4a16_matmul(*arguments, tile))


def test_splits_give_the_same_bits_side_by_side_and_in_turn(dtype):
    weight, _ = random_packed("symmetric", 64, 768, 128, dtype)
    x, bias = torch.randn(32, 768).to(dtype), torch.randn(64).to(dtype)
    tiles = (Tile(32, 64, 64, 4, 3, split_k) for split_k in (True, False))
    assert torch.equal(*(TRITON.w4a16_matmul(x, weight, bias, None, 3, tile) for tile in tiles))


@pytest.mark.parametrize(
    ("kind", "group", "activation"), [("mxfp4", 32, "clamped_swiglu"), ("asymmetric", 64, None)]
)
def test_the_grouped_product_matches_its_reference(dtype, close, kind, group, activation):
    tokens, experts, outputs, inputs = 20, 3, 144, 192
    logits = torch.randn(tokens, experts) + torch.tensor([9, 0, 0])  # the first is over a tile
    routes = REFERENCE.route_tokens(logits, torch.arange(tokens) != 5, 2, True)
    weight, _ = random_packed(kind, experts * outputs, inputs, group, dtype)
    x = torch.randn(tokens * (1 if activation else 2), inputs).to(dtype)
    arguments = (x, weight, torch.randn(experts * outputs).to(dtype), activation)
    for tile in usable(reversed(EXPERT_TILES.values()), x):
        ours, reference = torch.zeros(
            2, tokens * 2, outputs // (2 if activation else 1), dtype=dtype
        )
        TRITON.w4a16_expert_matmul(*arguments, ours, routes, tile)
        REFERENCE.w4a16_expert_matmul(*arguments, reference, routes, tile)
        close(ours, reference)


def test_an_experts_last_band_has_the_same_bits_in_every_height_of_its_tile(dtype, close):
    counts, outputs, inputs = torch.tensor([16, 17, 32, 33, 64, 65, 0, 129]), 32, 64
    choices = torch.arange(len(counts)).repeat_interleave(counts)
    routes = REFERENCE.route_tokens(torch.eye(len(counts))[choices], None, 1, True)
    weight, _ = random_packed("mxfp4", len(counts) * outputs, inputs, 32, dtype)
    x = torch.randn(len(choices), inputs).to(dtype)
    arguments = (x, weight, torch.randn(len(counts) * outputs).to(dtype), None)

    def product(kernels, tile):
        out = torch.full((len(x), outputs), torch.nan, dtype=dtype)
        kernels.w4a16_expert_matmul(*arguments, out, routes, tile)
        return out

    first, *others = (product(TRITON, tile) for tile in usable(EXPERT_TILES.values(), x))
    close(first, product(REFERENCE, REFERENCE_TILE))
    assert all(torch.equal(other, first) for other in others)
