"""The two kernels of the gated delta rule that take a page of 16 tokens at a time.

With S the state before a page, and G the running sum of the log decays within it:

    u_i = beta_i (v_i - exp(G_i) k_i S - sum over j < i of exp(G_i - G_j) (k_i . k_j) u_j)
    o_i = exp(G_i) q_i S + sum over j <= i of exp(G_i - G_j) (q_i . k_j) u_j
    next S = exp(G_15) S + sum over j of exp(G_15 - G_j) outer(k_j, u_j)

Pages lie at absolute positions, every tile has one shape, and token i reads no later token. So a
token cannot tell how much of its page was present, and has the same bits in any step.
"""

import triton
import triton.language as tl

from batchspec_kernels.pdl import pdl_wait
from batchspec_kernels.recurrent.state import locate

_RUNTIME = ["tables_ptr", "positions_ptr", "blocks", "matrix_at", "inputs_at", "gates_at"]
# Only the first thread asks, and only if the size is not 0.
_PREFETCH = tl.constexpr("""{
    .reg .pred asks;
    mov.u32 $0, %tid.x;
    setp.eq.u32 asks, $0, 0;
    setp.ne.and.u32 asks, $2, 0, asks;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def _load_inputs(qkv_ptr, memory_ptr, page, head, lane, blocks, inputs_at, S):
    """Returns [16, lanes] of a key or value head, from the ring and the batch, and else zeros."""
    position, token, cached, end, table_ptr = page
    row = inputs_at + head * S.RING + position % S.RING
    in_ring = locate(table_ptr, row, position < cached, blocks, S.PER_CELL, S.CELLS) * S.DIM
    in_batch = (token * (2 * S.KEY_HEADS + S.VALUE_HEADS) + S.KEY_HEADS + head) * S.DIM
    ptrs = tl.where(position < cached, memory_ptr + in_ring, qkv_ptr + in_batch)
    return tl.load(
        tl.multiple_of(ptrs, 16)[:, None] + lane[None, :], (position < end)[:, None], 0.0
    )


@triton.jit
def _load_queries(qkv_ptr, page, key_head, S):
    position, token, cached, end, _ = page
    at = (token * (2 * S.KEY_HEADS + S.VALUE_HEADS) + key_head) * S.DIM
    new = (position >= cached) & (position < end)
    return tl.load(qkv_ptr + at[:, None] + tl.arange(0, S.DIM)[None, :], new[:, None], 0.0)


@triton.jit
def _inverse(lower, PRECISION: tl.constexpr):
    """Returns the inverse of 1 + `lower`, by doubling the size of its inverted diagonal blocks."""
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        left = tl.dot(inverse, corner, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=_RUNTIME)
def _delta_solve(
    qkv_ptr,
    gates_ptr,
    squares_ptr,
    decays_ptr,
    segments_ptr,
    owners_ptr,
    counts_ptr,
    memory_ptr,
    floats_ptr,
    tables_ptr,
    blocks,
    inputs_at,
    gates_at,
    S,
    PDL: tl.constexpr,
):
    """Writes what does not depend on S: G and two 16 x 16 matrices, by page and value head."""
    pdl_wait(PDL)
    key_head, pages = tl.program_id(0), tl.load(counts_ptr + 1)
    for entry in tl.range(tl.program_id(1), pages, tl.num_programs(1), disable_licm=True):
        fields_ptr, i = segments_ptr + tl.load(owners_ptr + entry) * S.FIELDS, tl.arange(0, S.PAGE)
        table_ptr = tables_ptr + tl.load(fields_ptr) * S.RUN
        cached, end = tl.load(fields_ptr + 2), tl.load(fields_ptr + 4)
        position = tl.load(fields_ptr + 5) + (entry - tl.load(fields_ptr + 6)) * S.PAGE + i
        token = (tl.load(fields_ptr + 1) + position - cached).to(tl.int64)
        page = (position, token, cached, end, table_ptr)
        lane = tl.arange(0, S.DIM)
        k = _load_inputs(qkv_ptr, memory_ptr, page, key_head, lane, blocks, inputs_at, S)
        q = _load_queries(qkv_ptr, page, key_head, S)
        kk = tl.dot(k, tl.trans(k), input_precision="ieee")
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        for member in tl.static_range(S.GROUP):
            head = key_head * S.GROUP + member
            pair = gates_at + head * S.RING + position % S.RING
            at = locate(table_ptr, pair, position < cached, blocks, S.CELL_BYTES // 8, S.CELLS) * 2
            in_batch = gates_ptr + (token * S.VALUE_HEADS + head) * 2
            ptrs = tl.where(position < cached, floats_ptr + at, in_batch)
            g = tl.cumsum(tl.load(ptrs, position < end, 0.0), 0)
            beta = tl.load(ptrs + 1, position < end, 0.0)
            decay = tl.exp(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -1e30))
            lower = tl.where(i[:, None] > i[None, :], kk * decay * beta[:, None], 0.0)
            solved = _inverse(lower, "ieee" if k.dtype == tl.float32 else "tf32") * beta[None, :]
            own = (head + entry * S.VALUE_HEADS).to(tl.int64) * S.PAGE
            square_ptrs = squares_ptr + (2 * own + i[:, None]) * S.PAGE + i[None, :]
            tl.store(square_ptrs, solved)
            tl.store(square_ptrs + S.PAGE * S.PAGE, qk * decay)
            tl.store(decays_ptr + own + i, g)


@triton.jit
def _tile_ptr(floats_ptr, table_ptr, tile, blocks, S, COLUMNS: tl.constexpr):
    """Returns the address of one program's part of a matrix, which is contiguous."""
    SIZE: tl.constexpr = COLUMNS * S.DIM
    at = locate(table_ptr, tile, tile >= 0, blocks, S.CELL_BYTES // (4 * SIZE), S.CELLS) * SIZE
    return floats_ptr + at


@triton.jit
def _prefetch(ptr, size):
    """Asks for `size` bytes to be brought into the L2 cache, and does not wait. It needs Hopper."""
    tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [ptr, size], tl.int32, False, 1)


@triton.jit(do_not_specialize=_RUNTIME)
def _delta_scan(
    qkv_ptr,
    squares_ptr,
    decays_ptr,
    out_ptr,
    segments_ptr,
    counts_ptr,
    memory_ptr,
    floats_ptr,
    tables_ptr,
    positions_ptr,
    blocks,
    matrix_at,
    inputs_at,
    S,
    COLUMNS: tl.constexpr,  # of a value head, that one program takes
    WAVE: tl.constexpr,  # rows of the grid that run at a time, or 0 to prefetch nothing
    PDL: tl.constexpr,
):
    """Carries S through a segment's pages. All tiles here are transposed: values by tokens."""
    pdl_wait(PDL)
    head, tile = tl.program_id(0) // (S.DIM // COLUMNS), matrix_at // COLUMNS + tl.program_id(0)
    count = tl.load(counts_ptr)
    for nth in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        column = tl.program_id(0) % (S.DIM // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
        i, lane, key_head = tl.arange(0, S.PAGE), tl.arange(0, S.DIM), head // S.GROUP
        in_tile = tl.arange(0, COLUMNS)[:, None] * S.DIM + lane[None, :]
        # Prefill chunks take longest and come last in a batch, so the order is reversed.
        fields_ptr = segments_ptr + (count - 1 - nth) * S.FIELDS
        cached, end = tl.load(fields_ptr + 2), tl.load(fields_ptr + 4)
        end = tl.where(end > cached, end, 0)  # A request that has just ended has no tokens.
        req_index, first_token = tl.load(fields_ptr), tl.load(fields_ptr + 1) - cached
        begin = tl.load(fields_ptr + 5)
        first_entry = tl.load(fields_ptr + 6) - begin // S.PAGE
        stored_at = tl.load(fields_ptr + 3) // S.PAGE * S.PAGE
        snapshot_at = tl.load(positions_ptr + S.REQUESTS + req_index).to(tl.int32)
        snapshot_at = tl.where(snapshot_at > cached, snapshot_at, 0)
        table_ptr = tables_ptr + req_index * S.RUN
        own_ptr = _tile_ptr(floats_ptr, table_ptr, tile, blocks, S, COLUMNS)
        if WAVE > 0:
            # The memory would idle while a program computes. So it fetches the matrix of its next
            # segment, or else that of the program that will take its place.
            later = nth + tl.num_programs(1)
            later = tl.where(later < count, later, tl.program_id(1) + WAVE)
            later_index = tl.load(segments_ptr + (count - 1 - later) * S.FIELDS, later < count, 0)
            later_table_ptr = tables_ptr + later_index * S.RUN
            later_ptr = _tile_ptr(floats_ptr, later_table_ptr, tile, blocks, S, COLUMNS)
        matrix = tl.load(own_ptr + in_tile, begin > 0, 0.0)
        if WAVE > 0:
            _prefetch(later_ptr, tl.where(later < count, 4 * COLUMNS * S.DIM, 0))
        while begin < end:  # Each round runs up to the next position at which S is stored.
            stop = tl.where(begin < stored_at, stored_at, end)
            stop = tl.where(begin < snapshot_at, tl.minimum(stop, snapshot_at), stop)
            for start in tl.range(begin, stop, S.PAGE, disable_licm=True):
                position = start + i
                token = (first_token + position).to(tl.int64)
                page, value_head = (position, token, cached, end, table_ptr), S.KEY_HEADS + head
                k = _load_inputs(qkv_ptr, memory_ptr, page, key_head, lane, blocks, inputs_at, S)
                v = _load_inputs(
                    qkv_ptr, memory_ptr, page, value_head, column, blocks, inputs_at, S
                )
                q = _load_queries(qkv_ptr, page, key_head, S)
                own = ((first_entry + start // S.PAGE) * S.VALUE_HEADS + head).to(tl.int64) * S.PAGE
                square_ptrs = squares_ptr + (2 * own + i[:, None]) * S.PAGE + i[None, :]
                solved, qk = tl.load(square_ptrs), tl.load(square_ptrs + S.PAGE * S.PAGE)
                g, last = tl.load(decays_ptr + own + i), tl.load(decays_ptr + own + S.PAGE - 1)

                rounded, decay = matrix.to(k.dtype), tl.exp(g)[None, :]
                recalled = tl.dot(rounded, tl.trans(k), input_precision="ieee")
                out = decay * tl.dot(rounded, tl.trans(q), input_precision="ieee")
                missed = (tl.trans(v) - decay * recalled).to(k.dtype)
                u = tl.dot(missed, tl.trans(solved), input_precision="ieee")
                out = tl.dot(u.to(k.dtype), tl.trans(qk), out, input_precision="ieee")
                out_at = ((token * S.VALUE_HEADS + head) * S.DIM)[None, :] + column[:, None]
                tl.store(out_ptr + out_at, out, ((position >= cached) & (position < end))[None, :])
                written = (u * tl.exp(last - g)[None, :]).to(k.dtype)
                matrix = tl.dot(written, k, matrix * tl.exp(last), input_precision="ieee")
            # The first pass stores the request's own S, and the second its snapshot.
            for table in tl.range(
                (stop != stored_at).to(tl.int32),
                1 + (stop == snapshot_at).to(tl.int32),
                disable_licm=True,
            ):
                to_table_ptr = table_ptr + table * S.TABLES
                to_ptr = _tile_ptr(floats_ptr, to_table_ptr, tile, blocks, S, COLUMNS)
                tl.store(to_ptr + in_tile, matrix)
            begin = stop
