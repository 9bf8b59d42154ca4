"""An EAGLE head copies from its text before its first update."""

import numpy as np
import pytest
import torch

from batchspec.core.errors import BatchspecError
from batchspec.core.transcript import Transcript
from batchspec.training.batches import Batches
from batchspec.training.eagle3 import Eagle3Student
from batchspec.training.windows import BatchLimits
from harness import decoder_of
from tiny_models import DEVICE, VOCAB, make_model

PERIOD = 40


def repeated(seed):
    """Distinct tokens and then the same again, so only copying can predict the second half."""
    tokens = np.random.default_rng(seed).permutation(VOCAB)[:PERIOD].astype(np.int32)
    return Transcript(seed, 0, np.tile(tokens, 2), prompt_tokens=1, capped=False)


def calibrated(target):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        student = Eagle3Student(target, torch.arange(VOCAB))
    batches = Batches(target, student, BatchLimits(rows=4, anchors=512, tokens=512), steps=1)
    next(batches.shuffled([repeated(seed) for seed in range(40)]))
    return student, batches


def test_an_induction_head_attends_to_what_followed_the_same_token_before():
    model = make_model(num_hidden_layers=4, head_dim=64, initializer_range=0.02)
    student, batches = calibrated(decoder_of(model))
    (unseen,) = batches.in_order([repeated(99)])
    layer, (_, x) = student.layer, student._text_inputs(unseen)
    queries = layer.queries(x, unseen.positions)[0, PERIOD:-2]
    keys = layer.keys_and_values(x, unseen.positions)[0, :PERIOD, 0]
    # Input i holds text token i + 1, so input i + 1 - PERIOD holds what input i must predict.
    wanted = torch.arange(1, PERIOD - 1, device=DEVICE)
    fitted, random = (((queries[:, h] @ keys[:, h].T).argmax(1) == wanted) for h in (0, -1))
    assert fitted.float().mean() > 0.8 and random.float().mean() < 0.2


def test_states_that_overflow_are_named_as_the_cause():
    model = make_model(num_hidden_layers=4)
    for weight in model.model.layers[0].mlp.parameters():
        weight.data *= 3000
    with pytest.raises(BatchspecError, match="overflowed; try a wider"):
        calibrated(decoder_of(model, torch.float16))
