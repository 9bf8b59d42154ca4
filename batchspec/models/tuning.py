"""Finds out whether another kernel for a product is faster, and gives the same bits.

Timing can therefore change the speed and never a result.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from batchspec.capture import Recorder

Product = Callable[[Tensor, Tensor], Tensor]  # of inputs and a weight
_REPLAYS = 3


class Tuner:
    def __init__(self, x: Tensor, weights: Sequence[Tensor], recorder: Recorder) -> None:
        """`weights` have one shape. Several keep the card's cache from flattering a kernel."""
        self._x, self._weights, self._recorder = x, weights, recorder

    def seconds(self, product: Product, rows: int) -> float:
        x = self._x[:rows]
        product(x, self._weights[0])  # compiles it

        def work() -> None:
            for weight in self._weights:
                product(x, weight)

        graph = self._recorder.capture(work)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for mark in marks:  # the first replay keeps the card busy while the others are queued
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000

    def beats(self, other: Product, usual: Product, rows: int) -> bool:
        x, weight = self._x[:rows], self._weights[0]
        faster = self.seconds(other, rows) < self.seconds(usual, rows)
        return faster and torch.equal(other(x, weight), usual(x, weight))
