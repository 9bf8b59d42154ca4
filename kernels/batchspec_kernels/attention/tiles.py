"""The tile shapes of the attention kernel. No choice of tile changes a bit of its results."""

from dataclasses import dataclass, replace

import torch
import triton

from batchspec_kernels.device import INTERPRETED, is_hopper

_WIDEST_WHOLE = 256  # The accumulator of a wider head does not fit one program.
# Gluon's interface changes often. Other versions of Triton get a slower tile with the same bits.
_GLUON_VERSIONS = ("3.6.", "3.7.", "3.8.")


@dataclass(frozen=True)
class TileConfig:
    rows: int  # (token, query head) pairs of one KV head
    warps: int
    stages: int
    resident: int  # programs that run on one SM at a time
    max_registers: int | None = None
    # The sums of finished KV splits wait in global memory, where two accumulators would spill.
    past_in_memory: bool = False
    slices: int = 1  # This many programs share the dimensions of a head's values.
    unmasked_loop: bool = False  # The keys that all queries see get a loop of their own.
    dynamic_schedule: bool = False  # Programs claim their tasks from an atomic counter.
    specialized: bool = False  # The kernel in hopper/ runs it, unless the call has `kv_lens`.


PLAIN_TILE = TileConfig(64, 4, 3, 2)  # The pass over a shared prefix always uses this tall tile.
_SHORT_TILE = TileConfig(16, 4, 3, 3, max_registers=168)
SPECIALIZED_TILE = TileConfig(128, 8, 3, 1, specialized=True)


def supports_head(head_dim: int) -> bool:
    return head_dim == 2 * _WIDEST_WHOLE or (head_dim % 2 == 0 and head_dim <= _WIDEST_WHOLE)


def max_group(head_dim: int) -> int:
    """Every tall tile has a row for each of this many query heads of one KV head."""
    return 64 if head_dim <= _WIDEST_WHOLE else 16


def key_block(head_dim: int) -> int:
    """Returns the keys that are reduced at once. Unlike a tile's shape, it defines the bits."""
    return 64 if head_dim <= _WIDEST_WHOLE else 32


def shares_prefixes(head_dim: int, dtype: torch.dtype) -> bool:
    """A tile can resume from a shared prefix's sums only if both accumulators fit its registers."""
    return head_dim * dtype.itemsize <= 256


def has_hopper_tiles(device: torch.device) -> bool:
    """Triton's interpreter takes Hopper's tiles too, so that tests on a CPU cover them."""
    return device.type != "cuda" or is_hopper(device)


def has_specialized_tile(device: torch.device) -> bool:
    compiled = is_hopper(device) and not INTERPRETED
    return compiled and triton.__version__.startswith(_GLUON_VERSIONS)


def tile_configs(
    head_dim: int, dtype: torch.dtype, device: torch.device, window: int = 0, fp8: bool = False
) -> tuple[TileConfig, TileConfig | None]:
    """Returns the tall tile, and the short one that reads KV faster for a few tokens.

    Hopper is the only GPU on which short tiles are known to give the bits of tall ones.
    """
    hopper, wide = has_hopper_tiles(device), head_dim > 128
    if head_dim > _WIDEST_WHOLE:
        if hopper and dtype.itemsize == 2:
            short = None if fp8 else TileConfig(16, 8, 3, 1, dynamic_schedule=True)
            return TileConfig(64, 8, 3, 1, past_in_memory=True, slices=2), short
        return TileConfig(64 // dtype.itemsize, 8, 1, 1, slices=2), None
    if hopper and (head_dim, dtype.itemsize, window) == (128, 2, 0):
        general = replace(PLAIN_TILE, dynamic_schedule=True)
        tall = SPECIALIZED_TILE if has_specialized_tile(device) else general
        if fp8:
            short = TileConfig(16, 4, 3, 4, max_registers=128, dynamic_schedule=True)
        else:
            short = replace(_SHORT_TILE, unmasked_loop=True, dynamic_schedule=True)
    elif head_dim * dtype.itemsize <= 256:
        tall, short = PLAIN_TILE, _SHORT_TILE
    elif hopper and dtype.itemsize == 2:
        tall, short = TileConfig(128, 8, 2, 1, past_in_memory=True), TileConfig(16, 8, 3, 1)
        if not (window or fp8):
            tall, short = (replace(tile, dynamic_schedule=True) for tile in (tall, short))
    else:  # Shared memory has no room for a second block of keys.
        tall, short = TileConfig(64, 4, 1, 2, past_in_memory=wide), TileConfig(16, 4, 1, 3)
    return tall, short if hopper else None
