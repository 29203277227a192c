"""How far one model's result is from another's."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_WIDE = 16
"""A narrower row may be near zero by chance."""


class Difference(NamedTuple):
    relative: float
    """The norm of the difference over that of the original."""
    worst_row: float
    """The same for the row, along the last axis, where it is largest."""
    words: str
    is_blank: bool = False
    """The original has no finite number but 0, so that a match proves nothing."""


def _mismatch(words: str) -> Difference:
    return Difference(math.inf, math.inf, words)


def arrays_of(result: object) -> Iterator[NDArray[Any]]:
    """Those of a tensor, a sequence or a map."""
    if isinstance(result, dict):
        yield from (np.array(list(part)) for part in (result, result.values()))
    elif isinstance(result, list):
        yield from (array for entry in result for array in arrays_of(entry))
    elif result is not None:
        yield np.asarray(result)


def _loses_its_floor(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """However low a floor is, it keeps a logarithm or a quotient finite."""
    floor = a.min()
    return bool(floor > 0 >= b.min() and (a == floor).sum() > max(3, a.size / 20))


def _row_norms(array: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    norms: NDArray[np.float64] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _of_numbers(expected: NDArray[Any], found: NDArray[Any]) -> Difference:
    a, gaps = expected.astype(np.float64), found.astype(np.float64)
    is_finite = np.isfinite(a)
    # Where the original gives NaN, nothing is promised.
    if (np.where(is_finite, ~np.isfinite(gaps), np.isinf(a) & (a != gaps))).any():
        return _mismatch("differs in which of its values are finite")
    if expected.dtype == np.float32 and _loses_its_floor(a, gaps):
        return _mismatch(f"falls below its floor of {a.min():.2g}")
    a[~is_finite] = gaps[~is_finite] = 0
    gaps -= a
    gap, largest = np.abs(gaps).max(), np.abs(a).max()
    words = f"differs by at most {gap:.1e}, of values up to {largest:.2g}"
    if not largest:
        return _mismatch(words) if gap else Difference(0.0, 0.0, words, is_blank=True)
    errors, sizes = _row_norms(gaps / largest), _row_norms(a / largest)
    relative = float(np.linalg.norm(errors) / np.linalg.norm(sizes))
    if expected.dtype.kind in "biu":  # A label may change for a small cause.
        return Difference(min(relative, np.count_nonzero(gaps) / gaps.size), 0.0, words)
    least = np.median(sizes[sizes > 0]) * (0.1 if a.size >= _WIDE * len(sizes) else 1)
    return Difference(relative, float((errors / np.maximum(sizes, least)).max()), words)


def difference(expected: object, found: object) -> Difference:
    ours, theirs = list(arrays_of(found)), list(arrays_of(expected))
    if (shapes := [list(a.shape) for a in ours]) != (right := [list(a.shape) for a in theirs]):
        return _mismatch(f"has shapes {shapes}, not {right}")
    pairs = [(a, b) for a, b in zip(theirs, ours, strict=True) if a.size]
    if any(a.dtype.kind in "OSU" and (a != b).any() for a, b in pairs):
        return _mismatch("has other strings")
    parts = [_of_numbers(a, b) for a, b in pairs if a.dtype.kind not in "OSU"]
    if not parts:
        return Difference(0.0, 0.0, "is equal", is_blank=not pairs)
    worst_row, is_blank = max(p.worst_row for p in parts), all(p.is_blank for p in parts)
    return max(parts)._replace(worst_row=worst_row, is_blank=is_blank)
