"""Where a completion ends when the end falls inside a run of accepted drafts.

The model recites a fixed text and drafts for itself: one token from prefill, then runs of five.
"""

import json

import pytest

from batchspec import Engine, Sampling
from tiny_models import END_OF_TURN, EOS, make_tokenizer, save_reciter

SMALL = {"dtype": "float32", "max_requests": 2, "kv_cache_tokens": 512}
TEXT = "abcdefghijklmnop"


def ids(text):
    return make_tokenizer()(text, add_special_tokens=False)["input_ids"]


def both_ways(folder, draft_folder=None):
    """A function that generates with and without drafts, and returns the drafted completion."""
    plain = Engine(folder, drafter="none", **SMALL)
    drafted = Engine(
        folder, drafter="model", draft_model=draft_folder or folder, draft_tokens=4, **SMALL
    )

    def generate(prompt="?", **settings):
        sampling = Sampling(**{"temperature": 0, "max_tokens": 30} | settings)
        (ours,), (expected,) = (
            e.generate([prompt], sampling, chat=False) for e in (drafted, plain)
        )
        for field in ("text", "token_ids", "finish_reason", "error"):
            assert getattr(ours, field) == getattr(expected, field)
        assert ours.num_steps + ours.num_accepted_draft_tokens == ours.completion_tokens
        return ours

    return generate


@pytest.fixture(scope="module")
def recite(tmp_path_factory):
    return both_ways(save_reciter(tmp_path_factory.mktemp("reciter"), [*ids(TEXT), EOS]))


@pytest.mark.parametrize("length", range(1, 8))
def test_an_eos_at_each_place_in_a_run(recite, length):
    completion = recite(prompt=TEXT[-length - 1])
    assert (completion.text, completion.finish_reason) == (TEXT[-length:], "stop")
    assert completion.token_ids == [*ids(TEXT[-length:]), EOS]


@pytest.mark.parametrize("cap", range(1, 12))
def test_the_cap_bounds_the_output_and_its_statistics(recite, cap):
    completion = recite(max_tokens=cap)
    assert (completion.text, completion.finish_reason) == (TEXT[:cap], "length")
    assert completion.num_steps == 1 + (cap + 3) // 5
    assert completion.num_draft_tokens == completion.num_accepted_draft_tokens


@pytest.mark.parametrize(
    ("stop", "text", "tokens", "histogram"),
    [
        (["a"], "", 1, []),
        (["cd"], "ab", 4, [0, 0, 1]),  # inside one run
        (["efgh"], "abcd", 8, [0, 1, 0, 0, 1]),  # across two
        (["bcde", "d"], "abc", 4, [0, 0, 1]),  # the first to be complete wins
        (["d", "bcd"], "a", 4, [0, 0, 1]),
    ],
)
def test_text_ids_and_counts_end_at_a_stop_string_together(recite, stop, text, tokens, histogram):
    completion = recite(stop=stop)
    assert (completion.text, completion.finish_reason) == (text, "stop")
    assert completion.token_ids == ids(TEXT[:tokens])
    assert completion.acceptance_histogram == histogram


@pytest.mark.parametrize(
    ("stop", "tokens", "reason"), [("c", 3, "stop"), ("e", 5, "stop"), ("f", 5, "length")]
)
def test_a_stop_string_and_the_cap_in_one_step(recite, stop, tokens, reason):
    completion = recite(stop=stop, max_tokens=5)
    assert (completion.completion_tokens, completion.finish_reason) == (tokens, reason)


def test_a_stop_string_and_an_eos_in_one_step(recite):
    before = recite(prompt="l", stop="p")
    assert (before.text, before.token_ids) == ("mno", ids("mnop"))
    after = recite(prompt="l", stop="a")
    assert (after.text, after.token_ids) == ("mnop", [*ids("mnop"), EOS])


def test_ignore_eos_runs_to_the_cap_and_stop_strings_see_past_the_eos(recite):
    assert recite(prompt="n", ignore_eos=True, max_tokens=6).text == "opabc"
    assert recite(prompt="n", ignore_eos=True, stop="pa").text == "o"


def test_a_stop_string_of_several_bytes_a_character(tmp_path):
    completion = both_ways(save_reciter(tmp_path, ids("ab\né€cd")))(stop="\né€")
    assert (completion.text, completion.token_ids) == ("ab", ids("ab\né€"))


def test_every_eos_id_stops_even_when_sampling_is_overridden(tmp_path):
    folder = save_reciter(tmp_path, [*ids("abc"), END_OF_TURN, *ids("xy"), EOS])
    by_name = both_ways(folder)
    assert by_name().text == "abcxy"
    assert by_name(stop="<|end|>").token_ids == [*ids("abc"), END_OF_TURN]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END_OF_TURN]}))
    generate = both_ways(folder)
    assert generate().token_ids == [*ids("abc"), END_OF_TURN]
    assert generate(temperature=0.5, top_p=0.9).token_ids == [*ids("abc"), END_OF_TURN]
    assert generate(prompt="x").token_ids == [*ids("y"), EOS]


@pytest.mark.parametrize("draft_context", [32, 21])
def test_the_context_limit_shortens_drafts_and_ends_with_length(tmp_path, draft_context):
    target = save_reciter(tmp_path / "target", ids(TEXT), max_position_embeddings=32)
    draft = save_reciter(tmp_path / "draft", ids(TEXT), max_position_embeddings=draft_context)
    generate = both_ways(target, draft)
    for prompt_tokens, cap in [(18, 14), (18, 100), (31, 100)]:
        completion = generate(prompt=ids("?") * prompt_tokens, max_tokens=cap)
        assert (completion.text, completion.finish_reason) == (TEXT[: 32 - prompt_tokens], "length")
    assert generate(prompt=ids("?") * 32).error.startswith("prompt_too_long")


def test_a_request_that_outgrows_the_whole_cache_fails_alone(tmp_path):
    engine = Engine(save_reciter(tmp_path, ids(TEXT)), **SMALL | {"kv_cache_tokens": 32})
    prompts = [ids("?") * length for length in (40, 30, 13)]
    too_long, outgrows, fits = engine.generate(prompts, Sampling(temperature=0, max_tokens=20))
    assert too_long.error.startswith("kv_cache_too_small")
    assert outgrows.error.startswith("kv_cache_too_small")
    assert fits.completion_tokens == 20
