"""The `generate` argument of a recipe."""

import asyncio
import json
from array import array
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from batchspec.config.job import JobConfig
from batchspec.config.recipe import LABELS
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError, foreign_token
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import STRUCTURES, Sampling
from batchspec.core.work import Reply, Work
from batchspec.job.recipe.calls import CallFailed, SampleCalls
from batchspec.job.scoring import LABEL_LOGPROBS, AnswerEncoder, choice_shares
from batchspec.text.chat.tools import Tool
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.response import ResponseParser

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from batchspec.models.spec import ModelSpec

Result = TypeVar("Result")
Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_SAMPLING = frozenset(field.name for field in fields(Sampling))
_LOGPROBS = frozenset(field.name for field in fields(LogprobsConfig))
# A call with `chat=False` leaves the job's settings for the chat template behind.
_WITHOUT_CHAT: dict[str, Any] = {
    **dict.fromkeys(("system", "chat_template_kwargs", "sanitize_control_tokens", "tools")),
    "continue_final_message": False,
    "chat_template": None,
}
_PROMPT = frozenset({"chat", "add_special_tokens", *_WITHOUT_CHAT} - {"chat_template"})
_REMEMBERED = 256  # encoders, and sampling settings


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]
    new_turn: bool
    continued: str
    tools: Sequence[Tool]


class Prompter:
    """What all of a shard's samples share for their calls. Use it on the recipes' thread."""

    def __init__(
        self, config: JobConfig, checkpoint: Checkpoint, spec: "ModelSpec", now: datetime | None
    ) -> None:
        self._config, self._checkpoint, self._spec, self._now = config, checkpoint, spec, now
        self._tokenizer = config.prompt.adapted(checkpoint.tokenizer())
        tags, reasoning = config.output.reasoning_tags, config.output.reasoning
        self.responses = ResponseParser(self._tokenizer, tags, reasoning=reasoning)
        self._encoders: dict[str, PromptEncoder] = {}
        self._samplings: dict[str, Sampling] = {}
        self._reads_calls = False  # It is checked at the first call with tools.

    @cached_property
    def answers(self) -> AnswerEncoder:
        return AnswerEncoder(self._tokenizer)

    @cached_property
    def users_tokenizer(self) -> "PreTrainedTokenizerBase":
        """A copy, since what a recipe sets on it must not change other samples' prompts."""
        return self._config.prompt.adapted(self._checkpoint.tokenizer())

    def sampling(self, settings: Mapping[str, Any]) -> Sampling:
        """The job's sampling with these changes. A call's structure replaces the job's."""
        if settings.get("n", 1) != 1:
            raise BatchspecError("a call gives one completion; for n, gather that many calls")
        cleared = dict.fromkeys(STRUCTURES if settings.keys() & STRUCTURES else ())
        changes: dict[str, Any] = {**cleared, **settings, "n": 1}
        return _remembered(
            self._samplings, changes, lambda: replace(self._config.sampling, **changes)
        )

    def prompt(self, prompt: object, options: Mapping[str, Any], parsed: bool = False) -> _Prompt:
        """Raises RowError for an unusable prompt. `parsed` is whether its calls will be read."""
        own = {key: value for key, value in options.items() if key != "tools"}
        encoder = _remembered(self._encoders, own, lambda: self._encoder(own))
        if "tools" in options:
            prompt = encoder.with_tools(prompt, options["tools"] or [])
        (tokens,) = encoder.encode([prompt])
        if isinstance(tokens, RowError):
            raise tokens
        if foreign := foreign_token(tokens, self._spec.vocab):
            raise foreign
        if (tools := encoder.tools_of(prompt)) and parsed and not self._reads_calls:
            if refusal := self.responses.refusal(encoder.example_call):
                raise refusal
            self._reads_calls = True
        return _Prompt(tokens, encoder.opens_turn(prompt), encoder.continued(prompt), tools)

    def _encoder(self, own: Mapping[str, Any]) -> PromptEncoder:
        job = self._config.prompt
        changes = (_WITHOUT_CHAT if own.get("chat") is False else {}) | dict(own)
        if own.get("chat_template_kwargs") and job.chat_template_kwargs:
            changes["chat_template_kwargs"] = {
                **job.chat_template_kwargs,
                **own["chat_template_kwargs"],
            }
        return replace(job, **changes).encoder(self._tokenizer, self._now, self._spec.context)


