"""Structured output: what finishes is valid, and a mask depends on its node's prefix alone."""

import json
import random
import re
from functools import partial

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, hf
from tokenizers import normalizers

from batchspec import BatchspecError, Engine, Sampling
from batchspec.core.work import Reply, Start
from batchspec.engine.logits.grammars import Grammars
from batchspec.engine.request_grammar import BitmaskFiller, CompiledGrammar, Tree
from batchspec.engine.schedule.budget import AutoBudget
from tiny_models import END_OF_TURN, EOS, VOCAB, make_tokenizer, save_model

SMALL = {"dtype": "float32", "max_requests": 8, "kv_cache_tokens": 2048, "draft_tokens": 3}
SCHEMA = {
    "type": "object",
    "properties": {
        "why": {"type": "string", "maxLength": 6},
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "$defs": {"tag": {"enum": ["é", None, 'a"b']}},
    "required": ["why", "score", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny, **SMALL)


def texts(engine, **settings):
    completions = engine.generate(["Go"], Sampling(n=8, max_tokens=150, **settings))
    assert {c.finish_reason for c in completions} == {"stop"}
    return [c.text for c in completions]


def test_json_is_valid_and_cannot_loop_on_whitespace(engine, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    loose = SCHEMA | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}}
    (path := tmp_path / "schema.json").write_text(json.dumps(loose), "utf-8-sig")
    blanks = dict.fromkeys(make_tokenizer().encode(" \n\t\r")[1:], 100)
    for settings in ({"json_schema": SCHEMA}, {"json_schema": path, "logit_bias": blanks}):
        for text in texts(engine, **settings):
            jsonschema.validate(value := json.loads(text), SCHEMA)
            assert list(value) == ["why", "score", "tags"]


@pytest.mark.parametrize("regex", [r"\d{2,4}/[à-ü]\w", r"^(yes|no)\.\n$", "</s>|<s>"])
def test_text_matches_the_regex(engine, regex):
    found = texts(engine, regex=regex, temperature=3)
    assert all(re.fullmatch(regex, text, re.ASCII) for text in found)
    assert len(set(found)) > 1


def test_a_choice_is_literal_text(engine):
    choices = ["a", "a.*", ' "b"\n', "\\🙂"]
    assert set(texts(engine, choices=choices, temperature=50, seed=2)) <= set(choices)
    for choice in choices:
        assert set(texts(engine, choices=[choice])) == {choice}


def test_no_token_that_leaves_no_text_is_allowed(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["[INST]"], special_tokens=True)
    engine = Engine(save_model(tmp_path, tokenizer=tokenizer, vocab_size=300), **SMALL)
    silent = {0: 100, END_OF_TURN: 100, VOCAB: 100, 280: 100}
    assert {len(t) for t in texts(engine, regex="[ -~]{9}", logit_bias=silent)} == {9}


def test_dictated_text_is_spelled_out_whatever_the_tokenizer_would_make_of_it(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    engine = Engine(save_model(tmp_path, tokenizer=tokenizer, vocab_size=260), **SMALL)
    for text in ("a</s>b", "a<think>b", "e\u0301"):
        assert set(texts(engine, choices=[text])) == {text}
        assert set(map(json.loads, texts(engine, json_schema={"const": text}))) == {text}


def test_the_draft_budget_hears_what_masks_cost(tiny, monkeypatch):
    heard = []
    monkeypatch.setattr(AutoBudget, "learn", lambda *arguments: heard.append(arguments[-1]))
    # Only on a CPU does the step wait for all of the masks' time.
    engine = Engine(tiny, device="cpu", **SMALL | {"draft_tokens": "auto"})
    engine.generate(["Go"], Sampling(max_tokens=3, regex="a{20}"))
    assert heard
    assert all(0 < s.mask_seconds <= s.stall_seconds < s.target_seconds for s in heard)
    heard.clear()
    engine.generate(["Go"], Sampling(max_tokens=3))
    assert {(s.mask_seconds, s.stall_seconds) for s in heard} == {(0, 0)}


def test_a_row_that_is_cut_off_says_so(engine):
    (done,) = engine.generate(["Go"], Sampling(json_schema=SCHEMA, max_tokens=4))
    assert (done.text, done.finish_reason) == ('{"wh', "length")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, r'"uniqueItems"]$'),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not supported"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"items": {"enum": [1, 2**53 + 1]}}}, "would be rounded"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "repeating a key"),
        ({"json_schema": "missing.json"}, "cannot read sampling.json_schema=missing.json"),
        ({"json_schema": "{broken"}, "cannot read sampling.json_schema"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a", "choices": ["a"]}, "not both"),
        ({"regex": "a", "stop": "x"}, "sampling.stop cannot be set with sampling.regex"),
        ({"choices": []}, "list of non-empty strings"),
    ],
)
def test_what_cannot_be_kept_is_refused_without_a_model(settings, message):
    with pytest.raises(BatchspecError, match=message):
        Sampling(**settings)


