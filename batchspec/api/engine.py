"""The engine for Python pipelines."""

import gc
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Union

import torch

from batchspec.api.prompts import PromptBatch, PromptTag
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError
from batchspec.core.options import DrafterOptions, EngineOptions, LogprobsConfig, ModelOptions
from batchspec.core.sampling import Sampling
from batchspec.core.schema import Auto
from batchspec.engine.background import BackgroundDriver
from batchspec.engine.generation import Generation
from batchspec.engine.runtime import Runtime
from batchspec.text.encode import PromptEncoder
from batchspec.text.parsers.reasoning import model_tags
from batchspec.text.parsers.response import ResponseParser
from batchspec.text.tokenizer_checks import refuse_hidden_format, warn_of_changes

if TYPE_CHECKING:  # Importing transformers takes seconds.
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
DraftModel: TypeAlias = Union[str, os.PathLike[str], "PreTrainedModel"]
_CLOSED = "the engine is closed"


def _refuse_learning(drafter: str | None) -> None:
    if drafter == "learn":
        raise BatchspecError(
            "drafter=learn needs a job, whose rows tell what training would save; "
            'give the head that a job learned as drafter="eagle" and draft_model'
        )


class Engine:
    """A model, loaded once, that any number of calls can use.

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
        gpus: int = 1,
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
            device=str(device),
            gpus=gpus,
            max_requests=max_requests,
            kv_cache_tokens=kv_cache_tokens,
        )
        drafting = DrafterOptions(
            kind=drafter,
            name=draft_model,
            tokens=draft_tokens,
            top_k=draft_top_k,
            depth=draft_depth,
            suffix=draft_suffix,
        )
        _refuse_learning(drafter)
        self._checkpoint = Checkpoint.find(target.name, target.revision)
        self._loaded: Runtime | None = Runtime(self._checkpoint, target, engine, drafting)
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
        batch = self._batch(
            self._runtime.tokenizer,
            prompts,
            sampling,
            row_indices,
            LogprobsConfig(
                logprobs=logprobs, top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs
            ),
            chat=chat,
            system=system,
            add_special_tokens=add_special_tokens,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            sanitize_control_tokens=sanitize_control_tokens,
            tools=tools,
        )
        results = self._run(batch)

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
        batch = self._batch(
            self._runtime.tokenizer,
            prompts,
            sampling,
            row_indices,
            LogprobsConfig(
                logprobs=logprobs, top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs
            ),
            chat=chat,
            system=system,
            add_special_tokens=add_special_tokens,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            sanitize_control_tokens=sanitize_control_tokens,
            tools=tools,
        )
        results = self._run(batch)
        return [c for _, c in sorted(results, key=lambda pair: (pair[0], pair[1].sample_index))]

    async def agenerate(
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
        """Like `generate`, but concurrent calls share one batch. Cancelling drops a call."""
        self._check_no_stream()
        batch = self._batch(
            self._callers_tokenizer,
            prompts,
            sampling,
            row_indices,
            LogprobsConfig(
                logprobs=logprobs, top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs
            ),
            chat=chat,
            system=system,
            add_special_tokens=add_special_tokens,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            sanitize_control_tokens=sanitize_control_tokens,
            tools=tools,
        )
        # This raises for settings that the model cannot follow, as `generate` does.
        Generation[PromptTag](self._runtime, batch.shared, batch.logprobs_config)
        work = [replace(item, samples=(index,)) for item in batch.work() for index in item.samples]
        completions = await self._background.run(work)
        return [batch.finish(item.tag, c) for item, c in zip(work, completions, strict=True)]

    def close(self) -> None:
        """Frees the model's memory. Unfinished calls, and any later use, raise BatchspecError."""
        if background := vars(self).pop("_background", None):
            background.queue.fail_all(BatchspecError(_CLOSED))
            background.settle()
        if self._loaded:
            self._loaded.close()
        self._loaded = background = None
        gc.collect()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        _refuse_learning(drafter)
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

    @property
    def _runtime(self) -> Runtime:
        if self._loaded is None:
            raise BatchspecError(_CLOSED)
        return self._loaded

    @cached_property
    def _background(self) -> BackgroundDriver:
        return BackgroundDriver(self._runtime)

    @cached_property
    def _callers_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Tokenizers are not thread-safe, so `agenerate` does not share the engine's."""
        return self._checkpoint.tokenizer()

    @cached_property
    def _responses(self) -> ResponseParser:
        tokenizer = self._callers_tokenizer
        return ResponseParser(tokenizer, reasoning=model_tags(tokenizer.chat_template) is not None)

    def _batch(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] | None,
        row_indices: Iterable[int] | None,
        logprobs_config: LogprobsConfig,
        **options: Any,
    ) -> PromptBatch:
        refuse_hidden_format(self._checkpoint, bool(tokenizer.chat_template), options["chat"])
        encoder = PromptEncoder(tokenizer, now=self._date, **options)
        splits = encoder.chat and model_tags(tokenizer.chat_template) is not None
        return PromptBatch(
            prompts,
            sampling,
            row_indices,
            logprobs_config,
            encoder,
            lambda: self._responses,
            splits,
        )

    def _run(self, batch: PromptBatch) -> Generator[tuple[int, Completion], None, None]:
        """Yields each completion with the position of its prompt."""
        self._check_idle()
        generation = Generation[PromptTag](self._runtime, batch.shared, batch.logprobs_config)
        self._streaming = True
        try:
            with closing(generation.run(batch.work())) as steps:
                for progress in steps:
                    for tag, completion in progress.completions:
                        yield tag.position, batch.finish(tag, completion)
                    if self._loaded is None:
                        raise BatchspecError(_CLOSED)
        finally:
            self._streaming = False

    def _check_no_stream(self) -> None:
        if self._streaming:
            raise BatchspecError(
                "the engine is in the middle of a stream; finish or close it first"
            )

    def _check_idle(self) -> None:
        self._check_no_stream()
        if background := vars(self).get("_background"):
            if background.queue.busy:
                raise BatchspecError("calls of agenerate are running; await them first")
            background.settle()
