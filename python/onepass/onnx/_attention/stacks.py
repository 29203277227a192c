"""Finds the nodes of an encoder that can work on its real tokens alone."""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from onepass.onnx._attention.regions import Obstacle, Region, readers
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.view import DOMAIN, attribute, is_standard, name_of, sizes

_ELEMENTWISE = (
    "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Erf", "Tanh", "Sigmoid",
    "Relu", "Gelu", "Cast", "Identity", "Dropout",
)  # fmt: skip
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_CONTRIB = (
    "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "SkipLayerNormalization", "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
)  # fmt: skip
_OURS = ("LayerNorm", "RmsNorm", "Add", "Gated", "BiasGate", "Quantized")
_FARTHEST_RESIDUAL = 8


class Stack(NamedTuple):
    entry: ir.Value
    """The `[B, S, W]` hidden states that are packed."""
    steps: list[ir.Node | Region]
    exits: list[ir.Value]
    """The values that are needed with their padding."""


def _is_row_wise(node: Any, constants: Constants) -> bool:
    """Whether it treats each token alone, given that all it reads but weights has tokens."""
    weights = [sizes(value) for value in node.inputs if value and constants.is_weight(value)]
    if is_standard(node, "MatMul", "MatMulInteger"):
        return constants.is_weight(node.inputs[1]) and len(sizes(node.inputs[1]) or ()) == 2
    if "MatMul" in node.op_type or node.op_type.startswith("Quantized"):
        weights = []
    if not all(shape is not None and len(shape) <= 3 and {*shape[:-1]} <= {1} for shape in weights):
        return False
    if is_standard(node, "ReduceMean"):
        return constants.axes(node) in ([-1], [2]) and bool(attribute(node, "keepdims", 1))
    if is_standard(node, *_NORMS) or (node.domain == DOMAIN and node.op_type.startswith(_OURS)):
        return attribute(node, "axis", -1) in (-1, 2)
    # DynamicQuantizeLinear has one scale for all tokens, which only gets finer without padding.
    is_contrib = node.domain == "com.microsoft" and node.op_type in _CONTRIB
    return is_contrib or is_standard(node, *_ELEMENTWISE, "DynamicQuantizeLinear")


def _activations(node: ir.Node, constants: Constants) -> list[ir.Value]:
    return [value for value in node.inputs if value and not constants.is_weight(value)]


def _residual(region: Region, constants: Constants) -> ir.Value:
    """What the result of an attention is added to."""
    reached, layer = {region.result}, [region.result]
    for _ in range(_FARTHEST_RESIDUAL):
        nodes = [n for value in layer for n in readers(value) if _is_row_wise(n, constants)]
        layer = [value for node in nodes for value in node.outputs if value not in reached]
        reached.update(layer)
        for node in nodes:
            for value in _activations(node, constants):
                if value not in reached and len(sizes(value) or ()) == 3:
                    return value
    raise Obstacle("no residual sum follows it")


def stack_from(
    first: Region, regions: Mapping[ir.Value, Region], constants: Constants, places: Any
) -> Stack:
    """All that follows from this attention's residual through its tokens alone.

    `regions` has each under its q, k and v, and `places` has the order of the nodes.
    """
    entry = _residual(first, constants)
    packed: dict[ir.Value, None] = {}
    steps: list[ir.Node | Region] = []
    inside: set[Any] = set()
    pending: list[tuple[int, ir.Node]] = []

    def reach(value: ir.Value) -> None:
        packed[value] = None
        for node in readers(value):
            if node in places:
                heapq.heappush(pending, (places[node], node))
        region = regions.get(value)
        if region and region.mask is first.mask and all(each in packed for each in region.inputs):
            steps.append(region)
            inside.update(each.producer() for each in region.between)
            reach(region.result)

    reach(entry)
    of_regions = {v for region in regions.values() for v in region.between}
    while pending:
        node = heapq.heappop(pending)[1]
        if node in inside or node.outputs[0] in of_regions or not _is_row_wise(node, constants):
            continue
        if all(value in packed for value in _activations(node, constants)):
            steps.append(node)
            inside.add(node)
            for value in node.outputs:
                reach(value)
    if first.result not in packed:
        raise Obstacle("its Q, K and V do not follow from its residual one token at a time")
    del packed[entry]
    exits = [v for v in packed if v.is_graph_output() or not inside.issuperset(v.consumers())]
    for value in exits:
        if len(sizes(value) or ()) != 3:
            raise Obstacle(
                f"{name_of(value.producer())} gives a result that cannot be padded again"
            )
    return Stack(entry, steps, exits)
