"""Finds the families of the fused path."""

import pkgutil
from functools import cache
from importlib import import_module

from transformers import PreTrainedConfig

import batchspec.models.families as package
from batchspec.layers.unsupported import UnsupportedSetting
from batchspec.models.family import Family
from batchspec.models.text_half import is_image_model


@cache
def families() -> dict[str, Family]:
    """Returns the families by model_type."""
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    found: list[Family] = [import_module(module.name).FAMILY for module in modules]
    return {model_type: family for family in found for model_type in family.model_types}


def family_of(config: PreTrainedConfig) -> Family:
    """An image model that no family names has the family of its text half."""
    family, named = families().get(config.model_type), config.architectures
    if family and not (named and set(named).isdisjoint(family.architectures)):
        return family
    if (family := families().get(config.get_text_config().model_type)) and is_image_model(config):
        return family
    raise UnsupportedSetting(f"model_type={config.model_type!r}")
