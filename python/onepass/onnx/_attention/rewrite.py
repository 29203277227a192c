"""Writes the attention nodes, and the packing around an encoder's."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._report import Entry, Report
from onepass.onnx._attention.probe import Prober
from onepass.onnx._attention.regions import Obstacle, Region, region_at, sources_of
from onepass.onnx._attention.stacks import Stack, stack_from
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.editor import MASK, Editor
from onepass.onnx._model.view import is_standard, name_of

_PACKED = "on the real tokens alone"


def _attend(editor: Editor, region: Region, options: Any, rows: Any, **more: Any) -> ir.Value:
    inputs = dict(zip("qkv", rows, strict=True)) | {"bias": region.bias} | more
    return editor.custom("Attention", inputs, {"y": region.inputs[0].dtype}, **options)["y"]


class _Packing:
    """Packed values are `[1, T, W]`, so that the nodes on them keep their axes."""

    def __init__(self, editor: Editor, entry: ir.Value, mask: ir.Value) -> None:
        self.editor, node, int64 = editor, editor.standard, int(ir.DataType.INT64)
        leading = node("Slice", node("Shape", entry), self.integers(0), self.integers(2))
        is_real = node("Expand", node("Cast", mask, hint=MASK, to=int(ir.DataType.BOOL)), leading)
        ones = node("Cast", is_real, to=int64)
        flat = node("Reshape", ones, self.integers(-1))
        self.rows = node("Gather", node("Flatten", entry, axis=2), node("NonZero", flat))
        self.lengths = editor.along("ReduceSum", ones, 1, keepdims=0)
        self.positions = node("Gather", node("NonZero", ones), self.integers(1, rank=0))
        # Each real token's row, counted from 1, and 0 for padding.
        counts = node("Mul", node("CumSum", flat, self.integers(0, rank=0)), flat)
        self._sources = node("Reshape", counts, leading)

    def integers(self, *values: int, rank: int = 1) -> ir.Value:
        return self.editor.constant("index", np.array(values if rank else values[0], np.int64))

    def padded(self, packed: ir.Value) -> ir.Value:
        rows = self.editor.along("Squeeze", packed, 0)
        after_zeros = self.editor.standard("Pad", rows, self.integers(1, 0, 0, 0))
        return self.editor.standard("Gather", after_zeros, self._sources)


def _write_stack(editor: Editor, stack: Stack, mask: Any, options: dict[ir.Node, Any]) -> None:
    editor.begin(next(step for step in stack.steps if isinstance(step, Region)).core)
    packing = _Packing(editor, stack.entry, mask)
    packed = {stack.entry: packing.rows}
    for step in stack.steps:
        if not isinstance(step, Region):
            copy = editor.copy(step, [value and packed.get(value, value) for value in step.inputs])
            packed.update(zip(step.outputs, copy.outputs, strict=True))
            continue
        editor.begin(step.core)
        rows = [editor.along("Squeeze", packed[value], 0) for value in step.inputs]
        more = {"lengths": packing.lengths, "positions": step.bias and packing.positions}
        y = _attend(editor, step, options[step.core], rows, **more)
        packed[step.result] = editor.along("Unsqueeze", y, 0)
    for value in stack.exits:
        editor.replace(value, packing.padded(packed[value]))


def rewrite(
    editor: Editor, constants: Constants, report: Report, *, masked: bool, plain: bool
) -> None:
    """`masked` and `plain` say whether to take the attentions with a mask, and those without."""
    graph = editor.view.graph
    cores = [node for node in graph if is_standard(node, "Softmax", "Attention")]
    if not cores:
        return
    sources, prober = sources_of(graph), Prober(constants)
    places = {node: place for place, node in enumerate(graph)}
    regions: list[Region] = []
    options: dict[ir.Node, Any] = {}
    for core in cores:
        try:
            region = region_at(core, constants, sources)
            if region and (masked if region.mask else plain):
                options[core] = prober.options(region)
                regions.append(region)
        except Obstacle as reason:
            report.skipped.append(Entry(name_of(core), "Attention", str(reason)))
    by_input = {value: region for region in regions if region.mask for value in region.inputs}
    done: set[ir.Node] = set()
    for region in regions:
        if region.mask is None:
            editor.begin(region.core)
            editor.replace(
                region.result, _attend(editor, region, options[region.core], region.inputs)
            )
        elif region.core not in done:
            try:
                stack = stack_from(region, by_input, constants, places)
            except Obstacle as reason:
                report.skipped.append(Entry(name_of(region.core), "Attention", str(reason)))
                continue
            _write_stack(editor, stack, region.mask, options)
            for step in stack.steps:
                if isinstance(step, Region):
                    done.add(step.core)
                else:
                    del places[step]
        report.fused.append(Entry(name_of(region.core), "Attention", _PACKED * bool(region.mask)))
