import random
from datetime import datetime
from inspect import signature

import pyarrow as pa
import pytest

from batchspec import BatchspecError
from batchspec.text.encode import PromptEncoder
from batchspec.text.template import TemplatePrompts
from batchspec.text.truncate import Truncation
from tiny_models import BOS, make_tokenizer

CHAT = [{"role": "user", "content": "hi"}]


def encode(prompt, tokenizer=None, **options):
    return PromptEncoder(tokenizer or make_tokenizer(), **options).encode([prompt])[0]


def render(template, **columns):
    batch = pa.record_batch(columns)
    prompts = TemplatePrompts(template, batch.schema, seed=0, version=2).of(
        batch, range(len(batch))
    )
    return [str(prompt) for prompt in prompts]


def test_chat_ids_are_the_templates_own_with_one_bos():
    tokenizer = make_tokenizer()
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encode("hi") == encode(CHAT) == expected
    assert expected.count(BOS) == 1


def test_raw_text_has_one_bos_unless_switched_off():
    plain = encode("hi", chat=False, add_special_tokens=False)
    assert BOS not in plain
    assert encode("hi", chat=False) == encode("<s>hi", chat=False) == [BOS, *plain]
    assert encode("<s>hi", chat=False, add_special_tokens=False) == [BOS, *plain]
    assert encode("hi", make_tokenizer(chat_template=None)) == [BOS, *plain]


def test_a_system_prompt_goes_first_and_never_replaces_the_rows_own():
    with_system = [{"role": "system", "content": "be brief"}, *CHAT]
    assert encode("hi", system="be brief") == encode(with_system)
    assert "has a system message" in str(encode(with_system, system="other"))


@pytest.mark.parametrize(
    ("template", "options"),
    [(None, {"chat": True}), (None, {"system": "x"}), ("x", {"add_special_tokens": True})],
)
def test_an_option_that_cannot_apply_is_refused(template, options):
    with pytest.raises(BatchspecError, match=f"prompt.{next(iter(options))}"):
        PromptEncoder(make_tokenizer(template), **options)


def test_a_chat_template_sees_the_jobs_date_not_the_clock():
    tokenizer = make_tokenizer("{{ strftime_now('%-d %b %Y') }}")
    assert tokenizer.decode(encode("hi", tokenizer, now=datetime(1999, 1, 1))) == "1 Jan 1999"


def test_a_rows_text_is_never_evaluated():
    assert render("Say {{ text }}", text=["{{ 7 * 7 }} ${x}"]) == ["Say {{ 7 * 7 }} ${x}"]


def test_columns_with_awkward_names():
    assert render("{{ row['my text'] }} {{ range }}", **{"My Text": ["a"], "range": [2]}) == ["a 2"]


def test_a_null_or_a_forbidden_attribute_fails_the_row():
    good, null = render("{{ text }}!", text=["a", None])
    assert (good, null.split(":")[0]) == ("a!", "template_error")
    assert render("{{ text or 'none' }}", text=[None]) == ["none"]
    assert "unsafe" in render("{{ text.__class__ }}", text=["a"])[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ txet }}", r"'txet', but the input's columns are \['text'\]"),
        ("{{ row['txet'] }}", "'txet', but the input's columns"),
        ("{{ text", "line 1"),
        ("Say {text}", "write {{ text }}"),
    ],
)
def test_a_broken_template_is_refused_at_the_start(template, message):
    with pytest.raises(BatchspecError, match=message):
        render(template, text=["a"])


def test_an_undefined_field_fails_the_row_even_in_a_condition():
    for template in ("{{ doc.titel }}", "{% if doc.titel %}x{% endif %}", "{{ row[doc.title] }}"):
        assert render(template, doc=[{"title": "a"}])[0].startswith("template_error: ")


def test_a_template_can_neither_change_a_row_nor_read_a_file():
    for template in ("{{ items.append(1) }}", "{% include 'README.md' %}{{ items }}"):
        assert render(template, items=[[0]])[0].startswith("template_error: ")


def test_messages_and_system_prompts_are_never_evaluated():
    text = "{{ bos_token }}{% if %}"
    shown = make_tokenizer().decode(encode(text, system=text))
    assert shown == f"<s>[system]{text}<|end|>[user]{text}<|end|>[assistant]"


def test_a_chat_template_gets_the_arguments_that_it_reads_and_no_others():
    tokenizer = make_tokenizer(
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}"
        "{% endfor %}{% if enable_thinking is false %}!{% endif %}{{ strftime_now('%Y') }}"
    )
    now, off = datetime(1999, 1, 1), {"enable_thinking": False}
    assert tokenizer.decode(encode("hi", tokenizer, now=now, chat_template_kwargs=off)) == "hi!1999"
    for name in ("enable_thinkng", "m", "content"):
        with pytest.raises(BatchspecError, match=r"never reads; it takes enable_thinking$"):
            PromptEncoder(tokenizer, chat_template_kwargs={name: False})
    with pytest.raises(BatchspecError, match="needs a chat template"):
        PromptEncoder(tokenizer, chat=False, chat_template_kwargs=off)


