"""Surveys what a job wrote: the distribution of each field, and the repetition in its texts."""

from dataclasses import dataclass

import pyarrow as pa

from batchspec.output.folder import indices
from batchspec.output.manifest import Manifest
from batchspec.output.report.cells import clipped
from batchspec.output.report.distribution import Distribution
from batchspec.output.report.examples import read_row
from batchspec.output.report.fields import LIKELIEST, REPEATS, fields_of, is_text, result_columns
from batchspec.output.report.loops import loop_period
from batchspec.output.report.repetition import Repeats, Repetition, TextPlace, text_hash
from batchspec.output.stores.location import Location

MOST_FIELDS = 40
_EXAMPLE_CHARACTERS = 400
_PROSE = ("completion", "reasoning")  # These are free text, however few and short their values.


@dataclass(frozen=True)
class TextField:
    name: str
    texts: int
    repeats: Repeats
    commonest: list[tuple[int, int, str]]  # the number of copies, a row's index, and the text
    looping: list[tuple[int, str]]  # a row's index, and the end of its text


class DataSurvey:
    def __init__(self, manifest: Manifest, repetition: Repetition) -> None:
        self._manifest, self._repetition = manifest, repetition
        self._parts: list[Location] = []
        self._fields: dict[str, Distribution] = {}
        self.left_out = set[str]()  # the fields beyond `MOST_FIELDS`

    def columns(self, schema: pa.Schema) -> list[str]:
        return result_columns(schema, len(self._manifest.input.schema))

    def add(self, path: Location, first: int, batch: pa.RecordBatch, columns: list[str]) -> None:
        """Takes the rows of `batch`, which starts at position `first` of the part at `path`."""
        if self._parts[-1:] != [path]:
            self._parts.append(path)
        row_indices, part = indices(batch)[0], len(self._parts) - 1
        for name, values, rows in fields_of(batch, columns):
            if self._manifest.has_completions and REPEATS.fullmatch(name):
                continue
            if name not in self._fields:
                if len(self._fields) == MOST_FIELDS:
                    self.left_out.add(name)
                    continue
                self._fields[name] = Distribution(values.type, self._choices(name))
            self._fields[name].add(values)
            if is_text(values.type) and not self._fields[name].is_choice:
                self._repetition.add(name, values, row_indices[rows], part, first + rows)

    def distributions(self) -> dict[str, Distribution]:
        return {
            name: field
            for name, field in self._fields.items()
            if field.present and (not is_text(field.kind) or self._is_labels(name, field))
        }

    def texts(self) -> list[TextField]:
        """Labels are left out, since they are meant to repeat."""
        return [
            self._text_field(name, field.present)
            for name, field in self._fields.items()
            if field.present and is_text(field.kind) and not field.is_choice
            if name in _PROSE or not self._is_labels(name, field)
        ]

    def _choices(self, name: str) -> list[str] | None:
        pinned = self._manifest.pinned
        if name == LIKELIEST:
            return list(pinned["score.choices"] or ())
        if name != "completion" or not self._manifest.has_completions:
            return None
        by_row = "choices" in (pinned["sampling.columns"] or {})
        return list(pinned["sampling.choices"] or ()) if by_row else pinned["sampling.choices"]

    def _is_labels(self, name: str, field: Distribution) -> bool:
        repeats = field.counts is not None and field.present >= 2 * len(field.counts)
        return field.is_categorical and (field.is_choice or repeats or name not in _PROSE)

    def _text_field(self, name: str, texts: int) -> TextField:
        repeats, commonest, looping = self._repetition.repeats(name), [], []
        for copies, place in repeats.commonest:
            row_index, text = self._text_at(name, place)
            commonest.append((copies, row_index, _shown(text)))
        for place in repeats.looping:
            row_index, text = self._text_at(name, place)
            period = loop_period(text) or len(text)
            looping.append((row_index, f"…{_shown(text[-max(3 * period, 60) :])}"))
        return TextField(name, texts, repeats, commonest, looping)

    def _text_at(self, name: str, place: TextPlace) -> tuple[int, bytes]:
        row = read_row(self._parts[place.part], place.position, self._manifest)
        fields = (
            values for own, values, _ in fields_of(row, self.columns(row.schema)) if own == name
        )
        texts = next(fields).drop_null().cast(pa.large_binary()).to_pylist()
        text = next(text for text in texts if text_hash(text) == place.hash)
        return row["row_index"][0].as_py(), text


def _shown(text: bytes) -> str:
    return clipped(text.decode(errors="ignore"), _EXAMPLE_CHARACTERS)
