"""Times the 4-bit matmuls of one layer on a GPU, with many tiles, beside cuBLAS in bf16.

    python jobs/benchmark/tiles/w4a16_tiles.py qwen3-8b --rows 32 1024 --splits 1 2 4 --sweep
    python jobs/benchmark/tiles/w4a16_tiles.py gpt-oss-20b --tile '[32, 128, 128, 4, 4]'

A tile is the fields of `Tile` as JSON. The tiles in use are always timed, and `--sweep` adds a grid
of others. Each line lists the fastest, in microseconds. A tile in use has a `*`, and one that does
not give the reference tile's bits has a `!` and is always listed.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from batchspec_kernels import REFERENCE, TRITON, Kernels
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.moe import Routes
from batchspec_kernels.gemm.packed import Packed, pack_scales, widened
from batchspec_kernels.gemm.w4a16 import REFERENCE_TILE, TILES, Tile, splits_for
from batchspec_kernels.gemm.w4a16_moe import EXPERT_TILES

_DEVICE = "cuda"
_COLD_BYTES = 2**27  # A timing reads weights of twice a large L2 cache.
_LISTED, _COMPILERS = 5, 14


@dataclass(frozen=True)
class Matmul:
    outputs: int
    inputs: int
    activation: Activation | None = None
    experts: int = 0
    top_k: int = 1
    kind: str = "symmetric"
    group: int = 128
    splits: int = 1


def _experts(hidden: int, size: int, activation: Activation, *others: object) -> list[Matmul]:
    return [Matmul(2 * size, hidden, activation, *others), Matmul(hidden, size, None, *others)]


_LAYERS = {
    "qwen3-8b": [
        *(Matmul(6144, 4096), Matmul(4096, 4096)),
        *(Matmul(24576, 4096, "silu"), Matmul(4096, 12288)),
    ],
    "qwen3-30b-a3b": _experts(2048, 768, "silu", 128, 8),
    "gpt-oss-20b": _experts(2880, 2880, "clamped_swiglu", 32, 4, "mxfp4", 32),
    "gpt-oss-120b": _experts(2880, 2880, "clamped_swiglu", 128, 4, "mxfp4", 32),
}


def swept(dense: bool) -> Iterator[Tile]:
    for rows, (columns, warps), depth, stages, tma in product(
        (16, 32, 64, 128, 256)[dense:],
        [(64, 4), (128, 4), (128, 8), (256, 8)],
        (64, 128, 256),
        (3, 4, 6),
        (False, True)[: 1 + dense],
    ):
        if 16 <= rows * columns // (32 * warps) <= 128 and 2048 <= rows * depth <= 16384:
            yield from (
                Tile(rows, columns, depth, warps, stages, split_k, tma)
                for split_k in {dense and rows <= 128, dense and rows < 128}
            )


def random_weight(matmul: Matmul) -> Packed:
    outputs = matmul.outputs * max(1, matmul.experts)
    codes = torch.randint(256, (outputs // 16, 8 * matmul.inputs), dtype=torch.uint8)
    shape = (outputs, -(-matmul.inputs // matmul.group))
    scales = torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.01, 0.01)
    if matmul.kind == "mxfp4":
        scales = torch.randint(118, 122, shape, dtype=torch.uint8)
    zeros = torch.randint(16, shape) if matmul.kind == "asymmetric" else None
    return Packed(codes.view(torch.int32), pack_scales(scales, zeros), matmul.group)


@cache
def random_inputs(matmul: Matmul, rows: int) -> tuple[Tensor, Routes | None]:
    x = torch.randn(rows * (1 if matmul.activation else matmul.top_k), matmul.inputs).bfloat16()
    if not matmul.experts:
        return x, None
    return x, TRITON.route_tokens(torch.randn(rows, matmul.experts), None, matmul.top_k, True)


def run(matmul: Matmul, rows: int, tile: Tile, weight: Packed, kernels: Kernels = TRITON) -> Tensor:
    (x, routes), activation = random_inputs(matmul, rows), matmul.activation
    if routes is None:
        return kernels.w4a16_matmul(x, weight, None, activation, matmul.splits, tile)
    out = x.new_empty(rows * matmul.top_k, matmul.outputs // (2 if activation else 1))
    kernels.w4a16_expert_matmul(x, weight, None, activation, out, routes, tile)
    return out


def compiles(matmul: Matmul, tile: Tile) -> bool:
    """Fills Triton's cache on disk."""
    with torch.device(_DEVICE):
        try:
            run(matmul, 32, tile, random_weight(matmul))
        except OutOfResources:
            return False
    return True


