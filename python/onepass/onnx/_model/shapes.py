"""Types and shapes, by ONNX's rules for each node. They are noted in the view alone.

ONNX's inference of a whole model has no bound on its cost, and trusts what the model declares.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onepass.onnx._model import algebra, budget
from onepass.onnx._model.constants import Constants, anonymous, count_of, is_small, signature
from onepass.onnx._model.definitions import unknown_part
from onepass.onnx._model.inferred import other_results, standard_shape
from onepass.onnx._model.view import (
    View,
    attribute,
    has_type,
    input_of,
    is_standard,
    name_of,
    opsets_of,
    subgraphs,
)

_SHAPE_INPUTS = {
    "Reshape": 1,
    "Expand": 1,
    "ConstantOfShape": 0,
    "Col2Im": 1,
    "AffineGrid": 1,
    "MaxUnpool": 2,
    "Unsqueeze": 1,
}
"""The length of this input decides the rank of the result."""
_LIKE_INPUT = ("GroupNormalization", "MeanVarianceNormalization", "SimplifiedLayerNormalization")
_ONE_TYPE = ("MatMul", "Gemm", "Add", "Sub", "Mul", "Div")
_DATA_TYPES = {int(member) for member in ir.DataType} - {0}


class _Type(NamedTuple):
    dtype: int = 0
    shape: tuple[Any, ...] | None = None
    other: bytes = b""
    """The `TypeProto` of what is not a tensor."""


def _parsed(proto: onnx.TypeProto, named: Callable[[str], str | None] = algebra.symbol) -> _Type:
    if not proto.HasField("tensor_type"):
        return _Type(other=proto.SerializeToString())
    tensor = proto.tensor_type
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else named(d.dim_param)
        for d in tensor.shape.dim
    )
    return _Type(tensor.elem_type, shape if tensor.HasField("shape") else None)


def _proto(kind: _Type) -> Any:
    if not kind.dtype:
        return onnx.TypeProto.FromString(kind.other)
    return onnx.helper.make_tensor_type_proto(kind.dtype, kind.shape)


def _common(a: _Type, b: _Type) -> _Type:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return _Type(a.dtype or b.dtype, None, a.other if a == b else b"")
    return _Type(
        a.dtype, tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    )


class _Inference:
    def __init__(self, view: View, presumes: bool) -> None:
        self.view, self.constants = view, Constants(view, presumes=presumes)
        self.functions = {(f.domain, f.name, f.overload): f for f in view.stored.proto.functions}
        self.types: dict[ir.Value | None, _Type] = {}
        self.results: dict[object, list[_Type] | None] = {}
        self.symbols = (f"onepass size {index}" for index in itertools.count())

    def type_of(self, value: ir.Value | None) -> _Type:
        if value not in self.types and value in self.view.initializers:
            tensor = self.view.initializers[value]
            dense = getattr(tensor, "values", tensor)
            self.note(value, _Type(dense.data_type, tuple(tensor.dims)), is_exact=True)
        return self.types.get(value, _Type())

    def too_many_axes(self, name: object) -> ValueError:
        return budget.exceeded(self.view.stored, f"{name} has over {budget.MOST_AXES} axes")

    def note(self, value: ir.Value, kind: _Type, *, is_exact: bool = False) -> None:
        """What the model declares only fills what could not be inferred."""
        dtype, shape, other = kind
        if not is_exact and (proto := self.view.declared.get(value)):
            declared = _parsed(proto)
            dtype, other = dtype or declared.dtype, other or (b"" if dtype else declared.other)
            if shape is None:
                shape = declared.shape
            elif len(shape) == len(declared.shape or ()):
                pairs = zip(shape, declared.shape or (), strict=True)
                shape = tuple(given if size is None else size for size, given in pairs)
            numbers = (
                [s for s in each or () if isinstance(s, int)] for each in (shape, kind.shape)
            )
            if next(numbers) != next(numbers) or (kind.shape is None and shape is not None):
                self.constants.assumed.add(value)
        if shape is not None:
            if len(shape) > budget.MOST_AXES:
                raise self.too_many_axes(value.name)
            shape = tuple(
                s
                if isinstance(s, str) or (s is not None and 0 <= s < 2**63)
                else next(self.symbols)
                for s in shape
            )
            value.shape = ir.Shape(shape)
        if dtype in _DATA_TYPES:
            value.dtype = ir.DataType(dtype)
        self.types[value] = _Type(dtype, shape, other)

    def graph(
        self, graph: ir.Graph, inputs: Sequence[_Type], opsets: Mapping[str, int]
    ) -> list[_Type]:
        """Returns the types of its outputs."""
        for value, kind in zip(
            graph.inputs, [*inputs, *[_Type()] * len(graph.inputs)], strict=False
        ):
            if value not in self.view.initializers:
                self.note(value, kind)
        for node in graph:
            found = self.node(node, opsets)
            is_assumed = not self.constants.assumed.isdisjoint(node.inputs)
            # The size of a constant is what keeps its evaluation within the budget.
            is_exact = not node.domain and bool(node.inputs or found)
            is_exact &= all(map(self.constants.origin, filter(None, node.inputs)))
            for index, value in enumerate(node.outputs):
                kind = found[index] if index < len(found) else _Type()
                self.note(value, kind, is_exact=is_exact and bool(kind.dtype))
                if is_assumed:
                    self.constants.assumed.add(value)
            if found and node in self.view.protos:
                self.constants.visit(node)
        return [self.type_of(value) for value in graph.outputs]

    def node(self, node: ir.Node, opsets: Mapping[str, int]) -> Sequence[_Type]:
        inputs = [self.type_of(value) for value in node.inputs]
        if (proto := self.view.protos.get(node)) is None:
            return inputs
        self.check_counts(node)
        if inner := list(subgraphs(node)):
            return self.control_flow(node, inner, inputs, opsets)
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            body = self.view.body(function, node)
            self.constants.assumed.update(body.inputs)
            self.constants.assumed.update(node.outputs)
            return self.graph(body, inputs, {**opsets, **opsets_of(function)})
        if is_standard(node, "Constant") and len(node.outputs) == 1:
            if isinstance(tensor := attribute(node, "value"), onnx.TensorProto):
                self.constants.add_stored(node.outputs[0], tensor)
                return [_Type(tensor.data_type, tuple(tensor.dims))]
            for given in proto.attribute:
                if given.HasField("sparse_tensor"):
                    sparse = given.sparse_tensor
                    return [_Type(sparse.values.data_type, tuple(sparse.dims))]
        data = {
            f"{index}": array
            for index, value in enumerate(node.inputs)
            if value and is_small(value) and self.tells_shape(node, index)
            if (array := self.constants.get(value)) is not None
        }
        version = opsets.get(node.domain, 0)
        known = ((index, array.tobytes()) for index, array in data.items())
        key = node.domain, version, signature(self.view, node), *inputs, *known
        if key not in self.results:
            self.results[key] = self.by_schema(node, version, inputs, data)
        if (found := self.results[key]) is not None and not unknown_part(node):
            self.view.checked.add(node)
        return self.refined(node, found or [], inputs)

    def check_counts(self, node: ir.Node) -> None:
        """ONNX's rules, which ONNX Runtime also runs, make lists of these lengths."""
        shape = (
            input_of(node, _SHAPE_INPUTS[node.op_type]) if has_type(node, *_SHAPE_INPUTS) else None
        )
        if shape and (count_of(shape) or 0) > budget.MOST_AXES:
            raise self.too_many_axes(f"the result of {name_of(node)}")
        if has_type(node, "Split", "Scan"):
            count = attribute(node, "num_outputs") or attribute(node, "num_scan_inputs", 0)
            if not isinstance(count, int) or not 0 <= count <= len((*node.inputs, *node.outputs)):
                raise self.view.refuse(f"{name_of(node)} counts {count} values, and has fewer")

    def tells_shape(self, node: ir.Node, index: int) -> bool:
        if node.op_type in ("Range", "ConstantOfShape") or node.op_type.endswith("Window"):
            return True
        is_integer = self.type_of(node.inputs[index]).dtype in (6, 7)
        return index > 0 and (is_integer or node.op_type in ("Resize", "Upsample", "OneHot"))

    def by_schema(self, node: ir.Node, version: int, inputs: Any, data: Any) -> list[_Type] | None:
        """None if there is no schema to check the node against."""
        if is_standard(node, "LayerNormalization"):
            version = max(version, 17)  # ONNX Runtime has it in every opset.
        if not onnx.defs.has(node.op_type, version, node.domain):
            return None
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        proto = anonymous(self.view, node)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: version}
        try:
            if not any(a.t.external_data for a in proto.attribute):
                onnx.checker.check_node(proto, context)
        except onnx.checker.ValidationError as error:
            if schema.deprecated or version > onnx.defs.onnx_opset_version():
                return None
            cause = str(error).splitlines()[0]
            raise self.view.refuse(f"{node.op_type} node {name_of(node)}: {cause}") from error
        tensors = {name: onnx.numpy_helper.from_array(a, name) for name, a in data.items()}
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        # Shapes that do not agree may be in a branch that never runs. The types still follow.
        for given in (inputs, [kind._replace(shape=None) for kind in inputs]):
            types = {f"{index}": _proto(kind) for index, kind in enumerate(given)}
            try:
                found = onnx.shape_inference.infer_node_outputs(
                    schema, proto, types, tensors, opset_imports=opsets
                )
            except MemoryError:
                raise
            except Exception:
                tensors = {}
                continue
            return [
                _parsed(found.get(name, onnx.TypeProto()), lambda own: own or None)
                for name in proto.output
            ]
        return []

    def refined(self, node: ir.Node, found: list[_Type], inputs: list[_Type]) -> list[_Type]:
        """Where ONNX gives up, and so would on all that follows."""
        if has_type(node, *_LIKE_INPUT):
            return inputs[:1]
        if is_standard(node, *_ONE_TYPE) and not (found and found[0].dtype):
            return [_Type(next((kind.dtype for kind in inputs if kind.dtype), 0))]
        if node.domain and (others := other_results(node)):
            kinds = (others.get(index, (None, None)) for index in range(len(node.outputs)))
            return [_Type(int(t or 0), None if s is None else tuple(s)) for t, s in kinds]
        if found and is_standard(node, "STFT"):
            return [_Type(found[0].dtype, found[0].shape or (None, None, None, 2))]
        if found and (shape := standard_shape(node, self.constants)) is not None:
            return [_Type(found[0].dtype, tuple(shape))]
        return found

    def control_flow(
        self, node: ir.Node, inner: Any, inputs: list[_Type], opsets: Any
    ) -> list[_Type]:
        """What a loop carries may change its shape, so only the types are passed on."""
        is_loop = is_standard(node, "Loop", "Scan")
        given = [_Type(kind.dtype) for kind in inputs] if is_loop else []
        results = [self.graph(graph, given, opsets) for graph in inner]
        if any(not self.constants.assumed.isdisjoint(graph.outputs) for graph in inner):
            self.constants.assumed.update(node.outputs)
        if is_standard(node, "If") and len(results) == 2:
            return list(map(_common, *results))
        first = node.op_type == "Loop"
        return [_Type(kind.dtype) for kind in results[0][first:]] if is_loop else []


def infer(view: View, *, presumes: bool = False) -> Constants:
    """Annotates the values, and returns the constants that their shapes then tell."""
    inference = _Inference(view, presumes)
    # A session refuses inputs of other sizes than these.
    declared = (view.declared.get(value, onnx.TypeProto()) for value in view.graph.inputs)
    inference.graph(view.graph, [*map(_parsed, declared)], view.opsets)
    return inference.constants
