"""The gated MLP: SwiGLU or GeGLU."""

from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.norm import ResidualStream
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.norm import RMSNorm

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(name: str, key: str = "hidden_act") -> Activation:
    """Translates transformers' name, which a config gives under `key`."""
    if name not in _ACTIVATIONS:
        raise UnsupportedSetting(f"{key}={name!r}")
    return _ACTIVATIONS[name]


class GatedMLP:
    def __init__(
        self,
        build: LayerBuilder,
        module: str,
        hidden: int,
        intermediate: int,
        activation: Activation,
        bias: bool = False,
    ) -> None:
        gate_up = {f"{module}.gate_proj": intermediate, f"{module}.up_proj": intermediate}
        self.gate_up = build.linear(build.sliced(LinearSpec(gate_up, hidden, bias, activation)))
        down = LinearSpec({f"{module}.down_proj": hidden}, intermediate, bias)
        self.down = build.linear(build.sliced(down))
        self.activation_width = 3 * intermediate

    def __call__(self, stream: ResidualStream, norm: RMSNorm, batch: Batch | None) -> Tensor:
        return self.down.gathered(self.gate_up.gated(self.gate_up.normalize(stream, norm)))
