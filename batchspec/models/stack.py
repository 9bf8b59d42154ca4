"""The halves of a decoder layer, over a flat batch and a paged cache, for targets and heads."""

from collections.abc import Sequence

from torch import Tensor

from batchspec.layers.batch import Batch
from batchspec.layers.rotary import cos_sin_table
from batchspec.models.mixture import Mixture
from batchspec.models.products import Products
from batchspec.models.spec import ModelSpec
from batchspec.models.weights import Layer, Linear
from batchspec_kernels import Kernels
from batchspec_kernels.attention.plan import AttentionPlan
from batchspec_kernels.gemm.fp8 import Quantized


class Stack:
    """A residual stream is updated in place. Each half returns the delta that is still to add."""

    def __init__(
        self,
        spec: ModelSpec,
        layers: Sequence[Layer],
        kernels: Kernels,
        multiply: Products | None = None,  # by default, not batch-invariant
    ) -> None:
        self.layers, self.multiply = layers, multiply or Products(kernels)
        self._spec, self._kernels = spec, kernels
        self._cos_sin = cos_sin_table(
            spec.rope, spec.head_dim, spec.context, layers[0].mlp_norm.device
        )
        sparse = next((layer for layer in layers if layer.router), None)
        self._mixture = Mixture(spec.experts, kernels, sparse) if spec.experts and sparse else None

    def plan(self, batch: Batch) -> AttentionPlan:
        """Attention's tiles, which serve all layers."""
        spec = self._spec
        return self._kernels.plan_attention(
            batch.metadata, spec.heads, spec.kv_heads, spec.head_dim
        )

    def norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor | None) -> Tensor:
        """Add the delta, and return the stream normalised; without a weight, as it is."""
        if weight is None:
            return residual if delta is None else residual.add_(delta)
        return self._kernels.add_rms_norm(residual, delta, weight, self._spec.eps)

    def norm_for(
        self, layer: Linear, residual: Tensor, delta: Tensor | None, weight: Tensor | None
    ) -> Tensor | Quantized:
        """Like `norm`, in the precision that `layer` multiplies in."""
        if layer.scales is None or weight is None:
            return self.norm(residual, delta, weight)
        return self._kernels.quantize_norm(residual, delta, weight, self._spec.eps)

    def attend(
        self,
        index: int,
        x: Tensor | Quantized,
        batch: Batch,
        cache: Tensor,
        tiles: AttentionPlan,
        kv_lens: Tensor | None = None,
    ) -> Tensor:
        """Write the KV of `x`, the input of layer `index` after its norm, and attend."""
        return self.multiply(
            self.mix(index, x, batch, cache, tiles, kv_lens), self.layers[index].output
        )

    def mix(
        self,
        index: int,
        x: Tensor | Quantized,
        batch: Batch,
        cache: Tensor,
        tiles: AttentionPlan,
        kv_lens: Tensor | None = None,
    ) -> Tensor:
        """Like `attend`, without the output projection."""
        layer, spec = self.layers[index], self._spec
        q = self._store(self.multiply(x, layer.qkv), layer, batch, cache[index])[:, : spec.heads]
        mixed = self._kernels.paged_attention(
            q, cache[index], batch.metadata, tiles, spec.windows[index], kv_lens
        )
        return mixed.flatten(1)

    def remember(self, index: int, x: Tensor, batch: Batch, cache: Tensor) -> None:
        """Like `attend`, but only writes the KV."""
        layer = self.layers[index]
        keys_and_values = layer.qkv.outputs_from(self._spec.heads * self._spec.head_dim)
        self._store(self.multiply(x, keys_and_values), layer, batch, cache[index])

    def mlp(
        self, index: int, residual: Tensor, delta: Tensor, wanted: Tensor | None = None
    ) -> Tensor:
        """Experts skip the tokens that are not `wanted`."""
        layer = self.layers[index]
        if self._mixture and layer.router:
            x = self.norm(residual, delta, layer.mlp_norm)
            return self._mixture(x, self.multiply(x, layer.router), wanted, layer)
        inputs = self.norm_for(layer.gate_up, residual, delta, layer.mlp_norm)
        return self.multiply.mlp(inputs, layer.gate_up, layer.down)

    def _store(self, product: Tensor, layer: Layer, batch: Batch, kv: Tensor) -> Tensor:
        heads = product.view(len(product), -1, self._spec.head_dim)
        norms = (layer.q_norm, layer.k_norm, self._spec.eps)
        self._kernels.rope_and_store(heads, batch.positions, batch.slots, self._cos_sin, kv, *norms)
        return heads
