"""What `generate` gives a recipe, and that timing never changes it."""

import math
import time

import pytest

from batchspec import Engine, Sampling
from batchspec.job.recipe.runner import RecipeRunner
from running import read_rows

ONE_CALL = """
async def run(row, generate) -> Texts:
    return Texts([(await generate(row["prompt"])).text])
"""


def test_a_one_call_recipe_writes_the_text_and_counts_of_the_plain_job(recipe, jobs):
    rows = recipe(ONE_CALL, "sampling.n=2", "drafter=none")
    jobs.run("sampling.n=2", "drafter=none", "sampling.ignore_eos=true", "output.dir=plain")
    counts = ("row_index", "sample_index", "prompt_tokens", "completion_tokens", "num_steps")
    for ours, plain in zip(rows, read_rows("plain"), strict=True):
        assert ours["texts"] == [plain["completion"]]
        assert [ours[name] for name in counts] == [plain[name] for name in counts]
        assert (ours["finish_reason"], ours["num_calls"], ours["num_capped_calls"]) == (
            "stop",
            1,
            1,
        )
    assert "completion" not in rows[0]


# Lengths and pauses vary from run to run, so calls and tools finish in another order each time.
RACES = """
async def branch(generate, first, length, pause):
    await generate(first, max_tokens=length)
    await asyncio.sleep(pause * random.random())
    for _ in range(random.randrange(3)):  # A library starts tasks of its own.
        await asyncio.create_task(asyncio.sleep(0))
    return (await generate("same")).text

async def ask(generate, prompt):
    answers = await asyncio.gather(generate(prompt), generate(prompt))
    return prompt + "".join(answer.text for answer in answers)

async def collect(generate, prompt, length, into):
    into.append((await generate(prompt, max_tokens=length)).text)
    into.append((await generate("again")).text)

async def run(row, generate) -> Texts:
    texts = [(await generate("same")).text, (await generate("same")).text]
    texts += [a.text for a in await asyncio.gather(*(generate("same") for _ in range(2)))]
    texts += await asyncio.gather(*(branch(generate, f"b{i}", 9 - 4 * i, 0.02) for i in range(3)))
    unordered = [ask(generate, f"u{i}") for i in range(4)]
    texts += sorted([await each for each in asyncio.as_completed(unordered)])
    await asyncio.gather(*(collect(generate, f"c{i}", 14 - 5 * i, texts) for i in range(3)))
    return Texts(texts)
"""


def test_repeats_are_fresh_and_no_batch_or_timing_changes_the_text(recipe):
    rows = recipe(RACES, "engine.max_requests=32", "drafter=none", rows=2)
    serial = recipe(None, "engine.max_requests=1", "recipe.concurrency=1", out="serial")
    texts = [row["texts"] for row in rows]
    assert texts == [row["texts"] for row in serial]
    assert len({text for row in texts for text in row}) == 2 * 17
    assert all(row["num_calls"] == 24 for row in rows)


def test_a_call_takes_every_kind_of_prompt_and_setting(recipe, tiny):
    (row,) = recipe(
        """
        async def run(row, generate, seed) -> Texts:
            messages = [{"role": "user", "content": "hi"}]
            ids = generate.tokenizer.encode("raw")
            calls = [generate(prompt, seed=seed) for prompt in ("hi", messages, "hi")]
            calls += [generate(p, seed=seed, chat=False) for p in ("raw", ids)]
            calls += [generate("hi", seed=seed, system="other", max_tokens=3, logprobs=True)]
            calls += [generate("hi", regex="[0-9]{4}", ignore_eos=False)]
            answers = await asyncio.gather(*calls)
            assert len(answers[5].logprobs) == 3 and answers[0].logprobs is None
            assert answers[0].message == {"role": "assistant", "content": answers[0].text}
            return Texts([answer.text for answer in answers])
        """,
        *("recipe.args.seed=7", "prompt.system=usual"),
        rows=1,
    )
    engine = Engine(tiny, dtype="float32", kv_cache_tokens=512, drafter="none")

    def text(prompt, tokens=8, **options):
        sampling = Sampling(seed=7, max_tokens=tokens, ignore_eos=True)
        return engine.generate([prompt], sampling, **options)[0].text

    *texts, digits = row["texts"]
    chat, raw = text("hi", system="usual"), text("raw", chat=False)
    assert texts == [chat, chat, chat, raw, raw, text("hi", 3, system="other")]
    assert len(digits) == 4 and digits.isdigit()


