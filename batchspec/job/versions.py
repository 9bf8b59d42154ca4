"""The versions of what is installed, read without importing any of it."""

from importlib.metadata import PackageNotFoundError, version

_LIBRARIES = ("batchspec", "torch", "triton", "transformers", "tokenizers", "pyarrow")


def installed_version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # run from a checkout
        return None


def library_versions() -> dict[str, str | None]:
    """Of the libraries that a part's footer records."""
    return {library: installed_version(library) for library in _LIBRARIES}
