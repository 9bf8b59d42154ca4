"""Merges the defaults, the config groups, the job file and the command line. Later ones win.

Hydra's compose API is used rather than `@hydra.main`, which makes run folders named after the
clock, cannot take a path as a job, and fails on Python 3.14.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchspec.config.job_file import read_job
from batchspec.config.keys import (
    GROUPS,
    PATHS,
    SCHEMA,
    STRINGS,
    VERBATIM,
    check_key,
    check_option,
    is_exact,
    split_entry,
)
from batchspec.config.overrides import parse_overrides
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import is_unicode


def compose_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the complete tree of settings as plain values, with interpolations resolved."""
    overrides = parse_overrides(arguments)
    given = read_job(overrides.pop("job", "generate"))
    for group in GROUPS:
        if group in overrides:
            given = {key: value for key, value in given.items() if not key.startswith(f"{group}.")}
            given[f"{group}.kind"] = overrides.pop(group)
    for key in overrides:
        check_key(key, "the command line")
    given = _with_entries(_with_entries({}, given), overrides)
    exact = {key: value for key, value in given.items() if is_exact(key, value)}

    chosen = {g: check_option(g, given.pop(f"{g}.kind")) for g in GROUPS if f"{g}.kind" in given}
    with initialize_config_module("batchspec_conf", version_base="1.3"):
        config = compose("config", [f"{group}={option}" for group, option in chosen.items()])
    for group, _, name in (key.partition(".") for key in given):
        if group in GROUPS and name not in config[group]:
            raise BatchspecError(f"{group}.{name} does not apply to {group}={config[group].kind}")
    # The keys were checked above, and a mapping such as launcher.options may hold any entries.
    OmegaConf.set_struct(config, False)
    try:
        for key in given.keys() - VERBATIM - exact.keys():
            OmegaConf.update(config, key, _parse_exponent(key, given[key]), merge=False)
        tree = cast(
            dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        )
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise BatchspecError(rf"{error.full_key}: {cause}. For a literal ${{, write \${{") from None

    for key in STRINGS:
        block, name = key.split(".")
        if key in VERBATIM and key in given:
            tree[block][name] = _unescape(given[key])
        _check_text(key, tree[block].get(name))
        if key in PATHS and tree[block][name]:
            if "\0" in tree[block][name]:
                raise BatchspecError(f"{key} holds a NUL character, which no path can")
            tree[block][name] = os.path.expanduser(tree[block][name])
    for key, value in exact.items():
        block, name = key.split(".")
        tree[block][name] = value
    if isinstance(biases := tree["sampling"]["logit_bias"], dict):
        tree["sampling"]["logit_bias"] = {
            token: _parse_exponent("sampling.logit_bias", bias) for token, bias in biases.items()
        }
    if SCHEMA not in exact and isinstance(path := tree["sampling"]["json_schema"], str):
        tree["sampling"]["json_schema"] = os.path.expanduser(path)
    return tree


def _with_entries(settings: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    """Applies `layer`. A whole mapping replaces the earlier one, and a single entry joins it."""
    settings = settings | {key: value for key, value in layer.items() if not split_entry(key)[1]}
    for key, value in layer.items():
        mapping, entry = split_entry(key)
        if entry:
            if not isinstance(below := settings.get(mapping) or {}, dict):
                raise BatchspecError(f"{mapping} must be a mapping, not {below!r}")
            settings[mapping] = {k: v for k, v in below.items() if str(k) != entry} | {entry: value}
    return settings


def _parse_exponent(key: str, value: Any) -> Any:
    """Turns text such as 1e-3 into a number, since YAML 1.1 reads it as a string."""
    if isinstance(value, str) and key not in STRINGS | {SCHEMA} and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def _unescape(value: Any) -> Any:
    r"""Turns `\${` into `${`, since Hydra's users escape it even where they need not."""
    if isinstance(value, list):
        return [_unescape(item) if isinstance(item, str) else item for item in value]
    return value.replace(r"\${", "${") if isinstance(value, str) else value


def _check_text(key: str, value: object) -> None:
    items = value if key == "sampling.stop" and isinstance(value, list) else [value]
    for item in items:
        if value is not None and not isinstance(item, str):
            raise BatchspecError(
                f"{key} must be text, but it reads as {item!r}. Put it in quotes: unquoted, "
                "numbers, yes, no, [...] and {...} are not text."
            )
        # Python reads an argument's invalid bytes as lone surrogates. Only a path may have them.
        if key in VERBATIM and isinstance(item, str) and not is_unicode(item):
            raise BatchspecError(f"{key} is not valid UTF-8: {item!a}")
