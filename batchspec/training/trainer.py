"""From transcripts to a trained head: its config, with the report, and its tensors."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from batchspec.core.completion import acceptance_length
from batchspec.core.errors import BatchspecError
from batchspec.core.options import EngineOptions, TrainOptions
from batchspec.core.sampling import Sampling, kernel_settings, noise_key
from batchspec.core.schema import Auto
from batchspec.core.transcript import Transcript
from batchspec.drafters.heads import provenance
from batchspec.models.decoder import Decoder
from batchspec.training.batches import Batches
from batchspec.training.eagle3 import Eagle3Student
from batchspec.training.evaluate import Estimate, estimate
from batchspec.training.fit import Effort, Updater, fit
from batchspec.training.glide import GlideStudent
from batchspec.training.student import Student
from batchspec.training.windows import BatchLimits, draft_vocabulary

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


def batch_limits(target: Decoder, most_tokens: int | Auto, most_rows: int | Auto) -> BatchLimits:
    tokens = min(_BATCH_TOKENS[target.device.type], _BATCH_VALUES // target.spec.hidden)
    if most_tokens != "auto":
        tokens = min(tokens, most_tokens)
    rows = tokens if most_rows == "auto" else most_rows
    return BatchLimits(rows, max(1, tokens // _ANCHOR_SHARE), tokens)


def train_head(
    target: Decoder,
    training: Sequence[Transcript],
    held_out: Sequence[Transcript],
    sampling: Sampling,  # the job's, with nothing unset
    options: TrainOptions,
    engine: EngineOptions,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    device, seconds = target.device, 60 * options.minutes
    limits = batch_limits(target, engine.kv_cache_tokens, engine.max_requests)
    ids = torch.from_numpy(draft_vocabulary(training, target.spec.vocab)).to(device)

    def draws(transcript: Transcript) -> tuple[int, Sequence[float]]:
        key = noise_key(sampling.seed, transcript.row_index, transcript.sample_index)
        return key, kernel_settings(sampling)

    try:
        torch.manual_seed(0)
        with device:
            student = _STUDENTS[options.kind](target, ids)
        sizes = (sum(map(Tensor.numel, student.parameters())), len(ids), len(training))
        log.info("training {:,} parameters and a vocabulary of {:,}, on {:,} rows".format(*sizes))
        batches = Batches(target, student, limits, options.drafts)
        temperature = sampling.temperature or 0
        effort = fit(Updater(student, target, batches.shuffled(training), temperature), seconds)
        work = {"rows": len(training), "target_tokens": batches.target_tokens}
        allowed = max(_ESTIMATE_SECONDS, _ESTIMATE_SHARE * seconds)
        unseen = batches.in_order(held_out)
        result = estimate(student, target, unseen, options.drafts, draws, allowed)
    except torch.OutOfMemoryError as error:
        raise BatchspecError(
            f"training does not fit on {device}; lower engine.kv_cache_tokens from "
            f"{limits.tokens}: {error}"
        ) from None
    return finished_head(student, target, work, effort, result)


def finished_head(
    student: Student, target: Decoder, work: dict[str, int], effort: Effort, result: Estimate
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the config with the report, and the tensors on the host."""
    config, tensors = student.checkpoint()
    config[provenance.KEY] = provenance.describe(target) | {
        "training": work | asdict(effort),
        "held_out": {
            "rows": result.rows,
            "drafts": len(result.histogram) - 1,
            "mean_acceptance_length": acceptance_length(result.histogram),
            "acceptance_histogram": result.histogram,
        },
    }
    config["torch_dtype"] = str(target.dtype).removeprefix("torch.")
    stored = {
        name: tensor.detach().to("cpu", target.dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }
    return config, stored
