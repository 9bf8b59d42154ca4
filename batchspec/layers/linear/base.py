"""What every format of linear layer provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from batchspec.device.graph_pool import GraphPool
from batchspec.layers.norm import ResidualStream
from batchspec.layers.split import WHOLE, Split
from batchspec.layers.weights import WeightLoader
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.fp8 import Quantized
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.norm import RMSNorm

# Every linear layer takes a tensor. It also takes what a layer of its own format has prepared in
# `normalize` or `gated`, which other code only passes on.
Activations = Tensor | Quantized


@dataclass(frozen=True)
class LinearSpec:
    outputs: Mapping[str, int]  # the checkpoint's modules that make one matmul, with their sizes
    inputs: int
    bias: bool = False
    activation: Activation | None = None  # With one, the outputs are a gate and then an up.
    padding: int = 0  # A dense layer without a bias gets this many more outputs, which are zero.
    quantize: bool = True  # Routers and LM heads are dense in every format.
    routed: bool = False  # The modules are experts, and the layer serves only `Linear.grouped`.
    # The layer may be one rank's slice. `outputs` then has the slice's sizes, and `whole` is the
    # number of outputs, padding included, that the layer would have on one rank.
    split: Split = WHOLE
    whole: int | None = None

    def tensors(self, suffix: str) -> dict[str, int]:
        return {f"{module}.{suffix}": size for module, size in self.outputs.items()}


class Linear(ABC):
    weight: Tensor  # [outputs, inputs], in the format's own dtype

    def __init__(self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels) -> None:
        self.inputs, self.outputs = spec.inputs, sum(spec.outputs.values())
        self.bias = weights.stacked(spec.tensors("bias")) if spec.bias else None
        self.whole_outputs = spec.whole or self.outputs + spec.padding
        self._activation, self._kernels, self._split = spec.activation, kernels, spec.split

    @abstractmethod
    def __call__(self, x: Activations) -> Tensor: ...

    def gathered(self, x: Activations) -> Tensor:
        """Returns the outputs of all ranks, where a call returns those of this one."""
        return self._split.gather(self(x))

    @abstractmethod
    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Activations:
        """Returns the normalized stream, as this layer reads it fastest."""

    @abstractmethod
    def gated(self, x: Activations) -> Activations:
        """Returns all ranks' activation(gate) * up, as this format's next layer reads it best."""

    @abstractmethod
    def grouped(self, x: Tensor, routes: Routes, load: int) -> Tensor:
        """Treats the weight as each expert's rows in turn, and multiplies the routed tokens.

        Returns a row for each pair of a token and one of its experts, gated if the layer is.
        `load`, one of `LOADS`, chooses the tile.
        """

    @abstractmethod
    def calibrate(self, alike: Sequence[Self], graph_pool: GraphPool) -> None:
        """Probes and tunes the kernels of the layers that have this one's `calibration_key`."""

    @property
    def calibration_key(self) -> Hashable:
        shapes = (self.weight.shape, self.whole_outputs)
        return (type(self), shapes, self._activation, self.bias is None)

    def outputs_from(self, x: Activations, first: int) -> Tensor:
        """Returns the outputs from `first` on. A format may skip the work for the others."""
        return self(x)[:, first:].contiguous()

    def _biased(self, out: Tensor) -> Tensor:
        return out if self.bias is None else self._kernels.add_bias(out, self.bias)

    def _pair_outputs(self, x: Tensor, routes: Routes) -> Tensor:
        outputs = self.outputs // len(routes.counts) // (2 if self._activation else 1)
        return x.new_empty(routes.topk_weights.numel(), outputs)


class LinearFormat(Protocol):
    """How a model's linear layers hold their weights."""

    def build(
        self, spec: LinearSpec, weights: WeightLoader, kernels: Kernels, invariant: bool
    ) -> Linear:
        """`invariant` asks for batch invariance on a GPU, at the padded batch sizes."""
        ...
