"""Patience with a server that a hundred array tasks call at once."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_WAITS = (1, 2, 4, 8, 16, 32, 64, 128)  # seconds; the Hub's rate limits last five minutes


def http_status(error: BaseException) -> int | None:
    """As httpx, requests and aiohttp report it."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def busy_status(error: BaseException | None) -> int | None:
    """The HTTP 429 or 5xx status behind an error, however it has been wrapped."""
    while error is not None:
        if (status := http_status(error)) and (status == 429 or status >= 500):
            return status
        error = error.__cause__ or error.__context__
    return None


def with_backoff(call: Callable[[], Result]) -> Result:
    for wait in _WAITS:
        try:
            return call()
        except Exception as error:
            if (status := busy_status(error)) is None:
                raise
        seconds = wait * (1 + random.SystemRandom().random())  # tasks must not retry in step
        log.warning("the server answered HTTP %d; trying again in %.0f s", status, seconds)
        time.sleep(seconds)
    return call()
