"""The card, the report and the exports of jobs whose columns are not the usual ones."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from cards import card_counts
from exports import EXPORT, ORDER
from reports import report
from running import write_prompts

RECIPE = """\
from typing import Any, TypedDict

class Out(TypedDict):
    completion: str | None
    messages: list[dict[str, str]]
    extra: dict[str, Any]

async def run(row, generate, token, tries) -> Out | None:
    answer = await generate(row["prompt"])
    if row["id"]:
        return Out(completion=None, messages=[answer.message], extra={"id": row["id"]})
"""


def exported_lines(jobs):
    """Checks the Parquet export, and returns the JSONL export's rows."""
    jobs.main(*EXPORT, "export.path=r.parquet")
    assert pq.read_table("r.parquet").equals(pq.read_table("out/data").sort_by(ORDER))
    jobs.main(*EXPORT, "export.format=jsonl", "export.path=r.jsonl")
    return list(map(json.loads, Path("r.jsonl").read_text().splitlines()))


def test_a_recipe(jobs):
    write_prompts(count=3)
    Path("r.py").write_text(RECIPE)
    arguments = "recipe.args={token:hush,tries:3}"
    jobs.run("recipe.function=r.py:run", arguments, "sampling.ignore_eos=true")
    page, card = report(jobs), Path("out/README.md").read_text()
    assert card_counts() == [3, 2, 0, 0, 24, 1]
    assert "| `completion` | `string` | Returned by the recipe |" in card and "|  |" not in card
    assert "tries: 3" in card and "hush" not in card + page["settings"]
    assert "rejected 1 (33.3%)" in page["reasons"] and "rejected" in page["samples"]
    assert "messages[].role 2 values assistant 2" in page["values"]
    assert [row["extra"] for row in exported_lines(jobs)] == [None, {"id": 1}, {"id": 2}]
    assert "set export.format=parquet" in jobs.main(*EXPORT, status=2)


def test_scoring(jobs):
    write_prompts(count=3)
    job = [argument for argument in jobs.arguments() if not argument.startswith("sampling.")]
    jobs.main(*job, "command=score", "score.column=prompt", "score.choices=[a,b]")
    page, card = report(jobs), Path("out/README.md").read_text()
    assert "`perplexity` | `double` | The scored" in card and "|  |" not in card
    chosen = sum(row["choice_probs"]["a"] > 0.5 for row in exported_lines(jobs))
    assert "likeliest choice 3 values" in page["values"] and f" a {chosen} (" in page["values"]
    assert "perplexity 3 values Mean" in page["values"] and "as rendered" in page["samples"]


def test_parsed_json_and_messages_without_an_input(jobs):
    schema = {"properties": {"ok": {"const": True}}, "required": ["ok"], "type": "object"}
    job = [f"sampling.json_schema={json.dumps(schema | {'additionalProperties': False})}"]
    job += ["input.path=null", "input.rows=2", "prompt.template='Row {{ row_index }}'"]
    jobs.run(*job, "output.parse_json=answer", "output.messages=true", "sampling.max_tokens=40")
    page, card = report(jobs), Path("out/README.md").read_text()
    assert "read no input" in card and "| The answer, parsed as JSON |" in card
    assert "answer.ok 2 values true 2" in page["values"] and "messages" not in page["values"]
    assert "as rendered" in page["samples"]
    assert [row["answer"] for row in exported_lines(jobs)] == [{"ok": True}] * 2
