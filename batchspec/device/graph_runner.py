"""Runs the stages of a step, as CUDA graphs or directly, and times them."""

import time
from collections.abc import Callable, Hashable

import torch

from batchspec.device.graph_pool import GraphPool

Announce = Callable[[str, str, tuple[object, ...]], None]  # a method, a stage, and its shapes


class GraphRunner:
    """A stage is a method whose arguments are shapes. It leaves its results at fixed addresses,
    outside the graphs' shared memory pool, so graphs can be replayed in any order.
    """

    def __init__(
        self, device: torch.device, graphs: bool, announce: Announce | None = None
    ) -> None:
        """`announce` hears of each use before it happens, so that other ranks can do the same."""
        self._announce = announce or (lambda method, stage, shapes: None)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] | None = {} if graphs else None
        if graphs:
            self._graph_pool = GraphPool(device)

    def run(self, stage: Callable[..., None], *shapes: Hashable) -> None:
        if self._graphs is None:
            self.call(stage, *shapes)
            return
        self._announce("run", stage.__name__, shapes)
        self._capture(stage, *shapes)
        self._graphs[stage.__name__, shapes].replay()

    def call(self, stage: Callable[..., None], *shapes: object) -> None:
        """Runs a stage without a graph."""
        self._announce("call", stage.__name__, shapes)
        stage(*shapes)

    def prepare(self, stage: Callable[..., None], *shapes: Hashable) -> None:
        self._announce("prepare", stage.__name__, shapes)
        self._capture(stage, *shapes)

    def _capture(self, stage: Callable[..., None], *shapes: Hashable) -> None:
        if self._graphs is not None and (key := (stage.__name__, shapes)) not in self._graphs:
            self._graphs[key] = self._graph_pool.capture(lambda: stage(*shapes))


class Event:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def since(self, earlier: "Event") -> float:
        """Seconds. Waits until the device has reached this moment."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1000
