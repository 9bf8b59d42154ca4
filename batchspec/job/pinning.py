"""What a job's text depends on: pinned settings and files, and the libraries' versions."""

from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from safetensors import SafetensorError, safe_open

from batchspec.config.job import JobConfig
from batchspec.config.keys import default_settings
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.digests import digest, sampled_digest
from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import NEUTRAL, with_defaults
from batchspec.output.manifest import Manifest
from batchspec.text.parsers.reasoning import MODEL_TAGS, THINK_TAGS, model_tags

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
# This many blocks of each weight file are hashed; hashing all of it would slow every start.
_WEIGHT_BLOCKS = 256
_LIBRARIES = ("batchspec", "torch", "triton", "transformers", "tokenizers", "pyarrow")


def job_checkpoint(manifest: Manifest) -> Checkpoint:
    """The job's model at its pinned commit, since a branch may move.

    The Hub is not contacted if that commit is cached.
    """
    name, commit = manifest.model, manifest.pinned["model.revision"]
    cached = Checkpoint.cached(name, commit, manifest.model_files) if commit else None
    return cached or Checkpoint.find(name, commit)


def moved_checkpoint(manifest: Manifest, name: str | None, *same: str) -> Checkpoint:
    """The job's model, or the one called `name`, if it agrees with the job on the keys `same`."""
    name = name or manifest.model
    checkpoint = job_checkpoint(manifest) if name == manifest.model else Checkpoint.find(name)
    files = pinned_files(checkpoint)
    for key in same:
        if files[key] != manifest.pinned[key]:
            what = key.removeprefix("model.").replace("_", " ")
            raise BatchspecError(f"{name} has another {what} than the one that the job ran with")
    return checkpoint


def resumed_config(config: JobConfig, manifest: Manifest) -> JobConfig:
    """Gives each setting that is newer than the job the value with which the job began.

    A setting that the user has changed from its default stays, and is then refused if it differs.
    """
    defaults = default_settings() if manifest.implied else {}
    for key in manifest.implied:
        section, name = key.split(".")
        options: Any = getattr(config, section, None)
        if not hasattr(options, name):  # The value is measured, as a digest is, and not set.
            continue
        if key not in defaults or getattr(options, name) == defaults[key]:
            config = replace(config, **{section: replace(options, **{name: manifest.pinned[key]})})
    tags = tuple(manifest.pinned["output.reasoning_tags"] or ())
    return _with_tags(config, next((known for known in MODEL_TAGS if known == tags), None))


def with_model_tags(config: JobConfig, checkpoint: Checkpoint) -> JobConfig:
    """Gives a new job its chat template's thinking tags, without loading the tokenizer."""
    file = checkpoint.folder / "chat_template.jinja"
    template = (
        config.prompt.chat_template
        or (file.is_file() and file.read_text("utf-8", "replace"))
        or checkpoint.read_json("tokenizer_config.json").get("chat_template")
        or checkpoint.processor_template
    )
    return _with_tags(config, model_tags(template))


def _with_tags(config: JobConfig, tags: tuple[str, str] | None) -> JobConfig:
    """Turns `output.reasoning` on, too, where nothing else would show where the thinking ends."""
    output = config.output
    unmarked = config.sampling.skip_special_tokens and config.prompt.chat is not False
    if (
        tags
        and not config.score
        and (output.reasoning_tags == THINK_TAGS if output.reasoning else unmarked)
    ):
        return replace(config, output=replace(output, reasoning=True, reasoning_tags=tags))
    return config


def pinned_settings(config: JobConfig, shard_count: int) -> dict[str, Any]:
    """The settings that can be pinned without reading the model."""
    source = asdict(config.input)
    del source["path"]  # files are pinned by content, so they may move
    del source["allow_partial"]  # The plan records which parts are read.
    return {
        **{f"input.{key}": value for key, value in source.items()},
        **{f"prompt.{key}": value for key, value in asdict(config.prompt).items()},
        **{
            f"sampling.{key}": value
            for key, value in asdict(config.sampling).items()
            if value is not None or key not in NEUTRAL
        },
        "sampling.columns": config.sampling_columns or None,
        "output.token_ids": config.output.token_ids,
        **{f"output.{key}": value for key, value in asdict(config.output.logprobs_config).items()},
        "output.reasoning": config.output.reasoning,
        "output.reasoning_tags": config.output.reasoning_tags,
        "output.tool_calls": config.output.tool_calls,
        "output.messages": config.output.messages,
        "output.prompt": config.output.prompt,
        "output.parse_json": config.output.parse_json,
        "score.column": config.score and config.score.column,
        "score.choices": config.score and config.score.choices,
        "model.kv_cache_dtype": config.model.kv_cache_dtype,
        "output.redo": config.output.redo,
        "shard.count": shard_count,
    }


def pinned_model(config: JobConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """The pinned values that depend on the model, except for its weights and dtype."""
    generation = checkpoint.read_json("generation_config.json")
    sampling = asdict(with_defaults(config.sampling, generation))
    files = pinned_files(checkpoint)
    files["model.quantization"] = files["model.quantization"] or config.model.quantization
    if config.prompt.version > 1:
        template = checkpoint.processor_template
        files["model.processor_template"] = digest(template) if template else None
        named = checkpoint.named_templates()
        files["model.named_templates"] = digest(named) if named else None
    return files | {f"sampling.{key}": value for key, value in sampling.items()}


def pinned_files(checkpoint: Checkpoint) -> dict[str, Any]:
    model_config = checkpoint.read_json("config.json")
    generation = checkpoint.read_json("generation_config.json")
    tokenizer = checkpoint.read_json("tokenizer_config.json")
    model_config.pop("transformers_version", None)
    templates = [tokenizer.pop("chat_template", None), _digests(checkpoint, "chat_template.jinja")]
    return {
        "model.revision": checkpoint.commit,
        "model.quantization": model_config.pop("quantization_config", None),
        "model.config": digest(model_config),
        "model.eos_token_id": generation.get("eos_token_id"),
        "model.tokenizer": digest([tokenizer, _digests(checkpoint, *_TOKENIZER_FILES)]),
        "model.chat_template": digest(templates),
    }


def pinned_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.commit is not None:
        return {"model.weights": checkpoint.commit}
    digests = []
    for path in checkpoint.weight_files():
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:
                digests.append(sampled_digest(file, path.stat().st_size, _WEIGHT_BLOCKS))
        except (SafetensorError, OSError) as error:  # a half-copied file must not be pinned
            raise BatchspecError(f"cannot read the weights in {path}: {error}") from error
    return {"model.weights": digest(digests)}


def installed_version(library: str) -> str | None:
    """A library's version, read without importing it."""
    try:
        return version(library)
    except PackageNotFoundError:  # batchspec itself may be run from a checkout.
        return None


def library_versions() -> dict[str, str | None]:
    """The versions that each part's footer records."""
    return {library: installed_version(library) for library in _LIBRARIES}


def _digests(checkpoint: Checkpoint, *names: str) -> dict[str, str]:
    paths = (checkpoint.folder / name for name in names)
    return {path.name: digest(path.read_bytes()) for path in paths if path.is_file()}
