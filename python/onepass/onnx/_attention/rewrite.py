"""Writes each self-attention that the shared pattern finds as one node."""

import numpy as np
import onnx_ir as ir

from onepass._patterns import Term
from onepass._patterns.attention import Attention, attentions, joined
from onepass._patterns.heads import Heads, Rotary, Views
from onepass._patterns.terms import LONGEST_CHAIN, Mismatch
from onepass._patterns.views import Table
from onepass._report import Entry, Report
from onepass.onnx._attention.masks import Masks, Part, from_inputs
from onepass.onnx._attention.rotary import Lookup
from onepass.onnx._attention.sizes import Sizes, reads_elements
from onepass.onnx._attention.terms import AttentionReader
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor, data_type
from onepass.onnx._model.view import has_type, is_standard, name_of, sizes

_VIEWS = ("Transpose", "Reshape", "Cast", "Identity")


def _value(term: Term) -> ir.Value:
    if not isinstance(term.source, ir.Value):
        raise Mismatch("it reads a value that exists only inside another node")
    return term.source


def _varying(table: Table) -> list[int]:
    return [axis for axis, size in enumerate((table.term.shape or ())[:-1]) if size != 1]


def _heads(found: Attention) -> list[Heads]:
    """Of q, k and v. Raises Mismatch unless our nodes can take them."""
    heads = [each for each in (found.q, found.k, found.v) if isinstance(each, Heads)]
    if len(heads) < 3:
        raise Mismatch("it is not self-attention")
    if found.tokens_first:
        raise Mismatch("its rows have their tokens before their batch")
    if heads[2].size != heads[0].size:
        raise Mismatch("the heads of its values have another size")
    for each in heads:
        if _value(each.rows).dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            raise Mismatch("it is not in float32 or float16")
        for rotary in (change for change in each.changes if isinstance(change, Rotary)):
            for table in (rotary.cos, rotary.sin):
                if table.term.width != table.width or len(_varying(table)) != len(table.leading):
                    raise Mismatch("its rotary tables do not go by batch and token")
    return heads


def _inner_values(result: Term, ends: set[Term]) -> list[ir.Value]:
    """Those after `ends`. Raises Mismatch if one would still have to be computed."""
    inner, pending = {result: None}, [result]
    while pending:
        for term in pending.pop().args:
            if term.is_hidden and term not in ends and term not in inner:
                inner[term] = None
                pending.append(term)
    sources = [term.source for term in inner if term.source is not None]
    nodes, values = {value.producer() for value in sources}, sources[1:]
    for value in values:  # It grows by the views that are made only for their shapes.
        others = [n for n in value.consumers() if n not in nodes and reads_elements(n, value)]
        if value.is_graph_output() or not all(is_standard(node, *_VIEWS) for node in others):
            raise Mismatch("its keys, scores or weights are also used elsewhere")
        nodes.update(others)
        values += [node.outputs[0] for node in others]
    return values


def _core(product: Term) -> ir.Node:
    """The Softmax, or ONNX's own Attention."""
    term = product if product.op == "attention" else product.args[0]
    while term.op != "softmax" and not (
        term.source and has_type(term.source.producer(), "Attention")
    ):
        term = term.users[0] if product.op == "attention" else term.args[-1]
    node: ir.Node = term.source.producer()
    return node


