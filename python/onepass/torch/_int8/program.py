"""Runs a traced block as a list of steps over a list of values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _core
from onepass._linear import QuantizedLinearGroup, QuantizedMLP
from onepass.torch._int8.fusions import Fusions, Product, Quantizer
from onepass.torch._int8.layers import SHARED
from onepass.torch._int8.symbols import Node
from onepass.torch._int8.tracing import Trace
from onepass.torch._modules.norm_mixins import row_norm_of

Step = Callable[[list[Any]], None]
_are_plain = _core.are_plain


class Shared:
    """Rides on a tensor through one call. Its first reader computes the products of them all."""

    __slots__ = ("_group", "_places", "_results", "_rows")

    def __init__(self, group: Any, places: dict[Any, int], rows: Any) -> None:
        self._group, self._places, self._rows = group, places, rows
        self._results: list[Any] = []

    def take(self, layer: Any, x: Tensor) -> Any:
        """The layer's result, once, if it is one of the readers."""
        place = self._places.get(layer)
        if place is None:
            return None
        if not self._results:
            rows = self._rows or (x, None, None)
            self._results = list(_core.quantized_linear_group(self._group, *rows))
        result, self._results[place] = self._results[place], None
        return result


def _norm_kernel(norm: Any, quantizer: Quantizer) -> Callable[[Any, Any], Any]:
    """A function of two terms that gives `(y, scale, normalized, sum)`, or None if it cannot."""
    parameters, smooth = norm._parameters, quantizer.reader._onepass.smooth_scale.numpy()
    is_rms, epsilon, offset, width = row_norm_of(norm)
    mask = True, False, False, quantizer.keeps_floats
    wanted = quantizer.keeps_floats, quantizer.keeps_sum

    def run(x1: Any, x2: Any) -> Any:
        gamma, beta = parameters.get("weight"), parameters.get("bias")
        if not _are_plain(x1, x2, gamma, beta):
            return None
        shape = x1.shape
        if not shape or not shape[-1] == width == len(smooth):
            return None
        if x2 is not None and x2.shape != shape:
            return None
        if not is_rms:
            return _core.add_layer_norm_dynamic_quant(
                x1, x2, gamma, beta, smooth, epsilon, *wanted, "int8", True, None
            )
        y, _, _, normalized, x, scale, _ = _core.add_rms_norm_dynamic_quant(
            x1, x2, gamma, smooth, None, None, epsilon, offset, mask, "int8", 0.0, True, None
        )
        return y, scale, normalized, x

    return run


