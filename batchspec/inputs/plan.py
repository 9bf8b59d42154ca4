"""The record of a job's input. It defines `row_index`, and so the shards and the limit."""

import base64
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from batchspec.core.options import MAX_ROWS
from batchspec.inputs.columns import stored_type

# A job reads its input as it was planned, whatever a newer release would make of the same files.
# So each field that changes the reading has a default, which is how plans without it were read.
PLAN_VERSION = 2


@dataclass(frozen=True)
class Span:
    """Holds the digest of the bytes that store some consecutive rows of a file."""

    first_row: int
    rows: int
    offset: int
    size: int
    digest: str


@dataclass(frozen=True)
class InputFile:
    name: str  # It is relative to the input's root, which may move between runs.
    size: int
    rows: int
    fingerprint: str
    dialect: str | None = None  # It says which variant of its format the file is, such as `spark`.
    # These columns come from folder names such as `language=de`.
    partition: dict[str, str | None] = field(default_factory=dict)
    # Only a part of another job's output has these: its least and greatest `row_index`.
    row_bounds: tuple[int, int] | None = None
    # Each time that a job continues a grown input, the new parts form a wave, counted from 1. Rows
    # are numbered wave by wave, so the older ones keep their numbers.
    wave: int | None = None
    # A large Parquet file's fingerprint only samples it. So the plan also has digests of its row
    # groups and, if the file is local, its mtime in nanoseconds.
    spans: tuple[Span, ...] = field(default=(), compare=False)
    modified: int | None = field(default=None, compare=False)

    def same_content(self, other: "InputFile") -> bool:
        """Ignores the name, and spans that only one of the two plans has."""
        ours = {(span.offset, span.size): span for span in self.spans}
        spans_agree = all(ours.get((span.offset, span.size), span) == span for span in other.spans)
        return spans_agree and replace(other, name=self.name) == self

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, {}, ())}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "InputFile":
        file = _FILE.validate_json(json.dumps(data), strict=True)
        if not 0 <= file.rows <= MAX_ROWS:
            raise ValueError(f"{file.name} has {file.rows} rows")
        return file


_FILE = TypeAdapter(InputFile)


@dataclass(frozen=True)
class InputPlan:
    schema: pa.Schema
    files: tuple[InputFile, ...] | None  # A stream, which cannot be counted, has None.
    # A Hub dataset records the commit that its name resolved to, and its Parquet files' folder.
    commit: str | None = None
    root: str | None = None
    fingerprint: str | None = None  # Only a stream of local files has one.
    version: int = PLAN_VERSION

    @property
    def rows(self) -> int | None:
        return None if self.files is None else sum(file.rows for file in self.files)

    @property
    def of_parts(self) -> bool:
        """Tells whether the rows are another job's, which are not numbered as they are stored."""
        return any(file.row_bounds for file in self.files or ())

    def has_files_of(self, other: "InputPlan") -> bool:
        """Tells whether this plan begins with the files of `other`."""
        ours, theirs = ([file.fingerprint for file in p.files or ()] for p in (self, other))
        return ours[: len(theirs)] == theirs

    def difference(self, other: "InputPlan") -> str | None:
        """Says how the current job's plan, `other`, differs from this one, ignoring file names."""
        if not self.schema.equals(other.schema):
            return (
                f"the columns {self.schema.names} and {other.schema.names} differ in name or type"
            )
        if self.rows != other.rows or len(self.files or ()) != len(other.files or ()):
            return f"that one is {self._size()}, and this one {other._size()}"
        for ours, theirs in zip(self.files or (), other.files or (), strict=True):
            if not ours.same_content(theirs):
                return f"the content of {ours.name} differs"
        if (self.commit, self.fingerprint) != (other.commit, other.fingerprint):
            return "the dataset's revision or files differ"
        return None

    def _size(self) -> str:
        if self.files is None:
            return "a stream"
        return f"{self.rows:,} rows in {len(self.files):,} file{'s' * (len(self.files) != 1)}"

    def to_json(self) -> dict[str, Any]:
        return {
            # "columns" is for people to read; only "schema" is read back.
            "columns": {field.name: str(stored_type(field.type)) for field in self.schema},
            "schema": base64.b64encode(self.schema.serialize()).decode(),
            "files": None if self.files is None else [file.to_json() for file in self.files],
            "commit": self.commit,
            "root": self.root,
            "fingerprint": self.fingerprint,
            "version": self.version,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "InputPlan":
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(data["schema"])))
        files = None if data["files"] is None else tuple(map(InputFile.from_json, data["files"]))
        if (version := data.get("version", 1)) > PLAN_VERSION:
            raise ValueError(f"its input plan has version {version}; upgrade batchspec")
        if not all(isinstance(data[key], str | None) for key in ("commit", "root", "fingerprint")):
            raise ValueError("its input's commit, root or fingerprint is not text")
        return cls(schema, files, data["commit"], data["root"], data["fingerprint"], version)
