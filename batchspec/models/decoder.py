"""The forward pass of Llama, Mistral, Qwen2 and Qwen3 over a flat batch and a paged cache."""

import torch
from torch import Tensor

from batchspec.batch import Batch
from batchspec.models.products import Products
from batchspec.models.rotary import cos_sin_table
from batchspec.models.spec import ModelSpec
from batchspec.models.weights import Weights
from batchspec_kernels import Kernels
from batchspec_kernels.attention import plan_tiles


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels, invariant: bool
    ) -> None:
        """`invariant` asks for batch-invariant products, which a target needs and a drafter not."""
        self.spec = spec
        self.kernels = kernels
        self.dtype: torch.dtype = weights.embedding.dtype
        self.device: torch.device = weights.embedding.device
        self._weights = weights
        self._cos_sin = cos_sin_table(spec, self.device)
        first = weights.layers[0]
        linears = [first.qkv, first.output, first.gate_up, first.down, weights.head]
        self._multiply = Products(linears if invariant else ())

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Write the batch's KV to `cache` and return its final states, [tokens, hidden]."""
        spec, kernels, multiply = self.spec, self.kernels, self._multiply
        tiles = plan_tiles(batch.segments, spec.heads // spec.kv_heads)
        residual, delta = self._weights.embedding[batch.tokens], None
        for layer, kv, window in zip(self._weights.layers, cache, spec.windows, strict=True):
            x = kernels.add_rms_norm(residual, delta, layer.attention_norm, spec.eps)
            qkv = multiply(x, layer.qkv).view(len(x), -1, spec.head_dim)
            norms = (layer.q_norm, layer.k_norm, spec.eps)
            kernels.rope_and_store(qkv, batch.positions, batch.slots, self._cos_sin, kv, *norms)
            x = kernels.paged_attention(qkv[:, : spec.heads], kv, batch.segments, tiles, window)
            delta = multiply(x.flatten(1), layer.output)
            x = kernels.add_rms_norm(residual, delta, layer.mlp_norm, spec.eps)
            delta = multiply(kernels.silu_mul(multiply(x, layer.gate_up)), layer.down)
        return kernels.add_rms_norm(residual, delta, self._weights.norm, spec.eps)

    def logits(self, states: Tensor) -> Tensor:
        return self._multiply(states, self._weights.head)
