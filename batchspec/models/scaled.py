"""Applies linear layers whose weights are in FP8.

The tile's shape follows the number of rows, for the weights on which all shapes give the same bits.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from batchspec.models.weights import Linear
from batchspec_kernels import Kernels
from batchspec_kernels.cards import multiprocessors
from batchspec_kernels.fp8 import TILES, Tile

log = logging.getLogger(__name__)

_PROBED_ROWS = 160
_BUSY = 0.9  # of the multiprocessors: enough to take a larger tile
_MIDDLING = TILES[2]


class ScaledProducts:
    def __init__(self, kernels: Kernels, layers: Sequence[Linear], dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        one_each = {layer.weight.shape: layer for layer in layers}
        self._tiles = {shape: self._probe(layer) for shape, layer in one_each.items()}

    def __call__(self, x: Tensor, layer: Linear, gate: bool = False) -> Tensor:
        """With `gate`, the inputs are silu(gate) * up, where `x` has the two side by side."""
        rows, outputs, tiles = len(x), len(layer.weight), self._tiles[layer.weight.shape]
        enough = _BUSY * multiprocessors(x.device)
        fitting = (
            tile
            for tile in tiles
            if 2 * rows > tile.rows or tile.rows == tiles[-1].rows
            if -(-rows // tile.rows) * -(-outputs // tile.columns) >= enough
        )
        return self._multiply(x, layer, gate, next(fitting, tiles[-1]))

    def _multiply(self, x: Tensor, layer: Linear, gate: bool, tile: Tile) -> Tensor:
        out, inputs = x.new_empty(len(x), len(layer.weight)), self._kernels.quantize_rows(x, gate)
        self._kernels.scaled_matmul(*inputs, layer.weight, layer.scales, out, tile)
        return out if layer.bias is None else out.add_(layer.bias)

    def _probe(self, layer: Linear) -> Sequence[Tile]:
        """It also compiles them, which a graph's capture could not."""
        assert layer.scales is not None
        tiles = TILES[len(layer.scales) > 1 :]  # groups need twice the registers
        if not layer.weight.is_cuda:
            return tiles
        device, dtype = layer.weight.device, self._dtype
        x = torch.empty(_PROBED_ROWS, layer.weight.shape[1], dtype=dtype, device=device)
        x.normal_(generator=torch.Generator(device).manual_seed(0))
        first, *others = (self._multiply(x, layer, False, tile) for tile in tiles)
        if all(torch.equal(first, other) for other in others):
            return tiles
        log.warning("FP8 weights of shape %s keep to one tile, slowly", list(layer.weight.shape))
        return [_MIDDLING]
