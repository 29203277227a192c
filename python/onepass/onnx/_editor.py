"""Changes to one graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass.onnx._constants import is_used

DOMAIN = "ai.onepass"
_OUTPUTS = {
    "LayerNorm": "y mean variance",
    "GroupNorm": "y mean variance",
    "AddLayerNorm": "y x",
    "AddRmsNorm": "y x",
    "AddRmsNormDynamicQuant": "y1 y2 y3 y4 x scale1 scale2",
}
"""Of the nodes that are written with some outputs off."""


def data_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(name))


class Editor:
    """New nodes go before `anchor`. `names` holds every value's name in the model."""

    def __init__(self, graph: ir.Graph, names: set[str], opset: int) -> None:
        self.graph, self._names, self._opset = graph, names, opset
        self.anchor: Any = None
        self._replacements: dict[ir.Value, ir.Value] = {}

    def _value(self, hint: str, dtype: ir.DataType | None = None) -> ir.Value:
        names = (f"onepass_{hint}_{index}" for index in itertools.count(len(self._names)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return ir.Value(name=name, type=None if dtype is None else ir.TensorType(dtype))

    def constant(self, hint: str, array: Any) -> ir.Value:
        """An initializer of this graph itself: only those are constants to a custom node."""
        tensor = ir.tensor(np.asarray(array, order="C"))
        value = self._value(hint, tensor.dtype)
        value.const_value, value.shape, tensor.name = tensor, ir.Shape(array.shape), value.name
        self.graph.register_initializer(value)
        return value

    def _insert(
        self, op_type: str, inputs: Any, attributes: Any, outputs: Any, domain: str
    ) -> None:
        name = f"{outputs[0].name}_node"
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
        self.graph.insert_before(self.anchor, node)

    def standard(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        output = self._value(op_type)
        self._insert(op_type, inputs, attributes, [output], "")
        return output

    def along(self, op_type: str, value: ir.Value, axis: int) -> ir.Value:
        """A Squeeze or an Unsqueeze."""
        if self._opset < 13:
            return self.standard(op_type, value, axes=[axis])
        return self.standard(op_type, value, self.constant("axes", np.array([axis], np.int64)))

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        """For a value that is float32."""
        return value if dtype == ir.DataType.FLOAT else self.standard("Cast", value, to=int(dtype))

    def custom(
        self,
        op_type: str,
        inputs: Mapping[str, ir.Value | None],
        outputs: Mapping[str, Any],
        **attributes: Any,
    ) -> dict[str, ir.Value]:
        """`outputs` has the types of those that are on. What is None is left out."""
        present = {name: value for name, value in inputs.items() if value is not None}
        names = _OUTPUTS[op_type].split() if op_type in _OUTPUTS else outputs
        results = {name: self._value(name, outputs.get(name, ir.DataType.FLOAT)) for name in names}
        given = {name: value for name, value in attributes.items() if value is not None}
        given |= {"inputs": " ".join(present), "outputs": " ".join(outputs)}
        self._insert(op_type, [*present.values()], given, [*results.values()], DOMAIN)
        return results

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`finish` gives `new` the name and the users of `old`."""
        taken: Sequence[ir.Value] = [*self._replacements.values()]
        self._replacements[old] = self.standard("Identity", new) if new in taken else new

    def finish(self) -> None:
        for old, new in self._replacements.items():
            old.name, new.name = new.name, old.name
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def remove_unused(graph: ir.Graph) -> None:
    """Removes the nodes and initializers that nothing reads, in subgraphs too."""
    for node in reversed(graph):
        inner = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
        for subgraph in inner:
            remove_unused(subgraph)
        if not inner and not any(map(is_used, node.outputs)):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (is_used(value) or value.is_graph_input()):
            del graph.initializers[name]
