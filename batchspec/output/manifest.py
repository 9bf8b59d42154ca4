"""The manifest records what a job's output depends on. The first task writes it, once."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from batchspec.core.errors import BatchspecError
from batchspec.core.options import MAX_ROWS, MAX_SHARDS, LogprobsConfig, ModelOptions
from batchspec.core.retry import one_line
from batchspec.core.sampling import Sampling
from batchspec.core.schema import whole
from batchspec.inputs.plan import InputPlan
from batchspec.output.origin import Origin
from batchspec.output.shards import GENERATION_COST, KeptRows, Shard
from batchspec.text.options import PromptOptions

FORMAT_VERSION = 2
# Each key that was pinned after the first release is listed here, with the value that gives the
# behaviour of a job whose manifest lacks it. This is not always the key's default for a new job.
ADDED_KEYS: dict[str, Any] = {
    "prompt.version": 1,
    "prompt.sanitize_control_tokens": False,
    "prompt.parse_json": False,
    "sampling.skip_special_tokens": True,
    "sampling.max_thinking_tokens": None,
    **dict.fromkeys(("model.processor_template", "model.named_templates"), None),
    **dict.fromkeys(("input.rows", "prompt.tools", "prompt.chat_template"), None),
    **dict.fromkeys(("output.tool_calls", "output.messages", "output.prompt"), False),
    "output.parse_json": None,
    **dict.fromkeys(("recipe.function", "recipe.file", "recipe.args", "recipe.columns"), None),
    **dict.fromkeys(("score.column", "score.choices"), None),
}
_DIGESTS = (
    *("model.config", "model.weights", "recipe.file"),
    *("model.tokenizer", "model.chat_template", "model.processor_template"),
    "model.named_templates",
)
# Commands read these pinned keys one by one. Options classes check the others that they read.
_READ_KEYS: dict[str, Any] = {
    **dict.fromkeys(("model.config", "model.weights", "model.tokenizer"), str),
    **dict.fromkeys(("model.chat_template", "model.dtype"), str),
    **dict.fromkeys(("model.revision", "input.format", "input.dataset"), str | None),
    **dict.fromkeys(("prompt.column", "prompt.template", "prompt.system"), str | None),
    **dict.fromkeys(("prompt.tools", "prompt.chat_template"), str | None),
    **dict.fromkeys(("model.quantization", "model.eos_token_id"), Any),
    **dict.fromkeys(("output.token_ids", "output.reasoning"), bool),
    "output.reasoning_tags": tuple[str, str] | None,
    "sampling.columns": dict[str, str] | None,
}
_LONGEST_SHOWN = 100  # characters of a setting's value


@dataclass(frozen=True)
class Manifest:
    created: datetime  # Chat templates see this date, so a resumed job renders alike.
    # The model and revision are as the user gave them; `pinned` has what they resolved to.
    model: str
    model_revision: str | None
    # These are all of the model's files but the weights. A task that has them cached need not
    # contact the Hub.
    model_files: list[str]
    pinned: dict[str, Any]  # Settings by dotted key. A run that differs in any is refused.
    input: InputPlan
    kept: KeptRows | None = None
    origin: Origin | None = None  # Only the card and the report use it. Format 1 has none.
    # The stored manifest lacks these keys, so `pinned` has their values from `ADDED_KEYS`.
    implied: frozenset[str] = frozenset()
    version: int = FORMAT_VERSION

    @property
    def job_id(self) -> str:
        """The creation time identifies a job, even if its folder is moved."""
        return self.created.isoformat()

    @property
    def shards(self) -> list[Shard]:
        count = self.pinned["shard.count"]
        return [Shard(index, count) for index in range(count)]

    @property
    def samples(self) -> int:
        """The number of output rows for each input row."""
        return int(self.pinned["sampling.n"])

    @property
    def has_completions(self) -> bool:
        """A recipe or scoring writes columns of its own, and keeps no prompt's completion."""
        return not any(self.pinned[k] for k in ("recipe.function", "score.column", "score.choices"))

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{f.name: self.pinned[f"sampling.{f.name}"] for f in fields(Sampling)})

    @property
    def prompt(self) -> PromptOptions:
        names = (field.name for field in fields(PromptOptions))
        return PromptOptions(**{name: self.pinned[f"prompt.{name}"] for name in names})

    def rows_of(self, shard: Shard, streamed: int | None = None) -> range:
        """A shard's input rows. `streamed` is a stream's length, once a task has seen its end."""
        limits = [n for n in (self.pinned["input.limit"], streamed) if n is not None]
        return shard.rows(self.input.rows, min(limits, default=None), self.kept)

    def job_rows(self, streamed: int | None) -> int:
        """The whole job's count of input rows; an upper bound until a stream's end is seen."""
        return len(self.rows_of(Shard(0, 1), streamed))

    def is_counted(self, streamed: int | None) -> bool:
        """Whether the job's count of rows is known. A stream's is not until its end is seen."""
        return self.input.rows is not None or streamed is not None

    def output_rows(self, streamed: int | None) -> int:
        """The count of rows in the complete output; an upper bound unless `is_counted`."""
        return self.job_rows(streamed) * self.samples

    def shortfall(self, done: int, streamed: int | None) -> str:
        """Says how far an unfinished job has come, as in "3 of 12 rows"."""
        total = f"{self.output_rows(streamed):,}" if self.is_counted(streamed) else "its"
        return f"{done:,} of {total} rows"

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        return [
            _change(key, repr(self.pinned.get(key)), repr(value))
            for key, value in json.loads(json.dumps(settings)).items()
            if self.pinned.get(key) != value
        ]

    def to_json(self) -> str:
        content = {
            "format_version": FORMAT_VERSION,
            "created": self.created.isoformat(),
            "model": self.model,
            "model_revision": self.model_revision,
            "model_files": self.model_files,
            "pinned": self.pinned,
            "input": self.input.to_json(),
            **({"kept": asdict(self.kept)} if self.kept else {}),
            **({"origin": asdict(self.origin)} if self.origin else {}),
        }
        return json.dumps(content, indent=1)

    @classmethod
    def from_json(cls, text: bytes, where: str) -> "Manifest":
        try:
            content = json.loads(text)
            whole(1).check("format_version", version := content["format_version"])
            if version <= FORMAT_VERSION:
                implied = {k: v for k, v in ADDED_KEYS.items() if k not in content["pinned"]}
                manifest = cls(
                    created=datetime.fromisoformat(content["created"]),
                    model=content["model"],
                    model_revision=content["model_revision"],
                    model_files=content["model_files"],
                    pinned=content["pinned"] | implied,
                    input=InputPlan.from_json(content["input"]),
                    kept=KeptRows(**content["kept"]) if "kept" in content else None,
                    origin=Origin.from_json(content["origin"]) if "origin" in content else None,
                    implied=frozenset(implied),
                    version=version,
                )
                _validate(manifest)
                return manifest
        except (
            ValueError,
            KeyError,
            TypeError,
            OSError,
            RecursionError,
            pa.ArrowException,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
            raise BatchspecError(
                f"{where} is damaged, or is not a batchspec manifest: {cause}"
            ) from error
        raise BatchspecError(
            f"{where} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade batchspec"
        )


def _validate(manifest: Manifest) -> None:
    """Raises if a value that a command relies on is missing or of the wrong kind."""
    pinned = manifest.pinned
    values = [(key, pinned[key], kind) for key, kind in _READ_KEYS.items()]
    values += [("model", manifest.model, str), ("model_files", manifest.model_files, list[str])]
    values += [("model_revision", manifest.model_revision, str | None)]
    for key, value, kind in values:
        try:
            TypeAdapter(kind).validate_json(json.dumps(value), strict=True)
        except ValueError:
            raise ValueError(f"{key} is {value!r}") from None
    whole(1).check("prompt.version", pinned["prompt.version"])
    whole(1, MAX_SHARDS).check("shard.count", pinned["shard.count"])
    if pinned["input.limit"] is not None:
        whole(0, MAX_ROWS).check("input.limit", pinned["input.limit"])
    if manifest.kept:
        whole(0, MAX_ROWS).check("kept.rows", manifest.kept.rows)
        whole(1, GENERATION_COST).check("kept.cost", manifest.kept.cost)
    # Each options class validates its values as it is built.
    ModelOptions(name=manifest.model, dtype=pinned["model.dtype"])
    LogprobsConfig(**{f.name: pinned[f"output.{f.name}"] for f in fields(LogprobsConfig)})
    _ = manifest.sampling, manifest.prompt


def _change(key: str, was: str, now: str) -> str:
    if key in _DIGESTS or max(len(was), len(now)) > _LONGEST_SHOWN:
        return f"{key} has changed"
    return f"{key} was {was} and is now {now}"
