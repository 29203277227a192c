"""Questions about a call that need no data: the types of its results, and its plan."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onepass import _core, _layers, _linear
from onepass._table import OPERATORS, Parameter
from onepass._typing import DTypeLike


class TensorSpec(NamedTuple):
    """An array's shape and type. None stands for an unknown size, or for an unknown rank."""

    shape: Sequence[int | None] | None
    dtype: DTypeLike


class Plan(NamedTuple):
    """How a call would run."""

    strategy: str
    tasks: int
    scratch_bytes: int
    target: str


def _function(caller: str, operator: str | Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(operator, _layers.Layer):
        return operator
    name = getattr(operator, "__name__", operator)
    if name not in OPERATORS:
        raise ValueError(
            f"{caller}: operator must be one of {', '.join(OPERATORS)}, or a layer, got {name!r}"
        )
    # The package exports each operator's function under the table's name.
    function: Callable[..., Any] = getattr(sys.modules["onepass"], str(name))
    return function


@functools.cache
def _without_default(operator: str) -> list[Parameter]:
    """Those after the first that the operator's public function has no default for."""
    written = inspect.signature(_function("plan", operator)).parameters
    parameters = OPERATORS[operator].parameters[1:]
    return [each for each in parameters if written[each.name].default is inspect.Parameter.empty]


def _simplest(parameter: Parameter, shape: Sequence[int], dtype: DTypeLike) -> Any:
    """A value that fits a first argument of this shape and type, or None."""
    if parameter.kind != "tensor":
        return {"activation": "silu", "int": 1}.get(parameter.kind)
    return {
        "same_shape": TensorSpec(shape, dtype),
        "keys": TensorSpec(shape, dtype),
        "broadcast": TensorSpec(shape[-1:], dtype),
        "per_row": TensorSpec(shape[:-1], "float32"),
    }.get(parameter.role)


def _to_placeholder(value: Any, *, wants_plan: bool) -> Any:
    return _core.placeholder(*value, wants_plan) if isinstance(value, TensorSpec) else value


def _to_spec(result: Any) -> Any:
    if isinstance(result, _core.Placeholder):
        return TensorSpec(None if result.shape is None else tuple(result.shape), result.dtype)
    if isinstance(result, tuple):
        return tuple.__new__(type(result), map(_to_spec, result))
    return result


def infer(operator: str | Callable[..., Any], x: TensorSpec, /, *args: Any, **options: Any) -> Any:
    """Checks a call whose arrays are `TensorSpec`s, and returns its results as `TensorSpec`s."""
    if not isinstance(x, TensorSpec):
        raise TypeError(f"infer: the first array must be a TensorSpec, got {type(x).__name__}")
    arguments = [_to_placeholder(value, wants_plan=False) for value in (x, *args)]
    keywords = {name: _to_placeholder(value, wants_plan=False) for name, value in options.items()}
    return _to_spec(_function("infer", operator)(*arguments, **keywords))


def plan(
    operator: str | Callable[..., Any], shape: Sequence[int], dtype: DTypeLike, **options: Any
) -> Plan:
    """Returns the plan for a dense first argument of this shape and type.

    `options` are the operator's other arguments, with arrays as they are or as `TensorSpec`s.
    Those that a norm, a quantizer or a gate requires get the simplest value that fits.
    """
    function = _function("plan", operator)
    rows = TensorSpec(tuple(shape), dtype)
    needed = [] if isinstance(function, _layers.Layer) else _without_default(function.__name__)
    if isinstance(function, _linear.Product) and _core.placeholder(*rows, True).dtype == "int8":
        needed = _without_default("dequantize")
    simplest = {parameter.name: _simplest(parameter, tuple(shape), dtype) for parameter in needed}
    arguments = {name: value for name, value in simplest.items() if value is not None} | options
    keywords = {name: _to_placeholder(value, wants_plan=True) for name, value in arguments.items()}
    return Plan(*function(_to_placeholder(rows, wants_plan=True), **keywords))
