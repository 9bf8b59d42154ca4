"""The estimator against whole jobs on a simulated engine, whose clock is not the machine's."""

import math
import random
from os.path import commonprefix

import numpy as np
import pytest
from scipy import stats

from batchspec.core.errors import RowError
from batchspec.core.work import Work
from batchspec.job.estimate.lengths import Outputs, Tail
from batchspec.job.estimate.projection import project
from batchspec.job.estimate.sample import _stratified
from batchspec.job.estimate.trial import Trial
from simulated_engine import Script, SimulatedEngine


def job(rows=1200, n=1, median=20, limit=120, document=0, per_document=1, failing=0, turns=(1,)):
    """Lengths are log-normal. Each `per_document` neighbours start with the same `document`."""
    rng, work = random.Random(1), []
    for row in range(rows):
        lengths = [
            [1 + int(median * rng.lognormvariate(0, 1)) for _ in range(rng.choice(turns))]
            for _ in range(n)
        ]
        prompt = [10 + row // per_document] * document + [10**6 + row] * rng.randint(1, 80)
        prompt = RowError("bad_row: it is broken") if rng.random() < failing else prompt
        work.append(Work(row, range(n), prompt, Script(lengths, limit)))
    return work


def by_length(work):
    work = sorted(work, key=lambda each: each.tag.lengths)
    return [Work(row, each.samples, each.prompt, each.tag) for row, each in enumerate(work)]


def run(work, **engine):
    engine = SimulatedEngine(**engine)
    return engine, [result for step in engine.run(work) for _, result in step.completions]


def estimate(work, seconds, seed=0, **engine):
    engine, samples = SimulatedEngine(**engine), len(work) * len(work[0].samples)
    strata = dict(_stratified(len(work), np.random.default_rng(seed)))
    trial = Trial(engine, engine.run, seconds, samples, engine.clock)
    for _ in trial.run(work[row] for row in strata):
        assert engine.now < seconds + 0.1
    prompts = [each.prompt if isinstance(each.prompt, list) else [] for each in work]
    pairs = {row: prompts[row - 1 : row + 1] for row in strata}
    shared = {row: len(commonprefix(pair)) // 16 * 16 for row, pair in pairs.items()}  # noqa: RUF071
    return project(trial.observations(), strata, shared, samples), trial.observations()


@pytest.mark.parametrize(
    ("work", "engine"),
    [
        pytest.param(job, {}, id="skewed lengths"),
        pytest.param(lambda: by_length(job()), {}, id="sorted"),
        pytest.param(lambda: job(400, n=4, document=300), {}, id="samples share a prompt"),
        pytest.param(lambda: job(document=800, per_document=20), {}, id="neighbours share"),
        pytest.param(lambda: job(600, median=60), {"cache_tokens": 2048}, id="a small cache"),
        pytest.param(lambda: job(3000), {"requests": 128, "lag": 1}, id="steps overlap"),
        pytest.param(job, {"warm_up": 3}, id="a slow first step"),
        pytest.param(lambda: job(failing=0.3), {}, id="failing rows"),
        pytest.param(lambda: job(600, turns=(1, 2, 5)), {}, id="a recipe"),
        pytest.param(lambda: job(500), {"most_running": 4}, id="a batch that never fills"),
        pytest.param(lambda: job(limit=1, document=200), {}, id="scoring"),
    ],
)
def test_a_third_of_a_jobs_time_predicts_the_whole(work, engine):
    whole, results = run(work := work(), **engine)
    projection, observed = estimate(work, whole.now / 3 + engine.get("warm_up", 0), **engine)
    assert len(observed.outcomes) < len(results) / 2
    seconds, tokens = (
        projection.shard_seconds(len(results)),
        projection.output_tokens * len(results),
    )
    assert seconds.likely == pytest.approx(whole.now, rel=0.15)
    assert tokens.likely == pytest.approx(whole.tokens, rel=0.15)
    assert seconds.low < whole.now < seconds.high < 2 * seconds.low
    reasons = [result.finish_reason for result in results]
    assert projection.failed == pytest.approx(reasons.count("error") / len(reasons), abs=0.05)
    if projection.calls < 1.5:
        assert projection.cut_off == pytest.approx(reasons.count("length") / len(reasons), abs=0.05)
    assert projection.warm_up_seconds == pytest.approx(engine.get("warm_up", 0), abs=0.1)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_prompt_in_chunks_is_charged_for_its_own_attention(lag):
    work = [Work(0, [0], [5] * 1500, Script([[4]], 4))]
    steps = estimate(work, 100, lag=lag)[1].steps
    assert [step.prefill for step in steps[:3]] == [512, 512, 476]
    assert sum(step.prefill_pairs for step in steps) == 1500**2 / 2


def test_rows_that_still_run_are_not_left_out():
    whole, results = run(work := job(800, median=60, limit=300), requests=128)
    trials = [estimate(work, whole.now / 7, seed, requests=128) for seed in range(5)]
    finished = [o.calls[0].output for _, seen in trials for o in seen.outcomes if o.finished]
    mean = whole.tokens / len(results)
    assert np.mean(finished) < 0.7 * mean
    assert np.mean([p.output_tokens.likely for p, _ in trials]) == pytest.approx(mean, rel=0.15)


def test_a_trial_too_short_for_any_row_gives_a_wide_range():
    work = [Work(row, [0], [row + 5], Script([[200]], 1000)) for row in range(100)]
    whole, _ = run(work)
    projection, _ = estimate(work, 0.5)
    seconds = projection.shard_seconds(100)
    assert seconds.low < whole.now < seconds.high and projection.unseen > 0.5


def test_a_job_of_one_batch_takes_as_long_as_its_longest_row():
    whole, _ = run(work := job(20))
    projection, _ = estimate(work, math.inf)
    assert projection.shard_seconds(20).likely == pytest.approx(whole.now, rel=0.05)
    tokens = projection.output_tokens * 20
    assert (tokens.low, tokens.high) == pytest.approx((whole.tokens, whole.tokens))


@pytest.mark.parametrize("order", [list, by_length])
def test_the_slowest_of_the_advised_shards_takes_about_the_wanted_time(order):
    whole, _ = run(work := order(job(1600)))
    projection, _ = estimate(work, whole.now / 3)
    assert (projection.unevenness > 2) == (order is by_length)
    count = projection.shards_for(1600, wanted := whole.now / 3, 1600)
    shards = (work[1600 * i // count : 1600 * (i + 1) // count] for i in range(count))
    assert 0.65 * wanted < max(run(shard)[0].now for shard in shards) < 1.15 * wanted
    assert projection.shards_for(1600, 0.001, 1600) is None


def test_the_expected_lengths_add_up_to_scipys_kaplan_meier_mean():
    rng = np.random.default_rng(0)
    natural, reached = rng.geometric(0.03, 300), rng.integers(0, 150, 300)
    lengths = np.minimum(np.minimum(natural, reached), 60)
    unstopped = lengths < natural
    cut_off = unstopped & (lengths == 60)
    outputs = Outputs(lengths, np.full(300, 60), unstopped & ~cut_off, cut_off, may_stop=True)
    expected = outputs.expected(np.ones(300), Tail.LIKELY).mean(1)
    longer = stats.ecdf(stats.CensoredData.right_censored(lengths, unstopped)).sf.evaluate(
        range(61)
    )
    squares = longer[:60] @ (2 * np.arange(60) + 1)
    assert expected == pytest.approx([longer[:60].sum(), squares, longer[60]])
