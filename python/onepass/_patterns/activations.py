"""Names an activation by its operations and their constants, however a graph arranges them."""

import math
from collections.abc import Iterator

from onepass._patterns.polynomials import (
    NoNormalFormError,
    Polynomial,
    X,
    add,
    agree,
    as_number,
    call,
    constant,
    multiply,
    power,
)
from onepass._patterns.terms import FLOATS, Term, operand

_ONE = constant(1.0)
_CUBIC = multiply(math.sqrt(8 / math.pi), add(X, multiply(0.044715, X, X, X)))


def _sigmoids(x: Polynomial) -> list[Polynomial]:
    return [
        call("sigmoid", x),
        multiply(0.5, add(_ONE, call("tanh", multiply(0.5, x)))),
        power(add(_ONE, call("exp", multiply(-1.0, x))), -1),
    ]


_SPELLINGS: dict[str, list[Polynomial]] = {
    "silu": [multiply(X, sigmoid) for sigmoid in _sigmoids(X)],
    "gelu": [multiply(0.5, X, add(_ONE, call("erf", multiply(math.sqrt(0.5), X))))],
    "gelu_tanh": [multiply(X, sigmoid) for sigmoid in _sigmoids(_CUBIC)],
    "quick_gelu": [multiply(X, sigmoid) for sigmoid in _sigmoids(multiply(1.702, X))],
    "relu": [multiply(0.5, add(X, call("abs", X)))],
    "sigmoid": _sigmoids(X),
}
"""Besides the operation of the same name."""
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
FUNCTIONS = (
    *_SPELLINGS, *_EXPONENTS, "add", "sub", "mul", "div", "pow", "neg", "abs", "exp", "tanh", "erf",
)  # fmt: skip
"""The operations on single elements that an activation may be made of."""

_MOST_TERMS = 24
_TOLERANCES = {"float32": 1e-6, "float16": 5e-4, "bfloat16": 4e-3}
"""How far a product of rounded constants may be from the exact one."""


def _is_elementwise(term: Term) -> bool:
    return term.is_float_cast or (term.dtype in FLOATS and term.op in (*FUNCTIONS, "clamp"))


def _apply(term: Term, a: Polynomial, b: Polynomial = ()) -> Polynomial:
    match term.op:
        case "cast":
            return a
        case "add":
            return add(a, b)
        case "sub":
            return add(a, multiply(-1.0, b))
        case "neg":
            return multiply(-1.0, a)
        case "mul":
            return multiply(a, b)
        case "div":
            return multiply(a, power(b, -1))
        case "pow":
            return power(a, as_number(b))
        case "clamp" if (term.attrs["low"], term.attrs["high"]) == (0, math.inf):
            return call("relu", a)
    return power(a, _EXPONENTS[term.op]) if term.op in _EXPONENTS else call(term.op, a)


def _name(steps: list[Term], x: Term, tolerance: float) -> str | None:
    """The activation that these terms, from the last to the first, compute of x."""
    values = {x: X}
    try:
        for term in reversed(steps):
            arguments = (values[a] if a.number is None else constant(a.number) for a in term.args)
            values[term] = _apply(term, *arguments)
    except NoNormalFormError:
        return None
    for name, spellings in _SPELLINGS.items():
        if any(agree(values[steps[0]], exact, tolerance) for exact in (call(name, X), *spellings)):
            return name
    return None


def activations(root: Term, *, loosely: bool = False) -> Iterator[tuple[str, Term]]:
    """The name and the argument of the activation that ends at `root`, if one does.

    `loosely` also allows for constants that were rounded to 16 bits.
    """
    tolerance = _TOLERANCES["float32"]
    frontier = {root}
    steps: list[Term] = []
    while frontier and len(steps) < _MOST_TERMS:
        latest = max(frontier, key=lambda term: term.index)
        if not _is_elementwise(latest):
            return
        steps.append(latest)
        if loosely and any(a.number is not None for a in latest.args):
            tolerance = max(tolerance, _TOLERANCES[latest.dtype])
        frontier = frontier - {latest} | {a for a in latest.args if a.number is None}
        if len(frontier) == 1 and (name := _name(steps, x := next(iter(frontier)), tolerance)):
            yield name, operand(x)
            return
