"""The paged KV layout that the kernels share."""

from dataclasses import dataclass

from torch import Tensor

PAGE_SIZE = 16


@dataclass(frozen=True)
class PagedKV:
    """One attention layer's view of the KV cache.

    The token with KV index i lies at offset `i % PAGE_SIZE` of page
    `page_table[req_index, i // PAGE_SIZE]`. A slot that no query may see can hold any bytes.
    """

    data: Tensor  # [2, pages, kv_heads, PAGE_SIZE, head_dim]: keys, values. Pages may be strided.
    page_table: Tensor  # [max_requests, pages a request] int32

    def locate(self, req_indices: Tensor, kv_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens' pages and their offsets in them. The two arguments broadcast."""
        return self.page_table[req_indices, kv_indices // PAGE_SIZE].long(), kv_indices % PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
