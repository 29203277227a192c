"""Finds the nodes of an encoder that can work on packed rows, and which rows the model reads.

A row that is not packed gets a wrong value. Each such value is followed through the nodes that
treat each token alone, to a node that takes some rows by their indices, to one that multiplies the
others by zero, or to one that may read them all.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onepass.onnx._attention.masks import from_inputs
from onepass.onnx._attention.sizes import Sizes, reads_elements
from onepass.onnx._attention.tokens import (
    ROWS,
    Axes,
    can_be_packed,
    is_ours,
    may_keep_tokens,
    result_axes,
)
from onepass.onnx._model.constants import Constants, is_small
from onepass.onnx._model.editor import Editor, named_inputs
from onepass.onnx._model.inferred import is_whole, sliced_axes
from onepass.onnx._model.view import attribute, is_standard, name_of, sizes, subgraphs

_FARTHEST_ENTRY = 100
_ZEROED = ("FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64", "BOOL")
"""The types of the outputs that can be given zeros."""


class Weighting(NamedTuple):
    """A node that takes nothing from a token of `rows` where all its `weights` are zero."""

    node: ir.Node
    rows: ir.Value
    weights: ir.Value
    axes: Axes
    """Those of the tokens in `weights`, counted from its end."""
    is_inverted: bool = False
    """The weights are a condition, and the rows are taken where it is false."""


@dataclass(eq=False)
class Stack:
    index: int
    entry: ir.Value
    """The `[B, S, W]` hidden states that are packed."""
    sizes: Sizes
    axes: dict[ir.Value, Axes] = field(default_factory=dict)
    """The values that follow from the entry one token at a time, or through its attentions."""
    packed: set[ir.Value] = field(default_factory=set)
    """Those of them that `steps` give."""
    partial: set[ir.Value] = field(default_factory=set)
    """Those that follow an attention, and so are right at the packed rows alone."""
    steps: list[ir.Node] = field(default_factory=list)
    attentions: list[ir.Node] = field(default_factory=list)
    flows: list[ir.Node] = field(default_factory=list)
    """The nodes that make partial values of partial ones."""
    picks: list[ir.Node] = field(default_factory=list)
    """The nodes that take some tokens of a partial value by their indices."""
    weightings: dict[ir.Node, Weighting] = field(default_factory=dict)
    readers: dict[ir.Value, str] = field(default_factory=dict)
    """The partial values of which something may read every row, each with that reader."""

    def takes_zeros(self, value: ir.Value) -> bool:
        is_known = value.dtype is not None and value.dtype.name in _ZEROED
        return is_known and bool(self.axes[value]) and value.producer() is not None

    @property
    def outputs(self) -> list[ir.Value]:
        return [value for value in self.axes if value.is_graph_output() and self.takes_zeros(value)]

    def demand(self, *, with_outputs: bool) -> tuple[str, list[Weighting]]:
        """What needs all the rows, if anything does; and else the weightings that need some."""
        readers, needed = dict(self.readers), []
        for value in filter(self.partial.__contains__, self.outputs) if with_outputs else ():
            readers.setdefault(value, f"the output {value.name}")
        for node in reversed(self.flows):
            if reader := next(filter(None, map(readers.get, node.outputs)), ""):
                if node in self.weightings:
                    needed.append(self.weightings[node])
                else:
                    readers.update((v, reader) for v in node.inputs if v in self.partial)
        found = (readers.get(node.outputs[0], "") for node in self.attentions)
        flowing = {*self.flows}
        needed += [each for node, each in self.weightings.items() if node not in flowing]
        return next(filter(None, found), ""), needed


def _entries(attention: ir.Node, constants: Constants, places: dict[ir.Node, int]) -> set[ir.Value]:
    """The values from each of which alone its q, k and v may follow one token at a time."""
    frontier = {value for name, value in named_inputs(attention).items() if name in ("q", "k", "v")}
    found, leading = set(), (sizes(attention.outputs[0]) or ())[:2]
    for _ in range(_FARTHEST_ENTRY):
        value = max(frontier, key=lambda each: places.get(each.producer(), -1))  # type: ignore[arg-type]
        if len(frontier) == 1 and (sizes(value) or ())[:-1] == leading:
            found.add(value)
        node = value.producer()
        if node is None or not (is_ours(node, "Rotary") or may_keep_tokens(node, constants)):
            break
        inputs = node.inputs[: 1 if node.op_type in ("Rotary", "CastLike") else None]
        frontier = frontier - {*node.outputs} | {
            each
            for each in inputs
            if each and not constants.is_weight(each)
            if not (is_small(each) and (each.dtype == ir.DataType.INT64 or constants.has(each)))
        }
        if not frontier:
            break
    return found if len(leading) == 2 and leading[1] != 1 and 0 not in leading else set()


def _is_pick(node: ir.Node, axes: Axes, constants: Constants) -> bool:
    rank = len(sizes(node.inputs[0]) or ())
    axis: int = attribute(node, "axis", 0) % rank
    if is_standard(node, "Gather"):
        return axis == axes[1]
    if is_standard(node, "GatherElements"):
        return axis == 1 and axes == ROWS
    if is_standard(node, "GatherND"):
        depth = (sizes(node.inputs[1]) or [None])[-1]
        return axes == ROWS and depth == 2 - int(attribute(node, "batch_dims", 0))
    if is_standard(node, "Slice"):
        parts = sliced_axes(node, constants) or {}
        return axes[0] != axes[1] and axes[1] in parts and not is_whole(parts[axes[1]])
    return False


def _weighting(node: ir.Node, rows: ir.Value, axes: Axes) -> Weighting | None:
    rank, place = len(sizes(rows) or ()), node.inputs.index(rows)
    weights, last = node.inputs[0], tuple(axis - rank for axis in axes)
    if is_standard(node, "Mul"):
        weights = node.inputs[1 - place]
    elif is_standard(node, "MatMul") and (place, axes, rank) == (1, ROWS, 3):
        last = (-3, -1)
    elif not is_standard(node, "Where"):
        return None
    shape = sizes(weights) or ()
    if (
        weights in (None, rows)
        or axes[0] == axes[1]
        or len(shape) < -last[1]
        or shape[last[1]] == 1
    ):
        return None
    assert weights is not None
    return Weighting(node, rows, weights, last, node.op_type == "Where" and place == 2)


class _Search:
    """One pass over the nodes, in order."""

    def __init__(self, editor: Editor, constants: Constants, is_exact: bool) -> None:
        self._is_exact = is_exact
        self.editor, self.constants, self.graph = editor, constants, editor.view.graph
        self.stacks: list[Stack] = []
        self._inputs = from_inputs(self.graph)
        self._owners: dict[ir.Value | None, Stack] = {}
        self._follows: dict[ir.Value | None, int] = {}
        """The latest stack on whose attentions a value depends."""
        places = {node: place for place, node in enumerate(self.graph)}
        masked = filter(self._has_padding, self.graph)
        self._entries = {value for node in masked for value in _entries(node, constants, places)}
        for value in self.graph.inputs:
            self._enter(value)
        for node in self.graph:
            self._visit(node)
            for value in node.outputs:
                self._enter(value)

    def _has_padding(self, node: ir.Node) -> bool:
        mask = named_inputs(node).get("mask") if is_ours(node, "Attention") else None
        if mask not in self._inputs or mask is None:
            return False
        # A query from which these two hide all keys needs keys that neither shows alone.
        return mask.dtype == ir.DataType.BOOL or not attribute(node, "causal")

    def _enter(self, value: ir.Value) -> None:
        stack = self._owners.get(value)
        is_output = value.is_graph_output()
        if stack and value in stack.partial and is_output and not stack.takes_zeros(value):
            stack.readers[value] = f"the output {value.name}"
        if value in self._entries and not (stack and value in stack.packed):
            if stack and value in stack.partial:
                stack.readers[value] = "a later attention"
                del stack.axes[value]
            stack = Stack(
                len(self.stacks), value, Sizes(self.editor, value), {value: ROWS}, {value}
            )
            self.stacks.append(stack)
            self._owners[value] = stack

    def _is_free(self, value: ir.Value | None, stack: Stack) -> bool:
        """Whether it can be computed before the stack's rows are chosen."""
        return self._follows.get(value, -1) < stack.index

    def _visit(self, node: ir.Node) -> None:
        inner = (v for graph in subgraphs(node) for n in graph.all_nodes() for v in n.inputs)
        read = [
            value
            for value in (*node.inputs, *inner)
            if value is not None
            if reads_elements(node, value)
            or not ((stack := self._owners.get(value)) and stack.sizes.can_tell(value))
        ]
        latest = max((self._follows.get(value, -1) for value in read), default=-1)
        self._follows.update(dict.fromkeys(node.outputs, latest))
        owned = {value: self._owners[value] for value in read if value in self._owners}
        stacks = {stack for value, stack in owned.items() if value in stack.partial}
        if len(stacks := stacks or {*owned.values()}) == 1 and node.inputs:
            (stack,) = stacks
            known = {value: stack.axes[value] for value in owned if owned[value] is stack}
            if not any(True for _ in subgraphs(node)) and self._take(node, stack, known):
                return
        for value, stack in owned.items():
            if value in stack.partial:
                stack.readers.setdefault(value, f"the {node.op_type} {name_of(node)}")

    def _take(self, node: ir.Node, stack: Stack, known: dict[ir.Value, Axes]) -> bool:
        """Returns whether it is known which rows the node needs."""
        partial = [value for value in known if value in stack.partial]
        is_packed = stack.packed.issuperset(known)
        are_free = all(self._is_free(value, stack) for value in node.inputs if value not in known)
        axes: Axes | None
        if self._is_exact and node.op_type.startswith("DynamicQuantize"):
            return False
        if is_ours(node, "Attention"):
            rows = {value for name, value in named_inputs(node).items() if name in ("q", "k", "v")}
            fits = all(known.get(value) == ROWS for value in rows) and len(known) == len(rows)
            if not (fits and is_packed and are_free and self._has_padding(node)):
                return False
            axes = ROWS
            stack.attentions.append(node)
            latest = max(self._follows[node.outputs[0]], stack.index)
            self._follows[node.outputs[0]] = latest
        elif (axes := result_axes(node, known, self.constants, stack.sizes.symbols)) is not None:
            if is_ours(node, "Rotary"):
                is_packed &= are_free and axes == ROWS and len(sizes(node.outputs[0]) or ()) == 3
            else:
                is_packed &= can_be_packed(node, known, axes, self.constants)
            # One scale for all the tokens only gets finer without the padding.
            if not is_packed and (() in known.values() or node.op_type == "DynamicQuantizeLinear"):
                return False
        if len(partial) == 1 and (own := known[partial[0]]) and not (axes and is_packed):
            are_free = all(self._is_free(v, stack) for v in node.inputs if v is not partial[0])
            if are_free and node.inputs.count(partial[0]) == 1:
                if (
                    axes is None
                    and node.inputs[0] in partial
                    and _is_pick(node, own, self.constants)
                ):
                    stack.picks.append(node)
                    return True
                if weighting := _weighting(node, partial[0], own):
                    stack.weightings[node] = weighting
        if axes is None or not (is_packed or partial):
            return node in stack.weightings
        for value in node.outputs:
            self._owners[value] = stack
            is_scale = node.op_type == "DynamicQuantizeLinear" and value is not node.outputs[0]
            stack.axes[value] = () if is_scale else axes
        if is_packed:
            stack.steps.append(node)
            stack.packed.update(node.outputs)
        if partial or node.op_type == "Attention":
            stack.flows.append(node)
            stack.partial.update(node.outputs)
        return True


def stacks_in(editor: Editor, constants: Constants, *, is_exact: bool) -> list[Stack]:
    return [stack for stack in _Search(editor, constants, is_exact).stacks if stack.attentions]
