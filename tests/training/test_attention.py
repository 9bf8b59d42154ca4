"""FlashAttention merged with a chain's drafts, against one dense mask."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from batchspec.training import attention
from batchspec.training.teacher import TeacherBatch
from batchspec.training.windows import TrainingWindow
from tiny_models import DEVICE

ANCHORS, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 48, 4, 2, 64, 40
# The second row's keys would pass the end of the batch, and the third's root is its first token.
WINDOWS = [TrainingWindow(None, *row) for row in [(0, 9, 58), (30, 70, 80), (0, 1, 40)]]


def inputs(levels, device, dtype):
    places = [[min(w.first + i, w.end - 1) - w.start for i in range(ANCHORS)] for w in WINDOWS]
    teacher = TeacherBatch(WINDOWS, 1, *[None] * 4, torch.tensor(places, device=device), None, None)
    kv = (2, KV_HEADS, HEAD_DIM)
    shapes = [(ANCHORS, HEADS, HEAD_DIM), (64, *kv), *[(ANCHORS, *kv)] * levels]
    torch.manual_seed(levels)
    return teacher, [torch.randn(len(WINDOWS), *shape).to(device, dtype) for shape in shapes]


def outputs_and_gradients(kind, teacher, tensors):
    queries, text, *drafts = leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    real = torch.tensor([[i < w.anchors for i in range(ANCHORS)] for w in WINDOWS])
    mixed = kind(teacher, text, WINDOW)(queries, drafts) * real[:, :, None].to(text.device)
    weights = torch.linspace(0, 999, mixed.numel(), device=text.device).sin().view_as(mixed)
    return [mixed, *torch.autograd.grad((mixed * weights).sum(), leaves)]


class PlainFlash(attention._Flash):
    """A CPU has no such operators, so these are the formulas of the FlashAttention paper."""

    def scores(self, queries, keys):
        visible = torch.zeros(len(queries), len(keys), dtype=torch.bool)
        for (q0, q1), (k0, k1) in zip(*map(pairwise, self.bounds[:2]), strict=True):
            behind = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)
            visible[q0:q1, k0:k1] = (behind >= 0) & (behind < self.window)
        keys = keys.repeat_interleave(HEADS // KV_HEADS, 1)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / HEAD_DIM**0.5
        return scores.masked_fill(~visible, -torch.inf)

    def weigh(self, weights, values):
        return torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(HEADS // KV_HEADS, 1))

    def forward(self, queries, keys, values):
        scores = self.scores(queries, keys)
        return self.weigh(scores.softmax(2), values).contiguous(), scores.logsumexp(2)

    @torch.enable_grad()
    def backward(self, gradient, *saved):
        *leaves, mixed, lse = (tensor.detach().requires_grad_() for tensor in saved)
        weights = (self.scores(*leaves[:2]) - lse[:, :, None]).exp()
        centred = self.weigh(weights, leaves[2]) - weights.sum(2).T[:, :, None] * mixed
        return torch.autograd.grad(centred, leaves, gradient)


@pytest.mark.parametrize("levels", [0, 1, 3])
def test_the_merge_has_the_output_and_gradients_of_the_mask(levels, monkeypatch):
    dtype, tolerance = (torch.float16, 3e-3) if DEVICE == "cuda" else (torch.float32, 1e-5)
    teacher, tensors = inputs(levels, DEVICE, dtype)
    if DEVICE == "cpu":
        monkeypatch.setattr(attention, "_Flash", PlainFlash)
    else:
        chosen = attention.chain_attention(teacher, tensors[1], WINDOW)
        assert isinstance(chosen, attention.FlashChainAttention)
    ours = outputs_and_gradients(attention.FlashChainAttention, teacher, tensors)
    wide = [tensor.float() for tensor in tensors]
    expected = outputs_and_gradients(attention.ChainAttention, teacher, wide)
    for found, wanted in zip(ours, expected, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_the_installed_torch_takes_the_operators_arguments():
    """They are not public, so a release may change them. Meta tensors need no GPU."""
    starts = torch.empty(4, dtype=torch.int32, device="meta")
    flash = attention._Flash((starts, starts, ANCHORS, 64), WINDOW)
    queries, keys = (torch.empty(n, h, HEAD_DIM, device="meta") for n, h in [(96, 4), (128, 2)])
    mixed, lse = flash.forward(queries, keys, keys)
    assert (mixed.shape, lse.shape) == (queries.shape, (4, 96))
    gradients = flash.backward(mixed, queries, keys, keys, mixed, lse)
    assert [gradient.shape for gradient in gradients] == [queries.shape, keys.shape, keys.shape]


@pytest.mark.gpu
def test_what_flash_attention_cannot_take_gets_the_mask():
    takes = partial(attention.has_flash_attention, device=torch.device("cuda"))
    assert takes(128, torch.bfloat16)
    assert not takes(100, torch.bfloat16) and not takes(128, torch.float32)
