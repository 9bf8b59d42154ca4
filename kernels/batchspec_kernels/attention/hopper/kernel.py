"""One program on each SM: a producer warpgroup loads KV, and two consumers attend to it.

The consumers share each block of KV, which halves the traffic from L2, and do not wait for each
other, so one's softmax runs beside the other's matmuls. Programs claim tasks from a counter.
The results have the bits of paged.py's kernel. Triton's interpreter cannot run Gluon.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from batchspec_kernels.attention.hopper.consumer import consume
from batchspec_kernels.attention.hopper.layouts import ROWS
from batchspec_kernels.attention.hopper.pipeline import Shapes, Work, make_ring
from batchspec_kernels.attention.hopper.producer import produce
from batchspec_kernels.attention.hopper.rows import Tensors
from batchspec_kernels.pdl import pdl_begin_pair

_REGISTERS = 168  # Each thread starts with this many, and the warpgroups then redistribute them.
_CONSUMER_REGISTERS = gl.constexpr(216)  # The producer gets what the two leave.


@gluon.jit(do_not_specialize=["entries_ptr", "counts_ptr", "table_ptr", "table_stride"])
def _specialized_attention(
    q_ptr,
    keys_ptr,
    values_ptr,
    out_ptr,
    entries_ptr,
    counts_ptr,
    partials_ptr,
    ancestors_ptr,
    sinks_ptr,
    table_ptr,
    table_stride,
    scale,
    resume_at_ptr,
    prefix_sums_ptr,
    S,
    PDL: gl.constexpr,
):
    DTYPE: gl.constexpr = gl.float16 if S.PACK == 2 else q_ptr.dtype.element_ty
    BLOCKS: gl.constexpr = [S.STAGES, S.KEYS, S.DIM]
    keys = gl.allocate_shared_memory(DTYPE, BLOCKS, gl.NVMMASharedLayout(128, 16))
    values = gl.allocate_shared_memory(DTYPE, BLOCKS, gl.NVMMASharedLayout(128, 16))
    tasks = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    # With cp.async, each of the producer's threads arrives when its own copies have.
    ring = make_ring(S.STAGES, 1 if S.PACK == 2 else 128, 2)
    smem = (keys, values, ring, tasks, make_ring(2, 1, 2))
    pdl_begin_pair(0, PDL)
    work = Work(entries_ptr, resume_at_ptr, gl.load(counts_ptr) * S.KV_HEADS)
    tensors = Tensors(q_ptr, out_ptr, partials_ptr, ancestors_ptr, sinks_ptr, prefix_sums_ptr)
    cache = (keys_ptr, values_ptr, table_ptr, table_stride)
    gl.warp_specialize(
        [
            (produce, (work, counts_ptr + 1, cache, smem, S)),
            (consume, (work, tensors, scale, smem, gl.constexpr(0), S)),
            (consume, (work, tensors, scale, smem, ROWS, S)),
        ],
        [4, 4],
        [_CONSUMER_REGISTERS, _CONSUMER_REGISTERS],
    )


def launch(programs: int, *arguments: Any, **constants: Any) -> None:
    """Takes the kernel's arguments up to `S`, then the constants of paged.py's kernel."""
    # An FP8 cache leaves room for only three stages, beside its staging buffers. A consumer holds
    # three blocks at once, so fewer would deadlock.
    constants["STAGES"] = 3 if constants["PACK"] == 2 else 5
    del constants["DIM_BLOCK"]
    shapes = Shapes(*(gl.constexpr(constants.pop(name)) for name in Shapes._fields))
    _specialized_attention[(programs,)](*arguments, shapes, maxnreg=_REGISTERS, **constants)
