"""The rule against simulated jobs of an 8B model, whose costs it is not told exactly."""

import math
import random
from dataclasses import dataclass, replace

import pytest

from batchspec.learning.rule import DRAFTS, Outlook, Rule, Schedule
from batchspec.learning.workload import Costs, Workload

TOKEN, WEIGHTS, KEY = 22e-6, 4.2e-3, 31e-9  # seconds
REVIEW, REBUILD, TRAINING_SHARE = 15, 10, 0.75


def histogram(accept):
    shares = [accept**j * (1 - accept) for j in range(DRAFTS)] + [accept**DRAFTS]
    return [round(1e5 * share) for share in shares]


@dataclass
class Job:
    tokens: float
    requests: int = 94
    context: int = 9000
    prefill: float = 0.02  # tokens for each one generated
    lookup: float = 0.3  # Lookup's one draft is accepted this often.
    best: float = 0.68  # A head's acceptance rises towards this,
    learning_seconds: float = 50  # and gets most of the way in this time.

    def accept(self, trained):
        return self.best * (1 - math.exp(-trained / self.learning_seconds))

    def workload(self, accept=None):
        """The fastest step, as the draft budget would find it. Arithmetic hides the weights."""
        plans = [(0, 0, 0), (1, self.lookup, 0)]
        if accept is not None:
            # The two proposers' first drafts overlap more than independent ones would.
            weaker, better = sorted([accept, self.lookup])
            first = better + (1 - better) * weaker / 2
            plans += [(d, first * sum(accept**j for j in range(d)), d) for d in range(1, 6)]
        found = []
        for drafts, accepted, levels in plans:
            n, work = self.requests, Workload(Costs(TOKEN, WEIGHTS, layers=32))
            emitted = n * (1 + accepted)
            prefilled = self.prefill * emitted
            seconds = max(WEIGHTS, TOKEN * (n * (1 + drafts) + prefilled)) + n * self.context * KEY
            seconds += levels * 0.05 * max(WEIGHTS, TOKEN * n)
            seconds *= 1 if accept is None else 1.015
            work.add(seconds, n, n * drafts, prefilled, emitted, 0, by_head=bool(levels))
            found.append(work)
        return max(found, key=lambda work: work.rate)


@dataclass
class Outcome:
    speed: float = 0  # relative to lookup alone
    trained: float = 0
    head: bool = False
    cause: str = ""


def simulate(job):
    rule, outcome, seconds, done = Rule(), Outcome(), 0.0, 0.0
    cached, work = job.requests * job.context, job.workload()

    def outlook():
        return Outlook(work, max(0, job.tokens - done), int(done), cached)

    while done < job.tokens and not (decision := rule.train(outlook())).act:
        outcome.cause = outcome.cause or decision.cause
        step = min(max(REVIEW, seconds / 20), (job.tokens - done) / work.rate + 1e-9)
        seconds, done = seconds + step, done + step * work.rate
    if done < job.tokens:
        schedule = Schedule(decision.seconds)
        while not schedule.ended:
            schedule.spend(2)
            done += 2 * (1 / TRAINING_SHARE - 1) * work.rate
            if schedule.check_due:
                check = schedule.check(outlook(), histogram(job.accept(schedule.spent)))
                outcome.cause = check.cause
        assert schedule.rate == 0 and done < job.tokens
        outcome.trained, accept = schedule.spent, job.accept(schedule.spent)
        seconds += schedule.spent / TRAINING_SHARE + 2 * (REBUILD + cached * TOKEN)
        if rule.switch(outlook(), histogram(accept), rebuilding=True).act:
            work, outcome.head = job.workload(accept), True
        seconds += (job.tokens - done) / work.rate
    outcome.speed = job.tokens / job.workload().rate / seconds
    return outcome


def test_a_long_reasoning_job_trains_and_gains():
    outcome = simulate(Job(tokens=100e6))
    assert outcome.head and 60 <= outcome.trained <= 300 and outcome.speed > 1.3


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (Job(tokens=2e6), "too little is left"),
        (Job(tokens=1e10, requests=1024, context=200), "would save too little"),
        (Job(tokens=1e10, requests=512, context=1200, prefill=2.5), "would save too little"),
        (Job(tokens=1e10, requests=64, context=9000, prefill=300), "would save too little"),
    ],
)
def test_a_short_job_or_one_bound_by_arithmetic_trains_nothing(job, cause):
    outcome = simulate(job)
    assert not outcome.trained and cause in outcome.cause and outcome.speed == pytest.approx(1)


