"""An LSTM cell that an exporter has spelled out, gate by gate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onepass.onnx._fuse.weights import RecurrentWeights
from onepass.onnx._model.constants import Constants, signature
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.view import attribute, input_of, is_standard, sizes


class _Affine(NamedTuple):
    node: Any
    rows: int
    width: int


class Cell(NamedTuple):
    from_x: _Affine
    from_h: _Affine
    c0: ir.Value
    gate_order: str
    h: ir.Value
    c: ir.Value


def _made_by(value: ir.Value | None, op_type: str) -> Any:
    """The inputs of the node that makes a value for one user alone; or none."""
    if value is None or not is_standard(node := value.producer(), op_type):
        return ()
    if value.is_graph_output():
        return ()
    return node.inputs if len(value.uses()) == 1 else ()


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


def _affine(value: ir.Value, constants: Constants) -> _Affine | None:
    """Reads a float32 Gemm of constant weights."""
    node: Any = value.producer()
    if not _made_by(value, "Gemm") or attribute(node, "transA", 0):
        return None
    weight, bias = node.inputs[1], input_of(node, 2)
    if not all(map(constants.has, filter(None, (weight, bias)))) or dtype_name(weight) != "float32":
        return None
    shape: Any = sizes(weight)
    rows, width = shape[:: 1 if attribute(node, "transB", 0) else -1] if len(shape) == 2 else (0, 0)
    fits = rows and (bias is None or sizes(bias) in ((), (1,), (rows,)))
    return _Affine(node, rows, width) if fits else None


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
            rows, units = from_h.rows, from_h.width
            parts = constants.axes(split, "split")
            is_even = parts == [units] * 4 if parts else input_of(split, 1) is None
            if is_even and rows == from_x.rows == 4 * units and (sizes(c0) or ())[1:] == (units,):
                order = "".join(letters[part] for part in split.outputs)
                return Cell(from_x, from_h, c0, order, product.outputs[0], c)
    return None


def arrays(cell: Cell, constants: Constants) -> dict[str, Any]:
    found: dict[str, Any] = {"bias": 0}
    for name, (node, rows, _) in (("weight_ih", cell.from_x), ("weight_hh", cell.from_h)):
        weight, bias = (constants.get(input_of(node, index)) for index in (1, 2))
        weight = weight if attribute(node, "transB", 0) else weight.T
        found[name] = attribute(node, "alpha", 1.0) * weight
        bias = np.broadcast_to(np.float32(0) if bias is None else bias, rows)
        found["bias"] = found["bias"] + attribute(node, "beta", 1.0) * bias
    return found


def write(editor: Editor, cell: Cell, weights: RecurrentWeights) -> None:
    products = cell.from_x.node, cell.from_h.node
    editor.begin(cell.h.producer(), products)  # type: ignore[arg-type]
    kind = tuple(signature(editor.view, node) for node in products)
    sources = [value for node in products for value in node.inputs[1:]]
    inputs = {"x": products[0].inputs[0], "h0": products[1].inputs[0], "c0": cell.c0}
    inputs |= weights.inputs(products[0], kind, sources, lambda: arrays(cell, weights.constants))
    outputs = dict.fromkeys("hc", ir.DataType.FLOAT)
    results = editor.custom(
        "LSTMCell", inputs, outputs, gate_order=cell.gate_order, quantize=weights.quantize
    )
    for old, new in zip((cell.h, cell.c), results.values(), strict=True):
        editor.replace(old, new)
