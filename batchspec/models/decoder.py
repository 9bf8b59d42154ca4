"""The forward pass of the fused path, over a flat batch and a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec.models.products import Products
from batchspec.models.scaled import ScaledProducts
from batchspec.models.spec import ModelSpec
from batchspec.models.stack import Stack
from batchspec.models.weights import Weights
from batchspec_kernels import Kernels


@dataclass(frozen=True)
class AuxHiddenStates:
    """Hidden states to copy out, numbered as in transformers.

    Tap k is the residual stream that enters layer k; the one after the last layer is normalised.
    """

    layers: tuple[int, ...]
    states: Tensor  # [at least the batch's tokens, taps, hidden]

    def offer(self, layer: int, states: Tensor) -> None:
        for column, tapped in enumerate(self.layers):
            if tapped == layer:
                self.states[: len(states), column] = states


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels, invariant: bool
    ) -> None:
        """`invariant` asks for batch-invariant products, which a target needs and a drafter not."""
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        self.dtype: torch.dtype = weights.embedding.dtype
        self.device: torch.device = weights.embedding.device
        dense = [layer for layer in weights.layers if not layer.router]
        gates = [layer.gate_up for layer in dense]
        inner = gates + [x for layer in weights.layers for x in (layer.qkv, layer.output)]
        inner += [layer.down for layer in dense]
        outer = [*(layer.router for layer in weights.layers if layer.router), weights.head]
        scaled = ScaledProducts(kernels, inner, self.dtype) if spec.fp8 else None
        if scaled:
            gates, inner = [], []
        products = Products(kernels, inner + outer if invariant else (), gates, scaled)
        self._stack = Stack(spec, weights.layers, kernels, products)

    def forward(self, batch: Batch, cache: Tensor, taps: AuxHiddenStates | None = None) -> Tensor:
        """Write the batch's KV to `cache` and return its final states, [tokens, hidden]."""
        states = self.finish(*self.begin(batch, cache, taps))
        if taps:
            taps.offer(self.spec.layers, states)
        return states

    def begin(
        self, batch: Batch, cache: Tensor, taps: AuxHiddenStates | None = None
    ) -> tuple[Tensor, Tensor]:
        """All that later tokens depend on. Returns the residual stream and the last attention."""
        stack, tiles = self._stack, self._stack.plan(batch)
        residual, delta = self.weights.embedding[batch.tokens], None
        # Padding has no slot and token 0. A step that is only timed has no slots either.
        wanted = (batch.slots >= 0) | (batch.tokens > 0) if self.spec.experts else None
        for index, layer in enumerate(stack.layers):
            x = stack.norm_for(layer.qkv, residual, delta, layer.attention_norm)
            if taps:
                taps.offer(index, residual)
            if index + 1 < self.spec.layers:
                attended = stack.attend(index, x, batch, cache, tiles)
                delta = stack.mlp(index, residual, attended, wanted)
        return residual, stack.mix(index, x, batch, cache, tiles)

    def finish(self, residual: Tensor, mixed: Tensor) -> Tensor:
        """The final states of any rows of what `begin` returned. Overwrites `residual`."""
        stack, last = self._stack, self.spec.layers - 1
        delta = stack.mlp(last, residual, stack.multiply(mixed, stack.layers[last].output))
        return stack.norm(residual, delta, self.weights.norm)

    def logits(self, states: Tensor) -> Tensor:
        return self._stack.multiply(states, self.weights.head)
