import itertools
import random
from dataclasses import replace

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention import paged as attention
from batchspec_kernels.attention import plan as planning
from batchspec_kernels.attention import tiles
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, PagedKV
from trees import ancestor_masks, random_parents


def make_metadata(requests, padding=3):
    """`requests` holds (row, cached, uncached, the drafts' parents)."""
    rows, cached, uncached = torch.tensor([request[:3] for request in requests]).T.contiguous()
    counts = uncached + torch.tensor([len(parents) for *_, parents in requests])
    masks = [m for *_, tokens, parents in requests for m in [0] * tokens + ancestor_masks(parents)]
    ancestors = torch.tensor(masks + [0] * padding)
    return AttentionMetadata(rows, counts.cumsum(0) - counts, counts, cached, uncached, ancestors)


def make_cache(lengths, kv_heads, dim, dtype):
    """Scattered and strided pages, with NaN in every slot that was never written."""
    width = max(lengths) // PAGE_SIZE + 1
    page_table = torch.randperm(len(lengths) * width).int().view(-1, width)
    data = torch.full((2, page_table.numel(), 2, kv_heads, PAGE_SIZE, dim), torch.nan)
    cache = PagedKV(data[:, :, 1], page_table)
    for row, length in enumerate(lengths):
        page, offset = cache.locate(torch.tensor(row), torch.arange(length))
        cache.data[:, page, :, offset] = torch.randn(length, 2, kv_heads, dim)
    return PagedKV(data.to(dtype)[:, :, 1], page_table)


def first_head(cache, kv_indices):
    """The first request's keys and values."""
    page, offset = cache.locate(torch.tensor(0), kv_indices)
    return cache.data[:, page, 0, offset].float()


def attend(kernels, q, cache, metadata, window=0, kv_lens=None, **options):
    plan = kernels.plan_attention(metadata, q, cache, window)
    out = kernels.paged_attention(q, cache, metadata, plan, kv_lens, **options)
    return out[: int(metadata.query_lens.sum())]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(8, 2, 128, 0), (7, 1, 64, 0), (2, 2, 80, 0), (4, 1, 8, 0), (8, 2, 32, 70), (2, 1, 256, 0)],
)
def test_prefill_decoding_chains_and_trees_in_one_batch(dtype, close, heads, kv_heads, dim, window):
    rng = random.Random(0)
    requests = [
        (3, 200, 1, []),
        (0, 62, 1, [-1, 0, 1, 2]),
        (5, 0, 0, []),
        (1, 125, 1, random_parents(rng, 63)),
        (2, 0, 70, []),
        (4, 100, 33, random_parents(rng, 5)),
    ]
    lengths = [cached + new + len(parents) for _, cached, new, parents in sorted(requests)]
    cache = make_cache(lengths, kv_heads, dim, dtype)
    metadata = make_metadata(requests)
    q = torch.randn(len(metadata.ancestors), heads + 2, dim).to(dtype)[:, :heads]
    expected = attend(REFERENCE, q, cache, metadata, window)
    close(attend(TRITON, q, cache, metadata, window), expected)


@pytest.mark.parametrize("options", [{"scale": 0.4}, {"scale": 0.4, "softcap": 2.0}], ids=str)
def test_a_scale_and_a_soft_cap(dtype, close, options):
    cache = make_cache([140, 30], 2, 32, dtype)
    metadata = make_metadata([(0, 137, 1, [-1, 0]), (1, 0, 30, [])])
    q = torch.randn(len(metadata.ancestors), 4, 32).to(dtype)
    usual = attend(REFERENCE, q, cache, metadata, 70)
    expected = attend(REFERENCE, q, cache, metadata, 70, **options)
    close(attend(TRITON, q, cache, metadata, 70, **options), expected)
    assert not torch.allclose(expected, usual, atol=0.02)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("dim", [8, 80, 128, 256])
def test_an_fp8_cache(dtype, dim):
    cache = make_cache([140, 30], 2, dim, torch.float8_e4m3fn)
    metadata = make_metadata([(0, 137, 1, [-1, 0]), (1, 0, 30, []), (0, 120, 20, [])])
    q = torch.randn(len(metadata.ancestors), 4, dim).to(dtype)
    ours, reference = (attend(kernels, q, cache, metadata) for kernels in (TRITON, REFERENCE))
    tolerance = 2e-2 if dtype == torch.bfloat16 else 3e-3  # its products are in float16
    torch.testing.assert_close(ours, reference, atol=tolerance, rtol=tolerance)


