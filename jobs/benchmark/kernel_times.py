"""Profiles workloads on a GPU, and lists the kernels that take the most time.

    python jobs/benchmark/kernel_times.py MODEL WORKLOAD... [--drafter suffix]

Kernels that overlap are each counted in full, so the shares can sum to more than the whole.
"""

from measuring import read_workloads, runner_arguments
from run_batchspec import Bench, drafter_options
from torch.profiler import ProfilerActivity, profile

from batchspec.core.options import ModelOptions

_LISTED = 14


def main() -> None:
    parser = runner_arguments(__doc__)
    parser.add_argument("--drafter", type=drafter_options, default="none")
    args = parser.parse_args()
    loop = (bench := Bench(ModelOptions(name=str(args.model)))).loop(
        args.drafter, args.max_requests
    )
    for workload in read_workloads(args):
        bench.run(loop, workload.warm_up(), seed=0)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            run = bench.run(loop, workload, seed=0)
        print(f"{workload.name}: {run.seconds:.2f} s, {run.tokens / run.seconds:,.0f} tokens/s")
        times: dict[str, list[float]] = {}
        for event in profiler.profiler.kineto_results.events():  # Its own summary takes minutes.
            times.setdefault(event.name(), []).append(event.duration_ns() / 1e9)
        for name in sorted(times, key=lambda name: -sum(times[name]))[:_LISTED]:
            print(f"  {sum(times[name]):7.3f} s {len(times[name]):8,} calls  {name[:70]}")


if __name__ == "__main__":
    main()
