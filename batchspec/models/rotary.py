"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from batchspec.models.spec import ModelSpec


def cos_sin_table(spec: ModelSpec, device: torch.device) -> Tensor:
    """[context, head_dim] in fp32: cosines, then sines.

    The angles are rounded to fp32 as in training; more precise ones would be another model.
    """
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    frequencies = 1.0 / spec.rope["rope_theta"] ** exponents
    if spec.rope["rope_type"] == "llama3":
        # Slow frequencies are stretched, fast ones kept, and those between interpolated.
        turns = spec.rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = spec.rope["low_freq_factor"], spec.rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > low).float()
        frequencies = kept * frequencies + (1 - kept) * frequencies / spec.rope["factor"]
    positions = torch.arange(spec.context, dtype=torch.float32, device=device)
    angles = torch.outer(positions, frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
