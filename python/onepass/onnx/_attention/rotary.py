"""Reads the RotaryEmbedding of ONNX, and that of ONNX Runtime."""

from typing import NamedTuple

import onnx_ir as ir

from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import attribute, input_of, is_contrib, is_standard, sizes


class Lookup(NamedTuple):
    """A table of cos or sin, `[B, S, pairs]` once its rows are taken."""

    cache: ir.Value
    positions: ir.Value | None

    def write(self, editor: Editor) -> ir.Value:
        return editor.standard("Gather", *self) if self.positions else self.cache


class RotaryNode(NamedTuple):
    x: ir.Value
    """`[B, S, H * D]` or `[B, H, S, D]`."""
    tables: tuple[Lookup, Lookup]
    heads: int
    rotated: int
    interleaved: bool


def rotary_node(node: ir.Node) -> RotaryNode | None:
    if is_standard(node, "RotaryEmbedding"):
        x, cos, sin, positions = (input_of(node, index) for index in range(4))
    elif is_contrib(node, "RotaryEmbedding"):
        x, positions, cos, sin = (input_of(node, index) for index in range(4))
    else:
        return None
    shape, cache = sizes(x) or (), sizes(cos) or ()
    if not (x and cos and sin and len(shape) in (3, 4) and cache[-1:] == (sizes(sin) or ())[-1:]):
        return None
    # One position alone is where the sequence starts.
    if len(cache) != (2 if positions else 3) or (positions and len(sizes(positions) or ()) != 2):
        return None
    width, pairs = shape[-1], cache[-1]
    if not (isinstance(width, int) and isinstance(pairs, int) and pairs):
        return None
    heads = shape[1] if len(shape) == 4 else attribute(node, "num_heads") or width // (2 * pairs)
    if not isinstance(heads, int) or heads <= 0 or (len(shape) == 3 and width % heads):
        return None
    size = width if len(shape) == 4 else width // heads
    if not (attribute(node, "rotary_embedding_dim") or size) == 2 * pairs <= size:
        return None
    tables = Lookup(cos, positions), Lookup(sin, positions)
    return RotaryNode(x, tables, heads, 2 * pairs, bool(attribute(node, "interleaved")))
