"""An EAGLE head copies from its text before its first update."""

import numpy as np
import torch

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


def test_a_fitted_head_attends_to_what_followed_the_same_token_before():
    target = decoder_of(make_model(num_hidden_layers=4, head_dim=64, initializer_range=0.02))
    torch.manual_seed(0)
    with torch.device(DEVICE):
        student = Eagle3Student(target, torch.arange(VOCAB))
    batches = Batches(target, student, BatchLimits(rows=4, anchors=512, tokens=512), steps=1)
    next(batches.shuffled([repeated(seed) for seed in range(40)]))

    (unseen,) = batches.in_order([repeated(99)])
    layer, (_, x) = student.layer, student._text_inputs(unseen)
    queries = layer.queries(x, unseen.positions)[0, PERIOD:-2]
    keys = layer.keys_and_values(x, unseen.positions)[0, :PERIOD, 0]
    # The head's token i reads text token i + 1, so token i + 1 - PERIOD reads what it must predict.
    wanted = torch.arange(1, PERIOD - 1, device=DEVICE)
    fitted, random = (((queries[:, h] @ keys[:, h].T).argmax(1) == wanted) for h in (0, -1))
    assert fitted.float().mean() > 0.8 and random.float().mean() < 0.2