def _on_the_loop(
    method: Callable[Concatenate["Generate", Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Generate", Arguments], Coroutine[Any, Any, Result]]:
    """Runs a method on the loop's thread. From another thread, it runs only once it is awaited."""

    @wraps(method)
    def call(
        self: "Generate", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Coroutine[Any, Any, Result]:
        async def later() -> Result:
            if not self._calls.on_loop:
                raise BatchspecError(
                    "generate works only on the recipe's own event loop; from a thread, use "
                    "asyncio.run_coroutine_threadsafe"
                )
            return await method(self, *args, **kwargs)

        return method(self, *args, **kwargs) if self._calls.on_loop else later()

    return call


class Generate:
    """Each method hands its requests to the engine at once, and returns a coroutine.

    So a call's noise follows from where it was made, whichever task awaits it. Wrong settings
    raise at the call, and a prompt that cannot be answered raises BatchspecError at the await.
    """

    def __init__(self, prompter: Prompter, calls: SampleCalls) -> None:
        self._prompter, self._calls = prompter, calls

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._prompter.users_tokenizer

    @_on_the_loop
    def __call__(self, /, prompt: object, **settings: Any) -> Coroutine[Any, Any, Completion]:
        own, logprobs, options = _split("generate", settings, _SAMPLING, _LOGPROBS, _PROMPT)
        prompter, logprobs_config = self._prompter, LogprobsConfig(**logprobs)
        sampling, responses = prompter.sampling(own), prompter.responses
        try:
            asked = prompter.prompt(prompt, options, parsed=True)
        except RowError as error:
            return self._refuse(error)
        reply = responses.reply(asked.tokens, asked.continued, sampling, asked.new_turn)
        stored = json.dumps({key: getattr(sampling, key) for key in sorted(own)}, default=str)
        question = stored.encode() + array("i", asked.tokens).tobytes()
        name = b"" if "seed" in own else self._calls.name(question)
        answer = self._submit(asked, reply, logprobs_config, sampling=sampling, call=name)
        return _result([answer], lambda c: responses.completed(c[0], reply, sampling, asked.tools))

    @_on_the_loop
    def score(
        self, /, prompt: object, answer: object, *, top_logprobs: int = 0, **options: Any
    ) -> Coroutine[Any, Any, Completion]:
        """Gives `answer`, as text or token ids, back as a completion with its logprobs."""
        _split("score", options, _PROMPT)
        logprobs_config = LogprobsConfig(logprobs=True, top_logprobs=top_logprobs)
        try:
            asked = self._prompter.prompt(prompt, options)
            tokens = self._prompter.answers.encode(answer, asked.new_turn)
        except RowError as error:
            return self._refuse(error)
        scored = self._submit(asked, Reply(asked.new_turn), logprobs_config, answer=tokens)
        return _result([scored], lambda completions: completions[0])

    @_on_the_loop
    def choice_probs(
        self, /, prompt: object, choices: Sequence[str], **options: Any
    ) -> Coroutine[Any, Any, dict[str, float]]:
        """Gives each label's share of the labels' probability."""
        _split("choice_probs", options, _PROMPT)
        labels = LABELS.check("choices", choices)
        try:
            asked = self._prompter.prompt(prompt, options)
            encoded = self._prompter.answers.labels(labels, asked.new_turn)
        except RowError as error:
            return self._refuse(error)
        scored = [self._submit(asked, Reply(), LABEL_LOGPROBS, answer=ids) for ids in encoded]
        return _result(scored, lambda done: dict(zip(labels, choice_shares(done)[0], strict=True)))

    def _refuse(self, error: RowError) -> Coroutine[Any, Any, Any]:
        self._calls.charge()
        return _failure(error)

    def _submit(
        self, asked: _Prompt, reply: Reply, logprobs_config: LogprobsConfig, **rest: Any
    ) -> asyncio.Future[Completion]:
        calls = self._calls
        tokens = asked.tokens
        if "answer" in rest:
            tokens = self._prompter.answers.opened(tokens, asked.new_turn)
        work = Work(calls.row_index, (calls.sample_index,), tokens, None, reply=reply)
        return calls.submit(replace(work, logprobs_config=logprobs_config, **rest))


def _split(
    method: str, settings: Mapping[str, Any], *groups: frozenset[str]
) -> list[dict[str, Any]]:
    if unknown := settings.keys() - frozenset().union(*groups):
        raise TypeError(f"{method}() takes no argument {min(unknown)!r}")
    return [{key: settings[key] for key in settings if key in group} for group in groups]


def _remembered(
    known: dict[str, Value], settings: Mapping[str, Any], build: Callable[[], Value]
) -> Value:
    """Settings may be unhashable. Unlike ==, repr also tells true from 1."""
    if (key := repr(settings)) not in known:
        if len(known) == _REMEMBERED:
            known.clear()
        known[key] = build()
    return known[key]


async def _result(
    answers: list[asyncio.Future[Completion]], read: Callable[[list[Completion]], Result]
) -> Result:
    try:
        completions = [await answer for answer in answers]
    finally:
        for answer in answers:
            answer.cancel()
    if error := next((c.error for c in completions if c.error is not None), None):
        raise CallFailed(error)
    return read(completions)


async def _failure(error: RowError) -> Any:
    await asyncio.sleep(0)  # A recipe that tries again and again must not hold up the others.
    raise CallFailed(str(error))
