"""The logprobs that one request has collected."""

from array import array

import numpy as np
from numpy.typing import NDArray

from batchspec.core.options import LogprobsConfig


class RequestLogprobs:
    """Holds logprobs in packed arrays, since Python floats would take ten times the memory."""

    def __init__(self, wanted: LogprobsConfig) -> None:
        self.config = wanted
        self.has_output_logprobs = wanted.logprobs or wanted.top_logprobs > 0
        self.prompt = array("f")  # prompt logprobs, from the prompt's second token on
        self._chosen, self._top_ids, self._top = array("f"), array("i"), array("f")

    @property
    def scored(self) -> int:
        """This many of the output's tokens have their logprobs."""
        return len(self._chosen)

    def truncate(self, tokens: int) -> None:
        tops = tokens * self.config.top_logprobs
        del self._chosen[tokens:], self._top_ids[tops:], self._top[tops:]

    def extend(
        self, chosen: NDArray[np.float32], top_ids: NDArray[np.int32], top: NDArray[np.float32]
    ) -> None:
        """Append a step's logprobs.

        `chosen` is [tokens]. `top_ids` and `top` are [tokens, k], where k is at least the request's
        `top_logprobs`.
        """
        self._chosen.frombytes(chosen.tobytes())
        if count := self.config.top_logprobs:
            self._top_ids.frombytes(top_ids[:, :count].tobytes())
            self._top.frombytes(top[:, :count].tobytes())

    def chosen(self, tokens: int) -> list[float]:
        return self._chosen[:tokens].tolist()

    def top(self, tokens: int) -> tuple[list[list[int]], list[list[float]]]:
        shape = (-1, self.config.top_logprobs)
        ids, logprobs = (np.reshape(flat, shape)[:tokens] for flat in (self._top_ids, self._top))
        return ids.tolist(), logprobs.tolist()
