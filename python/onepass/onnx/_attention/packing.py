"""Runs an encoder on the rows that are needed: its real tokens, and those that the model reads."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onepass._patterns.terms import LONGEST_CHAIN, Size
from onepass._report import Report
from onepass.onnx._attention.stacks import Stack, Weighting, stacks_in
from onepass.onnx._attention.tokens import FLAT, REDUCTIONS, RESHAPES, ROWS, Axes, broadcasts
from onepass.onnx._model import zeros
from onepass.onnx._model.constants import Constants, is_small
from onepass.onnx._model.editor import Editor, named_inputs
from onepass.onnx._model.inferred import sliced_axes
from onepass.onnx._model.view import DOMAIN, attribute, input_of, is_standard, name_of, sizes

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


class _Rows:
    """Says which rows of a stack are needed, as bools of shape `[B, S]`."""

    def __init__(self, editor: Editor, constants: Constants, stack: Stack) -> None:
        self.editor, self.constants, self.stack = editor, constants, stack
        self.node, self.integers = editor.standard, editor.integers
        self.leading = stack.sizes.axes(0, 1)
        self._masks = [*dict.fromkeys(named_inputs(node)["mask"] for node in stack.attentions)]
        self.real = self._union([self._seen(mask) for mask in self._masks])

    def _seen(self, mask: ir.Value, wanted: ir.Value | None = None) -> ir.Value:
        inputs = {"mask": mask, "wanted": wanted}
        return self.editor.custom("RealTokens", inputs, {"y": _BOOL})["y"]

    def _union(self, parts: Sequence[ir.Value]) -> ir.Value:
        union = functools.reduce(functools.partial(self.node, "Or"), parts)
        return self.node("Expand", union, self.leading)

    def needed(self, weightings: Sequence[Weighting]) -> ir.Value:
        rows = self.real
        for wanted in (*map(self._picked, self.stack.picks), *map(self._weighted, weightings)):
            rows = self.node("Or", rows, wanted)
        # A query whose keys all have the same low score takes the mean of them all.
        for mask in self._masks if rows is not self.real or len(self._masks) > 1 else ():
            rows = rows if mask.dtype == _BOOL else self._seen(mask, rows)
        return rows

    def _picked(self, pick: ir.Node) -> ir.Value:
        """The node takes the same from an array of the rows' numbers."""
        node, integers, x = self.node, self.integers, pick.inputs[0]
        assert x is not None
        axes, indices = self.stack.axes[x], pick.inputs[1]
        count = node("ReduceProd", self.leading, keepdims=0)
        numbers = node("Range", integers(0, rank=0), count, integers(1, rank=0))
        grid = node("Reshape", numbers, self.leading)
        if axes[0] == axes[1]:
            taken = node("Gather", numbers, indices)
        elif pick.op_type == "Slice":
            place = integers(list(sliced_axes(pick, self.constants) or ()).index(axes[1]))
            starts, ends, steps = (
                node("Cast", node("Gather", value, place), to=_INT64)
                if (value := input_of(pick, index))
                else integers(1)
                for index in (1, 2, 4)
            )
            taken = node("Slice", grid, starts, ends, integers(1), steps)
        elif pick.op_type == "GatherND":
            depth = attribute(pick, "batch_dims")
            taken = node("GatherND", grid, indices, **({"batch_dims": depth} if depth else {}))
        else:
            is_each = pick.op_type == "GatherElements"
            taken = node(
                pick.op_type, grid, node("Flatten", indices) if is_each else indices, axis=1
            )
        taken = node("Reshape", taken, integers(-1))
        falses, trues = node("Less", numbers, integers(0)), node("Greater", taken, integers(-1))
        marked = node("ScatterElements", falses, taken, trues)
        return node("Reshape", marked, self.leading)

    def _weighted(self, weighting: Weighting) -> ir.Value:
        weights, (batch, length) = weighting.weights, weighting.axes
        for _ in range(LONGEST_CHAIN):  # Neither of these makes anything else of a zero.
            source = weights.producer()
            if (
                is_standard(source, "Expand", "Cast")
                and sizes(inner := source.inputs[0]) is not None
            ):
                is_exact = source.op_type == "Expand" or not weighting.is_inverted
                if inner and is_exact and inner.dtype not in (None, ir.DataType.STRING):
                    weights = inner
        shape = sizes(weights) or ()
        rank = max(len(shape), -batch, -length)
        used = weights if weights.dtype == _BOOL else self.node("Cast", weights, to=_BOOL)
        if weighting.is_inverted:
            used = self.node("Not", used)
        if rank > len(shape):
            used = self.editor.along("Unsqueeze", used, *range(rank - len(shape)))
        others = [axis for axis in range(-rank, 0) if axis not in (batch, length)]
        if any(axis >= -len(shape) and shape[axis] != 1 for axis in others):
            counts = self.node("Cast", used, to=_INT64)
            counts = self.editor.along("ReduceSum", counts, *others, keepdims=0)
            used = self.node("Cast", counts, to=_BOOL)
        elif others:
            used = self.editor.along("Squeeze", used, *others)
        return self.node("Transpose", used) if batch > length else used

    def only(self, rows: ir.Value, value: ir.Value, axes: Axes) -> ir.Value:
        """The value at those rows, and zeros at the others."""
        if axes[0] == axes[1]:
            rows = self.node("Reshape", rows, self.integers(-1))
        elif axes[0] > axes[1]:
            rows = self.node("Transpose", rows)
        if others := [axis for axis in range(len(sizes(value) or ())) if axis not in axes]:
            rows = self.editor.along("Unsqueeze", rows, *others)
        if value.dtype == _BOOL:
            return self.node("And", rows, value)
        assert value.dtype is not None
        return self.node(
            "Where", rows, value, self.editor.constant("zero", np.zeros((), value.dtype.numpy()))
        )


