"""The shapes of results where ONNX's own rules give up, and so would on all that follows."""

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from onepass._patterns.terms import Size
from onepass.onnx._model import algebra
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import named_inputs
from onepass.onnx._model.view import DOMAIN, attribute, input_of, is_contrib, is_standard, sizes

Shape = Sequence[Size]
BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "And", "Or", "Equal", "Less",
    "LessOrEqual", "Greater", "GreaterOrEqual",
)  # fmt: skip
_LARGEST_INDEX = 2**63 - 1


def _broadcast(shapes: Sequence[Shape], presumes: bool) -> Shape:
    """The operand with the most known elements leads, as scores do beside their mask."""
    ranked = sorted(shapes, key=lambda shape: -math.prod(s for s in shape if isinstance(s, int)))
    return functools.reduce(functools.partial(algebra.broadcast, presumes=presumes), ranked)


def sliced_axes(node: ir.Node, constants: Constants) -> dict[int, slice | None] | None:
    """What a Slice takes along each axis that it names, with None where the run decides."""
    rank, count = len(sizes(node.inputs[0]) or ()), (sizes(input_of(node, 1)) or [None])[0]
    if not rank or not isinstance(count, int) or count > rank:
        return None
    starts, ends, axes, steps = (
        constants.integers(value) if (value := input_of(node, index)) else default
        for index, default in ((1, None), (2, None), (3, [*range(count)]), (4, [1] * count))
    )
    if axes is None or not all(-rank <= axis < rank for axis in axes):
        return None
    if not (starts and ends and steps and len(axes) == len(starts) == len(ends) == len(steps)):
        return {axis % rank: None for axis in axes}
    # Python and ONNX clamp the start of a backward slice differently.
    return {
        axis % rank: slice(start, None if end == _LARGEST_INDEX else end, step)
        if step > 0
        else None
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def is_whole(part: slice | None) -> bool:
    return part == slice(0, None, 1)


def _sliced(node: ir.Node, shape: Shape, constants: Constants) -> Shape | None:
    if (parts := sliced_axes(node, constants)) is None:
        return None
    result = list(shape)
    for axis, part in parts.items():
        if not is_whole(part):
            size = shape[axis]
            result[axis] = len(range(size)[part]) if part and isinstance(size, int) else None
    return result


def standard_shape(node: ir.Node, constants: Constants) -> Shape | None:
    """Of the first result of a node that fits its schema."""
    shapes = [shape for value in node.inputs if (shape := sizes(value)) is not None]
    old, presumes = sizes(input_of(node, 0)), constants.presumes
    if is_standard(node, "Reshape", "Expand", "ConstantOfShape"):
        if (target := constants.as_sizes(node.inputs[-1])) is None:
            return None
        if node.op_type == "Reshape":
            return algebra.reshaped(old, target, not attribute(node, "allowzero"))
        if node.op_type == "Expand":
            return None if old is None else algebra.broadcast(target, old, presumes=presumes)
        return target
    if is_standard(node, "Range"):
        start, step = (constants.integers(node.inputs[index]) for index in (0, 2))
        (limit,) = constants.as_sizes(node.inputs[1], rank=0) or [None]
        return [limit] if (start, step) == ([0], [1]) and isinstance(limit, str) else None
    if old is None:
        return None
    if is_standard(node, "Flatten"):
        axis = attribute(node, "axis", 1)
        return [algebra.product(old[:axis]), algebra.product(old[axis:])]
    if is_standard(node, "Slice"):
        return _sliced(node, old, constants)
    if presumes and len(shapes) == len(node.inputs) and is_standard(node, *BROADCASTING):
        return _broadcast(shapes[::-1] if node.op_type == "Where" else shapes, presumes)
    return None


def _our_result(node: ir.Node) -> tuple[ir.Value | None, Shape | None]:
    inputs = named_inputs(node)
    first = inputs.get("q") or inputs.get("x") or inputs.get("x1")
    shape, other = sizes(first), inputs.get("x2") or inputs.get("up")
    if shape is None or attribute(node, "result_type") or attribute(node, "dtype"):
        return None, None
    if other is not None:
        rest = sizes(other)
        return first, None if rest is None else algebra.broadcast(shape, rest, presumes=False)
    if "Gate" in node.op_type:
        return first, (*shape[:-1], algebra.quotient(shape[-1:], [2]))
    return first, shape


def other_results(node: ir.Node) -> dict[int, tuple[ir.DataType | None, Shape | None]]:
    """The types and shapes of the results of our nodes and of ONNX Runtime's, by their places."""
    x, weight = input_of(node, 0), input_of(node, 1)
    shape, matrix = sizes(x), sizes(weight)
    if x is None:
        return {}
    if node.domain == DOMAIN and node.op_type.endswith(
        ("LayerNorm", "RmsNorm", "GatedActivation", "BiasGateGelu", "Attention", "Rotary")
    ):
        first, result = _our_result(node)
        places = (0, 1) if node.op_type.startswith("Add") else (0,)
        return dict.fromkeys(places, (first.dtype, result)) if first else {}
    if is_contrib(node, "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding"):
        return {0: (x.dtype, shape)}
    if is_contrib(node, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        return dict.fromkeys((0, 3), (x.dtype, shape))
    if is_contrib(node, "DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
        is_plain = shape and matrix and len(matrix) == 2
        return {0: (ir.DataType.FLOAT, (*shape[:-1], matrix[1]) if is_plain else None)}  # type: ignore[index]
    if not shape:
        return {}
    if is_contrib(node, "Attention", "QAttention") and matrix:
        width = attribute(node, "qkv_hidden_sizes") or [algebra.quotient(matrix[-1:], [3])]
        dtype = x.dtype if node.op_type == "Attention" else ir.DataType.FLOAT
        return {0: (dtype, (*shape[:2], width[-1]))}
    if is_contrib(node, "MultiHeadAttention") and len(v := sizes(input_of(node, 2)) or ()) == 3:
        return {0: (x.dtype, (*shape[:2], v[2]))}
    if is_contrib(node, "EmbedLayerNormalization") and (table := input_of(node, 2)):
        rows = table.dtype, (*shape, *(sizes(table) or [None])[-1:])
        return {0: rows, 1: (ir.DataType.INT32, shape[:1]), 2: rows}
    if is_contrib(node, "FusedMatMul") and matrix and min(len(shape), len(matrix)) > 1:
        front = algebra.broadcast(shape[:-2], matrix[:-2], presumes=False)
        rows_at, columns_at = attribute(node, "transA", 0), attribute(node, "transB", 0)
        return {
            0: (x.dtype, (*front, shape[-1 if rows_at else -2], matrix[-2 if columns_at else -1]))
        }
    return {}
