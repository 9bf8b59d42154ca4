"""Arrow IPC streams, as `save_to_disk` writes them, and Arrow IPC files."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa

from batchspec.core.digests import whole_digest
from batchspec.inputs.columns import unify
from batchspec.inputs.formats.batching import rebatch
from batchspec.inputs.formats.protocol import Chunk, Scan, Tally, Wanted

_FILE_MAGIC = b"ARROW1"


class Arrow:
    seeks = True

    def fingerprint(self, file: BinaryIO, size: int) -> str:
        return whole_digest(file)

    def scan(self, file: BinaryIO) -> Scan[pa.Schema]:
        schema, batches = _open(file)
        return Scan(Tally(sum(map(len, batches))), schema.names, schema)

    def schema(self, files: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
        return unify(files)

    def read(self, file: BinaryIO, schema: pa.Schema, wanted: Wanted) -> Iterator[Chunk]:
        start = 0
        for batch in _open(file)[1]:
            if wanted(start, start + len(batch)):
                yield from rebatch([batch], start, wanted)
            start += len(batch)


def _open(file: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file, options=options)
    return stream.schema, stream
