"""Times rank 0's slice of a split model on one GPU, and predicts the step over a link.

    python -m parallel.step_cost SHAPE --gpus 2 4 8 --requests 64 256 --quantization fp8

Run it in jobs/benchmark. A copy stands in for each gather. The prediction adds an assumed latency
for each collective and an assumed rate for the bytes that a rank receives, with no overlap.
"""

import argparse
import gc
import json
from pathlib import Path

import torch
from measuring import gpu_facts, precision_arguments
from mtp_cost import step_seconds
from run_batchspec import Bench
from torch import Tensor

from batchspec.core.options import ModelOptions
from batchspec.layers.split import Split
from batchspec.models.protocol import Model, forward, scratch_batch

_TOKENS = 16


class CountingSplit(Split):
    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self.collectives = self.received = 0

    def all_gather(self, x: Tensor) -> Tensor:
        self.collectives += 1
        self.received += x.nbytes * (self.size - 1)
        return x.expand(self.size, *x.shape).contiguous()

    def broadcast(self, x: Tensor) -> Tensor:
        self.collectives += 1
        self.received += x.nbytes
        return x


def traffic(model: Model, split: CountingSplit) -> tuple[int, int]:
    """Returns a pass's collectives, and the bytes that a rank receives for each token."""
    tokens = torch.arange(_TOKENS, device=model.device)
    split.collectives = split.received = 0
    with torch.inference_mode():
        forward(model, *scratch_batch(model, tokens, [_TOKENS]))
    return split.collectives, split.received // _TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--requests", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--link-bytes", type=float, default=300e9, help="a second, into one GPU")
    parser.add_argument("--latency", type=float, default=10e-6, help="seconds for a collective")
    precision_arguments(parser)
    args = parser.parse_args()
    precision = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    for gpus in args.gpus:
        split = CountingSplit(gpus)
        bench = Bench(ModelOptions(name=str(args.shape), **precision), split)
        collectives, each = traffic(bench.target, split)
        for count, seconds in zip(
            args.requests, step_seconds(bench, None, args.requests), strict=True
        ):
            linked = seconds + collectives * args.latency + count * each / args.link_bytes
            figures = {
                "compute_ms": round(1e3 * seconds, 2),
                "collectives": collectives,
                "received_bytes": count * each,
                "predicted_tokens_per_s": round(count / linked),
            }
            run = {"model": args.shape.name, "gpus": gpus, "requests": count}
            print(json.dumps(run | gpu_facts() | precision | figures), flush=True)
        del bench
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
