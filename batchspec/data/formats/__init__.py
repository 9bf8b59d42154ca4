"""One module for each kind of input file."""

from batchspec.data.formats.parquet import Parquet
from batchspec.data.formats.protocol import FileFormat
from batchspec.errors import BatchspecError

_FORMATS: dict[str, FileFormat] = {".parquet": Parquet(), ".pq": Parquet()}


def is_data_file(name: str) -> bool:
    return name.lower().endswith(tuple(_FORMATS))


def format_of(name: str) -> FileFormat:
    for suffix, file_format in _FORMATS.items():
        if name.lower().endswith(suffix):
            return file_format
    raise BatchspecError(f"its name does not end in {', '.join(_FORMATS)}")
