"""Finds out whether another kernel for a product is faster, and gives the same bits.

Timing can therefore change the speed and never a result.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from batchspec.device.graph_pool import GraphPool
from batchspec.models.weights import Linear

Product = Callable[[Tensor, Tensor], Tensor]  # of inputs and a weight
_REPLAYS = 3
_TIMED_WEIGHTS, _TIMED_BYTES = 8, 2**27  # twice a large L2 cache
_COMPARED_VALUES = 2**14


def compared_parts(x: Tensor, weight: Tensor, rows: int) -> list[slice]:
    """Runs of `rows` rows of `x` on which to compare two products.

    Two orders of summation round most results alike, so a weight with as few outputs as a router
    needs many runs.
    """
    count = min(len(x) // rows, -(-_COMPARED_VALUES // (rows * len(weight))))
    return [slice(len(x) - (i + 1) * rows, len(x) - i * rows) for i in range(count)]


def by_shape(layers: Sequence[Linear]) -> dict[torch.Size, list[Tensor]]:
    """Of each shape, enough weights to time."""
    groups: dict[torch.Size, list[Tensor]] = {}
    for layer in layers:
        group = groups.setdefault(layer.weight.shape, [])
        if len(group) < _TIMED_WEIGHTS and len(group) * layer.weight.nbytes < _TIMED_BYTES:
            group.append(layer.weight)
    return groups


class Tuner:
    def __init__(self, x: Tensor, weights: Sequence[Tensor], graph_pool: GraphPool) -> None:
        """`weights` have one shape. Several keep the card's cache from flattering a kernel."""
        self._x, self._weights, self._graph_pool = x, weights, graph_pool

    def seconds(self, product: Product, rows: int) -> float:
        x = self._x[:rows]
        product(x, self._weights[0])  # compiles it

        def work() -> None:
            for weight in self._weights:
                product(x, weight)

        graph = self._graph_pool.capture(work)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for mark in marks:  # the first replay keeps the card busy while the others are queued
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000

    def beats(self, other: Product, usual: Product, rows: int) -> bool:
        faster = self.seconds(other, rows) < self.seconds(usual, rows)
        return faster and self.agree(other, usual, rows)

    def agree(self, other: Product, usual: Product, rows: int) -> bool:
        x, weight = self._x, self._weights[0]
        parts = (x[part] for part in compared_parts(x, weight, rows))
        return all(torch.equal(other(part, weight), usual(part, weight)) for part in parts)
