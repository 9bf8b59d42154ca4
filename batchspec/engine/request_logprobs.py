"""The log-probabilities that one request has collected."""

from array import array

import numpy as np
from numpy.typing import NDArray

from batchspec.core.options import LogprobsConfig


class RequestLogprobs:
    """Packed, since a Python object for each would take ten times the memory."""

    def __init__(self, wanted: LogprobsConfig) -> None:
        self.wanted = wanted
        self.of_output = wanted.logprobs or wanted.top_logprobs > 0
        self.prompt = array("f")  # from the prompt's second token on
        self._chosen, self._top_ids, self._top = array("f"), array("i"), array("f")

    def extend(
        self, chosen: NDArray[np.float32], top_ids: NDArray[np.int32], top: NDArray[np.float32]
    ) -> None:
        """[tokens], and twice [tokens, at least as many as are wanted]."""
        self._chosen.frombytes(chosen.tobytes())
        if count := self.wanted.top_logprobs:
            self._top_ids.frombytes(top_ids[:, :count].tobytes())
            self._top.frombytes(top[:, :count].tobytes())

    def chosen(self, tokens: int) -> list[float]:
        return self._chosen[:tokens].tolist()

    def top(self, tokens: int) -> tuple[list[list[int]], list[list[float]]]:
        shape = (-1, self.wanted.top_logprobs)
        ids, logprobs = (np.reshape(flat, shape)[:tokens] for flat in (self._top_ids, self._top))
        return ids.tolist(), logprobs.tolist()
