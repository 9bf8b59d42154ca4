"""Profiles some steps of a workload on a GPU, and lists the kernels that take the most time.

    python jobs/benchmark/kernel_times.py MODEL WORKLOAD --at 20 400 [--drafter suffix]

Where kernels overlap, the one that started first gets the time, so the lines add up to a step.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from measuring import precision_arguments
from run_batchspec import Bench, drafter_options
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from workloads import Workload

from batchspec.core.options import ModelOptions
from batchspec.engine.loop import Loop

_LISTED, _STEPS = 16, 6


def show_steps(loop: Loop) -> None:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_STEPS):
            loop.step()
        torch.cuda.synchronize()
    kernels = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()  # Its own summary takes minutes.
        if event.device_type() == DeviceType.CUDA
    )
    times, calls, busy_until = Counter[str](), Counter[str](), kernels[0][0]
    for start, end, name in kernels:
        times["(gaps between kernels)"] += max(start - busy_until, 0)
        times[name] += max(end - max(start, busy_until), 0)
        calls[name] += 1
        busy_until = max(busy_until, end)
    print(f"{times.total() / _STEPS / 1e3:,.0f} us a step, {loop.scheduler.num_running} requests")
    for name, time in times.most_common(_LISTED):
        print(f"  {time / _STEPS / 1e3:7,.0f} us {calls[name] / _STEPS:5.0f} calls  {name[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder; without weights, they are random")
    parser.add_argument("workload", type=Path, help="a file from workloads.py")
    parser.add_argument("--at", type=int, nargs="+", default=[20], help="steps to start at")
    parser.add_argument("--drafter", type=drafter_options, default="none")
    precision_arguments(parser)
    args = parser.parse_args()
    precision = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    bench = Bench(ModelOptions(name=args.model, **precision))
    loop, workload, steps = bench.loop(args.drafter, None), Workload.read(args.workload), 0
    bench.run(loop, workload.warm_up(), seed=0)
    for request in bench.requests(workload, seed=0):
        loop.add(request)
    for first in sorted(args.at):
        while loop.busy and steps < first:
            loop.step()
            steps += 1
        if not loop.busy:
            raise SystemExit(f"the workload has only {steps} steps")
        print(f"From step {steps}:", end=" ")
        show_steps(loop)
        steps += _STEPS


if __name__ == "__main__":
    main()
