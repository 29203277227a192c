"""A model with less rounding, or with more. Its distance from them is an error of its own."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from onepass.onnx._model.storage import PREFIX, Stored, graphs_in

ROUNDING = 0.01
"""About what int8 changes a layer's results by."""
_FLOAT = onnx.TensorProto.FLOAT
_READERS = ("MatMulInteger", "MatMulIntegerToFloat")


class _Writer:
    def __init__(self, names: Iterator[str]) -> None:
        self.names = names
        self.nodes: list[NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [next(self.names)], **attributes))
        return str(self.nodes[-1].output[0])

    def product(self, x: str, weight: str, zero: str, scale: str = "", bias: str = "") -> str:
        weight = self.add("Cast", weight, to=_FLOAT)
        weight = self.add("Sub", weight, self.add("Cast", zero, to=_FLOAT)) if zero else weight
        result = self.add("MatMul", x, self.add("Mul", weight, scale) if scale else weight)
        return self.add("Add", result, bias) if bias else result


def _unround(graph: onnx.GraphProto, names: Iterator[str]) -> bool:
    quantizers = {n.output[0]: n for n in graph.node if n.op_type == "DynamicQuantizeLinear"}
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    writer, changed = _Writer(names), False
    for node in graph.node:
        inputs = [*node.input, *[""] * 7]
        source = quantizers.get(inputs[0]) if node.op_type in _READERS else None
        if node.op_type == "DynamicQuantizeMatMul":
            result = writer.product(inputs[0], inputs[1], inputs[3], inputs[2], inputs[4])
        elif source and node.op_type == "MatMulIntegerToFloat":
            result = writer.product(source.input[0], inputs[1], inputs[5], inputs[3], inputs[6])
        elif source and readers[node.output[0]] == {"Cast"}:
            steps = writer.add("Div", source.input[0], source.output[1])
            result = writer.product(steps, inputs[1], inputs[3])
        else:
            writer.nodes.append(node)
            continue
        writer.nodes.append(helper.make_node("Identity", [result], node.output))
        changed = True
    if changed:
        nodes = onnx.GraphProto(node=writer.nodes).node
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
    return changed


def unround(stored: Stored) -> bool:
    """Takes the rounding of activations out of a model from ONNX Runtime's `quantize_dynamic`.

    Returns whether it had such layers.
    """
    names = (f"{PREFIX}unrounded_{number}" for number in itertools.count())
    # The inner graphs first, since a graph's nodes are copied with theirs.
    changes = [_unround(graph, names) for graph in reversed(list(graphs_in(stored.proto)))]
    return any(changes)


def shake(stored: Stored) -> None:
    """Changes each weight of the linear layers by a little of itself, which keeps its sign."""
    names = {n for node in stored.nodes() if node.op_type in ("MatMul", "Gemm") for n in node.input}
    random = np.random.default_rng(0)
    for tensor in stored.tensors():
        if tensor.name in names and len(tensor.dims) == 2:
            weight = stored.array(tensor)
            if weight.dtype.kind == "f":
                steps = random.random(weight.shape, np.float32) - 0.5
                shaken = weight * (1 + 12**0.5 * ROUNDING * steps)
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(shaken.astype(weight.dtype), tensor.name)
                )
