"""A recipe's rows, its failures, and the job around it."""

import json
import re
import signal
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faults
from running import read_rows

TYPED = """
from datetime import date
from enum import Enum
import numpy as np

class Mood(Enum):
    GLAD = "glad"

class Step(TypedDict):
    text: str
    score: NotRequired[float]

@dataclass
class Result:
    id: int
    completion: str | None
    steps: list[Step]
    messages: list[dict[str, str]]
    calls: list[dict[str, Any]]
    label: Literal["a", "b"]
    mood: Mood
    flags: tuple[bool, ...]
    day: date
    raw: bytes

async def run(row, generate) -> Result | None:
    result = Result(
        np.int32(row["id"] + 100), None, [{"text": "x"}, {"text": "y", "score": 1}],
        [{"role": "user", "content": "é"}], [{"k": [1, None]}], "b", Mood.GLAD, (np.True_,),
        date(2020, 1, 2), b"\\0",
    )
    for name, value in FAULTS.get(row["row_index"], {}).items():
        setattr(result, name, value)
    return {1: None, 2: "text"}.get(row["row_index"], result)

FAULTS = {
    3: {"steps": "xy"},
    4: {"steps": [{"text": "x", "score": "1"}]},
    5: {"id": 1.5},
    6: {"id": 2**63},
    7: {"messages": [{"role": "assistant", "content": "", "tool_calls": []}]},
    8: {"label": "c"},
    9: {"completion": "\\ud800"},
    10: {"calls": [{"k": {1}}]},
    11: {"steps": [{}]},
}
"""


def test_the_annotation_types_the_columns_and_a_misfit_fails_only_its_row(recipe, jobs):
    import datasets

    good, rejected, *bad = recipe(TYPED, rows=12)
    assert "12 rows, of which 1 were rejected and 10 failed" in recipe.printed
    schema = pq.read_schema(next(Path("out/data").iterdir()))
    assert schema.field("steps").type == pa.list_(pa.struct({"text": "string", "score": "double"}))
    assert schema.field("id").type == pa.int64()
    assert {name: good[name] for name in ("input_id", "id", "completion", "label", "mood")} == {
        "input_id": 0,
        "id": 100,
        "completion": None,
        "label": "b",
        "mood": "glad",
    }
    assert good["steps"] == [{"text": "x", "score": None}, {"text": "y", "score": 1.0}]
    assert good["messages"] == [{"role": "user", "content": "é"}]
    assert json.loads(*good["calls"]) == {"k": [1, None]}
    assert (good["flags"], good["day"], good["raw"]) == ([True], date(2020, 1, 2), b"\0")
    assert (rejected["finish_reason"], rejected["error"], rejected["id"]) == (
        "rejected",
        None,
        None,
    )
    beginnings = [
        "the returned value is 'text', not Result",
        "steps is 'xy', not a list",
        "steps[0].score is '1', not a number",
        "id is 1.5, not a 64-bit integer",
        "id is 9223372036854775808, not",
        "messages[0] has the key 'tool_calls', which is not in a message",
        "label is 'c', which is none of ['a', 'b']",
        "completion is '\\ud800', not text",
        "calls[0] is not JSON",
        "steps[0] lacks the key 'text' of Step",
    ]
    for row, beginning in zip(bad, beginnings, strict=True):
        assert row["error"].startswith(f"bad_result: {beginning}")
    loaded = datasets.load_dataset("out", split="train", cache_dir="cache")
    assert good["messages"] in list(loaded["messages"])
    for command in ("status", "report"):
        jobs.main(f"job={command}", "output.dir=out")
    export = ["job=export", "output.dir=out", "export.format=jsonl", "export.where=len(calls) = 1"]
    assert "1 of 12 rows" in jobs.main(*export)
    assert "not completions to learn from" in jobs.main(
        *("job=train_drafter", "drafter=eagle", "input.path=out", "output.dir=head"), status=2
    )


FAILING = """
import sys

async def leave():
    sys.exit(3)

async def stubborn():
    try:
        await asyncio.sleep(600)
    except asyncio.CancelledError:
        return Texts(["too late"])

async def run(row, generate) -> Texts:
    await generate("first")
    match row["row_index"]:
        case 0: row["missing"]
        case 1: await asyncio.gather(leave())
        case 2: raise asyncio.CancelledError
        case 3: await generate("x" * 300)
        case 4: await generate("x", temperature=-1)
        case 5: await generate("x", temprature=1)
        case 6: await generate("x", n=2)
        case 7:
            while True:
                await generate("x", max_tokens=1)
        case 8: return await stubborn()
        case 9: await asyncio.to_thread(time.sleep, 600)
        case 10:
            while True:
                pass
        case 11:
            try:
                await generate([99999])
            except BatchspecError as error:
                return Texts([str(error)])
        case 12:
            asyncio.ensure_future(generate("never awaited", max_tokens=200))
        case 13:
            await generate("longer than the time limit", max_tokens=200)
    return Texts([])
"""


