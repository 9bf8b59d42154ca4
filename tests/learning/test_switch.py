"""A running loop changes its cache and its drafter, with a step in flight as on a GPU."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchspec.core.errors import BatchspecError
from batchspec.core.options import DrafterOptions
from batchspec.core.transcript import Transcript
from batchspec.drafters.heads.files import Config, HeadFiles
from batchspec.drafters.load import prepare_drafter
from batchspec.engine.limits import Settings, choose_limits
from batchspec.learning.corpus import Texts
from batchspec.learning.session import TrainingSession
from batchspec.learning.switch import Switch
from harness import RandomDrafter, decoder_of, make_loop, request, run
from hybrids import make_hybrid
from reference_heads import LAYOUTS
from tiny_models import make_model

SAMPLED = (0.8, 0, 1.0, 0.0)


def requests():
    return [request(range(3, 9 + 7 * row), 24, SAMPLED, row) for row in range(10)]


def lookup_loop(target, **settings):
    lookup = prepare_drafter(DrafterOptions(kind="learn"), target.spec, None)(target)
    return make_loop(target, lookup, fixed=False, overlap=True, **settings)


def some_texts(length, count=40):
    tokens = np.random.default_rng(0).integers(0, 200, (count, length), np.int32)
    rows = [Transcript(row, row, text, 8, False) for row, text in enumerate(tokens)]
    return Texts(rows[2:], rows[:2], [(row, SAMPLED) for row in range(count)])


def test_requests_keep_their_text_through_every_move_and_the_old_cache_is_freed(tmp_path):
    model = make_model(num_hidden_layers=4)
    target = decoder_of(model)
    LAYOUTS["eagle3-specforge"](tmp_path, model)
    loop, running = lookup_loop(target), requests()
    switch = Switch(loop, target, None)
    head = switch.prepare(HeadFiles.read(str(tmp_path)))
    for item in running:
        loop.add(item)
    for move in (lambda: switch.leave_free(2**20), lambda: switch.use_head(head), switch.restore):
        for _ in range(4):
            loop.step()
        memory = weakref.ref(loop._runner._cache._buffer)
        move()
        assert memory() is None
    assert any(item.output and not item.finish_reason for item in running)
    run(loop, [])
    assert [item.output for item in running] == run(make_loop(target), requests())


def test_a_recurrent_model_trains_a_head_and_keeps_its_text():
    target = decoder_of(make_hybrid())
    loop, running = lookup_loop(target), requests()[:4]
    for item in running:
        loop.add(item)
    session, switch = (
        TrainingSession(target, some_texts(24, 6), 1e6, 2**40),
        Switch(loop, target, None),
    )
    session.start()
    for _ in range(2):
        session.run(0, None)
        loop.step()
    config, tensors = session.head()
    switch.use_head(switch.prepare(HeadFiles(Config("head", config), tensors)))
    run(loop, [])
    assert [item.output for item in running] == run(make_loop(target), requests()[:4])


def test_no_move_shortens_the_longest_request():
    target = decoder_of(make_model())
    loop = lookup_loop(target)
    switch, settings = Switch(loop, target, None), loop._settings
    loop._settings = replace(settings, kv_cache_tokens=64)  # as if little memory were left
    with pytest.raises(BatchspecError, match="would no longer hold"):
        switch.leave_free(2**20)


def test_training_takes_smaller_batches_in_less_room_or_is_refused(monkeypatch):
    target = decoder_of(make_model(num_hidden_layers=4))
    monkeypatch.setattr("batchspec.learning.session._SMALLEST_BATCH", 128)
    whole = TrainingSession(target, some_texts(64), 1, float("inf")).bytes
    assert TrainingSession(target, some_texts(64), 1, whole - 1).bytes < whole
    with pytest.raises(BatchspecError, match="training needs"):
        TrainingSession(target, some_texts(64), 1, 2**10)


@pytest.mark.gpu
def test_training_stays_within_the_memory_that_was_planned():
    model = make_model(hidden_size=1024, num_hidden_layers=4, max_position_embeddings=8192)
    target = decoder_of(model, torch.bfloat16)
    session = TrainingSession(target, some_texts(8000), 1e6, float("inf"))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    session.start()
    for _ in range(3):
        session.run(0, None)
    session.head()
    assert torch.cuda.max_memory_allocated() - before <= session.bytes


@pytest.mark.parametrize(
    ("gib", "sizes", "least_gib"),
    [
        (8, {}, 1),  # The cache holds little more than one context.
        (64, {}, 25),
        (64, {"max_requests": 1}, 50),  # The cache leaves most of the card free.
        (64, {"kv_cache_tokens": 2**17}, 45),
    ],
)
def test_a_training_that_fills_its_room_leaves_the_cache_that_is_promised(
    monkeypatch, gib, sizes, least_gib
):
    """The card is simulated. It has `gib` free beside the weights, and one context takes 4 GiB."""

    def limits_beside(taken):
        card.free = gib * 2**30 - taken
        return choose_limits(settings, target, None, False)

    card = SimpleNamespace(free=0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 80 * 2**30))
    tiny, settings = decoder_of(make_model()), Settings(share_prefixes=False, **sizes)
    target = SimpleNamespace(
        **{name: getattr(tiny, name) for name in ("dtype", "activation_width", "carried_widths")},
        spec=replace(tiny.spec, context=2**16),
        states=[replace(tiny.states[0], kv_heads=8, head_dim=128)] * 8,
        device=torch.device("cuda"),
    )
    before = limits_beside(0)
    card.free -= before.blocks * before.cache.block_bytes
    loop = SimpleNamespace(drafter=RandomDrafter(1, 1), limits=before)
    room = Switch(loop, target, None).room(cache_can_shrink="kv_cache_tokens" not in sizes)
    after = limits_beside(int(room))
    assert room >= least_gib * 2**30
    assert after.length == before.length == 2**16 and 2 * after.blocks >= before.blocks
