"""Which of a model's values are held in FP8, and the refusal of other quantization."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from batchspec.core.errors import BatchspecError
from batchspec.core.options import ModelOptions
from batchspec.models.spec import Fp8, ModelSpec, require_fused
from batchspec_kernels.device import is_hopper
from batchspec_kernels.gemm.fp8 import GROUP

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # bytes, of a row that the tensor memory accelerator moves


def stored_fp8(config: Any, spec: ModelSpec) -> Fp8 | None:
    """From a checkpoint's `quantization_config`."""
    if config is None:
        return None
    given = config if isinstance(config, Mapping) else config.to_dict()
    if (blocks := _block_shapes(given)) not in ([None], [[GROUP, GROUP]]):
        raise BatchspecError(
            f"{spec.name}: its {given.get('quant_method')} quantization is not supported; only "
            f"FP8 weights are, with scales for each tensor, channel or block of {GROUP} by {GROUP}"
        )
    return _checked(spec, Fp8(grouped=blocks != [None], stored=True))


def _block_shapes(config: Mapping[str, Any]) -> list[Any]:
    """The distinct shapes of the weights' blocks, None for no blocks. Empty unless all is E4M3."""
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
    fp8 = spec.fp8
    if options.quantization and fp8 is None:
        require_fused(spec, "model.quantization=fp8")
        fp8 = _checked(spec, Fp8())
    if (fp8_cache := options.kv_cache_dtype == "fp8") and spec.qkv_bias and not spec.qk_norm:
        log.warning(
            "the keys of %s have a bias, which in some Qwen2 models is so large that an FP8 KV "
            "cache ruins the text; read some rows before you trust it",
            spec.name,
        )
    return replace(spec, fp8=fp8, fp8_cache=fp8_cache)


def check_fp8_support(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
    if not (spec.fp8 or spec.fp8_cache):
        return
    what = "model.quantization=fp8" if spec.fp8 else "model.kv_cache_dtype=fp8"
    if spec.fp8 and spec.fp8.stored:
        what = f"{spec.name}, an FP8 checkpoint,"
    if dtype == torch.float32 and device.type == "cuda":
        raise BatchspecError(f"{what} needs model.dtype=bfloat16 or float16")
    if not is_hopper(device):
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        raise BatchspecError(f"{what} needs a Hopper GPU, such as an H100 or H200, not {card}")


def _checked(spec: ModelSpec, fp8: Fp8) -> Fp8:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    widths = [spec.hidden, queries, 2 * keys, spec.intermediate]
    for size in widths + ([spec.experts.intermediate] if spec.experts else []):
        if size % _ALIGNMENT:
            raise BatchspecError(
                f"FP8 needs widths that are multiples of {_ALIGNMENT}, but {spec.name} has {size}"
            )
    return fp8
