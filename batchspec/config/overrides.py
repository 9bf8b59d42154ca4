"""Reads `key=value` arguments in Hydra's grammar, and explains its quoting traps."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from batchspec.config.keys import PATHS, STRINGS, VERBATIM
from batchspec.errors import BatchspecError

log = logging.getLogger(__name__)

_ARGUMENT = re.compile(r"\+{0,2}([\w.]+)=(.*)", re.DOTALL)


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
