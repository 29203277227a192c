"""Takes apart the nodes into which ONNX Runtime's optimizer joins the steps of a transformer.

The patterns then read those steps. ONNX Runtime joins again whatever they leave.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onepass._report import Entry, Report
from onepass.onnx._attention.masks import Masks, Part
from onepass.onnx._attention.rotary import rotary_node
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.definitions import CONTRIB
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import (
    attribute,
    input_of,
    is_contrib,
    is_standard,
    is_used,
    name_of,
    sizes,
)

ATTENTIONS = ("Attention", "QAttention", "MultiHeadAttention")
_SKIP_NORMS = {
    "SkipLayerNormalization": "LayerNormalization",
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
}
JOINED = (*ATTENTIONS, *_SKIP_NORMS, "BiasGelu", "FastGelu", "FusedMatMul", "RotaryEmbedding")


def _inputs(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [input_of(node, index) for index in range(count)]


def _obstacle(node: ir.Node) -> str:
    """Why one of `ATTENTIONS` stays."""
    is_apart, x = node.op_type == "MultiHeadAttention", input_of(node, 0)
    past = {"Attention": [4, 6], "QAttention": [8]}.get(node.op_type, range(6, 10))
    if any(input_of(node, index) for index in past) or any(map(is_used, node.outputs[1:])):
        return "it has a cache, or returns its scores"
    shape, result = sizes(x) or (), node.outputs[0]
    heads, width = attribute(node, "num_heads", 0), (sizes(result) or [None])[-1]
    if len(shape) != 3 or not isinstance(width, int) or heads <= 0 or width % heads:
        return "its rows do not have a known shape"
    if is_apart and {*map(sizes, _inputs(node, 3))} != {shape}:
        return "it is not self-attention"
    if not is_apart and (sizes(input_of(node, 1)) or ())[1:] != (3 * width,):
        return "the heads of its values have another size"
    if len({*attribute(node, "qkv_hidden_sizes", ())}) > 1:
        return "the heads of its values have another size"
    if result.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return "it is not in float32 or float16"
    if node.op_type == "QAttention":
        source = x.producer() if x else None
        given = [input_of(node, index) for index in (0, 3, 6)]
        if not is_standard(source, "DynamicQuantizeLinear") or [*source.outputs] != given:
            return "its rows are not quantized as it runs"
    mask, bias = _masks(node)
    if mask and sizes(mask) != shape[:1] and len(sizes(mask) or ()) not in (2, 3):
        return "its mask is neither lengths nor an entry for each key"
    return "the shape of its bias is not known" if bias and len(sizes(bias) or ()) != 4 else ""


def _masks(node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    """Its padding mask and its bias on the scores."""
    if node.op_type == "QAttention":
        return input_of(node, 5), None
    return input_of(node, 3 if node.op_type == "Attention" else 4), input_of(node, 5)


def _rows(node: ir.Node) -> ir.Value:
    """Its first input, as floats."""
    x = node.inputs[0]
    quantizer = x.producer() if x and node.op_type == "QAttention" else None
    rows = quantizer.inputs[0] if quantizer else x
    assert rows is not None
    return rows


class _Writer:
    def __init__(self, editor: Editor, constants: Constants) -> None:
        self.editor, self.node = editor, editor.standard
        self.masks = Masks(editor, constants)
        self._added: dict[object, ir.Value] = {}

    def _padding(self, mask: ir.Value, x: ir.Value, fill: float) -> ir.Value:
        """As floats to add to the scores."""
        node, integers, rank = self.node, self.editor.integers, len(sizes(mask) or ())
        if (
            key := (mask := self.masks.first_equal(mask), fill, (sizes(x) or ())[1:2])
        ) not in self._added:
            numbers = node("Cast", mask, to=ir.DataType.INT64)
            numbers = self.editor.along("Unsqueeze", numbers, *range(1, 5 - rank))
            limit = integers(0, rank=0)
            if rank == 1:
                length = node("Gather", node("Shape", x), integers(1, rank=0))
                limit = node("Range", limit, length, integers(1, rank=0))
            choices = (self.editor.constant("fill", np.float32(each)) for each in (0, fill))
            self._added[key] = node("Where", node("Greater", numbers, limit), *choices)
            self._added[key].shape = ir.Shape([None] * 4)
        return self._added[key]

    def _thirds(self, joined: ir.Value | None, width: int) -> list[ir.Value]:
        bounds = ((start, start + width, -1) for start in range(0, 3 * width, width))
        return [self.node("Slice", joined, *map(self.editor.integers, each)) for each in bounds]

    def _projections(self, node: ir.Node, width: int) -> Sequence[ir.Value | None]:
        x, weight, bias = _rows(node), input_of(node, 1), input_of(node, 2)
        if node.op_type == "MultiHeadAttention":
            if not (bias := input_of(node, 3)):
                return _inputs(node, 3)
            pairs = zip(node.inputs, self._thirds(bias, width), strict=False)
            return [self.node("Add", *pair) for pair in pairs]
        if node.op_type == "QAttention":
            inputs = x, weight, input_of(node, 4), input_of(node, 7), bias
            joined = self.editor.instead(node, "DynamicQuantizeMatMul", *inputs, domain=CONTRIB)
        else:
            joined = self.editor.instead(node, "MatMul", x, weight)
            joined = self.node("Add", joined, bias) if bias else joined
        return self._thirds(joined, width)

    def attention(self, node: ir.Node) -> ir.Node:
        (mask, bias), result, x = _masks(node), node.outputs[0], _rows(node)
        width = (sizes(result) or ())[-1]
        assert isinstance(width, int)
        rows = self._projections(node, width)
        parts = [Part(bias)] if bias else []
        if mask:
            parts.append(Part(self._padding(mask, x, attribute(node, "mask_filter_value", -1e4))))
        y = self.editor.custom(
            "Attention",
            dict(zip("qkv", rows, strict=True)) | self.masks.inputs(parts),
            {"y": result.dtype},
            num_heads=attribute(node, "num_heads"),
            scale=attribute(node, "scale") or None,
            causal=1 if attribute(node, "unidirectional") == 1 else None,
        )["y"]
        self.editor.replace(result, y)
        return y.producer()  # type: ignore[return-value]

    def skip_norm(self, node: ir.Node) -> None:
        kind = _SKIP_NORMS[node.op_type]
        x, skip, *parameters, bias = _inputs(node, 5 if kind == "LayerNormalization" else 4)
        if any(map(is_used, node.outputs[1:3])):
            return
        total = self.node("Add", self.node("Add", x, bias) if bias else x, skip)
        epsilon = attribute(node, "epsilon", 1e-12)
        y = self.editor.instead(node, kind, total, *filter(None, parameters), epsilon=epsilon)
        for old, new in zip(node.outputs[::3], (y, total), strict=False):
            if is_used(old):
                self.editor.replace(old, new)

    def gelu(self, node: ir.Node) -> None:
        if input_of(node, 1):
            kind, x = node.op_type.removeprefix("Bias"), self.node("Add", *node.inputs)
            self.editor.replace(node.outputs[0], self.editor.instead(node, kind, x, domain=CONTRIB))

    def product(self, node: ir.Node) -> None:
        operands, dtype = [], node.outputs[0].dtype
        for value, name in zip(node.inputs, ("transA", "transB"), strict=False):
            if dtype is None or (rank := len(sizes(value) or ())) < 2:
                return
            perm = [*range(rank - 2), rank - 1, rank - 2]
            operands.append(
                self.node("Transpose", value, perm=perm) if attribute(node, name) else value
            )
        y = self.editor.instead(node, "MatMul", *operands)
        if dtype and (alpha := attribute(node, "alpha", 1.0)) != 1:
            y = self.node("Mul", y, self.editor.constant("alpha", np.array(alpha, dtype.numpy())))
        self.editor.replace(node.outputs[0], y)

    def rotary(self, node: ir.Node) -> None:
        """One that works on heads is part of the attention that reads them."""
        found, result = rotary_node(node), node.outputs[0]
        if found and len(sizes(found.x) or ()) == 3 and result.dtype != ir.DataType.DOUBLE:
            cos, sin = (table.write(self.editor) for table in found.tables)
            y = self.editor.custom(
                "Rotary",
                {"x": found.x, "cos": cos, "sin": sin},
                {"y": result.dtype},
                num_heads=found.heads,
                interleaved=int(found.interleaved),
                rotated=found.rotated,
            )
            self.editor.replace(result, y["y"])


def take_apart(editor: Editor, constants: Constants, report: Report) -> dict[str, str]:
    """Returns the names of the new Attention nodes, each with that of the old one."""
    writer, names = _Writer(editor, constants), {}
    for node in list(editor.view.graph):
        editor.begin(node)
        if is_contrib(node, *ATTENTIONS):
            if reason := _obstacle(node):
                report.skipped.append(Entry(name_of(node), "Attention", reason))
            else:
                names[name_of(writer.attention(node))] = name_of(node)
        elif node.op_type == "RotaryEmbedding":
            writer.rotary(node)
        elif is_contrib(node, *_SKIP_NORMS):
            writer.skip_norm(node)
        elif is_contrib(node, "BiasGelu", "FastGelu"):
            writer.gelu(node)
        elif is_contrib(node, "FusedMatMul"):
            writer.product(node)
    return names
