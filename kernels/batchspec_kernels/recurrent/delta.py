"""Gated DeltaNet's mixing over a ragged batch: prefill chunks, decoding and draft chains.

For each value head, with S [keys, values] and a token's q, k, v, decay and beta:

    S = decay * S;   S = S + outer(k, beta * (v - k S));   o = q S

q, k and v first pass a causal convolution, and o then passes a gated norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu, softplus

from batchspec_kernels.attention.metadata import AttentionMetadata, owners
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.gemm.norm import RMSNorm, add_rms_norm_ref
from batchspec_kernels.pdl import pdl_kwargs
from batchspec_kernels.recurrent.pages import _delta_scan, _delta_solve
from batchspec_kernels.recurrent.state import RecurrentState
from batchspec_kernels.recurrent.tokens import _delta_inputs, _delta_outputs

# These may define the last bits, so no step chooses others.
TOKEN_TILE = (2, 1)  # the tokens and warps of a program that treats each token alone
SCAN_TILE = (64, 4, 2, 168)  # the scan's columns, warps, stages and most registers
# A grid is fixed before the segments are counted, and idle programs are not free. So a grid has at
# most this many programs, and each loops over its share of the work.
MAX_PROGRAMS = 4096
SCAN_WAVE = 400  # About this many of the scan's programs run at a time.


@dataclass(frozen=True)
class DeltaWeights:
    conv: Tensor  # [taps, channels of q, k and v]; the newest token's tap is last
    a_log: Tensor  # [value_heads] fp32
    dt_bias: Tensor  # [value_heads] fp32
    norm: RMSNorm  # over each head of the output
    sigmoid_gate: bool = False  # The output's gate is a sigmoid rather than a SiLU.


@dataclass(frozen=True)
class Projections:
    """Views of a layer's projections. The first four share a token stride, as do the last two."""

    q: Tensor  # [tokens, key_heads, dim]
    k: Tensor  # likewise
    v: Tensor  # [tokens, key_heads, value heads of each, dim]
    z: Tensor  # likewise; the output's gate
    a: Tensor  # [tokens, key_heads, value heads of each]; it gives the decay
    b: Tensor  # likewise; it gives beta


@dataclass(frozen=True)
class DeltaPlan:
    """The pages that a step touches, listed once for all layers."""

    # int32 [segments, 7] has: the request index; the first token in the batch; the positions at
    # which the cached tokens, the committed ones and the drafts end; the position of the stored
    # matrix; and the first page's index in `owners`.
    segments: Tensor
    owners: Tensor  # [most pages] each page's segment
    counts: Tensor  # int32 [2] the segments up to the last that has tokens, and their pages
    cached: Tensor  # [tokens] where the cached tokens of each token's request end
    committed: Tensor  # [tokens] where its committed tokens end


def plan_delta(metadata: AttentionMetadata, state: RecurrentState) -> DeltaPlan:
    tokens = len(metadata.ancestors)
    used = slice(tokens)  # No step has more requests than tokens.
    req_indices, lengths = metadata.req_indices[used], metadata.query_lens[used]
    cached, begin = metadata.context_lens[used], state.positions[0, req_indices]
    committed, end = cached + metadata.draft_offsets[used], cached + lengths
    pages = (end - begin + (PAGE_SIZE - 1)) // PAGE_SIZE * (lengths > 0)
    fields = [req_indices, metadata.query_starts[used], cached, committed, end, begin]
    most_pages = (tokens + len(lengths) * (state.spec.ring + PAGE_SIZE)) // PAGE_SIZE
    owner, segment = owners(pages, most_pages)[0], owners(lengths, tokens)[0]
    segments = torch.stack([*fields, pages.cumsum(0) - pages], 1).int()
    reach = lengths.sign() * torch.arange(1, len(lengths) + 1, device=lengths.device)
    counts = torch.stack([reach.max(), pages.sum()]).int()
    return DeltaPlan(segments, owner, counts, cached[segment], committed[segment])


class _Shapes(NamedTuple):
    """The compile-time constants that the four kernels share."""

    KEY_HEADS: int
    VALUE_HEADS: int
    GROUP: int
    DIM: int
    SCALE: float
    TAPS: int
    SIGMOID_GATE: bool
    RING: int
    CONV_RING: int
    STRIDE: int  # between the tokens of q, k, v and z
    QK_STRIDE: int  # between the key heads of q and k
    V_STRIDE: int  # between the key heads of v and z
    GATE_STRIDE: int
    GATE_HEAD_STRIDE: int
    CELLS: int  # in a block
    CELL_BYTES: int
    PER_CELL: int  # rows of a head, in the model's dtype
    REQUESTS: int
    RUN: int  # blocks in a request's table
    TABLES: int  # from a request's own table to its snapshot's
    FIELDS: int
    TOKENS: int
    PAGE: int = PAGE_SIZE


