"""Reads `key=value` arguments in Hydra's grammar, and explains its quoting traps."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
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
    check_option,
    default_options,
    group_options,
    key_hint,
    known_keys,
)
from batchspec.core.errors import BatchspecError

log = logging.getLogger(__name__)

_ARGUMENT = re.compile(r"(\+{0,2}|~)(\w[\w./@-]*)(?:=(.*))?", re.DOTALL)
QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_ITEM = rf"""\s*({QUOTED}|[^\s,\[\]"'](?:[^,\[\]]*[^\s,\[\]])?)\s*"""


ANY = object()  # `~key` without a value deletes whatever the key holds.


@dataclass
class Overrides:
    choices: dict[str, str] = field(default_factory=dict)  # Hydra's override of each named group
    values: dict[str, Any] = field(default_factory=dict)
    added: set[str] = field(default_factory=set)  # These keys were written with a plus.
    deleted: dict[str, Any] = field(default_factory=dict)  # Each key must hold its value, or ANY.


def chosen_job(arguments: Sequence[str]) -> str:
    job = None
    for argument in arguments:
        if match := re.fullmatch(r"\+{0,2}job=(.*)", argument, re.DOTALL):
            job = _job(match[1], job)
    return "generate" if job is None else job


def parse_overrides(arguments: Sequence[str], options: Callable[[str], list[str]]) -> Overrides:
    """Reads every argument but `job=`. `options` gives a config group's options, if it is one."""
    overrides = Overrides()
    for argument in arguments:
        match = _ARGUMENT.fullmatch(argument)
        if not match or (match[3] is None and match[1] != "~"):
            raise BatchspecError(f"expected key=value, not {argument!r}. {_form_hint(argument)}")
        sign, key, text = match.groups()
        if key in GROUPS:  # These are always in the defaults list, and always have an option.
            option = default_options()[key] if sign == "~" else _value(key, text)
            overrides.choices[key] = f"{key}='{check_option(key, option, options(key))}'"
        elif key == "job":
            if sign == "~":
                raise BatchspecError("~job removes nothing: leave job= out")
        elif "." not in (group := key.partition("@")[0]) and key != "command" and options(group):
            if text is not None:
                _parsed(key, text)
            overrides.choices[key] = argument.replace("++", "+", 1) if sign == "++" else argument
        elif sign == "~":
            overrides.values = {k: v for k, v in overrides.values.items() if not is_under(k, key)}
            overrides.deleted[key] = ANY if text is None else _value(key, text)
        else:
            overrides.values[key] = _value(key, text)
            overrides.added |= {key} if sign else set()
    return overrides


def is_under(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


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
    return _parsed(key, text) if re.fullmatch(QUOTED, text, re.DOTALL) else text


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
    if override.is_sweep_override() and key in TEXT_LISTS:
        hint = f"For a list, write '{key}=[{text}]'."
    if override.is_sweep_override() or (key in STRINGS and isinstance(value, dict)):
        raise BatchspecError(
            f"Hydra reads the value of {key}, {text!r}, as several. {hint} A sweep needs "
            f"--multirun{', and quotes around each text' * (key in VERBATIM)}."
        )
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
