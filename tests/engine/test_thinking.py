from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchspec import BatchspecError, Engine, Sampling
from hybrids import make_hybrid, save_hybrid
from tiny_models import EOS, make_tokenizer, save_reciter

SMALL = {"dtype": "float32", "max_requests": 4, "kv_cache_tokens": 1024}
PROMPTS = [f"Question {i}, in more than a page of tokens: <think>" for i in range(5)]
ASCII = dict.fromkeys(range(3, 97), 30.0)
FREE = Sampling(temperature=0.7, max_tokens=45, ignore_eos=True, logit_bias=ASCII)
BUDGET = replace(FREE, max_thinking_tokens=19)
CLOSING = make_tokenizer().encode("</think>", add_special_tokens=False)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), make_hybrid())


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_the_block_is_closed_at_the_budget_with_the_models_own_logprobs(model, request):
    folder = request.getfixturevalue(model)
    engine = Engine(folder, drafter="none", **SMALL)
    free = engine.generate(PROMPTS, FREE, chat=False)
    closed = engine.generate(PROMPTS, BUDGET, chat=False, logprobs=True, top_logprobs=2)
    reference = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, before, after in zip(PROMPTS, free, closed, strict=True):
        assert after.token_ids[:27] == before.token_ids[:19] + CLOSING
        assert (after.completion_tokens, after.num_steps) == (45, 45)
        ids = torch.tensor([make_tokenizer().encode(prompt) + after.token_ids])
        with torch.no_grad():
            logprobs = reference(ids).logits[0, -46:-1].log_softmax(-1)
        assert after.logprobs == pytest.approx(logprobs[range(45), ids[0, -45:]].tolist(), abs=2e-3)
        assert after.top_token_ids == logprobs.topk(2).indices.tolist()


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_and_preemption_do_not_move_the_cut(tiny, overlap):
    sampling = replace(BUDGET, temperature=0, presence_penalty=0.5, max_tokens=80)
    engine = Engine(tiny, drafter="none", **SMALL)
    expected = engine.generate(PROMPTS, sampling, chat=False, logprobs=True)
    tight = SMALL | {"kv_cache_tokens": 240}
    engine = Engine(tiny, drafter="model", draft_model=tiny, draft_tokens=5, **tight)
    engine._runtime.loop._lag = int(overlap)
    drafted = engine.generate(PROMPTS, sampling, chat=False, logprobs=True)
    assert engine._runtime.loop.scheduler.preemptions
    for plain, other in zip(expected, drafted, strict=True):
        assert other.token_ids == plain.token_ids
        assert other.logprobs == pytest.approx(plain.logprobs, abs=2e-3)
        assert other.num_steps + other.num_accepted_draft_tokens == 80 > other.num_steps


def test_a_structure_and_stop_strings_apply_to_the_answer(tiny):
    engine = Engine(tiny, draft_tokens=3, **SMALL)
    sampling = Sampling(temperature=0.7, max_tokens=45, max_thinking_tokens=9, choices=["y", "n"])
    for completion in engine.generate(PROMPTS, sampling, chat=False):
        thinking, _, answer = completion.text.rpartition("</think>")
        assert answer.strip() in ("y", "n")
        assert len(thinking[:-1].encode()) < 9 <= len(thinking.encode())  # whole characters
    (whole,) = engine.generate(PROMPTS[:1], BUDGET, chat=False)
    (stopped,) = engine.generate(PROMPTS[:1], replace(BUDGET, stop="think"), chat=False)
    assert stopped.text == whole.text
    (refused,) = engine.generate(PROMPTS[:1], replace(BUDGET, stop="</think>"), chat=False)
    assert "no answer could follow" in refused.error


@pytest.mark.parametrize(
    ("budget", "prompt", "text"),
    [
        (1, "?", "<think></think>xyz"),
        (2, "?", "<think>a</think>xyz"),
        (4, "?", "<think>abc</think>xyz"),
        (5, "?", "<think>abc</think>xyz"),
        (1, "? <think>", "a</think>xyz"),
        (1, "? </think>", "xyz"),
        (1, "x", "yz"),
    ],
)
def test_only_an_open_block_is_closed(thinker, budget, prompt, text):
    sampling = Sampling(temperature=0, max_thinking_tokens=budget, max_tokens=20)
    assert thinker.generate([prompt], sampling, chat=False)[0].text == text


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("thinker")
    tokenizer.add_tokens(["<think>", "</think>"])
    ids = tokenizer.encode("<think>abc</think>xyz", add_special_tokens=False)
    return Engine(save_reciter(folder, [*ids, EOS], tokenizer), **SMALL)


def test_a_budget_must_leave_room_for_an_answer():
    with pytest.raises(BatchspecError, match="leaves no room for an answer"):
        Sampling(max_tokens=8, max_thinking_tokens=8)
