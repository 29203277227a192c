"""Weights in the portable int8 form, made once however many nodes share them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._linear import QuantizedLinear
from onepass._patterns import Term
from onepass._quantizers import smoothing_scale
from onepass._report import Entry, Report
from onepass._suitability import Floats, Observed, calibrated_scale
from onepass.onnx._fuse.weights import RecurrentWeights
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import name_of


def finite(name: str, weight: Any) -> Any:
    if not np.isfinite(weight).all():
        raise ValueError(f"quantize: the weights of {name} are not all finite")
    return weight


class RecurrentInt8Weights(RecurrentWeights):
    def __init__(self, editor: Editor, constants: Constants) -> None:
        super().__init__(editor, constants, None)

    def stored_form(self, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
        """Each row is quantized alone, as in a linear layer."""
        for key, weight in list(arrays.items()):
            if key.startswith("weight_"):
                rows = finite(name, weight).reshape(-1, weight.shape[-1])
                form = QuantizedLinear(rows).int8_weights()
                arrays[key] = form["weight"].reshape(weight.shape)
                arrays[f"{key}_scale"] = form["weight_scale"].reshape(weight.shape[:-1])
        return arrays

    def note(self, report: Report, name: str, op_type: str) -> None:
        report.quantized.append(Entry(name, op_type, ""))


class LinearWeights:
    """`layers` are the terms of all the layers, and `seen` what calibration saw of their rows.

    `sizes` are those of each layer's columns, by its `key`.
    """

    def __init__(
        self,
        editor: Editor,
        constants: Constants,
        layers: Sequence[Term],
        sizes: Mapping[object, Floats],
        seen: Mapping[ir.Value, Observed],
    ) -> None:
        self.editor, self.constants, self.sizes, self.seen = editor, constants, sizes, seen
        self._neighbours: dict[object, list[Term]] = {}
        for term in layers:
            for key in self._keys(term):
                self._neighbours.setdefault(key, []).append(term)
        self._scales: dict[object, Any] = {}
        self._made: dict[object, tuple[ir.Value, Any]] = {}

    def _keys(self, term: Term) -> tuple[object, object]:
        return term.args[0].source, term.attrs["layer"].key(self.constants)

    def _matrix(self, term: Term) -> Any:
        layer = term.attrs["layer"]
        return finite(name_of(layer.nodes[0]), layer.matrix(self.constants))

    def smoothing(self, rows: ir.Value) -> Any:
        """Layers that share their rows or their weights share it, so that each is stored once."""
        if rows in self._scales:
            return self._scales[rows]
        seen: set[object] = {rows}
        pending, family = [*seen], []
        while pending:
            for term in self._neighbours[pending.pop()]:
                family.append(term)
                pending += (new := [key for key in self._keys(term) if key not in seen])
                seen.update(new)
        if len({term.attrs["layer"].shape[1] for term in family}) > 1:
            raise self.constants.view.refuse(f"the layers that read {rows.name} differ in width")
        # In the family's order, as that of a set would change the sums from run to run.
        sources, layers = map(dict.fromkeys, zip(*map(self._keys, family), strict=True))
        found = [self.seen[source] for source in sources if source in self.seen]
        scale = calibrated_scale([self.sizes[layer] for layer in layers], found)
        self._scales |= dict.fromkeys(seen, scale)
        return self._scales[rows]

    def smooth_scale(self, rows: Term) -> ir.Value:
        return self.editor.constant("smooth_scale", self.smoothing(rows.source))

    def table(self, name: str, values: Any, head: Term | None) -> tuple[ir.Value, ...]:
        """Its weight, weight_scale and smooth_scale, which are those of its head if it has one."""
        smooth = (
            smoothing_scale(values.shape[1])
            if head is None
            else self.smoothing(head.args[0].source)
        )
        form = QuantizedLinear(
            finite(name, values), smooth_scale=smooth, rotate=True
        ).int8_weights()
        return tuple(
            self.editor.constant(n, form[n]) for n in ("weight", "weight_scale", "smooth_scale")
        )

    def layer(self, term: Term) -> dict[str, ir.Value]:
        """Its weight, weight_scale and perhaps bias."""
        if (key := self._keys(term)[1]) not in self._made:
            smooth = self.smoothing(term.args[0].source)
            form = QuantizedLinear(
                self._matrix(term), smooth_scale=smooth, rotate=True
            ).int8_weights()
            self._made[key] = self.editor.constant("weight", form["weight"]), form["weight_scale"]
        layer, (weight, scale) = term.attrs["layer"], self._made[key]
        scale = self.editor.constant("weight_scale", scale * np.float32(layer.result_factor))
        inputs = {"weight": weight, "weight_scale": scale}
        if (bias := layer.offsets(self.constants)) is not None and bias.any():
            inputs["bias"] = self.editor.constant("bias", bias)
        return inputs
