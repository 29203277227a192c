"""Finds the nodes between the Q, K and V of an attention and its result, however it is spelled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onepass.onnx._model.constants import Constants, count_of
from onepass.onnx._model.view import input_of, is_standard, sizes

_LONGEST_CHAIN = 12
_ON_SCORES = ("Add", "Sub", "Mul", "Div", "Where", "Cast", "Reshape", "Identity")
_ON_HEADS = ("Reshape", "Transpose", "Mul", "Div", "Cast", "Identity")
_ON_WEIGHTS = ("Where", "Cast", "Identity", "Dropout", "Reshape")
_ON_RESULT = ("Transpose", "Reshape", "Cast", "Identity")


class Obstacle(Exception):
    """Why an attention is left as it is."""


class Region(NamedTuple):
    core: ir.Node
    """The Softmax, or ONNX's own Attention."""
    inputs: tuple[ir.Value, ...]
    """q, k and v, each `[B, S, H * D]`."""
    result: ir.Value
    between: set[ir.Value]
    """The values that depend on them, up to the result."""
    mask: ir.Value | None
    """The input of the model that hides keys."""
    bias: ir.Value | None


def sources_of(graph: ir.Graph) -> dict[ir.Value, frozenset[ir.Value]]:
    """For each value, up to two of the model's inputs whose elements it depends on."""
    sources = {value: frozenset([value]) for value in graph.inputs}
    for node in graph:
        read = [] if is_standard(node, "Shape", "Size") else filter(None, node.inputs)
        found = list({source for value in read for source in sources.get(value, ())})
        sources.update(dict.fromkeys(node.outputs, frozenset(found[:2])))
    return sources


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that need more than its shape."""
    return [node for node in value.consumers() if not is_standard(node, "Shape")]


def _rank(value: Any) -> int:
    return len(sizes(value) or ())


def _to_scores(value: Any, constants: Constants, depth: int = 0) -> list[ir.Value]:
    """The values from this one back to a product of two activations, or nothing."""
    node = value and value.producer()
    if is_standard(node, "MatMul"):
        return [] if any(map(constants.is_weight, node.inputs)) else [value]
    if depth < _LONGEST_CHAIN // 2 and is_standard(node, *_ON_SCORES):
        for operand in node.inputs:
            if rest := _to_scores(operand, constants, depth + 1):
                return [value, *rest]
    return []


def _to_rows(value: Any) -> list[ir.Value]:
    """The values from some heads back to the rows that were split into them."""
    chain, end = [value], 1 if _rank(value) == 3 else 0
    while len(chain) < _LONGEST_CHAIN and is_standard(node := chain[-1].producer(), *_ON_HEADS):
        is_arithmetic = node.op_type in ("Mul", "Div")
        chain.append(max(node.inputs, key=_rank) if is_arithmetic else node.inputs[0])
        if node.op_type == "Reshape" and _rank(chain[-1]) == 3:
            end = len(chain)
    if not end:
        raise Obstacle("its Q, K and V are not rows that are only split into heads")
    return chain[:end]


def _onwards(value: ir.Value, op_types: tuple[str, ...]) -> Iterator[ir.Value]:
    """This value, and those that follow from it alone. Some exporters test the weights for NaN."""
    for _ in range(_LONGEST_CHAIN):
        yield value
        users = [node for node in readers(value) if not is_standard(node, "IsNaN")]
        if len(users) != 1 or not is_standard(users[0], *op_types):
            return
        value = users[0].outputs[0]


def _heads(core: Any, constants: Constants) -> tuple[list[Any], list[ir.Value]] | None:
    """The heads of q, k and v; and the values from the scores to the product with v."""
    if core.op_type == "Attention":
        return (core.inputs[:3], [core.outputs[0]]) if len(core.inputs) >= 3 else None
    scores = _to_scores(input_of(core, 0), constants)
    weights = list(_onwards(core.outputs[0], _ON_WEIGHTS))
    products = [node for node in readers(weights[-1]) if is_standard(node, "MatMul")]
    if not scores or len(products) != 1 or products[0].inputs[0] is not weights[-1]:
        return None
    tests = [n.outputs[0] for value in weights for n in readers(value) if is_standard(n, "IsNaN")]
    heads = [*scores[-1].producer().inputs, products[0].inputs[1]]  # type: ignore[union-attr]
    return heads, [*scores, *weights, *tests, products[0].outputs[0]]


def _mask_and_bias(
    between: set[ir.Value], inputs: Any, sources: dict[ir.Value, Any]
) -> tuple[Any, Any]:
    masks: set[ir.Value] = set()
    biases: set[ir.Value] = set()
    for node in (value.producer() for value in between):
        for value in node.inputs if node else ():
            if value is None or value in between or value in inputs:
                continue
            masks |= sources.get(value, set())
            if is_standard(node, "Add") and not sources.get(value) and count_of(value) != 1:
                biases.add(value)
    if len(masks) > 1 or len(biases) > 1:
        raise Obstacle("it has more than one mask, or more than one bias")
    mask, bias = (next(iter(found), None) for found in (masks, biases))
    if mask is not None:
        is_ids = any(is_standard(node, "Gather") and place == 1 for node, place in mask.uses())
        if _rank(mask) != 2 or is_ids or mask.dtype is None or mask.dtype.is_floating_point():
            raise Obstacle(f"its mask, {mask.name}, is not integers of shape [batch, tokens]")
    return mask, bias


def region_at(core: ir.Node, constants: Constants, sources: dict[ir.Value, Any]) -> Region | None:
    """None if the node is no part of an attention. Raises Obstacle for one of another kind."""
    if (found := _heads(core, constants)) is None:
        return None
    heads, middle = found
    chains = [_to_rows(value) for value in heads]
    inputs = tuple(chain[-1] for chain in chains)
    after = list(_onwards(middle[-1], _ON_RESULT))
    while after and _rank(after[-1]) != 3:
        after.pop()
    if not after:
        raise Obstacle("its heads are not joined into rows again")
    shapes: Any = [sizes(value) for value in inputs]
    if len({shape[:2] for shape in shapes}) > 1:
        raise Obstacle("it is not self-attention")
    if not all(isinstance(shape[2], int) and shape[2] > 0 for shape in shapes):
        raise Obstacle("the widths of its Q, K and V are not known")
    between = {*middle, *after, *(value for chain in chains for value in chain[:-1])}
    others = [value for value in core.outputs[1:] if value.uses() or value.is_graph_output()]
    for value in between - {after[-1]}:
        if (
            others
            or value.is_graph_output()
            or any(n.outputs[0] not in between for n in readers(value))
        ):
            raise Obstacle("its keys, scores or weights are also used elsewhere")
    return Region(core, inputs, after[-1], between, *_mask_and_bias(between, inputs, sources))
