"""Jobs with tools and optional columns, as pyarrow, DuckDB, `datasets` and OpenAI read them."""

import json
from pathlib import Path

import datasets
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from openai.types.chat import ChatCompletion

from batchspec.config.compose import compose_settings
from batchspec.config.job import job_config
from batchspec.job.launch.plan import prepare_launch
from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from chat_formats import published_template
from running import read_rows, write_prompts
from tiny_models import make_tokenizer

TEMPLATE = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}{{ messages[-1].content }}"
CALL = '<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>'
CALLING = ["prompt.chat_template_file=chat.jinja", "sampling.max_tokens=80"]


def tool(name):
    return {"type": "function", "function": {"name": name}}


def run_saying(jobs, text, *overrides, status=0):
    Path("chat.jinja").write_text(TEMPLATE)
    Path("job.yaml").write_text(yaml.safe_dump({"sampling": {"choices": [text]}}))
    return jobs.main("job=job.yaml", *jobs.arguments(*CALLING, *overrides)[1:], status=status)


def loaded():
    return datasets.load_dataset("out/data", split="train", cache_dir="cache").sort("row_index")


def test_a_column_of_tools_gives_calls_and_a_conversation_to_train_on(jobs):
    tools = [json.dumps([tool("f")]), None, "[{"]
    pq.write_table(pa.table({"prompt": ["a", "b", "c"], "tools": tools}), "in.parquet")
    columns = ["output.tool_calls=true", "output.messages=true", "output.prompt=true"]
    run_saying(jobs, f"Hm. {CALL}", "prompt.tools=tools", *columns)
    first, second, bad = loaded()
    assert (first["prompt"], second["prompt"], first["input_prompt"]) == ("(f)a", "b", "a")
    assert (first["tools"], second["tools"]) == ([tool("f")], None)
    (call,) = first["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": {"a": [1]}}
    answer = {"role": "assistant", "content": "Hm.", "tool_calls": [call]}
    assert first["messages"] == [{"role": "user", "content": "a"}, answer]
    assert bad["error"].startswith("bad_settings: tools is not JSON")
    assert (bad["tool_calls"], bad["messages"], bad["prompt"]) == (None, None, None)
    query = "select tool_calls[1].function.arguments.a from 'out/data/*.parquet' where row_index=0"
    assert duckdb.sql(query).fetchall() == [("[1]",)]
    # Llama's template takes the mere key `tool_calls` for a call.
    options = {"tools": first["tools"], "chat_template": published_template("llama3_1")}
    text = make_tokenizer().apply_chat_template(first["messages"], tokenize=False, **options)
    assert '{"name": "f", "parameters": {"a": [1]}}' in text

    folder = OutputFolder(Path("out"))
    transcripts = TranscriptReader(folder, folder.manifest(), make_tokenizer()).read(10**6, None)
    assert len(transcripts) == 2
    again = ["input.path=out/data", "output.dir=next", "prompt.column=messages"]
    run_saying(jobs, "x", *again, "prompt.tools=tools", "output.prompt=true")
    assert read_rows("next")[0]["prompt"] == "(f)Hm."


def test_the_files_are_pinned_by_their_contents(jobs):
    write_prompts(count=1)
    Path("a.json").write_text(json.dumps([tool("f")]))
    run_saying(jobs, "x", "prompt.tools=a.json", "output.prompt=true")
    assert read_rows()[0]["prompt"] == "(f)row 0"
    Path("a.json").rename("b.json")
    same = ["prompt.tools=b.json", "output.prompt=true"]
    assert "already complete" in run_saying(jobs, "x", *same)
    Path("b.json").write_text(json.dumps([tool("g")]))
    Path("other.jinja").write_text(TEMPLATE + "!")
    changes = ["prompt.chat_template_file=other.jinja", "output.messages=true"]
    refusal = run_saying(jobs, "x", *same, *changes, status=2)
    assert all(key in refusal for key in ("prompt.tools", "chat_template", "output.messages"))


def test_a_launchers_tasks_read_copies_of_the_files(jobs):
    write_prompts(count=1)
    Path("chat.jinja").write_text("${x}" + TEMPLATE)
    Path("a.json").write_text(json.dumps([tool("${f}")]))
    settings = compose_settings(
        jobs.arguments(*CALLING, "prompt.tools=a.json", "output.prompt=true")
    )
    launch = prepare_launch(job_config(settings), settings, 1, on_gpu=False)
    Path("chat.jinja").unlink()
    Path("a.json").unlink()
    jobs.main(*launch.commands[0][3:])
    assert read_rows()[0]["prompt"] == "${x}(${f})row 0"


