"""An upper estimate of the device memory that training an EAGLE-3 head takes beside the target."""

import torch

from batchspec.drafters.heads.eagle import default_aux_layers
from batchspec.models.decoder import Decoder
from batchspec.training.attention import has_flash_attention
from batchspec.training.batches import POOL_BATCHES
from batchspec.training.eagle3 import WINDOW
from batchspec.training.student import layer_shape
from batchspec.training.windows import BatchLimits

# A parameter has its value, its gradient and up to two moments in float32, and a bfloat16 copy.
_PARAMETER_BYTES = 18
_FRAGMENTS = 1.15


def training_bytes(
    target: Decoder, draft_vocab: int, limits: BatchLimits, steps: int, longest: int
) -> int:
    """`longest` is the length of the longest transcript."""
    heads, intermediate = layer_shape(target)
    hidden, size = target.spec.hidden, target.dtype.itemsize
    aux = len(default_aux_layers(target.spec)) * hidden
    q, kv = heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim
    parameters = hidden * (aux + 3 * q + 4 * kv + 3 * intermediate + draft_vocab)
    # One window is a batch even if its context alone exceeds the limit.
    context = max(limits.tokens, min(longest, WINDOW + limits.anchors + 1))
    pool = max(POOL_BATCHES * limits.tokens, longest) + limits.tokens
    kept = parameters * _PARAMETER_BYTES + pool * (aux + hidden) * size

    # The backward pass keeps, for each draft, about five float32 copies of its logits.
    wide = torch.float32.itemsize
    draft = 5 * wide * draft_vocab + 4 * size * intermediate + 12 * wide * hidden
    update = limits.anchors * (steps * draft + 4 * wide * draft_vocab)
    update += context * (aux * (wide + 2 * size) + 8 * wide * hidden)
    if has_flash_attention(heads.head_dim, torch.bfloat16, target.device):
        update += steps * limits.anchors * (steps + 2) * q * wide  # to merge in a chain's drafts
    else:  # Each step keeps a mask, and the KV repeated for every query head.
        keys = context + steps * limits.anchors
        update += steps * keys * (2 * q * size + min(limits.anchors, context) * (size + 1))
    # The target's pass, an update and an estimate of acceptance never run at the same time.
    # Calibration comes before the gradients and moments exist, and needs less than they do.
    teacher = 2 * max(limits.tokens, longest) * target.activation_width * size
    estimate = 2 * limits.anchors * (target.spec.vocab + steps * draft_vocab) * size
    return int(_FRAGMENTS * (kept + max(update, teacher, estimate)))
