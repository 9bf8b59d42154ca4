"""Reads a job's finished rows back as the token ids that its model saw and wrote."""

import logging
import random
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchspec.core.options import MAX_ROWS, LogprobsConfig
from batchspec.core.transcript import Transcript
from batchspec.inputs.columns import stored_type, unstored
from batchspec.output.folder import OutputFolder, open_part, part_batches, read_footer
from batchspec.output.manifest import Manifest
from batchspec.output.stores.location import Location
from batchspec.text.openai_requests import OpenAIRequestParser
from batchspec.text.parsers.response import reasoning_parser
from batchspec.text.row_requests import ColumnRequestParser, RequestParser
from batchspec.text.truncate import Truncation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_BATCH_ROWS, _OPEN_PARTS = 256, 32
_RESULTS = {"row_index", "sample_index", "completion", "finish_reason", "token_ids"}
_RESULTS |= {"prompt_tokens", "completion_tokens", "truncated_tokens", "reasoning"}


class TranscriptReader:
    """Prompts are not stored, so they are rendered again from the rows' input columns."""

    def __init__(
        self, folder: OutputFolder, manifest: Manifest, tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        self._folder, self._manifest, self._tokenizer = folder, manifest, tokenizer
        options = manifest.prompt
        self._inputs = manifest.input.schema
        self._truncate = options.truncate
        self._parser: RequestParser = (
            OpenAIRequestParser(
                manifest.model, manifest.sampling, LogprobsConfig(), options.version
            )
            if manifest.pinned["input.format"] == "openai"
            else ColumnRequestParser(options, manifest.sampling, {}, self._inputs)
        )
        tags = manifest.pinned["output.reasoning_tags"]
        self._reasoning = reasoning_parser(tags, tokenizer) if tags else None
        self._encoder = options.encoder(tokenizer, manifest.created, context=None)

    def read(self, most_tokens: int, limit: int | None) -> list[Transcript]:
        """Read rows from many parts until they hold `most_tokens` tokens.

        Rows that failed, and rows whose index is `limit` or more, are skipped.
        """
        transcripts: list[Transcript] = []
        tokens = lost = 0
        for batch in self._batches(MAX_ROWS if limit is None else limit):
            rows = self._results(batch)
            prompts = self._prompts_of(batch, rows)
            self._fill_tokens(rows, prompts)
            for row, prompt in zip(rows, prompts, strict=True):
                if prompt is None:
                    lost += 1
                    continue
                ids = np.array(prompt + row["token_ids"], np.int32)
                capped = row["finish_reason"] == "length"
                transcripts.append(
                    Transcript(row["row_index"], row["sample_index"], ids, len(prompt), capped)
                )
                tokens += len(ids)
            if tokens >= most_tokens:
                break
        if lost:
            log.warning("%s rows are left out: their prompts cannot be rebuilt", f"{lost:,}")
        # The order in which rows finished must not decide the order in which they are trained on.
        return sorted(transcripts, key=lambda t: (t.row_index, t.sample_index))

    def prompts(self, batch: pa.RecordBatch) -> list[str | None]:
        """The text that the model read for each row, or None if it cannot be rebuilt."""
        return [
            None
            if ids is None
            else str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            for ids in self._prompts_of(batch, self._results(batch))
        ]

    def _batches(self, limit: int) -> Iterator[pa.RecordBatch]:
        """Yields a batch from each part in turn, since one part's rows may all be similar."""
        parts = self._folder.parts()
        random.Random(0).shuffle(parts)
        for start in range(0, len(parts), _OPEN_PARTS):
            readers = [
                _good_rows(p, self._manifest, limit) for p in parts[start : start + _OPEN_PARTS]
            ]
            yield from filter(None, chain.from_iterable(zip_longest(*readers)))

    def _prompts_of(
        self, batch: pa.RecordBatch, rows: list[dict[str, Any]]
    ) -> list[list[int] | None]:
        """Each row's prompt, or None if its columns do not give one of the recorded length.

        A JSON column is tried both decoded and as it is stored.
        """
        # Columns are taken by position, because one whose name clashed with a result's was renamed.
        candidates = [batch.columns[: len(self._inputs)]]
        if any(dtype != stored_type(dtype) for dtype in self._inputs.types):
            candidates.insert(0, list(map(unstored, candidates[0], self._inputs.types)))
        prompts: list[list[int] | None] = [None] * len(rows)
        bos = self._tokenizer.bos_token_id
        for columns in candidates:
            inputs = pa.record_batch(columns, names=self._inputs.names)
            indices = [[row[name] for row in rows] for name in ("row_index", "sample_index")]
            requests = [r.for_encoder(self._encoder) for r in self._parser.parse(inputs, *indices)]
            for i, request in enumerate(requests):
                kept, cut = rows[i]["prompt_tokens"], rows[i].get("truncated_tokens") or 0
                truncation = Truncation(self._truncate or "left", kept, bos) if cut else None
                ((prompt, removed),) = self._encoder.encode_truncated([request.prompt], truncation)
                if isinstance(prompt, list) and (len(prompt), removed) == (kept, cut):
                    prompts[i] = prompts[i] or prompt
        return prompts

    def _results(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        names = [name for name in batch.schema.names[len(self._inputs) :] if name in _RESULTS]
        return list(batch.select(names).to_pylist())

    def _fill_tokens(self, rows: list[dict[str, Any]], prompts: list[list[int] | None]) -> None:
        for row, prompt in zip(rows, prompts, strict=True):
            if self._reasoning and prompt and row["reasoning"] is not None:
                start, capped = self._reasoning.start(prompt), row["finish_reason"] == "length"
                row["completion"] = self._reasoning.join(
                    row["reasoning"], row["completion"], start, capped
                )
        if lacking := [row for row in rows if row.get("token_ids") is None]:
            texts = [row["completion"] or "" for row in lacking]
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for row, ids in zip(lacking, encoded, strict=True):
                # The text lacks the stop token. Training uses only the position of a last token, so
                # any id can stand in for it.
                ended = row["finish_reason"] == "stop" and len(ids) < row["completion_tokens"]
                row["token_ids"] = ids + [self._tokenizer.eos_token_id or 0] * ended


def _good_rows(path: Location, manifest: Manifest, limit: int) -> Iterator[pa.RecordBatch]:
    with open_part(path, manifest) as part:
        least, _ = read_footer(part).get("row_index", (0, 0))
        for batch in part_batches(part, _BATCH_ROWS) if least < limit else ():
            wanted = (pc.field("row_index") < limit) & (pc.field("finish_reason") != "error")
            yield from pa.table(batch).filter(wanted).to_batches()
