"""Describes an ONNX graph as terms."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._patterns import Term, ordered
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.view import (
    attribute,
    input_of,
    is_contrib,
    is_standard,
    is_used,
    sizes,
    subgraphs,
)

_ELEMENTWISE = (
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Tanh", "Erf",
    "Sigmoid", "Relu", "Round",
)  # fmt: skip
_NAMES = {dtype: dtype.numpy().name for dtype in ir.DataType if dtype}
Description = tuple[str, list[Term], dict[str, Any]]


def dtype_name(value: ir.Value) -> str:
    return _NAMES[value.dtype] if value.dtype else ""


class Reader:
    """A method named after a node's type describes its result, or returns None."""

    def __init__(self, graph: ir.Graph, constants: Constants) -> None:
        self.graph, self.constants = graph, constants
        self._terms: list[Term] = []
        self.by_value: dict[ir.Value, Term] = {}

    def term(self, value: Any, description: Description | None = None) -> Term:
        if value not in self.by_value:
            number = self.constants.number(value)
            op, args, attrs = description or ("", [], {})
            if number is not None:  # One that comes from a shape still needs what has that shape.
                op, args, attrs = "", [] if self.constants.is_weight(value) else args, {}
            term = Term(op, args, attrs, sizes(value), dtype_name(value), number, value)
            if value.producer() is not None and value.graph is self.graph:
                used_inside = any(use.node.graph is not self.graph for use in value.uses())
                term.is_output = value.is_graph_output() or used_inside
            self.by_value[value] = self.add(term)
        return self.by_value[value]

    def add(self, term: Term) -> Term:
        self._terms.append(term)
        return term

    def terms(self) -> list[Term]:
        for node in self.graph:
            inputs = self.inputs(node)
            for index, value in enumerate(node.outputs):
                term = self.term(value, self.describe(node, index) or ("", inputs, {}))
                if is_standard(node, "CastLike"):  # It needs only the type of its second input.
                    term.waits_for = inputs
        return ordered(self._terms)

    def describe(self, node: ir.Node, index: int) -> Description | None:
        if is_contrib(node, "Gelu", "FastGelu") and [*map(bool, node.inputs)] == [True]:
            return self.first(node, "gelu" if node.op_type == "Gelu" else "gelu_tanh")
        if is_standard(node, "SimplifiedLayerNormalization") and len(node.inputs) == 2:
            return self.LayerNormalization(node, index)  # ONNX has no schema for it.
        if node.domain or node not in self.constants.view.checked:
            return None
        if node.op_type in _ELEMENTWISE:
            return node.op_type.lower(), self.inputs(node), {}
        method = getattr(self, node.op_type, None)
        return method(node, index) if method else None

    def inputs(self, node: ir.Node) -> list[Term]:
        """With the values that its subgraphs take from this one."""
        values = list(node.inputs)
        for graph in subgraphs(node):
            inner = (v for n in graph.all_nodes() for v in n.inputs)
            values += [v for v in inner if v is not None and v.graph is self.graph]
        return [self.term(value) for value in values if value is not None]

    def first(self, node: ir.Node, op: str, **attrs: Any) -> Description:
        return op, [self.term(node.inputs[0])], attrs

    def is_last(self, axes: Any, value: Any) -> bool:
        rank = len(sizes(value) or ())
        return axes is not None and list(axes) in ([-1], [rank - 1])

    def Cast(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "cast")

    CastLike = Cast

    def Identity(self, node: ir.Node, _: int) -> Description | None:
        return self.first(node, "cast") if "float" in dtype_name(node.outputs[0]) else None

    def Gelu(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu")

    def Swish(self, node: ir.Node, _: int) -> Description | None:
        name = {1.0: "silu", float(np.float32(1.702)): "quick_gelu"}.get(
            attribute(node, "alpha", 1.0)
        )
        return self.first(node, name) if name else None

    def Clip(self, node: ir.Node, _: int) -> Description | None:
        low, high = (
            self.constants.number(value) if (value := input_of(node, index)) else default
            for index, default in ((1, -math.inf), (2, math.inf))
        )
        return None if None in (low, high) else self.first(node, "clamp", low=low, high=high)

    def Max(self, node: ir.Node, _: int) -> Description | None:
        terms = sorted(self.inputs(node), key=lambda term: term.number is not None)
        if len(terms) != 2 or terms[1].number is None:
            return None
        bound = "low" if node.op_type == "Max" else "high"
        return "clamp", terms[:1], {"low": -math.inf, "high": math.inf, bound: terms[1].number}

    Min = Max

    def ReduceMean(self, node: ir.Node, _: int) -> Description:
        last, keepdims = (
            self.is_last(self.constants.axes(node), node.inputs[0]),
            attribute(node, "keepdims", 1),
        )
        op = "mean" if node.op_type == "ReduceMean" else "amax"
        return self.first(node, op, last=last, keepdims=bool(keepdims))

    ReduceMax = ReduceMean

    def Squeeze(self, node: ir.Node, _: int) -> Description | None:
        longer = node.inputs[0] if node.op_type == "Squeeze" else node.outputs[0]
        return (
            self.first(node, node.op_type.lower())
            if self.is_last(self.constants.axes(node), longer)
            else None
        )

    Unsqueeze = Squeeze

    def Split(self, node: ir.Node, index: int) -> Description | None:
        x, given = self.term(node.inputs[0]), input_of(node, 1)
        if len(node.outputs) != 2 or x.width is None or x.width % 2:
            return None
        parts = self.constants.axes(node, "split")
        is_even = parts == [x.width // 2] * 2 if parts else given is None
        is_last = self.is_last([attribute(node, "axis", 0)], x.source)
        return self.first(node, "half", second=index == 1) if is_even and is_last else None

    def Slice(self, node: ir.Node, _: int) -> Description | None:
        x = self.term(node.inputs[0])
        starts, ends, axes, steps = (
            self.constants.integers(value) if (value := input_of(node, index)) else [default]
            for index, default in ((1, 0), (2, 0), (3, 0), (4, 1))
        )
        if not (x.width and starts and ends and steps == [1] and self.is_last(axes, x.source)):
            return None
        bounds, half = slice(starts[0], ends[0]).indices(x.width)[:2], x.width / 2
        is_half = len(starts) == 1 and bounds in ((0, half), (half, x.width))
        return self.first(node, "half", second=bounds[0] > 0) if is_half else None

    def QuantizeLinear(self, node: ir.Node, _: int) -> Description | None:
        """Along the rows it is `cast(round(v / s))`."""
        v, scale = (self.term(value) for value in node.inputs[:2])
        axis, block = attribute(node, "axis", 1), attribute(node, "block_size", 0)
        if not self.is_zero(input_of(node, 2)) or v.shape is None or scale.shape is None:
            return None
        if block == 0 and len(v.shape) == 2 and axis in (0, -2) and len(scale.shape) == 1:
            scale = self.add(Term("unsqueeze", [scale], dtype=scale.dtype))
        elif block != v.width or not self.is_last([axis], v.source):
            return None
        quotient = self.add(Term("div", [v, scale], dtype=v.dtype))
        return "cast", [self.add(Term("round", [quotient], dtype=v.dtype))], {}

    def is_zero(self, value: ir.Value | None, depth: int = 8) -> bool:
        node: Any = value.producer() if value else None
        if is_standard(node, "ConstantOfShape"):
            fill = attribute(node, "value")
            array = np.zeros(1) if fill is None else self.constants.view.stored.array(fill)
            return array is not None and not array.any()
        if depth and is_standard(node, "Expand", "Cast", "CastLike"):
            return self.is_zero(node.inputs[0], depth - 1)
        return value is None or self.constants.is_filled(value, 0)

    def norm(self, op: str, node: ir.Node, x: Any, parameters: Any, **attrs: Any) -> Description:
        gamma, beta = (value and self.term(value) for value in parameters)
        attrs |= {"gamma": gamma, "beta": beta, "epsilon": attribute(node, "epsilon", 1e-5)}
        return op, [self.term(x), *filter(None, (gamma, beta))], attrs

    def parameters(self, node: ir.Node) -> list[ir.Value | None]:
        """gamma and beta, but None for a gamma of ones or a beta of zeros."""
        found = (input_of(node, 1), 1), (input_of(node, 2), 0)
        return [None if self.constants.is_filled(value, idle) else value for value, idle in found]

    def LayerNormalization(self, node: ir.Node, _: int) -> Description | None:
        if any(map(is_used, node.outputs[1:])):
            return None
        op = "layer_norm" if node.op_type == "LayerNormalization" else "rms_norm"
        last = self.is_last([attribute(node, "axis", -1)], node.inputs[0])
        return self.norm(op, node, node.inputs[0], self.parameters(node), last=last)

    RMSNormalization = LayerNormalization

    def GroupNormalization(self, node: ir.Node, _: int) -> Description | None:
        if self.constants.opset < 21:  # Its parameters were for each group.
            return None
        if any(len(sizes(value) or ()) != 1 for value in node.inputs[1:]):
            return None
        groups = attribute(node, "num_groups")
        return self.norm(
            "group_norm", node, node.inputs[0], self.parameters(node), num_groups=groups
        )

    def InstanceNormalization(self, node: ir.Node, _: int) -> Description | None:
        if not (channels := self.term(node.inputs[1]).width):
            return None
        return self.norm(
            "group_norm", node, node.inputs[0], self.parameters(node), num_groups=channels
        )

    def Reshape(self, node: Any, _: int) -> Description | None:
        """GroupNorm as exporters write it: to `[N, G, -1]`, InstanceNormalization, and back."""
        norm = node.inputs[0].producer()
        if not is_standard(norm, "InstanceNormalization") or any(self.parameters(norm)):
            return None
        into = grouped.producer() if (grouped := norm.inputs[0]) else None
        if not is_standard(into, "Reshape") or into.graph is not self.graph:
            return None
        x, groups = into.inputs[0], self.term(norm.inputs[1]).width
        shape: Any = sizes(x)
        targets: list[Any] = [self.constants.as_sizes(n.inputs[1]) for n in (into, node)]
        there, back = targets
        if (
            any(a is None for a in (shape, there, back))
            or not groups
            or len(back) != len(shape)
            or len(shape) < 2
            or len(there) != 3
        ):
            return None
        keeps_batch = there[0] == shape[0] or (there[0] == 0 and not attribute(into, "allowzero"))
        differing = [axis for axis in range(len(shape)) if back[axis] != shape[axis]]
        restores = not differing or [back[axis] for axis in differing] == [-1]
        divides = isinstance(shape[1], int) and shape[1] > 0 and shape[1] % groups == 0
        if not (keeps_batch and there[1] == groups and restores and divides):
            return None
        return self.norm("group_norm", norm, x, (None, None), num_groups=groups)
