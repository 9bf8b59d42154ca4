"""Grouped-query attention over a paged KV cache."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from batchspec.cache.spec import KVSpec
from batchspec.core.errors import BatchspecError
from batchspec.layers.batch import Batch
from batchspec.layers.builder import LayerBuilder
from batchspec.layers.linear.base import Activations, LinearSpec
from batchspec.layers.norm import NormSpec, ResidualStream
from batchspec.layers.rotary import Rope, is_proportional
from batchspec.layers.split import WHOLE
from batchspec_kernels import Kernels
from batchspec_kernels.attention.paging import PagedKV
from batchspec_kernels.attention.tiles import max_group, supports_head
from batchspec_kernels.gemm.norm import RMSNorm


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None  # None leaves queries and keys unrotated (NoPE).
    window: int = 0  # A query sees this many positions, its own included. 0 means all of them.
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    # With (beta, period), a query is multiplied by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # for each head, before RoPE
    v_norm: bool = False  # Each head's value gets a norm too, with the same eps and no weight.
    k_as_v: bool = False  # There is no v_proj, and the output of k_proj takes its place.
    output_gate: bool = False  # Each query head is followed by a gate for its output.
    sinks: bool = False  # Each head has a learned logit that joins its softmax and has no value.

    def check(self, model: str) -> None:
        """Refuses sizes that the kernels cannot run."""
        group, ungrouped = divmod(self.heads, self.kv_heads)
        fits = not ungrouped and group <= max_group(self.head_dim)
        for setting, value, supported in [
            ("head_dim", self.head_dim, supports_head(self.head_dim)),
            ("num_key_value_heads", self.kv_heads, fits),
        ]:
            if not supported:
                raise BatchspecError(f"{model}: {setting}={value!r} is not supported")

    def state(self, dtype: torch.dtype, context: int) -> KVSpec:
        """A window that covers the whole context is no window."""
        return KVSpec(self.kv_heads, self.head_dim, dtype, self.window * (self.window < context))


def attend(
    kernels: Kernels,
    q: Tensor,
    batch: Batch,
    cache: PagedKV,
    window: int = 0,
    kv_lens: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs `paged_attention` with the batch's plan for this shape of layer."""
    make_plan = partial(kernels.plan_attention, batch.metadata, q, cache, window)
    plan = batch.plan((q.shape, cache.data.shape[2], window), make_plan)
    return kernels.paged_attention(q, cache, batch.metadata, plan, kv_lens, scale, softcap, sinks)


def _query_scales(positions: Tensor, beta: float, period: int, dtype: torch.dtype) -> Tensor:
    return (1 + beta * (1 + positions // period).float().log()).to(dtype)[:, None, None]


class Attention:
    def __init__(
        self,
        build: LayerBuilder,
        module: str,
        spec: AttentionSpec,
        hidden: int,
        inputs: int | None = None,  # the width that it reads, if that is not the hidden size
    ) -> None:
        spec.check(build.weights.model)
        self.spec, self._kernels = spec, build.kernels
        split = self._split = WHOLE if module in build.whole_attention else build.split
        own_q = split.heads(spec.heads, spec.head_dim * (1 + spec.output_gate), "query heads")
        own_kv = split.heads(spec.kv_heads, spec.head_dim, "KV heads", repeat=True)
        own = replace(spec, kv_heads=len(own_kv) // spec.head_dim)
        self.state = own.state(build.kv_dtype or build.weights.dtype, build.context)
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._q_rows = len(own_q)
        qkv = {f"{module}.q_proj": own_q.total, f"{module}.k_proj": kv}
        if not spec.k_as_v:
            qkv[f"{module}.v_proj"] = kv
        in_spec = LinearSpec(qkv, inputs or hidden, spec.qkv_bias)
        if split.size > 1:
            in_spec = build.sliced(in_spec, [own_q, own_kv, own_kv][: len(qkv)])
        self.in_proj = build.linear(in_spec)
        out_spec = LinearSpec({f"{module}.o_proj": hidden}, q, spec.out_bias)
        self.out_proj = build.linear(build.sliced(out_spec))
        self.cos_sin = build.cos_sin(spec.rope, spec.head_dim)
        self._qk_norm: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if norm := spec.qk_norm:
            q_norm = norm.build(build.weights, f"{module}.q_norm", spec.head_dim)
            k_norm = norm.build(build.weights, f"{module}.k_norm", spec.head_dim)
            self._qk_norm = (q_norm.weight, k_norm.weight, norm.eps)
        self._sinks = None
        if spec.sinks:
            heads = split.heads(spec.heads, 1, "query heads")
            self._sinks = build.weights.tensor(build.keep(f"{module}.sinks", heads), len(heads))

    def normalize(self, stream: ResidualStream, norm: RMSNorm) -> Activations:
        return self.in_proj.normalize(stream, norm)

    def __call__(
        self, x: Activations, batch: Batch, cache: PagedKV, kv_lens: Tensor | None = None
    ) -> Tensor:
        """Writes the batch's KV and attends. Returns the input of `out_proj`.

        With `kv_lens`, each token sees that many of its request's keys, whatever its position.
        """
        spec = self.spec
        heads = self._store(self.in_proj(x), batch, cache)[:, : self._q_rows // spec.head_dim]
        q = heads[:, ::2] if spec.output_gate else heads
        if growth := spec.query_growth:
            q *= batch.plan(growth, partial(_query_scales, batch.positions, *growth, q.dtype))
        mixed = attend(
            self._kernels,
            q,
            batch,
            cache,
            self.state.window,
            kv_lens,
            spec.scale,
            sinks=self._sinks,
        )
        if spec.output_gate:
            mixed *= heads[:, 1::2].sigmoid()
        return self._split.gather(mixed.flatten(1))

    def write_kv(self, x: Activations, batch: Batch, cache: PagedKV) -> None:
        self._store(self.in_proj.outputs_from(x, self._q_rows), batch, cache)

    def _store(self, projected: Tensor, batch: Batch, cache: PagedKV) -> Tensor:
        spec = self.spec
        heads = projected.view(len(projected), -1, spec.head_dim)
        places = (batch.positions, batch.req_indices, batch.kv_indices)
        layout = (spec.output_gate, is_proportional(spec.rope), spec.v_norm, spec.k_as_v)
        whole_heads = (spec.heads, spec.kv_heads)
        self._kernels.rope_and_store(
            heads, *places, self.cos_sin, cache, *self._qk_norm, *layout, whole_heads=whole_heads
        )
        return heads
