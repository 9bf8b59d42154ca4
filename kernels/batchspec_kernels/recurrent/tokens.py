"""The two kernels of the gated delta rule that treat each token alone: its first and its last.

A program takes a few tokens and one key head, with the value heads that share it.
"""

import triton
import triton.language as tl

from batchspec_kernels.pdl import pdl_wait
from batchspec_kernels.recurrent.state import locate

_RUNTIME = ["tables_ptr", "positions_ptr", "blocks", "conv_at", "inputs_at", "gates_at", "tokens"]


@triton.jit
def _is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def _load_row(row_ptr, S):
    """Loads a row once for each token. Loaded just once, it would have to move between threads."""
    lane = tl.arange(0, S.DIM)[None, :].broadcast_to(S.TOKENS, S.DIM)
    return tl.load(row_ptr + lane).to(tl.float32)


@triton.jit
def _load_tap(raw_ptrs, head, tap, places, memory_ptr, blocks, conv_at, S):
    """Returns [tokens, dim], one input of a head's convolution, and its row in a request's run."""
    position, cached, table_ptr = places
    source = position - (S.TAPS - 1 - tap)
    row = conv_at + head * S.CONV_RING + tl.maximum(source, 0) % S.CONV_RING
    in_ring = (source >= 0) & (source < cached)
    ring_ptrs = memory_ptr + locate(table_ptr, row, in_ring, blocks, S.PER_CELL, S.CELLS) * S.DIM
    ptrs = tl.multiple_of(
        tl.where(in_ring, ring_ptrs, raw_ptrs - (S.TAPS - 1 - tap) * S.STRIDE), 16
    )
    return tl.load(ptrs[:, None] + tl.arange(0, S.DIM)[None, :], (source >= 0)[:, None], 0.0), row


@triton.jit
def _convolve_head(raw_ptrs, head, weight_ptr, rings, S):
    """Returns [tokens, dim], the SiLU of one head's causal convolution.

    `rings` has the arguments of `_load_tap`, or is None if all inputs lie in the batch.
    """
    total, weight_ptr = tl.zeros((S.TOKENS, S.DIM), tl.float32), weight_ptr + head * S.DIM
    CHANNELS: tl.constexpr = (2 * S.KEY_HEADS + S.VALUE_HEADS) * S.DIM
    for tap in tl.static_range(S.TAPS):
        if rings is None:
            earlier = (S.TAPS - 1 - tap) * S.STRIDE
            x = tl.load(raw_ptrs[:, None] - earlier + tl.arange(0, S.DIM)[None, :])
        else:
            x, _row = _load_tap(raw_ptrs, head, tap, *rings, S)
        total = tl.fma(x.to(tl.float32), _load_row(weight_ptr + tap * CHANNELS, S), total)
    return total * tl.sigmoid(total)


@triton.jit
def _convolve(q_ptrs, k_ptrs, v_ptrs, key_head, weight_ptr, rings, S):
    """Returns q, k and each v of a key head. Without a branch between them, their loads overlap."""
    q = _convolve_head(q_ptrs, key_head, weight_ptr, rings, S)
    k = _convolve_head(k_ptrs, S.KEY_HEADS + key_head, weight_ptr, rings, S)
    heads = (q, k)
    for member in tl.static_range(S.GROUP):
        head = 2 * S.KEY_HEADS + key_head * S.GROUP + member
        v = _convolve_head(v_ptrs + member * S.DIM, head, weight_ptr, rings, S)
        heads += (v,)  # type: ignore[assignment]
    return heads


@triton.jit
def _snapshot_head(raw_ptrs, head, places, wanted, memory_ptr, blocks, conv_at, S):
    """Copies the inputs that the next token's convolution needs into the request's snapshot."""
    for tap in range(1, S.TAPS):
        x, row = _load_tap(raw_ptrs, head, tap, places, memory_ptr, blocks, conv_at, S)
        at = locate(places[2] + S.TABLES, row, wanted, blocks, S.PER_CELL, S.CELLS) * S.DIM
        tl.store(memory_ptr + at[:, None] + tl.arange(0, S.DIM)[None, :], x, wanted[:, None])


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1) + 1e-6)[:, None]


