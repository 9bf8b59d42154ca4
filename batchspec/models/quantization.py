"""Which of a model's values are quantized, by its checkpoint or by the job's settings."""

import logging
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.core.options import ModelOptions
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.layers.linear.layouts import MXFP4
from batchspec.models.decoder import outline
from batchspec.models.files import tensor_names
from batchspec.models.registry import family_of
from batchspec.models.spec import ModelSpec, require_fused
from batchspec.models.stored_formats import stored_format, stored_settings
from batchspec.models.text_half import text_tensors
from batchspec_kernels.device import is_hopper

log = logging.getLogger(__name__)


def with_modelopt_settings(config: PreTrainedConfig, checkpoint: Checkpoint) -> PreTrainedConfig:
    """Early releases of ModelOpt describe the quantization only in a file of its own."""
    if not stored_settings(config) and (settings := checkpoint.read_json("hf_quant_config.json")):
        config.quantization_config = settings | {"quant_method": "modelopt"}
    return config


def with_stored_format(spec: ModelSpec) -> ModelSpec:
    """Applies the checkpoint's `quantization_config`."""
    if (settings := stored_settings(spec.config)) is None:
        return spec
    if isinstance(stored := stored_format(settings, spec.name), Fp8Format):
        return _in_fp8(spec, stored)
    if stored.scheme.layout is MXFP4 and spec.config.model_type != "gpt_oss":
        raise BatchspecError(f"{spec.name}: mxfp4 quantization is not supported outside gpt-oss")
    return replace(spec, w4a16=stored)


def with_packed_modules(spec: ModelSpec) -> ModelSpec:
    """Finds the modules that are in 4 bits. Weights that have no index are fetched for this.

    The tensors' names decide, since each library has its own rules for the exceptions in a config.
    """
    if not (spec.w4a16 and spec.checkpoint) or spec.w4a16.scheme.layout is MXFP4:
        return spec
    rename = family_of(spec.config).rename
    suffix = f".{spec.w4a16.scheme.layout['codes'].suffix}"
    stored = tensor_names(spec.checkpoint)
    decoder = text_tensors(spec.config, ((name, torch.empty(0)) for name in stored))
    # The checkpoint's MTP head reads its tensors under their stored names.
    names = [*stored, *(rename(name) or name for name, _ in decoder)]
    modules = frozenset(name.removesuffix(suffix) for name in names if name.endswith(suffix))
    if not modules:
        method = (stored_settings(spec.config) or {})["quant_method"]
        raise BatchspecError(f"the config of {spec.name} says {method}, but it has no *{suffix}")
    return replace(spec, w4a16=replace(spec.w4a16, modules=modules))


def with_precision(spec: ModelSpec, options: ModelOptions) -> ModelSpec:
    if options.quantization and spec.w4a16:
        raise BatchspecError(
            f"model.quantization=fp8 does not apply to {spec.name}, which is in 4 bits"
        )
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
