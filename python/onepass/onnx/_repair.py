"""Renews stored nodes that have the attribute `dtype`.

Around 16-bit floats, ONNX Runtime 1.30 and later take any attribute of that name for an integer.
"""

from typing import Any

from onepass.onnx._editor import Editor, data_type
from onepass.onnx._graph import dtype_name
from onepass.onnx._pattern_nodes import typed_node
from onepass.onnx._view import DOMAIN, attribute

_INPUTS = {
    "LayerNorm": "x gamma beta",
    "RmsNorm": "x gamma",
    "AddLayerNorm": "x1 x2 gamma beta bias",
    "AddRmsNorm": "x1 x2 gamma bias",
    "QuantizedLinear": "y scale weight bias",
}
_OUTPUTS = {
    "LayerNorm": "y mean variance",
    "RmsNorm": "y",
    "AddLayerNorm": "y x",
    "AddRmsNorm": "y x",
    "QuantizedLinear": "result",
}


def _renew(editor: Editor, node: Any) -> None:
    options = {name: given.value for name, given in node.attributes.items()}
    names = options.pop("inputs", "") or _INPUTS[node.op_type]
    inputs = dict(zip(names.split(), node.inputs, strict=False))
    outputs = dict(zip(_OUTPUTS[node.op_type].split(), node.outputs, strict=False))
    wanted = options.pop("outputs", "").split() or outputs
    editor.begin(node)
    first = inputs.get("x") or inputs.get("x1")
    dtype = options.pop("dtype") or (first and dtype_name(first)) or "float32"
    results = typed_node(editor, node.op_type, inputs, wanted, data_type(dtype), options)
    for name, old in outputs.items():
        editor.replace(old, results[name])


def repair(editor: Editor) -> int:
    """Returns how many nodes there were."""
    count = 0
    for node in [node for graph in editor.view.graphs for node in graph]:
        name = attribute(node, "dtype")
        if node.domain != DOMAIN or node.op_type not in _INPUTS or not node.inputs:
            continue
        if name in ("", "float32", "float16", "bfloat16"):
            count += 1
            _renew(editor, node)
    return count
