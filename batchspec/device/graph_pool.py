"""Records GPU work as a CUDA graph."""

import gc
from collections.abc import Callable

import torch


class GraphPool:
    """Its graphs share one memory pool, so what they allocate is valid only during a replay."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot outlive its graphs

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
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
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._graphs.append(graph)
        return graph
