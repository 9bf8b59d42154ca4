"""The engine for Python pipelines."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from datetime import UTC, datetime
from itertools import count, repeat
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import DrafterOptions, EngineOptions, LogprobsConfig, ModelOptions
from batchspec.core.sampling import Sampling
from batchspec.core.schema import Auto
from batchspec.core.work import Reply, Work
from batchspec.engine.generation import Generation
from batchspec.engine.runtime import Runtime
from batchspec.text.encode import PromptEncoder
from batchspec.text.tokenizer_checks import refuse_hidden_format, warn_of_changes

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedModel

Item = TypeVar("Item")
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
DraftModel: TypeAlias = Union[str, os.PathLike[str], "PreTrainedModel"]


class Engine:
    """A model, loaded once, that any number of calls can use one after another.

    The arguments mean what the job's `model.*`, `engine.*` and `drafter.*` keys do. `date` is what
    a chat template that prints the date sees; by default, the moment the engine is built.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        device: str = "auto",
        max_requests: int | Auto = "auto",
        kv_cache_tokens: int | Auto = "auto",
        drafter: str = "auto",
        draft_model: DraftModel | None = None,
        draft_tokens: int | Auto = "auto",
        draft_top_k: int = 1,
        draft_depth: int | Auto = "auto",
        draft_suffix: bool = False,
        date: datetime | None = None,
    ) -> None:
        self._date = date or datetime.now(UTC)
        target = ModelOptions(
            name=os.fspath(model),
            revision=revision,
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        )
        engine = EngineOptions(
            device=str(device), max_requests=max_requests, kv_cache_tokens=kv_cache_tokens
        )
        drafting = DrafterOptions(
            kind=drafter,
            name=draft_model,
            tokens=draft_tokens,
            top_k=draft_top_k,
            depth=draft_depth,
            suffix=draft_suffix,
        )
        self._checkpoint = Checkpoint.find(target.name, target.revision)
        self._runtime = Runtime(self._checkpoint, target, engine, drafting)
        warn_of_changes(self._runtime.tokenizer)
        self._streaming = False

    def stream(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] | None = None,
        *,
        row_indices: Iterable[int] | None = None,
        chat: bool | None = None,
        system: str | None = None,
        add_special_tokens: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sanitize_control_tokens: bool | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
    ) -> Generator[Completion, None, None]:
        """Yield completions as they finish, reading `prompts` only as the engine has room.

        `sampling` is for all prompts, or has an item for each. A prompt's text depends on its row
        index, by default its position in `prompts`. An unusable prompt gives a completion whose
        `finish_reason` is "error". Closing the generator drops the unfinished requests.
        """
        encoder = self._encoder(
            chat,
            system,
            add_special_tokens,
            chat_template_kwargs,
            continue_final_message,
            sanitize_control_tokens,
            tools,
        )
        logprobs_config = LogprobsConfig(
            logprobs=logprobs, top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs
        )
        results = self._run(
            _check_prompts(prompts), sampling, logprobs_config, row_indices, encoder
        )

        def completions() -> Generator[Completion, None, None]:
            with closing(results):
                for _, completion in results:
                    yield completion

        return completions()

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] | None = None,
        *,
        row_indices: Iterable[int] | None = None,
        chat: bool | None = None,
        system: str | None = None,
        add_special_tokens: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sanitize_control_tokens: bool | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
    ) -> list[Completion]:
        """Like `stream`, but returns all completions, ordered by prompt and then by sample."""
        encoder = self._encoder(
            chat,
            system,
            add_special_tokens,
            chat_template_kwargs,
            continue_final_message,
            sanitize_control_tokens,
            tools,
        )
        logprobs_config = LogprobsConfig(
            logprobs=logprobs, top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs
        )
        results = self._run(
            _check_prompts(prompts), sampling, logprobs_config, row_indices, encoder
        )
        return [c for _, c in sorted(results, key=lambda pair: (pair[0], pair[1].sample_index))]

    @property
    def speculation(self) -> str:
        """The drafter in use, as `drafter` names it; "none" while speculation is disabled."""
        return self._runtime.speculation

    def enable_speculation(
        self,
        drafter: str | None = None,
        *,
        draft_model: DraftModel | None = None,
        draft_tokens: int | Auto = "auto",
        draft_top_k: int = 1,
        draft_depth: int | Auto = "auto",
        draft_suffix: bool = False,
    ) -> None:
        """Switch to a drafter or, with no arguments, resume the one that was disabled.

        A model in memory is copied, so the caller may change or delete it afterwards.
        """
        self._check_idle()
        if drafter is None and draft_model is None:
            if (draft_tokens, draft_top_k, draft_depth, draft_suffix) != ("auto", 1, "auto", False):
                raise BatchspecError("name the drafter whose settings should change")
            self._runtime.set_speculating(True)
        else:
            options = DrafterOptions(
                kind=drafter or "model",
                name=draft_model,
                tokens=draft_tokens,
                top_k=draft_top_k,
                depth=draft_depth,
                suffix=draft_suffix,
            )
            self._runtime.swap_drafter(options)

    def disable_speculation(self) -> None:
        """Stop drafting, but keep the drafter for `enable_speculation()`."""
        self._check_idle()
        self._runtime.set_speculating(False)

    def clear_speculation(self) -> None:
        """Stop drafting and free the drafter's memory."""
        self._check_idle()
        self._runtime.swap_drafter(DrafterOptions(kind="none"))

    def _encoder(
        self,
        chat: bool | None,
        system: str | None,
        special: bool | None,
        arguments: Mapping[str, Any] | None,
        continuing: bool,
        sanitize: bool | None,
        tools: object,
    ) -> PromptEncoder:
        tokenizer = self._runtime.tokenizer
        refuse_hidden_format(self._checkpoint, bool(tokenizer.chat_template), chat)
        return PromptEncoder(
            tokenizer,
            chat=chat,
            system=system,
            add_special_tokens=special,
            chat_template_kwargs=arguments,
            continue_final_message=continuing,
            sanitize_control_tokens=sanitize,
            tools=tools,
            now=self._date,
        )

    def _run(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] | None,
        logprobs_config: LogprobsConfig,
        row_indices: Iterable[int] | None,
        encoder: PromptEncoder,
    ) -> Generator[tuple[int, Completion], None, None]:
        """Yields each completion with the position of its prompt."""
        self._check_idle()
        sampling = Sampling() if sampling is None else sampling
        if isinstance(sampling, Mapping | str) or not isinstance(sampling, Sampling | Iterable):
            raise _not_sampling(sampling)
        shared = sampling if isinstance(sampling, Sampling) else Sampling()
        generation = Generation[int](self._runtime, shared, logprobs_config)
        self._streaming = True
        try:
            with closing(generation.run(_work(prompts, sampling, row_indices, encoder))) as steps:
                for progress in steps:
                    yield from progress.completions
        finally:
            self._streaming = False

    def _check_idle(self) -> None:
        if self._streaming:
            raise BatchspecError(
                "the engine is in the middle of a stream; finish or close it first"
            )


