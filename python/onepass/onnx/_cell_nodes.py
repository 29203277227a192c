"""An LSTM cell that an exporter has spelled out, gate by gate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onepass.onnx._constants import Constants, attribute, input_of, is_standard, sizes
from onepass.onnx._editor import Editor


class Cell(NamedTuple):
    inputs: dict[str, ir.Value]
    weights: dict[str, Any]
    gate_order: str
    h: ir.Value
    c: ir.Value


def _made_by(value: ir.Value, op_type: str) -> Any:
    """The inputs of the node that makes a value for one user alone; or none."""
    node = value.producer()
    is_private = len(value.uses()) == 1 and not value.is_graph_output()
    return node.inputs if node and is_private and is_standard(node, op_type) else ()


def _orders(pair: Any) -> list[Any]:
    return [pair, pair[::-1]] if len(pair) == 2 else []


def _gate(value: ir.Value, activation: str) -> Any:
    return next(iter(_made_by(value, activation)), None)


def _gates(product: ir.Node) -> Iterator[tuple[dict[Any, str], ir.Value, ir.Value]]:
    """Reads `o * tanh(f * c0 + i * g)`. Gives each gate's letter, c0 and the new c."""
    for o, squashed in _orders(product.inputs):
        c = _gate(squashed, "Tanh")
        for kept, added in _orders(
            c.producer().inputs if c and is_standard(c.producer(), "Add") else ()
        ):
            for f, c0 in _orders(_made_by(kept, "Mul")):
                for i, g in _orders(_made_by(added, "Mul")):
                    sigmoids = {
                        _gate(v, "Sigmoid"): k for v, k in zip((i, f, o), "ifo", strict=True)
                    }
                    yield sigmoids | {_gate(g, "Tanh"): "g"}, c0, c


def _affine(value: ir.Value, constants: Constants) -> tuple[ir.Value, Any, Any] | None:
    """Reads a float32 Gemm as its input, its weights `[N, K]` and its bias."""
    node: Any = value.producer()
    if not _made_by(value, "Gemm") or attribute(node, "transA", 0):
        return None
    weights = constants.get(node.inputs[1])
    bias = constants.get(node.inputs[2]) if input_of(node, 2) else np.float32(0)
    if weights is None or bias is None or weights.dtype != np.float32 or bias.ndim > 1:
        return None
    weights = weights if attribute(node, "transB", 0) else weights.T
    bias = np.broadcast_to(bias, weights.shape[:1])
    return (
        node.inputs[0],
        attribute(node, "alpha", 1.0) * weights,
        attribute(node, "beta", 1.0) * bias,
    )


def match(product: ir.Node, constants: Constants) -> Cell | None:
    """The cell whose h is this node's result."""
    for letters, c0, c in _gates(product) if is_standard(product, "Mul") else ():
        split: Any = None if None in letters else next(iter(letters)).producer()
        if not is_standard(split, "Split") or {*split.outputs} != {*letters} or len(letters) != 4:
            continue
        is_private = all(_made_by(part, "Split") for part in split.outputs)
        if (
            not is_private
            or attribute(split, "axis", 0) not in (1, -1)
            or c.graph is not product.graph
        ):
            continue
        for pair in _orders(_made_by(split.inputs[0], "Add")):
            from_h, from_x = (_affine(value, constants) for value in pair)
            if not (from_h and from_x):
                continue
            rows, units = from_h[1].shape
            parts = constants.axes(split, "split")
            is_even = parts == [units] * 4 if parts else input_of(split, 1) is None
            if (
                is_even
                and rows == len(from_x[1]) == 4 * units
                and (sizes(c0) or ())[1:] == (units,)
            ):
                inputs = {"x": from_x[0], "h0": from_h[0], "c0": c0}
                weights = {
                    "weight_ih": from_x[1],
                    "weight_hh": from_h[1],
                    "bias": from_x[2] + from_h[2],
                }
                order = "".join(letters[part] for part in split.outputs)
                return Cell(inputs, weights, order, product.outputs[0], c)
    return None


def write(editor: Editor, cell: Cell, quantize: str | None) -> None:
    editor.anchor = cell.h.producer()
    inputs = cell.inputs | {name: editor.constant(name, w) for name, w in cell.weights.items()}
    outputs = dict.fromkeys("hc", ir.DataType.FLOAT)
    results = editor.custom(
        "LSTMCell", inputs, outputs, gate_order=cell.gate_order, quantize=quantize
    )
    for old, new in zip((cell.h, cell.c), results.values(), strict=True):
        old.dtype = ir.DataType.FLOAT
        editor.replace(old, new)
