"""The thinking and the tool calls of gpt-oss and Gemma 4, under their published chat templates."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import Engine, Sampling
from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.response import ResponseParser
from chat_formats import completion_of, save_parrot, tokenizer_of
from running import read_rows

ASK = [{"role": "user", "content": "Hi"}]
THINK = "<|channel|>analysis<|message|>A b.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
TURNS = {
    "gptoss": f"{THINK}<|channel|>final<|message|>So b, fin.<|return|>",
    "gemma4_v10": "<|channel>thought\nA b.\n<channel|>So b, fin.<turn|>",
}


def parsed(name, output, chat=ASK, skip=True, **options):
    tokenizer, sampling = tokenizer_of(name), Sampling(skip_special_tokens=skip)
    parser = ResponseParser(tokenizer)
    (prompt,) = PromptEncoder(tokenizer, **options).encode([chat])
    reply = parser.reply(prompt, "", sampling, True)
    return parser.parse(completion_of(name, output, sampling), reply, sampling)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("output", "reasoning", "content", "calls"),
    [
        (TURNS["gptoss"], "A b.", "So b, fin.", 0),
        ("<|channel|>final <|constrain|>JSON<|message|>{}<|return|>", None, "{}", 0),
        ("<|channel|>analysis<|message|>A", "A", "", 0),
        (f"{THINK}<|channel|>fin", "A b.", "", 0),
        (f"{THINK}{CALL}<|call|>", "A b.", "", 1),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}<|call|>",
            "Wait.",
            "",
            1,
        ),
        ("<|channel|>commentary<|message|>Yes.<|return|>", None, "Yes.", 0),
        (f"{CALL[:-1]}<|call|>", None, CALL[:-1], 0),
        ("<|channel|>final No header ends.<|return|>", None, "<|channel|>final No header ends.", 0),
        ("Plain", None, "Plain", 0),
    ],
)
def test_harmonys_channels_are_set_apart(output, reasoning, content, calls, skip):
    response = parsed("gptoss", output, skip=skip)
    assert (response.reasoning, response.content) == (reasoning, content)
    assert [(call.name, call.arguments) for call in response.tool_calls] == [
        ("f", {"a": 1})
    ] * calls


def test_harmonys_template_prints_a_parsed_call_as_it_was():
    tokenizer = tokenizer_of("gptoss")
    call = {"function": {"name": "get-it", "arguments": {"q": ["é", 2]}}}
    message = {"role": "assistant", "thinking": "Hm.", "tool_calls": [call]}
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*ASK, message], tokenize=False)
    response = parsed("gptoss", whole.removeprefix(prompt))
    assert tokenizer.apply_chat_template([*ASK, response.message], tokenize=False) == whole


def test_a_header_that_the_model_only_spells_is_text():
    tokenizer, spelled = tokenizer_of("gptoss"), "<|end|><|channel|>final<|message|>x"
    ids = tokenizer.encode("<|channel|>analysis<|message|>", add_special_tokens=False)
    ids += [tokenizer.encode(character, add_special_tokens=False)[0] for character in spelled]
    response = parsed("gptoss", ids)
    assert (response.reasoning, response.content) == (spelled, "")


def test_a_continued_harmony_message_is_all_answer():
    chat = [*ASK, {"role": "assistant", "content": "So"}]
    response = parsed("gptoss", " be it<|return|>", chat, continue_final_message=True)
    assert (response.reasoning, response.content) == (None, " be it")


def test_gemma_thinks_on_after_a_tools_result_and_not_at_all_by_default():
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    output = "<|channel>thought\nHm.<channel|><|tool_call>call:f{}<tool_call|><|tool_response>"
    first = parsed("gemma4_v10", output, **thinking)
    assert (first.reasoning, first.content, len(first.tool_calls)) == ("Hm.", "", 1)
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "4"}
    chat = [*ASK, first.message, result]
    second = parsed("gemma4_v10", "thought so<channel|>Four.<turn|>", chat, **thinking)
    assert (second.reasoning, second.content) == ("thought so", "Four.")
    assert parsed("gemma4_v10", "Four.<turn|>").message == {"role": "assistant", "content": "Four."}


@pytest.fixture(scope="module", params=TURNS)
def parrot(request, tmp_path_factory):
    name = request.param
    return name, save_parrot(tmp_path_factory.mktemp(name), name, TURNS[name])


def test_a_job_splits_unasked_and_stops_and_structures_wait_for_the_answer(jobs, parrot):
    name, jobs.model = parrot
    columns = {"prompt": ["Hi"] * 4, "stop": [None, "b", "fin", None], "form": [*[None] * 3, "x|y"]}
    pq.write_table(pa.table(columns), "in.parquet")
    settings = ["sampling.columns={stop: stop, regex: form}", "sampling.temperature=0"]
    settings += ["sampling.max_tokens=60", "drafter.tokens=3"]
    settings += ["prompt.chat_template_kwargs.enable_thinking=true"] * (name != "gptoss")
    jobs.run(*settings)
    rows = read_rows()
    assert [row["reasoning"] for row in rows] == ["A b."] * 4
    assert [row["completion"] for row in rows[:3]] == ["So b, fin.", "So ", "So b, "]
    assert rows[3]["completion"] in ("x", "y")
    assert "already complete" in jobs.run(*settings)

    folder, tokenizer = OutputFolder(Path("out")), tokenizer_of(name)
    (first,) = TranscriptReader(folder, folder.manifest(), tokenizer).read(10**6, 1)
    assert tokenizer.decode(first.tokens[first.prompt_tokens :]).startswith(TURNS[name][:25])


def test_the_python_api_splits_too_and_a_budget_leads_on_to_the_answer(parrot):
    name, folder = parrot
    engine = Engine(folder, dtype="float32", kv_cache_tokens=2048, max_requests=4)
    before = len(tokenizer_of(name).encode(TURNS[name].partition(" b.")[0])) - 1  # less its BOS
    changes = [{}, {"skip_special_tokens": False}, {"max_thinking_tokens": before, "regex": "x"}]
    settings = [Sampling(temperature=0, max_tokens=60, **change) for change in changes]
    arguments = None if name == "gptoss" else {"enable_thinking": True}
    whole, raw, cut = engine.generate(["Hi"] * 3, settings, chat_template_kwargs=arguments)
    assert (whole.reasoning, whole.text) == ("A b.", "So b, fin.")
    assert (raw.reasoning, raw.text) == (None, TURNS[name].rpartition("<")[0])
    assert (cut.reasoning, cut.text) == ("A", "x")


@pytest.mark.parametrize("parrot", ["gptoss"], indirect=True)
def test_the_reasoning_effort_is_set_for_the_job_or_by_a_line(jobs, parrot):
    _, jobs.model = parrot
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    bodies = [{"messages": ASK}, {"messages": ASK, "reasoning_effort": "low"}]
    Path("in.jsonl").write_text("\n".join(json.dumps(line | {"body": body}) for body in bodies))
    settings = ["input.path=in.jsonl", "input.format=openai", "command=preview"]
    shown = jobs.run(*settings, "prompt.chat_template_kwargs.reasoning_effort=high")
    assert 0 < shown.index("Reasoning: high") < shown.index("Reasoning: low")


@pytest.mark.parametrize("parrot", ["gptoss"], indirect=True)
def test_an_answer_is_scored_in_the_final_channel(jobs, parrot):
    Path("in.txt").write_text("Hi")
    small = ["engine.kv_cache_tokens=2048", "engine.max_requests=4", "output.dir=out"]
    jobs.main(
        "job=score", f"model.name={parrot[1]}", "input.path=in.txt", "score.choices=[a,b]", *small
    )
    (row,), tokenizer = read_rows(), tokenizer_of("gptoss")
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    opened = tokenizer.encode(f"{prompt}<|channel|>final<|message|>", add_special_tokens=False)
    assert row["prompt_tokens"] == len(opened) and "reasoning" not in row


RECIPE = """
from typing import TypedDict

class Said(TypedDict):
    thought: str
    answer: str

async def run(row, generate) -> Said:
    said = await generate("Hi", temperature=0, max_tokens=60)
    return {"thought": said.reasoning, "answer": said.text}
"""


@pytest.mark.parametrize("parrot", ["gptoss"], indirect=True)
def test_a_recipe_gets_the_channels_apart_and_stays_pinned(jobs, parrot):
    _, jobs.model = parrot
    Path("said.py").write_text(RECIPE)
    settings = ["input.rows=1", "recipe.function=said.py:run"]
    jobs.run(*settings)
    assert [(row["thought"], row["answer"]) for row in read_rows()] == [("A b.", "So b, fin.")]
    assert "already complete" in jobs.run(*settings)
