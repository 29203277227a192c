"""Puts the large tables that Gather nodes read in int8. A tied head shares its weight."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onepass._patterns import Term
from onepass._report import Entry
from onepass._suitability import is_large_table
from onepass.onnx._fuse.fuse import Pass
from onepass.onnx._int8.selection import Selection
from onepass.onnx._int8.weights import LinearWeights
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.view import attribute, is_standard, name_of, sizes

_FLOATS = "float32", "float16", "bfloat16"


def _is_look_up(node: ir.Node, constants: Constants) -> bool:
    table, indices = node.inputs if is_standard(node, "Gather") else (None, None)
    if table is None or not constants.origin(table) or constants.is_weight(indices):
        return False
    shape = sizes(table) or ()
    is_matrix = len(shape) == 2 and all(type(size) is int and size > 0 for size in shape)
    return is_matrix and attribute(node, "axis", 0) in (0, -2) and dtype_name(table) in _FLOATS


def look_ups(work: Pass) -> Iterator[ir.Node]:
    """Those whose tables are large, in the model as it was given."""
    total = sum(math.prod(tensor.dims) for tensor in work.constants.view.stored.tensors())
    for node in (node for graph in work.graphs for node in graph):
        if _is_look_up(node, work.constants) and is_large_table(sizes(node.inputs[0]), total):  # type: ignore[arg-type]
            yield node


def admitted(work: Pass, selection: Selection) -> list[ir.Node]:
    """A table stays whole if any node that reads it is skipped."""
    readers: dict[object, list[ir.Node]] = {}
    for node in look_ups(work):
        readers.setdefault(work.constants.origin(node.inputs[0]), []).append(node)
    return [node for nodes in readers.values() if selection.admits_all(nodes) for node in nodes]


def write(work: Pass, node: ir.Node, layers: Sequence[Term], weights: LinearWeights) -> None:
    """`layers` have been put in int8."""
    table, indices = node.inputs
    assert table is not None
    editor, values = work.editor, work.constants.get(table)
    alike = (term for term in layers if tuple(term.attrs["layer"].shape) == values.shape)
    head = next(
        (t for t in alike if np.array_equal(t.attrs["layer"].matrix(work.constants), values)), None
    )
    weight, scale, smooth_scale = weights.table(name_of(node), values, head)
    editor.begin(node)
    inputs = {
        "y": editor.standard("Gather", weight, indices),
        "scale": editor.standard("Gather", scale, indices),
        "smooth_scale": smooth_scale,
    }
    results = editor.custom(
        "RestoreRows", inputs, {"result": table.dtype}, result_type=dtype_name(table)
    )
    editor.replace(node.outputs[0], results["result"])
    work.report.quantized.append(Entry(name_of(node), node.op_type, "a table"))
