"""From the body of an OpenAI batch line to its prompt and settings."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from batchspec.core.errors import BatchspecError, RowError, bad_settings
from batchspec.core.options import MAX_TOP_LOGPROBS, LogprobsConfig
from batchspec.core.sampling import STRUCTURES, Sampling
from batchspec.core.schema import FLAG, whole
from batchspec.text.chat.arguments import template_arguments
from batchspec.text.chat.tools import Tool, standard_tools
from batchspec.text.encode import Chat, Raw
from batchspec.text.row_requests import RowRequest
from batchspec.text.row_settings import SETTINGS, SamplingOverrides

log = logging.getLogger(__name__)

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"
# Each helper pops the keys that it honours from the body, so that the rest can be refused.
Body = dict[str, Any]

_SAME_NAME = [name for name in SETTINGS if name not in STRUCTURES]
_STRUCTURE_KEYS = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_ANY_OBJECT = {"type": "object"}
# These keys serve a server's accounts, queues and caches. They never change a response.
_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "request_id", "priority", "cache_salt"),
)
# These keys are not supported, but are accepted with the values that make them do nothing.
_NO_OP_VALUES: dict[str, list[object]] = {
    "stream": [False],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],  # `_tools` refuses false where it would matter.
    "modalities": [["text"]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "add_special_tokens": [False],
    "include_stop_str_in_output": [False],
    "structured_outputs.json_object": [False],
    "structured_outputs.disable_fallback": [False, True],
    "structured_outputs.disable_any_whitespace": [False],
    "structured_outputs.disable_additional_properties": [False],
}


class OpenAIRequestParser:
    per_sample = False

    def __init__(
        self, model: str, sampling: Sampling, logprobs_config: LogprobsConfig, version: int = 2
    ) -> None:
        """The job's settings apply wherever a line omits a key or sets it to null."""
        self._model, self._samples, self._logprobs_config = model, sampling.n, logprobs_config
        self._overrides = SamplingOverrides(sampling)
        self._plain = replace(sampling, json_schema=None, regex=None, choices=None)
        self._plain_overrides = SamplingOverrides(self._plain)
        self._version = version  # See `PromptOptions.version`.
        self._warned = False

    def parse(
        self, batch: pa.RecordBatch, row_indices: Sequence[int] = (), samples: Sequence[int] = ()
    ) -> list[RowRequest]:
        requests = []
        for line in batch.to_pylist():
            try:
                requests.append(self._parse_line(line["method"], line["url"], line["body"]))
            except BatchspecError as error:
                requests.append(RowRequest(bad_settings(error)))
            except RowError as error:
                requests.append(RowRequest(error.with_traceback(None)))
        return requests

    def _parse_line(self, method: str | None, url: str | None, text: str | None) -> RowRequest:
        if method != "POST" or url not in (CHAT_URL, TEXT_URL):
            raise RowError(
                f"bad_row: {method} {url} is not supported, only POST {CHAT_URL} and {TEXT_URL}"
            )
        body = body_of(text)
        self._note_model(body.pop("model", self._model))
        whole(1, 2**31 - 1).check("n", n := body.pop("n", self._samples))
        if n > self._samples:
            raise BatchspecError(f"n is {n}, so the job needs sampling.n={n} or more")
        prompt = _chat(body, self._version) if url == CHAT_URL else _raw(body)
        logprobs_config = (
            self._chat_logprobs(body) if url == CHAT_URL else self._text_logprobs(body)
        )
        has_format = "response_format" in body
        structure = _structure(body)
        settings = _settings(body) | structure
        if structure and isinstance(prompt, Chat) and prompt.tools:
            raise BatchspecError("a response format applies to every answer, so it rules out tools")
        for name, value in body.items():
            if name not in _BOOKKEEPING and value not in _NO_OP_VALUES.get(name, ()):
                raise BatchspecError(f"{name}={json.dumps(value)[:80]} is not supported for {url}")
        if has_format:  # Even the `text` format replaces the job's structured output.
            return RowRequest(
                prompt, self._plain_overrides.of(settings) or self._plain, logprobs_config
            )
        return RowRequest(prompt, self._overrides.of(settings), logprobs_config)

    def _note_model(self, model: object) -> None:
        if not self._warned and PurePath(str(model)).name != PurePath(self._model).name:
            self._warned = True
            log.warning("a line names the model %.80r, but every line runs %s", model, self._model)

    def _chat_logprobs(self, body: Body) -> LogprobsConfig | None:
        if not body.keys() & {"logprobs", "top_logprobs"}:
            return None
        FLAG.check("logprobs", wanted := body.pop("logprobs", self._logprobs_config.logprobs))
        top = body.pop("top_logprobs", self._logprobs_config.top_logprobs if wanted else 0)
        whole(0, MAX_TOP_LOGPROBS).check("top_logprobs", top)
        if top and not wanted:
            raise BatchspecError("top_logprobs needs logprobs to be true")
        return replace(self._logprobs_config, logprobs=wanted, top_logprobs=top)

    def _text_logprobs(self, body: Body) -> LogprobsConfig | None:
        if (top := body.pop("logprobs", None)) is None:
            return None
        whole(0, MAX_TOP_LOGPROBS).check("logprobs", top)
        return replace(self._logprobs_config, logprobs=True, top_logprobs=top)


