"""Applies linear layers whose weights are in FP8.

One tile defines the bits. Each row count gets the fastest of the tiles that give the same.
"""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from batchspec.device.graph_pool import GraphPool
from batchspec.device.padding import PART_ROWS, padded_rows, padded_sizes
from batchspec.models.tuning import Product, Tuner, by_shape
from batchspec.models.weights import Linear
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.fp8 import TILES, Quantized, Tile

log = logging.getLogger(__name__)

_USUAL = TILES[1]


class ScaledProducts:
    def __init__(self, kernels: Kernels, layers: Sequence[Linear], dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._tiles: dict[tuple[torch.Size, int], Tile] = {}  # by weight shape and row count
        if layers[0].weight.is_cuda:
            graph_pool = GraphPool(layers[0].weight.device)
            examples = {layer.weight.shape: layer for layer in layers}
            for shape, weights in by_shape(layers).items():
                self._tune(examples[shape], weights, graph_pool)

    def __call__(self, x: Tensor | Quantized, layer: Linear) -> Tensor:
        values, x_scales = self._kernels.quantize_rows(x) if isinstance(x, Tensor) else x
        rows = min(padded_rows(len(values)), PART_ROWS)
        tile = self._tiles.get((layer.weight.shape, rows), _USUAL)
        out = self._multiply(tile, x_scales, layer.scales, values, layer.weight)
        return out if layer.bias is None else out.add_(layer.bias)

    def _multiply(
        self, tile: Tile, x_scales: Tensor, scales: Tensor | None, x: Tensor, weight: Tensor
    ) -> Tensor:
        out = x.new_empty(len(x), len(weight), dtype=self._dtype)
        self._kernels.scaled_matmul(x, x_scales[: len(x)], weight, scales, out, tile)
        return out

    def _tune(self, layer: Linear, weights: Sequence[Tensor], graph_pool: GraphPool) -> None:
        """It also compiles the tiles, which a graph's capture could not."""
        assert layer.scales is not None
        shape, device = layer.weight.shape, layer.weight.device
        x = torch.empty(PART_ROWS, shape[1], dtype=self._dtype, device=device)
        x.normal_(generator=torch.Generator(device).manual_seed(0))
        values, x_scales = self._kernels.quantize_rows(x)
        tuner = Tuner(values, weights, graph_pool)
        products: dict[Tile, Product] = {
            tile: partial(self._multiply, tile, x_scales, layer.scales)
            for tile in TILES[len(layer.scales) > 1 :]  # groups need twice the registers
        }
        alike = [t for t in products if tuner.agree(products[t], products[_USUAL], PART_ROWS)]
        if len(alike) < len(products):
            log.warning("FP8 weights of shape %s can use only some tiles here", list(shape))
        for rows in reversed(padded_sizes(PART_ROWS)):  # smaller graphs reuse larger ones' memory
            self._tiles[shape, rows] = min(alike, key=lambda t: tuner.seconds(products[t], rows))
