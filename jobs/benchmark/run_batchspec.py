"""Time batchspec's engine, from token ids to token ids, with its default settings.

    python jobs/benchmark/run_batchspec.py MODEL WORKLOAD... --drafter none --drafter suffix

A drafter is a kind, or its keys as JSON: '{"kind": "eagle", "name": "head", "top_k": 4}'.
Every run gets a new drafter and a new cache, so that none learns from the one before.
"""

import gc
import hashlib
import json
import time
from dataclasses import asdict, replace
from functools import cached_property

import torch
import triton
from hardware import Gpu
from measuring import (
    Run,
    four_bit_name,
    has_weights,
    precision_arguments,
    read_workloads,
    report,
    runner_arguments,
)
from random_weights import random_tensors
from workloads import Workload

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.options import DrafterOptions, ModelOptions
from batchspec.core.sampling import (
    STRUCTURES,
    Sampling,
    kernel_settings,
    noise_key,
    structure_of,
    with_defaults,
)
from batchspec.device.choice import choose_device, kernels_for
from batchspec.drafters.load import prepare_drafter
from batchspec.engine.limits import Settings
from batchspec.engine.logits.grammars import Grammars
from batchspec.engine.loop import Loop
from batchspec.engine.request import Request
from batchspec.engine.runtime import eos_ids
from batchspec.layers.split import WHOLE, Split
from batchspec.models.config import read_spec
from batchspec.models.decoder import load_decoder
from batchspec.models.load import choose_dtype, load_model
from batchspec.models.quantization import check_fp8_support, with_precision
from batchspec.models.spec import require_fused

PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_SPANS = {"first_1k": (0, 1024), "beyond_4k": (4096, None)}
_APPLIED = {"temperature", "top_k", "top_p", "min_p", "ignore_eos", *STRUCTURES}


class Bench:
    def __init__(self, options: ModelOptions, split: Split = WHOLE) -> None:
        checkpoint, device = Checkpoint.find(options.name), choose_device("auto")
        spec = with_precision(read_spec(checkpoint), options)
        dtype = choose_dtype("auto", spec, device)
        if has_weights(checkpoint.folder):
            self.target = load_model(spec, checkpoint, dtype, device, True, split)
        else:
            require_fused(spec, "a model with random weights")
            check_fp8_support(spec, dtype, device)
            tensors = random_tensors(checkpoint.folder, device)
            self.target = load_decoder(
                spec, tensors, dtype, device, kernels_for(device), True, split
            )
        self._tokenizer = checkpoint.tokenizer() if checkpoint.has_tokenizer else None
        self._eos_ids = eos_ids(checkpoint, self._tokenizer) if self._tokenizer else frozenset()
        self._gpu = Gpu.measure(device) if device.type == "cuda" else None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self.target.spec.vocab, self._eos_ids)

    def loop(
        self, options: DrafterOptions, max_requests: int | None, unshared: bool = False
    ) -> Loop:
        gc.collect()  # the last loop's KV cache
        torch.cuda.empty_cache()
        drafter = prepare_drafter(options, self.target.spec, self._tokenizer)(self.target)
        fixed = options.tokens != "auto"
        settings = Settings(max_requests=max_requests, share_prefixes=False if unshared else None)
        return Loop(self.target, drafter, fixed, settings)

    def requests(self, workload: Workload, seed: int) -> list[Request]:
        if others := workload.sampling.keys() - _APPLIED:
            raise SystemExit(f"{workload.name}: the benchmark does not apply {min(others)}")
        sampling = with_defaults(Sampling(**workload.sampling), {})
        stop_ids = frozenset() if sampling.ignore_eos else self._eos_ids
        pairs = zip(workload.prompts, workload.max_tokens, strict=True)
        requests = [
            Request(prompt, cap, noise_key(seed, row, 0), kernel_settings(sampling), stop_ids)
            for row, (prompt, cap) in enumerate(pairs)
        ]
        if structure := structure_of(sampling):
            for request in requests:
                request.grammar = self._grammars.grammar_states(*structure)()
        return requests

    def run(self, loop: Loop, workload: Workload, seed: int) -> Run:
        gc.freeze()  # A job does this too, so that collections pass over the libraries' objects.
        start = time.perf_counter()
        requests = self.requests(workload, seed)
        for request in requests:
            loop.add(request)
        while loop.busy:
            loop.step()
        seconds = time.perf_counter() - start
        gc.unfreeze()
        if errors := [request.error for request in requests if request.error]:
            raise SystemExit(f"{len(errors)} requests failed, such as: {errors[0]}")
        outputs, limit = [len(request.output) for request in requests], None
        if self._gpu and not self.target.spec.hf_reason and not workload.shares_prefixes:
            prompts = list(map(len, workload.prompts))
            limit = sum(outputs) / self._gpu.plain_seconds(self.target, prompts, outputs)
        steps = sum(request.acceptance().steps for request in requests)
        tokens = json.dumps([request.output for request in requests]).encode()
        spans = {name: tokens_per_step(requests, *span) for name, span in _SPANS.items()}
        return Run(
            seconds, sum(outputs), steps, limit, hashlib.sha256(tokens).hexdigest()[:12], spans
        )


def tokens_per_step(requests: list[Request], start: int, end: int | None) -> float | None:
    """Covers the output tokens from `start` to `end`, or is None if no request has any."""
    steps = tokens = 0
    for request in requests:
        first, last = (replace(request, output=request.output[:at]) for at in (start, end))
        steps += last.acceptance().steps - first.acceptance().steps
        tokens += len(last.output) - len(first.output)
    return round(tokens / steps, 2) if steps else None


def drafter_options(text: str) -> DrafterOptions:
    return DrafterOptions(**json.loads(text)) if text.startswith("{") else DrafterOptions(kind=text)


def main() -> None:
    parser = runner_arguments(__doc__)
    parser.add_argument("--drafter", type=drafter_options, action="append", help="default: none")
    parser.add_argument("--unshared", action="store_true", help="each request reads its own prefix")
    precision_arguments(parser)
    args = parser.parse_args()
    precision = {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    if any(options.kind == "learn" for options in args.drafter or ()):
        parser.error("drafter=learn trains only in a job; see learning/break_even.py")
    workloads, bench = read_workloads(args), Bench(ModelOptions(name=str(args.model), **precision))
    compiled: list[str] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda repr, **_: compiled.append(repr)
    for options in args.drafter or [DrafterOptions(kind="none")]:
        defaults = asdict(DrafterOptions()) | {"kind": options.kind, "name": options.name}
        for workload in workloads:
            runs, late = [], 0
            for seed in range(args.repeat):
                loop = bench.loop(options, args.max_requests, args.unshared)
                compiled.clear()
                bench.run(loop, workload.warm_up(), seed)
                runs.append(bench.run(loop, workload, seed))
                late += len(compiled)
                del loop
            report(
                args,
                workload,
                runs,
                engine="batchspec",
                precision=four_bit_name(args.model)
                or ("fp8" if bench.target.spec.fp8 else PRECISIONS[bench.target.dtype]),
                kv_cache_dtype=args.kv_cache_dtype,
                drafter=options.kind,
                settings={k: v for k, v in asdict(options).items() if v != defaults[k]}
                | ({"share_prefixes": False} if args.unshared else {}),
                compilations_after_start=late,
                tokens_per_step_in=runs[0].spans,
            )


if __name__ == "__main__":
    main()
