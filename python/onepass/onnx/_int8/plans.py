"""What each graph holds of the layers that go into int8."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import onnx_ir as ir

from onepass._patterns import Term
from onepass._suitability import Floats, Observed, Survey, calibrated_scale, survey
from onepass.onnx._fuse import cell_nodes, single_nodes, stored_nodes
from onepass.onnx._fuse.fuse import Pass
from onepass.onnx._fuse.weights import input_product
from onepass.onnx._int8 import convolutions, suitability, tables
from onepass.onnx._int8.calibration import observe
from onepass.onnx._int8.convolutions import Convolution
from onepass.onnx._int8.linears import LayerReader, Linear
from onepass.onnx._int8.selection import Selection
from onepass.onnx._int8.self_calibration import self_calibrated
from onepass.onnx._int8.suitability import Product
from onepass.onnx._int8.weights import LinearWeights
from onepass.onnx._model.constants import Constants


class Plan(NamedTuple):
    """What one graph holds."""

    terms: list[Term]
    cells: dict[cell_nodes.Cell, bool]
    """Each with whether it goes into int8."""
    singles: dict[ir.Node, bool]
    stored: list[ir.Node]
    """Our own recurrent nodes that have float weights."""


def _plan(work: Pass, graph: ir.Graph, selection: Selection) -> Plan:
    constants, cells, singles, stored = work.constants, {}, {}, []
    for node in graph:
        selection.note_other(node)
        if cell := cell_nodes.match(node, constants):
            cells[cell] = selection.admits([cell.from_x.node, cell.from_h.node])
        elif single_nodes.is_candidate(node, converts=True):
            is_layer = node.op_type != "LayerNormalization"
            singles[node] = is_layer and selection.admits(
                [node], single_nodes.obstacle(node, constants)
            )
        elif stored_nodes.has_float_weights(node, constants) and selection.admits([node]):
            stored.append(node)
    in_cells = {affine.node for cell in cells for affine in (cell.from_x, cell.from_h)}

    def admit(layer: Linear, obstacle: str) -> bool:
        return layer.nodes[0] not in in_cells and selection.admits(layer.nodes[:1], obstacle)

    return Plan(LayerReader(graph, constants, admit).terms(), cells, singles, stored)


def _linear_arrays(layer: Linear, constants: Constants) -> tuple[Floats, Floats | None]:
    bias = layer.offsets(constants)
    return layer.matrix(constants), None if bias is None else bias / layer.result_factor


def _linear_products(plans: Iterable[Plan], constants: Constants) -> dict[Term, Product]:
    layers = {t: t.attrs["layer"] for plan in plans for t in plan.terms if t.op == "linear"}
    return {
        term: Product(
            layer.nodes[0],
            term.args[0].source,
            layer.shape[1],
            partial(_linear_arrays, layer, constants),
        )
        for term, layer in layers.items()
    }


def _recurrent_products(plans: Iterable[Plan], constants: Constants) -> Iterator[Product]:
    def product(node: Any, read: Callable[..., dict[str, Any]], layer: object) -> Product:
        def arrays() -> tuple[Floats, Floats | None]:
            return input_product(read(layer, constants))

        return Product(node, node.inputs[0], arrays()[0].shape[1], arrays)

    for plan in plans:
        yield from (
            product(c.from_x.node, cell_nodes.arrays, c) for c, on in plan.cells.items() if on
        )
        yield from (product(n, single_nodes.arrays, n) for n, on in plan.singles.items() if on)
        yield from (product(n, stored_nodes.input_arrays, n) for n in plan.stored)


def screened(
    work: Pass, selection: Selection, calibration: Iterable[Any] | Literal[False] | None
) -> tuple[list[Plan], LinearWeights, dict[Convolution, Floats]]:
    """Plans each graph, and plans it again without the layers that int8 would ruin.

    Each convolution comes with its `smooth_scale`.
    """
    constants, unsuited = work.constants, selection.unsuited
    plans = [_plan(work, graph, selection) for graph in work.graphs]
    look_ups = tables.admitted(work, selection)
    candidates = [*convolutions.admitted(work, selection)]
    selection.finish()  # A wrong pattern shows before the slow steps.
    linear, recurrent = _linear_products(plans, constants), [*_recurrent_products(plans, constants)]
    delicate = suitability.delicate_values(constants)
    surveys: dict[object, Survey] = {}
    sizes: dict[object, Floats] = {}
    for term, product in linear.items():
        weight, bias = (
            term.attrs["layer"].key(constants),
            constants.origin(term.attrs["layer"].bias),
        )
        if (weight, bias) not in surveys:
            surveys[weight, bias] = survey(*product.arrays())
        obstacle, sizes[weight] = surveys[weight, bias]
        if reason := delicate.get(term.source, obstacle):
            unsuited[product.node] = reason
    for product in recurrent:
        if reason := survey(*product.arrays(), is_recurrent=True).obstacle:
            unsuited[product.node] = reason
    columns = {}
    for each in candidates:
        obstacle, columns[each] = survey(*each.product.arrays())
        if reason := delicate.get(each.product.node.outputs[0], obstacle):
            unsuited[each.product.node] = reason
    windows = {c: Observed(c.product.width) for c in columns if c.product.node not in unsuited}

    def smoothed() -> dict[Convolution, Floats]:
        kept = (each for each in windows if each.product.node not in unsuited)
        return {c: calibrated_scale([columns[c]], [windows[c]]) for c in kept}

    seen = {}
    suited = {t: product for t, product in linear.items() if product.node not in unsuited}
    if calibration is None:
        plain = LinearWeights(work.editor, constants, [*suited], sizes, {})
        seen = self_calibrated(work, look_ups, suited, plain)
    elif calibration is not False:
        products = [*suited.values(), *(p for p in recurrent if p.node not in unsuited)]
        outer = [each for each in windows if each.product.graph is constants.view.graph]
        whole = [(c.product.rows, partial(c.geometry.observe, seen=windows[c])) for c in outer]
        widths = {(p.graph, p.rows): p.width for p in products}
        seen = observe(constants, widths, calibration, whole=whole)
        weights = LinearWeights(work.editor, constants, [*suited], sizes, seen)
        scales = {product: weights.smoothing(product.rows) for product in suited.values()}
        scales |= {each.product: scale for each, scale in smoothed().items()}
        rows = {p: seen[p.rows] for p in products if p.rows in seen}
        rows |= {each.product: observed for each, observed in windows.items()}
        products += [each.product for each in windows]
        unsuited |= suitability.measure(products, rows, scales, work.report)
    if unsuited:
        plans = [_plan(work, graph, selection) for graph in work.graphs]
        linear = _linear_products(plans, constants)
        for each in candidates:
            selection.admits([each.product.node])
    return plans, LinearWeights(work.editor, constants, [*linear], sizes, seen), smoothed()