def test_openai_lines_with_tools_export_their_calls(jobs):
    body = {"messages": [{"role": "user", "content": "a"}], "tools": [tool("f")]}
    line = {"method": "POST", "url": "/v1/chat/completions"}
    bodies = {"auto": body, "none": body | {"tool_choice": "none"}}
    lines = [line | {"custom_id": name, "body": body} for name, body in bodies.items()]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run_saying(jobs, CALL, "input.path=in.jsonl", "input.format=openai")
    assert [row["prompt_tokens"] for row in read_rows()] == [len("(f)a"), len("a")]
    jobs.main("job=export", "output.dir=out")
    auto, none = (
        ChatCompletion.model_validate(json.loads(line)["response"]["body"]).choices[0]
        for line in Path("out/openai_output.jsonl").read_text().splitlines()
    )
    assert (auto.finish_reason, auto.message.content) == ("tool_calls", None)
    assert json.loads(auto.message.tool_calls[0].function.arguments) == {"a": [1]}
    assert (none.finish_reason, none.message.content, none.message.tool_calls) == (
        "stop",
        CALL,
        None,
    )


def test_messages_without_tools_are_structs_and_json_is_typed(jobs):
    write_prompts(count=2)
    fields = {"n": {"type": "integer", "minimum": 7, "maximum": 7}, "tags": {"const": ["é"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    Path("s.json").write_text(json.dumps(schema | {"type": "object"}))
    settings = ["sampling.json_schema=s.json", "output.parse_json=answer", "output.messages=true"]
    settings += ["prompt.system=Be brief."]
    jobs.run(*settings)
    assert [row["answer"] for row in read_rows()] == [None, None]
    Path("out").rename("cut")
    jobs.run(*settings, "sampling.max_tokens=40", "output.keep_from=cut")
    row = loaded()[0]
    assert row["answer"] == json.loads(row["completion"]) == {"n": 7, "tags": ["é"]}
    assert duckdb.sql("select sum(answer.n) from 'out/data/*.parquet'").fetchall() == [(14,)]
    assert read_rows()[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "row 0"},
        {"role": "assistant", "content": row["completion"]},
    ]


def test_kept_rows_have_nulls_in_new_columns_and_a_continued_message_is_joined(jobs):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "So"}]
    pq.write_table(pa.table({"prompt": [chat, chat]}), "in.parquet")
    run_saying(jobs, " be it", "prompt.continue_final_message=true", "input.limit=1")
    Path("out").rename("first")
    columns = ["output.messages=true", "output.tool_calls=true", "output.keep_from=first"]
    run_saying(jobs, " be it", "prompt.continue_final_message=true", *columns)
    kept, new = loaded()
    assert (kept["messages"], kept["tool_calls"], new["tool_calls"]) == (None, None, [])
    assert new["messages"] == [chat[0], {"role": "assistant", "content": "So be it"}]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("prompt.tools=prompt", "never reads tools"),
        ("prompt.tools=tools.yaml", "must end in .json"),
        ("prompt.tools=missing.json", "cannot read prompt.tools"),
        ("prompt.chat_template_file=s.json", "never reads messages"),
        ("prompt.chat_template_file=llama.jinja output.tool_calls=true", "cannot be parsed"),
        ("prompt.chat=false output.messages=true", "needs a chat template"),
        ("output.parse_json=tool_calls sampling.json_schema=s.json", "another column's name"),
        ("output.parse_json=answer", "sampling.json_schema"),
        ("output.parse_json=Error sampling.json_schema=s.json", "two columns named 'Error'"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_written(jobs, settings, cause):
    write_prompts(count=1)
    Path("s.json").write_text('{"type": "string"}')
    Path("llama.jinja").write_text(published_template("llama3_1"))
    assert cause in jobs.run(*settings.split(), status=2)
    assert not Path("out").exists()


def test_json_is_parsed_after_a_thinking_budget_without_a_reasoning_column(jobs):
    pq.write_table(pa.table({"prompt": ["Well? <think>"]}), "in.parquet")
    Path("s.json").write_text('{"enum": [7]}')
    settings = ["sampling.json_schema=s.json", "output.parse_json=number", "prompt.chat=false"]
    jobs.run(*settings, "sampling.max_thinking_tokens=3", "sampling.max_tokens=40")
    (row,) = read_rows()
    assert "</think>" in row["completion"] and row["number"] == 7
