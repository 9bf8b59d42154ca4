"""Buckets a learned drafter's drafts, so that their acceptance probability can be calibrated.

A confidence bucket is a bin of the drafter's own confidence, within a grade. The grade is whatever
else the drafter knows about a draft, usually its depth.
"""

import torch
from torch import Tensor

GRADES = 4
_BINS, _LOWEST, _STEP = 24, -5.0, 0.5  # The bins divide the log odds of the confidence.


def priors() -> Tensor:
    """The acceptance probability assumed for each bucket until the job has measured it."""
    return 0.9 * torch.sigmoid(_LOWEST + _STEP * (torch.arange(_BINS) + 0.5)).repeat(GRADES)


def buckets_of(logprobs: Tensor, grades: Tensor) -> Tensor:
    """Each draft's bucket, or -1 if its probability is zero. Higher grades count as the last."""
    bins = ((logprobs.exp().logit(1e-6) - _LOWEST) / _STEP).long().clamp(0, _BINS - 1)
    buckets = grades.clamp(0, GRADES - 1) * _BINS + bins
    return buckets.masked_fill(logprobs == -torch.inf, -1)
