"""The text that a task has generated, taken from the engine's requests and kept on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from batchspec.core.transcript import Transcript
from batchspec.engine.request import Request
from batchspec.models.spec import ModelSpec
from batchspec.training.windows import split, usable

_MOST_TOKENS = 2**25  # of finished requests, at four bytes each
_LONGEST = 32768  # The target runs a transcript in one pass, so this bounds its memory.
_FEWEST_PROMPTS = 20


@dataclass(frozen=True)
class Texts:
    """A transcript's `sample_index` is its place in `settings`."""

    training: list[Transcript]
    held_out: list[Transcript]
    settings: list[tuple[int, tuple[float, ...]]]  # a noise key, and a request's sampling settings

    def draws(self, transcript: Transcript) -> tuple[int, Sequence[float]]:
        return self.settings[transcript.sample_index]

    @property
    def temperature(self) -> float:
        return median(sampling[0] for _, sampling in self.settings)


class Corpus:
    def __init__(self) -> None:
        self._open: dict[Request, None] = {}
        self._transcripts: list[Transcript] = []
        self._settings: list[tuple[int, tuple[float, ...]]] = []
        self._tokens = 0

    def watch(self, requests: Iterable[Request]) -> None:
        if self._tokens < _MOST_TOKENS:
            self._open.update(dict.fromkeys(requests))

    def settle(self, unfinished: Iterable[Request]) -> None:
        """Keeps only the tokens of all other requests, which have ended or were cancelled."""
        running = set(unfinished)
        for request in [request for request in self._open if request not in running]:
            del self._open[request]
            if request.error is None:
                tokens = np.array((request.prompt + request.output)[:_LONGEST], np.int32)
                prompt, index = len(request.prompt), len(self._transcripts)
                self._transcripts.append(Transcript(index, index, tokens, prompt, capped=False))
                self._settings.append((request.key, request.settings))
                self._tokens += len(tokens)

    def texts(self, target: ModelSpec) -> Texts:
        """Ends the collecting. Running requests count too, since a long one takes many minutes."""
        self.settle(())
        transcripts = usable(self._transcripts, target)
        # The samples of a prompt are held out together, unless nearly all prompts are the same.
        rows: dict[bytes, int] = {}
        by_prompt = [
            replace(t, row_index=rows.setdefault(t.tokens[: t.prompt_tokens].tobytes(), len(rows)))
            for t in transcripts
        ]
        training, held_out = split(by_prompt if len(rows) >= _FEWEST_PROMPTS else transcripts)
        return Texts(training, held_out, self._settings)
