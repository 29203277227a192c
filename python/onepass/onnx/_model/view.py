"""A model as connected nodes and values, to reason about. The model itself is not touched."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import onnx
import onnx_ir as ir

from onepass.onnx._model.definitions import CONTRIB, unknown_part
from onepass.onnx._model.storage import Stored

DOMAIN = "ai.onepass"
Scope = ChainMap[str, ir.Value]
_OPAQUE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)


def has_type(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    return node is not None and node.domain == domain and node.op_type in op_types


def is_standard(node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
    """Whether it is one of these nodes of ONNX's own, and the patterns know all that it does."""
    return node is not None and has_type(node, *op_types) and not unknown_part(node)


def is_contrib(node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
    """The same for ONNX Runtime's own nodes."""
    return node is not None and has_type(node, *op_types, domain=CONTRIB) and not unknown_part(node)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def name_of(node: Any) -> str:
    return str(node.name or next((value.name for value in node.outputs if value.name), ""))


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.value
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.value


def sizes(value: ir.Value | None) -> tuple[int | str | None, ...] | None:
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else size.value for size in value.shape)


def opsets_of(proto: Any) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}


class View:
    """Names stay as they are, so two subgraphs may have values of one name."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.opsets = opsets_of(stored.proto)
        self.opset = self.opsets.get("", 0)
        self.names: set[str] = set()
        self.graphs: dict[ir.Graph, onnx.GraphProto] = {}
        """Each comes after those inside it. The bodies of functions are not among them."""
        self.protos: dict[ir.Node, onnx.NodeProto] = {}
        self.initializers: dict[ir.Value, Any] = {}
        """Dense or sparse tensors. Those that are only the default of an input are left out."""
        self.homes: dict[ir.Value, ir.Graph] = {}
        """The graph of each of `initializers`."""
        self.defaults: set[ir.Value] = set()
        """The inputs that have an initializer."""
        self.declared: dict[ir.Value, onnx.TypeProto] = {}
        self.checked: set[ir.Node] = set()
        """The nodes that inference has found to fit their schemas, with no unknown part."""
        self.graph = self._graph(stored.proto.graph, ChainMap(), None)
        self._sort(self.graph)

    def refuse(self, cause: str) -> ValueError:
        return ValueError(f"{self.stored.label} is not a valid ONNX model: {cause}")

    def body(self, function: onnx.FunctionProto, call: ir.Node) -> ir.Graph:
        """A new copy of a function's graph, with the attributes of one call."""
        bound = {a.name: a for a in (*function.attribute_proto, *self.protos[call].attribute)}
        proto = onnx.GraphProto(node=function.node)
        for names, ends in ((function.input, proto.input), (function.output, proto.output)):
            ends.extend(onnx.ValueInfoProto(name=name) for name in names)
        graph = self._graph(proto, ChainMap(), bound)
        self._sort(graph)
        return graph

    def _sort(self, graph: ir.Graph) -> None:
        try:
            graph.sort()
        except ValueError as error:
            raise self.refuse("its nodes form a cycle") from error

    def _graph(self, proto: Any, outer: Scope, bound: Mapping[str, Any] | None) -> ir.Graph:
        own = {info.name: ir.Value(name=info.name) for info in proto.input}
        inputs, scope = [*own.values()], outer.new_child(own)
        tensors = {tensor.name: tensor for tensor in proto.initializer}
        tensors |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        # Before version 4 every initializer had to be an input, and none can be overridden.
        is_old = self.stored.proto.ir_version < 4 and not outer
        constants = {
            own.setdefault(name, ir.Value(name=name)): tensor
            for name, tensor in tensors.items()
            if is_old or name not in own
        }
        self.defaults.update(own[name] for name in tensors if own[name] not in constants)
        for name in (name for node in proto.node for name in node.output if name):
            if name in own:
                raise self.refuse(f"two values are named {name}")
            own[name] = ir.Value(name=name)
        nodes = [self._node(node, scope, bound) for node in proto.node]
        outputs = []
        for info in proto.output:
            value = self._find(info.name, scope)
            if info.name not in own:  # A value has one graph.
                nodes.append(ir.node("Identity", [value], outputs=[ir.Value(name=info.name)]))
                value = nodes[-1].outputs[0]
            outputs.append(value)
        for info in (*proto.value_info, *proto.output, *proto.input):
            if info.name in own and info.type.WhichOneof("value"):
                self.declared[own[info.name]] = info.type
        graph = ir.Graph(inputs, outputs, nodes=nodes)
        self.initializers |= constants
        if bound is None:
            self.names.update(own, (node.name for node in proto.node))
            self.homes |= dict.fromkeys(constants, graph)
            self.graphs[graph] = proto
        return graph

    def _find(self, name: str, scope: Scope) -> ir.Value:
        if name not in scope:
            raise self.refuse(f"nothing gives the value {name}")
        return scope[name]

    def _node(self, proto: Any, scope: Scope, bound: Mapping[str, Any] | None) -> ir.Node:
        for index in reversed(range(len(proto.attribute))) if bound is not None else ():
            if reference := (given := proto.attribute[index]).ref_attr_name:
                if bound and reference in bound:
                    name = given.name
                    given.CopyFrom(bound[reference])
                    given.name = name
                else:
                    del proto.attribute[index]
        # Protobuf gives a name that is not UTF-8 as bytes.
        words = (proto.op_type, proto.domain, *proto.input, *proto.output)
        for word in (*words, *(a.name for a in proto.attribute)):
            if isinstance(word, bytes):
                raise self.refuse(f"the name {word!r} is not UTF-8")
        node = ir.Node(
            "" if proto.domain == "ai.onnx" else proto.domain,
            proto.op_type,
            [self._find(name, scope) if name else None for name in proto.input],
            [self._attribute(a, scope, bound) for a in proto.attribute if a.type not in _OPAQUE],
            outputs=[scope[name] if name else ir.Value(name="") for name in proto.output],
            name=proto.name if isinstance(proto.name, str) else repr(proto.name),
        )
        node.version = self.opsets.get(node.domain)
        self.protos[node] = proto
        return node

    def _attribute(self, proto: Any, scope: Scope, bound: Mapping[str, Any] | None) -> ir.Attr:
        if proto.type == proto.GRAPH:
            return ir.AttrGraph(proto.name, self._graph(proto.g, scope, bound))
        if proto.type == proto.GRAPHS:
            return ir.AttrGraphs(proto.name, [self._graph(g, scope, bound) for g in proto.graphs])
        kind = ir.AttributeType(proto.type)
        if proto.type == proto.STRING:
            return ir.Attr(proto.name, kind, proto.s.decode(errors="replace"))
        if proto.type == proto.STRINGS:
            return ir.Attr(proto.name, kind, [s.decode(errors="replace") for s in proto.strings])
        if proto.ref_attr_name or not proto.type:
            raise self.refuse(f"the attribute {proto.name} has no value")
        return ir.Attr(proto.name, kind, onnx.helper.get_attribute_value(proto))
