"""Finds the families of the fused path."""

import pkgutil
from functools import cache
from importlib import import_module

import batchspec.models.families as package
from batchspec.models.family import Family


@cache
def families() -> dict[str, Family]:
    """Returns the families by model_type."""
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    found: list[Family] = [import_module(module.name).FAMILY for module in modules]
    return {model_type: family for family in found for model_type in family.model_types}
