"""Checks the keyword arguments that a user gives to a model's chat template."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2 import Environment, TemplateError, meta

from batchspec.core.errors import BatchspecError

# These are the parameters of `apply_chat_template`, and the names that it or the encoder passes to
# the template.
_RESERVED = frozenset(
    {
        *("self", "conversation", "conversations", "messages", "tools", "documents"),
        *("chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict"),
        *("return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
        *("raise_exception", "strftime_now", "fixed_clock"),
    }
)
# transformers adds this tag to Jinja, which cannot parse it alone.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def template_arguments(given: object, key: str) -> dict[str, Any]:
    """Validate chat template arguments, as far as is possible without the template."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise BatchspecError(f"{key} must map names to values, not {given!r}")
    if taken := _RESERVED & given.keys():
        raise BatchspecError(
            f"{key} cannot set {min(taken)}, which belongs to apply_chat_template itself"
        )
    return dict(given)


def check_recordable(arguments: Mapping[str, Any], key: str) -> None:
    try:
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BatchspecError(f"{key} must hold only what JSON can: {error}") from None


def refuse_unread(arguments: Mapping[str, Any], template: str, key: str) -> None:
    names = _names(template)
    if unread := arguments.keys() - names:
        read = sorted(name for name in names - _RESERVED if not name.endswith("_token"))
        raise BatchspecError(
            f"{key} sets {min(unread)}, which the model's chat template never reads; it takes "
            f"{', '.join(read) or 'no arguments'}"
        )


def reads(template: str, name: str) -> bool:
    return name in _names(template)


@lru_cache(8)
def _names(template: str) -> frozenset[str]:
    jinja = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        parsed = jinja.parse(_GENERATION_TAG.sub("", template))
        return frozenset(meta.find_undeclared_variables(parsed))
    except TemplateError as error:
        raise BatchspecError(f"the chat template is broken: {error}") from None
