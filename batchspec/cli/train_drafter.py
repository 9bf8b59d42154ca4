"""`job=train_drafter`: fit a draft head to the rows that a job has written so far."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from batchspec.config.train import TrainConfig
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.job.launch.environment import use_local_triton_cache
from batchspec.job.pinning import pinned_files, pinned_weights
from batchspec.output.folder import OutputFolder
from batchspec.output.head_folder import HeadFolder
from batchspec.output.manifest import Manifest
from batchspec.output.transcripts import TranscriptReader

log = logging.getLogger(__name__)

_REPORT = "batchspec"  # the key of the training report in the head's config
# Even the smallest models train on fewer tokens a minute, so reading more would be wasted.
_TOKENS_A_MINUTE = {"cuda": 8_000_000, "cpu": 100_000}
_TOKENS_READ = (500_000, 200_000_000)


def train_drafter(config: TrainConfig) -> None:
    source, head = OutputFolder(config.source), HeadFolder(config.output)
    manifest = None if config.source.is_file() else source.manifest()
    if manifest is None:
        raise BatchspecError(
            f"input.path={config.source} holds no job: give the output.dir of a job=generate"
        )
    if not manifest.has_completions:
        raise BatchspecError(
            f"{config.source} holds a recipe's or scoring's rows, not completions to learn from"
        )
    config.refuse_others(manifest.pinned)
    model = config.model(manifest.model, manifest.pinned["model.revision"])
    if source.is_in_data(config.output):
        raise BatchspecError(f"{source.data} is for the job's rows; give a new folder for the head")
    head_settings = {
        "job": manifest.job_id,
        "model.name": os.path.normpath(model.name),
        "input.limit": config.limit,
        "drafter": config.train.kind,
        "drafter.tokens": config.train.drafts,
        "train.minutes": config.train.minutes,
    }
    if (saved := head.config()) is not None:
        _refuse_another_head(head, saved, head_settings)
        print(f"the head in {head.path} is already trained: {_summary(saved[_REPORT])}")
        return
    try:
        checkpoint = Checkpoint.find(model.name, model.revision)
    except BatchspecError as error:
        if model.name != manifest.model:
            raise
        raise BatchspecError(f"the job's {error}. If it has moved, set model.name.") from error
    _check_model(checkpoint, manifest, source)
    use_local_triton_cache(os.environ)

    # Importing torch and transformers takes seconds, which the paths above need not wait.
    from safetensors.torch import save_file

    from batchspec.device.choice import choose_device, on_device
    from batchspec.models.config import read_spec
    from batchspec.models.decoder import Decoder
    from batchspec.models.load import choose_dtype, load_model
    from batchspec.models.quantization import with_precision
    from batchspec.models.spec import require_fused
    from batchspec.training.trainer import train_head
    from batchspec.training.windows import split, usable
    from batchspec_kernels.device import is_hopper

    device = choose_device(config.engine.device)
    if manifest.pinned["model.quantization"] == "fp8" and is_hopper(device):
        model = replace(model, quantization="fp8")  # it may not fit otherwise
    spec = with_precision(read_spec(checkpoint), model)
    require_fused(spec, "job=train_drafter")
    least, most = _TOKENS_READ
    wanted = int(min(max(config.train.minutes * _TOKENS_A_MINUTE[device.type], least), most))
    transcripts = TranscriptReader(source, manifest, checkpoint.tokenizer()).read(
        wanted, config.limit
    )
    training, held_out = split(usable(transcripts, spec))
    head.create()
    as_generated = model.dtype == "auto" and device.type == "cuda"
    dtype = manifest.pinned["model.dtype"] if as_generated else model.dtype
    target = load_model(spec, checkpoint, choose_dtype(dtype, spec, device), device, False)
    assert isinstance(target, Decoder)
    with on_device(device):
        settings, weights = train_head(
            target, training, held_out, manifest.sampling, config.train, config.engine
        )
    settings[_REPORT]["settings"] = head_settings
    head.save(settings, partial(save_file, weights, metadata={"format": "pt"}))
    _refuse_another_head(head, saved := head.config() or {}, head_settings)
    print(f"the head is in {head.path}: {_summary(saved[_REPORT])}")
    print(f"To use it: drafter={config.train.kind} drafter.name={head.path}")


def _check_model(checkpoint: Checkpoint, manifest: Manifest, source: OutputFolder) -> None:
    """Refuse a model whose tokenizer or chat template is not the job's.

    Other weights only get a warning, because the labels come from the target itself.
    """
    now = pinned_files(checkpoint) | pinned_weights(checkpoint)
    changed = {key for key, value in now.items() if value != manifest.pinned[key]}
    if changed & {"model.tokenizer", "model.chat_template"}:
        raise BatchspecError(
            f"{checkpoint.name} has another tokenizer or chat template than {manifest.model}, "
            f"which wrote {source.path}"
        )
    if changed & {"model.config", "model.weights"}:
        log.warning(
            "%s was written by other weights (%s), so the estimate of acceptance is approximate",
            source.path,
            manifest.model,
        )


def _refuse_another_head(
    head: HeadFolder, saved: Mapping[str, Any], head_settings: dict[str, Any]
) -> None:
    report = saved.get(_REPORT)
    earlier = report.get("settings") if isinstance(report, dict) else None
    if earlier != head_settings:
        what = "another model"
        if isinstance(earlier, dict):
            key = next(
                (key for key in head_settings if earlier.get(key) != head_settings[key]), "job"
            )
            what = f"a head trained with {key}={earlier.get(key)}"
        raise BatchspecError(f"output.dir={head.path} holds {what}; give a new folder for the head")


def _summary(report: Mapping[str, Any]) -> str:
    held_out, training = report["held_out"], report["training"]
    length = held_out["mean_acceptance_length"]
    return (
        f"acceptance length {'unknown' if length is None else f'{length:.2f}'} with "
        f"{held_out['drafts']} drafts on {held_out['rows']:,} held-out rows, after "
        f"{training['tokens']:,} tokens from {training['rows']:,} rows "
        f"in {training['seconds']:.0f} s"
    )
