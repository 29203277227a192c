"""Names an activation by its values, however a graph spells it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onepass._patterns.terms import FLOATS, Term, operand

_erf = np.vectorize(math.erf)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
}
FUNCTIONS: dict[str, Callable[..., Any]] = _ACTIVATIONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": _erf,
}

_LARGE = np.geomspace(10, 1e30, 30)
POINTS = np.concatenate([-_LARGE, np.linspace(-9, 9, 145), _LARGE])
"""Where activations are compared: far enough out to show a clamp."""
_MOST_TERMS = 24
_TOLERANCES = {"float32": 4e-7, "float16": 5e-4, "bfloat16": 4e-3}


@functools.cache
def _expected() -> Any:
    with np.errstate(all="ignore"):
        return np.array([function(POINTS) for function in _ACTIVATIONS.values()])


def name_of(values: Any, dtype: str = "float32") -> str | None:
    """The activation that has these values at `POINTS`, as nearly as constants of `dtype` allow."""
    with np.errstate(all="ignore"):
        errors = (np.abs(values - _expected()) / np.maximum(1, np.abs(_expected()))).max(-1)
    return [*_ACTIVATIONS][errors.argmin()] if errors.min() <= _TOLERANCES[dtype] else None


def _is_elementwise(term: Term) -> bool:
    return term.is_float_cast or (term.dtype in FLOATS and term.op in (*FUNCTIONS, "clamp"))


def _evaluate(steps: list[Term], x: Term) -> Any:
    values: dict[Term, Any] = {x: POINTS}
    with np.errstate(all="ignore"):
        for term in reversed(steps):
            arguments: list[Any] = [values.get(argument, argument.number) for argument in term.args]
            if term.op == "clamp":
                values[term] = np.clip(arguments[0], term.attrs["low"], term.attrs["high"])
            else:
                values[term] = FUNCTIONS.get(term.op, np.asarray)(*arguments)
    return values[steps[0]]


def activations(root: Term, *, loosely: bool = False) -> Iterator[tuple[str, Term]]:
    """The name and the argument of the activation that ends at `root`, if one does.

    `loosely` also allows for constants that were rounded to 16 bits.
    """
    dtype = "float32"
    frontier = {root}
    steps: list[Term] = []
    while frontier and len(steps) < _MOST_TERMS:
        latest = max(frontier, key=lambda term: term.index)
        if not _is_elementwise(latest):
            return
        steps.append(latest)
        if loosely and any(a.number is not None for a in latest.args):
            dtype = max(dtype, latest.dtype, key=_TOLERANCES.__getitem__)
        frontier = frontier - {latest} | {a for a in latest.args if a.number is None}
        if len(frontier) == 1 and (name := name_of(_evaluate(steps, *frontier), dtype)):
            yield name, operand(*frontier)
            return
