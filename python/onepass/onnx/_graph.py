"""Describes an ONNX graph as terms."""

import math
from typing import Any

import onnx_ir as ir

from onepass._patterns import Term, ordered
from onepass.onnx._constants import Constants, attribute, input_of, is_standard, is_used, sizes

_ELEMENTWISE = (
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Tanh", "Erf",
    "Sigmoid", "Relu", "Round",
)  # fmt: skip
Description = tuple[str, list[Term], dict[str, Any]]


def dtype_name(value: ir.Value) -> str:
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return value.dtype.numpy().name if is_tensor and value.dtype is not None else ""


class _Reader:
    """A method named after a node's type describes its result, or returns None."""

    def __init__(self, graph: ir.Graph, constants: Constants) -> None:
        self.graph, self.constants = graph, constants
        self.terms: list[Term] = []
        self.by_value: dict[ir.Value, Term] = {}

    def term(self, value: Any, description: Description | None = None) -> Term:
        if value not in self.by_value:
            number = self.constants.number(value)
            op, args, attrs = description if description and number is None else ("", [], {})
            term = Term(op, args, attrs, sizes(value), dtype_name(value), number, value)
            used_inside = any(use.node.graph is not self.graph for use in value.uses())
            term.is_output = value.is_graph_output() or used_inside
            self.by_value[value] = self.add(term)
        return self.by_value[value]

    def add(self, term: Term) -> Term:
        self.terms.append(term)
        return term

    def read(self, node: ir.Node) -> None:
        describe = getattr(self, node.op_type, None) if is_standard(node, node.op_type) else None
        for index, value in enumerate(node.outputs):
            description = describe(node, index) if describe else None
            if is_standard(node, *_ELEMENTWISE):
                description = node.op_type.lower(), self.inputs(node), {}
            self.term(value, description or ("", self.inputs(node), {}))

    def inputs(self, node: ir.Node) -> list[Term]:
        """With the values that its subgraphs take from this one."""
        values = list(node.inputs)
        if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
            for attr in node.attributes.values():
                if attr.type == ir.AttributeType.GRAPH:
                    inner = (v for n in attr.value.all_nodes() for v in n.inputs)
                    values += [v for v in inner if v is not None and v.graph is self.graph]
        return [self.term(value) for value in values if value is not None]

    def first(self, node: ir.Node, op: str, **attrs: Any) -> Description:
        return op, [self.term(node.inputs[0])], attrs

    def is_last(self, axes: Any, value: Any) -> bool:
        rank = len(sizes(value) or ())
        return axes is not None and list(axes) in ([-1], [rank - 1])

    def Cast(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "cast")

    def Identity(self, node: ir.Node, _: int) -> Description | None:
        return self.first(node, "cast") if "float" in dtype_name(node.outputs[0]) else None

    def Gelu(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu")

    def Swish(self, node: ir.Node, _: int) -> Description | None:
        return self.first(node, "silu") if attribute(node, "alpha", 1.0) == 1 else None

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

    def is_zero(self, value: ir.Value | None) -> bool:
        node: Any = value.producer() if value else None
        if is_standard(node, "ConstantOfShape"):
            return "value" not in node.attributes or not attribute(node, "value").numpy().any()
        if is_standard(node, "Expand", "Cast", "CastLike"):
            return self.is_zero(node.inputs[0])
        array = self.constants.get(value)
        return value is None or (array is not None and not array.any())

    def norm(self, op: str, node: ir.Node, x: Any, parameters: Any, **attrs: Any) -> Description:
        gamma, beta = (value and self.term(value) for value in parameters)
        attrs |= {"gamma": gamma, "beta": beta, "epsilon": attribute(node, "epsilon", 1e-5)}
        return op, [self.term(x), *filter(None, (gamma, beta))], attrs

    def parameters(self, node: ir.Node) -> list[ir.Value | None]:
        """gamma and beta, but None for a gamma of ones or a beta of zeros."""
        found = [input_of(node, 1), input_of(node, 2)]
        arrays = zip(map(self.constants.get, found), (1, 0), found, strict=True)
        return [None if a is not None and (a == idle).all() else value for a, idle, value in arrays]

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
        if (
            not is_standard(into := norm.inputs[0].producer(), "Reshape")
            or into.graph is not self.graph
        ):
            return None
        x, groups = into.inputs[0], self.term(norm.inputs[1]).width
        shape = self.constants.shape_of(x)
        there, back = (self.constants.with_tokens(n.inputs[1]) for n in (into, node))
        if (
            any(a is None for a in (shape, there, back, groups))
            or len(back) != len(shape)
            or len(shape) < 2
        ):
            return None
        keeps_batch = there[0] == shape[0] or (there[0] == 0 and not attribute(into, "allowzero"))
        differing = [axis for axis in range(len(shape)) if back[axis] != shape[axis]]
        restores = not differing or [back[axis] for axis in differing] == [-1]
        divides = shape[1] > 0 and shape[1] % groups == 0
        if not (len(there) == 3 and keeps_batch and there[1] == groups and restores and divides):
            return None
        return self.norm("group_norm", norm, x, (None, None), num_groups=groups)


def terms_of(graph: ir.Graph, constants: Constants) -> list[Term]:
    reader = _Reader(graph, constants)
    for node in graph:
        reader.read(node)
    return ordered(reader.terms)
