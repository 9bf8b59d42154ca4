"""Picks the fastest of some kernels for one product, among those that give the same bits.

Timing can therefore change the speed and never a result.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batchspec.capture import Recorder

Product = Callable[[Tensor, Tensor], Tensor]  # of inputs and a weight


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
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # warms it up, and keeps the card busy while the rest is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def fastest(self, usual: Product, others: Sequence[Product], rows: int) -> Product:
        x, weight = self._x[:rows], self._weights[0]
        products = sorted([usual, *others], key=lambda product: self.seconds(product, rows))
        expected = usual(x, weight)
        return next(p for p in products if p is usual or torch.equal(p(x, weight), expected))