def test_a_tree_node_attends_as_if_its_path_were_the_whole_draft():
    cache = make_cache([25], 1, 16, torch.float32)
    q = torch.randn(8, 2, 16)
    tree = attend(REFERENCE, q, cache, make_metadata([(0, 20, 1, [-1, -1, 0, 1])]))
    keys, values = first_head(cache, torch.tensor([*range(21), 22, 24]))
    torch.testing.assert_close(tree[4], (q[4] @ keys.T / 4).softmax(1) @ values)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
@pytest.mark.parametrize("last", [1, 3])
def test_a_trees_last_level_attends_alone_as_it_does_with_the_rest(kernels, last):
    cache = make_cache([69], 1, 16, torch.float32)
    q = torch.randn(11, 2, 16)
    tree = make_metadata([(0, 61, 1, [-1, -1, 0, 1, 3, 2, 3])])
    level = replace(
        tree,
        query_lens=torch.tensor([last]),
        context_lens=torch.tensor([69 - last]),
        draft_offsets=torch.tensor([last - 7]),
        ancestors=tree.ancestors[8 - last : 8].clone(),
    )
    whole = attend(REFERENCE, q, cache, tree)
    torch.testing.assert_close(attend(kernels, q[8 - last : 8], cache, level), whole[-last:])


def test_with_kv_lens_a_token_sees_that_many_keys_wherever_it_lies(dtype, close):
    lengths = [200, 70, 40]
    cache = make_cache(lengths, 2, 32, dtype)
    metadata = make_metadata([(0, 190, 10, []), (1, 72, 3, []), (2, 0, 40, [])])
    kv_lens = torch.tensor([200] * 10 + [70] * 3 + [1, *range(1, 40)] + [0] * 3)
    q = torch.randn(len(kv_lens), 6, 32).to(dtype)
    ours = attend(TRITON, q, cache, metadata, kv_lens=kv_lens)
    close(ours, attend(REFERENCE, q, cache, metadata, kv_lens=kv_lens))
    keys, values = first_head(cache, torch.arange(200))
    close(ours[0, 0].float(), (q[0, 0].float() @ keys.T / 32**0.5).softmax(0) @ values)


def test_a_block_of_drafts_without_ancestors_shares_its_roots_window(dtype, close):
    cache = make_cache([120], 1, 16, dtype)
    block = replace(make_metadata([(0, 100, 20, [])], padding=0), draft_offsets=torch.tensor([1]))
    q = torch.randn(20, 8, 16).to(dtype)  # These take three tiles.
    keys, values = first_head(cache, torch.arange(100 + 1 - 30, 120))
    for kernels in (TRITON, REFERENCE):
        ours = attend(kernels, q, cache, block, 30, kv_lens=torch.full((20,), 120))
        close(ours.float(), (q.float() @ keys.T / 4).softmax(2) @ values)


