"""What a layer is given while it is built: the model's weight loader, formats and kernels."""

import json
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from batchspec.device.graph_pool import GraphPool
from batchspec.layers.linear.base import Linear, LinearFormat, LinearSpec
from batchspec.layers.linear.dense import DenseFormat
from batchspec.layers.rotary import Rope, cos_sin_table
from batchspec.layers.split import WHOLE, Rows, Split
from batchspec.layers.weights import WeightLoader
from batchspec_kernels import Kernels


class Calibrated(Protocol):
    """A layer that probes or tunes its kernels on a GPU, once for all layers with its key."""

    @property
    def calibration_key(self) -> Hashable: ...

    def calibrate(self, alike: Sequence[Any], graph_pool: GraphPool) -> None: ...


@dataclass
class LayerBuilder:
    """No layer keeps it: it lives only until the model is loaded."""

    weights: WeightLoader
    kernels: Kernels
    context: int  # the model's most positions
    linear_format: LinearFormat = field(default_factory=DenseFormat)
    kv_dtype: torch.dtype | None = None  # by default, the model's dtype
    invariant: bool = False  # A target needs batch-invariant matmuls, and a drafter does not.
    split: Split = WHOLE
    # A drafter on rank 0 reads the KV of these attention modules, so no rank has only some heads.
    whole_attention: Container[str] = ()
    calibrated: list[Calibrated] = field(default_factory=list)
    _cos_sin: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def linear(self, spec: LinearSpec, quantize: bool = True) -> Linear:
        """Routers and LM heads pass `quantize=False`, and are dense in every format."""
        spec = replace(spec, quantize=quantize)
        layer = self.linear_format.build(spec, self.weights, self.kernels, self.invariant)
        self.calibrated.append(layer)
        return layer

    def sliced(self, spec: LinearSpec, kept: Sequence[Rows] | None = None) -> LinearSpec:
        """Returns the spec of this rank's slice: `kept` of each module, or else an even share."""
        if self.split.size == 1:
            return spec
        kept = kept or [self.split.columns(size) for size in spec.outputs.values()]
        for module, rows in zip(spec.outputs, kept, strict=True):
            self.weights.kept |= dict.fromkeys((f"{module}.weight", f"{module}.bias"), rows)
        outputs = dict(zip(spec.outputs, map(len, kept), strict=True))
        whole = sum(spec.outputs.values()) + spec.padding
        return replace(spec, outputs=outputs, split=self.split, whole=whole)

    def keep(self, name: str, rows: Rows) -> str:
        """Has only these rows of a tensor loaded, and returns its name."""
        if len(rows) < rows.total:
            self.weights.kept[name] = rows
        return name

    def expert_linear(self, spec: LinearSpec) -> Linear:
        """The layer serves only `Linear.grouped`, whose tiles the MoE layer probes."""
        spec = replace(spec, routed=True)
        return self.linear_format.build(spec, self.weights, self.kernels, self.invariant)

    def cos_sin(self, rope: Rope | None, head_dim: int) -> Tensor | None:
        """Returns the table of rotary angles, which layers with equal settings share."""
        if rope is None or self.weights.device.type == "meta":
            return None
        if (key := (json.dumps(rope, sort_keys=True), head_dim)) not in self._cos_sin:
            self._cos_sin[key] = cos_sin_table(rope, head_dim, self.context, self.weights.device)
        return self._cos_sin[key]

    def calibrate(self) -> None:
        """Call it once the weights are loaded."""
        if (device := self.weights.device).type != "cuda":
            return
        groups: dict[Hashable, list[Calibrated]] = defaultdict(list)
        for layer in self.calibrated:
            groups[layer.calibration_key].append(layer)
        with torch.cuda.device(device):
            graph_pool = GraphPool(device)
            for alike in groups.values():
                alike[0].calibrate(alike, graph_pool)
