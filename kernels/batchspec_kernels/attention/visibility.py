"""The mask of a block of keys that some queries of a tile do not see."""

import triton
import triton.language as tl


@triton.jit
def visible(key, index, drafts_at, ancestors):
    """A query sees the keys up to its own, and of the drafts only its ancestors and itself.

    `key` is [keys], and `index` and `ancestors` are [rows, 1]. Keys and queries are KV indices.
    """
    draft = key - drafts_at
    bit = tl.cast(1, tl.int64) << tl.minimum(tl.maximum(draft, 0), 62)
    related = (draft < 0)[None, :] | ((ancestors & bit[None, :]) != 0)
    return (key[None, :] <= index) & related
