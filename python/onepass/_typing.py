"""Names for the types that cross the API. Frameworks are optional, so they cannot be spelled."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A NumPy array, a PyTorch CPU tensor or any other DLPack producer."""

DTypeLike: TypeAlias = Any
"""A type's name, or the type itself as NumPy, ml_dtypes or PyTorch has it."""

Out: TypeAlias = Any
"""An array for the first result, or a tuple with an array or None for each result."""
