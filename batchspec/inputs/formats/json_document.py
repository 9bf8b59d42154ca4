"""Finds the rows of a JSON document, holding little more than one of them at a time."""

import json
import re
from collections.abc import Iterator

from batchspec.core.errors import BatchspecError
from batchspec.inputs.formats.batching import Record
from batchspec.inputs.formats.protocol import MAX_DEPTH, MAX_ROW_SIZE, TOO_LARGE
from batchspec.inputs.formats.text_file import BLANK, TextFile

TOO_DEEP = f"the row is nested more deeply than the limit of {MAX_DEPTH} levels"

_BLOCK = 2**16
_TOKEN = 16  # a number, literal or escape that the buffer cuts short fails this near its end
_NOT_BLANK = re.compile(f"[^{BLANK}]")
# It only finds where a value ends. Faults that leave that clear are the row's own.
_skim = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode


class JsonDocument:
    """A top-level array, or values one after another.

    After a syntax error nothing says where the next row starts, so the file is refused.
    """

    def __init__(self, file: TextFile, read: str) -> None:
        self._text, self._buffer, self._at = file.text, read, 0
        self._line = file.skipped + 1

    def records(self) -> Iterator[Record[str]]:
        if self._next() != "[":
            while self._next():
                yield self._value()
            return
        self._advance(self._at + 1)
        while self._next() not in ("]", ""):
            yield self._value()
            if self._next() == ",":
                self._advance(self._at + 1)
            elif self._next() not in ("]", ""):
                raise self._refusal("a comma or ] is missing")
        if not self._next():
            raise self._refusal("the file ends before its array does")
        self._advance(self._at + 1)
        if self._next():
            raise self._refusal("more follows the array")

    def _next(self) -> str:
        """Moves to the next character that is not blank, and returns it."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _value(self) -> Record[str]:
        while True:
            try:
                end = _skim(self._buffer, self._at)[1]
            except RecursionError:
                raise self._refusal(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut = error.pos + _TOKEN > len(self._buffer) or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._refusal(f"invalid JSON: {error.msg.removesuffix(' at')}") from None
                continue
            if end - self._at > MAX_ROW_SIZE:
                raise self._refusal(TOO_LARGE)
            if end + _TOKEN <= len(self._buffer) or not self._read_more():
                record = self._line, end - self._at, self._buffer[self._at : end]
                self._advance(end)
                return record

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_SIZE + _TOKEN:
            raise self._refusal(TOO_LARGE)
        # Doubling keeps the repeated attempts at a long row linear in its length.
        if more := self._text.read(max(_BLOCK, min(held, MAX_ROW_SIZE - held))):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refusal(self, problem: str) -> BatchspecError:
        return BatchspecError(
            f"line {self._line}: {problem}. If it has one object a line, set input.format=jsonl"
        )
