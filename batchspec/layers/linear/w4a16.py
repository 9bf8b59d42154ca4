"""Linear layers whose weights stay in 4 bits, with activations in the model's dtype (W4A16).

A tile shape is used only if it matches the reference tile bit for bit. Each row count gets the
fastest of those, so these layers are always batch-invariant.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.device.graph_pool import GraphPool
from batchspec.device.padding import PART_ROWS, padded_rows, padded_sizes
from batchspec.layers.linear.autotune import Matmul, Tuner, probe_inputs
from batchspec.layers.linear.base import Activations, Linear, LinearSpec
from batchspec.layers.linear.dense import DenseLinear
from batchspec.layers.linear.layouts import MXFP4
from batchspec.layers.linear.stored import (
    PackedLoader,
    Scheme,
    act_order_in_experts,
    expect_widened,
)
from batchspec.layers.norm import ResidualStream
from batchspec.layers.weights import WeightLoader, row_slices
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.norm import RMSNorm
from batchspec_kernels.gemm.packed import FRAGMENT_INPUTS, FRAGMENT_OUTPUTS
from batchspec_kernels.gemm.w4a16 import REFERENCE_TILE, TILES, Tile, gate_then_up, splits_for
from batchspec_kernels.gemm.w4a16_moe import EXPERT_TILES

log = logging.getLogger(__name__)

_PROBED_ROWS = 512
_MOST_BANDS = 4  # Above this many times its rows, a tile for split-K is not tried.
# The first repeats what the config says, and the KV cache has no scales.
_UNUSED = (".weight_shape", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class W4A16Format:
    scheme: Scheme
    # The modules that the checkpoint stores in 4 bits. Until its tensors' names are known, they are
    # taken to be all that could be.
    modules: frozenset[str] | None = None

    def build(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, invariant: bool
    ) -> Linear:
        weights.ignore(_UNUSED)
        fits = spec.inputs % FRAGMENT_INPUTS == 0
        fits &= all(size % FRAGMENT_OUTPUTS == 0 for size in spec.outputs.values())
        if self.scheme.layout is MXFP4:  # Only experts are published in it.
            packed = list(spec.outputs) * spec.routed
        elif self.modules is None:
            packed = list(spec.outputs) * (fits and spec.quantize)
        else:
            packed = [module for module in spec.outputs if module in self.modules]
        if not (packed and spec.quantize):
            layer = DenseLinear(spec, weights, kernels, invariant)
            for module, rows in row_slices(spec.outputs):
                if module in packed:
                    expect_widened(self.scheme, weights, module, layer.weight[rows])
            return layer
        if others := spec.outputs.keys() - packed:
            raise BatchspecError(
                f"{weights.model}: {packed[0]} is in 4 bits and {min(others)} is not, "
                "but they run as one matmul"
            )
        if not fits:
            raise BatchspecError(
                f"{weights.model}: 4-bit weights need multiples of {FRAGMENT_OUTPUTS} outputs and "
                f"{FRAGMENT_INPUTS} inputs, but {packed[0]} has {spec.outputs[packed[0]]} and "
                f"{spec.inputs}"
            )
        if spec.routed and self.scheme.act_order and self.modules is not None:
            raise act_order_in_experts(weights.model)
        return W4A16Linear(spec, weights, kernels, self.scheme)


class W4A16Linear(Linear):
    def __init__(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, scheme: Scheme
    ) -> None:
        super().__init__(replace(spec, bias=False), weights, kernels)
        loader = PackedLoader(scheme, spec, weights)
        self.packed, self.weight, self.bias = loader.packed, loader.packed.words, loader.bias
        self._splits = 1 if spec.activation else splits_for(spec.whole or self.outputs, self.inputs)
        self._dtype = weights.dtype
        self._order: Tensor | None = None  # of the inputs, as the weight holds them
        self._tiles: dict[int, Tile] = {}  # by row count
        weights.after_loading(partial(self._finish, loader))

    def _finish(self, loader: PackedLoader) -> None:
        loader.finish()
        self._order = loader.order

    def __call__(self, x: Activations) -> Tensor:
        out = self._run(x, None)
        return gate_then_up(out) if self._activation else out

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Tensor:
        return stream.normalized(norm)

    def gated(self, x: Activations) -> Tensor:
        return self._split.gather(self._run(x, self._activation))

    def grouped(self, x: Tensor, routes: Routes, load: int) -> Tensor:
        out, tile = self._pair_outputs(x, routes), EXPERT_TILES[load]
        tile = tile if tile.suits(x) else REFERENCE_TILE
        self._kernels.w4a16_expert_matmul(
            x, self.packed, self.bias, self._activation, out, routes, tile
        )
        return out

    def calibrate(self, alike: Sequence[Self], graph_pool: GraphPool) -> None:
        """It also compiles the tiles, which a graph's capture could not do."""
        x = probe_inputs(PART_ROWS, self.inputs, self._dtype, self.weight.device)
        tuner = Tuner(x, [layer.weight for layer in alike], graph_pool)
        usable = [REFERENCE_TILE, *(tile for tile in TILES if tile.suits(x))]
        matmuls: dict[Tile, Matmul] = {
            t: partial(self._matmul, t, self._activation) for t in usable
        }
        exact = [
            t for t in usable if tuner.agree(matmuls[t], matmuls[REFERENCE_TILE], _PROBED_ROWS)
        ]
        if len(exact) < len(usable):
            shape = [self.outputs, self.inputs]
            log.warning("4-bit weights of shape %s can use only some tiles here", shape)
        tiles = {}
        for rows in reversed(padded_sizes(PART_ROWS)):  # Smaller graphs reuse larger ones' memory.
            tried = [tile for tile in exact if not tile.split_k or rows <= _MOST_BANDS * tile.rows]
            tiles[rows] = min(
                tried, key=lambda tile: tuner.seconds(matmuls[tile], rows), default=REFERENCE_TILE
            )
        for layer in alike:
            layer._tiles = tiles

    def _run(self, x: Activations, activation: Activation | None) -> Tensor:
        assert isinstance(x, Tensor)
        tile = self._tiles.get(min(padded_rows(len(x)), PART_ROWS), REFERENCE_TILE)
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        return self._matmul(tile, activation, x, self.weight)

    def _matmul(
        self, tile: Tile, activation: Activation | None, x: Tensor, words: Tensor
    ) -> Tensor:
        weight = replace(self.packed, words=words)
        return self._kernels.w4a16_matmul(x, weight, self.bias, activation, self._splits, tile)
