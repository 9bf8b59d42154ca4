"""Linear layers whose weights are in FP8, from a checkpoint in FP8 or quantized while loading.

A tile shape is used only if it matches the reference tile bit for bit. Each row count gets the
fastest of those, so these layers are always batch-invariant.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.device.graph_pool import GraphPool
from batchspec.device.padding import PART_ROWS, padded_rows, padded_sizes
from batchspec.layers.linear.autotune import Matmul, Tuner, probe_inputs
from batchspec.layers.linear.base import Activations, Linear, LinearSpec
from batchspec.layers.linear.dense import DenseLinear
from batchspec.layers.norm import ResidualStream
from batchspec.layers.weights import WeightLoader, row_slices
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.fp8 import FP8, GROUP, TILES, Quantized, Tile, quantize_rows_ref
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.norm import RMSNorm

log = logging.getLogger(__name__)

_REFERENCE_TILE = TILES[1]
ALIGNMENT = 16  # bytes, of a row that the tensor memory accelerator moves
_SCALES = ("_scale", "_scale_inv")  # Despite its name, the second multiplies too.
# Inputs get a scale for each token as they come, and an FP8 KV cache has no scales.
_UNUSED_SCALES = (
    ".input_scale",
    ".activation_scale",
    ".input_scale_ub",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)


@dataclass(frozen=True)
class Fp8Format:
    grouped: bool = False  # Each 128 inputs have their own scale.
    stored: bool = False  # The checkpoint is in FP8.

    def build(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, invariant: bool
    ) -> Linear:
        if not spec.quantize:
            return DenseLinear(spec, weights, kernels, invariant)
        if self.stored:
            weights.ignore(_UNUSED_SCALES)
        return Fp8Linear(spec, weights, kernels, self.grouped)


class Fp8Linear(Linear):
    def __init__(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, grouped: bool
    ) -> None:
        super().__init__(spec, weights, kernels)
        for size in (self.inputs, self.outputs):
            if size % ALIGNMENT:
                raise BatchspecError(
                    f"FP8 needs widths that are multiples of {ALIGNMENT}, "
                    f"but {weights.model} has {size}"
                )
        self.weight = weights.empty(self.outputs, self.inputs, dtype=FP8)
        groups = -(-self.inputs // GROUP) if grouped else 1
        self.scales = weights.empty(groups, self.outputs, dtype=torch.float32)
        self._dtype = weights.dtype
        self._tiles: dict[int, Tile] = {}  # by row count
        for name, rows in row_slices(spec.tensors("weight")):
            _ModuleLoader(self, weights, name, rows)

    def __call__(self, x: Activations) -> Tensor:
        values, x_scales = self._kernels.quantize_rows(x) if isinstance(x, Tensor) else x
        tile = self._tiles.get(min(padded_rows(len(values)), PART_ROWS), _REFERENCE_TILE)
        return self._biased(self._matmul(tile, x_scales, values, self.weight))

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Quantized:
        return stream.quantized(norm)

    def gated(self, x: Activations) -> Quantized:
        # A row has one scale, and the product is not rounded before it, so both halves travel.
        return self._kernels.quantize_rows(self._split.gather(self(x), 2), self._activation)

    def grouped(self, x: Tensor, routes: Routes, load: int) -> Tensor:
        out, (values, x_scales) = self._pair_outputs(x, routes), self._kernels.quantize_rows(x)
        self._kernels.expert_matmul(
            values,
            x_scales,
            self.weight,
            self.scales,
            out,
            routes,
            load,
            self._activation,
            self.bias,
        )
        return out

    def calibrate(self, alike: Sequence[Self], graph_pool: GraphPool) -> None:
        """It also compiles the tiles, which a graph's capture could not do."""
        x = probe_inputs(PART_ROWS, self.inputs, self._dtype, self.weight.device)
        values, x_scales = self._kernels.quantize_rows(x)
        tuner = Tuner(values, [layer.weight for layer in alike], graph_pool)
        fitting = TILES[len(self.scales) > 1 :]  # Groups need twice the registers.
        matmuls: dict[Tile, Matmul] = {t: partial(self._matmul, t, x_scales) for t in fitting}
        exact = [t for t in fitting if tuner.agree(matmuls[t], matmuls[_REFERENCE_TILE], PART_ROWS)]
        if len(exact) < len(fitting):
            shape = list(self.weight.shape)
            log.warning("FP8 weights of shape %s can use only some tiles here", shape)
        tiles = {}
        for rows in reversed(padded_sizes(PART_ROWS)):  # Smaller graphs reuse larger ones' memory.
            tiles[rows] = min(exact, key=lambda tile: tuner.seconds(matmuls[tile], rows))
        for layer in alike:
            layer._tiles = tiles

    def _matmul(self, tile: Tile, x_scales: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(weight), dtype=self._dtype)
        self._kernels.scaled_matmul(x, x_scales[: len(x)], weight, self.scales, out, tile)
        return out


class _ModuleLoader:
    """Fills the rows of a layer that one module of the checkpoint gives, and their scales."""

    def __init__(self, layer: Fp8Linear, weights: WeightLoader, name: str, rows: slice) -> None:
        self._layer, self._weights, self._name, self._rows = layer, weights, name, rows
        self._scaled = False
        self._kept = weights.kept.get(name)
        weights.expect(name, self._load_weight)
        for suffix in _SCALES:
            weights.expect(name + suffix, self._load_scales, required=False)
        weights.after_loading(self._check)

    def _load_weight(self, tensor: Tensor) -> None:
        self._weights.check(self._name, tensor, part := self._layer.weight[self._rows])
        if tensor.dtype != FP8:
            tensor, scales = quantize_rows_ref(tensor.to(part.device))
            self._store_scales(scales[:, None])
        part.copy_(tensor)

    def _load_scales(self, given: Tensor) -> None:
        """A checkpoint has one scale, one for each output, or one for each block."""
        model, name = self._weights.model, self._name
        groups, outputs = self._layer.scales[:, self._rows].shape
        outputs = self._kept.total if self._kept else outputs
        if given.shape == (-(-outputs // GROUP), groups):
            given = given.repeat_interleave(GROUP, 0)[:outputs]
        elif given.shape not in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
            raise BatchspecError(
                f"{model}: the scales of {name} have shape {list(given.shape)}, which its "
                "quantization_config does not explain"
            )
        if self._kept and given.shape[:1] == (outputs,):
            given = self._kept.take(given)
        self._store_scales(given)

    def _store_scales(self, scales: Tensor) -> None:
        if self._scaled:
            model = self._weights.model
            raise BatchspecError(f"{model}: {self._name} has scales, but is not in FP8")
        self._layer.scales[:, self._rows] = scales.T if scales.ndim == 2 else scales
        self._scaled = True

    def _check(self) -> None:
        if not self._scaled:
            raise BatchspecError(f"{self._weights.model} lacks the scales of {self._name}")
