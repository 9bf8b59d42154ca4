"""Keeps README.md, the dataset card, current while any number of tasks write it without locks.

A card either names a shard that is unfinished or holds the whole job's counts. A task that has
named a shard checks that shard again before it exits. So the last card written is never stale.
"""

import hashlib
import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from batchspec.core.digests import digest
from batchspec.core.errors import BatchspecError
from batchspec.output.card.text import Contents, card_text
from batchspec.output.counts import COUNTS, row_counts
from batchspec.output.folder import OutputFolder, open_part, read_footer
from batchspec.output.manifest import Manifest
from batchspec.output.shards import Shard

log = logging.getLogger(__name__)

# The seal is the card's last line. Its checksum covers all that precedes it, and so tells a
# generated card from one that a person wrote or edited.
_SEAL = re.compile(rb"<!-- batchspec: ([\w ]+); an edited card is left alone; (\w+) -->\n\Z")


class _NotOurs(Exception):
    def __str__(self) -> str:
        return "someone else wrote or edited it. Delete it to get the job's own card"


class Card:
    """A job's dataset card. Its methods only warn if they fail, since no row depends on it."""

    def __init__(self, folder: OutputFolder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._path = folder.path / "README.md"
        self._warned: set[type[Exception]] = set()

    def mark_unfinished(self, shard: int) -> None:
        """Name `shard` as unfinished, reading no part. The caller must `settle` as it ends."""
        with self._warning():
            self._write(f"shard {shard}", None)

    def settle(self) -> None:
        """Write the counts if the job is complete, or else name an unfinished shard."""
        with self._warning():
            written = None
            while True:
                state, parts = self._state(), self._folder.list_parts()[0]
                complete = f"parts {digest(sorted(parts.items()))}"
                if state == complete:
                    return
                # The shard last named is the likeliest to be unfinished still.
                found = self._count(parts, first=written or state)
                if isinstance(found, Contents):
                    self._write(complete, found)
                    return
                if written == f"shard {found.index}":
                    return
                self._write(written := f"shard {found.index}", None)

    def _count(self, parts: Mapping[int, list[int]], first: str | None) -> Contents | Shard:
        """The whole job's contents, or a shard that is unfinished."""
        manifest, streamed = self._manifest, self._folder.stream_length()
        shards = manifest.shards
        random.Random().shuffle(shards)  # shards tend to finish in order
        shards.sort(key=lambda shard: (f"shard {shard.index}" != first, shard.index in parts))
        total, schema = Counter[str](), pa.schema([])
        for shard in shards:
            counts = Counter[str]()
            for number in parts.get(shard.index, ()):
                with open_part(self._folder.part_path(shard.index, number), manifest) as part:
                    counts.update(_part_counts(part))
                    schema = part.schema_arrow
            expected = len(manifest.rows_of(shard, streamed)) * manifest.samples
            if counts["rows"] != expected:
                return shard
            total.update(counts)
        return Contents(total, schema, schema.names[: len(manifest.input.schema)])

    def _state(self) -> str | None:
        """The state that the card's seal records, or None if there is no card."""
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            if self._path.is_symlink():
                raise _NotOurs from None
            return None
        seal = _SEAL.search(content)
        if seal is None or seal[2] != _checksum(content[: seal.start(2)]):
            raise _NotOurs
        return seal[1].decode()

    def _write(self, state: str, contents: Contents | None) -> None:
        text = card_text(self._manifest, contents)
        text += f"<!-- batchspec: {state}; an edited card is left alone; "
        content = text.encode(errors="backslashreplace")
        content += _checksum(content) + b" -->\n"
        self._folder.store.write(content, self._path.name, self._check_writable)

    def _check_writable(self) -> None:
        self._folder.confirm(self._manifest)
        self._state()  # This checks for a person's edit at the last possible moment.

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except (OSError, BatchspecError, _NotOurs) as error:
            if type(error) not in self._warned:
                self._warned.add(type(error))
                log.warning(
                    "%s is not updated: %s. Meanwhile, load_dataset finds every row in %s.",
                    self._path,
                    error,
                    self._folder.data,
                )


def _checksum(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).hexdigest().encode()


def _part_counts(part: pq.ParquetFile) -> dict[str, int]:
    footer, rows = read_footer(part), part.metadata.num_rows
    kept = {"kept": rows if "kept_from" in footer else 0}
    if footer.get("rows") == rows:
        return {name: footer.get(name, 0) for name in COUNTS} | kept
    # A part without a matching footer was rewritten by another tool, so its rows are counted.
    return row_counts(part.read(["finish_reason", "completion_tokens"])) | kept
