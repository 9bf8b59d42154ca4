import math
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from batchspec.engine.schedule.scheduler import Scheduler
from batchspec.job.scoring import AnswerEncoder
from hybrids import make_hybrid, save_hybrid
from running import read_rows
from tiny_models import make_tokenizer, save_model

PROMPTS = ["Is this a question? " * 4, "Short", "é" * 70]
ANSWERS = ["Yes, and a long answer to it. " * 3, "n", "ü<|end|>"]
LABELS = ["yes", "no", "1", "10"]


@pytest.fixture
def score(jobs):
    def run(columns, *overrides, status=0):
        pq.write_table(pa.table(columns), "in.parquet")
        printed = jobs.run("sampling.max_tokens=1024", "command=score", *overrides, status=status)
        return printed if status else read_rows()

    return run


@pytest.fixture
def prefilled(monkeypatch):
    """Steps are made small, so that prompts and answers span several."""
    plan, chunks = Scheduler.plan, []

    def counted(scheduler, *arguments):
        object.__setattr__(scheduler._limits, "step_tokens", 40)
        step = plan(scheduler, *arguments)
        chunks.extend(step.chunks)
        return step

    monkeypatch.setattr(Scheduler, "plan", counted)
    return chunks


def reference(model, prompt, answer):
    """transformers' logprobs at the answer's positions, and the answer's tokens."""
    tokenizer = make_tokenizer()
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.encode(answer, add_special_tokens=False)
    with torch.no_grad():
        logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
    return logits.log_softmax(-1), tokens


@pytest.mark.parametrize("kind", ["dense", "sliding", "hybrid"])
def test_scores_equal_transformers_and_a_prompt_is_prefilled_once(
    kind, score, jobs, prefilled, tmp_path
):
    if kind == "sliding":
        jobs.model = save_model(tmp_path / "model", "mistral", sliding_window=24)
    elif kind == "hybrid":
        jobs.model = save_hybrid(tmp_path / "model", make_hybrid())
    settings = ["score.column=completion", "score.choices=[yes,no,1,10]", "output.top_logprobs=3"]
    rows = score({"prompt": PROMPTS, "completion": ANSWERS}, *settings)
    model = AutoModelForCausalLM.from_pretrained(jobs.model)
    for row, prompt, answer in zip(rows, PROMPTS, ANSWERS, strict=True):
        logprobs, tokens = reference(model, prompt, answer)
        chosen = logprobs[range(len(tokens)), tokens]
        assert (row["completion"], row["token_ids"]) == (answer, tokens)
        assert (row["completion_tokens"], row["finish_reason"]) == (len(tokens), "stop")
        assert row["logprobs"] == pytest.approx(chosen.tolist(), abs=2e-3)
        assert row["top_token_ids"] == logprobs.topk(3).indices.tolist()
        assert row["top_logprobs"][-1] == pytest.approx(logprobs[-1].topk(3)[0].tolist(), abs=2e-3)
        assert row["perplexity"] == pytest.approx(math.exp(-chosen.mean()), rel=2e-3)

        probs = {}
        for label in LABELS:
            logprobs, tokens = reference(model, prompt, label)
            probs[label] = math.exp(logprobs[range(len(tokens)), tokens].sum())
        probs["1"] -= probs["10"]
        mass = sum(probs.values())
        assert row["choice_probs"] == pytest.approx({k: p / mass for k, p in probs.items()}, 5e-3)
        assert row["choice_mass"] == pytest.approx(mass, rel=5e-3)
    once = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    # Each label repeats at most the prompt's last page, and adds its own three tokens.
    assert sum(prefilled) <= once + len(rows) * len(LABELS) * (16 + 3)


def test_a_generated_answers_token_ids_score_as_they_were_sampled(jobs, score):
    pq.write_table(pa.table({"prompt": PROMPTS}), "in.parquet")
    jobs.run("output.dir=first", "output.token_ids=true", "output.logprobs=true")
    settings = ["input.path=first", "score.column=token_ids", "output.prompt_logprobs=true"]
    for row in score({"unused": [0]}, *settings):
        assert row["logprobs"] == pytest.approx(row["input_logprobs"], abs=1e-3)
        assert len(row["prompt_logprobs"]) == row["prompt_tokens"]
    jobs.main("job=status", "output.dir=out"), jobs.main("job=report", "output.dir=out")


def test_an_unusable_answer_fails_only_its_row(score, jobs):
    columns = {"prompt": ["a", "b", "c", None, "e"], "answer": [None, "", "x" * 300, "d", "e"]}
    rows = score(columns, "score.column=answer", "score.choices=[a,b]")
    codes = [row["error"] and row["error"].partition(":")[0] for row in rows]
    assert codes == ["empty_answer", "empty_answer", "prompt_too_long", "null_prompt", None]
    assert [row["choice_probs"] is None for row in rows] == [True] * 4 + [False]
    changed = score(columns, "score.column=answer", "score.choices=[a,c]", status=2)
    assert "score.choices was ['a', 'b']" in changed

    Path("in.csv").write_text("prompt,answer\nq,007\n")
    jobs.run(
        *("sampling.max_tokens=1024", "command=score", "score.column=answer"),
        *("input.path=in.csv", "output.dir=csv"),
    )
    assert make_tokenizer().decode(read_rows("csv")[0]["token_ids"]) == "007"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs score.column, score.choices or both"),
        (["score.column=gone"], "score.column.*gone"),
        (["score.column=id"], "holds int64, not text or token ids"),
        (["score.choices=[a]"], "two or more different"),
        (["score.choices=[a,a]"], "two or more different"),
        (["score.choices=[a,b]", "output.top_logprobs=2"], "needs score.column"),
        (["score.column=prompt", "sampling.n=2"], "sampling.n does not apply to command=score"),
    ],
)
def test_a_mistake_is_refused(score, overrides, message):
    assert re.search(message, score({"prompt": ["a"], "id": [1]}, *overrides, status=2))
    assert not Path("out").exists()


def test_sentencepiece_adds_its_space_only_at_the_start_of_a_turn():
    vocab = {piece: i for i, piece in enumerate(["▁", "a", "b", "\n", "▁a", "▁b"])}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    encode = AnswerEncoder(PreTrainedTokenizerFast(tokenizer_object=backend)).encode
    assert encode("b", new_turn=True) == encode(" b", new_turn=False) == [vocab["▁b"]]
    assert encode("b", new_turn=False) == [vocab["b"]]
