"""Puts Conv nodes in int8, each with the activation that alone reads it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onepass import _convolutions
from onepass._convolutions import Geometry
from onepass._linear import QuantizedLinear
from onepass._patterns import FLOATS, Term
from onepass._patterns.products import activated_layers
from onepass._report import Entry
from onepass._suitability import Floats
from onepass.onnx._fuse.fuse import Pass
from onepass.onnx._fuse.pattern_nodes import begin
from onepass.onnx._int8.selection import Selection
from onepass.onnx._int8.suitability import Product
from onepass.onnx._int8.weights import finite
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.view import attribute, input_of, is_standard, name_of, sizes

_AMONG_FILTERS = "it is faster in the layout that ONNX Runtime keeps between float convolutions"


class Convolution(NamedTuple):
    product: Product
    geometry: Geometry


def _geometry(node: ir.Node, kernel: Sequence[int]) -> Geometry:
    ones = [1] * len(kernel)
    is_padded = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    pads = (is_padded and attribute(node, "pads")) or [0, 0] * len(kernel)
    steps = (tuple(attribute(node, name) or ones) for name in ("strides", "dilations"))
    return Geometry(tuple(kernel), next(steps), next(steps), tuple(pads))


def _obstacle(node: Any, constants: Constants) -> str:
    weight, bias = node.inputs[1], input_of(node, 2)
    for value in filter(None, (weight, bias)):
        if not constants.has(value):
            return constants.why_unknown(value)
    shape: Any = sizes(weight) or ()
    if len(shape) < 3 or 0 in shape or (bias and sizes(bias) != shape[:1]):
        return "its weight or its bias has the wrong shape"
    if dtype_name(weight) not in FLOATS:
        return f"it works in {dtype_name(weight)}"
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") and max(shape[2:]) > 1:
        return "its padding is automatic"
    geometry = _geometry(node, shape[2:])
    return _convolutions.obstacle(shape, geometry, attribute(node, "group", 1))


def admitted(work: Pass, selection: Selection) -> Iterator[Convolution]:
    constants = work.constants

    def convolution(node: Any) -> Convolution:
        weight, bias = node.inputs[1], input_of(node, 2)
        shape: Any = sizes(weight)

        def arrays() -> tuple[Floats, Floats | None]:
            matrix = finite(name_of(node), constants.get(weight)).reshape(shape[0], -1)
            return matrix, None if bias is None else constants.get(bias).astype(np.float32)

        product = Product(node, node.inputs[0], math.prod(shape[1:]), arrays)
        return Convolution(product, _geometry(node, shape[2:]))

    nodes = (node for graph in work.graphs for node in graph if is_standard(node, "Conv"))
    reasons = {n: _obstacle(n, constants) for n in nodes if constants.is_weight(input_of(n, 1))}
    kernels = {node: (sizes(node.inputs[1]) or ())[2:] for node in reasons}
    has_filters = any(reasons[n] and len(k) == 2 and k != (1, 1) for n, k in kernels.items())
    for node, reason in reasons.items():
        is_among = has_filters and kernels[node] == (1, 1)
        if selection.admits([node], reason or (_AMONG_FILTERS if is_among else "")):
            yield convolution(node)


def write(work: Pass, terms: Sequence[Term], scales: Mapping[Convolution, Floats]) -> set[Term]:
    """Writes those of the convolutions that are among a graph's terms, and returns their terms."""
    editor, taken = work.editor, set[Term]()
    by_result = {each.product.node.outputs[0]: each for each in scales}
    own = [term for term in terms if term.source in by_result]
    for term, found in activated_layers(terms, own).items():
        convolution, (result,) = by_result[term.source], found.results
        node, x, _, arrays = convolution.product
        layer = QuantizedLinear(*arrays(), smooth_scale=scales[convolution], rotate=True)
        stored = layer.int8_weights().items()
        begin(editor, found.covered)
        inputs = {name: editor.constant(name, a) for name, a in stored if isinstance(a, np.ndarray)}
        geometry = {k: " ".join(map(str, v)) for k, v in convolution.geometry._asdict().items()}
        y = editor.custom(
            "QuantizedConv",
            {"x": x, **inputs},
            {"result": node.inputs[1].dtype},  # type: ignore[union-attr]
            rotate=1,
            activation=found.activation,
            **geometry,
        )
        editor.replace(result.source, y["result"])
        taken |= found.covered
        detail = "in a QuantizedConv" + (f", with {found.activation}" if found.activation else "")
        work.report.quantized.append(Entry(name_of(node), node.op_type, detail))
    return taken
