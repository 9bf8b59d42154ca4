"""Runs the stages of a step, as CUDA graphs or directly, and times them."""

import gc
import time
from collections.abc import Callable, Hashable

import torch


class Stages:
    """A stage is a method whose arguments are shapes. It leaves its results at fixed addresses,
    outside the graphs' shared memory pool, so graphs can be replayed in any order.
    """

    def __init__(self, device: torch.device, graphs: bool) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] | None = {} if graphs else None
        if graphs:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    def run(self, stage: Callable[..., None], *shapes: int) -> None:
        if self._graphs is None:
            stage(*shapes)
            return
        self.prepare(stage, *shapes)
        self._graphs[stage.__name__, shapes].replay()

    def prepare(self, stage: Callable[..., None], *shapes: int) -> None:
        if self._graphs is not None and (key := (stage.__name__, shapes)) not in self._graphs:
            self._graphs[key] = self._capture(stage, shapes)

    def _capture(self, stage: Callable[..., None], shapes: tuple[int, ...]) -> torch.cuda.CUDAGraph:
        # Capturing runs nothing, so it is safe between steps. `torch.cuda.graph` is avoided
        # because it waits for the device and empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # collecting an old engine's graphs now would invalidate the capture
        try:
            with torch.cuda.stream(self._stream):
                torch.cuda.current_blas_handle()  # one per thread, and not creatable in a capture
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    stage(*shapes)
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph


class Moment:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def since(self, earlier: "Moment") -> float:
        """Seconds. Waits until the device has reached this moment."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000
