"""Rotary position embedding (RoPE): its settings, and its table of angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batchspec.layers.unsupported import UnsupportedSetting

Rope = Mapping[str, Any]  # transformers' rope_parameters, as `read_rope` returns them
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


def read_rope(rope: Mapping[str, Any], positions: int, partial: bool = False) -> Rope:
    """Checks a config's rope_parameters, and fills in YaRN's optional settings.

    `positions` is the config's max_position_embeddings. `partial` is for the families whose
    partial_rotary_factor leaves the end of each head unrotated. Proportional RoPE reads that key
    in every family: it has the pairs and frequencies of a whole head, and drops the slowest.
    """
    if (rope_type := rope.get("rope_type")) not in _ROPE_TYPES:
        raise UnsupportedSetting(f"rope_type={rope_type!r}")
    partial |= is_proportional(rope)
    if (share := rope.get("partial_rotary_factor")) not in (1, None) and not partial:
        raise UnsupportedSetting(f"partial_rotary_factor={share!r}")
    given = {key: value for key, value in rope.items() if value is not None}
    if given.get("rope_type") != "yarn":
        return dict(rope)
    original = given.setdefault("original_max_position_embeddings", positions)
    factor = given.setdefault("factor", positions / original)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    some, every = given.get("mscale"), given.get("mscale_all_dim")
    attention = sharpening(some) / sharpening(every) if some and every else sharpening(1)
    attention *= given.get("attn_factor", 1)  # vLLM reads this key, and transformers does not.
    return {
        "beta_fast": 32,
        "beta_slow": 1,
        "truncate": True,
        "attention_factor": attention,
    } | given


def is_proportional(rope: Rope | None) -> bool:
    return rope is not None and rope["rope_type"] == "proportional"


def cos_sin_table(rope: Rope, head_dim: int, context: int, device: torch.device) -> Tensor:
    """Returns [context, rotated dimensions] in fp32: cosines, then sines.

    The angles are rounded to fp32 as in training; more precise ones would be another model.
    """
    rotated = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    if is_proportional(rope):
        exponents = torch.arange(0, rotated - 1, 2, dtype=torch.float32) / head_dim
    else:
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if is_proportional(rope):
        frequencies /= rope.get("factor", 1)
    elif rope["rope_type"] != "default":
        kept = _kept(rope, frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope["factor"]
    positions = torch.arange(context, dtype=torch.float32, device=device)
    angles = torch.outer(positions, frequencies.to(device))
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(rope["attention_factor"]) if rope["rope_type"] == "yarn" else table


def _kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """Returns 1 for a fast frequency, which is kept, and 0 for a slow one, which is stretched."""
    if rope["rope_type"] == "linear":
        return torch.zeros_like(frequencies)
    original, pairs = rope["original_max_position_embeddings"], len(frequencies)
    if rope["rope_type"] == "llama3":
        turns = original * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        ramp: Tensor = (turns - low) / (high - low) if high > low else (turns > low).float()
        return ramp.clamp(0, 1)
    # YaRN's ramp is even in the index, between those that turn so often in the original context.
    first, last = (
        pairs * math.log(original / (2 * math.pi * rope[turns]), rope["rope_theta"])
        for turns in ("beta_fast", "beta_slow")
    )
    if rope["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
