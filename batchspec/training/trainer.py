"""From transcripts to a trained head: its config, with the report, and its tensors."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.core.options import EngineOptions, TrainOptions
from batchspec.core.sampling import Sampling
from batchspec.core.transcript import Transcript
from batchspec.drafters.heads import provenance
from batchspec.models.decoder import Decoder
from batchspec.training.eagle3 import Eagle3Student
from batchspec.training.evaluate import estimate
from batchspec.training.fit import fit
from batchspec.training.glide import GlideStudent
from batchspec.training.student import Student
from batchspec.training.windows import (
    BatchLimits,
    batches_of,
    draft_vocabulary,
    shuffled_batches,
    windows_of,
)

log = logging.getLogger(__name__)

_STUDENTS: dict[str, Callable[[Decoder, Tensor], Student]] = {
    "eagle": Eagle3Student,
    "glide": GlideStudent,
}
# A batch's tokens times the hidden size. A small model's update is bound by the host's launches,
# so it gets more tokens, up to a point.
_BATCH_VALUES, _BATCH_TOKENS = 2**26, {"cuda": 32768, "cpu": 1024}
_ANCHOR_SHARE = 4  # a batch's tokens for each of its anchors; the prompts take the rest
_ESTIMATE_SHARE, _ESTIMATE_SECONDS = 0.1, 10  # of the training time, and at least


def train_head(
    target: Decoder,
    training: Sequence[Transcript],
    held_out: Sequence[Transcript],
    sampling: Sampling,  # the job's, with nothing unset
    options: TrainOptions,
    engine: EngineOptions,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    device, seconds = target.device, 60 * options.minutes
    tokens = min(_BATCH_TOKENS[device.type], _BATCH_VALUES // target.spec.hidden)
    if engine.kv_cache_tokens != "auto":
        tokens = min(tokens, engine.kv_cache_tokens)
    rows = tokens if engine.max_requests == "auto" else engine.max_requests
    limits = BatchLimits(rows, max(1, tokens // _ANCHOR_SHARE), tokens)
    ids = torch.from_numpy(draft_vocabulary(training, target.spec.vocab)).to(device)
    batches = shuffled_batches(windows_of(training, limits), limits)
    try:
        torch.manual_seed(0)
        with device:
            student = _STUDENTS[options.kind](target, ids)
        sizes = (sum(map(Tensor.numel, student.parameters())), len(ids), len(training))
        log.info("training {:,} parameters and a vocabulary of {:,}, on {:,} rows".format(*sizes))
        effort = fit(student, target, batches, options.drafts, sampling.temperature or 0, seconds)
        batches = batches_of(windows_of(held_out, limits), limits)
        allowed = max(_ESTIMATE_SECONDS, _ESTIMATE_SHARE * seconds)
        result = estimate(student, target, batches, options.drafts, sampling, allowed)
    except torch.OutOfMemoryError as error:
        raise BatchspecError(
            f"training does not fit on {device}; lower engine.kv_cache_tokens from {tokens}: "
            f"{error}"
        ) from None

    config, tensors = student.checkpoint()
    config[provenance.KEY] = provenance.describe(target) | {
        "training": {"rows": len(training), **asdict(effort)},
        "held_out": {
            "rows": result.rows,
            "drafts": options.drafts,
            "mean_acceptance_length": result.acceptance_length,
            "acceptance_histogram": result.histogram,
        },
    }
    config["torch_dtype"] = str(target.dtype).removeprefix("torch.")
    stored = {
        name: tensor.detach().to("cpu", target.dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }
    return config, stored
