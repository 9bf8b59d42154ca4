"""The paged KV layout that the kernels share.

One layer's cache is [2, pages, kv_heads, PAGE_SIZE, head_dim]: keys, then values. A request's
i-th cached token lives in slot `page_table[row, i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE`.
"""

from torch import Tensor

PAGE_SIZE = 16


def slots_of(page_table: Tensor, req_indices: Tensor, indices: Tensor) -> Tensor:
    """The slots of the `indices`-th tokens of `req_indices`. The two broadcast."""
    return page_table[req_indices, indices // PAGE_SIZE].long() * PAGE_SIZE + indices % PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
