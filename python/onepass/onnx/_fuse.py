"""The pass over a whole model."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onepass._layers import check_quantize
from onepass._patterns import Fusion, find
from onepass._report import Entry, Report
from onepass.onnx import _cell_nodes, _pattern_nodes, _rivals, _shapes, _single_nodes, _storage
from onepass.onnx._constants import Constants, sizes
from onepass.onnx._editor import DOMAIN, Editor, remove_unused
from onepass.onnx._graph import terms_of

_OLDEST_OPSET = 11


def _values(model: ir.Model) -> Iterator[ir.Value]:
    """Each value once, those of outer graphs first."""
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        yield from dict.fromkeys((*graph.inputs, *graph.initializers.values(), *results))


def _make_names_unique(model: ir.Model) -> set[str]:
    """Sibling subgraphs may use one name twice, which shape inference would confuse."""
    names: set[str] = set()
    everything = {value.name for value in _values(model)}
    for value in list(_values(model)):
        name = value.name or ""
        while name and (name in names or (name != value.name and name in everything)):
            name += "_"
        if name != (value.name or ""):
            value.name = name
        names.add(name)
    return names


def _name(fusion: Fusion) -> str:
    return str(fusion.core.source.producer().name or fusion.core.source.name)


def _fuse_graph(
    editor: Editor,
    constants: Constants,
    claimed: dict[str, str],
    quantize: str | None,
    report: Report,
) -> None:
    reserved: dict[object, str] = {}

    def veto(fusion: Fusion) -> str:
        for term in fusion.results if fusion.operator.endswith("layer_norm") else ():
            if rival := claimed.get(term.source.name):
                reserved[fusion.core] = f"ONNX Runtime's own {rival} fusion needs it"
        return reserved.get(fusion.core) or _pattern_nodes.veto(fusion)

    singles = [node for node in editor.graph if _single_nodes.is_candidate(node)]
    cells = [cell for node in editor.graph if (cell := _cell_nodes.match(node, constants))]
    fusions, misses = find(terms_of(editor.graph, constants), veto)
    for fusion in fusions:
        _pattern_nodes.write(editor, fusion)
        activation = fusion.options.get("activation")
        detail = f"with {activation}" if activation else ""
        report.fused.append(Entry(_name(fusion), _pattern_nodes.op_type(fusion), detail))
    for fusion, reason in misses:
        if reason != _pattern_nodes.OTHER_GATE:
            report.skipped.append(Entry(_name(fusion), _pattern_nodes.op_type(fusion), reason))
    for cell in cells:
        _cell_nodes.write(editor, cell, quantize)
        report.fused.append(Entry(cell.h.name or "", "LSTMCell", "in int8" if quantize else ""))
    for node in singles:
        name = node.name or next(value.name for value in node.outputs if value.name)
        if reason := _single_nodes.obstacle(node, constants):
            report.skipped.append(Entry(name, node.op_type, reason))
        else:
            op_type = _single_nodes.write(editor, node, constants, quantize)
            detail = "in int8" if quantize and op_type != "LayerNorm" else ""
            report.fused.append(Entry(name, op_type, detail))


def fuse_in_place(model: ir.Model, quantize: str | None) -> Report:
    check_quantize("fuse", quantize)
    opset = _shapes.opset_of(model)
    if opset < _OLDEST_OPSET:
        reason = f"its opset is {opset}; convert it to {_OLDEST_OPSET} or later"
        return Report(skipped=[Entry("", "model", reason)])
    model.graph.sort()
    names = _make_names_unique(model)
    claimed = _rivals.claimed_values(model)
    declared = {v.name: copy.deepcopy((v.type, sizes(v))) for v in _values(model)}
    constants, report = _shapes.infer(model, names), Report()
    editors = [Editor(graph, names, opset) for graph in model.graphs()]
    for editor in editors:
        _fuse_graph(editor, constants, claimed, quantize, report)
    for editor in editors:
        editor.finish()
    # What was inferred is not stored, but for the types of our own results.
    for value in _values(model):
        node = value.producer()
        if value.name in declared and node is not None:
            kind, shape = declared[value.name]
            value.shape = None if shape is None else ir.Shape(shape)
            value.type = value.type if node.domain == DOMAIN else kind
    if report.fused:
        model.opset_imports[DOMAIN] = 1
        model.ir_version = max(model.ir_version, 4)
    model.graph.sort()
    remove_unused(model.graph)
    return report


def fuse(
    model: onnx.ModelProto | str | os.PathLike[str], quantize: str | None = None
) -> tuple[onnx.ModelProto, Report]:
    """Returns a copy of a model, or of the one in a file, with fused nodes; and a report.

    Run it with `session_options()`. `quantize="int8"` applies to LSTM and GRU nodes.
    """
    if isinstance(model, onnx.ModelProto):
        editable = _storage.parse(copy.deepcopy(model), "fuse: model")
    elif isinstance(model, str | os.PathLike):
        editable = ir.external_data.load_to_model(_storage.load(Path(model)))
    else:
        raise TypeError(f"fuse: model must be a ModelProto or a path, got {type(model).__name__}")
    report = fuse_in_place(editable, quantize)
    return ir.serde.serialize_model(editable), report
