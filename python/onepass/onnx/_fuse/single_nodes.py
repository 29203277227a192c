"""Rewrites the standard nodes that have several results: LSTM, GRU and LayerNormalization."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._patterns import FLOATS
from onepass.onnx._fuse.weights import RecurrentWeights
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.view import (
    attribute,
    input_of,
    is_contrib,
    is_standard,
    is_used,
    name_of,
    sizes,
)

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}


def _is_dynamic(node: ir.Node) -> bool:
    """Whether it is what ONNX Runtime's quantize_dynamic makes of an LSTM."""
    return is_contrib(node, "DynamicQuantizeLSTM") and len(node.inputs) == 12


def _kind(node: ir.Node) -> str:
    return "LSTM" if _is_dynamic(node) else node.op_type


def _sources(node: ir.Node) -> list[Any]:
    """W, R and B, and then any scales and zero points."""
    return [*(input_of(node, index) for index in (1, 2, 3)), *node.inputs[8:]]


def is_candidate(node: ir.Node, *, converts: bool = False) -> bool:
    """A LayerNormalization whose statistics nothing reads is left to the patterns."""
    if _is_dynamic(node):
        return converts and all((*node.inputs[:3], *node.inputs[8:]))
    first = 0 if is_standard(node, "LSTM", "GRU") else 1
    return is_standard(node, "LSTM", "GRU", "LayerNormalization") and any(
        map(is_used, node.outputs[first:])
    )


def obstacle(node: Any, constants: Constants) -> str:
    """Why a candidate must stay as it is, if it must."""
    if node not in constants.view.checked and not _is_dynamic(node):
        return "it does not fit ONNX's definition"
    if node.op_type == "LayerNormalization":
        last = (-1, len(sizes(node.inputs[0]) or ()) - 1)
        if attribute(node, "axis", -1) not in last:
            return "it does not normalize the last axis alone"
        dtype = dtype_name(node.inputs[0])
        return "" if dtype in FLOATS else f"it works in {dtype or 'a type that is not known'}"
    names = [name.lower() for name in attribute(node, "activations", [])]
    usual = _ACTIVATIONS[_kind(node)]
    for is_unsupported, what in (
        ("clip" in node.attributes, "clips its gates"),
        (attribute(node, "input_forget", 0), "couples its input and forget gates"),
        (names not in ([], usual, 2 * usual), "has other activations"),
        (input_of(node, 7) and not constants.is_filled(node.inputs[7], 0), "has peepholes"),
    ):
        if is_unsupported:
            return f"it {what}"
    if not all(constants.has(value) for value in _sources(node) if value):
        return "its weights are not constants"
    if any(len(shape := sizes(w) or ()) != 3 or 0 in shape for w in node.inputs[1:3]):
        return "its weights do not have three axes"
    dtype = "float32" if _is_dynamic(node) else dtype_name(node.inputs[1])
    return "" if dtype in FLOATS else f"it works in {dtype}"


def _steps_first(
    editor: Editor, constants: Constants, old: ir.Value, y: ir.Value, one: bool
) -> None:
    """Our y is [T, B, D, H] and ONNX's [T, D, B, H]. Most graphs go on to make it ours."""
    rest = old.is_graph_output()
    for user in old.consumers():
        axes = is_standard(user, "Squeeze") and constants.axes(user)
        is_here = user.graph is editor.graph
        if (
            is_here
            and is_standard(user, "Transpose")
            and list(attribute(user, "perm", ())) == [0, 2, 1, 3]
        ):
            editor.replace(user.outputs[0], y)
        elif is_here and one and axes in ([1], [-3]):
            editor.replace(user.outputs[0], editor.along("Squeeze", y, 2))
        else:
            rest = True
    if rest:
        editor.replace(old, editor.standard("Transpose", y, perm=[0, 2, 1, 3]))


def arrays(node: Any, constants: Constants) -> dict[str, Any]:
    w, r, biases, *steps = map(constants.get, _sources(node))
    if steps:  # The matrices are integers, with their last two axes swapped.
        steps = [array.reshape(len(w), -1, 1) for array in steps]
        w, r = (
            (matrix.swapaxes(1, 2).astype(np.float32) - zero) * scale
            for matrix, scale, zero in ((w, *steps[:2]), (r, *steps[2:]))
        )
    weights = {"weight_ih": w, "weight_hh": r}
    if biases is None:
        return weights
    if biases.shape != (len(w), 2 * w.shape[1]):
        raise constants.view.refuse(f"the weights and biases of {name_of(node)} do not agree")
    first, second = np.split(biases.astype(np.float32), 2, -1)
    is_lstm = _kind(node) == "LSTM"
    return weights | (
        {"bias": first + second} if is_lstm else {"bias_ih": first, "bias_hh": second}
    )


def _write_recurrent(editor: Editor, node: Any, weights: RecurrentWeights) -> None:
    constants = weights.constants
    options: dict[str, Any] = {"gate_order": "iofg"}
    if node.op_type == "GRU":
        options = {
            "gate_order": "zrn",
            "linear_before_reset": attribute(node, "linear_before_reset", 0),
        }
    stored = weights.inputs(node, node.op_type, _sources(node), lambda: arrays(node, constants))
    inputs: dict[str, Any] = {"x": node.inputs[0]} | stored
    inputs |= {name: input_of(node, index) for index, name in enumerate(("lengths", "h0", "c0"), 4)}
    dtype, states = (
        node.inputs[8 if _is_dynamic(node) else 1].dtype,
        "hc" if _kind(node) == "LSTM" else "h",
    )
    batch_first, direction = attribute(node, "layout", 0), attribute(node, "direction", "forward")
    results = editor.custom(
        _kind(node),
        inputs,
        {"y": dtype} | dict.fromkeys(states, ir.DataType.FLOAT),
        direction=direction,
        batch_first=batch_first,
        quantize=weights.quantize,
        **options,
    )
    for name, old in zip(("y", *states), node.outputs, strict=False):
        if not is_used(old):
            continue
        if name != "y":
            editor.replace(old, editor.cast(results[name], dtype))
        elif batch_first:
            editor.replace(old, results["y"])
        else:
            _steps_first(editor, constants, old, results["y"], direction != "bidirectional")


def _write_layer_norm(editor: Editor, node: Any) -> None:
    epsilon = float(attribute(node, "epsilon", 1e-5))
    results = editor.custom(
        "LayerNorm",
        dict(zip(("x", "gamma", "beta"), node.inputs, strict=False)),
        {"y": node.inputs[0].dtype, "mean": ir.DataType.FLOAT, "variance": ir.DataType.FLOAT},
        epsilon=epsilon,
    )
    shifted = editor.standard(
        "Add", results["variance"], editor.constant("epsilon", np.float32(epsilon))
    )
    inverse = editor.standard("Reciprocal", editor.standard("Sqrt", shifted))
    stash_type = attribute(node, "stash_type", 1)
    statistics = (
        editor.cast(editor.along("Unsqueeze", v, -1), stash_type)
        for v in (results["mean"], inverse)
    )
    for old, new in zip(node.outputs, (results["y"], *statistics), strict=False):
        if is_used(old):
            editor.replace(old, new)


def write(editor: Editor, node: ir.Node, weights: RecurrentWeights) -> str:
    """Returns the new node's type."""
    editor.begin(node)
    if node.op_type == "LayerNormalization":
        _write_layer_norm(editor, node)
        return "LayerNorm"
    _write_recurrent(editor, node, weights)
    return _kind(node)
