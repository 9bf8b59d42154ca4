"""Loads a model with transformers, and checks that it computes the same with our attention."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.utils import logging

from batchspec.cache.store import scratch_cache
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.layers.batch import Batch
from batchspec.models.files import read_tensors
from batchspec.models.hf.attention import Unsupported
from batchspec.models.hf.decoder import HFDecoder
from batchspec.models.hf.support import causal_config
from batchspec.models.protocol import forward
from batchspec.models.spec import ModelSpec
from batchspec.models.text_half import text_tensors
from batchspec_kernels import Kernels
from batchspec_kernels.attention.metadata import AttentionMetadata
from batchspec_kernels.attention.paging import PAGE_SIZE

_STRANGER, _EARLY, _TOKENS = 4, 6, PAGE_SIZE  # sizes in the check
# This bounds the error in a typical token's logits, relative to their spread.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}


def parameters_of(source: Checkpoint | Any) -> int:
    if isinstance(source, Checkpoint):
        config = causal_config(source.config())
        with _refusing(source.name), torch.device("meta"):
            source = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return sum(parameter.numel() for parameter in source.parameters())


def load_hf(
    spec: ModelSpec,
    source: Checkpoint | Any,  # or a transformers model, which is copied
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
) -> HFDecoder:
    with _refusing(spec.name), torch.no_grad():
        if causal_config(spec.config) is not spec.config:
            model = _text_half(spec, source, dtype)
        elif isinstance(source, Checkpoint):
            source.weight_files()
            options = {"use_safetensors": True, "trust_remote_code": False}
            model = _read(spec.name, AutoModelForCausalLM, source.folder, dtype, **options)
        else:
            model = _copy(source, dtype)
        model.to(device).eval().requires_grad_(False).set_attn_implementation("eager")
        for module in model.modules():
            # These change only beyond our context, and wait for the device to find that out.
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"
        tokens = torch.arange(_TOKENS, device=device) * 7919 % max(1, spec.vocab // 2) + 10
        tokens %= spec.vocab
        expected = model(input_ids=tokens[None], use_cache=False).logits[0]
        decoder = HFDecoder(spec, model, kernels)
        _check(decoder, tokens, expected)
    return decoder


def _text_half(spec: ModelSpec, source: Checkpoint | Any, dtype: torch.dtype) -> Any:
    if isinstance(source, Checkpoint):
        tensors = dict(text_tensors(spec.config, read_tensors(source.weight_files())))
    else:
        tensors = {n: t.clone() for n, t in text_tensors(spec.config, source.state_dict().items())}
    config: Any = copy.deepcopy(spec.config.get_text_config())
    if getattr(spec.config, "tie_word_embeddings", False) and "lm_head.weight" not in tensors:
        config.tie_word_embeddings = True
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return _read(spec.name, kind, None, dtype, config=config, state_dict=tensors)


def _read(name: str, kind: Any, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
    model, found = kind.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",  # a config may name a kernel to download
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are listed
        **options,
    )
    if missing := found["missing_keys"]:
        raise BatchspecError(f"{name} lacks {len(missing)} tensors, such as {min(missing)}")
    if extra := found["unexpected_keys"]:
        raise BatchspecError(f"{name} has a tensor that its config does not explain: {min(extra)}")
    for tensor, stored, wanted in found["mismatched_keys"]:
        raise BatchspecError(
            f"{name}: {tensor} has shape {list(stored)}, but the config implies {list(wanted)}"
        )
    return model


def _copy(source: Any, dtype: torch.dtype) -> Any:
    model = copy.deepcopy(source)
    for parameter in model.parameters():  # not the buffers: rotary frequencies need float32
        parameter.data = parameter.data.to(dtype)
    return model


def _check(decoder: HFDecoder, tokens: Tensor, expected: Tensor) -> None:
    """Runs the tokens in two passes, each behind another request's, and notes whether they wait.

    So a model fails if it mixes tokens in any other way, or takes its positions from elsewhere.
    """
    cache = scratch_cache(decoder.states, 2, 1, decoder.device)
    first, second = (_batch(tokens, *span) for span in ((0, _EARLY), (_EARLY, _TOKENS)))
    early = decoder.logits(forward(decoder, first, cache))
    late = decoder.logits(forward(decoder, second, cache))
    ours, theirs = torch.cat([early[_STRANGER:], late[_STRANGER:]]).float(), expected.float()
    error = ((ours - theirs).std(1) / theirs.std(1).clamp(min=1e-20)).median()
    if not error < _TOLERANCE[decoder.dtype]:
        raise Unsupported(
            f"with paged attention its logits differ by {error:.0%}, so it is not an ordinary "
            f"attention model, or it overflows in {decoder.dtype}"
        )
    if decoder.device.type == "cuda":
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                decoder.logits(forward(decoder, second, cache))
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        decoder.syncs = any("called a synchronizing" in str(warning.message) for warning in caught)


def _batch(tokens: Tensor, start: int, end: int) -> Batch:
    """Each request has one page: first the stranger, then `tokens[start:end]`."""
    new = tokens.new_tensor
    positions = new([*range(_STRANGER), *range(start, end)])
    req_indices, counts = new([0] * _STRANGER + [1] * (end - start)), new([_STRANGER, end - start])
    sizes = (new([0, _STRANGER]), counts, new([0, start]), counts)
    metadata = AttentionMetadata(new([0, 1]), *sizes, torch.zeros_like(positions))
    ids = torch.cat([tokens[-_STRANGER:], tokens[start:end]])
    return Batch(ids, positions, req_indices, positions, metadata)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Turns failures into refusals, and keeps transformers' bars out of a job's log."""
    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except Unsupported as problem:
        raise BatchspecError(f"{name} is not supported: {problem}") from None
    except (BatchspecError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code can fail in any way
        cause = f"{type(error).__name__}: {error}"
        raise BatchspecError(f"{name} fails on transformers' own modules: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
