"""A finished row as token ids: what the data side hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Transcript:
    row_index: int
    sample_index: int
    tokens: NDArray[np.int32]  # the prompt, then the completion
    prompt_tokens: int
    capped: bool  # it ended at the length limit
