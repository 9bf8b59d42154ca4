"""Time an installed vLLM's offline `generate`, from token ids to token ids.

    python jobs/benchmark/run_vllm.py MODEL WORKLOAD... [--ngram 3] [--cascade] [--engine JSON]

Its batch and graph limits are raised to 2,048, so that large batches replay graphs too.
`--engine` overrides the arguments of `LLM`.
"""

import json
import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from measuring import (
    Run,
    four_bit_name,
    has_weights,
    positive,
    precision_arguments,
    read_workloads,
    report,
    runner_arguments,
)
from workloads import Workload

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_MOST = 2048
_GRAPH_SIZES = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), *range(512, _MOST + 1, 128)]


def tuned(requests: int = _MOST, drafts: int = 0) -> dict[str, Any]:
    graphs = {"cudagraph_capture_sizes": _GRAPH_SIZES, "max_cudagraph_capture_size": _MOST}
    arguments: dict[str, Any] = {
        "max_model_len": 4096,
        "max_num_seqs": requests,
        "compilation_config": graphs,
    }
    if drafts:
        arguments["speculative_config"] = {
            "method": "ngram_gpu",  # its CPU form rules out async scheduling
            "num_speculative_tokens": drafts,
            "prompt_lookup_min": 3,
            "prompt_lookup_max": 5,
        }
    return arguments


class DummyWeights:
    """This is a vLLM worker extension, whose methods `collective_rpc` calls by name."""

    get_model: Any

    def reset_layer_scalars(self) -> None:
        """Gemma 4 scales each layer's output. With dummy scalars, its states would reach zero.

        Every token would then choose the same experts, and the others would never be read.
        """
        for name, buffer in self.get_model().named_buffers():
            if name.endswith(".layer_scalar"):
                buffer.fill_(1)


def start_vllm(model: Path, settings: dict[str, Any]) -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from vllm import LLM

    if has_weights(model):
        tokenizer = {"skip_tokenizer_init": not any(model.glob("tokenizer*"))}
        return LLM(str(model), dtype="bfloat16", **tokenizer | settings)
    if four_bit_name(model):
        raise SystemExit(f"vLLM draws no 4-bit weights; run random_weights.py {model} first")
    dummy = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "worker_extension_cls": "run_vllm.DummyWeights",
    }
    llm = LLM(str(model), dtype="bfloat16", **dummy | settings)
    llm.collective_rpc("reset_layer_scalars")
    return llm


def run(llm: Any, workload: Workload) -> Run:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
    # No seed: a seeded request takes a slower path through vLLM's sampler.
    settings = [
        SamplingParams(max_tokens=cap, detokenize=False, **workload.sampling)
        for cap in workload.max_tokens
    ]
    if not llm.reset_prefix_cache():
        raise SystemExit("vLLM did not empty its prefix cache")
    start = time.perf_counter()
    results = llm.generate(prompts, settings, use_tqdm=False)
    seconds = time.perf_counter() - start
    lengths = [len(result.outputs[0].token_ids) for result in results]
    if workload.sampling.get("ignore_eos") and lengths != workload.max_tokens:
        raise SystemExit("vLLM cut some outputs short; raise max_model_len with --engine")
    return Run(seconds, sum(lengths))


def main() -> None:
    parser = runner_arguments(__doc__)
    parser.add_argument("--ngram", type=positive, default=0, help="draft this many tokens")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments, as JSON")
    parser.add_argument("--cascade", action="store_true", help="allow cascade attention")
    parser.add_argument("--batch-invariant", action="store_true")
    precision_arguments(parser)
    args = parser.parse_args()
    if args.engine.keys() & {"dtype", "quantization", "kv_cache_dtype"}:
        parser.error("the results name the precision, so --engine cannot change it")
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(args.batch_invariant))
    workloads = read_workloads(args)
    settings = tuned(args.max_requests or _MOST, args.ngram)
    longest = max(max(map(len, w.prompts)) + max(w.max_tokens) for w in workloads)
    settings["max_model_len"] = max(longest, settings["max_model_len"])
    settings |= {"quantization": args.quantization, "kv_cache_dtype": args.kv_cache_dtype}
    settings["disable_cascade_attn"] = not args.cascade
    llm = start_vllm(args.model, settings := settings | args.engine)
    method = (settings.get("speculative_config") or {}).get("method", "none")
    for workload in workloads:
        run(llm, workload.warm_up())
        report(
            args,
            workload,
            [run(llm, workload) for _ in range(args.repeat)],
            engine=f"vllm {version('vllm')}" + " batch-invariant" * args.batch_invariant,
            precision=args.quantization or four_bit_name(args.model) or "bf16",
            kv_cache_dtype=args.kv_cache_dtype,
            drafter=method.removesuffix("_gpu"),
            settings=settings,
        )


if __name__ == "__main__":
    main()
