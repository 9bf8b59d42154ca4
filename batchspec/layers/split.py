"""Tensor parallelism: how a layer's work is divided among ranks.

Each rank holds some of the output columns of every matmul, and reads whole rows. Ranks only gather
and never add, so every value is one unbroken sum on one device, and their count changes no bit.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError

_ALIGNMENT = 8  # The kernels move rows in vectors of this many values.


class Indivisible(BatchspecError):
    """The model cannot be divided among this many ranks."""


@dataclass(frozen=True)
class Rows:
    """The rows that one rank keeps of a checkpoint's tensor, which are outputs of its layer."""

    total: int
    runs: tuple[range, ...]

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __add__(self, other: "Rows") -> "Rows":
        """The rows of a tensor that stacks this one on the other."""
        later = (range(self.total + run.start, self.total + run.stop) for run in other.runs)
        return Rows(self.total + other.total, (*self.runs, *later))

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """One element may pack several rows. A mapped file is read only where it is kept."""
        packed = self.total // tensor.shape[axis]
        parts = [tensor.narrow(axis, run.start // packed, len(run) // packed) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


class Split:
    """One rank's place among `size`. This class has no peers, and a subclass adds the transport."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def heads(self, count: int, width: int, name: str, repeat: bool = False) -> Rows:
        """Returns this rank's heads. With `repeat`, several ranks may hold the same one."""
        if count % self.size and not (repeat and self.size % count == 0):
            raise Indivisible(f"its {count} {name}")
        first, own = self.rank * count // self.size, max(1, count // self.size)
        return Rows(count * width, (range(first * width, (first + own) * width),))

    def columns(self, total: int) -> Rows:
        if self.size > 1 and total % (self.size * _ALIGNMENT):
            raise Indivisible(f"a width of {total}")
        return self.heads(total, 1, "columns")

    def gather(self, x: Tensor, parts: int = 1) -> Tensor:
        """Joins the ranks' columns of `x` [rows, columns], which may hold several parts in turn."""
        if self.size == 1:
            return x
        stacked = self.all_gather(x.contiguous()).view(self.size, len(x), parts, -1)
        return stacked.permute(1, 2, 0, 3).flatten(1)

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, as [size, *x.shape]."""
        assert self.size == 1, "an outline cannot run"
        return x[None]

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites `x` with rank 0's, and returns it."""
        assert self.size == 1, "an outline cannot run"
        return x


WHOLE = Split()