def body_of(text: str | None) -> Body:
    """Parse a body and drop its nulls.

    A malformed body gives an empty one, since the input reader has already recorded the error.
    """
    try:
        return _present("body", json.loads(text or ""))
    except (ValueError, RecursionError):
        return {}


def _present(name: str, given: object) -> Body:
    if not isinstance(given, dict):
        raise BatchspecError(f"{name} must be an object, not {given!r}")
    return {key: value for key, value in given.items() if value is not None}


def _flag(body: Body, name: str) -> bool | None:
    if name not in body:
        return None
    FLAG.check(name, body[name])
    return bool(body.pop(name))


def _chat(body: Body, version: int) -> Chat:
    messages = body.pop("messages", None)
    if not isinstance(messages, list) or not messages:
        raise RowError("bad_messages: the body has no list of messages")
    arguments = template_arguments(body.pop("chat_template_kwargs", None), "chat_template_kwargs")
    if "reasoning_effort" in body:
        arguments["reasoning_effort"] = body.pop("reasoning_effort")
    continues, opens = _flag(body, "continue_final_message"), _flag(body, "add_generation_prompt")
    if continues and opens:
        raise BatchspecError("continue_final_message and add_generation_prompt are both true")
    return Chat(
        # Version 1 renamed this role even for a template that knows it.
        [_without_developer(message) for message in messages] if version == 1 else messages,
        arguments,
        False if opens else continues,
        opens is not False,
        _tools(body) if version > 1 else None,
    )


def _tools(body: Body) -> list[Tool]:
    """The tools that the model is offered. Nothing forces it to call one, or to follow a schema."""
    tools = standard_tools(body.pop("tools", None))
    if body.get("tool_choice") == "none":
        return []
    if tools and body.get("parallel_tool_calls") is False:
        raise BatchspecError("parallel_tool_calls=false is not supported")
    if any(tool["function"].get("strict") for tool in tools):
        raise BatchspecError("a tool's strict=true is not supported: arguments are not constrained")
    return tools


def _without_developer(message: object) -> object:
    if isinstance(message, dict) and message.get("role") == "developer":
        return message | {"role": "system"}
    return message


def _raw(body: Body) -> Raw:
    prompt = body.pop("prompt", None)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise RowError(f"bad_prompt: the line has {len(prompt)} prompts; give each its own")
        (prompt,) = prompt
    return Raw(prompt, _flag(body, "add_special_tokens") is not False)


def _settings(body: Body) -> Body:
    settings = {name: body.pop(name) for name in _SAME_NAME if name in body}
    newer = body.pop("max_completion_tokens", None)
    if newer is not None and settings.setdefault("max_tokens", newer) != newer:
        raise BatchspecError("max_tokens and max_completion_tokens differ")
    return settings


def _structure(body: Body) -> Body:
    inner = _present("structured_outputs", body.pop("structured_outputs", {}))
    body |= {f"structured_outputs.{name}": value for name, value in inner.items()}
    found = {
        prefix + name: {setting: body.pop(prefix + name)}
        for prefix in ("guided_", "structured_outputs.")
        for name, setting in _STRUCTURE_KEYS.items()
        if prefix + name in body
    }
    if body.get(name := "structured_outputs.json_object") is True:
        found[name] = {"json_schema": _ANY_OBJECT}
        del body[name]
    if "response_format" in body and (schema := _schema(body.pop("response_format"))) is not None:
        found["response_format"] = {"json_schema": schema}
    if len(found) > 1:
        raise BatchspecError(f"set only one of {' and '.join(found)}")
    return next(iter(found.values()), {})


def _schema(response_format: object) -> object:
    """The JSON schema of a `response_format`. `strict` is not read: schemas are always enforced."""
    given = _present("response_format", response_format)
    kind = given.pop("type", None)
    if kind in ("text", "json_object") and not given:
        return None if kind == "text" else _ANY_OBJECT
    if kind == "json_schema" and given.keys() == {"json_schema"}:
        described = _present("response_format.json_schema", given["json_schema"])
        if "schema" in described:
            return described["schema"]
    raise BatchspecError(
        "response_format must have the type text, json_object, or json_schema with a "
        f"json_schema.schema, not {json.dumps(response_format)}"
    )
