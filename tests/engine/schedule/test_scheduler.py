"""The host's bookkeeping, against a simulated device that checks every slot it is given."""

import itertools
import random
from collections import deque

import pytest
import torch

from batchspec.cache.layout import CacheLayout
from batchspec.cache.spec import KVSpec
from batchspec.engine import request as request_module
from batchspec.engine.limits import Limits
from batchspec.engine.schedule.scheduler import Scheduler
from batchspec_kernels.attention.paging import PAGE_SIZE
from batchspec_kernels.recurrent.state import RecurrentSpec
from harness import request

FORECAST_FROM = "batchspec.engine.schedule.scheduler._FORECAST_FROM"


def make_scheduler(pages=64, requests=8, step_tokens=256, max_drafts=0, windows=(0,), **needs):
    """A window of None stands for a recurrent layer."""
    recurrent = RecurrentSpec(1, 1, 4, 2, torch.float32)
    layers = [recurrent if w is None else KVSpec(1, 2, torch.float32, w) for w in windows]
    layout = CacheLayout.of(layers)
    blocks = pages * layout.tables + 2 * layout.state_blocks
    sizes = {"requests": requests, "blocks": blocks, "step_tokens": step_tokens}
    drafts = {"max_drafts": max_drafts, "fixed_drafts": max_drafts}
    return Scheduler(Limits(cache=layout, context=256, **sizes, **drafts, **needs))


def until_idle(scheduler):
    """Yields for each step. Leaked pages or rows would keep requests waiting for ever."""
    for _ in range(20_000):
        if not scheduler.num_running and not scheduler.waiting:
            return
        yield
    pytest.fail(f"{len(scheduler.waiting)} requests still wait, with too few pages")


def next_token(tokens):
    return hash(tuple(tokens)) % 5


