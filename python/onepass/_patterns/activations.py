"""Names an activation by its values, however a graph spells it."""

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


def name_of(values: Any) -> str | None:
    """The activation that has these values at `POINTS`, as nearly as float32 constants allow."""
    with np.errstate(all="ignore"):
        for name, function in _ACTIVATIONS.items():
            expected = function(POINTS)
            if (np.abs(values - expected) <= 4e-7 * np.maximum(1, np.abs(expected))).all():
                return name
    return None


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


def activations(root: Term) -> Iterator[tuple[str, Term]]:
    """The name and the argument of the activation that ends at `root`, if one does."""
    frontier = {root}
    steps: list[Term] = []
    while frontier and len(steps) < _MOST_TERMS:
        latest = max(frontier, key=lambda term: term.index)
        if not _is_elementwise(latest):
            return
        steps.append(latest)
        frontier = frontier - {latest} | {a for a in latest.args if a.number is None}
        if len(frontier) == 1 and (name := name_of(_evaluate(steps, *frontier))):
            yield name, operand(*frontier)
            return
