"""The keys that exist, how their values are spelled, and hints for keys that do not exist."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, get_args

from batchspec.config.job import JobConfig
from batchspec.config.shipped import CONF, shipped_config
from batchspec.core.errors import BatchspecError
from batchspec.core.schema import Flag, PathText, Syntax, hint_parts
from batchspec.output.export.options import ExportOptions

GROUPS = ("drafter", "launcher")  # The keys of these sections depend on their `kind`.

# This maps each dotted key to its field's type hint, whose annotations give its syntax.
KEY_TYPES: dict[str, Any] = {
    f"{section.name}.{field.name}": field.type
    for section in fields(JobConfig)
    for options in filter(is_dataclass, (section.type, *get_args(section.type)))
    for field in fields(options)
    if field.metadata.get("settable", True)
} | {f"export.{field.name}": field.type for field in fields(ExportOptions)}
KEY_TYPES |= {  # No option class has a field for these keys.
    "prompt.template_file": PathText,
    "prompt.chat_template_file": PathText,
    "sampling.columns": Annotated[Mapping[str, str], Syntax.MAPPING],
    "status.verify": Flag,
}


def _keys_with(syntax: Syntax) -> set[str]:
    return {key for key, hint in KEY_TYPES.items() if syntax in hint_parts(hint)}


VERBATIM = _keys_with(Syntax.VERBATIM)
PATHS = _keys_with(Syntax.PATH)
STRINGS = _keys_with(Syntax.TEXT) | PATHS | VERBATIM
REGEXES = _keys_with(Syntax.REGEX)
TEXT_LISTS = _keys_with(Syntax.TEXT_LIST)
MAPPINGS = _keys_with(Syntax.MAPPING)
# `key.entry=value` sets one entry of these. Only `launcher.options` takes `${...}` interpolation.
ENTRY_MAPPINGS = MAPPINGS | {"launcher.options"}
SCHEMA = "sampling.json_schema"  # This key holds either JSON or a path.

_DRAFTERS = "Use drafter=, drafter.name and drafter.tokens."
# These sentences answer someone who writes a key as vLLM or another tool would take it.
_ADVICE = {
    "config_path": "Use --config-dir.",
    "hydra/launcher": "Use launcher=slurm or launcher=local.",
    "dataset": "Use input.dataset.",
    "input": "Use input.path.",
    "input_file": "Use input.path.",
    "model": "Use model.name.",
    "output": "Use output.dir.",
    "output.path": "Use output.dir.",
    "output_dir": "Use output.dir.",
    "output_file": "Use output.dir; job=export then writes an OpenAI batch file.",
    "overwrite": "A job only resumes: delete its output.dir, or name another.",
    "resume": "Running a job again resumes it.",
    "batch_size": "Use engine.max_requests.",
    "max_num_seqs": "Use engine.max_requests.",
    "gpu_memory_utilization": "The KV cache takes the free memory, or engine.kv_cache_tokens.",
    "max_model_len": "The context is the model's own; prompt.truncate shortens long prompts.",
    "max_new_tokens": "Use sampling.max_tokens.",
    "tensor_parallel_size": "Use engine.gpus.",
    "pipeline_parallel_size": "engine.gpus splits a model over the GPUs of one node.",
    "data_parallel_size": "launcher=local runs a shard on each GPU.",
    "trust_remote_code": "Code from a model's repository is never run.",
    "enable_prefix_caching": "Prefixes are always cached.",
    "speculative_config": _DRAFTERS,
    "num_speculative_tokens": _DRAFTERS,
}
_DRAFTER_NAMES = {"ngram": "suffix", "eagle3": "eagle", "draft_model": "model", "dspark": "dflash"}


def is_exact(key: str, value: object) -> bool:
    r"""Tells whether the value bypasses OmegaConf and keeps even `\${` as it was written."""
    if key == SCHEMA:
        return not isinstance(value, str) or value.lstrip().startswith("{")
    return key in REGEXES | TEXT_LISTS | MAPPINGS


def split_entry(key: str) -> tuple[str, str | None]:
    """`sampling.columns.seed` is the entry `seed` of the mapping `sampling.columns`."""
    mapping, _, entry = key.rpartition(".")
    return (mapping, entry) if mapping in ENTRY_MAPPINGS and entry else (key, None)


def group_options(group: str) -> list[str]:
    names = (file.name for file in (CONF / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


@cache
def known_keys() -> tuple[str, ...]:
    """Returns every dotted key that exists under some drafter or launcher."""
    choices = ({group: option} for group in GROUPS for option in group_options(group))
    return tuple({key: None for choice in choices for key in default_settings(**choice)})


def default_options() -> dict[str, str]:
    """Returns the drafter and the launcher of a job that chooses none."""
    entries = shipped_config("config")["defaults"]
    return {group: entry[group] for entry in entries for group in GROUPS if group in entry}


def default_settings(**options: str) -> dict[str, Any]:
    """Returns the defaults by dotted key, with those of each chosen drafter or launcher."""
    tree = deepcopy(shipped_config("config"))
    del tree["defaults"]
    for group, option in options.items():
        own = deepcopy(shipped_config(f"{group}/{option}"))
        tree[group] = tree.get(group, {}) | own
    return dict(flatten(tree))


def flatten(tree: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Settings are two levels deep; anything below that is a value."""
    for name, block in tree.items():
        if isinstance(block, Mapping) and "." not in str(name):
            yield from ((f"{name}.{key}", value) for key, value in block.items())
        else:
            yield str(name), block


def unflatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        tree[section] = tree.get(section, {}) | {name: value} if name else value
    return tree


def check_key(key: str, where: str) -> None:
    if split_entry(key)[0] not in known_keys():
        raise BatchspecError(f"{where} sets {key}, which is not a setting. {key_hint(key)}")


def key_hint(key: str) -> str:
    """Returns a sentence that suggests what an unknown key was meant to be."""
    if advice := _ADVICE.get(key) or _ADVICE.get(key.rpartition(".")[2]):
        return advice
    if key.startswith(("hydra.", "hydra/")):
        return "Hydra's own settings do not apply: logs and results go to output.dir."
    inside = [known for known in known_keys() if known.startswith(f"{key}.")]
    same_name = [known for known in known_keys() if known.split(".")[-1] == key.split(".")[-1]]
    close = inside or same_name or get_close_matches(key, known_keys(), n=2)
    return f"Did you mean {' or '.join(close)}?" if close else "--help lists the keys."


def check_option(group: str, option: object, options: Sequence[str]) -> str:
    if option not in options:
        nearest = group == "drafter" and _DRAFTER_NAMES.get(str(option))
        raise BatchspecError(
            f"{group} must be one of {', '.join(options)}, not {option!r}"
            + (f". The nearest is drafter={nearest}." if nearest else "")
        )
    return str(option)
