"""The mixture-of-experts (MoE) layer, with a softmax router."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.device.graph_pool import GraphPool
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.autotune import probe_inputs
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.mlp import GatedMLP
from batchspec.layers.norm import ResidualStream
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.moe import LOADS, Routes
from batchspec_kernels.gemm.norm import RMSNorm

log = logging.getLogger(__name__)

_PROBED_TOKENS = 160
_SAFE_LOADS: tuple[int, ...] = (64,)  # The tile for this load is the reference tile.


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    experts: int
    top_k: int  # experts for each token
    intermediate: int
    activation: Activation
    renormalize: bool  # The weights of a token's experts sum to 1.
    bias: bool = False  # The router and the experts have biases.
    shared_intermediate: int = 0  # Every token also passes an expert this wide, under its own gate.


def unstack_experts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Splits the stacked experts of a model in memory into the tensors that a checkpoint has."""
    for name, tensor in tensors:
        owner, _, kind = name.rpartition(".")
        if owner.endswith(".experts") and kind in ("gate_up_proj", "down_proj"):
            parts = ("down",) if kind == "down_proj" else ("gate", "up")
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=False):
                    yield f"{owner}.{index}.{part}_proj.weight", weight
        else:
            yield name, tensor


class Experts:
    """The routed experts, without their router.

    A step's tiles suit its load, on a GPU where all tiles give the same bits.
    """

    def __init__(self, build: LayerBuilder, module: str, hidden: int, spec: MoESpec) -> None:
        """The tensors of expert i lie under `{module}.{i}`."""
        if not 1 <= spec.top_k <= spec.experts:
            raise BatchspecError(
                f"{build.weights.model}: num_experts_per_tok={spec.top_k}, "
                f"but it has {spec.experts} experts"
            )
        self.spec, self._kernels, self._dtype = spec, build.kernels, build.weights.dtype
        experts = [f"{module}.{index}" for index in range(spec.experts)]
        gate_up = {
            f"{e}.{half}_proj": spec.intermediate for e in experts for half in ("gate", "up")
        }
        down = {f"{expert}.down_proj": hidden for expert in experts}
        self.gate_up, self.down = (
            build.expert_linear(build.sliced(whole))
            for whole in (
                LinearSpec(gate_up, hidden, spec.bias, spec.activation),
                LinearSpec(down, spec.intermediate, spec.bias),
            )
        )
        self._split = build.split
        self.activation_width = spec.top_k * (2 * spec.intermediate + hidden)
        self._loads = _SAFE_LOADS if build.weights.device.type == "cuda" else LOADS
        build.calibrated.append(self)

    def __call__(
        self, x: Tensor, logits: Tensor, batch: Batch | None, scales: Tensor | None = None
    ) -> Tensor:
        """Routes by the softmax of `logits` [tokens, experts], and sums the experts' results.

        `scales` [experts] multiplies each expert's weight in that sum. The batch's padding is
        routed nowhere, and so makes no expert's weights be read.
        """
        spec, token_mask = self.spec, batch.token_mask if batch else None
        mean = len(x) * spec.top_k / spec.experts
        load = next((load for load in self._loads if mean <= load), self._loads[-1])
        routes = self._kernels.route_tokens(
            logits, token_mask, spec.top_k, spec.renormalize, scales
        )
        return self._apply(x, routes, load, self._split.gather)

    @property
    def calibration_key(self) -> Hashable:
        return (self.spec, self.gate_up.calibration_key, self.down.calibration_key)

    def calibrate(self, alike: Sequence["Experts"], graph_pool: GraphPool) -> None:
        """It also compiles every tile, which a graph's capture could not do."""
        x, logits = (
            probe_inputs(_PROBED_TOKENS, size, self._dtype, self.down.weight.device)
            for size in (self.gate_up.inputs, self.spec.experts)
        )
        routes = self._kernels.route_tokens(logits, None, self.spec.top_k, self.spec.renormalize)

        def alone(load: int) -> Tensor:  # Each rank probes by itself, and stands in for the others.
            return self._apply(x, routes, load, lambda own: own.repeat(1, self._split.size))

        safe = alone(*_SAFE_LOADS)
        loads = tuple(n for n in LOADS if torch.equal(alone(n), safe))
        if loads != LOADS:
            log.warning("the experts can use only some tiles on this GPU, which slows some steps")
        for layer in alike:
            layer._loads = loads or _SAFE_LOADS  # A NaN equals nothing.

    def _apply(
        self, x: Tensor, routes: Routes, load: int, gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        results = self.down.grouped(gather(self.gate_up.grouped(x, routes, load)), routes, load)
        return gather(self._kernels.sum_experts(results, routes.topk_weights))


class MoE:
    """A linear router, its experts, and any shared expert."""

    def __init__(self, build: LayerBuilder, module: str, hidden: int, spec: MoESpec) -> None:
        self.spec, self.experts = spec, Experts(build, f"{module}.experts", hidden, spec)
        router = LinearSpec({f"{module}.gate": spec.experts}, hidden, spec.bias)
        self.shared: GatedMLP | None = None
        if size := spec.shared_intermediate:
            self.shared = GatedMLP(build, f"{module}.shared_expert", hidden, size, spec.activation)
            # Its gate is one more output of the router, which cuBLAS wants in multiples of 16.
            outputs = {**router.outputs, f"{module}.shared_expert_gate": 1}
            router = LinearSpec(outputs, hidden, padding=-(spec.experts + 1) % 16)
        self.router = build.linear(router, quantize=False)
        self.activation_width = self.experts.activation_width + 3 * size

    def __call__(self, stream: ResidualStream, norm: RMSNorm, batch: Batch | None) -> Tensor:
        x = stream.normalized(norm)
        logits, experts = self.router(x), self.spec.experts
        out = self.experts(x, logits[:, :experts].contiguous(), batch)
        if shared := self.shared:
            gate = logits[:, experts, None].sigmoid()
            out += shared.down.gathered(shared.gate_up.gated(x)).mul_(gate)
        return out
