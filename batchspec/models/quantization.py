"""Which of a model's values are held in FP8, and the refusal of other quantization."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from batchspec.core.errors import BatchspecError
from batchspec.core.options import ModelOptions
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.models.decoder import outline
from batchspec.models.spec import ModelSpec, require_fused
from batchspec_kernels.device import is_hopper
from batchspec_kernels.gemm.fp8 import GROUP

log = logging.getLogger(__name__)


def with_stored_format(spec: ModelSpec) -> ModelSpec:
    """Applies the checkpoint's `quantization_config`."""
    if (config := getattr(spec.config, "quantization_config", None)) is None:
        return spec
    given = config if isinstance(config, Mapping) else config.to_dict()
    if (blocks := _block_shapes(given)) not in ([None], [[GROUP, GROUP]]):
        raise BatchspecError(
            f"{spec.name}: its {given.get('quant_method')} quantization is not supported; only "
            f"FP8 weights are, with scales for each tensor, channel or block of {GROUP} by {GROUP}"
        )
    return _in_fp8(spec, Fp8Format(grouped=blocks != [None], stored=True))


def _block_shapes(config: Mapping[str, Any]) -> list[Any]:
    """Returns the distinct block shapes, with None for no blocks, or nothing unless all is E4M3."""
    method = config.get("quant_method")
    if method in ("fp8", "fbgemm_fp8") and config.get("fmt", "e4m3") == "e4m3":
        return [config.get("weight_block_size")]
    if method != "compressed-tensors" or config.get("transform_config"):
        return []
    shapes = []
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind = (weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True))
        if kind != ("float", 8, True) or weights.get("group_size"):
            return []
        if weights.get("block_structure") not in shapes:
            shapes.append(weights.get("block_structure"))
    return shapes


def with_precision(spec: ModelSpec, options: ModelOptions) -> ModelSpec:
    if options.quantization and spec.fp8 is None:
        require_fused(spec, "model.quantization=fp8")
        spec = _in_fp8(spec, Fp8Format())
    if (fp8_cache := options.kv_cache_dtype == "fp8") and _has_key_bias(spec):
        log.warning(
            "the keys of %s have a bias, which in some Qwen2 models is so large that an FP8 KV "
            "cache ruins the text; read some rows before you trust it",
            spec.name,
        )
    return replace(spec, fp8_cache=fp8_cache)


def check_fp8_support(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
    if not (spec.fp8 or spec.fp8_cache):
        return
    what = "model.quantization=fp8" if spec.fp8 else "model.kv_cache_dtype=fp8"
    if spec.fp8 and spec.fp8.stored:
        what = f"{spec.name}, an FP8 checkpoint,"
    if dtype == torch.float32 and device.type == "cuda":
        raise BatchspecError(f"{what} needs model.dtype=bfloat16 or float16")
    if not is_hopper(device):
        found = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        raise BatchspecError(f"{what} needs a Hopper GPU, such as an H100 or H200, not {found}")


def _in_fp8(spec: ModelSpec, fp8: Fp8Format) -> ModelSpec:
    spec = replace(spec, fp8=fp8)
    outline(spec)  # The layers refuse widths that the FP8 kernels cannot run.
    return spec


def _has_key_bias(spec: ModelSpec) -> bool:
    """Returns whether a bias reaches the cached keys with no norm to bound it."""
    attention = [] if spec.hf_reason else outline(spec).attention
    return any(each.qkv_bias and not each.qk_norm for each in attention)
