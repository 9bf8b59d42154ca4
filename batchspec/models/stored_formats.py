"""Reads a checkpoint's `quantization_config`, and refuses by name what no format can run."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedConfig

from batchspec.core.errors import BatchspecError
from batchspec.layers.linear import layouts
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.layers.linear.stored import Scheme
from batchspec.layers.linear.w4a16 import W4A16Format
from batchspec_kernels.gemm.fp8 import GROUP
from batchspec_kernels.gemm.packed import GROUPS, MXFP4_GROUP

Settings = Mapping[str, Any]


class _Unsupported(Exception):
    """Its text is the setting that is refused."""


def stored_settings(config: PreTrainedConfig) -> Settings | None:
    """An image checkpoint may keep its `quantization_config` in its text config."""
    for each in (config, config.get_text_config()):
        if (given := getattr(each, "quantization_config", None)) is not None:
            return given if isinstance(given, Mapping) else dict(given.to_dict())
    return None


def stored_format(config: Settings, model: str) -> Fp8Format | W4A16Format:
    # Early releases of ModelOpt name no method.
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    try:
        if method not in _READERS:
            raise _Unsupported(f"quant_method={method!r}")
        return _READERS[method](config)
    except _Unsupported as setting:
        raise BatchspecError(
            f"{model}: its {method} quantization is not supported ({setting}). These are: FP8 "
            f"with scales for each tensor, channel or block of {GROUP} by {GROUP}; INT4 weights "
            "from compressed-tensors, AWQ or GPTQ; and gpt-oss's MXFP4"
        ) from None


def _one_of(config: Settings, key: str, *allowed: Any) -> Any:
    """Returns a setting. A missing or null one counts as the first that is allowed."""
    if (value := config.get(key)) is None:
        return allowed[0]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _Unsupported(f"{key}={value!r}")
    return value


def _without(config: Settings, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise _Unsupported(key)


def _group(config: Settings, default: int = -1) -> int | None:
    """Returns the inputs that share a scale, or None for all of them."""
    if (size := config.get("group_size") or default) == -1:
        return None
    if type(size) is not int or size < 0 or (size not in GROUPS and size % GROUPS[-1]):
        raise _Unsupported(f"group_size={size!r}")
    return size


def _fp8(config: Settings, blocks: str = "weight_block_size") -> Fp8Format:
    _one_of(config, "fmt", "e4m3")
    return Fp8Format(grouped=_one_of(config, blocks, None, [GROUP, GROUP]) is not None, stored=True)


def _modelopt(config: Settings) -> Fp8Format:
    config = config.get("quantization") or config  # hf_quant_config.json nests the settings.
    if (algorithm := config.get("quant_algo")) not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise _Unsupported(f"quant_algo={algorithm!r}")
    return Fp8Format(stored=True)


def _compressed_tensors(config: Settings) -> Fp8Format | W4A16Format:
    _without(config, "transform_config")
    _one_of(config.get("sparsity_config") or {}, "format", "dense")
    groups = (config.get("config_groups") or {}).values()
    formats = [_compressed_group({"format": config.get("format")}, group) for group in groups]
    if not formats or any(each != formats[0] for each in formats):
        raise _Unsupported(f"{len(formats)} different config_groups")
    return formats[0]


def _compressed_group(defaults: Settings, group: Settings) -> Fp8Format | W4A16Format:
    weights = group.get("weights") or {}
    kind = (weights.get("type"), weights.get("num_bits"))
    if kind == ("float", 8):
        _one_of(weights, "symmetric", True)
        _without(weights, "group_size")
        return _fp8(weights, "block_structure")
    if kind != ("int", 4):
        raise _Unsupported(f"weights of type={kind[0]!r} and num_bits={kind[1]!r}")
    _without(group, "input_activations", "output_activations")
    _one_of(group if group.get("format") else defaults, "format", "pack-quantized")
    _one_of(weights, "strategy", "group", "channel")
    scheme = Scheme(
        layout=layouts.COMPRESSED_TENSORS,
        group=_group(weights),
        symmetric=_one_of(weights, "symmetric", True, False),
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
    )
    return W4A16Format(scheme)


def _awq(config: Settings) -> W4A16Format:
    _one_of(config, "bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        _one_of(config, key, "gemm")
    _one_of(config, "zero_point", True)
    return W4A16Format(Scheme(layout=layouts.AWQ, group=_group(config, 128), symmetric=False))


def _gptq(config: Settings) -> W4A16Format:
    _one_of(config, "bits", 4)
    _one_of(config, "pack_dtype", "int32")
    _without(config, "is_marlin_format", "adapter")
    for pattern, overrides in (config.get("dynamic") or {}).items():
        # A pattern that starts with "-:" only leaves modules unquantized.
        changed = [k for k in ("bits", "group_size", "sym") if k in (overrides or {})]
        if not pattern.startswith("-:") and any(overrides[k] != config.get(k) for k in changed):
            raise _Unsupported(f"dynamic={{{pattern!r}: {overrides}}}")
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version, group = 1 + (_one_of(config, key, "gptq", "gptq_v2") != "gptq"), _group(config, 128)
    scheme = Scheme(
        layout=layouts.gptq(version),
        group=group,
        symmetric=_one_of(config, "sym", True, False),
        act_order=bool(group and config.get("desc_act") and not config.get("static_groups")),
    )
    return W4A16Format(scheme)


def _mxfp4(config: Settings) -> W4A16Format:
    return W4A16Format(Scheme(layout=layouts.MXFP4, group=MXFP4_GROUP, symmetric=True))


_READERS: dict[Any, Callable[[Settings], Fp8Format | W4A16Format]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
