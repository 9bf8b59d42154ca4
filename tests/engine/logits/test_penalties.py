"""Penalties, biases and log-probabilities through the API, against transformers."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

from batchspec import BatchspecError, Engine, Sampling
from tiny_models import EOS, VOCAB, make_model, make_tokenizer, save_model, save_reciter

SMALL = {"dtype": "float32", "max_requests": 4, "kv_cache_tokens": 1024, "draft_tokens": 4}
PROMPTS = [[5, 6, 7] * 12, [9], [5, 6, 7] * 12 + [8]]
GREEDY = Sampling(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny, drafter="model", draft_model=tiny, **SMALL)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("penalty", [0.4, 1.5])
def test_the_repetition_penalty_is_transformers(engine, penalty):
    model, biases = make_model(), {6: 2.5, 100: 3.0}
    sampling = replace(GREEDY, repetition_penalty=penalty, logit_bias=biases)
    for prompt, completion in zip(PROMPTS, engine.generate(PROMPTS, sampling), strict=True):
        expected = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=24,
            repetition_penalty=penalty,
            sequence_bias=[[[token], bias] for token, bias in biases.items()],
            eos_token_id=VOCAB,
        )
        assert completion.token_ids == expected[0, len(prompt) :].tolist()


def test_presence_and_frequency_count_the_output_and_not_the_prompt(engine):
    model, sampling = make_model(), replace(GREEDY, presence_penalty=-4, frequency_penalty=0.9)
    for prompt, completion in zip(PROMPTS, engine.generate(PROMPTS, sampling), strict=True):
        output = completion.token_ids
        logits = logits_of(model, prompt + output)[len(prompt) - 1 : -1]
        for position, row in enumerate(logits):
            for token, count in Counter(output[:position]).items():
                row[token] -= -4 + 0.9 * count
        assert output == logits.argmax(1).tolist()
        assert max(Counter(output).values()) > 1


def test_the_models_own_repetition_penalty_applies_unless_one_is_set(tmp_path, engine):
    (save_model(tmp_path) / "generation_config.json").write_text(
        json.dumps({"repetition_penalty": 0.4})
    )
    own = Engine(tmp_path, **SMALL)

    def ids(engine, penalty):
        sampling = replace(GREEDY, repetition_penalty=penalty)
        return [c.token_ids for c in engine.generate(PROMPTS, sampling)]

    assert ids(own, None) == ids(engine, 0.4) != ids(engine, None) == ids(own, 1)


def test_min_tokens_holds_back_every_way_to_stop(tmp_path):
    a, b, c = make_tokenizer().encode("abc", add_special_tokens=False)
    save_reciter(tmp_path, [a, b, c])
    engine = Engine(tmp_path, **SMALL)

    def run(**settings):
        (done,) = engine.generate([[c]], Sampling(temperature=0, max_tokens=12, **settings))
        return done.text, done.completion_tokens, done.finish_reason

    assert run(stop_token_ids=[c]) == ("ab", 3, "stop")
    assert run(stop_token_ids=[c], ignore_eos=True, min_tokens=2) == ("ab", 3, "stop")
    assert run(stop_token_ids=[c], min_tokens=3, logit_bias={a: 1}) == ("ababab"[:4], 5, "stop")
    assert run(logit_bias={EOS: 1000}) == ("", 1, "stop")
    assert run(logit_bias={EOS: 1000}, min_tokens=7) == ("abcabca", 8, "stop")
    assert run(logit_bias={EOS: 1000}, min_tokens=12) == ("abc" * 4, 12, "length")
    assert run(stop="bc", min_tokens=2) == ("a", 3, "stop")
    assert run(stop="bc", min_tokens=3) == ("abca", 6, "stop")


def test_logprobs_are_transformers_whatever_the_sampling(engine):
    model = make_model()
    sampling = Sampling(temperature=0.5, top_k=9, max_tokens=20, n=2, frequency_penalty=1)
    wanted = {"logprobs": True, "top_logprobs": 5, "prompt_logprobs": True}
    plain, scored = (engine.generate(PROMPTS, sampling, **kw) for kw in ({}, wanted))
    assert [c.token_ids for c in plain] == [c.token_ids for c in scored]
    assert (plain[0].logprobs, plain[0].top_logprobs, plain[0].prompt_logprobs) == (None,) * 3
    assert sum(c.num_accepted_draft_tokens for c in scored) > 0
    for completion in scored:
        prompt = PROMPTS[completion.row_index]
        tokens = prompt + completion.token_ids
        table = logits_of(model, tokens)[:-1].log_softmax(1)
        chosen, top = table[range(len(table)), tokens[1:]], table[len(prompt) - 1 :].topk(5)
        assert completion.prompt_logprobs[0] is None
        ours = completion.prompt_logprobs[1:] + completion.logprobs
        assert ours == pytest.approx(chosen.tolist(), abs=1e-3)
        assert completion.top_token_ids == top.indices.tolist()
        assert torch.allclose(torch.tensor(completion.top_logprobs), top.values, atol=1e-3)


def test_the_least_top_p_is_greedy(engine):
    (least,), (greedy,) = (
        engine.generate([[9]], s) for s in (replace(GREEDY, temperature=1, top_p=1e-300), GREEDY)
    )
    assert least.token_ids == greedy.token_ids


def test_a_stop_string_cuts_the_logprobs_with_the_tokens(engine):
    sampling = replace(GREEDY, logit_bias={make_tokenizer().encode("a")[-1]: 100}, stop="aaa")
    (done,) = engine.generate([[9]], sampling, logprobs=True, top_logprobs=2)
    assert [len(x) for x in (done.token_ids, done.logprobs, done.top_logprobs)] == [3, 3, 3]


def test_each_prompt_can_have_its_own_settings(engine):
    each = [
        replace(GREEDY, max_tokens=5, repetition_penalty=0.3),
        Sampling(seed=3, n=2, max_tokens=9, regex="[ab]+"),
        Sampling(stop_token_ids=[VOCAB]),
    ]
    *together, failed = engine.generate(PROMPTS, each)
    alone = [c for i in (0, 1) for c in engine.generate([PROMPTS[i]], each[i], row_indices=[i])]
    assert [c.token_ids for c in together] == [c.token_ids for c in alone]
    assert failed.error.startswith("bad_settings: stop_token_ids names token 259")
    with pytest.raises(BatchspecError, match="3 prompts, but 2 sampling"):
        engine.generate(PROMPTS, each[:2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be"),
        ({"min_tokens": 5, "max_tokens": 4}, "above max_tokens"),
        ({"stop_token_ids": ["</s>"]}, "list of token ids"),
        ({"logit_bias": {"cat": 1}}, "not 'cat' to 1"),
        ({"logit_bias": {VOCAB: 1}}, "outside the vocabulary"),
    ],
)
def test_bad_settings_are_refused(engine, settings, message):
    with pytest.raises(BatchspecError, match=message):
        engine.generate(PROMPTS, Sampling(**settings))
