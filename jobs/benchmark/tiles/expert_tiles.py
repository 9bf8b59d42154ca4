"""Times one layer's experts in bf16 on a GPU, with the tile in use and with other candidates.

    python jobs/benchmark/tiles/expert_tiles.py 256 8 2048 512 --tile '[16, 128, 4, 6, true]'

The arguments are the experts, those of one token, the hidden size and an expert's intermediate
size. A tile is the fields of `ExpertTile` as JSON. Each line gives the rate at which a matmul reads
its weights, and tells whether the tile gives the bits of the one in use.
"""

import argparse
import json
from dataclasses import astuple
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from batchspec_kernels import TRITON
from batchspec_kernels.gemm import grouped
from batchspec_kernels.gemm.activation import Activation
from batchspec_kernels.gemm.moe import LOADS


def time_tiles(
    args: argparse.Namespace, weights: Tensor, activation: Activation | None, load: int
) -> None:
    tokens = load * args.experts // args.top_k
    logits = torch.randn(tokens, args.experts) + args.skew * torch.randn(args.experts)
    routes, pairs = TRITON.route_tokens(logits, None, args.top_k, True), tokens * args.top_k
    x = torch.randn(tokens if activation else pairs, weights.shape[1], dtype=weights.dtype)
    out = x.new_empty(pairs, args.intermediate if activation else args.hidden)
    work = partial(TRITON.expert_matmul, x, None, weights, None, out, routes, load, activation)
    work()
    expected, read = out.clone(), int(routes.counts.count_nonzero()) * weights.nbytes / args.experts
    for tile in [grouped.tile_for(load, x, False), *(grouped.ExpertTile(*t) for t in args.tile)]:
        out.fill_(torch.nan)
        with patch.object(grouped, "tile_for", return_value=tile):
            seconds = do_bench_cudagraph(work, rep=3) / 1e3
        case = {"matmul": "gate and up" if activation else "down", "load": load}
        rates = {"us": round(seconds * 1e6, 1), "TB/s": round(read / seconds / 1e12, 2)}
        same = {"same bits": torch.equal(out, expected)}
        print(json.dumps(case | {"tile": astuple(tile)} | rates | same), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for size in ("experts", "top_k", "hidden", "intermediate"):
        parser.add_argument(size, type=int)
    parser.add_argument("--tile", type=json.loads, action="append", default=[])
    parser.add_argument("--skew", type=float, default=0.3, help="0 makes all experts as likely")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    shapes: dict[Activation | None, tuple[int, int]] = {
        "silu": (2 * args.intermediate, args.hidden),
        None: (args.hidden, args.intermediate),
    }
    for activation, (outputs, inputs) in shapes.items():
        weights = torch.randn(args.experts * outputs, inputs, dtype=torch.bfloat16) / inputs**0.5
        for load in LOADS:
            time_tiles(args, weights, activation, load)


if __name__ == "__main__":
    main()
