"""Gives each of a sample's calls its own noise, in a way that no timing can change.

A call is named by what it asks, by the task that asks, and by how often that task has asked the
same before. A task is named by its parent, its function, and how many tasks of that function the
parent has started before. So the tasks that a library starts on its own do not move the names.
"""

import hashlib
import inspect
from collections import Counter
from functools import cached_property

_NAME_BYTES = 16


class Lineage:
    """The name of one task, and what that task has started and asked."""

    def __init__(self, name: bytes = b"", ordered: bool = True) -> None:
        self._name, self._ordered = name, ordered
        self._counts: Counter[bytes] = Counter()
        self._has_called = False

    def child(self, function: str) -> "Lineage":
        """Call it while the task is being created.

        `asyncio.as_completed` starts its tasks in an arbitrary order. They and their descendants
        then share one lineage, in which calls differ only by what they ask.
        """
        if not self._ordered:
            return self
        if _inside_as_completed():
            return self._unordered
        return Lineage(self._next(b"task " + function.encode()))

    def call(self, question: bytes) -> bytes:
        """The first call of a sample's own task has the empty name, whatever tasks it has started.

        So that call has the noise of a job without a recipe.
        """
        first = not (self._name or self._has_called)
        name, self._has_called = self._next(b"call " + question), True
        return b"" if first else name

    @cached_property
    def _unordered(self) -> "Lineage":
        return Lineage(self._next(b"unordered"), ordered=False)

    def _next(self, what: bytes) -> bytes:
        key = hashlib.blake2b(what, digest_size=_NAME_BYTES, key=self._name).digest()
        self._counts[key] += 1
        return hashlib.blake2b(b"%d" % self._counts[key], digest_size=_NAME_BYTES, key=key).digest()


def _inside_as_completed() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_qualname.partition(".")[0]
        if name in ("as_completed", "_AsCompletedIterator"):  # Python 3.13 has the second.
            return True
        frame = frame.f_back
    return False
