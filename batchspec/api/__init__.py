"""The Python API."""

from batchspec.api.engine import Engine

__all__ = ["Engine"]
