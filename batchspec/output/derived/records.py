"""The columns that a recipe or scoring writes in place of a completion."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from batchspec.core.completion import Completion, Record
from batchspec.output.derived.json_values import storage_type
from batchspec.output.schema import InputRow


class RecordColumns:
    def __init__(self, fields: list[pa.Field]) -> None:
        self.fields = fields

    def values(
        self, rows: Sequence[InputRow], completions: Sequence[Completion]
    ) -> Mapping[str, pa.Array]:
        records = [c.values if isinstance(c, Record) else {} for c in completions]
        return {
            field.name: pa.array(
                [record.get(field.name) for record in records], storage_type(field.type)
            ).cast(field.type)
            for field in self.fields
        }
