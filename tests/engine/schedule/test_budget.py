"""The host's choice of how many drafts to verify, and the device's choice of which."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from batchspec.drafters.step import Accepted, Drafts
from batchspec.engine.schedule.budget import (
    ACCEPT_PROB_BINS,
    AutoBudget,
    StepCosts,
    StepShape,
    StepStats,
)
from batchspec.engine.worker.selection import DraftSelector
from batchspec_kernels import REFERENCE

SIZES = list(range(64, 2049, 64))
# Like a large model on a GPU: flat until the products become compute-bound.
COSTS = StepCosts(SIZES, [max(5e-3, size * 25e-6) for size in SIZES], [0] * len(SIZES), True)


def settle(budget, requests, chances, kv_seconds=0.0, level_seconds=1e-5, node_mask_seconds=0.0):
    """The choices over 100 steps in which each request has one draft of each chance."""
    shape, choices = StepShape(requests, requests, requests), []
    for _ in range(100):
        choices.append(drafting := budget.choose(shape))
        proposed = np.zeros((4, ACCEPT_PROB_BINS), np.int64)
        for depth, chance in enumerate(chances[: drafting.depth or 0]):
            proposed[depth, int(chance * ACCEPT_PROB_BINS)] = requests
        tokens = np.array([requests + drafting.tokens])
        seconds = COSTS.seconds(tokens, tokens)[0] + kv_seconds
        drafted = level_seconds * (drafting.depth or 0)
        masks = node_mask_seconds * (requests + min(drafting.tokens, proposed.sum()))
        stall = max(0.0, masks - seconds)
        budget.learn(shape, drafting, StepStats(drafted, seconds + stall, proposed, masks, stall))
    return choices


@pytest.mark.parametrize(
    ("requests", "chances", "kv_seconds", "tokens"),
    [
        (16, [0.3, 0.1, 0.05, 0.01], 0, 64),  # a small batch has room for anything
        (512, [0.6, 0.3, 0.1, 0.05], 0, 0),  # at full batch a draft costs as much as a real token
        (512, [0.6, 0.3, 0.1, 0.05], 15e-3, 512),  # unless the step is mostly spent reading KV
    ],
)
def test_only_drafts_that_pay_are_verified(requests, chances, kv_seconds, tokens):
    budget = AutoBudget(4, (4,), COSTS, 2048)
    assert settle(budget, requests, chances, kv_seconds)[-1].tokens == tokens


@pytest.mark.parametrize(("kv_seconds", "room"), [(0, 0), (15e-3, 1), (60e-3, 2)])
def test_drafts_take_room_from_prefill_only_where_they_save_reading_kv(kv_seconds, room):
    budget = AutoBudget(4, (4,), COSTS, 2048)
    settle(budget, 512, [0.8, 0.5, 0.1, 0.05], kv_seconds)
    assert budget.reserved_drafts == pytest.approx(room)


@pytest.mark.parametrize(
    ("node_mask_seconds", "tokens"),
    [
        (10e-6, 512),  # The forward pass hides the masks.
        (48e-6, 128),  # It hides those of a few drafts.
        (200e-6, 0),  # The host is the limit, so a draft costs as much as a real token.
    ],
)
def test_drafts_are_not_verified_where_the_device_would_wait_for_their_masks(
    node_mask_seconds, tokens
):
    budget, chances = AutoBudget(4, (4,), COSTS, 2048), [0.6, 0.3, 0.1, 0.05]
    choices = settle(budget, 512, chances, 15e-3, node_mask_seconds=node_mask_seconds)
    assert choices[-1].tokens == pytest.approx(tokens, abs=16)
    assert settle(budget, 512, chances, 15e-3)[-1].tokens == 512  # The grammars have ended.


def test_on_a_cpu_drafts_share_in_no_overhead():
    budget = AutoBudget(4, (4,), replace(COSTS, padded=False), 2048)
    assert settle(budget, 512, [0.6, 0.3, 0.1, 0.05], 15e-3)[-1].tokens == 0


def test_a_costly_drafter_runs_only_as_deep_as_pays():
    budget = AutoBudget(4, (1, 2, 3, 4), COSTS, 2048)
    assert settle(budget, 8, [0.9, 0.7, 0.1, 0.05], level_seconds=1e-3)[-1].depth == 2


def test_a_drafter_that_was_switched_off_is_tried_again():
    budget = AutoBudget(4, (1, 2, 3, 4), COSTS, 2048)
    poor = settle(budget, 8, [0.02] * 4, level_seconds=1e-3)
    assert sum(choice.depth is not None for choice in poor) <= 2
    assert settle(budget, 8, [0.95, 0.9, 0.85, 0.8], level_seconds=1e-3)[-1].depth == 4


def test_lookup_goes_on_alone_where_its_learned_rival_does_not_pay():
    budget, shape, depths = AutoBudget(4, (0, 4), COSTS, 2048), StepShape(64, 64, 64), []
    proposed = np.zeros((4, ACCEPT_PROB_BINS), np.int64)
    proposed[0, 16] = 64
    for _ in range(100):
        depths.append((drafting := budget.choose(shape)).depth)
        budget.learn(shape, drafting, StepStats(0.05 if drafting.depth else 1e-4, 5e-3, proposed))
    assert depths.count(0) == 99


@pytest.mark.parametrize(("head_drafts", "probes"), [(1, 4), (4, 2)])
def test_the_more_a_head_gains_the_rarer_are_the_steps_without_it(head_drafts, probes):
    budget, shape, depths = AutoBudget(4, (0, 4), COSTS, 2048), StepShape(8, 8, 8), []
    for _ in range(200):
        depths.append((drafting := budget.choose(shape)).depth)
        proposed = np.zeros((4, ACCEPT_PROB_BINS), np.int64)
        proposed[: head_drafts if drafting.depth else 0, 16] = 8
        budget.learn(shape, drafting, StepStats(1e-5, 5e-3, proposed))
    # Such a step wastes 45% or 77% of its time, and probes may waste 1% of the whole.
    assert depths[2:].count(0) == probes


def select(limits, budget):
    selector = DraftSelector(2, 4, torch.tensor([0.9, 0.5, 0.1]), REFERENCE)
    tokens = torch.tensor([[10, 11, 12, 13], [20, 21, 22, 23]])
    parents = torch.tensor([[-1, -1, 1, 2], [-1, 0, 1, 2]])
    selector.offer(Drafts(tokens, parents, torch.tensor([[2, 0, 0, 1], [1, 0, -1, 0]])))
    selector.select(torch.tensor(limits), torch.tensor(budget))
    return selector


def chosen(selector, field):
    columns = selector.chosen.drafts[["tokens", "depths", "ancestors"].index(field)].tolist()
    counts = selector.chosen.counts.tolist()
    return [row[:count] for row, count in zip(columns, counts, strict=True)]


def test_the_budget_goes_to_the_likeliest_paths_of_any_request():
    selector = select([4, 4], 3)
    assert chosen(selector, "tokens") == [[11, 12], [20]]
    assert chosen(selector, "depths") == [[1, 2], [1]]
    assert chosen(selector, "ancestors") == [[0b1, 0b11], [0b1]]


def test_no_budget_buys_an_orphan_or_a_draft_without_a_slot():
    assert chosen(select([2, 4], 99), "tokens") == [[10, 11], [20, 21]]


def test_chances_follow_what_the_target_sampled_even_with_no_budget():
    selector = select([4, 0], 0)
    tokens, counts = torch.tensor([[10, 0, 0, 0, 0], [0] * 5]), torch.tensor([1, 1])
    for _ in range(200):
        selector.learn(Accepted(tokens, counts, tokens, counts.bool()))
    assert selector.accept_probs.tolist() == pytest.approx([0.0, 0.5, 1.0], abs=0.02)