class _Packing:
    """A packed value is `[T, ...]`, with one axis for the batch and the length."""

    def __init__(self, rows: _Rows, needed: ir.Value) -> None:
        self.editor, self.constants, self.stack = rows.editor, rows.constants, rows.stack
        node, integers = self.node, self.integers = rows.node, rows.integers
        self.needed, ones = needed, node("Cast", needed, to=_INT64)
        flat = node("Reshape", ones, integers(-1))
        taken = self.editor.along("Squeeze", node("NonZero", flat), 0)
        entry = self.stack.entry
        self.values = {entry: node("Gather", node("Flatten", entry, axis=2), taken)}
        self._places = {
            "lengths": self.editor.along("ReduceSum", ones, 1, keepdims=0),
            "positions": node("Mod", taken, self.stack.sizes.axes(1)),
        }
        counts = node("CumSum", flat, integers(0, rank=0))
        self._counts = node("Reshape", counts, rows.leading)
        self._sources = {needed: node("Mul", self._counts, ones)}
        """Each row's place among the packed ones, counted from 1, and 0 for the others."""

    def _operand(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or value in self.values:
            return value and self.values[value]
        is_computed = is_small(value) and not self.constants.is_weight(value)
        if is_computed and value not in self.constants.assumed and self.constants.has(value):
            return self.editor.constant("constant", self.constants.get(value))
        return value

    def _copy(self, step: ir.Node) -> ir.Node:
        """Its axes are counted from the end, and what it broadcasts with loses the batch's."""
        x = next(value for value in step.inputs if value in self.values)
        rank, inputs = len(sizes(x) or ()), [*map(self._operand, step.inputs)]
        attributes: dict[str, int | list[int]] = {}
        if is_standard(step, "Slice"):
            parts = sliced_axes(step, self.constants) or {}
            kind = (step.inputs[1] and step.inputs[1].dtype) or _INT64
            axes = [axis - rank for axis in parts]
            inputs[3] = self.editor.constant("index", np.array(axes, kind.numpy()))
        elif is_standard(step, *REDUCTIONS):
            axes = [axis % rank - rank for axis in self.constants.axes(step) or ()]
            if "axes" in step.attributes:
                attributes["axes"] = axes
            else:
                inputs[1] = self.integers(*axes)
        elif "axis" in step.attributes:
            attributes["axis"] = attribute(step, "axis") % rank - rank
        result = step.outputs[0]
        has_batch = self.stack.axes[result] == ROWS and step.op_type != "CastLike"
        if has_batch and broadcasts(step, self.constants):
            for place, (old, new) in enumerate(zip(step.inputs, inputs, strict=False)):
                if (
                    new
                    and old not in self.values
                    and len(sizes(old) or ()) == len(sizes(result) or ())
                ):
                    inputs[place] = self.editor.along("Squeeze", new, 0)
        return self.editor.copy(step, inputs, **attributes)

    def write(self, step: ir.Node) -> None:
        result = step.outputs[0]
        self.editor.begin(step)
        if step.domain == DOMAIN and step.op_type in ("Attention", "Rotary"):
            inputs = {name: self._operand(value) for name, value in named_inputs(step).items()}
            options = {
                name: given.value
                for name, given in step.attributes.items()
                if name not in ("inputs", "outputs")
            }
            self.values[result] = self.editor.custom(
                step.op_type, inputs | self._places, {"y": result.dtype}, **options
            )["y"]
        elif is_standard(step, *RESHAPES, "Expand"):
            x = step.inputs[0]
            assert x is not None
            kind, first = ("Expand", 1) if step.op_type == "Expand" else ("Reshape", -1)
            shape = self.integers(first, *(size for size in self._row(result) if type(size) is int))
            is_same = self._row(x) == self._row(result)
            self.values[result] = (
                self.values[x] if is_same else self.node(kind, self.values[x], shape)
            )
        else:
            self.values.update(zip(step.outputs, self._copy(step).outputs, strict=True))

    def _row(self, value: ir.Value) -> tuple[Size, ...]:
        """The shape of one token's part of it."""
        return (sizes(value) or ())[self.stack.axes[value][1] + 1 :]

    def padded(self, value: ir.Value, rows: ir.Value) -> ir.Value:
        """With zeros but at `rows`, which must be among the packed ones."""
        node, shape = self.node, self._row(value)
        if rows not in self._sources:
            self._sources[rows] = node("Mul", self._counts, node("Cast", rows, to=_INT64))
        sources = self._sources[rows]
        if self.stack.axes[value] == FLAT:
            sources = node("Reshape", sources, self.integers(-1))
        assert value.dtype is not None
        if len(known := [size for size in shape if isinstance(size, int)]) == len(shape):
            row = self.editor.constant("zeros", np.zeros((1, *known), value.dtype.numpy()))
            table = node("Concat", row, self.values[value], axis=0)
        else:
            table = node("Pad", self.values[value], self.integers(1, *[0] * (2 * len(shape) + 1)))
        return node("Gather", table, sources)


def _pack(rows: _Rows, weightings: Sequence[Weighting]) -> _Packing:
    editor, stack = rows.editor, rows.stack
    packing, steps = _Packing(rows, rows.needed(weightings)), {*stack.steps}
    for step in stack.steps:
        packing.write(step)
    for value, axes in stack.axes.items():
        if value is not stack.entry:
            stack.sizes.release(value)
        is_exit = value in stack.packed and value in stack.partial and axes
        if is_exit and not steps.issuperset(value.consumers()):
            editor.replace(value, packing.padded(value, packing.needed))
    for node, value, *_ in weightings:
        # What became of a row of zeros may not be finite, and then no weight would remove it.
        if value not in stack.packed and node.op_type != "Where":
            finite = rows.only(packing.needed, value, stack.axes[value])
            copy = editor.copy(node, [finite if each is value else each for each in node.inputs])
            editor.replace(node.outputs[0], copy.outputs[0])
    return packing


def skip_padding(
    editor: Editor, constants: Constants, report: Report, *, gives_zeros: bool, is_exact: bool
) -> set[str]:
    """Returns the names of the attentions that are now on packed rows.

    With `gives_zeros` the model's outputs need not be right at padded positions. Unless
    `is_exact`, a quantizer that has one scale for all the tokens may see only the packed ones.
    """
    names, notes = set[str](), {}
    for stack in stacks_in(editor, constants, is_exact=is_exact):
        reader, weightings = stack.demand(with_outputs=False)
        if reader:
            notes[0] = f"The padding is computed whatever skip_padding is, as {reader} may read it."
        elif not gives_zeros:
            reader, weightings = stack.demand(with_outputs=True)
            if reader:
                notes[1] = (
                    f"The padding is computed, as it is part of {reader}. If you do not read it,"
                    " skip_padding=True (--skip-padding) saves that work and gives zeros there."
                )
        editor.begin(stack.attentions[0])
        rows = _Rows(editor, constants, stack)
        packing = None if reader else _pack(rows, weightings)
        names.update(map(name_of, stack.attentions) if packing else ())
        for value in stack.outputs if gives_zeros else ():
            if packing and value in stack.packed:
                editor.replace_output(value, packing.padded(value, rows.real))
            else:
                editor.replace_output(value, rows.only(rows.real, value, stack.axes[value]))
            zeros.promise(editor.view.stored.proto, value.name or "", rows.real, stack.axes[value])
    report.notes += notes.values()
    return names
