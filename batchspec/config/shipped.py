"""The config files that ship with the package."""

from functools import cache
from importlib.resources import files
from typing import Any

import yaml

CONF = files("batchspec_conf")


@cache
def shipped_config(name: str) -> Any:
    """Returns a parsed file. All callers share the result, so they copy it before a change."""
    return yaml.safe_load((CONF / f"{name}.yaml").read_bytes())
