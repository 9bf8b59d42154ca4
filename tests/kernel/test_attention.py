import random
from dataclasses import replace

import pytest
import torch

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention import paged as attention
from batchspec_kernels.attention import plan as tiles
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE, slots_of
from trees import ancestor_masks, random_parents


def make_metadata(requests, page_table, padding=3):
    """`requests` holds (row, cached, uncached, the drafts' parents)."""
    rows, cached, uncached = torch.tensor([request[:3] for request in requests]).T.contiguous()
    counts = uncached + torch.tensor([len(parents) for *_, parents in requests])
    masks = [m for *_, tokens, parents in requests for m in [0] * tokens + ancestor_masks(parents)]
    ancestors = torch.tensor(masks + [0] * padding)
    return AttentionMetadata(
        rows, counts.cumsum(0) - counts, counts, cached, uncached, ancestors, page_table
    )


def make_cache(lengths, kv_heads, dim, dtype):
    """Scattered pages, with NaN in every slot that was never written."""
    width = max(lengths) // PAGE_SIZE + 1
    page_table = torch.randperm(len(lengths) * width).int().view(-1, width)
    cache = torch.full((2, page_table.numel(), kv_heads, PAGE_SIZE, dim), torch.nan).to(dtype)
    for row, length in enumerate(lengths):
        slots = slots_of(page_table, torch.tensor(row), torch.arange(length))
        content = torch.randn(length, 2, kv_heads, dim).to(dtype)
        cache[:, slots // PAGE_SIZE, :, slots % PAGE_SIZE] = content
    return cache, page_table


def attend(kernels, q, cache, metadata, window=0, kv_lens=None, **options):
    plan = kernels.plan_attention(metadata, q.shape[1], cache.shape[2], q.shape[2])
    out = kernels.paged_attention(q, cache, metadata, plan, window, kv_lens, **options)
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
    cache, page_table = make_cache(lengths, kv_heads, dim, dtype)
    metadata = make_metadata(requests, page_table)
    q = torch.randn(len(metadata.ancestors), heads + 2, dim).to(dtype)[:, :heads]
    expected = attend(REFERENCE, q, cache, metadata, window)
    close(attend(TRITON, q, cache, metadata, window), expected)


@pytest.mark.parametrize("options", [{"scale": 0.4}, {"scale": 0.4, "softcap": 2.0}], ids=str)
def test_a_scale_and_a_soft_cap(dtype, close, options):
    cache, page_table = make_cache([140, 30], 2, 32, dtype)
    metadata = make_metadata([(0, 137, 1, [-1, 0]), (1, 0, 30, [])], page_table)
    q = torch.randn(len(metadata.ancestors), 4, 32).to(dtype)
    usual = attend(REFERENCE, q, cache, metadata, 70)
    expected = attend(REFERENCE, q, cache, metadata, 70, **options)
    close(attend(TRITON, q, cache, metadata, 70, **options), expected)
    assert not torch.allclose(expected, usual, atol=0.02)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("dim", [8, 80, 128])
def test_an_fp8_cache(dtype, dim):
    cache, page_table = make_cache([140, 30], 2, dim, torch.float32)
    cache = cache.to(torch.float8_e4m3fn)
    metadata = make_metadata([(0, 137, 1, [-1, 0]), (1, 0, 30, [])], page_table)
    q = torch.randn(len(metadata.ancestors), 4, dim).to(dtype)
    ours, twin = (attend(kernels, q, cache, metadata) for kernels in (TRITON, REFERENCE))
    tolerance = 2e-2 if dtype == torch.bfloat16 else 3e-3  # its products are in float16
    torch.testing.assert_close(ours, twin, atol=tolerance, rtol=tolerance)


def test_a_tree_node_attends_as_if_its_path_were_the_whole_draft():
    cache, page_table = make_cache([25], 1, 16, torch.float32)
    q = torch.randn(8, 2, 16)
    tree = attend(REFERENCE, q, cache, make_metadata([(0, 20, 1, [-1, -1, 0, 1])], page_table))
    slots = slots_of(page_table, torch.tensor(0), torch.tensor([*range(21), 22, 24]))
    keys, values = cache[:, slots // PAGE_SIZE, 0, slots % PAGE_SIZE]
    torch.testing.assert_close(tree[4], (q[4] @ keys.T / 4).softmax(1) @ values)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "twin"])
