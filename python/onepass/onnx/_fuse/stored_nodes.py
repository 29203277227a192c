"""Rewrites our own nodes, in a model that was fused before."""

from typing import Any

import onnx_ir as ir

from onepass.onnx._fuse.pattern_nodes import typed_node
from onepass.onnx._fuse.weights import RecurrentWeights
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import OUTPUTS, Editor, data_type
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.view import DOMAIN, attribute

_TYPED = {
    "LayerNorm": "x gamma beta",
    "RmsNorm": "x gamma",
    "AddLayerNorm": "x1 x2 gamma beta bias",
    "AddRmsNorm": "x1 x2 gamma bias",
    "QuantizedLinear": "y scale weight bias",
}
_RECURRENT = {
    "LSTM": "x weight_ih weight_hh bias lengths h0 c0 weight_hr",
    "LSTMCell": "x h0 c0 weight_ih weight_hh bias",
    "GRU": "x weight_ih weight_hh bias_ih bias_hh lengths h0",
}
"""With the inputs that each has by default."""


def _parts(node: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its inputs, the outputs that are on, and its other attributes."""
    options = {name: given.value for name, given in node.attributes.items()}
    names = str(options.pop("inputs", "")) or (_TYPED | _RECURRENT)[node.op_type]
    outputs = dict(zip(OUTPUTS[node.op_type], node.outputs, strict=False))
    wanted = str(options.pop("outputs", "")).split() or outputs
    inputs = dict(zip(names.split(), node.inputs, strict=False))
    return inputs, {name: value for name, value in outputs.items() if name in wanted}, options


def _replace(editor: Editor, node: ir.Node, results: dict[str, ir.Value]) -> None:
    for old, new in zip(node.outputs, results.values(), strict=False):
        if old.name:
            editor.replace(old, new)


def repair(editor: Editor) -> int:
    """Renews the nodes that have the attribute `dtype`, and returns how many there were.

    Around 16-bit floats, ONNX Runtime 1.30 and later take any attribute so named for an integer.
    """
    nodes = [
        node
        for graph in editor.view.graphs
        for node in graph
        if node.domain == DOMAIN and node.op_type in _TYPED
        if attribute(node, "dtype") in ("", "float32", "float16", "bfloat16")
    ]
    for node in nodes:
        inputs, outputs, options = _parts(node)
        first = inputs.get("x") or inputs.get("x1")
        if not (dtype := options.pop("dtype")):
            known = (dtype_name(value) for value in (first, node.outputs[0]) if value)
            dtype = next(filter(None, known), "float32")
        options.pop("result_type", None)
        editor.begin(node)
        results = typed_node(editor, node.op_type, inputs, outputs, data_type(dtype), options)
        _replace(editor, node, results)
    return len(nodes)


def _matrices(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: inputs[name] for name in ("weight_ih", "weight_hh", "weight_hr") if name in inputs
    }


def has_float_weights(node: ir.Node, constants: Constants) -> bool:
    """Whether it is one of our recurrent nodes, with constant weights that are not int8 yet."""
    if node.domain != DOMAIN or node.op_type not in _RECURRENT:
        return False
    weights = _matrices(_parts(node)[0]).values()
    return bool(weights) and all(constants.has(w) and "float" in dtype_name(w) for w in weights)


def input_arrays(node: ir.Node, constants: Constants) -> dict[str, Any]:
    """The weight and the bias of its input, as far as they are constants."""
    given = _parts(node)[0].items()
    names = "weight_ih", "bias", "bias_ih"
    return {name: constants.get(v) for name, v in given if name in names and constants.has(v)}


def write_in_int8(editor: Editor, node: ir.Node, weights: RecurrentWeights) -> None:
    inputs, outputs, options = _parts(node)
    floats, get = _matrices(inputs), weights.constants.get
    editor.begin(node)
    inputs |= weights.inputs(
        node, tuple(floats), floats.values(), lambda: {k: get(v) for k, v in floats.items()}
    )
    types = {name: value.dtype or ir.DataType.FLOAT for name, value in outputs.items()}
    _replace(editor, node, editor.custom(node.op_type, inputs, types, **options))
