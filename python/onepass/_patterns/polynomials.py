"""A normal form for functions of one value, in which order and grouping make no difference.

A polynomial's variables are x and functions of other polynomials. No term is ever dropped, and
none cancels another, since `(x + c) - c` is a way to round.
"""

import math
from collections.abc import Iterable

Factor = tuple[str, "Polynomial"]
"""A function's name, and its argument."""
Polynomial = tuple[tuple[tuple[Factor, ...], float], ...]
"""Sorted terms, each with its sorted factors and its coefficient."""

X: Polynomial = (((("x", ()),), 1.0),)
_MOST_TERMS = 4
_MOST_FACTORS = 4
_LARGEST = 1024.0
"""A step with a larger or smaller coefficient may be there to overflow or to underflow."""


class NoNormalFormError(Exception):
    """The function is too long or too delicate to be rearranged."""


def _collected(terms: Iterable[tuple[tuple[Factor, ...], float]]) -> Polynomial:
    found: dict[tuple[Factor, ...], float] = {}
    for factors, coefficient in terms:
        so_far = found.get(factors, 0.0)
        is_tame = 1 / _LARGEST <= abs(coefficient) <= _LARGEST and len(factors) <= _MOST_FACTORS
        if not is_tame or so_far * coefficient < 0:
            raise NoNormalFormError
        found[factors] = so_far + coefficient
    if len(found) > _MOST_TERMS:
        raise NoNormalFormError
    return tuple(sorted(found.items()))


def constant(number: float) -> Polynomial:
    return _collected([((), number)])


def as_number(a: Polynomial) -> float | None:
    return a[0][1] if len(a) == 1 and not a[0][0] else None


def call(function: str, a: Polynomial) -> Polynomial:
    return ((((function, a),), 1.0),)


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected(a + b)


def multiply(*factors: Polynomial | float) -> Polynomial:
    product = constant(1.0)
    for factor in factors:
        terms = factor if isinstance(factor, tuple) else constant(factor)
        product = _collected((tuple(sorted(f + g)), c * d) for f, c in product for g, d in terms)
    return product


def power(a: Polynomial, exponent: float | None) -> Polynomial:
    number = as_number(a)
    if number is not None and exponent in (-1, -0.5, 0.5) and number > 0:
        return constant(math.pow(number, exponent))
    if exponent == -1:
        return call("reciprocal", a)
    if exponent in (1, 2, 3):
        return multiply(*[a] * int(exponent))
    raise NoNormalFormError


def agree(found: Polynomial, exact: Polynomial, tolerance: float) -> bool:
    """Whether they have the same terms, with the coefficients that any type holds exactly equal.

    The other coefficients may differ by the relative `tolerance`.
    """

    def is_near(c: float, d: float) -> bool:
        return c == d if math.log2(abs(d)).is_integer() else abs(c / d - 1) <= tolerance

    return len(found) == len(exact) and all(
        is_near(c, d)
        and [name for name, _ in f] == [name for name, _ in g]
        and all(agree(a, b, tolerance) for (_, a), (_, b) in zip(f, g, strict=True))
        for (f, c), (g, d) in zip(found, exact, strict=True)
    )
