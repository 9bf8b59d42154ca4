"""OpenAI's batch files, in and out, against the `openai` package's types."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import (
    CompletionCreateParamsNonStreaming as ChatParams,
)
from openai.types.completion_create_params import CompletionCreateParamsNonStreaming as TextParams
from pydantic import TypeAdapter
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from batchspec.text.detokenize import token_bytes
from batchspec.text.encode import PromptEncoder
from batchspec.text.openai_requests import CHAT_URL, TEXT_URL, OpenAIRequestParser
from running import read_rows, write_prompts
from tiny_models import CHAT_TEMPLATE, make_tokenizer

HI = [{"role": "user", "content": "hi"}]
OPENAI = ["input.path=batch.jsonl", "input.format=openai"]
SCHEMA = {"properties": {"z": {"const": None}, "a": {"const": 1}}, "required": ["z", "a"]}
SCHEMA |= {"type": "object", "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": SCHEMA}}
TOKENIZER = make_tokenizer(CHAT_TEMPLATE + "{{ mood | default('') }}")


def line(name="x", url=CHAT_URL, **body):
    body = {"model": "m", **({"messages": HI} if url == CHAT_URL else {"prompt": "hi"}), **body}
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def parse(request, sampling=None, **logprobs):
    batch = pa.RecordBatch.from_pylist([request | {"body": json.dumps(request["body"])}])
    return OpenAIRequestParser("m", sampling or Sampling(), LogprobsConfig(**logprobs)).parse(
        batch
    )[0]


def rendered(request, **options):
    (prompt,) = PromptEncoder(TOKENIZER, **options).encode([parse(request).prompt])
    return TOKENIZER.decode(prompt) if isinstance(prompt, list) else str(prompt)


def write(*lines):
    texts = (item if isinstance(item, str) else json.dumps(item) for item in lines)
    Path("batch.jsonl").write_text("\n".join(texts))


def exported(path="out/openai_output.jsonl"):
    return [json.loads(text) for text in Path(path).read_text().splitlines()]


def test_openais_own_settings_are_honoured():
    shared = {"temperature": 0.5, "top_p": 0.9, "seed": 3, "stop": "x", "logit_bias": {"5": -100}}
    shared |= {"presence_penalty": 1, "frequency_penalty": 0.5}
    chat = line(**shared, max_completion_tokens=9, logprobs=True, top_logprobs=2, user="u", n=None)
    text = line(url=TEXT_URL, **shared, max_tokens=9, logprobs=2, echo=False, stream=False)
    for request, params in [(chat, ChatParams), (text, TextParams)]:
        assert TypeAdapter(params).validate_python(request["body"]).keys() == request["body"].keys()
        assert parse(request).sampling == Sampling(**shared, max_tokens=9)
        assert parse(request).logprobs_config == LogprobsConfig(logprobs=True, top_logprobs=2)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"top_k": 4, "min_p": 0.1, "repetition_penalty": 1.2}, None),
        ({"min_tokens": 2, "stop_token_ids": [7], "ignore_eos": True}, None),
        ({"response_format": FORMAT}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "text"}, "guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"choice": ["a"], "regex": None}}, {"choices": ["a"]}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
    ],
)
def test_structures_and_vllms_extras_are_honoured(body, expected):
    assert parse(line(**body)).sampling == Sampling(**expected or body)


def test_a_logprobs_field_that_a_line_leaves_out_is_the_jobs():
    job = {"logprobs": True, "top_logprobs": 5}
    assert parse(line(logprobs=True), **job).logprobs_config == LogprobsConfig(**job)
    assert parse(line(top_logprobs=2), **job).logprobs_config == LogprobsConfig(
        logprobs=True, top_logprobs=2
    )
    assert parse(line(logprobs=False), **job).logprobs_config == LogprobsConfig()


def test_the_text_format_lifts_the_jobs_structure():
    job, text = Sampling(choices=["a"], seed=1), {"type": "text"}
    assert parse(line(response_format=text), job).sampling == Sampling(seed=1)
    assert parse(line(response_format=text, stop="x"), job).sampling == Sampling(seed=1, stop="x")
    assert parse(line(seed=2), job).sampling == Sampling(choices=["a"], seed=2)


def test_the_url_decides_how_a_prompt_is_rendered():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "d"}, {"role": "assistant", "content": parts}]
    continued = line(messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert rendered(continued) == "<s>[system]d<|end|>[assistant]a\nb"
    assert rendered(line(add_generation_prompt=False)) == "<s>[user]hi<|end|>"
    job = {"chat_template_kwargs": {"mood": "calm"}}
    assert rendered(line(), **job).endswith("[assistant]calm")
    assert rendered(line(chat_template_kwargs={"mood": "!"}), **job).endswith("[assistant]!")
    assert rendered(line(url=TEXT_URL), **job) == "<s>hi"
    assert rendered(line(url=TEXT_URL, prompt=["hi"], add_special_tokens=False)) == "hi"
    assert rendered(line(url=TEXT_URL, prompt=[[0, 2]]), **job) == "<s><|end|>"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (line(url="/v1/embeddings"), "bad_row: POST /v1/embeddings is not supported"),
        (line() | {"method": "GET"}, "bad_row: GET"),
        (line(tools=[{"type": "function"}]), "bad_settings: tools[0] has no name"),
        (line(tools=[{"name": "f"}], tool_choice="required"), "bad_settings: tool_choice="),
        (line(tools=[{"name": "f"}], parallel_tool_calls=False), "bad_settings: parallel_tool_"),
        (line(tools=[{"name": "f", "strict": True}]), "bad_settings: a tool's strict"),
        (line(tools=[{"name": "f"}], guided_regex="a"), "bad_settings: a response format"),
        (line(stream=True), "stream=true is not supported"),
        (line(temprature=1), "temprature=1 is not supported"),
        (line(regex="a"), 'regex="a" is not supported'),
        (line(n=3), "sampling.n=3"),
        (line(n="2"), "n must be a whole number"),
        (line(max_tokens=1, max_completion_tokens=2), "differ"),
        (line(top_logprobs=2), "needs logprobs"),
        (line(guided_json="/etc/schema.json"), "cannot be read as JSON"),
        (line(guided_regex="a", response_format=FORMAT), "only one of guided_regex and"),
        (line(structured_outputs={"grammar": "x"}), "structured_outputs.grammar="),
        (line(response_format={"type": "json_schema"}), "response_format must"),
        (line(chat_template_kwargs={"tokenize": 1}), "cannot set tokenize"),
        (line(reasoning_effort="low"), "sets reasoning_effort, which the model's chat template"),
        (line(continue_final_message=True), "bad_messages: continue_final_message needs"),
        (line(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "'image_url'"),
        (line(messages=[3]), "message 0 has no role"),
        (line(messages="hi"), "no list of messages"),
        (line(url=TEXT_URL, prompt=["a", "b"]), "has 2 prompts"),
        (line(url=TEXT_URL, prompt=HI), "expected text or token ids"),
        (line(url=TEXT_URL, echo=True), "echo=true"),
    ],
)
def test_what_cannot_be_honoured_fails_the_line_by_name(request_, message):
    assert message in rendered(request_)


def test_a_batch_runs_in_shards_and_exports_in_the_inputs_order(jobs):
    write(
        line("long", max_tokens=30, logprobs=True, top_logprobs=2, ignore_eos=True),
        line("text", TEXT_URL, max_tokens=2, logprobs=1, n=1),
        "{broken",
        line("json", response_format=FORMAT, max_tokens=60),
        line("extra") | {"priority": 1},
        line("many", n=3),
    )
    job = [*OPENAI, "sampling.n=2", "shard.count=2"]
    assert "every line runs" in jobs.run(*job, "shard.index=1")
    jobs.main("job=export", "output.dir=out", status=75)
    assert not Path("out/openai_output.jsonl").exists()
    jobs.run(*job, "shard.index=0")
    assert "6 lines, of which 3 are errors" in jobs.main("job=export", "output.dir=out")

    lines, rows = exported(), read_rows()
    assert [x["custom_id"] for x in lines] == ["long", "text", None, "json", "extra", "many"]
    assert len({x["id"] for x in lines}) == 6
    assert [x["response"]["status_code"] for x in lines] == [200, 200, 400, 200, 400, 400]
    codes = [x["error"] and BatchError.model_validate(x["error"]).code for x in lines]
    assert codes == [None, None, "bad_row", None, "bad_row", "bad_settings"]

    chat = ChatCompletion.model_validate(lines[0]["response"]["body"], strict=True)
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (21, 60)
    for choice, row in zip(chat.choices, rows[:2], strict=True):
        assert (choice.index, choice.message.content) == (row["sample_index"], row["completion"])
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == row["logprobs"]
        assert {len(entry.top_logprobs) for entry in entries} == {2}
        spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert spelled == TOKENIZER.decode(row["token_ids"])
    (choice,) = Completion.model_validate(lines[1]["response"]["body"], strict=True).choices
    assert (choice.text, choice.finish_reason) == (rows[2]["completion"], "length")
    logprobs = choice.logprobs
    own = [top[token] for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True)]
    assert own == logprobs.token_logprobs == rows[2]["logprobs"]
    for choice in ChatCompletion.model_validate(lines[3]["response"]["body"]).choices:
        assert list(json.loads(choice.message.content).items()) == [("z", None), ("a", 1)]
        assert choice.logprobs is None

    folder = OutputFolder(Path("out"))
    transcripts = TranscriptReader(folder, folder.manifest(), make_tokenizer()).read(10**6, None)
    assert sorted(t.row_index for t in transcripts) == [0, 0, 1, 1, 3, 3]


def test_any_job_exports_and_only_an_earlier_export_is_replaced(jobs):
    write_prompts(count=3)
    jobs.run("output.reasoning=true", "output.logprobs=true")
    export = ["job=export", "output.dir=out"]
    for _ in range(2):
        assert "output.token_ids=true" in jobs.main(*export, "export.path=r.jsonl")
    assert [x["custom_id"] for x in exported("r.jsonl")] == ["row-0", "row-1", "row-2"]
    bodies = [ChatCompletion.model_validate(x["response"]["body"]) for x in exported("r.jsonl")]
    messages = [body.choices[0].message for body in bodies]
    assert [(m.content, m.reasoning) for m in messages] == [
        (row["completion"], None) for row in read_rows()
    ]
    for path in ("in.parquet", "out", "out/data/r.jsonl", "no/r.jsonl"):
        assert "export.path" in jobs.main(*export, f"export.path={path}", status=2)
    assert sorted(os.listdir()) == ["in.parquet", "out", "r.jsonl"]


def test_a_lines_logprobs_are_not_said_to_be_left_out(jobs):
    write(line(logprobs=True))
    jobs.run(*OPENAI, "output.top_logprobs=2")
    assert "left out" not in jobs.main("job=export", "output.dir=out")
    (choice,) = exported()[0]["response"]["body"]["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 2


def test_another_tokenizers_ids_are_found_before_anything_is_pinned(jobs):
    write(*[line(logit_bias={"50256": -100})] * 20)
    cause = "bad_settings: logit_bias names token 50256"
    assert cause in jobs.run(*OPENAI, "command=preview")
    assert cause in jobs.run(*OPENAI, status=2) and not Path("out").exists()


@pytest.mark.parametrize(
    ("job", "key"),
    [("report", "export.path"), ("status", "train.minutes"), ("export", "preview.rows")],
)
def test_another_commands_key_is_refused(jobs, job, key):
    printed = jobs.main(f"job={job}", "output.dir=out", f"{key}=1", status=2)
    assert f"{key} applies only to" in printed


def test_a_batch_file_needs_its_format_and_no_other_prompt(jobs):
    write(line())
    assert "set input.format=openai" in jobs.run(OPENAI[0], status=2)
    assert "does not apply" in jobs.run(*OPENAI, "prompt.column=body", status=2)
    write({"prompt": "hi"})
    assert "custom_id is missing" in jobs.run(*OPENAI, status=2)


def test_the_bytes_of_sentencepiece_tokens():
    backend = Tokenizer(models.BPE({"<s>": 0, "<0xC3>": 1, "▁é": 2}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    assert token_bytes(tokenizer) == {0: b"<s>", 1: b"\xc3", 2: " é".encode()}