@pytest.mark.parametrize("last", [1, 3])
def test_a_trees_last_level_attends_alone_as_it_does_with_the_rest(kernels, last):
    cache, page_table = make_cache([69], 1, 16, torch.float32)
    q = torch.randn(11, 2, 16)
    tree = make_metadata([(0, 61, 1, [-1, -1, 0, 1, 3, 2, 3])], page_table)
    level = replace(
        tree,
        query_lens=torch.tensor([last]),
        context_lens=torch.tensor([69 - last]),
        draft_offsets=torch.tensor([last - 7]),
        ancestors=tree.ancestors[8 - last : 8].clone(),
    )
    whole = attend(REFERENCE, q, cache, tree)
    torch.testing.assert_close(attend(kernels, q[8 - last : 8], cache, level), whole[-last:])


def test_with_horizons_a_token_sees_that_many_keys_wherever_it_lies(dtype, close):
    lengths = [200, 70, 40]
    cache, page_table = make_cache(lengths, 2, 32, dtype)
    metadata = make_metadata([(0, 190, 10, []), (1, 72, 3, []), (2, 0, 40, [])], page_table)
    kv_lens = torch.tensor([200] * 10 + [70] * 3 + [1, *range(1, 40)] + [0] * 3)
    q = torch.randn(len(kv_lens), 6, 32).to(dtype)
    ours = attend(TRITON, q, cache, metadata, kv_lens=kv_lens)
    close(ours, attend(REFERENCE, q, cache, metadata, kv_lens=kv_lens))
    slots = slots_of(page_table, torch.tensor(0), torch.arange(200))
    keys, values = cache[:, slots // PAGE_SIZE, 0, slots % PAGE_SIZE].float()
    close(ours[0, 0].float(), (q[0, 0].float() @ keys.T / 32**0.5).softmax(0) @ values)


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (attention, tiles):
        monkeypatch.setattr(module, "KV_SPLIT_SIZE", 128)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("room", "window", "pieces"), [(8192, 0, [3, 2]), (8192, 90, [3, 2]), (5, 0, [3, 1])]
)
def test_long_contexts_are_cut_into_pieces_in_layer_after_layer(monkeypatch, room, window, pieces):
    monkeypatch.setattr(tiles, "PARTIAL_TOKENS", room)
    monkeypatch.setattr(tiles, "_BLOCK", 2)
    monkeypatch.setattr(attention, "_MAX_PROGRAMS", 3)
    cache, page_table = make_cache([301, 20, 136], 1, 16, torch.float32)
    requests = [(0, 300, 1, []), (1, 19, 1, []), (2, 116, 16, [-1, -1, 1, 0])]
    metadata = make_metadata(requests, page_table)
    plan = TRITON.plan_attention(metadata, 4, 1, 16)
    assert plan.counts.sum() == pieces[0] + 1 + 2 * pieces[1]
    for q in torch.randn(2, 25, 4, 16):
        ours = TRITON.paged_attention(q, cache, metadata, plan, window)[:22]
        torch.testing.assert_close(ours, attend(REFERENCE, q, cache, metadata, window))


@pytest.mark.usefixtures("small_pieces")
def test_horizons_may_end_before_or_after_a_cut_segment():
    cache, page_table = make_cache([270], 1, 16, torch.float32)
    metadata = make_metadata([(0, 130, 2, []), (0, 200, 1, [])], page_table, padding=0)
    q, kv_lens = torch.randn(3, 2, 16), torch.tensor([270, 3, 40])
    ours = attend(TRITON, q, cache, metadata, kv_lens=kv_lens)
    torch.testing.assert_close(ours, attend(REFERENCE, q, cache, metadata, kv_lens=kv_lens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "fp8"),
    [
        *[(8, 2, 128, 0, False), (7, 1, 64, 0, False), (2, 1, 256, 0, False)],
        *[(8, 2, 32, 70, False), (8, 2, 32, 700, False), (8, 2, 128, 0, True)],
    ],
)
def test_a_query_has_the_same_bits_in_prefill_decoding_chains_and_pieces(
    monkeypatch, dtype, heads, kv_heads, dim, window, fp8
):
    length = 2240
    cache, page_table = make_cache([length], kv_heads, dim, torch.float32 if fp8 else dtype)
    cache = cache.to(torch.float8_e4m3fn if fp8 else dtype)
    q = (2 * torch.randn(length + 3, heads, dim)).to(dtype)
    prefill = attend(TRITON, q, cache, make_metadata([(0, 0, length, [])], page_table), window)
    for uncached, drafts in [(1, 0), (1, 1), (1, 4), (1, 19), (35, 0)]:
        chain = list(range(-1, drafts - 1))
        requests = [(0, start, uncached, chain) for start in range(0, length, uncached + drafts)]
        for shares in (1, 2**30):  # no tile is cut, or all that can be
            monkeypatch.setattr(tiles, "_SHARES", shares)
            metadata = replace(
                make_metadata(requests, page_table), decode_only=uncached + drafts == 1
            )
            assert torch.equal(attend(TRITON, q, cache, metadata, window), prefill)