@pytest.fixture
def small_splits(monkeypatch):
    for module in (attention, planning):
        monkeypatch.setattr(module, "KV_SPLIT_SIZE", 128)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    ("room", "window", "entries"), [(8192, 0, 3 + 1 + 4), (8192, 90, 2 + 1 + 2), (5, 0, 3 + 1 + 2)]
)
def test_long_contexts_are_split_in_layer_after_layer(monkeypatch, room, window, entries):
    monkeypatch.setattr(planning, "PARTIAL_TOKENS", room)
    monkeypatch.setattr(planning, "_BLOCK", 2)
    monkeypatch.setattr(attention, "_MAX_PROGRAMS", 3)
    cache = make_cache([301, 20, 136], 1, 16, torch.float32)
    metadata = make_metadata([(0, 300, 1, []), (1, 19, 1, []), (2, 116, 16, [-1, -1, 1, 0])])
    layers = torch.randn(2, 25, 4, 16)
    plan = TRITON.plan_attention(metadata, layers[0], cache, window)
    assert plan.counts[:, 0].sum() == entries
    for q in layers:
        ours = TRITON.paged_attention(q, cache, metadata, plan)[:22]
        torch.testing.assert_close(ours, attend(REFERENCE, q, cache, metadata, window))


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("shares", [1, 2**30], ids=["whole", "split"])
@pytest.mark.parametrize(("dim", "window"), [(16, 150), (256, 150), (160, 0)])
def test_wide_heads_fold_their_splits_and_no_key_behind_a_window_is_read(
    monkeypatch, dtype, close, shares, dim, window
):
    monkeypatch.setattr(planning, "_SHARES", shares)
    cache = make_cache([420], 1, dim, dtype)
    metadata = make_metadata([(0, 400, 1, [-1, -1]), (0, 400, 20, [])])
    q = torch.randn(len(metadata.ancestors), 2, dim).to(dtype)
    expected = attend(REFERENCE, q, cache, metadata, window)
    if window:  # Another request may have written anything there since.
        page, offset = cache.locate(torch.tensor(0), torch.arange(401 - window))
        cache.data[:, page, :, offset] = torch.nan
    for kernels in (TRITON, REFERENCE):
        close(attend(kernels, q, cache, metadata, window), expected)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize("fp8", [False, True])
def test_heads_of_512_are_weighed_in_slices_whole_or_split(monkeypatch, dtype, close, fp8):
    if fp8 and dtype == torch.float32:
        pytest.skip("an FP8 cache needs a 16-bit model")
    cache = make_cache([140], 1, 512, torch.float8_e4m3fn if fp8 else dtype)
    metadata = make_metadata([(0, 136, 1, [-1, -1, 0])])
    q, results = torch.randn(len(metadata.ancestors), 3, 512).to(dtype)[:, :2], []
    for shares in (1, 2**30):
        monkeypatch.setattr(planning, "_SHARES", shares)
        results.append(attend(TRITON, q, cache, metadata))
    assert torch.equal(*results)
    close(results[0], attend(REFERENCE, q, cache, metadata))


def test_a_sink_is_one_more_key_whose_value_is_zero():
    cache = make_cache([21], 1, 16, torch.float32)
    q, sinks = torch.randn(4, 3, 16), torch.tensor([3.0, -500.0, 500.0])
    keys, values = first_head(cache, torch.arange(21))
    weights = torch.cat([q[0] @ keys.T / 4, sinks[:, None]], 1).softmax(1)
    for kernels in (TRITON, REFERENCE):
        ours = attend(kernels, q, cache, make_metadata([(0, 20, 1, [])]), sinks=sinks)
        torch.testing.assert_close(ours[0], weights[:, :-1] @ values)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(("dim", "window", "fp8"), [(32, 0, True), (256, 70, False)])
def test_a_sink_counts_once_however_the_keys_are_split(monkeypatch, dim, window, fp8):
    cache = make_cache([150], 2 if fp8 else 1, dim, torch.float8_e4m3fn if fp8 else torch.float16)
    metadata = make_metadata([(0, 140, 1, [-1, -1, 0]), (0, 125, 10, [])])
    q, sinks = torch.randn(len(metadata.ancestors), 4, dim).half(), torch.randn(4).half() + 4
    results = []
    for shares in (1, 2**30):
        monkeypatch.setattr(planning, "_SHARES", shares)
        results.append(attend(TRITON, q, cache, metadata, window, sinks=sinks))
    assert torch.equal(*results)
    expected = attend(REFERENCE, q, cache, metadata, window, sinks=sinks)
    torch.testing.assert_close(results[0], expected, atol=3e-3, rtol=3e-3)


