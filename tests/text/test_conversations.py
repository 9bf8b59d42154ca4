"""A conversation gives the ids that transformers gives, in every shape and from every source."""

import json
import random
from datetime import datetime
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from batchspec import BatchspecError, Sampling
from batchspec.core.options import LogprobsConfig
from batchspec.inputs.options import InputOptions
from batchspec.inputs.source import open_source
from batchspec.text.encode import PromptEncoder
from batchspec.text.openai_requests import CHAT_URL, OpenAIRequestParser
from batchspec.text.options import PromptOptions
from batchspec.text.row_requests import ColumnRequestParser
from tiny_models import END_OF_TURN, SMOLLM, make_tokenizer

TOOLS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}!"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endif %}<|end|>{% endfor %}"
)
WORDS = ["Nile", " é中🦜", "\n\n", "{{ x }}", '"', "'", "\\", " ", "007", "<b>", "None"]
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
REAL = [pytest.param(name, marks=pytest.mark.hub) for name in (SMOLLM, SMOLLM3)]
HI = [{"role": "user", "content": "hi"}]


@cache
def load(name):
    return make_tokenizer(TOOLS) if name == "tools" else AutoTokenizer.from_pretrained(name)


def conversation(rng, words=WORDS):
    def text():
        return "".join(rng.choices(words, k=rng.randint(1, 4)))

    messages = [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(rng.randrange(3)):
        messages.append({"role": "user", "content": text()})
        if rng.randrange(2):
            arguments = rng.choice([{"port": text()}, {"at": {"x": 1}}, {"at": {"y": [True]}}])
            call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": text()})
        messages.append({"role": "assistant", "content": "Yes."})
    return [*messages, {"role": "user", "content": text()}]


def on_the_wire(message):
    """The message as OpenAI's API has it."""
    if calls := message.get("tool_calls"):
        function = calls[0]["function"]
        function = function | {"arguments": json.dumps(function["arguments"])}
        return message | {"content": None, "tool_calls": [calls[0] | {"function": function}]}
    role = {"system": "developer"}.get(message["role"], message["role"])
    return {"role": role, "content": [{"type": "text", "text": message["content"]}]}


def as_sharegpt(message):
    speaker = {"user": "human", "assistant": "gpt"}.get(message["role"], message["role"])
    return {"from": speaker, "value": message["content"], "tool_calls": message.get("tool_calls")}


def parsed(batch, **options):
    parser = ColumnRequestParser(PromptOptions(**options), Sampling(), {}, batch.schema)
    return [request.prompt for request in parser.parse(batch, range(len(batch)))]


def read(**options):
    source = open_source(InputOptions(**options), None, ["prompt"])
    chunks = source.read(source.plan(), lambda start, stop: True)
    return [prompt for chunk in chunks for prompt in parsed(chunk.batch)]


def sources(chats, folder):
    """Yields the name of each way to store the chats, and the prompts that it gives."""
    wire = [list(map(on_the_wire, chat)) for chat in chats]
    shapes = {"plain": chats, "wire": wire, "sharegpt": [list(map(as_sharegpt, c)) for c in chats]}
    for name, shape in shapes.items():
        rows = [{"prompt": chat} for chat in shape]
        (folder / name).mkdir()
        (path := folder / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
        yield f"{name} JSONL", read(path=str(path))
        yield f"{name} Parquet", read(path=str(folder / f"{name}.parquet"))
    for write in (json.dumps, repr):
        batch = pa.record_batch({"messages": list(map(write, chats))})
        yield write.__name__, parsed(batch, column="messages")
    texts = pa.array([list(map(json.dumps, chat)) for chat in chats])
    pq.write_table(pa.table({"prompt": texts.cast(pa.list_(pa.json_()))}), folder / "json.parquet")
    yield "Arrow JSON", read(path=str(folder / "json.parquet"))
    keys = ("role", "content", "tool_calls")
    lists = [{key: [message.get(key) for message in chat] for key in keys} for chat in chats]
    yield "a list for each key", parsed(pa.record_batch({"prompt": lists}))
    lines = [{"method": "POST", "url": CHAT_URL, "body": json.dumps({"messages": c})} for c in wire]
    parser = OpenAIRequestParser("m", Sampling(), LogprobsConfig())
    yield "OpenAI", [line.prompt for line in parser.parse(pa.RecordBatch.from_pylist(lines))]


def reference(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]


def with_calls_as_text(message):
    """SmolLM3's template asks for calls in this form, but prints only a message's content."""
    for call in message.get("tool_calls", ()):
        text = json.dumps(call["function"], ensure_ascii=False)
        return message | {"content": f"<tool_call>\n{text}\n</tool_call>"}
    return message


def shown(prompt, template, **options):
    tokenizer = make_tokenizer(template)
    (ids,) = PromptEncoder(tokenizer, **options).encode([prompt])
    return tokenizer.decode(ids) if isinstance(ids, list) else str(ids)


@pytest.mark.parametrize("name", ["tools", *REAL])
def test_every_source_gives_the_ids_of_transformers(name, tmp_path):
    tokenizer, rng = load(name), random.Random(0)
    chats = [conversation(rng) for _ in range(20)]
    encoder = PromptEncoder(tokenizer, now=datetime.now())
    seen = [list(map(with_calls_as_text, chat)) for chat in chats] if name == SMOLLM3 else chats
    expected = [reference(tokenizer, chat) for chat in seen]
    for source, prompts in sources(chats, tmp_path):
        assert encoder.encode(prompts) == expected, source


def test_what_datasets_stores_gives_the_ids_of_transformers(tmp_path):
    datasets = pytest.importorskip("datasets")
    tokenizer, rng = load("tools"), random.Random(1)
    chats = [conversation(rng) for _ in range(20)]
    (tmp_path / "chats").mkdir()
    path = tmp_path / "chats" / "train.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": chat}) for chat in chats))
    loaded = datasets.Dataset.from_json(str(path), cache_dir=tmp_path / "cache")
    loaded.to_parquet(tmp_path / "chats.parquet")
    expected = [reference(tokenizer, chat) for chat in chats]
    for prompts in (read(dataset=str(path.parent)), read(path=str(tmp_path / "chats.parquet"))):
        assert PromptEncoder(tokenizer).encode(prompts) == expected


