"""Time from the start of a process to its first token, with empty compiler caches and then again.

    python jobs/benchmark/start_up.py batchspec MODEL
    python jobs/benchmark/start_up.py vllm MODEL

batchspec runs its whole command on one prompt, and vLLM has the settings of run_vllm.py. MODEL is a
folder with weights and a tokenizer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import gpu_facts

_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "CUDA_CACHE_PATH",
)
_PROMPT = "Name three rivers."
_DONE = "shard 0 of 1: 1 rows, 0 errors"  # how batchspec's summary begins


def first_vllm_token(model: Path) -> None:
    """In the child process."""
    from run_vllm import start_vllm, tuned

    llm = start_vllm(model, tuned())
    from vllm import SamplingParams

    llm.generate(_PROMPT, SamplingParams(max_tokens=1), use_tqdm=False)
    print(_DONE, flush=True)


def seconds_to_first_token(engine: str, model: Path, caches: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.jsonl").write_text(json.dumps({"prompt": _PROMPT}))
        job = ["job=generate", f"model.name={json.dumps(str(model))}", "sampling.max_tokens=1"]
        files = [f"input.path={scratch}/in.jsonl", f"output.dir={scratch}/out"]
        command = ["-m", "batchspec", *job, *files]
        if engine == "vllm":
            command = [__file__, "--child", str(model)]
        env = os.environ | {name: str(caches / name.lower()) for name in _CACHES}
        start, seconds = time.perf_counter(), None
        with subprocess.Popen(
            [sys.executable, "-u", *command], env=env, stdout=subprocess.PIPE, text=True
        ) as child:
            for line in child.stdout or ():
                if line.startswith(_DONE):
                    seconds = time.perf_counter() - start
                sys.stderr.write(line)
    if seconds is None:
        raise SystemExit(f"{engine} gave no token; it exited with {child.returncode}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=["batchspec", "vllm"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--caches", type=Path, help="a new folder in which to keep the caches")
    args = parser.parse_args()
    if args.caches and args.caches.exists():
        parser.error(f"{args.caches} exists, so the first start would not be cold")
    with tempfile.TemporaryDirectory() as scratch:
        caches = args.caches or Path(scratch)
        cold, warm = (seconds_to_first_token(args.engine, args.model, caches) for _ in range(2))
    figures = {"cold_seconds": round(cold, 1), "warm_seconds": round(warm, 1)}
    print(json.dumps({"engine": args.engine, "model": args.model.name} | gpu_facts() | figures))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        first_vllm_token(Path(sys.argv[2]))
    else:
        main()
