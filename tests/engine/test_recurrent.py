"""Recurrent states through drafts, chunks, preemption and snapshots. On a GPU it runs in bf16."""

import random
from functools import cache

import pytest
import torch

from batchspec.drafters.eagle import EagleDrafter
from batchspec.drafters.heads.mtp import MtpHead
from batchspec.drafters.step import Drafts
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from harness import GREEDY, TreeOracle, decoder_of, head_drafter, make_loop, request, run
from hybrids import HYBRIDS, make_hybrid, make_mtp
from tiny_models import DEVICE, reference_greedy

VOCAB = 32
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
SAMPLED = (0.8, 0, 0.9, 0)


class ChainOracle(TreeOracle):
    """Chains that go wrong at a varying depth, so that rejections fall on both sides of a page."""

    branches = False
    max_drafts, depths = 19, (19,)

    def propose(self, context, rows, limits, depth):
        text = torch.searchsorted(self._keys, context.requests.keys[rows])
        level, lengths = torch.arange(19, device=DEVICE), context.requests.lengths[rows][:, None]
        places = (lengths + level).clamp(max=self._texts.shape[1] - 1)
        truth = self._texts[text.clamp(max=len(self._keys) - 1)[:, None], places]
        tokens = truth.where(level != lengths * 7 % 23, (truth + 1) % VOCAB)
        return Drafts(tokens, (level - 1).expand_as(tokens), places % 3)


@cache
def source(family="qwen3_5_text"):
    kinds = ["linear_attention", "full_attention"] * 3
    return make_hybrid(family, vocab_size=VOCAB, num_hidden_layers=6, layer_types=kinds)


@cache
def target(family="qwen3_5_text", dtype=DTYPE):
    return decoder_of(source(family), dtype)


def workload():
    rng = random.Random(0)
    stem = rng.choices(range(VOCAB), k=70)
    # The last two start together, and outgrow a cramped cache whatever they write.
    shapes = [(40, 9, 30), (40, 0, 30), (40, 0, 30), (70, 3, 30), (2, 1, 90), (1, 0, 90)]
    return [
        request(stem[:shared] + [row] * own, tokens, [GREEDY, SAMPLED][row % 2], row)
        for row, (shared, own, tokens) in enumerate(shapes)
    ]


@cache
def alone(family):
    loop = make_loop(target(family), max_requests=1, overlap=False)
    for item in (requests := workload()):
        run(loop, [item])
        loop.scheduler.cache.pool.forget_prefixes()
    return requests


def mtp(family, model, tokens=3):
    reference = make_mtp(source(family))
    head = MtpHead(model, reference.state_dict(prefix="mtp.").items())
    return reference, EagleDrafter(TreeShape.chain(tokens), head, model.kernels)


def prefilled(monkeypatch, loop, requests):
    plans, plan = [], loop.scheduler.plan
    with monkeypatch.context() as patch:
        patch.setattr(loop.scheduler, "plan", lambda *a: plans.append(plan(*a)) or plans[-1])
        run(loop, requests)
    return sum(sum(step.chunks) for step in plans if step)


@pytest.mark.parametrize("cramped", [False, True])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen3_5_text", name) for name in ("none", "oracle", "suffix", "mtp")),
        *(("qwen3_5_text", name) for name in ("eagle3-speculators", "dflash-zlab")),
        ("qwen3_next", "oracle"),
    ],
)
def test_tokens_do_not_depend_on_how_the_job_runs(tmp_path, family, name, cramped):
    model, expected = target(family), alone(family)
    drafter = {
        "none": lambda: None,
        "oracle": lambda: ChainOracle(expected, VOCAB),
        "suffix": lambda: SuffixDrafter(5, model.kernels, model.device),
        "mtp": lambda: mtp(family, model)[1],
    }.get(name, lambda: head_drafter(tmp_path, name, source(family), model))()
    sizes = {"kv_cache_tokens": 144, "step_tokens": 23} if cramped else {}
    loop = make_loop(model, drafter, overlap=cramped or DEVICE == "cuda", **sizes)
    assert run(loop, requests := workload()) == [item.output for item in expected]
    assert (loop.scheduler.preemptions > 0) == cramped
    assert name != "oracle" or all(
        2 * item.acceptance().steps < len(item.output) for item in requests
    )


def test_a_template_and_the_samples_of_a_prompt_are_prefilled_once(monkeypatch):
    template = list(range(20)) * 2
    prompts = [template + [row] * 30 for row in range(3) for _ in range(2)]
    requests = [request(prompt, 4, SAMPLED, row) for row, prompt in enumerate(prompts)]
    # Whole pages are shared: 32 tokens of the template, and 64 of a prompt's 70.
    assert prefilled(monkeypatch, make_loop(target()), requests) == 32 + 3 * 32 + 6 * 6


def test_a_later_turn_starts_from_the_end_of_the_earlier_prompt(monkeypatch):
    loop = make_loop(target())
    run(loop, [first := request([*range(20)] * 2, 30, SAMPLED)])
    second = request([*first.prompt, *first.output, 1], 12)
    assert prefilled(monkeypatch, loop, [second]) == 71 - 32
    assert [second.output] == run(make_loop(target()), [request(second.prompt, 12)])


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_mtp_head_drafts_what_transformers_modules_predict(monkeypatch, family):
    """A miswired head still gives the right text, so the drafts themselves are compared."""
    model, prompt = source(family), list(range(3, 22))
    head, drafter = mtp(family, target(family, torch.float32))
    loop = make_loop(target(family, torch.float32), drafter, graphs=False, overlap=False)
    seen, propose = {}, drafter.propose

    def recording(context, rows, *others):
        drafts = propose(context, rows, *others)
        seen[int(context.requests.lengths[rows[0]])] = drafts.tokens[0].tolist()
        return drafts

    monkeypatch.setattr(drafter, "propose", recording)
    text = prompt + run(loop, [request(prompt, 9)])[0]
    assert text == prompt + reference_greedy(model, prompt, 9)
    assert len(seen) > 2
    for length, drafts in list(seen.items())[:3]:
        with torch.no_grad():
            tokens = torch.tensor([text[:length]])
            states = model.model(tokens[:, :-1]).last_hidden_state
            for _ in range(3):
                state = head(model, tokens[:, 1:], states)[:, -1:]
                tokens = torch.cat([tokens, model.lm_head(state).argmax(-1)], 1)
                states = torch.cat([states, state], 1)
        assert drafts == tokens[0, length:].tolist()
