"""Arithmetic on sizes. A product is one symbol, whose name is its factors, such as "12*batch"."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from onepass._patterns.terms import Size

_MOST_FACTORS = 8


def symbol(name: str | bytes) -> str | None:
    """A name that a model gives to a size, such that it is not taken for a product."""
    text = (name if isinstance(name, str) else repr(name)).replace("*", " times ")
    return f"size {text}" if text.isdecimal() else text or None


def _factors(sizes: Iterable[Size]) -> tuple[int, Counter[str]]:
    parts = [part for size in sizes for part in str(size).split("*")]
    number = math.prod(int(part) for part in parts if part.isdecimal())
    return number, Counter(part for part in parts if not part.isdecimal())


def quotient(dividend: Sequence[Size], divisor: Sequence[Size]) -> Size:
    """Of two products of sizes. None unless it is known to be whole."""
    if any(size is None or (isinstance(size, int) and size < 0) for size in (*dividend, *divisor)):
        return None
    (whole, had), (part, has) = _factors(dividend), _factors(divisor)
    if not part or whole % part or has - had or had.total() > _MOST_FACTORS or whole >= 2**62:
        return None
    number, symbols = whole // part, sorted((had - has).elements())
    if not (number and symbols):
        return number
    return "*".join(symbols if number == 1 else [str(number), *symbols])


def product(sizes: Sequence[Size]) -> Size:
    return quotient(sizes, ())


def reshaped(old: Sequence[Size] | None, target: Sequence[Size], copies_zero: bool) -> list[Size]:
    new = [
        (old[axis] if old and axis < len(old) else None) if size == 0 and copies_zero else size
        for axis, size in enumerate(target)
    ]
    rest = None if old is None else quotient(old, [size for size in new if size != -1])
    return [rest if size == -1 else size for size in new]


def broadcast(lead: Sequence[Size], other: Sequence[Size], *, presumes: bool) -> list[Size]:
    """Either of two different symbols may be 1. With `presumes`, the result has that of `lead`."""

    def size(a: Size, b: Size) -> Size:
        if a == 1 or (isinstance(b, int) and b != 1):
            return b
        return a if b in (1, a) or isinstance(a, int) or presumes else None

    return [size(*pair) for pair in itertools.zip_longest(lead[::-1], other[::-1], fillvalue=1)][
        ::-1
    ]
