"""Time a plain job, a one-call recipe and a three-turn recipe, each as a whole command.

    python jobs/benchmark/recipes.py MODEL gsm8k_test.parquet [key=value ...]

The defaults are those of the workload `math`. The rates leave out start-up. This file also holds
the two recipes.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

_FOLLOW_UPS = ("Check each step again.", "Now give the final answer in one sentence.")


@dataclass
class Answer:
    answer: str


@dataclass
class Turns:
    messages: list[dict[str, str]]
    repeated_tokens: int  # These prompt tokens were an earlier call's prompt or completion.


async def one_call(row, generate) -> Answer:
    return Answer((await generate(row["question"])).text)


async def three_turns(row, generate) -> Turns:
    messages, repeated, before = [], 0, 0
    for question in (row["question"], *_FOLLOW_UPS):
        messages.append({"role": "user", "content": question})
        answer = await generate(messages)
        messages.append(answer.message)
        repeated, before = repeated + before, answer.prompt_tokens + answer.completion_tokens
    return Turns(messages, repeated)


def run(name: str, settings: list[str]) -> dict[str, object]:
    own = "prompt.column=question" if name == "plain" else f'recipe.function="{__file__}:{name}"'
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "batchspec", "job=generate", own, f"output.dir={out}"]
        printed = subprocess.run([*command, *settings], check=True, stdout=subprocess.PIPE).stdout
        table = pq.read_table(Path(out, "data"))
    if errors := table["error"].drop_null():
        raise SystemExit(f"{len(errors)} rows failed, such as: {errors[0]}")
    rate = re.search(rb"([\d,]+) tokens/s", printed)[1].replace(b",", b"")
    total = {key: pc.sum(table[key]).as_py() for key in table.column_names if "_tokens" in key}
    figures = {"job": name, "tokens": total["completion_tokens"], "tokens_per_second": int(rate)}
    if name == "three_turns":
        for key in ("cached", "repeated"):
            figures[f"{key}_share"] = round(total[f"{key}_tokens"] / total["prompt_tokens"], 3)
    return figures


def main() -> None:
    from measuring import gpu_facts

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("questions", help="a file with the column `question`")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--job", action="append", choices=["plain", "one_call", "three_turns"])
    args = parser.parse_intermixed_args()
    settings = [f"model.name={json.dumps(args.model)}", f"input.path={json.dumps(args.questions)}"]
    settings += ["sampling.temperature=0.7", "sampling.max_tokens=512", *args.overrides]
    for name in args.job or ["plain", "one_call", "three_turns"]:
        print(json.dumps(run(name, settings) | gpu_facts()), flush=True)


if __name__ == "__main__":
    main()
