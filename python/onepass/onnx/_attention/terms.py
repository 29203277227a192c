"""Describes the nodes of an attention as the terms that the shared pattern reads."""

from typing import Any

import onnx_ir as ir

from onepass._patterns import Term
from onepass._patterns.terms import Size
from onepass.onnx._attention.rotary import RotaryNode, rotary_node
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.inferred import is_whole, sliced_axes
from onepass.onnx._model.reader import Description, Reader
from onepass.onnx._model.view import attribute, has_type, input_of, is_used, sizes

_HEADS_FIRST = (0, 2, 1, 3)


def is_inference(dropout: ir.Node, constants: Constants) -> bool:
    """Whether a Dropout only passes its input on."""
    training = input_of(dropout, 2)
    is_off = training is None or constants.is_filled(training, 0)
    return is_off and not any(map(is_used, dropout.outputs[1:]))


def _hidden_states(node: ir.Node, constants: Constants) -> list[ir.Value | None]:
    """The results of layers, and whatever is split into heads."""
    x, weight = input_of(node, 0), input_of(node, 1)
    if "MatMul" in node.op_type or node.op_type == "Gemm":
        return [*node.outputs] if constants.is_weight(weight) else []
    if has_type(node, "Attention"):
        return [*node.inputs[:3]]
    old, new = sizes(x) or (), sizes(node.outputs[0]) or () if node.outputs else ()
    is_split = has_type(node, "Reshape") and len(old) == 3 < len(new)
    return [x] if is_split and isinstance(old[-1], int) and new[-1] not in (1, old[-1]) else []


