"""Times the Gated DeltaNet kernels of one layer under several tiles, on a GPU.

    cd jobs/benchmark
    python -m tiles.delta_tiles SHAPE '[[2, 1], [64, 4, 2, 168]]'...

Each variant gives TOKEN_TILE and SCAN_TILE of batchspec_kernels/recurrent/delta.py.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from run_batchspec import Bench
from torch.profiler import ProfilerActivity, profile
from workloads import Workload

from batchspec.core.options import ModelOptions
from batchspec.engine.limits import Settings
from batchspec.engine.loop import Loop
from batchspec_kernels.recurrent import delta

# Each case has its requests, the tokens of each prompt, and the steps that are timed.
_CASES = {"16 decode": (16, 7, 16), "256 decode": (256, 7, 16), "2048 prefill": (1, 16384, 7)}


def microseconds(bench: Bench, loop: Loop, count: int, length: int, steps: int) -> dict[str, int]:
    prompts = [random.choices(range(100), k=length) for _ in range(count)]
    for request in bench.requests(Workload("", {"ignore_eos": True}, prompts, [99] * count), 0):
        loop.add(request)
    loop.step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            loop.step()
    loop.abort()
    times: dict[str, list[float]] = {}
    for event in profiler.profiler.kineto_results.events():
        if event.name().startswith("_delta_"):
            times.setdefault(event.name()[7:], []).append(event.duration_ns() / 1e3)
    return {name: round(statistics.mean(each)) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("variants", type=json.loads, nargs="+")
    args = parser.parse_args()
    config = json.loads((args.shape / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 4, "vocab_size": 128}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        bench = Bench(ModelOptions(name=folder))
    settings = Settings(max_requests=256, kv_cache_tokens=2**19, graphs=False, overlap=False)
    loop = Loop(bench.target, None, True, settings)
    for delta.TOKEN_TILE, delta.SCAN_TILE in args.variants:
        times = {name: microseconds(bench, loop, *case) for name, case in _CASES.items()}
        print(delta.TOKEN_TILE, delta.SCAN_TILE, json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
