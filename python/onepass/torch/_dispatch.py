"""The plain functions in terms of the registered operators.

`_core` calls its namesake here when a call needs PyTorch's dispatcher, and `torch.compile` traces
these in its place. Each takes the arguments of its public function, all by position.
"""

from typing import Any

import numpy as np
import torch

from onepass import _core, _redispatch, _table
from onepass.torch._ops import layer_operators, operators
from onepass.torch._ops.library import Function


def _name(kind: Any) -> Any:
    """The name of a type, however a caller gave it."""
    if kind is None:
        return None
    return kind.__name__ if isinstance(kind, type) else str(kind).removeprefix("torch.")


def _dtype(kind: Any) -> Any:
    return kind if kind is None or isinstance(kind, torch.dtype) else getattr(torch, _name(kind))


def _call(registered: Function, out: Any, x: Any, *rest: Any) -> Any:
    if out is not None or not isinstance(x, torch.Tensor):
        # Only torch.compile gets here, and it then makes the plain call outside its graph.
        torch._dynamo.graph_break()
    return registered(x, *(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in rest))


def layer_norm(*arguments: Any) -> Any:
    *first, stats, offset, dtype, out = arguments
    registered = operators.layer_norm_with_stats if stats else operators.layer_norm
    return _call(registered, out, *first, offset, _dtype(dtype))


def rms_norm(*arguments: Any) -> Any:
    *first, dtype, out = arguments
    return _call(operators.rms_norm, out, *first, _dtype(dtype))


def add_layer_norm(*arguments: Any) -> Any:
    *first, with_sum, offset, dtype, out = arguments
    registered = operators.add_layer_norm if with_sum else operators.add_layer_norm_without_sum
    return _call(registered, out, *first, offset, _dtype(dtype))


def add_rms_norm(*arguments: Any) -> Any:
    *first, with_sum, offset, dtype, out = arguments
    registered = operators.add_rms_norm if with_sum else operators.add_rms_norm_without_sum
    return _call(registered, out, *first, offset, _dtype(dtype))


def group_norm(*arguments: Any) -> Any:
    *first, stats, out = arguments
    return _call(operators.group_norm_with_stats if stats else operators.group_norm, out, *first)


def gated_activation(*arguments: Any) -> Any:
    return _call(operators.gated_activation, arguments[-1], *arguments[:-1])


def bias_gate_gelu(x: Any, bias: Any, out: Any) -> Any:
    return _call(operators.bias_gate_gelu, out, x, bias)


def add_rms_norm_dynamic_quant(*arguments: Any) -> Any:
    *first, mask, kind, min_scale, rotate, out = arguments
    mask = None if mask is None or len(mask) == 0 else [bool(on) for on in mask]
    registered = operators.add_rms_norm_dynamic_quant
    results = _call(registered, out, *first, mask, _name(kind), min_scale, rotate)
    on = operators.quantizer_results_on(mask, smooth_scale2=first[4])
    return tuple(result if is_on else None for result, is_on in zip(results, on, strict=True))


def dynamic_quant(x: Any, smooth_scale: Any, kind: Any, rotate: Any, out: Any) -> Any:
    return _call(operators.dynamic_quant, out, x, smooth_scale, _name(kind), rotate)


def add_layer_norm_dynamic_quant(*arguments: Any) -> Any:
    *first, kind, rotate, out = arguments
    registered = operators.add_layer_norm_dynamic_quant
    y, scale, normalized, x = _call(registered, out, *first, _name(kind), rotate)
    return y, scale, normalized if first[-2] else None, x if first[-1] else None


def activation_dynamic_quant(*arguments: Any) -> Any:
    *first, kind, rotate, out = arguments
    return _call(operators.activation_dynamic_quant, out, *first, _name(kind), rotate)


def dequantize(y: Any, scale: Any, kind: Any) -> Any:
    return _call(operators.dequantize, None, y, scale, _name(kind))


def to_layout(*arguments: Any) -> Any:
    return _call(operators.to_layout, None, *arguments)


def from_layout(*arguments: Any) -> Any:
    return _call(operators.from_layout, None, *arguments)


def dynamic_rnn_v2(*arguments: Any) -> Any:
    lengths = torch.tensor(arguments[4]) if isinstance(arguments[4], list | tuple) else arguments[4]
    results = _call(layer_operators.dynamic_rnn_v2, None, *arguments[:4], lengths, *arguments[5:])
    return results if arguments[-1] else (*results[:3], *[None] * 5)


def register() -> None:
    for name in _table.OPERATORS:
        _redispatch.HANDLERS[name] = globals()[name]
        original = getattr(_core, name)
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(globals()[name])
