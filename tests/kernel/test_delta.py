"""The gated delta rule, against transformers' recurrence, however a text is cut into steps."""

import random

import pytest
import torch
from torch.nn.functional import conv1d, silu, softplus

from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.gemm.norm import RMSNorm
from batchspec_kernels.recurrent import delta
from batchspec_kernels.recurrent.delta import DeltaWeights, Projections, plan_delta
from batchspec_kernels.recurrent.state import RecurrentSpec, RecurrentState
from tiny_models import DEVICE

KEYS, GROUP, DIM = (2, 2, 128) if DEVICE == "cuda" else (1, 2, 16)
HEADS, DRAFTS = KEYS * GROUP, 5
WIDTHS = [KEYS * DIM, KEYS * DIM, HEADS * DIM, HEADS * DIM, HEADS, HEADS]
both = pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])


class Layer:
    """One layer with three request indices, whose states lie scattered among NaNs."""

    def __init__(self, kernels, dtype):
        torch.manual_seed(1)
        self.kernels, self.dtype = kernels, dtype
        conv, norm = torch.randn(4, sum(WIDTHS[:3])).to(dtype), torch.randn(DIM).to(dtype)
        self.weights = DeltaWeights(conv, *torch.randn(2, HEADS) - 1, RMSNorm(norm, 1e-6))
        spec = RecurrentSpec(KEYS, HEADS, DIM, 4, dtype, DRAFTS)
        offset, cell = 5 * spec.alignment, 3 * spec.alignment
        run = (offset + spec.offsets()["end"]) // (2 * cell) + 1
        memory = torch.full((2, 6 * run, cell), 255, dtype=torch.uint8)
        tables = torch.randperm(6 * run).int().view(2, 3, run)
        self.state = RecurrentState(spec, memory, offset, tables, torch.zeros(2, 3).long())

    def step(self, *segments):
        """Each segment is (request index, cached tokens, committed rows, drafted rows)."""
        rows = torch.cat([torch.cat(segment[2:]) for segment in segments])
        rows = torch.cat([rows, torch.randn(3, rows.shape[1]).to(self.dtype)])  # padding
        sizes = [(at, cached, len(new), len(new) + len(d)) for at, cached, new, d in segments]
        req_indices, cached, known, lengths = torch.tensor(sizes).T
        no_trees = torch.zeros(len(rows)).long()
        starts = lengths.cumsum(0) - lengths
        metadata = AttentionMetadata(req_indices, starts, lengths, cached, known, no_trees)
        places = [(at, first + i) for at, first, _, count in sizes for i in range(count)]
        owners, positions = torch.tensor(places + [(0, -1)] * 3).T.contiguous()
        qkvz, gates = (part.contiguous() for part in rows.split([sum(WIDTHS[:4]), 2 * HEADS], 1))
        q, k, v, z = qkvz.split(WIDTHS[:4], 1)
        x = Projections(
            *(part.unflatten(1, (KEYS, DIM)) for part in (q, k)),
            *(part.unflatten(1, (KEYS, GROUP, DIM)) for part in (v, z)),
            *(part.unflatten(1, (KEYS, GROUP)) for part in gates.chunk(2, 1)),
        )
        plan = plan_delta(metadata, self.state)
        out = self.kernels.gated_delta_rule(x, self.weights, owners, positions, plan, self.state)
        self.state.positions[0, req_indices] = (cached + known) // 16 * 16
        return out[:-3].split(lengths.tolist())

    def text(self, length):
        return torch.randn(length, sum(WIDTHS)).to(self.dtype)


