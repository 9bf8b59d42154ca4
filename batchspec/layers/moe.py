"""The mixture-of-experts (MoE) layer, with a softmax router."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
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
from batchspec_kernels.gemm.moe import HEIGHTS
from batchspec_kernels.gemm.norm import RMSNorm

log = logging.getLogger(__name__)

_PROBED_TOKENS = 160
_SHORT, _TALL = HEIGHTS


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    experts: int
    top_k: int  # experts for each token
    intermediate: int
    activation: Activation
    renormalize: bool  # The weights of a token's experts sum to 1.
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


class MoE:
    """Large steps get tall tiles, on a GPU where those give the bits of short ones."""

    def __init__(self, build: LayerBuilder, module: str, hidden: int, spec: MoESpec) -> None:
        if not 1 <= spec.top_k <= spec.experts:
            raise BatchspecError(
                f"{build.weights.model}: num_experts_per_tok={spec.top_k}, "
                f"but it has {spec.experts} experts"
            )
        self.spec, self._kernels, self._dtype = spec, build.kernels, build.weights.dtype
        experts = [f"{module}.experts.{index}" for index in range(spec.experts)]
        gate_up = {
            f"{e}.{half}_proj": spec.intermediate for e in experts for half in ("gate", "up")
        }
        down = {f"{expert}.down_proj": hidden for expert in experts}
        router = LinearSpec({f"{module}.gate": spec.experts}, hidden)
        self.shared: GatedMLP | None = None
        if size := spec.shared_intermediate:
            self.shared = GatedMLP(build, f"{module}.shared_expert", hidden, size, spec.activation)
            # Its gate is one more output of the router, which cuBLAS wants in multiples of 16.
            outputs = {**router.outputs, f"{module}.shared_expert_gate": 1}
            router = LinearSpec(outputs, hidden, padding=-(spec.experts + 1) % 16)
        self.router = build.linear(router, quantize=False)
        self.gate_up = build.expert_linear(LinearSpec(gate_up, hidden, activation=spec.activation))
        self.down = build.expert_linear(LinearSpec(down, spec.intermediate))
        self.activation_width = spec.top_k * (2 * spec.intermediate + hidden) + 3 * size
        self._may_be_tall = build.weights.device.type != "cuda"
        build.calibrated.append(self)

    def __call__(self, stream: ResidualStream, norm: RMSNorm, batch: Batch | None) -> Tensor:
        """The batch's padding is routed nowhere, and so makes no expert's weights be read."""
        x = stream.normalized(norm)
        tall = self._may_be_tall and len(x) * self.spec.top_k > _SHORT * self.spec.experts
        token_mask = batch.token_mask if batch else None
        logits, experts = self.router(x), self.spec.experts
        out = self._apply(
            x, logits[:, :experts].contiguous(), token_mask, _TALL if tall else _SHORT
        )
        if shared := self.shared:
            out += shared.down(shared.gate_up.gated(x)).mul_(logits[:, experts, None].sigmoid())
        return out

    @property
    def calibration_key(self) -> Hashable:
        return (self.spec, self.gate_up.calibration_key)

    def calibrate(self, alike: Sequence["MoE"], graph_pool: GraphPool) -> None:
        """It also compiles both tiles, which a graph's capture could not do."""
        x, logits = (
            probe_inputs(_PROBED_TOKENS, size, self._dtype, self.router.weight.device)
            for size in (self.router.inputs, self.spec.experts)
        )
        same = torch.equal(*(self._apply(x, logits, None, rows) for rows in HEIGHTS))
        if not same:
            log.warning("the experts keep to short tiles on this GPU, which slows large steps")
        for layer in alike:
            layer._may_be_tall = same

    def _apply(self, x: Tensor, logits: Tensor, token_mask: Tensor | None, rows: int) -> Tensor:
        spec, kernels = self.spec, self._kernels
        routes = kernels.route_tokens(logits, token_mask, spec.top_k, spec.renormalize)
        results = self.down.grouped(self.gate_up.grouped(x, routes, rows), routes, rows)
        return kernels.sum_experts(results, routes.topk_weights)