class Program:
    def __init__(self, trace: Trace, fusions: Fusions) -> None:
        self._fusions = fusions
        self._slots = {node: index for index, node in enumerate(trace.nodes)}
        self._blank: list[Any] = [None] * len(trace.nodes)
        self._touched: list[int] = []
        self._rows = {node: self._slot(None) for node in fusions.quantizers}
        steps, last_steps = [], {}
        for node in trace.nodes:
            if node.op != "input" and node not in fusions.absorbed:
                self._touched = []
                steps.append(self._step(node))
                last_steps.update(dict.fromkeys(self._touched, len(steps) - 1))
        self._results = [self._slot(result) for result in trace.results]
        self._structure = None if trace.structure.is_leaf() else trace.structure
        self._steps: list[tuple[Step, list[int]]] = [(step, []) for step in steps]
        for slot, index in last_steps.items():
            if slot not in self._results:
                self._steps[index][1].append(slot)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        values = self._blank.copy()
        values[: len(arguments)] = arguments
        for step, spent in self._steps:
            step(values)
            for slot in spent:
                values[slot] = None
        if self._structure is None:
            return values[self._results[0]]
        return self._structure.unflatten([values[slot] for slot in self._results])

    def _slot(self, operand: Any) -> int:
        """Where a node's value or a constant is, noting that the present step uses it."""
        if not isinstance(operand, Node):
            self._blank.append(operand)
            return len(self._blank) - 1
        self._touched.append(self._slots[operand])
        return self._slots[operand]

    def _quantized(self, x: Node, user: Node) -> int:
        """Where `(y, scale, dtype)` is if a norm has quantized x for this user, and else None."""
        quantizer = self._fusions.quantizers.get(x)
        if quantizer is None or quantizer.user is not user:
            return self._slot(None)
        self._touched.append(self._rows[x])
        return self._rows[x]

    def _step(self, node: Node) -> Step:
        if node in self._fusions.products:
            return self._product(node, self._fusions.products[node])
        if node in self._fusions.quantizers:
            return self._quantizer(node, self._fusions.quantizers[node])
        step = self._plain(node)
        for x, layers in self._fusions.groups.get(node, {}).items():
            if len(layers) > 1 or x in self._fusions.quantizers:
                step = self._sharing(step, node, x, layers)
        return step

    def _plain(self, node: Node) -> Step:
        target, result = node.target, self._slot(node)
        slots = [self._slot(each) for each in node.args]
        count = len(slots) - len(node.names)
        positional, named = slots[:count], list(zip(node.names, slots[count:], strict=True))

        def step(values: list[Any]) -> None:
            keywords = {name: values[slot] for name, slot in named} if named else {}
            values[result] = target(*[values[slot] for slot in positional], **keywords)

        return step

    def _sharing(self, call: Step, node: Node, x: Node, layers: list[Any]) -> Step:
        group = QuantizedLinearGroup(layer._onepass.layer for layer in layers)._packed
        places = {layer: place for place, layer in enumerate(layers)}
        slot, rows, is_ours = self._slot(x), self._quantized(x, node), x.op == "norm"

        def step(values: list[Any]) -> None:
            given = values[slot]
            # Other threads may hold a tensor that was not made here, so it gets an alias.
            tensor = values[slot] = given if is_ours else given.detach()
            tensor.__dict__[SHARED] = Shared(group, places, values[rows])
            try:
                call(values)
            finally:
                del tensor.__dict__[SHARED]
                values[slot] = given

        return step

    def _quantizer(self, node: Node, quantizer: Quantizer) -> Step:
        add, kernel = quantizer.add, _norm_kernel(node.target, quantizer)
        x1, x2 = map(self._slot, add.args if add else (node.args[0], None))
        result, total, rows = self._slot(node), self._slot(add), self._rows[node]
        stock = [self._plain(each) for each in (add, node) if each]

        def step(values: list[Any]) -> None:
            found = kernel(values[x1], values[x2])
            if found is None:
                for part in stock:
                    part(values)
            else:
                y, scale, values[result], values[total] = found
                values[rows] = y, scale, values[x1].dtype

        return step

    def _product(self, node: Node, product: Product) -> Step:
        up, last = product.up._onepass.layer, product.down or product.up
        kernel, packed = _core.quantized_linear, up._packed
        options: tuple[Any, ...] = product.activation, product.gate
        if product.down and product.activation:
            is_layer = isinstance(product.gate, torch.nn.Module)
            gate = product.gate._onepass.layer if is_layer else product.gate
            mlp = QuantizedMLP(up, last._onepass.layer, activation=product.activation, gate=gate)
            kernel, packed, options = _core.quantized_mlp, mlp._packed, ()
        width = last._int8_layout().outputs // (2 if options and product.gate else 1)
        x, rows = self._slot(product.x), self._quantized(product.x, node)
        residual, result = self._slot(product.residual), self._slot(node)
        adds = product.residual is not None
        in_order = sorted(product.nodes, key=self._slots.__getitem__)
        stock = [self._plain(each) for each in in_order]

        def step(values: list[Any]) -> None:
            if values[rows] is None and not _are_plain(values[x]):
                for part in stock:
                    part(values)
                return
            y, scale, dtype = values[rows] or (values[x], None, values[x].dtype)
            added = values[residual]
            if not adds or (
                _are_plain(added) and added.dtype is dtype and added.shape == (*y.shape[:-1], width)
            ):
                values[result] = kernel(packed, y, scale, added, dtype, *options)
            else:
                values[result] = kernel(packed, y, scale, None, dtype, *options) + added

        return step
