"""Brings the usual shapes of tool definitions to the one that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from batchspec.core.errors import BatchspecError
from batchspec.text.chat.messages import plain

Tool = dict[str, Any]


def standard_tools(given: object, key: str = "tools") -> list[Tool]:
    """Returns copies of the tools, each as `{"type": "function", "function": {"name": ...}}`.

    The list, and each tool in it, may be JSON text. A tool may also be the bare function's schema,
    or a Python function with type hints and a docstring.
    """
    tools = [] if given is None else _parsed(plain(given), key)
    if not isinstance(tools, list):
        raise BatchspecError(f"{key} must be a list of tools, not {tools!r:.80}")
    return [_tool(_parsed(tool, f"{key}[{i}]"), f"{key}[{i}]") for i, tool in enumerate(tools)]


def _parsed(value: Any, key: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise BatchspecError(f"{key} is not JSON: {error}") from None


def _tool(tool: Any, key: str) -> Tool:
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # transformers has its own errors for hints and docstrings.
            raise BatchspecError(f"{key} cannot be described: {error}") from None
    if not isinstance(tool, Mapping):
        raise BatchspecError(f"{key} must be an object that describes a function, not {tool!r:.80}")
    if (kind := tool.get("type", "function")) != "function":
        raise BatchspecError(f"{key} has the type {kind!r:.80}, and only function is supported")
    if "function" not in tool:
        tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    function = tool["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BatchspecError(f"{key} has no name")
    if "parameters" in function:  # Tables often store this schema as text, since its keys vary.
        function["parameters"] = _parsed(function["parameters"], f"{key}.parameters") or {}
    return {"type": "function", **tool}
