import asyncio
import gc
import weakref
from dataclasses import replace

import pytest

from batchspec import BatchspecError, Engine, Sampling
from batchspec.engine.loop import Loop

PROMPTS = [f"Prompt number {i}" for i in range(6)]
SAMPLING = Sampling(temperature=0.8, max_tokens=12, ignore_eos=True)
ENDLESS = replace(SAMPLING, max_tokens=200)
SMALL = {"dtype": "float32", "max_requests": 8, "kv_cache_tokens": 2048, "drafter": "none"}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, **SMALL) as engine:
        yield engine


@pytest.fixture
def batches(monkeypatch):
    """The number of running requests after each step."""
    step, sizes = Loop.step, []

    def counted(loop):
        record = step(loop)
        sizes.append(loop.scheduler.num_running)
        return record

    monkeypatch.setattr(Loop, "step", counted)
    return sizes


def test_concurrent_callers_share_a_batch_and_get_the_text_of_generate(engine, batches):
    sampling = replace(SAMPLING, max_tokens=60)

    async def callers():
        calls = [engine.agenerate([p], sampling, row_indices=[i]) for i, p in enumerate(PROMPTS)]
        return [completion for (completion,) in await asyncio.gather(*calls)]

    completions = asyncio.run(callers())
    assert max(batches) == len(PROMPTS)
    assert completions == engine.generate(PROMPTS, sampling)


def test_one_call_takes_what_generate_takes(engine):
    prompts = ["a", None, [5, 6, 7]]
    each = [replace(SAMPLING, n=2), SAMPLING, replace(SAMPLING, temperature=0)]
    completions = asyncio.run(engine.agenerate(prompts, each, logprobs=True))
    expected = engine.generate(prompts, each, logprobs=True)
    assert [(c.row_index, c.sample_index, c.text, c.error) for c in completions] == [
        (c.row_index, c.sample_index, c.text, c.error) for c in expected
    ]
    assert completions[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)
    assert asyncio.run(engine.agenerate([])) == []
    with pytest.raises(BatchspecError, match="outside the vocabulary"):
        asyncio.run(engine.agenerate(["a"], Sampling(stop_token_ids=[9999])))


def test_a_cancelled_call_leaves_the_batch_and_blocking_calls_wait_their_turn(engine, batches):
    async def cancel():
        call = asyncio.create_task(engine.agenerate(PROMPTS, ENDLESS))
        while len(batches) < 3:
            await asyncio.sleep(0.001)
        with pytest.raises(BatchspecError, match="await them first"):
            engine.generate(["a"])
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(cancel())
    (completion,) = engine.generate(["a"], SAMPLING)
    assert completion.completion_tokens == 12
    assert len(batches) < ENDLESS.max_tokens and batches[-2] == 1


def test_a_failing_step_fails_its_callers_and_not_the_next(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "step", lambda loop: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(engine.agenerate(PROMPTS, SAMPLING))
    assert asyncio.run(engine.agenerate(["a"], SAMPLING)) == engine.generate(["a"], SAMPLING)


def test_closing_frees_the_model_and_fails_what_is_left(tiny):
    async def interrupted():
        with Engine(tiny, **SMALL) as engine:
            target = weakref.ref(engine._runtime.target)
            call = asyncio.create_task(engine.agenerate(PROMPTS, ENDLESS))
            await asyncio.sleep(0.01)
        with pytest.raises(BatchspecError, match="is closed"):
            await call
        return engine, target

    engine, target = asyncio.run(interrupted())
    gc.collect()
    assert target() is None
    engine.close()
    with pytest.raises(BatchspecError, match="is closed"):
        engine.generate(["a"])

    with Engine(tiny, **SMALL) as engine:
        stream = engine.stream(["a", "b"], [SAMPLING, ENDLESS])
        next(stream)
    with pytest.raises(BatchspecError, match="is closed"):
        next(stream)