def test_no_argument_can_take_a_parameter_of_apply_chat_template():
    tokenizer = make_tokenizer()
    for name in signature(tokenizer.apply_chat_template).parameters.keys() - {"kwargs"}:
        with pytest.raises(BatchspecError, match=f"cannot set {name}"):
            PromptEncoder(tokenizer, chat_template_kwargs={name: 1})


def test_only_an_assistants_message_is_continued():
    begun = [*CHAT, {"role": "assistant", "content": "Well, "}]
    shown = make_tokenizer().decode(encode(begun, continue_final_message=True))
    assert shown == "<s>[user]hi<|end|>[assistant]Well, "
    for prompt in ("hi", CHAT, [5]):
        assert "continue_final_message" in str(encode(prompt, continue_final_message=True))


@pytest.mark.parametrize(
    ("side", "kept"), [("left", [0, 7, 8, 9]), ("middle", [0, 1, 8, 9]), ("right", [0, 1, 2, 3])]
)
def test_which_tokens_truncation_keeps(side, kept):
    assert Truncation(side, 4, bos=0)(list(range(10))) == kept
    assert Truncation(side, 10, bos=0)(list(range(10))) == list(range(10))


ORDER = {"items": ["tea", "l'é & <b> 中"], "id": 7}
ITEMS = '["tea", "l\'é & <b> 中"]'


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ order.items }}", ITEMS),
        ("{{ order.items | tojson }}", ITEMS),
        ("{{ '' ~ order.items }}", ITEMS),
        ("{{ order.items | string | trim }}", ITEMS),
        ("{{ '%s' % order.items }}", ITEMS),
        ("{{ '%s %03d' | format(order.items, order.id) }}", ITEMS + " 007"),
        ("{{ '{} {n:.1f}'.format(order.items, n=order.id) }}", ITEMS + " 7.0"),
        ("{{ [order] | join(attribute='items') }}", ITEMS),
        ("{{ [order] | map(attribute='items') | first }}", ITEMS),
        ("{{ order | tojson }}", f'{{"items": {ITEMS}, "id": 7}}'),
        ("{% for k, v in order.items() %}{{ loop.index }}{{ k }}{% endfor %}", "1items2id"),
        ("{{ order.get('x', order.items[0].upper()) }} {{ order.id % 4 }}", "TEA 3"),
        ("{{ order.values is defined }} {{ order['keys'] | default('-') }}", "False -"),
    ],
)
def test_a_template_sees_fields_and_prints_them_as_json(template, text):
    assert render(template, order=[ORDER]) == [text]


@pytest.mark.parametrize(
    "expression",
    [
        *("order.values", "order['keys']", "order.items[0].title", "order.keys()", "range", "self"),
        *("order.items | map('upper')", "'' ~ note", "[note] | join", "note | upper", "lipsum()"),
    ],
)
def test_no_python_object_reaches_a_prompt(expression):
    (text,) = render(f"{{{{ {expression} }}}}", order=[ORDER], note=[None])
    assert text.startswith("template_error: ")


def test_arrows_maps_and_bytes_print_as_their_data():
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    assert render("{{ tags.a }} {{ raw }}", tags=tags, raw=["é".encode()]) == ["1 é"]


def test_a_random_choice_follows_the_seed_and_the_row():
    def drawn(seed, rows):
        batch = pa.record_batch({"text": [""] * len(rows)})
        template = "{{ text }}{{ ['a', 'b'] | random }}{{ ['a', 'b'] | random }}"
        return TemplatePrompts(template, batch.schema, seed, version=2).of(batch, rows)

    assert set(drawn(0, range(40))) == {"aa", "ab", "ba", "bb"}
    assert drawn(0, range(40))[20:] == drawn(0, range(20, 40)) != drawn(1, range(20, 40))


@pytest.mark.parametrize("side", ["left", "middle", "right"])
def test_a_huge_prompt_is_truncated_without_being_tokenized_whole(side, monkeypatch):
    monkeypatch.setattr("batchspec.text.encode._FREE_CHARACTERS", 1000)
    rng, tokenizer = random.Random(0), make_tokenizer()
    text = "".join(rng.choices(["a", "é", " ", "中", "<|end|>"], k=80_000))
    encoder, truncation = PromptEncoder(tokenizer), Truncation(side, 100, BOS)
    (whole,) = encoder.encode([text])
    ((kept, removed),) = encoder.encode_truncated([text], truncation)
    assert kept == truncation(whole)
    assert removed == pytest.approx(len(whole) - 100, rel=0.02)
    read = []
    ends, _ = truncation.without_middle("a" * 10**7, lambda part: read.append(part) or len(part))
    assert len(ends) + sum(map(len, read)) < 10**5