def test_a_later_turn_prefills_only_what_is_new_even_in_a_crowded_cache(recipe, monkeypatch):
    def in_lockstep(runner, source, run=RecipeRunner.run):
        """A step waits for the next turns, since a new row would take the place of a late one."""
        for progress in run(runner, source):
            while len(runner._queue._unanswered) < len(runner._running):
                time.sleep(0.001)
            yield progress

    monkeypatch.setattr(RecipeRunner, "run", in_lockstep)
    rows = recipe(
        """
        async def run(row, generate) -> Texts:
            ids = generate.tokenizer.encode(row["prompt"] * 8)[:32]
            for _ in range(3):
                ids = ids + (await generate(ids, max_tokens=20)).token_ids + [9] * 12
            return Texts([])
        """,
        *("engine.kv_cache_tokens=640", "engine.max_requests=4"),
        rows=16,
    )
    # The turns read 32, 64 and 96 tokens, and the two earlier ones filled 3 and 5 pages.
    assert {row["prompt_tokens"] for row in rows} == {192}
    assert sum(row["cached_tokens"] for row in rows) >= 0.9 * 16 * (48 + 80)


def test_scoring_in_a_recipe_agrees_with_generating(recipe):
    (row,) = recipe(
        """
        @dataclass
        class Scores:
            generated: list[float]
            scored: list[float]
            shares: list[float]
            first: list[float]

        async def run(row, generate) -> Scores:
            answer = await generate("q", logprobs=True)
            scored = await generate.score("q", answer.token_ids, top_logprobs=2)
            assert scored.perplexity > 1 and len(scored.top_logprobs) == 8
            shares = await generate.choice_probs("q", ["a", "bc"])
            first = [sum((await generate.score("q", label)).logprobs) for label in shares]
            return Scores(answer.logprobs, scored.logprobs, list(shares.values()), first)
        """,
        rows=1,
    )
    assert row["scored"] == pytest.approx(row["generated"], abs=1e-4)
    a, bc = (math.exp(logprob) for logprob in row["first"])
    assert row["shares"] == pytest.approx([a / (a + bc), bc / (a + bc)], rel=1e-3)


def test_the_engine_serves_other_samples_while_one_awaits_a_tool(recipe):
    rows = recipe(
        """
        import threading
        done, others = threading.Event(), []

        async def run(row, generate) -> Texts:
            if row["row_index"] == 0:
                assert await asyncio.to_thread(done.wait, 60)
            others.append((await generate(row["prompt"])).text)
            if len(others) == 11:
                done.set()
            return Texts([str(len(others))])
        """,
        "recipe.concurrency=3",
        rows=12,
    )
    assert rows[0]["texts"] == ["12"]


def test_thousands_of_samples_run_at_once_but_never_more_than_allowed(recipe):
    rows = recipe(
        """
        running, full = set(), asyncio.Event()

        async def run(row, generate) -> Texts:
            running.add(row["row_index"])
            seen = len(running)
            if seen == 2000:
                full.set()
            await full.wait()
            running.remove(row["row_index"])
            return Texts([str(seen)])
        """,
        *("recipe.concurrency=2000", "recipe.timeout_seconds=60"),
        rows=2500,
    )
    assert len(rows) == 2500 and max(int(row["texts"][0]) for row in rows) == 2000
