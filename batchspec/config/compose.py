"""Merges the defaults, the config groups, the job file and the command line. Later ones win.

Hydra is used as a library rather than through `@hydra.main`, which makes run folders named after
the clock, cannot take a path as a job, and fails on Python 3.14.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from batchspec.config.defaults_list import ConfigFile, SearchPath
from batchspec.config.keys import (
    ENTRY_MAPPINGS,
    GROUPS,
    PATHS,
    SCHEMA,
    STRINGS,
    VERBATIM,
    check_key,
    check_option,
    default_options,
    default_settings,
    group_options,
    is_exact,
    key_hint,
    known_keys,
    split_entry,
    unflatten,
)
from batchspec.config.overrides import ANY, Overrides, chosen_job, is_under, parse_overrides
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import is_unicode


def compose_settings(
    arguments: Sequence[str], config_dirs: Sequence[str] = (), run: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the complete tree of settings as plain values, with interpolations resolved.

    `run` is what `${hydra.job}` holds for one combination of a sweep.
    """
    search_path = SearchPath(config_dirs, chosen_job(arguments))
    overrides = parse_overrides(arguments, search_path.options)
    if dropped := [group for group, text in overrides.choices.items() if text == f"~{group}"]:
        # `~model` drops the group if the defaults list has it, and otherwise means the section.
        kept = [text for group, text in overrides.choices.items() if group not in dropped]
        for section in set(dropped) - search_path.compose(kept)[1].keys():
            del overrides.choices[section]
            overrides.deleted[section] = ANY
    files, choices = search_path.compose(list(overrides.choices.values()))
    variables = _variables(files, overrides)
    given = _merged(files, rechosen=overrides.choices.keys() & GROUPS)
    for key, value in overrides.deleted.items():
        given = _without(given, key, value)
    given = _with_entries(given, overrides.values)
    hydra = {"job": dict(run or {}), "runtime": {"choices": choices, "cwd": os.getcwd()}}
    context = {key: given.pop(key) for key in list(given) if key in variables} | {"hydra": hydra}
    return _checked(_interpolated(given, context), given)


def _variables(files: Sequence[ConfigFile], overrides: Overrides) -> set[str]:
    """Returns the user's own keys, and refuses every other key that is not a setting.

    A key is the user's own if a value interpolates its section, so a misspelling never passes.
    """
    layers = [(file.name, file.settings) for file in files]
    layers.append(("the command line", overrides.values))
    texts = (
        str(value)
        for _, settings in layers
        for key, value in settings.items()
        if key not in VERBATIM and not is_exact(split_entry(key)[0], value)
    )
    used = {name for text in texts for name in re.findall(r"(?<!\\)\$\{\s*\.*([\w-]+)", text)}
    used -= {"hydra", "job", *(key.partition(".")[0] for key in known_keys())}
    variables: set[str] = set()
    for where, settings in layers:
        for key in settings:
            if key.partition(".")[0] not in used:
                check_key(key, where)
            elif settings is not overrides.values or key in overrides.added:
                variables.add(key)
            elif not any(is_under(key, known) for known in variables):
                raise BatchspecError(f"no config file sets {key}; to add it, write +{key}=")
            else:
                variables.add(key)
    return variables


def _merged(files: Sequence[ConfigFile], rechosen: Iterable[str]) -> dict[str, Any]:
    """Merges the files. The command line has chosen another option for the groups `rechosen`."""
    given: dict[str, Any] = {}
    for file in files:
        layer = file.settings
        for group, default in default_options().items():
            kind = f"{group}.kind"
            if group in rechosen and not is_under(file.group.replace("/", "."), group):
                layer = _without(layer, group)
            elif (earlier := given.get(kind, default)) not in (default, layer.get(kind, earlier)):
                given = _without(given, group)  # One option's keys mean nothing to another.
        for key in ENTRY_MAPPINGS:  # As in Hydra, a file's mapping joins that of an earlier file.
            if isinstance(below := given.get(key), dict) and isinstance(layer.get(key), dict):
                layer = layer | {key: below | layer[key]}
        given = _with_entries(given, layer)
    return given


def _without(settings: dict[str, Any], key: str, expected: Any = ANY) -> dict[str, Any]:
    """Removes a key, a section or a mapping's entry, so that the default applies again."""
    mapping, entry = split_entry(key)
    if not any(is_under(known, mapping) for known in (*known_keys(), *settings)):
        raise BatchspecError(f"~{key} names no setting. {key_hint(key)}")
    if entry:
        below = settings.get(mapping)
        entries = {str(k): v for k, v in below.items()} if isinstance(below, dict) else {}
        if entry not in entries:
            raise BatchspecError(f"~{key} removes nothing: {mapping} has {list(entries)}")
        held = entries[entry]
        rest = settings | {mapping: {k: v for k, v in settings[mapping].items() if str(k) != entry}}
    else:
        held = settings.get(key, default_settings().get(key)) if expected is not ANY else ANY
        rest = {k: v for k, v in settings.items() if not is_under(k, key)}
    if expected not in (ANY, held):
        raise BatchspecError(f"~{key}={expected} removes nothing: the value is {held!r}")
    return rest


def _interpolated(given: dict[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults with the given values, except those that OmegaConf must not see.

    The keys of `context` can be interpolated, and are not returned.
    """
    options = {g: given.get(f"{g}.kind", default) for g, default in default_options().items()}
    defaults = default_settings(
        **{
            group: check_option(group, kind, group_options(group))
            for group, kind in options.items()
        }
    )
    for key in given:
        if key not in defaults:  # Other unknown keys were refused before.
            group = key.partition(".")[0]
            raise BatchspecError(f"{key} does not apply to {group}={options[group]}")
    # Hydra's own resolver works only under @hydra.main.
    OmegaConf.register_new_resolver("hydra", _hydra_value, replace=True)
    config = OmegaConf.create(tree := unflatten(defaults))
    try:
        for key, value in context.items():
            OmegaConf.update(config, key, value)
        for key, value in given.items():
            if key not in VERBATIM and not is_exact(key, value):
                OmegaConf.update(config, key, _parse_exponent(key, value), merge=False)
        # A variable that nothing uses in this run may well be missing.
        return {name: _resolved(config[name]) for name in tree}
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise BatchspecError(rf"{error.full_key}: {cause}. For a literal ${{, write \${{") from None


def _hydra_value(key: str, *, _root_: Container) -> Any:
    if (value := OmegaConf.select(_root_, f"hydra.{key}")) is None:
        raise LookupError(f"hydra.{key} is not set")
    return value


def _resolved(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _checked(tree: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the values that bypassed OmegaConf to the tree, and checks that text is text."""
    exact = {key: value for key, value in given.items() if is_exact(key, value)}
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
