import gc
import json
import weakref
from itertools import count, islice

import pytest
from transformers import AutoModelForCausalLM

from batchspec import BatchspecError, Engine, Sampling
from tiny_models import VOCAB, make_model, make_tokenizer, save_model

SMALL = {"dtype": "float32", "max_requests": 4, "kv_cache_tokens": 1024}
PROMPTS = [f"A prompt long enough to fill a few pages, number {i}" for i in range(6)]
SAMPLING = Sampling(temperature=0.3, max_tokens=21, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny, **SMALL)


def ids(completions):
    return [completion.token_ids for completion in completions]


def test_speculation_can_be_enabled_swapped_disabled_and_cleared(tiny, other_tiny):
    engine = Engine(tiny, drafter="none", **SMALL)
    expected = ids(engine.generate(PROMPTS, SAMPLING))

    def drafts(kind):
        completions = engine.generate(PROMPTS, SAMPLING)
        assert (engine.speculation, ids(completions)) == (kind, expected)
        return sum(completion.num_draft_tokens for completion in completions)

    engine.enable_speculation("suffix", draft_tokens=2)
    assert drafts("suffix") > 0
    engine.enable_speculation("model", draft_model=other_tiny, draft_tokens=3)
    assert drafts("model") > 0
    engine.disable_speculation()
    assert drafts("none") == 0
    engine.enable_speculation()
    assert drafts("model") > 0
    drafter = weakref.ref(engine._runtime._speculation.drafter)
    engine.clear_speculation()
    assert drafter() is None
    assert drafts("none") == 0
    with pytest.raises(BatchspecError, match="no drafter to enable"):
        engine.enable_speculation()


def test_pages_written_while_disabled_are_not_given_to_the_drafter(tiny):
    engine = Engine(tiny, drafter="model", draft_model=tiny, draft_tokens=4, **SMALL)
    engine.disable_speculation()
    engine.generate(PROMPTS, SAMPLING)
    engine.enable_speculation()
    assert {c.draft_acceptance_rate for c in engine.generate(PROMPTS, SAMPLING)} == {1.0}


@pytest.mark.parametrize("loaded", [True, False])
def test_a_draft_model_in_memory_is_copied(tiny, loaded):
    engine = Engine(tiny, drafter="none", **SMALL)
    model = AutoModelForCausalLM.from_pretrained(tiny) if loaded else make_model()
    engine.enable_speculation(draft_model=model, draft_tokens=4)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    assert {c.mean_acceptance_length for c in engine.generate(PROMPTS, SAMPLING)} == {5.0}


@pytest.mark.parametrize(("target", "draft"), [(VOCAB, 320), (320, VOCAB)])
def test_vocabularies_may_be_padded_differently(tmp_path, target, draft):
    engine = Engine(save_model(tmp_path / "a", vocab_size=target), drafter="none", **SMALL)
    expected = ids(engine.generate(PROMPTS, SAMPLING))
    engine.enable_speculation(
        draft_model=save_model(tmp_path / "b", vocab_size=draft), draft_tokens=2
    )
    assert ids(engine.generate(PROMPTS, SAMPLING)) == expected


