"""The logits of Gemma 4's assistant inside the engine, against those of transformers' class."""

import random
from copy import copy
from functools import cache

import pytest
import torch

from batchspec import BatchspecError
from batchspec.core.options import DrafterOptions
from batchspec.device.choice import kernels_for
from batchspec.drafters.load import prepare_drafter
from batchspec.drafters.suffix import SuffixDrafter
from batchspec.models.config import spec_of
from gemma4 import WINDOW, make_assistant, make_gemma4
from harness import decoder_of, make_loop, request, run
from tiny_models import DEVICE, VOCAB, make_model

model = cache(make_gemma4)


def workload():
    """The second prompt finds a prefix, and drafts first where its window has just left a page."""
    stem = random.Random(0).choices(range(VOCAB), k=40)
    prompts = [stem, stem[: 15 + WINDOW], stem[:1]]
    return [request(prompt, 10, (0.8, 0, 1, 0), row) for row, prompt in enumerate(prompts)]


def drafter_of(folder, target, kind="assistant", **options):
    options = DrafterOptions(kind=kind, name=folder, **options)
    return prepare_drafter(options, target.spec, None)(target)


@cache
@torch.no_grad()
def verified(context):
    """Returns the target's last state and its shared KV, as a decoding step leaves them."""
    out = model()(torch.tensor([context]), output_hidden_states=True, return_shared_kv_states=True)
    shared = dict(out.shared_kv_states)
    shared["sliding_attention"] = [half[:, :, -WINDOW:] for half in shared["sliding_attention"]]
    return out.hidden_states[-1][:, -1:], shared


@torch.no_grad()
def their_logits(assistant, context, path):
    state, shared = verified(tuple(context[:-1]))
    for token in [context[-1], *path]:
        joined = torch.cat([model().get_input_embeddings()(torch.tensor([[token]])), state], -1)
        position = torch.tensor([[len(context) - 1]])
        out = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
        state = out.last_hidden_state
    return out.logits[0, 0]


@pytest.mark.parametrize(("top_k", "tokens", "tied"), [(1, 3, True), (2, 6, False)])
def test_draft_logits_equal_transformers(tmp_path, top_k, tokens, tied):
    assistant = make_assistant(model(), tie_word_embeddings=tied)
    assistant.save_pretrained(tmp_path)
    target = decoder_of(model(), kernels=copy(kernels_for(torch.device(DEVICE))))
    expected = run(make_loop(target), plain := workload())
    texts = {item.key: item.prompt + item.output for item in plain}
    drafter = drafter_of(tmp_path, target, tokens=tokens, top_k=top_k, depth=3)
    expand, rank, nodes, drafted, depths = drafter.expand, target.kernels.rank_drafts, [], {}, []

    def on_expand(context, batch, states):
        state, metadata = context.requests, batch.metadata
        rows = metadata.req_indices.tolist()
        levels = (t.view(len(rows), -1).tolist() for t in (batch.tokens, metadata.ancestors))
        nodes.clear()
        for row, count, level, masks in zip(rows, metadata.query_lens, *levels, strict=True):
            drafted[row] = drafted[row] + level if masks[0] else []
            for place, mask in enumerate(masks):
                path = [token for j, token in enumerate(drafted[row]) if mask >> j & 1]
                text = state.tokens[row, : state.lengths[row]].tolist()
                nodes.append((text, path, int(state.keys[row])) if place < count else None)
        return expand(context, batch, states)

    def on_rank(logits, *rest):
        """Compares the logits, and mostly plants the right token so that drafts are accepted."""
        guesses, chances = rank(logits, *rest)
        for index, node in enumerate(nodes):
            if node:
                text, path, key = node
                theirs = their_logits(assistant, text, path)
                torch.testing.assert_close(logits[index].cpu(), theirs, atol=2e-3, rtol=0)
                depths.append(len(path))
                right = texts[key][position := len(text) + len(path)]
                if position % 3 and right not in guesses[index]:
                    guesses[index, position % top_k] = right
        return guesses, chances

    drafter.expand, target.kernels.rank_drafts = on_expand, on_rank
    loop = make_loop(target, drafter, step_tokens=23, graphs=False, overlap=True)
    assert run(loop, requests := workload()) == expected
    assert set(depths) == {0, 1, 2}
    assert all(item.acceptance().steps < 9 for item in requests)


@pytest.mark.gpu
def test_under_graphs_in_bfloat16_it_changes_no_token(tmp_path):
    heads = {"head_dim": 256, "global_head_dim": 512}
    make_assistant(wide := make_gemma4(**heads), heads).save_pretrained(tmp_path)
    target = decoder_of(wide, torch.bfloat16)
    expected = run(make_loop(target, SuffixDrafter(3, target.kernels, target.device)), workload())
    loop = make_loop(target, drafter_of(tmp_path, target, tokens=3))
    assert run(loop, workload()) == expected
    assert loop.graphs


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"backbone_hidden_size": 80}, "backbone_hidden_size is 80"),
        ({"text": {"num_key_value_heads": 4}}, "num_key_value_heads is 4"),
        ({"use_ordered_embeddings": True, "num_centroids": 7}, "use_ordered_embeddings"),
    ],
)
def test_an_assistant_for_another_target_is_refused(tmp_path, settings, named):
    make_assistant(model(), **settings).save_pretrained(tmp_path)
    with pytest.raises(BatchspecError, match=named):
        drafter_of(tmp_path, decoder_of(model()))


def test_the_wrong_kind_of_drafter_or_target_is_named(tmp_path):
    make_assistant(model()).save_pretrained(tmp_path)
    for kind in ("model", "eagle"):
        with pytest.raises(BatchspecError, match="use drafter=assistant"):
            drafter_of(tmp_path, decoder_of(model()), kind)
    options = DrafterOptions(kind="assistant", name=tmp_path)
    with pytest.raises(BatchspecError, match="drafts for Gemma 4"):
        prepare_drafter(options, spec_of(make_model().config, "llama"), None)
