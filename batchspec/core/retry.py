"""Tells transient faults from permanent ones, for models and inputs alike, and retries them."""

import errno
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar, cast

import tenacity

from batchspec.core.errors import BatchspecError, Incomplete

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Errors are matched by class name because httpx, aiohttp, requests and botocore are all optional.
_NETWORK_ERRORS = {
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("ConnectionError", "Timeout", "ChunkedEncodingError", "ReadTimeoutError"),
    *("HTTPClientError", "IncompleteReadError"),
}
# Clients report these as connection errors, although only the user can fix them.
_SETUP_ERRORS = {"OfflineModeIsEnabled", "SSLCertVerificationError"}
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


def transient_cause(error: BaseException) -> BaseException | None:
    """Returns the fault behind `error` that may pass by itself, or None if there is none."""
    chain = list(_chain(error))
    # `datasets` drops the cause of its ConnectionError, and only names it in the message.
    if any(name in repr(cause) for cause in chain for name in _SETUP_ERRORS):
        return None
    return next(filter(_is_transient, chain), None)


def with_backoff(call: Callable[[], Result]) -> Result:
    """Retries `call` after transient faults, and raises the last one if they persist."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and transient_cause(error) is not None
        ),
        # The waits total 255 to 510 s, since the Hub's rate limits last five minutes. Their random
        # half keeps the tasks of an array from retrying in step.
        wait=tenacity.wait_exponential() + tenacity.wait_random_exponential(),
        stop=tenacity.stop_after_attempt(9),
        before_sleep=_log_retry,
        reraise=True,
    )
    return retrying(call)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns a failure to read `what` into Incomplete if it is transient, else into a refusal."""
    try:
        yield
    except (Incomplete, _Unreadable):
        raise
    except Exception as error:  # Filesystems and `datasets` pass on whatever their clients raise.
        transient = transient_cause(error)
        message = f"cannot read {what}: {one_line(transient or error)}"
        raise (Incomplete if transient else _Unreadable)(message) from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class _Unreadable(BatchspecError):
    """A refusal whose message already names the input, so an outer `reading` leaves it alone."""


def _log_retry(state: tenacity.RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    cause = transient_cause(error) or error
    # The text of an HTTP error holds the URL, which may be signed.
    status = http_status(cause)
    problem = f"the server answered HTTP {status}" if status else one_line(cause)
    log.warning("%s; trying again in %.0f s", problem, state.upcoming_sleep)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # `datasets` reports a failed download as a missing file, `from None`.
        is_final = error.__suppress_context__ and isinstance(error, BatchspecError)
        error = error.__cause__ or (None if is_final else error.__context__)


def _is_transient(error: BaseException) -> bool:
    if status := http_status(error):
        # S3 answers 409 to a conditional write that overlaps another, and asks for a retry.
        if status == 409:
            return "ConditionalRequestConflict" in str(error)
        return status in (408, 429) or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)
    return (
        isinstance(error, TimeoutError | socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS)
        or any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
    )


def http_status(error: BaseException) -> int | None:
    """httpx, requests and botocore keep the status on the response, and aiohttp on the error."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return cast(int | None, response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None
