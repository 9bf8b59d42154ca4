"""Adds a completion to each row's `prompt`, inside Ray Data's `map_batches`.

python jobs/ray_map_batches.py MODEL prompts.parquet completions --actors 8

Ray keeps no row order, so each row needs an `id`: a whole number from 0 that no other row has.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import ray

from batchspec import Engine, Sampling


class Complete:
    """Each actor loads the model once."""

    def __init__(self, model: str, device: str, kv_cache_tokens: int | None, sampling: Sampling):
        self.engine = Engine(model, device=device, kv_cache_tokens=kv_cache_tokens or "auto")
        self.sampling = sampling

    def __call__(self, batch: pa.Table) -> pa.Table:
        prompts, ids = batch["prompt"].to_pylist(), batch["id"].to_pylist()
        completions = self.engine.generate(prompts, self.sampling, row_indices=ids)
        results = {
            "completion": [c.text for c in completions],
            "finish_reason": [c.finish_reason for c in completions],
            "error": [c.error for c in completions],
        }
        for name, values in results.items():
            batch = batch.append_column(name, pa.array(values, pa.string()))
        return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("output", type=Path)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--kv-cache-tokens", type=int)
    args = parser.parse_args()
    if args.output.exists():  # Ray would add a second copy of every row
        parser.error(f"{args.output} exists")

    sampling = Sampling(temperature=0.8, max_tokens=args.max_tokens)
    ray.data.read_parquet(args.input).map_batches(
        Complete,
        fn_constructor_args=(args.model, args.device, args.kv_cache_tokens, sampling),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_gpus=int(args.device == "cuda"),
        batch_format="pyarrow",
        batch_size=args.batch_size,
    ).write_parquet(str(args.output.absolute()))


if __name__ == "__main__":
    main()
