"""The tree builder's choices, its settings, and the choice between rival proposals."""

import pytest
import torch

from batchspec import BatchspecError
from batchspec.core.options import DrafterOptions
from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.drafters.tree.shape import TreeShape
from harness import GREEDY, decoder_of, make_loop, request, run
from tiny_models import VOCAB, make_model


def eagle2_paths(model, context, shape):
    """The paper's procedure, on lists, with an uncached pass for every node."""
    frontier, recorded = [(0.0, ())], []
    for _ in range(shape.depth):
        children = []
        for score, path in frontier:
            with torch.no_grad():
                logits = model(torch.tensor([[*context, *path]])).logits[0, -1]
            best = zip(*(t.tolist() for t in logits.log_softmax(0).topk(shape.top_k)), strict=True)
            children += [(score + own, (*path, token)) for own, token in best]
        recorded += children
        frontier = sorted(children, reverse=True)[: shape.top_k]
    return [path for _, path in sorted(recorded, reverse=True)[: shape.max_drafts]]


def paths_of(drafts):
    paths = []
    for token, parent in zip(drafts.tokens[0].tolist(), drafts.parents[0].tolist(), strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths


@pytest.mark.parametrize("shape", [TreeShape(16, 3, 5), TreeShape(63, 7, 10), TreeShape(2, 4, 1)])
def test_the_proposal_is_the_best_of_what_the_levels_found(shape):
    draft = make_model(seed=1, initializer_range=0.6)  # confident enough for deep paths
    drafter = ModelDrafter(shape, decoder_of(draft), VOCAB)
    proposals, propose = [], drafter.propose

    def recording(context, rows, limits, depth):
        drafts, row = propose(context, rows, limits, depth), rows[0]
        if limits[0] >= max(shape.slots, shape.max_drafts):
            context = context.requests.tokens[row, : context.requests.lengths[row]].tolist()
            proposals.append((context, paths_of(drafts)))
        return drafts

    drafter.propose = recording
    loop = make_loop(decoder_of(make_model()), drafter, graphs=False)
    run(loop, [request(range(5, 25), max(shape.slots, shape.max_drafts) + 4)])
    assert len(proposals) >= 2
    for context, paths in proposals:
        assert paths == eagle2_paths(draft, context, shape)


def tokens_per_step(target, drafter, prompts, settings=GREEDY):
    requests = [request(prompt, 60, settings, row) for row, prompt in enumerate(prompts)]
    run(make_loop(target, drafter), requests)
    return 60 * len(requests) / sum(item.acceptance().steps for item in requests)


@pytest.mark.parametrize("settings", [GREEDY, (0.8, 0, 1, 0)])
def test_a_tree_accepts_more_than_a_chain(settings):
    model, prompts = make_model(), [[3 + row] * 4 for row in range(4)]
    target, draft = decoder_of(model), decoder_of(model)
    draft.lm_head.weight.add_(0.1 * torch.randn(VOCAB, 64).to(draft.device))
    chain, tree = (
        tokens_per_step(target, ModelDrafter(shape, draft, VOCAB), prompts, settings)
        for shape in (TreeShape.chain(4), TreeShape(16, 4, 4))
    )
    assert tree > chain + 0.3 > 1.6


def test_each_request_takes_the_rival_that_does_better():
    model = make_model(vocab_size=24)
    target, prompts = decoder_of(model), [[3, 4, 5]] * 24  # equal greedy texts: lookup's best case

    def rate(learned, suffix):
        learned = learned and ModelDrafter(TreeShape.chain(4), learned, 24)
        suffix = suffix and SuffixDrafter(4, target.kernels, target.device)
        both = CombinedDrafter(learned, suffix) if learned and suffix else learned or suffix
        return tokens_per_step(target, both, prompts)

    poor = decoder_of(make_model(seed=1, vocab_size=24))
    lookup = rate(None, True)
    assert rate(poor, True) > 0.9 * lookup > 1.5 * rate(poor, False)
    # Equal requests race for the lookup's entries, which costs a GPU up to 3% more steps.
    assert rate(target, True) > 0.92 * rate(target, False) > lookup


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, TreeShape(5, 1, 5)),
        ({"tokens": 63}, TreeShape(63, 1, 63)),
        ({"depth": 20}, TreeShape(20, 1, 20)),
        ({"top_k": 4}, TreeShape(16, 4, 6)),
        ({"top_k": 4, "tokens": 3}, TreeShape(3, 4, 3)),
        ({"top_k": 2, "depth": 2}, TreeShape(6, 2, 2)),
        ({"top_k": 2, "tokens": 40}, TreeShape(40, 2, 11)),
        ({"top_k": 16}, TreeShape(16, 16, 4)),
    ],
)
def test_unset_sizes_follow_the_set_ones(options, shape):
    assert TreeShape.of(DrafterOptions(kind="eagle", name="head", **options)) == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 4, "depth": 3}, "give only 3 drafts"),
        ({"tokens": 4, "depth": 5, "top_k": 2}, "allow 4 levels"),
        ({"top_k": 10, "depth": 8}, "allow 7 levels"),
        ({"top_k": 0}, "drafter.top_k must be"),
        ({"kind": "dflash", "top_k": 2}, "takes no drafter.top_k"),
        ({"kind": "suffix", "name": None, "suffix": True}, "takes no drafter.suffix"),
    ],
)
def test_sizes_that_cannot_be_had_are_refused(options, message):
    with pytest.raises(BatchspecError, match=message):
        TreeShape.of(DrafterOptions(**{"kind": "eagle", "name": "head"} | options))
