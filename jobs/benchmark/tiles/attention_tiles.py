"""Times one attention layer on a GPU, with the default tiles and with other candidates.

    python jobs/benchmark/tiles/attention_tiles.py 8 4 256 --window 1024 --tile '[128, 8, 2, 1]'

The first three arguments are the query heads, the KV heads and the head size. A tile is the fields
of `TileConfig` as JSON. One of up to 32 rows is timed on decoding, a taller one on prefill, and
both on ragged verification. Each line also tells whether the tile gives the bits of the default.
"""

import argparse
import json
import multiprocessing
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from batchspec_kernels import TRITON
from batchspec_kernels.attention import plan
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV, pages_for
from batchspec_kernels.attention.tiles import TileConfig, tile_configs

Requests = list[tuple[int, int]]  # cached tokens and new ones
_RANDOM = random.Random(0)
_DRAW = _RANDOM.randint
_DECODING = {
    "256 ragged": [(_DRAW(100, 2000), 1) for _ in range(256)],
    "256 ragged, 4 tokens": [(_DRAW(100, 2000), 4) for _ in range(256)],
    "24 of 16k": [(16000, 1)] * 24,
}
_LONG = sorted(
    (min(32000, 200 + int(_RANDOM.expovariate(1 / 9000))) for _ in range(96)), reverse=True
)
_VERIFYING = {f"96 long, {n} tokens": [(cached, n) for cached in _LONG] for n in (1, 4, 5, 8)}
# Each case has its requests, the size of a group, and the length of a group's prefix.
_SHARING = {
    "judge": ([(2300, 1)] * 1024, 1024, 1984),
    "samples": ([(4200, 1)] * 384, 16, 4096),
    "samples, 4 tokens": ([(4200, 4)] * 384, 16, 4096),
}
_PREFILL = {"4 of 512": [(0, 512)] * 4, "after 2k": [(2048, 2048)], "after 14k": [(14000, 2048)]}


def default_tiles(args: argparse.Namespace) -> tuple[TileConfig, TileConfig | None]:
    device = torch.device("cuda", 0)
    return tile_configs(args.head_dim, torch.bfloat16, device, args.window, args.fp8)


def layer(
    args: argparse.Namespace,
    tile: TileConfig | None,
    requests: Requests,
    group: int = 1,
    prefix: int = 0,
    once: bool = False,
) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    pages = [pages_for(sum(request)) for request in requests]
    own_pages = torch.randperm(sum(pages), dtype=torch.int32).split(pages)
    data = torch.randn(2, sum(pages), args.kv_heads, PAGE_SIZE, args.head_dim, dtype=torch.bfloat16)
    table = torch.nn.utils.rnn.pad_sequence(list(own_pages), batch_first=True)
    leaders = torch.arange(len(requests)) // group * group
    table[:, : prefix // PAGE_SIZE] = table[leaders, : prefix // PAGE_SIZE]
    cache = PagedKV(data.to(torch.float8_e4m3fn) if args.fp8 else data, table)
    cached, new = torch.tensor(requests).T.contiguous()
    q = torch.randn(int(new.sum()), args.heads, args.head_dim, dtype=torch.bfloat16)
    indices, no_trees = torch.arange(len(new)), new.new_zeros(len(q))
    shared = (
        torch.stack([torch.full_like(new, prefix), (leaders == indices) * group]) if once else None
    )
    metadata = AttentionMetadata(
        indices, new.cumsum(0) - new, new, cached, new, no_trees, len(q) == len(new), shared
    )
    tall, short = default_tiles(args)
    tiles = (tall, tile) if tile and tile.rows <= 32 else (tile or tall, short)
    with patch.object(plan, "tile_configs", return_value=tiles):
        work = TRITON.plan_attention(metadata, q, cache, args.window)
    return partial(TRITON.paged_attention, q, cache, metadata, work)


def compile_tile(args: argparse.Namespace, tile: TileConfig) -> str | None:
    """Fills Triton's cache on disk. Returns the cause if the tile cannot run."""
    try:
        with torch.device("cuda"):
            layer(args, tile, [(0, 1), (0, 200)])()
    except Exception as error:  # A tile that is too large fails in several ways.
        return str(error)[:100]
    return None


def rate(args: argparse.Namespace, requests: Requests, work: Callable[[], Tensor]) -> float:
    """Returns TB/s of KV for decoding, and TFLOP/s of visible keys for prefill."""
    seconds, window = do_bench_cudagraph(work, rep=30, return_mode="median") / 1e3, args.window

    def seen(length: int) -> int:
        return min(length, window or length)

    if requests[0][1] <= 32:
        values = 2 * args.kv_heads * args.head_dim * sum(seen(sum(r)) for r in requests)
        return round(values * (1 if args.fp8 else 2) / seconds / 1e12, 2)
    pairs = sum(seen(cached + i + 1) for cached, new in requests for i in range(new))
    return round(4 * args.heads * args.head_dim * pairs / seconds / 1e12)


def takes(args: argparse.Namespace, tile: TileConfig, tokens: int) -> bool:
    """Tells whether a request with this many tokens runs in this tile, and not in the other one."""
    rows = tokens * args.heads // args.kv_heads
    return rows <= tile.rows if tile.rows <= 32 else rows > 16


def dealing(args: argparse.Namespace) -> None:
    """Times the default tiles on ragged verification, and on groups with and without sharing."""
    for shares in args.shares:
        with patch.object(plan, "_SHARES", shares):
            rates = {name: rate(args, r, layer(args, None, r)) for name, r in _VERIFYING.items()}
        print(json.dumps({"shares": shares} | rates), flush=True)
    for name, case in _SHARING.items():
        alone, once = (layer(args, None, *case, once) for once in (False, True))
        times = [round(do_bench_cudagraph(work, rep=30), 3) for work in (alone, once)]
        print(json.dumps({"case": name, "ms": times, "same bits": torch.equal(alone(), once())}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for size in ("heads", "kv_heads", "head_dim"):
        parser.add_argument(size, type=int)
    parser.add_argument("--window", type=int, default=0)
    parser.add_argument("--fp8", action="store_true", help="the KV cache is in FP8")
    parser.add_argument("--tile", type=json.loads, action="append", default=[])
    parser.add_argument("--shares", type=int, nargs="+", help="times dealing, for these `_SHARES`")
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    tiles = [*filter(None, default_tiles(args)), *(TileConfig(*fields) for fields in args.tile)]
    if args.compile_only:
        with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(compile_tile, args), tiles))
        return
    torch.set_default_device("cuda")
    if args.shares:
        dealing(args)
        return
    for tile in tiles:
        result: dict[str, object] = {"tile": list(vars(tile).values())}
        if failure := compile_tile(args, tile):
            print(json.dumps(result | {"failure": failure}), flush=True)
            continue
        same = True
        verifying = {name: r for name, r in _VERIFYING.items() if takes(args, tile, r[0][1])}
        for name, requests in ((_DECODING if tile.rows <= 32 else _PREFILL) | verifying).items():
            work = layer(args, tile, requests)
            same &= torch.equal(work(), layer(args, None, requests)())
            result[name] = rate(args, requests, work)
        print(json.dumps(result | {"same bits": same}), flush=True)


if __name__ == "__main__":
    main()
