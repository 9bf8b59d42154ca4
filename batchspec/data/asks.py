"""What an input row asks for: a prompt, and perhaps settings of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from batchspec.data.row_settings import ColumnSettings
from batchspec.data.template import PromptOptions, RowPrompts
from batchspec.errors import RowError
from batchspec.options import Scoring
from batchspec.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Ask:
    prompt: object  # for the encoder, or a RowError
    sampling: Sampling | None = None  # None for the job's
    scoring: Scoring | None = None


class Asks(Protocol):
    def of(self, batch: pa.RecordBatch) -> list[Ask]: ...


class ColumnAsks:
    def __init__(
        self,
        prompt: PromptOptions,
        sampling: Sampling,
        columns: Mapping[str, str],  # by setting
        schema: pa.Schema,
    ) -> None:
        self._prompts = RowPrompts(prompt, schema)
        self._settings = ColumnSettings(sampling, columns, schema) if columns else None

    def of(self, batch: pa.RecordBatch) -> list[Ask]:
        prompts = self._prompts.of(batch)
        if self._settings is None:
            return [Ask(prompt) for prompt in prompts]
        return [
            Ask(own) if isinstance(own, RowError) else Ask(prompt, own)
            for prompt, own in zip(prompts, self._settings.of(batch), strict=True)
        ]
