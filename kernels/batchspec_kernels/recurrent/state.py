"""Where a request's recurrent state lies in the cache.

The state matrix is defined only at page boundaries, and is stored only once all tokens before a
boundary are committed. The inputs of the tokens since then wait in rings, indexed by position.
So a rejected draft needs no undoing: the next step overwrites its row of the rings.

A request's states of all layers form one run of bytes. That run is cut into cells, which lie in
whatever blocks of the cache the request's table names.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.attention.paging import PAGE_SIZE

MAX_TILE_COLUMNS = 64  # of a value head's matrix, that one program holds
Part = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class RecurrentSpec:
    """The state of one Gated DeltaNet layer, which has one size whatever a request's length."""

    key_heads: int
    value_heads: int
    head_dim: int  # of keys and of values
    conv_size: int
    dtype: torch.dtype
    max_drafts: int = 0  # The rings have room for this many tokens that are not yet committed.

    @property
    def ring(self) -> int:
        return PAGE_SIZE + self.max_drafts

    @property
    def conv_ring(self) -> int:
        return self.conv_size - 1 + self.max_drafts

    @property
    def parts(self) -> dict[str, Part]:
        """The shapes and dtypes of the state's parts, in the order in which they lie."""
        keys, values, dim = self.key_heads, self.value_heads, self.head_dim
        return {
            "matrix": ((values, dim, dim), torch.float32),  # values by keys
            "conv": ((2 * keys + values, self.conv_ring, dim), self.dtype),  # q, k, v as projected
            "inputs": ((keys + values, self.ring, dim), self.dtype),  # k, v after the convolution
            "gates": ((values, self.ring, 2), torch.float32),  # the log decay, and beta
        }

    @property
    def alignment(self) -> int:
        """Cells and layers are multiples of these bytes, so no tile or row lies in two cells."""
        return 4 * self.head_dim * min(self.head_dim, MAX_TILE_COLUMNS)

    def offsets(self) -> dict[str, int]:
        """Returns each part's first byte, and under "end" the state's size."""
        offsets, at = {}, 0
        for name, (shape, dtype) in self.parts.items():
            offsets[name] = at
            at += torch.Size(shape).numel() * dtype.itemsize
        return offsets | {"end": at + -at % self.alignment}


@dataclass(frozen=True)
class RecurrentState:
    """One layer's view of the cache. A request at position 0 reads nothing from it."""

    spec: RecurrentSpec
    memory: Tensor  # [cells in a block, blocks, bytes in a cell] uint8
    offset: int  # the layer's first byte in a request's run
    # [2, max_requests, blocks in a run] int32 has the blocks of each request's own run, then those
    # of the snapshot that it writes.
    tables: Tensor
    # [2, max_requests] has the position that each request's matrix has reached, then the position
    # at which it writes a snapshot. Both are multiples of PAGE_SIZE.
    positions: Tensor

    def read(self, req_index: int) -> dict[str, Tensor]:
        """Returns a copy of each part of a request's state."""
        offsets = self.spec.offsets()
        own = self.memory[self._cells(0, req_index)].flatten()[self._skipped :]
        return {
            name: own[offsets[name] :].view(dtype)[: torch.Size(shape).numel()].view(shape)
            for name, (shape, dtype) in self.spec.parts.items()
        }

    def write(self, req_index: int, parts: dict[str, Tensor], snapshot: bool = False) -> None:
        cells, offsets = self._cells(int(snapshot), req_index), self.spec.offsets()
        content = self.memory[cells]
        for name, part in parts.items():
            data = part.contiguous().view(torch.uint8).flatten()
            content.flatten()[self._skipped + offsets[name] :][: len(data)] = data
        self.memory[cells] = content

    @property
    def _skipped(self) -> int:
        return self.offset % self.memory.shape[2]

    def _cells(self, table: int, req_index: int) -> tuple[Tensor, Tensor]:
        per_block, _, size = self.memory.shape
        end = -(-(self.offset + self.spec.offsets()["end"]) // size)
        cell = torch.arange(self.offset // size, end, device=self.memory.device)
        return cell % per_block, self.tables[table, req_index, cell // per_block].long()


@triton.jit
def locate(table_ptr, row, mask, blocks, PER_CELL: tl.constexpr, CELLS: tl.constexpr):
    """Translates a row of a request's run to a row of the cache. A cell has PER_CELL rows."""
    cell = row // PER_CELL
    block = tl.load(table_ptr + cell // CELLS, mask, 0)
    return (cell % CELLS * blocks + block).to(tl.int64) * PER_CELL + row % PER_CELL
