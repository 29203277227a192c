"""Writes a matched pattern as a node."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._patterns import Fusion, Term
from onepass.onnx._model.editor import Editor, data_type

OTHER_GATE = "only GELU and SiLU gates repay a node"


def op_type(fusion: Fusion) -> str:
    options = fusion.options
    is_first_gelu = (options.get("activation"), options.get("gate")) == ("gelu_tanh", "first")
    if is_first_gelu and "up" not in fusion.inputs:
        return "BiasGateGelu"
    return fusion.operator.title().replace("_", "")


def veto(fusion: Fusion) -> str:
    if fusion.operator == "gated_activation" and fusion.options["activation"] in (
        "relu",
        "sigmoid",
    ):
        return OTHER_GATE
    if any(len(term.shape or ()) > 8 for term in fusion.operands):
        return "it has more than 8 axes"
    return ""


def typed_node(
    editor: Editor, op_type: str, inputs: Any, wanted: Iterable[str], dtype: Any, options: Any
) -> dict[str, ir.Value]:
    """A node whose results, but for statistics, have a type of their own.

    ONNX Runtime may widen all the 16-bit ends of a node, so no attribute names a 16-bit type.
    """
    first = None if "scale" in inputs else inputs.get("x") or inputs.get("x1") or inputs.get("y")
    own = dtype if first is not None and first.dtype == dtype else ir.DataType.FLOAT
    rows = [name for name in wanted if name not in ("mean", "variance")]
    outputs = {name: own if name in rows else ir.DataType.FLOAT for name in wanted}
    widened = "float32" if first is not None and first.dtype != own else None
    results = editor.custom(op_type, inputs, outputs, result_type=widened, **options)
    return results | {name: editor.cast(results[name], dtype) for name in rows}


def begin(editor: Editor, terms: Iterable[Term], others: Iterable[ir.Node] = ()) -> None:
    """Makes ready to write the node that takes the place of these terms."""
    nodes = [term.source.producer() for term in sorted(terms, key=lambda t: t.index) if term.source]
    editor.begin(nodes[-1], (*others, *nodes))


def write(editor: Editor, fusion: Fusion) -> None:
    begin(editor, fusion.covered)
    inputs: dict[str, Any] = {name: term and term.source for name, term in fusion.inputs.items()}
    outputs: dict[str, Any] = {}
    if fusion.operator == "add_rms_norm_dynamic_quant":
        x1 = fusion.operands[0]
        inputs["gamma"] = inputs["gamma"] or editor.constant("gamma", np.ones(x1.width or 0, "f"))
        # The sum is always written, and the session's memory is cheaper than our own.
        outputs["x"] = data_type(x1.dtype)
    for term, result in fusion.results.items():
        is_scale = result.startswith("scale")
        outputs[result.split()[0]] = ir.DataType.FLOAT if is_scale else data_type(term.dtype)
    attributes = {} if op_type(fusion) == "BiasGateGelu" else dict(fusion.options)
    for name in attributes.keys() & {"epsilon", "gamma_offset", "min_scale"}:
        attributes[name] = float(attributes[name])
    outputs = dict(sorted(outputs.items()))
    if dtype := attributes.pop("dtype", None):
        values = typed_node(editor, op_type(fusion), inputs, outputs, data_type(dtype), attributes)
    else:
        values = editor.custom(op_type(fusion), inputs, outputs, **attributes)
    for term, result in fusion.results.items():
        value = values[result.split()[0]]
        if result.startswith("scale"):
            value = editor.along("Unsqueeze", value, -1) if result.endswith("keepdims") else value
            value = editor.cast(value, data_type(term.dtype))
        editor.replace(term.source, value)