def _check_prompts(prompts: Iterable[Prompt]) -> Iterable[Prompt]:
    if hasattr(prompts, "columns"):  # a data frame iterates over its column names
        raise BatchspecError("prompts must be an iterable of prompts; pass a column, not a table")
    if isinstance(prompts, str | bytes | Mapping):
        raise BatchspecError("prompts must be an iterable of prompts; put a single one in a list")
    return prompts


def _paired(items: Iterable[Item], others: Iterable[Any], name: str) -> Iterator[tuple[Item, Any]]:
    others, missing = iter(others), object()
    for item in items:
        if (other := next(others, missing)) is missing:
            raise BatchspecError(f"there are more prompts than {name}")
        yield item, other


def _work(
    prompts: Iterable[Prompt],
    sampling: Sampling | Iterable[Sampling],
    rows: Iterable[int] | None,
    encoder: PromptEncoder,
) -> Iterator[Work[int]]:
    """Yields the work for each prompt, tagged with the prompt's position."""
    shared = isinstance(sampling, Sampling)
    each = repeat(sampling) if isinstance(sampling, Sampling) else sampling
    for given, name in ((rows, "row_indices"), (each, "sampling settings")):
        if isinstance(prompts, Sized) and isinstance(given, Sized) and len(prompts) != len(given):
            raise BatchspecError(f"there are {len(prompts)} prompts, but {len(given)} {name}")
    numbered = _paired(prompts, count() if rows is None else rows, "row_indices")
    for position, ((prompt, row), own) in enumerate(_paired(numbered, each, "sampling settings")):
        if not isinstance(row, Integral) or row < 0:
            raise BatchspecError(f"a row index must be a whole number from 0, not {row!r}")
        if not isinstance(own, Sampling):
            raise _not_sampling(own)
        tokens = encoder.encode([prompt])[0]
        reply = Reply(new_turn=not isinstance(tokens, RowError) and encoder.opens_turn(prompt))
        yield Work(int(row), range(own.n), tokens, position, None if shared else own, reply=reply)


def _not_sampling(given: object) -> BatchspecError:
    return BatchspecError(
        f"sampling must be a Sampling, or one for each prompt, not {type(given).__name__}"
    )
