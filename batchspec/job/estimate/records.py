"""What a trial observed. A call is one request to the model; only a recipe's rows make several."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from batchspec.core.completion import FinishReason

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(slots=True)
class Call:
    """One request. Its numbers are counts of tokens."""

    prompt: int  # This includes an answer that is only scored.
    limit: int  # the most that it may generate
    may_stop: bool  # whether an EOS would end it
    shareable: int  # the most of the prompt that the prefix cache could have supplied
    cached: float | None = None  # what the cache did supply, or None if it was never admitted
    recomputed: int = 0  # These tokens were prefilled again after a preemption.
    output: int = 0
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class Outcome:
    """One sample of one row."""

    row_index: int
    calls: list[Call] = field(default_factory=list)
    finished: bool = False
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    seconds: float
    prefill: int  # tokens
    prefill_pairs: float  # the pairs of query and key in the prefill's attention
    decoding: int  # requests
    decoding_slots: float  # the slots of the cache that those requests read
    decoded: int  # the tokens that those requests gained, accepted drafts included
    is_full: bool  # The trial held no row back.
    # This is the batch's size, or its limit on requests if some were waiting. It is None if the
    # trial held rows back or had run out of them.
    places: int | None


@dataclass(frozen=True)
class Capacity:
    requests: float
    step_tokens: int
    slots: float  # This many KV slots are in use when the cache admits no more requests.
    slots_of: Callable[[Floats], Floats]  # It gives the slots that requests of these lengths fill.


@dataclass(frozen=True)
class Observations:
    outcomes: list[Outcome]
    steps: list[Step]
    capacity: Capacity
