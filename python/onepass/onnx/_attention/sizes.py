"""Gives the nodes that read only a value's shape or type the same from elsewhere."""

import functools

import onnx_ir as ir

from onepass._patterns.terms import Size
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import attribute, is_standard, sizes


def reads_elements(node: ir.Node, value: ir.Value) -> bool:
    is_typed = is_standard(node, "CastLike") and node.inputs[0] is not value and value.dtype
    return not (is_typed or is_standard(node, "Shape"))


class Sizes:
    """The batch and the length, as the first two axes of `source` have them when the model runs."""

    def __init__(self, editor: Editor, source: ir.Value) -> None:
        self.editor, self.source = editor, source
        self.symbols = (sizes(source) or ())[:2]
        self._made: dict[object, ir.Value] = {}

    def _factors(self, size: Size) -> list[str] | None:
        parts = str(size).split("*")
        return parts if all(p.isdecimal() or p in self.symbols for p in parts) else None

    def can_tell(self, value: ir.Value) -> bool:
        return (shape := sizes(value)) is not None and all(map(self._factors, shape))

    def axes(self, *axes: int) -> ir.Value:
        """Part of the source's shape."""
        if self.source not in self._made:
            self._made[self.source] = self.editor.standard("Shape", self.source)
        if axes not in self._made:
            places = self.editor.integers(*axes)
            self._made[axes] = self.editor.standard("Gather", self._made[self.source], places)
        return self._made[axes]

    def _size(self, size: Size) -> ir.Value:
        if size not in self._made:
            factors = [
                self.axes(self.symbols.index(part))
                if part in self.symbols
                else self.editor.integers(int(part))
                for part in self._factors(size) or ()
            ]
            multiply = functools.partial(self.editor.standard, "Mul")
            self._made[size] = functools.reduce(multiply, factors)
        return self._made[size]

    def release(self, value: ir.Value) -> None:
        """Afterwards only the nodes that read its elements need it, if `can_tell`."""
        for node in value.consumers():
            if node not in self.editor.view.protos or node.graph is not self.editor.view.graph:
                continue
            if reads_elements(node, value) or node.outputs[0] in self.editor.replacements:
                continue
            self.editor.begin(node)
            if node.op_type == "CastLike":
                options = {name: given.value for name, given in node.attributes.items()}
                new = self.editor.standard("Cast", node.inputs[0], to=value.dtype, **options)
                self.editor.replace(node.outputs[0], new)
            elif self.can_tell(value):
                shape = (sizes(value) or ())[attribute(node, "start") : attribute(node, "end")]
                parts = [*map(self._size, shape)] or [self.editor.integers()]
                self.editor.replace(node.outputs[0], self.editor.standard("Concat", *parts, axis=0))