@triton.jit(do_not_specialize=_RUNTIME)
def _delta_inputs(
    q_ptr,
    k_ptr,
    v_ptr,
    a_ptr,
    b_ptr,
    weight_ptr,
    a_log_ptr,
    dt_bias_ptr,
    qkv_ptr,
    gates_ptr,
    req_indices_ptr,
    kv_indices_ptr,
    cached_ptr,
    memory_ptr,
    tables_ptr,
    positions_ptr,
    blocks,
    conv_at,
    tokens,
    S,
    PDL: tl.constexpr,
):
    """Writes each token's q, k and v, and its two gates.

    A value that overflowed is stored as zero, under a NaN query. It then spoils its own token and
    no earlier one, which a NaN in a tile's matmul would do.
    """
    pdl_wait(PDL)
    token = (tl.program_id(0) * S.TOKENS + tl.arange(0, S.TOKENS)).to(tl.int64)
    key_head, lane = tl.program_id(1), tl.arange(0, S.DIM)[None, :]
    position = tl.load(kv_indices_ptr + token, token < tokens, -1).to(tl.int32)
    live = position >= 0
    req_index = tl.load(req_indices_ptr + token, live, 0)
    snapshot = live & (position + 1 == tl.load(positions_ptr + S.REQUESTS + req_index))
    cached = tl.load(cached_ptr + token, live, 0).to(tl.int32)
    places = (position, cached, tables_ptr + req_index * S.RUN)
    out_ptrs = qkv_ptr + (token * (2 * S.KEY_HEADS + S.VALUE_HEADS) * S.DIM)[:, None] + lane
    raw_at = token * S.STRIDE + key_head * S.QK_STRIDE
    q_ptrs, k_ptrs = q_ptr + raw_at, k_ptr + raw_at
    v_ptrs = v_ptr + token * S.STRIDE + key_head * S.V_STRIDE
    if tl.min(position - cached) >= S.TAPS - 1:  # Inside a chunk, no address needs looking up.
        heads = _convolve(q_ptrs, k_ptrs, v_ptrs, key_head, weight_ptr, None, S)
    else:
        rings = (places, memory_ptr, blocks, conv_at)
        heads = _convolve(q_ptrs, k_ptrs, v_ptrs, key_head, weight_ptr, rings, S)

    q, k = heads[0], _unit(heads[1])
    sound = _is_finite(k)
    tl.store(out_ptrs + (S.KEY_HEADS + key_head) * S.DIM, tl.where(sound, k, 0.0), live[:, None])
    for member in tl.static_range(S.GROUP):
        value_head = key_head * S.GROUP + member
        head, v = 2 * S.KEY_HEADS + value_head, heads[2 + member]
        finite = _is_finite(v.to(qkv_ptr.dtype.element_ty).to(tl.float32))
        tl.store(out_ptrs + head * S.DIM, tl.where(finite, v, 0.0), live[:, None])

        gate_at = token * S.GATE_STRIDE + key_head * S.GATE_HEAD_STRIDE + member
        a = tl.load(a_ptr + gate_at, live, 0.0).to(tl.float32) + tl.load(dt_bias_ptr + value_head)
        # This is softplus. The series is exact where 1 + exp(a) would round.
        grown = tl.exp(tl.minimum(a, 20.0))
        softplus = tl.where(a < -7.0, grown - 0.5 * grown * grown, tl.log(1 + grown))
        log_decay = -tl.exp(tl.load(a_log_ptr + value_head)) * tl.where(a < 20.0, softplus, a)
        beta = tl.sigmoid(tl.load(b_ptr + gate_at, live, 0.0).to(tl.float32))
        gated = _is_finite(log_decay) & _is_finite(beta)
        gates_ptrs = gates_ptr + (token * S.VALUE_HEADS + value_head) * 2
        tl.store(gates_ptrs, tl.where(gated, log_decay, 0.0), live)
        tl.store(gates_ptrs + 1, tl.where(gated, beta, 0.0), live)
        sound = sound & finite & gated[:, None]
    q = tl.where(sound, _unit(q) * S.SCALE, float("nan"))
    tl.store(out_ptrs + key_head * S.DIM, q, live[:, None])

    # Among the loads above, these rare stores would make each load wait for the one before.
    if tl.max(snapshot.to(tl.int32)) > 0:
        rest = (places, snapshot, memory_ptr, blocks, conv_at)
        _snapshot_head(q_ptrs, key_head, *rest, S)
        _snapshot_head(k_ptrs, S.KEY_HEADS + key_head, *rest, S)
        for nth in range(S.GROUP):
            own_ptrs = v_ptrs + nth * S.DIM
            _snapshot_head(own_ptrs, 2 * S.KEY_HEADS + key_head * S.GROUP + nth, *rest, S)


