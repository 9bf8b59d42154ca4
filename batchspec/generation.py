"""Feeds encoded prompts to the loop, applies stop strings, and turns requests into completions."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from batchspec.completion import Completion
from batchspec.data.stops import StopStrings
from batchspec.engine.request import Request
from batchspec.errors import RowError
from batchspec.options import Scoring
from batchspec.runtime import Runtime
from batchspec.sampling import Sampling, kernel_settings, noise_key, with_defaults
from batchspec.work import Progress, Work

Tag = TypeVar("Tag")


@dataclass(slots=True)
class _Sample(Generic[Tag]):
    work: Work[Tag]
    index: int
    checked: int = 0  # output tokens already searched for stop strings


class Generation(Generic[Tag]):
    """One pass of work through a runtime, with one set of sampling settings."""

    def __init__(self, runtime: Runtime, sampling: Sampling, scoring: Scoring) -> None:
        sampling = with_defaults(sampling, runtime.generation_config)
        self._settings = kernel_settings(sampling)
        self._sampling, self._loop, self._text = sampling, runtime.loop, runtime.detokenizer
        self._vocab = runtime.target.spec.vocab
        # Special tokens never reach the text, so a stop string that names one stops on its id.
        special, stops = self._text.special_ids, list(sampling.stop or ())
        self._stops = StopStrings([stop for stop in stops if stop not in special], self._text)
        self._stop_ids = frozenset(special[stop] for stop in stops if stop in special)
        if not sampling.ignore_eos:
            self._stop_ids |= runtime.eos_ids
        self._open: dict[Request, _Sample[Tag]] = {}

    def run(self, source: Iterable[Work[Tag] | None]) -> Generator[Progress[Tag], None, None]:
        """Yield once a step. The source is read as room appears; None means not ready yet."""
        samples: Iterator[_Sample[Tag] | None] | None = _samples(source)
        try:
            while samples is not None or self._loop.busy:
                failed: list[Request] = []
                while samples is not None and len(failed) < self._loop.wanted:
                    try:
                        sample = next(samples)
                    except StopIteration:
                        sample = samples = None
                    if sample is None:
                        break
                    if (request := self._add(sample)).finish_reason:
                        failed.append(request)
                record = self._loop.step()
                if self._stops:
                    self._apply_stops(record.advanced)
                finished = failed + [
                    request for request in record.advanced if request.finish_reason
                ]
                yield Progress(self._complete(finished), record.tokens, len(self._open))
        except BaseException:
            self._loop.abort()
            raise

    def _add(self, sample: _Sample[Tag]) -> Request:
        prompt = sample.work.prompt
        request = Request(
            prompt=[] if isinstance(prompt, RowError) else prompt,
            max_tokens=self._sampling.max_tokens,
            key=noise_key(self._sampling.seed, sample.work.row_index, sample.index),
            settings=self._settings,
            stop_ids=self._stop_ids,
        )
        self._open[request] = sample
        if isinstance(prompt, RowError):
            request.fail(str(prompt))
        elif min(prompt) < 0 or max(prompt) >= self._vocab:
            request.fail(f"bad_prompt: a token id is outside the vocabulary of {self._vocab}")
        else:
            self._loop.add(request)
        return request

    def _apply_stops(self, requests: list[Request]) -> None:
        for request in requests:
            sample = self._open[request]
            end = self._stops.find(request.output, sample.checked)
            sample.checked = len(request.output)
            if end is not None and end <= len(_text_tokens(request)):
                self._loop.finish(request, end)

    def _complete(self, requests: list[Request]) -> list[tuple[Tag, Completion]]:
        texts = self._text.decode([_text_tokens(request) for request in requests])
        completions = []
        for request, text in zip(requests, texts, strict=True):
            sample = self._open.pop(request)
            completion = _completion(sample, request, self._stops.cut(text))
            completions.append((sample.work.tag, completion))
        return completions


def _samples(source: Iterable[Work[Tag] | None]) -> Iterator[_Sample[Tag] | None]:
    for work in source:
        if work is None:
            yield None
        else:
            yield from (_Sample(work, index) for index in work.samples)


def _text_tokens(request: Request) -> list[int]:
    """The output without its EOS, which is not always marked as a special token."""
    output = request.output
    return output[:-1] if output and output[-1] in request.stop_ids else output


def _completion(sample: _Sample[Tag], request: Request, text: str) -> Completion:
    assert request.finish_reason is not None
    if request.error is not None:  # how far a failed request got depends on the engine's settings
        return Completion(
            row_index=sample.work.row_index,
            sample_index=sample.index,
            finish_reason="error",
            error=request.error,
            prompt_tokens=len(request.prompt),
        )
    acceptance = request.acceptance()
    return Completion(
        row_index=sample.work.row_index,
        sample_index=sample.index,
        text=text,
        token_ids=request.output,
        finish_reason=request.finish_reason,
        prompt_tokens=len(request.prompt),
        num_steps=acceptance.steps,
        num_draft_tokens=acceptance.drafted,
        acceptance_histogram=list(acceptance.histogram),
    )
