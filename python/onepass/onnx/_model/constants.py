"""The values that a graph computes without its inputs, also from outer scopes and known sizes."""

import math
import warnings
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onepass.onnx._model import algebra, budget
from onepass.onnx._model.storage import bytes_of
from onepass.onnx._model.view import (
    View,
    attribute,
    has_type,
    input_of,
    is_standard,
    sizes,
    subgraphs,
)

_MOVES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Concat", "Slice", "Gather"}
"""These only move the elements of their first input, or for Concat of all."""
_FOLDED = _MOVES | {
    "Constant", "ConstantOfShape", "Shape", "Cast", "CastLike", "Transpose", "Split", "Expand",
    "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "Pow", "Equal", "Where",
}  # fmt: skip
_FIRST_TOKEN = -(2**62)
_LARGEST_KEPT = 2**20
"""Stored tensors of more bytes are read again whenever they are needed."""


def count_of(value: ir.Value) -> int | None:
    """How many elements it has, if all its sizes are known."""
    shape: Any = sizes(value)
    return None if shape is None or not all(type(s) is int for s in shape) else math.prod(shape)


def is_small(value: ir.Value) -> bool:
    """Whether it is no larger than a shape."""
    return (count := count_of(value)) is not None and count <= 2 * budget.MOST_AXES


def signature(view: View, node: ir.Node) -> tuple[Any, ...]:
    """What a node does, without its names."""
    ends = (tuple(bool(v is not None and v.name) for v in e) for e in (node.inputs, node.outputs))
    return node.op_type, *ends, *(a.SerializeToString() for a in view.protos[node].attribute)


def anonymous(view: View, node: ir.Node) -> onnx.NodeProto:
    """A node whose inputs are named "0", "1" and so on."""
    proto = view.protos[node]
    return onnx.NodeProto(
        op_type=proto.op_type,
        domain=node.domain,
        input=[name and f"{index}" for index, name in enumerate(proto.input)],
        output=[name and f"output {index}" for index, name in enumerate(proto.output)],
        attribute=proto.attribute,
    )


def _has_tokens(array: Any) -> bool:
    if array.dtype != np.int64 or array.size > 2 * budget.MOST_AXES:
        return False
    return bool(((array <= _FIRST_TOKEN) & (array > _FIRST_TOKEN - 2**40)).any())


