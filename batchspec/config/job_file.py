"""Reads and writes the YAML of job files and of config groups, so that text stays text."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from batchspec.config.keys import (
    GROUPS,
    REGEXES,
    SCHEMA,
    TEXT_LISTS,
    flatten,
    group_options,
    is_exact,
    unflatten,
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
    package = ""  # The file's keys go under this one, as Hydra's `@package` says.

    def construct_document(self, node: yaml.Node) -> Any:
        """Keeps text as text, where YAML 1.1 would read the choice `yes` as true and `007` as 7."""
        if self.package and isinstance(node, yaml.MappingNode):
            node.value = [(key, value) for key, value in node.value if key.value != "defaults"]
            node = yaml.MappingNode(node.tag, [(yaml.ScalarNode(f"{_TAG}str", self.package), node)])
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


def read_tree(path: Path, package: str = "") -> dict[Any, Any]:
    try:
        loader = _Loader(path.read_bytes())
        loader.package = package
        tree = loader.get_single_data()
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        cause = str(error).replace('in "<byte string>", ', "in ")
        hint = f"\n{_TEMPLATE_HINT}" if "{{" in cause else ""  # YAML quotes the faulty line.
        raise BatchspecError(f"cannot read the job file {path}: {cause}{hint}") from None
    if not isinstance(tree, dict | None):
        raise BatchspecError(f"the job file {path} must hold a mapping of settings")
    return tree or {}  # An option that changes nothing is an empty file.


def read_settings(path: Path, package: str = "") -> dict[str, Any]:
    """Returns a file's own settings by dotted key, without what belongs to its defaults list."""
    tree = read_tree(path, package)
    tree.pop("defaults", None)
    if tree.get("job") in group_options("job"):
        del tree["job"]
    given = list(flatten(tree))
    if repeated := [key for key, count in Counter(key for key, _ in given).items() if count > 1]:
        raise BatchspecError(f"in the job file {path}, {repeated[0]} is set twice")
    settings = {}
    for key, value in given:
        if key not in GROUPS:
            settings[key] = value
        elif not isinstance(value, str) or value in group_options(key):
            settings[f"{key}.kind"] = value
    return settings


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Only double quotes keep every character, and 1e3 is a number in a schema."""
        quoted = not text.isprintable() or re.fullmatch(_JSON_SCALARS["float"], text)
        return self.represent_scalar(f"{_TAG}str", text, '"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def job_file_text(settings: dict[str, Any]) -> str:
    """Returns a job file that reads back as these settings, which are already interpolated."""

    def escape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escape(item) for item in value]
        return value.replace("${", r"\${") if isinstance(value, str) else value

    tree = unflatten({k: v if is_exact(k, v) else escape(v) for k, v in flatten(settings)})
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
