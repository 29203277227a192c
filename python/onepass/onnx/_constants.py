"""The values that a graph computes without its inputs, also from outer scopes and known sizes."""

import warnings
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

_MOVES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Concat", "Slice", "Gather"}
"""These only move the elements of their first input, or for Concat of all."""
_FOLDED = _MOVES | {
    "Constant", "ConstantOfShape", "Shape", "Cast", "CastLike", "Transpose", "Split", "Expand",
    "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "Pow",
}  # fmt: skip
_FIRST_TOKEN = -(2**62)
_MOST_EXPANDED = 2**24


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    """Whether it is a node of ONNX's own domain, and of one of these types."""
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def sizes(value: ir.Value) -> tuple[int | str | None, ...] | None:
    if value.shape is None:
        return None
    return tuple(
        (size if size >= 0 else None) if isinstance(size, int) else size.value or None
        for size in value.shape
    )


def _has_tokens(array: Any) -> bool:
    return bool(array.dtype == np.int64 and (array < _FIRST_TOKEN // 2).any())


class Constants:
    """Evaluates on demand. In a shape, each unknown size is a token: a very negative number."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._arrays: dict[ir.Value, Any] = {}
        self._tokens: dict[object, int] = {}
        self._candidates: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        """Call it for each node, in order and outer graphs first."""
        read = node.inputs[: {"Shape": 0, "CastLike": 1}.get(node.op_type)]
        if is_standard(node, *_FOLDED) and all(v is None or self._may_fold(v) for v in read):
            self._candidates.update(node.outputs)

    def _may_fold(self, value: ir.Value) -> bool:
        # An initializer that is also an input is only a default.
        return value in self._candidates or (value.is_initializer() and not value.is_graph_input())

    def get(self, value: ir.Value | None) -> Any:
        """A NumPy array, or None."""
        array = self.with_tokens(value)
        return None if array is None or _has_tokens(array) else array

    def number(self, value: ir.Value | None) -> float | None:
        """Its value if it is one number, with at most one axis."""
        if value is None or sizes(value) not in (None, (), (1,)):
            return None
        array = self.get(value)
        is_one = array is not None and array.shape in ((), (1,)) and array.dtype.kind in "fiuV"
        return float(array.item()) if is_one else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        array = self.get(value)
        return None if array is None else [int(entry) for entry in array.flat]

    def axes(self, node: ir.Node, name: str = "axes") -> list[int] | None:
        """What older opsets give as an attribute, and newer ones as the second input."""
        return list(attribute(node, name, ())) or self.integers(input_of(node, 1))

    def shape_of(self, value: ir.Value) -> Any:
        if (shape := sizes(value)) is None:
            return None

        def token(key: object) -> int:
            return self._tokens.setdefault(key, _FIRST_TOKEN - len(self._tokens))

        known = [s if isinstance(s, int) else token(s or (value, i)) for i, s in enumerate(shape)]
        return np.array(known, np.int64)

    def with_tokens(self, value: ir.Value | None) -> Any:
        if value is None or not self._may_fold(value):
            return None
        if value not in self._arrays:
            node = value.producer()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    results = self._evaluate(node) if node else [value.const_value.numpy()]  # type: ignore[union-attr]
            except Exception:  # Data that was not loaded, or a node that cannot run.
                results = []
            self._arrays[value] = None
            self._arrays.update(zip(node.outputs if node else [value], results, strict=False))
        return self._arrays[value]

    def _evaluate(self, node: Any) -> list[Any]:
        if node.op_type == "Constant" and "value" in node.attributes:
            return [attribute(node, "value").numpy()]
        if node.op_type == "Shape":
            return [
                self.shape_of(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
            ]
        arrays = {value.name: self.with_tokens(value) for value in node.inputs if value is not None}
        if node.op_type == "CastLike":
            return [self.get(node.inputs[0]).astype(node.inputs[1].dtype.numpy())]
        moves = node.op_type in _MOVES or (node.op_type, attribute(node, "to")) == ("Cast", 7)
        for index, array in enumerate(arrays.values()):
            is_moved = moves and (index == 0 or node.op_type == "Concat")
            if array is None or (_has_tokens(array) and not is_moved):
                return []
        if (
            node.op_type in ("ConstantOfShape", "Expand")
            and array.prod(dtype=float) > _MOST_EXPANDED
        ):
            return []
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets={"": self.opset})
        return [np.asarray(result) for result in evaluator.run(None, arrays)]
