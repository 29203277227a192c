"""Finds a block's structure by running its own `forward` on symbols.

Children are followed as far as they are made of linear layers, norms, activations and sums. Any
other child, such as attention, stays one call, with whatever arguments the block gives it.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from onepass.torch._fuse.recipes import activation_of
from onepass.torch._int8.layers import Linear
from onepass.torch._int8.symbols import Graph, Node
from onepass.torch._modules.mixin import UnfitError, is_watched
from onepass.torch._modules.norm_mixins import is_row_norm
from onepass.torch._modules.shadows import Shadows, Unfollowable, contents, is_self_contained
from onepass.torch._transformer.layer import is_marked


class Trace(NamedTuple):
    nodes: list[Node]
    """They start with one input for each argument."""
    results: list[Any]
    structure: pytree.TreeSpec
    called: set[nn.Module]
    """The children that stay calls, and all below them. The trace has read none of their state."""


class _Tracer:
    def __init__(
        self, graph: Graph, activations: dict[Any, Any], called: set[nn.Module], *, as_in_eval: bool
    ) -> None:
        self.graph, self.activations, self.called = graph, activations, called
        self.shadows = Shadows(self.call, as_in_eval=as_in_eval, hidden=called)

    def follow(self, copy: Any, args: Any, kwargs: Any) -> Any:
        if not is_self_contained(type(copy).forward):
            raise Unfollowable
        before = contents(copy)
        try:
            result = copy.forward(*args, **kwargs)
        except MemoryError:
            raise
        except Exception as error:
            # The stock code then runs, and raises it again if it was not about a symbol.
            raise Unfollowable from error
        if contents(copy) != before:
            raise Unfollowable
        return result

    def activation(self, module: Any, copy: Any) -> Any:
        if module not in self.activations:
            self.activations[module] = None
            is_leaf = not (module._modules or module._parameters or module._buffers)
            if is_leaf and not copy.training and is_self_contained(type(module).forward):
                try:
                    self.activations[module] = activation_of(module)
                except UnfitError:
                    return None
        return self.activations[module]

    def call(self, module: Any, copy: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph = self.graph
        is_plain = not is_watched(module) and module._compiled_call_impl is None
        is_plain = is_plain and module not in self.called and not is_marked(module)
        if is_plain and len(args) == 1 and not kwargs:
            if isinstance(module, Linear) and module._is_intact():
                return graph.record("linear", module, args)
            if is_row_norm(module):
                return graph.record("norm", module, args)
            if name := self.activation(module, copy):
                return graph.record("activation", module, args, activation=name)
        if is_plain:
            count = len(graph.nodes)
            try:
                return self.follow(copy, args, kwargs)
            except Unfollowable:
                del graph.nodes[count:]
        return graph.record("call", module, args, kwargs, is_tensor=False)

    def run(self, block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        graph, inputs = self.graph, []
        copy = self.shadows.of(block)
        for value in (*args, *kwargs.values()):
            dtype = value.dtype if isinstance(value, Tensor) else None
            symbol = graph.symbol(Node("input", None, is_tensor=dtype is not None, dtype=dtype))
            inputs.append(value if value is None or isinstance(value, bool) else symbol)
        with graph:
            named = dict(zip(kwargs, inputs[len(args) :], strict=True))
            result = self.follow(copy, inputs[: len(args)], named)
        leaves, structure = pytree.tree_flatten(result)
        results = [graph.operand(leaf) for leaf in leaves]
        called = {m for node in graph.nodes if node.op == "call" for m in node.target.modules()}
        return Trace(graph.nodes, results, structure, called)


def _may_be_none(trace: Trace) -> set[int]:
    """The places of the children's results, and their items, that are not taken apart."""
    opened = {
        part
        for node in trace.nodes
        if node.target is operator.getitem or (node.target is operator.add and not node.is_tensor)
        for part in node.args
        if isinstance(part, Node)
    }
    return {
        place
        for place, node in enumerate(trace.nodes)
        if node.op == "call" or (node.target is operator.getitem and not node.is_tensor)
        if node not in opened
    }


def _outline(trace: Trace, nones: set[int]) -> Any:
    """Equal for two traces that differ only in having None at those places."""
    places = {node: None if i in nones else [i] for i, node in enumerate(trace.nodes)}

    def placed(operands: Sequence[Any]) -> list[Any]:
        return [places[each] if isinstance(each, Node) else each for each in operands]

    steps = [(node.target, node.names, placed(node.args)) for node in trace.nodes]
    return steps, placed(trace.results), trace.structure


def trace(
    block: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: torch.dtype,
    *,
    as_in_eval: bool = False,
) -> Trace | None:
    """What the block does with any arguments of these types, and with these Nones and booleans."""
    activations: dict[Any, Any] = {}

    def run(called: set[nn.Module], nones: set[int]) -> Trace:
        graph = Graph(dtype, nones)
        return _Tracer(graph, activations, called, as_in_eval=as_in_eval).run(block, args, kwargs)

    try:
        first = run(set(), set())
        # A second run shows whether the code asks if a result is None, which a symbol cannot see,
        # or reads the state of a child that it calls.
        nones = _may_be_none(first)
        second = run(first.called, nones)
    except Unfollowable:
        return None
    return first if _outline(first, nones) == _outline(second, nones) else None