@pytest.mark.usefixtures("small_splits")
def test_kv_lens_may_end_before_or_after_a_cut_segment():
    cache = make_cache([270], 1, 16, torch.float32)
    metadata = make_metadata([(0, 130, 2, []), (0, 200, 1, [])], padding=0)
    q, kv_lens = torch.randn(3, 2, 16), torch.tensor([270, 3, 40])
    ours = attend(TRITON, q, cache, metadata, kv_lens=kv_lens)
    torch.testing.assert_close(ours, attend(REFERENCE, q, cache, metadata, kv_lens=kv_lens))


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    ("dim", "fp8", "shares"), [(32, False, 2**30), (24, True, 1), (256, False, 1)]
)
def test_the_unmasked_loop_and_a_dynamic_schedule_give_the_same_bits(monkeypatch, dim, fp8, shares):
    monkeypatch.setattr(planning, "_SHARES", shares)
    monkeypatch.setattr(attention, "_MAX_PROGRAMS", 2)
    # The keys that a tile sees in full end with a KV split, inside one, and before any block.
    requests = [(0, 256, 1, [-1, -1, 0]), (1, 330, 20, []), (2, 0, 5, []), (3, 191, 1, [])]
    cache = make_cache([260, 350, 5, 192], 1, dim, torch.float8_e4m3fn if fp8 else torch.float16)
    metadata = make_metadata(requests)
    q = torch.randn(len(metadata.ancestors), 2, dim).half()
    plan = TRITON.plan_attention(metadata, q, cache, 0)
    expected = TRITON.paged_attention(q, cache, metadata, plan)[:-3]
    changed = [
        (short, replace(tile, unmasked_loop=True, dynamic_schedule=True))
        for short, tile in plan.launches
    ]
    ours = TRITON.paged_attention(q, cache, metadata, replace(plan, launches=tuple(changed)))[:-3]
    assert torch.equal(ours, expected)
    assert plan.counts[:, 1].tolist() == [0, 0]  # The next layer counts from zero.


def test_the_batchs_size_chooses_no_tile(monkeypatch):
    """The engine compiles at one size, and captures graphs at the others."""
    monkeypatch.setattr(tiles, "has_specialized_tile", lambda device: True)
    cache, launches = make_cache([20], 1, 128, torch.float16), set()
    for count in (1, 32, 300):
        metadata, q = make_metadata([(0, 19, 1, [])] * count, 0), torch.zeros(count, 4, 128).half()
        launches.add(TRITON.plan_attention(metadata, q, cache, 0).launches)
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "fp8"), [(32, 8, False), (32, 8, True), (7, 1, False)]
)
def test_the_specialized_tile_has_the_bits_of_the_general_one(monkeypatch, heads, kv_heads, fp8):
    if not tiles.has_specialized_tile(torch.device("cuda", 0)):
        pytest.skip("it needs Hopper, and a version of Triton whose Gluon is known")
    rng = random.Random(0)
    requests = [(0, 10000, 1, random_parents(rng, 7)), (1, 1000, 1100, []), (2, 0, 0, [])]
    requests += [(3, 5000, 1, random_parents(rng, 63)), (4, 0, 17, [])]
    requests += [
        (row, rng.randrange(3000), 1, random_parents(rng, row % 9)) for row in range(5, 20)
    ]
    lengths = [cached + new + len(parents) for _, cached, new, parents in requests]
    cache = make_cache(lengths, kv_heads, 128, torch.float8_e4m3fn if fp8 else torch.bfloat16)
    metadata = make_metadata(requests)
    layers = 2 * torch.randn(3, len(metadata.ancestors), heads, 128).bfloat16()
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "has_specialized_tile", lambda device: False)
        expected = [attend(TRITON, q, cache, metadata) for q in layers]
    for shares in (1, 250, 2**30):
        monkeypatch.setattr(planning, "_SHARES", shares)
        plan = TRITON.plan_attention(metadata, layers[0], cache, 0)
        assert plan.launches[0][1].specialized
        for q, result in zip(layers, expected, strict=True):
            assert torch.equal(TRITON.paged_attention(q, cache, metadata, plan)[:-3], result)


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(("dim", "fp8", "shares"), [(32, False, 2**30), (24, True, 1)])
def test_a_group_reads_its_prefix_once_and_gets_the_same_bits(monkeypatch, dtype, dim, fp8, shares):
    if fp8 and dtype == torch.float32:
        pytest.skip("an FP8 cache needs a 16-bit model")
    monkeypatch.setattr(planning, "_SHARES", shares)
    # The first prefix ends inside a KV split, and the second with one. Each group has two tiles.
    requests = [(0, 192, 1, [-1, 0]), (1, 0, 0, []), (2, 270, 1, []), (3, 200, 1, [-1, -1, 1, 0])]
    requests += [(4, 70, 1, []), (5, 128, 1, []), (6, 250, 1, list(range(-1, 8))), (7, 60, 9, [])]
    shared = torch.tensor([[192] * 4 + [0, 128, 128, 0], [4, 0, 0, 0, 0, 2, 0, 0]])
    lengths = [cached + new + len(parents) for _, cached, new, parents in requests]
    cache = make_cache(lengths, 1, dim, torch.float8_e4m3fn if fp8 else dtype)
    table, metadata = cache.page_table, make_metadata(requests)
    table[1:4, :12], table[6, :8] = table[0, :12], table[5, :8]
    q, sinks = torch.randn(len(metadata.ancestors), 8, dim).to(dtype), torch.randn(8).to(dtype)
    alone = attend(TRITON, q, cache, metadata, sinks=sinks)
    table[1:4, :12] = table[6, :8] = table[1, -1].item()  # Only a group's first request is read.
    once = attend(TRITON, q, cache, replace(metadata, shared=shared), sinks=sinks)
    assert torch.equal(once, alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "fp8"),
    [(32, 8, 128, False), (32, 8, 128, True), (7, 1, 64, False)],
)
@pytest.mark.parametrize("prefix", [1984, 2048])
def test_a_query_has_the_same_bits_after_a_shared_prefix(
    monkeypatch, dtype, heads, kv_heads, dim, fp8, prefix
):
    if dtype == torch.float32:
        pytest.skip("the model's 16-bit types are the ones that share")
    length = 3300
    cache = make_cache([length + 8], kv_heads, dim, torch.float8_e4m3fn if fp8 else dtype)
    q = (2 * torch.randn(length + 11, heads, dim)).to(dtype)
    prefill = attend(TRITON, q, cache, make_metadata([(0, 0, length + 8, [])]))[prefix:length]
    for drafts, shares in itertools.product((0, 3, 7), (1, 2**30)):
        monkeypatch.setattr(planning, "_SHARES", shares)
        starts = range(prefix, length, 1 + drafts)
        metadata = make_metadata([(0, start, 1, list(range(-1, drafts - 1))) for start in starts])
        shared = torch.tensor([[prefix] * len(starts), [len(starts)] + [0] * (len(starts) - 1)])
        metadata = replace(metadata, shared=shared, decode_only=not drafts)
        own = q[prefix : prefix + len(metadata.ancestors)]
        assert torch.equal(attend(TRITON, own, cache, metadata)[: len(prefill)], prefill)