def gated_delta_rule(
    x: Projections,
    weights: DeltaWeights,
    req_indices: Tensor,  # [tokens]
    kv_indices: Tensor,  # [tokens]; -1 marks padding
    plan: DeltaPlan,
    state: RecurrentState,
) -> Tensor:
    """Returns [tokens, value_heads, dim], and advances the state over the committed tokens."""
    spec, (cells, blocks, cell_bytes) = state.spec, state.memory.shape
    (tokens, key_heads, dim), heads = x.q.shape, spec.value_heads
    row_bytes = dim * spec.dtype.itemsize
    shapes = _Shapes(
        KEY_HEADS=key_heads,
        VALUE_HEADS=heads,
        GROUP=heads // key_heads,
        DIM=dim,
        SCALE=dim**-0.5,
        TAPS=spec.conv_size,
        SIGMOID_GATE=weights.sigmoid_gate,
        RING=spec.ring,
        CONV_RING=spec.conv_ring,
        STRIDE=x.q.stride(0),
        QK_STRIDE=x.q.stride(1),
        V_STRIDE=x.v.stride(1),
        GATE_STRIDE=x.a.stride(0),
        GATE_HEAD_STRIDE=x.a.stride(1),
        CELLS=cells,
        CELL_BYTES=cell_bytes,
        PER_CELL=cell_bytes // row_bytes,
        REQUESTS=state.tables.shape[1],
        RUN=state.tables.stride(1),
        TABLES=state.tables.stride(0),
        FIELDS=plan.segments.shape[1],
        TOKENS=TOKEN_TILE[0],
    )
    # Each part's place is given in its own rows.
    units = {"matrix": 4 * dim, "conv": row_bytes, "inputs": row_bytes, "gates": 8}
    at = {name: (state.offset + spec.offsets()[name]) // unit for name, unit in units.items()}
    memory, floats = state.memory.view(spec.dtype), state.memory.view(torch.float32)
    qkv, out = x.q.new_empty(tokens, 2 * key_heads + heads, dim), x.q.new_empty(tokens, heads, dim)
    gates = floats.new_empty(tokens, heads, 2)
    squares = x.q.new_empty(len(plan.owners), heads, 2, PAGE_SIZE, PAGE_SIZE)
    decays = floats.new_empty(len(plan.owners), heads, PAGE_SIZE)
    per_token = (triton.cdiv(tokens, shapes.TOKENS), key_heads)
    shared = {"S": _Shapes(*map(tl.constexpr, shapes)), **pdl_kwargs(out.device)}
    _delta_inputs[per_token](
        x.q,
        x.k,
        x.v,
        x.a,
        x.b,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        qkv,
        gates,
        req_indices,
        kv_indices,
        plan.cached,
        memory,
        state.tables,
        state.positions,
        blocks,
        at["conv"],
        tokens,
        num_warps=TOKEN_TILE[1],
        **shared,
    )
    _delta_solve[_grid(key_heads, len(plan.owners))](
        qkv,
        gates,
        squares,
        decays,
        plan.segments,
        plan.owners,
        plan.counts,
        memory,
        floats,
        state.tables,
        blocks,
        at["inputs"],
        at["gates"],
        num_warps=1,
        num_stages=1,
        maxnreg=128,
        **shared,
    )
    columns, warps, stages, registers = SCAN_TILE
    tiles = heads * triton.cdiv(dim, columns)
    _delta_scan[_grid(tiles, len(plan.segments))](
        qkv,
        squares,
        decays,
        out,
        plan.segments,
        plan.counts,
        memory,
        floats,
        state.tables,
        state.positions,
        blocks,
        at["matrix"],
        at["inputs"],
        COLUMNS=min(columns, dim),
        # The GPUs that have PDL also have the bulk prefetch.
        WAVE=triton.cdiv(SCAN_WAVE, tiles) if shared["PDL"] else 0,
        num_warps=warps,
        num_stages=stages,
        maxnreg=registers,
        **shared,
    )
    _delta_outputs[per_token](
        x.q,
        x.k,
        x.v,
        x.z,
        qkv,
        gates,
        weights.norm.weight,
        out,
        req_indices,
        kv_indices,
        plan.committed,
        memory,
        floats,
        state.tables,
        blocks,
        at["conv"],
        at["inputs"],
        at["gates"],
        tokens,
        weights.norm.eps,
        num_warps=TOKEN_TILE[1],
        **shared,
    )
    return out


def _grid(columns: int, rows: int) -> tuple[int, int]:
    return columns, min(rows, triton.cdiv(MAX_PROGRAMS, columns))


def gated_delta_rule_ref(
    x: Projections,
    weights: DeltaWeights,
    req_indices: Tensor,
    kv_indices: Tensor,
    plan: DeltaPlan,
    state: RecurrentState,
) -> Tensor:
    """It runs the recurrence token by token, from each request's stored matrix on."""
    spec, dtype = state.spec, x.q.dtype
    projected = torch.cat([x.q, x.k, x.v.flatten(1, 2)], 1)
    decays = -weights.a_log.exp() * softplus(x.a.flatten(1).float() + weights.dt_bias)
    gates = torch.stack([decays, x.b.flatten(1).float().sigmoid()], 2)
    out = x.z.new_zeros(len(x.z), spec.value_heads, spec.head_dim)
    for req_index, first, cached, committed, end, begin, _ in plan.segments.tolist():
        if end == cached:
            continue
        own, parts = slice(first, first + end - cached), state.read(req_index)
        history = _from_ring(parts["conv"], cached + 1 - spec.conv_size, cached)
        raw = torch.cat([history, projected[own]])
        q, new_inputs = _convolved(raw, weights.conv, spec.key_heads)
        inputs = torch.cat([_from_ring(parts["inputs"], begin, cached), new_inputs])
        all_gates = torch.cat([_from_ring(parts["gates"], begin, cached), gates[own]])
        group = spec.value_heads // spec.key_heads
        q = q.repeat_interleave(group, 1).float()[..., None]
        k = inputs[:, : spec.key_heads].repeat_interleave(group, 1).float()[..., None]
        v = inputs[:, spec.key_heads :].float()[..., None]
        decay, beta = all_gates[:, :, 0, None, None].exp(), all_gates[:, :, 1, None, None]
        matrix = parts["matrix"] if begin else torch.zeros_like(parts["matrix"])
        stored_at, snapshot_at = committed - committed % PAGE_SIZE, state.positions[1, req_index]
        for i, position in enumerate(range(begin, end)):
            matrix = decay[i] * matrix
            matrix += beta[i] * (v[i] - matrix @ k[i]) * k[i].mT
            if position >= cached:
                out[first + position - cached] = (matrix @ q[position - cached])[..., 0].to(dtype)
            if position + 1 == stored_at:
                parts["matrix"] = matrix
            if position + 1 == snapshot_at and position >= cached:
                conv = torch.zeros_like(parts["conv"])
                _to_ring(conv, raw[: position - cached + spec.conv_size], position + 1)
                state.write(req_index, {"matrix": matrix, "conv": conv}, snapshot=True)
        _to_ring(parts["conv"], raw, end)
        _to_ring(parts["inputs"], inputs, end)
        _to_ring(parts["gates"], all_gates, end)
        state.write(req_index, parts)
    z = x.z.flatten(1, 2).float()
    gate = z.sigmoid() if weights.sigmoid_gate else silu(z)
    return (add_rms_norm_ref(out.float(), weights.norm) * gate).to(dtype)


def _convolved(raw: Tensor, weight: Tensor, key_heads: int) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the keys beside the values. `raw` begins with earlier tokens."""
    windows = raw.flatten(1).float().unfold(0, len(weight), 1)
    mixed = silu((windows * weight.T.float()).sum(2)).unflatten(1, raw.shape[1:])
    qk = mixed[:, : 2 * key_heads]
    qk *= torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
    q = mixed[:, :key_heads] * raw.shape[2] ** -0.5
    return q.to(raw.dtype), mixed[:, key_heads:].to(raw.dtype)


def _from_ring(ring: Tensor, start: int, end: int) -> Tensor:
    """Returns [positions, heads, size], with zeros before position 0."""
    position = torch.arange(start, end, device=ring.device)
    rows = ring[:, position % ring.shape[1]].transpose(0, 1)
    return rows.where((position >= 0)[:, None, None], 0)


def _to_ring(ring: Tensor, rows: Tensor, end: int) -> None:
    """Keeps as many as fit of the newest `rows`, which end at this position."""
    kept = rows[-ring.shape[1] :]
    position = torch.arange(end - len(kept), end, device=ring.device)
    ring[:, position % ring.shape[1]] = kept.transpose(0, 1)
