"""The weights of recurrent nodes, made once however many nodes share them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from onepass._report import Entry, Report
from onepass._suitability import Floats
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import name_of


def input_product(arrays: Mapping[str, Any]) -> tuple[Floats, Floats | None]:
    """The weight and the bias of a recurrent layer's input, with its directions joined."""
    weight, bias = arrays["weight_ih"], arrays.get("bias", arrays.get("bias_ih"))
    return weight.reshape(-1, weight.shape[-1]), None if bias is None else bias.ravel()


class RecurrentWeights:
    """Stores them as floats. With `quantize` the node turns them into int8 when it packs them."""

    def __init__(self, editor: Editor, constants: Constants, quantize: str | None) -> None:
        self.editor, self.constants, self.quantize = editor, constants, quantize
        self._made: dict[object, dict[str, ir.Value]] = {}

    def inputs(
        self,
        node: ir.Node,
        kind: object,
        sources: Iterable[ir.Value | None],
        make: Callable[[], dict[str, Any]],
    ) -> dict[str, ir.Value]:
        """`make` computes arrays from the constants `sources`, in a way that `kind` names."""
        if (key := (kind, *map(self.constants.origin, sources))) not in self._made:
            arrays = self.stored_form(name_of(node), make()).items()
            self._made[key] = {name: self.editor.constant(name, array) for name, array in arrays}
        return self._made[key]

    def stored_form(self, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays

    def note(self, report: Report, name: str, op_type: str) -> None:
        report.fused.append(Entry(name, op_type, "in int8" if self.quantize else ""))
