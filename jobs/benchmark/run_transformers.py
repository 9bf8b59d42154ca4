"""Time transformers' `generate` on the CPU in float32, in padded batches of each given size.

python jobs/benchmark/run_transformers.py MODEL WORKLOAD... --batch 16 --batch 64
"""

import os
import time
from typing import Any

import torch
import transformers
from measuring import Run, positive, read_workloads, report, runner_arguments
from workloads import Workload


def run(model: Any, workload: Workload, size: int) -> Run:
    sampling = {"top_k": 0, "top_p": 1.0} | workload.sampling
    eos = model.generation_config.eos_token_id
    stops = [] if sampling.pop("ignore_eos", False) else [eos] if isinstance(eos, int) else eos
    sampling = sampling | {"do_sample": True} if sampling["temperature"] else {"do_sample": False}
    # Sorted by length, as a careful user would, so that little of a batch is padding.
    requests = sorted(
        zip(workload.prompts, workload.max_tokens, strict=True), key=lambda r: len(r[0])
    )
    start, tokens = time.perf_counter(), 0
    for first in range(0, len(requests), size):
        prompts, caps = zip(*requests[first : first + size], strict=True)
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        outputs = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(caps),
            eos_token_id=stops or None,
            pad_token_id=0,
            **sampling,
        )
        for output, cap in zip(outputs[:, longest:].tolist(), caps, strict=True):
            tokens += min([cap, *(output.index(stop) + 1 for stop in stops if stop in output)])
    return Run(time.perf_counter() - start, tokens)


def main() -> None:
    parser = runner_arguments(__doc__)
    parser.add_argument("--batch", type=positive, action="append", required=True)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if args.max_requests:
        parser.error("use --batch for the requests at a time")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for workload in read_workloads(args):
        for size in args.batch:
            run(model, workload.warm_up(), size)
            report(
                args,
                workload,
                [run(model, workload, size) for _ in range(args.repeat)],
                engine=f"transformers {transformers.__version__}",
                precision="fp32",
                drafter="none",
                settings={"batch": size},
            )


if __name__ == "__main__":
    main()
