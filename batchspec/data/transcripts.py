"""Reads a job's finished rows back as the token ids that its model saw and wrote."""

import logging
import random
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchspec.data.folder import OutputFolder, open_part
from batchspec.data.json_column import stored_type
from batchspec.data.manifest import Manifest
from batchspec.data.prompts import PromptEncoder
from batchspec.data.template import PromptOptions, RowPrompts
from batchspec.data.truncation import Truncation
from batchspec.errors import RowError
from batchspec.transcript import Transcript

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_BATCH_ROWS = 256
_RESULTS = ["row_index", "sample_index", "completion", "finish_reason", "prompt_tokens"]


class TranscriptReader:
    """Prompts are not stored, so they are rendered again from the rows' input columns."""

    def __init__(
        self, folder: OutputFolder, manifest: Manifest, tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        names = (field.name for field in fields(PromptOptions))
        options = PromptOptions(**{name: manifest.pinned[f"prompt.{name}"] for name in names})
        self._inputs = pa.schema((f.name, stored_type(f.type)) for f in manifest.input.schema)
        self._prompts, self._truncate = RowPrompts(options, self._inputs), options.truncate
        self._encoder = PromptEncoder(
            tokenizer,
            chat=options.chat,
            system=options.system,
            add_special_tokens=options.add_special_tokens,
            now=manifest.created,
        )

    def read(self, most_tokens: int, limit: int | None) -> list[Transcript]:
        """Rows below `limit`, from the parts in a fixed random order, until there are enough."""
        transcripts: list[Transcript] = []
        tokens = changed = 0
        for batch in self._batches():
            for row, prompt in zip(self._results(batch), self._encoded(batch), strict=True):
                wanted = limit is None or row["row_index"] < limit
                if not wanted or row["finish_reason"] == "error":
                    continue
                if self._truncate and not isinstance(prompt, RowError):
                    cut = Truncation(
                        self._truncate, row["prompt_tokens"], self._tokenizer.bos_token_id
                    )
                    prompt = cut(prompt)
                if isinstance(prompt, RowError) or len(prompt) != row["prompt_tokens"]:
                    changed += 1
                    continue
                ids = np.array(prompt + row["token_ids"], np.int32)
                capped = row["finish_reason"] == "length"
                transcripts.append(
                    Transcript(row["row_index"], row["sample_index"], ids, len(prompt), capped)
                )
                tokens += len(ids)
            if tokens >= most_tokens:
                break
        if changed:
            log.warning(
                "%s rows are left out: their columns no longer give the prompt that the job read",
                f"{changed:,}",
            )
        return transcripts

    def _batches(self) -> Iterator[pa.RecordBatch]:
        parts = self._folder.parts()
        random.Random(0).shuffle(parts)
        for path in parts:
            with open_part(path) as part:
                yield from part.iter_batches(_BATCH_ROWS)

    def _encoded(self, batch: pa.RecordBatch) -> list[list[int] | RowError]:
        # By position: a column whose name clashed with a result's was renamed.
        inputs = pa.record_batch(batch.columns[: len(self._inputs)], names=self._inputs.names)
        return self._encoder.encode(self._prompts.of(inputs))

    def _results(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        stored_ids = ["token_ids"] * ("token_ids" in batch.schema.names[len(self._inputs) :])
        rows: list[dict[str, Any]] = batch.select(
            [*_RESULTS, "completion_tokens", *stored_ids]
        ).to_pylist()
        if lacking := [row for row in rows if row.get("token_ids") is None]:
            texts = [row["completion"] or "" for row in lacking]
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for row, ids in zip(lacking, encoded, strict=True):
                # The text lacks the token that ended it. A last token counts only as a position.
                ended = row["finish_reason"] == "stop" and len(ids) < row["completion_tokens"]
                row["token_ids"] = ids + [self._tokenizer.eos_token_id or 0] * ended
        return rows