def test_whatever_a_recipe_does_ends_only_its_own_sample(recipe):
    rows = recipe(FAILING, "recipe.timeout_seconds=0.5", "recipe.max_calls=5", rows=14)
    timeout = "recipe_timeout: it took more than recipe.timeout_seconds=0.5"
    beginnings = [
        "recipe_error: KeyError: 'missing' (r.py, line 25)",
        "recipe_error: SystemExit: 3 (r.py, line 14)",
        "recipe_error: CancelledError",
        "prompt_too_long: ",
        "recipe_error: BatchspecError: sampling.temperature must be",
        "recipe_error: TypeError: generate() takes no argument 'temprature'",
        "recipe_error: BatchspecError: a call gives one completion",
        "too_many_calls: the sample needs more than 5 calls",
        *[timeout] * 3,
    ]
    assert [row["error"][: len(b)] for row, b in zip(rows, beginnings, strict=False)] == beginnings
    assert rows[11]["texts"][0].startswith("bad_prompt: a token id is outside")
    assert [row["completion_tokens"] for row in rows[11:]] == [8, 8, 208]
    assert rows[0]["completion_tokens"] == 8
    assert 'row["missing"]' in recipe.printed and "blocked all others" in recipe.printed


GOOD = "async def run(row, generate) -> Texts: ...\n"


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        (GOOD, "recipe.function=r.py", "must be like recipes.py:solve"),
        (GOOD, "recipe.function=gone.py:run", "cannot read recipe.function's file gone.py"),
        (GOOD, "recipe.function=r.py:walk", "no `async def walk`; it has run"),
        (GOOD[6:], "", "no `async def run`"),
        ("def run(:", "", "cannot load r.py: .*SyntaxError"),
        ("import nothing_here", "", r"No module named 'nothing_here' \(r.py, line 10\)"),
        (GOOD, "recipe.args.tries=2", "unexpected keyword argument 'tries'"),
        (GOOD.replace("generate", "generate, k"), "", "missing a required argument: 'k'"),
        (GOOD.replace(" -> Texts", ""), "", "needs a return annotation"),
        (GOOD.replace("Texts", "dict"), "", "needs a return annotation"),
        (f"class Texts(TypedDict):\n  a: set[int]\n{GOOD}", "", r"Texts.a has the type set\[int\]"),
        (f"class Texts(TypedDict):\n  a: int | str\n{GOOD}", "", "Texts.a has the type"),
        (f"class Texts(TypedDict):\n  a: 'list[Texts]'\n{GOOD}", "", "Texts holds itself"),
        (f"class Texts(TypedDict):\n  Error: str\n{GOOD}", "", "two columns named 'Error'"),
        (GOOD, "prompt.template=x", "prompt.template does not apply to a recipe"),
        (GOOD, "output.logprobs=true", "output.logprobs does not apply to a recipe"),
        (GOOD, "score.column=prompt", "applies only to command=score"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(recipe, source, override, message):
    assert re.search(message, recipe(source, *filter(None, [override]), status=2), re.DOTALL)
    assert not Path("out").exists()


TURNS = """
async def run(row, generate, turns: int) -> Texts | None:
    texts = [str(row["row_index"]), str(row["sample_index"])]
    for _ in range(turns):
        answers = await asyncio.gather(*(generate(texts[-1] + "?", max_tokens=4) for _ in "ab"))
        texts += [answer.text for answer in answers]
    return Texts(texts) if row["row_index"] != 1 else None
"""
ARGUMENTS = ("recipe.args={turns:2}", "sampling.n=2")


def outcomes(rows):
    return [(r["row_index"], r["sample_index"], r["finish_reason"], r["texts"]) for r in rows]


# While the file `signal` exists, a shard's last row sends it, once the others have begun to commit.
SIGNALLING = """
import os, pathlib

async def signalling(row, generate, turns: int) -> Texts | None:
    texts, armed = await run(row, generate, turns), pathlib.Path("signal")
    if row["row_index"] % 3 == 2 and armed.exists():
        while not list(pathlib.Path("out/data").glob(f"part-0000{row['row_index'] // 3}-*")):
            await asyncio.sleep(0.02)
        os.kill(os.getpid(), int(armed.read_text()))
        await asyncio.sleep(600)
    return texts
"""


def test_kills_and_shards_give_each_sample_once_with_the_same_text(recipe, jobs):
    expected = outcomes(recipe(TURNS + SIGNALLING, *ARGUMENTS, out="whole", rows=6))
    settings = ["recipe.function=r.py:signalling", "sampling.ignore_eos=true", *ARGUMENTS]
    settings += ["shard.count=2", "output.flush_seconds=0"]
    first, second = (jobs.arguments(*settings, f"shard.index={index}") for index in (0, 1))
    for shard, number, status in [(first, signal.SIGKILL, -9), (second, signal.SIGTERM, 75)]:
        Path("signal").write_text(str(int(number)))
        assert faults.finish(faults.start(shard)) == status
    Path("signal").unlink()
    assert {row["row_index"] // 3 for row in read_rows()} == {0, 1}
    jobs.main("job=status", "output.dir=out", status=75)
    jobs.main(*first), jobs.main(*second)
    assert outcomes(read_rows()) == expected


def test_the_file_and_arguments_are_pinned_and_a_stored_folder_runs_no_code(recipe, jobs):
    expected = outcomes(recipe(TURNS, *ARGUMENTS))
    assert "recipe.args was {'turns': 2} and is now {'turns': 3}" in recipe(
        None, *ARGUMENTS, "recipe.args.turns=3", status=2
    )
    assert "recipe.function was 'run' and is now None" in jobs.run("sampling.n=2", status=2)
    Path("moved.py").write_bytes(
        b"\xef\xbb\xbf" + Path("r.py").read_bytes().replace(b"\n", b"\r\n")
    )
    recipe(None, *ARGUMENTS, "recipe.function=moved.py:run")
    assert "already complete" in recipe.printed
    edited = TURNS.replace("!= 1", "!= 9") + "open('ran', 'w').close()"
    assert "recipe.file has changed" in recipe(edited, *ARGUMENTS, status=2)
    Path("ran").unlink()
    jobs.main("job=status", "output.dir=out"), jobs.main("job=report", "output.dir=out")
    assert not Path("ran").exists()

    again = recipe(None, *ARGUMENTS, "output.keep_from=out", "output.redo=rejected", out="again")
    assert [row for row in outcomes(again) if row[0] != 1] == [r for r in expected if r[0] != 1]
    assert {row["finish_reason"] for row in again} == {"stop"}


def test_a_recipe_that_gains_a_column_named_reasoning_keeps_the_old_rows(recipe):
    source = """
    async def run(row, generate) -> TypedDict("Row", dict.fromkeys(NAMES, str)):
        return dict.fromkeys(NAMES, "new" if NAMES[1:] else "old")
    """
    recipe(source.replace("NAMES", "['answer']"), "input.limit=1", out="old")
    rows = recipe(source.replace("NAMES", "['answer', 'reasoning']"), "output.keep_from=old")
    assert [(r["answer"], r["reasoning"]) for r in rows] == [("old", None), *[("new", "new")] * 2]


def test_a_row_has_its_columns_and_both_jobs_indices(recipe, jobs):
    source = """
    async def run(row, generate) -> Texts:
        return Texts([f"{key}={value}" for key, value in row.items()])
    """
    pq.write_table(pa.table({"row_index": [7], "tags": [[{"a": 1}]]}), "in.parquet")
    (row,) = recipe(source)
    assert row["texts"] == ["input_row_index=7", "tags=[{'a': 1}]", "row_index=0", "sample_index=0"]
    rows = recipe(None, "input.path=null", "input.rows=2", out="none")
    assert [row["texts"] for row in rows] == [[f"row_index={i}", "sample_index=0"] for i in (0, 1)]


def test_a_preview_shows_the_columns_and_each_rows_first_call(recipe, jobs):
    source = """
    async def run(row, generate) -> Texts | None:
        if 10 // row["id"] == 10:
            return None
        await generate(f"About {row['prompt']}", temperature=0.25)
    """
    recipe(source, out="run")
    printed = jobs.run("recipe.function=r.py:run", "command=preview")
    assert "texts: list<item: string>" in printed
    assert "--- row 0: error ---\nrecipe_error: ZeroDivisionError" in printed
    assert "--- row 1: the recipe makes no call ---" in printed
    assert "temperature=0.25 ---\n<s>[user]About row 2<|end|>[assistant]" in printed
    assert not Path("out").exists()