def test_a_slow_device_waits_until_it_has_text_enough_for_a_head():
    work = Workload(Costs(token_seconds=0.03, step_seconds=0.8, layers=30))
    work.add(1.1, 6, 0, 0, 6, 0, by_head=False)
    assert "too little is left" in Rule().train(Outlook(work, 2e5, 1000, 1000)).cause
    assert "waiting for more text" in Rule().train(Outlook(work, 1e8, 1000, 1000)).cause
    assert Rule().train(Outlook(work, 1e8, 300_000, 1000)).act


def test_training_ends_soon_after_acceptance_stops_rising():
    quick, slow = (simulate(Job(tokens=5e8, learning_seconds=s)) for s in (10, 400))
    assert "stopped rising" in quick.cause and quick.head
    assert quick.trained < slow.trained / 3


def test_a_head_that_learns_little_is_given_up_early_and_not_used():
    outcome = simulate(Job(tokens=100e6, best=0.05, learning_seconds=5))
    assert not outcome.head and outcome.trained < 100 and outcome.speed > 0.99


def measured(seconds, roots, drafts, emitted, prefilled=0):
    """The mean step of a job of the 8B stand-in on an H200, with suffix lookup."""
    work = Workload(Costs(TOKEN, 4.8e-3, layers=32))
    work.add(seconds, roots, drafts, prefilled, emitted, 0, by_head=False)
    return Outlook(work, 1e8, 10**7, 0)


def test_no_head_is_trained_for_text_that_lookup_already_predicts():
    """Beside this lookup, a head of 2.2 tokens a step left the job's rate as it was."""
    outlook = measured(9.4e-3, 32, 117, 92)
    assert "would save too little" in Rule().train(outlook).cause
    assert abs(outlook.workload.saving(histogram(0.58))) < 0.02


def test_the_saving_is_near_what_a_real_head_gave_beside_a_weak_lookup():
    """A head of this acceptance length, 2.2, took the job from 9,228 to 9,763 tokens a second."""
    work = measured(5.78e-3, 31.8, 74.5, 54.1, prefilled=13.6).workload
    assert work.saving([6034, 3297, 1885, 1129, 1668]) == pytest.approx(1 - 9228 / 9763, abs=0.03)


def test_neither_repetitive_reasoning_nor_short_answers_train_at_full_batch():
    assert not Rule().train(measured(30.6e-3, 147, 353, 385)).act
    assert not Rule().train(measured(24e-3, 600, 253, 800, prefilled=250)).act


def test_a_head_that_is_weaker_than_lookup_still_pays_where_steps_only_read_kv():
    job = Job(1e9, requests=16, context=50_000, lookup=0.8)
    assert job.workload(0.4).rate > job.workload().rate
    assert Rule().switch(Outlook(job.workload(), 1e9, 0, 0), histogram(0.4), rebuilding=True).act


def test_any_job_wins_back_what_it_spends_on_a_head_as_good_as_expected():
    rng, trained = random.Random(0), 0
    for _ in range(150):
        requests = round(2 ** rng.uniform(2, 10))
        job = Job(
            tokens=10 ** rng.uniform(5, 8),
            requests=requests,
            context=round(rng.uniform(0.05, 1) * min(30_000, 900_000 / requests)),
            prefill=10 ** rng.uniform(-2, 1),
            lookup=rng.uniform(0, 0.8),
            learning_seconds=20,
        )
        outcome = simulate(job)
        trained += outcome.head
        assert outcome.speed > 0.999, job
    assert trained > 30


def test_a_head_is_dropped_once_it_has_idled_away_the_cost_of_a_switch():
    def drops(job, left=1e9, idle_seconds=3600):
        return Rule().drop(Outlook(job.workload(0.68), left, 0, 500_000), idle_seconds).act

    busy = Job(0, requests=1024, context=100)
    assert drops(busy)
    assert not (drops(Job(0)) or drops(busy, left=1e6) or drops(busy, idle_seconds=60))


def test_another_tasks_head_is_taken_only_if_it_outweighs_the_switch():
    def takes(left):
        outlook = Outlook(Job(0).workload(), left, 0, 850_000)
        return Rule().switch(outlook, histogram(0.68), rebuilding=False).act

    assert takes(1e7) and not takes(1e5)


def test_a_head_saves_less_beside_a_split_model_since_it_runs_on_one_gpu():
    alone = Job(1e9).workload()
    split = replace(alone, costs=replace(alone.costs, gpus=8))
    assert 0 < split.saving(histogram(0.7)) < alone.saving(histogram(0.7))
