"""The pass over a whole model."""

import os
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir

from onepass._layers import check_quantize
from onepass._patterns import Fusion, Term, find
from onepass._report import Entry, Report
from onepass._suitability import survey
from onepass.onnx._attention.encoders import rewrite_encoders
from onepass.onnx._fuse import cell_nodes, pattern_nodes, rivals, single_nodes
from onepass.onnx._fuse.stored_nodes import repair
from onepass.onnx._fuse.weights import RecurrentWeights, input_product
from onepass.onnx._model import budget, shapes
from onepass.onnx._model.commit import commit
from onepass.onnx._model.definitions import unknown_part
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.reader import Reader
from onepass.onnx._model.storage import Stored, given
from onepass.onnx._model.view import View, name_of, opsets_of

_OLDEST_OPSET = 11


def _entry(fusion: Fusion, detail: str) -> Entry:
    return Entry(name_of(fusion.core.source.producer()), pattern_nodes.op_type(fusion), detail)


class Pass:
    """The steps that `fuse` and `quantize` share. The model changes only in `finish`."""

    def __init__(self, stored: Stored) -> None:
        stored.check_tensors()
        budget.check(stored)
        self.view = View(stored)
        self.constants = shapes.infer(self.view)
        self.editor, self.report = Editor(self.view), Report()
        self.graphs = list(self.view.graphs)[::-1]
        if self.view.opset < _OLDEST_OPSET:
            reason = f"its opset is {self.view.opset}; convert it to {_OLDEST_OPSET} or later"
            self.report.skipped.append(Entry("", "model", reason))
            self.graphs = []

    def find(
        self, terms: list[Term], claimed: dict[str, str], taken: Collection[Term] = ()
    ) -> list[Fusion]:
        """`claimed` has the values that ONNX Runtime's own fusions need."""
        reserved: dict[object, str] = {}

        def veto(fusion: Fusion) -> str:
            for term in fusion.results if fusion.operator.endswith("layer_norm") else ():
                if rival := claimed.get(term.source.name):
                    reserved[fusion.core] = f"ONNX Runtime's own {rival} fusion needs it"
            return reserved.get(fusion.core) or pattern_nodes.veto(fusion)

        fusions, misses = find(terms, veto, taken)
        self.report.skipped += [
            _entry(fusion, reason)
            for fusion, reason in misses
            if reason != pattern_nodes.OTHER_GATE
        ]
        return fusions

    def write(self, fusion: Fusion) -> None:
        pattern_nodes.write(self.editor, fusion)
        activation = fusion.options.get("activation")
        self.report.fused.append(_entry(fusion, f"with {activation}" if activation else ""))

    def write_cell(self, cell: cell_nodes.Cell, weights: RecurrentWeights) -> None:
        cell_nodes.write(self.editor, cell, weights)
        weights.note(self.report, cell.h.name or "", "LSTMCell")

    def write_single(self, node: ir.Node, weights: RecurrentWeights) -> None:
        if reason := single_nodes.obstacle(node, self.constants):
            self.report.skipped.append(Entry(name_of(node), node.op_type, reason))
        elif (op_type := single_nodes.write(self.editor, node, weights)) == "LayerNorm":
            self.report.fused.append(Entry(name_of(node), op_type, ""))
        else:
            weights.note(self.report, name_of(node), op_type)

    def finish(self) -> Report:
        self.report.skipped += [
            Entry(name_of(node), node.op_type, reason)
            for graph in self.graphs
            for node in graph
            if (reason := unknown_part(node))
        ]
        if repaired := repair(self.editor):
            self.report.notes.append(
                f"{repaired} fused nodes had an attribute that ONNX Runtime can refuse, and were"
                " repaired."
            )
        if self.constants.unaffordable:
            self.report.notes.append(
                "Some constants were too large to compute, so what needs their values was left."
            )
        commit(self.editor)
        return self.report


def after_attention(stored: Stored, skip_padding: bool | None, *, quantizes: bool) -> Pass:
    """A pass over the model once its attentions are nodes."""
    if opsets_of(stored.proto).get("", 0) < _OLDEST_OPSET:
        return Pass(stored)
    stored.check_tensors()
    budget.check(stored)
    report = rewrite_encoders(stored, skip_padding, quantizes=quantizes)
    work = Pass(stored)
    work.report = report
    return work


def fuse_in_place(
    stored: Stored, quantize: str | None, skip_padding: bool | None = False
) -> Report:
    check_quantize("fuse", quantize)
    is_kept = skip_padding is not None and not skip_padding
    work = Pass(stored) if is_kept else after_attention(stored, skip_padding, quantizes=False)
    claimed = rivals.claimed_values(work.constants) if work.graphs else {}
    floats, wanted = (RecurrentWeights(work.editor, work.constants, q) for q in (None, quantize))

    def weights_for(node: ir.Node, arrays: Callable[[], dict[str, Any]]) -> RecurrentWeights:
        if quantize and (reason := survey(*input_product(arrays()), is_recurrent=True).obstacle):
            work.report.left_in_float.append(Entry(name_of(node), node.op_type, reason))
            return floats
        return wanted

    for graph in work.graphs:
        singles = [node for node in graph if single_nodes.is_candidate(node)]
        cells = [cell for node in graph if (cell := cell_nodes.match(node, work.constants))]
        for fusion in work.find(Reader(graph, work.constants).terms(), claimed):
            work.write(fusion)
        for cell in cells:
            arrays = partial(cell_nodes.arrays, cell, work.constants)
            work.write_cell(cell, weights_for(cell.from_x.node, arrays))
        for node in singles:
            is_norm = node.op_type == "LayerNormalization"
            is_layer = not (is_norm or single_nodes.obstacle(node, work.constants))
            arrays = partial(single_nodes.arrays, node, work.constants)
            work.write_single(node, weights_for(node, arrays) if is_layer else floats)
    if quantize and not any(entry.detail == "in int8" for entry in work.report.fused):
        work.report.notes.append(
            'quantize="int8" found no recurrent layer to put in int8. For linear layers, use'
            " onepass.onnx.quantize or `onepass quantize`."
        )
    return work.finish()


def fuse(
    model: onnx.ModelProto | str | os.PathLike[str],
    quantize: str | None = None,
    *,
    skip_padding: bool | None = False,
) -> tuple[onnx.ModelProto, Report]:
    """Returns a copy of a model, or of the one in a file, with fused nodes; and a report.

    Run it with `session_options()`. `quantize="int8"` applies to LSTM and GRU nodes. With
    `skip_padding=None` an encoder skips the padding that no output depends on. With True the padded
    positions of its outputs are zeros, and so need not be computed either.
    """
    stored = given("fuse", model)
    report = fuse_in_place(stored, quantize, skip_padding)
    stored.inline()
    return stored.proto, report
