"""Writes linear layers in int8, and the norms that quantize their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onepass._patterns import Fusion, Product, Term
from onepass._patterns.terms import is_vector
from onepass.onnx._fuse.pattern_nodes import begin, typed_node
from onepass.onnx._int8.weights import LinearWeights
from onepass.onnx._model.editor import Editor, data_type
from onepass.onnx._model.view import DOMAIN, is_standard

_VIEWS = "Cast", "Flatten", "Identity", "Reshape"
Rows = Mapping[str, ir.Value]
"""A product's inputs `y` and, if that is int8, `scale`."""


def op_type(product: Product) -> str:
    if "down" in product.layers:
        return "QuantizedMLP"
    return "QuantizedLinear" if "" in product.layers else "QuantizedLinearGroup"


def write_product(editor: Editor, product: Product, rows: Rows, weights: LinearWeights) -> None:
    nodes = [node for term in product.layers.values() for node in term.attrs["layer"].nodes]
    begin(editor, product.covered, nodes)
    inputs: dict[str, Any] = {**rows, "smooth_scale": weights.smooth_scale(product.rows)}
    for name, term in product.layers.items():
        for kind, value in weights.layer(term).items():
            inputs[f"{name}_{kind}" if name.isalpha() else f"{kind}{name}"] = value
    if down := product.layers.get("down"):
        inputs["down_smooth_scale"] = weights.smooth_scale(down.args[0])
    inputs["residual"] = product.residual and product.residual.source
    names = [f"result{name}" for name in product.layers] if "1" in product.layers else ["result"]
    options = {"rotate": 1, "activation": product.activation, "gate": product.half}
    dtype = data_type(product.results[0].dtype)
    results = typed_node(editor, op_type(product), inputs, names, dtype, options)
    for name, term in zip(names, product.results, strict=True):
        editor.replace(term.source, results[name])


def normalized_term(fusion: Fusion) -> Term | None:
    """The result of a norm that could also quantize it."""
    inputs, is_rms = fusion.inputs, fusion.operator.endswith("rms_norm")
    if not (is_rms or fusion.operator.endswith("layer_norm")) or inputs.get("bias"):
        return None
    x = inputs.get("x") or inputs.get("x1")
    vectors = [term for term in (inputs["gamma"], inputs.get("beta")) if term]
    if x is None or x.width is None or not all(is_vector(term, x.width) for term in vectors):
        return None
    if fusion.options["dtype"] != x.dtype or (fusion.options["gamma_offset"] and not is_rms):
        return None
    return next((term for term, name in fusion.results.items() if name == "y"), None)


def write_norm(
    editor: Editor, fusion: Fusion, y: Term, readers: Sequence[Product], weights: LinearWeights
) -> tuple[str, Rows]:
    """Returns the node's type, and the quantized rows. The floats are given only if needed."""
    begin(editor, fusion.covered)
    layers = {term for product in readers for term in product.layers.values()}
    others = [user.source and user.source.producer() for user in y.users if user not in layers]
    shapes = [node for node in others if is_standard(node, "Shape")]
    inputs: dict[str, Any] = {
        "x1" if name == "x" else name: term and term.source for name, term in fusion.inputs.items()
    }
    options = {"epsilon": float(fusion.options["epsilon"]), "rotate": 1}
    dtype, is_rms = data_type(y.dtype), fusion.operator.endswith("rms_norm")
    if is_rms:
        kind, quantized, scale, floats = "AddRmsNormDynamicQuant", "y1", "scale1", "y4"
        inputs["gamma"] = inputs["gamma"] or editor.constant("gamma", np.ones(y.width or 0, "f"))
        options["gamma_offset"] = float(fusion.options["gamma_offset"])
    else:
        kind, quantized, scale, floats = "AddLayerNormDynamicQuant", "y", "scale", "normalized"
    inputs[f"smooth_{scale}"] = weights.smooth_scale(y)
    replaced = {term: name for term, name in fusion.results.items() if term is not y}
    if y.is_output or len(shapes) < len(others):
        replaced[y] = floats
    outputs = {quantized: ir.DataType.INT8, scale: ir.DataType.FLOAT}
    # That operator always writes the sum, and the session's memory is cheaper than our own.
    outputs |= dict.fromkeys([*replaced.values(), *["x"] * is_rms], dtype)
    results = editor.custom(kind, inputs, outputs, **options)
    for term, name in replaced.items():
        editor.replace(term.source, results[name])
    for node in () if y in replaced else shapes:
        bounds = {name: given.value for name, given in node.attributes.items()}
        editor.replace(node.outputs[0], editor.standard("Shape", results[quantized], **bounds))
    return kind, {"y": results[quantized], "scale": results[scale]}


def quantize_attentions(graph: onnx.GraphProto) -> None:
    """Allows integer products in each attention whose result an int8 layer reads."""
    ours = [node for node in graph.node if node.domain == DOMAIN]
    read = {name for node in ours if node.op_type.startswith("Quantized") for name in node.input}
    read |= {n.input[0] for n in graph.node if n.op_type in _VIEWS and n.output[0] in read}
    for node in ours:
        is_set = any(attribute.name == "quantize" for attribute in node.attribute)
        if node.op_type == "Attention" and node.output[0] in read and not is_set:
            node.attribute.append(onnx.helper.make_attribute("quantize", 1))
