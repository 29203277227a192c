"""Finds the layers that int8 would ruin: by their weights, their readers and the sample inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onepass import _suitability
from onepass._report import Report
from onepass._suitability import Floats, Observed
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.view import has_type, input_of, name_of

_DELICATE = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "Acos": 0, "Asin": 0, "Acosh": 0, "Atanh": 0,
             "Div": 1}  # fmt: skip
"""The operators that have a pole or an edge, each with the input that must keep clear of it."""
_FROM_THE_FIRST = (
    "Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
    "Slice", "Split", "Gather", "Expand", "Pad", "Neg", "Abs", "Relu", "Clip", "Pow", "Div",
)  # fmt: skip
_FROM_ALL = ("Add", "Sub", "Sum", "Mul", "Max", "Min", "Concat", "Where")
"""Through these two, one small value stays one small value. A norm's mean is not among them."""
_SAFE_DISTANCE = 0.1


class Product(NamedTuple):
    """What a linear layer, or a recurrent one, multiplies its rows by."""

    node: ir.Node
    rows: ir.Value
    width: int
    arrays: Callable[[], tuple[Floats, Floats | None]]
    """Reads the `[N, K]` weight and the bias."""

    @property
    def graph(self) -> ir.Graph:
        assert self.node.graph is not None
        return self.node.graph


def _keeps_clear(node: ir.Node, constants: Constants) -> bool:
    """Whether its result is well above zero whatever it reads, as `1 + relu(x)` is."""
    numbers = [constants.number(value) or 0.0 for value in node.inputs]
    if has_type(node, "Clip", "Max"):
        return max(numbers[1:2] if node.op_type == "Clip" else numbers, default=0) >= _SAFE_DISTANCE
    has_no_sign = any(v and has_type(v.producer(), "Relu", "Abs") for v in node.inputs)
    return has_type(node, "Add") and has_no_sign and max(numbers) >= _SAFE_DISTANCE


def _delicate_inputs(constants: Constants) -> Iterator[tuple[ir.Value | None, str]]:
    for node in (node for graph in constants.view.graphs for node in graph):
        if has_type(node, *_DELICATE):
            yield input_of(node, _DELICATE[node.op_type]), node.op_type
        elif has_type(node, "Pow"):
            exponent = constants.number(input_of(node, 1))
            if exponent is None or exponent < 0 or not exponent.is_integer():
                yield input_of(node, 0), node.op_type


def delicate_values(constants: Constants) -> dict[ir.Value, str]:
    """The values whose small elements and signs matter, each with the reason."""
    found: dict[ir.Value, str] = {}
    pending = list(_delicate_inputs(constants))
    while pending:
        value, reader = pending.pop()
        if value is None or value in found:
            continue
        found[value] = f"a {reader} reads its results, and needs the small ones and their signs"
        node = value.producer()
        if node and has_type(node, *_FROM_THE_FIRST, *_FROM_ALL):
            inputs = node.inputs if node.op_type in _FROM_ALL else node.inputs[:1]
            pending += [] if _keeps_clear(node, constants) else [(v, reader) for v in inputs]
    return found


def measure(
    products: Sequence[Product],
    seen: Mapping[Product, Observed],
    scales: Mapping[Product, Floats],
    report: Report,
) -> dict[ir.Node, str]:
    """Reports the errors on the sample inputs. Returns the layers that they rule out, and why."""
    reached = [p for p in products if p in seen and len(seen[p].rows)]
    if len(reached) < len(products):
        report.notes.append(f"Calibration saw no rows of {len(products) - len(reached)} layers.")
    errors: dict[ir.Node, float] = {}
    unsuited = {}
    for product in reached:
        weight, bias = product.arrays()
        some = _suitability.measured_outputs(len(weight))
        arrays = weight[some].astype(np.float32), None if bias is None else bias[some]
        error, reason = _suitability.measure(*arrays, seen[product].rows, scales.get(product))
        errors[product.node] = max(error, errors.get(product.node, 0))
        if reason:
            unsuited[product.node] = reason
    report.errors |= {name_of(node): e for node, e in errors.items() if node not in unsuited}
    return unsuited
