"""Offline batch generation with speculative decoding that never changes the text.

The names in `__all__` are the public API. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from batchspec.core.completion import Completion
from batchspec.core.errors import BatchspecError
from batchspec.core.sampling import Sampling

if TYPE_CHECKING:
    from batchspec.api import Engine

__all__ = ["BatchspecError", "Completion", "Engine", "Sampling"]


def __getattr__(name: str) -> Any:
    if name == "Engine":  # importing torch takes seconds, which many commands need not wait
        from batchspec.api import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
