"""Gated DeltaNet: a token mixer whose state has one size, however long the request."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Activations, LinearSpec
from batchspec.layers.linear.dense import DenseFormat
from batchspec.layers.norm import NormSpec, ResidualStream
from batchspec.layers.split import Rows
from batchspec_kernels.gemm.norm import RMSNorm
from batchspec_kernels.recurrent.delta import DeltaWeights, Projections, plan_delta
from batchspec_kernels.recurrent.state import RecurrentSpec, RecurrentState

_HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    norm: NormSpec
    sigmoid_gate: bool = False
    # The checkpoint has two projections, whose rows are grouped by key head, as in Qwen3-Next.
    packed: bool = False

    def check(self, model: str) -> None:
        """Refuses sizes that the kernels cannot run."""
        for setting, value, supported in [
            ("linear_key_head_dim", self.key_dim, self.key_dim in _HEAD_DIMS),
            ("linear_value_head_dim", self.value_dim, self.value_dim == self.key_dim),
            ("linear_num_value_heads", self.value_heads, self.value_heads % self.key_heads == 0),
            ("linear_conv_kernel_dim", self.conv_size, self.conv_size > 1),
        ]:
            if not supported:
                raise BatchspecError(f"{model}: {setting}={value!r} is not supported")


class GatedDeltaNet:
    def __init__(self, build: LayerBuilder, module: str, spec: DeltaNetSpec, hidden: int) -> None:
        weights, dim, split = build.weights, spec.key_dim, build.split
        spec.check(weights.model)
        keys = split.heads(spec.key_heads, dim, "recurrent key heads")
        values, heads = (
            split.heads(spec.value_heads, n, "recurrent value heads") for n in (dim, 1)
        )
        channels = keys + keys + values
        # From here on, the spec counts only this rank's heads.
        self.spec = replace(spec, key_heads=len(keys) // dim, value_heads=len(heads))
        self._kernels, self._gather = build.kernels, split.gather
        self.state = RecurrentSpec(len(keys) // dim, len(heads), dim, spec.conv_size, weights.dtype)
        name = f"{module}.in_proj"
        qkvz = {f"{name}_qkv": channels, f"{name}_z": values}
        ba = {f"{name}_b": heads, f"{name}_a": heads}
        if spec.packed:
            qkvz = {f"{name}_qkvz": split.heads(channels.total + values.total, 1, "channels")}
            ba = {f"{name}_ba": split.heads(2 * heads.total, 1, "gates")}

        def projection(kept: dict[str, Rows], padded: bool = False) -> LinearSpec:
            outputs = {part: rows.total for part, rows in kept.items()}
            whole = LinearSpec(outputs, hidden, padding=padded * (-2 * heads.total % 16))
            own = build.sliced(whole, list(kept.values()))
            return replace(own, padding=padded * (-2 * len(heads) % 16))

        # The gates are never quantized. Where nothing else is, one matmul serves for both.
        self._widths, self._gates_proj = (len(channels + values), 2 * len(heads)), None
        if isinstance(build.linear_format, DenseFormat):
            self.in_proj = build.linear(projection(qkvz | ba, padded=True))
        else:
            self.in_proj = build.linear(projection(qkvz))
            self._gates_proj = build.linear(projection(ba), quantize=False)
        out_spec = LinearSpec({f"{module}.out_proj": hidden}, values.total)
        self.out_proj = build.linear(build.sliced(out_spec))

        conv = weights.empty(spec.conv_size, len(channels))  # The kernels read one tap at a time.
        weights.expect_into(build.keep(f"{module}.conv1d.weight", channels), conv.T[:, None])
        a_log, dt_bias = (weights.empty(len(heads), dtype=torch.float32) for _ in range(2))
        weights.expect_into(build.keep(f"{module}.A_log", heads), a_log)
        weights.expect_into(build.keep(f"{module}.dt_bias", heads), dt_bias)
        norm = spec.norm.build(weights, f"{module}.norm", dim)
        self._weights = DeltaWeights(conv, a_log, dt_bias, norm, spec.sigmoid_gate)

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Tensor:
        """Its two projections may differ in format, so neither prepares the input for itself."""
        return stream.normalized(norm)

    def __call__(self, x: Activations, batch: Batch, cache: RecurrentState) -> Tensor:
        plan = batch.plan("delta", lambda: plan_delta(batch.metadata, cache))
        qkvz, (wide, narrow) = self.in_proj(x), self._widths
        ba = self._gates_proj(x) if self._gates_proj else qkvz[:, wide : wide + narrow]
        projections = self._split(qkvz[:, :wide], ba)
        mixed = self._kernels.gated_delta_rule(
            projections, self._weights, batch.req_indices, batch.kv_indices, plan, cache
        )
        return self._gather(mixed.flatten(1))

    def _split(self, qkvz: Tensor, ba: Tensor) -> Projections:
        keys, dim = self.spec.key_heads, self.spec.key_dim
        group = self.spec.value_heads // keys
        if self.spec.packed:
            q, k, v, z = qkvz.unflatten(1, (keys, -1, dim)).split([1, 1, group, group], 2)
            b, a = ba.unflatten(1, (keys, 2, group)).unbind(2)
        else:
            parts = qkvz.split([keys * dim * size for size in (1, 1, group, group)], 1)
            q, k, v, z = (part.unflatten(1, (keys, -1, dim)) for part in parts)
            b, a = ba.unflatten(1, (2, keys, group)).unbind(1)
        return Projections(q[:, :, 0], k[:, :, 0], v, z, a, b)