@pytest.mark.gpu
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "fp8"),
    [
        *[(8, 2, 128, 0, False), (7, 1, 64, 0, False), (2, 1, 256, 0, False)],
        *[(8, 2, 32, 70, False), (8, 2, 32, 700, False), (8, 2, 128, 0, True)],
        *[(16, 2, 64, 128, False), (16, 2, 64, 128, True)],
        *[(8, 4, 256, 1024, False), (8, 4, 256, 1024, True)],
        *[(16, 2, 512, 0, False), (16, 2, 512, 0, True)],
    ],
)
def test_a_query_has_the_same_bits_in_prefill_decoding_chains_and_splits(
    monkeypatch, dtype, heads, kv_heads, dim, window, fp8, with_sinks
):
    length, sinks = 2240, (torch.randn(heads) + 6).to(dtype) if with_sinks else None
    cache = make_cache([length], kv_heads, dim, torch.float8_e4m3fn if fp8 else dtype)
    q = (2 * torch.randn(length + 3, heads, dim)).to(dtype)
    prefill = attend(TRITON, q, cache, make_metadata([(0, 0, length, [])]), window, sinks=sinks)
    for uncached, drafts in [(1, 0), (1, 1), (1, 4), (1, 19), (35, 0)]:
        chain = list(range(-1, drafts - 1))
        requests = [(0, start, uncached, chain) for start in range(0, length, uncached + drafts)]
        for shares in (1, 2**30):  # no tile is cut, or all that can be
            monkeypatch.setattr(planning, "_SHARES", shares)
            metadata = replace(make_metadata(requests), decode_only=uncached + drafts == 1)
            assert torch.equal(attend(TRITON, q, cache, metadata, window, sinks=sinks), prefill)
