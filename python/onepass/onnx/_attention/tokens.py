"""Which nodes treat each token alone, and where the tokens are in their results."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onepass._patterns.terms import Size
from onepass.onnx._attention.terms import is_inference
from onepass.onnx._model import algebra
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import named_inputs
from onepass.onnx._model.inferred import BROADCASTING, is_whole, sliced_axes
from onepass.onnx._model.view import (
    DOMAIN,
    attribute,
    input_of,
    is_contrib,
    is_standard,
    is_used,
    sizes,
)

Axes = tuple[int, ...]
"""Those of the batch and of the length, which may be one. A value for all the tokens has none."""
ROWS, FLAT = (0, 1), (0, 0)
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ELEMENTWISE = (
    *BROADCASTING, "Abs", "Cast", "CastLike", "Clip", "Erf", "Exp", "Expand", "Gelu", "Identity",
    "IsNaN", "LeakyRelu", "Log", "Neg", "Not", "Reciprocal", "Relu", "Round", "Sigmoid", "Softplus",
    "Sqrt", "Swish", "Tanh",
)  # fmt: skip
_FROM_AN_AXIS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
REDUCTIONS = (
    "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare",
)  # fmt: skip
_ALONG_AN_AXIS = {"Split": 0, "Concat": 0, "Gather": 0, "ArgMax": 0, "ArgMin": 0}
_ALONG_AN_AXIS |= {"LpNormalization": -1, "Softmax": -1, "LogSoftmax": -1}
_OURS = ("LayerNorm", "RmsNorm", "AddLayerNorm", "AddRmsNorm", "GatedActivation", "BiasGateGelu")


def is_ours(node: ir.Node, op_type: str) -> bool:
    """Whether it is our Attention or Rotary, on rows that are not packed."""
    is_packed = named_inputs(node).keys() & {"lengths", "positions"}
    return (node.domain, node.op_type) == (DOMAIN, op_type) and not is_packed


def _is_elementwise(node: ir.Node, constants: Constants) -> bool:
    if is_standard(node, "Dropout"):
        return is_inference(node, constants)
    return is_standard(node, *_ELEMENTWISE) or is_contrib(node, "Gelu", "FastGelu", "QuickGelu")


def _is_norm(node: ir.Node) -> bool:
    """With our gates, which also work along the last axis."""
    return is_standard(node, *_FROM_AN_AXIS) or (node.domain == DOMAIN and node.op_type in _OURS)


def broadcasts(node: ir.Node, constants: Constants) -> bool:
    return _is_elementwise(node, constants) or _is_norm(node)


def _is_layer(node: ir.Node, constants: Constants) -> bool:
    if is_contrib(node, "DynamicQuantizeMatMul", "MatMulIntegerToFloat") or is_standard(
        node, "MatMul", "MatMulInteger", "Gemm"
    ):
        weight = input_of(node, 1)
        is_matrix = constants.is_weight(weight) and len(sizes(weight) or ()) == 2
        return is_matrix and not attribute(node, "transA")
    return False


def may_keep_tokens(node: ir.Node, constants: Constants) -> bool:
    """By its type alone."""
    return (
        broadcasts(node, constants)
        or _is_layer(node, constants)
        or is_standard(node, *RESHAPES, *REDUCTIONS, "Slice", "Split", "DynamicQuantizeLinear")
        or (is_standard(node, "Gather") and constants.is_weight(node.inputs[1]))
    )


def _rank(value: ir.Value | None) -> int:
    return len(sizes(value) or ())


def _broadcast(result: ir.Value, known: Mapping[ir.Value, Axes]) -> Axes | None:
    found, shape = set(), sizes(result) or ()
    for value, axes in known.items():
        own, added = sizes(value) or (), _rank(result) - _rank(value)
        if added < 0 or any(isinstance(own[a], int) and own[a] != shape[a + added] for a in axes):
            return None
        found.add(tuple(axis + added for axis in axes))
    found -= {()}
    return None if len(found) > 1 else next(iter(found), ())


def _reshaped(node: ir.Node, axes: Axes, leading: Sequence[Size]) -> Axes | None:
    """An axis keeps its meaning if it has the same size, and as many elements before it."""
    old, new = sizes(node.inputs[0]) or (), sizes(node.outputs[0]) or ()
    batch, length = leading if axes[0] == axes[1] else (old[axis] for axis in axes)
    first = algebra.product(old[: axes[0]])
    second = algebra.product([first, batch] if axes[0] == axes[1] else old[: axes[1]])
    places = {(algebra.product(new[:axis]), new[axis]): axis for axis in reversed(range(len(new)))}
    if first is None or second is None:
        return None
    if (first, batch) in places and (second, length) in places:
        return places[first, batch], places[second, length]
    merged = places.get((first, algebra.product([batch, length])))
    is_next = second == algebra.product([first, batch]) and (batch, length) == tuple(leading)
    return (merged, merged) if merged is not None and is_next else None


def _worked_axes(node: ir.Node, constants: Constants) -> Sequence[int] | None:
    """Those along which it reads more than one element of its first input."""
    if _is_norm(node):
        return [attribute(node, "axis", -1)]
    if _is_layer(node, constants) or is_ours(node, "Rotary"):
        return [-1]
    if is_standard(node, *REDUCTIONS):
        return constants.axes(node) or None
    if is_standard(node, "Softmax", "LogSoftmax") and constants.opset < 13:
        return [attribute(node, "axis", 1)]
    if is_standard(node, *_ALONG_AN_AXIS):
        return [attribute(node, "axis", _ALONG_AN_AXIS[node.op_type])]
    if is_standard(node, "Slice") and (parts := sliced_axes(node, constants)) is not None:
        return [axis for axis, part in parts.items() if not is_whole(part)]
    return None


def result_axes(
    node: ir.Node, known: Mapping[ir.Value, Axes], constants: Constants, leading: Sequence[Size]
) -> Axes | None:
    """Where its results have the tokens, if no token's depends on another token of `known`.

    `known` are some of its inputs, and `leading` is the batch and the length.
    """
    x, results = node.inputs[0], [value for value in node.outputs if is_used(value)]
    if not results or any(sizes(value) is None for value in results):
        return None
    if _is_elementwise(node, constants):
        is_size = node.op_type == "Expand" and node.inputs[1] in known
        return None if is_size else _broadcast(results[0], known)
    if is_standard(node, "Concat") or _is_norm(node):
        is_alike = len({(axes, _rank(value)) for value, axes in known.items()}) == 1
        x = next(iter(known))
        if not is_alike or (_is_norm(node) and _rank(x) != _rank(results[0])):
            return None
    elif any(known.get(value) for value in node.inputs[1:] if value):
        return None
    if x is None or not (axes := known.get(x)):
        return None
    if is_standard(node, "DynamicQuantizeLinear"):
        return axes
    if is_standard(node, "Transpose"):
        perm = list(attribute(node, "perm", range(_rank(x))[::-1]))
        return tuple(map(perm.index, axes)) if sorted(perm) == [*range(_rank(x))] else None
    if is_standard(node, *RESHAPES):
        return _reshaped(node, axes, leading)
    worked = _worked_axes(node, constants)
    is_after = worked is not None and all(max(axes) < axis % _rank(x) for axis in worked)
    return axes if is_after else None


def can_be_packed(
    node: ir.Node, packed: Mapping[ir.Value, Axes], axes: Axes, constants: Constants
) -> bool:
    """Whether it can run on `[T, ...]`. `axes` is what `result_axes` gave."""
    result = node.outputs[0]
    if axes not in (ROWS, FLAT, ()) or is_standard(node, "Transpose"):
        return False
    if is_standard(node, "Slice") and min(sliced_axes(node, constants) or [0]) <= max(axes):
        return False  # It names an axis of the tokens, if only to take all of it.
    if is_standard(node, *RESHAPES, "Expand"):
        rest = (sizes(result) or ())[max(axes, default=0) + 1 :]
        return bool(axes) and all(isinstance(size, int) and size > 0 for size in rest)
    others = [v for v in node.inputs[: 1 if node.op_type == "CastLike" else None] if v]
    others = [value for value in others if value not in packed]
    if not all(constants.is_weight(value) or constants.has(value) for value in others):
        return False
    if is_standard(node, "Concat"):
        return not others
    if node.op_type == "Gemm":
        others = others[1:]
    elif not broadcasts(node, constants):
        return True
    # What it broadcasts with must be the same for all the tokens.
    shapes, free = map(sizes, others), _rank(result) - max(axes, default=-1) - 1
    return all(s is not None and {*s[: max(len(s) - free, 0)]} <= {1} for s in shapes)
