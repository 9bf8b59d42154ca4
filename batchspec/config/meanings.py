"""What each key and command means. The comments in `conf/` say it, in Markdown."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchspec.config.keys import GROUPS, default_options, default_settings, group_options
from batchspec.config.shipped import CONF

_LINE = re.compile(r"(?P<indent>[ -]*)(?P<name>\w+):.*?(?:  # (?P<meaning>.+))?")


@dataclass(frozen=True)
class Key:
    name: str
    default: Any
    meaning: str  # This is empty if no comment gives it.


def command_meanings() -> dict[str, str]:
    """Returns the meaning of each command, which is a job that ships in `conf/job`."""
    return {job: dict(_comments(f"job/{job}")).get("command", "") for job in group_options("job")}


def documented_keys() -> list[Key]:
    """Returns the keys in the order of `conf/config.yaml`. A group's own key leads its section."""
    meanings, defaults = dict(_comments("config")), default_settings()
    for group in GROUPS:
        options = group_options(group)
        takers: dict[str, list[str]] = {}
        for option in options:
            meanings = dict(_comments(f"{group}/{option}", group)) | meanings
            for key, default in default_settings(**{group: option}).items():
                defaults.setdefault(key, default)
                takers.setdefault(key, []).append(option)
        for key, some in takers.items():
            if key in meanings and some != options:
                meanings[key] = f"{meanings[key].rstrip('.')}. Only with {group} {_either(some)}."
        meanings[group] = f"{meanings[f'defaults.{group}']}: {_either(options)}"
        del defaults[f"{group}.kind"]
    del defaults["command"]
    defaults = default_options() | defaults
    sections = [key.partition(".")[0] for key in (*default_settings(), *GROUPS)]
    names = sorted(defaults, key=lambda key: sections.index(key.partition(".")[0]))
    return [Key(name, defaults[name], meanings.get(name, "")) for name in names]


def _comments(file: str, section: str = "") -> Iterator[tuple[str, str]]:
    """Yields each dotted key that has a comment. A group's file gives its `section`."""
    parent = ""
    for line in (CONF / f"{file}.yaml").read_text("utf-8").splitlines():
        if match := _LINE.fullmatch(line):
            path = (section, parent if match["indent"] else "", match["name"])
            parent = parent if match["indent"] else match["name"]
            if match["meaning"]:
                yield ".".join(filter(None, path)), match["meaning"]


def _either(options: list[str]) -> str:
    *others, last = (f"`{option}`" for option in options)
    return f"{', '.join(others)} or {last}" if others else last
