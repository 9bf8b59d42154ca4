"""Reads `key=value` arguments in Hydra's grammar, and explains its quoting traps."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from batchspec.config.keys import MAPPINGS, PATHS, SCHEMA, STRINGS, TEXT_LISTS, VERBATIM
from batchspec.errors import BatchspecError

log = logging.getLogger(__name__)

_ARGUMENT = re.compile(r"\+{0,2}([\w.]+)=(.*)", re.DOTALL)
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_ITEM = rf"""\s*({_QUOTED}|[^\s,\[\]"'](?:[^,\[\]]*[^\s,\[\]])?)\s*"""


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    overrides = {}
    for argument in arguments:
        if not (match := _ARGUMENT.fullmatch(argument)):
            raise BatchspecError(f"expected key=value, not {argument!r}; see --help")
        key, text = match.groups()
        # A job is often a path, which the grammar would reject for a comma or an accent.
        overrides[key] = text.strip("'\"") if key == "job" else _value(key, text)
    return overrides


def _value(key: str, text: str) -> Any:
    """Hydra's grammar would drop a pattern's backslashes, read 007 as 7, and reject JSON."""
    if text == "null":
        return None
    if key in ("sampling.regex", SCHEMA) or key.startswith("sampling.columns."):
        return _text(key, text)
    if key in TEXT_LISTS and re.fullmatch(rf"\[{_ITEM}(,{_ITEM})*\]", text, re.DOTALL):
        if r"\n" in text:
            log.warning(r"\n in %s stays two characters; for a newline, use a job file", key)
        return [_text(key, item) for item in re.findall(_ITEM, text, re.DOTALL)]
    if key in MAPPINGS:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return _parsed(key, text)


def _text(key: str, text: str) -> Any:
    return _parsed(key, text) if re.fullmatch(_QUOTED, text, re.DOTALL) else text


def _parsed(key: str, text: str) -> Any:
    if key in PATHS and text.startswith("~"):  # neither bash nor Hydra takes it after a dotted key
        return text
    hint = f"""Quote it for Hydra as well as for the shell: '{key}="..."', or use a job file."""
    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException:
        raise BatchspecError(f"Hydra cannot parse the value of {key}, {text!r}. {hint}") from None
    value = override.value()
    if override.is_sweep_override() or (key in STRINGS and isinstance(value, dict)):
        raise BatchspecError(f"Hydra reads the value of {key}, {text!r}, as several. {hint}")
    if key in STRINGS and isinstance(value, bool | int | float):
        return text  # 007 stays 007
    if key == "sampling.stop" and re.search(r"\\[nrt]", text):
        raise BatchspecError(
            r"On the command line \n stays two characters, so this sampling.stop would not match a "
            r"""newline. In bash, pass $'sampling.stop=["\n"]'. """
            "For a real backslash, use a job file."
        )
    if key in VERBATIM and r"\n" in text:
        log.warning(r"\n in %s stays two characters; for a newline, use a job file", key)
    return value
