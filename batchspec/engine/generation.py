"""Feeds encoded prompts to the loop, applies stop strings, and turns requests into completions."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError, bad_settings, foreign_token
from batchspec.core.options import Scoring
from batchspec.core.sampling import Sampling
from batchspec.core.work import Progress, Work
from batchspec.engine.request import Request
from batchspec.engine.request_logprobs import Scores
from batchspec.engine.runtime import Runtime
from batchspec.engine.sampling_params import Rules, remembered_rules

Tag = TypeVar("Tag")
_UNSCORED = Scoring()


@dataclass(slots=True)
class _Sample(Generic[Tag]):
    work: Work[Tag]
    index: int
    rules: Rules
    checked: int = 0  # output tokens already searched for stop strings


class Generation(Generic[Tag]):
    """One pass of work through a runtime. Its settings apply where the work has none."""

    def __init__(self, runtime: Runtime, sampling: Sampling, scoring: Scoring) -> None:
        self._loop, self._text = runtime.loop, runtime.detokenizer
        self._vocab, self._rules_of = runtime.target.spec.vocab, remembered_rules(runtime)
        self._rules, self._scoring = self._rules_of(sampling), self._checked(scoring)
        self._has_stops = False  # whether any request so far has stop strings
        self._open: dict[Request, _Sample[Tag]] = {}

    def run(self, source: Iterable[Work[Tag] | None]) -> Generator[Progress[Tag], None, None]:
        """Yield once a step. The source is read as room appears; None means not ready yet."""
        samples: Iterator[tuple[Work[Tag], int] | None] | None = _samples(source)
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
                    if (request := self._add(*sample)).finish_reason:
                        failed.append(request)
                record = self._loop.step()
                if self._has_stops:
                    self._apply_stops(record.advanced)
                finished = failed + [
                    request for request in record.advanced if request.finish_reason
                ]
                yield Progress(self._complete(finished), record.tokens, len(self._open))
        except BaseException:
            self._loop.abort()
            raise

    def _checked(self, scoring: Scoring) -> Scoring:
        if scoring.top_logprobs > self._vocab:
            raise BatchspecError(f"output.top_logprobs is above the vocabulary of {self._vocab}")
        return scoring

    def _add(self, work: Work[Tag], index: int) -> Request:
        prompt, rules, scoring = work.prompt, self._rules, self._scoring
        try:
            rules = self._rules_of(work.sampling) if work.sampling else rules
            scoring = self._checked(work.scoring) if work.scoring else scoring
        except BatchspecError as error:
            prompt = bad_settings(error)
        request = rules.request(
            [] if isinstance(prompt, RowError) else prompt, work.row_index, index
        )
        request.scores = Scores(scoring) if scoring != _UNSCORED else None
        self._open[request] = _Sample(work, index, rules)
        self._has_stops |= bool(rules.stops)
        if isinstance(prompt, RowError):
            request.fail(str(prompt))
        elif foreign := foreign_token(prompt, self._vocab):
            request.fail(str(foreign))
        else:
            self._loop.add(request)
        return request

    def _apply_stops(self, requests: list[Request]) -> None:
        for request in requests:
            sample = self._open[request]
            if stops := sample.rules.stops:
                end = stops.find(request.output, sample.checked, sample.rules.min_tokens)
                sample.checked = len(request.output)
                if end is not None and end <= len(_text_tokens(request)):
                    self._loop.finish(request, end)

    def _complete(self, requests: list[Request]) -> list[tuple[Tag, Completion]]:
        texts = self._text.decode([_text_tokens(request) for request in requests])
        completions = []
        for request, text in zip(requests, texts, strict=True):
            sample = self._open.pop(request)
            kept = sample.rules.stops.cut(text, request.output[: sample.rules.min_tokens])
            completions.append((sample.work.tag, _completion(sample, request, kept)))
        return completions


def _samples(source: Iterable[Work[Tag] | None]) -> Iterator[tuple[Work[Tag], int] | None]:
    for work in source:
        if work is None:
            yield None
        else:
            yield from ((work, index) for index in work.samples)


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
        **_scores(request),
    )


def _scores(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if scores := request.scores:
        if scores.wanted.logprobs:
            fields["logprobs"] = scores.chosen(len(request.output))
        if scores.wanted.top_logprobs:
            fields["top_token_ids"], fields["top_logprobs"] = scores.top(len(request.output))
        if scores.wanted.prompt_logprobs:
            fields["prompt_logprobs"] = [None, *scores.prompt]
    return fields