class Constants:
    """Evaluates on demand. In a shape, each unknown size is a token: a very negative number."""

    def __init__(self, view: View, *, presumes: bool = False) -> None:
        self.view, self.opset = view, view.opset
        self.presumes = presumes
        """Whether the shapes presume that a dynamic size is never enlarged by a broadcast. That
        suits the rewrites whose nodes check it when they run."""
        self.assumed: set[ir.Value] = set()
        """The values whose shapes rest on a declaration that nothing enforces."""
        self.allowance = budget.computed_bytes(view.stored)
        self.runtime_allowance: float = self.allowance
        """Negative if ONNX Runtime's own constant folding might take too much."""
        self.unaffordable: set[ir.Value] = set()
        self._tensors = {
            value: tensor
            for value, tensor in view.initializers.items()
            if isinstance(tensor, onnx.TensorProto)
        }
        self._origins: dict[ir.Value, ir.Value] = {}
        """For each value that may be folded, the first one that is computed in the same way."""
        self._firsts: dict[object, ir.Node] = {}
        self._fixed: set[ir.Value] = set()
        self._stored: set[ir.Value] = set()
        self._arrays: dict[ir.Value, Any] = {}
        self._tokens: dict[object, int] = {}
        self._sizes: dict[int, Any] = {}
        self._evaluators: dict[object, ReferenceEvaluator] = {}
        self._fills: dict[object, bool] = {}

    def origin(self, value: ir.Value | None) -> ir.Value | None:
        """A value that stands for all that are known to equal this one, if it may be folded."""
        return value if value in self._tensors else value and self._origins.get(value)

    def add_stored(self, value: ir.Value, tensor: onnx.TensorProto) -> None:
        self._tensors[value] = tensor

    def visit(self, node: ir.Node) -> None:
        """Call it for each node once its results have their shapes, in order."""
        self._charge_runtime(node)
        is_closed = "Random" not in node.op_type and not any(True for _ in subgraphs(node))
        if is_closed and all(map(self.is_weight, filter(None, node.inputs))):
            self._stored.update(node.outputs)
        if not is_standard(node, *_FOLDED) or node.outputs[0] in self._tensors:
            return
        if node.op_type == "Identity" and (origin := self.origin(node.inputs[0])):
            self._origins[node.outputs[0]] = origin
            return
        read = [value for value in self._read_by(node) if value is not None]
        is_shape = all(is_small(v) and v.dtype == ir.DataType.INT64 for v in node.outputs)
        if not (is_shape or all(map(self.origin, read))) or None in map(count_of, node.outputs):
            return
        first = node
        if not (is_shape or node.op_type in ("Constant", "CastLike")):
            key = signature(self.view, node), *map(self._key, read)
            first = self._firsts.setdefault(key, node)
        self._origins.update(zip(node.outputs, first.outputs, strict=True))

    def _key(self, value: ir.Value) -> object:
        array = self.with_tokens(value) if is_small(value) else None
        return self.origin(value) if array is None else (array.dtype, array.shape, array.tobytes())

    def _charge_runtime(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if has_type(node, "Shape", "Size"):
            is_fixed = count_of(inputs[0]) is not None
        else:
            is_fixed = all(v in self._fixed or v in self.view.initializers for v in inputs)
        for value in node.outputs if is_fixed else ():
            self._fixed.add(value)
            if value.name and value not in self._tensors:
                count = count_of(value)
                cost = math.inf if count is None else bytes_of(value.dtype or 1, count)
                self.runtime_allowance -= cost

    def get(self, value: ir.Value | None) -> Any:
        """A NumPy array, or None."""
        array = self.with_tokens(value) if self.origin(value) else None
        return None if array is None or _has_tokens(array) else array

    def has(self, value: ir.Value | None) -> bool:
        """Whether `get` gives an array. It reads no large one to tell."""
        if (tensor := self._tensors.get(self.origin(value))) is not None:  # type: ignore[arg-type]
            return self.view.stored.path is not None or not tensor.external_data
        return self.get(value) is not None

    def is_weight(self, value: ir.Value | None) -> bool:
        """Whether it is stored, or computed from what is stored alone."""
        return (
            value in self._stored or value in self.view.initializers or value in self.view.defaults
        )

    def why_unknown(self, weight: ir.Value) -> str:
        """For a weight that `has` denies."""
        if weight in self.view.defaults:
            return "its weights are also an input of the model, which can replace them"
        if weight in self.unaffordable:
            return "its weights are too large to compute"
        if (node := weight.producer()) is not None:
            return f"its weights come from a {node.op_type} that onepass cannot evaluate"
        return "its weights are sparse, or are external data that is not loaded"

    def is_filled(self, value: ir.Value | None, number: int) -> bool:
        """Whether it is a constant with this number everywhere."""
        if (key := (self.origin(value), number)) not in self._fills:
            self._fills[key] = (array := self.get(value)) is not None and (array == number).all()
        return self._fills[key]

    def number(self, value: ir.Value | None) -> float | None:
        """Its value if it is one number, with at most one axis."""
        if value is None or sizes(value) not in ((), (1,)):
            return None
        array = self.get(value)
        return float(array.item()) if array is not None and array.dtype.kind in "fiuV" else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        array = self.get(value) if value and is_small(value) else None
        return None if array is None or array.dtype.kind != "i" else array.ravel().tolist()

    def axes(self, node: ir.Node, name: str = "axes") -> list[int] | None:
        """What older opsets give as an attribute, and newer ones as the second input."""
        return list(attribute(node, name, ())) or self.integers(input_of(node, 1))

    def _token(self, key: object, size: int | str | None) -> int:
        token = self._tokens.setdefault(key, _FIRST_TOKEN - len(self._tokens))
        self._sizes[token] = size
        return token

    def shape_of(self, value: ir.Value) -> Any:
        """Sizes that are only declared are tokens too, so that they never become constants."""
        if (shape := sizes(value)) is None:
            return None
        is_sure = value not in self.assumed
        known = [s if is_sure and isinstance(s, int) else self._token(s, s) for s in shape]
        return np.array(known, np.int64)

    def as_sizes(self, value: ir.Value | None, rank: int = 1) -> list[Any] | None:
        """The entries of a shape: numbers, symbols, and None for what is not known at all."""
        is_shape = value is not None and is_small(value) and len(sizes(value) or ()) == rank
        if not is_shape or (array := self.with_tokens(value)) is None or array.dtype != np.int64:
            return None
        return [self._sizes.get(entry, entry) for entry in array.ravel().tolist()]

    @staticmethod
    def _read_by(node: Any) -> Any:
        return node.inputs[: {"Shape": 0, "CastLike": 1}.get(node.op_type)]

    def with_tokens(self, value: ir.Value | None) -> Any:
        if (origin := self.origin(value)) is None:
            return self._unknown(value)
        if origin in self._tensors and origin not in self._arrays:
            array = self.view.stored.array(self._tensors[origin])
            if array is not None and array.nbytes > _LARGEST_KEPT:
                return array
            self._arrays[origin] = array
        pending = [origin]
        while pending:
            node: Any = pending[-1].producer()
            if pending[-1] in self._arrays:
                pending.pop()
                continue
            if pending[-1] in self._tensors:  # Many nodes may each take a little of it.
                self._arrays[pending[-1]] = self.view.stored.array(self._tensors[pending[-1]])
                continue
            cost = sum(bytes_of(v.dtype or 1, count_of(v) or 0) for v in node.outputs)
            read = [o for o in map(self.origin, self._read_by(node)) if o is not None]
            needed = [o for o in read if o not in self._arrays]
            if cost > self.allowance or not self.unaffordable.isdisjoint(read):
                self.unaffordable.update(node.outputs)
                self._arrays.update(dict.fromkeys(node.outputs))
            elif needed:
                pending += needed
            else:
                self.allowance -= 0 if all(map(is_small, node.outputs)) else cost
                results = self._evaluate(node) or [self._unknown(v) for v in node.outputs]
                self._arrays.update(zip(node.outputs, results, strict=True))
        return self._arrays[origin]

    def _unknown(self, value: ir.Value | None) -> Any:
        """Tokens that equal nothing else, if the value could be part of a shape."""
        if value is None or value.dtype != ir.DataType.INT64 or not is_small(value):
            return None
        tokens = [self._token((value, index), None) for index in range(count_of(value) or 0)]
        return np.array(tokens, np.int64).reshape(sizes(value))

    def _evaluate(self, node: Any) -> list[Any]:
        """Nothing, if it cannot."""
        if node.op_type == "Shape":
            shape = self.shape_of(node.inputs[0])
            return (
                [] if shape is None else [shape[attribute(node, "start") : attribute(node, "end")]]
            )
        arrays = {f"{k}": self.with_tokens(v) for k, v in enumerate(self._read_by(node)) if v}
        if (result := self._of_sizes(node, [*arrays.values()])) is not None:
            return [result] if result.shape == sizes(node.outputs[0]) else []
        moves = node.op_type in _MOVES or (node.op_type, attribute(node, "to")) == ("Cast", 7)
        moves = moves and all(map(is_small, node.outputs))
        for index, array in enumerate(arrays.values()):
            is_moved = moves and (index == 0 or node.op_type == "Concat")
            is_moved |= node.op_type == "Where" and all(map(is_small, node.outputs))
            if array is None or (_has_tokens(array) and not is_moved):
                return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                results = self._run(node, arrays)
            except MemoryError:
                raise
            except Exception:  # It cannot run, so it stays for the runtime to judge.
                return []
        return results if [r.shape for r in results] == [*map(sizes, node.outputs)] else []

    def _of_sizes(self, node: ir.Node, arrays: list[Any]) -> Any:
        """The result of arithmetic on sizes, some of which are tokens; or None."""
        if node.op_type not in ("Add", "Mul", "Div", "Equal") or any(a is None for a in arrays):
            return None
        if len(arrays) != 2 or not any(map(_has_tokens, arrays)) or not is_small(node.outputs[0]):
            return None
        pairs, entries = np.broadcast(*arrays), list[int]()
        for pair in pairs:
            a, b = (self._sizes.get(entry, entry) for entry in map(int, pair))
            size: int | str | None = None
            if node.op_type == "Equal":  # Exporters look for the -1 of PyTorch's `expand`.
                is_decided = b == -1 and a is not None
                size = int(a == b) if is_decided else None
            elif any(
                int(entry) in self._sizes and not isinstance(each, str)
                for entry, each in zip(pair, (a, b), strict=True)
            ):
                return None  # A size that is only declared must not become a constant.
            elif node.op_type == "Add":
                size = a if b == 0 else b if a == 0 else None
            else:
                size = (
                    algebra.product([a, b]) if node.op_type == "Mul" else algebra.quotient([a], [b])
                )
            if size is None:
                return None
            entries.append(size if isinstance(size, int) else self._token(size, size))
        return np.array(entries, bool if node.op_type == "Equal" else np.int64).reshape(pairs.shape)

    def _run(self, node: Any, arrays: dict[str, Any]) -> list[Any]:
        if node.op_type == "CastLike":
            return [arrays["0"].astype(node.inputs[1].dtype.numpy())]
        if node.op_type == "Unsqueeze" and "axes" in node.attributes:
            # ONNX's evaluator misplaces several axes at once, and fails on a scalar.
            return [np.expand_dims(arrays["0"], tuple(attribute(node, "axes")))]
        if (key := signature(self.view, node)) not in self._evaluators:
            proto = anonymous(self.view, node)
            self._evaluators[key] = ReferenceEvaluator(proto, opsets={"": self.opset})
        return [np.asarray(result, order="C") for result in self._evaluators[key].run(None, arrays)]
