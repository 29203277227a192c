"""The memory that onepass keeps between calls."""

from onepass import _core


def release_memory() -> int:
    """Frees the memory of large results that is kept for reuse. Returns how many bytes that was."""
    return _core.release_memory()
