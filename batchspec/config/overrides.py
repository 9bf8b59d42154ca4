"""Reads `key=value` arguments in Hydra's grammar, and explains its quoting traps."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from batchspec.config.keys import (
    GROUPS,
    MAPPINGS,
    PATHS,
    REGEXES,
    SCHEMA,
    STRINGS,
    TEXT_LISTS,
    VERBATIM,
    group_options,
    key_hint,
    known_keys,
)
from batchspec.core.errors import BatchspecError

log = logging.getLogger(__name__)

_ARGUMENT = re.compile(r"\+{0,2}([\w.]+)=(.*)", re.DOTALL)
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_ITEM = rf"""\s*({_QUOTED}|[^\s,\[\]"'](?:[^,\[\]]*[^\s,\[\]])?)\s*"""


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for argument in arguments:
        if not (match := _ARGUMENT.fullmatch(argument)):
            raise BatchspecError(f"expected key=value, not {argument!r}. {_form_hint(argument)}")
        key, text = match.groups()
        overrides[key] = _job(text, overrides.get(key)) if key == "job" else _value(key, text)
    return overrides


def _form_hint(argument: str) -> str:
    if argument in group_options("job") or argument.endswith((".yaml", ".yml")):
        return f"Write job={argument}."
    if not argument.startswith("--"):
        return "A value with spaces needs quotes; see --help."
    key = argument.removeprefix("--").partition("=")[0].replace("-", "_")
    return f"Write {key}=VALUE." if key in ("job", *GROUPS, *known_keys()) else key_hint(key)


def _job(text: str, earlier: str | None) -> str:
    """Reads `job=` without Hydra's grammar, which rejects a path with a comma or an accent."""
    job = text.strip("'\"")
    if earlier not in (None, "generate", job):  # job=generate has no settings to lose.
        raise BatchspecError(
            f"job={job} would replace job={earlier}. To run another command on a job file, write "
            "it as in job=my_job.yaml command=preview"
        )
    return job


def _value(key: str, text: str) -> Any:
    """Parses one value, bypassing Hydra where it would drop backslashes or reject JSON."""
    if text == "null":
        return None
    if key in {*REGEXES, SCHEMA} or key.startswith("sampling.columns."):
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
    # bash does not expand ~ after a dotted key, and Hydra's grammar rejects it.
    if key in PATHS and text.startswith("~"):
        return text
    hint = f"""Quote it for Hydra as well as for the shell: '{key}="..."', or use a job file."""
    if text.startswith('"') and text.count('"') > 2:
        hint = r"Inside the quotes, write \" for a quote, or use a job file."
    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException:
        raise BatchspecError(f"Hydra cannot parse the value of {key}, {text!r}. {hint}") from None
    value = override.value()
    if override.is_sweep_override() or (key in STRINGS and isinstance(value, dict)):
        raise BatchspecError(f"Hydra reads the value of {key}, {text!r}, as several. {hint}")
    if key in STRINGS and isinstance(value, bool | int | float):
        return text  # Hydra would turn the text 007 into 7.
    if key == "sampling.stop" and re.search(r"\\[nrt]", text):
        raise BatchspecError(
            r"On the command line \n stays two characters, so this sampling.stop would not match a "
            r"""newline. In bash, pass $'sampling.stop=["\n"]'. """
            "For a real backslash, use a job file."
        )
    if key in VERBATIM and r"\n" in text:
        log.warning(r"\n in %s stays two characters; for a newline, use a job file", key)
    return value