class SimulatedDevice:
    """It reads only a step's plain arrays. A slot's "KV" is its layer and the prefix behind it."""

    def __init__(self, rng, max_drafts, layout, lookahead):
        self.rng, self.max_drafts, self.lookahead = rng, max_drafts, lookahead
        self.layers = [layer for layer in layout.placements if isinstance(layer.spec, KVSpec)]
        self.states, self.snapshots = {}, []
        self.kv, self.tables, self.tokens, self.cached, self.limits = {}, {}, {}, {}, {}

    def slot(self, layer, req_index, index):
        block = self.tables[layer.table, req_index, index // PAGE_SIZE]
        return layer.plane, block, index % PAGE_SIZE

    def load(self, step):
        if new := step.admissions:
            tokens = iter(new.tokens.tolist())
            for at, (length, cached, limit, *_) in zip(new.req_indices, new.scalars, strict=True):
                self.tokens[at] = [next(tokens) for _ in range(length)]
                self.cached[at], self.limits[at] = int(cached), int(limit)
                self.tables = {key: block for key, block in self.tables.items() if key[1] != at}
        for *key, block in step.cache_updates.pages.tolist():
            self.tables[tuple(key)] = block
        for source, target in step.cache_updates.copies.tolist():
            self.write_state(target, self.read_state(source))
        self.states |= {at: blocks for at, _, *blocks in step.cache_updates.states.tolist()}
        self.snapshots = step.cache_updates.snapshots.tolist()

    def write_state(self, blocks, prefix):
        """A recurrent state is the prefix behind it, and fills the blocks that KV also uses."""
        for key in itertools.product(range(len(self.layers)), blocks, range(PAGE_SIZE)):
            self.kv[key] = prefix

    def read_state(self, blocks):
        keys = itertools.product(range(len(self.layers)), blocks, range(PAGE_SIZE))
        first, *others = (self.kv[key] for key in keys)
        assert all(other == first for other in others)
        return first

    def advance_state(self, at, start):
        tokens, blocks = self.tokens[at], self.states[at]
        assert not start or self.read_state(blocks) == tokens[:start]
        self.write_state(blocks, tokens[: self.cached[at]])
        for owner, position, *saved in self.snapshots:
            if owner == at:
                assert start < position <= self.cached[at]
                self.write_state(saved, tokens[:position])

    def step(self, plan):
        self.load(step := plan.step_input())
        results, reads = [], []
        for place, (at, chunk) in enumerate(zip(step.req_indices, step.chunks, strict=True)):
            tokens, start = self.tokens[at], self.cached[at]
            if (known := len(tokens)) >= self.limits[at]:
                continue
            drafts = min(self.max_drafts, self.limits[at] - known - 1) * (place < step.num_decoding)
            if start + chunk == known:
                for _ in range(1 + self.rng.randint(0, drafts)):
                    tokens.append(next_token(tokens))
                results.append((plan.scheduled[place], tokens[known:], drafts))
            self.cached[at] = start + chunk + max(0, len(tokens) - known - 1)
            for index in range(start, start + chunk + drafts):
                kept = tokens[: index + 1] if index < self.cached[at] else "rejected"
                for layer in self.layers:
                    self.kv[self.slot(layer, at, index)] = (layer, kept)
            if self.states:
                self.advance_state(at, start)
            reads.append((at, start - self.lookahead))
        for (at, first), layer in itertools.product(reads, self.layers):
            oldest = max(0, first + 1 - layer.spec.window) if layer.spec.window else 0
            for index in range(oldest, self.cached[at]):
                assert self.kv[self.slot(layer, at, index)] == (layer, self.tokens[at][: index + 1])
        return results


@pytest.mark.parametrize("seed", range(90))
def test_every_request_reads_its_own_prefix_and_returns_its_pages(monkeypatch, seed):
    rng = random.Random(seed)
    if seed % 3 == 0:
        monkeypatch.setattr(FORECAST_FROM, 1)
    max_drafts, lag = rng.choice([0, 3, 20]), rng.choice([0, 1])
    windows, lookahead = rng.choice([(0,), (17,), (0, 33, 33), (5, 20, 0)]), rng.choice([0, 1])
    windows += (None,) * (seed >= 60)
    sizes = (rng.choice([9, 12, 64]), rng.choice([1, 3, 8]), rng.choice([5, 64]))
    scheduler = make_scheduler(*sizes, max_drafts, windows, lookahead=lookahead)
    stem = rng.choices(range(5), k=20)
    while len(stem) < 48:  # Some prompts continue what an earlier request writes.
        stem.append(next_token(stem))
    requests = [
        request(stem[: rng.choice([1, 20, 48])] + [7] * rng.choice([0, 20]), rng.randint(1, 60))
        for _ in range(16)
    ]
    for item in requests:
        scheduler.add(item)
    device = SimulatedDevice(rng, max_drafts, scheduler._limits.cache, lookahead)
    in_flight = deque()
    for _ in until_idle(scheduler):
        in_flight.append(device.step(scheduler.plan(max_drafts, max_drafts)))
        if len(in_flight) > lag:
            for result in in_flight.popleft():
                scheduler.record(*result)
    assert scheduler.cache.pool.free == scheduler.cache.pool.total
    for item in requests:
        tokens = item.prompt + item.output
        assert len(item.output) == item.max_tokens
        assert item.output == [next_token(tokens[:i]) for i in range(len(item.prompt), len(tokens))]


def crowd(lengths, stop_ids):
    """The most requests at a time, and the preemptions, if they end at these lengths."""
    scheduler, ends, most = make_scheduler(pages=128, requests=64), {}, 0
    for index, length in enumerate(lengths):
        scheduler.add(item := request([index + 2] * 8, 200, stop_ids=stop_ids))
        ends[item] = length
    for _ in until_idle(scheduler):
        plan, most = scheduler.plan(0), max(most, scheduler.num_running)
        for running in plan.scheduled[: plan.sampling]:
            scheduler.record(
                running, [int(len(running.request.output) + 1 == ends[running.request])], 0
            )
    return most, scheduler.preemptions


@pytest.mark.parametrize("stop_ids", [(), (1,)])
def test_long_requests_are_not_overbooked(monkeypatch, stop_ids):
    lengths = [random.Random(row).randint(60, 200) if stop_ids else 200 for row in range(100)]
    _, preemptions = crowd(lengths, stop_ids)
    monkeypatch.setattr("batchspec.engine.schedule.scheduler._FEWEST_FORECAST", 999)
    assert 4 * preemptions < crowd(lengths, stop_ids)[1]


def test_a_jobs_last_rows_do_not_wait_for_the_forecast():
    assert crowd([200] * 11, ())[0] == 11


def test_requests_that_stop_early_are_not_held_to_their_limit(monkeypatch):
    monkeypatch.setattr(FORECAST_FROM, 1)
    most, preemptions = crowd([10, 20, 30] * 60, (1,))
    assert most > 3 * (128 * PAGE_SIZE // 208) and preemptions == 0


def test_samples_of_one_prompt_prefill_it_once():
    scheduler = make_scheduler()
    for _ in range(4):
        scheduler.add(request(range(70), 5))
    assert scheduler.plan(0).chunks == [70, 6, 6, 6]
    assert scheduler.cache.pool.free == 64 - 4 - 4


def test_a_finished_requests_prefix_is_reused_until_it_is_forgotten():
    scheduler = make_scheduler()

    def prefill():
        scheduler.add(item := request(range(64), 1))
        chunks = scheduler.plan(0).chunks
        scheduler.remove(item)
        return chunks

    assert [prefill(), prefill()] == [[64], [16]]
    scheduler.cache.pool.forget_prefixes()
    assert prefill() == [64]


def test_a_long_prompt_is_prefilled_in_chunks_beside_decoding():
    scheduler = make_scheduler(step_tokens=40)
    scheduler.add(request([1], 9))
    scheduler.add(request(range(100), 9))
    plans = [scheduler.plan(0) for _ in range(3)]
    shapes = [(len(plan.decoding), plan.chunks, plan.sampling) for plan in plans]
    assert shapes == [(0, [1, 39], 1), (1, [39], 1), (1, [22], 2)]


def test_the_longest_limit_starts_first_among_requests_that_arrive_together():
    scheduler, started = make_scheduler(step_tokens=40), []
    for limits in ([5, 30, 9, 30], [99], [], [], []):
        for limit in limits:
            scheduler.add(request([len(scheduler.waiting)] * 36, limit))
        started += [running.request for running, _ in scheduler.plan(0).admitted]
    assert [item.max_tokens for item in started] == [30, 30, 9, 5, 99]
    assert [item.prompt[0] for item in started[:2]] == [1, 3]


def test_prefill_leaves_the_room_that_drafts_ask_for():
    scheduler = make_scheduler(step_tokens=40, max_drafts=8)
    for prompt in ([1], [2], range(200)):
        scheduler.add(request(prompt, 90))
    chunks = [scheduler.plan(8, drafts).chunks for drafts in (0, 0, 2.5, 99)]
    assert chunks == [[1, 1, 38], [38], [33], [10]]


def prefill_alone(scheduler, prompt):
    """The tokens of the prompt that no cached page held."""
    scheduler.add(item := request(prompt, 1))
    (chunk,) = scheduler.plan(0).chunks
    scheduler.remove(item)
    return chunk


@pytest.mark.parametrize(("lookahead", "shared"), [(0, 32), (1, 16)])
def test_a_page_is_shared_only_if_the_tokens_that_the_drafter_looks_ahead_to_agree(
    lookahead, shared
):
    scheduler = make_scheduler(lookahead=lookahead)
    prefill_alone(scheduler, [*range(32), 1, 1])
    assert prefill_alone(scheduler, [*range(32), 2, 2]) == 34 - shared
    assert prefill_alone(scheduler, [*range(32), 1, 2]) == 2


def test_a_prefix_is_evicted_from_its_end():
    scheduler = make_scheduler(pages=4)
    prefill_alone(scheduler, range(49))
    prefill_alone(scheduler, [99] * 17)  # takes the blank page, and one of the three cached
    assert prefill_alone(scheduler, range(49)) == 17


def test_the_prefixes_of_an_aborted_step_are_not_shared():
    scheduler = make_scheduler()
    scheduler.add(request(range(64), 1))
    scheduler.plan(0)
    scheduler.clear()
    assert prefill_alone(scheduler, range(64)) == 64


def test_pages_are_reserved_for_a_drafter_that_writes_more_slots_than_it_proposes():
    scheduler = make_scheduler(max_drafts=2, draft_slots=20)
    scheduler.add(item := request(range(10), 99))
    (running,) = scheduler.plan(2).scheduled
    for _ in range(PAGE_SIZE):
        scheduler.record(running, [0], 0)
        assert scheduler.plan(2).decoding == [running]
        assert running.allocation.slots >= len(item) + 20


def preempted():
    """Two requests outgrow the cache while a third waits. The second's last result is still due."""
    scheduler = make_scheduler(pages=4, requests=2)
    requests = [request([row] * 8, 50) for row in range(3)]
    for item in requests:
        scheduler.add(item)
    scheduled = scheduler.plan(0).scheduled
    while len(scheduler.plan(0).scheduled) == 2:
        for running in scheduled:
            scheduler.record(running, [0], 0)
    assert scheduler.preemptions == 1
    return scheduler, requests, scheduled[1]


def test_a_preempted_request_returns_before_newer_ones_and_ignores_its_old_admissions_result():
    scheduler, (first, second, eagle3), old_admission = preempted()
    scheduler.remove(first)
    assert scheduler.plan(0).scheduled[0].request is second
    assert not scheduler.record(old_admission, [9], 0)
    assert set(second.output) == {0} and not eagle3.output


def test_a_request_that_is_removed_while_preempted_does_not_return():
    scheduler, (first, second, eagle3), _ = preempted()
    scheduler.remove(second)
    scheduler.remove(first)
    assert [running.request for running in scheduler.plan(0).scheduled] == [eagle3]


def test_a_prompt_that_waits_is_hashed_once(monkeypatch):
    hashed, extend = [], request_module.extend_hashes
    monkeypatch.setattr(
        request_module, "extend_hashes", lambda *a: hashed.append(len(a[1])) or extend(*a)
    )
    scheduler = make_scheduler(pages=16)
    scheduler.add(request(range(100), 50))
    scheduler.add(request([9] * 200, 9))
    for _ in range(5):
        scheduler.plan(0)
    assert (len(scheduler.waiting), hashed) == (1, [100, 200])


def test_a_limit_beyond_any_integer_type_is_cut_to_the_context(monkeypatch):
    monkeypatch.setattr(FORECAST_FROM, 1)
    scheduler = make_scheduler(pages=20)
    requests = [request([row] * 8, 10**19) for row in range(3)]
    for item in requests:
        scheduler.add(item)
    for _ in until_idle(scheduler):
        plan = scheduler.plan(0)
        for running in plan.scheduled[: plan.sampling]:
            scheduler.record(running, [0], 0)
    assert [(len(item), item.finish_reason) for item in requests] == [(256, "length")] * 3
