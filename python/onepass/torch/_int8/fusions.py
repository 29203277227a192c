"""Finds the nodes of a trace that one native call can do."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from onepass.torch._int8.readers import readers_of
from onepass.torch._int8.symbols import Node, halves
from onepass.torch._int8.tracing import Trace

_LARGEST_GROUP = 4


@dataclass
class Product:
    """A linear layer with its activation, or an MLP, and the residual."""

    x: Node
    up: Any
    nodes: list[Node]
    activation: str | None = None
    gate: Any = None
    """A module, or the name of a half."""
    down: Any = None
    residual: Node | None = None


@dataclass
class Quantizer:
    """A norm, with the sum before it, that also quantizes its rows for `reader`."""

    reader: Any
    user: Node
    add: Node | None
    keeps_floats: bool
    keeps_sum: bool


@dataclass
class Fusions:
    """Each is listed under its last node."""

    products: dict[Node, Product] = field(default_factory=dict)
    groups: dict[Node, dict[Node, list[Any]]] = field(default_factory=dict)
    """For a call, the layers that read each argument."""
    quantizers: dict[Node, Quantizer] = field(default_factory=dict)
    absorbed: set[Node] = field(default_factory=set)

    def summary(self) -> str:
        """Empty if they gain nothing over single layers."""
        products = self.products.values()
        groups = [group for call in self.groups.values() for group in call.values()]
        found = {
            "quantizing norm": self.quantizers,
            "joined projections": any(len(group) > 1 for group in groups),
            "MLP in one call": any(product.down for product in products),
            "activation or residual in the product": any(
                len(product.nodes) > 1 and not product.down for product in products
            ),
        }
        return ", ".join(name for name, present in found.items() if present)


def _read_alike(first: Any, second: Any) -> bool:
    if first._onepass is None or second._onepass is None:
        return bool(first._int8_layout().inputs == second._int8_layout().inputs)
    return torch.equal(first._onepass.smooth_scale, second._onepass.smooth_scale)


def _operands(node: Any, function: Any) -> tuple[Any, ...]:
    """The two nodes that `function` combines, or nothing."""
    is_match = node.target is function and all(isinstance(each, Node) for each in node.args)
    return node.args if is_match else ()


class _Matcher:
    def __init__(self, trace: Trace) -> None:
        self.nodes = trace.nodes
        self.places = {node: index for index, node in enumerate(trace.nodes)}
        operands = [*(each for node in trace.nodes for each in node.args), *trace.results]
        self.uses = Counter(each for each in operands if isinstance(each, Node))

    def is_private(self, node: Any, op: str, uses: int = 1) -> bool:
        return isinstance(node, Node) and node.op == op and self.uses[node] == uses

    def is_undisturbed(self, first: Node, last: Node, own: list[Node]) -> bool:
        """Whether nothing between two nodes can change a tensor in place."""
        between = self.nodes[self.places[first] + 1 : self.places[last]]
        return all(node.op not in ("call", "activation") or node in own for node in between)

    def gated(self, node: Node, active: Node, up: Node) -> Product | None:
        if not self.is_private(active, "activation") or not active.activation:
            return None
        gate = active.args[0]
        nodes = [gate, up, active, node]
        if self.is_private(gate, "linear") and self.is_private(up, "linear"):
            sizes = [each.target._int8_layout()[:2] for each in (gate, up)]
            if (
                gate.args == up.args
                and sizes[0] == sizes[1]
                and _read_alike(gate.target, up.target)
            ):
                return Product(up.args[0], up.target, nodes, active.activation, gate.target)
        elif all(self.is_private(n, "pure") and n.target is operator.getitem for n in (gate, up)):
            both = gate.args[0]
            if both is up.args[0] and both.target is halves and self.uses[both] == 2:
                linear, half = both.args[0], ("first", "second")[gate.args[1]]
                if self.is_private(linear, "linear") and linear.target._int8_layout()[0] % 2 == 0:
                    nodes += [linear, both]
                    return Product(linear.args[0], linear.target, nodes, active.activation, half)
        return None

    def activated(self, node: Node) -> Product | None:
        if node.activation and self.is_private(linear := node.args[0], "linear"):
            return Product(linear.args[0], linear.target, [linear, node], node.activation)
        pair = _operands(node, operator.mul)
        return (self.gated(node, *pair) or self.gated(node, *pair[::-1])) if pair else None

    def unsummed(self, node: Node) -> Product | None:
        if node.op != "linear":
            product = self.activated(node)
            return None if product is None or isinstance(product.gate, torch.nn.Module) else product
        hidden = node.args[0]
        if self.uses[hidden] == 1 and (product := self.activated(hidden)):
            product.down, product.nodes = node.target, [*product.nodes, node]
            return product
        return Product(hidden, node.target, [node])

    def product(self, node: Node) -> Product | None:
        candidates = []
        pair = _operands(node, operator.add)
        for term, residual in (pair, pair[::-1]) if pair else ():
            if self.uses[term] == 1 and (product := self.unsummed(term)):
                product.residual, product.nodes = residual, [*product.nodes, node]
                candidates.append(product)
        for product in (*candidates, self.unsummed(node)):
            if product and isinstance(product.x, Node):
                first = min(product.nodes, key=self.places.__getitem__)
                if self.is_undisturbed(first, node, product.nodes):
                    return product
        return None


def find(trace: Trace) -> Fusions:
    matcher, found = _Matcher(trace), Fusions()
    readers: dict[Node, tuple[Node, Any, list[Node]]] = {}
    """The first node that quantizes each value, one of its layers, and the nodes that it does."""
    for node in reversed(trace.nodes):
        if node in found.absorbed:
            continue
        if node.op == "call":
            for x, layers in readers_of(node).items():
                group = [layer for layer in layers if _read_alike(layers[0], layer)]
                found.groups.setdefault(node, {})[x] = group[:_LARGEST_GROUP]
                readers[x] = node, group[0], []
        elif product := matcher.product(node):
            found.products[node] = product
            found.absorbed.update(each for each in product.nodes if each is not node)
            readers[product.x] = node, product.up, product.nodes
        elif node.op == "norm" and node in readers and isinstance(node.args[0], Node):
            user, reader, own = readers[node]
            if matcher.is_undisturbed(node, user, own):
                add = node.args[0]
                is_next = matcher.places[add] + 1 == matcher.places[node]
                adds = is_next and _operands(add, operator.add) and not matcher.product(add)
                in_int8 = sum(each.op == "linear" and each.args[0] is node for each in own)
                keeps = matcher.uses[node] > in_int8, bool(adds) and matcher.uses[add] > 1
                found.quantizers[node] = Quantizer(reader, user, add if adds else None, *keeps)
                found.absorbed.update([add] if adds else [])
    return found
