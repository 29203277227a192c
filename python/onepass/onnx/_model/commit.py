"""Makes an editor's changes to the model, and no others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import onnx
import onnx_ir as ir

from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import DOMAIN, View, subgraphs

_PACKING = ("LSTM", "GRU", "Quantized")


def _keep(entries: Any, rank: Callable[[Any], int | None]) -> None:
    """Sorts a repeated field without copying it, and drops what has no rank."""
    dropped = sum(rank(entry) is None for entry in entries)
    entries.sort(key=lambda entry: ((place := rank(entry)) is None, place or 0))
    del entries[len(entries) - dropped :]


def _drop(entries: Any, names: Collection[str]) -> None:
    _keep(entries, lambda entry: None if getattr(entry, "values", entry).name in names else 0)


def _rewire(editor: Editor) -> set[ir.Value]:
    """Returns the values that are the outputs of graphs now."""
    view = editor.view
    for old, new in editor.outputs.items():
        old.name, new.name = new.name, old.name
        view.protos[old.producer()].output[old.index()] = old.name  # type: ignore[index]
        for user, index in old.uses():
            if user in view.protos:
                view.protos[user].input[index] = old.name
    for old, new in editor.replacements.items():
        old.name, new.name = new.name, old.name
        view.protos[old.producer()].output[old.index()] = old.name  # type: ignore[index]
        for user, index in old.uses():
            user.replace_input_with(index, new)
    final = editor.replacements | editor.outputs
    return {final.get(value, value) for graph in view.graphs for value in graph.outputs}


def _remove_needless(editor: Editor, outputs: set[ir.Value]) -> dict[ir.Graph, set[str]]:
    """Removes what only the replaced values needed. Returns the names that each graph loses."""
    view = editor.view
    uses = Counter(v for graph in view.graphs for node in graph for v in node.inputs)
    uses.update(outputs)
    gone: dict[ir.Graph, set[str]] = defaultdict(set)
    pending = [*editor.replacements, *editor.outputs, *(node.outputs[0] for node in editor.nodes)]
    while pending:
        value: Any = pending.pop()
        node = value.producer()
        if value in view.homes and not uses[value]:
            gone[view.homes[value]].add(value.name)
        elif node and node.graph and not any(uses[result] for result in node.outputs):
            if any(True for _ in subgraphs(node)):
                continue
            gone[node.graph].update(result.name for result in node.outputs)
            uses.subtract(node.inputs)
            pending += filter(None, node.inputs)
            node.graph.remove(node)
    return gone


def _settle_names(editor: Editor, nodes: list[Any]) -> None:
    """A copy has the names of its original, which `skip` may hold, only if that is gone."""
    taken = {node.name for node in editor.view.protos if node.graph is not None}
    for node in nodes:
        if node.name in taken:
            node.name = editor.name(node.op_type)
        taken.add(node.name)
    renamed = {*editor.replacements, *editor.replacements.values(), *editor.outputs}
    for new, old in editor.originals.items():
        if old.producer().graph is None and renamed.isdisjoint((old, new)):  # type: ignore[union-attr]
            new.name = old.name


def _add_constants(editor: Editor, nodes: list[Any]) -> None:
    """Each goes into the one graph that reads it, or else into the main graph."""
    view, is_old = editor.view, editor.view.stored.proto.ir_version < 4
    homes: dict[ir.Value, ir.Graph] = {}
    for node in nodes:
        for value in (value for value in node.inputs if value in editor.constants):
            if is_old or homes.setdefault(value, node.graph) is not node.graph:
                homes[value] = view.graph
    for value, home in homes.items():
        tensor = onnx.numpy_helper.from_array(editor.constants.pop(value), value.name)
        view.graphs[home].initializer.add().CopyFrom(tensor)
        if is_old:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            view.graphs[home].input.append(info)
    for node in (n for n in nodes if n.domain == DOMAIN and n.op_type.startswith(_PACKING)):
        # ONNX Runtime tells a node of no constant in an outer graph, and may widen a 16-bit one.
        weights = (value for value in node.inputs if value in homes)
        if any(homes[v] is not node.graph or v.dtype.itemsize == 2 for v in weights):
            node.attributes.add(ir.AttrInt64("constant_weights", 1))


def _declare(proto: Any, nodes: list[Any]) -> None:
    """The types of our results, which ONNX Runtime cannot infer from inputs of unknown rank."""
    infos = {info.name: info for info in (*proto.value_info, *proto.output)}
    for value in (v for node in nodes if node.domain == DOMAIN for v in node.outputs):
        info = infos.get(value.name) or proto.value_info.add(name=value.name)
        if not info.type.tensor_type.elem_type:
            info.type.tensor_type.elem_type = int(value.dtype)


def _write(view: View, graph: ir.Graph, added: list[Any], gone: set[str]) -> None:
    proto = view.graphs[graph]
    for node in added:
        view.protos[node] = proto.node.add()
        ir.serde.serialize_node_into(view.protos[node], node)
    places = {id(view.protos.get(node)): place for place, node in enumerate(graph)}
    _keep(proto.node, lambda node: places.get(id(node)))
    for entries in (proto.initializer, proto.sparse_initializer, proto.value_info, proto.input):
        _drop(entries, gone)
    _declare(proto, added)


def commit(editor: Editor) -> None:
    """The view is of no more use afterwards."""
    view, model = editor.view, editor.view.stored.proto
    if not (editor.replacements or editor.outputs):
        return
    gone = _remove_needless(editor, _rewire(editor))
    nodes = [node for node in editor.nodes if node.graph is not None]
    _settle_names(editor, nodes)
    _add_constants(editor, nodes)
    view.graph.sort()
    added = defaultdict(list)
    for node in nodes:
        added[node.graph].append(node)
    for graph in view.graphs:
        if added[graph] or gone[graph]:
            _write(view, graph, added[graph], gone[graph])
    if DOMAIN not in view.opsets and any(node.domain == DOMAIN for node in nodes):
        model.opset_import.add(domain=DOMAIN, version=1)