class AttentionReader(Reader):
    def __init__(self, graph: ir.Graph, constants: Constants) -> None:
        super().__init__(graph, constants)
        found = (value for node in graph for value in _hidden_states(node, constants))
        self._hidden = {value for value in found if not constants.is_weight(value)} - {None}

    def add(self, term: Term) -> Term:
        node = term.source.producer() if isinstance(term.source, ir.Value) else None
        follows = not has_type(node, "Shape", "Size") and any(a.is_hidden for a in term.args)
        term.is_hidden = follows or term.source in self._hidden
        return super().add(term)

    def describe(self, node: ir.Node, index: int) -> Description | None:
        rotary = rotary_node(node)
        return self._rotary(rotary) if rotary else super().describe(node, index)

    def _made(self, op: str, args: list[Term], shape: Any, **attrs: Any) -> Term:
        """A value inside a node."""
        return self.add(Term(op, args, attrs, tuple(shape), args[0].dtype))

    def _part(self, x: Term, axis: int, part: slice) -> Term:
        shape = list(x.shape or ())
        size = shape[axis]
        shape[axis] = len(range(size)[part]) if isinstance(size, int) else None
        return self._made("slice", [x], shape, axis=axis % len(shape), part=part)

    def Reshape(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "reshape")

    Squeeze = Unsqueeze = Flatten = Reshape

    def Expand(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "expand")

    def Transpose(self, node: ir.Node, _: int) -> Description | None:
        axes = range(len(sizes(node.inputs[0]) or ()))
        perm = tuple(attribute(node, "perm", axes[::-1]))
        return self.first(node, "transpose", perm=perm) if sorted(perm) == [*axes] else None

    def Slice(self, node: ir.Node, _: int) -> Description | None:
        x, parts = self.term(node.inputs[0]), sliced_axes(node, self.constants)
        if parts is None or None in parts.values():
            return None
        for axis, part in parts.items():
            x = self._part(x, axis, part) if part and not is_whole(part) else x
        return "reshape", [x], {}

    def _axis(self, node: ir.Node, default: int = 0) -> int | None:
        axis, rank = attribute(node, "axis", default), len(sizes(node.inputs[0]) or ())
        return int(axis % rank) if -rank <= axis < rank else None

    def Split(self, node: ir.Node, index: int) -> Description | None:
        if (axis := self._axis(node)) is None:
            return None
        shapes = [sizes(value) for value in node.outputs[: index + 1]]
        counts = [size for shape in shapes if shape and isinstance(size := shape[axis], int)]
        if len(counts) <= index or not self.constants.assumed.isdisjoint(node.inputs[1:]):
            return None
        return self.first(node, "slice", axis=axis, part=slice(sum(counts[:-1]), sum(counts)))

    def Gather(self, node: ir.Node, _: int) -> Description | None:
        axis, index = self._axis(node), self.constants.integers(node.inputs[1])
        if axis is None or index is None or len(index) != 1:
            return None
        part = slice(index[0], index[0] + 1 or None)
        return "reshape", [self._part(self.term(node.inputs[0]), axis, part)], {}

    def Concat(self, node: ir.Node, _: int) -> Description | None:
        axis = self._axis(node)
        return None if axis is None else ("concat", self.inputs(node), {"axis": axis})

    def MatMul(self, node: ir.Node, _: int) -> Description | None:
        is_layer = any(map(self.constants.is_weight, node.inputs))
        return None if is_layer else ("matmul", self.inputs(node), {})

    def Softmax(self, node: ir.Node, _: int) -> Description | None:
        axis = attribute(node, "axis", -1 if self.constants.opset >= 13 else 1)
        return self.first(node, "softmax") if self.is_last([axis], node.inputs[0]) else None

    def IsNaN(self, node: ir.Node, _: int) -> Description:
        return self.first(node, "isnan")

    def Where(self, node: ir.Node, _: int) -> Description:
        return "where", self.inputs(node), {}

    def Dropout(self, node: ir.Node, index: int) -> Description | None:
        return None if index or not is_inference(node, self.constants) else self.Identity(node, 0)

    def _heads(self, x: Term, number: int) -> Term | None:
        """As `[B, H, S, D]`."""
        if len(shape := x.shape or ()) == 4:
            return x
        if len(shape) != 3 or not x.width or number <= 0 or x.width % number:
            return None
        split: list[Size] = [*shape[:2], number, x.width // number]
        order = [split[axis] for axis in _HEADS_FIRST]
        return self._made(
            "transpose", [self._made("reshape", [x], split)], order, perm=_HEADS_FIRST
        )

    def Attention(self, node: ir.Node, index: int) -> Description | None:
        if index or any(node.inputs[4:]) or any(map(is_used, node.outputs[1:])):
            return None
        numbers = [attribute(node, f"{kind}_num_heads", 0) for kind in ("q", "kv", "kv")]
        rows, mask = self.inputs(node)[:3], self.inputs(node)[3:]
        q, k, v = map(self._heads, rows, numbers)
        if not (q and k and v and q.shape and k.shape):
            return None
        for each in mask:
            # From opset 24 on, a mask that is too short hides the other keys.
            is_short = self.constants.opset >= 24 and (each.shape or ())[-1:] != k.shape[2:3]
            if is_short or not (each.dtype == "bool" or "float" in each.dtype):
                return None
        attrs = {
            "scale": attribute(node, "scale"),
            "softcap": attribute(node, "softcap", 0.0),
            "causal": bool(attribute(node, "is_causal")),
        }
        # ONNX Runtime takes a scale of 0 for the default, and ONNX's definition does not.
        if attrs["softcap"] < 0 or attrs["scale"] == 0:
            return None
        shape = [*q.shape[:3], v.width]
        y = self._made("attention", [q, k, v, *mask], shape, **attrs)
        if q is rows[0]:
            return "reshape", [y], {}
        order = [shape[axis] for axis in _HEADS_FIRST]
        return "reshape", [self._made("transpose", [y], order, perm=_HEADS_FIRST)], {}

    def _rotary(self, rotary: RotaryNode) -> Description | None:
        x, half = self.term(rotary.x), rotary.rotated // 2
        if x.shape is None or len(x.shape) != 4:
            return None
        front = x.shape[:3]
        cos, sin = (
            self.add(Term(shape=(front[0], 1, front[2], half), dtype=x.dtype, source=table))
            for table in rotary.tables
        )
        parts = [slice(0, half), slice(half, 2 * half)]
        if rotary.interleaved:
            parts = [slice(first, 2 * half, 2) for first in (0, 1)]
        a, b = (self._part(x, -1, part) for part in parts)

        def of(op: str, *args: Term) -> Term:
            return self._made(op, [*args], [*front, half])

        turned = [
            of("sub", of("mul", a, cos), of("mul", b, sin)),
            of("add", of("mul", b, cos), of("mul", a, sin)),
        ]
        if rotary.interleaved:
            singles = [self._made("reshape", [each], [*front, half, 1]) for each in turned]
            pairs = self._made("concat", singles, [*front, half, 2], axis=4)
            turned = [self._made("reshape", [pairs], [*front, 2 * half])]
        rest = [self._part(x, -1, slice(2 * half, None))] if x.width != 2 * half else []
        return "concat", turned + rest, {"axis": 3}
