"""Reads and writes job files, which either ship in `conf/job` or are a user's plain YAML."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from batchspec.config.keys import (
    CONF,
    GROUPS,
    REGEXES,
    SCHEMA,
    TEXT_LISTS,
    check_key,
    flatten,
    group_options,
    is_exact,
)
from batchspec.core.errors import BatchspecError

_TEMPLATE_HINT = (
    "Put a template in quotes, or write `template: |-` and indent it on the next lines."
)
_TAG = "tag:yaml.org,2002:"
_JSON_SCALARS = {
    "bool": "true|True|false|False",
    "null": "null|~|",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d+)?",
}


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Keeps text as text, where YAML 1.1 would read the choice `yes` as true and `007` as 7."""
        for key, value in _settings(node):
            if key in {*TEXT_LISTS, *REGEXES, SCHEMA} and value.tag != f"{_TAG}null":
                _retag(value, text=key != SCHEMA)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise yaml.YAMLError(f"{min(repeated)} is set twice, and the first would be lost")
        return super().construct_mapping(node, deep)


def _settings(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", value
        if not prefix:
            yield from _settings(value, f"{key.value}.")


def _retag(node: yaml.Node, text: bool) -> None:
    """Makes unquoted scalars strings. Unless `text`, JSON's numbers, booleans and null stay."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _retag(key, text=True)
            _retag(value, text)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(item, text)
    elif isinstance(node, yaml.ScalarNode) and not node.style and node.tag != f"{_TAG}merge":
        kinds = (kind for kind, form in _JSON_SCALARS.items() if re.fullmatch(form, node.value))
        node.tag = _TAG + ("str" if text else next(kinds, "str"))


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int:
    decimal = re.fullmatch(r"[-+]?\d+", node.value)  # YAML 1.1 would read 010 as octal.
    return int(node.value) if decimal else loader.construct_yaml_int(node)


def _string(loader: _Loader, node: yaml.ScalarNode) -> str:
    """Joins the surrogate pairs by which JSON escapes an emoji, and which PyYAML leaves apart."""
    try:
        return loader.construct_yaml_str(node).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        line = node.start_mark.line + 1
        raise ValueError(f"the text in line {line} escapes half of a surrogate pair") from None


_Loader.add_constructor(f"{_TAG}str", _string)
_Loader.add_constructor(f"{_TAG}int", _whole_number)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


def read_job(job: str) -> dict[str, Any]:
    """Returns the job's settings by dotted key. A group's chosen option is under `GROUP.kind`."""
    shipped = group_options("job")
    source = CONF / "job" / f"{job}.yaml" if job in shipped else Path(os.path.expanduser(job))
    if not source.is_file():
        raise BatchspecError(
            f"job={job} is neither a file that exists nor one of {', '.join(shipped)}"
        )
    try:
        tree = yaml.load(source.read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        cause = str(error).replace('in "<byte string>", ', "in ")
        hint = f"\n{_TEMPLATE_HINT}" if "{{" in cause else ""  # YAML quotes the faulty line.
        raise BatchspecError(f"cannot read the job file {job}: {cause}{hint}") from None
    if not isinstance(tree, dict):
        raise BatchspecError(f"the job file {job} must hold a mapping of settings")

    settings = _defaults_list(tree.pop("defaults", []), job)
    given = list(flatten(tree))
    if repeated := [key for key, count in Counter(key for key, _ in given).items() if count > 1]:
        raise BatchspecError(f"in the job file {job}, {repeated[0]} is set twice")
    for key, value in given:
        if key == "job" and value in shipped:
            settings = read_job(value) | settings
        elif key in GROUPS:
            settings[f"{key}.kind"] = value
        else:
            check_key(key, job)
            settings[key] = value
    return settings


def job_file_text(settings: dict[str, Any]) -> str:
    """Returns a job file that reads back as these settings, which are already interpolated."""

    def escape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escape(item) for item in value]
        return value.replace("${", r"\${") if isinstance(value, str) else value

    escaped = {k: v if is_exact(k, v) else escape(v) for k, v in flatten(settings)}
    return yaml.safe_dump(escaped, sort_keys=False)


def _defaults_list(entries: object, job: str) -> dict[str, Any]:
    """Reads Hydra's way to choose a group's option, `defaults: [override /drafter: model]`."""
    settings = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry == "_self_":
            continue
        for name, option in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            if (group := str(name).removeprefix("override ").removeprefix("/")) not in GROUPS:
                raise BatchspecError(
                    f"the defaults list of {job} may only choose {' or '.join(GROUPS)}"
                )
            settings[f"{group}.kind"] = option
    return settings
