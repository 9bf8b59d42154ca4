"""Parses input rows into requests: a prompt, and any settings of the row's own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.inputs.cells import cell_values, column_values
from batchspec.inputs.columns import find_column, normalize_name
from batchspec.text.chat.messages import parse_prompt, spells_messages
from batchspec.text.encode import PromptEncoder
from batchspec.text.options import PromptOptions
from batchspec.text.row_settings import ColumnSettings
from batchspec.text.template import TemplatePrompts

log = logging.getLogger(__name__)

# In a column with one of these names, text that spells a list of messages is surely meant as one.
_CONVERSATION_NAMES = ("messages", "conversation", "conversations", "chat", "dialog", "dialogue")


@dataclass(frozen=True, slots=True)
class RowRequest:
    prompt: object  # what `PromptEncoder` takes, or a RowError
    sampling: Sampling | None = None  # None means the job's settings, here and below.
    logprobs_config: LogprobsConfig | None = None
    tools: object = None  # what `PromptEncoder.with_tools` takes

    def for_encoder(self, encoder: PromptEncoder) -> "RowRequest":
        """The request with its tools moved into its prompt."""
        if self.tools is None:
            return self
        return replace(self, prompt=encoder.with_tools(self.prompt, self.tools), tools=None)


class RequestParser(Protocol):
    per_sample: bool  # whether a row's samples have prompts of their own

    def parse(
        self, batch: pa.RecordBatch, row_indices: Sequence[int], samples: Sequence[int] = ()
    ) -> list[RowRequest]:
        """`samples` has a sample index for each row, and matters only if `per_sample` is true."""
        ...


class ColumnRequestParser:
    """Parses rows by their columns. An OpenAI batch has `OpenAIRequestParser` instead."""

    def __init__(
        self,
        prompt: PromptOptions,
        sampling: Sampling,
        columns: Mapping[str, str],  # the column that holds each per-row setting
        schema: pa.Schema,
    ) -> None:
        self._prompts = (
            _ColumnPrompts(prompt, schema)
            if prompt.template is None
            else TemplatePrompts(prompt.template, schema, sampling.seed, prompt.version)
        )
        self._settings = ColumnSettings(sampling, columns, schema) if columns else None
        self.per_sample = self._prompts.per_sample
        hint = ". The name of a file of tools must end in .json"
        name = prompt.tools_column
        self._tools = name and find_column(name, schema.names, "prompt.tools", hint)

    def parse(
        self, batch: pa.RecordBatch, row_indices: Sequence[int], samples: Sequence[int] = ()
    ) -> list[RowRequest]:
        prompts = self._prompts.of(batch, row_indices, samples)
        nothing = [None] * len(prompts)
        settings = self._settings.of(batch) if self._settings else nothing
        tools = cell_values(batch[self._tools], null_fields=False) if self._tools else nothing
        return list(map(_request, prompts, settings, tools))


def _request(prompt: object, settings: Sampling | RowError | None, tools: object) -> RowRequest:
    if isinstance(settings, RowError):
        return RowRequest(settings)
    if isinstance(tools, RowError):
        return RowRequest(tools)
    return RowRequest(prompt, settings, tools=tools)


class _ColumnPrompts:
    per_sample = False

    def __init__(self, options: PromptOptions, schema: pa.Schema) -> None:
        self._options, self._warned = options, False
        hint = ". Set prompt.column to one of them, or write a prompt.template"
        self._column = find_column(str(options.column), schema.names, "prompt.column", hint)
        dtype = schema.field(self._column).type
        if pa.types.is_primitive(dtype) and not pa.types.is_null(dtype):
            raise BatchspecError(
                f"the column {self._column!r} holds {dtype}, not text, messages or token ids; "
                "prompt.template can turn it into text"
            )

    def of(self, batch: pa.RecordBatch, *indices: Sequence[int]) -> list[object]:
        if self._options.version == 1:
            return column_values(batch[self._column])
        cells = cell_values(batch[self._column], null_fields=False)
        return [self._from_text(cell) if isinstance(cell, str) else cell for cell in cells]

    def _from_text(self, text: str) -> object:
        if (parse := self._options.parse_json) is not None:
            return parse_prompt(text) if parse and text else text
        if not spells_messages(text):
            return text
        if normalize_name(self._column) in _CONVERSATION_NAMES and self._options.chat is not False:
            return parse_prompt(text)
        if not self._warned:
            self._warned = True
            log.warning(
                "the column %r holds JSON text that looks like messages, and the model will read "
                "it as text; set prompt.parse_json=true for messages, or false for text",
                self._column,
            )
        return text
