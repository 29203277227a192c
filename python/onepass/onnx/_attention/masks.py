"""The inputs `mask` and `bias` of our Attention node. The model's own nodes compute them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onepass._patterns.terms import LONGEST_CHAIN
from onepass.onnx._model.constants import Constants, is_small, signature
from onepass.onnx._model.editor import Editor
from onepass.onnx._model.view import has_type, is_standard, sizes, subgraphs

LOWEST = float(np.finfo(np.float32).min)
_LARGEST_BIAS = 1000
_MOVES = (
    "Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Part(NamedTuple):
    """Floats that are added to the scores; or, with a `fill`, bools that choose keys."""

    value: ir.Value
    fill: float | None = None
    """What a hidden key's score becomes."""
    hides: bool = False
    """The bools are true where a key is hidden."""


def from_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on the elements of the model's inputs, and not just on their sizes."""
    found = set(graph.inputs)
    for node in graph:
        is_read = not has_type(node, "Shape", "Size") and not found.isdisjoint(node.inputs)
        if is_read or any(True for _ in subgraphs(node)):
            found.update(node.outputs)
    return found


class Masks:
    """Exporters repeat a mask's nodes in each layer. All the layers get the first one's."""

    def __init__(self, editor: Editor, constants: Constants) -> None:
        self.editor, self.constants = editor, constants
        self._equals: dict[ir.Value | None, ir.Value | None] = {None: None}
        self._firsts: dict[object, Sequence[ir.Value]] = {}
        self._made: dict[tuple[Part, ...], ir.Value] = {}
        self._bounded: dict[ir.Value, bool] = {}

    def first_equal(self, value: ir.Value) -> ir.Value:
        """The first value that was seen to be computed in the same way."""
        pending = [value]
        while pending:
            if (top := pending[-1]) in self._equals:
                pending.pop()
                continue
            node = top.producer()
            if is_small(top) and (array := self.constants.with_tokens(top)) is not None:
                key = array.dtype, array.shape, array.tobytes()
                self._equals[top] = self._firsts.setdefault(key, [top])[0]
            elif (
                node is None
                or node.domain
                or node not in self.constants.view.protos
                or not node.inputs
                or node.op_type.startswith(_RANDOM)
                or any(True for _ in subgraphs(node))
            ):
                self._equals[top] = top
            elif missing := [each for each in node.inputs if each and each not in self._equals]:
                pending += missing
            else:
                how = signature(self.constants.view, node), *map(self._equals.get, node.inputs)
                firsts = self._firsts.setdefault(how, node.outputs)
                self._equals.update(zip(node.outputs, firsts, strict=True))
        return self._equals[value] or value

    def _is_bias(self, part: Part) -> bool:
        """Whether it only holds stored numbers, none of which could hide a key."""
        value: ir.Value | None = part.value
        for _ in range(LONGEST_CHAIN if part.fill is None else 0):
            node = value.producer() if value else None
            if is_standard(node, *_MOVES):
                value = node.inputs[0]
            elif origin := self.constants.origin(value):
                if origin not in self._bounded:
                    array = self.constants.get(origin)
                    self._bounded[origin] = array is not None and bool(
                        (np.abs(array.astype(np.float32)) < _LARGEST_BIAS).all()
                    )
                return self._bounded[origin]
        return False

    def _simplest(self, part: Part) -> Part:
        """Before what only broadcasts it, or turns its bools into 0 and -Inf."""
        for _ in range(LONGEST_CHAIN):
            node = part.value.producer()
            if is_standard(node, "Expand") and (inner := node.inputs[0]):
                if sizes(inner) is not None:
                    part = part._replace(value=inner)
            elif is_standard(node, "Where") and part.fill is None and (inner := node.inputs[0]):
                numbers = [self.constants.number(value) for value in node.inputs[1:]]
                if {*numbers} == {0, -math.inf} and sizes(inner) is not None:
                    part = Part(inner, -math.inf, hides=numbers[0] != 0)
        return part._replace(value=self.first_equal(part.value))

    def of_rank_four(self, value: ir.Value, rank: int) -> ir.Value:
        return self.editor.along("Unsqueeze", value, *range(4 - rank)) if rank < 4 else value

    def _combined(self, parts: tuple[Part, ...]) -> ir.Value:
        if parts in self._made:
            return self._made[parts]
        editor, total = self.editor, None
        are_bools = all(part.fill == -math.inf for part in parts)
        for value, fill, hides in parts:
            if are_bools:
                seen = editor.standard("Not", value) if hides else value
                total = editor.standard("And", total, seen) if total else seen
            elif fill is None:
                added = editor.cast(value, ir.DataType.FLOAT) if len(parts) > 1 else value
                total = editor.standard("Add", total, added) if total else added
            else:
                kept = total or editor.constant("zero", np.float32(0))
                choices = kept, editor.constant("fill", np.float32(fill))
                total = editor.standard("Where", value, *(choices[::-1] if hides else choices))
        assert total is not None
        rank = max(len(sizes(part.value) or ()) for part in parts)
        self._made[parts] = self.of_rank_four(total, rank)
        return self._made[parts]

    def inputs(self, given: Sequence[Part]) -> dict[str, ir.Value]:
        """The parts apply in order. Each has a known rank, and broadcasts to the scores."""
        parts = [*map(self._simplest, given)]
        bias = next(filter(self._is_bias, parts), None)
        if bias:
            parts.remove(bias)
        named = {"bias": (bias,) if bias else (), "mask": tuple(parts)}
        return {name: self._combined(each) for name, each in named.items() if each}
