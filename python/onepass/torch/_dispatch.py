"""The plain functions in terms of the registered operators.

`_core` calls a handler here when a call needs PyTorch's dispatcher, and `torch.compile` traces
these in its place. Each takes the arguments of its public function, all by position.
"""

from typing import Any

import numpy as np
import torch

from onepass import _core, _redispatch
from onepass._table import OPERATORS, Operator, Parameter
from onepass.torch._ops.autograd import learning
from onepass.torch._ops.library import Function
from onepass.torch._ops.operators import REGISTERED, can_learn, learn, variants


def _name(kind: Any) -> str:
    """The name of a type, however a caller gave it."""
    return kind.__name__ if isinstance(kind, type) else str(kind).removeprefix("torch.")


def _converted(parameter: Parameter, value: Any) -> Any:
    """An argument of a plain function, as the schema takes it."""
    if value is None:
        return None
    if isinstance(value, np.ndarray) and parameter.kind == "tensor":
        return torch.tensor(value)
    if parameter.role == "lengths" and isinstance(value, list | tuple):
        return torch.tensor(value, dtype=None if value else torch.int64)
    if parameter.kind == "mask":
        return [bool(on) for on in value] or None
    if parameter.kind == "dtype" and not isinstance(value, torch.dtype):
        return getattr(torch, _name(value))
    return _name(value) if parameter.kind == "quant_type" else value


def _learns(name: str, values: Any) -> bool:
    if torch.compiler.is_compiling() or not can_learn(name):
        return False
    return learning(*(value for value in values if isinstance(value, torch.Tensor)))


def _handler(operator: Operator) -> Function:
    choices = [(each.flag, each.name) for each in variants(operator)]

    def handle(*arguments: Any) -> Any:
        has_out = operator.takes_out and arguments[-1] is not None
        if has_out or not isinstance(arguments[0], torch.Tensor):
            # Only torch.compile gets here, and it then makes the plain call outside its graph.
            torch._dynamo.graph_break()
        pairs = zip(operator.parameters, arguments, strict=False)
        given = {parameter.name: _converted(parameter, value) for parameter, value in pairs}
        flag, chosen = choices[0]
        for name, default in flag.items():
            if bool(given.pop(name)) != default:
                chosen = choices[1][1]
        if _learns(chosen, given.values()):
            return learn(chosen, *given.values())
        results = REGISTERED[chosen](*given.values())
        if operator.omits_outputs or len(operator.outputs) == 1:
            return results
        on = [output.is_on(given) for output in operator.outputs]
        return tuple(y if is_on else None for y, is_on in zip(results, on, strict=True))

    return handle


def register() -> None:
    for name, operator in OPERATORS.items():
        _redispatch.HANDLERS[name] = handler = _handler(operator)
        original = getattr(_core, name)
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(handler)
