"""A finished row as token ids, which is the form in which training reads a job's output."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Transcript:
    row_index: int
    sample_index: int
    tokens: NDArray[np.int32]  # the prompt, then the completion
    prompt_tokens: int
    capped: bool  # whether the completion ended at the length limit
