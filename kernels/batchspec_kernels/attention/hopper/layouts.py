"""How a consumer's tiles lie in its threads' registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)  # One consumer takes this many rows of a tile.
# In this layout a warp's access covers whole cache lines. In a matmul's layout it would touch parts
# of eight, which is slower, so queries and results pass through shared memory.
COALESCED = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.constexpr_function
def mma_layout(columns):
    """Returns the layout of a matmul's result. Those of all widths give a thread the same rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def rows_of(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def columns_of(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def by_row(x, COLUMNS: gl.constexpr):
    """Lets a value for each row broadcast over a matmul's result that has these columns."""
    return gl.convert_layout(x, gl.SliceLayout(1, mma_layout(COLUMNS)), assert_trivial=True)


@gluon.jit
def operand(x, COLUMNS: gl.constexpr):
    """Makes `x` the left operand of a matmul whose result has these columns."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, mma_layout(COLUMNS), 2), assert_trivial=True)