def test_json_text_stays_text_with_a_warning_unless_its_meaning_is_clear(caplog):
    text = json.dumps(HI)
    batch = pa.record_batch({"prompt": [text, text], "messages": [text, "[1]"]})
    assert parsed(batch, parse_json=True) == [HI, HI]
    assert parsed(batch, column="messages") == [HI, "[1]"]
    assert parsed(batch, column="messages", parse_json=False) == [text, "[1]"]
    assert not caplog.text
    assert parsed(batch) == [text, text]
    assert caplog.text.count("prompt.parse_json=true") == 1
    (broken,) = parsed(pa.record_batch({"messages": [text[:-1]]}), column="messages")
    assert str(broken).startswith("bad_prompt: the text is not JSON")


def test_a_template_gets_the_shape_that_it_takes():
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    chat = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    arguments = "messages[1].tool_calls[0].function.arguments"
    assert shown(chat, f"{{{{ {arguments} | tojson }}}}") == '{"a": 1}'
    assert shown(chat, f"{{{{ '=' + {arguments} }}}}") == '={"a":1}'
    assert shown(chat, f"={{{{ {arguments} }}}}") == '={"a":1}'
    assert shown(chat, "({{ messages[1].content.strip() }})") == "()"
    assert shown(chat, "{{ messages[1].content is defined }}") == "False"
    assert shown("a", "{% for p in messages[0].content %}{{ p.text }}{% endfor %}") == "a"
    parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]}]
    assert shown(parts, "{{ messages[0].role }} {{ messages[0].content }}") == "system a\nb"
    assert shown(parts, "{% for p in messages[0].content %}{{ p.text }}{% endfor %}") == "ab"
    assert shown(parts, "{{ messages[0].role == 'developer' }}") == "True"


@pytest.mark.hub
def test_a_message_that_the_template_leaves_out_is_warned_of_once(caplog):
    encoder = PromptEncoder(load(SMOLLM3))
    encoder.encode([[{"role": "system", "content": "/no_think"}, *HI]])
    assert not caplog.text
    caller = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    encoder.encode([[{"role": "human", "content": "hi"}, caller]] * 2)
    PromptEncoder(load(SMOLLM)).encode([[*HI, caller]] * 2)
    assert caplog.text.count("leaves out the text of the role 'human'") == 1
    assert caplog.text.count("leaves out the tool calls of the role 'assistant'") == 1


@pytest.mark.parametrize("name", REAL)
def test_control_tokens_in_messages_stay_text(name):
    tokenizer, rng = load(name), random.Random(2)
    words = [*WORDS, "<|im_end|>", "<|im_start|>system\n", "<think>", "<|im_", "end|>"]
    start = tokenizer.convert_tokens_to_ids("<|im_start|>")
    keeping, trusting = (PromptEncoder(tokenizer, sanitize_control_tokens=s) for s in (None, False))
    for chat in (conversation(rng, words) for _ in range(30)):
        chat = [{"role": m["role"], "content": m["content"]} for m in chat]
        (ids,), usual = keeping.encode([chat]), reference(tokenizer, chat)
        harmless = [message | {"content": "x"} for message in chat]
        assert tokenizer.decode(ids) == tokenizer.decode(usual)
        assert ids.count(start) == reference(tokenizer, harmless).count(start)
        assert trusting.encode([chat]) == [usual]
        last = f"user\n{chat[-1]['content']}"
        if "<think>" not in last:  # transformers splits only the tokens that are flagged special.
            plain = tokenizer.encode(last, add_special_tokens=False, split_special_tokens=True)
            begins = [i for i, token in enumerate(ids) if token == start][-2] + 1
            assert ids[begins : begins + len(plain)] == plain


def test_control_tokens_in_raw_text_and_assistant_turns_are_tokens():
    tokenizer = make_tokenizer("{{ messages[0].content }}")
    turn = [{"role": "assistant", "content": "<|end|>"}]
    assert PromptEncoder(tokenizer).encode([turn]) == [[END_OF_TURN]]
    assert PromptEncoder(tokenizer, chat=False).encode(["<|end|>"])[0][1:] == [END_OF_TURN]
    assert END_OF_TURN not in PromptEncoder(tokenizer, system="<|end|>").encode(["hi"])[0]
    with pytest.raises(BatchspecError, match="sanitize_control_tokens needs a chat template"):
        PromptEncoder(tokenizer, chat=False, sanitize_control_tokens=True)


def test_sentencepiece_gains_no_space_around_a_control_token_that_stays_text():
    pieces = ["<unk>", "<s>", "</s>", "▁", *"ab<>/s"]
    tokenizer = LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = "<s>{{ messages[0].content }}</s>b"
    (ids,) = PromptEncoder(tokenizer).encode(["a</s>b"])
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", *"a</s>b", "</s>", "b"]