def test_a_grammar_with_no_first_token_is_refused(engine):
    with pytest.raises(BatchspecError, match="not supported: the structure allows no"):
        engine.generate(["Go"], Sampling(json_schema={"$ref": "#"}))


def test_a_dead_end_fails_its_row_alone(engine):
    schema = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}}
    schema["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    each = [Sampling(json_schema=schema), Sampling(choices=["fine"])]
    failed, fine = engine.generate(["Go", "Go"], each)
    assert failed.error.startswith("grammar_failed")
    assert fine.text == "fine"


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    "structure",
    [
        ("json_schema", json.dumps(SCHEMA)),
        ("regex", "(ab|é)*c?"),
        ("regex", "(ab|é)*c?", Reply(start=Start.THINKING, tags=("(", ")"))),
        ("choices", ("a", "bc"), Reply(start=Start.THINKING, tags=("(", "<s>"))),
    ],
)
def test_a_nodes_mask_is_that_of_a_new_guide_on_its_prefix(structure):
    grammar_states = Grammars(make_tokenizer(), VOCAB, (EOS, END_OF_TURN)).grammar_states(
        *structure
    )
    masker, rng = BitmaskFiller(), random.Random(0)

    def afresh(prefix):
        masks = np.zeros((1, 9), np.int32)
        masker.fill([Tree(grammar_states(), prefix, 0, [], [])], masks)
        return allowed(masks[0])

    for _ in range(30 if len(structure) == 2 else 3):  # Random thinking is long.
        grammar, output = grammar_states(), []
        while not {EOS, END_OF_TURN} & set(output):
            paths, ancestors, reachable, chain = [[]], [0], [True], rng.random() < 0.5
            for draft in range(rng.randrange(6)):
                parent = draft if chain else rng.randrange(draft + 1)
                good = afresh(output + paths[parent]) if reachable[parent] else []
                token = rng.choice(good if good and rng.random() < 0.8 else range(VOCAB))
                paths.append([*paths[parent], token])
                ancestors.append(ancestors[parent] | 1 << draft)
                reachable.append(token in good and token not in (EOS, END_OF_TURN))
            masks = np.full((len(paths), 9), -1, np.int32)
            masker.fill(
                [Tree(grammar, output, 0, [p[-1] for p in paths[1:]], ancestors[1:])], masks
            )
            nodes = [node for node in range(len(paths)) if reachable[node]]
            assert [allowed(masks[n]) for n in nodes] == [afresh(output + paths[n]) for n in nodes]
            node = rng.choice(nodes)
            output = [*output, *paths[node], rng.choice(allowed(masks[node]))]


def limited(grammar, **limits):
    options = {"log_level": 0, "limits": LLParserLimits(**limits)}
    new_matcher = partial(LLMatcher, hf.from_tokenizer(make_tokenizer()), grammar, **options)
    return CompiledGrammar(new_matcher, VOCAB)


