"""The MLP of a layer with experts."""

import logging

import torch
from torch import Tensor

from batchspec.models.spec import Experts
from batchspec.models.weights import Layer, Linear
from batchspec_kernels import Kernels
from batchspec_kernels.gemm.moe import HEIGHTS, Routes

log = logging.getLogger(__name__)

_PROBED_TOKENS = 160
_SHORT, _TALL = HEIGHTS


class Mixture:
    """Tall tiles serve large steps, on a card where they give the bits of short ones."""

    def __init__(self, experts: Experts, kernels: Kernels, example: Layer) -> None:
        self._experts, self._kernels = experts, kernels
        self._may_be_tall = not example.mlp_norm.is_cuda or self._probe(example)

    def __call__(self, x: Tensor, logits: Tensor, wanted: Tensor | None, layer: Layer) -> Tensor:
        """Tokens that are not `wanted` get zeros, and make no expert's weights be read."""
        pairs = len(x) * self._experts.active
        tall = self._may_be_tall and pairs > _SHORT * self._experts.count
        return self._apply(x, logits, wanted, layer, _TALL if tall else _SHORT)

    def _apply(
        self, x: Tensor, logits: Tensor, wanted: Tensor | None, layer: Layer, height: int
    ) -> Tensor:
        experts, kernels = self._experts, self._kernels
        routes = kernels.route_tokens(logits, wanted, experts.active, experts.renormalise)
        inner = self._multiply(x, layer.gate_up, experts.intermediate, routes, height)
        results = self._multiply(inner, layer.down, x.shape[1], routes, height)
        return kernels.sum_experts(results, routes.shares)

    def _multiply(
        self, x: Tensor, layer: Linear, outputs: int, routes: Routes, height: int
    ) -> Tensor:
        out = x.new_empty(routes.shares.numel(), outputs)
        inputs = (x, None) if layer.scales is None else self._kernels.quantize_rows(x)
        self._kernels.expert_matmul(*inputs, layer.weight, layer.scales, out, routes, height)
        return out

    def _probe(self, layer: Layer) -> bool:
        """It also compiles both, which a graph's capture could not."""
        norm = layer.mlp_norm
        generator = torch.Generator(norm.device).manual_seed(0)
        x, logits = (
            norm.new_empty(_PROBED_TOKENS, size).normal_(generator=generator)
            for size in (len(norm), self._experts.count)
        )
        short, tall = (self._apply(x, logits, None, layer, height) for height in HEIGHTS)
        if not (same := torch.equal(short, tall)):
            log.warning("the experts keep to short tiles on this card, which slows large steps")
        return same
