"""SentencePiece's habits: a dropped first space, and rare characters spelled as byte tokens."""

import random

import pytest
from transformers import LlamaTokenizer

from batchspec import Sampling
from batchspec.text.detokenize import Detokenizer, StopStrings

VOCAB = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    "a",
    "▁a",
    "b",
    "▁b",
]


@pytest.fixture(scope="module")
def text():
    vocab = {token: id_ for id_, token in enumerate(VOCAB)}
    return Detokenizer(LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("▁", "b")]))


def spelled(characters):
    return [3 + byte for byte in characters.encode()]


def test_a_completion_keeps_its_first_space(text):
    spaced, joined = [VOCAB.index("▁b"), VOCAB.index("▁a")], [VOCAB.index("a")]
    assert text.decode([spaced, joined, []]) == [" b a", "a", ""]
    assert StopStrings([" b"], text).find(spaced, 0) == 1


def test_a_stop_string_between_spelled_characters_is_found_at_once(text):
    assert StopStrings(["\n"], text).find(spelled("饕餮\n🦜🦜"), 0) == 7
    assert StopStrings(["🦜"], text).find(spelled("饕餮\n🦜🦜"), 0) == 11


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_character_cut_by_the_cap_takes_nothing_with_it(text, lost):
    assert text.decode([spelled("é\n\n🦜")[:-lost]]) == ["é\n\n"]


@pytest.mark.parametrize("skip", [True, False])
def test_a_new_turn_is_decoded_as_transformers_decodes_it(text, skip):
    rng, variant = random.Random(0), text.for_row(Sampling(skip_special_tokens=skip), True)
    pieces = [[1], [2], spelled("é"), spelled("\n"), *([i] for i in range(259, len(VOCAB)))]
    for _ in range(200):
        ids = [token for piece in rng.choices(pieces, k=rng.randrange(5)) for token in piece]
        assert variant.decode([ids]) == [text._tokenizer.decode(ids, skip_special_tokens=skip)]


def test_continued_text_and_a_structure_keep_their_first_space(text):
    for sampling, new_turn in [(Sampling(), False), (Sampling(choices=[" b"]), True)]:
        assert text.for_row(sampling, new_turn).decode([[VOCAB.index("▁b")]]) == [" b"]
