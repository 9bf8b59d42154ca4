"""What a layer declares about the state that it needs between steps."""

from dataclasses import dataclass

import torch

from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from batchspec_kernels.recurrent.state import RecurrentSpec, RecurrentState


@dataclass(frozen=True)
class KVSpec:
    """The keys and values of one attention layer, in pages."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int = 0  # Only this many of a request's newest tokens are read. 0 means all of them.

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """The shape of one page's keys, and of its values."""
        return (self.kv_heads, PAGE_SIZE, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * PAGE_SIZE * self.head_dim * self.dtype.itemsize


# A layer declares one of the first kind, and the cache hands it the matching one of the second.
StateSpec = KVSpec | RecurrentSpec
StateView = PagedKV | RecurrentState