def test_another_tokenizer_is_refused_and_the_engine_is_unchanged(engine, tmp_path):
    save_model(tmp_path, tokenizer=make_tokenizer(reverse=True))
    for model in (tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(BatchspecError, match="different tokenizers"):
            engine.enable_speculation(draft_model=model)
    with pytest.raises(BatchspecError, match="vocabulary of 300"):
        engine.enable_speculation(draft_model=make_model(vocab_size=300))
    assert engine.speculation == "suffix"
    assert len(engine.generate(PROMPTS, SAMPLING)) == len(PROMPTS)


def test_an_endless_iterable_is_read_lazily_and_a_closed_stream_frees_the_engine(engine):
    expected = ids(engine.generate(PROMPTS, SAMPLING))
    numbers = count()
    stream = engine.stream((f"prompt {i}" for i in numbers), SAMPLING)
    assert len(list(islice(stream, 5))) == 5
    assert next(numbers) <= 5 + 2 * SMALL["max_requests"]
    for call in (lambda: engine.generate(["x"]), engine.disable_speculation):
        with pytest.raises(BatchspecError, match="middle of a stream"):
            call()
    stream.close()
    assert ids(engine.generate(PROMPTS, SAMPLING)) == expected


def test_an_error_in_the_callers_iterable_leaves_the_engine_usable(engine):
    def prompts():
        yield from PROMPTS
        raise OSError("the pipeline broke")

    with pytest.raises(OSError, match="pipeline broke"):
        engine.generate(prompts(), SAMPLING)
    assert len(engine.generate(PROMPTS, SAMPLING)) == len(PROMPTS)


def test_row_indices_make_the_text_independent_of_the_calls(engine):
    whole = engine.generate(PROMPTS, SAMPLING)
    part = engine.generate([PROMPTS[4], PROMPTS[1]], SAMPLING, row_indices=[4, 1])
    assert [c.row_index for c in part] == [4, 1]
    assert ids(part) == ids([whole[4], whole[1]])
    assert ids(engine.generate(PROMPTS[3:], SAMPLING, row_indices=count(3))) == ids(whole[3:])
    for indices, message in [
        (iter([0]), "more prompts"),
        ([0, 1, 2], "3 row_indices"),
        ([0, -1], "-1"),
    ]:
        with pytest.raises(BatchspecError, match=message):
            engine.generate(PROMPTS[:2], SAMPLING, row_indices=indices)


def test_every_seed_row_and_sample_has_its_own_stream(engine):
    outputs = [
        tuple(completion.token_ids)
        for seed in (0, 1)
        for completion in engine.generate(
            ["same"] * 3, Sampling(n=8, seed=seed, max_tokens=12, ignore_eos=True)
        )
    ]
    assert len(set(outputs)) == len(outputs) == 2 * 3 * 8


def test_bad_prompts_become_errors_in_their_own_places(engine):
    prompts = ["ok", "x" * 300, None, "", [{"role": "user"}], [VOCAB], 3.5, "\ud800", "ok too"]
    codes = [c.error and c.error.split(":")[0] for c in engine.generate(prompts, SAMPLING)]
    assert codes == [
        *(None, "prompt_too_long", "null_prompt", "empty_prompt", "bad_messages"),
        *("bad_prompt", "bad_prompt", "bad_prompt", None),
    ]
    with pytest.raises(BatchspecError, match="put a single one in a list"):
        engine.generate("one prompt")


def test_unset_sampling_comes_from_the_generation_config(tmp_path, caplog):
    config = {"top_k": 1, "temperature": 2.0, "typical_p": 0.5}
    (save_model(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    engine = Engine(tmp_path, **SMALL)
    assert "typical_p=0.5, which is not applied" in caplog.text

    def generate(**settings):
        return ids(engine.generate(PROMPTS, Sampling(max_tokens=8, **settings)))

    assert generate() == generate(temperature=0) != generate(top_k=0)
    assert generate(top_k=0) == generate(top_k=-1, temperature=2.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"max_tokens": 0},
        {"n": True},
        {"seed": None},
        {"stop": [""]},
        {"ignore_eos": "yes"},
    ],
)
def test_bad_sampling_settings_are_named(settings):
    with pytest.raises(BatchspecError, match=f"sampling.{next(iter(settings))}"):
        Sampling(**settings)


def test_a_cache_larger_than_memory_is_refused(tiny):
    with pytest.raises(BatchspecError, match="GiB to spare"):
        Engine(tiny, kv_cache_tokens=2**31 - 1)


def test_a_drafter_whose_kv_does_not_fit_leaves_the_old_one(tiny, tmp_path):
    engine = Engine(tiny, dtype="float32", max_requests=2, kv_cache_tokens=2**20)
    greedy = save_model(
        tmp_path, num_hidden_layers=8, num_attention_heads=32, num_key_value_heads=32, head_dim=128
    )
    with pytest.raises(BatchspecError, match="GiB to spare"):
        engine.enable_speculation(draft_model=greedy)
    assert engine.speculation == "suffix"
    assert len(engine.generate(PROMPTS, SAMPLING)) == len(PROMPTS)
