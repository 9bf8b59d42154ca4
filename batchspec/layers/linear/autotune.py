"""Finds out whether another kernel for a matmul is faster, and whether it gives the same bits.

Only kernels that agree bit for bit compete, so timing can change the speed and never a result.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from batchspec.device.graph_pool import GraphPool

Matmul = Callable[[Tensor, Tensor], Tensor]  # of inputs and a weight
_REPLAYS = 3
_TIMED_WEIGHTS, _TIMED_BYTES = 8, 2**27  # twice a large L2 cache
_COMPARED_VALUES = 2**14


def compared_parts(x: Tensor, weight: Tensor, rows: int) -> list[slice]:
    """Returns runs of `rows` rows of `x` on which to compare two matmuls.

    Two orders of summation round most results alike, so a weight with as few outputs as a router
    needs many runs.
    """
    count = min(len(x) // rows, -(-_COMPARED_VALUES // (rows * len(weight))))
    return [slice(len(x) - (i + 1) * rows, len(x) - i * rows) for i in range(count)]


def probe_inputs(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the same random inputs in every job, so that every job makes the same choice."""
    x = torch.empty(rows, size, dtype=dtype, device=device)
    return x.normal_(generator=torch.Generator(device).manual_seed(0))


def cancelling_probe(x: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """Returns inputs like `x` and a weight whose exact product is zero.

    A result is then only the rounding error of its sum, so another order of summation changes many
    of them. With ordinary values and short sums, it may change under one result in 10,000.
    """
    half = x.shape[1] // 2
    x, weight = x.clone(), probe_inputs(outputs, x.shape[1], x.dtype, x.device)
    x[:, half : 2 * half], weight[:, half : 2 * half] = -x[:, :half], weight[:, :half]
    x[:, 2 * half :] = 0
    return x, weight


class Tuner:
    def __init__(self, x: Tensor, weights: Sequence[Tensor], graph_pool: GraphPool) -> None:
        """`weights` have one shape. Timing several keeps the L2 cache from flattering a kernel."""
        enough = min(_TIMED_WEIGHTS, -(-_TIMED_BYTES // weights[0].nbytes))
        self._x, self._weights, self._graph_pool = x, weights[:enough], graph_pool

    def seconds(self, matmul: Matmul, rows: int) -> float:
        x = self._x[:rows]
        matmul(x, self._weights[0])  # This compiles it.

        def work() -> None:
            for weight in self._weights:
                matmul(x, weight)

        graph = self._graph_pool.capture(work)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for mark in marks:  # The first replay keeps the GPU busy while the others are queued.
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000

    def beats(self, other: Matmul, usual: Matmul, rows: int) -> bool:
        faster = self.seconds(other, rows) < self.seconds(usual, rows)
        return faster and self.agree(other, usual, rows)

    def agree(self, other: Matmul, usual: Matmul, rows: int) -> bool:
        x, weight = self._x, self._weights[0]
        parts = (x[part] for part in compared_parts(x, weight, rows))
        return all(torch.equal(other(part, weight), usual(part, weight)) for part in parts)
