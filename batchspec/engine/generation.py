"""Feeds encoded prompts to the loop, applies stop strings, and turns requests into completions."""

from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError, bad_settings, foreign_token
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.core.work import Progress, Reply, Work
from batchspec.engine.request import Request
from batchspec.engine.request_logprobs import RequestLogprobs
from batchspec.engine.runtime import Runtime
from batchspec.engine.sampling_params import ResolvedSampling, cached_resolver
from batchspec.engine.thinking import ThinkingBudget
from batchspec.text.parsers.reasoning import AnswerFinder

Tag = TypeVar("Tag")
_NO_LOGPROBS = LogprobsConfig()
# Every prefill ends in a draw. After an answer that is only scored, that token is dropped.
_SCORING = Sampling(temperature=0, repetition_penalty=1, max_tokens=1, ignore_eos=True)


@dataclass(slots=True)
class _Sample(Generic[Tag]):
    work: Work[Tag]
    index: int
    resolved: ResolvedSampling
    answer: AnswerFinder | None
    budget: ThinkingBudget | None
    checked: int = 0  # output tokens already searched for stop strings


class Generation(Generic[Tag]):
    """Runs one stream of work through a runtime.

    Its sampling and logprobs settings apply to work that has none of its own.
    """

    def __init__(
        self, runtime: Runtime, sampling: Sampling, logprobs_config: LogprobsConfig
    ) -> None:
        self._loop, self._sampling = runtime.loop, sampling
        self._vocab, self._resolve = runtime.target.spec.vocab, cached_resolver(runtime)
        self._resolved = self._resolve(sampling, Reply())
        self._logprobs_config = self._checked(logprobs_config)
        self._has_stops = False  # whether any request so far has stop strings
        self._has_budgets = False  # whether any so far has a thinking budget
        self._open: dict[Request, _Sample[Tag]] = {}

    def run(self, source: Iterable[Work[Tag] | None]) -> Generator[Progress[Tag], None, None]:
        """Yield once per step, reading `source` only as the engine has room.

        The source yields None when its next item is not ready yet.
        """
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
                if self._has_budgets:
                    self._close_thinking(record.advanced)
                if self._has_stops:
                    self._apply_stops(record.advanced)
                finished = failed + [
                    request for request in record.advanced if request.finish_reason
                ]
                yield Progress(self._complete(finished), record.tokens, len(self._open))
        except BaseException:
            self._loop.abort()
            raise

    def cancel(self, tags: Container[Tag]) -> None:
        """Drops the unfinished samples with these tags. Call it between steps."""
        for request in [r for r, sample in self._open.items() if sample.work.tag in tags]:
            del self._open[request]
            self._loop.scheduler.remove(request)

    def _checked(self, logprobs_config: LogprobsConfig) -> LogprobsConfig:
        if logprobs_config.top_logprobs > self._vocab:
            raise BatchspecError(f"output.top_logprobs is above the vocabulary of {self._vocab}")
        return logprobs_config

    def _add(self, work: Work[Tag], index: int) -> Request:
        prompt, resolved, logprobs_config = work.prompt, self._resolved, self._logprobs_config
        try:
            sampling = work.sampling or self._sampling
            resolved = self._resolve(sampling if work.answer is None else _SCORING, work.reply)
            if work.logprobs_config:
                logprobs_config = self._checked(work.logprobs_config)
        except BatchspecError as error:
            prompt = bad_settings(error)
        request = resolved.request([] if isinstance(prompt, RowError) else prompt, work, index)
        if work.answer is not None:
            request.force(work.answer)
            request.max_tokens += len(work.answer)
        if logprobs_config != _NO_LOGPROBS:
            request.logprobs = RequestLogprobs(logprobs_config)
        budget = resolved.thinking_budget()
        self._open[request] = _Sample(work, index, resolved, resolved.answer_finder(), budget)
        self._has_budgets |= budget is not None
        self._has_stops |= bool(resolved.stops)
        if isinstance(prompt, RowError):
            request.fail(str(prompt))
        elif foreign := foreign_token(prompt + request.output, self._vocab):
            request.fail(str(foreign))
        else:
            self._loop.add(request)
        return request

    def _close_thinking(self, requests: list[Request]) -> None:
        for request in requests:
            budget = self._open[request].budget
            if budget is None or (at := budget.overrun(request.output)) is None:
                continue
            room = min(request.max_tokens, self._loop.limits.context - len(request.prompt))
            if at + len(budget.closing) < room:  # Otherwise it ends at its length, as it would.
                self._loop.force(request, at, budget.closing)

    def _apply_stops(self, requests: list[Request]) -> None:
        for request in requests:
            sample = self._open[request]
            if not (stops := sample.resolved.stops):
                continue
            checked = sample.checked
            if sample.answer is not None:
                if (thinking := sample.answer.advance(request.output)) is None:
                    continue
                checked = max(checked, thinking)
            first = (sample.answer and sample.answer.character) or 0
            end = stops.find(request.output, checked, sample.resolved.min_tokens, first)
            sample.checked = len(request.output)
            if end is not None and end <= len(_text_tokens(request)):
                self._loop.finish(request, end)

    def _complete(self, requests: list[Request]) -> list[tuple[Tag, Completion]]:
        completions = []
        for request in requests:
            sample = self._open.pop(request)
            resolved = sample.resolved
            if sample.work.answer is not None and request.error is None:
                request.stop(len(sample.work.answer))
            (text,) = resolved.text.decode([_text_tokens(request)])
            first = sample.answer.character if sample.answer else 0
            if first is not None:
                text = resolved.stops.cut(text, request.output[: resolved.min_tokens], first)
            completions.append((sample.work.tag, _completion(sample, request, text)))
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
    # A failed request's output is dropped, since how far it got depends on the engine's settings.
    if request.error is not None:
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
        cached_tokens=min(request.cached_tokens or 0, len(request.prompt)),
        num_steps=acceptance.steps,
        num_draft_tokens=acceptance.drafted,
        acceptance_histogram=list(acceptance.histogram),
        **_logprob_fields(request),
    )


def _logprob_fields(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if logprobs := request.logprobs:
        if logprobs.config.logprobs:
            fields["logprobs"] = logprobs.chosen(len(request.output))
        if logprobs.config.top_logprobs:
            fields["top_token_ids"], fields["top_logprobs"] = logprobs.top(len(request.output))
        if logprobs.config.prompt_logprobs:
            fields["prompt_logprobs"] = [None, *logprobs.prompt]
    return fields