@pytest.mark.parametrize("ancestors", [[], [1, 3, 7], [1, 2, 6]], ids=["roots", "chains", "trees"])
def test_requests_that_fill_their_shared_lexer_do_not_fail(ancestors):
    """Nearly every token makes a new state, and no request alone reaches the limit."""
    a, b, c = make_tokenizer().encode("abc")[1:]
    grammar_states = limited(LLMatcher.grammar_from_regex("[ab]*a[ab]{12}c"), max_lexer_states=400)
    rng, masker = random.Random(0), BitmaskFiller()
    requests = [(grammar_states(), []) for _ in range(80)]
    assert len({grammar.start for grammar, _ in requests}) == 2
    for _ in range(30):
        masks, trees = np.zeros((4 * len(requests), 9), np.int32), []
        for i, (grammar, output) in enumerate(requests):
            drafts = rng.choices([a, b], k=len(ancestors))
            trees.append(Tree(grammar, output, 4 * i, drafts, ancestors))
        masker.fill(trees, masks)
        for tree in trees:
            for node, bits in enumerate([0, *ancestors], tree.first):
                text = tree.output + [t for j, t in enumerate(tree.drafts) if bits >> j & 1]
                may_end = len(text) >= 13 and text[-13] == a
                assert allowed(masks[node]) == [a, b, c][: 2 + may_end]
            tree.output.append(rng.choice([a, b]))


def test_a_request_needs_no_others_to_have_built_its_lexers_states():
    """With the library's default fuel, this fails unless earlier masks have cached states."""
    tokenizer, masks = make_tokenizer(), np.zeros((1, 9), np.int32)
    grammars = Grammars(tokenizer, VOCAB, (EOS,))
    grammar = grammars.grammar_states("regex", r"(\w{1,60} ?){50,600}\.")()
    a, output, masker = tokenizer.encode("a")[1], [], BitmaskFiller()
    for _ in range(150):
        masker.fill([Tree(grammar, output, 0, [], [])], masks)
        assert a in allowed(masks[0])
        output.append(a)


def test_a_draft_on_which_the_library_gives_up_spoils_no_other_node():
    tokenizer = make_tokenizer()
    a, b = tokenizer.encode("ab")[1:]
    wide = " | ".join(f'"x" "{n}" tail' for n in range(40))
    grammar = f'start: "a" wide | "b" "b"\nwide: {wide}\ntail: "."'
    grammar = limited(grammar, max_items_in_row=20)()
    masks, masker = np.zeros((2, 9), np.int32), BitmaskFiller()
    masker.fill([Tree(grammar, [], 0, [a], [1])], masks)
    assert [allowed(mask) for mask in masks] == [[a, b], []]
    assert grammar.failure
    masker.fill([Tree(grammar, [b], 0, [b], [1])], masks)
    assert [allowed(mask) for mask in masks] == [[b], [EOS]]


@pytest.mark.parametrize("kind", ["text", "added", "special"])
@pytest.mark.parametrize(
    ("structure", "answer"),
    [
        (("choices", ("no", " yes")), " yes"),
        (("regex", "a+"), "aa"),
        (("json_schema", '{"type": "array"}'), "[1]"),
    ],
)
def test_thinking_is_free_and_the_structure_follows_it(kind, structure, answer):
    tokenizer, tags = make_tokenizer(), ("<think>", "</think>")
    tokenizer.add_tokens([] if kind == "text" else list(tags), special_tokens=kind == "special")
    grammars = Grammars(tokenizer, len(tokenizer), (EOS,))

    def accepts(start, text):
        grammar = grammars.grammar_states(*structure, Reply(start=start, tags=tags))()
        ids, masks = tokenizer.encode(text + "</s>")[1:], np.zeros((1, 9), np.int32)
        for i, token in enumerate(ids):
            BitmaskFiller().fill([Tree(grammar, ids[:i], 0, [], [])], masks)
            if token not in allowed(masks[0]):
                return False
        return True

    for thinking in ("</think>", "é </thi {\n</think>\n\n"):
        assert accepts(Start.THINKING, thinking + answer)
    for text in (answer, "a</think>", f"a</think>b{answer}", f"</think>a</think>{answer}"):
        assert not accepts(Start.THINKING, text)
    if kind != "text":
        assert accepts(Start.EITHER, answer) and accepts(Start.EITHER, f"<think>x</think>{answer}")
        assert not accepts(Start.EITHER, f"x</think>{answer}")
