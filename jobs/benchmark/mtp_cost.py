"""Times a step that drafts and verifies MTP tokens against a plain step, with random weights.

    python jobs/benchmark/mtp_cost.py SHAPE --requests 16 64 256

A step that costs c plain steps breaks even at an acceptance length of c.
"""

import argparse
import gc
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from measuring import RANDOM_WEIGHTS
from random_weights import random_tensors
from run_batchspec import Bench
from torch import Tensor
from workloads import Workload

from batchspec.core.options import ModelOptions
from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.eagle import EagleDrafter
from batchspec.drafters.heads.mtp import MtpHead
from batchspec.drafters.protocol import Drafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from batchspec.engine.limits import Settings
from batchspec.engine.loop import Loop
from batchspec.models.decoder import Decoder

_PROMPT, _STEPS = 256, 48


def random_head(shape: Path, target: Decoder) -> Iterator[tuple[str, Tensor]]:
    hidden, last = target.spec.hidden, f"model.layers.{target.spec.layers - 1}."
    for name, tensor in random_tensors(shape, target.device, last):
        yield name.replace(last, "mtp.layers.0."), tensor
    norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (hidden,))
    for name, size in {"fc": (hidden, 2 * hidden), **norms}.items():
        yield f"mtp.{name}.weight", torch.empty(size).uniform_(-RANDOM_WEIGHTS, RANDOM_WEIGHTS)


def step_seconds(bench: Bench, drafter: Drafter | None, counts: list[int]) -> list[float]:
    gc.collect()
    loop, seconds = Loop(bench.target, drafter, True, Settings(max_requests=max(counts))), []
    for count in counts:
        prompts = [random.choices(range(bench.target.spec.vocab), k=_PROMPT) for _ in range(count)]
        sampling = {"temperature": 0.7, "ignore_eos": True}
        requests = bench.requests(Workload("steps", sampling, prompts, [1024] * count), seed=0)
        for request in requests:
            loop.add(request)
        while not all(len(request.output) > 2 for request in requests):
            loop.step()
        start = time.perf_counter()
        for _ in range(_STEPS):
            loop.step()
        seconds.append((time.perf_counter() - start) / _STEPS)
        if loop.scheduler.num_running != count:
            raise SystemExit(f"{count} requests did not decode together")
        loop.abort()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--requests", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--tokens", type=int, default=3, help="drafts for each request")
    args = parser.parse_args()
    bench = Bench(ModelOptions(name=str(args.shape)))
    head = MtpHead(bench.target, random_head(args.shape, bench.target))
    kernels, device = bench.target.kernels, bench.target.device
    learned = EagleDrafter(TreeShape.chain(args.tokens), head, kernels)
    drafter = CombinedDrafter(learned, SuffixDrafter(args.tokens, kernels, device))
    plain, drafted = (step_seconds(bench, each, args.requests) for each in (None, drafter))
    for count, alone, drafting in zip(args.requests, plain, drafted, strict=True):
        times = {"plain_ms": 1e3 * alone, "mtp_ms": 1e3 * drafting, "cost": drafting / alone}
        print(json.dumps({"requests": count} | {key: round(x, 2) for key, x in times.items()}))


if __name__ == "__main__":
    main()
