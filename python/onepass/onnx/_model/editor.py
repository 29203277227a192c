"""Changes to a view, which `commit` then makes to the model."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onepass import _table
from onepass.onnx._model.storage import PREFIX
from onepass.onnx._model.view import DOMAIN, View, attribute

OUTPUTS = {
    "".join(word[0].upper() + word[1:] for word in name.split("_")): outputs
    for name, outputs in _table.OUTPUTS.items()
}
"""Each node's outputs, in order."""


def data_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(name))


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Those of one of our nodes, if it names them, as the passes' nodes do."""
    pairs = zip(str(attribute(node, "inputs", "")).split(), node.inputs, strict=False)
    return {name: value for name, value in pairs if value is not None}


class Editor:
    def __init__(self, view: View) -> None:
        self.view = view
        self.nodes: list[ir.Node] = []
        self.constants: dict[ir.Value, Any] = {}
        self.replacements: dict[ir.Value, ir.Value] = {}
        self.outputs: dict[ir.Value, ir.Value] = {}
        self.originals: dict[ir.Value, ir.Value] = {}
        """For each result of a copied node."""
        self._anchor: Any = None
        self._sources: list[onnx.NodeProto] = []
        self._taken: set[ir.Value] = set()
        self._by_content: dict[object, ir.Value] = {}
        self._numbers = itertools.count()

    def begin(self, anchor: ir.Node, others: Iterable[ir.Node | None] = ()) -> None:
        """New nodes go before `anchor`. Ours get the metadata of it and of the `others`."""
        self._anchor = anchor
        self._sources = [self.view.protos[n] for n in (*others, anchor) if n in self.view.protos]

    @property
    def graph(self) -> ir.Graph:
        return self._anchor.graph  # type: ignore[no-any-return]

    def name(self, hint: str) -> str:
        names = (f"{PREFIX}{hint}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self.view.names)

    def _value(self, hint: str, dtype: ir.DataType | None = None) -> ir.Value:
        return ir.Value(name=self.name(hint), type=None if dtype is None else ir.TensorType(dtype))

    def constant(self, hint: str, array: Any) -> ir.Value:
        """A new initializer, or one that was made before with the same contents."""
        array = np.asarray(array, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8)).digest()
        if key not in self._by_content:
            self._by_content[key] = self._value(hint, ir.DataType.from_numpy(array.dtype))
            self.constants[self._by_content[key]] = array
        return self._by_content[key]

    def integers(self, *values: int, rank: int = 1) -> ir.Value:
        return self.constant("index", np.array(values if rank else values[0], np.int64))

    def _insert(self, op_type: str, inputs: Any, attributes: Any, outputs: Any, domain: str) -> Any:
        name = self.name(op_type)
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
        self.graph.insert_before(self._anchor, node)
        self.nodes.append(node)
        return node

    def _name_as(self, new: ir.Node, old: ir.Node) -> None:
        proto = self.view.protos[old]
        new.metadata_props.update((entry.key, entry.value) for entry in proto.metadata_props)
        new.name, new.doc_string = old.name, proto.doc_string

    def copy(
        self, node: ir.Node, inputs: Iterable[ir.Value | None], **changed: int | list[int]
    ) -> ir.Node:
        """The same node, with its name and its metadata, on other inputs."""
        self._anchor = node
        outputs = [
            self._value("packed", v.dtype) if v.name else ir.Value(name="") for v in node.outputs
        ]
        copy: ir.Node = self._insert(node.op_type, [*inputs], changed, outputs, node.domain)
        copy.attributes.update({k: v for k, v in node.attributes.items() if k not in changed})
        self._name_as(copy, node)
        self.originals.update(zip(outputs, node.outputs, strict=True))
        return copy

    def standard(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        output = self._value(op_type)
        self._insert(op_type, inputs, attributes, [output], domain)
        return output

    def instead(
        self, old: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """As `standard`, with the name and the metadata of another node."""
        output = self.standard(op_type, *inputs, **attributes)
        self._name_as(self.nodes[-1], old)
        return output

    def along(self, op_type: str, value: ir.Value, *axes: int, **attributes: Any) -> ir.Value:
        """A Squeeze, an Unsqueeze or a ReduceSum."""
        if self.view.opset < 13:
            return self.standard(op_type, value, axes=[*axes], **attributes)
        return self.standard(op_type, value, self.integers(*axes), **attributes)

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        """A value of no stated type is taken to be float32."""
        is_right = dtype == (value.dtype or ir.DataType.FLOAT)
        return value if is_right else self.standard("Cast", value, to=int(dtype))

    def custom(
        self,
        op_type: str,
        inputs: Mapping[str, ir.Value | None],
        outputs: Mapping[str, Any],
        **attributes: Any,
    ) -> dict[str, ir.Value]:
        """`outputs` has the types of those that are on. What is None is left out."""
        present = {name: value for name, value in inputs.items() if value is not None}
        names = OUTPUTS[op_type]
        results = {name: self._value(name, outputs.get(name, ir.DataType.FLOAT)) for name in names}
        given = {name: value for name, value in attributes.items() if value is not None}
        given |= {"inputs": " ".join(present), "outputs": " ".join(outputs)}
        node = self._insert(op_type, [*present.values()], given, [*results.values()], DOMAIN)
        for source in self._sources:
            node.metadata_props.update((entry.key, entry.value) for entry in source.metadata_props)
            node.doc_string = source.doc_string or node.doc_string
        return results

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`commit` gives `new` the name and the users of `old`."""
        self.replacements[old] = self.standard("Identity", new) if new in self._taken else new
        self._taken.add(new)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """`commit` makes `new` the graph's output, with its name. The users of `old` keep `old`."""
        self.outputs[old] = new
