"""Runs an encoder on the rows that are needed: its real tokens, and those that the model reads."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onepass._patterns.terms import LONGEST_CHAIN
from onepass._report import Report
from onepass.onnx._attention.stacks import Stack, Weighting, stacks_in
from onepass.onnx._attention.tokens import FLAT, RESHAPES, Axes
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
    """Packed values are `[1, T, ...]`, so that the nodes on them keep their axes."""

    def __init__(self, rows: _Rows, needed: ir.Value) -> None:
        self.rows, self.editor, self.stack, self.needed = rows, rows.editor, rows.stack, needed
        node, integers = self.node, self.integers = rows.node, rows.integers
        ones = node("Cast", needed, to=_INT64)
        self._flat = node("Reshape", ones, integers(-1))
        entry = node("Flatten", self.stack.entry, axis=2)
        self.values = {self.stack.entry: node("Gather", entry, node("NonZero", self._flat))}
        self._places = {
            "lengths": self.editor.along("ReduceSum", ones, 1, keepdims=0),
            "positions": node("Gather", node("NonZero", ones), integers(1, rank=0)),
        }
        self._counts = node(
            "Reshape", node("CumSum", self._flat, integers(0, rank=0)), rows.leading
        )
        self._sources = {needed: node("Mul", self._counts, ones)}
        """Each row's place among the packed ones, counted from 1, and 0 for the others."""
        self._matrices: dict[ir.Value, ir.Value] = {}

    def _matrix(self, value: ir.Value) -> ir.Value:
        """As `[T, ...]`."""
        if value not in self._matrices:
            packed, is_flat = self.values[value], self.stack.axes[value] == FLAT
            self._matrices[value] = packed if is_flat else self.editor.along("Squeeze", packed, 0)
        return self._matrices[value]

    def _operand(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or value in self.values:
            return value and self.values[value]
        constants = self.rows.constants
        is_computed = is_small(value) and not constants.is_weight(value)
        if is_computed and value not in constants.assumed and constants.has(value):
            return self.editor.constant("constant", constants.get(value))
        return value

    def write(self, step: ir.Node) -> None:
        editor, result = self.editor, step.outputs[0]
        editor.begin(step)
        if step.domain == DOMAIN and step.op_type in ("Attention", "Rotary"):
            inputs = {
                name: self._matrix(value) if name in ("q", "k", "v", "x") else value
                for name, value in named_inputs(step).items()
            }
            options = {
                name: given.value
                for name, given in step.attributes.items()
                if name not in ("inputs", "outputs")
            }
            y = editor.custom(step.op_type, inputs | self._places, {"y": result.dtype}, **options)
            self._matrices[result] = y["y"]
            self.values[result] = editor.along("Unsqueeze", y["y"], 0)
        elif is_standard(step, *RESHAPES, "Expand"):
            last, is_expand = self.stack.axes[result][1], step.op_type == "Expand"
            rest = [size for size in (sizes(result) or ())[last + 1 :] if isinstance(size, int)]
            shape = self.integers(*[1] * last, 1 if is_expand else -1, *rest)
            kind = "Expand" if is_expand else "Reshape"
            self.values[result] = self.node(kind, self._operand(step.inputs[0]), shape)
        else:
            copy = editor.copy(step, map(self._operand, step.inputs))
            self.values.update(zip(step.outputs, copy.outputs, strict=True))

    def padded(self, value: ir.Value, rows: ir.Value) -> ir.Value:
        """With zeros but at `rows`, which must be among the packed ones."""
        node = self.node
        if rows not in self._sources:
            self._sources[rows] = node("Mul", self._counts, node("Cast", rows, to=_INT64))
        sources, rank = self._sources[rows], len(sizes(value) or ()) - self.stack.axes[value][1]
        if self.stack.axes[value] == FLAT:
            sources = node("Reshape", sources, self.integers(-1))
        shape = (sizes(value) or ())[self.stack.axes[value][1] + 1 :]
        assert value.dtype is not None
        if all(isinstance(size, int) for size in shape):
            row = self.editor.constant("zeros", np.zeros((1, *shape), value.dtype.numpy()))
            table = node("Concat", row, self._matrix(value), axis=0)
        else:
            table = node("Pad", self._matrix(value), self.integers(1, *[0] * (2 * rank - 1)))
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
    editor: Editor, constants: Constants, report: Report, *, gives_zeros: bool
) -> set[str]:
    """Returns the names of the attentions that are now on packed rows.

    With `gives_zeros` the model's outputs need not be right at padded positions.
    """
    names, notes = set[str](), {}
    for stack in stacks_in(editor, constants):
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
