"""Parses input rows into requests: a prompt, and any settings of the row's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError
from batchspec.core.options import LogprobsConfig
from batchspec.core.sampling import Sampling
from batchspec.inputs.columns import column_values, find_column
from batchspec.text.options import PromptOptions
from batchspec.text.row_settings import ColumnSettings
from batchspec.text.template import TemplatePrompts


@dataclass(frozen=True, slots=True)
class RowRequest:
    prompt: object  # what `PromptEncoder` takes, or a RowError
    sampling: Sampling | None = None  # None means the job's settings, here and below.
    logprobs_config: LogprobsConfig | None = None


class RequestParser(Protocol):
    def parse(self, batch: pa.RecordBatch) -> list[RowRequest]: ...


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
            _ColumnPrompts(str(prompt.column), schema)
            if prompt.template is None
            else TemplatePrompts(prompt.template, schema)
        )
        self._settings = ColumnSettings(sampling, columns, schema) if columns else None

    def parse(self, batch: pa.RecordBatch) -> list[RowRequest]:
        prompts = self._prompts.of(batch)
        if self._settings is None:
            return [RowRequest(prompt) for prompt in prompts]
        return [
            RowRequest(own) if isinstance(own, RowError) else RowRequest(prompt, own)
            for prompt, own in zip(prompts, self._settings.of(batch), strict=True)
        ]


class _ColumnPrompts:
    def __init__(self, name: str, schema: pa.Schema) -> None:
        hint = ". Set prompt.column to one of them, or write a prompt.template"
        self._column = find_column(name, schema.names, "prompt.column", hint)
        dtype = schema.field(self._column).type
        if pa.types.is_primitive(dtype) and not pa.types.is_null(dtype):
            raise BatchspecError(
                f"the column {self._column!r} holds {dtype}, not text, messages or token ids; "
                "prompt.template can turn it into text"
            )

    def of(self, batch: pa.RecordBatch) -> list[object]:
        return column_values(batch[self._column])
