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
    prompt: int  # These tokens were known at the start, with an answer that is only scored.
    limit: int  # It generates at most this many tokens.
    may_stop: bool  # An EOS would end it.
    shareable: int  # The prefix cache could at best have had this many tokens of the prompt.
    cached: float | None = None  # It did have this many. None means that it was never admitted.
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
    decoded: int  # the tokens that they got, which drafts make more than one each
    is_full: bool  # The trial held no row back.
    # It had this many requests, or had room for that many if some waited. It is None if the trial
    # held rows back or had run out of them.
    places: int | None


@dataclass(frozen=True)
class Capacity:
    requests: float
    step_tokens: int
    slots: float  # This many are in use when the cache takes no more requests.
    slots_of: Callable[[Floats], Floats]  # It gives the slots that requests of these lengths fill.


@dataclass(frozen=True)
class Observations:
    outcomes: list[Outcome]
    steps: list[Step]
    capacity: Capacity