@triton.jit
def _save_row(source_ptrs, memory_ptr, table_ptr, row, wanted, blocks, S):
    lane = tl.arange(0, S.DIM)[None, :]
    at = locate(table_ptr, row, wanted, blocks, S.PER_CELL, S.CELLS) * S.DIM
    content = tl.load(source_ptrs[:, None] + lane, wanted[:, None])
    tl.store(memory_ptr + at[:, None] + lane, content, wanted[:, None])


@triton.jit(do_not_specialize=_RUNTIME)
def _delta_outputs(
    q_ptr,
    k_ptr,
    v_ptr,
    z_ptr,
    qkv_ptr,
    gates_ptr,
    norm_ptr,
    out_ptr,
    req_indices_ptr,
    kv_indices_ptr,
    committed_ptr,
    memory_ptr,
    floats_ptr,
    tables_ptr,
    blocks,
    conv_at,
    inputs_at,
    gates_at,
    tokens,
    eps,
    S,
    PDL: tl.constexpr,
):
    """Applies the gated norm in place, and writes the rings, which this step has now read."""
    pdl_wait(PDL)
    token = (tl.program_id(0) * S.TOKENS + tl.arange(0, S.TOKENS)).to(tl.int64)
    key_head, lane = tl.program_id(1), tl.arange(0, S.DIM)[None, :]
    position = tl.load(kv_indices_ptr + token, token < tokens, -1).to(tl.int32)
    live = position >= 0
    value_at = token * S.STRIDE + key_head * S.V_STRIDE
    for member in tl.static_range(S.GROUP):
        out_at = (token * S.VALUE_HEADS + key_head * S.GROUP + member) * S.DIM
        x = tl.load(out_ptr + out_at[:, None] + lane, live[:, None], 0.0).to(tl.float32)
        z = tl.load(z_ptr + value_at[:, None] + member * S.DIM + lane, live[:, None], 0.0)
        z = z.to(tl.float32)
        gate = tl.sigmoid(z) if S.SIGMOID_GATE else z * tl.sigmoid(z)
        x *= tl.rsqrt(tl.sum(x * x, axis=1) / S.DIM + eps)[:, None]
        x *= _load_row(norm_ptr, S) * gate
        tl.store(out_ptr + out_at[:, None] + lane, x, (token < tokens)[:, None])

    committed = tl.load(committed_ptr + token, live, 0).to(tl.int32)
    for_conv = live & (position > committed - S.TAPS)
    open_page = live & (position >= committed // S.PAGE * S.PAGE)
    if tl.max((for_conv | open_page).to(tl.int32)) > 0:
        table_ptr = tables_ptr + tl.load(req_indices_ptr + token, live, 0) * S.RUN
        raw_at, position = token * S.STRIDE + key_head * S.QK_STRIDE, tl.maximum(position, 0)
        conv_row = conv_at + key_head * S.CONV_RING + position % S.CONV_RING
        _save_row(q_ptr + raw_at, memory_ptr, table_ptr, conv_row, for_conv, blocks, S)
        conv_row += S.KEY_HEADS * S.CONV_RING
        _save_row(k_ptr + raw_at, memory_ptr, table_ptr, conv_row, for_conv, blocks, S)
        keys_ptr = qkv_ptr + (token * (2 * S.KEY_HEADS + S.VALUE_HEADS) + S.KEY_HEADS) * S.DIM
        row = inputs_at + key_head * S.RING + position % S.RING
        _save_row(keys_ptr + key_head * S.DIM, memory_ptr, table_ptr, row, open_page, blocks, S)
        for member in tl.static_range(S.GROUP):
            value_head = key_head * S.GROUP + member
            head = S.KEY_HEADS + value_head  # among the keys and values
            conv_row = conv_at + (S.KEY_HEADS + head) * S.CONV_RING + position % S.CONV_RING
            raw_ptrs = v_ptr + value_at + member * S.DIM
            _save_row(raw_ptrs, memory_ptr, table_ptr, conv_row, for_conv, blocks, S)
            row = inputs_at + head * S.RING + position % S.RING
            _save_row(keys_ptr + head * S.DIM, memory_ptr, table_ptr, row, open_page, blocks, S)
            pair = gates_at + value_head * S.RING + position % S.RING
            at = locate(table_ptr, pair, open_page, blocks, S.CELL_BYTES // 8, S.CELLS) * 2
            for which in tl.static_range(2):
                source_ptrs = gates_ptr + (token * S.VALUE_HEADS + value_head) * 2 + which
                tl.store(floats_ptr + at + which, tl.load(source_ptrs, open_page), open_page)
