from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchspec import Sampling
from batchspec.core.completion import Completion
from batchspec.core.work import Start
from batchspec.output.folder import OutputFolder
from batchspec.output.transcripts import TranscriptReader
from batchspec.text.detokenize import Detokenizer, StopStrings
from batchspec.text.parsers.reasoning import AnswerFinder, ReasoningParser
from running import read_rows
from tiny_models import EOS, make_tokenizer, save_reciter

TAGS = ("<think>", "</think>")


@pytest.mark.parametrize("special", [(), TAGS, TAGS[1:]])
@pytest.mark.parametrize(
    ("prompt", "output", "thinking", "answer"),
    [
        ("Q", "<think>\né, so\n</think>\n\n  code\n", "é, so", "  code\n"),
        ("Q", "\n<think>a</think> b", "a", "b"),
        ("Q[assistant]<think>\n", "a\n</think>\n\nb", "a", "b"),
        ("Q[assistant]<think>\n", "<think>a</think>b", "a", "b"),
        ("Q[assistant]<think>\n", "cut o", "cut o", ""),
        ("Q", "<think>cut o", "cut o", ""),
        ("Q", "<think>\n\n</think>\n\nb", "", "b"),
        ("Q: <think>Well,", " a</think>b", "a", "b"),
        ("Q", " plain\n", None, ...),
        ("Use <think><|end|>[assistant]", "plain", None, ...),
        ("Q", "Write <think>a</think>.", None, ...),
        ("Q[assistant]<think>\n\n</think>\n\n", "It ends at </think>.", None, ...),
    ],
)
@pytest.mark.parametrize("skip", [True, False])
def test_thinking_is_told_from_the_answer(skip, special, prompt, output, thinking, answer):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    ids = tokenizer.encode(output, add_special_tokens=False)
    sampling = Sampling(skip_special_tokens=skip)
    (text,) = Detokenizer(tokenizer).for_row(sampling, False).decode([ids])
    row = Completion(row_index=0, sample_index=0, text=text, token_ids=ids, finish_reason="stop")
    reasoning = ReasoningParser(TAGS, tokenizer)
    reply = reasoning.reply(tokenizer.encode(prompt), "", sampling, new_turn=False)
    halves = reasoning.split(row, reply, sampling)
    assert halves == (thinking, text if answer is ... else answer)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model that writes `(ab)cd`, continuing from wherever in that text the prompt ends."""
    ids = make_tokenizer().encode("(ab)cd", add_special_tokens=False)
    return save_reciter(tmp_path_factory.mktemp("thinker"), [*ids, EOS])


@pytest.fixture
def run(jobs, thinker):
    def halves(columns, *overrides):
        jobs.model = thinker
        pq.write_table(pa.table(columns), "in.parquet")
        tags = ["output.reasoning=true", "output.reasoning_tags=[(,)]"]
        jobs.run(*tags, "sampling.temperature=0", *overrides)
        return [(row["reasoning"], row["completion"]) for row in read_rows()]

    return halves


def test_a_job_splits_at_its_own_tags_but_never_under_a_structure(run):
    columns = {"prompt": ["q", "q", "q", None], "cap": [None, 2, None, None]}
    columns |= {"form": [None, None, r"\(x\)y", None], "reasoning": list("wxyz")}
    halves = run(columns, "sampling.columns={max_tokens: cap, regex: form}")
    assert halves == [("ab", "cd"), ("a", ""), (None, "(x)y"), (None, None)]
    assert [row["input_reasoning"] for row in read_rows()] == list("wxyz")

    folder, tokenizer = OutputFolder(Path("out")), make_tokenizer()
    transcripts = TranscriptReader(folder, folder.manifest(), tokenizer).read(1000, 1)
    assert tokenizer.decode(transcripts[0].tokens).endswith("[assistant](\nab\n)\n\ncd")


def test_a_continued_message_may_be_in_the_middle_of_its_thinking(run):
    begun = [[{"role": "assistant", "content": text}] for text in ("(xa", "(x)ya")]
    halves = run({"prompt": begun}, "prompt.continue_final_message=true", "sampling.max_tokens=2")
    assert halves == [("b", ""), (None, "b)")]


def test_rows_that_still_hold_their_thinking_are_not_kept(jobs):
    pq.write_table(pa.table({"prompt": ["q"]}), "in.parquet")
    jobs.run()
    again = ["output.keep_from=out", "output.dir=new", "output.reasoning=true"]
    assert "still hold their thinking" in jobs.run(*again, status=2)


def test_stop_strings_and_structures_wait_for_the_answer(run):
    chat = [{"role": "assistant", "content": "("}]
    rows = [("b", None), ("d", None), ("b)", None), (None, "c|x"), (None, "cd?e")]
    columns = {"prompt": [chat] * 5, "stop": [s for s, _ in rows], "form": [f for _, f in rows]}
    own = "sampling.columns={stop: stop, regex: form}"
    halves = run(columns, own, "prompt.continue_final_message=true", "drafter.tokens=4")
    assert halves == [("ab", "cd"), ("ab", "c"), ("a", ""), ("ab", "c"), ("ab", "cde")]


def test_a_stop_string_waits_if_the_model_opens_the_block(run):
    columns = {"prompt": ["q", "a"], "stop": ["b", "b"]}
    halves = run(columns, "sampling.columns.stop=stop", "prompt.chat=false")
    assert halves == [("ab", "cd"), (None, "")]


@pytest.mark.parametrize("special", [(), TAGS])
@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize(
    ("start", "output", "answer"),
    [
        (Start.THINKING, "a\n\nb</think>\n\né\n\nc", "é\n\nc"),
        (Start.EITHER, "\n<think>\n\n</think>\n\nb</think>", "b</think>"),
        (Start.EITHER, "<thin ice", "<thin ice"),
        (Start.EITHER, "<think>a</think>\n\n", None),
        (Start.THINKING, "a", None),
    ],
)
def test_the_answer_starts_at_one_place_however_tokens_arrive(special, step, start, output, answer):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    text = Detokenizer(tokenizer).for_row(Sampling(skip_special_tokens=False), False)
    ids = tokenizer.encode(output, add_special_tokens=False)
    finder = AnswerFinder(TAGS, start, text, StopStrings(TAGS[1:], text))
    for end in range(step, len(ids) + step, step):
        finder.advance(ids[:end])
    assert finder.character == (answer and len(output) - len(answer))
