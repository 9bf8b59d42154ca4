"""From a job's output rows to the lines of an OpenAI batch's output file."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa

from batchspec.core.digests import digest
from batchspec.core.errors import error_code
from batchspec.inputs.cells import column_values
from batchspec.output.manifest import Manifest
from batchspec.text.openai_requests import TEXT_URL, body_of

Json = dict[str, Any]
_TokenLogprob = tuple[bytes, float]  # a token and its log-probability
_COPIED = ("row_index", "sample_index", "prompt_tokens", "completion_tokens", "error")
_RESULTS = (*_COPIED, "completion", "reasoning", "tool_calls", "finish_reason")
_LOGPROB_COLUMNS = ("token_ids", "logprobs", "top_token_ids", "top_logprobs")
_BATCH_ROWS = 32
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class OpenAIResults:
    """Converts samples one by one, and then joins a row's samples into its line."""

    def __init__(self, manifest: Manifest, token_bytes: Callable[[], Mapping[int, bytes]]) -> None:
        """`token_bytes` is called only if a row has log-probabilities."""
        self._manifest, self._token_bytes = manifest, cache(token_bytes)
        self._job = digest(manifest.job_id)[:12]

    def lines(self, tables: Iterable[pa.Table]) -> Iterator[Json]:
        """`tables` are in order. A row of an unfinished job that lacks a sample has no line."""
        batches = (batch for table in tables for batch in table.to_batches(_BATCH_ROWS))
        converted = (sample for batch in batches for sample in self._samples(batch))
        for _, group in groupby(converted, itemgetter("row_index")):
            if len(samples := list(group)) == self._manifest.samples:
                yield self._line(samples)

    def _samples(self, batch: pa.RecordBatch) -> Iterator[Json]:
        # The input's columns come first, under any names.
        inputs = len(self._manifest.input.schema)
        names = [name for name in batch.schema.names[inputs:] if name in _RESULTS]
        if {"token_ids", "logprobs"} <= set(batch.schema.names[inputs:]):
            names += [name for name in batch.schema.names[inputs:] if name in _LOGPROB_COLUMNS]
        rows = batch.select(names).to_pylist()
        for row, request in zip(rows, self._requests(batch), strict=True):
            choice = None if row["error"] else self._choice(row, request["chat"])
            yield request | {name: row[name] for name in _COPIED} | {"choice": choice}

    def _line(self, samples: Sequence[Json]) -> Json:
        first = samples[0]
        name = f"{self._job}_{first['row_index']}"
        samples = samples[: first["n"]]
        failure = next((sample["error"] for sample in samples if sample["error"]), None)
        if failure is None:
            error, body = None, self._body(name, samples)
        else:
            error = {"code": error_code(failure), "message": failure}
            body = {"error": error | {"type": "invalid_request_error", "param": None}}
        response = {"status_code": 400 if error else 200, "request_id": f"req_{name}", "body": body}
        return {
            "id": f"batch_req_{name}",
            "custom_id": first["custom_id"],
            "response": response,
            "error": error,
        }

    def _requests(self, batch: pa.RecordBatch) -> Iterator[Json]:
        """Yields each row's `custom_id`, whether it is a chat, and its own `n` if it set one."""
        pinned = self._manifest.pinned
        if pinned["input.format"] == "openai":
            for line in batch.select(["custom_id", "url", "body"]).to_pylist():
                n = body_of(line["body"]).get("n")
                n = n if isinstance(n, int) and n > 0 else None
                yield {"custom_id": line["custom_id"], "chat": line["url"] != TEXT_URL, "n": n}
            return
        named = "custom_id" in self._manifest.input.schema.names
        own = column_values(batch["custom_id"]) if named else [None] * len(batch)
        for index, name in zip(batch["row_index"].to_pylist(), own, strict=True):
            name = f"row-{index}" if name is None else str(name)
            yield {"custom_id": name, "chat": pinned["prompt.chat"] is not False, "n": None}

    def _body(self, name: str, samples: Sequence[Json]) -> Json:
        chat, read = samples[0]["chat"], samples[0]["prompt_tokens"]
        written = sum(sample["completion_tokens"] for sample in samples)
        return {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{name}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(self._manifest.created.timestamp()),
            "model": self._manifest.model,
            "choices": [sample["choice"] for sample in samples],
            "usage": {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            },
        }

    def _choice(self, row: Json, chat: bool) -> Json:
        reasoning = {"reasoning": row["reasoning"]} if "reasoning" in row else {}
        if chat:
            text = {"message": {"role": "assistant", "content": row["completion"], **reasoning}}
        else:
            text = {"text": row["completion"], **reasoning}
        logprobs = None
        if row.get("logprobs") is not None and row["token_ids"] is not None:
            chosen = self._token_logprobs(row["token_ids"], row["logprobs"])
            alternatives = map(
                self._token_logprobs, row.get("top_token_ids") or (), row.get("top_logprobs") or ()
            )
            tops = list(alternatives) or [[] for _ in chosen]
            logprobs = (_chat_logprobs if chat else _text_logprobs)(chosen, tops)
        index, reason = row["sample_index"], row["finish_reason"]
        if chat and row.get("tool_calls"):
            text["message"] |= {"content": row["completion"] or None}
            text["message"] |= {"tool_calls": row["tool_calls"]}
            reason = "tool_calls" if reason == "stop" else reason
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def _token_logprobs(self, tokens: list[int], logprobs: list[float]) -> list[_TokenLogprob]:
        known = self._token_bytes()  # A model's padded vocabulary has ids that are not here.
        pairs = zip(tokens, logprobs, strict=True)
        return [(known.get(token, b""), max(_LEAST_LOGPROB, logprob)) for token, logprob in pairs]


def _chat_logprobs(chosen: list[_TokenLogprob], tops: list[list[_TokenLogprob]]) -> Json:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

    content = [
        entry(*own) | {"top_logprobs": [entry(*alternative) for alternative in top]}
        for own, top in zip(chosen, tops, strict=True)
    ]
    return {"content": content}


def _text_logprobs(chosen: list[_TokenLogprob], tops: list[list[_TokenLogprob]]) -> Json:
    def name(token: bytes) -> str:
        """A token's text. It is a key, so distinct partial characters must get distinct names."""
        try:
            return token.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)

    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    ends = accumulate((len(decoder.decode(token)) for token, _ in chosen), initial=0)
    return {
        "tokens": [name(token) for token, _ in chosen],
        "token_logprobs": [logprob for _, logprob in chosen],
        "top_logprobs": [
            {name(token): logprob for token, logprob in [*top, own]}
            for own, top in zip(chosen, tops, strict=True)
        ],
        "text_offset": list(ends)[:-1],
    }