def by_transformers(text, weights):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    qkv, z, a, b = text.float().split([sum(WIDTHS[:3]), *WIDTHS[3:]], 1)
    taps = weights.conv.float().T[:, None]
    mixed = silu(conv1d(qkv.T[None], taps, padding=3, groups=len(taps)))[:, :, : len(text)].mT
    q, k, v = (part.unflatten(2, (-1, DIM)) for part in mixed.split(WIDTHS[:3], 2))
    out, _ = torch_recurrent_gated_delta_rule(
        *(part.repeat_interleave(GROUP, 2) for part in (q, k)),
        v,
        g=-weights.a_log.exp() * softplus(a + weights.dt_bias)[None],
        beta=b.sigmoid()[None],
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    normed = torch.rms_norm(out[0], [DIM], weights.norm.weight.float(), 1e-6)
    return normed * silu(z).view_as(normed)


def assert_same(kernels, ours, whole):
    """The Triton kernels must give the very same bits."""
    if kernels is TRITON:
        assert torch.equal(ours, whole)
    else:
        torch.testing.assert_close(
            ours, whole, atol=1e-4 if ours.itemsize == 4 else 2e-2, rtol=2e-2
        )


@both
@pytest.mark.parametrize("repeats", [False, True])
def test_one_pass_matches_transformers(kernels, dtype, repeats):
    layer = Layer(kernels, dtype)
    text = layer.text(50)
    if repeats:  # Equal keys are the hardest case for inverting a page's triangle.
        text[:, WIDTHS[0] : 2 * WIDTHS[0]] = text[0, : WIDTHS[0]]
    (ours,), expected = layer.step((1, 0, text, text[:0])), by_transformers(text, layer.weights)
    error = (ours - expected).norm() / expected.norm()
    assert error < {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]


@both
def test_chunks_decoding_and_rejected_drafts_change_nothing(kernels, dtype):
    layer, rng = Layer(kernels, dtype), random.Random(0)
    texts = [layer.text(150 if DEVICE == "cuda" else 60) for _ in range(2)]
    whole = layer.step(*((at, 0, text, text[:0]) for at, text in enumerate(texts)))
    layer.state.positions.zero_()
    cached = [0, 0]
    while running := [at for at in (1, 0) if cached[at] < len(texts[at])]:
        segments, kept = [], []
        for at in running:
            rest, known = texts[at][cached[at] :], rng.choice([1, 1, 1, 2, 19])
            right = rng.randint(0, DRAFTS) * (known == 1)
            wrong = layer.text((DRAFTS - right) * (known == 1))
            wrong[1:] = torch.nan  # A draft that overflows must not reach the tokens before it.
            segments.append(
                (at, cached[at], rest[:known], torch.cat([rest[known:][:right], wrong]))
            )
            kept.append(min(known + right, len(rest)))
        for at, count, out in zip(running, kept, layer.step(*segments), strict=True):
            assert_same(kernels, out[:count], whole[at][cached[at] :][:count])
            cached[at] += count


@both
@pytest.mark.parametrize("cut", [5, 31])
def test_another_request_resumes_from_a_snapshot(kernels, dtype, cut):
    layer = Layer(kernels, dtype)
    text, state = layer.text(52), layer.state
    layer.step((0, 0, text[:cut], text[:0]))
    state.positions[1, 0] = 32
    (first,) = layer.step((0, cut, text[cut:], text[:0]))
    state.memory[:, state.tables[0, 2]] = state.memory[:, state.tables[1, 0]]
    state.positions[0, 2] = 32
    assert_same(kernels, layer.step((2, 32, text[32:], text[:0]))[0], first[32 - cut :])


@both
def test_a_program_takes_several_segments_and_skips_an_empty_one(kernels, dtype, monkeypatch):
    layer = Layer(kernels, dtype)
    texts = [layer.text(length) for length in (40, 20, 23)]
    whole = [layer.step((at, 0, text, text[:0]))[0] for at, text in enumerate(texts)]
    layer.state.positions.zero_()
    monkeypatch.setattr(delta, "MAX_PROGRAMS", 1)
    layer.step(*((at, 0, text[:19], text[:0]) for at, text in enumerate(texts)))
    rests = [(at, 19, text[19:], text[:0]) for at, text in enumerate(texts)]
    first, _, last = layer.step(rests[0], (1, 19, texts[1][:0], texts[1][:0]), rests[2])
    for ours, expected in zip((first, *layer.step(rests[1]), last), whole, strict=True):
        assert_same(kernels, ours, expected[19:])


@both
def test_a_token_that_overflows_is_spoiled(kernels):
    layer = Layer(kernels, torch.float32)
    text = layer.text(6)
    text[5, sum(WIDTHS[:2])] = torch.inf  # one value
    (out,) = layer.step((0, 0, text, text[:0]))
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 5 + [True]
