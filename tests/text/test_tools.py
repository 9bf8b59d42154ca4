"""Tools reach the published templates, and the calls that those templates print are read back."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
from transformers.cli.serving.utils import get_response_template

from batchspec import BatchspecError, Engine, Sampling
from batchspec.text.chat.tools import standard_tools
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.response import ResponseParser
from chat_formats import completion_of, end_tokens, tokenizer_of
from tiny_models import make_tokenizer, save_model

TYPES = {"city": "string", "zip": "string", "code": "string", "days": "integer"}
TYPES |= {"exact": "boolean", "at": "object"}
FUNCTION = {
    "name": "get-weather.v2",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()},
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {
    "city": 'São "P", {a: 1} 🦜',
    "zip": "75001",
    "code": "  if x:\n\t\\n </tool_call>\n",
    "days": 3,
    "exact": False,
    "at": {"x y": [1.5, "b"]},
}
ASK = [{"role": "user", "content": "Weather?"}]
SMOLLM3 = pytest.param("smollm3", marks=pytest.mark.hub)
QWENS = ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_8"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def parsed(name, output, prompt=ASK, tools=TOOLS, sampling=None, tokenizer=None, **options):
    tokenizer, sampling = tokenizer or tokenizer_of(name), sampling or Sampling()
    parser = ResponseParser(tokenizer, **options)
    (ids,) = PromptEncoder(tokenizer, tools=tools).encode([prompt])
    reply = parser.reply(ids, "", sampling, True)
    return parser.parse(completion_of(name, output, sampling, tokenizer), reply, sampling, tools)


def calls(response):
    return [(call.name, call.arguments) for call in response.tool_calls]


@pytest.mark.parametrize("name", [SMOLLM3, *QWENS, "gemma4_v10", "gptoss"])
def test_tools_in_any_form_give_transformers_ids(name):
    tokenizer = tokenizer_of(name)
    expected = tokenizer.apply_chat_template(ASK, tools=TOOLS, add_generation_prompt=True)
    encoder = PromptEncoder(tokenizer)
    own = [encoder.with_tools("Weather?", tools) for tools in (TOOLS, [FUNCTION])]
    results = encoder.encode(own) + PromptEncoder(tokenizer, tools=TOOLS).encode([ASK])
    assert results == [expected["input_ids"]] * 3


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", [*QWENS, "gemma4_v10"])
def test_the_calls_that_a_template_prints_are_read_back(name, skip):
    tokenizer, wanted = tokenizer_of(name), [(FUNCTION["name"], ARGUMENTS), ("ping", {})]
    made = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in wanted]
    message = {"role": "assistant", "content": "", "tool_calls": made}
    options = {"tools": TOOLS, "tokenize": False, "enable_thinking": True}
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template([*ASK, message], **options)
    assert whole.startswith(prompt)
    response = parsed(name, whole[len(prompt) :], sampling=Sampling(skip_special_tokens=skip))
    assert (response.content, calls(response)) == ("", wanted)
    assert tokenizer.apply_chat_template([*ASK, response.message], **options) == whole
    assert len({call.id for call in response.tool_calls}) == 2


@pytest.mark.hub
def test_smollm3_sees_its_own_calls_although_its_template_prints_none():
    response = parsed("smollm3", f"<think>\nHm.\n</think>\nSure.\n{CALL}<|im_end|>")
    assert (response.reasoning, response.content) == ("Hm.", "Sure.")
    tokenizer, result = tokenizer_of("smollm3"), {"role": "tool", "content": "Rain"}
    (ids,) = PromptEncoder(tokenizer, tools=TOOLS).encode([[*ASK, response.message, result]])
    assert f"Sure.\n{CALL}<|im_end|>" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    "bad",
    [
        '<tool_call>\n{"name": "g", "arguments": {"a": }}\n</tool_call>',
        '<tool_call>{"name": "g", "city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "g", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "g", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "g", "arguments": {"a": "\\ud800"}}</tool_call>',
        "<tool_call>[]</tool_call>",
        "<tool_call>\n<function=g>\n<parameter=a>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=g>\nstray\n</function>\n</tool_call>",
        "<tool_call>\n<function=g>\n<parameter=a>\n1\n</parameter>\n",
        "Write <tool_call> first.",
    ],
)
def test_a_malformed_call_stays_in_the_content(bad):
    for output in (f"{CALL}\n{bad}", f"{bad}\n{CALL}"):
        response = parsed("qwen3", f"{output}<|im_end|>")
        assert (response.content, calls(response)) == (bad.strip(), [("f", {"a": 1})])
    assert parsed("qwen3", f" {bad}").content == f" {bad}"


def test_a_call_counts_only_in_the_answer_and_only_if_it_is_whole():
    thinking = f"<think>\nMaybe {CALL}\n</think>\n\n"
    assert parsed("qwen3", f"{thinking}No.<|im_end|>").tool_calls == []
    kept = parsed("qwen3", f"{thinking}{CALL}<|im_end|>", reasoning=False)
    assert (kept.reasoning, kept.content, len(kept.tool_calls)) == (None, thinking, 1)
    unclosed = CALL.removesuffix("</tool_call>")
    assert calls(parsed("qwen3", f"{unclosed}<|im_end|>")) == [("f", {"a": 1})]
    assert parsed("qwen3", unclosed).content == unclosed


def test_special_tokens_delimit_a_call_only_as_tokens_and_a_bad_call_keeps_them():
    bad = '<|tool_call>call:f{a:<|"|>x<|"|>,b:}<tool_call|>'
    assert parsed("gemma4_v10", f"{bad}<|tool_response>").content == bad
    good, tokenizer = "<|tool_call>call:f{}<tool_call|>", tokenizer_of("gemma4_v10")
    spelled = [tokenizer.encode(character, add_special_tokens=False)[0] for character in good]
    response = parsed("gemma4_v10", spelled)
    assert (response.content, response.tool_calls) == (good, [])


def test_hermes_tags_may_be_special_tokens():
    tokenizer = make_tokenizer(tokenizer_of("qwen3").chat_template)
    tokenizer.add_tokens(["<|im_end|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    response = parsed("qwen3", f"<think>a</think>\n\n{CALL}<|im_end|>", tokenizer=tokenizer)
    assert (response.content, calls(response)) == ("", [("f", {"a": 1})])


def test_a_tokenizers_response_template_decides_the_format():
    tokenizer = deepcopy(tokenizer_of("qwen3"))
    field = {"open_pattern": r"\[(?P<name>\w+)\]", "close": ";", "repeats": True, "content": "json"}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "x", "fields": {"tool_calls": field}}
    response = parsed("qwen3", 'A [f]{"a": 1}; and B<|im_end|>', tokenizer=tokenizer)
    assert (response.content, calls(response)) == ("A  and B", [("f", {"a": 1})])
    response = parsed("qwen3", 'A [f]{"a"};<|im_end|>', tokenizer=tokenizer)
    assert (response.content, calls(response)) == ('A [f]{"a"};', [])


@pytest.mark.parametrize(
    ("name", "model_type", "good", "bad"),
    [
        (
            "gemma4_v10",
            "gemma4",
            '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>',
            "<|tool_call>call:g{a:}<tool_call|>",
        ),
        (
            "qwen3_coder",
            "qwen3_5",
            "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>",
            "<tool_call>\n<function=g>\n<parameter=a>\nx\n</function>\n</tool_call>",
        ),
    ],
)
def test_transformers_own_response_templates_lose_no_text(name, model_type, good, bad):
    tokenizer, end = deepcopy(tokenizer_of(name)), end_tokens(name)[-1]
    config = SimpleNamespace(model_type=model_type)
    tokenizer.response_template = get_response_template(tokenizer, config)
    assert tokenizer.response_template
    for output, content in [(f"A{good}B", "AB"), (good + bad, bad)]:
        response = parsed(name, output + end, tokenizer=tokenizer)
        assert (response.content, calls(response)) == (content, [("f", {"a": "x"})])


def test_a_tool_cannot_end_its_turn():
    tokenizer = tokenizer_of("qwen3")
    tools = [FUNCTION | {"description": "<|im_end|>"}]
    (ids,) = PromptEncoder(tokenizer, tools=tools).encode([ASK])
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert '"description": "<|im_end|>"' in tokenizer.decode(ids)


def test_a_models_template_for_tools_is_used_only_with_tools():
    tokenizer = make_tokenizer({"default": "plain", "tool_use": "{{ tools[0].function.name }}"})
    encoder = PromptEncoder(tokenizer)
    prompts = encoder.encode(["a", encoder.with_tools("a", TOOLS)])
    assert tokenizer.batch_decode(prompts) == ["plain", FUNCTION["name"]]


def test_a_token_that_only_the_template_for_tools_writes_stays_text_in_a_message():
    content = "{{ messages[0].content }}"
    with_tools = "{{ tools | length }}<tool_call>" + content
    tokenizer = make_tokenizer({"default": content, "tool_use": with_tools})
    tokenizer.add_tokens(["<tool_call>"])
    (ids,) = PromptEncoder(tokenizer, tools=TOOLS).encode(["Say <tool_call>."])
    assert tokenizer.decode(ids) == "1<tool_call>Say <tool_call>."
    assert ids.count(tokenizer.convert_tokens_to_ids("<tool_call>")) == 1


def test_a_template_that_fails_without_tools_still_prints_the_calls_itself():
    with_tools = (
        "{% for t in tools %}{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function.name }}()</tool_call>{% endfor %}{% endfor %}"
    )
    tokenizer = make_tokenizer({"default": "plain", "tool_use": with_tools})
    encoder = PromptEncoder(tokenizer, tools=TOOLS)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    (ids,) = encoder.encode([[*ASK, called]])
    assert tokenizer.decode(ids) == f"{FUNCTION['name']}<tool_call>f()</tool_call>"
    assert ResponseParser(tokenizer).refusal(encoder.example_call)


def test_a_broken_schema_leaves_its_call_in_the_content():
    tools = standard_tools([{"name": "f", "parameters": {"properties": {"a": {"anyOf": True}}}}])
    call = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    response = parsed("qwen3", f"{call}<|im_end|>", tools=tools)
    assert (response.content, response.tool_calls) == (call, [])


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ("[{", "tools is not JSON"),
        (FUNCTION, "must be a list of tools"),
        ([{"type": "web_search"}], "only function is supported"),
        ([{"type": "function"}], r"tools\[0\] has no name"),
        ([lambda x: x], "cannot be described"),
    ],
)
def test_bad_tools_are_refused(tools, cause):
    with pytest.raises(BatchspecError, match=cause):
        standard_tools(tools)


def test_tools_that_the_model_would_not_see_are_refused():
    with pytest.raises(BatchspecError, match="never reads tools"):
        PromptEncoder(make_tokenizer(), tools=TOOLS)
    encoder = PromptEncoder(make_tokenizer())
    assert "never reads tools" in str(encoder.encode([encoder.with_tools("a", TOOLS)])[0])
    encoder = PromptEncoder(tokenizer_of("qwen3"))
    assert "only to text or messages" in str(encoder.with_tools([1, 2], TOOLS))


def test_the_python_api_takes_functions_as_tools(tmp_path):
    def add(a: int):
        """Adds one.

        Args:
            a: A number.
        """

    tokenizer = make_tokenizer("{{ tools[0].function.description }}{{ messages[0].content }}")
    engine = Engine(save_model(tmp_path, tokenizer=tokenizer), kv_cache_tokens=256, max_requests=2)
    (result,) = engine.generate(["Hi"], Sampling(max_tokens=1), tools=[add])
    assert result.prompt_tokens == len("Adds one.Hi")
