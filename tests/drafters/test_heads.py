"""Each head's logits inside the engine, against an uncached pass that shares no code with it."""

import json
import random
from copy import copy
from functools import cache

import pytest
import torch

from batchspec.core.options import DrafterOptions
from batchspec.drafters.load import prepare_drafter
from batchspec.drafters.neural.confidence import GRADES, priors
from batchspec_kernels import REFERENCE, TRITON
from harness import GREEDY, decoder_of, make_loop, request, run
from reference_heads import LAYOUTS
from tiny_models import DEVICE, VOCAB, make_model

KERNELS = TRITON if DEVICE == "cuda" else REFERENCE


@cache
def target():
    return make_model(num_hidden_layers=8, rope_parameters={"rope_theta": 5e4})


def workload():
    """Prompts that part at a page's end, and just after it: EAGLE's KV tells the two apart."""
    stem = random.Random(0).choices(range(VOCAB), k=40)
    prompts = [stem, [*stem[:32], 7, 8], [*stem[:33], 9], stem[:1]]
    settings = [GREEDY, (0.8, 0, 1, 0)] * 2
    return [request(prompt, 14, settings[row], row) for row, prompt in enumerate(prompts)]


@cache
def finished():
    run(make_loop(decoder_of(target())), requests := workload())
    return {item.key: item.prompt + item.output for item in requests}


class Spy:
    """Records the drafter's logits, and plants the right token in most places."""

    def __init__(self, folder, kind, kernels=KERNELS, **options):
        self.target = decoder_of(target(), kernels=copy(kernels))
        self.target.kernels.rank_drafts = self._rank
        options = DrafterOptions(kind=kind, name=folder, **options)
        self.drafter = prepare_drafter(options, self.target.spec, None)(self.target)
        self.seen, self.proposals, self._kernels = [], [], kernels
        self._propose, self.drafter.propose = self.drafter.propose, self._on_propose
        if kind != "dflash":
            self._expand, self.drafter.expand = self.drafter.expand, self._on_expand

    def _on_propose(self, context, rows, limits, depth):
        state = context.requests
        self._limits = dict(zip(rows.tolist(), limits.tolist(), strict=True))
        self._contexts = {r: state.tokens[r, : state.lengths[r]].tolist() for r in self._limits}
        self._drafted, self._paths = {row: [] for row in self._limits}, None
        drafts = self._propose(context, rows, limits, depth)
        for line, row in enumerate(rows.tolist()):
            if limit := self._limits[row]:
                tokens, buckets = (
                    t[line, :limit].tolist() for t in (drafts.tokens, drafts.buckets)
                )
                self.proposals.append((self._contexts[row], tokens, buckets))
        return drafts

    def _on_expand(self, context, batch, features):
        rows, counts = batch.metadata.req_indices.tolist(), batch.metadata.query_lens.tolist()
        is_root, self._paths = self._paths is None, []
        levels = (t.view(len(rows), -1).tolist() for t in (batch.tokens, batch.metadata.ancestors))
        for row, count, tokens, masks in zip(rows, counts, *levels, strict=True):
            self._drafted[row] += [] if is_root else tokens
            for place, mask in enumerate(masks):
                path = [token for j, token in enumerate(self._drafted[row]) if mask >> j & 1]
                self._paths.append(path if place < count else None)
        return self._expand(context, batch, features)

    def _rank(self, logits, ids, rows, positions, keys, settings, guesses):
        tokens, chances = self._kernels.rank_drafts(
            logits, ids, rows, positions, keys, settings, guesses
        )
        for node, (row, position) in enumerate(torch.stack([rows, positions], 1).tolist()):
            context, limit = self._contexts[row], self._limits[row]
            path = list(self._drafted[row]) if self._paths is None else self._paths[node]
            if path is None or len(path) >= limit:
                continue
            assert position == len(context) + len(path)
            whole = torch.full((VOCAB,), -torch.inf)
            whole[slice(None) if ids is None else ids.cpu()] = logits[node].cpu()
            self.seen.append((context, path, limit, whole))
            right = finished()[int(keys[row])][position]
            if (
                random.Random(f"{row} {position} {len(path)}").random() < 0.7
                and right not in tokens[node]
            ):
                tokens[node, position % guesses] = right
            if self._paths is None:
                self._drafted[row].append(int(tokens[node, 0]))
        return tokens, chances


def check_logits(head, spy, requests):
    loop = make_loop(spy.target, spy.drafter, step_tokens=23, graphs=False, overlap=True)
    shared, admit = [], loop.scheduler.cache.admit
    loop.scheduler.cache.admit = lambda at, hit: shared.append(hit.tokens // 16) or admit(at, hit)
    run(loop, requests)
    for item in requests:
        assert item.prompt + item.output == finished()[item.key]
    for context, path, limit, logits in spy.seen:
        torch.testing.assert_close(logits, head.logits(context, path, limit), atol=2e-3, rtol=0)
    kept = {j for item in requests for j, steps in enumerate(item.acceptance().histogram) if steps}
    return shared, kept


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chains_logits_match_the_reference(tmp_path, layout):
    head = LAYOUTS[layout](tmp_path, target())
    spy = Spy(tmp_path, head.kind, tokens=3)
    shared, kept = check_logits(head, spy, workload())
    assert shared == [0, 1 if head.kind == "eagle" else 2, 2, 0]
    assert kept >= {0, 1, 3} and len(spy.seen) > 40


@pytest.mark.parametrize("layout", ["eagle1-qwen2", "eagle3-speculators", "glide-2-layers"])
def test_a_trees_logits_match_the_reference(tmp_path, layout):
    head = LAYOUTS[layout](tmp_path, target())
    spy = Spy(tmp_path, head.kind, tokens=14, top_k=2, depth=4)
    _, kept = check_logits(head, spy, workload())
    assert max(kept) >= 2 and max(len(path) for _, path, _, _ in spy.seen) == 3


def test_in_a_causal_block_a_slot_sees_no_later_one(tmp_path):
    """Its first draft is then that of a one-slot block, which needs no mask."""
    head = LAYOUTS["dspark-specforge"](tmp_path, target())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"is_causal": True}))
    spy = Spy(tmp_path, "dflash")
    run(make_loop(spy.target, spy.drafter, graphs=False), workload()[:1])
    firsts = [(context, logits) for context, path, _, logits in spy.seen if not path]
    assert len(firsts) > 1
    for context, logits in firsts:
        torch.testing.assert_close(logits, head.logits(context, [], 1), atol=2e-3, rtol=0)


@pytest.mark.parametrize("layout", ["dspark-deepspec", "dspark-specforge"])
def test_a_whole_block_is_graded_by_the_confidence_head(tmp_path, layout):
    head = LAYOUTS[layout](tmp_path, target())
    spy = Spy(tmp_path, "dflash")
    assert spy.drafter.max_drafts == head.most_drafts
    check_logits(head, spy, workload()[:2])
    grades = set()
    for context, tokens, buckets in spy.proposals:
        for slot, kind in enumerate(buckets):
            grades.add(grade := kind * GRADES // len(priors()))
            confidence = head.confidence(context, tokens[:slot], len(tokens))
            assert grade - 0.01 <= confidence * GRADES <= grade + 1.01
    assert len(grades) > 1
