"""Adds a completion to each row of a Parquet file's `prompt` column, inside `datasets.map`.

python jobs/datasets_map.py MODEL prompts.parquet completions.parquet
"""

import argparse
from functools import cache

from datasets import Dataset, Features, Value

from batchspec import Engine, Sampling

# Declared, since a first batch with no failure would give `error` the type null.
RESULTS = {name: Value("string") for name in ("completion", "finish_reason", "error")}


@cache
def load_engine(model: str, kv_cache_tokens: int | None) -> Engine:
    """`map` pickles its function and arguments to fingerprint them, so the engine is in neither."""
    return Engine(model, kv_cache_tokens=kv_cache_tokens or "auto")


def complete(
    prompts: list, indices: list[int], model: str, kv_cache_tokens: int | None, sampling: Sampling
) -> dict[str, list]:
    engine = load_engine(model, kv_cache_tokens)
    completions = engine.generate(prompts, sampling, row_indices=indices)
    return {
        "completion": [c.text for c in completions],
        "finish_reason": [c.finish_reason for c in completions],
        "error": [c.error for c in completions],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--kv-cache-tokens", type=int)
    args = parser.parse_args()

    dataset = Dataset.from_parquet(args.input)
    dataset.map(
        complete,
        input_columns="prompt",
        with_indices=True,
        batched=True,
        batch_size=args.batch_size,
        features=Features(dataset.features | RESULTS),
        fn_kwargs={
            "model": args.model,
            "kv_cache_tokens": args.kv_cache_tokens,
            "sampling": Sampling(temperature=0.8, max_tokens=args.max_tokens),
        },
    ).to_parquet(args.output)


if __name__ == "__main__":
    main()
