"""Questions about a call that need no data: the types of its results, and its plan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onepass import _activations, _core, _layers, _layouts, _linear, _norms, _quantizers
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


OPERATORS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        _norms.layer_norm,
        _norms.rms_norm,
        _norms.add_layer_norm,
        _norms.add_rms_norm,
        _quantizers.add_rms_norm_dynamic_quant,
        _quantizers.dynamic_quant,
        _quantizers.add_layer_norm_dynamic_quant,
        _quantizers.activation_dynamic_quant,
        _quantizers.dequantize,
        _activations.gated_activation,
        _activations.bias_gate_gelu,
        _norms.group_norm,
        _layers.dynamic_rnn_v2,
        _layouts.to_layout,
        _layouts.from_layout,
    )
}


def _function(caller: str, operator: str | Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(operator, _layers.Layer):
        return operator
    name = getattr(operator, "__name__", operator)
    if name not in OPERATORS:
        raise ValueError(
            f"{caller}: operator must be one of {', '.join(OPERATORS)}, or a layer, got {name!r}"
        )
    return OPERATORS[str(name)]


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
    required: dict[str, dict[str, Any]] = {
        "add_layer_norm": {"x2": rows},
        "add_rms_norm": {"x2": rows},
        "add_rms_norm_dynamic_quant": {"x2": rows, "gamma": TensorSpec(shape[-1:], dtype)},
        "dequantize": {"scale": TensorSpec(shape[:-1], "float32")},
        "activation_dynamic_quant": {"activation": "silu"},
        "gated_activation": {"activation": "silu"},
        "group_norm": {"num_groups": 1},
    }
    arguments = required.get(getattr(function, "__name__", ""), {}) | options
    if isinstance(function, _linear.Product) and _core.placeholder(*rows, True).dtype == "int8":
        arguments = required["dequantize"] | arguments
    keywords = {name: _to_placeholder(value, wants_plan=True) for name, value in arguments.items()}
    return Plan(*function(_to_placeholder(rows, wants_plan=True), **keywords))
