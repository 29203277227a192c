"""Puts a whole model's linear and recurrent layers, convolutions and large tables in int8."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any, Literal

import onnx
import onnx.inliner
import onnx_ir as ir

from onepass._patterns import Product, Term, activated_products, plain_products
from onepass._report import Entry, Report
from onepass.onnx._fuse import rivals, single_nodes, stored_nodes
from onepass.onnx._fuse.fuse import Pass, after_attention
from onepass.onnx._fuse.weights import RecurrentWeights
from onepass.onnx._int8 import convolutions, nodes, tables
from onepass.onnx._int8.census import count_weights
from onepass.onnx._int8.plans import Plan, screened
from onepass.onnx._int8.selection import PRODUCTS, Selection
from onepass.onnx._int8.weights import LinearWeights, RecurrentInt8Weights
from onepass.onnx._model import budget
from onepass.onnx._model.storage import LARGEST_INLINE, Stored, given, nodes_in
from onepass.onnx._model.view import name_of


def _write_recurrent(
    work: Pass, plan: Plan, int8: RecurrentWeights, floats: RecurrentWeights
) -> None:
    for cell, is_int8 in plan.cells.items():
        work.write_cell(cell, int8 if is_int8 else floats)
    for node, is_int8 in plan.singles.items():
        # A layer that cannot be fused has been reported as left in float.
        is_norm = node.op_type == "LayerNormalization"
        if is_int8 or is_norm or not (node.domain or single_nodes.obstacle(node, work.constants)):
            work.write_single(node, int8 if is_int8 else floats)
    for node in plan.stored:
        stored_nodes.write_in_int8(work.editor, node, int8)
        int8.note(work.report, name_of(node), node.op_type)


def _write_linear(
    work: Pass, terms: list[Term], claimed: dict[str, str], weights: LinearWeights, taken: set[Term]
) -> None:
    products = activated_products(terms, taken)
    fusions = work.find(terms, claimed, taken)
    taken.update(term for fusion in fusions for term in fusion.covered)
    readers: dict[Term | None, list[Product]] = {}
    for product in (products := products + plain_products(terms, taken)):
        readers.setdefault(product.rows, []).append(product)
    quantized: dict[Term, nodes.Rows] = {}
    for fusion in fusions:
        if (y := nodes.normalized_term(fusion)) and y in readers:
            kind, quantized[y] = nodes.write_norm(work.editor, fusion, y, readers[y], weights)
            work.report.fused.append(Entry(name_of(fusion.core.source.producer()), kind, ""))
        else:
            work.write(fusion)
    reported: set[ir.Node] = set()
    for product in sorted(products, key=lambda product: product.results[0].index):
        rows = quantized.get(product.rows, {"y": product.rows.source})
        nodes.write_product(work.editor, product, rows, weights)
        for term in product.layers.values():
            node = term.attrs["layer"].nodes[0]
            detail = f"in a {nodes.op_type(product)}"
            if node not in reported:  # The parts of a joined weight are one layer.
                work.report.quantized.append(Entry(name_of(node), node.op_type, detail))
            reported.add(node)


def _inline_functions(stored: Stored) -> None:
    """A layer in a function gets its weights from each call, so it has no int8 form there."""
    inner = (node.op_type for function in stored.proto.functions for node in nodes_in(function))
    if (
        any(kind in PRODUCTS for kind in inner)
        and stored.weight_bytes(external=False) < LARGEST_INLINE
    ):
        budget.check(stored)
        # The layers of the functions that stay are reported.
        with contextlib.suppress(RuntimeError, ValueError, onnx.checker.ValidationError):
            stored.proto = onnx.inliner.inline_local_functions(stored.proto)


def quantize_in_place(
    stored: Stored,
    calibration: Iterable[Any] | Literal[False] | None,
    skip: Iterable[str],
    skip_padding: bool | None,
) -> Report:
    bytes_before = stored.weight_bytes()
    _inline_functions(stored)
    work = after_attention(stored, skip_padding, quantizes=True)
    selection = Selection(work.constants, skip)
    plans, weights, scales = screened(work, selection, calibration)
    look_ups = tables.admitted(work, selection)
    work.report.left_in_float = selection.finish()
    # ONNX Runtime's fusions of attention need float products.
    floats_remain = any(entry.kind in PRODUCTS for entry in work.report.left_in_float)
    claimed = rivals.claimed_values(work.constants) if floats_remain else {}
    for term in (term for plan in plans for term in plan.terms if term.op == "linear"):
        claimed.pop(term.args[0].source.name, None)
    int8 = RecurrentInt8Weights(work.editor, work.constants)
    floats = RecurrentWeights(work.editor, work.constants, None)
    for plan in plans:
        _write_linear(
            work, plan.terms, claimed, weights, convolutions.write(work, plan.terms, scales)
        )
        _write_recurrent(work, plan, int8, floats)
    layers = [term for plan in plans for term in plan.terms if term.op == "linear"]
    for node in look_ups:
        tables.write(work, node, layers, weights)
    report = work.finish()
    nodes.quantize_attentions(stored.proto.graph)
    report.bytes_before, report.bytes_after = bytes_before, stored.weight_bytes()
    count_weights(stored, report)
    return report


def quantize(
    model: onnx.ModelProto | str | os.PathLike[str],
    *,
    calibration: Iterable[Any] | Literal[False] | None = None,
    skip: Iterable[str] = (),
    skip_padding: bool | None = None,
) -> tuple[onnx.ModelProto, Report]:
    """Returns a copy of a model, or of the one in a file, fused and in int8; and a report.

    Run it with `session_options()`. `calibration` holds sample inputs, each a dict by name or a
    tuple in the model's order; it lowers the error. Without it, a model that takes token ids runs
    on random ones, unless it is False. `skip` holds glob patterns over the names of the nodes, or
    of the weights, that are to stay in float. By default an encoder skips the padding that no
    output depends on. With `skip_padding=True` the padded positions of its outputs are zeros, and
    with False all the padding is computed.
    """
    stored = given("quantize", model)
    report = quantize_in_place(stored, calibration, skip, skip_padding)
    stored.inline()
    return stored.copy().proto, report  # Only a copy lets go of the float weights' memory.