class _Writer:
    def __init__(self, editor: Editor, constants: Constants) -> None:
        self.editor, self.constants = editor, constants
        self.masks = Masks(editor, constants)
        self._tables: dict[object, ir.Value] = {}

    def _table(self, table: Table) -> ir.Value:
        """As `[B or 1, S, width]`."""
        source, first = table.term.source, self.masks.first_equal
        if isinstance(source, Lookup):
            key = Lookup(first(source.cache), source.positions and first(source.positions))
            if key not in self._tables:
                self._tables[key] = key.write(self.editor)
            return self._tables[key]
        value, varying = first(source), _varying(table)
        if (len(sizes(value) or ()), *varying) == (3, *table.leading):
            return value
        if (value, table.leading) not in self._tables:
            made = value
            if ones := {*range(len(table.term.shape or ()) - 1)} - {*varying}:
                made = self.editor.along("Squeeze", made, *sorted(ones))
            if missing := {0, 1} - {*table.leading}:
                made = self.editor.along("Unsqueeze", made, *sorted(missing))
            self._tables[value, table.leading] = made
        return self._tables[value, table.leading]

    def _rows(self, heads: Heads) -> ir.Value:
        """As `[B, S, H * D]`."""
        editor, x = self.editor, _value(heads.rows)
        node, integers, dtype = editor.standard, editor.integers, x.dtype
        width = heads.number * heads.size
        if heads.stride != heads.size:
            starts = heads.start + heads.stride * np.arange(heads.number)
            x = node("Gather", x, integers(*(starts[:, None] + range(heads.size)).flat), axis=2)
        elif width != heads.rows.width:
            x = node("Slice", x, *map(integers, (heads.start, heads.start + width, 2)))
        for change in heads.changes:
            if isinstance(change, Rotary):
                inputs = {"x": x, "cos": self._table(change.cos), "sin": self._table(change.sin)}
                options = {"interleaved": int(change.interleaved), "rotated": change.rotated}
                x = editor.custom(
                    "Rotary", inputs, {"y": dtype}, num_heads=heads.number, **options
                )["y"]
                continue
            is_rms = change.kind == "rms_norm"
            gamma, beta = (_value(term) if term else None for term in (change.gamma, change.beta))
            split = node("Reshape", x, integers(0, 0, heads.number, heads.size))
            x = editor.custom(
                "RmsNorm" if is_rms else "LayerNorm",
                {"x": split, "gamma": gamma, "beta": None if is_rms else beta},
                {"y": dtype},
                epsilon=float(change.epsilon),
                gamma_offset=float(change.gamma_offset),
            )["y"]
            if is_rms and beta:
                x = node("Add", x, editor.cast(beta, dtype))
            x = node("Reshape", x, integers(0, 0, width))
        return x

    def _before_layer(self, rows: ir.Value) -> ir.Value:
        """A value with the same batch and length that stays when the layer is rewritten."""
        for _ in range(LONGEST_CHAIN):
            node = rows.producer()
            if is_standard(node, "Add", "MatMul"):
                inputs = [v for v in node.inputs if v and not self.constants.is_weight(v)]
                if len(inputs) == 1 and (sizes(inputs[0]) or ())[:-1] == (sizes(rows) or ())[:-1]:
                    rows = inputs[0]
        return rows

    def write(self, found: Attention, result: Term, core: ir.Node) -> ir.Node:
        heads, editor = _heads(found), self.editor
        parts = [
            Part(_value(mask.term))
            if mask.kind == "added"
            else Part(_value(mask.term), mask.hidden_score, mask.kind == "hidden")
            for mask in found.masks
        ]
        ends = {*(each.rows for each in heads), *(mask.term for mask in found.masks)}
        inner = _inner_values(result, ends)
        editor.begin(core)
        dtype = _value(found.q.rows).dtype
        inputs = {}
        for name, each in zip("qkv", heads, strict=True):
            rows = self._rows(each)
            is_alike = each.rows.dtype == found.q.rows.dtype
            inputs[name] = rows if is_alike else editor.standard("Cast", rows, to=dtype)
        y = editor.custom(
            "Attention",
            inputs | self.masks.inputs(parts),
            {"y": dtype},
            num_heads=found.q.number,
            num_kv_heads=None if found.num_kv_heads == found.q.number else found.num_kv_heads,
            scale=float(found.scale),
            causal=int(found.causal) or None,
            softcap=float(found.softcap) or None,
        )["y"]
        rows = editor.cast(y, data_type(result.dtype))
        is_flat = len(result.shape or ()) == 2
        editor.replace(
            _value(result), editor.standard("Flatten", rows, axis=2) if is_flat else rows
        )
        known = Sizes(editor, self._before_layer(_value(found.q.rows)))
        for value in inner:
            known.release(value)
        return y.producer()  # type: ignore[return-value]


def rewrite(editor: Editor, constants: Constants, report: Report, *, plain: bool) -> dict[str, str]:
    """Returns the names of the new nodes, each with that of the old one.

    `plain` says whether to take the attentions too whose masks, if any, come from no input.
    """
    graph, views, writer = editor.view.graph, Views(), _Writer(editor, constants)
    inputs, names = from_inputs(graph), {}
    for product, found in attentions(AttentionReader(graph, constants).terms(), views):
        core = _core(product)
        try:
            if isinstance(found, Mismatch):
                raise found
            if plain or any(mask.term.source in inputs for mask in found.masks):
                names[name_of(writer.write(found, joined(found, views, or_flat=True), core))] = (
                    name_of(core)
                )
        except Mismatch as reason:
            report.skipped.append(Entry(name_of(core), "Attention", str(reason)))
    return names