def microseconds(work: Callable[[object], object], weights: list) -> float:
    milliseconds = do_bench_cudagraph(lambda: [work(weight) for weight in weights], rep=3)
    return round(1000 * milliseconds / len(weights), 1)


def tried(matmul: Matmul, rows: int, tile: Tile) -> bool:
    load = rows * matmul.top_k / max(1, matmul.experts)
    return min(load, 1024) / 8 <= tile.rows <= max(32, 4 * load if matmul.experts else 2 * load)


def report(matmul: Matmul, rows: int, tiles: list[Tile], weights: list[Packed]) -> None:
    expected = run(matmul, rows, REFERENCE_TILE, weights[0])
    plain = run(matmul, rows, REFERENCE_TILE, weights[0], REFERENCE).float()
    facts = f"error {(expected - plain).norm() / plain.norm():.4f}"
    if not matmul.experts:
        x, dense = random_inputs(matmul, rows)[0], [widened(w, torch.bfloat16) for w in weights[:4]]
        facts += f", cuBLAS {microseconds(lambda weight: x @ weight.T, dense)}"
    times, in_use = [], (*TILES, *EXPERT_TILES.values())
    for tile in filter(partial(tried, matmul, rows), tiles):
        work = partial(run, matmul, rows, tile)
        marks = "*" * (tile in in_use) + "!" * (not torch.equal(work(weights[0]), expected))
        times.append((microseconds(work, weights), f"{[*map(int, astuple(tile))]}{marks}"))
    times.sort()
    best_in_use = next((each for each in times if "*" in each[1]), None)
    shown = [t for i, t in enumerate(times) if i < _LISTED or t is best_in_use or "!" in t[1]]
    name = f"{matmul.outputs}x{matmul.inputs} rows={rows} splits={matmul.splits}"
    print(f"{name} ({facts}):", *(f"{tile} {time};" for time, tile in shown), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layer", choices=_LAYERS)
    parser.add_argument("--rows", type=int, nargs="+", default=[32, 256, 1024, 2048])
    parser.add_argument("--splits", type=int, nargs="+", help="default: those of `splits_for`")
    parser.add_argument("--group", type=int, help="INT4 with zeros and groups of this size")
    parser.add_argument("--tile", type=json.loads, action="append", default=[])
    parser.add_argument("--sweep", action="store_true")
    args = parser.parse_args()
    matmuls = []
    for each in _LAYERS[args.layer]:
        each = replace(each, kind="asymmetric", group=args.group) if args.group else each
        usual = splits_for(each.outputs, each.inputs)
        counts = [1] if each.activation or each.experts else args.splits or [usual]
        matmuls += [replace(each, splits=count) for count in counts]
    dense = not matmuls[0].experts
    tiles = [*(TILES if dense else EXPERT_TILES.values()), *(Tile(*each) for each in args.tile)]
    tiles = list(dict.fromkeys([*tiles, *(swept(dense) if args.sweep else ())]))
    with ProcessPoolExecutor(_COMPILERS, multiprocessing.get_context("spawn")) as pool:
        usable = {matmul: pool.map(partial(compiles, matmul), tiles) for matmul in matmuls}
        usable = {
            m: [t for t, ok in zip(tiles, oks, strict=True) if ok] for m, oks in usable.items()
        }
    with torch.device(_DEVICE):
        for matmul in matmuls:
            weights = [random_weight(matmul)]
            weights += [
                random_weight(matmul) for _ in range(_COLD_BYTES // weights[0].words.nbytes)
            ]
            for rows in args.rows:
                report(matmul, rows, usable[matmul], weights)


if __name__ == "__main__":
    main()
