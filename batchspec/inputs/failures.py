"""Tells a failure to read that will pass from one that the user must fix."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.retry import http_status

# By name, since each client library is optional: httpx, aiohttp, requests and botocore.
_NETWORK_ERRORS = {
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("ConnectionError", "Timeout", "ChunkedEncodingError", "ReadTimeoutError"),
}
_PASSING_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (Incomplete, _Unreadable):
        raise
    except Exception as error:  # filesystems and `datasets` pass on whatever their clients raise
        passing = next(filter(_will_pass, _chain(error)), None)
        cause = passing or error
        message = f"cannot read {what}: {' '.join(str(cause).split()) or type(cause).__name__}"
        raise (Incomplete if passing else _Unreadable)(message) from error


class _Unreadable(BatchspecError):
    """Its message already names the input."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _will_pass(error: BaseException) -> bool:
    if status := http_status(error):
        return status in (408, 429) or status >= 500
    return (
        isinstance(error, TimeoutError | socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)
        or any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
    )
