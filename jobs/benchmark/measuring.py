"""What the engines' runners share: their arguments, and the line that each result becomes."""

import argparse
import hashlib
import json
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import Workload

# vLLM's dummy loader draws every weight evenly within this of zero. A GPU's clock depends on the
# values that it multiplies, so the other engines get the same.
RANDOM_WEIGHTS = 1e-3


@dataclass(frozen=True)
class Run:
    seconds: float
    tokens: int
    steps: int | None = None  # summed over the requests
    plain_limit: float | None = None  # tokens a second, as hardware.py estimates it
    digest: str | None = None  # of the output tokens, which no drafter or version should change
    spans: dict[str, float | None] | None = None  # tokens per step, by position in the output


def runner_arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder; without weights, they are random")
    parser.add_argument("workloads", type=Path, nargs="+", help="files from workloads.py")
    parser.add_argument("--repeat", type=positive, default=3, help="timed runs, for the median")
    parser.add_argument("--max-requests", type=positive, help="at a time")
    parser.add_argument("--first", type=positive, help="run only this many of the requests")
    parser.add_argument("--commit", help="the version that is measured, to record in the results")
    parser.add_argument("--results", type=Path, help="a JSON Lines file to append to")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def has_weights(model: Path) -> bool:
    return any(model.glob("*.safetensors"))


def precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")


def four_bit_name(model: Path) -> str | None:
    """Returns the precision of a model with 4-bit weights, which every engine takes as it is."""
    settings = json.loads((model / "config.json").read_text()).get("quantization_config") or {}
    if settings.get("quant_method") == "mxfp4":
        return "mxfp4"
    packed = settings.get("bits") == 4 or settings.get("format") == "pack-quantized"
    return "int4" if packed else None


def read_workloads(args: argparse.Namespace) -> list[Workload]:
    return [
        Workload(w.name, w.sampling, w.prompts[: args.first], w.max_tokens[: args.first])
        for w in map(Workload.read, args.workloads)
    ]


def gpu_facts() -> dict[str, str]:
    """The first GPU's name, and a tag that tells whether two results come from one host."""
    import torch

    if not torch.cuda.is_available():
        return {"gpu": "CPU", "host": hashlib.sha256(platform.node().encode()).hexdigest()[:8]}
    card = torch.cuda.get_device_properties(0)
    return {"gpu": card.name, "host": hashlib.sha256(str(card.uuid).encode()).hexdigest()[:8]}


def report(args: argparse.Namespace, workload: Workload, runs: Sequence[Run], **facts: Any) -> None:
    """`facts` has at least engine, precision and drafter."""
    steps = sum(run.steps or 0 for run in runs)
    limits = [run.plain_limit for run in runs if run.plain_limit]
    line = json.dumps(
        facts
        | gpu_facts()
        | {
            "commit": args.commit,
            "model": args.model.resolve().name,
            "workload": workload.name,
            "requests": len(workload.prompts),
            "max_requests": args.max_requests,
            "output_tokens_per_s": round(statistics.median(r.tokens / r.seconds for r in runs)),
            "tokens_per_step": round(sum(run.tokens for run in runs) / steps, 2) if steps else None,
            "plain_limit_tokens_per_s": round(statistics.median(limits)) if limits else None,
            "output_tokens": [run.tokens for run in runs],
            "seconds": [round(run.seconds, 2) for run in runs],
            "output_digest": runs[0].digest,
            "runs": len(runs),
        }
    )
    print(line, flush=True)
    if args.results:
        with args.results.open("a") as file:
            print(line, file=file)
