"""The kinds of a learned drafter's drafts: a band of its own confidence, within a grade.

The grade is whatever else the drafter knows, usually the draft's depth.
"""

import torch
from torch import Tensor

GRADES = 4
_BANDS, _LOWEST, _STEP = 24, -5.0, 0.5  # of the confidence's log odds


def priors() -> Tensor:
    return 0.9 * torch.sigmoid(_LOWEST + _STEP * (torch.arange(_BANDS) + 0.5)).repeat(GRADES)


def buckets_of(log_chances: Tensor, grades: Tensor) -> Tensor:
    """-1 where the chance is zero. Grades past the last count as the last."""
    bands = ((log_chances.exp().logit(1e-6) - _LOWEST) / _STEP).long().clamp(0, _BANDS - 1)
    buckets = grades.clamp(0, GRADES - 1) * _BANDS + bands
    return buckets.masked_fill(log_chances == -torch.inf, -1)
